"""The private parts of tqdm and Rich. It imports neither, and does nothing where those parts have moved."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from contextlib import AbstractContextManager


def tqdm_cleared() -> AbstractContextManager[None]:
    """With no bar, tqdm is left alone: its first lock would settle multiprocessing's start method."""
    tqdm = getattr(sys.modules.get("tqdm"), "tqdm", None)
    if tqdm is None or not getattr(tqdm, "_instances", None):
        return contextlib.nullcontext()
    # Its lock is not taken: another thread may be waiting for that with a logging handler's lock in hand.
    return tqdm.external_write_mode(file=sys.stderr, nolock=True)


@contextlib.contextmanager
def rich_cleared() -> Iterator[None]:
    """Rich stands in for `sys.stderr`, but a logging handler that is older than its bar writes past it."""
    console = getattr(sys.stderr, "_FileProxy__console", None)
    live = next(iter(getattr(console, "_live_stack", ())), None) or getattr(console, "_live", None)
    drawn = getattr(live, "_live_render", None)
    if console is None or live is None or not hasattr(drawn, "_shape") or not console.is_terminal:
        yield
        return
    assert drawn is not None
    with live._lock:
        console.file.write(str(drawn.position_cursor()))
        console.file.flush()
        drawn._shape = None
    try:
        yield
    finally:
        live.refresh()
