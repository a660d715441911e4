"""Telling whether the last row of a metric's inputs may belong to another item than the batch's last."""

from __future__ import annotations

import functools
import inspect
import re
import types
from collections.abc import Iterator

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._dispatch.mode import suspended

MAX_ELEMENTS = 1 << 20  # of a tensor that is compared
_REORDERS = re.compile(r"sort|shuffle|randperm|permutation|reversed")


def step_has_reordered(inputs: object, batch: object, size: int) -> bool:
    """Return whether an input holds a batch's tensor in another order, or may be time-first."""
    given = [tensor for tensor in _trees.tensors(inputs) if tensor.dim() > 0]
    sources = [tensor for tensor in _trees.tensors(batch) if tensor.shape[:1] == (size,) and _is_comparable(tensor)]
    is_reordered = False
    with suspended(hide_ops=True):
        for tensor in filter(_is_comparable, given):
            pairs = [_as_alike(tensor, source) for source in sources if source.numel() == tensor.numel()]
            if any(torch.equal(*pair) for pair in pairs):
                return False  # predicted classes may hold the labels' values by chance, so this outweighs the rest
            is_reordered |= any(_holds_same_values(*pair) for pair in pairs)
    return is_reordered or (bool(given) and all(tensor.shape[:2] == (size, size) for tensor in given))


def _is_comparable(tensor: Tensor) -> bool:
    is_plain = tensor.layout == torch.strided and not tensor.is_nested and not tensor.is_complex()
    return is_plain and tensor.numel() <= MAX_ELEMENTS


def _as_alike(tensor: Tensor, source: Tensor) -> tuple[Tensor, Tensor]:
    """Return both as vectors on the host. The batch may have been rounded to 16 bits, and the input restored."""
    flat = tensor.detach().cpu().reshape(-1)
    if source.is_floating_point():
        flat = flat.to(source.dtype)
    return flat.double().nan_to_num(), source.detach().cpu().reshape(-1).double().nan_to_num()


def _holds_same_values(first: Tensor, second: Tensor) -> bool:
    return torch.equal(first.sort().values, second.sort().values)


def may_reorder(collate: object) -> bool:
    """Return whether a `collate_fn`, or a function that it names, sorts or shuffles. Running it could do harm."""
    while isinstance(collate, functools.partial):
        collate = collate.func
    if _is_torchs(collate):
        return False
    if inspect.isroutine(collate):
        functions = [getattr(collate, "__func__", collate)]
    else:
        functions = [inspect.getattr_static(collate, "__call__", None)]
    for function in filter(inspect.isfunction, list(functions)):
        functions += [function.__globals__.get(name) for name in _names_in(function.__code__)]
    codes = [each.__code__ for each in filter(inspect.isfunction, functions) if not _is_torchs(each)]
    return any(_REORDERS.search(name) for code in codes for name in _names_in(code))


def _is_torchs(function: object) -> bool:
    return str(getattr(function, "__module__", "")).startswith("torch.")


def _names_in(code: types.CodeType) -> Iterator[str]:
    yield from code.co_names
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _names_in(constant)
