"""The check's part in one metric: it hands on a batch's true values, and warns of what float32 cannot hold either."""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager

from devicesafe._checks.precision import float32_limits
from devicesafe._checks.precision.accumulation import Accumulation
from devicesafe._checks.precision.check import PrecisionCheck
from devicesafe._checks.precision.true_values import TrueValues
from devicesafe._core.dispatch import call_site
from devicesafe._core.events import Event
from devicesafe._core.metrics.adapter import MetricAdapter, MetricCall, MetricObserver


class _ThisThread(threading.local):
    is_in_a_call = False  # whose inputs have been seen to; the calls that it makes get what it hands on


_this_thread = _ThisThread()


@contextlib.contextmanager
def _in_a_call() -> Iterator[None]:
    _this_thread.is_in_a_call = True
    try:
        yield
    finally:
        _this_thread.is_in_a_call = False


def _true_values_for(call: MetricCall) -> TrueValues | None:
    check = None if call.stage is None else call.stage.checks.get("precision")
    return check.true_values if isinstance(check, PrecisionCheck) and check.true_values else None


class PrecisionObserver(MetricObserver):
    def __init__(self, adapter: MetricAdapter) -> None:
        super().__init__(adapter)
        self._sums = Accumulation(is_one_of_many=adapter.kin.are_many)
        self._limits = float32_limits.LimitChecks(float32_limits.for_metric(adapter.metric))
        self._function_test = float32_limits.test_for(adapter.metric)
        self._function_calls = 0

    def around_call(self, call: MetricCall) -> AbstractContextManager[None] | None:
        if call.phase == "compute":
            return None
        adapter = self.adapter
        if call.phase != "forward" and self._sums.is_due(call.inputs) and not adapter.traits.has_parameters:
            call.method = self._sums.watched(call.method, adapter.tensor_states, lambda event: self._emit([event]))
        if _this_thread.is_in_a_call or (true_values := _true_values_for(call)) is None:
            return None
        if call.stage is not None and call.stage.thread != threading.get_ident():
            # The trainer may have gone on to another batch by now.
            true_values.check_uncorrected(call, "Call it in the trainer's thread")
        else:
            restored = true_values.restore(call)
            call.args, call.kwargs = restored.args, restored.kwargs
        return _in_a_call()

    def after_call(self, call: MetricCall) -> None:
        adapter = self.adapter
        if call.phase == "call":
            self._check_function(call)
        elif self._limits.limit is not None and call.phase == "update":
            self._emit(self._limits.note(adapter.metric, call.args, call.kwargs))
        elif self._limits.limit is not None and call.phase == "compute":
            is_for_one_batch = adapter.calls.in_forward or adapter.options.computes_per_batch
            self._emit(self._limits.check(adapter.metric, is_for_one_batch))

    def _check_function(self, call: MetricCall) -> None:
        self._function_calls += 1
        test, min_dtype = self._function_test, self.adapter.min_dtype
        if test is not None and min_dtype is not None and self._function_calls <= float32_limits.BATCH_CHECKS:
            events = float32_limits.check_function(test, call.args, call.kwargs, min_dtype)
            where = f"In its call at {call_site.user_line()}"
            self._emit(dataclasses.replace(event, message=f"{where}: {event.message}") for event in events)

    def after_stock_call(self, call: MetricCall, where: str) -> None:
        if (true_values := _true_values_for(call)) is not None:
            true_values.check_uncorrected(call, f"It is {where}. Call it outside that")

    def before_compute(self) -> None:
        adapter = self.adapter
        self._emit(self._sums.check_large_counts())
        if not adapter.options.computes_per_batch and not isinstance(self._limits.limit, float32_limits.Stall):
            self._emit(self._sums.check(adapter.tensor_states, adapter.update_count))

    def on_reset(self) -> None:
        if not self.adapter.options.computes_per_batch:
            self._limits.reset()

    def _emit(self, events: Iterable[Event]) -> None:
        options = self.adapter.options
        for event in events:
            if event.rule not in options.context.config.ignore:
                options.context.record(
                    dataclasses.replace(event, subject=options.path, device=str(self.adapter.device))
                )
