"""What stands in for a wrapped metric's `update`, `forward` and `compute`.

Each decides whether its call is traced by the compiler, runs as in stock, or is exact. In a training step a call may
run both ways: the user gets what `stock_results.py` describes, and the states get the exact update.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Sequence
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import arithmetic, distributed, dynamo, transforms
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.dynamo import is_compiling, may_trace
from devicesafe._core.compat.torchmetrics import Method, Metric
from devicesafe._core.dispatch.mode import suspended, thread_state
from devicesafe._core.metrics import call, inputs, states, stock_results, stock_run, traced, training
from devicesafe._core.metrics.adapter import Args, Kwargs, MetricCall, MetricPhase
from devicesafe._core.metrics.side_effects import Footprint
from devicesafe._core.metrics.stock_results import REFUSED
from devicesafe._core.metrics.stock_run import StockRun
from devicesafe._core.metrics.subclasses import STOCK
from devicesafe._core.metrics.torchmetrics_adapter import ATTRIBUTE, TorchMetricsAdapter, adapter_of
from devicesafe._core.placement import HALVES

_KEEPS_STOCKS_BITS = (
    "it carries a gradient, so it is left as in stock. "
    "To log the exact value, log the metric itself, or detach its inputs"
)


def protected(metric: Metric, phase: MetricPhase, method: Method) -> Method:
    """Return the function that stands in for the bound `update` or `compute`, inside torchmetrics' own wrapper."""

    def call_method(*args: object, **kwargs: object) -> object:
        adapter = getattr(metric, ATTRIBUTE, None)
        if adapter is None or adapter.calls.runs_as_stock:
            return method(*args, **kwargs)
        if is_compiling() and traced.stays_in_graph(metric, adapter):
            return traced.call(metric, adapter, method, args, kwargs)
        if is_compiling() or may_trace():
            return dynamo.call_untraced(_call_eagerly, adapter, metric, phase, method, args, kwargs)
        return _call_eagerly(adapter, metric, phase, method, args, kwargs)

    return call_method


def protected_forward(method: Method) -> Method:
    """Return the function that stands in for the `forward` of a metric's class."""

    @functools.wraps(method)
    def forward(self: Metric, *args: object, **kwargs: object) -> object:
        # It must have no closure. Dynamo on torch 2.7 would look for that in `__class__.forward`, which is stock's.
        stock_forward = getattr(self, STOCK, type(self)).forward
        adapter = getattr(self, ATTRIBUTE, None)
        if adapter is None or adapter.calls.runs_as_stock:
            return stock_forward(self, *args, **kwargs)
        if is_compiling() and traced.stays_in_graph(self, adapter):
            return traced.forward(self, adapter, stock_forward, args, kwargs)
        if is_compiling() or may_trace():
            return _forward_between_graphs(adapter, self, stock_forward, args, kwargs)
        return _forward(adapter, self, stock_forward, args, kwargs)

    return forward


def before_cache(metric: Metric, compute: Method) -> Method:
    """Return the function that stands in for the whole of `compute`, which may answer from its cache or sync."""
    stock_compute = type(metric).compute

    @functools.wraps(compute)
    def call_compute(*args: object, **kwargs: object) -> object:
        adapter = getattr(metric, ATTRIBUTE, None)
        if adapter is None or adapter.calls.in_forward or adapter.calls.runs_as_stock:
            return compute(*args, **kwargs)
        if is_compiling() and traced.stays_in_graph(metric, adapter):
            return traced.computed_like_stock(metric, adapter, stock_compute, compute(*args, **kwargs))
        if is_compiling() or may_trace():
            return dynamo.call_untraced(_compute, adapter, metric, compute, args, kwargs)
        return _compute(adapter, metric, compute, args, kwargs)

    return call_compute


def _call_eagerly(
    adapter: TorchMetricsAdapter, metric: Metric, phase: MetricPhase, method: Method, args: Args, kwargs: Kwargs
) -> object:
    if phase == "update":
        if stock_run.meets_a_network(adapter, args, kwargs) and _follows_stock(adapter, metric):
            if _may_differ(adapter, metric, trees.tensors((args, kwargs))):
                as_stock = functools.partial(method, *args, **kwargs)
                exact = functools.partial(_call_exactly, adapter, metric, phase, method, args, kwargs)
                return stock_run.run_once(adapter, metric, phase, as_stock, exact, stock_run.HAS_NETWORK)
        if not adapter.stock_dtypes.updated_states and training.may_be_in_step() and _follows_stock(adapter, metric):
            if _may_differ(adapter, metric, trees.tensors((args, kwargs))):
                return _update_and_learn_states(adapter, metric, method, args, kwargs)
    return _call_exactly(adapter, metric, phase, method, args, kwargs)


