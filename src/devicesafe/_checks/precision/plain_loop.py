"""What needs no trainer's hooks: weights that are no longer finite, and updates that rounding loses."""

from __future__ import annotations

import dataclasses
import math
import weakref

import torch
from torch import Tensor
from torch.optim import Optimizer

from devicesafe._checks.precision.lost_updates import SHORTEST_WINDOW, LostUpdates
from devicesafe._checks.precision.shared import checking, warning
from devicesafe._core.dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._core.events import Code, Event
from devicesafe._core.finiteness import FirstBadStep, can_be_read, is_spoiled
from devicesafe._core.placement import HALVES
from devicesafe._core.reports.stages import Work
from devicesafe._core.run import Check, Run, runs_in_progress
from devicesafe._core.text import dtype_name


class PlainLoopCheck(Check):
    """For `devicesafe run` and a `guard` that audits.

    After each step it keeps one number of one small weight, which a loss that is not finite would spoil too. At the
    end it looks at all the weights of the optimizers that are still alive.
    """

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        watches_updates = run.kind == "script" and run.context.config.audit != "never"
        self._lost_updates = LostUpdates(self._emit) if watches_updates else None
        self._device: torch.device | None = None  # of the weights, once an optimizer has stepped
        self._has_told_gaps = self._has_told_nan = False
        self._steps, self._first_bad = 0, FirstBadStep()
        self._witnesses: weakref.WeakKeyDictionary[Optimizer, Tensor] = weakref.WeakKeyDictionary()
        run.hold(after_optimizer_steps(self._after_optimizer))

    def finish(self, work: Work) -> None:
        with checking(self.context):
            if self._lost_updates is not None:
                self._lost_updates.judge(SHORTEST_WINDOW)
            self._tell_if_not_finite(self._first_bad.read())
            for optimizer in list(self._witnesses):
                trained = (each for each in _weights(optimizer) if each.grad is not None or optimizer.state.get(each))
                if any(map(is_spoiled, trained)):
                    self._tell_if_not_finite(self._steps, "by")
        if self._device is not None:
            work.steps = max(work.steps, self._steps)
            work.looked_at.append("weights")
            work.devices.append(self._device.type)

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        if not self.context.has_check("precision"):
            return
        if self.run.kind == "script" and runs_in_progress("stage", "script")[0] is not self.run:
            return  # a trainer's callback has its own check
        self._steps += 1
        with checking(self.context):
            self._keep_a_number(optimizer)
            if self._lost_updates is not None and not self._lost_updates.is_done_with(optimizer):
                self._emit_gaps(optimizer)
                self._lost_updates.after_step(optimizer)
                self._lost_updates.judge()

    def _keep_a_number(self, optimizer: Optimizer) -> None:
        if optimizer not in self._witnesses:
            trained = [each for each in _weights(optimizer) if each.grad is not None]
            if not trained:
                return
            self._witnesses[optimizer] = min(trained, key=Tensor.numel)
        if can_be_read(witness := self._witnesses[optimizer]):
            self._device = witness.device
            self._first_bad.add(self._steps, witness.detach().max().nan_to_num(math.nan, math.inf, 0))
            self._tell_if_not_finite(self._first_bad.step)

    def _tell_if_not_finite(self, step: int | None, when: str = "in") -> None:
        if step is not None and not self._has_told_nan:
            self._has_told_nan = True
            message = f"Weights have become NaN or infinite {when} the optimizer's step {step:,}, so training is lost."
            self._emit(warning(Code.WEIGHTS_NOT_FINITE, "model", message))

    def _emit_gaps(self, optimizer: Optimizer) -> None:
        narrow = None if self._has_told_gaps else next((w for w in _weights(optimizer) if w.dtype in HALVES), None)
        if narrow is not None:
            self._has_told_gaps = True
            message = (
                f"This loop trains {dtype_name(narrow.dtype)} weights. It is checked for lost updates, but not for "
                "overflow, stalled totals or spoiled constants: those checks need the Trainer of Lightning, Composer "
                "or transformers."
            )
            self._emit(warning(Code.PRECISION_NOT_CHECKED, "script", message))

    def _emit(self, event: Event) -> None:
        if not self.context.ignores_path(event.subject):
            self.context.record(dataclasses.replace(event, device=str(self._device or "any")))


def _weights(optimizer: Optimizer) -> list[Tensor]:
    return [each for group in optimizer.param_groups for each in group["params"] if can_be_read(each)]
