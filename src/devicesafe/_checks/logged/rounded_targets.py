"""Numbers that an evaluation step computes from a batch that was rounded to 16 bits, and what they would have been.

In some steps, each op outside the model that reads a rounded tensor is made again on the CPU, in float32, with the
batch's own values. The model's predictions are taken as they are.
"""

from __future__ import annotations

import dataclasses
import math
import statistics
import sys
import traceback
from collections import Counter
from collections.abc import Callable

import torch
from torch import Tensor

from devicesafe._checks.logged.series import LIMIT, is_close, is_off
from devicesafe._checks.logged.values import Logged
from devicesafe._core.compat import arithmetic
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch import copies
from devicesafe._core.dispatch.call import Call, tensors_in
from devicesafe._core.dispatch.mode import SECONDS_PER_OP, OpObserver, suspended
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.placement import HALVES, Memory, host_copy, memory_of
from devicesafe._core.run import Pairs
from devicesafe._core.sampling import Sampler
from devicesafe._core.text import dtype_name
from devicesafe._core.torch_state import is_capturing

MAX_STEPS = 16  # that are watched of one evaluation
MAX_ELEMENTS = 1 << 22  # of one op's tensors
MAX_HELD = 1 << 24  # elements of all shadows of one step


class Shadows(OpObserver):
    """The true values of one step's rounded tensors, and of what is computed from them."""

    def __init__(self) -> None:
        self._shadows: dict[Memory, tuple[Tensor, Tensor]] = {}  # each tensor, which keeps its address, and its shadow
        self._results: dict[int, list[object]] = {}  # of the shadow of each call that is running
        self._held = 0
        self.numbers: list[tuple[float, float]] = []  # each single one: as given, and true

    def __bool__(self) -> bool:
        return bool(self._shadows)

    def link(self, tensor: Tensor, true: Tensor) -> None:
        """Give a tensor that fills its memory a shadow that is laid out alike, so that its views have one too."""
        fills_its_memory = tensor.untyped_storage().nbytes() == tensor.numel() * tensor.element_size()
        if fills_its_memory and tensor.shape == true.shape and self._held + tensor.numel() <= MAX_HELD:
            shadow = torch.empty_strided(tensor.shape, tensor.stride(), dtype=torch.float32, device="cpu")
            self._shadows[memory_of(tensor)], self._held = (tensor, shadow.copy_(true)), self._held + tensor.numel()

    def shadow_of(self, tensor: Tensor) -> Tensor | None:
        whole, shadow = self._shadows.get(memory_of(tensor), (None, None)) if can_be_read(tensor) else (None, None)
        if whole is None or shadow is None or whole.dtype != tensor.dtype:
            return None
        return shadow.as_strided(tensor.shape, tensor.stride(), tensor.storage_offset())

    def wants(self, call: Call) -> bool:
        return any(can_be_read(each) and memory_of(each) in self._shadows for each in call.tensors)

    def before_op(self, call: Call) -> None:
        self.seconds += SECONDS_PER_OP
        is_small = sum(each.numel() for each in call.tensors) <= MAX_ELEMENTS
        is_plain = call.name.startswith("aten::") and not call.is_random and "empty" not in call.name
        self._results[id(call)] = self._on_true_values(call) if is_small and is_plain and not _is_in_model(call) else []

    def _on_true_values(self, call: Call) -> list[object]:
        def true(tensor: Tensor) -> Tensor:
            shadow = self.shadow_of(tensor)
            return host_copy(tensor) if shadow is None else shadow.clone()

        wide = copies.in_float32(copies.to_host(call, true))
        if call["dtype"] in HALVES:
            wide = wide.replace(dtype=torch.float32)
        try:
            with torch.no_grad(), arithmetic.no_autocast():
                return wide.outputs(wide.run())
        except (RuntimeError, IndexError):  # the CPU lacks the op, or refuses these values
            return []

    def after_op(self, call: Call, result: object) -> None:
        outputs, trues = call.outputs(result), self._results.pop(id(call))
        if len(trues) != len(outputs):
            for tensor in filter(can_be_read, call.written):
                self._shadows.pop(memory_of(tensor), None)
            return
        for output, true in zip(outputs, trues, strict=True):
            if isinstance(output, Tensor) and can_be_read(output) and tensors_in(true):
                assert isinstance(true, Tensor)
                if (shadow := self.shadow_of(output)) is not None and shadow.shape == true.shape:
                    shadow.copy_(true)
                else:
                    self.link(output, true)
                if output.numel() == true.numel() == 1:
                    self.numbers.append((float(output), float(true)))


def _is_in_model(call: Call) -> bool:
    if any(isinstance(each, torch.nn.Parameter) for each in call.tensors):
        return True
    # Only modules inside the step count. On several ranks, the step itself runs inside the strategy's wrapper.
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if frame.f_code.co_name in ("validation_step", "test_step"):
            break
        if frame.f_code.co_name == "forward" and isinstance(module := frame.f_locals.get("self"), torch.nn.Module):
            if next(module.parameters(), None) is not None:
                return True
    return False


