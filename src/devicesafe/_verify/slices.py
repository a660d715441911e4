"""Cutting a large call down to parts that can be checked on their own, so that a check's memory is bounded.

An *axis* is a dimension along which an op's results depend only on the same indices of its inputs: the batch of a
convolution, the rows of a matmul. A part keeps the first and last few indices of each axis.
"""

from __future__ import annotations

import dataclasses
import math
from typing import Any

import torch
from torch import Tensor

from devicesafe._dispatch import references
from devicesafe._dispatch.call import Call, leaves
from devicesafe._placement import CPU
from devicesafe._verify import judge

MAX_BYTES = 192 << 20  # for one part, by the estimate below
_PER_INPUT, _PER_RESULT = 28, 120  # bytes an element: copies, float64, shaken runs and the verdict's temporaries

Key = Any  # an argument's name, (name, index) for one in a list, or a result's position
Axis = dict[Key, int]


@dataclasses.dataclass
class Part:
    """`keep[key][dim]` indices of each tensor, with `changes` to the other arguments."""

    keep: dict[Key, dict[int, int]] = dataclasses.field(default_factory=dict)
    changes: dict[str, Any] = dataclasses.field(default_factory=dict)
    dropped: tuple[int, ...] = ()  # results that this part does not check

    def inputs(self, call: Call) -> Call:
        """Host copies of the call's arguments."""
        if not self.keep:
            host = call.map(lambda tensor: _cut(tensor, {}))
        else:
            cut = {name: self.argument(name, value) for name, value in call.arguments.items()}
            host = call.replace(**{name: value for name, value in cut.items() if value is not call[name]})
        changes = {**self.changes, "device": CPU} if call.kwargs.get("device") is not None else self.changes
        if call["bias_sizes"] and self.keep:
            changes = {**changes, "bias_sizes": [host["grad_output"].shape[1]]}
        return host.replace(**changes)

    def results(self, call: Call, returned: Any) -> list[Any]:
        """Host copies of what the call produced, in the order of `judge.results`."""
        owners = {id(tensor): key for key, tensor in _keyed(call).items()}
        written = set(map(id, call.written))
        return [
            None
            if position in self.dropped
            else _cut(item, self.keep.get(owners[id(item)] if id(item) in written else position, {}))
            if isinstance(item, Tensor)
            else item
            for position, item in enumerate(judge.results(call, returned))
        ]

    def argument(self, name: Key, value: Any) -> Any:
        if isinstance(value, (list, tuple)) and any(isinstance(item, Tensor) for item in value):
            return [self.argument((name, i), item) for i, item in enumerate(value)]
        return _cut(value, self.keep.get(name, {})) if isinstance(value, Tensor) else value


