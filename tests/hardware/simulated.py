"""Importing this adds the simulated mps device, for `devicesafe doctor --import`."""

from devicesafe import testing

testing.simulate_mps()
