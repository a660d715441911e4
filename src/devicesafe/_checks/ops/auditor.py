"""Checking each distinct op of real steps against float64, on that op's own inputs."""

from __future__ import annotations

import dataclasses
import time
from collections.abc import Callable

import torch

from devicesafe._checks.ops.ledger import Ledger, Record
from devicesafe._checks.ops.repairer import Repairer
from devicesafe._checks.ops.timetable import Allowance
from devicesafe._core.compat import autograd
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.call_site import CallSite, CallSiteTracker
from devicesafe._core.dispatch.mode import COMPILED, SECONDS_PER_OP, OpHandler, suspended
from devicesafe._core.events import Code
from devicesafe._core.op_specs import spec_of
from devicesafe._core.run import Replay, Run
from devicesafe._verify.checker import CheckedCall, Checker
from devicesafe._verify.verdict import Gap


@dataclasses.dataclass(frozen=True)
class FailedCheck:
    """A call that was judged wrong or doubtful. `subject` is the path of its module."""

    checked: CheckedCall
    site: CallSite
    subject: str

    def explain(self) -> str:
        call, verdict = self.checked.call, self.checked.verdict
        how = "wrong" if verdict.status == "fault" else "doubtful"
        line = f" at {self.site.line}" if self.site.line else ""
        everywhere = " The CPU's kernel does the same." if verdict.is_shared and call.device.type != "cpu" else ""
        what = f"{call.name} on {call.device.type} is {how} in {self.site.phase}{line}: {verdict}."
        return f"{what}{everywhere} Its inputs were {call.describe()}."


class Auditor:
    """Changes no result itself. What `on_failure` returns becomes the result of a call that failed its check.

    With `device_type`, ops on other devices are left alone. With an `allowance`, it checks only what that permits.
    """

    def __init__(
        self,
        ledger: Ledger,
        checker: Checker,
        on_failure: Callable[[FailedCheck], object],
        *,
        device_type: str | None = None,
        allowance: Allowance | None = None,
        progress: Callable[[str], None] = lambda op: None,
    ) -> None:
        self.ledger, self._checker, self._on_failure = ledger, checker, on_failure
        self._device_type, self.allowance, self._progress = device_type, allowance, progress

    def covers(self, call: Call) -> bool:
        return self._device_type in (None, call.device.type)

    def run(self, call: Call, site: CallSite, name_subject: Callable[[], str]) -> object:
        """Run a call, and check it if it is due."""
        record = self.ledger.count(call, site)
        try:
            return self._run(record, call, site, name_subject)
        except BaseException as error:
            self.ledger.note_error(record, error)
            raise

    def _run(self, record: Record, call: Call, site: CallSite, name_subject: Callable[[], str]) -> object:
        allowance, novelty = self.allowance, self.ledger.novelty(record, call, site)
        if novelty is None or not (allowance is None or allowance.permits(novelty, (call.name, call.size_class()))):
            return self._checker.run_unchecked(call, more_checks_follow=allowance is None or not allowance.has_refused)
        self._progress(call.name)
        checked = self._checker.check(call)
        with suspended(hide_ops=True):
            self.ledger.note(record, site, checked)
        if checked.verdict.is_bad:
            return self._on_failure(FailedCheck(checked, site, name_subject()))
        return checked.result


class StepHandler(OpHandler):
    """Runs a watched step's ops. Without a `repairer` no rule applies, and without an `auditor` nothing is checked.

    Only a script's has `on_scripts_op`, which is called before each op. It stays on between the script's hooks, and
    gives way to a trainer inside it.
    """

    def __init__(
        self,
        run: Run,
        sites: CallSiteTracker,
        repairer: Repairer | None,
        auditor: Auditor | None,
        on_scripts_op: Callable[[], None] | None = None,
    ) -> None:
        self._context, self._model, self._sites = run.context, run.model, sites
        self._repairer, self._auditor, self._on_scripts_op = repairer, auditor, on_scripts_op

    def on_skipped(self, name: str, why: str) -> None:
        if self._auditor is None or self._context.rules.ignores(name):
            return
        if name != COMPILED:
            self._auditor.ledger.note_gap(name, Gap(Code.OP_UNSUPPORTED, why))
        elif not self._context.has_check("compiled"):
            self._auditor.ledger.note_gap(name, Gap(Code.COMPILED_CODE, "the check of compiled code is off"))

    def skip_decomposition(self, call: Call) -> bool:
        return (
            self._repairer is not None
            and self._repairer.find(call, lambda: self._name(self._sites.site_of(call))) is not None
        )

    def handle(self, call: Call) -> object:
        context = self._context
        if self._on_scripts_op is not None:
            self._on_scripts_op()
            if self._repairer is not None and not self._repairer.is_innermost:
                return call.run()
            if self._auditor is not None and not self._auditor.covers(call):
                return call.run()  # the script's rules are applied by kernels, which need no mode
        if spec_of(call.op).computes_nothing:
            return call.run()
        if context.rules.ignores(call.name):
            if self._auditor is not None and self._auditor.covers(call):
                self._auditor.ledger.note_ignored(call, self._sites.site_of(call))
            return call.run()
        started = time.perf_counter()
        site = self._sites.site_of(call)
        is_ignored = call_site.is_inside(context.ignored_metrics)
        context.budget.charge(time.perf_counter() - started + SECONDS_PER_OP)
        if is_ignored:
            return call.run()
        if self._repairer is not None and self._repairer.is_innermost:
            suspect = self._repairer.find(call, lambda: self._name(site))
            if suspect is not None:
                return self._repairer.run(suspect, call, Call.run)
        if self._auditor is None or not self._auditor.covers(call):
            return call.run()
        return self._auditor.run(call, site, lambda: self._name(site, call))

    def _name(self, site: CallSite, call: Call | None = None) -> str:
        return call_site.name_of(self._sites, site, self._model, call)


class ReplayHandler(OpHandler):
    """Audits the ops of a compiled graph's eager replay."""

    def __init__(self, context: RunContext, auditor: Auditor, replay: Replay) -> None:
        self._rules, self._auditor, self._replay = context.rules, auditor, replay
        self._outer_node = autograd.current_node()

    def handle(self, call: Call) -> object:
        if spec_of(call.op).computes_nothing or self._rules.ignores(call.name) or not self._auditor.covers(call):
            return call.run()
        is_forward = torch.is_grad_enabled() or autograd.current_node() is self._outer_node
        site = CallSite("forward" if is_forward else "backward", line=self._replay.location or None)
        return self._auditor.run(call, site, lambda: self._replay.name)
