"""Noticing sums that stop growing and integers that wrap around, in any metric's own code.

A few updates run under a function mode, which notes what is added to each state. That waits for no device. `compute`
then compares each state with its addends. Only arithmetic on small integers is read at once, in the first updates.
"""

from __future__ import annotations

import collections
import dataclasses
import math
import statistics
import sys
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch import Tensor

from devicesafe._checks.precision.float32_limits import BATCH_CHECKS
from devicesafe._checks.precision.shared import metric_warning
from devicesafe._core import trees
from devicesafe._core.compat import devices, modes, original_calls
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.mode import FunctionMode, suspended
from devicesafe._core.dispatch.retry_on_cpu import REFUSALS
from devicesafe._core.events import Code, Event
from devicesafe._core.metrics import widening
from devicesafe._core.sampling import Sampler
from devicesafe._core.text import dtype_name

FIRST_UPDATES = 4  # that are all watched; after them, the 8th, the 16th and so on
MAX_ADDITIONS = 64  # whose addends are kept, of one update

_ADDS = frozenset({"add", "radd", "iadd"})
# The ops that add elements one by one, with the position and the name of their addends.
_SCATTERS = {"index_put": (2, "values"), "put": (2, "source"), "index_add": (3, "source"), "scatter_add": (3, "src")}
# The ops that may count millions of elements one by one, into a tensor of their own.
_COUNTERS = frozenset({*_SCATTERS, "scatter", "scatter_reduce", "index_reduce", "histc", "histogram", "bincount"})
_COUNTERS |= {"matmul", "mm", "mv", "bmm", "dot", "einsum"}
MOST_COUNTED = 2**24  # by float32, in steps of one
_MAY_WRAP = _ADDS | {"sub", "rsub", "isub", "subtract", "mul", "rmul", "imul", "multiply", "pow", "square", "neg"}


@dataclasses.dataclass
class _Additions:
    """What one update added to one state."""

    line: str | None
    count: int = 0
    sizes: list[Tensor | float] = dataclasses.field(default_factory=list)
    is_one_by_one: bool = False

    def largest(self) -> float:
        return max(float(size) for size in self.sizes)


@dataclasses.dataclass(frozen=True)
class _LargeCount:
    """One op that took more than 2^24 elements. A count that has stalled sits at exactly that number."""

    op: str
    line: str | None
    has_stalled: Tensor

    def warning(self) -> Event:
        message = (
            f"{self.op}() at {self.line} counts in float32, and has stopped at {MOST_COUNTED:,} within one update, so "
            "its value is off. Count in int64, as torch.bincount does without weights, or in float64."
        )
        return metric_warning(Code.SUM_STALLED, message, "tm-float32-count-saturation")


class Accumulation:
    """What is known about one metric's sums. Of many like metrics, only a few have their first updates watched."""

    def __init__(self, is_one_of_many: bool) -> None:
        self.sampler = Sampler(0, least_gap=FIRST_UPDATES) if is_one_of_many else Sampler(FIRST_UPDATES)
        self._seen: dict[str, collections.deque[_Additions]] = {}
        self._checks = self._updates_at_check = 0
        self._large_counts: collections.deque[_LargeCount] = collections.deque(maxlen=MAX_ADDITIONS)

    def is_due(self, inputs: Iterable[object]) -> bool:
        """Count an update, and return whether to watch it. A batch that is large enough to stall a count always is."""
        is_chosen = self.sampler.step()
        return is_chosen or any(isinstance(each, Tensor) and each.numel() > MOST_COUNTED for each in inputs)

    def watched(
        self, method: Callable[..., object], states: Callable[[], Mapping[str, Tensor]], emit: Callable[[Event], None]
    ) -> Callable[..., object]:
        """Return the method as it is to run for an update that the sampler has chosen."""
        is_early = self.sampler.steps <= FIRST_UPDATES

        def run(*args: object, **kwargs: object) -> object:
            held = states()
            if modes.is_tracing() or not (held or _has_small_integers((args, kwargs))):
                return method(*args, **kwargs)
            with _Watch(held, emit if is_early else None) as watch:
                result = method(*args, **kwargs)
            for name, additions in watch.additions.items():
                self._seen.setdefault(name, collections.deque(maxlen=5)).append(additions)
            self._large_counts += watch.large_counts
            return result

        return run

    def check_large_counts(self) -> list[Event]:
        """Tell of a count that has stalled inside one op. That waits for the device, if there was such an op."""
        counts = [self._large_counts.popleft() for _ in range(len(self._large_counts))]
        with suspended(hide_ops=True):
            return [each.warning() for each in counts if each.has_stalled][:1]

    def check(self, states: Callable[[], Mapping[str, Tensor]], updates: int) -> list[Event]:
        """Look at the states after so many updates. That waits for the device, so not after each single update."""
        self._checks += 1
        new_updates, self._updates_at_check = self.sampler.steps - self._updates_at_check, self.sampler.steps
        if not self._seen or not new_updates or (new_updates == 1 and self._checks > BATCH_CHECKS):
            return []
        with suspended(hide_ops=True):
            found = (
                _judge(name, state, list(self._seen[name]), updates)
                for name, state in states().items()
                if name in self._seen and _can_fail(state)
            )
            return [problem for problem in found if problem is not None]


