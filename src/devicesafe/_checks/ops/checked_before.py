"""The distinct ops that this process has found right, so that its later trainers and metrics need not check them."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch

from devicesafe._core.compat import arithmetic, devices, dispatcher
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.call import Call, Signature
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.dispatch.retry_on_cpu import REFUSALS
from devicesafe._core.torch_state import is_capturing
from devicesafe._verify.checker import CheckedCall

MAX_SIGNATURES = 20_000
LARGER = 1.5  # times the largest input that was checked, beyond which a call is checked again


class _Right(NamedTuple):
    context: int  # the number of the one that checked it
    is_in_part: bool
    largest_input: float


_right: dict[Signature, _Right] = {}
_ever_wrong: set[str] = set()


def _key(call: Call) -> Signature:
    """Besides its arguments, torch's switches choose a call's kernel, and a program may register another."""
    kind = call.device.type
    switches = (arithmetic.matmul_mode(kind), arithmetic.conv_mode(kind), torch.are_deterministic_algorithms_enabled())
    backends = (torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled)
    return (call.signature(), *switches, *backends, dispatcher.kernels_of(call.op, kind))


def _largest_input(call: Call) -> float:
    """That waits for the device. It is NaN, and so compares as neither larger nor smaller, if it cannot be had."""
    try:
        with suspended(hide_ops=True):
            ends = [end for each in call.tensors if _has_range(each) for end in (each.min(), each.max())]
            sizes = [abs(float(end.detach())) for end in ends]
    except REFUSALS:
        return math.nan
    return max(sizes, default=0.0) if math.isfinite(sum(sizes)) else math.inf


def _has_range(tensor: torch.Tensor) -> bool:
    return tensor.numel() > 0 and not tensor.is_complex() and tensor.dtype != torch.bool


def recall(context: RunContext, call: Call) -> bool | None:
    """Return None unless another run has found such a call right. Otherwise return whether that check was in part."""
    if not _right or call.name in _ever_wrong or context.config.audit_budget == 1 or is_capturing():
        return None
    earlier = _right.get(_key(call))
    if earlier is None or earlier.context == context.number:
        return None
    # A fault may begin at a magnitude. On a lazy device, to read the inputs would cost as much as the check.
    is_in_range = call.device.type in devices.LAZY or _largest_input(call) <= LARGER * earlier.largest_input
    return earlier.is_in_part if is_in_range else None


def note(context: RunContext, checked: CheckedCall, had_telling_inputs: bool = True) -> None:
    verdict = checked.verdict
    if verdict.is_bad:
        _ever_wrong.add(checked.call.name)
    if verdict.status != "ok" or verdict.gaps or verdict.is_all_zeros or not had_telling_inputs or not checked.inputs:
        return
    if len(_right) >= MAX_SIGNATURES:
        _right.clear()
    key, largest = _key(checked.call), _largest_input(checked.inputs)
    if math.isfinite(largest) and (key not in _right or largest > _right[key].largest_input):
        _right[key] = _Right(context.number, not checked.sees_all, largest)


def forget() -> None:
    _right.clear()
    _ever_wrong.clear()
