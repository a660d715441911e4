"""Cutting a large call down to parts that can be checked on their own, so that a check's memory is bounded.

A part keeps the first and last few indices of each axis that the op's `OpSpec` names.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping

import torch
from torch import Tensor

from devicesafe._dispatch.call import Call, tensors_in
from devicesafe._ops import spec_of
from devicesafe._ops.spec import Cut, Key, Shapes
from devicesafe._placement import CPU, host_copy

MAX_PART_BYTES = 192 << 20  # by the estimate below
# Bytes for each element: copies, float64, perturbed runs and the temporaries of the tolerance.
_BYTES_PER_INPUT, _BYTES_PER_OUTPUT = 28, 120


@dataclasses.dataclass
class Part:
    """`keep[key][dim]` indices of each tensor. With nothing in `keep`, it is the whole call."""

    keep: dict[Key, dict[int, int]] = dataclasses.field(default_factory=dict)
    dropped: tuple[Key, ...] = ()
    changes: Mapping[str, object] = dataclasses.field(default_factory=dict)

    def inputs(self, call: Call) -> Call:
        """Copy this part of the call's arguments to the host."""
        if self.keep:
            with_tensors = {name: value for name, value in call.arguments.items() if tensors_in(value)}
            host = call.replace(**{name: self.argument(name, value) for name, value in with_tensors.items()})
            fit_arguments = spec_of(call.op).fit_arguments
            host = host if fit_arguments is None else fit_arguments(host)
        else:
            host = call.map(host_copy)
        host = host.replace(**self.changes)
        return host if call.kwargs.get("device") is None else host.replace(device=CPU)

    def argument(self, name: str, value: object) -> object:
        if isinstance(value, (list, tuple)):
            return [self._copy((name, index), item) for index, item in enumerate(value)]
        return self._copy(name, value)

    def outputs(self, call: Call, returned: object) -> list[object]:
        """Copy this part of what the call produced to the host, with None for outputs that it says nothing about."""
        keyed = keyed_outputs(call, returned)
        return [None if key in self.dropped else self._copy(key, item) for key, item in keyed]

    def _copy(self, key: Key, value: object) -> object:
        return _ends(value, self.keep.get(key, {})) if isinstance(value, Tensor) else value


def _ends(tensor: Tensor, keep: dict[int, int]) -> Tensor:
    for dim, count in keep.items():
        size = tensor.shape[dim]
        if size > count:
            rest = {other: number for other, number in keep.items() if other != dim}
            first = tensor.detach().narrow(dim, 0, count - count // 2)
            last = tensor.detach().narrow(dim, size - count // 2, count // 2)
            return torch.cat([_ends(first, rest), _ends(last, rest)], dim)
    return host_copy(tensor)


def _keyed_arguments(call: Call) -> dict[Key, Tensor]:
    found: dict[Key, Tensor] = {}
    for name, value in call.arguments.items():
        if isinstance(value, Tensor):
            found[name] = value
        elif isinstance(value, (list, tuple)):
            found.update({(name, index): item for index, item in enumerate(value) if isinstance(item, Tensor)})
    return found


def keyed_outputs(call: Call, returned: object) -> list[tuple[Key, object]]:
    """Pair each output with its key: its name if it is an argument that was written to, and else its position."""
    written = set(map(id, call.written))
    names = {id(tensor): key for key, tensor in _keyed_arguments(call).items() if id(tensor) in written}
    return [(names.get(id(item), position), item) for position, item in enumerate(call.outputs(returned))]


def plan(call: Call, returned: object = None) -> list[Part]:
    """Return the parts to check: one whole Part if the call is small, and none if it cannot be made small.

    `returned` is None before an in-place call, whose outputs are its arguments.
    """
    spec = spec_of(call.op)
    shapes = {key: tuple(tensor.shape) for key, tensor in _keyed_arguments(call).items()}
    outputs = []
    for position, (key, item) in enumerate(keyed_outputs(call, returned)):
        if isinstance(item, Tensor):
            shapes[key] = tuple(item.shape)
            if spec.values is None or position < spec.values:
                outputs.append(key)
    if _fits(Part(), call, shapes, outputs):
        return [Part()]
    cuts = [] if spec.cuts is None else spec.cuts(call, shapes)
    cuts = [cut for cut in cuts if not cut.dropped or any(key not in cut.dropped for key in outputs)]
    parts = [_shrink(cut, call, shapes, outputs) for cut in cuts]
    return [part for part in parts if _fits(part, call, shapes, outputs)]


def _shrink(cut: Cut, call: Call, shapes: Shapes, outputs: list[Key]) -> Part:
    """Halve the longest axes until the part fits, or nothing is left to halve."""
    part = Part({}, cut.dropped, cut.changes)
    axes = [{key: dim % len(shapes[key]) for key, dim in axis.items() if shapes.get(key)} for axis in cut.axes]
    lengths = [max((shapes[key][dim] for key, dim in axis.items()), default=1) for axis in axes]
    while not _fits(part, call, shapes, outputs) and (longest := max(lengths, default=1)) > 1:
        for index, axis in enumerate(axes):
            if lengths[index] > longest // 2:
                lengths[index] = (lengths[index] + 1) // 2
                for key, dim in axis.items():
                    part.keep.setdefault(key, {})[dim] = lengths[index]
    return part


def _fits(part: Part, call: Call, shapes: Shapes, outputs: list[Key]) -> bool:
    kept = {
        key: tuple(min(size, part.keep.get(key, {}).get(dim, size)) for dim, size in enumerate(shape))
        for key, shape in shapes.items()
    }
    scratch_bytes = spec_of(call.op).scratch_bytes
    total = 0 if scratch_bytes is None else scratch_bytes(call, kept)
    for key, shape in kept.items():
        if key not in part.dropped:
            total += math.prod(shape) * (_BYTES_PER_OUTPUT if key in outputs else _BYTES_PER_INPUT)
    return total <= MAX_PART_BYTES