def _call_exactly(
    adapter: TorchMetricsAdapter, metric: Metric, phase: MetricPhase, method: Method, args: Args, kwargs: Kwargs
) -> object:
    if adapter.traits.may_write_inputs and phase != "compute" and not adapter.calls.in_forward:
        method = inputs.writing_back(method, args, kwargs)
    result = call.run(MetricCall(adapter, phase, method, args, kwargs))
    if phase == "forward" and adapter.options.is_explicit and stock_results.carries_gradient(result):
        if adapter.min_dtype is not None and _may_differ(adapter, metric, trees.tensors((args, kwargs))):
            adapter.emit_if_used_in_loss(result)
    return result


def _follows_stock(adapter: TorchMetricsAdapter, metric: Metric) -> bool:
    """Return False for a metric that the user has wrapped, and inside another's call, which suspends interception."""
    if adapter.options.is_explicit or thread_state.suspensions or adapter.min_dtype is None:
        return False
    return adapter.prepare_first_call()


# ---- forward and compute -------------------------------------------------------------------------------------------


def _forward(adapter: TorchMetricsAdapter, metric: Metric, stock_forward: Method, args: Args, kwargs: Kwargs) -> object:
    return adapter.hand_over("forward", args, kwargs, _forward_result(adapter, metric, stock_forward, args, kwargs))


def _forward_result(
    adapter: TorchMetricsAdapter, metric: Metric, stock_forward: Method, args: Args, kwargs: Kwargs
) -> object:
    method = MethodType(stock_forward, metric)
    exact = functools.partial(_call_exactly, adapter, metric, "forward", method, args, kwargs)
    if not _follows_stock(adapter, metric):
        return exact()
    tensors = trees.tensors((args, kwargs)) if kwargs else trees.tensors(args)
    needs_bits = _may_have_gradient(adapter, metric, tensors)
    meets_network = stock_run.meets_a_network(adapter, args, kwargs)
    if not (needs_bits or meets_network or training.may_be_in_step()) or not _may_differ(adapter, metric, tensors):
        return exact()
    run = functools.partial(method, *args, **kwargs)
    if meets_network or not adapter.can_run_twice:
        why = stock_run.HAS_NETWORK if meets_network else stock_run.MAY_DO_MORE
        return stock_run.run_once(adapter, metric, "forward", run, exact, why)
    settings = ("forward", stock_results.settings_of(tensors))
    gives_stocks = transforms.must_run_as_stock()
    if not needs_bits and not gives_stocks and adapter.stock_results.knows(settings):
        return adapter.stock_results.in_stock_dtypes(settings, exact())

    uses_rng = not adapter.traits.is_pure
    rewind = stock_results.rewinder(tensors, uses_rng)
    stock = _run_as_stock(adapter, metric, run, tensors, needs_bits or gives_stocks, updates=True)
    if stock is REFUSED:
        rewind()
        adapter.stock_results.learn(settings, stock)
        return exact()
    if not adapter.can_run_twice:
        return stock
    with stock_results.drawing_again(rewind, tensors, uses_rng):
        has_synced = needs_bits and metric.dist_sync_on_step and distributed.is_distributed()
        if gives_stocks or has_synced or stock_results.carries_gradient(stock):
            _update_beside(adapter, metric, method, args, kwargs, stock)
            return stock
        adapter.stock_results.learn(settings, stock)
        return adapter.stock_results.in_stock_dtypes(settings, exact())


def _forward_between_graphs(
    adapter: TorchMetricsAdapter, metric: Metric, stock_forward: Method, args: Args, kwargs: Kwargs
) -> object:
    """Serve a `forward` at which compiled code breaks its graph. Stock compiles its pieces, and so must a loss."""
    block: Any = dynamo.call_untraced(_begin_compiled_loss, adapter, metric, args, kwargs)
    if block is None:
        return dynamo.call_untraced(_forward, adapter, metric, stock_forward, args, kwargs)
    try:
        stock = stock_forward(metric, *args, **kwargs)
    finally:
        dynamo.call_untraced(block.end)
    return dynamo.call_untraced(block.update_exactly, stock_forward, stock)


