"""The check's part in a stage, whatever the trainer: it follows the passes, and judges what was logged for each."""

from __future__ import annotations

import contextlib
import itertools
import math
from collections import Counter
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from torch import Tensor

from devicesafe._checks.logged.batch_values import BatchValues, Room
from devicesafe._checks.logged.decisions import Decisions, Monitor, go_by
from devicesafe._checks.logged.formulas import Batch
from devicesafe._checks.logged.judge import Judge
from devicesafe._checks.logged.passes import Feeding, Pass
from devicesafe._checks.logged.readings import Reading
from devicesafe._checks.logged.values import Logged
from devicesafe._core import trees
from devicesafe._core.compat import arithmetic
from devicesafe._core.compat.distributed import is_distributed
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code
from devicesafe._core.metrics.adapter import MetricAdapter, MetricPhase
from devicesafe._core.metrics.torchmetrics_adapter import TorchMetricsAdapter
from devicesafe._core.reports.stages import Work
from devicesafe._core.run import Check, Run, Step, Watcher

MAX_CALLS = 64  # of metrics in one step, whose values are followed
MAX_VALUES = 1024  # that are logged, or computed, for one pass
FIRST_CALLS = 8  # after which it shows whether only the metric object is logged
IDLE_PASSES = 2  # in which nothing was logged from a metric's call, after which it is no longer followed

_pass_numbers = itertools.count()  # for the whole process, since a metric outlives a stage


