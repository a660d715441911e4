"""`log_file`: events and the records of stages as JSON Lines, with one file a rank."""

from __future__ import annotations

import atexit
import dataclasses
import datetime
import json
import os
from collections.abc import Mapping
from pathlib import Path

from devicesafe._events.event import Event, EventKey
from devicesafe._events.recording import Entry
from devicesafe._warnings import warn

FORMAT = 2
_COUNT_WIDTH = 12  # the count comes last and is padded, so that it can be brought up to date in place


@dataclasses.dataclass
class _Line:
    entry: Entry
    head: bytes  # all but the count
    offset: int | None = None  # None in a pipe
    written: int = 0  # the count that is in the file, or 0 if the line is not there

    def encode(self, count: int) -> bytes:
        return self.head + f"{count}}}".ljust(_COUNT_WIDTH).encode() + b"\n"


class LogFile:
    """Appends each event when it first happens, so that a killed run loses only the latest counts."""

    def __init__(self, path: str, rank: int) -> None:
        given = Path(path)
        self.path = given.parent / f"{given.stem}.rank{rank}{given.suffix}" if rank else given
        self.rank = rank
        self._lines: dict[EventKey, _Line] = {}
        self._has_warned = False

    def start(self) -> None:
        """Make the file, so that a run with no events leaves a log and a bad path shows early."""
        try:
            if self._append(b"") == 0:  # it is new, or somebody has emptied it
                self._lines.clear()
        except (OSError, ValueError) as error:
            self._warn(error)

    def entry_for(self, event: Event) -> Entry:
        if event.key not in self._lines:
            fields = self._stamped(dataclasses.asdict(event))
            del fields["count"]
            head = json.dumps(fields).removesuffix("}") + ', "count": '
            self._lines[event.key] = _Line(Entry(event), head.encode())
            self._write(self._lines[event.key], count=1)
        return self._lines[event.key].entry

    def add_record(self, kind: str, subject: str, device: str, fields: Mapping[str, object]) -> None:
        """Append a line that is no event. It has an event's keys too, for programs that expect those on every line."""
        as_event = {"kind": kind, "subject": subject, "op": None, "rule": None, "device": device, "message": ""}
        try:
            self._append(json.dumps(self._stamped({**as_event, "count": 0, "code": "", **fields})).encode() + b"\n")
        except (OSError, ValueError) as error:
            self._warn(error)

    def _stamped(self, fields: Mapping[str, object]) -> dict[str, object]:
        now = datetime.datetime.now(datetime.timezone.utc).isoformat(timespec="seconds")
        return {"format": FORMAT, "time": now, "rank": self.rank, **fields}

    def flush(self) -> None:
        """Bring the counts in the file up to date, and try again to write the lines that could not be written."""
        for line in list(self._lines.values()):
            if line.entry.count > line.written:
                self._write(line, line.entry.count)

    def _write(self, line: _Line, count: int) -> None:
        try:
            if line.written == 0:
                line.offset = self._append(line.encode(count))
            elif line.offset is not None and self.path.is_file():
                self._overwrite(line.offset, line, count)
            line.written = count
        except (OSError, ValueError) as error:
            self._warn(error)

    def _append(self, data: bytes) -> int | None:
        """Write on a line of its own, and return where the data starts."""
        self.path.parent.mkdir(parents=True, exist_ok=True)
        separator = b"\n" if self._ends_mid_line() else b""
        with self.path.open("ab") as file:  # buffered, so that a disk that fills in mid-line raises
            file.write(separator + data)
            file.flush()
            return file.tell() - len(data) if file.seekable() else None

    def _overwrite(self, offset: int, line: _Line, count: int) -> None:
        with self.path.open("r+b") as file:
            file.seek(offset)
            if file.read(len(line.head)) == line.head:  # else somebody has replaced the file
                file.seek(offset)
                file.write(line.encode(count))

    def _ends_mid_line(self) -> bool:
        if not self.path.is_file() or self.path.stat().st_size == 0:
            return False
        with self.path.open("rb") as file:
            file.seek(-1, os.SEEK_END)
            return file.read(1) != b"\n"

    def _warn(self, error: Exception) -> None:
        if not self._has_warned:
            self._has_warned = True
            warn(
                f"devicesafe cannot write its log_file {self.path} ({getattr(error, 'strerror', None) or error}). "
                "The run goes on, and devicesafe.events() still holds every event. Give a path that can be written.",
                on_any_rank=True,  # the file is this rank's own
            )


_writers: dict[tuple[str, int], LogFile] = {}


def writer_for(path: str, rank: int) -> LogFile:
    """Return the one writer for this absolute path and rank."""
    if (path, rank) not in _writers:
        _writers[path, rank] = LogFile(path, rank)
    return _writers[path, rank]


@atexit.register
def flush_all() -> None:
    for writer in list(_writers.values()):
        writer.flush()
