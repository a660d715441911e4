"""Right metrics on any device and at any precision.

The callbacks are `devicesafe.lightning.DeviceSafe` and `devicesafe.composer.DeviceSafe`. Importing changes nothing.
"""

from __future__ import annotations

import importlib
from typing import Any

from devicesafe._config import Config
from devicesafe._errors import DeviceSafeError, DeviceSafeWarning
from devicesafe._events import Event, events
from devicesafe._placement import colocate
from devicesafe.metrics import wrap

__version__ = "0.1.0"
__all__ = ["Config", "DeviceSafeError", "DeviceSafeWarning", "Event", "colocate", "events", "wrap"]


def __getattr__(name: str) -> Any:
    if name in ("composer", "lightning", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
