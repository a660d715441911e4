"""What is made of a run's work and events when it ends: the record in the log, the report and the summary."""

from __future__ import annotations

import dataclasses
import os
import platform
import shlex
import sys
import time
from collections.abc import Sequence

import torch

from devicesafe._core import first_process
from devicesafe._core.check_table import CHECKS
from devicesafe._core.compat import distributed
from devicesafe._core.context import RunContext
from devicesafe._core.events import Code, Event, explanations, recording
from devicesafe._core.reports import stages, summary, views
from devicesafe._core.reports.history import History
from devicesafe._core.reports.report import Report
from devicesafe._core.reports.stages import Coverage, StageRecord, Work
from devicesafe._core.rules import host
from devicesafe._version import __version__

_MISSING_APIS = (Code.API_MOVED.text, Code.TORCH_UNTESTED.text)
_WITHOUT_OPS = "No op was checked, because `checks` leaves out ops."
_LIBRARIES = ("torch", "torchmetrics", "lightning", "pytorch_lightning", "composer", "transformers", "torch_xla")


class Recorder:
    """Make one when a run starts."""

    def __init__(self, context: RunContext, name: str) -> None:
        self._context, self._name = context, name
        self._started = time.perf_counter()
        self._earlier_error = sys.exc_info()[1]  # the run may itself be started by an exception's handler

    def error_in_flight(self) -> BaseException | None:
        """Return the exception that is ending the run, if there is one."""
        exception = sys.exc_info()[1]
        return None if exception is self._earlier_error else exception

    def write_start(self, device: torch.device) -> None:
        """Put a line in the log, so that a stage that is killed cannot be missed."""
        if (file := self._context.log_file()) is not None:
            fields = {"stage": self._name, "world_size": _world_size()}
            file.add_record(stages.START, self._name, host.current(device).label, fields)

    def summarise(
        self, device: torch.device, work: Work, events: Sequence[Event], where_else: str, history: History
    ) -> Report:
        """End a stage or a script: write its record, and print the summary on rank 0. Return `history`'s report."""
        record = self._write_end(device, work, Coverage.together(work.coverage.values()), events)
        with_ranks = {event: {record.rank} for event in events}
        own = {event.key for event in events}
        elsewhere = {event: ranks for event, ranks in recording.take_other_ranks().items() if event.key not in own}
        history.add(record, with_ranks | elsewhere)
        report = history.report()
        first_process.note_summary(work.error)
        if record.rank == 0:
            file = self._context.log_file()
            summary.show(report, record, where_else if file is None else f"devicesafe report {_short(file.path)}")
        return report

    def write_trial(self, device: torch.device, work: Work) -> None:
        """End a stage that was only a tuner's trial, so that its start does not look like a killed run's."""
        self._write_end(device, work, Coverage(), [], is_trial=True)

    def complete(self, report: Report, work: Work, device_type: str | None, is_logged: bool) -> None:
        """End an audited block: add to its report, and write its record."""
        context, events = self._context, self._context.tally.events()
        work.caveats += [event.message for event in events if event.code in _MISSING_APIS]
        in_question = {device_type} if device_type is not None else set(work.coverage) - {"cpu"} or {"cpu"}
        work.caveats += context.broken_checks.values()
        views.add_block(report, events if self._name == "guard" else [], work, in_question)
        if "ops" not in context.config.checks:
            report.unchecked.append(_WITHOUT_OPS)
        if report.kind == "audit" and work.coverage:
            labels = sorted(host.current(torch.device(kind)).label for kind in in_question)
            report.subject = ", ".join([*labels, report.subject])
        if is_logged and context.log_file() is not None:
            coverage = Coverage.together(each for kind, each in work.coverage.items() if kind in in_question)
            self._write_end(torch.device(min(in_question)), work, coverage, events)

    def _write_end(
        self, device: torch.device, work: Work, coverage: Coverage, events: Sequence[Event], is_trial: bool = False
    ) -> StageRecord:
        machine = host.current(device)
        caveats = [views.describe_unchecked(event) for event in events if explanations.is_caveat(event.code)]
        caveats += work.caveats
        if work.error is not None:
            caveats.append(stages.describe_error(self._name, work.error))
        unchecked = [] if coverage.total.distinct else self._why_no_ops(device)
        unchecked += [views.describe_unchecked(event) for event in events if event.kind == "unchecked"]
        record = StageRecord(
            self._name,
            machine.label,
            rank=self._context.rank,
            world_size=_world_size(),
            seconds=round(time.perf_counter() - self._started, 3),
            error=work.error,
            host={"chip": machine.chip, "arch": machine.arch, "system": platform.system(), "macos": machine.macos},
            versions=_versions(machine),
            options=dataclasses.asdict(self._context.config),
            metrics=sorted(set(work.metrics)),
            steps=max(work.steps, work.audited_steps),
            audited_steps=work.audited_steps,
            graphs=work.graphs,
            graphs_checked=work.graphs_checked,
            coverage=coverage,
            unchecked=[*unchecked, *work.unchecked, *self._describe_checks_left_out()],
            caveats=list(dict.fromkeys(caveats)),
            looked_at=list(dict.fromkeys(work.looked_at)),
            checked_earlier=work.checked_earlier,
            needs_no_audit=device.type == "cpu" and not self._context.should_audit(device),
            is_trial=is_trial,
        )
        if (file := self._context.log_file()) is not None:
            file.add_record(stages.END, self._name, record.device, record.to_dict())
        return record

    def _why_no_ops(self, device: torch.device) -> list[str]:
        config = self._context.config
        if "ops" not in config.checks:
            return [_WITHOUT_OPS]
        if config.audit == "never":
            return ["No op was checked, because audit='never'."]
        is_off_here = config.audit == "auto" and device.type == "cpu"
        return ["On the CPU, ops are audited only with audit='always'."] if is_off_here else []

    def _describe_checks_left_out(self) -> list[str]:
        left_out = [name for name in CHECKS if name not in self._context.config.checks]
        return [f"{stages.LEFT_OUT}{', '.join(left_out)}."] if left_out else []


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
