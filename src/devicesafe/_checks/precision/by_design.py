"""Infinities that code makes on purpose, or that something else is there to catch."""

from __future__ import annotations

import math
import sys
import traceback

import torch
from torch import Tensor

from devicesafe._core.dispatch.call import Call
from devicesafe._core.finiteness import can_be_read

_LARGEST = torch.finfo(torch.float16).max
_STANDS_FOR_INFINITY = 1e8  # and larger numbers, such as the usual 1e9
# These give an infinity that wider numbers would give too, or that code commonly counts on, as in 1 / (1 + exp(x)).
_UNBOUNDED = ("div", "reciprocal", "rsqrt", "log", "exp", "atanh", "erfinv", "ndtri", "gamma", "_scaled_dot", "_fused")
_FILLS = ("full", "full_like", "new_full", "fill", "scalar_tensor", "masked_fill", "index_fill")
_TAKE_A_MASK = ("add", "sub", "where", "_to_copy", "copy")


def is_unbounded(call: Call) -> bool:
    if call.name == "aten::pow":
        return not (isinstance(call["exponent"], (int, float)) and call["exponent"] > 0)
    return any(word in call.name for word in _UNBOUNDED)


def makes_a_mask(call: Call) -> bool:
    """Return whether the infinities that the call has made stand for a huge constant, as in `torch.eye(n) * 1e9`."""
    name = call.name.removeprefix("aten::").removesuffix("_")
    if name == "mul":
        first, second = call.args[:2]
        return (_is_pattern(first) and _is_huge(second)) or (_is_pattern(second) and _is_huge(first))
    return name in _FILLS or (name in _TAKE_A_MASK and any(map(_holds_a_mask, call.tensors)))


def _is_pattern(value: object) -> bool:
    """Return whether this is a tensor of zeros and ones. A product in place has made infinities of the ones."""
    if not isinstance(value, Tensor) or value.numel() < 2:
        return False
    sizes = value.detach().float().abs()
    return bool(((sizes == 0) | (sizes == 1) | (sizes == math.inf)).all())


def _is_huge(value: object) -> bool:
    if isinstance(value, Tensor) and value.numel() == 1:
        value = value.item()
    return isinstance(value, (int, float)) and abs(value) >= _LARGEST


def _holds_a_mask(tensor: Tensor) -> bool:
    """Return whether all that float16 has no room for is one constant, in several places."""
    if not can_be_read(tensor):
        return False
    sizes = tensor.detach().abs()
    is_huge = (sizes >= _LARGEST) & sizes.isfinite()
    if int(is_huge.sum()) < 2:
        return False
    least, most = float(sizes.masked_fill(~is_huge, math.inf).min()), float(sizes.masked_fill(~is_huge, 0).max())
    return most == _LARGEST or (least >= _STANDS_FOR_INFINITY and most < 1.001 * least)


def is_scaling_the_loss(call: Call) -> bool:
    """Return whether this is a GradScaler's own product. Nothing reads its value, and the scaler then backs off."""
    codes = (frame.f_code for frame, _ in traceback.walk_stack(sys._getframe()))
    return call.name == "aten::mul" and any(
        code.co_name == "scale" and code.co_filename.endswith("grad_scaler.py") for code in codes
    )
