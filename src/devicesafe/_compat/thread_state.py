"""Keeping a dispatch mode on between two hooks, across code that saves and restores the thread's dispatch state."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from types import FrameType

import torch

from devicesafe import _patches
from devicesafe._compat import dynamo


@contextlib.contextmanager
def around_inference_mode_switches(around: Callable[[], AbstractContextManager[None]]) -> Iterator[None]:
    """Enter `around` whenever an inference mode block begins or ends.

    Such a block puts back the dispatch keys that it found. If a mode had been left inside it, the next op would fail
    an assertion; if one had been entered, it would see nothing more.
    """

    def wrapper(original: Callable[..., object]) -> Callable[..., object]:
        def switch(*args: object, **kwargs: object) -> object:
            if dynamo.is_compiling():
                return original(*args, **kwargs)
            with around():
                return original(*args, **kwargs)

        return switch

    with (
        _patches.wrapped(torch.inference_mode, "__enter__", wrapper),
        _patches.wrapped(torch.inference_mode, "__exit__", wrapper),
    ):
        yield


def call_soon(attempt: Callable[[FrameType], bool]) -> None:
    """Call `attempt` at this thread's function calls until it returns True, unless a profiler is running."""

    def on_event(frame: FrameType, event: str, argument: object) -> None:
        if attempt(frame):
            sys.setprofile(None)

    if sys.getprofile() is None:
        sys.setprofile(on_event)
