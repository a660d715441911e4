"""A second set of a metric's states, which lacks the items that a sampler has repeated. Only our own sync reads it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor

from devicesafe._checks.ranks.row_proof import Evidence
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric, State
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code
from devicesafe._core.placement import move
from devicesafe._core.text import counted

NEGLIGIBLE = 0.001  # a smaller share of repeated items gets an `unchecked` event, and no warning


@dataclasses.dataclass(frozen=True)
class Repeats:
    """What a sampler adds to one data set. The sizes are None where the batches cannot be told apart."""

    count: int
    items: int  # in the data set
    items_per_rank: int
    rank: int
    origin: int | None  # the rank whose first item is this rank's last one too
    batches: int
    batch_size: int | None = None
    last_batch_size: int | None = None
    keeps_order: bool = False  # the loader has the default `collate_fn`

    def left_out(self) -> tuple[Code, str]:
        return Code.REPEATS_LEFT_OUT, f"Left out {self._describe()}. Nothing needs doing."

    def counted(self, line: str | None, why: str) -> tuple[Code, str]:
        """Return the event for a value that counts them. `why` ends with a cure."""
        code = Code.REPEATS_COUNTED if self.count >= NEGLIGIBLE * self.items else Code.FEW_REPEATS_COUNTED
        cause = f"They cannot be left out at {line}, because {why}, or evaluate on one device."
        return code, f"Its value counts {self._describe()}. {cause}"

    def _describe(self) -> str:
        items = counted(self.count, "repeated item")
        return f"{items}, which the sampler added to the data set's {self.items:,} to even out the ranks"


@dataclasses.dataclass
class SecondStates:
    """`states` is None while this rank has had no repeat of its own. `is_spoiled` rules them out on every rank."""

    repeats: Repeats
    line: str | None
    evidence: list[Evidence] = dataclasses.field(default_factory=list)
    states: dict[str, State] | None = None
    live_states: dict[str, State] = dataclasses.field(default_factory=dict)  # as they were when these last changed
    is_spoiled: bool = False
    has_warned: bool = False  # an event has said why

    def copy(self) -> SecondStates:
        states = None if self.states is None else {name: _copy(state) for name, state in self.states.items()}
        return dataclasses.replace(self, evidence=list(self.evidence), states=states)

    def branch_off(self, metric: Metric) -> None:
        if self.states is None:
            self.states = _copies(metric)
        elif not self.are_current(metric):
            self.is_spoiled = True

    def note_live_states(self, metric: Metric) -> None:
        self.live_states = _copies(metric)

    def are_current(self, metric: Metric) -> bool:
        """Return False if anything but an update has changed the metric's own states, such as loading or merging."""
        with suspended(hide_ops=True):
            return all(_are_equal(getattr(metric, name), state) for name, state in self.live_states.items())

    @contextlib.contextmanager
    def swapped_in(self, metric: Metric) -> Iterator[None]:
        """Have the metric hold these states for the length of the block."""
        assert self.states is not None
        attributes = vars(metric)
        saved = {name: attributes[name] for name in (*self.states, *tm_compat.CHANGED_BY_FORWARD)}
        attributes.update(self.states)
        try:
            yield
        finally:
            self.states = {name: attributes[name] for name in self.states}
            attributes.update(saved)

    def beside(self, metric: Metric) -> dict[str, State]:
        """Return the states to sync, on the device that the metric's own have gone to meanwhile."""
        live = tm_compat.states_of(metric)
        return (
            live if self.states is None else {name: _beside(state, live[name]) for name, state in self.states.items()}
        )


def _copies(metric: Metric) -> dict[str, State]:
    return {name: _copy(getattr(metric, name)) for name in tm_compat.defaults(metric)}


def _copy(state: State) -> State:
    with suspended(hide_ops=True):
        return state.detach().clone() if isinstance(state, Tensor) else list(state)


def _are_equal(state: State, kept: State) -> bool:
    if isinstance(state, Tensor) and isinstance(kept, Tensor):
        return torch.equal(state.detach().cpu().double().nan_to_num(), kept.cpu().double().nan_to_num())
    return type(state) is type(kept) and len(state) == len(kept)  # an update only appends


def _beside(state: State, live: State) -> State:
    model = live if isinstance(live, Tensor) else next(iter(live), None)
    if not isinstance(model, Tensor):
        return state
    if isinstance(state, Tensor):
        return move(state, model.device)
    return [move(item, model.device) if isinstance(item, Tensor) else item for item in state]
