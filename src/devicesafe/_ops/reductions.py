"""Ops that work along a dimension: reductions, scans, softmaxes and sorts."""

from __future__ import annotations

from torch import Tensor

from devicesafe._dispatch.call import Call, leaves
from devicesafe._ops.spec import Cut, Shapes, of_full_rank, rank_of, register


def _across_the_other_dims(call: Call, shapes: Shapes) -> list[Cut]:
    rank, full = rank_of(shapes), of_full_rank(shapes)
    along = {dim % rank for dim in leaves(call["dim"]) if isinstance(dim, int)}
    if not along or call.schema.outs:
        return []
    reduced = [key for key in shapes if isinstance(key, int) and key not in full]
    others = [dim for dim in range(rank) if dim not in along]
    return [Cut([dict.fromkeys(full, dim) | dict.fromkeys(reduced, index) for index, dim in enumerate(others)])]


def _sorted_if_need_be(call: Call, result: Tensor) -> Tensor:
    return result if call["sorted"] or result.dim() == 0 else result.sort(call["dim"]).values


register(
    "_softmax _log_softmax _safe_softmax _softmax_backward_data _log_softmax_backward_data sum mean amax amin argmax "
    "argmin sort topk max min cat cumsum",
    cuts=_across_the_other_dims,
    uses_tf32="never",
)
register("var var_mean std std_mean prod cumprod linalg_vector_norm logsumexp", uses_tf32="never")
register("argmax argmin", ties="indices")
register("sort topk max min median nanmedian mode kthvalue cummax cummin", ties="values and indices")
register("topk", in_order=_sorted_if_need_be)
