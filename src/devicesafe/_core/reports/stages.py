"""The record of one stage on one rank: where it ran, with which options, and how many of its ops were checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Iterable, Mapping
from typing import Any

from devicesafe._core.events import Event

PHASES = ("forward", "backward", "optimizer")


@dataclasses.dataclass(frozen=True)
class Counts:
    """A distinct op is an op with one set of shapes, strides and dtypes. A call is covered if its like was checked."""

    calls: int = 0
    calls_covered: int = 0
    distinct: int = 0
    distinct_checked: int = 0
    distinct_in_part: int = 0

    @property
    def share(self) -> float:
        return self.distinct_checked / self.distinct if self.distinct else 0.0

    def __add__(self, other: Counts) -> Counts:
        return Counts(*(a + b for a, b in zip(vars(self).values(), vars(other).values(), strict=True)))

    def percent(self) -> str:
        """Write the share rounded down, so that 100% means all."""
        return f"{100 * self.distinct_checked // self.distinct}%" if self.distinct else "-"


@dataclasses.dataclass(frozen=True)
class Coverage:
    by_phase: Mapping[str, Counts] = dataclasses.field(default_factory=dict)

    @property
    def total(self) -> Counts:
        return sum(self.by_phase.values(), Counts())

    def of(self, phase: str) -> Counts:
        return self.by_phase.get(phase, Counts())

    def describe_phases(self) -> str:
        return ", ".join(f"{phase} {self.of(phase).percent()}" for phase in PHASES if self.of(phase).distinct)

    def to_dict(self) -> dict[str, object]:
        by_phase = {phase: dataclasses.asdict(self.of(phase)) for phase in PHASES}
        return {**dataclasses.asdict(self.total), "by_phase": by_phase}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Mapping[str, Mapping[str, int]]]) -> Coverage:
        """Read what `to_dict` wrote. Raise KeyError, TypeError or ValueError if it is something else."""
        by_phase = {}
        for phase in PHASES:
            numbers = [fields["by_phase"][phase][field.name] for field in dataclasses.fields(Counts)]
            counts = Counts(*numbers)
            if not all(type(number) is int and 0 <= number < 2**63 for number in numbers) or counts.share > 1:
                raise ValueError(f"the counts of {phase} are not possible")
            by_phase[phase] = counts
        return cls(by_phase)

    @classmethod
    def together(cls, parts: Iterable[Coverage]) -> Coverage:
        parts = list(parts)
        return cls({phase: sum((part.of(phase) for part in parts), Counts()) for phase in PHASES})


# In a log, these stand where an event has its kind.
START, END = "start", "stage"
SCRIPT = "the script"  # the name of a stage that is a whole process
LEFT_OUT = "These checks were off: "


def describe_error(stage: str, error: str) -> str:
    return f"{stage} was cut short by {error}."


@dataclasses.dataclass
class Work:
    """What a run has covered. The run counts `steps` and sets `error`, and each check adds its part at the end."""

    steps: int = 0
    error: str | None = None  # the type of the exception that ended it
    audited_steps: int = 0
    coverage: dict[str, Coverage] = dataclasses.field(default_factory=dict)  # by kind of device
    checked_earlier: int = 0  # distinct ops that count as checked because another run of this process checked them
    devices: list[str] = dataclasses.field(default_factory=list)  # the kinds that a script was seen to train on
    graphs: int = 0
    graphs_checked: int = 0
    metrics: list[str] = dataclasses.field(default_factory=list)
    looked_at: list[str] = dataclasses.field(default_factory=list)  # what else was checked, such as "losses"
    unchecked: list[str] = dataclasses.field(default_factory=list)  # beside what its events say
    caveats: list[str] = dataclasses.field(default_factory=list)
    failures: list[Event] = dataclasses.field(default_factory=list)  # of an audited block, each with its `details`


@dataclasses.dataclass(frozen=True)
class StageRecord:
    """`unchecked` lists all that was not checked. `caveats` are those of its lines that the coverage does not count.

    A stage that has no `seconds` began and never ended: its process was killed, or still runs.
    """

    stage: str
    device: str
    rank: int = 0
    world_size: int = 1
    seconds: float | None = None
    error: str | None = None  # the type of the exception that ended it
    host: dict[str, Any] = dataclasses.field(default_factory=dict)
    versions: dict[str, str] = dataclasses.field(default_factory=dict)
    options: dict[str, Any] = dataclasses.field(default_factory=dict)
    metrics: list[str] = dataclasses.field(default_factory=list)
    steps: int = 0
    audited_steps: int = 0
    graphs: int = 0
    graphs_checked: int = 0
    coverage: Coverage = dataclasses.field(default_factory=Coverage)
    unchecked: list[str] = dataclasses.field(default_factory=list)
    caveats: list[str] = dataclasses.field(default_factory=list)
    looked_at: list[str] = dataclasses.field(default_factory=list)
    checked_earlier: int = 0
    needs_no_audit: bool = False  # it ran on the CPU, whose kernels are audited only on request
    is_trial: bool = False  # a tuner tried a batch size, and it was too large

    @property
    def has_ended(self) -> bool:
        return self.seconds is not None

    @property
    def is_idle(self) -> bool:
        """Whether it was seen to run no model, and so had nothing to check."""
        return self.has_ended and not (self.steps or self.coverage.total.distinct or self.graphs or self.caveats)

    @property
    def name(self) -> str:
        return self.stage if self.world_size == 1 else f"{self.stage} on rank {self.rank}"

    def to_dict(self) -> dict[str, Any]:
        return {**dataclasses.asdict(self), "coverage": self.coverage.to_dict()}

    @classmethod
    def from_dict(cls, fields: Mapping[str, Any]) -> StageRecord:
        """Read a line of a log, and pass over keys of later releases. Raise ValueError, which names a wrong key."""
        values = {name: fields[name] for name in _TYPES if name in fields}
        for name, types in _TYPES.items():
            is_missing = name in ("stage", "device") and name not in values
            if is_missing or (name in values and type(values[name]) not in types):
                raise ValueError(f"its {name!r} is missing or of the wrong type")
        for name in LISTS:
            values[name] = [str(item) for item in values.get(name, ())]
        if fields["kind"] == END:
            try:
                values["coverage"] = Coverage.from_dict(fields["coverage"])
            except (KeyError, TypeError, ValueError):
                raise ValueError("its 'coverage' is missing or is not what devicesafe writes") from None
        return cls(**values)


LISTS = ("metrics", "looked_at", "unchecked", "caveats")
_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("stage", "device"), (str,)),
    **dict.fromkeys(("rank", "world_size", "steps", "audited_steps", "graphs", "graphs_checked"), (int,)),
    "checked_earlier": (int,),
    **dict.fromkeys(("host", "versions", "options"), (dict,)),
    **dict.fromkeys(LISTS, (list,)),
    **dict.fromkeys(("needs_no_audit", "is_trial"), (bool,)),
    "seconds": (int, float, type(None)),
    "error": (str, type(None)),
}
