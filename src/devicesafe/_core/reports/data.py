"""What a check found, as data."""

from __future__ import annotations

import dataclasses
import math
from typing import Any, Literal, TypedDict

from devicesafe._core.events.event import Reproducer
from devicesafe._core.reports.stages import StageRecord

FORMAT = 1

ReportKind = Literal["audit", "compare", "doctor", "report", "stage"]
Evidence = Literal["known", "shown", "doubtful", "unconfirmed", "crashed", "hung"]


@dataclasses.dataclass(frozen=True)
class Finding:
    """One difference or fault. `verdict` is "fault" or "expected".

    `error` and `allowed` are the measured error and its limit, where one was measured. `evidence` says how sure it is:
    "known", "shown" by a probe or a check, "doubtful", "unconfirmed", or "crashed" and "hung" for a probe. A finding
    that was made from an event has its `code`, and its kind as the `cause`. `doctor` fills in `is_repairable`,
    and leaves it None for a fault that only raises an error.
    """

    verdict: Literal["fault", "expected"]
    message: str
    op: str | None = None
    subject: str | None = None
    phase: str | None = None
    rule: str | None = None
    cause: str | None = None
    error: float | None = None
    allowed: float | None = None
    evidence: Evidence = "shown"
    remedy: str | None = None
    fix: str | None = None
    location: str | None = None
    inputs: str | None = None
    count: int = 1
    reproducer: str | None = dataclasses.field(default=None, repr=False)
    catalog_entry: str | None = dataclasses.field(default=None, repr=False)
    code: str | None = None
    is_repairable: bool | None = None

    @property
    def is_warning(self) -> bool:
        """Whether it is a fault, or stands for something that was repaired or worked around."""
        return self.verdict == "fault" or self.cause in ("repair", "fallback", "precision")


@dataclasses.dataclass(frozen=True)
class Gate:
    """How a report fared under a command's `--min-coverage` or `--fail-on`."""

    passed: bool
    text: str = ""


class CauseRow(TypedDict):
    name: str
    error_without: float
    line: str


class TensorRow(TypedDict):
    name: str
    error: float
    allowed: float
    verdict: Literal["expected", "fault", "unchecked"]


class LayerRow(TypedDict):
    name: str
    type: str
    error: float


@dataclasses.dataclass
class ReportData:
    """All of a `Report` but the ways to show it. `caveats` are the lines of `unchecked` that weaken a clean result."""

    kind: ReportKind
    subject: str
    findings: list[Finding] = dataclasses.field(default_factory=list)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    checked: int = 0
    unconfirmed: list[Finding] = dataclasses.field(default_factory=list)
    notes: list[str] = dataclasses.field(default_factory=list)
    reproducers: list[Reproducer] = dataclasses.field(default_factory=list)
    details: dict[str, Any] = dataclasses.field(default_factory=dict)
    caveats: list[str] = dataclasses.field(default_factory=list)
    gate: Gate | None = None
    stages: list[StageRecord] = dataclasses.field(default_factory=list, repr=False)

    @property
    def faults(self) -> list[Finding]:
        """The findings whose verdict is "fault"."""
        return [finding for finding in self.findings if finding.verdict == "fault"]

    @property
    def ok(self) -> bool:
        """It reached its end, nothing was found wrong or had to be worked around, and `is_covered` holds."""
        has_passed = self.gate is None or self.gate.passed
        has_ended = all(stage.has_ended and stage.error is None for stage in self.stages)
        return has_passed and has_ended and self.is_covered and not any(each.is_warning for each in self.findings)

    @property
    def is_covered(self) -> bool:
        """Some op was checked on the device in question; or the run was seen at work on a CPU, with no audit asked."""
        busy = [stage for stage in self.stages if stage.steps or stage.metrics]
        return self.checked > 0 or (bool(busy) and all(stage.needs_no_audit for stage in busy))

    @property
    def causes(self) -> list[CauseRow]:
        """From `compare`, biggest first: `name`, `error_without` it, and the `line` that removes it."""
        return self.details.get("causes", [])

    @property
    def tensors(self) -> list[TensorRow]:
        """From `compare`, each output and gradient: `name`, relative `error`, `allowed` and `verdict`."""
        return self.details.get("tensors", [])

    @property
    def layers(self) -> list[LayerRow]:
        """From `compare`, each module in the order of running: `name`, `type` and its output's relative `error`."""
        return self.details.get("layers", [])

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that `json.dumps` takes. An infinite error is the string "inf"."""
        fields = dataclasses.asdict(dataclasses.replace(self, reproducers=[], stages=[]))
        del fields["reproducers"], fields["stages"]
        details = fields.pop("details")
        return _jsonable({"format": FORMAT, "ok": self.ok, **fields, **details})


def _jsonable(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _jsonable(item) for key, item in value.items()}
    if isinstance(value, (list, tuple)):
        return [_jsonable(item) for item in value]
    return str(value) if isinstance(value, float) and not math.isfinite(value) else value
