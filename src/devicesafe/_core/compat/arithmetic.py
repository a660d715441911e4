"""Reading and switching off the settings that lower the precision of float32 arithmetic: autocast and TF32.

Since torch 2.9 TF32 has two sets of switches, and the older getters raise once the newer setters have been used
(https://github.com/pytorch/pytorch/issues/179445). Each is changed through the set that the user's code uses.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from typing import Any, Literal

import torch

from devicesafe._core import patches
from devicesafe._core.patches import Patch

Reduced = Literal["tf32", "bf16"]
Switches = dict[tuple[str, str], str]

_C: Any = torch._C
_HAS_NEW_SWITCHES = hasattr(torch.backends, "fp32_precision")
_BACKENDS = {"cuda": "cuda", "cpu": "mkldnn"}
_REDUCED: dict[str, Reduced] = {"tf32": "tf32", "bf16": "bf16"}
_EXACT_MATMUL = "exact float32 matmuls"
_MPS_HAS_AUTOCAST = torch.__version__ >= "2.5"
_TF32 = Patch(
    what="The switches for TF32",
    when="a metric is called and no other thread may be using torch, or a check asks the device again",
    why="To make float32 arithmetic exact. torch has no switch for one thread",
)
_switched_off: list[None] = []  # one item for each TF32 switch that some thread holds off


no_autocast: Callable[[], AbstractContextManager[None]] = _C._DisableAutocast  # for every device, once it is entered


def is_autocast_enabled() -> bool:
    """Return whether this thread is in an autocast block, for any device."""
    return _C._is_any_autocast_enabled() or (_MPS_HAS_AUTOCAST and torch.is_autocast_enabled("mps"))


def autocast_dtype(device_type: str) -> torch.dtype | None:
    """Return the dtype of the autocast block that this thread is in, for that kind of device."""
    if hasattr(torch, "get_autocast_dtype"):
        is_on = torch.amp.is_autocast_available(device_type) and torch.is_autocast_enabled(device_type)
        return torch.get_autocast_dtype(device_type) if is_on else None
    if device_type == "cpu":
        return torch.get_autocast_cpu_dtype() if torch.is_autocast_cpu_enabled() else None
    return torch.get_autocast_gpu_dtype() if device_type == "cuda" and torch.is_autocast_enabled() else None


def may_use_tf32(device_type: str, convolutions: bool) -> bool:
    """Return whether matmuls, or `convolutions` too, may round now or once another thread has put a switch back."""
    return bool(_switched_off or matmul_mode(device_type) or (convolutions and conv_mode(device_type)))


def matmul_mode(device_type: str) -> Reduced | None:
    """Return the format that float32 matmuls may round to on this kind of device, if there is one."""
    if device_type not in _BACKENDS:
        return None
    if _HAS_NEW_SWITCHES:
        return _REDUCED.get(_C._get_fp32_precision_getter(_BACKENDS[device_type], "matmul"))
    level = torch.get_float32_matmul_precision()
    if device_type == "cuda":
        return None if level == "highest" else "tf32"
    return "bf16" if level == "medium" else None


def conv_mode(device_type: str) -> Reduced | None:
    """Return the same for convolutions and recurrent layers."""
    if not _HAS_NEW_SWITCHES:
        return "tf32" if device_type == "cuda" and torch.backends.cudnn.allow_tf32 else None
    if device_type not in _BACKENDS:
        return None
    backend = _BACKENDS[device_type]
    convolutions = _REDUCED.get(_C._get_fp32_precision_getter(backend, "conv"))
    return convolutions or _REDUCED.get(_C._get_fp32_precision_getter(backend, "rnn"))


def exact_matmul(device_type: str) -> AbstractContextManager[None]:
    """Make float32 matmuls exact on this kind of device for the length of the block, in every thread."""
    if matmul_mode(device_type) is None and not patches.is_in_force(_EXACT_MATMUL):
        return contextlib.nullcontext()
    return _held(_EXACT_MATMUL, _switch_off_matmul)


def exact_conv(device_type: str) -> AbstractContextManager[None]:
    """Do the same for convolutions and recurrent layers."""
    name = f"exact float32 convolutions on {device_type}"
    if conv_mode(device_type) is None and not patches.is_in_force(name):
        return contextlib.nullcontext()
    return _held(name, functools.partial(_switch_off_conv, device_type))


@contextlib.contextmanager
def _held(name: str, switch_off: Callable[[], Callable[[], None]]) -> Iterator[None]:
    _switched_off.append(None)
    try:
        with _TF32.shared(name, switch_off):
            yield
    finally:
        _switched_off.pop()


def _switch_off_matmul() -> Callable[[], None]:
    saved = _read([(backend, "matmul") for backend in _BACKENDS.values()])
    try:
        level = torch.get_float32_matmul_precision()
    except RuntimeError:
        level = "highest"
    if level == "highest":
        return _switch_off(saved)
    torch.set_float32_matmul_precision("highest")

    def undo() -> None:
        torch.set_float32_matmul_precision(level)
        _restore(saved)

    return undo


def _switch_off_conv(device_type: str) -> Callable[[], None]:
    saved = _read([(_BACKENDS[device_type], "conv"), (_BACKENDS[device_type], "rnn")])
    try:
        uses_old_switch = device_type == "cuda" and _C._get_cudnn_allow_tf32()
    except RuntimeError:
        uses_old_switch = False
    if not uses_old_switch:
        return _switch_off(saved)
    _C._set_cudnn_allow_tf32(False)
    _switch_off(saved)  # a parent switch may still say tf32

    def undo() -> None:
        _C._set_cudnn_allow_tf32(True)
        _restore(saved)

    return undo


def _read(names: list[tuple[str, str]]) -> Switches:
    return {name: _C._get_fp32_precision_getter(*name) for name in names} if _HAS_NEW_SWITCHES else {}


def _switch_off(saved: Switches) -> Callable[[], None]:
    reduced = {name: mode for name, mode in saved.items() if mode in _REDUCED}
    for name in reduced:
        if _C._get_fp32_precision_getter(*name) in _REDUCED:
            _C._set_fp32_precision_setter(*name, "ieee")
    return functools.partial(_restore, reduced)


def _restore(saved: Switches) -> None:
    for name, mode in saved.items():
        _C._set_fp32_precision_setter(*name, "none")  # inherit from the parent switch, if that gives the same
        if _C._get_fp32_precision_getter(*name) != mode:
            _C._set_fp32_precision_setter(*name, mode)
