"""Where a metric's tensors are, and in which dtype: for good, or for the length of one call."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat, _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat.metrics import Metric
from devicesafe._dispatch import copies
from devicesafe._metrics.precision import WIDER, widened
from devicesafe._placement import CPU, fits, is_on, move


def family(metric: Metric) -> list[Metric]:
    """The metric, and those inside it."""
    return [module for module in metric.modules() if isinstance(module, Metric)]


def network_tensors(metric: Metric) -> Iterator[Tensor]:
    """The parameters in the metric, and the buffers of its parts that are no metrics. Others may share these."""
    for module in metric.modules():
        yield from module.parameters(recurse=False)
        if not isinstance(module, Metric):
            yield from module.buffers(recurse=False)


def values(metric: Metric) -> list[Any]:
    return [getattr(metric, name) for name in tm.defaults(metric)]


def needs_float64(metric: Metric, device: torch.device) -> bool:
    """Whether the metric keeps a tensor that `device` cannot hold."""
    if fits(torch.float64, device):
        return False
    ends = [value[-1] if isinstance(value, list) and value else value for value in values(metric)]
    held = [*ends, *metric.buffers(recurse=False)]
    return any(isinstance(tensor, Tensor) and not fits(tensor.dtype, device) for tensor in held)


def stays_on_cpu(metric: Metric, state: Any) -> bool:
    """A list that is wholly on the CPU is there on purpose, to save the device's memory or to feed NumPy."""
    if not isinstance(state, list):
        return False
    return metric.compute_on_cpu or all(end.is_cpu for end in _trees.tensors(state[:1] + state[-1:]))


def _is_stale(tensor: Tensor) -> bool:
    """A state that was reset in inference mode cannot be updated outside it."""
    return tensor.is_inference() and not torch.is_inference_mode_enabled()


def is_settled(metric: Metric, device: torch.device, floor: torch.dtype | None, lists: bool) -> bool:
    """A quick look at the states; at the ends of those that are lists only if `lists`."""
    attributes, narrow = vars(metric), WIDER[floor]
    for name in tm.defaults(metric):
        state = attributes.get(name)
        if isinstance(state, Tensor):
            if state.dtype in narrow or not is_on(state, device) or _is_stale(state):
                return False
        elif lists and isinstance(state, list):
            where = CPU if stays_on_cpu(metric, state) else device
            ends = (end for end in state[:1] + state[-1:] if isinstance(end, Tensor))
            if any(not is_on(end, where) or end.dtype in narrow for end in ends):
                return False
    return True


def settle(
    metric: Metric, device: torch.device, floor: torch.dtype | None, loaded: bool = False
) -> tuple[set[str], set[torch.dtype]]:
    """Put the states on `device`, in `floor` or wider. Returns the devices and dtypes that they left.

    `loaded` states are wherever their checkpoint was, so lists among them move too.
    """
    devices: set[str] = set()
    dtypes: set[torch.dtype] = set()

    def placed(value: Any, where: torch.device) -> Any:
        def place(tensor: Tensor) -> Tensor:
            dtype = widened(tensor.dtype, floor)
            devices.update(() if is_on(tensor, where) else [str(tensor.device)])
            dtypes.update({tensor.dtype} - {dtype})
            is_frozen = tensor is value and _is_stale(tensor)
            return _compat.with_version(move, tensor.clone() if is_frozen else tensor, where, dtype)

        return _trees.map_tensors(value, place)

    defaults = tm.defaults(metric)
    for name, default in defaults.items():
        state = getattr(metric, name)
        stays = stays_on_cpu(metric, state) and (metric.compute_on_cpu or not loaded)
        defaults[name] = placed(default, device)
        setattr(metric, name, placed(state, CPU if stays else device))
    if floor is not None:
        tm.raise_dtype(metric, floor)
    return devices, dtypes


