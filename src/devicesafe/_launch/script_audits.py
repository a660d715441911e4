"""Audits of a loop that has no hooks: an unchanged script under `devicesafe run`.

A step is watched in three stretches: each outermost module's call, `backward`, and the optimizer's step. A dispatch
mode that stayed on between them would also cover whatever else the script does, such as forking or tracing.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from typing import Any

import torch
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from devicesafe import _compat
from devicesafe._audit.steps import StepAudits
from devicesafe._compat import compiler
from devicesafe._compat.patching import patched
from devicesafe._context import Scope
from devicesafe._dispatch import call_site
from devicesafe._dispatch.mode import current
from devicesafe._repair.repairer import Repairer

MAX_CALLS = 64  # of modules in one step; more means that no optimizer is coming
PATIENCE = 8  # calls that are due no audit, after which modules are left alone until the budget has earned one


class LoopAudits:
    """`nn.Module.__call__` is patched only while it is armed, which is when an audit may be due."""

    def __init__(self, scope: Scope, repairer: Repairer) -> None:
        self.scope, self.repairer = scope, repairer
        self.steps = 0  # of optimizers, outside any trainer
        self._by_device: dict[torch.device, StepAudits] = {}
        self._open: StepAudits | None = None
        self._patches: contextlib.ExitStack | None = None
        self._stepping: tuple[Any, contextlib.ExitStack] | None = None
        self._calls = self._misses = 0
        self._is_off = False
        register_optimizer_step_pre_hook(self._before_step)
        register_optimizer_step_post_hook(self._after_step)
        self.arm()

    @property
    def audited(self) -> int:
        return sum(each.audits for each in self._by_device.values())

    def arm(self) -> None:
        is_wanted = any(self.scope.audits(torch.device(kind)) for kind in self.repairer.device_types)
        if self._patches is not None or self._is_off or not is_wanted:
            return
        stock_call, stock_backward = torch.nn.Module.__call__, torch.autograd.backward

        @functools.wraps(stock_call)
        def call(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if _compat.is_compiling() or not self._is_due(module, (args, kwargs)):
                return stock_call(module, *args, **kwargs)
            try:
                with self._watching():
                    return stock_call(module, *args, **kwargs)
            finally:
                if self._calls >= MAX_CALLS or (self._calls == 1 and not torch.is_grad_enabled()):
                    self._end()

        @functools.wraps(stock_backward)
        def backward(*args: Any, **kwargs: Any) -> Any:
            if _compat.is_compiling():
                return stock_backward(*args, **kwargs)
            with self._watching():
                return stock_backward(*args, **kwargs)

        self._patches, self._misses = contextlib.ExitStack(), 0
        self._patches.enter_context(patched(torch.nn.Module, "__call__", call))
        self._patches.enter_context(patched(torch.autograd, "backward", backward))
        self._patches.enter_context(compiler.before_module_is_compiled(self._give_way_to_compiler))

    def _disarm(self) -> None:
        patches, self._patches = self._patches, None
        if patches is not None:
            patches.close()

    def _give_way_to_compiler(self) -> None:
        self._end()
        self._disarm()
        self._is_off = True
        message = "Steps are not audited, because the script compiles. Check the model with devicesafe.compare()."
        self.scope.emit("unchecked", "model", self.repairer.device_types[-1], message)

    def _is_free(self) -> bool:
        """False inside a watched stretch, a metric, a trainer or a tracer, and in other threads."""
        is_busy = current.watch is not None or current.aside or not self.repairer.is_innermost
        return not (is_busy or torch.jit.is_tracing()) and threading.current_thread() is threading.main_thread()

    def _is_due(self, module: torch.nn.Module, batch: Any) -> bool:
        if not self.repairer.is_innermost:
            self._disarm()
        if self._patches is None or not self._is_free() or not compiler.is_eager() or len(call_site.modules()) > 0:
            return False
        weight = next(module.parameters(), None)
        if weight is None or weight.is_meta:  # a loss, a metric or a transform: part of a step, if one is open
            return self._open is not None
        if any(map(compiler.is_compiled, module.modules())):
            self._give_way_to_compiler()
            return False
        if self._open is None:
            if weight.device not in self._by_device:
                self._by_device[weight.device] = StepAudits(self.scope, self.repairer, None, weight.device)
            audits = self._by_device[weight.device]
            self._open = audits if audits.open(batch, torch.is_grad_enabled()) else None
        self._misses = 0 if self._open else self._misses + 1
        self._calls += self._open is not None
        if self._misses >= PATIENCE:
            self._disarm()
        return self._open is not None

    def _watching(self) -> contextlib.AbstractContextManager[None]:
        return self._open.auditor.active() if self._open and self._is_free() else contextlib.nullcontext()

    def _before_step(self, optimizer: Any, *_: Any) -> None:
        if _compat.is_compiling() or self._open is None:
            return
        self._leave_step(optimizer)  # an exception may have ended its last one
        if self._stepping is None:
            self._stepping = optimizer, contextlib.ExitStack()
            self._stepping[1].enter_context(self._watching())

    def _leave_step(self, optimizer: Any) -> None:
        if self._stepping is not None and optimizer in (None, self._stepping[0]):
            self._stepping[1].close()
            self._stepping = None

    def _after_step(self, optimizer: Any, *_: Any) -> None:
        if _compat.is_compiling():
            return
        self._leave_step(optimizer)
        if not self._is_free():
            return
        self.steps += 1
        if self._open is not None:
            self._open.count_step(optimizer)
            self._end()
        if self._patches is not None and compiler.graphs_compiled():
            self._give_way_to_compiler()
        elif self._is_on_a_new_device(optimizer) or any(each.wants_step for each in self._by_device.values()):
            self.arm()

    def _is_on_a_new_device(self, optimizer: Any) -> bool:
        weight = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
        return weight is not None and weight.device not in self._by_device

    def _end(self) -> None:
        audits, self._open, self._calls = self._open, None, 0
        if audits is not None:
            audits.end()
            audits.auditor.places = call_site.Places(None)  # it would keep the script's models alive

    def finish(self) -> None:
        self._leave_step(None)
        self._end()
        if self._patches is not None and compiler.graphs_compiled():  # in torch 2.2 that turns optimizers' hooks off
            self._give_way_to_compiler()
        self._disarm()
        for device, audits in self._by_device.items():
            audits.finish()
            if audits.audits:
                message = (
                    "Audits covered modules, backward passes and optimizers, and not the forward ops between them, "
                    "such as a loss function's. `with devicesafe.audit():` around a step covers all of it."
                )
                self.scope.emit("unchecked", "script", device, message)
