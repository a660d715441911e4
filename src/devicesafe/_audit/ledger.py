"""What an audit has met and checked, and so which calls are due a check."""

from __future__ import annotations

import dataclasses

from torch import Tensor

from devicesafe._dispatch.call import Call, Signature
from devicesafe._dispatch.call_site import CallSite, StepPhase
from devicesafe._events import Code
from devicesafe._ops import spec_of
from devicesafe._verify.checker import CheckedCall
from devicesafe._verify.verdict import Gap

MAX_TRIES = 8  # for a signature whose results are all zeros, or too ill-conditioned to judge
FEW_ELEMENTS = 1 << 15  # elements; such a call is cheap enough to check in each of several modules
MAX_MODULES = 8
FIRST_STEPS = 3  # optimizer steps after which such signatures, and those with a constant input, are checked again
MAX_SIGNATURES = 20_000
_ONLY_ZEROS = Gap(Code.OP_INCONCLUSIVE, "it gave only zeros, which proves nothing")


@dataclasses.dataclass
class Record:
    """What is known of the calls with one signature."""

    op: str
    device_type: str
    calls: int = 0
    tries: int = 0
    is_checked: bool = False
    is_in_part: bool = False
    gave_only_zeros: bool = False
    had_constant_input: bool = False
    is_due_again: bool = False
    modules: set[int] | None = None  # those in which a small call has been checked


class Ledger:
    def __init__(self) -> None:
        self._records: dict[Signature, Record] = {}
        self._gaps: dict[tuple[str, Gap], None] = {}
        self._phase: StepPhase = "forward"
        self._steps = 0

    def forget_checks(self) -> None:
        """Make every op due a check again."""
        self._records.clear()

    def count(self, call: Call, site: CallSite) -> Record:
        """Count a call, and return the record of its signature."""
        if len(self._records) >= MAX_SIGNATURES:
            self.forget_checks()
        if self._phase == "optimizer" and site.phase != "optimizer":
            self._after_step()
        self._phase = site.phase
        signature = call.signature()
        if signature not in self._records:
            self._records[signature] = Record(call.name, call.device.type)
        self._records[signature].calls += 1
        return self._records[signature]

    def _after_step(self) -> None:
        """Look again at what zero biases, unit gains and empty optimizer states may have hidden."""
        self._steps += 1
        if self._steps > FIRST_STEPS:
            return
        for record in self._records.values():
            record.is_due_again, record.had_constant_input = record.had_constant_input, False
            if record.is_due_again or not record.is_checked:
                record.tries = 0

    def is_due(self, record: Record, call: Call, site: CallSite) -> bool:
        if not record.is_checked:
            return record.tries < MAX_TRIES
        if record.tries >= MAX_TRIES + MAX_MODULES:
            return False
        if record.is_due_again:
            return True
        modules = record.modules
        return modules is not None and len(modules) < MAX_MODULES and site.identity(call) not in modules

    def note(self, record: Record, site: CallSite, checked: CheckedCall) -> None:
        call, verdict = checked.call, checked.verdict
        is_small = sum(tensor.numel() for tensor in call.tensors) <= FEW_ELEMENTS
        record.tries += 1 if is_small or verdict.is_all_zeros else MAX_TRIES // 2
        record.is_due_again = False
        for gap in verdict.gaps:
            self.note_gap(call.name, gap)
        if checked.inputs is None:
            record.tries = MAX_TRIES + MAX_MODULES  # it cannot be checked at all
            return
        record.had_constant_input |= any(map(_is_constant, checked.inputs.tensors))
        if verdict.status == "unchecked" or (verdict.status == "doubtful" and verdict.flaw is not None):
            return
        if verdict.is_all_zeros and _could_give_more_than_zeros(call):
            record.gave_only_zeros = True
            return
        record.is_checked = True
        record.is_in_part |= not checked.sees_all
        if is_small:
            record.modules = (record.modules or set()) | {site.identity(call)}

    def note_gap(self, op: str, gap: Gap) -> None:
        self._gaps[op, gap] = None

    def gaps(self) -> list[tuple[str, Gap]]:
        """List what could not be checked, each gap with its op."""
        checked = {record.op for record in self._records.values() if record.is_checked}
        zeros = {record.op for record in self._records.values() if record.gave_only_zeros}
        first_of_each: dict[tuple[str, Code], tuple[str, Gap]] = {}
        for op, gap in [*self._gaps, *((op, _ONLY_ZEROS) for op in sorted(zeros - checked))]:
            first_of_each.setdefault((op, gap.code), (op, gap))
        return list(first_of_each.values())

    def device_types(self) -> set[str]:
        return {record.device_type for record in self._records.values()}

    def coverage(self, device_types: set[str] | None = None) -> dict[str, int]:
        """Count the calls and the distinct ops, on those kinds of device or on all."""
        records = [each for each in self._records.values() if device_types is None or each.device_type in device_types]
        checked = [record for record in records if record.is_checked]
        return {
            "calls": sum(record.calls for record in records),
            "calls_covered": sum(record.calls for record in checked),
            "distinct": len(records),
            "distinct_checked": len(checked),
            "distinct_in_part": len([record for record in checked if record.is_in_part]),
        }


def _is_constant(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() == 1 or tensor.numel() <= 1:
        return False
    return bool(tensor.amin() == tensor.amax())


def _could_give_more_than_zeros(call: Call) -> bool:
    has_values = any(tensor.is_floating_point() and tensor.numel() > 0 for tensor in call.tensors)
    return has_values and not spec_of(call.op).makes_constants
