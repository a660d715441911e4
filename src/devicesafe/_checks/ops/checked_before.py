"""The distinct ops that this process has found right, so that its later trainers and metrics need not check them."""

from __future__ import annotations

import torch

from devicesafe._core.compat import arithmetic, dispatcher
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.call import Call, Signature
from devicesafe._verify.checker import CheckedCall

MAX_SIGNATURES = 20_000

_right: dict[Signature, tuple[int, bool]] = {}  # each with the number of the context that checked it, and if in part
_ever_wrong: set[str] = set()


def _key(call: Call) -> Signature:
    """Besides its arguments, torch's switches choose a call's kernel, and a program may register another."""
    kind = call.device.type
    switches = (arithmetic.matmul_mode(kind), arithmetic.conv_mode(kind), torch.are_deterministic_algorithms_enabled())
    backends = (torch.backends.cudnn.enabled, torch.backends.cudnn.benchmark, torch.backends.mkldnn.enabled)
    return (call.signature(), *switches, *backends, dispatcher.kernels_of(call.op, kind))


def recall(context: RunContext, call: Call) -> bool | None:
    """Return None unless another run has found such a call right. Otherwise return whether that check was in part."""
    if not _right or call.name in _ever_wrong or context.config.audit_budget == 1:
        return None
    number, is_in_part = _right.get(_key(call), (context.number, False))
    return None if number == context.number else is_in_part


def note(context: RunContext, checked: CheckedCall, had_telling_inputs: bool = True) -> None:
    verdict = checked.verdict
    if verdict.is_bad:
        _ever_wrong.add(checked.call.name)
    elif verdict.status == "ok" and had_telling_inputs and not verdict.gaps and not verdict.is_all_zeros:
        if len(_right) >= MAX_SIGNATURES:
            _right.clear()
        _right.setdefault(_key(checked.call), (context.number, not checked.sees_all))


def forget() -> None:
    _right.clear()
    _ever_wrong.clear()
