"""Telling whether 16 bits are to blame for a value that is not finite, or float32 would give it too."""

from __future__ import annotations

from collections.abc import Callable
from typing import Literal

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from devicesafe._core.compat import arithmetic
from devicesafe._core.dispatch import copies
from devicesafe._core.dispatch.call import Call, tensors_in
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.op_specs import spec_of
from devicesafe._core.placement import HALVES, host_copy

# The op is finite in float32; or it is not, on inputs that rounding may have made; or it is not, whatever rounding did.
Cause = Literal["its dtype", "its inputs", "the program"]

MAX_ELEMENTS = 1 << 20  # of a call that is run again on the CPU
_LARGEST_COUNT = 256  # bfloat16 holds every whole number up to this


class Roundings:
    """Follows which tensors of one step's forward pass may differ from what a float32 run would hold."""

    def __init__(self) -> None:
        self._rounded: set[StorageWeakRef] = set()

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        inputs = list(filter(can_be_read, call.tensors))
        if spec_of(call.op).makes_constants or self._multiplies_by_zero(call):
            return
        is_rounded = any(_storage(each) in self._rounded for each in inputs)
        if is_rounded or (
            any(each.dtype in HALVES for each in (*inputs, *outputs)) and not _are_counts(inputs + outputs)
        ):
            self._rounded.update(map(_storage, outputs))

    def _multiplies_by_zero(self, call: Call) -> bool:
        if call.name != "aten::mul":
            return False
        exact = (each for each in call.args if not (can_be_read(each) and _storage(each) in self._rounded))
        return any(not (each.any() if isinstance(each, Tensor) else each) for each in exact)

    def _is_rounded(self, tensor: Tensor) -> bool:
        if not can_be_read(tensor):
            return False
        return _storage(tensor) in self._rounded or (tensor.dtype in HALVES and not _are_counts([tensor]))

    def cause_of(self, call: Call) -> Cause:
        """Run a call that gave NaN or infinity again on the CPU in float32, on its own inputs and on others."""
        is_large = sum(each.numel() for each in call.tensors) > MAX_ELEMENTS
        if is_large or call.is_random or spec_of(call.op).reference is not None:
            return "its dtype"
        overwritten = set(map(id, call.written))
        if not overwritten and _is_finite_in_float32(call, host_copy):
            return "its dtype"
        unknown = overwritten | {id(each) for each in call.tensors if self._is_rounded(each)}
        for low, high in ((0.25, 0.75), (2, 3)):

            def other_values(tensor: Tensor, low: float = low, high: float = high) -> Tensor:
                if id(tensor) not in unknown:
                    return host_copy(tensor)
                return torch.linspace(low, high, tensor.numel(), dtype=torch.float32, device="cpu").view(tensor.shape)

            if _is_finite_in_float32(call, other_values):
                return "its dtype" if overwritten else "its inputs"
        return "the program"


def _storage(tensor: Tensor) -> StorageWeakRef:
    return StorageWeakRef(tensor.untyped_storage())


def _are_counts(tensors: list[Tensor]) -> bool:
    """Return whether the tensors hold only small whole numbers, as masks and labels do."""
    return all(torch.equal(each, each.detach().round().clamp_(-_LARGEST_COUNT, _LARGEST_COUNT)) for each in tensors)


def _is_finite_in_float32(call: Call, to_host: Callable[[Tensor], Tensor]) -> bool:
    wide = copies.in_float32(copies.to_host(call, to_host))
    if call["dtype"] in HALVES:
        wide = wide.replace(dtype=torch.float32)
    try:
        with torch.no_grad(), arithmetic.no_autocast():
            results = tensors_in(wide.outputs(wide.run()))
    except (RuntimeError, IndexError):  # the CPU lacks the op, or refuses these values
        return True
    # Integers and Python numbers give a result in the default dtype, which may be float16.
    return not results or results[0].dtype == torch.float16 or bool(results[0].isfinite().all())