class _CompiledLoss:
    """A `forward` that has begun to run as in stock. In float32 that is exact, and the metric keeps its update."""

    def __init__(self, adapter: TorchMetricsAdapter, metric: Metric, args: Args, kwargs: Kwargs) -> None:
        tensors = trees.tensors((args, kwargs))
        self._adapter, self._metric, self._differs = adapter, metric, _may_differ(adapter, metric, tensors)
        self._args, self._kwargs, self._tensors = args, kwargs, tensors
        self._uses_rng = self._differs and not adapter.traits.is_pure
        self._rewind = stock_results.rewinder(tensors, self._uses_rng)
        members = stock_run.members(metric, adapter) if adapter.can_run_twice else [metric]
        self._run = StockRun(members, on_copies=self._differs).__enter__()
        self._footprint = Footprint(members, tensors)
        adapter.calls.was_used = True

    def end(self) -> None:
        if self._differs:
            stock_run.keep_unless_harmless(self._adapter, self._metric, self._run, self._footprint)
        self._run.__exit__()

    def update_exactly(self, stock_forward: Method, stock: object) -> object:
        if self._differs and not self._run.is_kept:
            method = MethodType(stock_forward, self._metric)
            with stock_results.drawing_again(self._rewind, self._tensors, self._uses_rng):
                _update_beside(self._adapter, self._metric, method, self._args, self._kwargs, stock)
        return stock


def _begin_compiled_loss(
    adapter: TorchMetricsAdapter, metric: Metric, args: Args, kwargs: Kwargs
) -> _CompiledLoss | None:
    if not _follows_stock(adapter, metric) or adapter.placement.cpu_fallbacks:
        return None
    tensors = trees.tensors((args, kwargs))
    if not _may_have_gradient(adapter, metric, tensors):
        return None
    if any(tensor.device != tm_compat.target_device(metric) and tensor.dim() for tensor in tensors):
        return None  # stock may raise
    return _CompiledLoss(adapter, metric, args, kwargs)


def _compute(adapter: TorchMetricsAdapter, metric: Metric, compute: Method, args: Args, kwargs: Kwargs) -> object:
    return adapter.hand_over("compute", args, kwargs, _compute_result(adapter, metric, compute, args, kwargs))


def _compute_result(
    adapter: TorchMetricsAdapter, metric: Metric, compute: Method, args: Args, kwargs: Kwargs
) -> object:
    exact = functools.partial(_compute_exactly, adapter, metric, compute, args, kwargs)
    if adapter.options.computes_per_batch or not _follows_stock(adapter, metric):
        return exact()
    # `forward` leaves its inputs in states that are lists, with their gradients.
    ends = [state[-1] for state in states.values(metric) if isinstance(state, list) and state]
    tensors = [end for end in ends if isinstance(end, Tensor)]
    needs_bits = _may_have_gradient(adapter, metric, tensors)
    count, count_before = metric.update_count, adapter.calls.updates_at_compute
    adapter.calls.updates_at_compute = count
    follows_one_update = not tm_compat.has_cached_value(metric) and count in (1, count_before + 1)
    if not training.computes_in_step(follows_one_update) or not _may_differ(adapter, metric, tensors):
        return exact()
    run = functools.partial(compute, *args, **kwargs)
    if not adapter.can_run_twice:
        if tm_compat.has_cached_value(metric):
            return exact()
        return stock_run.run_once(adapter, metric, "compute", run, exact, stock_run.MAY_DO_MORE)
    settings = ("compute", stock_results.settings_of(tensors), tuple(adapter.stock_dtypes.updated_states.items()))
    if needs_bits and distributed.is_distributed():
        # A rank whose states have no gradient syncs once too, and a later call finds the cache as in stock.
        if not tm_compat.has_cached_value(metric):
            with StockRun(stock_run.members(metric, adapter)):
                stock = run()
            tm_compat.set_cached_value(metric, stock)
            return stock
    elif needs_bits or not adapter.stock_results.knows(settings):
        rewind = stock_results.rewinder(tensors, not adapter.traits.is_pure)
        stock = _run_as_stock(adapter, metric, run, tensors, needs_bits, updates=False)
        if stock is not REFUSED and (stock_results.carries_gradient(stock) or not adapter.can_run_twice):
            return stock
        rewind()
        if stock is not REFUSED:  # else this rank's own states may only be too few so far
            adapter.stock_results.learn(settings, stock)
    return adapter.stock_results.in_stock_dtypes(settings, exact())


def _compute_exactly(
    adapter: TorchMetricsAdapter, metric: Metric, compute: Method, args: Args, kwargs: Kwargs
) -> object:
    if not tm_compat.has_cached_value(metric):
        adapter.notify(lambda observer: observer.before_compute())
    adapter.calls.in_compute = True
    try:
        return compute(*args, **kwargs)
    finally:
        adapter.calls.in_compute = False


