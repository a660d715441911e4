"""The check's part in one metric or function: it tells the stage's check of batches' values, and of each `compute`."""

from __future__ import annotations

import threading

from devicesafe._checks.logged import readings
from devicesafe._checks.logged.check import LoggedCheck
from devicesafe._checks.logged.formulas import Batch
from devicesafe._checks.logged.passes import Feeding, Pass
from devicesafe._checks.logged.readings import Reading
from devicesafe._checks.logged.series import as_row
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat import transforms
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.metrics.adapter import Args, Kwargs, MetricAdapter, MetricCall, MetricObserver, MetricPhase
from devicesafe._core.metrics.torchmetrics_adapter import TorchMetricsAdapter
from devicesafe._core.run import runs_in_progress

# Each call of these scores one query or one recording, or gives no score. A mean of such calls is what is wanted.
_OF_ONE_ITEM = tuple(f"torchmetrics.functional.{name}." for name in ("retrieval", "audio", "pairwise"))


def _check_in_this_thread() -> LoggedCheck | None:
    stages = runs_in_progress("stage")
    if not stages or stages[0].thread != threading.get_ident() or not stages[0].context.has_check("logged"):
        return None
    check = stages[0].checks.get("logged")
    return check if isinstance(check, LoggedCheck) and check.pass_ is not None else None


class LoggedObserver(MetricObserver):
    def __init__(self, adapter: MetricAdapter) -> None:
        super().__init__(adapter)
        metric = adapter.metric
        self._object = adapter if isinstance(adapter, TorchMetricsAdapter) else None
        self._is_aggregator = self._object is not None and readings.is_kind(metric, "BaseAggregator", "Running")
        self._gives_batch_values = not self._is_aggregator and not metric.__module__.startswith(_OF_ONE_ITEM)
        self.feeding = Feeding()
        self._training_pass: Pass | None = None  # the latest that has fed it
        self._interrupted_pass: Pass | None = None  # the latest of those after which an evaluation has fed it
        self._inputs: Batch | None = None  # of the call in progress, with the true values that another check has given

    def around_call(self, call: MetricCall) -> None:
        if call.phase == "compute" or self.adapter.calls.in_forward or (check := _check_in_this_thread()) is None:
            return
        if call.phase != "update":
            self._inputs = call.args, call.kwargs
        if self._object is None or check.pass_ is None or self.feeding.latest == check.pass_:
            return
        is_fed_once_an_epoch = self._is_aggregator and not check.run.is_in_step
        if not is_fed_once_an_epoch and not readings.is_meant_to_span(self._object) and not transforms.is_traced():
            if check.pass_.is_training:
                self._training_pass = check.pass_
            else:
                self._interrupted_pass = self._training_pass
            with suspended(hide_ops=True):
                self.feeding.begin(check.pass_, self._object.metric, is_counted=call.phase == "update")

    def on_result(self, phase: MetricPhase, args: Args, kwargs: Kwargs, result: object) -> None:
        inputs, self._inputs = self._inputs or (args, kwargs), None
        check = _check_in_this_thread()
        if check is None or check.pass_ is None or self.adapter.options.computes_per_batch:
            return
        if phase == "compute" and not check.is_among_steps:
            if (reading := check.readings.get(id(self.adapter))) is not None:
                with suspended(hide_ops=True):
                    reading.row = as_row(result)
        elif self._gives_batch_values and not (phase == "compute" and check.pass_.is_training):
            feeding = self.feeding if self.feeding.latest == check.pass_ else None
            is_object = self._object is not None and phase == "forward"
            exact = tm_compat.batch_value(self.adapter.metric) if is_object else None
            check.add_batch_value(self.adapter, phase, feeding, inputs, result, result if exact is None else exact)

    def before_compute(self) -> None:
        check = _check_in_this_thread()
        if self._object is None or check is None or check.pass_ is None or check.is_among_steps:
            return
        with suspended(hide_ops=True):
            is_per_loader = id(self._object.metric) in check.logged_per_loader
            mixture = readings.mixture_in(self._object, self.feeding, check.ending_pass, is_per_loader)
        if (
            mixture is None
            and self._interrupted_pass == check.pass_
            and check.is_logged_in_training(self._object.metric)
        ):
            mixture = readings.SHARED  # it was reset for the evaluation, so the epoch's training batches are lost
        check.add_reading(Reading(self._object, call_site.line_to_mend(), mixture))

    def on_reset(self) -> None:
        if self._object is not None and self.feeding.latest is not None:
            with suspended(hide_ops=True):
                self.feeding.end(self._object.metric)
            self.feeding = Feeding()

    def on_shared_states(self, leader: MetricAdapter) -> None:
        """Only the first of a compute group gets `update`, so what has gone into its states is in these too."""
        observer = leader.observers.get("logged")
        if isinstance(observer, LoggedObserver):
            self.feeding.follow(observer.feeding)
