"""Which steps of a run are watched, and which of those are audited."""

from __future__ import annotations

import contextlib
import dataclasses
import math
from collections import Counter
from collections.abc import Callable

import torch

from devicesafe._checks.ops.auditor import Auditor, StepHandler
from devicesafe._checks.ops.ledger import Ledger
from devicesafe._checks.ops.repairer import Repairer
from devicesafe._checks.ops.response import FailureResponse
from devicesafe._checks.ops.timetable import ALONE, Allowance, Ranks, Timetable
from devicesafe._core import sampling
from devicesafe._core.compat import distributed
from devicesafe._core.dispatch.call import Signature
from devicesafe._core.dispatch.call_site import CallSiteTracker
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code
from devicesafe._core.run import Run
from devicesafe._core.sampling import Budget
from devicesafe._core.terminal import ProgressLine
from devicesafe._core.text import first_few, percent
from devicesafe._verify.checker import Checker

FIRST_STEPS = 2  # real optimizer steps; in the first, much of an optimizer's state is still zeros
MAX_FIRST_BATCHES = 256
FIRST_CALLS_OF_A_HOOK = 2
QUIET_SECONDS = 2.0  # of checks in one step, after which a line shows what is going on
MAX_BETWEEN = 8  # stretches between batches that are watched


@dataclasses.dataclass
class _FirstSteps:
    """How far a run is through the steps that are watched whatever their shape."""

    optimizer_steps: int = 0
    batches: int = 0

    @property
    def are_over(self) -> bool:
        return self.optimizer_steps >= FIRST_STEPS or self.batches >= MAX_FIRST_BATCHES


@dataclasses.dataclass(frozen=True)
class _OpenStep:
    signature: Signature | None  # None between two batches
    handler: StepHandler
    allowance: Allowance | None  # None if its ops are only matched against the rules
    spent_before: float


