"""Finding weight updates that rounding loses, from a sample of each optimizer's 16-bit weights over some steps.

One lost update proves nothing. A weight that has had gradients for a whole window of steps, and has never moved, does.
"""

from __future__ import annotations

import dataclasses
import weakref
from collections.abc import Callable

import torch
from torch import Tensor
from torch.optim import Optimizer

from devicesafe._checks.precision.shared import Emit, warning
from devicesafe._core.events import Code, Event
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.placement import HALVES
from devicesafe._core.text import dtype_name, percent

WINDOW = 32  # steps
SHORTEST_WINDOW = 4  # for a run that ends sooner
LIMIT = 0.5  # the share of weights that may stand still
MAX_TENSORS = 32
SAMPLE = 256  # elements of each

_ROUND_TO_NEAREST = ("torch.optim.", "transformers.optimization")
_KEEPS_REMAINDER = ("master", "kahan", "compensation", "remainder")  # in the names of an optimizer's states


def _sample(tensor: Tensor) -> Tensor:
    """Return a view of some elements, spread over the memory of a dense tensor."""
    stride = max(tensor.numel() // SAMPLE - 1, 0) | 1  # odd, so that it does not stay in one column
    return tensor.detach().as_strided((min(SAMPLE, tensor.numel() // stride),), (stride,))


def _is_dense(tensor: Tensor) -> bool:
    return tensor.is_contiguous() or tensor.is_contiguous(memory_format=torch.channels_last)


class _Window:
    """Counts on the device, and waits for it only in `judge`."""

    def __init__(self, optimizer: Optimizer, weights: list[Tensor]) -> None:
        self.optimizer_name, self.steps = type(optimizer).__name__, 0
        self.rate = max(_rates(optimizer), default=None)
        self._rounds_to_nearest = type(optimizer).step.__module__.startswith(_ROUND_TO_NEAREST)
        # The largest tensors, which decide the share, and an even choice of the others.
        weights = sorted(weights, key=Tensor.numel, reverse=True)
        first, rest = weights[: MAX_TENSORS // 4], weights[MAX_TENSORS // 4 :]
        every = -(-len(rest) // (MAX_TENSORS - len(first))) or 1
        self._weights = first + rest[::every]
        self._stand_for = [each.numel() for each in first] + [each.numel() * every for each in rest[::every]]
        self._start = self._values()
        self._has_moved = torch.zeros_like(self._start, dtype=torch.bool)
        self._gradients = torch.zeros_like(self._start, dtype=torch.int32)

    def _values(self) -> Tensor:
        return torch.cat([_sample(each) for each in self._weights])

    def add_step(self) -> None:
        def gradient(weight: Tensor) -> Tensor:
            grad = weight.grad
            if grad is None or not can_be_read(grad) or grad.stride() != weight.stride():
                return torch.zeros_like(_sample(weight))
            return _sample(grad)

        if all(can_be_read(each) and each.device == self._start.device for each in self._weights):
            self.steps += 1
            self._has_moved |= self._values() != self._start
            self._gradients += torch.cat([gradient(each) for each in self._weights]) != 0

    def judge(self, name: Callable[[Tensor], str | None]) -> Event | None:
        start, has_moved = self._start.cpu().float().abs(), self._has_moved.cpu()
        is_due = self._gradients.cpu() * 2 >= self.steps
        is_stuck = is_due & ~has_moved
        sizes = [len(_sample(each)) for each in self._weights]

        def counts(mask: Tensor) -> list[float]:
            return [float(part.float().mean()) * n for part, n in zip(mask.split(sizes), self._stand_for, strict=True)]

        stuck = counts(is_stuck)
        if not is_due.any() or sum(stuck) <= LIMIT * sum(counts(is_due)):
            return None
        if not self._rounds_to_nearest:  # stochastic rounding moves even the largest weights now and then
            largest = is_due & (start >= start[is_due].quantile(0.75))
            if has_moved[largest].float().mean() > 0.002:
                return None
        typical = start[is_stuck].median()
        gap = torch.finfo(self._start.dtype).eps * float(typical.log2().floor().exp2())
        most = name(self._weights[stuck.index(max(stuck))])
        rate = "" if self.rate is None else f" at a learning rate of {self.rate:.3g}"
        message = (
            f"{percent(sum(stuck) / sum(counts(is_due)))} of the weights that get gradients did not move once in "
            f"{self.steps} steps{rate}{f', most of all in {most}' if most else ''}. Near {float(typical):.2g}, "
            f"{dtype_name(self._start.dtype)} numbers are {gap:.2g} apart, and an update under half of that is lost. "
            "Keep the weights in float32 with mixed precision, or use an optimizer with master weights or stochastic "
            "rounding."
        )
        return warning(Code.UPDATES_LOST, self.optimizer_name, message)


@dataclasses.dataclass
class _Progress:
    """How far one optimizer is."""

    rates: list[float] = dataclasses.field(default_factory=list)
    window: _Window | None = None
    is_done: bool = False


def _rates(optimizer: Optimizer) -> list[float]:
    """List the groups' learning rates, without those that would have to be read from a device."""
    rates = (group.get("lr") for group in optimizer.param_groups)
    return [
        float(rate) for rate in rates if isinstance(rate, (int, float)) or (isinstance(rate, Tensor) and rate.is_cpu)
    ]


class LostUpdates:
    """Takes one window for each optimizer, once its learning rate has warmed up."""

    def __init__(self, emit: Emit, name: Callable[[Tensor], str | None] = lambda weight: None) -> None:
        self._emit, self._name = emit, name
        self._progress: weakref.WeakKeyDictionary[Optimizer, _Progress] = weakref.WeakKeyDictionary()
        self._windows: list[_Window] = []  # that have not been judged

    def is_done_with(self, optimizer: Optimizer) -> bool:
        progress = self._progress.get(optimizer)
        return progress is not None and progress.is_done

    def after_step(self, optimizer: Optimizer) -> None:
        progress = self._progress.setdefault(optimizer, _Progress())
        before, rates = progress.rates, _rates(optimizer)
        progress.rates = rates
        if progress.window is not None and sum(rates) > sum(before):
            self._windows.remove(progress.window)
            progress.window = None
        elif progress.window is not None:
            progress.window.add_step()
            progress.is_done = progress.window.steps >= WINDOW
        elif not before or _has_warmed_up(optimizer, sum(before), sum(rates)):
            weights = _narrow_weights(optimizer)
            progress.is_done = weights is None
            if weights and _has_warmed_up(optimizer, sum(before or rates), sum(rates)):
                progress.window = _Window(optimizer, weights)
                self._windows.append(progress.window)

    def judge(self, least_steps: int = WINDOW) -> None:
        """Tell of each window that has so many steps. That waits for the device."""
        for window in [each for each in self._windows if each.steps >= least_steps]:
            self._windows.remove(window)
            if (event := window.judge(self._name)) is not None:
                self._emit(event)


def _has_warmed_up(optimizer: Optimizer, before: float, now: float) -> bool:
    planned = [group.get("initial_lr", 0) for group in optimizer.param_groups]
    peak = sum(rate for rate in planned if isinstance(rate, (int, float)))
    has_no_rate = not _rates(optimizer)
    return has_no_rate or 0 < now < before or (0 < now == before and now >= 0.99 * peak)


def _narrow_weights(optimizer: Optimizer) -> list[Tensor] | None:
    """List the 16-bit weights that have just been updated. Return None if the optimizer can lose no update."""
    weights = [each for group in optimizer.param_groups for each in group["params"] if each.dtype in HALVES]
    weights = [each for each in weights if can_be_read(each) and _is_dense(each)]
    if not weights or _keeps_remainders(optimizer, weights):
        return None
    return [each for each in weights if each.grad is not None and each.device == weights[0].device]


def _keeps_remainders(optimizer: Optimizer, weights: list[Tensor]) -> bool:
    """Return whether the optimizer may hold a wider copy of its weights, or what rounding has left over."""
    if type(optimizer).step.__module__.startswith(_ROUND_TO_NEAREST):
        return False
    if any(word in name.lower() for name in vars(optimizer) for word in (*_KEEPS_REMAINDER, "fp32")):
        return True
    weight = next((each for each in weights if optimizer.state.get(each)), weights[0])
    for name, state in optimizer.state.get(weight, {}).items():
        if isinstance(state, Tensor) and any(word in str(name).lower() for word in _KEEPS_REMAINDER):
            return True
        if can_be_read(state) and state.dtype not in HALVES and state.shape == weight.shape:
            if torch.allclose(state.to(weight), weight.detach(), rtol=0.02):
                return True
    return False
