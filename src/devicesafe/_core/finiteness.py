"""Whether a run has gone to NaN or infinity, and at which step. Only `read`, `tell` and `finish` wait for a device."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Iterator

import torch
from torch import Tensor, nn

from devicesafe._core import trees
from devicesafe._core.compat import devices
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.dispatch.retry_on_cpu import REFUSALS
from devicesafe._core.events import Code
from devicesafe._core.placement import HALVES, host_copy, is_plain
from devicesafe._core.reports.stages import Work
from devicesafe._core.text import brief
from devicesafe._core.torch_state import is_capturing

MAX_KEPT = 256  # numbers, after which they are reduced on their device to one
SEARCHES = 2  # steps after a bad loss, in which a check may still name the op at fault


def can_be_read(tensor: object) -> bool:
    """Return whether this is an ordinary floating tensor with values, on a device that holds them now."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, nn.Parameter):
        return False
    return tensor.dtype in (*HALVES, torch.float32, torch.float64) and is_plain(tensor)


def without_a_scalers_overflow(loss: Tensor) -> Tensor:
    """Return the loss, with zero for an infinity that a GradScaler may have made. A NaN stays.

    Lightning shows callbacks the scaled loss. That is float32, unless the loss is float16 and has a dimension.
    """
    if loss.dtype != torch.float16 or loss.dim() == 0 or loss.grad_fn is None or loss.grad_fn.name() != "MulBackward0":
        return loss
    return loss.detach().nan_to_num(math.nan, 0, 0)


class FirstBadStep:
    """Takes numbers with their steps, and finds the first that is not finite."""

    def __init__(self) -> None:
        self.step: int | None = None  # as far as the numbers have been read
        self._kept: list[Tensor] = []
        self._steps: list[int] = []
        self._earlier: dict[torch.device, Tensor] = {}  # the first bad step of those no longer kept, or infinity

    def add(self, step: int, number: Tensor) -> None:
        if self.step is not None:
            return
        if number.is_cpu:  # reading it waits for nothing
            self.step = None if math.isfinite(number.detach()) else step
            return
        follows = not self._kept or (self._steps[-1] + 1 == step and self._kept[-1].device == number.device)
        if len(self._kept) >= MAX_KEPT or not follows:
            self._reduce()
        self._kept.append(number.detach().clone())  # the step's own tensor may be written to again
        self._steps.append(step)

    def _reduce(self) -> None:
        """Reduce the kept numbers, which are those of consecutive steps."""
        values = torch.stack([number.reshape(()) for number in self._kept])
        steps = torch.arange(self._steps[0], self._steps[-1] + 1, dtype=torch.float32, device=values.device)
        first = steps.masked_fill(values.isfinite(), math.inf).min()
        self._earlier[values.device] = torch.minimum(self._earlier.get(values.device, first), first)
        self._kept, self._steps = [], []

    def read(self) -> int | None:
        """Bring `step` up to date, and return it."""
        if self._kept:
            self._reduce()
        first = min(map(float, self._earlier.values()), default=math.inf)
        self._earlier.clear()
        if self.step is None and math.isfinite(first):
            self.step = int(first)
        return self.step


