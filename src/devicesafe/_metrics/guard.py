"""What is known about one wrapped metric: its options, where its states belong, and what was decided for it."""

from __future__ import annotations

import contextlib
import copy
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat.metrics import Metric
from devicesafe._context import Scope
from devicesafe._dispatch import signatures
from devicesafe._errors import DeviceSafeError
from devicesafe._events import Event, record
from devicesafe._metrics import chunking, float32_limits, precision, states, watch
from devicesafe._metrics.watch import Cause
from devicesafe._placement import CPU, fits, has_float64, is_on, move

ATTRIBUTE = "_devicesafe"
ALWAYS = Cause("fallback='always' asks for it.", "Use fallback='auto' to stay on the device where that is safe.")


def guard_of(metric: object) -> Guard | None:
    return vars(metric).get(ATTRIBUTE)


class Guard:
    """One metric's options and history.

    A metric's home is the device that it was sent to. It is *parked* for a kind of device when its states stay on
    the CPU in spite of that. Results still come back to its home, unless it was parked for needing float64.
    """

    def __init__(self, scope: Scope, path: str) -> None:
        self.path = path
        self.chosen = False  # the user gave options for this metric, so that a callback leaves them alone
        self.follows = False  # if at home on the CPU, it moves to its inputs' device
        self.followed = self.was_used = False
        self.per_batch = False  # `compute` is called on every batch
        self.results_to_cpu = False
        self.prepare: Callable[[Metric], None] | None = None  # runs before the next call
        self.lent_from: torch.device | None = None
        self.in_forward = False
        self.has_parts = self.has_network = False
        self.may_convolve = True
        self.limit: float32_limits.Limit | None = None
        self.batch_checks = 0
        self.split: chunking.Split | None = None  # for an `update` that is additive over rows
        self.originals = states.Originals()
        self.scope = scope
        self.parked: dict[str, Cause] = {}  # by device type, as is the next
        self.compute_on_cpu: dict[str, Cause] = {}
        self.configure(scope)

    def configure(self, scope: Scope) -> None:
        """Take other options. What was learnt under the same ones is kept, but calls are watched afresh."""
        if scope.config != self.scope.config:
            self.parked, self.compute_on_cpu = {}, {}
        self.scope = scope
        self.floor = precision.FLOORS[scope.config.metric_dtype]
        self.schedules: dict[tuple[str, str], signatures.Schedule] = {}
        self._upcasts: dict[tuple[str, str], tuple[Event, torch.device]] = {}
        self.watches_cpu = scope.audits(CPU) or any(
            not r.builtin and r.device in ("cpu", "any") for r in scope.advisor.rules
        )

    def copy(self) -> Guard:
        twin = copy.copy(self)
        twin.parked, twin.compute_on_cpu, twin.schedules = dict(self.parked), dict(self.compute_on_cpu), {}
        twin.lent_from, twin.in_forward, twin.was_used = None, False, False
        twin.limit = self.limit and self.limit.fresh()
        twin.originals, twin._upcasts = states.Originals(), {}
        return twin

    def emit(self, kind: str, device: object, message: str, op: str | None = None, rule: str | None = None) -> None:
        self.scope.emit(kind, self.path, device, message, op, rule)

    @property
    def input_floor(self) -> torch.dtype | None:
        """A metric's network has float32 weights, which float64 inputs would not suit."""
        return torch.float32 if self.has_network and self.floor is not None else self.floor

    # ---- placement ---------------------------------------------------------------------------------------------

    def cause_to_park(self, metric: Metric, device: torch.device) -> Cause | None:
        """Why the states may not be on `device`, as far as can be told without running anything."""
        if device.type in ("cpu", "meta") or self.scope.config.fallback == "never":
            return None
        if device.type not in self.parked:
            if not has_float64(device) and self.floor is torch.float64:
                self.parked[device.type] = watch.no_float64(device, "metric_dtype asks for float64")
            elif states.needs_float64(metric, device):
                self.parked[device.type] = watch.no_float64(device, "its states are float64")
            elif self.scope.config.fallback == "always":
                self.parked[device.type] = ALWAYS
        return self.parked.get(device.type)

    def park(self, metric: Metric, device: torch.device, cause: Cause) -> None:
        for member in states.family(metric):
            if guard := guard_of(member):
                guard.parked.setdefault(device.type, cause)
            states.settle(member, CPU, guard.floor if guard else None)

    def settle(self, metric: Metric, loaded: bool = False) -> None:
        """Put the states where they belong, and widen them."""
        home = CPU if self.cause_to_park(metric, tm.home(metric)) else tm.home(metric)
        if home.type == "meta":
            return
        floor = self.floor if fits(self.floor or torch.float32, home) else torch.float32
        devices, dtypes = states.settle(metric, home, floor, loaded)
        if devices and home == tm.home(metric):
            self.emit("move", home, f"Moved states from {', '.join(sorted(devices))} to {home}, where the metric is.")
        if dtypes:
            names = ", ".join(sorted(map(precision.name, dtypes)))
            self.upcast(home, f"Widened its states from {names}")

    def undo_casts(self, metric: Metric) -> None:
        if dtype := self.originals.restore():
            self.upcast(tm.home(metric), f"Put back its buffers after a cast to {precision.name(dtype)}")

    def upcast(self, device: torch.device, what: str) -> None:
        key = (self.path, what)  # this may happen at every call, so the event is made once
        event, place = self._upcasts.get(key, (None, None))
        if event is None or place != device:
            message = (
                f"{what}, so that it works in true {precision.name(self.floor)}: less would make its value wrong. "
                "Nothing needs doing; metric_dtype='keep' turns this off."
            )
            event = Event("upcast", self.path, None, None, str(device), message)
            self._upcasts[key] = event, device
        record(event, self.scope.log_file())

    def follow(self, metric: Metric, inputs: Any) -> None:
        device = next((tensor.device for tensor in _trees.tensors(inputs) if not tensor.is_cpu), None)
        if device is not None and device.type != "meta":
            self.followed = True
            metric.to(device)
            if device.type not in self.parked:
                message = f"Moved the metric to {device}, where its inputs are; nothing else moves it. To have it moved"
                self.emit("move", device, f"{message} with the model, keep it in an nn.ModuleList or nn.ModuleDict.")

    def inputs(self, args: Any, kwargs: Any, device: torch.device, widen: bool = True) -> tuple[Any, Any]:
        """The arguments, on `device` and wide enough."""
        floor = self.input_floor if widen else None
        wider = precision.WIDER[floor if floor is None or fits(floor, device) else torch.float32]
        if all(
            is_on(value, device) and value.dtype not in wider
            if isinstance(value, Tensor)
            else type(value) in _trees.ATOMS
            for value in (*args, *kwargs.values())
        ):
            return args, kwargs
        moved, widened = set(), set()

        def place(tensor: Tensor) -> Tensor:
            if tensor.dtype in wider:
                widened.add(tensor.dtype)
            if not is_on(tensor, device):
                moved.add(str(tensor.device))
            return move(tensor, device, wider.get(tensor.dtype, tensor.dtype))

        args, kwargs = _trees.map_tensors((args, kwargs), place)
        if widened:
            self.upcast(device, f"Widened its inputs from {', '.join(sorted(map(precision.name, widened)))}")
        if moved and not self.parked and self.lent_from is None:  # else the fallback has said so
            source = min(moved)
            cure = f"Call .to({source!r}) on the metric" if device.type == "cpu" else f"Make them on {device}"
            self.emit(
                "move",
                device,
                f"Moved inputs from {source} to {device}, where its states are. {cure} to save the copy.",
            )
        return args, kwargs

    # ---- the fallback ------------------------------------------------------------------------------------------

    @contextlib.contextmanager
    def on_cpu(self, metric: Metric, with_states: bool = False) -> Iterator[states.Loan]:
        """Have the metric, and those inside it, be on the CPU in every way for the length of the block."""
        home = tm.home(metric)
        guards = [guard for member in states.family(metric) if (guard := guard_of(member)) and guard.lent_from is None]
        for guard in guards:
            guard.lent_from = home
        try:
            with states.Loan(metric, to_cpu=True, widen=self.floor is not None, with_states=with_states) as loan:
                yield loan
        finally:
            for guard in guards:
                guard.lent_from = None

    def decide(self, metric: Metric, device: torch.device, phase: str, cause: Cause) -> None:
        """Send the phase to the CPU from now on."""
        if phase != "compute":
            self.park(metric, device, cause)
        elif cause.lasting:
            self.compute_on_cpu.setdefault(device.type, cause)

    def report(self, device: torch.device, phase: str, cause: Cause) -> None:
        config = self.scope.config
        if config.fallback != "never" and device.type != "cpu":
            what = "compute runs on the CPU, and update stays on" if phase == "compute" else "Runs on the CPU, not on"
            self.emit("fallback", device, f"{what} {device}: {cause.why} {cause.advice}", cause.op, cause.rule)
            return
        cure = "There is no safer device to go to." if device.type == "cpu" else "Use fallback='auto' to avoid that."
        message = f"Its {phase} stays on {device}, and may be wrong or fail: {cause.why} {cure}"
        self.emit("fault", device, message, cause.op, cause.rule)
        if config.on_fault == "raise":
            raise DeviceSafeError(f"{self.path}: {message}")
