"""`Run`, the one owner of a stage, a script, a `guard` or an `audit`, and `Check`, which has its hooks for checks."""

from __future__ import annotations

import contextlib
import dataclasses
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from devicesafe._core import patches
from devicesafe._core.compat import dynamo
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.call_site import CallSiteTracker
from devicesafe._core.dispatch.mode import OpHandler, OpMode, OpObserver
from devicesafe._core.finiteness import Finiteness
from devicesafe._core.recorder import Recorder
from devicesafe._core.refusals.watch import LoopWatch, StageWatch, Watch
from devicesafe._core.reports.report import Report
from devicesafe._core.reports.stages import Work

T = TypeVar("T")
RunKind = Literal["stage", "script", "guard", "audit"]  # an audit alone changes nothing
Framework = Literal["lightning", "composer", "transformers"]
Watcher = OpObserver | OpHandler
Pairs = Sequence[tuple[Tensor, Tensor]]  # each tensor of a batch, and what a cast or a move has made of it


class Step(NamedTuple):
    batch: object
    is_training: bool
    is_last: Callable[[], bool]  # whether it ends an epoch, or the whole run


class Replay(NamedTuple):
    """An eager run of a compiled graph. A check that audits its ops adds the names of wrong ones to `wrong_ops`."""

    name: str
    location: str
    device: torch.device
    is_compiled_code_alike: bool  # so that a wrong op is wrong in the user's run too
    wrong_ops: list[str]


@dataclasses.dataclass(frozen=True)
class BlockAudit:
    """How a `guard` or an `audit` is to check its block."""

    has_budget: bool = False
    device_type: str | None = None  # the device in question; by default each accelerator that is used, or else the CPU
    tf32_device: str | None = None  # the kind of device whose TF32 switches hold, if not each op's own
    is_logged: bool = True
    remembers: bool = True  # so that later runs check its wrong ops first


class Check:
    """A check's part in one run. Override the hooks that it needs, and hand its patches to `run.hold`.

    If a hook raises, that check alone is switched off, with an event. Its `finish` is still called.
    """

    def __init__(self, run: Run) -> None:
        self.run, self.context = run, run.context

    def on_change(self) -> None:
        """Take note that `run.device_types` or `run.checks_in_force` has changed, or that a library was imported."""

    def on_step_start(self, step: Step) -> Watcher | None:
        """Return what is to see the step's ops. If no check returns anything, the step runs under no mode."""
        return None

    def on_loss(self, loss: object) -> None:
        pass

    def on_step_end(self) -> None:
        pass

    def finish(self, work: Work) -> None:
        """Emit what has waited for the end, and add what was covered to `work`."""

    def on_trainer_hook(self, name: str, args: tuple[object, ...]) -> None:
        """Take note of one of the hooks that the callback for `run.framework` passes on.

        Lightning's come before any callback gets them, and so do "before_cast" and "after_cast" of the model.
        """

    # ---- under Lightning

    def watch_module_hook(self, name: str) -> Watcher | None:
        """Return what is to see the ops of one of the module's hooks between two steps."""
        return None

    def on_batch_cast(self, batch: object, converted: object, pairs: Pairs) -> Callable[[Pairs], None] | None:
        """Take note of the precision plugin's cast. Return a function to be told of the batch's move too."""
        return None

    # ---- sent by the check of compiled code

    def on_compiled_ops(self, calls: Sequence[Call]) -> None:
        """Take note of the ops of a graph that has been compiled, on fake tensors."""

    def audit_replay(self, replay: Replay) -> OpHandler | None:
        return None


