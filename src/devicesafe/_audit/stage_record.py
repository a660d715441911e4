"""Making a stage's record from what its audits have met, and writing it to the log."""

from __future__ import annotations

import dataclasses
import os
import platform
import shlex
import sys
import time
from collections.abc import Sequence

import torch

from devicesafe._audit.graphs import GraphRecord
from devicesafe._audit.ledger import WAITING, Record
from devicesafe._catalog import host
from devicesafe._compat import distributed
from devicesafe._context import RunContext
from devicesafe._events import Event, explanations, recording
from devicesafe._reports import runs, stages, summary
from devicesafe._reports.coverage import PHASES, Counts, Coverage
from devicesafe._reports.report import Report
from devicesafe._reports.stages import StageRecord
from devicesafe._text import counted, first_few
from devicesafe._version import __version__

_LIBRARIES = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "composer", "transformers", "torch_xla")


@dataclasses.dataclass(frozen=True)
class StageWork:
    """What a stage has done. `ops` are the distinct ops that its audits met."""

    ops: Sequence[Record]
    graphs: Sequence[GraphRecord]
    events: Sequence[Event]
    metrics: Sequence[str] = ()
    steps: int = 0
    audited_steps: int = 0
    caveats: Sequence[str] = ()  # beside those that its events and graphs give


def coverage_of(ops: Sequence[Record]) -> Coverage:
    return Coverage({phase: _count([op for op in ops if op.phase == phase]) for phase in PHASES})


def _count(ops: Sequence[Record]) -> Counts:
    checked = [op for op in ops if op.is_checked]
    return Counts(
        calls=sum(op.calls for op in ops),
        calls_covered=sum(op.calls for op in checked),
        distinct=len(ops),
        distinct_checked=len(checked),
        distinct_in_part=len([op for op in checked if op.is_in_part]),
    )


def describe_graphs_left_out(graphs: Sequence[GraphRecord]) -> list[str]:
    names = list(dict.fromkeys(graph.name for graph in graphs if not graph.is_checked))
    return [f"The code that torch.compile made of {first_few(names, 3)} was not checked."] if names else []


class StageRecorder:
    """Make one when a stage starts."""

    def __init__(self, context: RunContext, stage: str) -> None:
        self._context, self._stage = context, stage
        self._started = time.perf_counter()
        self._earlier_error = sys.exc_info()[1]  # the stage may itself be started by an exception's handler

    def write_start(self, device: torch.device) -> None:
        """Put a line in the log, so that a stage that is killed cannot be missed."""
        if (file := self._context.log_file()) is not None:
            fields = {"stage": self._stage, "world_size": _world_size()}
            file.add_record(stages.START, self._stage, host.current(device).label, fields)

    def write_end(self, device: torch.device, work: StageWork) -> StageRecord:
        """Return the stage's record, and put it in the log."""
        machine, exception = host.current(device), sys.exc_info()[1]
        error = None if exception is None or exception is self._earlier_error else type(exception).__name__
        caveats = [runs.describe_unchecked(event) for event in work.events if explanations.is_caveat(event.code)]
        caveats += [*describe_graphs_left_out(work.graphs), *work.caveats]
        if error is not None:
            caveats.append(f"{self._stage} was cut short by {error}.")
        record = StageRecord(
            self._stage,
            machine.label,
            rank=self._context.rank,
            world_size=_world_size(),
            seconds=round(time.perf_counter() - self._started, 3),
            error=error,
            host={"chip": machine.chip, "arch": machine.arch, "system": platform.system(), "macos": machine.macos},
            versions=_versions(machine),
            options=dataclasses.asdict(self._context.config),
            metrics=sorted(work.metrics),
            steps=max(work.steps, work.audited_steps),
            audited_steps=work.audited_steps,
            graphs=len(work.graphs),
            graphs_checked=len([graph for graph in work.graphs if graph.is_checked]),
            coverage=coverage_of(work.ops),
            unchecked=self._list_unchecked(device, work),
            caveats=list(dict.fromkeys(caveats)),
        )
        if (file := self._context.log_file()) is not None:
            file.add_record(stages.END, self._stage, record.device, record.to_dict())
        return record

    def finish(self, device: torch.device, work: StageWork, where_else: str) -> Report:
        """Write the record, print the summary on rank 0, and return the report. `where_else` is where to read on."""
        record = self.write_end(device, work)
        events = {event: {record.rank} for event in work.events}
        own = {event.key for event in work.events}
        elsewhere = {event: ranks for event, ranks in recording.take_other_ranks().items() if event.key not in own}
        report = Report("stage", f"{record.name}, {record.device}")
        runs.add_events(report, events | elsewhere, names_ranks=bool(elsewhere))
        runs.add_stages(report, [record])
        if record.rank == 0:
            file = self._context.log_file()
            summary.show(report, record, where_else if file is None else f"devicesafe report {_short(file.path)}")
        return report

    def _list_unchecked(self, device: torch.device, work: StageWork) -> list[str]:
        lines = []
        if not work.ops and self._context.config.audit == "never":
            lines.append("No op was checked, because audit='never'.")
        elif not work.ops and not self._context.should_audit(device):
            lines.append("On the CPU, ops are checked only with audit='always'.")
        events = [event for event in work.events if event.kind == "unchecked"]
        lines += map(runs.describe_unchecked, events)
        named = {event.op for event in events}
        by_reason: dict[str, list[Record]] = {}
        for op in work.ops:
            gap = op.why_unchecked
            if gap is not None and gap is not WAITING and op.op not in named:  # an event lists those that wait
                by_reason.setdefault(gap.why, []).append(op)
        for why, ops in by_reason.items():
            names = first_few(list(dict.fromkeys(op.op for op in ops)), 4)
            lines.append(f"{names}, in {counted(len(ops), 'shape')}: {why}.")
        return lines


def _world_size() -> int:
    return torch.distributed.get_world_size() if distributed.is_distributed() else 1


def _versions(machine: host.Host) -> dict[str, str]:
    found = {"devicesafe": __version__, "python": platform.python_version()}
    for name in _LIBRARIES:
        if (version := getattr(sys.modules.get(name), "__version__", None)) is not None:
            found[name] = str(version)
    return found | {name: version for name, version in machine.libraries if version != host.ABSENT}


def _short(path: os.PathLike[str]) -> str:
    """Return the path as it would be typed in the working folder."""
    try:
        return shlex.quote(min(os.path.relpath(path), os.fspath(path), key=len))
    except (OSError, ValueError):
        return os.fspath(path)
