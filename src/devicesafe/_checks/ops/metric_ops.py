"""Comparing the ops of a metric's watched call with float64, by the same checker as an audit."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from devicesafe._checks.ops import checked_before
from devicesafe._core import trees
from devicesafe._core.dispatch.call import Call, Signature, tensors_in
from devicesafe._core.dispatch.mode import COMPILED
from devicesafe._core.dispatch.retry_on_cpu import REFUSALS
from devicesafe._core.events import Code
from devicesafe._core.metrics.adapter import MetricAdapter, MetricObserver, MetricPhase, OpComparer
from devicesafe._core.metrics.op_watch import is_transfer
from devicesafe._core.metrics.reasons import FallbackReason
from devicesafe._core.op_specs import on_cpu, spec_of
from devicesafe._verify.checker import CheckedCall, Checker
from devicesafe._verify.verdict import Gap

Leave = Callable[[FallbackReason], bool]

MAX_REPEATS = 32  # checks of one op and shape, in a metric that loops over classes or queries
LEAST_CALL_SECONDS = 5.0  # that a watched call may spend, whatever is left of the budget
TRIES_IF_AN_OP_GIVES_ZEROS = 4
TRIES_IF_INPUTS_ARE_ZEROS = 64
# Zeros from these say nothing about the batch.
_OFTEN_ZERO = (
    "aten::_to_copy",
    "aten::copy_",
    "aten::clone",
    "aten::min",
    "aten::amin",
    "aten::nonzero",
    "aten::index",
    "aten::masked_select",
)


class OpsObserver(MetricObserver):
    def compare_ops(self, device: torch.device, leave: Leave) -> OpComparer:
        return _Comparer(self.adapter, device, leave)


class _Comparer(OpComparer):
    """If the metric may fall back, a wrong op of this very call gets the CPU's result."""

    def __init__(self, adapter: MetricAdapter, device: torch.device, leave: Leave) -> None:
        self._adapter, self._context, self._device, self._leave = adapter, adapter.options.context, device, leave
        self._checker = Checker(self._charge, keep_backups=True, follows_step=True)
        self._seconds_left = max(self._context.budget.left(), LEAST_CALL_SECONDS)
        self._gaps: dict[str, Gap] = {}
        self._gave_values: dict[str, bool] = {}  # by op; False while it has given nothing but zeros
        self._repeats: Counter[Signature] = Counter()
        self._ran_out_of_time = False

    def handle(self, call: Call) -> object:
        if is_transfer(call) or self._was_checked_earlier(call) or not self._has_turn(call):
            return self._checker.run_unchecked(call, more_checks_follow=not self._ran_out_of_time)
        return self._act_on(self._checker.check(call))

    def on_skipped(self, name: str, why: str) -> None:
        compiled = Gap(Code.COMPILED_CODE, "compiled code runs as it is")
        self._gaps.setdefault(name, compiled if name == COMPILED else Gap(Code.OP_UNSUPPORTED, why))

    def finish(self, phase: MetricPhase, inputs: Sequence[object]) -> int | None:
        for op, gap in self._gaps.items():
            message = f"{op} in its {phase} was not compared with the CPU: {gap.why}."
            self._adapter.emit(gap.code, self._device, message, op)
        if self._ran_out_of_time:
            return None
        if phase != "compute" and any(map(_holds_a_tensor_of_zeros, inputs)):
            return TRIES_IF_INPUTS_ARE_ZEROS
        return 1 if all(self._gave_values.values()) else TRIES_IF_AN_OP_GIVES_ZEROS

    def _was_checked_earlier(self, call: Call) -> bool:
        """An epoch's value is always checked, since its states may be larger than any that an op has met."""
        return not self._adapter.calls.in_compute and checked_before.recall(self._context, call) is not None

    def _has_turn(self, call: Call) -> bool:
        signature = call.signature()
        self._repeats[signature] += 1
        if self._repeats[signature] > MAX_REPEATS:
            return False
        self._ran_out_of_time |= self._seconds_left <= 0
        return not self._ran_out_of_time

    def _charge(self, seconds: float) -> None:
        self._seconds_left -= seconds
        self._context.budget.charge(seconds)

    def _act_on(self, checked: CheckedCall) -> object:
        call, verdict = checked.call, checked.verdict
        checked_before.note(self._context, checked)
        if verdict.gaps:
            self._gaps.setdefault(call.name, verdict.gaps[0])
        if verdict.status != "unchecked" and _should_give_values(call, checked.result):
            self._gave_values[call.name] = self._gave_values.get(call.name, False) or not verdict.is_all_zeros
        if verdict.status == "doubtful":
            message = (
                f"{call.name} on {call.device.type} is doubtful: {verdict}. That is no proof, so it is left as it is."
            )
            self._adapter.emit(Code.OP_DOUBTFUL, self._device, message, call.name)
        if verdict.status != "fault":
            return checked.result
        if verdict.is_shared:  # the CPU would give the same
            message = f"{call.name} is wrong on the CPU too: {verdict}. Try metric_dtype='float64'."
            self._adapter.emit(Code.METRIC_OP_WRONG, self._device, message, call.name)
            return checked.result
        if not self._leave(_shown_wrong(checked)):
            return checked.result
        if not checked.undo():
            message = f"One wrong call of {call.name} was too large to take back, so the value is wrong until a reset."
            self._adapter.emit(Code.OP_REPAIRED_LATE, self._device, message, call.name)
            return checked.result
        return on_cpu.result_from_cpu(call, checked.result)


def _shown_wrong(checked: CheckedCall) -> FallbackReason:
    call = checked.call
    against = "float64" if call.device.type == "cpu" else "the CPU"
    why = f"{call.name} on {call.device.type} disagrees with {against} on the same inputs ({call.describe()})"
    advice = "No rule lists this fault: please report it to PyTorch, and try another release."
    return FallbackReason(f"{why}: {checked.verdict}.", advice, call.name)


def _should_give_values(call: Call, result: object) -> bool:
    if not call.tensors or call.name in _OFTEN_ZERO or spec_of(call.op).makes_constants:
        return False
    return any(tensor.numel() > 0 and tensor.dtype != torch.bool for tensor in tensors_in(call.outputs(result)))


def _holds_a_tensor_of_zeros(value: object) -> bool:
    tensors = [value] if isinstance(value, Tensor) else trees.tensors(value)
    try:
        return any(tensor.numel() > 0 and not tensor.is_nested and not tensor.any() for tensor in tensors)
    except REFUSALS:  # not every layout, dtype and device has `any`
        return False
