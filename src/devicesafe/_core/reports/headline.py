"""The one line that says how a report came out. Its colour and a command's exit status come from here alone."""

from __future__ import annotations

import dataclasses
from collections import Counter
from typing import Literal

from devicesafe._core.events import Code, explanations
from devicesafe._core.reports import changes
from devicesafe._core.reports.data import Finding, ReportData
from devicesafe._core.reports.stages import SCRIPT, StageRecord
from devicesafe._core.text import counted, joined

Status = Literal["ok", "partial", "unchecked", "repaired", "fault"]

ENOUGH_COVERAGE = 0.8  # below this share, a report with no fault is called partly checked
_STOPS = ("KeyboardInterrupt", "SIGTERMException", "SystemExit", "TrialPruned")
_OPENS_WITH_ITS_NEWS = (Code.MONITORED_VALUE_OFF.text, Code.LOSS_NOT_FINITE.text, Code.WEIGHTS_NOT_FINITE.text)
# What was done for an event, and what is counted there.
_REPAIR, _FALLBACK = ("repaired {}", "wrong op"), ("ran {} on the CPU", "metric")
_DEEDS = {
    Code.GRAPH_RUNS_EAGERLY.text: ("ran {} eagerly", "wrong compiled graph"),
    Code.OP_ON_CPU.text: ("ran {} on the CPU", "op"),
    Code.STRAY_TENSOR.text: ("moved {}", "stray tensor"),
    Code.NUMPY_COPIED.text: ("gave NumPy a copy in {}", "place"),
    Code.FLOAT64_NARROWED.text: ("narrowed float64 to float32 in {}", "place"),
}
_COLOURS: dict[Status, str] = {
    "ok": "green",
    "partial": "blue",
    "unchecked": "grey",
    "repaired": "yellow",
    "fault": "red",
}


@dataclasses.dataclass(frozen=True)
class Headline:
    status: Status
    label: str
    text: str
    is_cut_short: bool = False

    @property
    def colour(self) -> str:
        return "red" if self.is_cut_short else _COLOURS[self.status]

    @property
    def exit_status(self) -> int:
        return 1 if self.status in ("repaired", "fault") else 0

    def __str__(self) -> str:
        return f"{self.label}. {self.text}"


def of(report: ReportData) -> Headline:
    if report.kind == "doctor":
        return _of_doctor(report)
    headline = _of_run(report) if report.kind in ("report", "stage") else _of_check(report)
    if report.gate is None:
        return headline
    if report.gate.passed or headline.status == "fault":
        return dataclasses.replace(headline, text=f"{headline.text} {report.gate.text}")
    if headline.is_cut_short:
        return dataclasses.replace(headline, status="fault", text=f"{headline.text} {report.gate.text}")
    also = f" {headline.text}" if headline.status == "repaired" else ""
    return Headline("fault", "TOO LITTLE CHECKED", report.gate.text + also)


def _of_check(report: ReportData) -> Headline:
    if not report.faults:
        return _without_fault(report)
    ops = list(dict.fromkeys(finding.op or finding.subject for finding in report.faults))
    more = " and others" if len(ops) > 1 else ""
    return Headline("fault", "FAULT FOUND", f"{counted(len(report.faults), 'fault')}, in {ops[0]}{more}.")


def _of_run(report: ReportData) -> Headline:
    """Say how the run ended; then what is wrong, what was done for it, or what was checked."""
    outcome = _warned(report) or _without_warning(report)
    cut_short = next((each for each in reversed(report.stages) if each.error or not each.has_ended), None)
    if cut_short is None:
        return outcome
    label, ending = _ending(cut_short)
    if cut_short is not report.stages[-1] and cut_short.rank == report.stages[-1].rank:
        ending = f"An earlier {ending}"
    if outcome.status in ("repaired", "fault"):
        return Headline(outcome.status, label, f"{ending} {outcome.text}", is_cut_short=True)
    status: Status = "partial" if report.checked else "unchecked"
    return Headline(status, label, f"{ending} devicesafe had no warning until then.", is_cut_short=True)


def _ending(stage: StageRecord) -> tuple[str, str]:
    if not stage.has_ended:
        return "UNFINISHED", f"{stage.name} was killed, or still runs."
    if stage.error in _STOPS:
        return "INTERRUPTED", f"{stage.name} was stopped by {stage.error}."
    return "CRASHED", f"{stage.name} ended with {stage.error}."


def _warned(report: ReportData) -> Headline | None:
    worked_around = [each for each in report.findings if each.is_warning and each.verdict != "fault"]
    done = []
    for (verb, noun), number in Counter(map(_deed, worked_around)).items():
        done.append(verb.format(counted(number, noun)))
    if report.faults:
        more = f" There {_are_more(len(report.faults) - 1)}." if len(report.faults) > 1 else ""
        also = f" devicesafe also {joined(done)}." if done else ""
        return Headline("fault", "NEEDS ATTENTION", f"{_describe(report.faults[0])}{more}{also}")
    if not done:
        return None
    label = "WORKED AROUND"
    if any(_deed(each) == _REPAIR or each.code == Code.GRAPH_RUNS_EAGERLY.text for each in worked_around):
        label = "REPAIRED"
    elif all(each.cause == "fallback" for each in worked_around):
        label = "FELL BACK"
    return Headline("repaired", label, f"devicesafe {joined(done)}. Nothing else was found wrong.")


