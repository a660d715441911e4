"""Running a metric's call as in stock, on copies of its states, which are kept only if no exact call is to follow.

That is so where neither an exact run nor a second one is known to be harmless.
"""

from __future__ import annotations

import contextlib
import dataclasses
import threading
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from devicesafe._core.compat import distributed, modules
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric
from devicesafe._core.dispatch import call_site
from devicesafe._core.events import Code
from devicesafe._core.metrics import casts, discovery, states, stock_results
from devicesafe._core.metrics.adapter import Args, Kwargs, MetricPhase
from devicesafe._core.metrics.casts import StockDtypes
from devicesafe._core.metrics.side_effects import Footprint
from devicesafe._core.metrics.stock_results import REFUSED, Run
from devicesafe._core.metrics.torchmetrics_adapter import TorchMetricsAdapter, adapter_of
from devicesafe._core.placement import HALVES, fits, move


class _ThisThread(threading.local):
    is_in_stock_run = False  # so that the functional metrics which it calls run as in stock too


this_thread = _ThisThread()


def members(metric: Metric, adapter: TorchMetricsAdapter) -> list[Metric]:
    """List the metric, and those that it holds as submodules or in plain containers."""
    if adapter.kin.members:  # it holds plain settings alone
        return [metric]
    if adapter.inner_metrics is None:
        found = (each.metric for each in discovery.find({"": metric}))
        adapter.inner_metrics = [each for each in found if isinstance(each, Metric) and each is not metric]
    return [metric, *adapter.inner_metrics]


@dataclasses.dataclass
class _Slot:
    """One of the dicts in which a module keeps its tensors or attributes, with what it held before the run."""

    slot: dict[str, Any]
    before: dict[str, Any]
    narrowed: dict[str, tuple[Tensor, int]]  # the copies of constants that the run was given, with their versions

    def put_back(self) -> None:
        for name in set(self.slot.keys()) - set(self.before):
            del self.slot[name]
        for name, value in self.before.items():  # a scripted module's have no `update`
            if name not in self.slot or self.slot[name] is not value:
                self.slot[name] = value

    def keep(self) -> None:
        """Leave what the run has made, and give each constant that it has left alone its exact value again."""
        for name in self.narrowed:
            old, new = self.before[name], self.slot[name] if name in self.slot else None  # noqa: SIM401
            if isinstance(old, Tensor) and isinstance(new, Tensor):
                is_unchanged = new is self.narrowed[name][0] and modules.version_of(new) == self.narrowed[name][1]
                self.slot[name] = old if is_unchanged else new.to(old.dtype)


class StockRun:
    """A block in which wrapped metrics pass their calls straight on, and hold their tensors in stock's dtypes.

    They are as before once the block has ended, unless `is_kept` has been set. Even then their states are, if the
    call `updates` none. Without `syncs` they make no collective.
    """

    def __init__(
        self,
        metrics: list[Metric],
        *,
        on_copies: bool = True,
        syncs: bool = True,
        casts_states: bool = True,
        updates: bool = True,
    ) -> None:
        self._metrics, self._on_copies, self._syncs, self._casts_states = metrics, on_copies, syncs, casts_states
        self._undo = contextlib.ExitStack()
        self.updates, self.is_kept = updates, False

    def __enter__(self) -> StockRun:
        with contextlib.ExitStack() as stack:
            stack.callback(setattr, this_thread, "is_in_stock_run", this_thread.is_in_stock_run)
            this_thread.is_in_stock_run = True
            for metric in self._metrics:
                adapter = adapter_of(metric)
                if adapter is not None:
                    stack.callback(setattr, adapter.calls, "runs_as_stock", adapter.calls.runs_as_stock)
                    adapter.calls.runs_as_stock = True
                if self._on_copies:
                    self._swap(metric, adapter, stack)
            self._undo = stack.pop_all()
        return self

    def __exit__(self, *error: object) -> None:
        self._undo.close()

    def note_updated_states(self) -> None:
        for metric in self._metrics:
            if (adapter := adapter_of(metric)) is not None:
                adapter.stock_dtypes.note_updated_states(metric)

    def _swap(self, metric: Metric, adapter: TorchMetricsAdapter | None, stack: contextlib.ExitStack) -> None:
        dtypes = StockDtypes() if adapter is None else adapter.stock_dtypes
        settings = tm_compat.settings_for_one_call(metric)
        stack.callback(vars(metric).update, settings)
        for prefix, module in casts.parts_of(metric):
            named = {
                name.removeprefix(prefix): each for name, each in dtypes.tensors.items() if name.startswith(prefix)
            }
            buffers, attributes = modules.value_slots(module)
            self._swap_slot(modules.parameter_slots(module), named, stack)
            self._swap_slot(buffers, named, stack)
            if module is metric:
                states = tuple(tm_compat.defaults(metric))
                self._swap_slot(tm_compat.defaults(metric), named, stack)
                named = named | dtypes.updated_states
                if not self._casts_states:
                    named = {name: dtype for name, dtype in named.items() if name not in states}
                self._swap_slot(attributes, named, stack, states)
        if adapter is not None and adapter.placement.cpu_fallbacks:
            _bring_states_back(metric, stack)
        tm_compat.drop_cached_value(metric)
        if dtypes.metric is not None:
            tm_compat.set_own_dtype(metric, dtypes.metric)
        if not self._syncs:
            tm_compat.make_local(metric)

    def _swap_slot(
        self,
        slot: dict[str, Any],
        dtypes: Mapping[str, torch.dtype],
        stack: contextlib.ExitStack,
        states: tuple[str, ...] = (),
    ) -> None:
        before = dict(slot.items())
        copies = {name: _copy(value, dtypes.get(name)) for name, value in before.items() if name in (*dtypes, *states)}
        constants = {name: copy for name, copy in copies.items() if name not in states and isinstance(copy, Tensor)}
        swapped = _Slot(slot, before, {name: (copy, modules.version_of(copy)) for name, copy in constants.items()})
        stack.callback(lambda: swapped.keep() if self.is_kept else swapped.put_back())
        if states and not self.updates:
            stack.callback(slot.update, {name: before[name] for name in states})
        for name, copy in copies.items():
            slot[name] = copy


