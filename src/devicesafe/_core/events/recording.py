"""Counting and logging events: for the process, for the runs that each belongs to, and for rank 0."""

from __future__ import annotations

import contextlib
import dataclasses
import logging
import os
import threading
from collections.abc import Iterator, Sequence
from typing import Protocol

from devicesafe._core.compat import distributed
from devicesafe._core.events.event import LEVELS, Event, EventKey
from devicesafe._core.terminal import clear_of_progress_bars

logger = logging.getLogger("devicesafe")


@dataclasses.dataclass
class Entry:
    """An event's first occurrence, and how often it has occurred."""

    event: Event
    count: int = 0


class Sink(Protocol):
    def entry_for(self, event: Event) -> Entry:
        """Return the entry that counts this event, and make one if there is none. The caller raises its count."""


class Tally:
    """Events in memory, oldest first."""

    def __init__(self) -> None:
        self._entries: dict[EventKey, Entry] = {}

    def __contains__(self, key: EventKey) -> bool:
        return key in self._entries

    def entry_for(self, event: Event) -> Entry:
        return self._entries.setdefault(event.key, Entry(event))

    def events(self) -> list[Event]:
        return [dataclasses.replace(entry.event, count=entry.count) for entry in list(self._entries.values())]

    def clear(self) -> None:
        self._entries.clear()


lock = threading.RLock()
_process = Tally()
for_every_event: list[Sink] = []  # of this process, in any thread
_listeners: list[tuple[int, Sequence[Sink]]] = []  # the sinks that get each thread's events
# Only rank 0 prints, so the others leave their warnings here.
_for_rank_0 = distributed.Mailbox("warnings")
_stage_tallies: list[Tally] = []  # each stage shows its warnings, even those that an earlier one has had
_routine_shown: set[str] = set()
_summarised: set[EventKey] = set()
_other_ranks: dict[EventKey, tuple[Event, set[int]]] = {}  # on rank 0, the other ranks that have had each warning


def events(clear: bool = False) -> list[Event]:
    """Return this process's events, oldest first. With `clear=True`, also forget them.

    >>> _ = events(clear=True)
    >>> events()
    []
    """
    with lock:
        found = _process.events()
        if clear:
            _process.clear()
            _routine_shown.clear()
    return found


def mark_summarised(shown: Sequence[Event]) -> None:
    _summarised.update(event.key for event in shown)


def not_yet_summarised() -> list[Event]:
    """List this process's events that no stage's summary has counted."""
    return [event for event in events() if event.key not in _summarised]


@contextlib.contextmanager
def listening(sinks: Sequence[Sink]) -> Iterator[None]:
    """Send `sinks` each event that this thread records during the block. Other threads' runs keep their own."""
    run = (threading.get_ident(), sinks)
    with lock:
        _listeners.append(run)
    try:
        yield
    finally:
        with lock:
            _listeners[:] = [each for each in _listeners if each is not run]


@contextlib.contextmanager
def showing_warnings_again(tally: Tally) -> Iterator[None]:
    """Log each warning that is new to this tally, during the block."""
    _stage_tallies.append(tally)
    try:
        yield
    finally:
        _stage_tallies.remove(tally)


def record(event: Event, sinks: Sequence[Sink] = ()) -> None:
    """Count one occurrence in the process, in `sinks` and in this thread's runs, and log it if it is the first."""
    thread = threading.get_ident()
    with lock:
        is_new = event.key not in _process
        listeners = [sink for owner, each in _listeners if owner == thread for sink in each]
        if event.is_warning and not is_new:
            is_new = any(tally in listeners and event.key not in tally for tally in _stage_tallies)
        entries = [sink.entry_for(event) for sink in dict.fromkeys([_process, *for_every_event, *sinks, *listeners])]
        for entry in entries:
            entry.count += 1
    if is_new:
        _log(event)
    if event.is_warning and any(entry.count == 1 for entry in entries):  # it is new to some run, if not to the process
        if (rank := distributed.global_rank()) != 0:
            _for_rank_0.send([rank, event.to_dict()])


def _log(event: Event) -> None:
    level = LEVELS[event.kind] if distributed.global_rank() == 0 else logging.DEBUG
    if not event.is_warning:  # the first line of a sort says it all, and the summary names the others' subjects
        sort = event.kind if event.kind == "upcast" else event.code
        level = logging.DEBUG if sort in _routine_shown else level
        _routine_shown.add(sort)
    _show(level, f"devicesafe {event}")


def _show(level: int, line: str) -> None:
    if logger.isEnabledFor(level):
        with clear_of_progress_bars():
            logger.log(level, "%s", line)


def log_other_ranks() -> None:
    """On rank 0, log the warnings that other ranks have had and it has not."""
    if distributed.global_rank() != 0:
        return
    for rank, fields in _for_rank_0.receive():
        event = Event(**fields)
        if event.key not in _process and event.key not in _other_ranks:
            _show(LEVELS[event.kind], f"devicesafe on rank {rank}: {event}")
        _other_ranks.setdefault(event.key, (event, set()))[1].add(rank)


def take_other_ranks() -> dict[Event, set[int]]:
    """Return the ranks that have had each warning since the last call."""
    log_other_ranks()
    found = dict(_other_ranks.values())
    _other_ranks.clear()
    return found


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=lock.acquire, after_in_parent=lock.release, after_in_child=lock.release)