def widen_constants(metric: Metric) -> tuple[list[str], list[str]]:
    """Widen the metric's own 16-bit buffers and tensor attributes. Returns their names, and those that stay rounded."""
    widened_names, rounded = [], []
    for slot in _compat.tensor_slots(metric)[1:]:
        for name, old in list(slot.items()):
            is_constant = isinstance(old, Tensor) and name not in tm.defaults(metric) and name not in tm.BOOKKEEPING
            if not is_constant or widened(old.dtype, torch.float32) is old.dtype or old.is_meta:
                continue
            new = _compat.with_version(move, old, old.device, widened(old.dtype, torch.float32))
            # Evenly spaced thresholds can be made again; 1,000 of them in bfloat16 are only 507 distinct ones.
            grid = torch.linspace(0, 1, old.numel(), dtype=torch.float32)
            if (
                name == "thresholds"
                and old.dim() == 1
                and torch.allclose(new.cpu(), grid, 0, torch.finfo(old.dtype).eps)
            ):
                new = _compat.with_version(grid.to, old.device)
            elif not new.is_complex() and (new.cpu() * 8).frac().nan_to_num(0).any():
                rounded.append(name)
            slot[name] = new
            widened_names.append(name)
    return widened_names, rounded


class Originals:
    """Keeps the values of a metric's floating buffers, which FSDP casts by assigning to `.data`, unseen."""

    def __init__(self) -> None:
        self.kept: list[tuple[Tensor, Tensor]] = []  # each buffer, and an alias of its memory

    def keep(self, metric: Metric) -> None:
        self.kept = [(buffer, buffer.detach()) for buffer in metric.buffers(False) if buffer.is_floating_point()]

    def restore(self) -> torch.dtype | None:
        """Undo any cast to 16 bits, and return its dtype."""
        undone = None
        for buffer, original in self.kept:
            if buffer.dtype is not original.dtype and buffer.element_size() < 4 and not original.is_meta:
                undone = buffer.dtype
                buffer.data = _compat.with_version(move, original, buffer.device)
        return undone


class Cast:
    """Stands in for the function that `Module.to` applies to each tensor: it moves, and refuses to narrow.

    Undoing a cast afterwards would be too late, since the values are rounded by then.
    """

    def __init__(self, fn: Callable[[Tensor], Tensor], floor: torch.dtype | None) -> None:
        self.fn: Callable[[Tensor], Tensor] = fn.fn if isinstance(fn, Cast) else fn
        self.floor = floor
        self.pinned: set[int] = set()  # ids of tensors that stay on the CPU
        self.networks: set[int] = set()  # ids of tensors that may go from float64 to float32
        self.refused: torch.dtype | None = None
        self._effects: dict[tuple[torch.dtype, torch.device], Tensor] = {}

    def __repr__(self) -> str:
        return repr(self.fn)  # torchmetrics reads this to recognise .half() and .double()

    def effect(self, dtype: torch.dtype, device: torch.device) -> Tensor:
        """What the function makes of an empty tensor."""
        if (dtype, device) not in self._effects:
            self._effects[dtype, device] = self.fn(torch.empty(0, dtype=dtype, device=device))
        return self._effects[dtype, device]

    def __call__(self, tensor: Tensor) -> Tensor:
        if not isinstance(tensor, Tensor):  # some metrics keep other things in their lists
            return tensor
        old = tensor.dtype
        device = self.effect(torch.uint8, tensor.device).device
        if id(tensor) in self.pinned or not fits(old, device):
            return tensor
        new = self.effect(old, tensor.device).dtype
        if self.floor is None or new is old or not (new.is_floating_point or new.is_complex):
            return self.fn(tensor)
        is_16_bit = widened(new, torch.float32) is not new
        is_narrower = old.is_floating_point and new.itemsize < old.itemsize and id(tensor) not in self.networks
        if not (is_16_bit or is_narrower):
            return self.fn(tensor)
        self.refused = new
        return tensor.to(device)