class Run:
    """Call `start`, then `begin_step` and `end_step` around each batch, and `end` however it ends.

    A stage has a `framework`, and its `trainer` or Composer's state.
    Only these methods write a run's fields, and checks add to `work`.
    """

    def __init__(
        self,
        context: RunContext,
        kind: RunKind,
        name: str,
        device_types: Sequence[str] = ("cpu",),
        *,
        model: torch.nn.Module | None = None,
        device: torch.device | None = None,
        framework: Framework | None = None,
        trainer: Any = None,
        audit: BlockAudit | None = None,
    ) -> None:
        self.context, self.kind, self.name, self.audit = context, kind, name, audit
        self.model, self.device, self.framework, self.trainer = model, device, framework, trainer
        self.device_types = list(dict.fromkeys(device_types))
        self.thread = threading.get_ident()
        self.checks_in_force: frozenset[str] = frozenset()  # those that no run inside it, in its thread, has too
        self.checks: dict[str, Check] = {}
        self.sites = CallSiteTracker(model)  # of the latest step
        self.work, self.recorder = Work(), Recorder(context, name)
        self.refusals: Watch = StageWatch(context, model) if kind == "stage" else LoopWatch(context, kind == "guard")
        self.finiteness = None if model is None or device is None else Finiteness(context, model, device)
        self._is_training, self._is_in_training_step = name == "fit", False
        self._held = contextlib.ExitStack()
        self._step: contextlib.ExitStack | None = None

    # ---- its life --------------------------------------------------------------------------------------------------

    def start(self) -> None:
        try:
            if self.kind != "script" and (self.audit is None or self.audit.is_logged):  # a script has all events
                self.hold(self.context.listening())
            self.hold(_registered(self))
            self.checks = self.context.make_checks("for_run", self)
            if self.kind != "audit":
                self._held.callback(self.refusals.finish, None)
                self.refusals.start(self.device_types)
        except BaseException:
            self._held.close()
            raise

    def hold(self, *blocks: AbstractContextManager[object]) -> None:
        """Enter each of these now, and leave it when the run ends."""
        for block in blocks:
            self._held.enter_context(block)

    def notify(self, hook: Callable[[Check], T | None]) -> dict[str, T]:
        """Call a hook of each check, and return the answers that are not None."""
        return self.context.call_each(self.checks, hook)

    def add_device(self, device_type: str) -> None:
        if device_type not in self.device_types:
            self.device_types.append(device_type)
            self.notify(lambda check: check.on_change())
            if self.kind != "audit":
                self.refusals.start(self.device_types)

    def finish_checks(self) -> None:
        """Complete `work`. It raises DeviceSafeError if `on_fault` asks for that, once every check has finished."""
        error = _uncaught_error() if self.kind == "script" else self.recorder.error_in_flight()
        self.work.error = None if error is None else type(error).__name__
        with contextlib.ExitStack() as stack:
            for name in reversed(self.checks):
                stack.callback(self._finish_check, name)
            if self.finiteness is not None:
                stack.callback(self.finiteness.finish, self.work)
            stack.callback(self.refusals.finish, error)
            self.end_step()

    def _finish_check(self, name: str) -> None:
        try:
            self.checks[name].finish(self.work)
        except Exception as error:
            self.context.switch_off(name, error)

    def end(self) -> None:
        """Finish the checks, and undo every patch."""
        with self._held:
            self.finish_checks()

    @contextlib.contextmanager
    def around_block(self, report: Report) -> Iterator[None]:
        """Be a `guard` or an `audit`. An audited block is one step, and what is found in it is added to `report`."""
        self.start()
        try:
            if self.audit is not None:
                self.begin_step(None, is_training=True)
            yield
        finally:
            try:
                self.end()
            finally:
                if self.audit is not None:
                    self.recorder.complete(report, self.work, self.audit.device_type, self.audit.is_logged)

    # ---- one step --------------------------------------------------------------------------------------------------

    def begin_step(self, batch: object, is_training: bool, is_last: Callable[[], bool] = lambda: False) -> None:
        self.end_step()
        self.work.steps += 1
        self.context.step += is_training and self.kind == "stage"
        self._is_training = self._is_in_training_step = is_training
        self.sites, self._step = CallSiteTracker(self.model), contextlib.ExitStack()
        step = Step(batch, is_training, is_last)
        watchers = self.notify(lambda check: check.on_step_start(step))
        self.refusals.on_step_start(is_training, is_last, is_watched_anyway=bool(watchers))
        if self.finiteness is not None:
            self.finiteness.on_step_start(is_training, is_watched=bool(watchers))
        if watchers:
            self._step.enter_context(self.watching(watchers))

    def on_loss(self, loss: object) -> None:
        if dynamo.is_compiling():
            return
        if self.finiteness is not None:
            self.finiteness.on_loss(loss)
        self.notify(lambda check: check.on_loss(loss))

    @property
    def is_in_step(self) -> bool:
        return self._step is not None

    def end_step(self, hooks_follow: bool = False) -> None:
        """If `hooks_follow`, they are a part of a training step too, until `set_in_training_step` says otherwise."""
        if not hooks_follow:
            self._is_in_training_step = False
        step, self._step = self._step, None
        if step is not None:
            step.close()
            self.notify(lambda check: check.on_step_end())

    def watching_module_hook(self, name: str) -> AbstractContextManager[None] | None:
        """Return a block that watches the user's code between two steps, if a check wants that."""
        watchers = None if self._step is not None else self.notify(lambda check: check.watch_module_hook(name))
        return self.watching(watchers) if watchers else None

    @contextlib.contextmanager
    def watching(self, watchers: Mapping[str, Watcher]) -> Iterator[None]:
        """Have one mode show the block's ops to all of these, and charge the observers' time to the budget."""
        handlers = {name: each for name, each in watchers.items() if isinstance(each, OpHandler)}
        observers = {name: each for name, each in watchers.items() if isinstance(each, OpObserver)}
        for name in list(handlers)[1:]:
            self.context.switch_off(name, RuntimeError(f"the check {next(iter(handlers))!r} runs these ops already"))
        handler, before = next(iter(handlers.values()), None), sum(each.seconds for each in observers.values())
        with OpMode(handler, observers, self.context.switch_off, sees_into_metrics=self.kind == "audit").active():
            yield
        if self.context.budget.share < 1:  # else they look at every step, and would leave audits nothing
            self.context.budget.charge(sum(each.seconds for each in observers.values()) - before)

    def set_in_training_step(self, is_in_step: bool) -> None:
        self._is_in_training_step = is_in_step

    def may_be_in_training_step(self) -> bool:
        """A trainer knows. A script may update its weights by hand, and nothing shows that in time."""
        return not torch.is_inference_mode_enabled() if self.kind == "script" else self._is_in_training_step

    def may_be_training(self) -> bool:
        """Return whether a result could now reach the weights: in a training step, or between two."""
        return not torch.is_inference_mode_enabled() if self.kind == "script" else self._is_training


