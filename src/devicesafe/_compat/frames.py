"""Finding a trainer from inside one of its callbacks, which are not given it."""

from __future__ import annotations

import sys
from types import FrameType
from typing import Any


def calling_trainer(trainer_class: type, state: object) -> Any:
    """Return the instance on this thread's stack that has this `state`, or None."""
    frame: FrameType | None = sys._getframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_varnames[:1] == ("self",) else None
        if isinstance(owner, trainer_class) and getattr(owner, "state", None) is state:
            return owner
        frame = frame.f_back
    return None