def _run_as_stock(
    adapter: TorchMetricsAdapter,
    metric: Metric,
    run: stock_results.Run,
    tensors: Sequence[Tensor],
    needs_bits: bool,
    updates: bool,
) -> object:
    """Run a call on copies of the states. A loss is part of the model, and is checked and repaired as such."""
    members = stock_run.members(metric, adapter)
    with StockRun(members, syncs=needs_bits, updates=updates) as block:
        footprint = Footprint(members, list(tensors))
        with contextlib.nullcontext() if needs_bits else stock_results.unseen([*tensors, *metric.parameters()]):
            result = stock_results.run_as_stock(run)
        if result is not REFUSED:
            if updates:
                block.note_updated_states()
            stock_run.keep_unless_harmless(adapter, metric, block, footprint)
    return result


def _update_beside(
    adapter: TorchMetricsAdapter, metric: Metric, forward: Method, args: Args, kwargs: Kwargs, stock: object
) -> None:
    """Make the exact call, for the states and for the value that Lightning logs, and tell if stock's is far from it.

    It builds no graph, which would keep its widened inputs alive, unless states that are lists keep theirs in stock.
    """
    if not any(isinstance(state, list) for member in states.family(metric) for state in states.values(member)):
        args, kwargs = trees.map_tensors((args, kwargs), Tensor.detach)
    if metric.dist_sync_on_step and distributed.is_distributed():  # the first run has made this step's sync
        with suspended():
            metric.update(*args, **kwargs)
        tm_compat.set_batch_value(metric, trees.map_tensors(stock, Tensor.detach))
        return
    exact = trees.map_tensors(call.run(MetricCall(adapter, "forward", forward, args, kwargs)), Tensor.detach)
    if tm_compat.batch_value(metric) is not None:
        tm_compat.set_batch_value(metric, exact)
    if not transforms.is_traced():
        adapter.stock_results.compare(stock, lambda: exact, _KEEPS_STOCKS_BITS)
        adapter.emit_if_used_in_loss(stock)


def _may_have_gradient(adapter: TorchMetricsAdapter, metric: Metric, tensors: Sequence[Tensor]) -> bool:
    if not torch.is_grad_enabled() or (metric.is_differentiable is False and adapter.traits.has_stock_update):
        return False
    if any(tensor.requires_grad for tensor in tensors):
        return True
    return adapter.traits.has_parameters and any(each.requires_grad for each in metric.parameters())


def _may_differ(adapter: TorchMetricsAdapter, metric: Metric, tensors: Sequence[Tensor]) -> bool:
    """Return whether the exact call may compute in other dtypes than stock's does."""
    if adapter.min_dtype is torch.float64 or torch.get_default_dtype() in HALVES or arithmetic.is_autocast_enabled():
        return True
    if any(adapter.widens(tensor.dtype) for tensor in tensors):
        return True
    kind = tm_compat.target_device(metric).type
    if arithmetic.may_use_tf32(kind, adapter.traits.may_convolve):
        return True
    inner = (adapter_of(member) for member in stock_run.members(metric, adapter))
    return any(each.stock_dtypes or each.parameters.kept for each in inner if each is not None)


# ---- update --------------------------------------------------------------------------------------------------------


def _update_and_learn_states(
    adapter: TorchMetricsAdapter, metric: Metric, method: Method, args: Args, kwargs: Kwargs
) -> object:
    """Learn which dtypes the first update of a training step leaves in stock, for a `compute` in such a step."""
    if adapter.can_run_twice:
        run, tensors = functools.partial(method, *args, **kwargs), trees.tensors((args, kwargs))
        rewind = stock_results.rewinder(tensors, not adapter.traits.is_pure)
        stock = _run_as_stock(adapter, metric, run, tensors, needs_bits=False, updates=True)
        if stock is not REFUSED and not adapter.can_run_twice:  # that run has turned out to be its only one
            return stock
        rewind()
    # Where it is run once, a state that it replaces may have any dtype in stock, and so keeps ours.
    before = states.tensors_by_name(metric)
    result = _call_exactly(adapter, metric, "update", method, args, kwargs)
    for name, state in states.tensors_by_name(metric).items():
        dtype = adapter.stock_dtypes.tensors.get(name, state.dtype) if state is before.get(name) else state.dtype
        adapter.stock_dtypes.updated_states.setdefault(name, dtype)
    return result
