"""Running work on a device, free of the caller's autocast, modes and repairs."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Callable
from typing import TypeVar

import torch

from devicesafe._compat import devices
from devicesafe._dispatch.mode import suspended
from devicesafe._torch_state import default_dtype, kept_random_streams

T = TypeVar("T")


def run(work: Callable[[], T], device: torch.device, seconds: float) -> T | None:
    """Call `work` in a new thread, and put the random streams back. Return None if it raises, or takes too long."""
    results: list[T] = []

    def target() -> None:
        torch.autograd.set_multithreading_enabled(False)  # the device's backward thread may be our caller
        devices.prepare_side_thread(device.type)
        with contextlib.suppress(Exception), suspended():
            results.append(work())

    thread = threading.Thread(target=target, name="devicesafe", daemon=True)
    with kept_random_streams(device), default_dtype(torch.float32):
        thread.start()
        thread.join(seconds)
    return results[0] if results else None
