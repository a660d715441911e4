"""Passes over the data, and which of them a metric's states hold since its last reset.

Nothing is done for an update but the first of a pass, which notes how far the states have come. Sums and lists can
then be taken apart, to give the states of one pass alone.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor

from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric, State
from devicesafe._core.placement import host_copy

MAX_STRETCHES = 8  # that are kept of one metric; each holds a copy of its states that are tensors

Marks = dict[str, Tensor | int]  # a copy of each state that is a tensor, and the length of each list


@dataclasses.dataclass(frozen=True)
class Pass:
    """One epoch of training, or one evaluation's pass over one loader. An evaluation's loaders share its `number`."""

    number: int
    is_training: bool
    loader: int = 0


@dataclasses.dataclass(frozen=True)
class _Stretch:
    """Updates in a row from one pass."""

    pass_: Pass
    start: Marks | None  # None if the states were fresh
    updates_before: int


class Feeding:
    """What has gone into one metric's states. Make a new one at each reset. Call its methods with ops hidden."""

    def __init__(self) -> None:
        self._stretches: list[_Stretch] = []
        self._dropped: dict[bool, Pass] = {}  # the latest whose stretch is no longer kept, by whether it is training
        self._final: tuple[dict[str, State], int] | None = None  # the states at the reset, and the updates by then
        self.is_needed_after_reset = False

    @property
    def latest(self) -> Pass | None:
        return self._stretches[-1].pass_ if self._stretches else None

    def begin(self, pass_: Pass, metric: Metric, is_counted: bool) -> None:
        """Take note that the next update is the first of a stretch. An `update` is counted before it runs."""
        updates = metric.update_count - is_counted
        if updates == 0:
            self._stretches, self._dropped = [], {}
        self._stretches.append(
            _Stretch(pass_, _marks(tm_compat.states_of(metric), copy=True) if updates else None, updates)
        )
        while len(self._stretches) > MAX_STRETCHES or _is_superseded(self._stretches[0].pass_, pass_):
            dropped = self._stretches.pop(0).pass_
            self._dropped[dropped.is_training] = dropped

    def follow(self, other: Feeding) -> None:
        self._stretches, self._dropped = list(other._stretches), dict(other._dropped)

    def end(self, metric: Metric) -> None:
        """Take note that the metric is about to be reset."""
        if self.is_needed_after_reset:
            states = tm_compat.states_of(metric).items()
            copies = {name: each.detach().clone() if isinstance(each, Tensor) else list(each) for name, each in states}
            self._final = copies, metric.update_count

    def passes(self) -> list[Pass]:
        """List the passes that are known to be in the states, the latest last."""
        return [*self._dropped.values(), *(stretch.pass_ for stretch in self._stretches)]

    def updates_in(self, pass_: Pass, metric: Metric) -> int:
        total = metric.update_count if self._final is None else self._final[1]
        ends = [*(stretch.updates_before for stretch in self._stretches[1:]), total]
        pairs = zip(self._stretches, ends, strict=False)
        return sum(end - stretch.updates_before for stretch, end in pairs if stretch.pass_ == pass_)

    def can_part(self, metric: Metric) -> bool:
        """Return whether `states_in` will know the states of the pass in hand, as far as can be told now."""
        return self._stretches[-1].start is None or adds_up(metric)

    def states_in(self, is_wanted: Callable[[Pass], bool], metric: Metric) -> dict[str, State] | None:
        """Return the states that the wanted passes alone would have left, or None if those cannot be told apart."""
        states = tm_compat.states_of(metric) if self._final is None else self._final[0]
        ends = [*(stretch.start for stretch in self._stretches[1:]), _marks(states, copy=False)]
        spans = [(each.start, end) for each, end in zip(self._stretches, ends, strict=False) if is_wanted(each.pass_)]
        if not spans or any(map(is_wanted, self._dropped.values())):
            return None
        if len(self._stretches) == 1 and spans[0][0] is None:
            return states
        return _parted(metric, states, spans) if adds_up(metric) else None


def _is_superseded(old: Pass, new: Pass) -> bool:
    return old.is_training == new.is_training and old.number != new.number


def adds_up(metric: Metric) -> bool:
    """Return whether each state is a sum, or a list that only grows."""
    reductions = tm_compat.reductions(metric)
    states = tm_compat.states_of(metric).items()
    return all(isinstance(state, list) or reductions[name] is tm_compat.dim_zero_sum for name, state in states)


def _marks(states: dict[str, State], copy: bool) -> Marks:
    marks: Marks = {}
    for name, state in states.items():
        marks[name] = len(state) if isinstance(state, list) else state.detach().clone() if copy else state
    return marks


def _parted(
    metric: Metric, states: dict[str, State], spans: list[tuple[Marks | None, Marks | None]]
) -> dict[str, State] | None:
    parted: dict[str, State] = {}
    for name, state in states.items():
        default = tm_compat.defaults(metric)[name]
        part: State = [] if isinstance(state, list) else host_copy(default)
        for start, end in spans:
            first = (0 if isinstance(state, list) else default) if start is None else start[name]
            last = None if end is None else end[name]
            if isinstance(part, list) and isinstance(first, int) and isinstance(last, int):
                if not first <= last <= len(state):  # something but an update has changed it
                    return None
                part += state[first:last]
            elif isinstance(part, Tensor) and isinstance(first, Tensor) and isinstance(last, Tensor):
                if last.dtype == torch.bool or first.numel() not in (1, last.numel()):
                    return None
                part = part + (host_copy(last) - host_copy(first))
            else:
                return None
        parted[name] = part
    return parted
