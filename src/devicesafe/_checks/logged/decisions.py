"""The logged values that decide on checkpoints, stopping and learning rates, and whether a warning touches them."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from devicesafe._core.context import RunContext
from devicesafe._core.events import Code, explanations
from devicesafe._core.text import joined

MOST_SUBJECTS = 64


class Monitor(NamedTuple):
    name: str
    decider: str  # such as ModelCheckpoint
    mode: str | None  # "min" or "max", if it is known


class _Point(NamedTuple):
    number: int
    when: str
    logged: float
    true: float


@dataclasses.dataclass
class _Decision:
    """One monitored value. Of its series it keeps only the best by the logged values and by the true ones."""

    deciders: list[str]
    mode: str | None
    subjects: set[str] = dataclasses.field(default_factory=set)  # of the events that would be about it
    points: int = 0
    has_all_true_values: bool = True
    chosen: _Point | None = None
    deserving: _Point | None = None

    def add(self, when: str, logged: float | None, true: float | None) -> None:
        if logged is None or true is None or not math.isfinite(logged + true):
            self.has_all_true_values = False
            return
        self.points += 1
        point, sign = _Point(self.points, when, logged, true), 1 if self.mode == "max" else -1
        if self.chosen is None or sign * logged > sign * self.chosen.logged:
            self.chosen = point
        if self.deserving is None or sign * true > sign * self.deserving.true:
            self.deserving = point

    def compare_choices(self) -> str:
        chosen, deserving = self.chosen, self.deserving
        if chosen is None or deserving is None or self.mode is None or not self.has_all_true_values or self.points < 2:
            return ""
        if chosen.true == deserving.true:
            return f" The true values would have picked the same: {chosen.when}."
        return (
            f" The logged values pick {chosen.when}, whose true value is {chosen.true:.4g}. The true values would have "
            f"picked {deserving.when}, with {deserving.true:.4g}."
        )


def go_by(deciders: Sequence[str], value: str) -> str:
    """Say that these decide by the value."""
    return f"{joined(deciders)} {'go' if len(deciders) > 1 else 'goes'} by {value}"


class Decisions:
    def __init__(self) -> None:
        self._decisions: dict[str, _Decision] = {}

    def follow(self, monitors: Iterable[Monitor]) -> None:
        for name, decider, mode in monitors:
            decision = self._decisions.setdefault(name, _Decision([], mode))
            decision.deciders += [decider] * (decider not in decision.deciders)

    def deciders_of(self, names: Iterable[str]) -> list[str]:
        deciders = (decider for name in names if name in self._decisions for decider in self._decisions[name].deciders)
        return list(dict.fromkeys(deciders))

    def add_subjects(self, names: Iterable[str], subjects: Iterable[str]) -> None:
        for decision in filter(None, map(self._decisions.get, names)):
            if len(decision.subjects) < MOST_SUBJECTS:
                decision.subjects.update(subjects)

    def add_values(self, names: Iterable[str], when: str, logged: float | None, true: float | None) -> None:
        for decision in filter(None, map(self._decisions.get, names)):
            decision.add(when, logged, true)

    def emit(self, context: RunContext, device: object) -> None:
        warnings = [each for each in context.tally.events() if explanations.is_unresolved(each.kind, each.code)]
        for name, decision in self._decisions.items():
            codes = list(dict.fromkeys(event.code for event in warnings if event.subject in decision.subjects))
            if codes:
                # The true values are known only where the difference is one that this check measures.
                choices = decision.compare_choices() if _MEASURED.issuperset(codes) else ""
                message = f"{go_by(decision.deciders, name)}, which is off ({', '.join(codes)}).{choices}"
                context.emit(Code.MONITORED_VALUE_OFF, name, device, message)


_MEASURED = frozenset(
    code.text
    for code in (Code.MEAN_OF_BATCHES, Code.PASSES_MIXED, Code.EVAL_LOSS_UNWEIGHTED, Code.LOSS_TARGETS_ROUNDED)
)
