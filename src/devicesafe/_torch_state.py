"""Torch's global settings, changed for the length of a block."""

from __future__ import annotations

import contextlib
from collections.abc import Callable, Iterator

import torch


@contextlib.contextmanager
def default_dtype(dtype: torch.dtype) -> Iterator[None]:
    saved = torch.get_default_dtype()
    if saved is dtype:  # putting it back could undo what another thread has set meanwhile
        yield
        return
    torch.set_default_dtype(dtype)
    try:
        yield
    finally:
        torch.set_default_dtype(saved)


@contextlib.contextmanager
def kept_random_streams(device: torch.device) -> Iterator[None]:
    """Put the CPU's and the device's random streams back afterwards."""
    restore = random_streams_now(device)
    try:
        yield
    finally:
        restore()


def random_streams_now(device: torch.device) -> Callable[[], None]:
    """Return a function that puts the CPU's and the device's random streams back to where they are now."""
    module = None if device.type == "cpu" else getattr(torch, device.type, None)
    which = () if device.type == "mps" else (device,)
    cpu_state = torch.get_rng_state()
    get_state = getattr(module, "get_rng_state", None)
    device_state = None if get_state is None else get_state(*which)

    def restore() -> None:
        torch.set_rng_state(cpu_state)
        if module is not None and device_state is not None:
            module.set_rng_state(device_state, *which)

    return restore
