"""`MetricAdapter`, through which any metric is called, and `MetricObserver`, which has its hooks for checks."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any, Literal, NamedTuple, TypeVar

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat.torchmetrics import Method, State
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.mode import OpHandler
from devicesafe._core.errors import DeviceSafeError
from devicesafe._core.events import Code
from devicesafe._core.metrics import reasons, widening
from devicesafe._core.metrics.kin import Kin
from devicesafe._core.metrics.reasons import FallbackReason
from devicesafe._core.metrics.states import Checkpoint
from devicesafe._core.metrics.stock_results import StockResults
from devicesafe._core.metrics.traits import MetricTraits
from devicesafe._core.placement import CPU, has_float64
from devicesafe._core.run import Run, runs_in_progress
from devicesafe._core.text import dtype_name

T = TypeVar("T")
Args = Sequence[Any]
Kwargs = dict[str, Any]
MetricPhase = Literal["update", "compute", "forward", "update_metric", "call"]  # the last is a function's
COMPLETE_DEVICES = ("cpu", "cuda")  # they have every kernel and dtype, so that no call needs taking back


@dataclasses.dataclass(frozen=True)
class MetricOptions:
    """What `wrap` or a callback has asked for."""

    context: RunContext
    path: str
    has_user_options: bool = False  # so that a callback leaves them alone
    is_explicit: bool = False  # the user has called `wrap`, which asks for float32 results in training steps too
    auto_move: bool = False  # while it is on the CPU, it moves to its inputs' device
    computes_per_batch: bool = False
    results_to_cpu: bool = False


@dataclasses.dataclass
class Placement:
    """Where a metric's work runs, if not on the device that it was sent to.

    Results still come back to that device, unless they need a float64 that it lacks.
    """

    # Device type -> why all of this metric's work runs on the CPU instead, and the same for `compute` alone.
    cpu_fallbacks: dict[str, FallbackReason] = dataclasses.field(default_factory=dict)
    compute_fallbacks: dict[str, FallbackReason] = dataclasses.field(default_factory=dict)
    original_device: torch.device | None = None  # while a call runs on a temporary copy on the CPU
    was_auto_moved: bool = False

    def copy(self) -> Placement:
        return Placement(dict(self.cpu_fallbacks), dict(self.compute_fallbacks))

    def device_of_states(self, target: torch.device) -> torch.device:
        return CPU if target.type in self.cpu_fallbacks else target


@dataclasses.dataclass
class CallState:
    """What is noted as calls come and go."""

    was_used: bool = False  # under its present context; by `call.run`, or by a run as in stock
    in_forward: bool = False  # by `call.run`, and in a compiled graph by `traced.py`
    in_compute: bool = False  # by `methods.py`, for the whole of it, with its sync
    updates_at_compute: int = 0  # by `methods.py`: the metric's count of them, at its latest `compute`
    runs_as_stock: bool = False  # by `StockRun`, and in a compiled graph by `traced.py`
    has_emitted_run_once: bool = False  # by `stock_run.py`


@dataclasses.dataclass
class MetricCall:
    """One call. In `around_call` an observer may replace `method`, `args` and `kwargs`; `given` stays the caller's."""

    adapter: MetricAdapter
    phase: MetricPhase
    method: Method
    args: Args
    kwargs: Kwargs

    def __post_init__(self) -> None:
        self.given = self.args, self.kwargs

    @property
    def inputs(self) -> Sequence[object]:
        """What its ops depend on."""
        return self.adapter.states() if self.phase == "compute" else (*self.args, *self.kwargs.values())

    @functools.cached_property
    def stage(self) -> Run | None:
        """The stage of this thread's trainer, or else of the trainer that has wrapped the metric."""
        thread, context = threading.get_ident(), self.adapter.options.context
        return next((run for run in runs_in_progress("stage") if run.thread == thread or run.context is context), None)

    def with_inputs(self, change: Callable[[Tensor], Tensor]) -> MetricCall:
        args, kwargs = trees.map_tensors((self.args, self.kwargs), change)
        return dataclasses.replace(self, args=args, kwargs=kwargs)


class OpComparer(OpHandler):
    """Compares the ops of one watched call with a reference. It gets those that no rule covers."""

    def finish(self, phase: MetricPhase, inputs: Sequence[object]) -> int | None:
        """Return how many such calls it takes to count their signature as checked, or None if time ran out."""
        raise NotImplementedError


class Offer(NamedTuple):
    """Other states to sync than the metric's own, if this rank has any, and what the ranks need to decide on them."""

    facts: object  # they travel as JSON
    states: dict[str, State] | None


