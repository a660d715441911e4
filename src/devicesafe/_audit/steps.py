"""Audits of a trainer's steps: which steps get one, and what is done about what it finds."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from devicesafe import _compat, _config
from devicesafe._audit import reproducer
from devicesafe._audit.auditor import Auditor, Case
from devicesafe._compat import compiler
from devicesafe._context import Scope
from devicesafe._dispatch import copies, references, signatures
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import current
from devicesafe._errors import brief
from devicesafe._repair import remedies
from devicesafe._repair.remedy_search import Incurable, Repair
from devicesafe._repair.repairer import Repairer, Suspicion

FIRST_STEPS = 2  # real optimizer steps; in the first, much of an optimizer's state is still zeros
MAX_FIRST_BATCHES = 256
LEAST_SECONDS = 0.25  # of budget, for an audit that had to wait to be worth going on with


class StepAudits:
    """Audits the first steps, then batches of a new shape, then a sample whenever the budget has earned one."""

    def __init__(self, scope: Scope, repairer: Repairer, model: torch.nn.Module | None, device: torch.device) -> None:
        self.scope, self.repairer, self.device = scope, repairer, device
        self.auditor = Auditor(scope, self._on_case, model)
        self.auditor.device_type, self.auditor.is_budgeted, self.auditor.backs_up = device.type, True, True
        self.is_on = scope.audits(device)
        self.audits = 0
        self._stack = contextlib.ExitStack()
        self._schedule = signatures.Schedule()
        self._batch: Any = None
        self._steps = self._first_batches = 0
        self._spent_before = self._cost = 0.0
        self._said: set[Any] = set()
        modules = () if model is None else model.modules()
        if self.is_on and scope.config.audit == "auto" and any(map(compiler.uses_inductor, modules)):
            self.is_on = False
            self._unchecked(
                "Steps are not audited, because an audit would run the compiled model eagerly, and so change its "
                "results in the last digits. Use audit='always' to accept that."
            )

    def begin(self, batch: Any, is_training: bool) -> None:
        """Watch everything until `end`, if this batch is due an audit."""
        if self.open(batch, is_training):
            with self._surviving():
                self._stack.callback(register_optimizer_step_post_hook(self.count_step).remove)
                self._stack.enter_context(self.auditor.active())

    def open(self, batch: Any, is_training: bool) -> bool:
        """Whether this batch is due an audit. If so, the caller switches the auditor on, and calls `end`."""
        self.end()
        if self.is_on:
            with self._surviving():
                if self._is_due((is_training, *signatures.signature([batch])), is_training):
                    self._spent_before, self.auditor.ran_out_of_time = self.scope.budget.spent, False
        return self._batch is not None

    @contextlib.contextmanager
    def _surviving(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._stack.close()
            self.is_on, self._batch = False, None
            self._unchecked(f"Audits broke, and are off for the rest of this stage ({brief(error)}).")

    @property
    def wants_step(self) -> bool:
        """Whether a training batch of a known shape would be audited now."""
        budget = self.scope.budget
        return self.is_on and (budget.left() >= LEAST_SECONDS if self._is_early else self._has_earned_one)

    @property
    def _is_early(self) -> bool:
        return self._steps < FIRST_STEPS and self._first_batches < MAX_FIRST_BATCHES

    @property
    def _has_earned_one(self) -> bool:
        return self.scope.budget.earned() > max(self._cost, LEAST_SECONDS)

    def _is_due(self, batch: Any, is_training: bool) -> bool:
        budget, plan = self.scope.budget, self._schedule
        is_early = is_training and self._is_early
        if is_early or (batch not in plan.done and plan.wants(batch)[1]):
            if budget.left() < LEAST_SECONDS:
                self._postponed()
                return False
            self._first_batches += is_early
        elif self._has_earned_one:
            self.auditor.forget()
        else:
            return False
        self._batch = batch
        return True

    def count_step(self, optimizer: Any, *_: Any) -> None:
        skipped = getattr(optimizer, "found_inf", None)  # GradScaler lets a fused optimizer skip the step itself
        with self.auditor.suspended() if current.watch is self.auditor else contextlib.nullcontext():
            is_real = not (skipped is not None and skipped) and any(g.get("lr", 1) != 0 for g in optimizer.param_groups)
            self._steps += is_real and not self.auditor.ran_out_of_time

    def end(self) -> None:
        self._stack.close()
        batch, self._batch = self._batch, None
        if batch is None:
            return
        self.audits += 1
        self._cost = max(self._cost, self.scope.budget.spent - self._spent_before)
        self.auditor.places.end_step()
        if self.auditor.ran_out_of_time:
            self._postponed()
        else:
            self._schedule.finish(batch)
        self.repairer.between_steps()
        for name in [name for name in self.auditor.overrides if self.repairer.intercepts(name)]:
            if self.auditor.overrides[name] is not Call.run:
                del self.auditor.overrides[name]

    def finish(self) -> None:
        self.end()
        for op, why in dict(self.auditor.gaps()).items():
            self._unchecked(f"{op} was not checked in full: {why}.", op)

    def _postponed(self) -> None:
        if "budget" not in self._said:
            self._said.add("budget")
            self._unchecked("audit_budget is spent, so some ops wait for a later step. Raise it to check them sooner.")

    def _unchecked(self, message: str, op: str | None = None) -> None:
        self.scope.emit("unchecked", "model", self.device, message, op)

    def _on_case(self, case: Case) -> Any:
        call, verdict = case.call, case.verdict
        subject = self.auditor.places.name(case.place, call)
        line = f" at {case.place.line}" if case.place.line else ""
        how = "is wrong" if verdict.status == "fault" else "is doubtful"
        why = f"{call.name} on {call.device.type} {how} in {case.place.phase}{line} ({call.describe()}): {verdict}."
        if (call.name, verdict.status) in self._said or self.repairer.has_left(call.name):
            return case.result
        self._said.add((call.name, verdict.status))
        if verdict.status != "fault":
            message = (
                f"{why} That is high for rounding, but no proof, so it is left as it is. See devicesafe.compare()."
            )
            self.scope.emit("fault", subject, call.device, message, call.name)
            return case.result
        suspicion = Suspicion(call.name, why=why, subject=subject, repair=Repair(None))
        result, remedy, outcome = case.result, None, "It is left as it is; on_fault='repair' would work around it."
        if self.scope.config.on_fault == "repair":
            result, remedy, outcome = self._repair(case, suspicion)
        suspicion.advice = self._save_reproducer(case, remedy)
        if remedy is not None:
            self.repairer.say_repaired(suspicion, call.device, remedy)
        if outcome:
            self.repairer.leave(suspicion, call.device, outcome)
        return result

    def _repair(self, case: Case, suspicion: Suspicion) -> tuple[Any, str | None, str]:
        """The call's right result, the remedy that gave it, and what is left to confess."""
        call, repair = case.call, suspicion.repair
        assert repair is not None
        with current.standing_aside():
            can_redo = case.sample.undo()
        result, remedy, outcome = case.result, None, ""
        if can_redo:
            try:
                result, remedy = _redo(repair, call, case.result)
            except Incurable:
                return call.run(), None, "It could NOT be repaired: no remedy gives the right result here."
            repair.first = remedy
        else:
            outcome = "It is repaired from now on, but this one call was too large to take back, and its result stands."
        self.repairer.adopt(suspicion, call.device)
        self.auditor.overrides[call.name] = functools.partial(self._run_repaired, suspicion)
        return result, remedy, outcome

    def _run_repaired(self, suspicion: Suspicion, call: Call) -> Any:
        """The op's other calls in this step. From the next one on, the repairer has them."""
        assert suspicion.repair is not None
        try:
            result, remedy = _redo(suspicion.repair, call)
        except Incurable:
            self.repairer.leave(suspicion, call.device, "It could NOT be repaired: no remedy gives the right result.")
            return call.run()
        self.repairer.say_repaired(suspicion, call.device, remedy)
        return result

    def _save_reproducer(self, case: Case, remedy: str | None) -> str:
        log = self.scope.log_file()
        folder = log.path.parent if log else _config.cache_dir() / "reproducers"
        try:
            with current.standing_aside(), _compat.unobserved():
                made = reproducer.make(case, remedy)
            return f"To report it, and a rule for it: {', '.join(map(str, reproducer.save(made, Path(folder))))}"
        except Exception as error:
            return f"No reproducer could be written ({brief(error)})."


def _redo(repair: Repair, call: Call, full: Any = None) -> tuple[Any, str]:
    """Repair a call from below autograd, where a fused forward op must keep the state that its backward will read."""
    if call.name not in remedies.FORWARD_OF.values():
        with current.handling(call.name):
            return repair.apply(call, Call.run)
    full = call.run() if full is None else full
    result, remedy = repair.apply(call, Call.run)
    count = 1 if call.name in references.ATTENTION else 3
    return (result if remedy == "contiguous" else copies.complete(call, tuple(result[:count]), full)), remedy
