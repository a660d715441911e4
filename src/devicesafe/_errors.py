"""The library's exceptions and warning, and the phrases that their messages share."""

from __future__ import annotations

import difflib
import re
import warnings
from collections.abc import Iterable

from devicesafe import _compat


class DeviceSafeError(Exception):
    """Base of every error that devicesafe raises."""


class InputError(DeviceSafeError, ValueError):
    """An option, a rule file or a batch that devicesafe cannot use."""


class MissingPackageError(DeviceSafeError, ImportError):
    """An optional package is needed and is not installed."""


class DeviceSafeWarning(UserWarning):
    """A problem with devicesafe's own set-up that does not stop the run."""


_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def plain(text: object) -> str:
    """Spell out control characters, so that a user's name cannot drive a terminal or forge a log line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the nearest choice, with a leading space; empty if none is near."""
    near = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}{'s' * (number != 1)}"


def brief(error: BaseException) -> str:
    """An exception's type and first line, for use inside a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:160].rstrip('. ')}" if lines else type(error).__name__


def warn(message: str, on_any_rank: bool = False) -> None:
    """Warn on rank 0, without ever raising, even under `-W error`."""
    if _compat.global_rank() and not on_any_rank:
        return
    try:
        warnings.warn(plain(message), DeviceSafeWarning, stacklevel=2)
    except DeviceSafeWarning as warning:
        warnings.showwarning(warning, DeviceSafeWarning, __file__, 0)