def _copy(value: object, dtype: torch.dtype | None) -> object:
    if isinstance(value, Tensor):
        return value.to(dtype or value.dtype, copy=True)
    if type(value) is list:
        return [item.to(dtype or item.dtype) if isinstance(item, Tensor) else item for item in value]
    return value


def _bring_states_back(metric: Metric, stack: contextlib.ExitStack) -> None:
    """Put the copies of states that have fallen back to the CPU where stock has them."""
    device, defaults = tm_compat.target_device(metric), tm_compat.defaults(metric)
    stack.callback(defaults.update, dict(defaults))
    for slot in (vars(metric), defaults):
        for name in defaults:
            if isinstance(state := slot[name], Tensor) and fits(state.dtype, device):
                slot[name] = move(state, device)


MAY_DO_MORE = "it may do more than update its states, so it cannot be run a second time for the exact value"
HAS_NETWORK = "it uses a network from outside, whose dtype is yours"


def meets_a_network(adapter: TorchMetricsAdapter, args: Args, kwargs: Kwargs) -> bool:
    """Return whether the call may hand its inputs to a network that is no part of the metric, and takes 16 bits."""
    if adapter.traits.has_stock_update:
        return False
    return adapter.traits.holds_bound_method or any(isinstance(each, nn.Module) for each in (*args, *kwargs.values()))


def run_once(
    adapter: TorchMetricsAdapter, metric: Metric, phase: MetricPhase, as_stock: Run, exact: Run, why: str
) -> object:
    """The metrics inside this one decide for themselves. A call that stock refuses is made exactly after all."""
    merges = phase == "forward" and _merges_batches(adapter, metric)
    with StockRun([metric], casts_states=not merges, updates=phase != "compute") as block:
        result = stock_results.run_as_stock(as_stock)
        if result is not REFUSED:
            block.is_kept = True
            _emit(adapter, metric, why, adds_in_stocks_dtypes=phase != "compute" and not merges)
    if result is REFUSED:
        return exact()
    if phase == "compute" and not distributed.is_distributed():  # where a rank may count on the cache
        tm_compat.drop_cached_value(metric)
    return result


def keep_unless_harmless(adapter: TorchMetricsAdapter, metric: Metric, block: StockRun, footprint: Footprint) -> None:
    """Make a run as in stock the call's only one, if it has done more than update the states."""
    if footprint.has_changed():
        adapter.can_run_twice, adapter.has_shown_side_effects = False, True
    if not adapter.can_run_twice:
        block.is_kept = True
        _emit(
            adapter, metric, MAY_DO_MORE, adds_in_stocks_dtypes=block.updates and not _merges_batches(adapter, metric)
        )


def _merges_batches(adapter: TorchMetricsAdapter, metric: Metric) -> bool:
    """Return whether `forward` updates fresh states, and then adds them to those that it has set aside."""
    return adapter.traits.has_stock_forward and metric.full_state_update is False and not metric.dist_sync_on_step


def _emit(adapter: TorchMetricsAdapter, metric: Metric, why: str, adds_in_stocks_dtypes: bool) -> None:
    adapter.calls.was_used = True
    if adapter.calls.has_emitted_run_once or not tm_compat.defaults(metric):
        return
    adapter.calls.has_emitted_run_once = True
    device = tm_compat.target_device(metric)
    message = f"Its call at {call_site.user_line()} is left as in stock: {why}."
    if adds_in_stocks_dtypes and any(
        isinstance(each, Tensor) and each.dtype in HALVES for each in states.values(metric)
    ):
        cure = "Set full_state_update = False on its class and call its forward, or pass it to devicesafe.wrap."
        adapter.emit(Code.STATES_NARROW, device, f"{message} So its states add up in 16 bits. {cure}")
    else:
        adapter.emit(Code.METRIC_AS_STOCK, device, f"{message} To have it in float32, pass it to devicesafe.wrap.")