def _deed(finding: Finding) -> tuple[str, str]:
    return _DEEDS.get(finding.code or "", _FALLBACK if finding.cause == "fallback" else _REPAIR)


def _are_more(warnings: int) -> str:
    return "is 1 more warning" if warnings == 1 else f"are {warnings:,} more warnings"


def _describe(fault: Finding) -> str:
    explanation = explanations.of(fault.code or "")
    if explanation is None:
        return "Results may be wrong."
    if fault.code in _OPENS_WITH_ITS_NEWS:
        return fault.message.partition(". ")[0].rstrip(".") + "."
    place = f"{fault.op} in {fault.subject}" if fault.op else fault.subject
    return (f"{explanation.title}." if place == "loss" else f"{explanation.title}: {place}.").replace("`", "")


def _without_warning(report: ReportData) -> Headline:
    done = []
    if corrected := changes.corrected(report):
        done.append(f"corrected {corrected}")
    if moved := changes.moved(report):
        done.append(f"moved tensors for {moved}")
    news = f"devicesafe {joined(done)}." if done else "Nothing needed changing."
    if not report.is_covered:
        if report.stages and not any(stage.steps or stage.metrics for stage in report.stages) and not done:
            return Headline("unchecked", "NOT COVERED", "devicesafe saw no step and no metric. This is no all-clear.")
        gap = "There is no warning, but that is no all-clear for the device's kernels."
        return Headline("unchecked", "NO OPS CHECKED", f"{news} {gap}" if done else gap)
    if any(stage.coverage.total.distinct or not stage.needs_no_audit for stage in report.stages):
        checks = _without_fault(report)
    elif report.caveats:
        checks = Headline("partial", "PARTLY CHECKED", "There is no warning, but some work was not checked at all.")
    else:
        checks = Headline("ok", "OK", "")
    if checks.status != "ok":
        return dataclasses.replace(checks, text=f"{news} {checks.text}" if done else checks.text)
    # An exit handler cannot see a script's exit status.
    ending = "It raised no error." if report.stages and report.stages[-1].stage == SCRIPT else "It finished."
    return Headline("ok", "CORRECTED" if corrected else "OK", f"{ending} {news} {checks.text}".strip())


def _without_fault(report: ReportData) -> Headline:
    if not report.checked:
        return Headline("unchecked", "NOTHING CHECKED", "This is no all-clear.")
    what, share = _what_was_checked(report)
    text = f"No fault found; {what}."
    if report.unconfirmed:
        text += f" {counted(len(report.unconfirmed), 'op')} came close to being called wrong."
    if report.caveats:
        return Headline("partial", "PARTLY CHECKED", f"{text} Other work was not checked at all.")
    return Headline("partial", "PARTLY CHECKED", text) if share < ENOUGH_COVERAGE else Headline("ok", "OK", text)


def _what_was_checked(report: ReportData) -> tuple[str, float]:
    if report.tensors:
        judged = len([row for row in report.tensors if row["verdict"] != "unchecked"])
        return _share_of(judged, len(report.tensors), "tensor")
    coverage = report.details.get("coverage", {})
    if coverage.get("distinct_checked"):
        return _share_of(coverage["distinct_checked"], coverage["distinct"], "distinct op")
    return f"{counted(report.checked, 'compiled graph')} checked, but no single op", 0.0


def _share_of(part: int, whole: int, noun: str) -> tuple[str, float]:
    return f"{part:,} of {counted(whole, noun)} checked ({100 * part // whole}%)", part / whole


def _of_doctor(report: ReportData) -> Headline:
    faults = len(report.faults)
    left = len([finding for finding in report.faults if finding.is_repairable is False])
    maybe = f" {len(report.unconfirmed)} more may apply, and could not be confirmed." if report.unconfirmed else ""
    if left:
        return Headline("fault", "FAULT FOUND", f"{counted(faults, 'fault')}; devicesafe cannot repair {left}.{maybe}")
    if not report.checked:
        if report.gate is not None:
            return Headline("fault", "NOTHING CHECKED", "No probe could run, so the gate cannot pass.")
        return Headline("unchecked", "NOTHING CHECKED", "This is no all-clear.")
    if unlisted := len([finding for finding in report.faults if finding.is_repairable and not finding.rule]):
        text = f"{counted(faults, 'fault')}; {unlisted} stay wrong until devicesafe is given the sweep's rule file."
        return Headline("fault", "FAULT FOUND", text.replace(" 1 stay ", " 1 stays ") + maybe)
    if faults and report.gate is not None:
        return Headline("ok", "OK", f"No silent fault that devicesafe cannot repair, of {faults} in all.{maybe}")
    if faults:
        return Headline(
            "repaired", "REPAIRABLE", f"{counted(faults, 'fault')}; devicesafe repairs the silent ones.{maybe}"
        )
    what = "calls" if "sweep" in report.details else "catalogue entries"
    text = f"No fault among {report.checked:,} {what}.{maybe}"
    return Headline("partial", "PARTLY CHECKED", text) if report.caveats or maybe else Headline("ok", "OK", text)
