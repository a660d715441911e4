"""A simulated Apple `mps` device for Linux, to test code for a Mac without one.

    from devicesafe import testing

    testing.simulate_mps()                  # once in a process; it cannot be undone
    x = torch.ones(3, device="mps")         # a plain torch.Tensor, which Lightning and Composer accept

    with testing.inject(torch.ops.aten.cumsum, lambda real, *a, **k: real(*a, **k) + 1) as fault:
        x.cumsum(0)                         # wrong on the device, right on the CPU
    assert fault.calls

    with testing.counting() as counts:
        x.sum().item()
    assert counts.items == 1

It refuses float64 and mixed devices, as a Mac does. Its results are the CPU's, bit for bit, except under
`reordered()`. It does not model Metal's races or timing, and its error messages are not Apple's.
"""

from devicesafe.testing._assertion import assert_matches_float64
from devicesafe.testing._counting import Counts, counting
from devicesafe.testing._faults import Fault, inject, unimplemented
from devicesafe.testing._install import simulate_mps
from devicesafe.testing._numerics import reordered

__all__ = [
    "Counts",
    "Fault",
    "assert_matches_float64",
    "counting",
    "inject",
    "reordered",
    "simulate_mps",
    "unimplemented",
]
