"""What an op should return: the CPU's kernel where there is one, and a reference of our own where there is none."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from devicesafe._dispatch import fused
from devicesafe._dispatch.call import Call
from devicesafe._dispatch.fused import Round

aten: Any = torch.ops.aten
Reference = Callable[[Call, Round], Any]


def run(call: Call, rounded: Round = fused.exact) -> Any:
    """The result of a call on CPU tensors. It may be shorter than the op's, whose saved state it leaves out."""
    own = OWN.get(call.name)
    return own(call, rounded) if own else call.run()


def _linear_backward(call: Call, _: Round) -> tuple[Tensor | None, ...]:
    x, grad, weight, wanted = call.args
    rows = grad.reshape(-1, grad.shape[-1])
    return (
        grad @ weight if wanted[0] else None,
        rows.t() @ x.reshape(-1, x.shape[-1]) if wanted[1] else None,
        rows.sum(0) if wanted[2] else None,
    )


def _max_pool2d_backward(call: Call, _: Round) -> Tensor:
    window = [call[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    indices = aten.max_pool2d_with_indices(call["self"], *window)[1]
    return aten.max_pool2d_with_indices_backward(call["grad_output"], call["self"], *window, indices)


def _vendor_batch_norm(call: Call, _: Round) -> Any:
    return aten.native_batch_norm(*call.args)


def _vendor_batch_norm_backward(call: Call, _: Round) -> Any:
    x, grad, *statistics = call.args[:7]  # what cuDNN calls save_var is the inverse standard deviation
    return aten.native_batch_norm_backward(grad, x, *statistics, True, call["epsilon"], [True] * 3)


def _batch_norm_backward_reduce(call: Call, _: Round) -> tuple[Tensor | None, ...]:
    grad, x = (call[name].transpose(0, 1).flatten(1) for name in ("grad_out", "input"))
    total, centred = grad.sum(1), (grad * (x - call["mean"][:, None])).sum(1)
    results = (total, centred, centred * call["invstd"], total)
    wanted = (call["input_g"], call["input_g"], call["weight_g"], call["bias_g"])
    return tuple(result if want else None for result, want in zip(results, wanted, strict=True))


def _layer_norm_backward(call: Call, _: Round) -> tuple[Tensor | None, ...]:
    grad, x, weight, wanted = call["grad_out"], call["input"], call["weight"], call["output_mask"]
    shape = call["normalized_shape"]
    inner = list(range(-len(shape), 0))
    normal = (x - call["mean"]) * call["rstd"]
    scaled = grad if weight is None else grad * weight
    centred = scaled - scaled.mean(inner, keepdim=True) - normal * (scaled * normal).mean(inner, keepdim=True)
    return (
        (centred * call["rstd"]).to(x.dtype) if wanted[0] else None,
        (grad * normal).reshape(-1, *shape).sum(0).to(weight.dtype) if wanted[1] else None,
        grad.reshape(-1, *shape).sum(0).to(call["bias"].dtype) if wanted[2] else None,
    )


def _rms_norm(call: Call, _: Round) -> tuple[Tensor]:
    x, inner = call["input"], list(range(-len(call["normalized_shape"]), 0))
    normal = x * (x.square().mean(inner, keepdim=True) + (call["eps"] or torch.finfo(torch.float32).eps)).rsqrt()
    return (normal if call["weight"] is None else normal * call["weight"],)


def _rms_norm_backward(call: Call, _: Round) -> tuple[Tensor | None, ...]:
    grad, x, weight, shape = call["grad_out"], call["input"], call["weight"], call["normalized_shape"]
    inner = list(range(-len(shape), 0))
    rstd = call["rstd"].reshape(*x.shape[: -len(shape)], *[1] * len(shape))
    scaled = grad if weight is None else grad * weight
    return (
        rstd * (scaled - x * rstd**2 * (scaled * x).mean(inner, keepdim=True)) if call["output_mask"][0] else None,
        (grad * x * rstd).reshape(-1, *shape).sum(0) if call["output_mask"][1] else None,
    )


def _lstm_mps_backward(call: Call, rounded: Round) -> tuple[Any, ...]:
    grads = ("grad_y", "grad_hy", "grad_cy")
    return tuple(fused.backward(call, lambda c: fused.lstm(c, rounded), ("input", "hx", "params"), grads))


def _onednn_layer(call: Call, rounded: Round) -> tuple[Tensor, ...]:
    x, *weights, h, c = call.args[:7]
    return fused.lstm_layer(x, h, c, weights if call["has_biases"] else weights[:2], call["reverse"], rounded)


def _onednn_layer_backward(call: Call, rounded: Round) -> tuple[Any, ...]:
    names = call.info.parameters[:7]
    found = fused.backward(call, lambda c: _onednn_layer(c, rounded), names, ("grad_output", "grad_hy", "grad_cy"))
    return tuple(found if call["has_biases"] else [*found[:3], None, None, *found[5:]])


def _cudnn_rnn(call: Call, _: Round) -> tuple[Tensor, ...]:
    kind = (aten.rnn_relu, aten.rnn_tanh, aten.lstm, aten.gru)[call["mode"]]
    state = [call["hx"], call["cx"]] if kind is aten.lstm else call["hx"]
    has_biases = call["weight_stride0"] >= 4
    options = (state, call["weight"], has_biases, call["num_layers"], 0.0, call["train"], call["bidirectional"])
    if call["batch_sizes"]:
        return kind.data(call["input"], torch.tensor(call["batch_sizes"]), *options)
    return kind.input(call["input"], *options, call["batch_first"])


def _cudnn_rnn_backward(call: Call, rounded: Round) -> tuple[Any, ...]:
    names, grads = ("input", "hx", "cx", "weight"), ("grad_output", "grad_hy", "grad_cy")
    found = fused.backward(call, lambda c: _cudnn_rnn(c, rounded), names, grads)
    return tuple(value if want else None for value, want in zip(found, call["output_mask"], strict=True))


def _gates(call: Call) -> list[Tensor]:
    return [call[f"{side}_gates"] + (0 if (b := call[f"{side}_bias"]) is None else b) for side in ("input", "hidden")]


def _lstm_cell(call: Call, _: Round) -> tuple[Tensor, Tensor]:
    return fused.lstm_cell(torch.add(*_gates(call)), call["cx"])


def _gru_cell(call: Call, _: Round) -> tuple[Tensor]:
    (reset, keep, new), (h_reset, h_keep, h_new) = (gates.chunk(3, -1) for gates in _gates(call))
    candidate = (new + (reset + h_reset).sigmoid() * h_new).tanh()
    return (candidate + (keep + h_keep).sigmoid() * (call["hx"] - candidate),)


ATTENTION = tuple(
    f"aten::_scaled_dot_product_{kind}"
    for kind in (
        "flash_attention",
        "flash_attention_for_cpu",
        "efficient_attention",
        "cudnn_attention",
        "fused_attention_overrideable",
        "attention_math_for_mps",
    )
)

OWN: dict[str, Reference] = {
    **dict.fromkeys(ATTENTION, fused.attention),
    **{f"{name}_backward": fused.attention_backward for name in ATTENTION},
    "aten::linear": lambda call, _: F.linear(*call.args),
    "aten::linear_backward": _linear_backward,
    "aten::max_pool2d_backward": _max_pool2d_backward,
    "aten::cudnn_batch_norm": _vendor_batch_norm,
    "aten::miopen_batch_norm": _vendor_batch_norm,
    "aten::cudnn_batch_norm_backward": _vendor_batch_norm_backward,
    "aten::miopen_batch_norm_backward": _vendor_batch_norm_backward,
    "aten::batch_norm_backward_reduce": _batch_norm_backward_reduce,
    "aten::native_layer_norm_backward": _layer_norm_backward,
    "aten::_fused_rms_norm": _rms_norm,
    "aten::_fused_rms_norm_backward": _rms_norm_backward,
    "aten::_lstm_mps": fused.lstm,
    "aten::lstm_mps_backward": _lstm_mps_backward,
    "aten::mkldnn_rnn_layer": _onednn_layer,
    "aten::mkldnn_rnn_layer_backward": _onednn_layer_backward,
    "aten::_cudnn_rnn": _cudnn_rnn,
    "aten::_cudnn_rnn_backward": _cudnn_rnn_backward,
    "aten::_thnn_fused_lstm_cell": _lstm_cell,
    "aten::_thnn_fused_gru_cell": _gru_cell,
}
