"""What an audit has met and checked, and so how much a check of each call would teach."""

from __future__ import annotations

import dataclasses
import enum
from collections import Counter
from collections.abc import Container, Sequence

from torch import Tensor

from devicesafe._checks.ops import checked_before
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.call import Call, Signature
from devicesafe._core.dispatch.call_site import CallSite, StepPhase
from devicesafe._core.events import Code
from devicesafe._core.op_specs import spec_of
from devicesafe._core.reports.stages import PHASES, Counts, Coverage
from devicesafe._core.text import counted, first_few
from devicesafe._verify.checker import CheckedCall
from devicesafe._verify.verdict import Gap

MAX_TRIES = 8  # for a signature whose results are all zeros, or too small beside their rounding to judge
FEW_ELEMENTS = 1 << 15  # elements; such a call is cheap enough to check in each of several modules
MAX_MODULES, MODULES_ELEMENTS = 8, 1 << 16  # in how many, and on how many elements in all
RETRY_STEPS = 3  # optimizer steps after which such signatures, and those with a constant input, are checked again
MAX_SIGNATURES = 20_000
LARGER = 1.1  # times the largest call of its size class so far; faults begin at a size
WAITING = Gap(Code.BUDGET_SPENT, "checks had used up their share of the run's time")
_IGNORED = Gap(Code.OP_UNSUPPORTED, "the option `ignore` names it")
_ONLY_ZEROS = Gap(Code.OP_INCONCLUSIVE, "it gave only zeros, which proves nothing")


class Novelty(enum.IntEnum):
    """How little is known of a call. The budget goes to the lowest first."""

    OP = 0  # no call of this op has been checked
    KIND = 1  # none with this dtype, layout and size class, or none so large
    SHAPE = 2  # none with this exact signature, or only with inputs that could hide a fault
    REPEAT = 3


@dataclasses.dataclass
class Record:
    """What is known of the calls with one signature. `phase` is that of the first."""

    op: str
    device_type: str
    phase: StepPhase
    calls: int = 0
    tries: int = 0
    is_checked: bool = False
    was_checked_earlier: bool = False  # by another run of this process
    is_in_part: bool = False  # some elements of its results were not looked at
    gap: Gap | None = None  # what kept its last check from being complete
    gave_only_zeros: bool = False
    had_constant_input: bool = False
    due_again: Novelty | None = None
    modules: set[int] | None = None  # those in which a small call has been checked

    @property
    def had_weak_inputs(self) -> bool:
        """Whether other inputs might let it be judged."""
        return self.gave_only_zeros or (self.gap is not None and self.gap.is_about_inputs)

    @property
    def why_unchecked(self) -> Gap | None:
        if self.is_checked:
            return None
        return self.gap or (_ONLY_ZEROS if self.gave_only_zeros else WAITING)


