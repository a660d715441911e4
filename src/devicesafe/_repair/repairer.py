"""Catching the ops that rules name, in forward, backward and the optimizer, and acting as `on_fault` says."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook

from devicesafe import _compat
from devicesafe._catalog import advisor, probes
from devicesafe._catalog.rules import REMEDIES, Rule, Standing
from devicesafe._compat import OpOverload, compiler
from devicesafe._compat.kernels import Interception, Real
from devicesafe._context import Scope
from devicesafe._dispatch import call_site
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.mode import current
from devicesafe._errors import DeviceSafeError, brief
from devicesafe._repair import remedies, torch_workarounds
from devicesafe._repair.remedy_search import Incurable, Repair

PATIENCE = 300  # calls of an op with other arguments, after which a rule without proof stops watching it


@dataclasses.dataclass
class Suspicion:
    """A reason to distrust an op on one device: a rule, or a fault that an audit found."""

    op: str
    rule: Rule | None = None
    listed: str = ""  # the name under which the rule lists the op
    why: str = ""
    advice: str = ""
    subject: str = ""
    standing: Standing | None = None
    misses: int = 0
    repair: Repair | None = None


class Repairer:
    """Active inside its `with` block. Of nested ones, only the innermost is."""

    _active: list[Repairer] = []  # noqa: RUF012

    def __init__(self, scope: Scope, device_types: list[str], model: torch.nn.Module | None = None) -> None:
        self.scope, self.device_types, self.model = scope, device_types, model
        self._suspicions: dict[tuple[str, torch.device], list[Suspicion]] = {}
        self._kernels: dict[str, Interception] = {}
        self._wanted = self._listed_ops()
        self._idle: set[str] = set()
        self._left: set[str] = set()
        self._in_flight = 0
        self._traced: dict[tuple[str, torch.device], Suspicion] = {}
        self._graphs = compiler.graphs_compiled()
        self._said_compiled = False
        self._stack = contextlib.ExitStack()

    def _listed_ops(self) -> set[str]:
        return {
            remedies.FORWARD_OF.get(name, name) if rule.remedy != "warn" else name
            for rule in self.scope.advisor.rules
            if rule.device.replace("rocm", "cuda") in ("any", *self.device_types)
            and not rule.by_design
            and rule.phases != ("metric",)
            and (rule.probe or rule.may_hold(str(torch.__version__)))
            for name in advisor.op_names(rule)
            if not self.scope.advisor.ignores(name)
        }

    @property
    def is_innermost(self) -> bool:
        return bool(self._active) and self._active[-1] is self

    def add_device(self, kind: str) -> None:
        if kind not in self.device_types:
            self.device_types = [*self.device_types, kind]
            self._wanted |= self._listed_ops()
            self._idle.clear()
            if self.is_innermost:
                self._uninstall()
                self._install()

    def __enter__(self) -> Repairer:
        if self._active:
            self._active[-1]._uninstall()
        self._active.append(self)
        self._install()
        return self

    def __exit__(self, *exception: Any) -> None:
        was_innermost = self.is_innermost
        self._active.remove(self)
        self._uninstall()
        if self._active and was_innermost:
            self._active[-1]._install()
        self._report_compiled(may_raise=exception[0] is None)

    def _install(self) -> None:
        for name in sorted(self._wanted):
            self._intercept(name)
        self._stack.callback(register_optimizer_step_post_hook(lambda *_: self._after_step()).remove)
        self._stack.enter_context(compiler.on_trace(self._on_trace))
        self._stack.enter_context(compiler.on_generated_code(self.say_compiled))
        torch_workarounds.install(
            self._stack, self.device_types, self._decide_patch, self.scope.config.on_fault == "repair"
        )

    def _uninstall(self) -> None:
        self._stack.close()
        while self._kernels:
            self._kernels.popitem()[1].remove()

    def _intercept(self, name: str) -> None:
        if name in self._kernels or not _compat.overloads(name):
            return
        above = [t for t in self.device_types if name in remedies.ABOVE_AUTOGRAD or _compat.only_composes(name, t)]
        kernel = self._kernels[name] = Interception(name, functools.partial(self._handle, name), above)
        if kernel.is_empty and any(name in rule.ops and not rule.builtin for rule in self.scope.advisor.rules):
            message = f"{name} makes new tensors, and such an op cannot be watched or repaired outside metrics."
            self.scope.emit("unchecked", "model", self.device_types[-1], message, name)

    def _after_step(self) -> None:
        if not _compat.is_compiling() and current.watch is None:  # else an audited step is still going on
            self.between_steps()

    def between_steps(self) -> None:
        """Kernels are added and removed only here, where none of them is running."""
        if not self.is_innermost or self._in_flight:
            return
        for name in self._idle:
            self._wanted.discard(name)
            if kernel := self._kernels.pop(name, None):
                kernel.remove()
        self._idle.clear()
        for name in self._wanted - self._kernels.keys():
            self._intercept(name)
        self._report_compiled(may_raise=True)

    def intercepts(self, op: str) -> bool:
        kernel = self._kernels.get(remedies.FORWARD_OF.get(op, op))
        return kernel is not None and not kernel.is_empty

    def has_left(self, op: str) -> bool:
        """Whether the op has already been reported as wrong and unrepaired."""
        return op in self._left and self.scope.config.on_fault != "repair"

    def adopt(self, suspicion: Suspicion, device: torch.device) -> None:
        """Repair an op that an audit found wrong, from the next step on."""
        name = remedies.FORWARD_OF.get(suspicion.op, suspicion.op)
        if name != suspicion.op:  # from now on it is repaired with its forward, by other remedies
            suspicion = dataclasses.replace(suspicion, repair=Repair(None, failed={"contiguous", "upcast"}))
        self._suspicions_of(name, device).insert(0, suspicion)
        self._wanted.add(name)
        self._idle.discard(name)

    # ---- one call ----------------------------------------------------------------------------------------------

    def _handle(self, name: str, op: OpOverload, real: Real, args: Any, kwargs: Any) -> Any:
        outer = current.handled
        self._in_flight += 1
        try:
            if current.aside or name in outer or name in self._idle or _is_probing():
                return real(op, args, kwargs)
            current.handled = (*outer, name)
            call = Call(op, args, kwargs)
            suspicion = self._match(call) if call.is_plain else None
            if suspicion is None or (self.scope.left_alone and call_site.is_inside(self.scope.left_alone)):
                return real(op, args, kwargs)
            return self._act(suspicion, call, lambda c: real(c.op, c.args, c.kwargs))
        finally:
            current.handled = outer
            self._in_flight -= 1

    def _suspicions_of(self, name: str, device: torch.device) -> list[Suspicion]:
        if (name, device) not in self._suspicions:
            table = self.scope.advisor.by_op(device)
            names = [name, *(backward for backward, forward in remedies.FORWARD_OF.items() if forward == name)]
            found: dict[Rule, Suspicion] = {}
            for each in names if device.type in self.device_types else ():
                for rule, listed in table.get(each, ()):
                    if rule.phases != ("metric",) and (each == name or rule.remedy != "warn"):
                        blamed = each if rule not in found or "backward" in rule.phases else found[rule].op
                        found[rule] = Suspicion(blamed, rule, found[rule].listed if rule in found else listed)
            self._suspicions[name, device] = list(found.values())
        return self._suspicions[name, device]

    def _match(self, call: Call) -> Suspicion | None:
        """The first suspicion that has proof and fits the call; or one without proof, if it is still to be said."""
        suspicions = self._suspicions_of(call.name, call.device)
        unproven = None
        for each in list(suspicions):
            rule = each.rule
            if rule is None:
                return each
            fits = rule.fires_on(each.listed, call.arguments) and remedies.is_needed(rule.remedy, call)
            each.misses += not fits
            if each.standing is None and (fits or each.misses >= PATIENCE):
                each.standing = self._settle(rule, call.device, probe=fits)
            if each.standing is None:
                continue
            if each.standing.proven:
                if fits:
                    return each
            elif each.standing.live and each.misses < PATIENCE:
                unproven = unproven or (each if fits else None)
            else:
                suspicions.remove(each)
        if unproven is not None:
            suspicions.remove(unproven)
        if not suspicions and not any(found for (name, _), found in self._suspicions.items() if name == call.name):
            self._retire(call.name, call.device)
        return unproven

    def _retire(self, name: str, device: torch.device) -> None:
        """Stop intercepting, unless the op may yet turn up on a device where a rule holds."""
        others = {kind for kind in self.device_types if kind not in (device.type, "cpu")}
        others -= {met.type for op, met in self._suspicions if op == name}
        rules = (rule for rule in self.scope.advisor.rules if rule.device.replace("rocm", "cuda") in ("any", *others))
        names = {name, *(backward for backward, forward in remedies.FORWARD_OF.items() if forward == name)}
        if not others or not any(names & set(advisor.op_names(rule)) for rule in rules):
            self._idle.add(name)

    def _settle(self, rule: Rule, device: torch.device, probe: bool) -> Standing:
        with current.standing_aside():
            by_version = self.scope.advisor.by_version(rule, device)
            if not probe and not by_version.live:
                return by_version
            return self.scope.advisor.standings([rule], device)[rule]

    def _act(self, suspicion: Suspicion, call: Call, run: remedies.Run) -> Any:
        rule = suspicion.rule
        if not suspicion.subject:
            suspicion.subject = call_site.subject(self.model)
        if rule is not None and suspicion.standing is not None and not suspicion.why:
            suspicion.why = f"{suspicion.op} on {call.device.type} {advisor.explain(rule, suspicion.standing)}"
        is_proven = suspicion.standing is None or suspicion.standing.proven
        if not is_proven:
            self.leave(suspicion, call.device, "It is left as it is, since rerouting needs proof.", may_raise=False)
        elif self.scope.config.on_fault != "repair":
            self.leave(suspicion, call.device, "It is left as it is; on_fault='repair' would work around it.")
        elif rule is not None and rule.remedy in ("warn", "wrap"):
            self.leave(suspicion, call.device, "It cannot be repaired.")
        else:
            suspicion.repair = suspicion.repair or Repair(rule.remedy if rule else None)
            try:
                result, remedy = suspicion.repair.apply(call, run)
            except Incurable:
                self.leave(suspicion, call.device, "It could NOT be repaired: no remedy gives the right result here.")
            except NotImplementedError as error:
                self.leave(suspicion, call.device, f"It could NOT be repaired ({brief(error)}).")
            else:
                self.say_repaired(suspicion, call.device, remedy)
                return result
        return run(call)

    def say_repaired(self, suspicion: Suspicion, device: torch.device, remedy: str) -> None:
        if remedy == remedies.NONE:
            return
        rule = suspicion.rule
        message = f"{suspicion.why} Repaired: devicesafe {REMEDIES[remedy]}. That costs {remedies.COSTS[remedy]}."
        message = f"{message} {suspicion.advice}".strip()
        self.scope.emit("repair", suspicion.subject, device, message, suspicion.op or None, rule.id if rule else None)

    def leave(self, suspicion: Suspicion, device: torch.device, outcome: str, may_raise: bool = True) -> None:
        rule = suspicion.rule
        advice = rule and (rule.advice or (rule.builtin and f"See `devicesafe explain {rule.id}`."))
        message = f"{suspicion.why} {outcome} {advice or suspicion.advice}".strip()
        if may_raise:
            self._left.add(suspicion.op)
        self.scope.emit("fault", suspicion.subject, device, message, suspicion.op or None, rule.id if rule else None)
        if may_raise and self.scope.config.on_fault == "raise":
            raise DeviceSafeError(f"{suspicion.subject}: {message}")

    # ---- faults in torch's Python code, and compiled regions ---------------------------------------------------

    def _decide_patch(self, rule_id: str, device: torch.device, subject: str, shown: bool) -> Callable[[], None] | None:
        """For `patches`: None to leave torch as it is, or a function to call each time that the patch matters."""
        rule = next((rule for rule in self.scope.advisor.rules if rule.id == rule_id), None)
        if rule is None or current.aside or _is_probing():
            return None
        standing = Standing.SHOWN if shown else self._settle(rule, device, probe=True)
        if not standing.proven:
            return None
        how = "is wrong here" if shown else advisor.explain(rule, standing)
        why = f"torch on {device.type} {how}" + (f": {rule.summary} (rule {rule.id})." if shown else "")
        suspicion = Suspicion("", rule, why=why, subject=subject)
        if self.scope.config.on_fault == "repair":
            return functools.partial(self.say_repaired, suspicion, device, "patch")
        return functools.partial(self.leave, suspicion, device, "It is left as it is; on_fault='repair' would cure it.")

    def _on_trace(self, op: Any, args: Any, kwargs: Any) -> None:
        if not isinstance(op, OpOverload) or _compat.op_name(op) not in self._wanted or _is_probing():
            return
        call = Call(op, args, kwargs)
        is_symbolic = any(map(compiler.has_symbolic_shape, call.tensors))  # reading such a size would add a guard
        for each in self._suspicions_of(call.name, call.device):
            if each.rule is None or is_symbolic or each.rule.fires_on(each.listed, call.arguments):
                self._traced.setdefault((each.op, call.device), each)

    def _report_compiled(self, may_raise: bool) -> None:
        if compiler.graphs_compiled() > self._graphs:
            self.say_compiled()
        while self._traced:
            (_, device), each = self._traced.popitem()
            if each.repair is not None or each.subject:  # the compiled code calls the op, so it has been dealt with
                continue
            standing = each.standing or (each.rule and self._settle(each.rule, device, probe=True))
            if each.rule is not None and standing and standing.proven:
                why = f"{each.op} on {device.type} {advisor.explain(each.rule, standing)}"
                outcome = "It is inside a compiled region, where it is NOT repaired. Leave that part uncompiled."
                self.leave(dataclasses.replace(each, why=why, subject="compiled code"), device, outcome, may_raise)

    def say_compiled(self) -> None:
        if self._said_compiled:
            return
        self._said_compiled = True
        message = (
            "Kernels that torch.compile generates are neither checked nor repaired; only ops that it leaves to torch "
            "are. Check a compiled model with devicesafe.compare(model, args, compile=True)."
        )
        self.scope.emit("unchecked", "compiled code", self.device_types[-1], message)


def _is_probing() -> bool:
    return threading.current_thread().name == probes.THREAD_NAME
