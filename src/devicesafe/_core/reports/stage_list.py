"""The stages of a log or of a callback, in bounded memory."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable

from devicesafe._core.reports.stages import LISTS, Coverage, StageRecord

_MOST_LINES = 100  # of each list in a record that stands for many stages


class StageList:
    """Pairs each stage's start with its end. Once there is no room, stages that came out alike are added up.

    `passes` is the coverage gate, so that a sum never hides a stage that fails it.
    """

    def __init__(self, room: int, passes: Callable[[StageRecord], bool]) -> None:
        self._room, self._passes = room, passes
        self._listed: list[StageRecord] = []
        self._open: dict[Hashable, list[int]] = {}  # places in the list
        self._open_unlisted: dict[Hashable, tuple[StageRecord, int]] = {}  # each with the number that it stands for
        self._sums: dict[Hashable, StageRecord] = {}
        self._size = self.count = 0

    def add(self, record: StageRecord, size: int) -> None:
        self._size += size
        self.count -= record.is_trial
        key, has_room = (record.stage, record.rank), self._size <= self._room
        start, unlisted = self._open_unlisted.pop(key, (record, 0))
        if not record.has_ended:
            self.count += 1
            if has_room:
                self._open.setdefault(key, []).append(len(self._listed))
                self._listed.append(record)
            else:
                self._open_unlisted[key] = start, unlisted + 1
        elif unlisted:
            if unlisted > 1:
                self._open_unlisted[key] = start, unlisted - 1
            self._add_up(record)
        elif self._open.get(key):
            self._listed[self._open[key].pop()] = record
        else:
            self.count += 1
            if has_room:
                self._listed.append(record)
            else:
                self._add_up(record)

    def _add_up(self, record: StageRecord) -> None:
        has_checks = bool(record.coverage.total.distinct or record.graphs)
        outcome = (record.error, record.is_idle, record.is_trial, record.needs_no_audit, has_checks)
        key = (record.stage, record.rank, record.device, *outcome, self._passes(record))
        self._sums[key] = _together(self._sums[key], record) if key in self._sums else record

    def records(self) -> list[StageRecord]:
        """List the stages, without a tuner's trials."""
        found = (*self._listed, *self._sums.values(), *(start for start, _ in self._open_unlisted.values()))
        return [record for record in found if not record.is_trial]


def _together(first: StageRecord, second: StageRecord) -> StageRecord:
    changes = {"coverage": Coverage.together([first.coverage, second.coverage])}
    for name in ("seconds", "steps", "audited_steps", "graphs", "graphs_checked", "checked_earlier"):
        changes[name] = getattr(first, name) + getattr(second, name)
    lists = {name: list(dict.fromkeys(getattr(first, name) + getattr(second, name)))[:_MOST_LINES] for name in LISTS}
    return dataclasses.replace(first, **changes, **lists)  # type: ignore[arg-type]
