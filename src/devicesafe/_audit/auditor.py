"""The dispatch mode that checks each distinct op of a real step against float64, on that op's own inputs."""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Callable, Iterator
from typing import Any

import torch

from devicesafe import _compat
from devicesafe._catalog import host
from devicesafe._context import Scope
from devicesafe._dispatch import call_site
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import OpMode, current
from devicesafe._errors import brief
from devicesafe._verify import comparison_rules, judge
from devicesafe._verify.check import Sample
from devicesafe._verify.verdict import Verdict

TRIES = 8  # for a signature whose results are all zeros, or too ill-conditioned to judge
SMALL = 1 << 15  # elements; such a call is cheap enough to check in each of several modules
MODULES = 8
STEPS = 3  # optimizer steps after which such signatures, and those with a constant input, are checked again
MAX_SIGNATURES = 20_000


@dataclasses.dataclass
class Case:
    """A call that was judged wrong, or doubtful."""

    call: Call
    sample: Sample
    result: Any
    verdict: Verdict
    place: call_site.Place


class Auditor(OpMode):
    """Changes no result itself. What `on_case` returns becomes the result of a call that was judged bad."""

    def __init__(self, scope: Scope, on_case: Callable[[Case], Any], model: torch.nn.Module | None = None) -> None:
        super().__init__()
        self.scope, self.on_case = scope, on_case
        self.device_type: str | None = None  # None for every device
        self.tf32_of: str | None = None  # the kind of device whose TF32 switches hold, if not the op's own
        self.devices: set[str] = set()
        self.watches_metrics = False  # also inside wrapped metrics, which otherwise check themselves
        self.is_budgeted = self.backs_up = self.ran_out_of_time = False
        self.progress: Callable[[str], None] | None = None
        self.overrides: dict[str, Callable[[Call], Any]] = {}  # ops that are run another way, unchecked
        self.places = call_site.Places(model)
        self.unchecked: dict[tuple[str, str], None] = {}  # (op, why)
        self.calls: Counter[Any] = Counter()  # by signature, as are the next two
        self.checked: set[Any] = set()
        self.sliced: set[Any] = set()
        self._tries: Counter[Any] = Counter()
        self._modules: dict[Any, set[int]] = {}
        self._zeros: set[Any] = set()
        self._weak: set[Any] = set()
        self._again: set[Any] = set()
        self._phase, self._steps = "", 0
        self._op_seconds = 0.0

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with super().active():
            if self.watches_metrics:
                current.watch = None
            yield

    def forget(self) -> None:
        """Check every op afresh."""
        for memory in (self.calls, self.checked, self.sliced, self._tries, self._modules, self._zeros, self._weak):
            memory.clear()

    def coverage(self) -> dict[str, int]:
        return {
            "calls": sum(self.calls.values()),
            "calls_covered": sum(self.calls[key] for key in self.checked),
            "distinct": len(self.calls),
            "distinct_checked": len(self.checked),
            "distinct_in_part": len(self.sliced & self.checked),
        }

    def gaps(self) -> list[tuple[str, str]]:
        """What could not be checked, as (op, why)."""
        names = {_compat.op_name(key[0]) for key in self.checked}
        zeros = sorted({_compat.op_name(key[0]) for key in self._zeros} - names)
        return [*self.unchecked, *((name, "it gave only zeros, which proves nothing") for name in zeros)]

    def passed_over(self, call: Call) -> None:
        if not (call.info.is_view or comparison_rules.computes_nothing(call) or call.device.type == "meta"):
            self.unchecked[call.name, "its tensors are sparse, nested, quantised or of a subclass"] = None

    def handle(self, call: Call) -> Any:
        if current.aside and current.watch is not None and current.watch is not self:
            return call.run()  # a metric's own check
        if self.device_type not in (None, call.device.type) or comparison_rules.computes_nothing(call):
            return call.run()
        if call_site.is_inside(self.scope.left_alone):
            return call.run()
        if call.name in self.overrides:
            return self.overrides[call.name](call)
        if self.scope.advisor.ignores(call.name):
            return call.run()
        started, self._op_seconds = time.perf_counter(), 0.0
        try:
            return self._handle(call)
        finally:
            self.scope.budget.spent += time.perf_counter() - started - self._op_seconds

    def _run(self, call: Call) -> Any:
        started = time.perf_counter()
        try:
            return call.run()
        finally:
            self._op_seconds = time.perf_counter() - started

    def _handle(self, call: Call) -> Any:
        place = sample = outcome = key = None
        with self._checking(call):
            place, key = self.places.here(), call.signature()
            if len(self.calls) >= MAX_SIGNATURES:
                self.forget()
            self.calls[key] += 1
            self._follow_steps(place.phase)
            if self._is_due(call, key, place):
                if self.progress:
                    self.progress(call.name)
                sample = Sample(call, self.backs_up)
        result = self._run(call)
        if sample is None or place is None:
            return result
        with self._checking(call):
            outcome = sample.judge(result, judge.reduced_mode(call, self.tf32_of))
            self._note(call, key, place, sample, outcome)
        return self.on_case(Case(call, sample, result, outcome, place)) if outcome and outcome.is_bad else result

    def _follow_steps(self, phase: str) -> None:
        """Zero biases, unit gains and empty optimizer states hide faults. After a step they are gone: look again."""
        if self._phase == "optimizer" != phase and self._steps < STEPS:
            self._steps += 1
            self._again, self._weak = self._weak, set()
            for key in (*self._again, *(self._tries.keys() - self.checked)):
                del self._tries[key]
        self._phase = phase

    def _is_due(self, call: Call, key: Any, place: call_site.Place) -> bool:
        if self._tries[key] >= TRIES + MODULES or (key not in self.checked and self._tries[key] >= TRIES):
            return False
        if key in self.checked and key not in self._again:
            seen = self._modules.get(key)
            if seen is None or place.identity(call) in seen or len(seen) >= MODULES:
                return False
        if reason := comparison_rules.why_not_repeated(call):
            self.unchecked[call.name, reason] = None
            return False
        if call.device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            self.unchecked[call.name, "it is being captured in a CUDA graph"] = None
            return False
        self.ran_out_of_time |= self.is_budgeted and self.scope.budget.left() <= 0
        return not self.ran_out_of_time

    def _note(self, call: Call, key: Any, place: call_site.Place, sample: Sample, outcome: Verdict) -> None:
        is_small = sum(tensor.numel() for tensor in call.tensors) <= SMALL
        self._tries[key] += 1 if is_small or outcome.trivial else TRIES // 2
        self._again.discard(key)
        if sample.has_constant_input():
            self._weak.add(key)
        self.unchecked.update({(call.name, why): None for why in outcome.gaps})
        if outcome.status == "unchecked":
            self.unchecked[call.name, outcome.note] = None
        elif outcome.trivial and _could_be_more(call):
            self._zeros.add(key)
        else:
            self.checked.add(key)
            self.devices.add(host.current(call.device).label)
            self.sliced.update(() if sample.is_whole else [key])
            if is_small:
                self._modules.setdefault(key, set()).add(place.identity(call))

    @contextlib.contextmanager
    def _checking(self, call: Call) -> Iterator[None]:
        try:
            with current.standing_aside(), _compat.unobserved():
                yield
        except Exception as error:  # that op goes unchecked from now on, and the run goes on
            self.unchecked[call.name, f"the check itself failed ({brief(error)})"] = None
            self.overrides[call.name] = Call.run


def _could_be_more(call: Call) -> bool:
    """Whether other inputs could have made the result more than zeros."""
    name = call.name.removeprefix("aten::")
    makes_constants = name in ("zero_", "fill_") or name.endswith("_like") or name.startswith("new_")
    return not makes_constants and any(tensor.is_floating_point() and tensor.numel() for tensor in call.tensors)
