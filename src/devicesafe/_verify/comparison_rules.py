"""Results that may rightly differ from the reference: ties, saved state, signs of eigenvectors, and random draws."""

from __future__ import annotations

import math
from typing import Any

import torch
from torch import Tensor

from devicesafe._dispatch.call import Call
from devicesafe._verify.verdict import Verdict, wrong


def _aten(names: str) -> frozenset[str]:
    return frozenset(f"aten::{name}" for name in names.split())


# Ops that compute nothing, or whose result is memory that nobody has written.
_NOTHING_TO_CHECK = _aten(
    "empty empty_like empty_strided empty_permuted new_empty new_empty_strided resize_ resize_as_ set_ _unsafe_view "
    "lift_fresh lift_fresh_copy record_stream is_pinned _pin_memory is_set_to is_same_size _linalg_check_errors "
    "_assert_async _assert_scalar _assert_tensor_metadata _fused_sdp_choice _cudnn_rnn_flatten_weight unsafe_split "
    "_cudnn_init_dropout_state _use_cudnn_ctc_loss _local_scalar_dense _efficientzerotensor unsafe_split_with_sizes"
)
# Their result depends on the dtype by definition, so float64 is no reference.
OWN_DTYPE = _aten(
    "nan_to_num nan_to_num_ nextafter frexp histc _amp_update_scale_ _amp_foreach_non_finite_check_and_unscale_"
)
_FIRST_RESULT_ONLY = _aten(
    "native_batch_norm cudnn_batch_norm miopen_batch_norm _native_batch_norm_legit _batch_norm_with_update "
    "_native_batch_norm_legit_no_training _batch_norm_no_update max_pool2d_with_indices max_pool3d_with_indices "
    "adaptive_max_pool2d adaptive_max_pool3d log_sigmoid_forward _embedding_bag _embedding_bag_forward_only _ctc_loss "
    "multilabel_margin_loss_forward _linalg_eigh linalg_eig _linalg_det _linalg_solve_ex linalg_lstsq"
)
_COMPARED = {"aten::_linalg_svd": (1,), "aten::_linalg_slogdet": (0, 1), "aten::linalg_qr": (), "aten::geqrf": ()}
# Their backward reads state whose layout is the device's own.
OPAQUE = _aten(
    "_embedding_bag_backward _embedding_bag_dense_backward _ctc_loss_backward log_sigmoid_backward "
    "multilabel_margin_loss_backward"
)
_VALUES_AND_INDICES = _aten("sort topk max min median nanmedian mode kthvalue cummax cummin")
_LAST_WRITE_WINS = _aten("index_put index_put_ _index_put_impl_ scatter scatter_ index_copy index_copy_ put_")


def computes_nothing(call: Call) -> bool:
    return call.name in _NOTHING_TO_CHECK or call.name.startswith(("profiler::", "prim::"))


def why_not_repeated(call: Call) -> str | None:
    """Why the call may not be run again for a reference, or its result may not be read yet."""
    if not call.name.startswith("aten::"):
        return "it is a collective or a custom op, which may not be run twice"
    return "it does not wait for its copy to finish" if call["non_blocking"] else None


def is_compared(call: Call, position: int) -> bool:
    """Whether the result at `position` is defined well enough to compare."""
    if call.name in _FIRST_RESULT_ONLY or (call.name.startswith("aten::nll_loss") and call["reduction"] == 0):
        return position == 0
    if call.name == "aten::_unique2":
        return (True, call["return_inverse"], call["return_counts"])[position]
    return position in _COMPARED.get(call.name, (position,))


def in_order(call: Call, result: Tensor) -> Tensor:
    """The result in a fixed order, where the op promises none."""
    if call.name == "aten::topk" and not call["sorted"]:
        return result.sort(call["dim"]).values
    if call.name in ("aten::linalg_eigvals", "aten::_linalg_eigvals", "aten::linalg_eig"):
        return torch.stack([result.real.sort().values, result.imag.sort().values])
    return result


def is_a_tie(call: Call, position: int, found: list[Any], right: list[Any]) -> bool:
    """Whether indices that differ from the reference's still point at the right values."""
    x, indices, dim = call["self"], found[position], call["dim"]
    if call.name in ("aten::argmax", "aten::argmin"):
        values = None
    elif call.name in _VALUES_AND_INDICES and position == 1 and not call["stable"]:
        values = found[0]
    else:
        return False
    x, dim = (x.reshape(-1), 0) if dim is None or not x.dim() else (x, dim)
    shape = [-1 if axis == dim % x.dim() else size for axis, size in enumerate(x.shape)]
    indices = indices.reshape(shape)
    if indices.min() < 0 or indices.max() >= x.shape[dim]:
        return False
    if call.name in ("aten::sort", "aten::topk") and not indices.sort(dim).values.diff(dim=dim).all():
        return False
    values = x.gather(dim, right[0].reshape(shape)) if values is None else values.reshape(shape)
    return torch.allclose(x.gather(dim, indices).double(), values.double(), 0, torch.finfo().tiny, equal_nan=True)


