"""Issuing `DeviceSafeWarning`."""

from __future__ import annotations

import warnings

from devicesafe._compat import distributed
from devicesafe._errors import DeviceSafeWarning
from devicesafe._text import escape_controls


def warn(message: str, on_any_rank: bool = False) -> None:
    """Warn on rank 0, without ever raising, even under `-W error`."""
    if distributed.global_rank() != 0 and not on_any_rank:
        return
    try:
        warnings.warn(escape_controls(message), DeviceSafeWarning, stacklevel=2)
    except DeviceSafeWarning as warning:
        warnings.showwarning(warning, DeviceSafeWarning, __file__, 0)
