"""The check's part in a `guard`, in a trainer's stage, and in a block that is audited."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Callable, Sequence

from devicesafe._checks.ops import ledger, reproducer
from devicesafe._checks.ops.auditor import Auditor, FailedCheck, ReplayHandler, StepHandler
from devicesafe._checks.ops.ledger import Ledger
from devicesafe._checks.ops.repairer import Repairer
from devicesafe._checks.ops.response import FailureResponse, blames_the_cpu, remember
from devicesafe._checks.ops.schedule import StepScheduler, describe_waiting
from devicesafe._checks.ops.timetable import Allowance
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.mode import OpHandler
from devicesafe._core.dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._core.events import Code, Event
from devicesafe._core.events.event import Details
from devicesafe._core.reports.stages import Work
from devicesafe._core.run import Check, Replay, Run, Step, Watcher
from devicesafe._core.terminal import ProgressLine
from devicesafe._verify import device_limits
from devicesafe._verify.checker import CheckedCall, Checker

_REMEDY = "The callbacks and guard(audit='always') repair it. For guard() alone, put its catalog_entry in a rule file."


class OpsCheck(Check):
    """Repairs the ops that rules list or that earlier runs have found wrong. An audit has no repairer."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self.repairer = None if run.kind == "audit" else Repairer(run)

    def on_change(self) -> None:
        if self.repairer is not None:
            self.repairer.on_change()

    def on_compiled_ops(self, calls: Sequence[Call]) -> None:
        if self.repairer is not None:
            self.repairer.match_compiled_ops(calls)

    def finish(self, work: Work) -> None:
        if self.repairer is not None and work.error is None:  # it may raise, and must not hide the user's error
            self.repairer.between_steps()

    def _replay_handler(self, replay: Replay, records: Ledger, respond: Callable[[FailedCheck], object]) -> OpHandler:
        def note(failure: FailedCheck) -> object:
            if failure.checked.verdict.status == "fault":
                replay.wrong_ops.append(failure.checked.call.name)
            return failure.checked.result

        records, on_failure = (Ledger(), respond) if replay.is_compiled_code_alike else (records, note)
        auditor = Auditor(records, Checker(keep_backups=True), on_failure, device_type=replay.device.type)
        return ReplayHandler(self.context, auditor, replay)

    def _finish_schedulers(self, schedulers: Sequence[StepScheduler], work: Work) -> None:
        for scheduler in schedulers:
            scheduler.finish()
        ops = [op for scheduler in schedulers for op in scheduler.ledger.records()]
        named = {event.op for event in self.context.tally.events() if event.kind == "unchecked"}
        work.audited_steps += sum(scheduler.audited_steps for scheduler in schedulers)
        work.coverage = ledger.coverage_by_device(ops)
        work.checked_earlier = sum(op.was_checked_earlier for op in ops)
        work.unchecked += ledger.describe_unchecked(ops, named)


class StageCheck(OpsCheck):
    """Also watches some of a trainer's steps, and audits those where `audit` asks for it."""

    repairer: Repairer

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.device is not None
        self._hooks = contextlib.ExitStack()  # of a watched step
        run.hold(self._hooks)
        self._scheduler = StepScheduler(run, self.repairer, run.device)

    def on_step_start(self, step: Step) -> Watcher | None:
        handler = self._scheduler.open(step.batch, step.is_training)
        if handler is not None and self.run.model is not None:
            self._hooks.enter_context(after_optimizer_steps(self._scheduler.count_step, this_thread_only=True))
            self._hooks.enter_context(self.repairer.workarounds.looking_for_muon(self.run.model))
        return handler

    def on_step_end(self) -> None:
        self._hooks.close()
        self._scheduler.end()
        self.repairer.between_steps()

    def watch_module_hook(self, name: str) -> Watcher | None:
        return self._scheduler.handler_for_hook(name)

    def audit_replay(self, replay: Replay) -> OpHandler | None:
        if not self.context.should_audit(replay.device):
            return None
        return self._replay_handler(replay, self._scheduler.ledger, self._scheduler.response)

    def finish(self, work: Work) -> None:
        self._finish_schedulers([self._scheduler], work)
        super().finish(work)


