"""The one check of 16-bit training that needs no trainer's hooks: that for lost updates, under `devicesafe run`."""

from __future__ import annotations

import contextlib

import torch
from torch.optim import Optimizer

from devicesafe._context import RunContext
from devicesafe._dispatch.optimizer_steps import after_optimizer_steps
from devicesafe._events import Code, recording
from devicesafe._precision import lost_updates
from devicesafe._precision.checking import checking
from devicesafe._precision.findings import HALVES, Finding
from devicesafe._text import brief, dtype_name


class PlainLoopCheck:
    def __init__(self, context: RunContext) -> None:
        self._context = context
        self._lost_updates = lost_updates.LostUpdates(self._say)
        self._device: torch.device | None = None  # of the 16-bit weights, once there are some
        self._is_on = context.config.audit != "never"

    def active(self) -> contextlib.AbstractContextManager[None]:
        return after_optimizer_steps(self._after_optimizer) if self._is_on else contextlib.nullcontext()

    def finish(self) -> None:
        with checking(self._give_up):
            self._lost_updates.judge(lost_updates.SHORTEST_WINDOW)

    def _after_optimizer(self, optimizer: Optimizer) -> None:
        if not self._is_on or recording.is_in_a_run() or self._lost_updates.is_done_with(optimizer):
            return
        with checking(self._give_up):
            if self._device is None:
                self._say_gaps(optimizer)
            self._lost_updates.after_step(optimizer)
            self._lost_updates.judge()

    def _say_gaps(self, optimizer: Optimizer) -> None:
        weights = (each for group in optimizer.param_groups for each in group["params"])
        if (narrow := next((each for each in weights if each.dtype in HALVES), None)) is not None:
            self._device = narrow.device
            message = (
                f"This loop trains {dtype_name(narrow.dtype)} weights. It is checked for lost updates, but not for "
                "overflow, stalled totals or spoiled constants: those checks need the Trainer of Lightning, Composer "
                "or transformers."
            )
            self._say(Finding(Code.PRECISION_NOT_CHECKED, "script", message))

    def _give_up(self, error: Exception) -> None:
        self._is_on = False
        message = f"The check for lost updates broke, and is off from now on ({brief(error)})."
        self._say(Finding(Code.PRECISION_NOT_CHECKED, "model", message))

    def _say(self, finding: Finding) -> None:
        if not self._context.ignores_path(finding.subject):
            self._context.emit(finding.code, finding.subject, self._device or "any", finding.message)
