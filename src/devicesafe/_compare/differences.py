"""How far a run is from the float64 one, beside how far rounding alone could take it."""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._compare.trial import NO_GRAD, Outcome, Settings, Shaker, Subject
from devicesafe._verify import verdict

MARGIN = 3.0  # times the error of the shaken runs
MEANINGLESS = 0.5  # an allowed error, relative to the tensor, at which a wrong result might pass


def distance(found: Tensor | None, right: Tensor) -> float:
    """The norm of the difference; infinite if the shapes differ, or a NaN or infinity is on one side only."""
    if found is None:
        return size(right)
    if found.shape != right.shape:
        return math.inf
    found, right = (t.to(torch.complex128 if t.is_complex() else torch.float64) for t in (found, right))
    off = (found - right).abs().where((found != right) & ~(found.isnan() & right.isnan()), 0)
    return size(off) if off.isfinite().all() else math.inf


def size(tensor: Tensor) -> float:
    values = (tensor if tensor.is_complex() or tensor.dtype != torch.bool else tensor.int()).abs().double()
    values = values.nan_to_num(0, 0)
    largest = float(values.max()) if values.numel() else 0.0
    return largest and largest * float((values / largest).norm())


def relative(found: Tensor | None, right: Tensor) -> float:
    off, scale = distance(found, right), size(right)
    return off / scale if scale else (math.inf if off else 0.0)


def overall(run: Outcome, right: Outcome) -> float:
    """One figure for a run: its worst output, or all its gradients taken together if they are worse."""
    errors = [relative(run.outputs.get(name), t) for name, t in right.outputs.items() if t.is_floating_point()]
    if scale := math.hypot(*map(size, right.gradients.values())):
        errors.append(
            math.hypot(*(distance(run.gradients.get(name), t) for name, t in right.gradients.items())) / scale
        )
    return max(errors, default=0.0)


def allowances(
    subject: Subject, reference: Settings, right: Outcome, dtype: torch.dtype, eps: float
) -> dict[str, float]:
    """For each tensor, the distance from float64 that arithmetic of precision `eps` can explain.

    16-bit kernels sum in float32 and round once, so half an epsilon of shaking is ample. float32 kernels may be some
    hundreds of roundings off in a long sum, so they get 128. But a gradient also jumps when a ReLU flips, and a shake
    that large flips far more of them than rounding does. So a small shake is tried too: where the effect does not grow
    in proportion to the shake, it comes from flips, and the small one's counts.
    """
    if eps >= verdict.TF32_EPS:
        effects = _effects(subject, reference, right, dtype, eps / 2)
    else:
        small, large = (_effects(subject, reference, right, dtype, eps * step) for step in (8, 128))
        effects = {n: 2 * small[n] if large[n] < 8 * small[n] else min(large[n], 16 * small[n]) for n in small}
    return {name: MARGIN * effect for name, effect in effects.items()}


def _effects(
    subject: Subject, reference: Settings, right: Outcome, dtype: torch.dtype, step: float
) -> dict[str, float]:
    effects = {name: step * size(tensor) for name, tensor in right.tensors.items()}
    for sign in (1, -1):
        run = subject.run(reference, functools.partial(_shaken, Shaker(dtype, step, sign))).tensors
        effects = {name: max(effects[name], distance(run.get(name), t)) for name, t in right.tensors.items()}
    return effects


@contextlib.contextmanager
def _shaken(shaker: Shaker, model: torch.nn.Module) -> Iterator[None]:
    for tensor in (*model.parameters(), *model.buffers()):
        shaker.shake(tensor)
    model.register_forward_pre_hook(lambda _, *inputs: _shake_inputs(shaker, inputs), with_kwargs=True)
    with shaker.active():
        yield


def _shake_inputs(shaker: Shaker, inputs: Any) -> None:
    with shaker.suspended():
        for tensor in _trees.tensors(inputs):
            shaker.shake(tensor)


def rows(run: Outcome, right: Outcome, allowed: dict[str, float]) -> list[dict[str, Any]]:
    """Each tensor's `name`, relative `error`, `allowed` error, and `verdict`: expected, fault or unchecked."""
    found, table = run.tensors, []
    for name, tensor in right.tensors.items():
        off, scale = distance(found.get(name), tensor), size(tensor)
        twin = found.get(name.removesuffix(NO_GRAD)) if name.endswith(NO_GRAD) else None
        if not tensor.numel() or (twin is not None and not distance(found.get(name), twin)):
            continue
        if not (tensor.is_floating_point() or tensor.is_complex()):
            status = "unchecked" if off else "expected"  # an index may flip on any rounding
        elif off > allowed[name] + torch.finfo(torch.float32).tiny * tensor.numel() ** 0.5 and (
            scale or off == math.inf
        ):
            status = "fault"
        else:
            status = "expected" if allowed[name] < MEANINGLESS * scale else "unchecked"
        scale = scale or 1.0
        table.append({"name": name, "error": off / scale, "allowed": allowed[name] / scale, "verdict": status})
    return table


def layers(run: Outcome, right: Outcome) -> list[dict[str, Any]]:
    return [
        {"name": name, "type": kind, "error": relative(run.layers[name][1], sample)}
        for name, (kind, sample) in right.layers.items()
        if name in run.layers and run.layers[name][1].shape == sample.shape
    ]
