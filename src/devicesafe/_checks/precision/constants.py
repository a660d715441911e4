"""Finding a model's constants that a cast to 16 bits spoils.

Any buffer loses digits in the cast, and few mind. Those that do are changed out of recognition, or are frequencies,
whose error grows with the position that multiplies them. The first show at the cast, and the others in a step.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from devicesafe._checks.precision.shared import Emit, warning
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.call_site import CallSite
from devicesafe._core.events import Code
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.placement import HALVES, host_copy, memory_of
from devicesafe._core.text import dtype_name

MAX_ELEMENTS = 1 << 16
MAX_ANGLE_ERROR = 0.1  # radians
_CURE = "Keep that buffer in float32, by making it again after the cast, or use mixed precision."
_COPIES = "_to_copy clone contiguous cat stack repeat repeat_interleave"
_SCALING = frozenset(f"aten::{name}" for name in f"{_COPIES} mul mul_ div mm bmm matmul outer einsum".split())
_PERIODIC = frozenset({"aten::sin", "aten::cos", "aten::sin_", "aten::cos_", "aten::polar"})


def _small_buffers(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    return ((name, each) for name, each in model.named_buffers() if can_be_read(each) and each.numel() <= MAX_ELEMENTS)


def before_cast(model: nn.Module) -> dict[str, Tensor]:
    """Copy the small buffers that a cast could round, by their paths."""
    return {name: host_copy(buffer).double() for name, buffer in _small_buffers(model) if buffer.dtype not in HALVES}


def check_cast(model: nn.Module, originals: dict[str, Tensor], emit: Emit) -> None:
    for name, buffer in _small_buffers(model):
        if buffer.dtype in HALVES and name in originals and originals[name].shape == buffer.shape:
            if harm := _harm(originals[name].reshape(-1), host_copy(buffer).double().reshape(-1)):
                emit(warning(Code.CONSTANT_SPOILED, name, f"The cast to {dtype_name(buffer.dtype)} {harm}. {_CURE}"))


def _harm(exact: Tensor, rounded: Tensor) -> str | None:
    overflows = exact.isfinite() & (rounded == torch.inf) & (exact < 1e30)  # larger ones stand for infinity anyway
    if overflows.any():
        return f"turns its value {float(exact[overflows].max()):.5g} into infinity"
    if exact.any() and not rounded.any():
        return f"turns all of it to zero, from up to {float(exact.abs().max()):.3g}"
    steps = exact.diff()
    if len(exact) < 8 or not ((steps > 0).all() or (steps < 0).all()):
        return None
    if not exact.frac().any() and len(rounded.unique()) < len(exact):
        return f"leaves {len(rounded.unique()):,} distinct values of its {len(exact):,} whole numbers"
    if exact.max() < 1 and rounded.max() == 1:
        return f"turns its value {float(exact.max()):.6g} into 1, so that 1 minus it is zero"
    return None


@dataclasses.dataclass(frozen=True)
class _Frequencies:
    name: str
    buffer: Tensor


class Angles:
    """Follows each small 16-bit buffer through products, to see if it reaches a sine or a cosine."""

    def __init__(self, model: nn.Module, originals: dict[str, Tensor], emit: Emit) -> None:
        self._originals, self._emit = originals, emit
        buffers = [(name, each) for name, each in _small_buffers(model) if each.dtype in HALVES]
        self._sources = {
            memory_of(each): _Frequencies(name, each) for name, each in buffers if each.squeeze().dim() == 1
        }
        self._has_warned = False

    def note(self, call: Call, outputs: list[Tensor], site: CallSite) -> None:
        if not self._sources or self._has_warned:
            return
        is_followed = site.phase == "forward" and call.name in _SCALING
        source = next(self._sources_in(call), (None, None))[0] if is_followed else None
        for output in outputs:
            if source is not None:
                self._sources[memory_of(output)] = source
            elif not call.written:
                self._sources.pop(memory_of(output), None)

    def before(self, call: Call, site: CallSite) -> None:
        if call.name in _PERIODIC and site.phase == "forward" and not self._has_warned:
            for source, angles in self._sources_in(call):
                self._judge(source, float(angles.detach().abs().max()), site)

    def _sources_in(self, call: Call) -> Iterator[tuple[_Frequencies, Tensor]]:
        for tensor in filter(can_be_read, call.tensors):
            if (source := self._sources.get(memory_of(tensor))) is not None:
                yield source, tensor

    def _judge(self, source: _Frequencies, largest_angle: float, site: CallSite) -> None:
        rounded, exact = host_copy(source.buffer).double(), self._originals.get(source.name)
        if exact is not None and exact.shape == rounded.shape:
            errors = (exact - rounded).abs()
        else:  # it was cast before the run, so take a rounding's mean error. Powers of two are taken to be exact
            steps = torch.finfo(source.buffer.dtype).eps * rounded.abs().log2().floor().exp2()
            errors = (steps / 4).where(rounded.abs().log2().frac() != 0, 0).nan_to_num(0)
        error = largest_angle * float(errors.max() / rounded.abs().max())
        if error > MAX_ANGLE_ERROR:
            self._has_warned = True  # each layer may have its own copy
            message = (
                f"These frequencies were rounded to {dtype_name(source.buffer.dtype)}. At {site.line} they give angles "
                f"of up to {largest_angle:,.0f}, whose sines and cosines are then off by up to about "
                f"{min(error, 2):.2g}. {_CURE}"
            )
            self._emit(warning(Code.CONSTANT_SPOILED, source.name, message))
