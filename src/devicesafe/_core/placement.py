"""Where tensors are, and moving them, or trees of them, to one device."""

from __future__ import annotations

import copy
import functools
from typing import Any

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import devices, modes
from devicesafe._core.configuration import sources
from devicesafe._core.errors import InputError
from devicesafe._core.events import Code, Event
from devicesafe._core.events.recording import record
from devicesafe._core.trees import tensors as tensors_in_tree

Memory = tuple[torch.device, int]

CPU = torch.device("cpu")
HALVES = (torch.float16, torch.bfloat16)
NARROWER = {torch.float64: torch.float32, torch.complex128: torch.complex64}


def has_float64(device: torch.device) -> bool:
    if device.type == "xpu":
        return bool(getattr(torch.xpu.get_device_properties(device), "has_fp64", True))
    return device.type != "mps"


def fits(dtype: torch.dtype, device: torch.device) -> bool:
    """Return whether `device` can hold a tensor of `dtype`."""
    return dtype not in NARROWER or has_float64(device)


def is_on(tensor: Tensor, device: torch.device) -> bool:
    """Return `tensor.device == device`, where "mps" also stands for "mps:0", and "cuda" for the current one."""
    where = tensor.device
    if where == device:
        return True
    if where.type != device.type:
        return False
    if device.index is None:
        return device.type != "cuda" or where.index == torch.cuda.current_device()
    return where.index is None


def is_plain(tensor: Tensor) -> bool:
    """Return whether the tensor has values, in memory that has an address."""
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0
    return is_dense and tensor.device.type in devices.WITH_STORAGE and modes.has_data(tensor)


def memory_of(tensor: Tensor) -> Memory:
    """Return what a plain tensor has in common with its views."""
    return tensor.device, devices.address(tensor)


def move(tensor: Tensor, device: torch.device, dtype: torch.dtype | None = None) -> Tensor:
    """Move and cast a tensor, in two blocking calls.

    One call that does both returns zeros when it leaves mps on torch 2.14.0
    (https://github.com/pytorch/pytorch/issues/197715).
    """
    if dtype is not None and not fits(tensor.dtype, device):
        tensor = tensor.to(dtype)
    if not is_on(tensor, device):
        tensor = tensor.to(device)
    return tensor if dtype is None or dtype == tensor.dtype else tensor.to(dtype)


def store(destination: Tensor, value: Tensor) -> None:
    """Write `value` into `destination` in separate steps, since mps has had faults in copies that also cast."""
    if destination.shape != value.shape:
        destination.resize_(value.shape)
    destination.copy_(move(value, destination.device, destination.dtype))


def host_copy(tensor: Tensor) -> Tensor:
    """Make a copy on the CPU that later writes to the tensor do not reach."""
    if tensor.device.type in devices.LAZY:
        return devices.copy_of_lazy(tensor)
    return tensor.detach().to(CPU, copy=True)


class DeviceMover(trees.Mapper):
    """Moves trees to `device`, casts their floating tensors to `dtype`, and notes what that took."""

    def __init__(self, device: torch.device, dtype: torch.dtype | None = None) -> None:
        super().__init__(self._place)
        self.device, self.dtype = device, dtype
        self.origins: set[torch.device] = set()
        self.narrowed = False

    def other(self, node: Any) -> object:
        if not callable(getattr(type(node), "to", None)) or trees.is_record(node):
            return super().other(node)
        # The object knows best how to move itself, but may do so in place: hand it a copy.
        held = trees.tensors(trees.attributes(node))
        if held and all(is_on(tensor, self.device) and self._cast(tensor) is tensor for tensor in held):
            return node
        self.origins.update(tensor.device for tensor in held if not is_on(tensor, self.device))
        clone = copy.copy(trees.map_tensors(node, self._cast))
        for name, value in trees.attributes(clone).items():
            if type(value) in (dict, list):
                object.__setattr__(clone, name, copy.copy(value))
        moved = clone.to(self.device)
        return clone if moved is None else moved

    def report(self, subject: str) -> None:
        """Record the events for what has been done."""
        device = str(self.device)
        if self.origins:
            record(_moved(subject, frozenset(self.origins), self.device))
        if self.narrowed:
            message = (
                f"Narrowed float64 tensors to float32, because {device} has no float64; about 7 digits remain. "
                "Make them float32 yourself, or keep work that needs float64 on the CPU."
            )
            record(Event.of(Code.FLOAT64_NARROWED, subject, device, message, rule=f"{self.device.type}-no-float64"))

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
        where = tensor.device
        is_there = where not in self.origins and is_on(tensor, self.device)
        if not is_there:
            self.origins.add(where)
        if self.dtype is None and tensor.dtype not in NARROWER:
            return tensor if is_there else tensor.to(self.device)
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

    float64 bound for a device without it is narrowed to float32, with a `precision` event. A tree that is cyclic, or
    over 100 levels deep, raises `DeviceSafeError`.
    """
    if sources.is_switched_off():
        return trees
    if dtype is not None and not (isinstance(dtype, torch.dtype) and dtype.is_floating_point):
        raise InputError(f"colocate: dtype={dtype!r} is not valid. Give a floating torch dtype, such as torch.float32.")
    target = None if device is None else as_device(device, "colocate")
    if target is None:
        places = dict.fromkeys(tensor.device for tensor in tensors_in_tree(trees))
        if dtype is None and len(places) == 1:
            return trees
        target = next((place for place in places if place != CPU), CPU)
    mover = DeviceMover(target, dtype)
    placed = tuple(mover(tree) for tree in trees)
    mover.report("colocate")
    return placed


@functools.lru_cache(maxsize=64)
def _moved(subject: str, origins: frozenset[torch.device], device: torch.device) -> Event:
    message = (
        f"Moved tensors from {', '.join(sorted(map(str, origins)))} to {device}, so that all are on one device. "
        "Make them there to save the copy."
    )
    return Event.of(Code.TENSORS_MOVED, subject, device, message)


def as_device(device: torch.device | str | int, caller: str) -> torch.device:
    try:
        return torch.device(device)
    except (RuntimeError, TypeError):
        raise InputError(
            f"{caller}: device={device!r} is not valid. Give a torch device, such as 'cpu', 'cuda:0' or 'mps'."
        ) from None
