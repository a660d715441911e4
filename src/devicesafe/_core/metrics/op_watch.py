"""A watched call of a metric: when one is due, how its ops are matched against the rules, and what follows from that.

Ops are taken one by one, on their own inputs. So the metric's code runs once, whatever it draws or changes; the op to
blame is known; and a wrong result is replaced before anything reads it. A check may compare the other ops.
"""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping, Sequence

import torch

from devicesafe._core import sampling, trees
from devicesafe._core.compat import arithmetic, devices, dispatcher
from devicesafe._core.dispatch.call import Call, Signature
from devicesafe._core.dispatch.mode import OpHandler
from devicesafe._core.dispatch.retry_on_cpu import Args, Kwargs, RetryOnCpuMode
from devicesafe._core.events import Code
from devicesafe._core.metrics import reasons
from devicesafe._core.metrics.adapter import MetricAdapter, MetricCall, MetricPhase
from devicesafe._core.metrics.reasons import FallbackReason
from devicesafe._core.op_specs import on_cpu, spec_of
from devicesafe._core.rules.index import Match


class Restart(BaseException):
    """Abandons a call that should not go on on the device at all. No `except Exception` in a metric can catch it."""


@dataclasses.dataclass(frozen=True)
class DueWatch:
    """A call that is to be watched. Without a `signature`, it does not count as one of its kind."""

    signature: Signature | None
    compare: bool
    is_postponed: bool = False  # it would be compared, but the budget is spent


def may_be_due(call: MetricCall) -> bool:
    """Return False for a call on a CPU that nothing watches, and for one whose input signature was watched already."""
    adapter, device_type = call.adapter, call.adapter.device.type
    if device_type == "cpu" and not adapter.checks_cpu:
        return False
    seen = adapter.kin.seen.get((call.phase, device_type))
    return seen is None or _ends_epoch(adapter, call.phase) or sampling.signature(call.inputs) not in seen.done


def _ends_epoch(adapter: MetricAdapter, phase: MetricPhase) -> bool:
    if phase != "compute" or adapter.calls.in_forward or adapter.options.computes_per_batch:
        return False
    return not adapter.kin.are_many or adapter.update_count > 1


def due_watch(adapter: MetricAdapter, phase: MetricPhase, inputs: Sequence[object]) -> DueWatch | None:
    """Return the watching that this call is due, if any. Emit an event if it has met too many shapes to get any."""
    device, context = adapter.device, adapter.options.context
    if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
        return None
    ends_epoch = _ends_epoch(adapter, phase)
    signature, compare = None, context.should_audit(device)
    if not ends_epoch:
        seen = adapter.kin.seen.setdefault((phase, device.type), sampling.SeenSignatures())
        signature = sampling.signature(inputs)
        if not seen.wants_matching(signature):
            if seen.is_full and signature not in seen.done:
                adapter.emit(
                    Code.TOO_MANY_SHAPES,
                    device,
                    f"Its {phase} has met too many input shapes, so calls with new ones are not checked.",
                )
            return None
        compare = compare and seen.wants_comparing(signature)
    # A metric's first call, and the value of an epoch, are checked whatever the budget says.
    is_owed = compare and (
        context.budget.claim_first((adapter.options.path, phase)) or (ends_epoch and adapter.update_count > 1)
    )
    is_postponed = compare and not is_owed and context.budget.left() <= 0
    return DueWatch(signature, compare and not is_postponed, is_postponed)


