"""A run's log files, all ranks together, as a report. The memory that this takes does not grow with their length."""

from __future__ import annotations

import dataclasses
import io
import json
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from devicesafe._core.errors import InputError
from devicesafe._core.events import LEVELS, Event, EventKey, explanations
from devicesafe._core.events.log_file import FORMAT
from devicesafe._core.reports import stages, views
from devicesafe._core.reports.data import Gate
from devicesafe._core.reports.report import Report
from devicesafe._core.reports.stage_list import StageList
from devicesafe._core.reports.stages import StageRecord
from devicesafe._core.text import counted

# Characters of the lines that are kept one by one: some tens of thousands of events, and thousands of stages.
ROOM_FOR_EVENTS, ROOM_FOR_STAGES = 1 << 24, 1 << 23


class Events:
    """Adds up each event's lines. Once there is no room, new events are added up by their kind and code."""

    def __init__(self) -> None:
        self._found: dict[EventKey, tuple[Event, set[int]]] = {}
        self._counts: Counter[EventKey] = Counter()
        self._size = 0

    def add(self, event: Event, rank: int, size: int) -> None:
        key = event.key
        if key not in self._found:
            self._size += size
            if self._size > ROOM_FOR_EVENTS:
                code = event.code if explanations.of(event.code) else ""
                message = "The log has too many different events to list. These are the others of this kind."
                event = Event(event.kind, "other subjects", None, None, "any", message, event.count, code)
                key = event.key
            self._found.setdefault(key, (event, set()))
        self._found[key][1].add(rank)
        self._counts[key] += event.count

    def with_ranks(self) -> dict[Event, set[int]]:
        return {dataclasses.replace(each, count=self._counts[key]): ranks for key, (each, ranks) in self._found.items()}


MAX_LINE = 1 << 23  # characters
_MOST_SKIPPED = 10  # lines of a file that are named
_NO_RECORD = (
    "The log has no record of a stage, so it cannot say what was checked. Release 0.1.0 wrote none, and nor do wrap() "
    "and a guard() that does not audit."
)


def files_of(path: Path) -> list[Path]:
    """List a log file and those of its run's other ranks; or the log files in a folder."""
    if path.is_dir():
        return sorted(path.glob("*.jsonl"))
    name = re.sub(r"\.rank\d+(?=\.[^.]*$|$)", "", path.name)
    pattern = re.compile(rf"{re.escape(Path(name).stem)}(\.rank\d+)?{re.escape(Path(name).suffix)}")
    if not path.parent.is_dir():
        return []
    return sorted(each for each in path.parent.iterdir() if pattern.fullmatch(each.name) and each.is_file())


def read(paths: Sequence[str], min_coverage: float | None = None) -> Report:
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not (found := files_of(path)):
            raise InputError(f"{path}: no such log file. Give the path that log_file was set to.")
        files.update({each.resolve(): each for each in found})
    report = Report("report", ", ".join(map(str, files.values())))
    events = Events()
    all_stages = StageList(ROOM_FOR_STAGES, lambda stage: views.shortfall(stage, min_coverage or 0) is None)
    for file in files.values():
        for fields, size, where in _objects(file, report):
            if fields["kind"] in (stages.START, stages.END):
                all_stages.add(_record(fields, where), size)
            else:
                events.add(*_event(fields, where), size)
    merged, records = events.with_ranks(), all_stages.records()
    views.add_events(report, merged, names_ranks=len(files) > 1)
    views.add_stages(report, records)
    if not records:
        report.unchecked.append(_NO_RECORD)
    report.notes.append(
        f"{counted(all_stages.count, 'stage')} and {counted(len(merged), 'event')} in {counted(len(files), 'file')}."
    )
    if len(records) < all_stages.count:
        report.notes.append("That is too many stages to list. Later ones that came out alike are added up.")
    if missing := _missing_ranks(records):
        report.caveats.append(missing)
        report.unchecked.append(missing)
    if min_coverage is not None:
        report.gate = views.coverage_gate(records, min_coverage) if missing is None else Gate(False, missing)
    return report


def _record(fields: dict[str, Any], where: str) -> StageRecord:
    try:
        return StageRecord.from_dict(fields)
    except ValueError as error:
        raise InputError(f"{where} is no record of a stage: {error}.") from None


def _missing_ranks(records: Sequence[StageRecord]) -> str | None:
    expected, found = max((record.world_size for record in records), default=0), len({each.rank for each in records})
    if found >= expected:
        return None
    return f"Only {found} of {expected:,} ranks have a record here. Bring the other machines' logs into one folder."


def _lines(file: Path) -> Iterator[str]:
    """Yield each line. Of one that is longer than `MAX_LINE`, that is only its start."""
    try:
        with file.open("rb") as data:
            encoding = json.detect_encoding(data.peek(4))
            text = io.TextIOWrapper(data, encoding, errors="replace")
            while line := text.readline(MAX_LINE + 1):
                yield line
                while line and not line.endswith("\n"):
                    line = text.readline(MAX_LINE)
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from None


def _objects(file: Path, report: Report) -> Iterator[tuple[dict[str, Any], int, str]]:
    """Yield each line's fields, its length, and its place for a message."""
    skipped = 0

    def emit_skipped(text: str) -> None:
        report.unchecked.append(text)
        report.caveats.append(text)

    for number, whole in enumerate(_lines(file), 1):
        line, where, is_too_long = whole.strip(), f"{file}: line {number}", len(whole) > MAX_LINE
        if not line and not is_too_long:
            continue
        try:
            fields = json.loads("" if is_too_long else line)
        except (ValueError, RecursionError):
            # A killed run leaves the start of a line, and a later run may append after it.
            if not line.strip("\0").startswith("{") and line.strip("\0"):
                raise InputError(f"{where} is not JSON, so this is no devicesafe log.") from None
            skipped += 1
            why = f"is longer than {MAX_LINE:,} characters" if is_too_long else "is torn or is not valid JSON"
            if skipped <= _MOST_SKIPPED:
                emit_skipped(f"{where} {why}, and was skipped.")
            continue
        if not isinstance(fields, dict) or not {"kind", "subject", "message"} <= fields.keys():
            raise InputError(f"{where} is no devicesafe event: it needs a kind, a subject and a message.")
        if (version := fields.get("format", FORMAT)) not in range(1, FORMAT + 1):
            cure = "Upgrade devicesafe." if isinstance(version, int) else "It must be a number."
            raise InputError(f"{where} has format {version!r}, and this release reads 1 to {FORMAT}. {cure}")
        yield fields, len(line), where
    if skipped > _MOST_SKIPPED:
        emit_skipped(f"{file}: {skipped:,} lines were skipped in all.")


def _event(fields: dict[str, Any], where: str) -> tuple[Event, int]:
    count, rank = fields.get("count", 1), fields.get("rank", 0)
    if fields["kind"] not in list(LEVELS):
        raise InputError(f"{where} has the kind {fields['kind']!r}, and needs a kind from: {', '.join(LEVELS)}.")
    if not isinstance(count, int) or not isinstance(rank, int):
        raise InputError(f"{where} needs whole numbers for count and rank, not {count!r} and {rank!r}.")
    op, rule = (None if fields.get(name) is None else str(fields[name]) for name in ("op", "rule"))
    subject, device, message = (str(fields.get(name)) for name in ("subject", "device", "message"))
    event = Event(fields["kind"], subject, op, rule, device, message, count, str(fields.get("code") or ""))
    types = {"layer": str, "during": str, "step": int}
    known = {name: fields[name] for name, kind in types.items() if isinstance(fields.get(name), kind)}
    return dataclasses.replace(event, **known), rank
