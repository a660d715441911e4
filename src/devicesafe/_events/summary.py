"""The few lines that end a stage."""

from __future__ import annotations

import logging
import sys
from pathlib import Path

from devicesafe._events import recording
from devicesafe._events.event import LEVELS, Event, EventKey
from devicesafe._text import counted, escape_controls, first_few

_NAMES_SHOWN = 4
_shown: set[EventKey] = set()


def was_shown(event: Event) -> bool:
    return event.key in _shown


def show(stage: str, events: list[Event], metrics: int, steps: int, log: Path | None) -> None:
    """Print a stage's summary, on rank 0. `metrics` were protected, and `steps` were audited."""
    own = {event.key for event in events}
    _shown.update(own)
    rows = {kind: [_name(event.key) for event in events if event.kind == kind] for kind in LEVELS}
    for key, ranks in recording.take_other_ranks().items():
        if key not in own:
            rows[key.kind].insert(0, f"{_name(key)} on rank {', '.join(map(str, sorted(ranks)))}")
    number = sum(map(len, rows.values()))
    facts = [f"{counted(metrics, 'metric')} protected"]
    if steps:
        facts.append(f"{counted(steps, 'step')} audited")
    facts.append(counted(number, "event") if number else "no events")
    lines = [f"devicesafe summary of {stage}: {', '.join(facts)}."]
    lines += [
        f"  {kind:<10}{first_few(list(dict.fromkeys(names)), _NAMES_SHOWN)}" for kind, names in rows.items() if names
    ]
    if number:
        lines.append(f"  Details: devicesafe.events(), or {log}" if log else "  Details: devicesafe.events()")
    _print("\n".join(map(escape_controls, lines)))


def _name(key: EventKey) -> str:
    return f"{key.subject} ({key.op})" if key.op else key.subject


def _print(text: str) -> None:
    logger = recording.logger
    if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.INFO):
        print(text, file=sys.stderr)  # nobody has set up logging, which would hide it
    else:
        logger.info("%s", text)
