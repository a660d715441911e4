"""Running one call, and checking what it did: its results, what it wrote, and that it left the rest alone."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call, leaves, size_in_bytes
from devicesafe._placement import host_copy
from devicesafe._verify import judge, slices, verdict
from devicesafe._verify.verdict import Verdict

MAX_BACKUP_BYTES = 128 << 20
# Kernels may write to these, whatever their schemas say.
_SCRATCH = ("running_mean", "running_var", "reserve", "reserveSpace", "workspace", "dropout_state", "noise")
_TOO_LARGE = Verdict("unchecked", note="it is too large for the audit's memory cap, and cannot be checked in part")


class Sample:
    """Make one before the call runs, and ask it to `judge` afterwards."""

    def __init__(self, call: Call, backup: bool = False) -> None:
        self.call = call
        self.parts: list[slices.Part] | None = None
        self.before: list[Call] = []
        self._backup: list[Tensor] | None = None
        # The size of a result is not known yet. Inputs can wait for it, unless they are about to be overwritten.
        parts = slices.plan(call, None) if call.written or size_in_bytes(call.tensors) < slices.MAX_BYTES // 8 else None
        if parts is not None and (call.info.written or parts == [slices.Part()]):
            self.parts, self.before = parts, [part.inputs(call) for part in parts]
        if backup and not self.is_whole and size_in_bytes(call.written) <= MAX_BACKUP_BYTES:
            self._backup = [host_copy(tensor) for tensor in call.written]
        self._statistics = {name: call[name].to("cpu", copy=True) for name in _SCRATCH[:2] if _is_written(call, name)}

    @property
    def is_whole(self) -> bool:
        return self.parts == [slices.Part()]

    def judge(self, returned: Any, reduced: str | None) -> Verdict:
        call = self.call
        if not call.info.written or call.info.outs:
            parts = slices.plan(call, judge.results(call, returned))
            if parts != self.parts:
                self.parts, self.before = parts, []
        verdicts = []
        is_early = bool(self.before)
        if not is_early:
            self.before = [part.inputs(call.replace(**self._statistics)) for part in self.parts or ()]
        for part, before in zip(self.parts or (), self.before, strict=True):
            if is_early and (name := _clobbered(call, before, part)):
                return verdict.wrong(f"it changed its argument {name!r}, which it should only read")
            verdicts.append(judge.judge(before, part.results(call, returned), reduced=reduced))
        outcome = verdict.worst(verdicts) if verdicts else _TOO_LARGE
        made = [i for i, item in enumerate(leaves(returned)) if isinstance(item, Tensor)]
        if verdicts and any(all(i in part.dropped for part in self.parts or ()) for i in made):
            return dataclasses.replace(outcome, gaps=(*outcome.gaps, _TOO_LARGE.note))
        return outcome

    def has_constant_input(self) -> bool:
        floats = (t for before in self.before for t in before.tensors if t.is_floating_point() and t.numel() > 1)
        return any(bool(tensor.amin() == tensor.amax()) for tensor in floats)

    def undo(self) -> bool:
        """Put the call's arguments back as they were, so that it can be run another way. Was that possible?"""
        call = self.call
        if self.is_whole:
            written = set(map(id, call.written))
            pairs = zip(call.tensors, self.before[0].tensors, strict=True)
            changed = [(t, old) for t, old in pairs if id(t) in written or not _same(t.cpu(), old)]
        elif self._backup is not None:
            changed = list(zip(call.written, self._backup, strict=True))
        else:
            return False
        with torch.no_grad():
            for tensor, old in changed:
                if tensor.shape == old.shape:
                    # An expanded tensor takes no write, so write to the one row that it repeats.
                    index = tuple(slice(0, 1) if stride == 0 else slice(None) for stride in tensor.stride())
                    copies.store(tensor.detach()[index], old[index])
        return True


def _is_written(call: Call, name: str) -> bool:
    return any(call[name] is tensor for tensor in call.written)


def _same(now: Tensor, before: Tensor) -> bool:
    return now.shape == before.shape and (torch.equal(now, before) or bool(((now == before) | before.isnan()).all()))


def _clobbered(call: Call, before: Call, part: slices.Part) -> str | None:
    """The name of an argument that the op changed and should not have."""
    written = {tensor.untyped_storage().data_ptr() for tensor in call.written}

    def is_only_read(name: str) -> bool:
        tensors = [item for item in leaves(call[name]) if isinstance(item, Tensor)]
        return bool(tensors) and not any(tensor.untyped_storage().data_ptr() in written for tensor in tensors)

    for name in call.arguments:
        if name not in _SCRATCH and is_only_read(name):
            pairs = zip(leaves(part.argument(name, call[name])), leaves(before[name]), strict=True)
            if not all(_same(now, old) for now, old in pairs if isinstance(old, Tensor)):
                return name
    return None
