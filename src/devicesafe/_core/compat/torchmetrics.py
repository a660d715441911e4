"""The private parts of torchmetrics. Without that package there are empty classes, so that the rest still imports."""

from __future__ import annotations

import contextlib
import functools
import importlib
import importlib.util
import inspect
import sys
from collections.abc import Callable, Container, Iterator
from contextlib import AbstractContextManager
from typing import TYPE_CHECKING, Any

import torch
from packaging.version import Version
from torch import Tensor

from devicesafe._core import patches
from devicesafe._core.patches import Patch

IS_INSTALLED = sys.modules.get("torchmetrics") is not None or importlib.util.find_spec("torchmetrics") is not None

if TYPE_CHECKING or IS_INSTALLED:
    from torchmetrics import Metric, MetricCollection
    from torchmetrics.utilities.data import dim_zero_cat, dim_zero_mean, dim_zero_sum
    from torchmetrics.utilities.distributed import gather_all_tensors
else:
    Metric = type("Metric", (torch.nn.Module,), {})
    MetricCollection = type("MetricCollection", (torch.nn.Module,), {})
    dim_zero_cat = dim_zero_mean = dim_zero_sum = gather_all_tensors = None

__all__ = ["Metric", "MetricCollection", "dim_zero_cat", "dim_zero_mean", "dim_zero_sum", "gather_all_tensors"]

RELEASE = Version(sys.modules["torchmetrics"].__version__).release[:2] if IS_INSTALLED else ()

Method = Callable[..., Any]
State = Tensor | list[Tensor]

_CONSTRUCTORS = Patch(
    what="`Metric.__init__` and `__setstate__` of torchmetrics",
    when="a stage or `devicesafe run` lasts",
    why="To wrap metrics as they are made",
    targets=("torchmetrics:Metric.__init__", "torchmetrics:Metric.__setstate__"),
)
_GROUP_TEST = Patch(
    what="`MetricCollection._equal_metric_states`",
    when="a stage or `devicesafe run` lasts",
    why="To keep unlike metrics apart in a collection that is made during a step",
    targets=("torchmetrics:MetricCollection._equal_metric_states",),
)
CACHES = ("_computed", "_forward_cache")
BOOKKEEPING = frozenset({*CACHES, "_defaults", "_cache", "_reductions", "_persistent", "_update_signature"})
DEFAULTS_KEY, DEVICE_KEY, DTYPE_KEY = "_defaults", "_device", "_dtype"  # in a metric's `__dict__`
CHANGED_BY_FORWARD = (*CACHES, "_update_count")  # beside the states


def defaults(metric: Metric) -> dict[str, Any]:
    """Return the states' values after `reset`, by name."""
    return metric._defaults


def states_of(metric: Metric) -> dict[str, State]:
    return {name: getattr(metric, name) for name in defaults(metric)}


def reductions(metric: Metric) -> dict[str, Any]:
    """Return how each state is combined across ranks, by name."""
    return metric._reductions


def children(module: torch.nn.Module) -> dict[str, Any]:
    return module._modules


def buffers(module: torch.nn.Module) -> dict[str, Any]:
    return module._buffers


def target_device(metric: Metric) -> torch.device:
    """Return the device that the metric was last sent to."""
    return metric._device


def set_target_device(metric: Metric, device: torch.device) -> None:
    vars(metric)[DEVICE_KEY] = device


def own_dtype(metric: Metric) -> torch.dtype | None:
    return vars(metric).get(DTYPE_KEY)


def set_own_dtype(metric: Metric, dtype: torch.dtype) -> None:
    vars(metric)[DTYPE_KEY] = dtype


def raise_dtype(metric: Metric, floor: torch.dtype) -> None:
    """Raise `metric.dtype`, to which aggregators cast their inputs."""
    if getattr(metric, "_dtype", floor).itemsize < floor.itemsize:
        vars(metric)["_dtype"] = floor


def is_internal(metric: Metric) -> bool:
    """Return whether this is one of the metrics in which Lightning keeps its logged values."""
    return type(metric).__name__ == "_ResultMetric"


def is_torchmetrics_own(metric: Metric) -> bool:
    """Return whether its `update` is one of torchmetrics', which make no collective and change nothing else."""
    return type(metric).update.__module__.startswith("torchmetrics.")


def is_among(metric: Metric, names: Container[str]) -> bool:
    """Return whether its very class is one of torchmetrics' with these names."""
    return type(metric).__name__ in names and type(metric).__module__.startswith("torchmetrics.")


def has_stock_update(metric: Metric) -> bool:
    """Return whether its class is one of torchmetrics', and nobody has put another `update` on the instance."""
    cls, update = type(metric), getattr(inspect.unwrap(metric.update), "__func__", None)
    return cls.__module__.startswith("torchmetrics.") and update is cls.update


