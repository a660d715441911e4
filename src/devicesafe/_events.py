"""The process's events: one for each (kind, subject, op, rule), with a count of repeats."""

from __future__ import annotations

import dataclasses
import logging
import threading
from collections import Counter
from typing import Protocol

from devicesafe._errors import plain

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
    def add(self, event: Event) -> None:
        """Take note of one occurrence."""


class Tally:
    """Events with their counts."""

    def __init__(self) -> None:
        self.first: dict[Key, Event] = {}
        self.counts: Counter[Key] = Counter()

    def add(self, event: Event) -> None:
        key = event.key
        self.first.setdefault(key, event)
        self.counts[key] += 1

    def events(self) -> list[Event]:
        return [dataclasses.replace(event, count=self.counts[key]) for key, event in list(self.first.items())]


_lock = threading.RLock()
_tally = Tally()
listeners: list[Listener] = []  # those of the runs in progress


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
        is_new = event.key not in _tally.first
        _tally.add(event)
        for each in dict.fromkeys(listeners):
            each.add(event)
        if listener is not None and listener not in listeners:
            listener.add(event)
    if is_new:
        logger.log(LEVELS[event.kind], "devicesafe %s", str(event))
