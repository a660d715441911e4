"""Finding a hand-written total, such as `self.total += loss`, that has stopped growing in 16 bits.

A total is a small tensor that is older than the step, and that an addition overwrites or replaces.
"""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

import torch
from torch import Tensor
from torch.multiprocessing.reductions import StorageWeakRef

from devicesafe._checks.precision.shared import Emit, warning
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.call_site import CallSite
from devicesafe._core.events import Code, Event
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.placement import HALVES, Memory, memory_of
from devicesafe._core.text import dtype_name

MAX_ELEMENTS = 1024
LEAST_SHARE = 0.01  # of the total, that the addends of all steps so far must come to for their loss to matter


@dataclasses.dataclass(frozen=True)
class Addition:
    total: Tensor  # as it was, in float32
    addend: Tensor
    old_memory: StorageWeakRef


class Totals:
    """The additions of one step."""

    def __init__(self, emit: Emit, steps: int) -> None:
        self._emit, self._steps = emit, steps
        self._new: set[Memory] = set()
        self._replaced: list[tuple[StorageWeakRef, StorageWeakRef, Event]] = []

    def note_new(self, tensor: Tensor) -> None:
        self._new.add(memory_of(tensor))

    def before(self, call: Call, site: CallSite) -> Addition | None:
        """Return what is being added to what, if the call may be adding to a total."""
        if call.name not in ("aten::add", "aten::add_") or site.phase != "forward" or "out" in call.kwargs:
            return None
        for total, addend in (call.args[:2], call.args[1::-1])[: 1 if call.written else 2]:
            if self._may_be_total(total) and (can_be_read(addend) or isinstance(addend, (int, float))):
                addend = torch.as_tensor(addend, dtype=torch.float32, device="cpu").detach() * (call["alpha"] or 1)
                if addend.numel() in (1, total.numel()):
                    return Addition(total.detach().cpu().float(), addend, StorageWeakRef(total.untyped_storage()))
        return None

    def _may_be_total(self, value: object) -> bool:
        if type(value) is not Tensor or value.dtype not in HALVES or value.numel() > MAX_ELEMENTS:
            return False
        return can_be_read(value) and memory_of(value) not in self._new

    def after(self, addition: Addition, call: Call, result: Tensor, site: CallSite, name: Callable[[], str]) -> None:
        if result.dtype not in HALVES or result.numel() != addition.total.numel():
            return
        total, addend = addition.total.reshape(-1), addition.addend.reshape(-1).abs().expand(result.numel())
        growth = (result.detach().cpu().float().reshape(-1) - total).abs()
        gap = torch.finfo(result.dtype).eps * total.abs().log2().floor().exp2()
        # An addend under the gap between neighbouring numbers counts as nothing, or as the whole gap.
        is_lost = (addend < gap) & ((growth - addend).abs() > addend / 10) & total.isfinite()
        is_lost &= addend * self._steps > LEAST_SHARE * total.abs()
        if not addend[is_lost].sum() > addend.sum() / 2:
            return
        worst = int((addend * is_lost).argmax())
        effect = f"changes it by {float(growth[worst]):.3g}" if growth[worst] else "no longer changes it"
        message = (
            f"The {dtype_name(result.dtype)} total at {site.line} has reached {float(total[worst]):.5g}, where adding "
            f"{float(addend[worst]):.3g} {effect}, so what is computed from it is off. Start it as a float32 tensor or "
            "a Python float, and add `value.float()`; or use torchmetrics' MeanMetric or SumMetric."
        )
        event = warning(Code.TOTAL_STALLED, name(), message, call.name)
        if call.written:
            self._emit(event)
        else:
            self._replaced.append((addition.old_memory, StorageWeakRef(result.untyped_storage()), event))

    def flush_warnings(self) -> None:
        """Tell of the sums that have by now taken the place of their old total."""
        for old, new, event in self._replaced:
            if old.expired() and not new.expired():
                self._emit(event)
        self._replaced.clear()
