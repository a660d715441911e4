"""What happens around each `update`, `compute` and `forward` of a wrapped metric."""

from __future__ import annotations

import contextlib
import dis
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat, _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat.metrics import Metric
from devicesafe._dispatch.mode import current
from devicesafe._dispatch.retry_on_cpu import REFUSALS
from devicesafe._errors import brief
from devicesafe._metrics import chunking, float32_limits, precision, states, watch
from devicesafe._metrics.guard import Guard, guard_of
from devicesafe._metrics.watch import Cause, Watch
from devicesafe._metrics.watching import is_done, watching
from devicesafe._placement import CPU, Placer, fits, has_float64

COMPLETE = ("cpu", "cuda")  # devices that have every kernel and dtype, so that no call needs taking back

Method = Callable[..., Any]


def call(guard: Guard, metric: Metric, phase: str, method: Method, args: Any, kwargs: Any) -> Any:
    if (outer := current.watch) is not None:
        with outer.suspended():
            return call(guard, metric, phase, method, args, kwargs)
    if guard.prepare is not None:
        prepare, guard.prepare = guard.prepare, None
        prepare(metric)
        if guard_of(metric) is not guard:  # it turned out to be ignored
            return method(*args, **kwargs)
    if guard.follows and guard.lent_from is None and tm.home(metric) == CPU:
        guard.follow(metric, (args, kwargs))
    if guard.originals.kept:
        guard.undo_casts(metric)
    was_in_forward, guard.was_used = guard.in_forward, True
    guard.in_forward = was_in_forward or phase == "forward"
    current.aside += 1  # a metric falls back as a whole, and its ops are not repaired one by one
    try:
        result = _route(guard, metric, phase, method, args, kwargs)
        if guard.limit is not None and phase != "forward":
            mind_limits(guard, metric, phase, args, kwargs)
    finally:
        current.aside -= 1
        guard.in_forward = was_in_forward
    if guard.results_to_cpu and phase == "compute" and not was_in_forward:
        return _trees.map_tensors(result, Tensor.cpu)
    return result


def mind_limits(guard: Guard, metric: Metric, phase: str, args: Any, kwargs: Any) -> None:
    limit: Any = guard.limit
    try:
        if phase == "update":
            limit.note(metric, args, kwargs)
            return
        # Reading them waits for the device, which a value for every batch must not keep doing.
        guard.batch_checks += guard.in_forward or guard.per_batch
        if not (guard.in_forward or guard.per_batch) or guard.batch_checks <= float32_limits.BATCH_CHECKS:
            for rule, message in limit.check(metric):
                if rule not in guard.scope.config.ignore:
                    guard.emit("precision", tm.home(metric), message, rule=rule)
    except Exception as error:
        guard.limit = None
        guard.emit("unchecked", tm.home(metric), f"The test for float32's limits broke, and is off ({brief(error)}).")


def _route(guard: Guard, metric: Metric, phase: str, method: Method, args: Any, kwargs: Any) -> Any:
    """Choose where the call runs, and whether it is watched."""
    home = tm.home(metric)
    kind = home.type
    if kind == "meta":
        return method(*args, **kwargs)
    if kind != "cpu":
        cause = guard.cause_to_park(metric, home) or _float64_inputs(guard, home, (args, kwargs))
        if cause is None and phase == "compute":
            cause = guard.compute_on_cpu.get(kind)
        if cause is not None:
            return _fall_back(guard, metric, phase, cause, method, args, kwargs)
    if not states.is_settled(metric, home, guard.floor, lists=phase == "compute"):
        guard.settle(metric)
    inputs = states.values(metric) if phase == "compute" else (*args, *kwargs.values())
    if (kind == "cpu" and not guard.watches_cpu) or (kind in COMPLETE and is_done(guard, phase, kind, inputs)):
        return _run(guard, metric, phase, home, method, args, kwargs)
    # A call may hold collectives, which must not be made twice. So among ranks, refusals are met op by op.
    is_alone = not _compat.is_distributed()
    takes_back = is_alone and phase == "update" and kind not in COMPLETE
    saved = states.Snapshot(states.family(metric)) if takes_back else None
    can_repeat = takes_back or (is_alone and phase == "compute")
    try:
        with watching(guard, metric, phase, inputs, always=not is_alone and kind not in COMPLETE) as watcher:
            if watcher is not None:
                watcher.can_restart = can_repeat
            result = _run(guard, metric, phase, home, method, args, kwargs, watcher)
    except watch.Restart:
        cause = guard.parked.get(kind) or guard.compute_on_cpu[kind]
    except REFUSALS as error:
        if watcher is not None or not can_repeat or kind in COMPLETE or not _is_refusal(guard, error):
            raise
        cause = watch.refused(home, f"an op in its {phase}", error)
    else:
        if watcher is not None and watcher.causes:  # some of its tensors may have been left on the CPU
            result = _deliver(guard, result, home)
        if phase == "forward" and kind in guard.parked:  # it put back the states that it had set aside
            guard.park(metric, home, guard.parked[kind])
        return result
    if saved is not None:
        saved.restore()
    return _retry(guard, metric, phase, cause, method, args, kwargs)


