"""Right metrics on any device and at any precision.

The callbacks are the `DeviceSafe` of `devicesafe.lightning`, `devicesafe.composer` and `devicesafe.transformers`.
Importing changes nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from devicesafe._api.guard import guard
from devicesafe._api.wrap import wrap
from devicesafe._config import Config
from devicesafe._errors import DeviceSafeError, DeviceSafeWarning
from devicesafe._events import Event
from devicesafe._events.recording import events
from devicesafe._placement import colocate
from devicesafe._version import __version__ as __version__

if TYPE_CHECKING:
    from devicesafe._api.audit import audit
    from devicesafe._api.compare import compare
    from devicesafe._api.doctor import doctor
    from devicesafe._reports.data import Finding
    from devicesafe._reports.report import Report

__all__ = [
    "Config",
    "DeviceSafeError",
    "DeviceSafeWarning",
    "Event",
    "Finding",
    "Report",
    "audit",
    "colocate",
    "compare",
    "doctor",
    "events",
    "guard",
    "wrap",
]
_LAZY = {
    "audit": "_api.audit",
    "compare": "_api.compare",
    "doctor": "_api.doctor",
    "Finding": "_reports.data",
    "Report": "_reports.report",
}
_SUBMODULES = ("composer", "lightning", "testing", "transformers")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
