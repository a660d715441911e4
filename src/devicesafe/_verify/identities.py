"""Judging saved statistics, indices and factors, which differ by device, by what they must satisfy."""

from __future__ import annotations

import torch
from torch import Tensor

from devicesafe._core.dispatch.call import Call
from devicesafe._core.events import Code
from devicesafe._core.op_specs import spec_of
from devicesafe._core.op_specs.spec import Identity
from devicesafe._core.text import percent
from devicesafe._verify.references import Outputs, References, is_inexact, widened
from devicesafe._verify.verdict import Verdict, unchecked, wrong

# Of a tensor's largest value. Iterative solvers stop some thousands of roundings short, and a wrong index or factor
# is off by about the whole of it.
_LEAST_ALLOWED = 2e-3
_ALLOWED_ROUNDINGS = 8
_FAR_WORSE = 30  # times the CPU's own residual


def judge_identities(call: Call, actual: Outputs, references: References) -> list[Verdict]:
    """Return the verdict on the results that are not compared with a reference, if the op has identities for them."""
    identities = spec_of(call.op).identities
    if identities is None:
        return []
    if not all(tensor.isfinite().all() for tensor in call.tensors if is_inexact(tensor)):
        return []  # the compared results say that such inputs prove nothing
    wide = call.map(widened)

    def claims(outputs: Outputs) -> list[Identity]:
        return list(identities(wide, [widened(item) if isinstance(item, Tensor) else item for item in outputs]))

    made = claims(actual)
    if broken := next((each for each in made if each.is_exact and _residual(each) > 0), None):
        return [wrong(f"{broken.claim}, which puts it {percent(_residual(broken))} off in this call")]
    allowed = max(_LEAST_ALLOWED, _ALLOWED_ROUNDINGS * references.eps(references.coarsest))
    found = {identity.claim: _residual(identity) for identity in made}
    if not found:
        return []
    claim = max(found, key=found.__getitem__)
    if found[claim] <= allowed:
        return [Verdict("ok", is_all_zeros=not any(tensor.any() for tensor in call.tensors))]
    on_cpu = next((_residual(each) for each in claims(references.own_dtype) if each.claim == claim), 0.0)
    if on_cpu > allowed / 4 and found[claim] <= _FAR_WORSE * on_cpu:
        return [
            unchecked(Code.OP_INCONCLUSIVE, f"{claim}, which on these inputs the CPU's kernel does not achieve either")
        ]
    note = f"{claim}, and that is {percent(found[claim])} off, where the limit is {percent(allowed)}"
    return [Verdict("fault", found[claim] / allowed, 1.0, note, found[claim])]


def _residual(identity: Identity) -> float:
    """Return the largest difference, as a share of the largest right value. Integers must be equal."""
    left, right = identity.left, identity.right
    if left.shape != right.shape:
        return torch.inf
    if left.numel() == 0 or torch.equal(left, right):
        return 0.0
    if not is_inexact(right):
        return torch.inf
    off = (left - right).abs().nan_to_num(torch.inf, torch.inf).max()
    return float(off / right.abs().nan_to_num(0, 0).max().clamp_min(torch.finfo(torch.float32).tiny * 1e6))
