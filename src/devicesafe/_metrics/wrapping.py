"""Wrapping in place: a metric's class is swapped for a subclass of the same name, which pickles as the stock class.

A wrapper object would break `isinstance`, state keys, compute groups and keyword filtering, and a patch on the
instance would be lost by `deepcopy`.
"""

from __future__ import annotations

import copy
import copyreg
import functools
from collections.abc import Callable
from multiprocessing.reduction import ForkingPickler
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat, _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat.metrics import Metric, MetricCollection
from devicesafe._context import Scope
from devicesafe._errors import brief
from devicesafe._metrics import chunking, discovery, float32_limits, precision, states, sync, watch
from devicesafe._metrics.guard import ATTRIBUTE, Guard, guard_of
from devicesafe._metrics.shortcut import enter, set_attribute
from devicesafe._placement import CPU, fits, move

_STOCK = "_devicesafe_stock"


def protect(
    metric: Metric | MetricCollection, path: str, scope: Scope, *, chosen: bool = False, newborn: bool = False
) -> Guard | None:
    """Wrap one metric or collection, or bring its name and options up to date. None if it is to be left alone."""
    guard = guard_of(metric)
    if guard is not None and guard.chosen and not chosen:
        guard.path = path
        return guard
    if scope.ignores_path(path):
        _detach(metric)
        scope.left_alone[id(metric)] = metric
        return None
    if guard is None:
        guard = Guard(scope, path)
        try:
            _attach(metric, guard)
        except Exception as error:
            message = f"It cannot be wrapped, so it is NOT protected: its class refuses a subclass ({brief(error)})."
            scope.emit("unchecked", path, getattr(metric, "device", CPU), message)
            return None
    elif guard.scope is not scope:
        guard.configure(scope)
    guard.path, guard.chosen = path, chosen
    if isinstance(metric, Metric) and not newborn:
        survey(metric)
    return guard


def adopt(metric: Metric, scope: Scope, prepare: Callable[[Metric], None]) -> None:
    """Wrap a metric that is still being made. `prepare` runs before its first call, and must survey it."""
    if guard := protect(metric, type(metric).__name__, scope, newborn=True):
        guard.follows, guard.prepare = True, prepare


def survey(metric: Metric) -> None:
    """Look a finished metric over: where it really is, what it holds, and what is already in 16 bits."""
    guard: Guard = vars(metric)[ATTRIBUTE]
    guard.prepare = None
    if guard.lent_from is not None:
        return
    guard.undo_casts(metric)
    guard.limit = guard.limit or float32_limits.for_metric(metric)
    guard.split, guard.may_convolve = chunking.split_for(metric), precision.may_convolve(metric)
    guard.has_parts = next(states.network_tensors(metric), None) is not None
    guard.has_network = any(tensor.dim() > 1 for tensor in states.network_tensors(metric))
    if tm.home(metric).type == "cpu":
        # One that was built from parts on a device does not know it.
        places = [tm.home(member) for member in states.family(metric)]
        places += [t.device for t in (*states.values(metric), *metric.parameters()) if isinstance(t, Tensor)]
        tm.set_home(metric, next((place for place in places if place.type != "cpu"), CPU))
    guard.settle(metric)
    if guard.floor is not None:
        widened, rounded = states.widen_constants(metric)
        if widened:
            guard.upcast(tm.home(metric), f"Widened {', '.join(widened)}")
        if rounded:
            message = (
                f"Its {', '.join(rounded)} had been rounded to 16 bits before it was wrapped, which cannot be undone. "
                "Make the metric in float32, and wrap it before any cast."
            )
            guard.emit("precision", tm.home(metric), message)
        guard.originals.keep(metric)


def _stock(metric: Any) -> Any:
    return getattr(type(metric), _STOCK, type(metric))


def _attach(metric: Any, guard: Guard) -> None:
    is_wrapped = hasattr(type(metric), _STOCK)
    if not is_wrapped:
        metric.__class__ = _guarded_class(metric.__class__)
    vars(metric)[ATTRIBUTE] = guard
    if isinstance(metric, Metric) and not is_wrapped:
        for phase in ("update", "compute"):
            tm.rebind(metric, phase, functools.partial(_guarded_method, metric, phase))


