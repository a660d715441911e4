"""Audits of a loop that has no hooks: an unchanged script under `devicesafe run`.

A watched step begins at an outermost module's call, and lasts until the optimizer has stepped or, with no gradient,
until the next such call. So it covers the loss, and what `generate` does between two tokens. During the first steps
the ops before a module's call are watched too, from the moment at which the script has a device.

A loop with no optimizer has a step for each backward pass. There, and in a loop with no module, a watched step begins
where the one before it has ended.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable, Iterator
from types import FrameType
from typing import ParamSpec

import torch
from torch.optim.optimizer import Optimizer

from devicesafe._checks.ops.check import OpsCheck
from devicesafe._checks.ops.compat import loop_hooks
from devicesafe._checks.ops.compat.loop_hooks import after_backward_passes
from devicesafe._checks.ops.repairer import Repairer
from devicesafe._checks.ops.schedule import StepScheduler
from devicesafe._core.compat import autograd, dynamo, dynamo_import, function_modes, modes
from devicesafe._core.compat.distributed import is_loader_worker
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch import mode as dispatch_mode
from devicesafe._core.dispatch.call import leaves
from devicesafe._core.dispatch.mode import OpHandler, OpMode
from devicesafe._core.dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._core.events import Code
from devicesafe._core.patches import Patch
from devicesafe._core.reports.stages import Work
from devicesafe._core.run import Replay, Run

P = ParamSpec("P")

MAX_MODULE_CALLS = 64  # in one step; more means that no optimizer is coming
MAX_ACCUMULATED = 256  # backward passes since an optimizer's step; more means that the loop does not use it
MAX_IDLE_CALLS = 8  # that are due no audit, after which modules are left alone until something changes
MAX_OPS_OUTSIDE_MODULES = (
    5000  # in a row outside the model, backward passes and optimizers; the script is then no training loop
)
_MOVING_METHODS = ("to", "cuda", "xpu", "train")  # the methods of Module that other kernels follow


_CALL = Patch(
    what="`Module.__call__`",
    when="`devicesafe run` audits a loop of the user's own, and an audit is due",
    why="To find where a step begins. A global module hook gets no keywords, and would have to stay on",
    targets=("torch.nn:Module.__call__",),
)
_MOVES = Patch(
    what="`Module.to`, `cuda`, `xpu` and `train`; `Optimizer.__init__`",
    when="`devicesafe run` audits a loop of the user's own",
    why="To audit the kernels that follow a move, and to know what ends a step",
    targets=(
        "torch.nn:Module.to",
        "torch.nn:Module.cuda",
        "torch.nn:Module.xpu",
        "torch.nn:Module.train",
        "torch.optim:Optimizer.__init__",
    ),
)


class PlainLoopCheck(OpsCheck):
    """`nn.Module.__call__` is patched only while it is armed, which is when an audit may be due."""

    repairer: Repairer

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._has_optimizer = False
        self._steps, self.context.step = 0, 1  # those that have ended, outside any trainer; and the one in hand
        self._device_types = list(run.device_types)
        self._mode: OpMode | None = None
        self._backward_passes = 0  # since an optimizer's last step
        self._has_model = self._is_in_model = False  # whether a module with weights has been called, and is running
        self._schedulers: dict[str, StepScheduler] = {}  # by kind of device
        self._open: StepScheduler | None = None
        self._is_training = False  # whether the open step has a module's call that keeps gradients
        self._armed: contextlib.ExitStack | None = None
        self._watching: contextlib.ExitStack | None = None
        self._depth = self._module_calls = self._idle_calls = self._ops_outside_modules = 0
        self._has_planned = False  # since the last step
        self._awaits_model = False  # whether the open step began at the end of another, and no model has run since
        self._empty_steps = 0  # those that ended so: what follows a loop's last step is no step
        self._hooks: contextlib.ExitStack | None = None  # those that say when to arm
        self._is_off = False
        run.hold(after_optimizer_steps(self._after_optimizer))
        # A spawned process may turn out to be a DataLoader's worker, once it has imported the script.
        self.arm(watches_now="--multiprocessing-fork" not in sys.orig_argv)

    def on_change(self) -> None:
        super().on_change()
        if dynamo_import.has_failed():
            self.stop()
        if self._device_types != self.run.device_types:
            self._device_types = list(self.run.device_types)
            self.arm()

    def audit_replay(self, replay: Replay) -> OpHandler | None:
        if not self.context.should_audit(replay.device):
            return None
        scheduler = self._scheduler_for(replay.device.type)
        return self._replay_handler(replay, scheduler.ledger, scheduler.response)

    def arm(self, watches_now: bool = True) -> None:
        """Start to listen for modules' calls, and to watch a device that has not been through its first steps."""
        audited = [kind for kind in self.run.device_types if self.context.should_audit(torch.device(kind))]
        if self._is_off or not audited or is_loader_worker():
            return
        if self._armed is None:
            self._armed, self._idle_calls = contextlib.ExitStack(), 0
            self._armed.enter_context(_CALL.wrapped(torch.nn.Module, "__call__", self._wrap_module_call))
            self._armed.enter_context(loop_hooks.around_inference_mode_switches(self._stepping_aside))
            hook = functools.partial(loop_hooks.before_module_is_compiled, self._disable_for_compile)
            self._armed.enter_context(dynamo_import.once_imported(hook))
            self._listen_for_moves_and_gradients()
        scheduler = self._scheduler_for(audited[-1])
        if watches_now and self._module_calls == 0 and self._open is not scheduler and self._is_free():
            self._end_step()
            if (handler := scheduler.open_between_batches()) is not None:
                self._begin_watching(scheduler, handler)

    def _listen_for_moves_and_gradients(self) -> None:
        if self._hooks is None:
            self._hooks = contextlib.ExitStack()
            self._hooks.enter_context(after_backward_passes(self._after_backward))
            self._hooks.enter_context(_MOVES.wrapped(Optimizer, "__init__", self._wrap_optimizer_init))
            for name in _MOVING_METHODS:
                self._hooks.enter_context(_MOVES.wrapped(torch.nn.Module, name, self._wrap_move))

    def _scheduler_for(self, device_type: str) -> StepScheduler:
        if device_type not in self._schedulers:
            self._schedulers[device_type] = StepScheduler(
                self.run, self.repairer, torch.device(device_type), self._on_scripts_op
            )
            if device_type not in self._device_types:
                self._device_types.append(device_type)  # so that `on_change` does not begin a step of its own
                self.run.add_device(device_type)
        return self._schedulers[device_type]

    def _disarm(self) -> None:
        self._end_step()
        armed, self._armed = self._armed, None
        if armed is not None:
            armed.close()

    def stop(self) -> None:
        """Audit no more ops in this process."""
        self._disarm()
        self._is_off = True
        if self._hooks is not None:
            self._hooks.close()

    def _disable_for_compile(self) -> None:
        """Stop for good. Dynamo would trace a patched `__call__`, and compile again when it changed."""
        if self._is_off or not self._is_main_thread():
            return
        self.stop()
        message = (
            "The script compiles, so its compiled graphs are checked, and from here on the ops outside them are not. "
            "`with devicesafe.audit():` around a step checks those."
        )
        self.context.emit(Code.SCRIPT_COMPILES, "model", self.run.device_types[-1], message)

    # ---- hooks -----------------------------------------------------------------------------------------------------

    def _wrap_module_call(self, original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def call(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
            if dynamo.is_compiling() or self._depth > 0 or not self._is_main_thread():
                return original(module, *args, **kwargs)
            self._before_module(module, (args, kwargs))
            self._depth += 1
            try:
                return original(module, *args, **kwargs)
            finally:
                self._depth -= 1
                self._is_in_model = False

        return call

    def _wrap_optimizer_init(self, original: Callable[P, None]) -> Callable[P, None]:
        @functools.wraps(original)
        def init(*args: P.args, **kwargs: P.kwargs) -> None:
            self._has_optimizer = True
            original(*args, **kwargs)

        return init

    def _wrap_move(self, original: Callable[..., object]) -> Callable[..., object]:
        @functools.wraps(original)
        def move(module: torch.nn.Module, /, *args: object, **kwargs: object) -> object:
            result = original(module, *args, **kwargs)
            if not dynamo.is_compiling() and self._armed is None and self._is_free():
                self.arm()
            return result

        return move

    def _before_module(self, module: torch.nn.Module, batch: object) -> None:
        """End the open step if this call begins another, and open that one if it is due. It may disarm the hooks."""
        if is_loader_worker():
            self.stop()
        elif "ops" not in self.run.checks_in_force:
            self._disarm()
        if self._armed is None or not self._is_free():
            return
        weight = next(module.parameters(), None)
        if weight is None or weight.is_meta:  # a loss, a metric or a transform: part of a step, if one is open
            return
        self._ops_outside_modules, self._has_model, self._is_in_model, self._awaits_model = 0, True, True, False
        if any(map(dynamo.is_compiled, module.modules())):
            self._disable_for_compile()
            return
        if self._is_training and self._module_calls < MAX_MODULE_CALLS:
            self._module_calls += 1
            return
        self._end_step()
        scheduler, is_training = self._scheduler_for(weight.device.type), torch.is_grad_enabled()
        if self.context.should_audit(weight.device) and not (is_training and self._has_planned):
            if self._open_step(scheduler, batch, is_training):
                return
        self._idle_calls += 1
        if self._idle_calls >= MAX_IDLE_CALLS:
            self._disarm()

    def _open_step(self, scheduler: StepScheduler, batch: object, is_training: bool) -> bool:
        self._has_planned = is_training
        handlers = self.context.call_each({"ops": scheduler}, lambda each: each.open(batch, is_training))
        if not handlers:
            return False
        self._begin_watching(scheduler, handlers["ops"])
        self._is_training, self._module_calls, self._idle_calls = is_training, 1, 0
        return True

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        if self._is_free():
            self._backward_passes, self._has_optimizer = 0, True
            self._after_step(optimizer, [group["params"][:1] for group in optimizer.param_groups])

    def _after_backward(self, outputs: object) -> None:
        if self._is_free() and not is_loader_worker():
            self._backward_passes += 1
            if not self._has_optimizer or self._backward_passes > MAX_ACCUMULATED:
                self._after_step(None, outputs)

    def _after_step(self, optimizer: Optimizer | None, tensors: object) -> None:
        self._steps += 1
        self.context.step = self._steps + 1
        self._awaits_model = False
        if self._open is not None:
            self._open.count_step(optimizer)
            self._end_step()
        tensor = next((each for each in leaves(tensors) if isinstance(each, torch.Tensor)), None)
        has_planned, self._has_planned = self._has_planned, False
        if self._armed is not None and dynamo.graphs_compiled() > 0:
            self._disable_for_compile()
        elif tensor is not None and not tensor.is_meta:
            scheduler = self._scheduler_for(tensor.device.type)
            if not has_planned:
                scheduler.skip_batch()
            if scheduler.wants_audit:
                begins_at_a_module = optimizer is not None and self._has_model
                self.arm(watches_now=begins_at_a_module)
                if self._armed is not None and not begins_at_a_module:
                    self._awaits_model = self._open_step(scheduler, (), is_training=True)

    def _on_scripts_op(self) -> None:
        if self._is_in_model or autograd.current_node() is not None or call_site.stepping_optimizer() is not None:
            self._ops_outside_modules = 0
            return
        self._ops_outside_modules += 1
        if self._ops_outside_modules % MAX_OPS_OUTSIDE_MODULES == 0:
            function_modes.call_soon(self._pause_outside_modules)  # a handler cannot leave its own mode

    def _pause_outside_modules(self, frame: FrameType) -> bool:
        if self._watching is None:
            return True
        if frame.f_globals.get("__name__", "").partition(".")[0] in ("torch", "devicesafe", "contextlib"):
            return False
        if not (self._is_on_the_stack() and self._is_free()):
            return False
        self._end_step()
        message = (
            f"After {MAX_OPS_OUTSIDE_MODULES:,} ops in a row outside any model or optimizer, audits paused until "
            "the next model's call. `with devicesafe.audit():` around such code checks all of it."
        )
        self.context.emit(Code.SCRIPT_GAPS, "script", self.run.device_types[-1], message)
        return True

    # ---- the mode --------------------------------------------------------------------------------------------------

    def _is_main_thread(self) -> bool:
        return threading.current_thread() is threading.main_thread()

    def _is_free(self) -> bool:
        """Return False inside a module, a backward pass, a metric, a trainer or a tracer, and in other threads."""
        if self._depth > 0 or dispatch_mode.thread_state.suspensions > 0 or "ops" not in self.run.checks_in_force:
            return False
        if not self._is_main_thread() or autograd.current_node() is not None:
            return False
        if torch.jit.is_tracing() or modes.is_tracing() or dynamo.is_fx_tracing():
            return False
        return not dynamo.is_inside_compiled_function() and not call_site.running_modules()

    def _is_on_the_stack(self) -> bool:
        return self._open is not None and any(mode is self._mode for mode in modes.dispatch_modes())

    def _begin_watching(self, scheduler: StepScheduler, handler: OpHandler) -> None:
        self._mode = OpMode(handler)
        self._open, self._watching, self._ops_outside_modules = scheduler, contextlib.ExitStack(), 0
        self._watching.enter_context(self._mode.active())

    @contextlib.contextmanager
    def _stepping_aside(self) -> Iterator[None]:
        if self._open is None or not self._is_on_the_stack() or dispatch_mode.thread_state.suspensions > 0:
            yield
            return
        ours, stack = self._mode, modes.dispatch_modes()
        modes.set_dispatch_modes([mode for mode in stack if mode is not ours])
        try:
            yield
        finally:
            modes.set_dispatch_modes(stack)

    def _end_step(self) -> None:
        scheduler, watching = self._open, self._watching
        self._open, self._watching, self._is_training, self._module_calls = None, None, False, 0
        if scheduler is not None and watching is not None:
            watching.close()
            before = scheduler.audited_steps
            scheduler.end()
            if self._awaits_model:
                self._empty_steps += scheduler.audited_steps - before
        self._awaits_model = False

    def finish(self, work: Work) -> None:
        if self._armed is not None and dynamo.graphs_compiled() > 0:  # in torch 2.2 that turns optimizers' hooks off
            self._disable_for_compile()
        self.stop()
        self._finish_schedulers(list(self._schedulers.values()), work)
        work.steps, work.audited_steps = self._steps, work.audited_steps - self._empty_steps
        super().finish(work)
