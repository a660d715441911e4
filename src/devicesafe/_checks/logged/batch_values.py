"""The values that a metric gave for the batches of one pass, and what it would give for that pass as a whole.

A metric object's own states usually hold the pass. Otherwise, as for a function, inputs are kept: all of them while
there is room, and then every second batch, every fourth, and so on.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from typing import NamedTuple

from torch import Tensor

from devicesafe._checks.logged import formulas
from devicesafe._checks.logged.formulas import Batch
from devicesafe._checks.logged.passes import Feeding, Pass
from devicesafe._checks.logged.series import Means, Series, as_row, can_be_kept, is_close, is_off
from devicesafe._core import trees
from devicesafe._core.dispatch.retry_on_cpu import REFUSALS
from devicesafe._core.metrics.adapter import MetricAdapter
from devicesafe._core.metrics.torchmetrics_adapter import TorchMetricsAdapter
from devicesafe._core.placement import HALVES

ROOM_FOR_EACH, ROOM_FOR_ALL = 16 << 20, 48 << 20  # bytes of inputs
MAX_BATCHES = 1024


@dataclasses.dataclass
class Room:
    """The bytes that the metrics of one pass may still keep."""

    left: int = ROOM_FOR_ALL


class _Kept(NamedTuple):
    number: int
    batch: Batch
    row: Tensor
    rows: int
    size: int


class Truth(NamedTuple):
    """A metric over the whole pass. With `sample`, it is over so many batches, and `mean` is that of their values."""

    value: float
    mean: float | None = None
    sample: int | None = None


class BatchValues:
    """The calls of one function or class that have one place in their steps. Call its methods with ops hidden."""

    def __init__(self, pass_: Pass, room: Room, line: str | None, is_running: bool) -> None:
        self.pass_, self.line = pass_, line
        self.is_running = is_running  # its values come from `compute`, and so hold the batches before too
        self.series, self._exact = Series(), Series()
        self.adapter: MetricAdapter  # of the latest call
        self.is_loss = False  # a backward pass has gone through a value
        self.scores_single_items = True  # such as one image each, whose mean is a score in its own right
        self.was_matched = False
        self._feeding: Feeding | None = None  # while the metric's own states hold all these batches
        self._room, self._kept, self._size, self._stride = room, list[_Kept](), 0, 1

    def add(self, adapter: MetricAdapter, feeding: Feeding | None, batch: Batch, result: object, exact: object) -> None:
        row, rows = as_row(result), _rows_of(batch)
        is_first = self.series.count == 0
        if is_first and isinstance(result, Tensor) and result.grad_fn is not None:
            result.grad_fn.register_prehook(self._on_backward)
        if is_first or feeding is not self._feeding:
            self._feeding = feeding if is_first and feeding is not None and feeding.can_part(adapter.metric) else None
        if self._feeding is not None and not self._holds_only_these(adapter, self.series.count + 1):
            self._feeding = None
        if self._feeding is not None and not is_first:  # the first batch's inputs were kept until that was clear
            self._feeding.is_needed_after_reset = True
            self._thin_out(keep_none=True)
        elif row is not None and self._stride and not self.is_running and formulas.can_be_copied(adapter):
            self._keep(batch, row, rows)
        self.adapter = adapter
        self.series.add(row, rows)
        if exact is not result:
            self._exact.add(as_row(exact), rows)

    def _on_backward(self, gradients: object) -> None:
        self.is_loss = True

    def _holds_only_these(self, adapter: MetricAdapter, count: int) -> bool:
        return self._feeding is not None and self._feeding.updates_in(self.pass_, adapter.metric) == count

    def _keep(self, batch: Batch, row: Tensor, rows: int) -> None:
        number, size = self.series.count, _size_of(batch)
        if number % self._stride:
            return
        if 2 * size > min(ROOM_FOR_EACH, self._size + self._room.left) or not all(map(_can_copy, trees.tensors(batch))):
            self._thin_out(keep_none=True)
            return
        while self._size + size > ROOM_FOR_EACH or size > self._room.left or len(self._kept) >= MAX_BATCHES:
            if len(self._kept) < 2:
                return
            self._thin_out()
        if number % self._stride == 0:
            try:
                self._kept.append(_Kept(number, _copied(batch), row, rows, size))
            except REFUSALS:  # the device has no memory to spare
                self._thin_out(keep_none=True)
                return
            self._size, self._room.left = self._size + size, self._room.left - size

    def _thin_out(self, keep_none: bool = False) -> None:
        self._stride = 0 if keep_none else 2 * self._stride
        self._kept = [each for each in self._kept if self._stride and each.number % self._stride == 0]
        size = sum(each.size for each in self._kept)
        self._size, self._room.left = size, self._room.left + self._size - size

    # ---- when the pass has ended -----------------------------------------------------------------------------------

    @functools.cached_property
    def means(self) -> list[Means]:
        return self.series.means()

    def truth(self, column: int) -> Truth | None:
        """Return one of the metric's values over the whole pass, or None if that cannot be had."""
        if self._values is None or len(self._values) != len(self.means):
            return None
        if self._is_whole:
            return Truth(self._values[column])
        values = [float(each.row[column]) for each in self._kept]
        return Truth(self._values[column], self._weighted(values), len(values))

    def _weighted(self, values: Sequence[float]) -> float:
        """Return the mean over rows of one value for each batch that was kept."""
        total = sum(value * each.rows for value, each in zip(values, self._kept, strict=True))
        return total / max(sum(each.rows for each in self._kept), 1)

    @property
    def _is_whole(self) -> bool:
        return self._holds_only_these(self.adapter, self.series.count) or len(self._kept) == self.series.count

    @functools.cached_property
    def _values(self) -> list[float] | None:
        adapter, feeding = self.adapter, self._feeding
        if isinstance(adapter, TorchMetricsAdapter) and feeding and self._holds_only_these(adapter, self.series.count):
            return formulas.of_states(adapter, feeding.states_in(lambda each: each == self.pass_, adapter.metric))
        return formulas.of_batches(adapter, [each.batch for each in self._kept]) if len(self._kept) > 1 else None

    def is_a_total(self, column: int, truth: Truth) -> bool:
        """Return whether the metric is a sum over rows. Its mean for a batch is then what somebody has asked for."""
        if truth.sample is None:
            return is_close(truth.value, self.means[column].plain * self.series.count, 1e-2)
        return is_close(truth.value, sum(float(each.row[column]) for each in self._kept), 1e-2)

    def is_off_by_rounding_alone(self, column: int, truth: Truth) -> bool:
        """In a 16-bit training step the values are not exact. Return whether exact ones would have the right mean."""
        if self._exact.count == self.series.count and len(exact := self._exact.means()) == len(self.means):
            return not is_off(exact[column].weighted, truth.value)
        if not self.pass_.is_training or not any(each.row.dtype in HALVES for each in self._kept):
            return False
        values = [formulas.of_batches(self.adapter, [each.batch]) for each in self._kept]
        known = [each[column] for each in values if each is not None]
        return len(known) < len(values) or not is_off(self._weighted(known), truth.value)


def _can_copy(tensor: Tensor) -> bool:
    return tensor.numel() == 0 or can_be_kept(tensor)


def _copied(batch: Batch) -> Batch:
    args = [list(each) if type(each) is list else each for each in batch[0]]
    return trees.map_tensors((args, dict(batch[1])), lambda tensor: tensor.detach().clone())


def _size_of(value: object) -> int:
    if isinstance(value, Tensor):
        return value.numel() * value.element_size()
    if isinstance(value, (list, tuple, dict)):
        return sum(8 + _size_of(item) for item in (value.values() if isinstance(value, dict) else value))
    return len(value) if isinstance(value, str) else 0


def _rows_of(batch: Batch) -> int:
    first = next(iter((*batch[0], *batch[1].values())), None)
    if isinstance(first, Tensor):
        return first.shape[0] if first.dim() and not first.is_nested else 1
    return len(first) if isinstance(first, Sequence) and not isinstance(first, str) else 1
