"""What devicesafe did for a run that needs no warning: the values that it corrected, and the tensors that it moved."""

from __future__ import annotations

from devicesafe._core.events import Code
from devicesafe._core.reports.data import ReportData
from devicesafe._core.text import first_few

_MOST_NAMES = 3
_CORRECTIONS = {
    Code.METRIC_UPCAST.text: "computed in full precision",
    Code.TRUE_VALUES.text: "given the batch's unrounded values",
    Code.INTEGERS_WIDENED.text: "given wider integers",
    Code.REPEATS_LEFT_OUT.text: "without the sampler's repeats",
    Code.LOG_WEIGHTS_WIDENED.text: "with the ranks' exact batch sizes",
    Code.LOGS_MATCHED.text: "matched across ranks by name",
    Code.GROUP_AVOIDED.text: "kept out of an unlike metric's compute group",
}
_MOVES = {code.text for code in (Code.TENSORS_MOVED, Code.INPUTS_MOVED, Code.STATES_MOVED, Code.METRIC_MOVED)}


def corrected(report: ReportData) -> str:
    """Name the values that were corrected. It is empty if there are none."""
    return _name([each.subject for each in report.findings if each.code in _CORRECTIONS])


def moved(report: ReportData) -> str:
    """Name what had its tensors brought to one device."""
    return _name([each.subject for each in report.findings if each.code in _MOVES])


def describe(report: ReportData) -> list[str]:
    """Return a line on the corrections, with their reasons, and one on the moves."""
    reasons: dict[str | None, dict[str, None]] = {}
    for finding in report.findings:
        if finding.code in _CORRECTIONS:
            reasons.setdefault(finding.subject, {})[_CORRECTIONS[finding.code]] = None
    subjects: dict[str, list[str | None]] = {}
    for subject, why in reasons.items():
        subjects.setdefault(" and ".join(why), []).append(subject)
    lines = []
    if subjects:
        groups = "; ".join(f"{_name(names)} ({why})" for why, names in subjects.items())
        lines.append(f"Values corrected: {groups}. A program that feeds them back trains on these.")
    if names := moved(report):
        lines.append(f"Tensors moved to the right device for: {names}.")
    return lines


def _name(subjects: list[str | None]) -> str:
    return first_few(list(dict.fromkeys(filter(None, subjects))), _MOST_NAMES)
