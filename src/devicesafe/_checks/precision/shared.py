"""What the parts of the check of 16-bit steps share."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from devicesafe._core.compat import arithmetic
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code, Event

Emit = Callable[[Event], None]


def warning(code: Code, subject: str, message: str, op: str | None = None, rule: str | None = None) -> Event:
    """Make an event that may never be emitted. Its device is filled in when it is."""
    return Event.of(code, subject, "any", message, op, rule)


def metric_warning(code: Code, message: str, rule: str | None = None) -> Event:
    """Do the same for a metric, whose path is filled in too."""
    return warning(code, "", message, rule=rule)


@contextlib.contextmanager
def checking(context: RunContext) -> Iterator[None]:
    """Hide the block's ops, and switch the check off if it raises. It is for what no hook of the run calls."""
    try:
        with suspended(hide_ops=True), arithmetic.no_autocast(), torch.no_grad():
            yield
    except Exception as error:
        context.switch_off("precision", error)
