"""One call of an op, with its arguments by name."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat
from devicesafe._compat import OpOverload
from devicesafe._placement import CPU

# They write their running statistics, and their schemas do not say so.
_BATCH_NORMS = ("aten::native_batch_norm", "aten::cudnn_batch_norm", "aten::miopen_batch_norm")
_PLAIN = (Tensor, torch.nn.Parameter)


@dataclasses.dataclass(frozen=True)
class OpInfo:
    name: str
    parameters: tuple[str, ...]
    defaults: dict[str, Any]
    written: tuple[str, ...]
    outs: tuple[str, ...]  # written, and not read
    is_view: bool
    is_pointwise: bool
    is_seeded: bool


@functools.cache
def info(op: OpOverload) -> OpInfo:
    schema = _compat.schema(op)
    written = [a for a in schema.arguments if a.alias_info and a.alias_info.is_write]
    return OpInfo(
        name=schema.name,
        parameters=tuple(a.name for a in schema.arguments),
        defaults={a.name: a.default_value for a in schema.arguments if a.has_default_value()},
        written=tuple(a.name for a in written),
        outs=tuple(a.name for a in written if a.kwarg_only),
        is_view=torch.Tag.inplace_view in op.tags
        or any(r.alias_info and not r.alias_info.is_write for r in schema.returns),
        is_pointwise=torch.Tag.pointwise in op.tags,
        is_seeded=torch.Tag.nondeterministic_seeded in op.tags,
    )


def leaves(value: Any) -> Iterator[Any]:
    """The items of an op's argument or result, with lists opened."""
    if isinstance(value, (list, tuple)):
        for item in value:
            yield from leaves(item)
    else:
        yield value


def size_in_bytes(tensors: list[Tensor]) -> int:
    return sum(tensor.numel() * tensor.element_size() for tensor in tensors)


def map_leaves(value: Any, fn: Callable[[Tensor], Any]) -> Any:
    if isinstance(value, Tensor):
        return fn(value)
    if isinstance(value, (list, tuple)):
        return (list if isinstance(value, list) else tuple)(map_leaves(item, fn) for item in value)
    return value


class Call:
    """An op and its arguments. `call["dim"]` reads one by its name in the op's schema."""

    def __init__(self, op: OpOverload, args: tuple[Any, ...], kwargs: dict[str, Any] | None = None) -> None:
        self.op, self.args, self.kwargs = op, args, kwargs or {}
        self.info = info(op)
        self.name = self.info.name

    def __getitem__(self, name: str) -> Any:
        return self.arguments.get(name)

    @functools.cached_property
    def arguments(self) -> dict[str, Any]:
        given = {**self.info.defaults, **dict(zip(self.info.parameters, self.args, strict=False)), **self.kwargs}
        return {name: given.get(name) for name in self.info.parameters}

    @functools.cached_property
    def tensors(self) -> list[Tensor]:
        found = []
        for value in (*self.args, *self.kwargs.values()):
            if isinstance(value, Tensor):
                found.append(value)
            elif isinstance(value, (list, tuple)):
                found += [item for item in leaves(value) if isinstance(item, Tensor)]
        return found

    @functools.cached_property
    def written(self) -> list[Tensor]:
        """The tensors that the call writes to."""
        names = self.info.written
        if self.name in _BATCH_NORMS and self["training"]:
            names = (*names, "running_mean", "running_var")
        return [item for item in leaves([self[name] for name in names]) if isinstance(item, Tensor)]

    @functools.cached_property
    def device(self) -> torch.device:
        """The accelerator that the call touches, or the CPU."""
        for tensor in self.tensors:
            if not tensor.is_cpu:
                return tensor.device
        return torch.device(self.kwargs.get("device") or CPU)

    @property
    def result_device(self) -> torch.device:
        return torch.device(self.kwargs.get("device") or self.device)

    @property
    def is_plain(self) -> bool:
        """Whether all its tensors are ordinary dense ones, with data."""
        for t in self.tensors:
            if type(t) not in _PLAIN or t.layout is not torch.strided or t.is_nested or t.is_quantized:
                return False
        return self.device.type != "meta"

    @property
    def is_random(self) -> bool:
        """Fused attention and recurrent ops carry the tag even without dropout, so the arguments decide."""
        if self.name.endswith("backward") or self.info.is_seeded:
            if "dropout_p" in self.arguments:
                return self["dropout_p"] > 0
            if "dropout" in self.arguments:
                return bool(self["dropout"] > 0 and self["train"] and self["num_layers"] > 1)
        return self.info.is_seeded and self["train"] is not False and self["training"] is not False

    def run(self) -> Any:
        return self.op(*self.args, **self.kwargs)

    def map(self, fn: Callable[[Tensor], Tensor]) -> Call:
        """The call with `fn` applied to each tensor; one that appears twice stays one."""
        done: dict[int, Tensor] = {}

        def once(tensor: Tensor) -> Tensor:
            if id(tensor) not in done:
                done[id(tensor)] = fn(tensor)
            return done[id(tensor)]

        return Call(self.op, map_leaves(self.args, once), {k: map_leaves(v, once) for k, v in self.kwargs.items()})

    def replace(self, /, **changes: Any) -> Call:
        """The call with other values for some of its arguments."""
        names = self.info.parameters
        args = tuple(changes.pop(name, value) for name, value in zip(names, self.args, strict=False))
        return Call(self.op, args, {**self.kwargs, **changes})

    def signature(self) -> tuple[Any, ...]:
        """What selects a kernel's code path: the op, shapes, strides, dtypes and discrete arguments."""
        return (self.op, *map(_kind, leaves((self.args, list(self.kwargs.values())))))

    def describe(self) -> str:
        """The tensor arguments by dtype, shape and strides, never by their contents."""
        named = [(name, t) for name, value in self.arguments.items() for t in leaves(value) if isinstance(t, Tensor)]
        text = ", ".join(f"{name}: {describe(tensor)}" for name, tensor in named[:6])
        return text + (f", and {len(named) - 6} more" if len(named) > 6 else "")


def describe(tensor: Tensor) -> str:
    text = f"{str(tensor.dtype).removeprefix('torch.')}{list(tensor.shape)}"
    if tensor.layout != torch.strided or tensor.is_nested:
        return text
    return f"{text} strides {tensor.stride()}" + (
        f" offset {tensor.storage_offset()}" if tensor.storage_offset() else ""
    )


def _kind(item: Any) -> Any:
    if isinstance(item, Tensor):
        return (item.dtype, item.shape, item.stride(), item.storage_offset() > 0, item.device)
    return item if isinstance(item, (int, str, torch.dtype, torch.device)) or item is None else type(item)