@dataclasses.dataclass
class _Steps:
    """One logged value in the steps that were watched."""

    given: list[float] = dataclasses.field(default_factory=list)
    true: list[float] = dataclasses.field(default_factory=list)
    weights: list[float] = dataclasses.field(default_factory=list)

    def mean(self, values: list[float]) -> float:
        return sum(value * weight for value, weight in zip(values, self.weights, strict=True)) / sum(self.weights)


class RoundedTargets:
    """Watches the first steps of evaluations 1, 2, 4 and so on, and of others if there is time.

    A loader whose first watched step logs nothing that comes from a rounded tensor is left alone from then on.
    """

    def __init__(self, context: RunContext) -> None:
        self._context, self._evaluations = context, Sampler(first=2)
        self.shadows: Shadows | None = None  # of the batch in hand
        self._dtype = torch.bfloat16
        self._is_due: bool | None = None  # the evaluation in hand
        self._loader, self._watched = 0, Counter[int]()
        self._has_logged: dict[int, bool] = {}  # by loader: whether a number with a shadow was ever logged
        self._steps: dict[int, _Steps] = {}  # by the id of the logged value

    def note_cast(self, pairs: Pairs, loaders: int) -> Callable[[Pairs], None] | None:
        """Take a batch of one of so many loaders. Which one it is from is told only when its step begins."""
        context, self.shadows = self._context, None
        if self._is_due is None:
            self._is_due = self._evaluations.step() or context.budget.has_time_to_spare()
        if not self._is_due or context.config.audit == "never" or not context.can_watch_ops or is_capturing():
            return None
        if not any(map(self._may_watch, range(loaders))):
            return None
        shadows = Shadows()
        with suspended(hide_ops=True):
            for original, rounded in pairs:
                is_cast = rounded.dtype in HALVES and original.dtype not in HALVES and can_be_read(original)
                if is_cast and can_be_read(rounded) and original.numel() <= MAX_ELEMENTS:
                    if not torch.equal(true := host_copy(original).float(), host_copy(rounded).float()):
                        self._dtype = rounded.dtype
                        shadows.link(rounded, true)
        self.shadows = shadows or None
        return self._note_move if shadows else None

    def _note_move(self, pairs: Pairs) -> None:
        with suspended(hide_ops=True):
            for before, moved in pairs:
                if self.shadows is not None and moved is not before and can_be_read(moved):
                    if (true := self.shadows.shadow_of(before)) is not None:
                        self.shadows.link(moved, true)

    def _may_watch(self, loader: int) -> bool:
        return self._watched[loader] < MAX_STEPS and self._has_logged.get(loader, True)

    def begin_step(self, loader: int) -> Shadows | None:
        self._loader = loader
        if self.shadows is None or not self._may_watch(loader):
            self.shadows = None
        self._watched[loader] += 1
        return self.shadows

    def note_logged(self, logged: Logged, value: Tensor | None, weight: object) -> None:
        if self.shadows is None or value is None or not isinstance(weight, (int, float)) or not weight:
            return
        given = float(value)
        trues = [true for number, true in self.shadows.numbers if is_close(number, given, 1e-6)]
        if trues and math.isfinite(given + trues[-1]):
            self._has_logged[self._loader] = True
            steps = self._steps.setdefault(id(logged), _Steps())
            steps.given.append(given)
            steps.true.append(trues[-1])
            steps.weights.append(weight)

    def end_step(self) -> None:
        if self.shadows is not None:
            self._has_logged.setdefault(self._loader, False)
        self.shadows = None

    def end_evaluation(self) -> None:
        self._is_due, self._watched, self._steps = None, Counter(), {}

    def judge(self, logged: Logged) -> tuple[str | None, float | None]:
        """Return a message if the rounding matters to the value, and its true value if all its steps were watched."""
        steps = self._steps.get(id(logged))
        if steps is None or len(steps.given) < min(logged.series.count, MAX_STEPS):
            return None, None
        given, true, count = steps.mean(steps.given), steps.mean(steps.true), len(steps.given)
        is_whole = count == logged.series.count
        # What averages out over the other batches is no error of the epoch's value.
        errors = [one - other for one, other in zip(steps.given, steps.true, strict=True)]
        noise = 0.0 if is_whole else 2 * statistics.stdev(errors) / math.sqrt(count)
        if not is_off(given, true) or abs(given - true) - noise <= LIMIT * abs(true):
            return None, true if is_whole else None
        where = "It is" if is_whole else f"Over its first {count} batches it is"
        message = (
            f"The value at {logged.line} comes from a batch that the trainer rounded to {dtype_name(self._dtype)}. "
            f"{where} {given:.4g}, and {true:.4g} with the batch's own values. Log a torchmetrics metric that is "
            "handed the batch's own tensor, or use mixed precision."
        )
        return message, true if is_whole else None
