"""Right metrics on any device and at any precision.

The callbacks are `devicesafe.lightning.DeviceSafe` and `devicesafe.composer.DeviceSafe`. Importing changes nothing.
"""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from devicesafe._config import Config
from devicesafe._errors import DeviceSafeError, DeviceSafeWarning
from devicesafe._events import Event, events
from devicesafe._guard import guard
from devicesafe._placement import colocate
from devicesafe.metrics import wrap

if TYPE_CHECKING:
    from devicesafe.checks.audit import audit
    from devicesafe.checks.compare import compare
    from devicesafe.checks.doctor import doctor
    from devicesafe.checks.report import Finding, Report

__version__ = "0.1.0"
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
    "audit": "checks.audit",
    "compare": "checks.compare",
    "doctor": "checks.doctor",
    "Finding": "checks.report",
    "Report": "checks.report",
}


def __getattr__(name: str) -> Any:
    if name in _LAZY:
        return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
    if name in ("composer", "lightning", "testing"):
        return importlib.import_module(f"{__name__}.{name}")
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
