"""The record of one stage on one rank: where it ran, with which options, and what it checked."""

from __future__ import annotations

import dataclasses
from collections.abc import Mapping
from typing import Any

from devicesafe._reports.coverage import Coverage

# In a log, these stand where an event has its kind.
START, END = "start", "stage"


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

    @property
    def has_ended(self) -> bool:
        return self.seconds is not None

    @property
    def is_idle(self) -> bool:
        """Whether it ran no model, and so had nothing to check."""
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
        for name in ("metrics", "unchecked", "caveats"):
            values[name] = [str(item) for item in values.get(name, ())]
        if fields["kind"] == END:
            try:
                values["coverage"] = Coverage.from_dict(fields["coverage"])
            except (KeyError, TypeError, ValueError):
                raise ValueError("its 'coverage' is missing or is not what devicesafe writes") from None
        return cls(**values)


_TYPES: dict[str, tuple[type, ...]] = {
    **dict.fromkeys(("stage", "device"), (str,)),
    **dict.fromkeys(("rank", "world_size", "steps", "audited_steps", "graphs", "graphs_checked"), (int,)),
    **dict.fromkeys(("host", "versions", "options"), (dict,)),
    **dict.fromkeys(("metrics", "unchecked", "caveats"), (list,)),
    "seconds": (int, float, type(None)),
    "error": (str, type(None)),
}
