"""How far rounding alone can take a model from float64, found by perturbing every op of a float64 run."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._compare.differences import distance, size
from devicesafe._compare.trial import Settings, Subject, TrialResult
from devicesafe._dispatch.call import Call, tensors_in
from devicesafe._dispatch.mode import OpMode, suspended
from devicesafe._ops import spec_of
from devicesafe._verify import tolerance

MARGIN = 3.0  # times the error of the perturbed runs
_EXACT = frozenset(
    f"aten::{name}"
    for name in (
        *("_unsafe_view", "unsafe_split", "clone", "_to_copy", "copy_", "cat", "stack", "relu", "relu_", "where"),
        *("index", "index_select", "gather", "embedding", "threshold_backward", "masked_fill", "constant_pad_nd"),
    )
)


class PerturbationMode(OpMode):
    """Makes each op of a float64 run err by `size`, to show what rounding in `dtype` can do to this model.

    Values that `dtype` holds exactly, such as masks and indices, are left alone. Two runs with opposite `sign` push
    every value both ways, so that a ReLU or a maximum that rounding could flip does flip in one of them.
    """

    def __init__(self, dtype: torch.dtype, size: float, sign: int) -> None:
        super().__init__()
        self.dtype, self.size = dtype, size * sign
        self.generator = torch.Generator().manual_seed(0)

    def perturb(self, tensor: Tensor) -> None:
        if tensor.dtype != torch.float64 or not all(tensor.stride()):
            return
        tensor = tensor.detach()
        rounded = tensor.to(self.dtype).double()
        signs = torch.empty(tensor.shape, dtype=torch.int8).random_(2, generator=self.generator).mul_(2).sub_(1)
        moved = tensor + tensor * signs * self.size
        if self.dtype == torch.float16:  # its range matters as much as its digits
            moved = moved.where((rounded.abs() > 6e-5) & rounded.isfinite(), rounded)
        tensor.copy_(moved.where(rounded != tensor, tensor))

    def handle(self, call: Call) -> object:
        result = call.run()
        if call.tensors and not spec_of(call.op).computes_nothing and call.name not in _EXACT:
            with torch.no_grad():
                for tensor in tensors_in(call.outputs(result)):
                    self.perturb(tensor)
        return result


def allowances(
    subject: Subject, reference: Settings, expected: TrialResult, dtype: torch.dtype, eps: float
) -> dict[str, float]:
    """Return, for each tensor, the distance from float64 that arithmetic of precision `eps` can explain.

    16-bit kernels sum in float32 and round once, so a push of half an epsilon is ample. float32 kernels may be some
    hundreds of roundings off in a long sum, so they get 128. But a gradient also jumps when a ReLU flips, and a push
    that large flips far more of them than rounding does. So a small push is tried too: where the effect does not grow
    in proportion to the push, it comes from flips, and the small one's counts.
    """
    if eps >= tolerance.TF32_EPS:
        effects = _effects(subject, reference, expected, dtype, eps / 2)
    else:
        small, large = (_effects(subject, reference, expected, dtype, eps * step) for step in (8, 128))
        effects = {n: 2 * small[n] if large[n] < 8 * small[n] else min(large[n], 16 * small[n]) for n in small}
    return {name: MARGIN * effect for name, effect in effects.items()}


def _effects(
    subject: Subject, reference: Settings, expected: TrialResult, dtype: torch.dtype, step: float
) -> dict[str, float]:
    right = expected.state | expected.tensors
    effects = {name: step * size(tensor) for name, tensor in right.items()}
    for sign in (1, -1):
        run = subject.run(reference, functools.partial(_perturbed, PerturbationMode(dtype, step, sign)))
        found = run.state | run.tensors
        effects = {name: max(effects[name], distance(found.get(name), t)) for name, t in right.items()}
    return effects


@contextlib.contextmanager
def _perturbed(mode: PerturbationMode, model: torch.nn.Module) -> Iterator[None]:
    for tensor in (*model.parameters(), *model.buffers()):
        mode.perturb(tensor)
    model.register_forward_pre_hook(lambda _, *inputs: _perturb_inputs(mode, inputs), with_kwargs=True)
    with mode.active():
        yield


def _perturb_inputs(mode: PerturbationMode, inputs: object) -> None:
    with suspended():
        for tensor in _trees.tensors(inputs):
            mode.perturb(tensor)
