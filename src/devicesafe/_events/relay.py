"""Passing warnings to rank 0, which alone prints. They go through the ranks' store, so nobody waits for anybody."""

from __future__ import annotations

import contextlib
import json
from typing import Any

from devicesafe import _compat

_SENT, _READ = "devicesafe/sent", "devicesafe/read"


def send(fields: dict[str, Any]) -> None:
    with contextlib.suppress(Exception):  # rank 0 may be gone; the event is in this rank's own log
        if _compat.is_distributed():
            store = _compat.shared_store()
            store.set(f"{_SENT}/{store.add(_SENT, 1)}", json.dumps(fields))


def receive() -> list[dict[str, Any]]:
    """What has been sent since the last call."""
    found: list[dict[str, Any]] = []
    with contextlib.suppress(Exception):
        if _compat.is_distributed():
            store = _compat.shared_store()
            for number in range(store.add(_READ, 0) + 1, store.add(_SENT, 0) + 1):
                key = f"{_SENT}/{number}"
                if hasattr(store, "check") and not store.check([key]):  # its sender is between its two calls
                    break
                found.append(json.loads(store.get(key)))
                store.add(_READ, 1)
    return found
