"""Tensors on one device, metrics in float32, and a logged fallback to the CPU, for PyTorch's trainers.

The callbacks are the `DeviceSafe` of `devicesafe.lightning`, `devicesafe.composer` and `devicesafe.transformers`.
Importing changes nothing, and each name is imported when it is first used.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from devicesafe._version import __version__ as __version__

if TYPE_CHECKING:
    from devicesafe._api import audit, guard, wrap
    from devicesafe._core.configuration import Config
    from devicesafe._core.errors import DeviceSafeError, DeviceSafeWarning
    from devicesafe._core.events import Event
    from devicesafe._core.events.recording import events
    from devicesafe._core.placement import colocate
    from devicesafe._core.reports.data import Finding
    from devicesafe._core.reports.report import Report
    from devicesafe._tools.compare.api import compare
    from devicesafe._tools.doctor import doctor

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
_MODULES = {
    "Config": "_core.configuration",
    "DeviceSafeError": "_core.errors",
    "DeviceSafeWarning": "_core.errors",
    "Event": "_core.events",
    "Finding": "_core.reports.data",
    "Report": "_core.reports.report",
    "audit": "_api",
    "colocate": "_core.placement",
    "compare": "_tools.compare.api",
    "doctor": "_tools.doctor",
    "events": "_core.events.recording",
    "guard": "_api",
    "wrap": "_api",
}
_SUBMODULES = ("composer", "lightning", "testing", "transformers")


def __dir__() -> list[str]:
    return [*__all__, "__version__"]


def __getattr__(name: str) -> Any:
    if name in _MODULES:
        globals()[name] = getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)
        return globals()[name]
    if name in _SUBMODULES:
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
