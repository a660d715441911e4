"""Where a metric's states are, and in which dtype."""

from __future__ import annotations

import inspect
from collections.abc import Iterable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import distributed, modules
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric, State
from devicesafe._core.metrics.subclasses import stock_class
from devicesafe._core.metrics.widening import WIDER, MinDtype, widened
from devicesafe._core.placement import CPU, NARROWER, has_float64, is_on, move

_NOT_FOR_UPDATE = frozenset({"update", "compute", "dist_sync_fn", "distributed_available_fn", "aggregation"})


def family(metric: Metric) -> list[Metric]:
    """List the metric, and those inside it."""
    if not tm_compat.children(metric):
        return [metric]
    return [module for module in metric.modules() if isinstance(module, Metric)]


def network_tensors(metric: Metric) -> Iterator[Tensor]:
    """Yield the parameters in the metric, and the buffers of its parts that are no metrics. Others may share these."""
    for module in metric.modules():
        yield from module.parameters(recurse=False)
        if not isinstance(module, Metric):
            yield from module.buffers(recurse=False)


def values(metric: Metric) -> list[State]:
    return [getattr(metric, name) for name in tm_compat.defaults(metric)]


def tensors_by_name(metric: Metric) -> dict[str, Tensor]:
    """Return the states that are single tensors."""
    return {name: state for name in tm_compat.defaults(metric) if isinstance(state := vars(metric).get(name), Tensor)}


def device_of_parts(metric: Metric) -> torch.device:
    """Return the accelerator that holds any part of the metric, or else the CPU."""
    places = [tm_compat.target_device(member) for member in family(metric)]
    places += [item.device for item in (*values(metric), *metric.parameters()) if isinstance(item, Tensor)]
    return next((place for place in places if place.type != "cpu"), CPU)


def needs_float64(metric: Metric, device: torch.device) -> bool:
    """Return whether the metric keeps a tensor that `device` cannot hold."""
    if has_float64(device):
        return False
    ends = [value[-1] if isinstance(value, list) and value else value for value in values(metric)]
    held = [*ends, *tm_compat.buffers(metric).values()]
    return any(isinstance(tensor, Tensor) and tensor.dtype in NARROWER for tensor in held)


def stays_on_cpu(metric: Metric, state: object) -> bool:
    """Return whether the state is a list that is on the CPU on purpose, to save memory or to feed NumPy."""
    if not isinstance(state, list):
        return False
    return metric.compute_on_cpu or all(end.is_cpu for end in trees.tensors(state[:1] + state[-1:]))


def _is_stale(tensor: Tensor) -> bool:
    """Return whether the tensor was made in inference mode, and so cannot be updated now."""
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def _is_shared_by_ranks(tensor: Tensor) -> bool:
    """Return whether other ranks may add to the same memory. Spawning them shares every CPU tensor of a module."""
    return distributed.is_distributed() and tensor.is_cpu and tensor.layout is torch.strided and tensor.is_shared()


def are_placed(metric: Metric, device: torch.device, min_dtype: MinDtype, check_lists: bool) -> bool:
    """Take a quick look at the states, and with `check_lists` at the ends of those that are lists."""
    narrow = WIDER[min_dtype]
    for state in values(metric):
        if isinstance(state, Tensor):
            if state.dtype in narrow or _is_stale(state) or (state.device != device and not is_on(state, device)):
                return False
        elif check_lists and isinstance(state, list):
            where = CPU if stays_on_cpu(metric, state) else device
            ends = (end for end in state[:1] + state[-1:] if isinstance(end, Tensor))
            if any(not is_on(end, where) or end.dtype in narrow for end in ends):
                return False
    return True


def place(
    metric: Metric, device: torch.device, min_dtype: MinDtype, were_loaded: bool = False
) -> tuple[set[str], set[torch.dtype]]:
    """Put the states on `device`, in `min_dtype` or wider. Return the devices and the dtypes that they left.

    States that `were_loaded` are wherever their checkpoint was, so lists among them move too.
    """
    origins: set[str] = set()
    dtypes: set[torch.dtype] = set()

    def placed(value: State, where: torch.device) -> State:
        def place_tensor(tensor: Tensor) -> Tensor:
            dtype = widened(tensor.dtype, min_dtype)
            if not is_on(tensor, where):
                origins.add(str(tensor.device))
            if dtype != tensor.dtype:
                dtypes.add(tensor.dtype)
            needs_copy = tensor is value and (_is_stale(tensor) or _is_shared_by_ranks(tensor))
            return modules.with_version(move, tensor.clone() if needs_copy else tensor, where, dtype)

        return trees.map_tensors(value, place_tensor)

    defaults = tm_compat.defaults(metric)
    for name, default in defaults.items():
        state = getattr(metric, name)
        stays = stays_on_cpu(metric, state) and (metric.compute_on_cpu or not were_loaded)
        defaults[name] = placed(default, device)
        setattr(metric, name, placed(state, CPU if stays else device))
    if min_dtype is not None:
        tm_compat.raise_dtype(metric, min_dtype)
    return origins, dtypes


class Checkpoint:
    """Enough to take back a call that failed halfway, so that its batch is counted once when it is run again."""

    def __init__(self, slots: Iterable[dict[str, Any]]) -> None:
        """`slots` are the dicts in which a metric keeps its attributes and buffers."""
        self._slots: list[tuple[dict[str, Any], dict[str, Any]]] = []
        self._lists: list[tuple[list[object], int]] = []
        for slot in slots:
            saved = slot.copy()
            for name, value in slot.items():
                kind = type(value)
                if kind is list:
                    self._lists.append((value, len(value)))
                elif kind not in trees.ATOMS and issubclass(kind, Tensor) and name not in tm_compat.CACHES:
                    saved[name] = value.clone()
            self._slots.append((slot, saved))

    def restore(self) -> None:
        for slot, saved in self._slots:
            slot.clear()
            slot.update(saved)
        for items, length in self._lists:
            del items[length:]


def has_pure_update(metric: Metric) -> bool:
    """Return whether its `update` and `forward` are among those of torchmetrics that depend on their inputs alone."""
    cls, update = stock_class(metric), getattr(inspect.unwrap(metric.update), "__func__", None)
    if (
        update is not cls.update
        or not update.__module__.startswith("torchmetrics.")
        or cls.forward is not Metric.forward
    ):
        return False
    if update.__module__.startswith("torchmetrics.wrappers.") or len(family(metric)) > 1:
        return False
    # A network may have dropout, and a function of the user's may do anything.
    holds_function = any(
        inspect.isroutine(value)
        for name, value in vars(metric).items()
        if callable(value) and name not in _NOT_FOR_UPDATE
    )
    return not holds_function and not any(module.training for module in metric.children())
