"""`log_file`: events as JSON Lines, one line an event and one file a rank."""

from __future__ import annotations

import atexit
import dataclasses
import datetime
import json
import os
from pathlib import Path

from devicesafe import _compat
from devicesafe._errors import warn
from devicesafe._events import Event, Key

FORMAT = 1
_COUNT_WIDTH = 12  # the count is padded, so that it can be brought up to date in place


@dataclasses.dataclass
class _Line:
    head: bytes  # all but the count
    offset: int | None  # None in a pipe
    count: int = 1
    written: int = 1

    def encode(self) -> bytes:
        return self.head + f"{self.count}}}".ljust(_COUNT_WIDTH).encode() + b"\n"


class LogFile:
    """Appends each event when it first happens, so that a killed run loses only the latest counts."""

    def __init__(self, path: str, rank: int) -> None:
        given = Path(path)
        self.path = given.parent / f"{given.stem}.rank{rank}{given.suffix}" if rank else given
        self.rank = rank
        self._lines: dict[Key, _Line] = {}
        self._failed = False

    def start(self) -> None:
        """Make the file, so that a run with no events leaves an empty log and a bad path shows early."""
        if self._append(b"") == 0:
            self._lines.clear()

    def add(self, event: Event) -> None:
        if line := self._lines.get(event.key):
            line.count += 1
            return
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        fields = {"format": FORMAT, "time": now, "rank": self.rank, **dataclasses.asdict(event)}
        line = self._lines[event.key] = _Line(json.dumps(fields).removesuffix("1}").encode(), None)
        line.offset = self._append(line.encode())

    def flush(self) -> None:
        """Bring the counts in the file up to date."""
        stale = [(line.offset, line) for line in list(self._lines.values()) if line.count != line.written]
        if not stale or not os.path.isfile(self.path):
            return
        try:
            with self.path.open("r+b") as file:
                for offset, line in stale:
                    if offset is None:
                        continue
                    file.seek(offset)
                    if file.read(len(line.head)) == line.head:  # else somebody has replaced the file
                        file.seek(offset)
                        file.write(line.encode())
                    line.written = line.count
        except OSError as error:
            self._complain(error)

    def _append(self, data: bytes) -> int | None:
        try:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            torn = self._ends_mid_line()
            with self.path.open("ab", buffering=0) as file:
                file.write(b"\n" * torn + data)
                return file.tell() - len(data) if file.seekable() else None
        except (OSError, ValueError) as error:
            self._complain(error)
            return None

    def _ends_mid_line(self) -> bool:
        if not self.path.is_file() or not self.path.stat().st_size:
            return False
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"

    def _complain(self, error: Exception) -> None:
        if not self._failed:
            self._failed = True
            warn(
                f"devicesafe cannot write its log_file {self.path} ({getattr(error, 'strerror', None) or error}). "
                "The run goes on, and devicesafe.events() still holds every event. Give a path that can be written.",
                on_any_rank=True,  # the file is this rank's own
            )


_open: dict[tuple[str, int], LogFile] = {}


def log_file(path: str, rank: int | None = None) -> LogFile:
    """The one writer for this path and rank."""
    key = (os.path.abspath(path), _compat.global_rank() if rank is None else rank)
    if key not in _open:
        _open[key] = LogFile(*key)
    return _open[key]


@atexit.register
def flush_all() -> None:
    for file in list(_open.values()):
        file.flush()
