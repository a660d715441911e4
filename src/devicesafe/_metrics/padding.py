"""Keeping out of metrics the items that a distributed sampler repeats to give each rank as many.

A rank has at most one such item, its last. It stays in the batch, so that the ranks make the same collectives.
"""

from __future__ import annotations

import dataclasses
from collections import Counter
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from devicesafe import _trees
from devicesafe._compat import torchmetrics as tm_compat
from devicesafe._dispatch import call_site
from devicesafe._events import Code
from devicesafe._metrics import row_order, states
from devicesafe._metrics.batch import Args, Kwargs, Request
from devicesafe._text import counted

NEGLIGIBLE = 0.001  # a smaller share of repeated items gets an `unchecked` event, and no warning


@dataclasses.dataclass(frozen=True)
class Repeats:
    """What a sampler adds to one data set. The sizes are None where the batches cannot be told apart."""

    count: int
    items: int  # in the data set
    is_on_this_rank: bool
    batches: int
    batch_size: int | None
    last_batch_size: int | None
    collate_may_reorder: bool = False

    def describe(self) -> str:
        return f"{counted(self.count, 'repeated item')} beside the data set's {self.items:,}"

    @property
    def code(self) -> Code:
        return Code.REPEATS_COUNTED if self.count >= NEGLIGIBLE * self.items else Code.FEW_REPEATS_COUNTED


class _NoBatchDimensionError(Exception):
    pass


class Padding:
    """One pass over a data set that has repeats. The trainer moves `index` on, and sets `is_over` after the pass."""

    def __init__(self, repeats: Repeats) -> None:
        self.repeats = repeats
        self.index = 0
        self.last_batch: object = None  # while it is in hand
        self.is_over = False
        self._last_seen: dict[int, int] = {}  # by the id of a metric: the latest batch that it was given
        self._batches_seen: Counter[int] = Counter()
        self._misfits: set[int] = set()  # whose inputs were not one row an item, in an earlier batch

    @property
    def is_last_batch(self) -> bool:
        return not self.is_over and self.index == self.repeats.batches - 1

    def serve(self, request: Request) -> object:
        """Make the call so that the metric does not count the repeated item, or else emit an event."""
        if self.is_over:
            return self._after_the_pass(request)
        if request.phase == "call":  # a function's value is that of its batch
            return request.run(request.args, request.kwargs)
        if not self.is_last_batch:
            self._note(request)
            return request.run(request.args, request.kwargs)
        size, key = self.repeats.last_batch_size, id(request.metric)
        if size is None:
            return self._counting_it(request, "this loader's batches cannot be told. Use one with a plain batch_size")
        if not tm_compat.syncs_on_compute(request.metric):
            return self._counting_it(request, "it does not sync by itself. Pass sync_on_compute=True")
        trimmed = None if key in self._misfits else _without_last_item(request.args, request.kwargs, size)
        sees_every_batch = self._batches_seen[key] == self.index
        is_only_batch_of_a_guest = self.index == 0 and isinstance(request.metric, tm_compat.Proxy)
        if size == 1 and (trimmed is not None or sees_every_batch) and not is_only_batch_of_a_guest:
            return self._leaving_it_out(request, None)
        if size > 1 and trimmed is not None:
            if self.repeats.collate_may_reorder:
                return self._counting_it(request, "the loader's collate_fn sorts its items. Keep them in order")
            if row_order.step_has_reordered((request.args, request.kwargs), self.last_batch, size):
                return self._counting_it(
                    request, "its rows may not be in the batch's order. Give it them in that order"
                )
            return self._leaving_it_out(request, trimmed)
        return self._counting_it(request, "its inputs' first dimension is not the batch's. Give it one row an item")

    def _after_the_pass(self, request: Request) -> object:
        """Serve a call on outputs that the user has kept, and may have gathered and cut to the data set's length."""
        rows = {len(tensor) for tensor in _trees.tensors((request.args, request.kwargs)) if tensor.dim()}
        if request.phase == "call" and self.repeats.items + self.repeats.count in rows:
            return self._counting_it(request, "it is given every rank's outputs at once. Update a Metric in the step")
        if request.phase != "call" and self.repeats.items not in rows:
            return self._counting_it(request, "it is updated after the last batch. Update it in the step")
        return request.run(request.args, request.kwargs)

    def _note(self, request: Request) -> None:
        key, size = id(request.metric), self.repeats.batch_size
        if self._last_seen.get(key) != self.index:
            self._last_seen[key] = self.index
            self._batches_seen[key] += 1
        if self._batches_seen[key] <= 2 and size is not None:
            if _without_last_item(request.args, request.kwargs, size) is None:
                self._misfits.add(key)

    def _counting_it(self, request: Request, why: str) -> object:
        message = (
            f"Its value counts {self.repeats.describe()}, which the sampler added to even out the ranks. They cannot "
            f"be left out at {call_site.user_line()}, because {why}, or evaluate on one device."
        )
        request.runtime.emit(self.repeats.code, tm_compat.target_device(request.metric), message)
        return request.run(request.args, request.kwargs)

    def _leaving_it_out(self, request: Request, rest: tuple[Args, Kwargs] | None) -> object:
        """Count only the `rest` of the batch, if there is any. Each collective is made once, as on other ranks."""
        metric, is_forward = request.metric, request.phase == "forward"
        message = f"Left out {self.repeats.describe()}, which the sampler added to even out the ranks."
        request.runtime.emit(Code.REPEATS_LEFT_OUT, tm_compat.target_device(metric), message)
        if not self.repeats.is_on_this_rank:
            return request.run(request.args, request.kwargs)
        # The batch's own value may need every row, as that of R2 needs two. Only torchmetrics' code is run twice.
        if rest is not None and not (is_forward and all(map(tm_compat.is_torchmetrics_own, states.family(metric)))):
            return request.run(*rest)
        checkpoint = states.Checkpoint(metric, copies_lists=True)
        result = request.run(request.args, request.kwargs)
        checkpoint.restore()
        if rest is not None:
            metric.update(*rest[0], **rest[1])
        for member in states.family(metric):
            tm_compat.drop_cached_value(member)
        if is_forward:
            tm_compat.set_batch_value(metric, result)
        else:
            tm_compat.uncount_update(metric)
        return result


def _without_last_item(args: Args, kwargs: Kwargs, size: int) -> tuple[Args, Kwargs] | None:
    """Return None unless each input that holds data has one row, or one entry, for each of `size` items."""
    cuts = 0

    def cut(value: object) -> object:
        nonlocal cuts
        if isinstance(value, Mapping):
            return {key: cut(item) for key, item in value.items()}
        if type(value) in _trees.ATOMS and not (type(value) is int and value == size):
            return value
        if isinstance(value, (list, tuple)):
            holds_columns = all(isinstance(item, Tensor) and item.shape[:1] == (size,) for item in value)
            if len(value) != size:
                rebuild: Any = getattr(value, "_make", type(value))  # a named tuple has `_make`
                return rebuild(map(cut, value))
            if holds_columns:  # as well as rows
                raise _NoBatchDimensionError
        elif tuple(getattr(value, "shape", ()))[:1] != (size,):
            raise _NoBatchDimensionError
        cuts += 1
        return value[:-1]  # type: ignore[index]

    try:
        trimmed = [cut(value) for value in args], {name: cut(value) for name, value in kwargs.items()}
    except _NoBatchDimensionError:
        return None
    return trimmed if cuts else None
