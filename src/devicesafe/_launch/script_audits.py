"""Audits of a loop that has no hooks: an unchanged script under `devicesafe run`.

A step is watched in three stretches: each outermost module's call, `backward`, and the optimizer's step. A dispatch
mode that stayed on between them would also cover whatever else the script does, such as forking or tracing.
"""

from __future__ import annotations

import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch
from torch.optim.optimizer import Optimizer, register_optimizer_step_pre_hook

from devicesafe import _patches
from devicesafe._audit.schedule import StepScheduler
from devicesafe._compat import dynamo
from devicesafe._context import RunContext
from devicesafe._dispatch import call_site, mode
from devicesafe._dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._events import Code
from devicesafe._repair.repairer import Repairer

MAX_MODULE_CALLS = 64  # in one step; more means that no optimizer is coming
MAX_IDLE_CALLS = 8  # that are due no audit, after which modules are left alone until the budget has earned one


class ScriptAuditHooks:
    """`nn.Module.__call__` is patched only while it is armed, which is when an audit may be due."""

    def __init__(self, context: RunContext, repairer: Repairer) -> None:
        self._context, self._repairer = context, repairer
        self.optimizer_steps = 0  # outside any trainer
        self._schedulers: dict[torch.device, StepScheduler] = {}
        self._open: StepScheduler | None = None
        self._armed: contextlib.ExitStack | None = None
        self._stepping: tuple[Optimizer, contextlib.ExitStack] | None = None
        self._module_calls = self._idle_calls = 0
        self._is_off = not context.can_watch_ops

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        with (
            _patches.shared(
                "hook before optimizers' steps", lambda: register_optimizer_step_pre_hook(self._before_step).remove
            ),
            after_optimizer_steps(self._after_step),
        ):
            self.arm()
            yield

    @property
    def audited_steps(self) -> int:
        return sum(scheduler.audited_steps for scheduler in self._schedulers.values())

    def arm(self) -> None:
        is_wanted = any(self._context.should_audit(torch.device(kind)) for kind in self._repairer.device_types)
        if self._armed is not None or self._is_off or not is_wanted:
            return
        self._armed, self._idle_calls = contextlib.ExitStack(), 0
        self._armed.enter_context(_patches.wrapped(torch.nn.Module, "__call__", self._wrap_module_call))
        self._armed.enter_context(_patches.wrapped(torch.autograd, "backward", self._wrap_backward))
        self._armed.enter_context(dynamo.before_module_is_compiled(self._give_way_to_compiler))

    def _disarm(self) -> None:
        armed, self._armed = self._armed, None
        if armed is not None:
            armed.close()

    def _wrap_module_call(self, original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def call(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
            if dynamo.is_compiling() or not self._is_due(module, (args, kwargs)):
                return original(module, *args, **kwargs)
            try:
                with self._watching():
                    return original(module, *args, **kwargs)
            finally:
                is_inference = self._module_calls == 1 and not torch.is_grad_enabled()
                if is_inference or self._module_calls >= MAX_MODULE_CALLS:
                    self._end_step()

        return call

    def _wrap_backward(self, original: Callable[..., None]) -> Callable[..., None]:
        @functools.wraps(original)
        def backward(*args: object, **kwargs: object) -> None:
            if dynamo.is_compiling():
                return original(*args, **kwargs)
            with self._watching():
                return original(*args, **kwargs)

        return backward

    def _give_way_to_compiler(self) -> None:
        self._end_step()
        self._disarm()
        self._is_off = True
        message = "Steps are not audited, because the script compiles. Check the model with devicesafe.compare()."
        self._context.emit(Code.SCRIPT_COMPILES, "model", self._repairer.device_types[-1], message)

    def _is_free(self) -> bool:
        """Return False inside a watched stretch, a metric, a trainer or a tracer, and in other threads."""
        if mode.is_busy() or not self._repairer.is_innermost or torch.jit.is_tracing():
            return False
        return threading.current_thread() is threading.main_thread()

    def _is_due(self, module: torch.nn.Module, batch: object) -> bool:
        """Return whether to watch a module's call. It may open a step, and may disarm the hooks."""
        if not self._repairer.is_innermost:
            self._disarm()
        if self._armed is None or not self._is_free() or call_site.running_modules():
            return False
        if dynamo.is_fx_tracing() or dynamo.is_inside_compiled_function():
            return False
        weight = next(module.parameters(), None)
        if weight is None or weight.is_meta:  # a loss, a metric or a transform: part of a step, if one is open
            return self._open is not None
        if any(map(dynamo.is_compiled, module.modules())):
            self._give_way_to_compiler()
            return False
        if self._open is None:
            self._open_step(weight.device, batch)
        if self._open is not None:
            self._module_calls, self._idle_calls = self._module_calls + 1, 0
            return True
        self._idle_calls += 1
        if self._idle_calls >= MAX_IDLE_CALLS:
            self._disarm()
        return False

    def _open_step(self, device: torch.device, batch: object) -> None:
        if device not in self._schedulers:
            self._repairer.add_device(device.type)
            self._schedulers[device] = StepScheduler(self._context, self._repairer, None, device)
        if self._context.should_audit(device) and self._schedulers[device].open(batch, torch.is_grad_enabled()):
            self._open = self._schedulers[device]

    def _watching(self) -> AbstractContextManager[None]:
        return self._open.watching() if self._open is not None and self._is_free() else contextlib.nullcontext()

    def _before_step(self, optimizer: Optimizer, args: object, kwargs: object) -> None:
        if dynamo.is_compiling() or self._open is None:
            return
        self._leave_optimizer(optimizer)  # an exception may have ended its last step
        if self._stepping is None:
            self._stepping = optimizer, contextlib.ExitStack()
            self._stepping[1].enter_context(self._watching())

    def _leave_optimizer(self, optimizer: Optimizer | None) -> None:
        if self._stepping is not None and optimizer in (None, self._stepping[0]):
            self._stepping[1].close()
            self._stepping = None

    def _after_step(self, optimizer: Optimizer) -> None:
        self._leave_optimizer(optimizer)
        if not self._is_free():
            return
        self.optimizer_steps += 1
        if self._open is not None:
            self._open.count_step(optimizer)
            self._end_step()
        weight = next((weight for group in optimizer.param_groups for weight in group["params"]), None)
        if self._armed is not None and dynamo.graphs_compiled() > 0:
            self._give_way_to_compiler()
        elif weight is not None and weight.device not in self._schedulers:
            self._repairer.add_device(weight.device.type)
            self.arm()
        elif any(scheduler.wants_audit for scheduler in self._schedulers.values()):
            self.arm()

    def _end_step(self) -> None:
        scheduler, self._open, self._module_calls = self._open, None, 0
        if scheduler is not None:
            scheduler.end()

    def finish(self) -> None:
        self._leave_optimizer(None)
        self._end_step()
        if self._armed is not None and dynamo.graphs_compiled() > 0:  # in torch 2.2 that turns optimizers' hooks off
            self._give_way_to_compiler()
        self._disarm()
        for device, scheduler in self._schedulers.items():
            scheduler.finish()
            if scheduler.audited_steps > 0:
                message = (
                    "Audits covered modules, backward passes and optimizers, and not the forward ops between them, "
                    "such as a loss function's. `with devicesafe.audit():` around a step covers all of it."
                )
                self._context.emit(Code.SCRIPT_GAPS, "script", device, message)
