"""Reports as text: in colour and wrapped to the width of a terminal, and plain anywhere else."""

from __future__ import annotations

import os
import shutil
import textwrap
from typing import TextIO

from devicesafe._reports.data import Finding, ReportData, ReportKind
from devicesafe._text import counted, escape_controls

_CODES = {"bold": "1", "dim": "2", "red": "1;31", "green": "1;32", "yellow": "1;33"}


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
        found = [
            ("Known to be wrong here", faults("known")),
            ("Shown wrong by a probe", faults("shown")),
            ("Probes that crashed or hung", faults("crashed", "hung")),
            ("Unconfirmed", report.unconfirmed),
            ("Limits of precision, and by design", expected),
        ]
    elif report.kind == "report":
        found = [("Left wrong, or possibly wrong", report.faults), ("Dealt with", expected)]
    else:
        found = [("Faults", report.faults), ("Doubtful", report.unconfirmed), ("Expected", expected)]
    return [(title, findings) for title, findings in found if findings]


def title(finding: Finding, kind: ReportKind) -> str:
    if kind == "doctor":
        return str(finding.rule)
    where = f" in {finding.subject}" if finding.op and finding.subject else ""
    phase = f" ({finding.phase})" if finding.phase else ""
    label = f"[{finding.cause}] " if kind == "report" else ""
    return f"{label}{finding.op or finding.subject}{where}{phase}"


def facts(finding: Finding, kind: ReportKind) -> list[tuple[str, str]]:
    """List a finding's labelled details."""
    rows = [
        ("times", str(finding.count) if finding.count > 1 else None),
        ("line", finding.location),
        ("inputs", finding.inputs),
        ("rule", None if kind == "doctor" else finding.rule),
        ("remedy", finding.remedy),
        ("fix", finding.fix),
    ]
    return [(label, value) for label, value in rows if value]


def tables(report: ReportData, most: int = 8) -> list[tuple[str, list[list[str]]]]:
    """List a comparison's tables, each with a heading and a first row of column names."""
    found = []
    if report.causes:
        rows = [[c["name"], f"{c['error_without']:.1e}", c["line"]] for c in report.causes]
        found.append(("Causes, biggest first", [["cause", "error without it", "to remove it"], *rows]))
    if report.tensors:
        worst = sorted(report.tensors, key=lambda t: -t["error"] / (t["allowed"] or 1e-300))[:most]
        rows = [[t["name"], f"{t['error']:.1e}", f"{t['allowed']:.1e}", t["verdict"]] for t in worst]
        heading = f"Tensors nearest their limit ({len(worst)} of {len(report.tensors)})"
        found.append((heading, [["tensor", "error", "allowed", "verdict"], *rows]))
    if report.layers:
        highest, jumps = 0.0, []
        for index, layer in enumerate(report.layers):
            if layer["error"] > 1.1 * highest:
                jumps.append((layer["error"] / highest if highest else float("inf"), index))
                highest = layer["error"]
        chosen = sorted(sorted(jumps, reverse=True)[:most], key=lambda jump: jump[1])
        rows = [
            [report.layers[i]["name"], report.layers[i]["type"], f"{report.layers[i]['error']:.1e}", _growth(factor)]
            for factor, i in chosen
        ]
        if rows:
            found.append(("Where the error grows", [["layer", "type", "error", "growth"], *rows]))
    return found


def _growth(factor: float) -> str:
    if factor == float("inf"):
        return "first"
    return f"x{factor:.1f}" if factor < 10 else f"x{factor:,.0f}"


def conclusion(report: ReportData) -> str:
    faults = len(report.faults)
    if not report.checked and not faults:
        return "Nothing was checked, so this is no all-clear."
    head = counted(faults, "fault") if faults else "No fault"
    if report.kind == "report":
        head = f"{counted(faults, 'warning')} left standing" if faults else "No warning left standing"
    counts = [(len(report.unconfirmed), "unconfirmed" if report.kind == "doctor" else "doubtful")]
    counts += [(len(report.unchecked), "not checked")]
    rest = "".join(f", {number} {what}" for number, what in counts if number)
    if report.kind == "doctor":
        return f"{head}{rest}, among {report.checked} catalogue entries. For details: devicesafe explain ID"
    return f"{head}{rest}."


def render(report: ReportData, stream: TextIO | None = None) -> str:
    """Write the report as text. Give the stream that it is meant for, to have it styled if that is a terminal."""
    page = Page(stream)
    page.add(f"devicesafe {report.kind}: {report.subject}", "bold")
    for note in report.notes:
        page.add(note)
    for heading, findings in sections(report):
        is_soft = findings is report.unconfirmed
        page.heading(
            f"{heading} ({len(findings)})", "yellow" if is_soft else "red" if findings[0].verdict == "fault" else "bold"
        )
        for finding in findings:
            page.add(title(finding, report.kind), "bold", 2)
            page.add(finding.message, None, 4)
            if report.kind == "doctor":
                page.add(f"{finding.remedy} {finding.fix}", "dim", 4)
                continue
            for label, value in facts(finding, report.kind):
                page.add(value, "dim", 4, f"{label + ':':8}")
    for heading, rows in tables(report):
        page.heading(heading)
        page.table(rows)
    if report.unchecked:
        page.heading(f"Not checked ({len(report.unchecked)})", "yellow")
        for line in report.unchecked:
            page.add(line, None, 2)
    page.heading(conclusion(report), "green" if report.ok else "red")
    return str(page)