def _run(
    guard: Guard,
    metric: Metric,
    phase: str,
    device: torch.device,
    method: Method,
    args: Any,
    kwargs: Any,
    watcher: Watch | None = None,
) -> Any:
    """The call itself, with its inputs on `device` and nothing lowering its precision."""
    floor = guard.input_floor
    undo, held = ((), None) if floor is None else precision.hold(device.type, guard.may_convolve)
    try:
        if held:
            guard.upcast(device, f"Held off {held}")
        if guard.split is not None and chunking.is_large(args, kwargs, floor):
            if phase == "update" and (pieces := guard.split(*args, **kwargs)):
                method, args, kwargs = functools.partial(_in_pieces, guard, metric, device, method, pieces), (), {}
            elif phase == "forward":  # it only hands its inputs to `update`
                method, args, kwargs = functools.partial(method, *args, **kwargs), (), {}
        if watcher is None and not guard.has_parts:
            args, kwargs = guard.inputs(args, kwargs, device)
            return method(*args, **kwargs)
        args, kwargs = guard.inputs(args, kwargs, device, widen=False)
        with contextlib.ExitStack() as stack:
            if guard.has_parts and any(_is_amiss(guard, t, device) for t in states.network_tensors(metric)):
                stack.enter_context(states.Loan(metric, to_cpu=device.type == "cpu", widen=floor is not None))
            if watcher is not None:
                stack.enter_context(watcher.active())
            args, kwargs = guard.inputs(args, kwargs, device)  # the cast is an op of the device's, too
            return method(*args, **kwargs)
    finally:
        for step in undo:
            step()


def _in_pieces(guard: Guard, metric: Metric, device: torch.device, update: Method, pieces: list[Any]) -> None:
    saved = states.Snapshot([metric])
    try:
        for piece in pieces:
            update(*guard.inputs(piece, {}, device)[0])
    except BaseException:
        saved.restore()  # a batch that is refused counts for nothing
        raise


def _is_amiss(guard: Guard, tensor: Tensor, device: torch.device) -> bool:
    if guard.floor is not None and tensor.dtype in precision.WIDER[torch.float32]:
        guard.upcast(device, f"Ran its network on a copy widened from {precision.name(tensor.dtype)}")
        return True
    return device.type == "cpu" and not tensor.is_cpu


def _float64_inputs(guard: Guard, home: torch.device, inputs: Any) -> Cause | None:
    if has_float64(home) or guard.scope.config.fallback == "never":
        return None
    if all(fits(tensor.dtype, home) for tensor in _trees.tensors(inputs)):
        return None
    return guard.parked.setdefault(home.type, watch.no_float64(home, "its inputs are float64"))


def _is_refusal(guard: Guard, error: Exception) -> bool:
    """Whether torch raised the error, and not a `raise` in the metric's own code."""
    if guard.scope.config.fallback == "never":
        return False
    trace: Any = error.__traceback__
    while trace.tb_next is not None:
        trace = trace.tb_next
    is_raised_by_hand = dis.opname[trace.tb_frame.f_code.co_code[trace.tb_lasti]] == "RAISE_VARARGS"
    return isinstance(error, NotImplementedError) or not is_raised_by_hand


def _fall_back(guard: Guard, metric: Metric, phase: str, cause: Cause, method: Method, args: Any, kwargs: Any) -> Any:
    home = tm.home(metric)
    is_parked = home.type in guard.parked
    if is_parked and not all(states.is_settled(m, CPU, guard.floor, lists=True) for m in states.family(metric)):
        guard.park(metric, home, cause)
    with guard.on_cpu(metric, with_states=phase == "compute") as loan:
        if is_parked and cause.float64:
            loan.home = CPU
        result = _run(guard, metric, phase, CPU, method, args, kwargs)
    if phase != "compute" or not is_parked:
        guard.report(home, "update" if is_parked else phase, cause)
    return _deliver(guard, loan.back(result), home)


def _retry(guard: Guard, metric: Metric, phase: str, cause: Cause, method: Method, args: Any, kwargs: Any) -> Any:
    """Run a call again on the CPU. If it fails there too, the device was not to blame."""
    home = tm.home(metric)
    guards = [each for member in states.family(metric) if (each := guard_of(member))]
    before = [(dict(each.parked), dict(each.compute_on_cpu)) for each in guards]
    guard.decide(metric, home, phase, cause)
    try:
        return _fall_back(guard, metric, phase, cause, method, args, kwargs)
    except Exception:
        for each, decisions in zip(guards, before, strict=True):
            each.parked, each.compute_on_cpu = decisions
        raise


def _deliver(guard: Guard, result: Any, home: torch.device) -> Any:
    cause = guard.parked.get(home.type)
    placer = Placer(CPU if cause and cause.float64 else home)
    placed = placer(result)
    if placer.narrowed:
        guard.emit("move", home, f"Rounded its float64 result to float32, to bring it back to {home}.")
    return placed