def is_undefined(call: Call) -> str | None:
    """Why torch promises no particular result for these arguments, if it does not."""
    if call.name in _LAST_WRITE_WINS and not call["accumulate"] and call["reduce"] is None:
        hits = torch.zeros(call["self"].shape)
        if "index_put" in call.name:
            torch.ops.aten.index_put_(hits, call["indices"], torch.ones(()), True)
        elif "scatter" in call.name:
            hits.scatter_add_(call["dim"], call["index"], torch.ones(call["index"].shape))
        else:
            hits = call["index"].unique(return_counts=True)[1]
        return "it writes some places twice, and either write may win" if hits.max() > 1 else None
    if call.name in ("aten::_to_copy", "aten::copy_"):
        source = call.tensors[-1]
        target = call["dtype"] or call["self"].dtype
        if source.is_floating_point() and not (target.is_floating_point or target.is_complex or target == torch.bool):
            inside = (source.double() > torch.iinfo(target).min - 1) & (source.double() < torch.iinfo(target).max + 1)
            return None if inside.all() else "it casts values that the integer type cannot hold"
    return None


# ---- random ops ------------------------------------------------------------------------------------------------

_SIGMAS = 7.0  # a healthy draw is this far from its mean about once in 10^11


def judge_random(call: Call, results: list[Any]) -> Verdict:
    """Check a draw by its properties: its support, its mean and its spread."""
    name = call.name.removeprefix("aten::").removesuffix("_").removesuffix("_like")
    draw = results[0].double() if isinstance(results[0], Tensor) and not results[0].is_complex() else None
    if draw is None or not draw.numel():
        return Verdict("unchecked", note="it draws random numbers")
    eps = torch.finfo(results[0].dtype).eps if results[0].is_floating_point() else 0.0
    if name == "native_dropout":
        kept = results[1].double()
        right = call["input"].double() * kept * (1 / (1 - call["p"]) if call["p"] < 1 else 0)
        if not torch.allclose(draw, right.to(results[0].dtype).double(), 4 * eps, 1e-7, equal_nan=True):
            return wrong("its output is not input * mask / (1 - p)")
        return _bernoulli(kept, 1 - call["p"])
    if name == "bernoulli":
        return _bernoulli(draw, call["self"] if call["p"] is None else call["p"])
    if name in ("uniform", "rand"):
        low, high = (0, 1) if name == "rand" else (call["from"], call["to"])
        slack = eps * max(abs(low), abs(high))
        if not (draw.min() >= low - slack and draw.max() <= high + slack):
            return wrong(f"it drew values outside [{low}, {high}]")
        return _moments((draw - (low + high) / 2) / ((high - low) / 12**0.5), 0.8, eps) if high > low else Verdict("ok")
    if name in ("normal", "randn"):
        mean, std = (0, 1) if name == "randn" else (call["mean"], call["std"])
        if torch.as_tensor(std).min() > 100 * eps * torch.as_tensor(mean).abs().max():
            return _moments((draw - mean) / std, 2.0, eps)
    if name == "exponential":
        return _moments(draw * call["lambd"] - 1, 8.0, eps)
    if name == "randperm":
        is_whole = torch.equal(draw.sort().values, torch.arange(draw.numel(), dtype=draw.dtype))
        return Verdict("ok") if is_whole else wrong("its result is no permutation")
    if name == "randint" and not ((call["low"] or 0) <= draw.min() and draw.max() < call["high"]):
        return wrong("it drew values outside its range")
    return Verdict("unchecked", note="it draws random numbers")


def _bernoulli(draw: Tensor, chance: Any) -> Verdict:
    if not ((draw == 0) | (draw == 1)).all():
        return wrong("it drew values other than 0 and 1")
    chance = torch.as_tensor(chance, dtype=torch.float64).expand_as(draw)
    variance = float((chance * (1 - chance)).sum())
    # Bernstein's bound, which also holds for few draws and rare ones. 16-bit generators are a little biased.
    allowed = _SIGMAS**2 / 6 + math.sqrt(_SIGMAS**4 / 36 + _SIGMAS**2 * variance) + 0.004 * draw.numel()
    if abs(float((draw - chance).sum())) > allowed:
        return wrong(f"{float(draw.mean()):.1%} of its draws are 1, and {float(chance.mean()):.1%} should be")
    return (
        Verdict("ok") if allowed < draw.numel() / 2 else Verdict("unchecked", note="it draws too few numbers to judge")
    )


def _moments(standard: Tensor, variance_of_square: float, eps: float) -> Verdict:
    """Judge draws that should have mean 0 and variance 1."""
    if standard.numel() < 64:
        return Verdict("unchecked", note="it draws too few numbers to judge")
    room = _SIGMAS / standard.numel() ** 0.5
    mean, square = float(standard.mean()), float(standard.square().mean())
    # Squares have a long upper tail, which matters while the draws are few.
    if abs(mean) < room + 4 * eps and abs(square - 1) < room * variance_of_square**0.5 * (1 + room) + 8 * eps:
        return Verdict("ok") if standard.std() > 0 else wrong("all its draws are equal")
    return wrong(f"its draws, standardised, have mean {mean:.2g} and mean square {square:.2g}, not 0 and 1")
