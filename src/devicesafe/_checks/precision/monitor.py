"""Which steps of a stage have their 16-bit arithmetic looked at, and the events that come of it."""

from __future__ import annotations

import contextlib
import dataclasses

import torch
from torch import Tensor

from devicesafe._checks.precision import constants, lost_updates, non_finite
from devicesafe._checks.precision.op_observer import StepObserver
from devicesafe._checks.precision.shared import checking, warning
from devicesafe._checks.precision.totals import Totals
from devicesafe._core import trees
from devicesafe._core.compat import devices
from devicesafe._core.dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._core.events import Code, Event
from devicesafe._core.finiteness import SEARCHES, can_be_read, without_a_scalers_overflow
from devicesafe._core.placement import HALVES
from devicesafe._core.run import Run, Step
from devicesafe._core.sampling import Sampler
from devicesafe._core.text import dtype_name
from devicesafe._core.torch_state import is_capturing

FIRST_STEPS = 2  # of an optimizer
MAX_FIRST_BATCHES = 256  # for a run whose optimizer's steps call no hook
FIRST_SECONDS = 10.0  # that the batches of those steps may spend, where gradients are accumulated
SHARE_OF_BUDGET = 0.25  # that later steps may take, so that the other checks keep theirs
LEAST_SECONDS = 0.1  # that a later step is reckoned to cost, so that short runs have none


