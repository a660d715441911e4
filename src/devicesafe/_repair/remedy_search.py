"""Finding the cheapest remedy that is shown to give an op's right result."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import NamedTuple

from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call, Kernel, Signature, map_leaves
from devicesafe._dispatch.mode import suspended
from devicesafe._dispatch.retry_on_cpu import is_out_of_memory
from devicesafe._errors import DeviceSafeError
from devicesafe._repair import remedies
from devicesafe._repair.remedies import Attempt
from devicesafe._text import brief
from devicesafe._verify.checker import CheckedCall, Checker

MAX_PROOFS = 32  # calls on which a remedy's result is checked
_NEED_NO_PROOF: tuple[Attempt, ...] = ("cpu", "blocking", "patch")


class NoRemedyError(Exception):
    """No remedy gave the right result. The call's arguments are as they were."""


class CpuAgreesError(NoRemedyError):
    """The CPU's result fails the same check as the device's, so the check is to blame."""


class Repaired(NamedTuple):
    result: object
    remedy: Attempt


class RemedySearch:
    """Remembers which remedies have failed for one op, and on which calls the one in use has been shown right."""

    def __init__(self, candidates: Callable[[Call], list[Attempt]], checker: Checker) -> None:
        self._candidates, self._checker = candidates, checker
        self._failed: set[Attempt] = set()
        self._proven: set[Signature] = set()
        self._proofs = 0
        self._layouts: dict[Signature, object] = {}

    def run(
        self, call: Call, kernel: Kernel, *, above_autograd: bool = False, wrong: CheckedCall | None = None
    ) -> Repaired:
        """Run the call through the first remedy that works, or raise NoRemedyError.

        `wrong` is this very call, judged wrong and taken back. A remedy must then pass outright, the CPU included.
        """
        signature = call.signature()
        if wrong is not None:
            with suspended(hide_ops=True):
                self._layouts[signature] = map_leaves(wrong.result, copies.as_meta)
        errors: dict[Attempt, Exception] = {}
        for remedy in self._candidates(call):
            if remedy in self._failed:
                continue
            layout = self._layouts.get(signature)
            apply = functools.partial(
                remedies.apply, remedy, kernel=kernel, above_autograd=above_autograd, layout=layout
            )
            try:
                if wrong is None and not self._needs_proof(remedy, signature):
                    found: Repaired | None = Repaired(apply(call), remedy)
                else:
                    found = self._prove(remedy, call, apply, wrong)
            except (DeviceSafeError, NoRemedyError):
                raise
            except Exception as error:
                errors[remedy] = error
                continue
            if found is not None:
                # Only now is it clear that those errors were not the caller's own. Memory may be there next time.
                self._failed.update(name for name, error in errors.items() if not is_out_of_memory(error))
                return found
        if shortage := next(filter(is_out_of_memory, errors.values()), None):
            raise shortage
        raise NoRemedyError("; ".join(map(brief, errors.values())) or "no remedy gives the right result here")

    def _needs_proof(self, remedy: Attempt, signature: Signature) -> bool:
        return remedy not in _NEED_NO_PROOF and self._proofs < MAX_PROOFS and signature not in self._proven

    def _prove(self, remedy: Attempt, call: Call, apply: Kernel, wrong: CheckedCall | None) -> Repaired | None:
        checked = self._checker.check(call, apply)
        verdict = checked.verdict
        passes = not verdict.is_bad if wrong is None else verdict.status == "ok"
        if passes:
            self._proofs += 1
            if not verdict.is_all_zeros:
                self._proven.add(call.signature())
            return Repaired(checked.result, remedy)
        if not checked.undo():  # it wrote to more than a check may copy, so no other remedy can have this call
            self._fail(remedy)
            return Repaired(checked.result, remedy)
        if remedy == "cpu" and wrong is not None and not wrong.verdict.is_shared:
            raise CpuAgreesError(verdict.note)
        self._fail(remedy)
        return None

    def _fail(self, remedy: Attempt) -> None:
        self._failed.add(remedy)
        self._proven.clear()
        self._proofs = 0
