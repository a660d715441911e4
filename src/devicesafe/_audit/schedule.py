"""Which steps of a run are watched, and which of those are audited."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator
from contextlib import AbstractContextManager

import torch

from devicesafe._audit.auditor import Auditor
from devicesafe._audit.ledger import Ledger
from devicesafe._audit.mode import StepMode
from devicesafe._audit.response import FailureResponse
from devicesafe._context import RunContext
from devicesafe._dispatch import signatures
from devicesafe._dispatch.call import Signature
from devicesafe._dispatch.mode import suspended
from devicesafe._dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._events import Code
from devicesafe._repair.repairer import Repairer
from devicesafe._text import brief
from devicesafe._verify.checker import Checker

FIRST_STEPS = 2  # real optimizer steps; in the first, much of an optimizer's state is still zeros
MAX_FIRST_BATCHES = 256
FIRST_CALLS_OF_A_HOOK = 2
LEAST_BUDGET_SECONDS = 0.25  # for an audit to be worth starting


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
    signature: Signature
    mode: StepMode
    auditor: Auditor | None
    spent_before: float


class StepScheduler:
    """Watches the first steps, then batches of a new shape, then a sample whenever the budget has earned one.

    A watched step's ops are matched against the rules. Where `audit` asks for it, they are audited too.
    """

    def __init__(
        self, context: RunContext, repairer: Repairer, model: torch.nn.Module | None, device: torch.device
    ) -> None:
        self._context, self._repairer, self._model, self._device = context, repairer, model, device
        self._is_on = context.can_watch_ops
        self._should_audit = context.should_audit(device)
        self._ledger = Ledger()
        self._response = FailureResponse(context, repairer, self._ledger)
        self._matched, self._audited = signatures.SeenSignatures(), signatures.SeenSignatures()
        self._first_matched, self._first_audited = _FirstSteps(), _FirstSteps()
        self._hook_calls: Counter[str] = Counter()
        self._step: _OpenStep | None = None
        self._watching = contextlib.ExitStack()
        self._dearest_step = 0.0  # seconds
        self.audited_steps = 0

    def begin(self, batch: object, is_training: bool) -> None:
        """Watch this thread until `end`, if the batch is due that."""
        if self.open(batch, is_training):
            with self._surviving():
                self._watching.enter_context(after_optimizer_steps(self.count_step, this_thread_only=True))
                self._watching.enter_context(self.watching())

    def open(self, batch: object, is_training: bool) -> bool:
        """Return whether the batch is due watching. If so, the caller enters `watching`, and then calls `end`."""
        self.end()
        if self._is_on:
            with self._surviving():
                self._step = self._plan((is_training, *signatures.signature([batch])), is_training)
        return self._step is not None

    def watching(self) -> AbstractContextManager[None]:
        """Watch a stretch of the open step."""
        assert self._step is not None
        return self._step.mode.active()

    def watching_hook(self, name: str) -> AbstractContextManager[None]:
        """Match the ops of the user's code that runs between steps against the rules, the first times that it runs."""
        self._hook_calls[name] += 1
        if not self._is_on or self._step is not None or self._hook_calls[name] > FIRST_CALLS_OF_A_HOOK:
            return contextlib.nullcontext()
        return self._new_mode(None).active()

    def _plan(self, signature: Signature, is_training: bool) -> _OpenStep | None:
        budget = self._context.budget
        auditor = self._new_auditor() if self._is_due_audit(signature, is_training) else None
        if auditor is None and not self._is_due_matching(signature, is_training):
            return None
        if is_training:
            self._first_matched.batches += 1
        if is_training and auditor is not None:
            self._first_audited.batches += 1
        return _OpenStep(signature, self._new_mode(auditor), auditor, budget.spent)

    def _is_due_audit(self, signature: Signature, is_training: bool) -> bool:
        if not self._should_audit:
            return False
        if (is_training and not self._first_audited.are_over) or self._audited.wants_comparing(signature):
            if self._context.budget.left() < LEAST_BUDGET_SECONDS:
                self._say_postponed()
                return False
            return True
        if self._has_earned_a_sample:
            self._ledger.forget_checks()
            return True
        return False

    def _is_due_matching(self, signature: Signature, is_training: bool) -> bool:
        if (is_training and not self._first_matched.are_over) or self._matched.wants_comparing(signature):
            return True
        return self._matched.wants_matching(signature) and self._context.budget.earned() > 0

    @property
    def _has_earned_a_sample(self) -> bool:
        return self._context.budget.earned() > max(self._dearest_step, LEAST_BUDGET_SECONDS)

    @property
    def wants_audit(self) -> bool:
        """Whether a training batch of a known shape would be audited now."""
        if not (self._is_on and self._should_audit):
            return False
        if self._first_audited.are_over:
            return self._has_earned_a_sample
        return self._context.budget.left() >= LEAST_BUDGET_SECONDS

    def _new_auditor(self) -> Auditor:
        budget = self._context.budget
        checker = Checker(budget.charge, keep_backups=True, follows_step=True)
        return Auditor(self._ledger, checker, self._response, device_type=self._device.type, budget=budget)

    def _new_mode(self, auditor: Auditor | None) -> StepMode:
        repairer = self._repairer
        return StepMode(
            self._context,
            self._model,
            repairer=repairer,
            auditor=auditor,
            on_compiled_code=repairer.compiled.say_unchecked,
        )

    def count_step(self, optimizer: torch.optim.Optimizer) -> None:
        """Count an optimizer's step in the open step, unless it changed nothing."""
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler lets a fused optimizer skip the step itself
        with suspended(hide_ops=True):
            if (skipped is not None and skipped) or all(group.get("lr", 1) == 0 for group in optimizer.param_groups):
                return
        self._first_matched.optimizer_steps += 1
        if self._step is not None and self._step.auditor is not None and not self._step.auditor.ran_out_of_time:
            self._first_audited.optimizer_steps += 1

    def end(self) -> None:
        self._watching.close()
        step, self._step = self._step, None
        if step is None:
            return
        self._matched.count(step.signature)
        if step.auditor is None:
            return
        self.audited_steps += 1
        self._dearest_step = max(self._dearest_step, self._context.budget.spent - step.spent_before)
        if step.auditor.ran_out_of_time:
            self._say_postponed()
        else:
            self._audited.count(step.signature)

    def finish(self) -> None:
        """End the open step, and emit an event for each op that could not be checked."""
        self.end()
        for op, gap in self._ledger.gaps():
            self._context.emit(gap.code, "model", self._device, f"{op} was not checked in full: {gap.why}.", op)

    def _say_postponed(self) -> None:
        message = "audit_budget is spent, so some ops wait for a later step. Raise it to check them sooner."
        self._context.emit(Code.BUDGET_SPENT, "model", self._device, message)

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._watching.close()
            self._is_on, self._step = False, None
            message = f"Audits broke, and are off for the rest of this stage ({brief(error)})."
            self._context.emit(Code.AUDITS_BROKE, "model", self._device, message)