def _has_small_integers(inputs: object) -> bool:
    return any(tensor.dtype in widening.SMALL_INTEGERS for tensor in trees.tensors(inputs))


def _can_fail(state: Tensor) -> bool:
    is_plain = state.layout is torch.strided and state.numel() > 0 and state.device.type in devices.WITH_STORAGE
    return (
        is_plain and (state.dtype == torch.float32 or state.dtype in widening.SMALL_INTEGERS) and modes.has_data(state)
    )


def _size_of(addend: object) -> Tensor | float | None:
    """Return the addend's largest magnitude, without waiting for the device."""
    if isinstance(addend, (int, float)):
        return abs(float(addend))
    if not isinstance(addend, Tensor) or addend.numel() == 0:
        return None
    try:
        return (addend.detach() if addend.is_complex() else addend.detach().float()).abs().max()
    except REFUSALS:  # sparse tensors have no `max`
        return None


def _judge(name: str, state: Tensor, seen: list[_Additions], updates: int) -> Event | None:
    size, latest = float(state.detach().abs().max()), seen[-1]
    count = updates * latest.count
    if state.dtype == torch.float32 and not (2**24 <= size < math.inf or count >= 2**20):
        return None
    addend = statistics.median(each.largest() for each in seen)
    if state.dtype != torch.float32:
        has_wrapped = float(state.min()) < 0 or size < addend * updates / 2
        if latest.is_one_by_one or addend * updates <= torch.iinfo(state.dtype).max or not has_wrapped:
            return None
        message = (
            f"Its state {name} is of {dtype_name(state.dtype)}, and {updates:,} updates of about {addend:.4g} at "
            f"{latest.line} have wrapped it around. Make that state int64."
        )
        return metric_warning(Code.INTEGERS_WRAPPED, message)
    if latest.is_one_by_one:  # some devices add in blocks, so it has stalled only if it sits at a power of two
        has_stalled = 0 < addend * 2**23 < size and math.frexp(size)[0] < 0.501
    else:
        is_exact = addend.is_integer() and size < 2**24
        is_lost = 0 < addend < 8 * size * torch.finfo(torch.float32).eps
        has_stalled = is_lost and not is_exact and addend * count > 1e-5 * size
    if not has_stalled:
        return None
    message = (
        f"Its float32 state {name} has reached {size:,.0f}, where the additions of {addend:.3g} at {latest.line} are "
        "lost, so its value is off. Make that state int64 or float64."
    )
    return metric_warning(Code.SUM_STALLED, message, "tm-float32-count-saturation")


