"""An event, and the kinds and codes that it may have."""

from __future__ import annotations

import dataclasses
import enum
import logging
from pathlib import Path
from typing import Any, Literal, NamedTuple

import torch

from devicesafe._core.text import escape_controls

Kind = Literal["fault", "precision", "repair", "fallback", "unchecked", "upcast", "move"]

LEVELS: dict[Kind, int] = {
    "fault": logging.WARNING,
    "precision": logging.WARNING,
    "repair": logging.WARNING,
    "fallback": logging.WARNING,
    "unchecked": logging.INFO,
    "upcast": logging.INFO,
    "move": logging.INFO,
}


class Code(enum.Enum):
    """What an event's message is about. `explanations.toml` explains each, and a released name never changes."""

    def __init__(self, kind: Kind, text: str) -> None:
        self.kind, self.text = kind, text

    OP_WRONG = "fault", "op-wrong"
    OP_NOT_REPAIRABLE = "fault", "op-not-repairable"
    OP_REPAIRED_LATE = "fault", "op-repaired-late"
    OP_WRONG_IN_COMPILED_CODE = "fault", "op-wrong-in-compiled-code"
    OP_UNCONFIRMED = "fault", "op-unconfirmed"
    OP_DOUBTFUL = "fault", "op-doubtful"
    CPU_OP_WRONG = "fault", "cpu-op-wrong"
    GRAPH_WRONG = "fault", "graph-wrong"
    GRAPH_DOUBTFUL = "fault", "graph-doubtful"
    METRIC_OP_WRONG = "fault", "metric-op-wrong"
    OP_REFUSED = "fault", "op-refused"
    LAYER_NOT_REGISTERED = "fault", "layer-not-registered"

    MONITORED_VALUE_OFF = "precision", "monitored-value-off"
    MEAN_OF_BATCHES = "precision", "mean-of-batches"
    PASSES_MIXED = "precision", "passes-mixed"
    LOSS_TARGETS_ROUNDED = "precision", "loss-targets-rounded"
    EVAL_LOSS_UNWEIGHTED = "precision", "eval-loss-unweighted"
    LOSS_MISSCALED = "precision", "loss-misscaled"
    LOGGED_NAN = "precision", "logged-nan"
    BAD_LOSS_HIDDEN = "precision", "bad-loss-hidden"
    FLOAT64_NARROWED = "precision", "float64-narrowed"
    CONSTANTS_ROUNDED = "precision", "constants-rounded"
    BATCH_ROUNDED = "precision", "batch-rounded"
    VARIANCE_LOST = "precision", "variance-lost"
    LOGITS_MISREAD = "precision", "logits-misread"
    LOGITS_SATURATED = "precision", "logits-saturated"
    METRIC_OVERFLOW = "precision", "metric-overflow"
    SUM_STALLED = "precision", "sum-stalled"
    TARGETS_ROUNDED = "precision", "targets-rounded"
    BATCH_VALUE_OFF = "precision", "batch-value-off"
    STATES_NARROW = "precision", "states-narrow"
    INTEGERS_WRAPPED = "precision", "integers-wrapped"
    GROUP_UNLIKE = "precision", "group-unlike"
    REPEATS_COUNTED = "precision", "repeats-counted"
    OVERFLOW = "precision", "overflow"
    MADE_NAN = "precision", "made-nan"
    LOSS_NOT_FINITE = "precision", "loss-not-finite"
    WEIGHTS_NOT_FINITE = "precision", "weights-not-finite"
    TOTAL_STALLED = "precision", "total-stalled"
    UPDATES_LOST = "precision", "updates-lost"
    CONSTANT_SPOILED = "precision", "constant-spoiled"
    RANKS_DIFFER = "precision", "ranks-differ"

    OP_REPAIRED = "repair", "op-repaired"
    GRAPH_RUNS_EAGERLY = "repair", "graph-runs-eagerly"
    STRAY_TENSOR = "repair", "stray-tensor"
    NUMPY_COPIED = "repair", "numpy-copied"
    OP_ON_CPU = "fallback", "op-on-cpu"
    METRIC_ON_CPU = "fallback", "metric-on-cpu"

    OP_TOO_LARGE = "unchecked", "op-too-large"
    OP_UNSUPPORTED = "unchecked", "op-unsupported"
    OP_NO_REFERENCE = "unchecked", "op-no-reference"
    OP_INCONCLUSIVE = "unchecked", "op-inconclusive"
    OP_PARTLY_CHECKED = "unchecked", "op-partly-checked"
    GRAPH_NOT_CHECKED = "unchecked", "graph-not-checked"
    OP_CHECK_BROKE = "unchecked", "op-check-broke"
    COMPILED_CODE = "unchecked", "compiled-code"
    COMPILED_METRIC = "unchecked", "compiled-metric"
    BUDGET_SPENT = "unchecked", "budget-spent"
    TOO_MANY_SHAPES = "unchecked", "too-many-shapes"
    CHECK_BROKE = "unchecked", "check-broke"
    AUDITS_BROKE = "unchecked", "audits-broke"
    SCRIPT_GAPS = "unchecked", "script-gaps"
    SCRIPT_COMPILES = "unchecked", "script-compiles"
    METRIC_NOT_WRAPPED = "unchecked", "metric-not-wrapped"
    PRECISION_NOT_CHECKED = "unchecked", "precision-not-checked"
    LOGS_NOT_CHECKED = "unchecked", "logs-not-checked"
    MEAN_NOT_CHECKED = "unchecked", "mean-not-checked"
    FEW_REPEATS_COUNTED = "unchecked", "few-repeats-counted"
    METRIC_AS_STOCK = "unchecked", "metric-as-stock"
    FUNCTION_IS_LOSS = "unchecked", "function-is-loss"
    FUNCTION_MAY_TRAIN = "unchecked", "function-may-train"
    FUNCTION_HAS_NETWORK = "unchecked", "function-has-network"
    LIMITS_CHECK_BROKE = "unchecked", "limits-check-broke"
    HIDDEN_FALLBACK = "unchecked", "hidden-fallback"
    REFUSAL_CAUGHT = "unchecked", "refusal-caught"
    RULE_BROKEN = "unchecked", "rule-broken"
    RULE_CANNOT_FIRE = "unchecked", "rule-cannot-fire"
    API_MOVED = "unchecked", "api-moved"
    TORCH_UNTESTED = "unchecked", "torch-untested"

    METRIC_UPCAST = "upcast", "metric-upcast"
    METRIC_IS_LOSS = "upcast", "metric-is-loss"
    TRUE_VALUES = "upcast", "true-values"
    LOG_WEIGHTS_WIDENED = "upcast", "log-weights-widened"
    INTEGERS_WIDENED = "upcast", "integers-widened"

    TENSORS_MOVED = "move", "tensors-moved"
    INPUTS_MOVED = "move", "inputs-moved"
    STATES_MOVED = "move", "states-moved"
    METRIC_MOVED = "move", "metric-moved"
    RESULT_NARROWED = "move", "result-narrowed"
    REPEATS_LEFT_OUT = "move", "repeats-left-out"
    LOGS_MATCHED = "move", "logs-matched"
    GROUP_AVOIDED = "move", "group-avoided"
    OP_RUN_TWICE = "move", "op-run-twice"
    BYTES_MOVED = "move", "bytes-moved"


