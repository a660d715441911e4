"""The few lines that end a stage."""

from __future__ import annotations

import logging
import sys

from devicesafe import _events
from devicesafe._errors import counted, plain
from devicesafe._events import Event, Key

_NAMES_SHOWN = 4
shown: set[Key] = set()  # the events that a summary has had


def show(stage: str, events: list[Event], metrics: int, steps: int, log: object) -> None:
    """For rank 0. `metrics` were protected, `steps` were audited, and `log` is the log file's path, if any."""
    _events.log_other_ranks()
    own = {event.key for event in events}
    shown.update(own)
    rows = {kind: [_name(e.subject, e.op) for e in events if e.kind == kind] for kind in _events.LEVELS}
    for key, ranks in _events.elsewhere.items():
        if key not in own:
            rows[key[0]].insert(0, f"{_name(key[1], key[2])} on rank {', '.join(map(str, sorted(ranks)))}")
    _events.elsewhere.clear()
    number = sum(map(len, rows.values()))
    head = f"devicesafe summary of {stage}: {counted(metrics, 'metric')} protected"
    head += f", {counted(steps, 'step')} audited" if steps else ""
    lines = [f"{head}, {counted(number, 'event') if number else 'no events'}."]
    for kind, names in rows.items():
        more = f", and {len(names) - _NAMES_SHOWN} more" if len(names) > _NAMES_SHOWN else ""
        if names:
            lines.append(plain(f"  {kind:<10}{', '.join(names[:_NAMES_SHOWN])}{more}"))
    if number:
        lines.append(plain(f"  Details: devicesafe.events(){f', or {log}' if log else ''}"))
    logger = _events.logger
    if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.INFO):
        print("\n".join(lines), file=sys.stderr)  # nobody has set up logging, which would hide it
    else:
        logger.info("%s", "\n".join(lines))


def _name(subject: str, op: str | None) -> str:
    return f"{subject} ({op})" if op else subject