class LoggedCheck(Check):
    """A subclass says where passes begin and end, what is logged for them, and what monitors that."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.pass_: Pass | None = None  # of the latest step, until what was logged for it has been judged
        self.readings: dict[int, Reading] = {}  # by the id of the adapter
        self.logged_objects: set[int] = set()  # the ids of metrics that are logged themselves
        self.logged_per_loader: set[int] = set()  # and of those that are logged under a name for each loader
        self.decisions = Decisions()
        self._open: dict[bool, Pass] = {}  # by whether it is training
        self._logged: dict[bool, dict[str, Logged]] = {True: {}, False: {}}  # the same
        self._batch_values: dict[tuple[Pass, Hashable], BatchValues] = {}
        self._rooms: dict[int, Room] = {}
        self._calls_in_step: Counter[Hashable] = Counter()
        self._idle_passes: Counter[Hashable] = Counter()
        self._batch: object = None
        self._has_judged = False

    # ---- for a subclass --------------------------------------------------------------------------------------------

    def monitors(self) -> Iterable[Monitor]:
        return ()

    def describe_now(self) -> str | None:
        """Name the point of the run that a checkpoint would be saved at, or return None if none would."""
        return None

    @property
    def is_among_steps(self) -> bool:
        """Whether a `compute` now is a running value, and not that of a whole pass."""
        return self.run.is_in_step

    def other_true_value(self, logged: Logged) -> float | None:
        """Judge a value that comes from no metric. Return its true value for the whole pass, if that is known."""
        return None

    def begin_pass(self, is_training: bool, loader: int = 0) -> None:
        """Go on with the open pass of this kind, or begin one."""
        pass_ = self._open.get(is_training)
        if pass_ is None or pass_.loader != loader:
            pass_ = Pass(next(_pass_numbers) if pass_ is None else pass_.number, is_training, loader)
            self._forget(lambda old: old.is_training == is_training and old.number != pass_.number)
        self.pass_ = self._open[is_training] = pass_

    @property
    def ending_pass(self) -> Pass:
        assert self.pass_ is not None
        return self.pass_

    def logged_in(self, is_training: bool) -> dict[str, Logged]:
        return self._logged[is_training]

    def end_pass(self, is_training: bool, is_judged: bool = True) -> None:
        """Judge what has been logged for the open pass of this kind. That waits for the device."""
        logged, self._logged[is_training] = list(self._logged[is_training].values()), {}
        if self._open.pop(is_training, None) is None:
            return
        if is_judged:
            self._has_judged = self._has_judged or bool(logged or self.readings)
            self.decisions.follow(self.monitors())
            with suspended(hide_ops=True), arithmetic.no_autocast():
                self._judge(logged)
        self.readings, self._batch = {}, None
        self.pass_ = self._open.get(True)
        if self.pass_ is None:  # else the evaluation's values may still be logged at the end of the epoch
            self._forget(lambda old: True)

    @contextlib.contextmanager
    def guarded(self) -> Iterator[None]:
        """Switch the check off if the block raises. It is for what no hook of the run calls."""
        try:
            yield
        except Exception as error:
            self.context.switch_off("logged", error)

    def warn(self, code: Code, logged: Logged, message: str) -> None:
        if any(map(self.context.ignores_path, (logged.subject, *logged.names))):
            return
        deciders = self.decisions.deciders_of(logged.names)
        if deciders and code is Code.MEAN_NOT_CHECKED:
            self.run.work.caveats.append(f"{logged.subject}, which is monitored, was not checked. {message}")
        first = f"{go_by(deciders, 'this value')}. " if deciders else ""
        self.context.emit(code, logged.subject, self.run.device, first + message)

    # ---- as the steps go by ----------------------------------------------------------------------------------------

    def on_step_start(self, step: Step) -> Watcher | None:
        self._calls_in_step.clear()
        self._batch = step.batch
        return None

    def on_step_end(self) -> None:
        self._batch = None

    def add_batch_value(
        self,
        adapter: MetricAdapter,
        phase: MetricPhase,
        feeding: Feeding | None,
        inputs: Batch,
        result: object,
        exact: object,
    ) -> None:
        """Calls are told apart by their turn in the step, so a metric that is made in each step is followed too."""
        pass_ = self.ending_pass
        cls: Any = type(adapter.metric) if isinstance(adapter, TorchMetricsAdapter) else None
        kind: Hashable = (cls or adapter.metric, phase)
        self._calls_in_step[kind] += 1
        key: Hashable = (pass_.is_training, pass_.loader, kind, self._calls_in_step[kind])
        if self._idle_passes[key] >= IDLE_PASSES or self._calls_in_step.total() > MAX_CALLS:
            return
        if (found := self._batch_values.get((pass_, key))) is None:
            room = self._rooms.setdefault(pass_.number, Room())
            found = BatchValues(pass_, room, call_site.line_to_mend(), is_running=phase == "compute")
            self._batch_values[pass_, key] = found
        with suspended(hide_ops=True):
            found.add(adapter, feeding, inputs, result, exact)
        if found.series.count == FIRST_CALLS and self._is_logged_rightly(adapter, pass_):
            self._idle_passes[key] = IDLE_PASSES
        if found.scores_single_items:
            found.scores_single_items = _scores_one_item(self._batch, inputs)

    def _is_logged_rightly(self, adapter: MetricAdapter, pass_: Pass) -> bool:
        """Return whether the metric object itself is logged, and no mean of anything is taken over these steps."""
        all_logged = self._logged[pass_.is_training].values()
        is_logged = id(adapter.metric) in self.logged_objects
        return is_logged and not any(each.series.count for each in all_logged)

    def is_logged_in_training(self, metric: object) -> bool:
        return any(each.metric is metric for each in self._logged[True].values())

    def add_reading(self, reading: Reading) -> None:
        earlier = self.readings.get(id(reading.adapter))
        if len(self.readings) < MAX_VALUES and (earlier is None or earlier.mixture is None or reading.mixture):
            self.readings[id(reading.adapter)] = reading

    def _forget(self, is_old: Callable[[Pass], bool]) -> None:
        for pass_, key in [each for each in self._batch_values if is_old(each[0])]:
            found = self._batch_values.pop((pass_, key))
            self._rooms.pop(pass_.number, None)
            if found.series.count > 2:  # a sanity check says little, and programs often log nothing in it
                self._idle_passes[key] = 0 if found.was_matched else self._idle_passes[key] + 1

    def finish(self, work: Work) -> None:
        if not self.context.has_check("logged"):
            return
        if work.error is None:
            self.end_pass(is_training=False)
            self.end_pass(is_training=True)
        self._forget(lambda old: True)
        self.decisions.emit(self.context, self.run.device)
        if self._has_judged:
            work.looked_at.append("logged values")

    # ---- when a pass has ended -------------------------------------------------------------------------------------

    def _judge(self, all_logged: list[Logged]) -> None:
        judge = Judge(list(self._batch_values.values()), list(self.readings.values()), self.warn)
        for logged in all_logged:
            is_monitored = bool(self.decisions.deciders_of(logged.names))
            outcome = judge.of_logged(logged, is_monitored)
            true = outcome.true
            if true is None and logged.metric is None:
                true = self.other_true_value(logged)
            if is_monitored or logged.is_of_steps:
                self.warn_if_nan(logged, logged.value if outcome.value is None else outcome.value)
            self.decisions.add_subjects(logged.names, [logged.subject, *outcome.paths])
            if is_monitored and (now := self.describe_now()) is not None:
                self.decisions.add_values(logged.names, now, outcome.value, None if is_distributed() else true)
        judge.of_other_readings()

    def warn_if_nan(self, logged: Logged, value: float | None) -> None:
        """Warn unless it only follows from a loss or weights that are not finite, which has its own warning."""
        finiteness = self.run.finiteness
        if value is None or not math.isnan(value) or (finiteness and (finiteness.is_told or finiteness.read())):
            return
        line, now = f" at {logged.line}" if logged.line else "", self.describe_now()
        self.warn(Code.LOGGED_NAN, logged, f"The value{line} is NaN{f', in {now}' if now else ''}.")


def _scores_one_item(batch: object, inputs: Batch) -> bool:
    """Return whether the step's batch is one item, such as an image or a sequence, with many values to score."""
    first = next((each for each in trees.tensors(batch) if each.dim() and not each.is_nested), None)
    given = [each for each in (*inputs[0][:2], *inputs[1].values()) if isinstance(each, Tensor)]
    return first is not None and first.shape[0] == 1 and bool(given) and min(each.numel() for each in given) > 1
