"""A run's log files, all ranks together, as a report."""

from __future__ import annotations

import dataclasses
import json
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from devicesafe import _toml
from devicesafe._errors import InputError
from devicesafe._events import LEVELS, Event, EventKey
from devicesafe._events.log_file import FORMAT
from devicesafe._reports.data import Finding
from devicesafe._reports.report import Report
from devicesafe._text import counted

_UNRESOLVED_KINDS = ("fault", "precision")  # the kinds of event that devicesafe did not put right


def files_of(path: Path) -> list[Path]:
    """List a log file and those of its run's other ranks; or the log files in a folder."""
    if path.is_dir():
        return sorted(path.glob("*.jsonl"))
    name = re.sub(r"\.rank\d+(?=\.[^.]*$|$)", "", path.name)
    pattern = re.compile(rf"{re.escape(Path(name).stem)}(\.rank\d+)?{re.escape(Path(name).suffix)}")
    if not path.parent.is_dir():
        return []
    return sorted(each for each in path.parent.iterdir() if pattern.fullmatch(each.name) and each.is_file())


def read(paths: Sequence[str]) -> Report:
    files: dict[Path, Path] = {}
    for path in map(Path, paths):
        if not (found := files_of(path)):
            raise InputError(f"{path}: no such log file. Give the path that log_file was set to.")
        files.update({each.resolve(): each for each in found})
    report = Report("report", ", ".join(map(str, files.values())), checked=len(files))
    merged: dict[EventKey, tuple[Event, set[int]]] = {}
    for file in files.values():
        for event, rank in _events(file, report):
            first, ranks = merged.get(event.key, (dataclasses.replace(event, count=0), set()))
            merged[event.key] = dataclasses.replace(first, count=first.count + event.count), ranks | {rank}
    ordered = sorted(merged.values(), key=lambda pair: list(LEVELS).index(pair[0].kind))
    for event, ranks in ordered:
        where = _name_ranks(ranks) if len(files) > 1 else ""
        if event.kind == "unchecked":
            report.unchecked.append(f"{event.subject}: {event.message}{where}")
        else:
            finding = Finding(
                verdict="fault" if event.kind in _UNRESOLVED_KINDS else "expected",
                message=event.message + where,
                op=event.op,
                subject=event.subject,
                rule=event.rule,
                cause=event.kind,
                count=event.count,
            )
            report.findings.append(finding)
    report.details["events"] = [{**dataclasses.asdict(event), "ranks": sorted(ranks)} for event, ranks in ordered]
    report.notes.append(f"{counted(len(ordered), 'event')} in {counted(len(files), 'file')}.")
    return report


def _name_ranks(ranks: set[int]) -> str:
    return f" On {'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}."


def _events(file: Path, report: Report) -> Iterator[tuple[Event, int]]:
    try:
        data = file.read_bytes()
    except OSError as error:
        raise InputError(f"{file}: cannot be read ({error.strerror}).") from None
    lines = [line.strip() for line in _toml.decode(data, "replace").split("\n")]
    for number, line in enumerate(lines, 1):
        if not line:
            continue
        try:
            fields = json.loads(line)
        except (ValueError, RecursionError):
            # A killed run leaves the start of a line, and a later run may append after it.
            if not line.strip("\0").startswith("{") and line.strip("\0"):
                raise InputError(f"{file}: line {number} is not JSON, so this is no devicesafe log.") from None
            report.unchecked.append(f"{file}: line {number} is torn, and was skipped.")
            continue
        yield _event(fields, f"{file}: line {number}")


def _event(fields: object, where: str) -> tuple[Event, int]:
    if not isinstance(fields, dict) or not {"kind", "subject", "message"} <= fields.keys():
        raise InputError(f"{where} is no devicesafe event: it needs a kind, a subject and a message.")
    if fields.get("format", FORMAT) != FORMAT:
        raise InputError(
            f"{where} has format {fields['format']!r}, and this release reads {FORMAT}. Upgrade devicesafe."
        )
    count, rank = fields.get("count", 1), fields.get("rank", 0)
    if fields["kind"] not in list(LEVELS) or not isinstance(count, int) or not isinstance(rank, int):
        raise InputError(f"{where} needs whole numbers for count and rank, and a kind from: {', '.join(LEVELS)}.")
    op, rule = (None if fields.get(name) is None else str(fields[name]) for name in ("op", "rule"))
    subject, device, message = (str(fields.get(name)) for name in ("subject", "device", "message"))
    return Event(fields["kind"], subject, op, rule, device, message, count, str(fields.get("code", ""))), rank