class StepScheduler:
    """Watches the first steps, then batches of a new size, then a sample whenever the budget has earned one.

    A watched step's ops are matched against the rules. Where `audit` asks for it, they are audited too.
    """

    def __init__(
        self, run: Run, repairer: Repairer, device: torch.device, on_scripts_op: Callable[[], None] | None = None
    ) -> None:
        context = run.context
        self._run, self._context, self._repairer, self._device = run, context, repairer, device
        self._on_scripts_op = on_scripts_op
        self._should_audit = context.should_audit(device)
        self.ledger = Ledger(context)
        self._timetable = Timetable(context.budget)
        self.response = FailureResponse(context, repairer, self.ledger)
        self._matched, self._first = sampling.SeenSignatures(), _FirstSteps()
        self._hook_calls: Counter[str] = Counter()
        self._step: _OpenStep | None = None
        self._progress_line = contextlib.ExitStack()
        self._matching_seconds = 0.0  # of the steps that were watched and not audited
        self._is_round_over = True  # whether the last sample got through all the ops
        self._stretches_between = 0
        self.audited_steps = 0

    def open(self, batch: object, is_training: bool) -> StepHandler | None:
        """Return what handles the batch's ops, if it is due watching. The caller calls `end` after it."""
        self.end()
        self._step = self._plan((is_training, *sampling.signature([batch])), is_training)
        return None if self._step is None else self._step.handler

    def open_between_batches(self) -> StepHandler | None:
        """Do what `open` does for the ops before a batch, which are watched during the first steps."""
        self.end()
        if self._should_audit and not self._first.are_over and self._stretches_between < MAX_BETWEEN:
            self._stretches_between += 1
            self._step = self._new_step(None, self._timetable.plan(None, False, True, _ranks()))
        return None if self._step is None else self._step.handler

    def skip_batch(self) -> None:
        """Count a training batch that `open` was not asked about."""
        self._timetable.skip_batch(_ranks())

    def handler_for_hook(self, name: str) -> StepHandler | None:
        """Return what matches a hook's ops against the rules, the first times that it runs between steps."""
        self._hook_calls[name] += 1
        return self._new_handler(None) if self._hook_calls[name] <= FIRST_CALLS_OF_A_HOOK else None

    def _plan(self, signature: Signature, is_training: bool) -> _OpenStep | None:
        is_first, allowance = is_training and not self._first.are_over, None
        if self._should_audit:
            allowance = self._timetable.plan(signature, is_training, is_first, _ranks())
        if allowance is None and not is_first and not self._is_due_matching(signature):
            return None
        if is_training:
            self._first.batches += 1
        if allowance is not None and allowance.reason == "sample" and self._is_round_over:
            self.ledger.start_round()
        return self._new_step(signature, allowance)

    def _is_due_matching(self, signature: Signature) -> bool:
        if self._matched.wants_comparing(signature):  # it is among the first few, or of a new size class
            return True
        if not self._matched.wants_matching(signature):
            return False
        # Each rank meets its shapes at steps of its own, and all the others wait for it.
        return self._context.budget.earned() > self._matching_seconds * (_ranks().count - 1)

    @property
    def wants_audit(self) -> bool:
        """Whether a training batch of a known shape would be audited now."""
        if not self._should_audit:
            return False
        return not self._first.are_over or self._timetable.is_sample_next(_ranks())

    def _new_step(self, signature: Signature | None, allowance: Allowance | None) -> _OpenStep:
        auditor = None
        if allowance is not None:
            checker = Checker(allowance.charge, keep_backups=True, follows_step=True)
            auditor = Auditor(
                self.ledger,
                checker,
                self.response,
                device_type=self._device.type,
                allowance=allowance,
                progress=self._progress_of(allowance),
            )
        return _OpenStep(signature, self._new_handler(auditor), allowance, self._context.budget.spent)

    def _progress_of(self, allowance: Allowance) -> Callable[[str], None]:
        line = self._progress_line.enter_context(ProgressLine("checking this step's ops"))
        return lambda op: line(op) if allowance.seconds >= QUIET_SECONDS else None

    def _new_handler(self, auditor: Auditor | None) -> StepHandler:
        sites = self._run.sites if self._run.kind == "stage" else CallSiteTracker(None)  # a script's steps are our own
        return StepHandler(self._run, sites, self._repairer, auditor, self._on_scripts_op)

    def count_step(self, optimizer: torch.optim.Optimizer | None) -> None:
        """Count an optimizer's step in the open step, unless it changed nothing. None is for a loop that has none."""
        groups = [{}] if optimizer is None else optimizer.param_groups
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler lets a fused optimizer skip the step itself
        with suspended(hide_ops=True):
            if (skipped is not None and skipped) or all(group.get("lr", 1) == 0 for group in groups):
                return
        self._first.optimizer_steps += 1

    def end(self) -> None:
        step, self._step = self._step, None
        if step is None:
            return
        self._progress_line.close()
        seconds = self._context.budget.spent - step.spent_before
        if step.signature is not None:
            self._matched.count(step.signature)
        if step.allowance is None:
            self._matching_seconds += seconds
            return
        self._timetable.note(step.signature, step.allowance, seconds)
        if step.signature is not None:
            self.audited_steps += 1
        if step.allowance.reason == "sample":
            self._is_round_over = not step.allowance.has_refused

    def finish(self) -> None:
        """End the open step, and emit an event for each op that could not be checked."""
        self.end()
        for op, gap in self.ledger.gaps():
            self._context.emit(gap.code, "model", self._device, f"{op} was not checked in full: {gap.why}.", op)
        waiting = describe_waiting(self.ledger, self._context.budget, self._timetable.left_batches_waiting)
        if waiting is not None:
            self._context.emit(Code.BUDGET_SPENT, "model", self._device, waiting)
        if self._timetable.left_batches_to_others:
            message = (
                "Each new size of batch is audited by one rank, when that rank meets it, so that the others need not "
                "wait. This rank met sizes that were another's, and did not check them."
            )
            self._context.emit(Code.OP_PARTLY_CHECKED, "model", self._device, message)


def describe_waiting(ledger: Ledger, budget: Budget, has_unaudited_batches: bool = False) -> str | None:
    """Say which ops were not checked for want of time, and what share of it would have been enough."""
    waiting = ledger.waiting()
    if not waiting and not has_unaudited_batches:
        return None
    what = "Some new sizes of batch were"
    if waiting:
        names = first_few(list(dict.fromkeys(record.op for record in waiting)), 4)
        what = f"{len(waiting):,} of {len(ledger.records()):,} distinct ops, new shapes of {names}, were"
    checked = max(1, len(ledger.records()) - len(waiting))
    needed = max(budget.spent * (1 + len(waiting) / checked) / max(budget.elapsed(), 1e-3), 2 * budget.share, 0.01)
    advice = "" if needed > 1 else f" audit_budget={math.ceil(needed * 100) / 100:g} would be about enough."
    return (
        f"{what} not checked, because checks had used up their {percent(budget.share)} of the run's time. "
        f"A longer run gets to them.{advice}"
    )


def _ranks() -> Ranks:
    if not distributed.is_distributed():
        return ALONE
    return Ranks(torch.distributed.get_rank(), torch.distributed.get_world_size())