class OpWatch(OpHandler):
    """Collects the `reasons` to leave the device. If the metric may fall back, this very call gets the CPU's results.

    With `can_restart`, a rule about memory raises Restart. With `distrust`, any op that computes something is a reason.
    """

    def __init__(
        self,
        adapter: MetricAdapter,
        device: torch.device,
        due: DueWatch,
        *,
        can_restart: bool = False,
        distrust: FallbackReason | None = None,
        on_result: Callable[[object], None] | None = None,
    ) -> None:
        self._adapter, self._context, self._device, self._due = adapter, adapter.options.context, device, due
        self._can_restart, self._distrust, self._on_result = can_restart, distrust, on_result
        self.reroutes = self._context.config.fallback != "never" and device.type != "cpu"
        self.reasons: dict[tuple[str | None, str | None], FallbackReason] = {}
        comparers = adapter.notify(lambda observer: observer.compare_ops(device, self.add)) if due.compare else {}
        self._comparer = next(iter(comparers.values()), None)
        self._convolves = False

    @contextlib.contextmanager
    def watching(self) -> Iterator[None]:
        """Watch the block's ops, and its torch functions too where those may be refused or are named by a rule."""
        can_refuse = self._device.type == "mps" or (
            self._device.type != "cpu" and not self._adapter.traits.has_attention
        )
        with contextlib.ExitStack() as stack:
            if self._context.can_watch_ops:
                stack.enter_context(self.active())
            if can_refuse or (self._device.type == "cpu" and self._context.has_user_rules_for_cpu):
                stack.enter_context(RetryOnCpuMode(self._on_refusal, self._avoids, self._on_result))
            yield

    def add(self, reason: FallbackReason) -> bool:
        """Take a reason to leave the device, and return whether the metric may."""
        self.reasons.setdefault((reason.op, reason.rule), reason)
        return self.reroutes

    def on_skipped(self, name: str, why: str) -> None:
        if self._comparer is not None:
            self._comparer.on_skipped(name, why)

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
            result = on_cpu.result_from_cpu(call)
            self.add(reason)
            return result

    def _handle(self, call: Call) -> object:
        self._convolves |= call.name == "aten::convolution"
        match = self._match(call.name, call.arguments)
        if match is not None and match.rule.exhausts_memory and self.reroutes and self._can_restart:
            raise Restart
        is_distrusted = self._distrust is not None and not is_transfer(call)
        if self._distrust is not None and is_distrusted:
            self.add(self._distrust)
        if match is not None or is_distrusted or (call.name, None) in self.reasons:
            return on_cpu.result_from_cpu(call) if self.reroutes else call.run()
        return call.run() if self._comparer is None else self._comparer.handle(call)

    def _match(self, op: str, arguments: Mapping[str, object]) -> Match | None:
        match = self._context.rules.match(op, arguments, self._device, in_metric=True)
        if match is not None:
            self.add(reasons.listed(match))
        return match

    # ---- one torch function ----------------------------------------------------------------------------------------

    def _avoids(self, function: str, args: Args, kwargs: Kwargs) -> bool:
        """Match a function such as `argsort`, which a user's rule may name and which a dispatch mode sees in pieces."""
        name = f"aten::{function}"
        if name not in self._context.rules.by_op(self._device) or not dispatcher.only_composes(name, self._device.type):
            return False
        if not any(tensor.device.type == self._device.type for tensor in trees.tensors((args, kwargs))):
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
    def acted_on(self, phase: MetricPhase, inputs: Sequence[object]) -> Iterator[None]:
        """Fall back after the block if its ops gave reason to, emit the events, and count the call as watched."""
        is_restarted = False
        try:
            yield
        except Restart:
            is_restarted = True  # the call that follows on the CPU emits the event
            raise
        finally:
            self._fall_back(phase, emit=not is_restarted)
        tries = 1 if self._comparer is None else self._comparer.finish(phase, inputs)
        is_complete = tries is not None and not self._due.is_postponed
        self._emit_what_was_not_checked(phase, is_complete)
        if is_complete and self._due.signature is not None and not (self.reasons and self.reroutes):
            seen = self._adapter.kin.seen.setdefault((phase, self._device.type), sampling.SeenSignatures())
            seen.count(self._due.signature, tries or 1)

    def _fall_back(self, phase: MetricPhase, emit: bool) -> None:
        adapter, device, found = self._adapter, self._device, list(self.reasons.values())
        if self.reroutes and found:
            for reason in found:
                adapter.fall_back(device, reason, phase)
            lasting = adapter.placement.cpu_fallbacks.get(device.type) or adapter.placement.compute_fallbacks.get(
                device.type
            )
            found = found if lasting is None else [lasting]
        if emit:
            for reason in found:
                adapter.emit_fallback(device, phase, reason)

    def _emit_what_was_not_checked(self, phase: MetricPhase, is_complete: bool) -> None:
        adapter, device = self._adapter, self._device
        if not is_complete:
            message = (
                f"Its {phase} was not fully compared with the CPU: checks had used up their share of the run's time. "
                "A later call will be; audit_budget=1 has every new shape checked at once."
            )
            adapter.emit(Code.BUDGET_SPENT, device, message)
        if self._convolves and adapter.min_dtype is not None and (mode := arithmetic.conv_mode(device.type)):
            adapter.emit_upcast(f"Switched off {mode.upper()} convolutions", device)
        if device.type == "mps" and devices.is_mps_fallback_enabled():
            message = (
                "PYTORCH_ENABLE_MPS_FALLBACK is set, so torch itself sends ops with no mps kernel to the CPU, and "
                "those fallbacks cannot be logged. Unset it to see them."
            )
            self._context.emit(Code.HIDDEN_FALLBACK, "torch", device, message, rule="mps-missing-ops")


def is_transfer(call: Call) -> bool:
    """Return whether the call only copies, and casts nothing."""
    if call.name not in ("aten::_to_copy", "aten::copy_"):
        return False
    return all(tensor.dtype == (call["dtype"] or call.args[0].dtype) for tensor in call.tensors)
