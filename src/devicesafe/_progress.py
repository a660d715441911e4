"""A line on the terminal that shows that a long check is alive."""

from __future__ import annotations

import shutil
import sys
import time

from devicesafe._text import escape_controls

_QUIET_SECONDS = 1.0  # a check that ends sooner shows nothing
_LOG_SECONDS = 30.0  # between lines, where the stream is a log or a notebook


class ProgressLine:
    """Call it with what is being done now. On a terminal the line is redrawn, and wiped at the end."""

    def __init__(self, label: str) -> None:
        self.label, self.count = label, 0
        self._is_terminal = sys.stderr is not None and sys.stderr.isatty()
        self._next = time.monotonic() + (_QUIET_SECONDS if self._is_terminal else _LOG_SECONDS)
        self._is_drawn = False

    def __call__(self, what: str) -> None:
        self.count += 1
        if time.monotonic() < self._next:
            return
        line = escape_controls(f"devicesafe: {self.label} ({self.count}): {what}")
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
