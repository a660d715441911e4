"""What the checks of 16-bit steps share."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from devicesafe._compat import devices, modes
from devicesafe._events import Code

HALVES = (torch.float16, torch.bfloat16)


class Finding(NamedTuple):
    code: Code
    subject: str
    message: str
    op: str | None = None


Say = Callable[[Finding], None]
Memory = tuple[torch.device, int]


def can_be_read(tensor: object) -> bool:
    """Return whether this is an ordinary floating tensor with values, on a device that holds them now."""
    if not isinstance(tensor, Tensor) or type(tensor) not in (Tensor, torch.nn.Parameter):
        return False
    if tensor.dtype not in (*HALVES, torch.float32, torch.float64) or tensor.layout is not torch.strided:
        return False
    is_stored = tensor.device.type in devices.WITH_STORAGE and not tensor.is_nested
    return is_stored and tensor.numel() > 0 and modes.has_data(tensor)


def memory_of(tensor: Tensor) -> Memory:
    """Return what a tensor and its views have in common."""
    return tensor.device, devices.address(tensor)
