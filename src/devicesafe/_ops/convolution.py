"""Convolutions, pools and resizing."""

from __future__ import annotations

import math

import torch
from torch import Tensor

from devicesafe._dispatch.call import Call
from devicesafe._ops import common
from devicesafe._ops.spec import Axis, Cut, Round, Shapes, of_full_rank, only_gradients, rank_of, register

aten = torch.ops.aten


def _mixes_all_channels(call: Call) -> bool:
    return call["groups"] == 1 and not call["transposed"]


def _convolution_cuts(call: Call, shapes: Shapes) -> list[Cut]:
    axes: list[Axis] = [{"input": 0, 0: 0}]
    if _mixes_all_channels(call):
        axes.append({"weight": 0, "bias": 0, 0: 1})
    return [Cut(axes)]


def _convolution_backward_cuts(call: Call, shapes: Shapes) -> list[Cut]:
    batch: Axis = {"input": 0, "grad_output": 0, 0: 0}
    if not _mixes_all_channels(call):
        return [only_gradients(call, (0,), [batch])]
    in_channels: Axis = {"input": 1, "weight": 1, 0: 1, 1: 1}
    out_channels: Axis = {"grad_output": 1, "weight": 0, 1: 0, 2: 0}
    return [only_gradients(call, (0,), [batch, in_channels]), only_gradients(call, (1, 2), [in_channels, out_channels])]


def _with_bias_sizes(call: Call) -> Call:
    return call.replace(bias_sizes=[call["grad_output"].shape[1]]) if call["bias_sizes"] else call


def _unfolded_input_bytes(call: Call, shapes: Shapes) -> int:
    image = shapes["input"] if call["transposed"] else shapes.get("grad_output") or shapes.get(0, (0,))
    return 8 * image[0] * math.prod(image[2:]) * math.prod(shapes["weight"][1:])


def _convolution(call: Call, rounded: Round) -> Tensor:
    return aten.convolution(*call.args)


def _convolution_backward(call: Call, rounded: Round) -> tuple[Tensor, ...]:
    grad, x, weight, *options = call.args
    return aten.convolution_backward(grad, x, weight, [grad.shape[1]], *options)


def _max_pool2d_backward(call: Call, rounded: Round) -> Tensor:
    window = [call[name] for name in ("kernel_size", "stride", "padding", "dilation", "ceil_mode")]
    indices = aten.max_pool2d_with_indices(call["self"], *window)[1]
    return aten.max_pool2d_with_indices_backward(call["grad_output"], call["self"], *window, indices)


def _by_batch_and_channel(call: Call, shapes: Shapes) -> list[Cut]:
    """Cut the dimensions in front of the image. An input may lack the batch."""
    image_dims = next(int(letter) for letter in call.name if letter in "123")
    return [Cut([dict.fromkeys(of_full_rank(shapes), dim) for dim in range(rank_of(shapes) - image_dims)])]


register("convolution convolution_overrideable", cuts=_convolution_cuts)
register("convolution_backward convolution_backward_overrideable", cuts=_convolution_backward_cuts)
register("convolution_backward", fit_arguments=_with_bias_sizes)
register(
    "convolution convolution_backward convolution_overrideable convolution_backward_overrideable",
    uses_tf32="conv",
    scratch_bytes=_unfolded_input_bytes,
)
register("convolution_overrideable", reference=_convolution)
register("convolution_backward_overrideable", reference=_convolution_backward)
register("_convolution cudnn_convolution cudnn_convolution_transpose mkldnn_convolution", uses_tf32="conv")

_POOLS = [f"{kind}{dims}d" for kind in ("avg_pool", "_adaptive_avg_pool", "adaptive_max_pool") for dims in (2, 3)]
_POOLS += ["max_pool2d", "max_pool2d_with_indices", "max_pool3d_with_indices"]
_RESIZES = [
    f"upsample_{kind}"
    for kind in ("nearest1d", "nearest2d", "nearest3d", "linear1d", "bilinear2d", "bicubic2d", "trilinear3d")
]
register([*_POOLS, *(f"{name}_backward" for name in _POOLS), *_RESIZES], cuts=_by_batch_and_channel, uses_tf32="never")
register(
    "max_pool2d_with_indices max_pool3d_with_indices adaptive_max_pool2d adaptive_max_pool3d",
    compared=lambda call: [0],
)
register(
    "max_pool2d_backward",
    reference=_max_pool2d_backward,
    remedies={"unfused": common.by_reference},
    reproducer="    window = {kernel_size}, {stride}, {padding}, {dilation}, {ceil_mode}\n"
    "    return gradients(lambda x: torch.max_pool2d(x, *window), [t[1]], [t[0]])",
)