def _uncaught_error() -> BaseException | None:
    """Return the error that has ended the script. By the time of exit handlers, Python has printed it and kept it."""
    traceback = getattr(sys, "last_traceback", None)  # pytest keeps a failed test's there too, which has a caller
    return sys.last_value if traceback is not None and traceback.tb_frame.f_back is None else None


# ---- the runs in progress ------------------------------------------------------------------------------------------

_runs: list[Run] = []  # in the order in which they started


def runs_in_progress(*kinds: RunKind) -> list[Run]:
    """List the runs of these kinds: this thread's, innermost first, and then the other threads', latest first."""
    thread = threading.get_ident()
    runs = [run for run in _runs[::-1] if run.kind in kinds]
    return sorted(runs, key=lambda run: run.thread != thread) if len(runs) > 1 else runs


def repairing_runs() -> list[Run]:
    """List them without audits. The first is in force here: autograd's threads have no run of their own."""
    return runs_in_progress("stage", "script", "guard")


@contextlib.contextmanager
def _registered(run: Run) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        stack.callback(patches.retry_removals)
        stack.callback(_update_nesting, run.thread)
        stack.callback(_runs.remove, run)
        _runs.append(run)
        _update_nesting(run.thread)
        yield


def _update_nesting(thread: int) -> None:
    """Put each check in force in the innermost run that has it. An audit takes nothing from the runs around it."""
    nested = [run for run in list(_runs) if run.thread == thread and run.kind != "audit"]
    for position, run in enumerate(nested):
        taken = {name for inner in nested[position + 1 :] for name in inner.context.config.checks}
        in_force = frozenset(run.context.config.checks) - taken
        if run.checks_in_force != in_force:
            run.checks_in_force = in_force
            run.notify(lambda check: check.on_change())