def _cut(tensor: Tensor, keep: dict[int, int]) -> Tensor:
    tensor = tensor.detach()
    for dim, count in keep.items():
        if tensor.dim() > dim and (size := tensor.shape[dim]) > count:
            rest = {other: n for other, n in keep.items() if other != dim}
            ends = (tensor.narrow(dim, 0, count - count // 2), tensor.narrow(dim, size - count // 2, count // 2))
            return torch.cat([_cut(end, rest) for end in ends], dim)
    return tensor.to(CPU, copy=True)


def _keyed(call: Call) -> dict[Key, Tensor]:
    found: dict[Key, Tensor] = {}
    for name, value in call.arguments.items():
        items = {(name, i): item for i, item in enumerate(value)} if isinstance(value, (list, tuple)) else {name: value}
        found.update({key: item for key, item in items.items() if isinstance(item, Tensor)})
    return found


def plan(call: Call, results: list[Any] | None) -> list[Part]:
    """The parts to check: one uncut Part if the call is small, and none if it cannot be made small.

    `results` are the call's results, or None before an in-place call, whose results are its arguments.
    """
    shapes = {key: tuple(tensor.shape) for key, tensor in _keyed(call).items()}
    written = set(map(id, call.written))
    outputs = [key for key, tensor in _keyed(call).items() if id(tensor) in written]
    for position, item in enumerate(results or ()):
        is_state = call.name in references.OWN and position and not call.name.endswith(("backward", "_reduce"))
        if isinstance(item, Tensor) and id(item) not in written:
            shapes[position] = tuple(item.shape)
            outputs += [position] * (not is_state)

    def fits(part: Part) -> bool:
        cut = {key: [min(n, part.keep.get(key, {}).get(d, n)) for d, n in enumerate(s)] for key, s in shapes.items()}
        sizes = {key: math.prod(shape) for key, shape in cut.items() if key not in part.dropped}
        total = sum(size * (_PER_RESULT if key in outputs else _PER_INPUT) for key, size in sizes.items())
        return total + _scratch(call, cut) <= MAX_BYTES

    if fits(Part()):
        return [Part()]
    parts = []
    for part, axes in _ways(call, shapes):
        axes = [{key: d % len(shapes[key]) for key, d in axis.items() if shapes.get(key)} for axis in axes]
        lengths = [max((shapes[key][dim] for key, dim in axis.items()), default=1) for axis in axes]
        while not fits(part) and (longest := max(lengths, default=1)) > 1:
            for i in [i for i, length in enumerate(lengths) if length > longest // 2]:
                lengths[i] = (lengths[i] + 1) // 2
                for key, dim in axes[i].items():
                    part.keep.setdefault(key, {})[dim] = lengths[i]
        parts += [part] * fits(part)
    return parts


def _scratch(call: Call, shapes: dict[Key, list[int]]) -> int:
    """Bytes that the reference needs besides its inputs and results."""
    if "query" in shapes and "key" in shapes:
        return 56 * math.prod(shapes["query"][:-1]) * shapes["key"][-2]
    if call.name.startswith("aten::convolution"):
        image = shapes["input"] if call["transposed"] else shapes.get("grad_output") or shapes.get(0, [0])
        return 8 * image[0] * math.prod(image[2:]) * math.prod(shapes["weight"][1:])  # the unfolded input
    if "lstm" in call.name or "rnn" in call.name:
        gates = max((shape[0] for key, shape in shapes.items() if len(shape) == 2 and key != "input"), default=1)
        return 80 * math.prod(shapes.get("input", [1])[:-1]) * gates * (call["num_layers"] or 1)
    return 0


_ELEMENTWISE = ("_to_copy", "copy", "clone", "fill", "zero", "native_dropout", "bernoulli", "masked_fill", "where")
_PAIRS = {"mm": ("self", "mat2"), "bmm": ("self", "mat2"), "addmm": ("mat1", "mat2"), "baddbmm": ("batch1", "batch2")}
_ALONG_A_DIM = ("softmax", "sum", "mean", "amax", "amin", "argmax", "argmin", "sort", "topk", "max", "min", "cat")
_STATISTICS = ("weight", "bias", "running_mean", "running_var", "save_mean", "save_invstd", "save_var")


def _ways(call: Call, shapes: dict[Key, tuple[int, ...]]) -> list[tuple[Part, list[Axis]]]:
    """Each way to check some of the call's results, with the axes along which it may be cut."""
    name = call.name.removeprefix("aten::").removesuffix("_")
    rank = max(map(len, shapes.values()), default=0)
    whole = [key for key, shape in shapes.items() if len(shape) == rank]

    def aligned(dim: int, keys: Any = shapes) -> Axis:
        return {key: dim for key in keys if len(shapes.get(key, ())) >= -dim}

    def only(*wanted: int) -> Part:
        mask = [want and i in wanted for i, want in enumerate(call["output_mask"])]
        return Part(changes={"output_mask": mask}, dropped=tuple(i for i in range(3) if i not in wanted))

    if name.startswith(("_foreach_", "_fused_adam", "_fused_sgd", "_amp_foreach")) and "norm" not in name:
        groups: dict[Any, list[Key]] = {}
        for key in shapes:
            groups.setdefault(key[1] if isinstance(key, tuple) else key, []).append(key)
        return [(Part(), [aligned(-d, keys) for keys in groups.values() for d in range(1, rank + 1)])]
    if call.info.is_pointwise or name in _ELEMENTWISE or name.endswith("_like"):
        return [(Part(), [aligned(-d) for d in range(1, rank + 1)])]
    if name in _PAIRS:
        left, right = _PAIRS[name]
        shared = [0, "out"] + ["self"] * (left != "self")
        return [(Part(), [aligned(-2, [left, *shared]), aligned(-1, [right, *shared]), aligned(-3)])]
    if name == "linear":
        rows = [aligned(-d, ["input", 0]) for d in range(2, rank + 1)]
        return [(Part(), [*rows, {"weight": 0, "bias": 0, 0: -1}])]
    if name == "linear_backward":
        rows = [aligned(-d, ["self", "grad_output", 0]) for d in range(2, rank + 1)]
        features = {"self": -1, "weight": 1, 0: -1, 1: 1}
        return [(only(0), [*rows, features]), (only(1, 2), [features, {"grad_output": -1, "weight": 0, 1: 0, 2: 0}])]
    if name.startswith("convolution"):
        is_plain = call["groups"] == 1 and not call["transposed"]
        if name == "convolution":
            return [(Part(), [{"input": 0, 0: 0}] + [{"weight": 0, "bias": 0, 0: 1}] * is_plain)]
        sources: Axis = {"input": 1, "weight": 1, 0: 1, 1: 1}
        by_sample = (only(0), [{"input": 0, "grad_output": 0, 0: 0}] + [sources] * is_plain)
        return [by_sample] + [(only(1, 2), [sources, {"grad_output": 1, "weight": 0, 1: 0, 2: 0}])] * is_plain
    if "batch_norm" in name and rank > 1:
        vectors = [key for key, shape in shapes.items() if len(shape) == 1 and (key in _STATISTICS or key in (1, 2))]
        return [(Part(), [dict.fromkeys(whole, 1) | dict.fromkeys(vectors, 0)])]
    if name.startswith("native_layer_norm"):
        outer = [dict.fromkeys(whole, d) for d in range(rank - len(call["normalized_shape"]))]
        return [(only(0) if name.endswith("backward") else Part(), outer)] if outer else []
    if "query" in shapes and rank == 4:
        heads = [aligned(-3, [k for k in shapes if k in whole or k in ("attn_mask", "attn_bias")])]
        return [(Part(), [aligned(-4)] + heads * (shapes["query"][1] == shapes["key"][1]))]
    if "pool" in name or (name.startswith("upsample") and not name.endswith("backward")):
        return [(Part(), [dict.fromkeys(whole, 0), dict.fromkeys(whole, 1)])] if rank >= 4 else []
    if name in ("embedding", "embedding_dense_backward"):
        return [(Part(), [{"weight": 1, "grad_output": -1, 0: -1}])]
    if any(word in name.split("_") for word in _ALONG_A_DIM) or name == "cumsum":
        along = {dim % rank for dim in leaves(call["dim"]) if dim is not None}
        free = [dim for dim in range(rank) if dim not in along] if along else []
        reduced = [key for key in shapes if isinstance(key, int) and key not in whole]
        return [(Part(), [dict.fromkeys(whole, d) | dict.fromkeys(reduced, i) for i, d in enumerate(free)])]
    return []