class MetricObserver:
    """A check's part in one metric or function. Override the hooks that it needs. It is made at the first call."""

    def __init__(self, adapter: MetricAdapter) -> None:
        self.adapter = adapter

    def around_call(self, call: MetricCall) -> AbstractContextManager[None] | None:
        """Take note of a call that is about to be made, or change it. Return a block to make it in, if it needs one."""
        return None

    def after_call(self, call: MetricCall) -> None:
        """Take note of a call that has returned."""

    def on_result(self, phase: MetricPhase, args: Args, kwargs: Kwargs, result: object) -> None:
        """Take note of what the caller of a `forward`, a `compute` or a function gets, be it exact or stock's."""

    def after_stock_call(self, call: MetricCall, where: str) -> None:
        """Take note of a function's call that was left as in stock, because it was made `where` it was."""

    def compare_ops(self, device: torch.device, leave: Callable[[FallbackReason], bool]) -> OpComparer | None:
        """Return what compares a watched call's ops. `leave` takes a reason, and says whether the CPU may take over."""
        return None

    def before_compute(self) -> None:
        """Look at this rank's own states, before they are synced."""

    def on_reset(self) -> None:
        pass

    def on_shared_states(self, leader: MetricAdapter) -> None:
        """Take note that the metric has been given the states of the first of its compute group."""

    def offer_states(self) -> Offer | None:
        """Offer other states for a sync. They are used if every rank makes an offer, and `accept_offers` agrees."""
        return None

    def accept_offers(self, facts: list[Any], device: torch.device) -> bool:
        """Decide from the facts of all ranks, so that they all decide alike."""
        return False