class BlockCheck(OpsCheck):
    """Also audits each distinct op of a block. In a `guard` it acts on what it finds, as a callback does."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        assert run.audit is not None
        self._audit, self._ledger = run.audit, Ledger()
        self._response = None if self.repairer is None else FailureResponse(self.context, self.repairer, self._ledger)
        self._failures: dict[tuple[str, str, str], Event] = {}  # by op, phase and status
        self._progress = ProgressLine("auditing")
        run.hold(self._progress)
        if self.repairer is not None:
            self.repairer.on_recurrence = self._on_recurrence

    def on_step_start(self, step: Step) -> Watcher:
        budget, repairs = self.context.budget, self.repairer is not None
        allowance = Allowance(budget, "first steps", advance=0.0) if self._audit.has_budget else None
        checker = Checker(budget.charge, keep_backups=repairs, tf32_device=self._audit.tf32_device, follows_step=True)
        auditor = Auditor(self._ledger, checker, self._on_failure, allowance=allowance, progress=self._progress)
        return StepHandler(self.run, self.run.sites, self.repairer, auditor)

    def audit_replay(self, replay: Replay) -> OpHandler:
        return self._replay_handler(replay, self._ledger, self._on_failure)

    def finish(self, work: Work) -> None:
        work.audited_steps, work.coverage = 1, ledger.coverage_by_device(self._ledger.records())
        work.failures += self._failures.values()
        for op, gap in self._ledger.gaps():
            lines = work.caveats if gap.code is Code.COMPILED_CODE else work.unchecked
            lines.append(f"{op}: {gap.why}.")
        if (waiting := describe_waiting(self._ledger, self.context.budget)) is not None:
            work.unchecked.append(waiting)
        super().finish(work)

    def _on_recurrence(self, checked: CheckedCall) -> None:
        """Count an op that an earlier run found wrong, and that the repairer has checked again."""
        sites = call_site.CallSiteTracker(self.run.model)
        site = sites.locate()
        self._count(FailedCheck(checked, site, call_site.name_of(sites, site, self.run.model, checked.call)))

    def _on_failure(self, failure: FailedCheck) -> object:
        if blames_the_cpu(self.context, self._ledger, failure):
            return failure.checked.result
        self._count(failure)
        if self._response is not None:
            return self._response.respond(failure)
        if self._audit.remembers:
            remember(self.context, failure)
        if self._audit.is_logged and self.context.log_file() is not None:
            call, message = failure.checked.call, f"{failure.explain()} An audit changes nothing."
            self.context.emit(_code_of(failure), failure.subject, call.device, message, call.name)
        return failure.checked.result

    def _count(self, failure: FailedCheck) -> None:
        key = (failure.checked.call.name, failure.site.phase, failure.checked.verdict.status)
        first = self._failures.get(key)
        self._failures[key] = (
            self._event_for(failure) if first is None else dataclasses.replace(first, count=first.count + 1)
        )

    def _event_for(self, failure: FailedCheck) -> Event:
        call, verdict, site = failure.checked.call, failure.checked.verdict, failure.site
        is_fault = verdict.status == "fault"
        match = self.context.rules.match(call.name, call.arguments, call.device, in_metric=True, probe=False)
        made, remedy = None, _REMEDY
        if match is not None and match.status.is_proven:
            repairs = "The callbacks and guard() repair it." if match.rule.can_repair else ""
            remedy = f"{repairs} {match.rule.advice}".strip()
        if is_fault:
            with device_limits.if_possible():
                made = reproducer.make(failure)
        cause = f"the kernel of {call.name} on {call.device.type}"
        details = Details(
            site.phase,
            cause,
            verdict.error,
            verdict.allowed,
            site.line,
            call.describe(),
            remedy if made else None,
            made,
        )
        message = f"{call.name} on {call.device.type} is {'wrong' if is_fault else 'doubtful'}: {verdict}."
        rule = None if match is None else match.rule.id
        return Event.of(_code_of(failure), failure.subject, call.device, message, call.name, rule, details)


def _code_of(failure: FailedCheck) -> Code:
    return Code.OP_WRONG if failure.checked.verdict.status == "fault" else Code.OP_DOUBTFUL