class Finiteness:
    """Follows a stage's training losses, and looks at its weights when it ends."""

    def __init__(self, context: RunContext, model: nn.Module, device: torch.device) -> None:
        self._context, self._model, self._device = context, model, device
        self.losses = FirstBadStep()
        self.is_told = False  # a check sets it too, when it has named the op at fault
        self._steps_since_bad_loss = 0
        self._was_training = self._has_seen_a_loss = False
        self._refusal: str | None = None
        self._sums_at_start: dict[str, Tensor] | None = None  # an unused weight may hold NaN from the start

    def on_step_start(self, is_training: bool, is_watched: bool) -> None:
        ends_training, self._was_training = self._was_training and not is_training, is_training
        if self.is_told or ((is_watched or ends_training) and is_capturing()):
            return
        if is_training and self._sums_at_start is None:
            self._sums_at_start = {}
            with self._looking():
                self._sums_at_start = {name: each.detach().sum() for name, each in self._weights()}
        if is_watched or ends_training:
            self.read()
        if self.losses.step is not None:
            self._steps_since_bad_loss += 1
            if self._steps_since_bad_loss > SEARCHES:
                self.tell()

    def on_loss(self, loss: object) -> None:
        if self.losses.step is not None or self._refusal is not None or is_capturing():
            return
        with self._looking():
            for part in [loss] if isinstance(loss, Tensor) else trees.tensors(loss):
                if can_be_read(part) and part.numel() == 1:
                    self._has_seen_a_loss = True
                    self.losses.add(self._context.step, without_a_scalers_overflow(part))

    def read(self) -> int | None:
        """Return the first training step whose loss was not finite."""
        with self._looking():
            self.losses.read()
        return self.losses.step

    def tell(self) -> None:
        """Emit an event if a loss is known not to be finite, unless that has been told."""
        if self.losses.step is None or self.is_told:
            return
        spoiled = self._spoiled_weight()
        state = "The weights are still finite" if spoiled is None else f"Weights such as {spoiled} are no longer finite"
        self._emit(Code.LOSS_NOT_FINITE, f"The loss of training step {self.losses.step:,} was not finite. {state}.")

    def finish(self, work: Work) -> None:
        self.read()
        self.tell()
        if not self.is_told and (spoiled := self._spoiled_weight()) is not None:
            when = f"after training step {self._context.step:,}" if self._context.step else "in this stage"
            self._emit(Code.WEIGHTS_NOT_FINITE, f"Weights such as {spoiled} are not finite {when}.")
        if self._refusal is not None:
            work.caveats.append(f"Losses and weights were not all checked for NaN ({self._refusal}).")
        elif work.steps:
            work.looked_at += ["losses"] * self._has_seen_a_loss + ["weights"] * any(True for _ in self._weights())

    def _emit(self, code: Code, message: str) -> None:
        self.is_told = True
        if self._context.step:
            message += " The op at fault was not seen. To have it named, run again uncompiled, with audit_budget=1."
        if not self._context.ignores_path("model"):
            self._context.emit(code, "model", self._device, message)

    def _weights(self) -> Iterator[tuple[str, Tensor]]:
        """Yield the parameters, and the running statistics of norms."""
        statistics = (each for each in self._model.named_buffers() if each[0].endswith(("running_mean", "running_var")))
        for name, tensor in (*self._model.named_parameters(), *statistics):
            if can_be_read(tensor):
                yield name, tensor

    def _spoiled_weight(self) -> str | None:
        with self._looking():
            if self._device.type in devices.LAZY:  # each shape would be compiled, and NaN soon reaches every weight
                trained = [each for each in self._model.named_parameters() if each[1].requires_grad]
                last = trained[-1:] if self._context.step else []
                return next((name for name, each in last if is_spoiled(host_copy(each))), None)
            weights = list(self._weights())
            spoiled = [name for name, each in weights if is_spoiled(each)]
            if len(spoiled) > len(weights) / 2:
                return spoiled[0]
            if self._sums_at_start is None:
                return None
            return next((name for name in spoiled if math.isfinite(self._sums_at_start.get(name, 0.0))), None)
        return None

    @contextlib.contextmanager
    def _looking(self) -> Iterator[None]:
        """Hide the block's ops. The device may lack one, or be unusable after the error that is ending the run."""
        try:
            with suspended(hide_ops=True):
                yield
        except REFUSALS as error:
            self._refusal = brief(error)


def is_spoiled(weight: Tensor) -> bool:
    """Return whether it holds NaN or plus infinity. Minus infinity is common by design, as in a CRF's transitions."""
    return not math.isfinite(weight.detach().sum()) and not float(host_copy(weight).max()) < math.inf
