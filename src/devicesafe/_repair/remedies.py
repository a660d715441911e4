"""Ways to get an op's right result. Each takes a call, and gives what the op should have, side effects included."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicesafe._dispatch import copies, fused, references
from devicesafe._dispatch.call import Call, map_leaves
from devicesafe._placement import move

Run = Callable[[Call], Any]  # runs the device's own kernel

# A backward op that reads its forward's saved state is repaired with that forward, above autograd.
FORWARD_OF = {
    **{f"{name}_backward": name for name in references.ATTENTION},
    "aten::lstm_mps_backward": "aten::_lstm_mps",
    "aten::_cudnn_rnn_backward": "aten::_cudnn_rnn",
    "aten::mkldnn_rnn_layer_backward": "aten::mkldnn_rnn_layer",
}
ABOVE_AUTOGRAD = frozenset({*FORWARD_OF.values(), "aten::nll_loss2d_forward"})

COSTS = {
    "contiguous": "one copy of each strided argument",
    "upcast": "twice the memory for this op",
    "blocking": "a wait for each such copy",
    "attention": "memory for the whole attention matrix",
    "unfused": "several kernels in place of one",
    "split": "several shorter matmuls",
    "patch": "next to nothing",
    "cpu": "a round trip to the CPU on every call, which is slow",
}
NONE = "none"
_PIECE = 16384
HALF = (torch.float16, torch.bfloat16)
_MATMULS = ("aten::mm", "aten::bmm", "aten::addmm", "aten::baddbmm", "aten::addbmm")
_LINEAR = ("aten::linear", "aten::linear_backward")
_UNFUSED = (
    *_LINEAR,
    *("aten::_lstm_mps", "aten::mkldnn_rnn_layer", "aten::native_layer_norm_backward", "aten::max_pool2d_backward"),
)


def ladder(call: Call, first: str | None) -> list[str]:
    """The remedies to try for a call, cheapest first: `first` if a rule names one, else all that might help."""
    names = [first] if first else ["contiguous", "upcast", "attention", "unfused"]
    found = [name for name in dict.fromkeys([*names, "cpu"]) if _suits(name, call)]
    # If strides or 16 bits are the trouble, a call that has neither may need nothing.
    return [NONE, *found] if first in ("contiguous", "upcast", "blocking") and first not in found else found


def _suits(remedy: str, call: Call) -> bool:
    match remedy:
        case "contiguous":
            return not all(map(_is_plain_layout, call.tensors))
        case "upcast":
            return any(tensor.dtype in HALF for tensor in call.tensors)
        case "blocking":
            return bool(call["non_blocking"])
        case "attention":
            return call.name in references.ATTENTION
        case "unfused":
            return call.name in _UNFUSED and not call.info.outs
        case "split":
            return call.name.removesuffix("_") in _MATMULS + _LINEAR
        case "patch":
            return call.name == "aten::_fused_sgd_"
    return remedy == "cpu" and call.device.type != "cpu"


def apply(remedy: str, call: Call, run: Run) -> Any:
    return _REMEDIES[remedy](call, run)


def _is_plain_layout(tensor: Tensor) -> bool:
    return tensor.is_contiguous() and not tensor.storage_offset()


def _contiguous(call: Call, run: Run) -> Any:
    stand_in = call.map(lambda t: t if _is_plain_layout(t) else t.clone(memory_format=torch.contiguous_format))
    return copies.through(call, stand_in, run, lambda tensor: tensor)


def _upcast(call: Call, run: Run) -> Any:
    dtype = next((tensor.dtype for tensor in call.tensors if tensor.dtype in HALF), torch.float32)
    wide = call.map(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor)
    wide = wide.replace(half_to_float=False) if call["half_to_float"] else wide
    result = copies.through(call, wide, run, lambda tensor: tensor)
    if call.name == "aten::batch_norm_backward_reduce":  # its sums are float32 in any case
        return result
    dtypes = iter(_result_dtypes(call) or ())
    written = set(map(id, call.written))

    def narrow(tensor: Tensor) -> Tensor:
        wanted = next(dtypes, dtype)
        return tensor.to(wanted) if tensor.dtype == torch.float32 and id(tensor) not in written else tensor

    return map_leaves(result, narrow)


def _result_dtypes(call: Call) -> list[torch.dtype] | None:
    if call.name in ABOVE_AUTOGRAD:
        return None
    dtypes: list[torch.dtype] = []
    try:
        map_leaves(call.map(lambda t: torch.empty_like(t, device="meta")).run(), lambda t: dtypes.append(t.dtype))
    except (RuntimeError, ValueError):
        return None
    return dtypes


def _blocking(call: Call, run: Run) -> Any:
    return run(call.replace(non_blocking=False))


def _attention(call: Call, run: Run) -> Any:
    (out,) = fused.attention(call.map(lambda tensor: tensor.float() if tensor.dtype in HALF else tensor))
    return copies.complete(call, (out.to(call["query"].dtype),))


def _unfused(call: Call, run: Run) -> Any:
    if call.name == "aten::linear":
        product = call["input"] @ call["weight"].t()
        return product if call["bias"] is None else product + call["bias"]
    return copies.complete(call, references.run(call))


def _split(call: Call, run: Run) -> Any:
    if call.name in _LINEAR:
        return _unfused(call, run)  # its matmuls come back here
    left, right = [value for value in call.args if isinstance(value, Tensor)][-2:]
    pieces = zip(left.split(_PIECE, -1), right.split(_PIECE, -2), strict=True)
    wide = torch.promote_types(left.dtype, torch.float32)
    total = torch.stack([move(a.contiguous() @ b.contiguous(), left.device, wide) for a, b in pieces]).sum(0)
    total = total.sum(0) if "addbmm" in call.name and "baddbmm" not in call.name else total
    if call["beta"] is not None:
        total = total * call["alpha"] + (call["self"] * call["beta"] if call["beta"] else 0)
    if not call.written:
        return total.to(left.dtype)
    copies.store(call.written[0], total)
    return call.written[0]


_unwritten: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()  # momentum buffers


def _fused_sgd(call: Call, run: Run) -> Any:
    """The first step that really happens must be told that it is the first, and until then the buffers hold zeros."""
    buffers = call["momentum_buffer_list"]
    if not buffers or not (call["is_first_step"] or id(buffers[0]) in _unwritten):
        return run(call)
    if call["found_inf"] is not None and call["found_inf"].item():
        _unwritten[id(buffers[0])] = buffers[0]
        for buffer in buffers:
            buffer.zero_()  # what a checkpoint would save
    else:
        _unwritten.pop(id(buffers[0]), None)
    return run(call.replace(is_first_step=True))


def is_needed(remedy: str, call: Call) -> bool:
    """False where a rule's conditions on shapes and dtypes are met, and yet nothing can go wrong."""
    if remedy != "patch" or call.name != "aten::_fused_sgd_":
        return True
    buffers = call["momentum_buffer_list"]
    return bool(buffers) and (
        id(buffers[0]) in _unwritten or (call["is_first_step"] and bool(call["found_inf"].item()))
    )


_REMEDIES: dict[str, Callable[[Call, Run], Any]] = {
    NONE: lambda call, run: run(call),
    "contiguous": _contiguous,
    "upcast": _upcast,
    "blocking": _blocking,
    "attention": _attention,
    "unfused": _unfused,
    "split": _split,
    "patch": _fused_sgd,
    "cpu": lambda call, run: copies.on_cpu(call),
}