class _Watch(FunctionMode):
    """Changes no result. With `say`, it also repeats arithmetic on small integers in int64."""

    def __init__(self, states: Mapping[str, Tensor], emit: Callable[[Event], None] | None) -> None:
        super().__init__()
        self._emit = emit
        # Each state, and what is made from it, by its address. Holding them keeps the addresses from being used again.
        self._states = {devices.address(state): (name, state) for name, state in states.items() if _can_fail(state)}
        self.additions: dict[str, _Additions] = {}
        self.large_counts: list[_LargeCount] = []

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> object:
        func, kwargs = original_calls.restore(func, kwargs, sys._getframe(1))
        name = getattr(func, "__name__", "").strip("_")
        if types and any(
            type(value) not in (Tensor, torch.nn.Parameter) for value in args if isinstance(value, Tensor)
        ):
            return func(*args, **kwargs)
        exact = self._in_int64(func, args, kwargs) if name in _MAY_WRAP and self._emit is not None else None
        result = func(*args, **kwargs)
        if isinstance(result, Tensor) and (name in _MAY_WRAP or name in _SCATTERS or name == "getitem"):
            with suspended(hide_ops=True):
                if exact is not None:
                    self._compare(name, result, exact)
                self._note(name, args, kwargs, result)
        if name in _COUNTERS:
            with suspended(hide_ops=True):
                self._note_large_count(name, trees.tensors((args, kwargs)), trees.tensors(result)[:1])
        return result

    def _note_large_count(self, name: str, inputs: list[Tensor], results: list[Tensor]) -> None:
        if not results or results[0].dtype != torch.float32 or not _can_fail(results[0]):
            return
        if name in _SCATTERS and self._state_in(results[0]) is not None:  # `_judge` sees to that
            return
        if any(each.numel() > max(MOST_COUNTED, results[0].numel()) for each in inputs):
            self.large_counts.append(_LargeCount(name, call_site.user_line(), (results[0] == MOST_COUNTED).any()))

    def _in_int64(self, func: Callable[..., Any], args: Any, kwargs: dict[str, Any]) -> object:
        dtypes = {value.dtype for value in args if isinstance(value, Tensor)}
        if kwargs or not dtypes & widening.SMALL_INTEGERS or not dtypes <= {*widening.SMALL_INTEGERS, torch.int64}:
            return None
        with suspended(hide_ops=True):
            try:
                return func(
                    *(value.to(torch.int64, copy=True) if isinstance(value, Tensor) else value for value in args)
                )
            except (RuntimeError, TypeError):  # the call itself is about to say why
                return None

    def _compare(self, name: str, result: Tensor, exact: object) -> None:
        if self._emit is None or not isinstance(exact, Tensor) or result.dtype not in widening.SMALL_INTEGERS:
            return
        if wrong := int((result.long() != exact).sum()):
            message = (
                f"{name}() at {call_site.user_line()} wraps around in {dtype_name(result.dtype)}, for {wrong:,} of "
                f"{result.numel():,} values, so its value is off. Call .long() or .float() on its inputs first."
            )
            self._emit(metric_warning(Code.INTEGERS_WRAPPED, message))
            self._emit = None

    def _state_in(self, value: object) -> str | None:
        if not self._states or not isinstance(value, Tensor) or not _can_fail(value):
            return None
        return self._states.get(devices.address(value), (None,))[0]

    def _note(self, name: str, args: Any, kwargs: dict[str, Any], result: Tensor) -> None:
        state, addend = self._state_in(args[0]) if args else None, None
        if name in _ADDS and len(args) > 1:
            state, addend = (state, args[1]) if state is not None else (self._state_in(args[1]), args[0])
        elif name in _SCATTERS:
            position, keyword = _SCATTERS[name]
            accumulates = "put" not in name or kwargs.get("accumulate", len(args) > 3 and args[3])
            addend = (args[position] if len(args) > position else kwargs.get(keyword)) if accumulates else None
        elif name != "getitem":
            return
        if state is None or (state in self.additions and self.additions[state].count >= MAX_ADDITIONS):
            if state is not None and addend is not None:
                self.additions[state].count += 1
            return
        if _can_fail(result):
            self._states[devices.address(result)] = state, result
        if (size := _size_of(addend)) is not None:
            additions = self.additions.setdefault(state, _Additions(call_site.user_line()))
            additions.count += 1
            additions.is_one_by_one |= name in _SCATTERS
            additions.sizes.append(size)
