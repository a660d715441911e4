"""Reports as text: in colour and wrapped to the width of a terminal, and plain anywhere else."""

from __future__ import annotations

import os
import shutil
import textwrap
from typing import Any, TextIO

from devicesafe._core.reports import headline
from devicesafe._core.reports.data import Finding, ReportData, ReportKind
from devicesafe._core.reports.stages import PHASES, Coverage
from devicesafe._core.text import escape_controls, first_few, percent

_CODES = {"bold": "1", "dim": "2", "red": "1;31", "green": "1;32", "yellow": "1;33", "blue": "1;34", "grey": "1"}
_RUNS = ("report", "stage")


class Page:
    """Lines of text. Whatever is put on it is shown as text, never obeyed by the terminal."""

    def __init__(self, stream: TextIO | None = None) -> None:
        is_terminal = stream is not None and stream.isatty()
        self.colour = is_terminal and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
        self.width = min(shutil.get_terminal_size().columns, 110) if is_terminal else None
        self.lines: list[str] = []

    def add(self, text: str = "", style: str | None = None, indent: int = 0, label: str = "") -> None:
        head, text = " " * indent + label, escape_controls(text)
        wrapper = textwrap.TextWrapper(
            self.width or 1 << 30, head, " " * len(head), break_long_words=False, break_on_hyphens=False
        )
        for line in wrapper.wrap(text) or [""]:
            self.lines.append(f"\x1b[{_CODES[style]}m{line}\x1b[0m" if style and self.colour else line)

    def table(self, rows: list[list[str]]) -> None:
        rows = [[escape_controls(cell) for cell in row] for row in rows]
        widths = [max(len(row[i]) for row in rows) for i in range(len(rows[0]))]
        self.lines += ["  " + "  ".join(map(str.ljust, row, widths)).rstrip() for row in rows]

    def heading(self, text: str, style: str = "bold") -> None:
        self.add()
        self.add(text, style)

    def __str__(self) -> str:
        return "\n".join(self.lines)


def sections(report: ReportData) -> list[tuple[str, list[Finding]]]:
    """Group the findings under their headings, worst first."""

    def faults(*evidence: str) -> list[Finding]:
        return [finding for finding in report.faults if finding.evidence in evidence]

    expected = [finding for finding in report.findings if finding.verdict == "expected"]
    if report.kind == "doctor":
        wrong = faults("known", "shown")
        unlisted = [each for each in wrong if each.is_repairable and not each.rule]
        expected = [finding for finding in expected if finding.subject != "any"]  # those say nothing of a machine
        found = [
            ("Wrong, and devicesafe cannot repair it", [each for each in wrong if each.is_repairable is False]),
            ("Crashed or hung", faults("crashed", "hung")),
            ("Wrong, and repaired only once devicesafe is given the sweep's rule file", unlisted),
            ("Wrong, and devicesafe repairs it", [each for each in wrong if each.is_repairable and each.rule]),
            ("Raises an error, so it cannot pass unseen", [each for each in wrong if each.is_repairable is None]),
            ("May be wrong", report.unconfirmed),
            ("By design on this device", expected),
        ]
    elif report.kind in _RUNS:
        found = [
            ("Left wrong, or possibly wrong", report.faults),
            ("Repaired or worked around", [finding for finding in expected if finding.is_warning]),
            ("Routine", [finding for finding in expected if not finding.is_warning]),
        ]
    else:
        found = [("Faults", report.faults), ("Doubtful", report.unconfirmed), ("Expected", expected)]
    return [(title, findings) for title, findings in found if findings]


def colour(finding: Finding, report: ReportData) -> str:
    if finding in report.unconfirmed or not finding.is_warning:
        return "grey"
    is_minor = report.kind == "doctor" and finding.is_repairable is not False
    return "red" if finding.verdict == "fault" and not is_minor else "yellow"


def where_to_read_on(report: ReportData) -> str | None:
    names = [finding.code or finding.rule for finding in (*report.findings, *report.unconfirmed) if finding.is_warning]
    name = next(filter(None, names), None)
    return None if name is None else f"For more on any of these, run for example: devicesafe explain {name}"


def title(finding: Finding, kind: ReportKind) -> str:
    if kind == "doctor" and finding.rule:
        return finding.rule
    where = f" in {finding.subject}" if finding.op and finding.subject else ""
    phase = f" ({finding.phase})" if finding.phase else ""
    label = f"[{finding.cause}] " if kind in _RUNS else ""
    return f"{label}{finding.op or finding.subject}{where}{phase}"


def facts(finding: Finding, kind: ReportKind) -> list[tuple[str, str]]:
    """List a finding's labelled details."""
    rows = [
        ("times", str(finding.count) if finding.count > 1 else None),
        ("where" if kind in _RUNS else "line", finding.location),
        ("inputs", finding.inputs),
        ("rule", None if kind == "doctor" else finding.rule),
        ("to do", finding.remedy and finding.remedy.replace("`", "")),
        ("fix", finding.fix),
        ("code", finding.code),
    ]
    return [(label, value) for label, value in rows if value]


