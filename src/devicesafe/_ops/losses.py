"""Losses that save state for their backward op."""

from __future__ import annotations

import torch
from torch import Tensor

from devicesafe._dispatch.call import Call, Kernel
from devicesafe._ops import common
from devicesafe._ops.spec import Round, register

aten = torch.ops.aten


def _nll_loss_backward(call: Call, rounded: Round) -> Tensor:
    """Count the weights again. XLA leaves the saved `total_weight` unset, and in float16 it may have overflowed."""
    forward = aten.nll_loss2d_forward if call.name == "aten::nll_loss2d_backward" else aten.nll_loss_forward
    total_weight = forward(*(call[name] for name in ("self", "target", "weight", "reduction", "ignore_index")))[1]
    return call.replace(total_weight=total_weight).run()


def _overflows(call: Call, kernel: Kernel) -> bool:
    with torch.no_grad():
        return not all(result.isfinite().all() for result in kernel(call))


for _name in ("nll_loss", "nll_loss2d"):
    register(f"{_name}_forward", compared=lambda call: [0], repaired_above_autograd=True, uses_tf32="never")
    register(
        f"{_name}_backward",
        reference=_nll_loss_backward,
        forward=f"aten::{_name}_forward",
        uses_tf32="never",
        remedies={"upcast": common.by_reference},
    )
register("nll_loss2d_forward", needs_repair=_overflows)
register("log_sigmoid_forward _ctc_loss multilabel_margin_loss_forward", compared=lambda call: [0])
register("log_sigmoid_backward _ctc_loss_backward multilabel_margin_loss_backward", reads_opaque_state=True)
