"""What a check found, as data."""

from __future__ import annotations

import dataclasses
import json
import math
import os
from pathlib import Path
from typing import Any

FORMAT = 1


@dataclasses.dataclass(frozen=True)
class Finding:
    """One difference or fault. `verdict` is "fault" or "expected".

    `error` and `allowed` are the measured error and its limit, where one was measured. `evidence` says how sure it is:
    "known", "shown" by a probe or a check, "doubtful", "unconfirmed", or "crashed" and "hung" for a probe.
    """

    verdict: str
    message: str
    op: str | None = None
    subject: str | None = None
    phase: str | None = None
    rule: str | None = None
    cause: str | None = None
    error: float | None = None
    allowed: float | None = None
    evidence: str = "shown"
    remedy: str | None = None
    fix: str | None = None
    location: str | None = None
    inputs: str | None = None
    count: int = 1
    reproducer: str | None = dataclasses.field(default=None, repr=False)
    catalog_entry: str | None = dataclasses.field(default=None, repr=False)


@dataclasses.dataclass
class Report:
    """The result of `doctor`, `audit` or `compare`. Print it, show it in a notebook, or take `to_dict()`."""

    kind: str
    subject: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    checked: int = 0
    unconfirmed: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    reproducers: list[Any] = dataclasses.field(default_factory=list)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)

    @property
    def faults(self) -> list[Finding]:
        return [finding for finding in self.findings if finding.verdict == "fault"]

    @property
    def ok(self) -> bool:
        """No fault was found, and at least one thing was checked."""
        return not self.faults and self.checked > 0

    @property
    def causes(self) -> list[dict[str, Any]]:
        """From `compare`, biggest first: `name`, `error_without` it, and the `line` that removes it."""
        return self.details.get("causes", [])

    @property
    def tensors(self) -> list[dict[str, Any]]:
        """From `compare`, each output and gradient: `name`, relative `error`, `allowed` and `verdict`."""
        return self.details.get("tensors", [])

    @property
    def layers(self) -> list[dict[str, Any]]:
        """From `compare`, each module in the order of running: `name`, `type` and its output's relative `error`."""
        return self.details.get("layers", [])

    def to_dict(self) -> dict[str, Any]:
        """Plain data that `json.dumps` takes. An infinite error is the string "inf"."""
        fields = dataclasses.asdict(dataclasses.replace(self, reproducers=[]))
        del fields["reproducers"]
        details = fields.pop("details")
        return _jsonable({"format": FORMAT, "ok": self.ok, **fields, **details})

    def to_html(self) -> str:
        """One self-contained page."""
        from devicesafe._reports import html

        return html.page(self)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as HTML, JSON or text, by the path's suffix."""
        suffix = Path(path).suffix.lower()
        as_json = json.dumps(self.to_dict(), indent=2) if suffix == ".json" else None
        Path(path).write_text(self.to_html() if suffix in (".html", ".htm") else as_json or str(self), encoding="utf-8")

    def save_reproducers(self, folder: str | os.PathLike[str], include_data: bool = False) -> list[Path]:
        """Write a script and a rule file for each wrong op, and return their paths.

        Only with `include_data` are real inputs written, and only for a fault that synthetic ones do not show.
        """
        from devicesafe._audit import reproducer

        return [path for made in self.reproducers for path in reproducer.save(made, Path(folder), include_data)]

    def _repr_html_(self) -> str:
        from devicesafe._reports import html

        return html.fragment(self)

    def __str__(self) -> str:
        from devicesafe._reports import text

        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report of {self.kind}: ok={self.ok}, {len(self.faults)} faults, {len(self.unchecked)} unchecked>"

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
