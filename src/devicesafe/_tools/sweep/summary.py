"""What a sweep found, as one report, and as the files that its owner can use or send on."""

from __future__ import annotations

import dataclasses
from pathlib import Path

from devicesafe._core.reports.data import Evidence, Finding, Reproducer
from devicesafe._core.reports.report import Report
from devicesafe._core.rules.rules import Rule
from devicesafe._core.text import counted, first_few
from devicesafe._tools.sweep.cases import Outcome
from devicesafe._tools.sweep.worker import Progress

_HEADER = "format = 1\n"


class Summary:
    """Keeps one finding for each op, however many operators and dtypes led to it."""

    def __init__(self, subject: str, rules: list[Rule]) -> None:
        self._subject, self._rules = subject, {rule.id: rule for rule in rules}
        self._findings: dict[str, Finding] = {}
        self._doubtful: dict[str, Finding] = {}
        self._cases_of: dict[str, list[str]] = {}
        self._reproducers: dict[str, Reproducer] = {}
        self.entries: dict[str, str] = {}  # rules for the faults that are not listed, by what they cover
        self._refused: dict[str, str] = {}
        self._unchecked: dict[str, list[str]] = {}
        self._cases = self._samples = self._checked = 0

    @property
    def faults(self) -> int:
        return len(self._findings)

    def add(self, progress: Progress) -> None:
        case, outcome = str(progress.case), progress.outcome
        self._cases += 1
        if not isinstance(outcome, Outcome):
            message = f"{case} {outcome.result}: {outcome.detail}."
            evidence: Evidence = "hung" if outcome.result == "hung" else "crashed"
            self._findings[case] = Finding("fault", message, subject=case, evidence=evidence, is_repairable=False)
            return
        self._samples += outcome.samples
        self._checked += outcome.report.checked
        for finding in outcome.report.findings:
            self._findings.setdefault(str(finding.op), self._as_swept(finding, case))
            self._cases_of.setdefault(str(finding.op), []).append(case)
            if finding.rule is None and finding.catalog_entry is not None:
                self.entries.setdefault(_scope(finding.catalog_entry), finding.catalog_entry)
        for finding in outcome.report.unconfirmed:
            self._doubtful.setdefault(str(finding.op), dataclasses.replace(finding, subject=case, location=None))
        for reproducer in outcome.report.reproducers:
            known = self._reproducers.get(reproducer.name)
            if known is None or (reproducer.shows_fault and not known.shows_fault):
                self._reproducers[reproducer.name] = reproducer
        if outcome.refusal is not None:
            self._refused[case] = outcome.refusal
        elif outcome.report.unchecked:
            self._unchecked[case] = outcome.report.unchecked

    def _as_swept(self, finding: Finding, case: str) -> Finding:
        rule = self._rules.get(finding.rule or "")
        remedy = "Nobody has listed this. Its script and a rule for it are in the sweep's folder."
        if rule is not None:
            remedy = f"This is a listed fault. {rule.describe_remedy()}"
        is_repairable = rule.can_repair if rule is not None else 'remedy = "warn"' not in (finding.catalog_entry or "")
        return dataclasses.replace(finding, subject=case, location=None, remedy=remedy, is_repairable=is_repairable)

    def report(self, total: int) -> Report:
        report = Report("doctor", f"{self._subject}, sweep", checked=self._checked)
        for key, finding in self._findings.items():
            cases = list(dict.fromkeys(self._cases_of.get(key, [])))
            seen = f" Seen in {first_few(cases, 3)}." if cases else ""
            finding = dataclasses.replace(finding, message=finding.message + seen, count=len(cases) or 1)
            is_repairable = bool(finding.is_repairable) and (finding.rule or finding.catalog_entry) is not None
            report.findings.append(dataclasses.replace(finding, is_repairable=is_repairable))
        report.unconfirmed = [finding for op, finding in self._doubtful.items() if op not in self._findings]
        report.reproducers = list(self._reproducers.values())
        report.notes.append(
            f"Ran {self._samples:,} samples of {counted(self._cases, 'operator')}, each dtype counted apart, and "
            f"checked {self._checked:,} distinct calls against float64."
        )
        if self._cases < total:
            report.unchecked.append(f"The sweep was stopped with {total - self._cases:,} of {total:,} operators to go.")
            report.caveats.append(report.unchecked[-1])
        if self._refused:
            report.unchecked.append(
                f"The device raised an error on samples of {len(self._refused):,}: {first_few(list(self._refused), 6)}."
            )
        if self._unchecked:
            report.unchecked.append(
                f"Some calls of {len(self._unchecked):,} could not be judged: {first_few(list(self._unchecked), 6)}. "
                "report.json says why."
            )
        report.details["sweep"] = {"refused": self._refused, "partly_checked": self._unchecked}
        return report


def _scope(entry: str) -> str:
    """Return the line of a rule's id, which names its device, its op and any dtype that it is held to."""
    return next(line for line in entry.splitlines() if line.startswith("id = "))


def save(report: Report, entries: list[str], folder: Path) -> None:
    """Write the report, a script for each wrong op, and one rule file for all of them. Note the paths in the report."""
    folder.mkdir(parents=True, exist_ok=True)
    for reproducer in report.reproducers:
        (folder / f"{reproducer.name}.py").write_text(reproducer.script, encoding="utf-8")
    rules = "".join(entry.removeprefix(_HEADER) for entry in entries)
    (folder / "rules.toml").write_text(_HEADER + rules, encoding="utf-8")
    report.notes.append(f"The report is in {folder / 'report.html'}.")
    if entries:
        report.notes.append(
            f"That folder has a script for each wrong op, which needs torch alone. To work around those ops, give "
            f"devicesafe catalog={str(folder / 'rules.toml')!r}. Please send us the folder: it holds none of your data."
        )
    report.save(folder / "report.html")
    report.save(folder / "report.json")
