"""The entry point by which `DEVICESAFE=1` adds the callback to every Lightning Trainer."""

from __future__ import annotations

from typing import Any

from devicesafe import _config


def lightning_callbacks() -> list[Any]:
    if not _config.switch():
        return []
    from devicesafe.lightning import DeviceSafe

    callback = DeviceSafe()
    callback.automatic = True
    return [callback]
