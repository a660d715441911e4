"""What the references and remedies of several families are made of."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from devicesafe._compat import autograd
from devicesafe._dispatch import copies
from devicesafe._dispatch.call import Call, Kernel, map_leaves
from devicesafe._ops.spec import spec_of, unrounded


def gradients(
    call: Call, forward: Callable[[Call], Sequence[Tensor]], inputs: Sequence[str], grads: Sequence[str]
) -> list[Any]:
    """Compute the gradients of the arguments named in `inputs`, by running `forward` again under autograd."""
    with autograd.recording():
        fresh = {name: map_leaves(call[name], lambda t: t.detach().clone().requires_grad_()) for name in inputs}
        pairs = zip(forward(call.replace(**fresh)), grads, strict=False)
        products = [(out * call[name].view_as(out)).sum() for out, name in pairs if call[name] is not None]
        torch.stack(products).sum().backward()
    return [map_leaves(fresh[name], lambda t: torch.zeros_like(t) if t.grad is None else t.grad) for name in inputs]


def by_reference(call: Call, kernel: Kernel) -> object:
    """Be the remedy that runs the op's reference on its own device, in float32 or better."""
    spec = spec_of(call.op)
    assert spec.reference is not None
    dtype = call[spec.main_argument].dtype
    result = spec.reference(copies.in_float32(call), unrounded)
    return map_leaves(result, lambda tensor: tensor.to(dtype) if dtype in copies.HALF else tensor)
