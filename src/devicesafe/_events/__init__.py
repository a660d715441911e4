"""The process's events: one for each (kind, subject, op, rule), with a count of repeats."""

from __future__ import annotations

import dataclasses
import logging
import threading
from typing import Protocol

from devicesafe import _compat
from devicesafe._errors import plain
from devicesafe._events import relay

logger = logging.getLogger("devicesafe")

LEVELS = {
    "fault": logging.WARNING,
    "precision": logging.WARNING,
    "repair": logging.WARNING,
    "fallback": logging.WARNING,
    "unchecked": logging.INFO,
    "upcast": logging.INFO,
    "move": logging.INFO,
}

Key = tuple[str, str, str | None, str | None]


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that devicesafe did, or could not do.

    `subject` is the metric's or the module's path, `op` a name such as `aten::cumsum`, and `rule` a catalogue id.
    """

    kind: str
    subject: str
    op: str | None
    rule: str | None
    device: str
    message: str
    count: int = 1

    @property
    def key(self) -> Key:
        return (self.kind, self.subject, self.op, self.rule)

    def __str__(self) -> str:
        times = f" ({self.count} times)" if self.count > 1 else ""
        return plain(f"[{self.kind}] {self.subject}: {self.message}{times}")


class Listener(Protocol):
    def add(self, event: Event) -> object:
        """Take note of one occurrence."""


class Tally:
    """Events with their counts."""

    def __init__(self) -> None:
        self.first: dict[Key, Event] = {}
        self.counts: dict[Key, int] = {}

    def add(self, event: Event) -> bool:
        """Returns whether it is the first of its key."""
        key = (event.kind, event.subject, event.op, event.rule)
        count = self.counts[key] = self.counts.get(key, 0) + 1
        if count == 1:
            self.first[key] = event
        return count == 1

    def events(self) -> list[Event]:
        return [dataclasses.replace(event, count=self.counts[key]) for key, event in list(self.first.items())]


_lock = threading.RLock()
_tally = Tally()
listeners: list[Listener] = []  # those of the runs in progress
elsewhere: dict[Key, set[int]] = {}  # on rank 0, the other ranks that have had each warning


def events(clear: bool = False) -> list[Event]:
    """This process's events, oldest first. With `clear=True` they are also forgotten.

    >>> _ = events(clear=True)
    >>> events()
    []
    """
    global _tally
    with _lock:
        found = _tally.events()
        if clear:
            _tally = Tally()
    return found


def record(event: Event, listener: Listener | None = None) -> None:
    """Count one occurrence, log it if it is the first, and tell the runs in progress and `listener`."""
    with _lock:
        is_new = _tally.add(event)
        for each in listeners and dict.fromkeys(listeners):
            each.add(event)
        if listener is not None and listener not in listeners:
            listener.add(event)
    if is_new:
        rank, level = _compat.global_rank(), LEVELS[event.kind]
        logger.log(logging.DEBUG if rank else level, "devicesafe %s", str(event))
        if rank and level >= logging.WARNING:
            relay.send({"rank": rank, **dataclasses.asdict(event)})


def log_other_ranks() -> None:
    """On rank 0, log the warnings that other ranks have had and it has not."""
    for fields in () if _compat.global_rank() else relay.receive():
        rank, event = fields.pop("rank"), Event(**fields)
        if event.key not in _tally.first and event.key not in elsewhere:
            logger.log(LEVELS[event.kind], "devicesafe on rank %d: %s", rank, str(event))
        elsewhere.setdefault(event.key, set()).add(rank)
