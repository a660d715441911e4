"""Host copies of a call's inputs: to judge its outputs by, to see what it overwrote, and to take the call back."""

from __future__ import annotations

import dataclasses

import torch
from torch import Tensor

from devicesafe._compat import devices
from devicesafe._compat.arithmetic import Reduced
from devicesafe._dispatch.call import Call, size_in_bytes, tensors_in
from devicesafe._events import Code
from devicesafe._placement import host_copy, store
from devicesafe._verify import judge, slices
from devicesafe._verify.verdict import Verdict, unchecked, worst, wrong

MAX_BACKUP_BYTES = 128 << 20
# Kernels may write to these, whatever their schemas say.
_SCRATCH = ("running_mean", "running_var", "reserve", "reserveSpace", "workspace", "dropout_state", "noise")
_TOO_LARGE = unchecked(Code.OP_TOO_LARGE, "it is too large for the audit's memory cap, and cannot be checked in part")


class Snapshot:
    """Make one before the call runs, and ask it to `judge` afterwards.

    With `keep_backup`, `undo` works for larger calls. One that is given `copies` of all the inputs may be made later.
    """

    def __init__(self, call: Call, keep_backup: bool = False, copies: Call | None = None) -> None:
        self.call = call
        self.parts: list[slices.Part] = []
        self.inputs: list[Call] = []  # one for each part
        # The size of a result is not known yet. Large inputs can wait for it, unless they are about to be overwritten.
        if copies is not None:
            self.parts, self.inputs = [slices.Part()], [copies]
        elif call.written or size_in_bytes(call.tensors) < slices.MAX_PART_BYTES // 8:
            parts = slices.plan(call)
            if call.schema.written or parts == [slices.Part()]:
                self.parts, self.inputs = parts, [part.inputs(call) for part in parts]
        self._backup: list[Tensor] | None = None
        if keep_backup and not self.is_whole and size_in_bytes(call.written) <= MAX_BACKUP_BYTES:
            self._backup = [host_copy(tensor) for tensor in call.written]
        statistics = [name for name in _SCRATCH if any(call[name] is tensor for tensor in call.written)]
        self._statistics = {name: host_copy((copies or call)[name]) for name in statistics if call[name].dim() == 1}
        self._whole_inputs = self.inputs[0] if self.is_whole else None

    @property
    def is_whole(self) -> bool:
        return self.parts == [slices.Part()]

    @property
    def first_inputs(self) -> Call | None:
        return self.inputs[0] if self.inputs else None

    def judge(self, returned: object, reduced: Reduced | None) -> Verdict:
        call = self.call
        is_in_place = bool(call.schema.written) and not call.schema.outs and not self._statistics
        if not is_in_place and (parts := slices.plan(call, returned)) != self.parts:
            self.parts = parts
            self.inputs = [part.inputs(call.replace(**self._statistics)) for part in parts]
        else:
            for part, inputs in zip(self.parts, self.inputs, strict=True):
                if name := _overwritten_argument(call, inputs, part):
                    return wrong(f"it changed its argument {name!r}, which it should only read")
        if not self.parts:
            return _TOO_LARGE
        ran_on_cpu = call.device.type == "cpu"
        verdict = worst(
            [
                judge.judge(inputs, part.outputs(call, returned), reduced=reduced, ran_on_cpu=ran_on_cpu)
                for part, inputs in zip(self.parts, self.inputs, strict=True)
            ]
        )
        made = [key for key, item in slices.keyed_outputs(call, returned) if isinstance(item, Tensor)]
        if any(all(key in part.dropped for part in self.parts) for key in made):
            return dataclasses.replace(verdict, gaps=(*verdict.gaps, *_TOO_LARGE.gaps))
        return verdict

    def undo(self) -> bool:
        """Put the call's arguments back as they were, so that it can be run another way. Return whether that worked."""
        call = self.call
        if self._whole_inputs is not None:
            written = set(map(id, call.written))
            pairs = zip(call.tensors, self._whole_inputs.tensors, strict=True)
            changed = [(now, old) for now, old in pairs if id(now) in written or not _is_same(host_copy(now), old)]
        elif self._backup is not None:
            changed = list(zip(call.written, self._backup, strict=True))
        else:
            return not call.written
        with torch.no_grad():
            for tensor, old in changed:
                if tensor.shape == old.shape:
                    _overwrite(tensor, old)
        return True


def _overwrite(tensor: Tensor, old: Tensor) -> None:
    if 0 not in tensor.stride():
        return store(tensor, old)
    # An expanded tensor takes no write, so write to the one row that it repeats.
    index = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
    return store(tensor.detach()[index], old[index])


def _is_same(now: Tensor, before: Tensor) -> bool:
    if now.shape != before.shape:
        return False
    return bool(((now == before) | (before != before)).all())  # NaN is unequal to itself


def _overwritten_argument(call: Call, before: Call, part: slices.Part) -> str | None:
    """Return the name of an argument that the op changed and should not have."""
    if call.device.type in devices.LAZY:
        return None  # a kernel there may reuse an argument that the functionalised graph has no further use for
    if call.written and call.device.type not in devices.WITH_STORAGE:
        return None  # there is no telling which arguments share memory with the written ones
    written = set(map(devices.address, call.written))
    for name, value in call.arguments.items():
        tensors = tensors_in(value)
        if tensors and name not in _SCRATCH and written.isdisjoint(map(devices.address, tensors)):
            pairs = zip(tensors_in(part.argument(name, value)), tensors_in(before[name]), strict=True)
            if not all(_is_same(now, old) for now, old in pairs):
                return name
    return None
