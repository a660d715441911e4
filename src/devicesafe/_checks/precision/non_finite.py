"""Finding the first op that overflows or makes a NaN.

Infinities are often by design, as in masks. So each is followed from the op that made it, and that op is named once
harm is done: to the loss, a weight, or a single number. An overflow of float16 in the forward pass is told even if
the loss stays finite, unless it is a mask or a saturating op absorbs it.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable, Iterable
from typing import Literal

import torch
from torch import Tensor

from devicesafe._checks.precision import by_design
from devicesafe._checks.precision.causes import Cause, Roundings
from devicesafe._checks.precision.overflows import Overflows
from devicesafe._checks.precision.shared import Emit, warning
from devicesafe._core.dispatch.call import Call, leaves, tensors_in
from devicesafe._core.dispatch.call_site import CallSite
from devicesafe._core.events import Code, Event
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.op_specs import spec_of
from devicesafe._core.placement import HALVES, Memory, memory_of
from devicesafe._core.text import dtype_name

NonFiniteKind = Literal["NaN", "inf", "-inf"]

# Code that calls one of these on a NaN expects it.
_EXPECTING_NAN = frozenset(
    f"aten::{name}" for name in ["nan_to_num", "nan_to_num_", "isnan", "isfinite", "eq", "ne", "where"]
)
# Ops whose other results are saved state, beside those whose `OpSpec` says so, and the arguments that take such state.
_ONE_VALUE = frozenset(
    {
        *(f"aten::_{kind}_attention_forward" for kind in ("efficient", "flash", "cudnn")),
        *("aten::_ctc_loss", "aten::log_sigmoid_forward"),
    }
)
_SAVED_STATE = ("logsumexp", "log_alpha", "buffer", "reserve", "reserveSpace", "workspace")


def nonfinite_kind(tensor: Tensor) -> NonFiniteKind | None:
    """Return the worst kind of value in the tensor. That waits for the device."""
    tensor = tensor.detach()
    if math.isfinite(tensor.sum()):
        return None
    if tensor.isnan().any():
        return "NaN"
    if (tensor == math.inf).any():
        return "inf"
    return "-inf" if (tensor == -math.inf).any() else None


@dataclasses.dataclass(frozen=True)
class _Origin:
    order: int
    op: str
    site: CallSite
    subject: str
    made: NonFiniteKind
    dtype: torch.dtype  # the narrowest among the op's tensors
    largest_input: float
    was_masked: bool  # its inputs held infinities that are by design
    is_mask: bool
    cause: Cause
    uses_16_bits: bool  # whether the run does

    def explain(self, harm: str) -> Event:
        what = "makes NaN" if self.made == "NaN" else "gives infinity"
        line = f" at {self.site.line}" if self.site.line and self.site.phase != "optimizer" else ""
        phase = {"forward": "", "backward": " in the backward pass", "optimizer": " in the optimizer's step"}
        inputs = f"from finite inputs of up to {self.largest_input:.5g}" if self.largest_input else "from zeros"
        inputs = "from infinite inputs" if self.was_masked else inputs
        dtype = f" in {dtype_name(self.dtype)}," if self.cause == "its dtype" else ""
        message = (
            f"{self.op}{phase[self.site.phase]}{line} is the first op that {what},{dtype} {inputs}. {harm} "
            f"{self._cure()}"
        )
        return warning(Code.MADE_NAN if self.made == "NaN" else Code.OVERFLOW, self.subject, message, self.op)

    def _cure(self) -> str:
        if self.was_masked:
            return "Look for a row that is masked whole."
        if not self.uses_16_bits:
            return "Lower the learning rate, or guard the op against such inputs."
        if self.cause == "the program":
            return "float32 would give the same, so 16 bits are not the cause. Guard the op against such inputs."
        if self.cause == "its inputs":
            return (
                "float32 gives the same from these inputs. If rounding made them so, as when 0.999 becomes 1, compute "
                "them in float32. Otherwise clamp them."
            )
        if self.dtype == torch.float16 and self.site.phase == "optimizer":
            return (
                "In float16 an eps of 1e-8, and the square of a small gradient, are zero. Keep the weights in float32 "
                "with mixed precision, or use bfloat16, or an eps of 1e-4."
            )
        if self.dtype == torch.float16:
            return "float16 holds only 6e-8 to 65,504. Use bfloat16, or run that part in float32."
        if self.dtype == torch.bfloat16:
            return "bfloat16 keeps under 3 digits, so 0.999 is 1. Run that part in float32, or clamp its inputs."
        return "Its inputs may have been rounded to 16 bits earlier. Compute them in float32, or clamp them."


class NonFinite:
    """Follows non-finite values through consecutive watched steps."""

    def __init__(self, emit: Emit) -> None:
        self._emit = emit
        self._origins: dict[Memory, _Origin | None] = {}  # None where it is by design, or was not seen
        self._made = 0
        self._overflows = Overflows(emit)
        self._roundings = Roundings()
        self._nan_number: tuple[_Origin, str] | None = None  # to tell of when the step ends, unless it is dealt with
        self.uses_16_bits = False  # as far as has been seen
        self.has_warned = False  # of harm; what follows from it is not told again

    def forget(self) -> None:
        self._origins.clear()

    def begin_step(self) -> None:
        self._roundings = Roundings()

    def forget_memory(self, tensor: Tensor) -> None:
        self._origins.pop(memory_of(tensor), None)
        self._overflows.forget_memory(tensor)

    def note(self, call: Call, outputs: list[Tensor], site: CallSite, name: Callable[[Call], str]) -> None:
        """Look at what an op has just produced."""
        if self.has_warned:
            return
        if site.phase == "forward":
            self._overflows.note(call, outputs)
        written = {memory_of(tensor) for tensor in call.written if can_be_read(tensor)}
        overwritten = written - set(self._origins)  # these were finite, and can no longer show it
        for position, output in enumerate(outputs):
            memory, made = memory_of(output), nonfinite_kind(output)
            if made is None:
                is_whole = output.untyped_storage().nbytes() == output.numel() * output.element_size()
                if is_whole or memory not in written:
                    self._origins.pop(memory, None)
                continue
            part = _part_for(call, output)
            is_new, origin = self._trace(part, made, overwritten)
            if is_new and not (made == "inf" and by_design.is_scaling_the_loss(part)):
                origin = self._new_origin(part, output, made, site, name(part))
                is_overflow = made == "inf" and output.dtype == torch.float16 and position == 0
                is_meant = origin.was_masked or origin.is_mask or by_design.is_unbounded(part)
                if is_overflow and site.phase == "forward" and not is_meant:
                    self._overflows.add(output, origin.explain("What is computed from it is wrong."))
            self._origins[memory] = origin
            if origin is not None and made == "NaN" and output.dim() == 0:
                is_from_16_bits = origin.dtype in HALVES and origin.cause != "the program"
                if origin.site.phase == site.phase == "forward" and is_from_16_bits:
                    where = "Its result" if is_new else f"A number computed from it at {site.line}"
                    self._nan_number = self._nan_number or (origin, f"{where} is NaN.")
        if site.phase == "forward" and self.uses_16_bits:
            self._roundings.note(call, outputs)

    def note_use(self, call: Call) -> None:
        if self._nan_number is not None and call.name in _EXPECTING_NAN:
            origins = (self._origins.get(memory_of(each)) for each in call.tensors if can_be_read(each))
            if any(origin is self._nan_number[0] for origin in origins):
                self._nan_number = None

    def flush_warnings(self) -> None:
        """Tell of overflows that are left, and of a single number that is left NaN, such as a validation loss."""
        self._overflows.flush_warnings()
        found, self._nan_number = self._nan_number, None
        if found is not None:
            self._tell(*found)

    def _trace(self, call: Call, made: NonFiniteKind, overwritten: set[Memory]) -> tuple[bool, _Origin | None]:
        """Return whether this call is to blame for its result, and if it is not, the op that is."""
        scalars = [value for value in leaves((call.args, list(call.kwargs.values()))) if isinstance(value, float)]
        is_meant = not all(map(math.isfinite, scalars)) or any(tensor.numel() == 0 for tensor in call.tensors)
        inputs = [each for each in _values_read_by(call) if memory_of(each) not in overwritten]
        bad = [(each, kind) for each in inputs if (kind := nonfinite_kind(each)) is not None]
        origins = [self._origins.setdefault(memory_of(each), None) for each, _ in bad]
        if known := [origin for origin in origins if origin is not None]:
            return False, min(known, key=lambda origin: (origin.made == "-inf" or origin.is_mask, origin.order))
        if is_meant:
            return False, None
        is_from_mask = made == "NaN" and all(kind == "-inf" for _, kind in bad)
        return not bad or is_from_mask, None

    def _new_origin(self, call: Call, output: Tensor, made: NonFiniteKind, site: CallSite, subject: str) -> _Origin:
        inputs = [each.detach() for each in _values_read_by(call) if memory_of(each) != memory_of(output)]
        sizes = [float(each.abs().max()) for each in inputs]
        dtype = min((each.dtype for each in (output, *inputs)), key=lambda dtype: dtype.itemsize)
        self._made += 1
        largest, was_masked = max(filter(math.isfinite, sizes), default=0.0), math.inf in sizes
        is_mask = made != "NaN" and by_design.makes_a_mask(call)
        cause: Cause = "its dtype"
        if site.phase == "forward" and not was_masked and self.uses_16_bits:
            cause = self._roundings.cause_of(call)
        facts = (made, dtype, largest, was_masked, is_mask, cause, self.uses_16_bits)
        return _Origin(self._made, call.name, site, subject, *facts)

    def blame(self, tensors: Iterable[Tensor], harm: str) -> bool:
        """Name the op at fault if one of these, which must stay finite, is not. Return whether it was named."""
        if self.has_warned or not self._origins:
            return False
        found = [(self._origins.get(memory_of(each)), each) for each in tensors if can_be_read(each)]
        origins = [origin for origin, each in found if origin is not None and nonfinite_kind(each) is not None]
        if origins:
            self._tell(min(origins, key=lambda origin: origin.order), harm)
        return bool(origins)

    def _tell(self, origin: _Origin, harm: str) -> None:
        if not self.has_warned:
            self.has_warned = True
            self._emit(origin.explain(harm))


def values_among(call: Call, result: object) -> list[Tensor]:
    """Return an op's outputs without the state that it saves for its backward, which may hold anything.

    CUDA's memory-efficient attention pads its logsumexp with infinity, and cuDNN leaves parts of its reserve unwritten.
    """
    count = 1 if call.name in _ONE_VALUE else spec_of(call.op).values
    if count is not None and isinstance(result, tuple):
        result = result[:count]
    return list(filter(can_be_read, tensors_in(call.outputs(result))))


def _values_read_by(call: Call) -> list[Tensor]:
    state = {id(each) for each in tensors_in([call[name] for name in _SAVED_STATE])}
    return [each for each in call.tensors if id(each) not in state and can_be_read(each)]


def _part_for(call: Call, output: Tensor) -> Call:
    """Return the call on one entry of its lists, if it is a foreach op or a fused optimizer that wrote `output`."""
    lists = [value for value in call.args if isinstance(value, list)]
    if not call.name.startswith(("aten::_foreach_", "aten::_fused_")) or not lists:
        return call
    index = next((i for each in lists for i, item in enumerate(each) if item is output), None)
    if index is None:
        return call
    args = tuple(value[index : index + 1] if isinstance(value, list) else value for value in call.args)
    return Call(call.op, args, call.kwargs)
