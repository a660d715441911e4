"""A device cannot be removed from a process, so the tests of each run in a pytest of their own."""

import os
import subprocess
import sys

import pytest
import torch

from tests.devices import XLA_ENV, XLA_FOLDER
from tests.helpers import ROOT


@pytest.fixture
def run_pytest(request, capsys):
    def run(label, *words, env=None):
        stack = request.config.getoption("--stack")
        command = [sys.executable, "-m", "pytest", "-q", *words, *(["--stack", stack] if stack else [])]
        done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, env={**os.environ, **(env or {})})
        assert done.returncode == 0, done.stdout[-20_000:] + done.stderr[-2000:]
        with capsys.disabled():
            print(f"\non {label}: {done.stdout.splitlines()[-1]}")

    return run


@pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")
def test_on_simulated_mps(run_pytest):
    run_pytest("simulated mps", "--simulated")


@pytest.mark.skipif(not XLA_FOLDER.exists(), reason="torch_xla is part of the composer stack")
def test_on_xla(run_pytest):
    run_pytest("xla", "--device", "xla", env=XLA_ENV)


@pytest.mark.once
def test_on_lazy(run_pytest):
    run_pytest("lazy", "--device", "lazy")


@pytest.mark.once
@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no Python interface for back ends")
def test_on_a_private_use_back_end(run_pytest):
    run_pytest("a PrivateUse1 back end", "--device", "toy")
