"""A metric's value for other states or inputs than its own: on the CPU, in float32, and on a copy."""

from __future__ import annotations

import contextlib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from devicesafe._checks.logged.series import as_row
from devicesafe._core import trees
from devicesafe._core.compat import arithmetic
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric, State
from devicesafe._core.metrics import side_effects, stock_results, training
from devicesafe._core.metrics.adapter import Args, Kwargs, MetricAdapter
from devicesafe._core.metrics.full_precision import float32_by_default
from devicesafe._core.metrics.subclasses import stock_class
from devicesafe._core.metrics.torchmetrics_adapter import ATTRIBUTE, TorchMetricsAdapter
from devicesafe._core.placement import CPU, HALVES, host_copy

Batch = tuple[Args, Kwargs]


def can_be_copied(adapter: MetricAdapter) -> bool:
    """Return whether the metric only computes, so that running it once more changes nothing."""
    if not isinstance(adapter, TorchMetricsAdapter):
        return True
    return adapter.can_run_twice and not tm_compat.children(adapter.metric) and not adapter.traits.has_parameters


def of_states(adapter: TorchMetricsAdapter, states: Mapping[str, State] | None) -> list[float] | None:
    if states is None or tm_compat.children(adapter.metric) or adapter.traits.has_parameters:
        return None
    if not adapter.can_run_twice and not side_effects.can_compute_twice(adapter.metric):
        return None
    return _tried(lambda: _copy_with(adapter.metric, states).compute())


def of_batches(adapter: MetricAdapter, batches: Sequence[Batch]) -> list[float] | None:
    """Return the value over all the batches together, or None if there is none."""

    def of_class() -> object:
        metric = _copy_with(adapter.metric, tm_compat.defaults(adapter.metric))
        for args, kwargs in _on_host(list(batches)):
            metric.update(*args, **kwargs)
        return metric.compute()

    def of_function() -> object:
        all_args, all_kwargs = zip(*_on_host(list(batches)), strict=True)
        args = [_joined(values, position < 2) for position, values in enumerate(zip(*all_args, strict=True))]
        kwargs = {name: _joined([each[name] for each in all_kwargs], name in _DATA) for name in all_kwargs[0]}
        return adapter.metric(*args, **kwargs)

    if not batches or not can_be_copied(adapter):
        return None
    return _tried(of_class if isinstance(adapter, TorchMetricsAdapter) else of_function)


_DATA = ("preds", "target", "input")


def _joined(values: Sequence[Any], is_data: bool) -> object:
    """Join one argument of all batches. What is not data, such as thresholds, must be the same in each."""
    first = values[0]
    if is_data and isinstance(first, (list, tuple)):
        return [item for value in values for item in value]
    if isinstance(first, Tensor):
        return first if not is_data and all(first.equal(each) for each in values) else torch.cat(list(values))
    if any(value != first for value in values):
        raise ValueError("the calls differ in an option")
    return first


def _copy_with(metric: Metric, states: Mapping[str, State]) -> Metric:
    """Make an unwrapped metric with these states. Its `update` and `compute` are the class's own, which never sync."""
    own = {name: value for name, value in vars(metric).items() if name not in ("update", "compute", ATTRIBUTE)}
    own |= {**dict.fromkeys(tm_compat.CACHES), **states}
    copy = object.__new__(stock_class(metric))
    vars(copy).update({name: _on_host(_fresh(value)) for name, value in own.items()})
    tm_compat.set_target_device(copy, CPU)
    tm_compat.make_local(copy)
    return copy


def _fresh(value: Any) -> object:
    if isinstance(value, dict):
        return {key: list(item) if type(item) is list else item for key, item in value.items()}
    return type(value)(value) if type(value) in (list, set) else value


def _on_host(tree: Any) -> Any:
    return trees.map_tensors(tree, lambda each: host_copy(each).float() if each.dtype in HALVES else host_copy(each))


def _tried(run: Callable[[], object]) -> list[float] | None:
    rewind = stock_results.rewinder([])
    try:
        with contextlib.ExitStack() as stack:
            for block in (torch.no_grad(), arithmetic.no_autocast(), float32_by_default()):
                stack.enter_context(block)
            if training.is_main_thread_of_run():  # all threads share the filters
                stack.enter_context(warnings.catch_warnings())
                warnings.simplefilter("ignore")
            row = as_row(run())
    except Exception:  # the metric refuses these states, or the batches cannot be joined
        return None
    finally:
        rewind()
    return None if row is None else row.tolist()
