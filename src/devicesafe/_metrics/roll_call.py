"""Learning who has come to a metric's sync, with no collective that a rank without devicesafe would not make.

torchmetrics begins each sync with a barrier. A wrapped rank signs in at the ranks' store, and then makes that barrier.
After it, the count in the store tells every wrapped rank the same thing.
"""

from __future__ import annotations

import contextlib
import threading
import zlib
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager

import torch.distributed as dist

from devicesafe import _patches
from devicesafe._compat import distributed
from devicesafe._errors import DeviceSafeError
from devicesafe._metrics.runtime import MetricRuntime
from devicesafe._warnings import warn

PATIENCE = 10.0  # seconds at the barrier, after which a rank that has answered from its cache is named

Group = dist.ProcessGroup | None


@contextlib.contextmanager
def wrapped_ranks(runtime: MetricRuntime, group: Group) -> Iterator[int]:
    """Wait for the group, and yield how many of its ranks have this metric wrapped.

    Raise DeviceSafeError if a rank is known to have skipped this sync.
    """
    runtime.withdraw_cache_note()
    store, ranks = distributed.shared_store(), dist.get_process_group_ranks(group or dist.group.WORLD)
    key = f"devicesafe/syncing/{zlib.crc32(str(ranks).encode())}"
    store.add(key, 1)
    try:
        _barrier(runtime, group)
        present = store.add(key, 0)
        if present < len(ranks) and was_skipped(runtime):
            raise DeviceSafeError(skipped_message(runtime.options.path))
        yield present
    finally:
        if not runtime.calls.in_forward:
            runtime.calls.syncs += 1
        with contextlib.suppress(RuntimeError):  # the store's rank may be gone
            store.add(key, -1)


def _barrier(runtime: MetricRuntime, group: Group) -> None:
    timer = threading.Timer(PATIENCE, _warn_if_skipped, [runtime])
    timer.daemon = True
    if runtime.calls.syncs and not runtime.calls.in_forward:  # else no rank has a cached value
        timer.start()
    try:
        dist.barrier(group=group)
    except RuntimeError as error:
        if was_skipped(runtime):
            raise DeviceSafeError(skipped_message(runtime.options.path)) from error
        raise
    finally:
        timer.cancel()


def barrier_already_made() -> AbstractContextManager[None]:
    """Have this thread's next `torch.distributed.barrier` return at once: the roll call has made it."""
    waiting = {threading.get_ident()}

    def wrapper(barrier: Callable[..., object]) -> Callable[..., object]:
        def skip_once(*args: object, **kwargs: object) -> object:
            if threading.get_ident() not in waiting:
                return barrier(*args, **kwargs)
            waiting.clear()
            return None

        return skip_once

    return _patches.wrapped(dist, "barrier", wrapper)


# ---- ranks that answer from their cache ----------------------------------------------------------------------------


def _cache_key(runtime: MetricRuntime) -> str:
    return f"devicesafe/cached/{runtime.options.path}/{runtime.calls.syncs}"


def note_cached_value(runtime: MetricRuntime) -> None:
    """Leave word that this rank's `compute` made no sync. That is fine, unless another rank's makes one."""
    if runtime.cache_note is None and runtime.calls.syncs and distributed.is_distributed():
        with contextlib.suppress(RuntimeError):
            distributed.shared_store().add(_cache_key(runtime), 1)
            runtime.cache_note = _cache_key(runtime)


def was_skipped(runtime: MetricRuntime) -> bool:
    """Return whether another rank has answered this `compute` from its cache, and has had no update since."""
    try:
        return runtime.calls.syncs > 0 and distributed.shared_store().add(_cache_key(runtime), 0) > 0
    except RuntimeError:
        return False


def skipped_message(path: str) -> str:
    return (
        f"{path}: this rank's compute() waits for the others, but one of them has had no update since its last "
        "compute(), and returned its cached value without a sync. Call reset() on every rank, or make the metric with "
        "compute_with_cache=False."
    )


def _warn_if_skipped(runtime: MetricRuntime) -> None:
    if was_skipped(runtime):
        warn(f"devicesafe: {skipped_message(runtime.options.path)}", on_any_rank=True)
