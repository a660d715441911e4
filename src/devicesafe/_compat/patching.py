"""Replacing an attribute for a while."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

_MISSING = object()


@contextlib.contextmanager
def patched(owner: Any, name: str, value: Any) -> Iterator[None]:
    """Set an attribute of an instance, class or module. Afterwards its `__dict__` is as it was."""
    saved = vars(owner).get(name, _MISSING)
    setattr(owner, name, value)
    try:
        yield
    finally:
        if saved is not _MISSING:
            setattr(owner, name, saved)
        elif name in vars(owner):
            delattr(owner, name)
