"""The check `logged`: logged values that are not what their names say. It only warns."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devicesafe._core.run import Check, Run

if TYPE_CHECKING:
    from devicesafe._core.metrics.adapter import MetricAdapter, MetricObserver


def for_run(run: Run) -> Check | None:
    if run.framework == "lightning":
        from devicesafe._checks.logged.lightning import LightningCheck

        return LightningCheck(run)
    if run.framework == "composer":
        from devicesafe._checks.logged.composer import ComposerCheck

        return ComposerCheck(run)
    if run.framework == "transformers":
        from devicesafe._checks.logged.transformers import TransformersCheck

        return TransformersCheck(run)
    return None


def for_metric(adapter: MetricAdapter) -> MetricObserver:
    from devicesafe._checks.logged.metric_observer import LoggedObserver

    return LoggedObserver(adapter)
