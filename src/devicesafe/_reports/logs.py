"""A run's log files, all ranks together, as a report."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from devicesafe import _toml
from devicesafe._errors import InputError
from devicesafe._events import LEVELS, Event, EventKey
from devicesafe._events.log_file import FORMAT
from devicesafe._reports import runs, stages
from devicesafe._reports.data import Gate
from devicesafe._reports.report import Report
from devicesafe._reports.stages import StageRecord
from devicesafe._text import counted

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
    merged: dict[EventKey, tuple[Event, set[int]]] = {}
    records: list[StageRecord] = []
    for file in files.values():
        for fields, where in _lines(file, report):
            if fields["kind"] in (stages.START, stages.END):
                _add_record(records, fields, where)
                continue
            event, rank = _event(fields, where)
            first, ranks = merged.get(event.key, (dataclasses.replace(event, count=0), set()))
            merged[event.key] = dataclasses.replace(first, count=first.count + event.count), ranks | {rank}
    runs.add_events(report, dict(merged.values()), names_ranks=len(files) > 1)
    runs.add_stages(report, records)
    if not records:
        report.unchecked.append(_NO_RECORD)
    report.notes.append(
        f"{counted(len(records), 'stage')} and {counted(len(merged), 'event')} in {counted(len(files), 'file')}."
    )
    if missing := _missing_ranks(records):
        report.caveats.append(missing)
        report.unchecked.append(missing)
    if min_coverage is not None:
        report.gate = runs.coverage_gate(records, min_coverage) if missing is None else Gate(False, missing)
    return report


def _add_record(records: list[StageRecord], fields: dict[str, Any], where: str) -> None:
    """Add a stage's record. That of its end takes the place of that of its start."""
    try:
        record = StageRecord.from_dict(fields)
    except ValueError as error:
        raise InputError(f"{where} is no record of a stage: {error}.") from None
    if record.has_ended:
        for index in reversed(range(len(records))):
            if not records[index].has_ended and (records[index].stage, records[index].rank) == (
                record.stage,
                record.rank,
            ):
                records[index] = record
                return
    records.append(record)


def _missing_ranks(records: Sequence[StageRecord]) -> str | None:
    expected, found = max((record.world_size for record in records), default=0), len({each.rank for each in records})
    if found >= expected:
        return None
    return f"Only {found} of {expected:,} ranks have a record here. Bring the other machines' logs into one folder."


def _lines(file: Path, report: Report) -> Iterator[tuple[dict[str, Any], str]]:
    """Yield each line's fields, and its place for a message."""
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from None
    lines = [line.strip() for line in _toml.decode(data, "replace").split("\n")]
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        where = f"{file}: line {number}"
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            # A killed run leaves the start of a line, and a later run may append after it.
            if not line.strip("\0").startswith("{") and line.strip("\0"):
                raise InputError(f"{where} is not JSON, so this is no devicesafe log.") from None
            torn = f"{where} is torn or is not valid JSON, and was skipped."
            report.unchecked.append(torn)
            report.caveats.append(torn)
            continue
        if not isinstance(fields, dict) or not {"kind", "subject", "message"} <= fields.keys():
            raise InputError(f"{where} is no devicesafe event: it needs a kind, a subject and a message.")
        if (version := fields.get("format", FORMAT)) not in range(1, FORMAT + 1):
            cure = "Upgrade devicesafe." if isinstance(version, int) else "It must be a number."
            raise InputError(f"{where} has format {version!r}, and this release reads 1 to {FORMAT}. {cure}")
        yield fields, where


def _event(fields: dict[str, Any], where: str) -> tuple[Event, int]:
    count, rank = fields.get("count", 1), fields.get("rank", 0)
    if fields["kind"] not in list(LEVELS):
        raise InputError(f"{where} has the kind {fields['kind']!r}, and needs a kind from: {', '.join(LEVELS)}.")
    if not isinstance(count, int) or not isinstance(rank, int):
        raise InputError(f"{where} needs whole numbers for count and rank, not {count!r} and {rank!r}.")
    op, rule = (None if fields.get(name) is None else str(fields[name]) for name in ("op", "rule"))
    subject, device, message = (str(fields.get(name)) for name in ("subject", "device", "message"))
    return Event(fields["kind"], subject, op, rule, device, message, count, str(fields.get("code") or "")), rank
