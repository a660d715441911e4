"""Numbers that come one step after another. They are added up on their device, and read when the pass has ended."""

from __future__ import annotations

import math
from typing import NamedTuple

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import transforms
from devicesafe._core.placement import CPU, host_copy, is_plain
from devicesafe._core.torch_state import is_capturing

LIMIT = 0.01  # of the true value, beyond which a logged one is told
MAX_KEPT = 128  # rows, after which they are added up
MAX_VALUES = 1024  # in one result of a metric; a larger one is a curve or a table


def is_off(logged: float, true: float) -> bool:
    return math.isfinite(logged) and math.isfinite(true) and abs(logged - true) > max(LIMIT * abs(true), 1e-6)


def is_close(first: float, second: float, tolerance: float = 1e-5) -> bool:
    return math.isclose(first, second, rel_tol=tolerance, abs_tol=1e-12)


def can_be_kept(tensor: object) -> bool:
    """A tensor of a lazy device cannot: to hold on to it would change the graph that is compiled."""
    return type(tensor) is Tensor and not transforms.is_transformed() and is_plain(tensor) and not is_capturing()


def as_row(result: object) -> Tensor | None:
    """Return a new vector with the floating values of a metric's result, or None if it has none or too many."""
    if isinstance(result, Tensor):
        parts = [result] if result.is_floating_point() else []
    else:
        parts = [each for each in trees.tensors(result) if each.is_floating_point()]
    if not parts or not all(map(can_be_kept, parts)) or sum(each.numel() for each in parts) > MAX_VALUES:
        return None
    if len(parts) == 1:
        return parts[0].detach().flatten().clone()
    if any(each.device != parts[0].device for each in parts):
        return None
    return torch.cat([each.detach().flatten() for each in parts])


class Means(NamedTuple):
    """Of one column of a series."""

    plain: float
    of_squares: float
    weighted: float

    @property
    def is_constant(self) -> bool:
        return is_close(self.plain**2, self.of_squares, 1e-6)

    def scaled(self, factor: float) -> Means:
        return Means(self.plain * factor, self.of_squares * factor**2, self.weighted * factor)


class Series:
    """Its memory is bounded, and only `means` waits for the device. Call its methods with ops hidden."""

    def __init__(self) -> None:
        self.count = 0
        self._weight = 0.0
        self._kept: dict[tuple[float, torch.device, torch.dtype], list[Tensor]] = {}
        self._sums: dict[torch.device, Tensor] = {}
        self._shape: torch.Size | None = None
        self._is_regular = True

    def add(self, row: Tensor | None, weight: float) -> None:
        """Take a tensor that nothing will write to. After None, or another shape, the series has no means."""
        self.count += 1
        if self.count == 1 and row is not None:
            self._shape = row.shape
        self._is_regular = self._is_regular and row is not None and row.shape == self._shape
        if row is None or not self._is_regular:
            return
        self._weight += weight
        self._kept.setdefault((weight, row.device, row.dtype), []).append(row)
        if self.count % MAX_KEPT == 0:
            self._add_up()

    def _add_up(self) -> None:
        """Rows are grouped by their weight, since a tensor of weights would have to be copied to the device."""
        for (weight, device, _), rows in self._kept.items():
            values = torch.stack(rows).reshape(len(rows), -1).to(torch.float64 if device == CPU else torch.float32)
            total = values.sum(0)
            sums = torch.stack([total, values.square().sum(0), total * weight])
            self._sums[device] = self._sums[device] + sums if device in self._sums else sums
        self._kept = {}

    def means(self) -> list[Means]:
        """Return those of each column."""
        if not self._is_regular or not self._weight:
            return []
        self._add_up()
        self._sums = {CPU: torch.stack([host_copy(each).double() for each in self._sums.values()]).sum(0)}
        columns = self._sums[CPU].t().tolist()
        return [
            Means(plain / self.count, squares / self.count, rest / self._weight) for plain, squares, rest in columns
        ]