@functools.cache
def base_attributes() -> frozenset[str]:
    """Return the names that any metric has, such as those of its counters, caches and options for syncing."""
    own = inspect.unwrap(vars(Metric)["__init__"]).__code__.co_names
    return frozenset({*own, *vars(torch.nn.Module()), "_from_collection", "prefix", "postfix"})


def syncs_on_compute(metric: Metric) -> bool:
    return vars(metric).get("sync_on_compute", True)


def gives_a_value_for_each_item(metric: Metric) -> bool:
    options = vars(metric)
    is_unreduced = options.get("reduction", "mean") in (None, "none") or options.get("multidim_average") == "samplewise"
    has_extras = any(value is True for name, value in options.items() if name.startswith(("return_", "extended_")))
    return is_unreduced or has_extras or any(cls.__name__ == "CatMetric" for cls in type(metric).__mro__)


def settings_for_one_call(metric: Metric) -> dict[str, object]:
    """Return the attributes that `make_local` and `set_own_dtype` change."""
    names = ("sync_on_compute", "_to_sync", "dist_sync_on_step", DTYPE_KEY)
    return {name: vars(metric)[name] for name in names if name in vars(metric)}


def set_cached_value(metric: Metric, value: object) -> None:
    if metric.compute_with_cache:
        vars(metric)["_computed"] = value


def make_local(metric: Metric) -> None:
    """Keep the metric from ever syncing."""
    vars(metric).update(sync_on_compute=False, _to_sync=False, dist_sync_on_step=False)


def has_cached_value(metric: Metric) -> bool:
    return metric._computed is not None


def drop_cached_value(metric: Metric) -> None:
    vars(metric)["_computed"] = None


def batch_value(metric: Metric) -> object:
    return metric._forward_cache


def set_batch_value(metric: Metric, value: object) -> None:
    """Set what `forward` last returned, which Lightning logs for the step."""
    vars(metric)["_forward_cache"] = value


def compute_groups(collection: MetricCollection) -> dict[int, list[str]]:
    return vars(collection).get("_groups", {})


def has_named_groups(collection: MetricCollection) -> bool:
    return isinstance(vars(collection).get("_enable_compute_groups"), list)


def around_group_test(around: Method) -> AbstractContextManager[None]:
    """Have every collection ask `around(stock_test, first, second)` whether two metrics may share their states."""
    return _GROUP_TEST.wrapped(MetricCollection, "_equal_metric_states", _group_test_wrapper(around))


@functools.cache
def _group_test_wrapper(around: Method) -> patches.Wrapper:
    return lambda stock: staticmethod(functools.partial(around, stock))


def rebind(metric: Metric, name: str, around: Callable[[Method], Method]) -> None:
    """Put `around` inside torchmetrics' own wrapper of `update` or `compute`, which counts, caches and syncs."""
    method = getattr(type(metric), name).__get__(metric)
    current = vars(metric).get(name, method)
    if current == method or getattr(current, "__wrapped__", None) == method:
        vars(metric)[name] = getattr(metric, f"_wrap_{name}")(functools.wraps(method)(around(method)))
    else:  # the user has put a function of their own on the instance
        vars(metric)[name] = functools.wraps(current)(around(current))


def private_overrides(stock: type, **overrides: Method) -> dict[str, Method]:
    """Return the members of a subclass of `stock` that override private methods, which are given by our own names.

    Each override is called as `override(metric, stock_method, *args, **kwargs)`, with the stock method bound.
    """
    names = {
        "apply": "_apply",
        "load_states": "_load_from_state_dict",
        "merge_states": "_reduce_states",
        "sync_states": "_sync_dist",
        "have_equal_states": "_equal_metric_states",
        "share_states": "_compute_groups_create_state_ref",
    }
    return {names[role]: _overriding(stock, names[role], override) for role, override in overrides.items()}


def _overriding(stock: type, name: str, override: Method) -> Method:
    owner = next(cls for cls in stock.__mro__ if name in vars(cls))
    is_static = isinstance(vars(owner)[name], staticmethod)

    def method(self: object, *args: object, **kwargs: object) -> object:
        function = getattr(owner, name)  # looked up now, since a run may have patched it when this class was made
        bound = function if is_static else functools.partial(function, self)  # torch 2.6 crashes on tracing `__get__`
        return override(self, bound, *args, **kwargs)

    return method


@contextlib.contextmanager
def on_metric_created(callback: Callable[[Metric], None]) -> Iterator[None]:
    """Call back for each Metric that is made, copied or unpickled. A subclass's `__init__` has not finished then."""

    def wrapper(method: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(method)
        def hook(self: Metric, *args: object, **kwargs: object) -> None:
            method(self, *args, **kwargs)
            if is_active and not is_internal(self):
                callback(self)

        return hook

    is_active = True
    try:
        with _CONSTRUCTORS.wrapped(Metric, "__init__", wrapper), _CONSTRUCTORS.wrapped(Metric, "__setstate__", wrapper):
            yield
    finally:
        is_active = False
