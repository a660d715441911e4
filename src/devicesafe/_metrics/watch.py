"""A watched call of a metric: each op is matched against the catalogue, and compared with the CPU.

Ops are checked one by one, on their own inputs. So the metric's code runs once, whatever it draws or changes; the op
to blame is known; and a wrong result is replaced before anything reads it.
"""

from __future__ import annotations

import contextlib
import dataclasses
import time
from collections import Counter
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch.utils.weak import WeakIdKeyDictionary

from devicesafe import _compat, _trees
from devicesafe._catalog import advisor
from devicesafe._catalog.rules import Rule, Standing
from devicesafe._context import Scope
from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call, size_in_bytes
from devicesafe._dispatch.mode import OpMode
from devicesafe._dispatch.retry_on_cpu import Tolerant
from devicesafe._errors import brief
from devicesafe._placement import host_copy
from devicesafe._verify import comparison_rules, judge

MAX_BYTES = 2 << 30  # of one op's inputs; a larger op is reported as unchecked
MAX_REPEATS = 32  # checks of one op and shape, in a metric that loops over classes or queries
LEAST_SECONDS = 5.0  # that a watched call may spend, whatever is left of the budget
_COPIES = ("aten::_to_copy", "aten::copy_")
# Zeros from these say nothing about the batch.
_OFTEN_ZERO = ("clone", "_to_copy", "copy_", "fill_", "zero_", "min", "amin", "nonzero", "index", "masked_select")


@dataclasses.dataclass(frozen=True)
class Cause:
    """Why work cannot stay on the device."""

    why: str
    advice: str
    op: str | None = None
    rule: str | None = None
    lasting: bool = True  # False for a rule that holds for some arguments only
    float64: bool = False


class Restart(BaseException):
    """Abandons a call that should not go on on the device at all. No `except Exception` in a metric can catch it."""


def no_float64(device: torch.device, what: str = "it needs float64") -> Cause:
    return Cause(
        f"{what}, which {device.type} lacks.",
        "Nothing needs doing unless this is too slow.",
        rule=f"{device.type}-no-float64",
        float64=True,
    )


def refused(device: torch.device, what: str, error: Exception, op: str | None = None) -> Cause:
    if isinstance(error, NotImplementedError):
        rule = "mps-missing-ops" if device.type == "mps" else None
        return Cause(
            f"{what} has no kernel on {device.type} ({brief(error)}).", "A newer torch may have one.", op, rule
        )
    advice = "Make that code work on any device to keep the metric there."
    return Cause(f"{what} fails on {device.type}, and works on the CPU ({brief(error)}).", advice, op)


