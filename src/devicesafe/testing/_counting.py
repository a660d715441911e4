"""Counting what crosses between the simulated device and the host."""

from __future__ import annotations

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator

from devicesafe.testing._build import native, require_loaded

_SYNCING = ("nonzero", "masked_select", "bincount", "equal", "_unique2", "unique_dim", "unique_consecutive")


@dataclasses.dataclass
class Counts:
    """What a block has cost in copies and waits.

    `to_host` counts copies from the device, such as `.cpu()` and `.tolist()`, and `items` reads such as `.item()`.
    `implicit_syncs` counts ops for whose result the host must wait. `ops` is by overload, as in `"aten::add.Tensor"`.
    """

    to_host: int = 0
    to_host_bytes: int = 0
    to_device: int = 0
    to_device_bytes: int = 0
    items: int = 0
    implicit_syncs: int = 0
    ops: Counter[str] = dataclasses.field(default_factory=Counter, repr=False)


@contextlib.contextmanager
def counting() -> Iterator[Counts]:
    """Yield a Counts that is filled in on exit. It covers all threads, so backward passes too."""
    require_loaded()
    before = Counter(native.counts())
    result = Counts()
    try:
        yield result
    finally:
        delta = Counter(native.counts()) - before
        for key in ("to_host", "to_host_bytes", "to_device", "to_device_bytes"):
            setattr(result, key, delta.pop(key, 0))
        result.items = delta["aten::_local_scalar_dense"]
        result.implicit_syncs = delta.pop("masked_index", 0) + sum(delta[f"aten::{name}"] for name in _SYNCING)
        result.ops = delta
