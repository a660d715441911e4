"""What is shown beside events: `DeviceSafeWarning`, and the line that says that a long check is alive.

It does not import torch, since `devicesafe run` reads its options with it.
"""

from __future__ import annotations

import contextlib
import logging
import shutil
import sys
import time
import warnings
from collections.abc import Iterator

from devicesafe._core.compat import progress_bars
from devicesafe._core.errors import DeviceSafeWarning
from devicesafe._core.text import escape_controls


def warn(message: str, on_any_rank: bool = False) -> None:
    """Warn on rank 0, without ever raising, even under `-W error`."""
    if "torch" in sys.modules and not on_any_rank:
        from devicesafe._core.compat import distributed

        if distributed.global_rank() != 0:
            return
    with clear_of_progress_bars():
        try:
            warnings.warn(escape_controls(message), DeviceSafeWarning, stacklevel=2)
        except DeviceSafeWarning as warning:
            warnings.showwarning(warning, DeviceSafeWarning, __file__, 0)


@contextlib.contextmanager
def clear_of_progress_bars() -> Iterator[None]:
    """Take live bars of tqdm and Rich off the terminal for the block, so that what it writes has its own lines."""
    with progress_bars.tqdm_cleared(), progress_bars.rich_cleared():
        yield


def announce(work: str) -> None:
    """Say what is about to take some seconds, unless the logger has been told to keep to warnings."""
    if sys.stderr is not None and logging.getLogger("devicesafe").level <= logging.INFO:
        with clear_of_progress_bars():
            print(f"devicesafe: {escape_controls(work)}...", file=sys.stderr, flush=True)


_QUIET_SECONDS = 1.0  # a check that ends sooner shows nothing
_BAR_WIDTH = 20
_LOG_SECONDS = 30.0  # between lines, where the stream is a log or a notebook


class ProgressLine:
    """Call it with what is being done now. On a terminal the line is redrawn, and wiped at the end."""

    def __init__(self, label: str) -> None:
        self.label, self.count = label, 0
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._next = time.monotonic() + (_QUIET_SECONDS if self._is_terminal else 2 * _QUIET_SECONDS)
        self._is_drawn = False

    def __call__(self, what: str, total: int | None = None) -> None:
        """Count one more piece of work. With the `total` of them, show a bar."""
        self.count += 1
        if time.monotonic() < self._next:
            return
        count = f"({self.count})"
        if total is not None:
            count = f"[{'#' * (_BAR_WIDTH * self.count // total):.<{_BAR_WIDTH}}] {self.count}/{total}"
        line = escape_controls(f"devicesafe: {self.label} {count}: {what}")
        if self._is_terminal:
            print(f"\r\x1b[K{line[: shutil.get_terminal_size().columns - 1]}", end="", file=sys.stderr, flush=True)
        else:
            print(line, file=sys.stderr, flush=True)
            self._next = time.monotonic() + _LOG_SECONDS
        self._is_drawn = self._is_terminal

    def __enter__(self) -> ProgressLine:
        return self

    def __exit__(self, *exception: object) -> None:
        if self._is_drawn:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)
