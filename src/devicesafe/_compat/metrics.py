"""torchmetrics' private parts. `metrics/subclass.py` overrides some more, and `metrics/shortcut.py` reads two."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devicesafe._errors import MissingPackageError

try:
    from torchmetrics import Metric, MetricCollection
except ModuleNotFoundError as error:
    if error.name != "torchmetrics":
        raise
    raise MissingPackageError("devicesafe.wrap needs torchmetrics. Run: pip install torchmetrics") from error

from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean
from torchmetrics.utilities.distributed import gather_all_tensors

__all__ = ["Metric", "MetricCollection", "dim_zero_cat", "dim_zero_mean", "gather_all_tensors"]

CACHES = ("_computed", "_forward_cache")
COUNTERS = frozenset({*CACHES, "_update_count", "_to_sync", "_should_unsync", "_enable_grad", "_is_synced"})
BOOKKEEPING = frozenset({*CACHES, "_defaults", "_cache", "_reductions", "_persistent", "_update_signature"})


def defaults(metric: Metric) -> dict[str, Any]:
    """The states' values after `reset`, by name."""
    return metric._defaults


def reductions(metric: Metric) -> dict[str, Any]:
    """How each state is combined across ranks, by name."""
    return metric._reductions


def home(metric: Metric) -> torch.device:
    """The device that the metric was last sent to."""
    return metric._device


def set_home(metric: Metric, device: torch.device) -> None:
    vars(metric)["_device"] = device


def raise_dtype(metric: Metric, floor: torch.dtype) -> None:
    """Aggregators cast their inputs to `metric.dtype`."""
    if getattr(metric, "_dtype", floor).itemsize < floor.itemsize:
        vars(metric)["_dtype"] = floor


def update_count(metric: Metric) -> int:
    return metric._update_count


def sets_attributes_plainly(cls: type) -> bool:
    """Whether only Metric and Module have a say when a state or a counter of such a metric is set."""
    return [base for base in cls.__mro__ if "__setattr__" in vars(base)] == [Metric, torch.nn.Module, object]


def is_internal(metric: Metric) -> bool:
    """Lightning keeps each logged value in a Metric of its own."""
    return type(metric).__name__ == "_ResultMetric"


def rebind(metric: Metric, name: str, around: Callable[[Callable[..., Any]], Callable[..., Any]]) -> None:
    """Put `around` inside torchmetrics' own wrapper of `update` or `compute`, which counts, caches and syncs."""
    method = getattr(type(metric), name).__get__(metric)
    current = vars(metric).get(name, method)
    if current == method or getattr(current, "__wrapped__", None) == method:
        vars(metric)[name] = getattr(metric, f"_wrap_{name}")(functools.wraps(method)(around(method)))
    else:  # the user has put a function of their own on the instance
        vars(metric)[name] = functools.wraps(current)(around(current))


@contextlib.contextmanager
def on_birth(callback: Callable[[Metric], None]) -> Iterator[None]:
    """Call back for each Metric that is made, copied or unpickled. A subclass's `__init__` has not finished then."""
    saved = {name: vars(Metric)[name] for name in ("__init__", "__setstate__")}

    def hooked(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def hook(self: Metric, *args: Any, **kwargs: Any) -> None:
            method(self, *args, **kwargs)
            if not is_internal(self):
                callback(self)

        return hook

    for name, method in saved.items():
        setattr(Metric, name, hooked(method))
    try:
        yield
    finally:
        for name, method in saved.items():
            setattr(Metric, name, method)
