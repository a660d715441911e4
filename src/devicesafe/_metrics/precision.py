"""True float32, or better, for the length of a call."""

from __future__ import annotations

import functools

import torch

from devicesafe import _compat
from devicesafe._compat import tf32

FLOORS = {"float32": torch.float32, "float64": torch.float64, "keep": None}
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def widened(dtype: torch.dtype, floor: torch.dtype | None) -> torch.dtype:
    """`dtype`, raised to `floor` if it is a narrower floating one."""
    if floor is None or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    least = _COMPLEX[floor] if dtype.is_complex else floor
    return least if dtype.itemsize < least.itemsize else dtype


_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# The same as tables, for each floor, of the dtypes that change.
WIDER = {floor: {d: widened(d, floor) for d in _DTYPES if widened(d, floor) is not d} for floor in FLOORS.values()}


def name(dtype: torch.dtype | None) -> str:
    return str(dtype).removeprefix("torch.")


def may_convolve(metric: object) -> bool:
    """False for the families of torchmetrics that are known to run no convolution and no recurrent layer."""
    families = ("torchmetrics.classification.", "torchmetrics.regression.", "torchmetrics.aggregation")
    return not type(metric).__module__.startswith(families)


def hold(device_type: str, convolutions: bool = True) -> tuple[tf32.Undo, str | None]:
    """Switch off what would lower the precision. Returns the steps that undo it, and what was held off.

    cuDNN's TF32 is held without a word: it is on by default, and matters only if the metric convolves.
    """
    undo: tf32.Undo = []
    held = None
    if convolutions and tf32.conv_mode(device_type):
        undo += tf32.hold_conv(device_type)
    if mode := tf32.matmul_mode(device_type):
        undo += tf32.hold_matmul()
        held = f"{mode.upper()} matmuls"
    default = torch.get_default_dtype()
    if default.itemsize < 4:  # never raised to float64, under which some metrics fail
        torch.set_default_dtype(torch.float32)
        undo.append(functools.partial(torch.set_default_dtype, default))
        held = f"the default dtype {name(default)}"
    if _compat.autocast_is_on():
        off = _compat.no_autocast()
        off.__enter__()
        undo.append(functools.partial(off.__exit__, None, None, None))
        held = "autocast"
    return undo, held