class Watch(OpMode):
    """Collects the `causes` to leave `device`. If `reroute`, the call itself already gets the CPU's results."""

    def __init__(self, scope: Scope, device: torch.device, *, compare: bool, can_restart: bool = False) -> None:
        super().__init__()
        self.scope, self.device, self.compare, self.can_restart = scope, device, compare, can_restart
        self.reroute = scope.config.fallback != "never" and device.type != "cpu"
        self.distrust: Cause | None = None  # if set, any op that computes something is a cause
        self.causes: dict[tuple[str | None, str | None], Cause] = {}
        self.unchecked: dict[str | None, str] = {}
        self.convolves = self.ran_out_of_time = False
        self.functions = Tolerant(self._refused, self._avoid)
        self._informative: dict[str, bool] = {}
        self._repeats: Counter[Any] = Counter()
        self._standings: dict[Rule, Standing] = {}
        self._copies = WeakIdKeyDictionary()
        self._seconds = max(scope.budget.left(), LEAST_SECONDS)

    @property
    def is_conclusive(self) -> bool:
        """False if some op gave nothing but zeros, which a wrong kernel might give too."""
        return all(self._informative.values())

    @contextlib.contextmanager
    def active(self) -> Iterator[None]:
        with super().active(), self.functions:
            yield

    @contextlib.contextmanager
    def suspended(self) -> Iterator[None]:
        self.functions.paused = True
        try:
            with super().suspended():
                yield
        finally:
            self.functions.paused = False
            self._copies.clear()

    def add(self, cause: Cause) -> None:
        self.causes.setdefault((cause.op, cause.rule), cause)

    def passed_over(self, call: Call) -> None:
        if self.compare and not call.info.is_view:
            self.unchecked.setdefault(call.name, "its tensors are sparse, nested or of a subclass")

    def handle(self, call: Call) -> Any:
        try:
            return self._handle(call)
        except NotImplementedError as error:
            if call.device.type == "cpu" or not call.name.startswith("aten::") or self.scope.advisor.ignores(call.name):
                raise
            cause = refused(self.device, call.name, error, call.name)
            if not self.reroute:
                self.add(cause)
                raise
            result = copies.on_cpu(call)
            self.add(cause)
            return result
        finally:
            if call.written:
                self._copies.clear()

    def _handle(self, call: Call) -> Any:
        name = call.name
        if (
            call.device.type != self.device.type
            or comparison_rules.computes_nothing(call)
            or self.scope.advisor.ignores(name)
        ):
            return call.run()
        self.convolves |= name == "aten::convolution"
        is_transfer = (
            name in _COPIES and len({t.dtype for t in call.tensors} | {call["dtype"] or call.args[0].dtype}) == 1
        )
        rule = self._match(name, call.arguments)
        if rule and self.reroute and self.can_restart and "memory" in rule.symptom:
            raise Restart
        if self.distrust and not is_transfer:
            self.add(self.distrust)
        if rule or (name, None) in self.causes or (self.distrust and not is_transfer):
            return copies.on_cpu(call) if self.reroute else call.run()
        return self._compared(call) if self.compare and not is_transfer and self._can_compare(call) else call.run()

    def _match(self, name: str, arguments: dict[str, Any]) -> Rule | None:
        listed = self.scope.advisor.by_op(self.device).get(name, ())
        rules = [rule for rule, op in listed if rule.fires_on(op, arguments)]
        if unsettled := [rule for rule in rules if rule not in self._standings]:
            self._standings.update(self.scope.advisor.standings(unsettled, self.device))
        rule = next((rule for rule in rules if self._standings[rule].live), None)
        if rule:
            why = f"{name} on {self.device.type} {advisor.explain(rule, self._standings[rule])}"
            advice = (
                f"See `devicesafe explain {rule.id}`."
                if rule.builtin
                else rule.advice or "Remove the rule once it is fixed."
            )
            self.add(Cause(why, advice, name, rule.id, lasting=not rule.when or "memory" in rule.symptom))
        return rule

    def _avoid(self, function: str, args: Any, kwargs: Any) -> bool:
        """A user's rule may name a function such as `argsort`, which reaches a dispatch mode only in pieces."""
        name = f"aten::{function}"
        if name not in self.scope.advisor.by_op(self.device):
            return False
        ops = _compat.overloads(name)
        if not _compat.only_composes(name, self.device.type):
            return False
        if not any(tensor.device.type == self.device.type for tensor in _trees.tensors((args, kwargs))):
            return False
        return self._match(name, {**Call(ops[0], args).arguments, **kwargs}) is not None and self.reroute

    def _refused(self, function: str, error: Exception, needs_float64: bool) -> bool:
        cause = no_float64(self.device) if needs_float64 else refused(self.device, f"its call of {function}()", error)
        if cause.rule in self.scope.config.ignore or self.scope.advisor.ignores(f"aten::{function}"):
            return False
        if self.reroute or not self.causes:
            self.add(cause)
        return self.reroute

    def _can_compare(self, call: Call) -> bool:
        if reason := comparison_rules.why_not_repeated(call):
            self.unchecked[call.name] = reason
        key = call.signature()
        self._repeats[key] += 1
        if self._repeats[key] > MAX_REPEATS or call.name in self.unchecked:
            return False
        if size_in_bytes(call.tensors) > MAX_BYTES:
            self.unchecked[call.name] = f"its inputs are larger than {MAX_BYTES >> 30} GiB"
            return False
        self.ran_out_of_time |= self._seconds <= 0
        return not self.ran_out_of_time

    def _compared(self, call: Call) -> Any:
        host = verdict = None
        with self._checking(call):
            host = copies.to_host(call, self._copy)
        result = call.run()
        if host is not None:
            with self._checking(call):
                if call.written:
                    self._copies.clear()
                found = [self._copy(x) if isinstance(x, Tensor) else x for x in judge.results(call, result)]
                verdict = judge.judge(host, found, trust_cpu=self.device.type != "cpu")
        if verdict is None:
            return result
        if verdict.status == "unchecked":
            self.unchecked[call.name] = verdict.note
        elif _should_say_something(call, found):
            self._informative[call.name] = self._informative.get(call.name, False) or not verdict.trivial
        if not verdict.is_bad:
            return result
        against = "float64" if self.device.type == "cpu" else "the CPU"
        why = f"{call.name} on {self.device.type} disagrees with {against} on the same inputs ({call.describe()})"
        why = f"{why}: {verdict}."
        self.add(
            Cause(why, "No rule lists this fault: please report it to PyTorch, and try another release.", call.name)
        )
        return copies.on_cpu(call, host, result) if self.reroute else result

    @contextlib.contextmanager
    def _checking(self, call: Call) -> Iterator[None]:
        """Charge the block to the budget. If it breaks, that op goes unchecked and the run goes on."""
        started = time.perf_counter()
        try:
            yield
        except Exception as error:
            self.unchecked[call.name] = f"the check itself failed ({brief(error)})"
        finally:
            seconds = time.perf_counter() - started
            self._seconds -= seconds
            self.scope.budget.spent += seconds

    def _copy(self, tensor: Tensor) -> Tensor:
        if tensor not in self._copies:
            self._copies[tensor] = host_copy(tensor)
        return self._copies[tensor]


def _should_say_something(call: Call, found: list[Any]) -> bool:
    short = call.name.removeprefix("aten::")
    if not call.tensors or short in _OFTEN_ZERO or short.startswith("new_") or short.endswith("_like"):
        return False
    return any(isinstance(x, Tensor) and x.numel() and x.dtype != torch.bool for x in found)
