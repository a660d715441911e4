"""A value that was logged for a pass, and the search for the metric that it came from.

That goes by the numbers, so it sees through `detach`, `item` and a mean that the program takes itself.
"""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from torch import Tensor

from devicesafe._checks.logged.batch_values import BatchValues
from devicesafe._checks.logged.readings import Reading
from devicesafe._checks.logged.series import Means, Series, as_row, is_close
from devicesafe._core.dispatch.mode import suspended

_FACTORS = (1, 100)  # a score is often logged as a percentage


@dataclasses.dataclass
class Logged:
    """It is one `number`, or a mean of the `series`, or the value of a `metric` object."""

    subject: str
    names: tuple[str, ...]  # by which it may be monitored
    line: str | None
    number: float | None = None
    series: Series = dataclasses.field(default_factory=Series)
    metric: object = None
    is_of_steps: bool = False
    tolerance: float = 1e-5  # to which the number is known, by its dtype

    @functools.cached_property
    def means(self) -> Means | None:
        return next(iter(self.series.means()), None)

    @property
    def value(self) -> float | None:
        return self.number if self.means is None else self.means.weighted

    @property
    def is_one_number(self) -> bool:
        return self.number is not None or self.series.count == 1


class Source(NamedTuple):
    values: BatchValues
    column: int
    factor: float


def sources_of(logged: Logged, candidates: Sequence[BatchValues]) -> Iterator[Source]:
    """Yield each metric of whose batches' values the logged value is a mean."""
    for values in candidates:
        if values.series.count > 1 and (logged.is_one_number or logged.series.count == values.series.count):
            for column, means in enumerate(values.means):
                yield from (Source(values, column, each) for each in _FACTORS if _is_mean(logged, means.scaled(each)))


def _is_mean(logged: Logged, means: Means) -> bool:
    if logged.means is None and logged.number is None:
        return False
    if logged.means is not None and not logged.is_one_number:
        tolerance = max(logged.tolerance, 1e-4)
        return all(is_close(one, other, tolerance) for one, other in zip(logged.means[:2], means[:2], strict=True))
    value = logged.value
    assert value is not None
    # One number that equals a constant, such as 0, proves nothing.
    return not means.is_constant and any(is_close(value, each, logged.tolerance) for each in means[::2])


def readings_of(logged: Logged, candidates: Sequence[Reading]) -> Iterator[tuple[Reading, int, float]]:
    """Yield each `compute` that gave the logged value, with that value's place in its result, and its factor."""
    for reading in candidates:
        if reading.adapter.metric is logged.metric:
            yield reading, 0, 1
        elif logged.metric is None and logged.is_one_number and (value := logged.value) is not None:
            for column, given in enumerate(reading.values):
                yield from ((reading, column, f) for f in _FACTORS if is_close(value, given * f, logged.tolerance))


def of_number(name: str, line: str | None, value: float | Tensor) -> Logged:
    """Describe one number that is logged under its name. A tensor is not read yet."""
    logged = Logged(name, (name,), line)
    if not isinstance(value, Tensor):
        logged.number = value
    elif value.numel() == 1:
        with suspended(hide_ops=True):
            logged.series.add(as_row(value), 1)
    return logged