class Ledger:
    """With a `context`, what other runs of this process have found right counts as checked, and the reverse."""

    def __init__(self, context: RunContext | None = None) -> None:
        self._context = context
        self._records: dict[Signature, Record] = {}
        self._gaps: dict[tuple[str, Gap], None] = {}
        self._op_tries: Counter[tuple[str, str]] = Counter()  # by op and kind of device
        self._checked_ops: set[tuple[str, str]] = set()
        self._fully_judged: set[str] = set()  # the ops of which some call had all its results judged
        self._largest: dict[Signature, int] = {}  # the elements of the largest call that was checked, by kind
        self._phase: StepPhase = "forward"
        self._steps = 0

    def records(self) -> list[Record]:
        """List the distinct ops that have been met."""
        return list(self._records.values())

    def start_round(self) -> None:
        """Make every op due a check again."""
        for record in self._records.values():
            record.tries = 0
            record.due_again = Novelty.REPEAT if record.due_again is None else record.due_again

    def count(self, call: Call, site: CallSite) -> Record:
        """Count a call, and return the record of its signature."""
        if len(self._records) >= MAX_SIGNATURES:  # forget the older half
            self._records = dict(list(self._records.items())[MAX_SIGNATURES // 2 :])
            self._largest = dict(list(self._largest.items())[-MAX_SIGNATURES // 2 :])
        if self._phase == "optimizer" and site.phase != "optimizer":
            self._after_step()
        self._phase = site.phase
        signature = call.signature()
        if signature not in self._records:
            record = self._records[signature] = Record(call.name, call.device.type, site.phase)
            if self._context is not None and (in_part := checked_before.recall(self._context, call)) is not None:
                record.is_checked, record.was_checked_earlier, record.is_in_part = True, True, in_part
        self._records[signature].calls += 1
        return self._records[signature]

    def _after_step(self) -> None:
        """Look again at what zero biases, unit gains and empty optimizer states may have hidden."""
        self._steps += 1
        if self._steps > RETRY_STEPS:
            return
        for record in self._records.values():
            if record.had_constant_input:
                record.due_again, record.had_constant_input = Novelty.SHAPE, False
            if record.due_again is not None or not record.is_checked:
                record.tries = 0

    def novelty(self, record: Record, call: Call, site: CallSite) -> Novelty | None:
        """Return how much a check of this call would teach, or None if it is due none."""
        if not record.is_checked:
            # The first layers of a deep model may have gradients of zero, so go on trying, ever more seldom.
            is_retry = record.had_weak_inputs and record.calls > MAX_TRIES and record.calls.bit_count() == 1
            if record.tries >= MAX_TRIES and not is_retry:
                return None
            op = (record.op, record.device_type)
            if op not in self._checked_ops and (is_retry or self._op_tries[op] < MAX_TRIES):
                return Novelty.OP
            return Novelty.KIND if _elements(call) > LARGER * self._largest.get(_kind(call), -1) else Novelty.SHAPE
        if record.tries >= MAX_TRIES + MAX_MODULES:
            return None
        if record.due_again is not None:
            return record.due_again
        modules = record.modules
        if modules is None or len(modules) >= MAX_MODULES or len(modules) * _elements(call) >= MODULES_ELEMENTS:
            return None
        return None if site.identity(call) in modules else Novelty.REPEAT

    def note(self, record: Record, site: CallSite, checked: CheckedCall) -> None:
        call, verdict = checked.call, checked.verdict
        is_small = _elements(call) <= FEW_ELEMENTS
        record.tries += 1 if is_small or verdict.is_all_zeros else MAX_TRIES // 2
        record.due_again, record.gap = None, next(iter(verdict.gaps), None)
        self._op_tries[record.op, record.device_type] += 1
        for gap in verdict.gaps:
            self.note_gap(call.name, gap)
        has_constant = checked.inputs is not None and any(map(_is_constant, checked.inputs.tensors))
        if self._context is not None:  # before the first update, zero biases and unit gains may hide a fault
            checked_before.note(self._context, checked, had_telling_inputs=self._steps > 0 or not has_constant)
        if checked.inputs is None:
            record.tries = MAX_TRIES + MAX_MODULES  # it cannot be checked at all
            return
        record.had_constant_input |= has_constant
        if verdict.status == "doubtful" and verdict.flaw is not None:
            record.gap = Gap(Code.OP_INCONCLUSIVE, verdict.note)
            return
        if verdict.status == "unchecked":
            return
        if verdict.is_all_zeros and _could_give_more_than_zeros(call):
            record.gave_only_zeros = True
            return
        record.is_checked = True
        if not verdict.gaps:
            self._fully_judged.add(record.op)
        record.is_in_part |= not checked.sees_all
        self._checked_ops.add((record.op, record.device_type))
        self._largest[_kind(call)] = max(self._largest.get(_kind(call), 0), _elements(call))
        if is_small:
            record.modules = (record.modules or set()) | {site.identity(call)}

    def note_error(self, record: Record, error: BaseException) -> None:
        if record.why_unchecked is WAITING:
            record.gap = Gap(Code.OP_INCONCLUSIVE, f"it raised {type(error).__name__}, and so gave no result")

    def note_ignored(self, call: Call, site: CallSite) -> None:
        record = self.count(call, site)
        record.gap, record.is_checked, record.was_checked_earlier = _IGNORED, False, False

    def retract(self, call: Call, gap: Gap) -> None:
        """Count a call as unchecked after all, since its check has turned out to prove nothing."""
        self.note_gap(call.name, gap)
        if (record := self._records.get(call.signature())) is not None:
            record.is_checked, record.gap, record.tries = False, gap, MAX_TRIES + MAX_MODULES

    def note_gap(self, op: str, gap: Gap) -> None:
        self._gaps[op, gap] = None

    def gaps(self) -> list[tuple[str, Gap]]:
        """List what could not be checked, each gap with its op. Ops that only wait for time are in `waiting`."""
        records = self.records()
        checked = {record.op for record in records if record.is_checked}
        zeros = {record.op for record in records if record.gave_only_zeros}
        # Inputs on which a check proves nothing are no news about an op that other inputs have shown right.
        gaps = [(op, gap) for op, gap in self._gaps if not (gap.is_about_inputs and op in self._fully_judged)]
        first_of_each: dict[tuple[str, Code], tuple[str, Gap]] = {}
        for op, gap in [*gaps, *((op, _ONLY_ZEROS) for op in sorted(zeros - checked))]:
            first_of_each.setdefault((op, gap.code), (op, gap))
        return list(first_of_each.values())

    def waiting(self) -> list[Record]:
        """List the distinct ops that have not been checked for want of time."""
        return [record for record in self._records.values() if record.why_unchecked is WAITING]


def _elements(call: Call) -> int:
    return sum(tensor.numel() for tensor in call.tensors)


def _kind(call: Call) -> Signature:
    return (call.op, call.device.type, call.size_class())


def _is_constant(tensor: Tensor) -> bool:
    if not tensor.is_floating_point() or tensor.element_size() == 1 or tensor.numel() <= 1:
        return False
    return bool(tensor.amin() == tensor.amax())


def _could_give_more_than_zeros(call: Call) -> bool:
    has_values = any(tensor.is_floating_point() and tensor.numel() > 0 for tensor in call.tensors)
    return has_values and not spec_of(call.op).makes_constants


def coverage_by_device(ops: Sequence[Record]) -> dict[str, Coverage]:
    def coverage_on(device_type: str) -> Coverage:
        there = [op for op in ops if op.device_type == device_type]
        return Coverage({phase: _count([op for op in there if op.phase == phase]) for phase in PHASES})

    return {device_type: coverage_on(device_type) for device_type in dict.fromkeys(op.device_type for op in ops)}


def _count(ops: Sequence[Record]) -> Counts:
    checked = [op for op in ops if op.is_checked]
    return Counts(
        calls=sum(op.calls for op in ops),
        calls_covered=sum(op.calls for op in checked),
        distinct=len(ops),
        distinct_checked=len(checked),
        distinct_in_part=len([op for op in checked if op.is_in_part]),
    )


def describe_unchecked(ops: Sequence[Record], named: Container[str | None]) -> list[str]:
    """Say why distinct ops were not checked, but for those that events have `named`, and those that wait for time."""
    by_reason: dict[str, list[Record]] = {}
    for op in ops:
        gap = op.why_unchecked
        if gap is not None and gap is not WAITING and op.op not in named:
            by_reason.setdefault(gap.why, []).append(op)
    return [
        f"{first_few(list(dict.fromkeys(op.op for op in alike)), 4)}, in {counted(len(alike), 'shape')}: {why}."
        for why, alike in by_reason.items()
    ]
