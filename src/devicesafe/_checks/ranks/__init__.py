"""The check `ranks`: the items that a distributed sampler repeats, and what `self.log(sync_dist=True)` reduces."""

from __future__ import annotations

from typing import TYPE_CHECKING

from devicesafe._core.run import Check, Run

if TYPE_CHECKING:
    from devicesafe._core.metrics.adapter import MetricAdapter, MetricObserver


def for_run(run: Run) -> Check | None:
    if run.framework != "lightning" or run.trainer.world_size == 1:
        return None
    from devicesafe._checks.ranks.check import RanksCheck

    return RanksCheck(run)


def for_metric(adapter: MetricAdapter) -> MetricObserver:
    from devicesafe._checks.ranks.metric_observer import RanksObserver

    return RanksObserver(adapter)
