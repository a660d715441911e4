"""A watched call of a metric: when one is due, how its ops are matched and checked, and what follows from that.

Ops are checked one by one, on their own inputs. So the metric's code runs once, whatever it draws or changes; the op
to blame is known; and a wrong result is replaced before anything reads it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._catalog.index import Match
from devicesafe._compat import arithmetic, dispatcher
from devicesafe._compat import torchmetrics as tm_compat
from devicesafe._compat.torchmetrics import Metric
from devicesafe._dispatch import signatures
from devicesafe._dispatch.call import Call, Signature, tensors_in
from devicesafe._dispatch.mode import COMPILED, OpMode
from devicesafe._dispatch.retry_on_cpu import REFUSALS, Args, Kwargs, RetryOnCpuMode
from devicesafe._events import Code
from devicesafe._metrics import reasons
from devicesafe._metrics.reasons import FallbackReason
from devicesafe._metrics.runtime import MetricPhase, MetricRuntime
from devicesafe._ops import on_cpu, spec_of
from devicesafe._verify.checker import CheckedCall, Checker
from devicesafe._verify.verdict import Gap

MAX_REPEATS = 32  # checks of one op and shape, in a metric that loops over classes or queries
LEAST_CALL_SECONDS = 5.0  # that a watched call may spend, whatever is left of the budget
TRIES_IF_AN_OP_GIVES_ZEROS = 4
TRIES_IF_INPUTS_ARE_ZEROS = 64
_COPIES = ("aten::_to_copy", "aten::copy_")
# Zeros from these say nothing about the batch.
_OFTEN_ZERO = (
    *_COPIES,
    "aten::clone",
    "aten::min",
    "aten::amin",
    "aten::nonzero",
    "aten::index",
    "aten::masked_select",
)


class Restart(BaseException):
    """Abandons a call that should not go on on the device at all. No `except Exception` in a metric can catch it."""


@dataclasses.dataclass(frozen=True)
class DueCheck:
    """A call that is to be watched. Without a `signature`, it does not count as one of its kind."""

    signature: Signature | None
    compare: bool
    is_postponed: bool = False  # it would be compared, but the budget is spent


def due_check(runtime: MetricRuntime, metric: Metric, phase: MetricPhase, inputs: Sequence[object]) -> DueCheck | None:
    """Return the check that this call is due, if any. Emit an event if it has met too many shapes to get one."""
    device, context = tm_compat.target_device(metric), runtime.options.context
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    ends_epoch = phase == "compute" and not (runtime.calls.in_forward or runtime.options.computes_per_batch)
    signature, compare = None, context.should_audit(device)
    if not ends_epoch:
        seen = runtime.seen.setdefault((phase, device.type), signatures.SeenSignatures())
        signature = signatures.signature(inputs)
        if not seen.wants_matching(signature):
            if seen.is_full and signature not in seen.done:
                runtime.emit(
                    Code.TOO_MANY_SHAPES,
                    device,
                    f"Its {phase} has met too many input shapes, so calls with new ones are not checked.",
                )
            return None
        compare = compare and seen.wants_comparing(signature)
    # A metric's first call, and the value of an epoch, are checked whatever the budget says.
    is_owed = compare and (
        context.budget.claim_first((runtime.options.path, phase)) or (ends_epoch and metric.update_count > 1)
    )
    is_postponed = compare and not is_owed and context.budget.left() <= 0
    return DueCheck(signature, compare and not is_postponed, is_postponed)


class MetricOpChecker(OpMode):
    """Collects the `reasons` to leave the device. If the metric may fall back, this very call gets the CPU's results.

    With `can_restart`, a rule about memory raises Restart. With `distrust`, any op that computes something is a reason.
    """

    def __init__(
        self,
        runtime: MetricRuntime,
        device: torch.device,
        check: DueCheck,
        *,
        can_restart: bool = False,
        distrust: FallbackReason | None = None,
        on_result: Callable[[object], None] | None = None,
    ) -> None:
        super().__init__()
        self._runtime, self._context, self._device, self._check = runtime, runtime.options.context, device, check
        self._can_restart, self._distrust, self._on_result = can_restart, distrust, on_result
        self.reroutes = self._context.config.fallback != "never" and device.type != "cpu"
        self.reasons: dict[tuple[str | None, str | None], FallbackReason] = {}
        self._checker = Checker(self._charge, keep_backups=True, follows_step=True)
        self._seconds_left = max(self._context.budget.left(), LEAST_CALL_SECONDS)
        self._gaps: dict[str, Gap] = {}
        self._gave_values: dict[str, bool] = {}  # by op; False while it has given nothing but zeros
        self._repeats: Counter[Signature] = Counter()
        self._convolves = self._ran_out_of_time = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block's ops, and its torch functions too where those may be refused or are named by a rule."""
        can_refuse = self._device.type == "mps" or (
            self._device.type != "cpu" and not self._runtime.traits.has_attention
        )
        with contextlib.ExitStack() as stack:
            if self._context.can_watch_ops:
                stack.enter_context(self.active())
            if can_refuse or (self._device.type == "cpu" and self._context.has_user_rules_for_cpu):
                stack.enter_context(RetryOnCpuMode(self._on_refusal, self._avoids, self._on_result))
            yield

    def add(self, reason: FallbackReason) -> None:
        self.reasons.setdefault((reason.op, reason.rule), reason)

    def note_skipped(self, name: str, why: str) -> None:
        if self._check.compare:
            gap = (
                Gap(Code.COMPILED_CODE, "compiled code runs as it is")
                if name == COMPILED
                else Gap(Code.OP_UNSUPPORTED, why)
            )
            self._gaps.setdefault(name, gap)

    # ---- one op ----------------------------------------------------------------------------------------------------

    def handle(self, call: Call) -> object:
        if call.device.type != self._device.type or self._context.rules.ignores(call.name):
            return call.run()
        try:
            return call.run() if spec_of(call.op).computes_nothing else self._handle(call)
        except NotImplementedError as error:
            if call.device.type == "cpu" or not call.name.startswith("aten::"):
                raise
            reason = reasons.refused(self._device, call.name, error, call.name)
            if not self.reroutes:
                self.add(reason)
                raise
            result = _result_from_cpu(call)
            self.add(reason)
            return result

    def _handle(self, call: Call) -> object:
        self._convolves |= call.name == "aten::convolution"
        match = self._match(call.name, call.arguments)
        if match is not None and match.rule.exhausts_memory and self.reroutes and self._can_restart:
            raise Restart
        is_distrusted = self._distrust is not None and not _is_transfer(call)
        if self._distrust is not None and is_distrusted:
            self.add(self._distrust)
        if match is not None or is_distrusted or (call.name, None) in self.reasons:
            return _result_from_cpu(call) if self.reroutes else call.run()
        if not self._check.compare or _is_transfer(call) or not self._has_turn(call):
            return self._checker.run_unchecked(
                call, more_checks_follow=self._check.compare and not self._ran_out_of_time
            )
        return self._act_on(self._checker.check(call))

    def _match(self, op: str, arguments: Mapping[str, object]) -> Match | None:
        match = self._context.rules.match(op, arguments, self._device, in_metric=True)
        if match is not None:
            self.add(reasons.listed(match))
        return match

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
        if verdict.gaps:
            self._gaps.setdefault(call.name, verdict.gaps[0])
        if verdict.status != "unchecked" and _should_give_values(call, checked.result):
            self._gave_values[call.name] = self._gave_values.get(call.name, False) or not verdict.is_all_zeros
        if verdict.status == "doubtful":
            message = (
                f"{call.name} on {call.device.type} is doubtful: {verdict}. That is no proof, so it is left as it is."
            )
            self._runtime.emit(Code.OP_DOUBTFUL, self._device, message, call.name)
        if verdict.status != "fault":
            return checked.result
        if verdict.is_shared:  # the CPU would give the same
            message = f"{call.name} is wrong on the CPU too: {verdict}. Try metric_dtype='float64'."
            self._runtime.emit(Code.METRIC_OP_WRONG, self._device, message, call.name)
            return checked.result
        self.add(reasons.shown_wrong(checked))
        if not self.reroutes:
            return checked.result
        if not checked.undo():
            message = f"One wrong call of {call.name} was too large to take back, so the value is wrong until a reset."
            self._runtime.emit(Code.OP_REPAIRED_LATE, self._device, message, call.name)
            return checked.result
        return _result_from_cpu(call, checked.result)

    # ---- one torch function ----------------------------------------------------------------------------------------

    def _avoids(self, function: str, args: Args, kwargs: Kwargs) -> bool:
        """Match a function such as `argsort`, which a user's rule may name and which a dispatch mode sees in pieces."""
        name = f"aten::{function}"
        if name not in self._context.rules.by_op(self._device) or not dispatcher.only_composes(name, self._device.type):
            return False
        if not any(tensor.device.type == self._device.type for tensor in _trees.tensors((args, kwargs))):
            return False
        arguments = Call(dispatcher.overloads(name)[0], args).arguments | kwargs
        return self._match(name, arguments) is not None and self.reroutes

    def _on_refusal(self, function: str, error: Exception, needs_float64: bool) -> bool:
        device = self._device
        reason = (
            reasons.no_float64(device) if needs_float64 else reasons.refused(device, f"its call of {function}()", error)
        )
        if reason.rule in self._context.config.ignore or self._context.rules.ignores(f"aten::{function}"):
            return False
        if self.reroutes or not self.reasons:
            self.add(reason)
        return self.reroutes

    # ---- after the call --------------------------------------------------------------------------------------------

    @contextlib.contextmanager
    def acted_on(self, metric: Metric, phase: MetricPhase, inputs: Sequence[object]) -> Iterator[None]:
        """Fall back after the block if its ops gave reason to, emit the events, and count the call as watched."""
        is_restarted = False
        try:
            yield
        except Restart:
            is_restarted = True  # the call that follows on the CPU emits the event
            raise
        finally:
            self._fall_back(metric, phase, say=not is_restarted)
        self._say_what_was_not_checked(phase)
        self._count(phase, inputs)

    def _fall_back(self, metric: Metric, phase: MetricPhase, say: bool) -> None:
        runtime, device, found = self._runtime, self._device, list(self.reasons.values())
        if self.reroutes and found:
            for reason in found:
                runtime.fall_back(metric, device, reason, phase)
            lasting = runtime.placement.cpu_fallbacks.get(device.type) or runtime.placement.compute_fallbacks.get(
                device.type
            )
            found = found if lasting is None else [lasting]
        if say:
            for reason in found:
                runtime.say_fallback(device, phase, reason)

    def _say_what_was_not_checked(self, phase: MetricPhase) -> None:
        runtime, device = self._runtime, self._device
        if self._check.is_postponed or self._ran_out_of_time:
            message = (
                f"Its {phase} was not fully compared with the CPU: checks had used up their share of the run's time. "
                "A later call will be; audit_budget=1 has every new shape checked at once."
            )
            runtime.emit(Code.BUDGET_SPENT, device, message)
        for op, gap in self._gaps.items():
            runtime.emit(gap.code, device, f"{op} in its {phase} was not compared with the CPU: {gap.why}.", op)
        if self._convolves and runtime.floor is not None and (mode := arithmetic.conv_mode(device.type)):
            runtime.say_upcast(f"Switched off {mode.upper()} convolutions", device)
        if device.type == "mps" and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") not in ("", "0"):
            message = (
                "PYTORCH_ENABLE_MPS_FALLBACK is set, so torch itself sends ops with no mps kernel to the CPU, and "
                "those fallbacks cannot be logged. Unset it to see them."
            )
            self._context.emit(Code.HIDDEN_FALLBACK, "torch", device, message, rule="mps-missing-ops")

    def _count(self, phase: MetricPhase, inputs: Sequence[object]) -> None:
        check = self._check
        if check.signature is None or check.is_postponed or self._ran_out_of_time or (self.reasons and self.reroutes):
            return
        tries = 1 if all(self._gave_values.values()) else TRIES_IF_AN_OP_GIVES_ZEROS
        if check.compare and phase != "compute" and any(map(_holds_a_tensor_of_zeros, inputs)):
            tries = TRIES_IF_INPUTS_ARE_ZEROS
        self._runtime.seen.setdefault((phase, self._device.type), signatures.SeenSignatures()).count(
            check.signature, tries
        )


def _result_from_cpu(call: Call, kernels_result: object = None) -> object:
    return on_cpu.with_saved_state(call, on_cpu.run_on_cpu(call), kernels_result)


def _is_transfer(call: Call) -> bool:
    """Return whether the call only copies, and casts nothing."""
    if call.name not in _COPIES:
        return False
    return all(tensor.dtype == (call["dtype"] or call.args[0].dtype) for tensor in call.tensors)


def _should_give_values(call: Call, result: object) -> bool:
    if not call.tensors or call.name in _OFTEN_ZERO or spec_of(call.op).makes_constants:
        return False
    return any(tensor.numel() > 0 and tensor.dtype != torch.bool for tensor in tensors_in(call.outputs(result)))


def _holds_a_tensor_of_zeros(value: object) -> bool:
    tensors = [value] if isinstance(value, Tensor) else _trees.tensors(value)
    try:
        return any(tensor.numel() > 0 and not tensor.is_nested and not tensor.any() for tensor in tensors)
    except REFUSALS:  # not every layout, dtype and device has `any`
        return False