class MetricAdapter:
    """What is known about one wrapped `metric`, and the way to its states. As it is, it suits a function, with none.

    `TorchMetricsAdapter` and `ThirdPartyAdapter` override the methods under "states".
    """

    def __init__(self, metric: Any, options: MetricOptions, traits: MetricTraits, device: torch.device = CPU) -> None:
        self._metric, self._device, self.traits = metric, device, traits
        self.placement = Placement()
        self.calls = CallState()
        self.on_first_call: Callable[[Any], None] | None = None  # for one that was wrapped while it was being made
        self._observers: dict[str, MetricObserver] | None = None
        self._take_context(options)

    @property
    def metric(self) -> Any:
        return self._metric

    # ---- options ---------------------------------------------------------------------------------------------------

    def _take_context(self, options: MetricOptions) -> None:
        context = options.context
        self.options = options
        self.min_dtype = widening.MIN_DTYPES[context.config.metric_dtype]
        self.checks_cpu = context.should_audit(CPU) or context.has_user_rules_for_cpu
        self.kin = Kin()  # its own, until `inspect` finds that of the run's other metrics; `op_watch.py` adds to it
        self.stock_results = StockResults(self.emit)
        self.calls.was_used = self.calls.has_emitted_run_once = False

    def set_options(self, **changes: Any) -> None:
        """Change some options. With another context calls are checked afresh, and other options undo each fallback."""
        old, new = self.options, dataclasses.replace(self.options, **changes)
        if new.context.config != old.context.config:
            self.placement = Placement(was_auto_moved=self.placement.was_auto_moved)
        if new.context.config.checks != old.context.config.checks:
            self._observers = None
        if new.context is not old.context:
            self._take_context(new)
        self.options = new

    @property
    def min_input_dtype(self) -> widening.MinDtype:
        """The least precision of inputs. A metric's network has float32 weights, which float64 would not suit."""
        return torch.float32 if self.traits.has_weight_matrices and self.min_dtype is not None else self.min_dtype

    def widens(self, dtype: torch.dtype) -> bool:
        """Return whether an input of this dtype is too narrow for float32 arithmetic in this metric."""
        is_small_integer = self.traits.integer_dtype is not None and dtype in widening.SMALL_INTEGERS
        return is_small_integer or dtype in widening.WIDER[torch.float32]

    def prepare_first_call(self) -> bool:
        """Finish wrapping a metric that was wrapped while it was being made. Return whether it still is wrapped."""
        on_first_call, self.on_first_call = self.on_first_call, None
        if on_first_call is not None:
            on_first_call(self.metric)
        return True

    # ---- checks and events -----------------------------------------------------------------------------------------

    @property
    def observers(self) -> dict[str, MetricObserver]:
        if self._observers is None:
            self._observers = self.options.context.make_checks("for_metric", self)
        return self._observers

    def notify(self, hook: Callable[[MetricObserver], T | None]) -> dict[str, T]:
        """Call a hook of each observer, and return the answers that are not None, by the check's name."""
        return self.options.context.call_each(self.observers, hook)

    def hand_over(self, phase: MetricPhase, args: Args, kwargs: Kwargs, result: T) -> T:
        """Show the observers a result on its way to the caller, and return it."""
        self.notify(lambda observer: observer.on_result(phase, args, kwargs, result))
        return result

    def emit(self, code: Code, device: object, message: str, op: str | None = None, rule: str | None = None) -> None:
        self.options.context.emit(code, self.options.path, device, message, op, rule)

    def emit_upcast(self, what: str, device: torch.device, code: Code = Code.METRIC_UPCAST) -> None:
        why = f", so that it computes in {dtype_name(self.min_dtype)}" if code is Code.METRIC_UPCAST else ""
        self.emit(code, device, f"{what}{why}. Nothing needs doing; metric_dtype='keep' turns this off.")

    def emit_fallback(self, device: torch.device, phase: str, reason: FallbackReason) -> None:
        """Emit the `fallback` event; or a `fault` where there is no falling back, which `on_fault` may raise."""
        config = self.options.context.config
        if config.fallback != "never" and device.type != "cpu":
            what = "compute runs on the CPU, and update stays on" if phase == "compute" else "Runs on the CPU, not on"
            self.emit(
                Code.METRIC_ON_CPU, device, f"{what} {device}: {reason.why} {reason.advice}", reason.op, reason.rule
            )
            return
        cure = "There is no safer device to go to." if device.type == "cpu" else "Use fallback='auto' to avoid that."
        message = f"Its {phase} stays on {device}, and may be wrong or fail: {reason.why} {cure}"
        self.emit(Code.METRIC_OP_WRONG, device, message, reason.op, reason.rule)
        if config.on_fault == "raise":
            raise DeviceSafeError(f"{self.options.path}: {message}")

    # ---- the fallback ----------------------------------------------------------------------------------------------

    def decide_fallback(self, device: torch.device) -> FallbackReason | None:
        """Return why the states may not be on `device`, as far as can be told without running anything. Remember it."""
        fallback, fallbacks = self.options.context.config.fallback, self.placement.cpu_fallbacks
        if device.type in ("cpu", "meta") or fallback == "never":
            return None
        if device.type not in fallbacks:
            if self.min_dtype is torch.float64 and not has_float64(device):
                fallbacks[device.type] = reasons.no_float64(device, "metric_dtype asks for float64")
            elif self.has_states_unfit_for(device):
                fallbacks[device.type] = reasons.no_float64(device, "its states are float64")
            elif fallback == "always":
                fallbacks[device.type] = reasons.ASKED_FOR
        return fallbacks.get(device.type)

    def fall_back(self, device: torch.device, reason: FallbackReason, phase: MetricPhase = "update") -> None:
        """Send the phase to the CPU from now on. Any phase but `compute` takes the states there, and inner metrics."""
        if phase == "compute":
            if reason.is_lasting:
                self.placement.compute_fallbacks.setdefault(device.type, reason)
            return
        for member in self.family():
            member.placement.cpu_fallbacks.setdefault(device.type, reason)
        self.move_states_to_cpu()

    @contextlib.contextmanager
    def rollback_fallback_on_error(self) -> Iterator[None]:
        """Forget the fallbacks that were decided in the block if it raises: the device was then not to blame."""
        before = [(member.placement, member.placement.copy()) for member in self.family()]
        try:
            yield
        except Exception:
            for placement, saved in before:
                placement.cpu_fallbacks, placement.compute_fallbacks = saved.cpu_fallbacks, saved.compute_fallbacks
            raise

    @contextlib.contextmanager
    def on_cpu(self, with_states: bool = False, results_stay: bool = False) -> Iterator[Callable[[object], object]]:
        """Have the metric, and those inside it, be on the CPU for the block. Yield what brings a result back."""
        placements = [member.placement for member in self.family() if member.placement.original_device is None]
        for placement in placements:
            placement.original_device = self.device
        try:
            with self.copied_to_cpu(with_states, results_stay) as carry_back:
                yield carry_back
        finally:
            for placement in placements:
                placement.original_device = None

    # ---- states ----------------------------------------------------------------------------------------------------

    @property
    def device(self) -> torch.device:
        """The device that the metric was sent to, or that a function's inputs are on."""
        return self._device

    @property
    def update_count(self) -> int:
        return 0

    @property
    def is_16_bit_in_stock(self) -> bool:
        return False

    def family(self) -> Sequence[MetricAdapter]:
        """List this adapter, and those of the wrapped metrics inside its own."""
        return [self]

    def states(self) -> Sequence[object]:
        """List what decides the ops of a `compute`."""
        return []

    def tensor_states(self) -> dict[str, Tensor]:
        return {}

    def has_states_unfit_for(self, device: torch.device) -> bool:
        return False

    def prepare_call(self, call: MetricCall) -> None:
        """Undo what has happened to the metric since its last call, or follow the inputs to their device."""

    def are_states_placed(self, device: torch.device, check_lists: bool) -> bool:
        return True

    def place_states(self) -> None:
        """Put the states where they belong, and widen them."""

    def move_states_to_cpu(self) -> None:
        pass

    def checkpoint(self) -> Checkpoint:
        return Checkpoint([])

    def copied_to_cpu(
        self, with_states: bool, results_stay: bool
    ) -> AbstractContextManager[Callable[[object], object]]:
        return contextlib.nullcontext(lambda result: result)

    def with_network_ready(self, device: torch.device) -> AbstractContextManager[object]:
        """Return a block in which the metric's network can take float32 inputs on `device`."""
        return contextlib.nullcontext()
