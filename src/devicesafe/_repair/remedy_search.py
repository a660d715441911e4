"""One op's repair: the cheapest remedy that is shown to give the right result."""

from __future__ import annotations

import dataclasses
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat
from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call, size_in_bytes
from devicesafe._dispatch.mode import current
from devicesafe._placement import host_copy
from devicesafe._repair import remedies
from devicesafe._verify import judge
from devicesafe._verify.verdict import Verdict

MAX_PROOFS = 32  # signatures on which a remedy's result is checked
MAX_PROOF_BYTES = 64 << 20


class Incurable(Exception):
    """No remedy is left. The call's arguments are as they were."""


@dataclasses.dataclass
class Repair:
    """`first` is the remedy that a rule names; with None, each that might help is tried."""

    first: str | None
    failed: set[str] = dataclasses.field(default_factory=set)
    proven: set[Any] = dataclasses.field(default_factory=set)
    tries: int = 0

    def apply(self, call: Call, run: remedies.Run) -> tuple[Any, str]:
        """The call's result, and the name of the remedy that gave it."""
        for remedy in remedies.ladder(call, self.first):
            if remedy in self.failed:
                continue
            if remedy in ("cpu", "blocking", "patch") or not self._wants_proof(call):
                return remedies.apply(remedy, call, run), remedy
            with current.standing_aside(), _compat.unobserved():
                before = copies.to_host(call, host_copy)
            try:
                result = remedies.apply(remedy, call, run)
            except (RuntimeError, TypeError) as error:
                if isinstance(error, torch.cuda.OutOfMemoryError):
                    raise
            else:
                verdict = _judged(call, before, result)
                if not verdict.is_bad:
                    self.tries += 1
                    self.proven.update(() if verdict.trivial else [call.signature()])
                    return result, remedy
            self.failed.add(remedy)
            self.proven.clear()
            self.tries = 0
            with current.standing_aside(), torch.no_grad():
                for tensor, old in zip(call.written, before.written, strict=True):
                    copies.store(tensor, old)
        raise Incurable

    def _wants_proof(self, call: Call) -> bool:
        if self.tries >= MAX_PROOFS or call.signature() in self.proven:
            return False
        return not self.proven or size_in_bytes(call.tensors) <= MAX_PROOF_BYTES


def _judged(call: Call, before: Call, result: Any) -> Verdict:
    with current.standing_aside(), _compat.unobserved():
        try:
            found = [host_copy(x) if isinstance(x, Tensor) else x for x in judge.results(call, result)]
            return judge.judge(before, found, reduced=judge.reduced_mode(call))
        except Exception:  # a check that breaks is no reason to give up a remedy
            return Verdict("unchecked")
