"""Moving tensors, and trees of them, to one device."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from devicesafe import _config, _trees
from devicesafe._errors import InputError
from devicesafe._events import Event, record

CPU = torch.device("cpu")
NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def available_device_types() -> list[str]:
    """The CPU, then this machine's accelerators."""
    backends = {"xpu": getattr(torch, "xpu", None), "mps": torch.backends.mps, "cuda": torch.cuda}
    return ["cpu", *(name for name, backend in backends.items() if backend is not None and backend.is_available())]


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(getattr(torch.xpu.get_device_properties(device), "has_fp64", True))
    return device.type != "mps"


def fits(dtype: torch.dtype, device: torch.device) -> bool:
    """Whether `device` can hold a tensor of `dtype`."""
    return dtype not in NARROWER or has_float64(device)


def is_on(tensor: Tensor, device: torch.device) -> bool:
    """Like `tensor.device == device`, but "mps" also stands for "mps:0", and "cuda" for the current one."""
    where = tensor.device
    if where == device:
        return True
    if where.type != device.type:
        return False
    if device.index is None:
        return device.type != "cuda" or where.index == torch.cuda.current_device()
    return where.index is None


def move(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """A blocking move and a cast, as two calls.

    One call that does both returns zeros when it leaves mps on torch 2.14.0
    (https://github.com/pytorch/pytorch/issues/197715).
    """
    if dtype is not None and not fits(tensor.dtype, device):
        tensor = tensor.to(dtype)
    if not is_on(tensor, device):
        tensor = tensor.to(device)
    return tensor if dtype is None or dtype == tensor.dtype else tensor.to(dtype)


def host_copy(tensor: Tensor) -> Tensor:
    """A copy on the CPU that later writes to the tensor do not reach."""
    return tensor.detach().to(CPU, copy=True)


class Placer(_trees.Mapper):
    """Moves trees to `device`, casts their floating tensors to `dtype`, and notes what that took."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        super().__init__(self._place)
        self.device, self.dtype = device, dtype
        self.sources: set[torch.device] = set()
        self.narrowed = False

    def other(self, node: Any) -> Any:
        if not callable(getattr(type(node), "to", None)) or _trees.is_record(node):
            return super().other(node)
        # The object knows best how to move itself, but may do so in place: hand it a copy.
        held = _trees.tensors(_trees.attributes(node))
        if held and all(is_on(tensor, self.device) and self._cast(tensor) is tensor for tensor in held):
            return node
        self.sources.update(tensor.device for tensor in held if not is_on(tensor, self.device))
        clone = copy.copy(_trees.map_tensors(node, self._cast))
        for name, value in _trees.attributes(clone).items():
            if type(value) in (dict, list):
                object.__setattr__(clone, name, copy.copy(value))
        moved = clone.to(self.device)
        return clone if moved is None else moved

    def report(self, subject: str) -> None:
        """Record the events for what has been done."""
        device = str(self.device)
        if self.sources:
            record(_moved(subject, frozenset(self.sources), self.device))
        if self.narrowed:
            message = (
                f"Narrowed float64 tensors to float32, because {device} has no float64; about 7 digits remain. "
                "Make them float32 yourself, or keep work that needs float64 on the CPU."
            )
            record(Event("precision", subject, None, f"{self.device.type}-no-float64", device, message))

    def _dtype_for(self, tensor: Tensor) -> torch.dtype:
        dtype = self.dtype if self.dtype is not None and tensor.is_floating_point() else tensor.dtype
        if fits(dtype, self.device):
            return dtype
        self.narrowed = True
        return NARROWER[dtype]

    def _cast(self, tensor: Tensor) -> Tensor:
        dtype = self._dtype_for(tensor)
        return move(tensor, tensor.device if fits(dtype, tensor.device) else self.device, dtype)

    def _place(self, tensor: Tensor) -> Tensor:
        if not is_on(tensor, self.device):
            self.sources.add(tensor.device)
        return move(tensor, self.device, self._dtype_for(tensor))


def colocate(
    *trees: Any, device: torch.device | str | int | None = None, dtype: torch.dtype | None = None
) -> tuple[Any, ...]:
    """Bring the tensors of all `trees` to one device, and return the trees as a tuple.

    With no `device`, that of the first tensor that is not on the CPU is taken. `dtype` applies to floating tensors
    only. Containers keep their types and are never changed; one that needs nothing comes back as the same object.

    >>> outputs, batch = colocate(torch.ones(2), {"labels": torch.tensor([0, 1])}, dtype=torch.float64)
    >>> outputs.dtype, batch["labels"].dtype
    (torch.float64, torch.int64)

    float64 bound for a device without it is narrowed to float32, with a `precision` event.
    """
    if _config.switch() is False:
        return trees
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"colocate: dtype={dtype!r} is not valid. Give a floating torch dtype, such as torch.float32.")
    target = device if device is None or type(device) is torch.device else as_device(device, "colocate")
    if dtype is None:
        try:
            return _colocate_plain(trees, target)
        except _trees.Unusual:
            pass
    placer = Placer(target or _first_device(_trees.tensors(trees)), dtype)
    placed = tuple(placer(tree) for tree in trees)
    placer.report("colocate")
    return placed


def _first_device(tensors: list[Tensor]) -> torch.device:
    return next((tensor.device for tensor in tensors if not tensor.is_cpu), CPU)


def _colocate_plain(trees: tuple[Any, ...], device: torch.device | None) -> tuple[Any, ...]:
    """The common case: plain containers, and no cast. Nothing is moved before it is known to be that case."""
    found = _trees.plain_tensors(trees)
    device = device or _first_device(found)
    sources, movers = set(), {}
    for tensor in found:
        place = tensor.device
        if place in sources or (place != device and not is_on(tensor, device)):
            sources.add(place)
            movers[id(tensor)] = tensor
    if not movers:
        return trees
    for tensor in found:
        if tensor.dtype in NARROWER and not has_float64(device):
            raise _trees.Unusual
    for key, tensor in movers.items():
        movers[key] = tensor.to(device)
    record(_moved("colocate", frozenset(sources), device))
    return _trees.replace_plain(trees, movers)


@functools.lru_cache(maxsize=64)
def _moved(subject: str, sources: frozenset[torch.device], device: torch.device) -> Event:
    message = (
        f"Moved tensors from {', '.join(sorted(map(str, sources)))} to {device}, so that all are on one device. "
        "Make them there to save the copy."
    )
    return Event("move", subject, None, None, str(device), message)


def as_device(device: torch.device | str | int, caller: str) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(
            f"{caller}: device={device!r} is not valid. Give a torch device, such as 'cpu', 'cuda:0' or 'mps'."
        ) from None
