"""Reading and holding the switches that let float32 matmuls and convolutions round their inputs.

Since torch 2.9 there are two sets of switches, and the older getters raise once the newer setters have been used
(https://github.com/pytorch/pytorch/issues/179445). Each is changed through the set that the user's code uses.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch

_C: Any = torch._C
_get = getattr(_C, "_get_fp32_precision_getter", None)
_MATMUL = (("cuda", "matmul"), ("mkldnn", "matmul"))
_CONV = {"cuda": (("cuda", "conv"), ("cuda", "rnn")), "cpu": (("mkldnn", "conv"), ("mkldnn", "rnn"))}
_REDUCED = {"tf32": "tf32", "bf16": "bf16"}

Undo = list[Callable[[], None]]


def matmul_mode(device_type: str) -> str | None:
    """ "tf32" or "bf16" if float32 matmuls may round to that on this kind of device."""
    if device_type not in _CONV:
        return None
    if _get is not None:
        return _REDUCED.get(_get("cuda" if device_type == "cuda" else "mkldnn", "matmul"))
    level = torch.get_float32_matmul_precision()
    if device_type == "cuda":
        return None if level == "highest" else "tf32"
    return "bf16" if level == "medium" else None


def conv_mode(device_type: str) -> str | None:
    """The same for convolutions and recurrent layers."""
    if _get is None:
        return "tf32" if device_type == "cuda" and _C._get_cudnn_allow_tf32() else None
    for switch in _CONV.get(device_type, ()):
        if mode := _REDUCED.get(_get(*switch)):
            return mode
    return None


def hold_matmul() -> Undo:
    """Make float32 matmuls exact, and return the steps that put the switches back."""
    saved = _saved(_MATMUL)
    try:
        level = torch.get_float32_matmul_precision()
    except RuntimeError:
        return _hold(saved)
    if level == "highest":
        return _hold(saved)
    torch.set_float32_matmul_precision("highest")
    return [functools.partial(torch.set_float32_matmul_precision, level), functools.partial(_restore, saved)]


def hold_conv(device_type: str) -> Undo:
    """The same for convolutions and recurrent layers."""
    saved = _saved(_CONV.get(device_type, ()))
    try:
        legacy = device_type == "cuda" and _C._get_cudnn_allow_tf32()
    except RuntimeError:
        legacy = False
    if not legacy:
        return _hold(saved)
    _C._set_cudnn_allow_tf32(False)
    _hold(saved)  # a parent switch may still say tf32
    return [functools.partial(_C._set_cudnn_allow_tf32, True), functools.partial(_restore, saved)]


def _saved(switches: tuple[tuple[str, str], ...]) -> dict[tuple[str, str], str]:
    return {} if _get is None else {switch: _get(*switch) for switch in switches}


def _hold(saved: dict[tuple[str, str], str]) -> Undo:
    reduced = {switch: mode for switch, mode in saved.items() if mode in _REDUCED}
    for switch in reduced:
        if _C._get_fp32_precision_getter(*switch) in _REDUCED:
            _C._set_fp32_precision_setter(*switch, "ieee")
    return [functools.partial(_restore, reduced)] if reduced else []


def _restore(saved: dict[tuple[str, str], str]) -> None:
    for switch, mode in saved.items():
        _C._set_fp32_precision_setter(*switch, "none")  # inherit from the parent switch, if that gives the same
        if _C._get_fp32_precision_getter(*switch) != mode:
            _C._set_fp32_precision_setter(*switch, mode)
