"""All the stages of one callback, so that a later one does not erase what an earlier one found."""

from __future__ import annotations

import dataclasses

from devicesafe._core.events import Event, EventKey
from devicesafe._core.reports import views
from devicesafe._core.reports.report import Report
from devicesafe._core.reports.stage_list import StageList
from devicesafe._core.reports.stages import StageRecord

MOST_LISTED = 32  # earlier stages; later ones that came out alike are added up


class History:
    def __init__(self) -> None:
        self._earlier = StageList(MOST_LISTED, lambda stage: True)
        self._latest: StageRecord | None = None
        self._events: dict[EventKey, tuple[Event, set[int]]] = {}

    def add(self, record: StageRecord, events: views.EventsWithRanks) -> None:
        if self._latest is not None:
            self._earlier.add(self._latest, size=1)
        self._latest = record
        for event, ranks in events.items():
            if event.key in self._events:
                first, earlier_ranks = self._events[event.key]
                event, ranks = dataclasses.replace(first, count=first.count + event.count), {*earlier_ranks, *ranks}
            self._events[event.key] = event, set(ranks)

    def report(self) -> Report:
        assert self._latest is not None
        records = [*self._earlier.records(), self._latest]
        names = ", ".join(dict.fromkeys(record.name for record in records))
        report = Report("stage", f"{names}, {self._latest.device}")
        has_other_ranks = any(ranks != {self._latest.rank} for _, ranks in self._events.values())
        views.add_events(report, dict(self._events.values()), names_ranks=has_other_ranks)
        views.add_stages(report, records)
        return report
