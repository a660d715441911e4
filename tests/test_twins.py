"""A seeded share of the twin suite, and the real faults that it may meet. `python -m tests.twins` runs all of it."""

import sys

import pytest
import torch

from tests.devices import XLA_FOLDER
from tests.helpers import ROOT, python
from tests.twins import expected

SHARES = {"cpu": 0.002, "cpu-audited": 0.004, "simulated-mps": 0.006, "xla": 0.003}


@pytest.mark.skipif(torch.__version__ < "2.7", reason="torch's samples have another interface there")
@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.once), *list(SHARES)[1:]])
def test_stock_and_devicesafe_are_equal_bit_for_bit(device, request, capsys):
    if (device == "xla") != XLA_FOLDER.exists() or (device == "simulated-mps" and sys.platform != "linux"):
        pytest.skip("another stack runs this device")
    seed = f"{torch.__version__}-{device}"
    done = python("-m", "tests.twins", device, "--share", SHARES[device], "--seed", seed, env={"PYTHONPATH": str(ROOT)})
    assert "samples equal" in done.stdout
    with capsys.disabled():
        print(f"\n{done.stdout}", end="")


@pytest.mark.once
@pytest.mark.parametrize(("op", "precision"), sorted(expected.REAL_FAULTS))
def test_the_real_faults_of_the_cpu_show_without_devicesafe(op, precision):
    x = torch.randn(5, 5).to(torch.float16 if precision == "fp16" else torch.bfloat16)
    function = getattr(torch.ops.aten, op.removeprefix("aten::"))
    assert function(x.double()).isfinite().all() and not torch.allclose(function(x).double(), function(x.double()), 0.5)
