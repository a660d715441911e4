"""Each private API that the library leans on, so that a move shows here first."""

import pytest
import torch

from devicesafe import _compat
from devicesafe._compat import tf32
from devicesafe._dispatch.mode import OpMode
from devicesafe._metrics import precision
from tests.helpers import aten, python


def test_autocast():
    assert not _compat.autocast_is_on()
    with torch.autocast("cpu"):
        assert _compat.autocast_is_on()
        with _compat.no_autocast():
            assert (torch.ones(1, 1) @ torch.ones(1, 1)).dtype == torch.float32


def test_versions_count_writes_in_inference_mode():
    with torch.inference_mode():
        copy = _compat.with_version(torch.Tensor.double, torch.ones(1))
        assert _compat.version_of(copy) < _compat.version_of(copy.add_(1))


def test_ops():
    assert aten.cumsum.out in _compat.overloads("aten::cumsum") and not _compat.overloads("aten::nothing")
    assert _compat.is_composite(aten.pad.default, "cpu") and not _compat.is_composite(aten.mm.default, "cpu")


@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_a_mode_sees_the_same_ops_in_inference_mode(grad_mode):
    class Names(OpMode):
        def handle(self, call):
            seen.append(call.name)
            return call.run()

    seen = []
    with grad_mode():
        x = torch.ones(3)
        with Names():
            torch.nn.functional.pad(x, (0, 1)).argsort()
    assert seen == ["aten::constant_pad_nd", "aten::sort"]


def test_cudnn_tf32_is_held_for_a_cuda_metric_and_put_back():
    assert tf32.conv_mode("cuda") == "tf32"
    undo, _ = precision.hold("cuda")
    held = tf32.conv_mode("cuda"), torch.backends.cudnn.allow_tf32
    for step in undo:
        step()
    assert held == (None, False) and torch.backends.cudnn.allow_tf32


@pytest.mark.skipif(not hasattr(torch.backends, "fp32_precision"), reason="needs torch 2.9")
def test_the_newer_tf32_switches():
    script = """
import torch
from devicesafe._metrics import precision
read = lambda: (torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision)
torch.backends.fp32_precision = "tf32"
undo, _ = precision.hold("cuda")
assert "tf32" not in read(), read()
[step() for step in undo]
assert read() == ("tf32", "tf32"), read()
torch.backends.fp32_precision = "ieee"
print(read())
"""
    assert python("-c", script).stdout.strip() == "('ieee', 'ieee')"


def test_protecting_a_process_asks_nothing_of_cuda_until_the_script_starts_it():
    script = """
import torch
asked, queued = [], len(torch.cuda._queued_calls)
for name in ("is_available", "device_count", "_lazy_init"):
    setattr(torch.cuda, name, lambda name=name: asked.append(name) or 0)
from devicesafe._launch import process as _process
_process.protect()
before = "cuda" in _process._process._repairer.device_types
[call() for call, _ in torch.cuda._queued_calls[queued:]]
print(asked, before, "cuda" in _process._process._repairer.device_types)
"""
    assert python("-c", script).stdout.strip() == "[] False True"
