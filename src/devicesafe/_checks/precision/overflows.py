"""Holding back the warning about a float16 overflow until it is clear that it does harm.

GPT-2's GELU cubes its input, which overflows above 40. But that only goes into a tanh, which gives 1 either way.
"""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from devicesafe._checks.precision.shared import Emit
from devicesafe._core.dispatch.call import Call
from devicesafe._core.events import Event
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.placement import Memory, memory_of

_SATURATING = ("tanh", "sigmoid", "erf", "hardsigmoid", "hardtanh", "clamp")
_FAR_OUT = 20  # from here on, such a curve gives in float16 what it gives for infinity


@dataclasses.dataclass(eq=False)
class _Overflow:
    event: Event
    is_absorbed: bool = False  # a saturating op has read it


class Overflows:
    """Follows each overflow through sums and products, with the least size that its true values can have."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._untold: list[_Overflow] = []
        self._held: dict[Memory, tuple[_Overflow, float]] = {}

    def add(self, output: Tensor, event: Event) -> None:
        overflow = _Overflow(event)
        self._untold.append(overflow)
        self._held[memory_of(output)] = overflow, torch.finfo(torch.float16).max

    def forget_memory(self, tensor: Tensor) -> None:
        self._held.pop(memory_of(tensor), None)

    def note(self, call: Call, outputs: list[Tensor]) -> None:
        """Look at an op of the forward pass, and tell of an overflow that it reads unless that is still harmless."""
        if not self._held:
            return
        read = [(each, *self._held[memory_of(each)]) for each in call.tensors if self._holds_one(call, each)]
        for output in outputs:
            self.forget_memory(output)
        name = call.name.removeprefix("aten::").removesuffix("_")
        for tensor, overflow, least in read:
            if name in _SATURATING and outputs and least > _sizes(outputs[0])[1]:
                overflow.is_absorbed = True
            elif len(read) == len(outputs) == 1 and (left := _least_after(name, call, tensor, least)) >= _FAR_OUT:
                self._held[memory_of(outputs[0])] = overflow, left
            elif overflow in self._untold:
                self._untold.remove(overflow)
                self._emit(overflow.event)

    def _holds_one(self, call: Call, tensor: Tensor) -> bool:
        """A view of the finite part holds none. One that the op has overwritten can no longer show it."""
        if not can_be_read(tensor) or memory_of(tensor) not in self._held:
            return False
        return any(tensor is each for each in call.written) or not bool(tensor.isfinite().all())

    def flush_warnings(self) -> None:
        """Tell of the overflows that no op has made harmless, at the end of a step."""
        untold, self._untold, self._held = self._untold, [], {}
        for overflow in untold:
            if not overflow.is_absorbed:
                self._emit(overflow.event)


def _least_after(name: str, call: Call, overflowed: Tensor, least: float) -> float:
    """Return the least size of the true values where the op's result is infinite, or 0 if that is not known."""
    if name in ("neg", "clone", "_to_copy"):
        return least
    if name not in ("add", "sub", "mul", "div") or call["alpha"] not in (None, 1):
        return 0.0
    is_first = call.args[0] is overflowed
    smallest, largest = _sizes(call.args[1 if is_first else 0])
    if name == "mul":
        return least * smallest
    if name == "div":
        return least / largest if is_first and largest else 0.0
    return least - largest


def _sizes(value: Tensor | float) -> tuple[float, float]:
    if not isinstance(value, Tensor):
        return abs(value), abs(value)
    sizes = value.detach().float().abs().nan_to_num(torch.inf, torch.inf)
    return float(sizes.min()), float(sizes.max())
