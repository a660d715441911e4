"""Fused attention, written out in plain ops, a few query rows at a time."""

from __future__ import annotations

import math

import torch
from torch import Tensor
from torch.nn import functional as F

from devicesafe._dispatch.call import Call, Kernel
from devicesafe._ops import common
from devicesafe._ops.spec import Cut, Round, Shapes, aligned, of_full_rank, rank_of, register

_SCORES_AT_ONCE = 1 << 19  # elements of the attention matrix
_SCRATCH_PER_SCORE = 56  # bytes, in float64

NAMES = [
    f"_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
        "attention_math_for_mps",
    )
]


class _Attention:
    """One call's operands, with one key and one value for each head of the query."""

    def __init__(self, call: Call) -> None:
        self.query, self.key, self.value = call["query"], call["key"], call["value"]
        if self.query.dim() > 2 and 1 < self.key.shape[-3] < self.query.shape[-3]:
            repeats = self.query.shape[-3] // self.key.shape[-3]
            self.key, self.value = (tensor.repeat_interleave(repeats, -3) for tensor in (self.key, self.value))
        self.scale = self.query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
        self.mask = call["attn_mask"] if "attn_mask" in call.arguments else call["attn_bias"]
        self.first_hidden: int | None = 1 if call["is_causal"] else None  # the first key that query 0 may not see
        if call["is_causal"] and call.name.removesuffix("_backward").endswith("flash_attention"):
            self.first_hidden = 1 + self.key.shape[-2] - self.query.shape[-2]  # CUDA's kernel aligns the ends

    def row_blocks(self) -> list[slice]:
        scores_in_a_row = math.prod(self.query.shape[:-2]) * self.key.shape[-2]
        step = max(1, _SCORES_AT_ONCE // max(1, scores_in_a_row))
        return [slice(start, start + step) for start in range(0, max(1, self.query.shape[-2]), step)]

    def weights(self, rows: slice) -> Tensor:
        """Return the softmax for these query rows. A row that may see no key gets zeros."""
        scores = self.query[..., rows, :] @ self.key.mT * self.scale
        if self.mask is not None:
            mask = self.mask[..., rows, :] if self.mask.dim() > 1 and self.mask.shape[-2] > 1 else self.mask
            scores = scores.masked_fill(~mask, -torch.inf) if mask.dtype == torch.bool else scores + mask
        if self.first_hidden is not None:
            everything = torch.ones(scores.shape[-2:], dtype=torch.bool, device=scores.device)
            scores = scores.masked_fill(everything.triu(self.first_hidden + rows.start), -torch.inf)
        is_blind = (scores == -torch.inf).all(-1, keepdim=True)
        return scores.masked_fill(is_blind, 0).softmax(-1).masked_fill(is_blind, 0)


def forward(call: Call, rounded: Round) -> tuple[Tensor]:
    attention = _Attention(call)
    weights = (F.dropout(attention.weights(rows), call["dropout_p"]) for rows in attention.row_blocks())
    return (torch.cat([rounded(block) @ attention.value for block in weights], -2),)


def backward(call: Call, rounded: Round) -> tuple[Tensor | None, ...]:
    """Compute the gradients from the saved, rounded output, as the kernels do."""
    attention, grad_out = _Attention(call), call.args[0]
    wants_bias = call["grad_input_mask"] is not None and call["grad_input_mask"][3]
    grad_query, grad_bias = [], []
    grad_key = grad_value = grad_out.new_zeros(())
    for rows in attention.row_blocks():
        weights, grad = attention.weights(rows), grad_out[..., rows, :]
        grad_scores = weights * (grad @ attention.value.mT - (grad * call["out"][..., rows, :]).sum(-1, keepdim=True))
        grad_query.append(rounded(grad_scores) @ attention.key * attention.scale)
        grad_key = grad_key + rounded(grad_scores).mT @ attention.query[..., rows, :] * attention.scale
        grad_value = grad_value + rounded(weights).mT @ grad
        if wants_bias:
            grad_bias.append(grad_scores)
    found = (torch.cat(grad_query, -2), _summed_like(grad_key, call["key"]), _summed_like(grad_value, call["value"]))
    if call["grad_input_mask"] is None:
        return found
    return (*found, torch.cat(grad_bias, -2).sum_to_size(call["attn_bias"].shape) if wants_bias else None)


def _summed_like(gradient: Tensor, shared: Tensor) -> Tensor:
    """Sum a gradient over the query's heads that share one key or value."""
    return gradient.unflatten(-3, (shared.shape[-3], -1)).sum(-3).sum_to_size(shared.shape)


def _cuts(call: Call, shapes: Shapes) -> list[Cut]:
    if rank_of(shapes) != 4:
        return []
    is_backward = call.name.endswith("backward")
    axes = []
    for dim in (-4, -3):  # the batch, and the heads
        axis = aligned(shapes, dim, [*of_full_rank(shapes), "attn_mask", "attn_bias"])
        is_shared = any(
            shapes[key][dim] < shapes["query"][dim] and shapes[key][dim] == 1 for key in axis if isinstance(key, int)
        )
        if not (is_backward and is_shared):  # else a gradient is a sum over the axis
            axes.append(axis)
    if not is_backward and not call["is_causal"]:
        axes.append(aligned(shapes, -2, ["query", 0, "attn_mask", "attn_bias"]))
    return [Cut(axes)]


def _scratch_bytes(call: Call, shapes: Shapes) -> int:
    scores = math.prod(shapes["query"][:-1]) * shapes["key"][-2]
    return _SCRATCH_PER_SCORE * min(scores, _SCORES_AT_ONCE)


def _mask_is_a_bias(call: Call, kernel: Kernel) -> bool:
    """Return whether the mask holds values that neither keep a position as it is nor hide it."""
    return bool(((call["mask"] != 0) & (call["mask"] > -100)).any())


_ATTEND = """\
    def attend(q, k, v):
        mask = {mask}
        k, v = (x.repeat_interleave(n, -3) if (n := q.shape[-3] // x.shape[-3]) > 1 else x for x in (k, v))
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal={is_causal}, scale={scale})
"""

for _name in NAMES:
    register(
        [_name, f"{_name}_backward"],
        main_argument="query",
        cuts=_cuts,
        unread=("logsumexp",),
        scratch_bytes=_scratch_bytes,
        remedies={"attention": common.by_reference},
    )
    register(_name, reference=forward, values=1, reproducer=_ATTEND + "    return attend({query}, {key}, {value})")
    register(
        f"{_name}_backward",
        reference=backward,
        forward=f"aten::{_name}",
        reproducer=_ATTEND + "    return gradients(attend, [{query}, {key}, {value}], [t[0]])",
    )
register("_transformer_encoder_layer_fwd", needs_repair={"cpu-encoder-fast-path-bias": _mask_is_a_bias})