def _detach(metric: Any) -> None:
    if vars(metric).pop(ATTRIBUTE, None) is not None:
        metric.__class__ = _stock(metric)
        if isinstance(metric, Metric):
            for phase in ("update", "compute"):
                tm.rebind(metric, phase, lambda method: lambda *args, **kwargs: method(*args, **kwargs))


def _guarded_method(metric: Metric, phase: str, method: Callable[..., Any]) -> Callable[..., Any]:
    def guarded(*args: Any, **kwargs: Any) -> Any:
        return enter(metric, phase, method, args, kwargs)

    return guarded


@functools.cache
def _guarded_class(stock: type) -> type:
    overrides = _MetricOverrides if issubclass(stock, Metric) else _CollectionOverrides
    members = {
        name: value
        for source in (_Overrides, overrides)
        for name, value in vars(source).items()
        if callable(value) or isinstance(value, property)
    }
    if hasattr(stock, "__deepcopy__"):  # the class knows best; a callback wraps the copy again if need be
        del members["__deepcopy__"]
    if issubclass(stock, Metric):
        stock_forward = stock.forward

        @functools.wraps(stock_forward)
        def forward(self: Metric, *args: Any, **kwargs: Any) -> Any:
            return enter(self, "forward", lambda *a, **k: stock_forward(self, *a, **k), args, kwargs)

        members["forward"] = forward
        if tm.sets_attributes_plainly(stock):
            members["__setattr__"] = set_attribute
        members["__jit_unused_properties__"] = [*stock.__jit_unused_properties__, "device"]
    members["__init__"] = functools.wraps(stock.__init__)(lambda *a, **k: _Overrides.__init__(*a, **k))  # type: ignore[misc]
    names = {name: getattr(stock, name) for name in ("__module__", "__qualname__", "__doc__")}
    guarded = type(stock)(stock.__name__, (stock,), {**members, **names, _STOCK: stock})
    ForkingPickler.register(guarded, _reduce_for_child)
    return guarded


def _own_state(metric: Any) -> dict[str, Any]:
    getstate = getattr(_stock(metric), "__getstate__", vars)
    return {name: value for name, value in getstate(metric).items() if name != ATTRIBUTE}


def _revive(metric: Any, state: dict[str, Any], guard: Guard) -> Any:
    metric.__setstate__(state)
    _attach(metric, guard)
    if isinstance(metric, Metric) and guard.floor is not None:
        guard.originals.keep(metric)
    return metric


def _reduce_for_child(metric: Any) -> tuple[Any, ...]:
    """multiprocessing sends the metric to a process that has devicesafe, so it stays wrapped."""
    guard: Guard = vars(metric)[ATTRIBUTE]
    state = (metric.__getstate__(), guard.scope, guard.path, guard.chosen)
    return (*metric.__reduce_ex__(2)[:2], state, None, None, _revive_in_child)


def _revive_in_child(metric: Any, packed: tuple[dict[str, Any], Scope, str, bool]) -> None:
    state, scope, path, chosen = packed
    metric.__setstate__(state)
    protect(metric, path, scope, chosen=chosen)


class _Overrides:
    """Methods that are copied into each guarded class."""

    def __init__(self: Any, *args: Any, **kwargs: Any) -> None:
        # Somebody called type(metric)(...), and gets what that would give without devicesafe.
        self.__class__ = _stock(self)
        self.__init__(*args, **kwargs)

    def __getstate__(self: Any) -> dict[str, Any]:
        state = _own_state(self)
        if isinstance(self, Metric) and tm.home(self).type in vars(self)[ATTRIBUTE].parked:
            home = tm.home(self)  # the stock class expects its states there
            for name in (*tm.defaults(self), "_defaults"):
                state[name] = _trees.map_tensors(state[name], lambda t: move(t, home) if fits(t.dtype, home) else t)
            state["_device"] = self.device
        return state

    def __reduce_ex__(self: Any, protocol: Any) -> tuple[Any, ...]:
        return copyreg._reconstructor, (_stock(self), object, None), self.__getstate__()  # type: ignore[attr-defined]

    def __copy__(self: Any) -> Any:
        return _revive(object.__new__(_stock(self)), _own_state(self), vars(self)[ATTRIBUTE].copy())

    def __deepcopy__(self: Any, memo: dict[int, Any]) -> Any:
        clone = memo[id(self)] = object.__new__(_stock(self))
        return _revive(clone, copy.deepcopy(_own_state(self), memo), vars(self)[ATTRIBUTE].copy())