class Loan:
    """For one call, swaps a metric's tensors for copies on the CPU, or in float32, and then carries changes back.

    Networks are lent and never moved, because the model may share them.
    """

    def __init__(self, metric: Metric, *, to_cpu: bool, widen: bool, with_states: bool = False) -> None:
        self.metric, self.to_cpu, self.with_states = metric, to_cpu, with_states
        self.floor = torch.float32 if widen else None
        self.home = tm.home(metric)
        self.back = _trees.Mapper(lambda t: move(t, self.home) if to_cpu and fits(t.dtype, self.home) else t)
        self._homes: list[tuple[Metric, torch.device]] = []
        self._lent: list[tuple[torch.nn.Module, dict[str, Any], dict[str, Any], dict[str, Any]]] = []

    def __enter__(self) -> Loan:
        lend = _trees.Mapper(self._twin)
        try:
            for module in self.metric.modules():
                if self.to_cpu and isinstance(module, Metric):
                    self._homes.append((module, tm.home(module)))
                    tm.set_home(module, CPU)
                for slot in _compat.tensor_slots(module):
                    before = dict(slot)
                    twins = {name: lend(value) for name, value in before.items() if self._lends(module, name, value)}
                    self._lent.append((module, slot, before, twins))
                    slot.update({name: list(twin) if type(twin) is list else twin for name, twin in twins.items()})
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, *exception: object) -> None:
        for module, slot, before, twins in self._lent:
            for name, value in list(slot.items()):
                old = before.get(name)
                if name in twins and _is_same(value, twins[name]):
                    slot[name] = old
                    is_statistic = module.training and name.startswith("running_")  # written without a trace
                    if isinstance(value, Tensor) and value is not old and (is_statistic or _compat.version_of(value)):
                        with torch.no_grad():
                            copies.store(old, value)  # type: ignore[arg-type]
                elif value is not old and self._goes_back(module, name, value, old):
                    slot[name] = self.back(value)
        for module, home in self._homes:
            tm.set_home(module, home)

    def _twin(self, tensor: Tensor) -> Tensor:
        return _compat.with_version(
            move, tensor, CPU if self.to_cpu else tensor.device, widened(tensor.dtype, self.floor)
        )

    def _lends(self, module: torch.nn.Module, name: str, value: Any) -> bool:
        if not isinstance(module, Metric):
            return isinstance(value, Tensor)
        if name in tm.BOOKKEEPING:
            return False
        if name in tm.defaults(module) or type(value) is list:
            return self.with_states
        return isinstance(value, Tensor)

    def _goes_back(self, module: torch.nn.Module, name: str, value: Any, old: Any) -> bool:
        if isinstance(module, Metric) and name in tm.defaults(module):
            return self.with_states
        was_on_cpu = isinstance(old, Tensor) and old.is_cpu and name not in tm.CACHES
        return not was_on_cpu and (isinstance(value, Tensor) or name in tm.CACHES)


def _is_same(value: Any, twin: Any) -> bool:
    if type(value) is list and type(twin) is list:
        return len(value) == len(twin) and all(a is b for a, b in zip(value, twin, strict=True))
    return value is twin


class Snapshot:
    """Enough to take back a call that failed halfway, so that its batch is counted once when it is run again."""

    def __init__(self, metrics: list[Metric]) -> None:
        self._slots = []
        self._lists = []
        for metric in metrics:
            for slot in _compat.tensor_slots(metric)[1:]:
                saved = dict(slot)
                for name, value in slot.items():
                    if isinstance(value, Tensor):
                        saved[name] = value if name in tm.CACHES else value.clone()
                    elif type(value) is list:
                        self._lists.append((value, len(value)))
                self._slots.append((slot, saved))

    def restore(self) -> None:
        for slot, saved in self._slots:
            slot.clear()
            slot.update(saved)
        for items, length in self._lists:
            del items[length:]
