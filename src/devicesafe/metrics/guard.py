"""What happens around each `update`, `compute` and `forward` of a wrapped metric."""

from __future__ import annotations

import contextlib
import copy
import dis
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat.metrics import Metric
from devicesafe._errors import DeviceSafeError, brief
from devicesafe._placement import CPU, Placer, fits, has_float64, is_on, move
from devicesafe.metrics import limits, precision, states, watch
from devicesafe.metrics.watch import Cause, Watch
from devicesafe.metrics.watching import watching
from devicesafe.ops import schedule
from devicesafe.ops.mode import current
from devicesafe.ops.scope import Scope
from devicesafe.ops.tolerant import REFUSALS

ATTRIBUTE = "_devicesafe"
ALWAYS = Cause("fallback='always' asks for it.", "Use fallback='auto' to stay on the device where that is safe.")
_COMPLETE = ("cpu", "cuda")  # devices that have every kernel and dtype, so that no call needs taking back

Method = Callable[..., Any]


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
        self.limit: limits.Limit | None = None
        self._batch_checks = 0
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
        self.schedules: dict[tuple[str, str], schedule.Schedule] = {}
        self._watches_cpu = scope.audits(CPU) or any(
            not r.builtin and r.device in ("cpu", "any") for r in scope.advisor.rules
        )

    def copy(self) -> Guard:
        twin = copy.copy(self)
        twin.parked, twin.compute_on_cpu, twin.schedules = dict(self.parked), dict(self.compute_on_cpu), {}
        twin.lent_from, twin.in_forward, twin.was_used = None, False, False
        twin.limit = self.limit and self.limit.fresh()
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

    def upcast(self, device: torch.device, what: str) -> None:
        message = (
            f"{what}, so that it works in true {precision.name(self.floor)}: less would make its value wrong. "
            "Nothing needs doing; metric_dtype='keep' turns this off."
        )
        self.emit("upcast", device, message)

    def _follow(self, metric: Metric, inputs: Any) -> None:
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
        for value in (*args, *kwargs.values()):
            if isinstance(value, Tensor):
                if not is_on(value, device) or precision.widened(value.dtype, floor) is not value.dtype:
                    break
            elif type(value) not in _trees.ATOMS:
                break
        else:
            return args, kwargs
        moved, widened = set(), set()

        def place(tensor: Tensor) -> Tensor:
            dtype = precision.widened(tensor.dtype, floor if fits(floor or torch.float32, device) else torch.float32)
            if dtype is not tensor.dtype:
                widened.add(precision.name(tensor.dtype))
            if not is_on(tensor, device):
                moved.add(str(tensor.device))
            return move(tensor, device, dtype)

        args, kwargs = _trees.map_tensors((args, kwargs), place)
        if widened:
            self.upcast(device, f"Widened its inputs from {', '.join(sorted(widened))}")
        if moved and not self.parked and self.lent_from is None:  # else the fallback has said so
            source = min(moved)
            cure = f"Call .to({source!r}) on the metric" if device.type == "cpu" else f"Make them on {device}"
            self.emit(
                "move",
                device,
                f"Moved inputs from {source} to {device}, where its states are. {cure} to save the copy.",
            )
        return args, kwargs

    # ---- calls -------------------------------------------------------------------------------------------------

    def call(self, metric: Metric, phase: str, method: Method, args: Any, kwargs: Any) -> Any:
        if (outer := current.watch) is not None:
            with outer.suspended():
                return self.call(metric, phase, method, args, kwargs)
        if self.prepare is not None:
            prepare, self.prepare = self.prepare, None
            prepare(metric)
            if guard_of(metric) is not self:  # it turned out to be ignored
                return method(*args, **kwargs)
        if self.follows and self.lent_from is None and tm.home(metric).type == "cpu":
            self._follow(metric, (args, kwargs))
        was_in_forward, self.was_used = self.in_forward, True
        self.in_forward |= phase == "forward"
        current.aside += 1  # a metric falls back as a whole, and its ops are not repaired one by one
        try:
            result = self._route(metric, phase, method, args, kwargs)
            if self.limit is not None and phase != "forward":
                self._mind_limits(metric, phase, args, kwargs)
        finally:
            current.aside -= 1
            self.in_forward = was_in_forward
        if self.results_to_cpu and phase == "compute" and not self.in_forward:
            return _trees.map_tensors(result, Tensor.cpu)
        return result

    def _mind_limits(self, metric: Metric, phase: str, args: Any, kwargs: Any) -> None:
        limit: Any = self.limit
        try:
            if phase == "update":
                limit.note(metric, args, kwargs)
                return
            # Reading them waits for the device, which a value for every batch must not keep doing.
            self._batch_checks += self.in_forward or self.per_batch
            if not (self.in_forward or self.per_batch) or self._batch_checks <= limits.BATCH_CHECKS:
                for rule, message in limit.check(metric):
                    if rule not in self.scope.config.ignore:
                        self.emit("precision", tm.home(metric), message, rule=rule)
        except Exception as error:
            self.limit = None
            self.emit(
                "unchecked", tm.home(metric), f"The test for float32's limits broke, and is off ({brief(error)})."
            )

    def _route(self, metric: Metric, phase: str, method: Method, args: Any, kwargs: Any) -> Any:
        home = tm.home(metric)
        kind = home.type
        if kind == "meta":
            return method(*args, **kwargs)
        if kind != "cpu":
            cause = self.cause_to_park(metric, home) or self._float64_inputs(home, (args, kwargs))
            if cause is None and phase == "compute":
                cause = self.compute_on_cpu.get(kind)
            if cause is not None:
                return self._fall_back(metric, phase, cause, method, args, kwargs)
        if not states.is_settled(metric, home, self.floor, lists=phase == "compute"):
            self.settle(metric)
        if kind == "cpu" and not self._watches_cpu:
            return self._run(metric, home, method, args, kwargs)
        watched = watching(
            self, metric, phase, states.values(metric) if phase == "compute" else (*args, *kwargs.values())
        )
        saved = states.Snapshot(states.family(metric)) if phase == "update" and kind not in _COMPLETE else None
        try:
            with watched as watcher:
                if watcher is not None:
                    watcher.can_restart = saved is not None or phase == "compute"
                result = self._run(metric, home, method, args, kwargs, watcher)
        except watch.Restart:
            cause = self.parked.get(kind) or self.compute_on_cpu[kind]
        except REFUSALS as error:
            can_retry = phase == "compute" or saved is not None
            if watcher is not None or not can_retry or kind in _COMPLETE or not self._is_refusal(error):
                raise
            cause = watch.refused(home, f"an op in its {phase}", error)
        else:
            if watcher is not None and watcher.causes:  # some of its tensors may have been left on the CPU
                result = self._deliver(result, home)
            if phase == "forward" and kind in self.parked:  # it put back the states that it had set aside
                self.park(metric, home, self.parked[kind])
            return result
        if saved is not None:
            saved.restore()
        return self._retry(metric, phase, cause, method, args, kwargs)

    def _run(
        self, metric: Metric, device: torch.device, method: Method, args: Any, kwargs: Any, watcher: Watch | None = None
    ) -> Any:
        """The call itself, with its inputs on `device` and nothing lowering its precision."""
        floor = self.input_floor
        undo, held = ([], None) if floor is None else precision.hold(device.type)
        try:
            if held:
                self.upcast(device, f"Held off {held}")
            args, kwargs = self.inputs(args, kwargs, device, widen=watcher is None)
            if watcher is None and not self.has_parts:
                return method(*args, **kwargs)
            with contextlib.ExitStack() as stack:
                if self.has_parts and any(self._is_amiss(t, device) for t in states.network_tensors(metric)):
                    stack.enter_context(states.Loan(metric, to_cpu=device.type == "cpu", widen=floor is not None))
                if watcher is not None:
                    stack.enter_context(watcher.active())
                    args, kwargs = self.inputs(args, kwargs, device)  # the cast is an op of the device's, too
                return method(*args, **kwargs)
        finally:
            for step in undo:
                step()

    def _is_amiss(self, tensor: Tensor, device: torch.device) -> bool:
        if self.floor is not None and precision.widened(tensor.dtype, torch.float32) is not tensor.dtype:
            self.upcast(device, f"Ran its network on a copy widened from {precision.name(tensor.dtype)}")
            return True
        return device.type == "cpu" and not tensor.is_cpu

    def _float64_inputs(self, home: torch.device, inputs: Any) -> Cause | None:
        if has_float64(home) or self.scope.config.fallback == "never":
            return None
        if all(fits(tensor.dtype, home) for tensor in _trees.tensors(inputs)):
            return None
        return self.parked.setdefault(home.type, watch.no_float64(home, "its inputs are float64"))

    def _is_refusal(self, error: Exception) -> bool:
        """Whether torch raised the error, and not a `raise` in the metric's own code."""
        if self.scope.config.fallback == "never":
            return False
        trace: Any = error.__traceback__
        while trace.tb_next is not None:
            trace = trace.tb_next
        is_raised_by_hand = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
        return isinstance(error, NotImplementedError) or not is_raised_by_hand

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

    def _fall_back(self, metric: Metric, phase: str, cause: Cause, method: Method, args: Any, kwargs: Any) -> Any:
        home = tm.home(metric)
        is_parked = home.type in self.parked
        if is_parked and not all(states.is_settled(m, CPU, self.floor, lists=True) for m in states.family(metric)):
            self.park(metric, home, cause)
        with self.on_cpu(metric, with_states=phase == "compute") as loan:
            if is_parked and cause.float64:
                loan.home = CPU
            result = self._run(metric, CPU, method, args, kwargs)
        if phase != "compute" or not is_parked:
            self.report(home, "update" if is_parked else phase, cause)
        return self._deliver(loan.back(result), home)

    def _retry(self, metric: Metric, phase: str, cause: Cause, method: Method, args: Any, kwargs: Any) -> Any:
        """Run a call again on the CPU. If it fails there too, the device was not to blame."""
        home = tm.home(metric)
        guards = [guard for member in states.family(metric) if (guard := guard_of(member))]
        before = [(dict(guard.parked), dict(guard.compute_on_cpu)) for guard in guards]
        self.decide(metric, home, phase, cause)
        try:
            return self._fall_back(metric, phase, cause, method, args, kwargs)
        except Exception:
            for guard, decisions in zip(guards, before, strict=True):
                guard.parked, guard.compute_on_cpu = decisions
            raise

    def _deliver(self, result: Any, home: torch.device) -> Any:
        cause = self.parked.get(home.type)
        placer = Placer(CPU if cause and cause.float64 else home)
        placed = placer(result)
        if placer.narrowed:
            self.emit("move", home, f"Rounded its float64 result to float32, to bring it back to {home}.")
        return placed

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
