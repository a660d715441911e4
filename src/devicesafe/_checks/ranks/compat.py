"""The private parts of Lightning's evaluation loop, and of `self.log`: its results, and the item for each value."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

from torch import Tensor


def is_synced(item: Any) -> bool:
    """Return whether the item is a tensor that is reduced over all ranks."""
    sync = item.meta.sync
    return item.is_tensor and sync.should and not sync.rank_zero_only and sync.group is None


def is_waiting(item: Any) -> bool:
    """Return whether reading its value for the epoch would start a reduction."""
    return item.meta.on_epoch and item._computed is None and is_synced(item)


def adds_up(item: Any) -> bool:
    return item.meta.is_mean_reduction or item.meta.is_sum_reduction


def weight(item: Any) -> float:
    return float(item.cumulated_batch_size) if item.meta.is_mean_reduction else 0.0


def has_integer_weight(item: Any) -> bool:
    return item.meta.is_mean_reduction and not item.cumulated_batch_size.is_floating_point()


def totals(item: Any) -> dict[str, Tensor]:
    """Return copies of the sums that the item keeps for the epoch."""
    return {name: getattr(item, name).clone() for name in item._defaults}


@contextlib.contextmanager
def totals_replaced(item: Any, replacements: dict[str, Tensor], has_float_weight: bool) -> Iterator[None]:
    saved = {name: getattr(item, name) for name in replacements}
    vars(item).update(replacements)
    if has_float_weight and item.meta.is_mean_reduction:
        item.cumulated_batch_size = item.cumulated_batch_size.float()
    try:
        yield
    finally:
        vars(item).update(saved)


@contextlib.contextmanager
def not_synced(item: Any) -> Iterator[None]:
    item.meta.sync.rank_zero_only = True
    item.meta.sync._generate_sync_fn()
    try:
        yield
    finally:
        item.meta.sync.rank_zero_only = False
        item.meta.sync._generate_sync_fn()


def evaluation_loaders(trainer: Any) -> tuple[list[object], bool]:
    """Return the loaders of the evaluation in progress, and whether they are run one after another."""
    combined = getattr(trainer._active_loop, "_combined_loader", None)
    return ([], True) if combined is None else (combined.flattened, combined._mode == "sequential")


def step_takes_iterator(trainer: Any) -> bool:
    """Return whether the step fetches its own batches, so that hooks cannot tell which it has."""
    return "Iter" in type(getattr(trainer._active_loop, "_data_fetcher", None)).__name__