def tables(report: ReportData, most: int = 8) -> list[tuple[str, list[list[str]]]]:
    """List the report's tables, each with a heading and a first row of column names."""
    found = []
    if stages := report.details.get("stages"):
        columns = ["stage", "device", "steps audited", "ops checked", *PHASES, "metrics"]
        found.append(("What was checked", [columns, *map(_stage_row, stages)]))
    if report.causes:
        rows = [[c["name"], percent(c["error_without"]), c["line"]] for c in report.causes]
        found.append(("Causes, biggest first", [["cause", "error without it", "to remove it"], *rows]))
    if report.tensors:
        judged = [row for row in report.tensors if row["verdict"] != "unchecked"]
        worst = sorted(judged, key=lambda t: -t["error"] / (t["allowed"] or 1e-300))[:most]
        rows = [[t["name"], percent(t["error"]), percent(t["allowed"]), t["verdict"]] for t in worst]
        heading = f"Tensors nearest their limit ({len(worst)} of the {len(judged)} that could be judged)"
        if rows:
            found.append((heading, [["tensor", "off by", "limit", "verdict"], *rows]))
    if report.layers:
        highest, jumps = 0.0, []
        for index, layer in enumerate(report.layers):
            if layer["error"] > 1.1 * highest:
                jumps.append((layer["error"] / highest if highest else float("inf"), index))
                highest = layer["error"]
        chosen = sorted(sorted(jumps, reverse=True)[:most], key=lambda jump: jump[1])
        rows = [
            [report.layers[i]["name"], report.layers[i]["type"], percent(report.layers[i]["error"]), _growth(factor)]
            for factor, i in chosen
        ]
        if rows:
            found.append(("Where the error grows", [["layer", "type", "error", "growth"], *rows]))
    return found


def _growth(factor: float) -> str:
    if factor == float("inf"):
        return "first"
    return f"x{factor:.1f}" if factor < 10 else f"x{factor:,.0f}"


def _stage_row(stage: dict[str, Any]) -> list[str]:
    coverage = Coverage.from_dict(stage["coverage"])
    name = stage["stage"] if stage["world_size"] == 1 else f"{stage['stage']}, rank {stage['rank']}"
    if stage["seconds"] is None:
        return [name, stage["device"], "never ended", *["-"] * 5]
    if stage["error"]:
        name += f" (ended by {stage['error']})"
    steps = f"{stage['audited_steps']:,} of {stage['steps']:,}" if stage["steps"] else "-"
    total = coverage.total
    ops = f"{total.distinct_checked:,} of {total.distinct:,}" if total.distinct else "none"
    return [
        name,
        stage["device"],
        steps,
        ops,
        *(coverage.of(phase).percent() for phase in PHASES),
        str(len(stage["metrics"])),
    ]


def setting(report: ReportData) -> list[tuple[str, str]]:
    """List where the stages ran, with what, and which metrics they protected. What they share stands once."""
    rows: dict[tuple[str, str], None] = {}
    ended = [stage for stage in report.details.get("stages", ()) if stage["seconds"] is not None]
    for label, key in (("host", "host"), ("versions", "versions"), ("options", "options")):
        for stage in ended:
            facts = {name: value for name, value in stage[key].items() if value not in (None, [], ())}
            separator = "=" if key == "options" else " "
            rows[label, ", ".join(f"{name}{separator}{value}" for name, value in facts.items())] = None
    rows["metrics", first_few(list(dict.fromkeys(name for stage in ended for name in stage["metrics"])), 40)] = None
    return [(label, value) for label, value in rows if value]


def render(report: ReportData, stream: TextIO | None = None) -> str:
    """Write the report as text. Give the stream that it is meant for, to have it styled if that is a terminal."""
    page = Page(stream)
    page.add(f"devicesafe {report.kind}: {report.subject}", "bold")
    head = headline.of(report)
    if report.kind in _RUNS:  # a run's report is long, and is read from either end
        page.add(str(head), head.colour)
    for note in report.notes:
        page.add(note)
    for heading, findings in sections(report):
        page.heading(f"{heading} ({len(findings)})", colour(findings[0], report))
        for finding in findings:
            page.add(title(finding, report.kind), "bold", 2)
            page.add(finding.message, None, 4)
            if report.kind == "doctor" and finding.fix:
                page.add(f"{finding.remedy} {finding.fix}", "dim", 4)
                continue
            for label, value in facts(finding, report.kind):
                page.add(value, "dim", 4, f"{label + ':':8}")
    for heading, rows in tables(report):
        page.heading(heading)
        page.table(rows)
    if report.unchecked:
        page.heading(f"Not checked ({len(report.unchecked)})")
        for line in report.unchecked:
            page.add(line, None, 2)
    if rows_of_setting := setting(report):
        page.heading("Setting")
        for label, value in rows_of_setting:
            page.add(value, None, 2, f"{label + ':':10}")
    page.heading(str(head), head.colour)
    if hint := where_to_read_on(report):
        page.add(hint, "dim")
    return str(page)
