"""Global settings, changed for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    saved = torch.get_default_dtype()
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(saved)


@contextlib.contextmanager
def kept_random_streams(device: torch.device) -> Iterator[None]:
    """Put the CPU's and the device's random streams back afterwards."""
    module = getattr(torch, device.type) if device.type in ("cuda", "mps", "xpu") else None
    which = () if device.type == "mps" else (device,)
    saved = torch.get_rng_state(), module and module.get_rng_state(*which)
    try:
        yield
    finally:
        torch.set_rng_state(saved[0])
        if module:
            module.set_rng_state(saved[1], *which)
