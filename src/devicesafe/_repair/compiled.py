"""Rules and compiled code. A wrong op is repaired there only if the compiled graph still calls it."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch

from devicesafe._catalog.index import Match
from devicesafe._compat import dynamo, modes
from devicesafe._compat.dispatcher import OpOverload
from devicesafe._compat.inventory import Feature
from devicesafe._context import RunContext
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import suspended, thread_state
from devicesafe._events import Code
from devicesafe._repair.sites import InterceptedOps
from devicesafe._repair.suspects import Notice

SUBJECT = "compiled code"


class CompiledCode:
    """Matches the ops that the compiler traces against the rules. `is_in_force` says if this run is the thread's."""

    def __init__(self, context: RunContext, ops: InterceptedOps, is_in_force: Callable[[], bool]) -> None:
        self._context, self._ops, self._is_in_force = context, ops, is_in_force
        self._traced: dict[Match, torch.device] = {}
        self._called: set[Match] = set()
        self._graphs_before = dynamo.graphs_compiled()
        self._has_said = False

    @contextlib.contextmanager
    def watched(self) -> Iterator[None]:
        with contextlib.ExitStack() as stack:
            if self._context.supports(Feature.COMPILED):
                stack.enter_context(dynamo.on_traced_op(self._on_traced_op))
                stack.enter_context(dynamo.on_generated_code(self._on_generated_code))
            yield

    def _on_traced_op(self, op: object, args: tuple[object, ...], kwargs: dict[str, object]) -> None:
        if not isinstance(op, OpOverload) or thread_state.suspensions > 0 or not self._is_in_force():
            return
        call = Call(op, args, kwargs)
        if call.device.type not in self._ops.device_types or call.name not in self._context.rules.by_op(call.device):
            return
        if not (dynamo.is_inside_compiled_function() or modes.is_in_compiled_backward()):
            return  # the user's own fake tensors, which stand for nothing that will run
        with suspended(hide_ops=True):
            arguments = {name: dynamo.example_of(value) for name, value in call.arguments.items()}
            match = self._context.rules.match(call.name, arguments, call.device, in_metric=False)
        if match is not None and match.status.is_proven:
            self._traced.setdefault(match, call.device)
            self._ops.keep(call.name, call.device.type)

    def _on_generated_code(self) -> None:
        if not self._has_said and self._is_in_force():
            self.say_unchecked()

    def note_call(self, match: Match) -> None:
        """Note that a call which meets the rule has really run, and so has been dealt with."""
        self._called.add(match)

    def report(self) -> None:
        """Emit a `fault` event for each wrong op that was traced, and that the compiled code has not called."""
        if dynamo.graphs_compiled() > self._graphs_before and self._is_in_force():
            self.say_unchecked()
        while self._traced:
            match, device = self._traced.popitem()
            if match not in self._called:
                outcome = "It is inside a compiled region, where it is NOT repaired. Leave that part uncompiled."
                Notice.for_rule(self._context, match, SUBJECT, device).say_wrong(
                    Code.OP_WRONG_IN_COMPILED_CODE, outcome
                )

    def say_unchecked(self) -> None:
        if not self._has_said:
            self._has_said = True
            message = (
                "Compiled code runs as it is: its kernels are not checked, and a known fault is repaired only in an op "
                "that it leaves to torch. Check a compiled model with devicesafe.compare(model, args, compile=True)."
            )
            self._context.emit(Code.COMPILED_CODE, SUBJECT, self._ops.device_types[-1], message)
