"""The check `precision`: trouble in 16-bit steps, true values for metrics, and what is wrong even in float32."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devicesafe._core.events import Code
from devicesafe._core.run import Check, Run

if TYPE_CHECKING:
    from devicesafe._core.metrics.adapter import MetricAdapter, MetricObserver

CODE_IF_BROKEN = Code.PRECISION_NOT_CHECKED


def for_run(run: Run) -> Check | None:
    if run.kind == "stage":
        from devicesafe._checks.precision.check import PrecisionCheck

        return PrecisionCheck(run)
    if run.kind == "script" or (run.kind == "guard" and run.audit is not None):
        from devicesafe._checks.precision.plain_loop import PlainLoopCheck

        return PlainLoopCheck(run)
    return None


def for_metric(adapter: MetricAdapter) -> MetricObserver:
    from devicesafe._checks.precision.metric_observer import PrecisionObserver

    return PrecisionObserver(adapter)