class StepMonitor:
    """Watches the first steps, the last batch of some epochs, and a sample. Other steps wait for no device.

    A stage without 16 bits stops at its first, unless a loss is not finite, or `audit_budget` is 1.
    """

    def __init__(self, run: Run) -> None:
        assert run.model is not None and run.device is not None and run.finiteness is not None
        self._run, self._context, self._model, self._device = run, run.context, run.model, run.device
        self._non_finite = non_finite.NonFinite(self._emit)
        self._lost_updates = lost_updates.LostUpdates(self._emit, self._name_of)
        self._finiteness = run.finiteness
        self._originals: dict[str, Tensor] = {}
        self._uses_16_bits = False
        # Each of these is by whether the batch is for training.
        self._samplers = {kind: self._new_sampler() for kind in (True, False)}
        self._last_batches = {kind: Sampler(first=1) for kind in (True, False)}
        self._optimizer_steps = self._searches = 0
        self._observer: StepObserver | None = None  # of the latest batch, if that is watched
        self._spent, self._cost = 0.0, LEAST_SECONDS
        self._optimizer_hook = contextlib.ExitStack()
        self._has_optimizer_hook = False
        run.hold(self._optimizer_hook)

    def _new_sampler(self) -> Sampler:
        if self._context.config.audit_budget == 1:
            return Sampler(first=1, most_gap=1)
        return Sampler(first=1, growth=1 / 8, least_gap=16)

    def before_cast(self) -> None:
        with checking(self._context):
            self._originals = constants.before_cast(self._model)

    def after_cast(self) -> None:
        with checking(self._context):
            constants.check_cast(self._model, self._originals, self._emit)

    def finish(self) -> None:
        if self._uses_16_bits and self._context.has_check("precision"):
            with checking(self._context):
                self._lost_updates.judge(lost_updates.SHORTEST_WINDOW)

    # ---- one batch -------------------------------------------------------------------------------------------------

    def observer_for(self, step: Step) -> StepObserver | None:
        """Return what reads the step's ops, if it is due that."""
        follows_a_watched_step = self._note_cost()
        if not self._is_due(step):
            return None
        with checking(self._context):
            if not follows_a_watched_step:
                self._non_finite.forget()
            self._non_finite.begin_step()
            self._observer = self._new_observer(step)
        if self._observer is not None and step.is_training and not self._has_optimizer_hook:
            self._has_optimizer_hook = True
            self._optimizer_hook.enter_context(after_optimizer_steps(self._after_optimizer, this_thread_only=True))
        return self._observer

    def observer_for_hook(self) -> StepObserver | None:
        """Return what reads the user's code that follows a watched batch, where totals are often kept."""
        return self._observer if self._uses_16_bits else None

    def _note_cost(self) -> bool:
        """Note what the latest batch has cost, if it was watched. Return whether it was."""
        observer, self._observer = self._observer, None
        if observer is not None:
            self._spent, self._cost = self._spent + observer.seconds, max(observer.seconds, LEAST_SECONDS)
        return observer is not None

    def _is_due(self, step: Step) -> bool:
        sampler = self._samplers[step.is_training]
        is_chosen = sampler.step()
        if sampler.steps == 1:
            return True
        if self._non_finite.has_warned or self._finiteness.is_told:
            return False
        if self._finiteness.losses.step is not None and self._searches < SEARCHES:
            self._searches += 1
            return True
        if not self._uses_16_bits:
            return self._context.config.audit_budget == 1
        if step.is_training and self._optimizer_steps < FIRST_STEPS and sampler.steps <= MAX_FIRST_BATCHES:
            if sampler.steps <= FIRST_STEPS or self._spent < FIRST_SECONDS:
                return True
        if step.is_last():
            return self._last_batches[step.is_training].step() or self._fits_budget()
        return is_chosen and self._fits_budget()

    def _fits_budget(self) -> bool:
        budget = self._context.budget
        own_share = SHARE_OF_BUDGET * budget.share * budget.elapsed() - self._spent  # the first steps are paid back too
        return budget.share == 1 or min(own_share, budget.earned()) > self._cost

    def _new_observer(self, step: Step) -> StepObserver | None:
        if self._device.type not in devices.WITH_STORAGE:
            self._emit_unreadable()
            return None
        totals = Totals(self._emit, self._samplers[step.is_training].steps)
        for tensor in filter(can_be_read, trees.tensors(step.batch)):
            totals.note_new(tensor)
        self._uses_16_bits = self._uses_16_bits or any(each.dtype in HALVES for each in self._model.parameters())
        angles = constants.Angles(self._model, self._originals, self._emit)
        observer = StepObserver(self._run.sites, self._non_finite, totals, angles, self._flush_warnings)
        observer.has_met_16_bits = self._uses_16_bits
        observer.reads_all = self._searches > 0 or self._context.config.audit_budget == 1
        return observer

    def on_loss(self, loss: object) -> None:
        observer = self._observer
        if observer is None or not (observer.has_met_16_bits or observer.reads_all) or is_capturing():
            return
        if not isinstance(loss, Tensor) or not can_be_read(loss) or loss.numel() != 1:
            return
        with checking(self._context):
            first, step = self._finiteness.losses.step, self._context.step
            harm = f"The loss of training step {step:,} is not finite."
            if first is not None and first < step:
                harm = (
                    f"That is in step {step:,}. The loss of training step {first:,} was the first that was not finite."
                )
            self._finiteness.is_told |= self._non_finite.blame([loss], harm)
            if non_finite.nonfinite_kind(without_a_scalers_overflow(loss)) is not None:
                self._finiteness.read()
                self._finiteness.tell()
                self._non_finite.has_warned = True  # or the backward pass would get the blame

    def _flush_warnings(self) -> None:
        assert self._observer is not None
        self._uses_16_bits = self._observer.has_met_16_bits
        if not self._uses_16_bits:
            self._has_optimizer_hook = False
            self._optimizer_hook.close()
            if not self._observer.reads_all:
                return
        with checking(self._context):
            self._observer.totals.flush_warnings()
            harm = f"It has reached the weights in training step {self._context.step:,}, so training is lost."
            self._finiteness.is_told |= self._non_finite.blame(self._model.parameters(), harm)
            self._non_finite.flush_warnings()
            self._finiteness.read()
            self._lost_updates.judge()

    def _after_optimizer(self, optimizer: torch.optim.Optimizer) -> None:
        self._optimizer_steps += 1
        if self._uses_16_bits and not self._lost_updates.is_done_with(optimizer):
            if self._context.has_check("precision"):
                with checking(self._context):
                    self._lost_updates.after_step(optimizer)
                    if self._device.type == "cpu":
                        self._lost_updates.judge()

    # ---- events ----------------------------------------------------------------------------------------------------

    def _emit(self, event: Event) -> None:
        context = self._context
        if not (context.ignores_path(event.subject) or (event.op is not None and context.rules.ignores(event.op))):
            context.record(dataclasses.replace(event, device=str(self._device)))

    def _emit_unreadable(self) -> None:
        narrow = next((each.dtype for each in self._model.parameters() if each.dtype in HALVES), None)
        if narrow is not None:
            message = f"Its {dtype_name(narrow)} steps are not checked for overflow or lost updates on this device."
            self._emit(warning(Code.PRECISION_NOT_CHECKED, "model", message))

    def _name_of(self, weight: Tensor) -> str | None:
        return next((name for name, each in self._model.named_parameters() if each is weight), None)
