"""Checking each distinct op of real steps against float64, on that op's own inputs."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable

from devicesafe._audit.ledger import Ledger
from devicesafe._audit.timetable import Allowance
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.call_site import CallSite
from devicesafe._dispatch.mode import suspended
from devicesafe._verify.checker import CheckedCall, Checker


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
        record, allowance = self.ledger.count(call, site), self.allowance
        novelty = self.ledger.novelty(record, call, site)
        if novelty is None or not (allowance is None or allowance.permits(novelty, (call.name, call.size_class()))):
            return self._checker.run_unchecked(call, more_checks_follow=allowance is None or not allowance.has_refused)
        self._progress(call.name)
        checked = self._checker.check(call)
        with suspended(hide_ops=True):
            self.ledger.note(record, site, checked)
        if checked.verdict.is_bad:
            return self._on_failure(FailedCheck(checked, site, name_subject()))
        return checked.result
