"""Judging the values that were logged for a pass, by the metrics that they came from. That waits for the device."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Sequence
from typing import NamedTuple

from devicesafe._checks.logged import readings, values
from devicesafe._checks.logged.batch_values import BatchValues, Truth
from devicesafe._checks.logged.readings import Mixture, Reading
from devicesafe._checks.logged.series import is_off
from devicesafe._checks.logged.values import Logged, Source
from devicesafe._core.compat.distributed import is_distributed
from devicesafe._core.events import Code
from devicesafe._core.metrics import states
from devicesafe._core.metrics.adapter import MetricAdapter
from devicesafe._core.metrics.torchmetrics_adapter import TorchMetricsAdapter, adapter_of

Warn = Callable[[Code, Logged, str], None]


class Outcome(NamedTuple):
    value: float | None
    true: float | None
    paths: list[str]  # of the metrics that it came from


class Judge:
    def __init__(self, batch_values: Sequence[BatchValues], all_readings: Sequence[Reading], warn: Warn) -> None:
        self._batch_values, self._readings, self._warn = batch_values, all_readings, warn
        self._unclaimed = {id(each): each for each in all_readings}  # by any logged value

    def of_logged(self, logged: Logged, is_monitored: bool) -> Outcome:
        candidates = [each for each in self._readings if is_monitored or _may_be_off(each)]
        found = list(values.readings_of(logged, candidates))
        if found:
            reading, column, factor = min(found, key=lambda each: each[0].mixture is None)
            self._unclaimed.pop(id(reading), None)
            outcome = self._of_reading(logged, reading, column, factor)
            paths = [path for each, _, _ in found for path in _paths_of(each.adapter)]
            return outcome._replace(paths=[*paths, *outcome.paths])
        if logged.metric is not None:
            return Outcome(None, None, [])
        outcome = self._of_mean(logged)
        return outcome._replace(value=logged.value) if is_monitored else outcome

    def of_other_readings(self) -> None:
        """Judge what the program has computed, and may have logged or printed in a way that is not seen."""
        for reading in filter(_may_be_off, self._unclaimed.values()):
            column = None if reading.mixture is None else reading.mixture.worst_column()
            self._of_reading(Logged(reading.adapter.options.path, (), reading.line), reading, column or 0, 1)

    # ---- a value of `compute` --------------------------------------------------------------------------------------

    def _of_reading(self, logged: Logged, reading: Reading, column: int, factor: float) -> Outcome:
        value = reading.values[column] * factor if column < len(reading.values) else None
        if reading.mixture is not None:
            return Outcome(value, self._of_mixture(logged, reading, reading.mixture, column, factor), [])
        if value is None or not _is_a_mean(reading):
            return Outcome(value, value, [])
        outcome = self._of_mean(dataclasses.replace(logged, number=value, metric=None))
        return Outcome(value, outcome.true if outcome.paths else value, outcome.paths)

    def _of_mixture(
        self, logged: Logged, reading: Reading, mixture: Mixture, column: int, factor: float
    ) -> float | None:
        figures, true = "", None
        if mixture.given is not None and mixture.true is not None and column < len(mixture.true):
            given, true = mixture.given[column] * factor, mixture.true[column] * factor
            if not is_off(given, true):
                return true
            figures = f"It is {given:.4g}{on_this_rank()}, where this pass alone gives {true:.4g}. "
        elif column < len(reading.values):
            figures = f"It is {reading.values[column] * factor:.4g}. "
        path, line = reading.adapter.options.path, logged.line or reading.line
        subject = "Its value" if path == logged.subject else f"The value of {path}"
        self._warn(Code.PASSES_MIXED, logged, f"{subject} at {line} mixes {mixture.what}. {figures}{mixture.cure}")
        return true

    # ---- a mean of batches' values ---------------------------------------------------------------------------------

    def _of_mean(self, logged: Logged) -> Outcome:
        sources = list(values.sources_of(logged, self._batch_values))
        # One number, or a constant, may agree by chance. So that counts only if no `compute` explains it better.
        is_weak = bool(sources) and (logged.is_one_number or (logged.means is not None and logged.means.is_constant))
        if is_weak:
            computed = {id(each.adapter) for each in self._readings}
            sources = [each for each in sources if id(each.values.adapter) not in computed]
            if list(values.readings_of(logged, [each for each in self._readings if not _is_a_mean(each)])):
                sources = []
        if not sources or (value := logged.value) is None:
            return Outcome(None, None, [])
        for source in sources:
            source.values.was_matched = True
        paths = [path for source in sources for path in _paths_of(source.values.adapter)]
        if any(each.values.is_loss or each.values.scores_single_items for each in sources):
            return Outcome(value, None, paths)
        truths = [(each, truth) for each in sources if (truth := each.values.truth(each.column)) is not None]
        if not truths:
            message = f"It is a mean of batches' values of {paths[0]}, which could not be computed for the whole pass."
            if not is_weak:
                self._warn(Code.MEAN_NOT_CHECKED, logged, message)
            return Outcome(value, None, paths)
        # Several metrics may agree on every batch. If the value is right for one of them, it may be that one's.
        right = [(source, truth) for source, truth in truths if not _is_wrong(value, source, truth)]
        source, truth = (right or truths)[0]
        if not right:
            self._warn(Code.MEAN_OF_BATCHES, logged, _describe_mean(logged, value, source, truth))
        return Outcome(value, None if truth.sample else truth.value * source.factor, paths)


def _is_wrong(value: float, source: Source, truth: Truth) -> bool:
    found, column, factor = source
    if not is_off(value if truth.mean is None else truth.mean * factor, truth.value * factor):
        return False
    return not found.is_a_total(column, truth) and not found.is_off_by_rounding_alone(column, truth)


def _describe_mean(logged: Logged, value: float, source: Source, truth: Truth) -> str:
    found, true = source.values, truth.value * source.factor
    path, whole = found.adapter.options.path, "epoch" if found.pass_.is_training else "evaluation"
    what = "running values" if found.is_running else "batches' values"
    figures = f"Over the whole {whole} it is {true:.4g}."
    if truth.mean is not None:
        figures = (
            f"A sample of {truth.sample} has a mean of {truth.mean * source.factor:.4g}, and gives {true:.4g} as one."
        )
    cure = "Update a metric object of that kind in each step, and log the object, or its compute() at the end."
    if isinstance(found.adapter, TorchMetricsAdapter):
        cure = "Log the metric object itself; or log its compute() at the end, and then reset() it."
    return (
        f"The value at {logged.line or found.line}, {value:.4g}{on_this_rank()}, is the mean of "
        f"{found.series.count:,} {what} of {path}. {figures} {cure}"
    )


def on_this_rank() -> str:
    return " on this rank" if is_distributed() else ""


def _is_a_mean(reading: Reading) -> bool:
    return readings.is_kind(reading.adapter.metric, "MeanMetric")


def _may_be_off(reading: Reading) -> bool:
    return reading.mixture is not None or _is_a_mean(reading)


def _paths_of(adapter: MetricAdapter) -> list[str]:
    if not isinstance(adapter, TorchMetricsAdapter):
        return [adapter.options.path]
    return [each.options.path for each in map(adapter_of, states.family(adapter.metric)) if each is not None]