@dataclasses.dataclass(frozen=True)
class Reproducer:
    """A script that shows a fault, and a rule for it."""

    name: str  # fit for a file
    script: str
    shows_fault: bool | None  # with synthetic inputs; None if it was not tried
    inputs: list[torch.Tensor] | None  # the real ones, kept only where the synthetic ones may fail
    entry: str

    def save(self, folder: Path, include_data: bool = False) -> list[Path]:
        """Write the script and a rule file, and with `include_data` the real inputs if the script needs them."""
        folder.mkdir(parents=True, exist_ok=True)
        paths = [folder / f"{self.name}.py", folder / f"{self.name}.toml"]
        paths[0].write_text(self.script, encoding="utf-8")
        paths[1].write_text(self.entry, encoding="utf-8")
        if include_data and self.inputs is not None:
            paths.append(folder / f"{self.name}-inputs.pt")
            torch.save(self.inputs, paths[-1])
        return paths


@dataclasses.dataclass(frozen=True)
class Details:
    """What a check has measured of a wrong or doubtful op or graph. A `Finding` has fields of the same names."""

    phase: str
    cause: str
    error: float
    allowed: float
    location: str | None
    inputs: str | None = None
    remedy: str | None = None
    reproducer: Reproducer | None = None


class LayerPath(str):
    """A module's path, which tells an event the module's class too."""

    layer: str | None = None


class EventKey(NamedTuple):
    kind: Kind
    subject: str
    op: str | None
    rule: str | None
    code: str


@dataclasses.dataclass(frozen=True)
class Event:
    """Something that devicesafe did, or could not do.

    `subject` is the metric's or the module's path, `op` a name such as `aten::cumsum`, and `rule` a catalogue id.
    `code` is a stable name for what the message says, such as `op-repaired`. `details` is what an audit measured.
    If known, `layer` is the module's class, and a warning first came `during` a stage, in a training `step`.
    """

    kind: Kind
    subject: str
    op: str | None
    rule: str | None
    device: str
    message: str
    count: int = 1
    code: str = ""
    details: Details | None = dataclasses.field(default=None, compare=False, repr=False)
    layer: str | None = dataclasses.field(default=None, compare=False, repr=False)
    during: str | None = dataclasses.field(default=None, compare=False, repr=False)
    step: int | None = dataclasses.field(default=None, compare=False, repr=False)

    @classmethod
    def of(
        cls,
        code: Code,
        subject: str,
        device: object,
        message: str,
        op: str | None = None,
        rule: str | None = None,
        details: Details | None = None,
    ) -> Event:
        layer = subject.layer if isinstance(subject, LayerPath) else None
        return cls(code.kind, str(subject), op, rule, str(device), message, 1, code.text, details, layer)

    @property
    def key(self) -> EventKey:
        """What makes two occurrences one event."""
        return EventKey(self.kind, self.subject, self.op, self.rule, self.code)

    @property
    def is_warning(self) -> bool:
        """Whether it is logged as a warning: a fault, a matter of precision, a repair or a fallback."""
        return LEVELS[self.kind] >= logging.WARNING

    def to_dict(self) -> dict[str, Any]:
        """Return the fields that a line of the log has."""
        fields = {field.name: getattr(self, field.name) for field in dataclasses.fields(self) if field.compare}
        known = {"layer": self.layer, "during": self.during, "step": self.step}
        return fields | {name: value for name, value in known.items() if value is not None}

    def __str__(self) -> str:
        times = f" ({self.count} times)" if self.count > 1 else ""
        code = f" [{self.code}]" if self.code else ""
        layer = f" ({self.layer})" if self.layer else ""
        return escape_controls(f"[{self.kind}] {self.subject}{layer}: {self.message}{times}{code}")
