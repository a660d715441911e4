"""Fused attention and recurrent ops, written out in plain ops. They serve as references, and as repairs."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from devicesafe import _compat
from devicesafe._dispatch.call import Call

Round = Callable[[Tensor], Tensor]


def exact(tensor: Tensor) -> Tensor:
    return tensor


def attention_mask(call: Call) -> Tensor | None:
    """The call's mask, additive. The math backend silently misreads a boolean one."""
    mask = call["attn_mask"] if "attn_mask" in call.arguments else call["attn_bias"]
    if mask is not None and mask.dtype == torch.bool:
        return torch.zeros_like(mask, dtype=call["query"].dtype).masked_fill(~mask, -torch.inf)
    return mask


def _attention_weights(call: Call) -> tuple[Tensor, Tensor, Tensor, float]:
    """The softmax weights, the key and value with one head for each of the query's, and the scale."""
    query, key, value = call["query"], call["key"], call["value"]
    if query.dim() > 2 and 1 < key.shape[-3] < query.shape[-3]:
        key, value = (t.repeat_interleave(query.shape[-3] // t.shape[-3], -3) for t in (key, value))
    scale = query.shape[-1] ** -0.5 if call["scale"] is None else call["scale"]
    scores = query @ key.mT * scale
    if (mask := attention_mask(call)) is not None:
        scores = scores + mask
    if call["is_causal"]:
        rows, columns = scores.shape[-2:]
        lower_right = "flash" in call.name and "for_cpu" not in call.name  # CUDA's flash kernel aligns that way
        future = torch.ones(rows, columns, dtype=torch.bool, device=scores.device)
        scores = scores.masked_fill(future.triu(1 + (columns - rows) * lower_right), -torch.inf)
    blind = (scores == -torch.inf).all(-1, keepdim=True)
    return scores.masked_fill(blind, 0).softmax(-1).masked_fill(blind, 0), key, value, scale


def attention(call: Call, rounded: Round = exact) -> tuple[Tensor]:
    """`rounded` is applied where fused kernels round to the op's dtype."""
    weights, _, value, _ = _attention_weights(call)
    return (rounded(F.dropout(weights, call["dropout_p"])) @ value,)


def attention_backward(call: Call, rounded: Round = exact) -> tuple[Tensor | None, ...]:
    """Starts from the saved, rounded output, as the kernels do."""
    weights, key, value, scale = _attention_weights(call)
    grad = call.args[0]
    scores = weights * (grad @ value.mT - (grad * call["out"]).sum(-1, keepdim=True))

    def like(gradient: Tensor, name: str) -> Tensor:
        heads = call[name].shape[-3]
        return gradient.unflatten(-3, (heads, -1)).sum(-3).sum_to_size(call[name].shape)

    gradients = (
        rounded(scores) @ key * scale,
        like(rounded(scores).mT @ call["query"] * scale, "key"),
        like(rounded(weights).mT @ grad, "value"),
    )
    if call["grad_input_mask"] is None:
        return gradients
    return (*gradients, scores.sum_to_size(call["attn_bias"].shape) if call["grad_input_mask"][3] else None)


def lstm_cell(gates: Tensor, cell: Tensor) -> tuple[Tensor, Tensor]:
    ingate, forget, candidate, outgate = gates.chunk(4, -1)
    cell = forget.sigmoid() * cell + ingate.sigmoid() * candidate.tanh()
    return outgate.sigmoid() * cell.tanh(), cell


def lstm_layer(
    x: Tensor, h: Tensor, c: Tensor, weights: Sequence[Tensor], reverse: bool, rounded: Round = exact
) -> tuple[Tensor, Tensor, Tensor]:
    """One direction of one layer, over a time-first input."""
    w_input, w_hidden = weights[:2]
    b_input, b_hidden = weights[2:] or (None, None)
    steps = F.linear(x, w_input, b_input).unbind(0)
    outputs = []
    for step in reversed(steps) if reverse else steps:
        h, c = map(rounded, lstm_cell(rounded(step + F.linear(h, w_hidden, b_hidden)), c))
        outputs.append(h)
    return torch.stack(outputs[::-1] if reverse else outputs), h, c


def lstm(call: Call, rounded: Round = exact) -> tuple[Tensor, Tensor, Tensor]:
    """`_lstm_mps`: the output, h and c."""
    x = call["input"].transpose(0, 1) if call["batch_first"] else call["input"]
    directions, width = 1 + call["bidirectional"], 4 if call["has_biases"] else 2
    h0, c0 = call["hx"]
    states = []
    for layer in range(call["num_layers"]):
        x = F.dropout(x, call["dropout"], call["train"]) if layer else x
        runs = [
            lstm_layer(x, h0[i], c0[i], call["params"][i * width : (i + 1) * width], bool(i % directions), rounded)
            for i in range(layer * directions, (layer + 1) * directions)
        ]
        x = torch.cat([run[0] for run in runs], -1)
        states += runs
    h, c = (torch.stack([run[k] for run in states]) for k in (1, 2))
    return x.transpose(0, 1) if call["batch_first"] else x, h, c


def backward(
    call: Call, forward: Callable[[Call], Sequence[Tensor]], inputs: Sequence[str], grads: Sequence[str]
) -> list[Any]:
    """The gradients of the arguments named in `inputs`, by running `forward` again under autograd."""

    def fresh(value: Any) -> Any:
        if isinstance(value, (list, tuple)):
            return [fresh(item) for item in value]
        return None if value is None else value.detach().clone().requires_grad_()

    with _compat.autograd_on():
        leaves = {name: fresh(call[name]) for name in inputs}
        pairs = zip(forward(call.replace(**leaves)), grads, strict=False)
        torch.stack(
            [(out * call[name].view_as(out)).sum() for out, name in pairs if call[name] is not None]
        ).sum().backward()

    def gradient(value: Any) -> Any:
        if isinstance(value, list):
            return [gradient(item) for item in value]
        return value if value is None else (torch.zeros_like(value) if value.grad is None else value.grad)

    return [gradient(leaves[name]) for name in inputs]
