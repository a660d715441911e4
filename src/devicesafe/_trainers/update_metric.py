"""Guarding the user's code that hands a batch to a metric: Composer's `update_metric`.

On mps, stock Composer gives that code CPU tensors in evaluation. It may count on them, and its own ops are safe
there. So it stays on the device only for as long as it is shown to work, and to be right.
"""

from __future__ import annotations

import gc
import weakref
from collections.abc import Callable
from typing import Any

from torch import Tensor

from devicesafe import _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat.metrics import Metric
from devicesafe._dispatch.mode import Watcher, current
from devicesafe._dispatch.retry_on_cpu import Tolerant
from devicesafe._errors import DeviceSafeError
from devicesafe._metrics import states, watch
from devicesafe._metrics.guard import Guard, guard_of
from devicesafe._metrics.watch import Cause
from devicesafe._metrics.watching import watching
from devicesafe._placement import CPU, Placer

PHASE = "update_metric"
_UNCHECKED = Cause(
    "update_metric runs ops of its own, and audit='never' leaves them unchecked.",
    "Use audit='auto', or move those ops into the Metric.",
)
_KEEPS = Cause(
    "update_metric keeps tensors for later, and Composer would have given it CPU ones.",
    "Keep them in a Metric's states to stay on the device.",
)


class Handover:
    """Stands in for `update_metric(batch, outputs, metric)` for the length of one batch.

    `trusted` code is the framework's own. `expects_cpu` is set where stock Composer would pass CPU tensors.
    """

    def __init__(self, update_metric: Callable[..., Any], *, trusted: bool, expects_cpu: bool) -> None:
        self.update_metric, self.trusted, self.expects_cpu = update_metric, trusted, expects_cpu
        self._to_host = Placer(CPU)  # one copy of the outputs serves every metric

    def __call__(self, batch: Any, outputs: Any, metric: Metric) -> Any:
        if (outer := current.watch) is not None:  # an audit of the step
            with outer.suspended():
                return self(batch, outputs, metric)
        guard = guard_of(metric)
        if guard is None:  # an ignored metric gets what Composer would give it
            if self.expects_cpu:
                batch, outputs, metric = self._to_host(batch), self._to_host(outputs), metric.to(CPU)
            return self.update_metric(batch, outputs, metric)
        home = tm.home(metric)
        if cause := guard.cause_to_park(metric, home):
            return self._on_cpu(guard, cause, batch, outputs, metric)
        if self.trusted or home.type == "cpu":
            result = self.update_metric(batch, outputs, metric)
        else:
            result = self._on_device(guard, batch, outputs, metric)
        return Placer(CPU)(result) if self.expects_cpu else result

    def _on_cpu(self, guard: Guard, cause: Cause, batch: Any, outputs: Any, metric: Metric) -> Any:
        home = tm.home(metric)
        guard.park(metric, home, cause)
        if self.expects_cpu or cause.op is not None:
            # What the code reads from the model is still on the device.
            with guard.on_cpu(metric), _Forgiving(lambda *refusal: True).active():
                result = self.update_metric(self._to_host(batch), self._to_host(outputs), metric)
            guard.report(home, PHASE, cause)
            return result
        return self.update_metric(batch, outputs, metric)

    def _on_device(self, guard: Guard, batch: Any, outputs: Any, metric: Metric) -> Any:
        home = tm.home(metric)
        saved = None
        try:
            with watching(guard, metric, PHASE, (batch, outputs)) as watcher:
                if watcher is None:
                    return self._unwatched(guard, batch, outputs, metric)
                if not (self.expects_cpu and watcher.reroute):
                    with watcher.active():
                        return self.update_metric(batch, outputs, metric)
                saved = states.Snapshot(states.family(metric))
                watcher.distrust = None if guard.scope.audits(home) else _UNCHECKED
                made: list[weakref.ref[Tensor]] = []
                watcher.functions.on_result = lambda result: made.extend(map(weakref.ref, _trees.tensors(result)))
                with watcher.active():
                    # Aliases, so that it shows if the code keeps the inputs themselves.
                    result = self.update_metric(*_trees.map_tensors((batch, outputs), Tensor.detach), metric)
                result = Placer(CPU)(result)
                if _bring_kept_to_cpu(made, metric):
                    watcher.add(_KEEPS)
                return result
        except Exception as error:
            if saved is None or isinstance(error, DeviceSafeError):
                raise
            cause = watch.refused(home, PHASE, error)
        saved.restore()
        return self._on_cpu(guard, cause, batch, outputs, metric)

    def _unwatched(self, guard: Guard, batch: Any, outputs: Any, metric: Metric) -> Any:
        home = tm.home(metric)
        causes: list[Cause] = []

        def refused(function: str, error: Exception, needs_float64: bool) -> bool:
            causes.append(watch.refused(home, f"the call of {function}() in {PHASE}", error))
            return guard.scope.config.fallback != "never"

        with _Forgiving(refused).active():
            result = self.update_metric(batch, outputs, metric)
        if causes:
            guard.park(metric, home, causes[0])
            guard.report(home, PHASE, causes[0])
        return result


class _Forgiving(Watcher, Tolerant):
    pass


def _bring_kept_to_cpu(made: list[weakref.ref[Tensor]], metric: Metric) -> bool:
    """Replace the device tensors that outlived the call, outside the metric, by CPU copies. Were there any?"""
    alive = {id(tensor): tensor for ref in made if (tensor := ref()) is not None and not tensor.is_cpu}
    spared = {id(alive)}
    for member in states.family(metric):
        spared.update(map(id, (member, vars(member), *vars(member).values())))
    replaced = False
    for key in alive:
        replaced |= _replace(alive[key], alive[key].cpu, spared)
    return replaced


def _replace(old: Any, make_new: Callable[[], Any], spared: set[int], depth: int = 2) -> bool:
    """Put `make_new()` for `old` in each list, dict, tuple and object that holds it."""
    replaced = False
    for holder in gc.get_referrers(old):
        if id(holder) in spared or isinstance(holder, Tensor):
            continue
        if type(holder) is tuple:
            if depth:
                new = tuple(make_new() if item is old else item for item in holder)
                replaced |= _replace(holder, lambda new=new: new, spared, depth - 1)  # type: ignore[misc]
        elif isinstance(holder, (list, dict)) or hasattr(holder, "__dict__"):
            slot: Any = holder if isinstance(holder, (list, dict)) else vars(holder)
            for key in [k for k, item in (enumerate(slot) if isinstance(slot, list) else slot.items()) if item is old]:
                slot[key] = make_new()
                replaced = True
    return replaced