class _MetricOverrides:
    @property
    def device(self: Any) -> torch.device:
        """The CPU for a metric whose float64 results could not go home; Lightning sends logged values here."""
        home = tm.home(self)
        cause = self._devicesafe.parked.get(home.type)
        return CPU if cause is not None and cause.float64 else home

    def _apply(self: Any, fn: Callable[[Tensor], Tensor], *args: Any, **kwargs: Any) -> Any:
        guard: Guard = vars(self)[ATTRIBUTE]
        guard.undo_casts(self)
        cast = states.Cast(fn, guard.floor)
        home = cast.effect(torch.uint8, tm.home(self)).device
        if guard.cause_to_park(self, home):
            guard.park(self, home, guard.parked[home.type])
            cast.pinned = set(map(id, _trees.tensors((states.values(self), tm.defaults(self)))))
        elif states.needs_float64(self, home):
            guard.report(home, "work", watch.no_float64(home, "its states are float64"))
            return _stock(self)._apply(self, fn, *args, **kwargs)
        if guard.has_parts:
            cast.networks = set(map(id, states.network_tensors(self)))
        _stock(self)._apply(self, cast, *args, **kwargs)
        tm.set_home(self, home)
        if guard.floor is not None:
            tm.raise_dtype(self, guard.floor)
            guard.originals.keep(self)
        if cast.refused is not None:
            guard.upcast(home, f"Kept its states and buffers out of a cast to {precision.name(cast.refused)}")
        return self

    def reset(self: Any, *args: Any, **kwargs: Any) -> Any:
        guard: Guard = self._devicesafe
        if not _compat.is_compiling() and guard.limit is not None and not (guard.in_forward or guard.per_batch):
            guard.limit = guard.limit.fresh()
        return _stock(self).reset(self, *args, **kwargs)

    def _load_from_state_dict(self: Any, *args: Any, **kwargs: Any) -> None:
        vars(self)[ATTRIBUTE].undo_casts(self)
        _stock(self)._load_from_state_dict(self, *args, **kwargs)
        vars(self)[ATTRIBUTE].settle(self, loaded=True)

    def _reduce_states(self: Any, incoming_state: dict[str, Any]) -> None:
        """`forward` sets the running states aside, and a fallback in between leaves them on the device."""
        guard: Guard = self._devicesafe
        if not _compat.is_compiling() and (guard.parked or not guard.in_forward):
            where = CPU if tm.home(self).type in guard.parked else tm.home(self)
            incoming_state = {
                name: state if states.stays_on_cpu(self, state) else _moved(state, where)
                for name, state in incoming_state.items()
            }
        _stock(self)._reduce_states(self, incoming_state)

    def merge_state(self: Any, incoming_state: Any) -> None:
        is_stock = isinstance(incoming_state, _stock(self))  # torchmetrics wants an instance of type(self)
        _stock(self).merge_state(self, incoming_state.metric_state if is_stock else incoming_state)

    def _sync_dist(self: Any, dist_sync_fn: Any = None, process_group: Any = None) -> None:
        sync.sync(
            self,
            functools.partial(_stock(self)._sync_dist, self, process_group=process_group),
            dist_sync_fn,
            process_group,
        )


def _moved(tree: Any, device: torch.device) -> Any:
    return _trees.map_tensors(tree, lambda tensor: move(tensor, device))


class _CollectionOverrides:
    def _equal_metric_states(self: Any, metric1: Metric, metric2: Metric) -> bool:
        """Metrics whose states are on different devices cannot share them."""
        places = [[tensor.device for tensor in _trees.tensors(states.values(m))][:1] for m in (metric1, metric2)]
        return places[0] == places[1] and _stock(self)._equal_metric_states(metric1, metric2)

    def add_metrics(self: Any, *args: Any, **kwargs: Any) -> None:
        _stock(self).add_metrics(self, *args, **kwargs)
        guard: Guard = vars(self)[ATTRIBUTE]
        for found in discovery.find({"" if guard.path == type(self).__name__ else guard.path: self}):
            if guard_of(found.metric) is None:
                protect(found.metric, found.path, guard.scope, chosen=guard.chosen)
