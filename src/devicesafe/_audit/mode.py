"""The dispatch mode of a watched step: each op is matched against the rules, and audited if it is due."""

from __future__ import annotations

import time
from collections.abc import Callable

import torch

from devicesafe._audit.auditor import Auditor
from devicesafe._context import RunContext
from devicesafe._dispatch import call_site
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.call_site import CallSite
from devicesafe._dispatch.mode import COMPILED, SECONDS_PER_OP, OpMode
from devicesafe._events import Code
from devicesafe._ops import spec_of
from devicesafe._repair import subjects
from devicesafe._repair.repairer import Repairer
from devicesafe._verify.verdict import Gap

_IGNORED = Gap(Code.OP_UNSUPPORTED, "the option `ignore` names it")


class StepMode(OpMode):
    """Without a `repairer` no rule applies, and without an `auditor` nothing is checked.

    A mode that is given `after_op` stays on between a script's hooks, and gives way to a trainer inside it.
    """

    def __init__(
        self,
        context: RunContext,
        model: torch.nn.Module | None,
        *,
        repairer: Repairer | None,
        auditor: Auditor | None,
        on_compiled_code: Callable[[], None],
        sees_into_metrics: bool = False,
        after_op: Callable[[], None] | None = None,
    ) -> None:
        super().__init__(sees_into_metrics=sees_into_metrics)
        self._context, self._repairer, self._auditor = context, repairer, auditor
        self._on_compiled_code, self._after_op, self._model = on_compiled_code, after_op, model
        self._sites = call_site.CallSiteTracker(model)

    def note_skipped(self, name: str, why: str) -> None:
        if name == COMPILED:
            self._on_compiled_code()
        elif self._auditor is not None and not self._context.rules.ignores(name):
            self._auditor.ledger.note_gap(name, Gap(Code.OP_UNSUPPORTED, why))

    def wants_whole(self, call: Call) -> bool:
        return (
            self._repairer is not None
            and self._repairer.find(call, lambda: self._name(self._sites.locate())) is not None
        )

    def handle(self, call: Call) -> object:
        context = self._context
        if self._after_op is not None:
            self._after_op()
            if self._repairer is not None and not self._repairer.is_innermost:
                return call.run()
            if self._auditor is not None and not self._auditor.covers(call):
                return call.run()  # the script's rules are applied by kernels, which need no mode
        if spec_of(call.op).computes_nothing:
            return call.run()
        if context.rules.ignores(call.name):
            if self._auditor is not None and self._auditor.covers(call):
                self._auditor.ledger.count(call, self._sites.locate()).gap = _IGNORED
            return call.run()
        started = time.perf_counter()
        site = self._sites.locate()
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
        return subjects.name_of(self._sites, site, self._model, call)
