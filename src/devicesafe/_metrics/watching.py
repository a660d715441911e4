"""Deciding whether a call of a metric is watched, and acting on what the watch saw."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from devicesafe import _trees
from devicesafe._compat import metrics as tm
from devicesafe._compat import tf32
from devicesafe._compat.metrics import Metric
from devicesafe._dispatch import signatures
from devicesafe._metrics import watch
from devicesafe._metrics.watch import Watch

if TYPE_CHECKING:
    from devicesafe._metrics.guard import Guard


def is_done(guard: Guard, phase: str, kind: str, inputs: Any) -> bool:
    """Whether calls like this one have been watched enough. A quick test, which `watching` makes too."""
    plan = guard.schedules.get((phase, kind))
    is_per_batch = phase != "compute" or guard.in_forward or guard.per_batch
    return plan is not None and is_per_batch and signatures.signature(inputs) in plan.done


@contextlib.contextmanager
def watching(guard: Guard, metric: Metric, phase: str, inputs: Any, always: bool = False) -> Iterator[Watch | None]:
    """Yield a Watch if this call is due one, or `always`, and act afterwards on what it saw."""
    home, scope = tm.home(metric), guard.scope
    plan = guard.schedules.setdefault((phase, home.type), signatures.Schedule())
    ends_epoch = phase == "compute" and not (guard.in_forward or guard.per_batch)
    key = () if ends_epoch else signatures.signature(inputs)
    wanted, compare = (True, True) if ends_epoch else (False, False) if key in plan.done else plan.wants(key)
    if not (wanted or always) or (home.type == "cuda" and torch.cuda.is_current_stream_capturing()):
        if plan.is_full and key not in plan.done:
            guard.emit("unchecked", home, f"Its {phase} has met too many input shapes, so new ones go unwatched.")
        yield None
        return
    compare = compare and scope.audits(home)
    # A metric's first call, and the value of an epoch, are checked whatever the budget says.
    is_owed = (guard.path, phase) not in scope.first_checks or (ends_epoch and tm.update_count(metric) > 1)
    postponed = compare and not is_owed and scope.budget.left() <= 0
    watcher = Watch(scope, home, compare=compare and not postponed)
    restarts = False
    try:
        yield watcher
    except watch.Restart:
        restarts = True
        raise
    finally:
        for cause in watcher.causes.values():
            if watcher.reroute:
                guard.decide(metric, home, phase, cause)
        if watcher.causes and not restarts:
            first = guard.parked.get(home.type) or guard.compute_on_cpu.get(home.type)
            for cause in [first] if first and watcher.reroute else watcher.causes.values():
                guard.report(home, phase, cause)
    _note(guard, watcher, phase, postponed)
    if wanted and not (ends_epoch or postponed or watcher.ran_out_of_time or (watcher.causes and watcher.reroute)):
        zeros = watcher.compare and any(t.numel() and not t.any() for t in _trees.tensors(inputs) if phase != "compute")
        plan.finish(key, signatures.TRIES_ON_ZEROS if zeros else 1 if watcher.is_conclusive else signatures.TRIES)
    if watcher.compare:
        scope.first_checks.add((guard.path, phase))


def _note(guard: Guard, watcher: Watch, phase: str, postponed: bool) -> None:
    home = watcher.device
    if postponed or watcher.ran_out_of_time:
        message = f"Its {phase} was not fully compared with the CPU: audit_budget is spent. A later call will be."
        guard.emit("unchecked", home, f"{message} Raise audit_budget to check sooner.")
    for op, why in watcher.unchecked.items():
        guard.emit("unchecked", home, f"{op} in its {phase} was not compared with the CPU: {why}.", op)
    if watcher.convolves and guard.floor is not None and (mode := tf32.conv_mode(home.type)):
        guard.upcast(home, f"Held off {mode.upper()} convolutions")
    if home.type == "mps" and os.environ.get("PYTORCH_ENABLE_MPS_FALLBACK", "0") not in ("", "0"):
        message = (
            "PYTORCH_ENABLE_MPS_FALLBACK is set, so torch itself sends ops with no mps kernel to the CPU, and "
            "those fallbacks cannot be logged. Unset it to see them."
        )
        guard.scope.emit("unchecked", "torch", home, message, rule="mps-missing-ops")
