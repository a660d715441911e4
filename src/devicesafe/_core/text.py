"""The phrases that messages share."""

from __future__ import annotations

import difflib
import re
from collections.abc import Iterable, Sequence

_UNPRINTABLE = re.compile(r"[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff]")


def escape_controls(text: object) -> str:
    """Spell out control characters, so that a user's name cannot drive a terminal or forge a log line."""
    return _UNPRINTABLE.sub(lambda match: ascii(match.group())[1:-1], str(text))


def suggest(word: object, choices: Iterable[str]) -> str:
    """Return a sentence that names the nearest choice, with a leading space, or "" if none is near."""
    near = difflib.get_close_matches(str(word), list(choices), n=1)
    return f" Did you mean {near[0]!r}?" if near else ""


def counted(number: int, noun: str) -> str:
    return f"{number} {noun}" if number == 1 else f"{number:,} {noun}s"


def first_few(names: Sequence[str], most: int) -> str:
    """Join up to `most` names, and count the rest."""
    if len(names) <= most:
        return ", ".join(names)
    return f"{', '.join(names[:most])}, and {len(names) - most} more"


def joined(names: Sequence[str]) -> str:
    """Join names with commas, and the last with "and"."""
    return f"{', '.join(names[:-1])} and {names[-1]}" if len(names) > 1 else "".join(names)


def brief(error: BaseException) -> str:
    """Return an exception's type and first line, for use inside a message."""
    lines = str(error).strip().splitlines()
    return f"{type(error).__name__}: {lines[0][:160].rstrip('. ')}" if lines else type(error).__name__


def dtype_name(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")


def percent(share: float) -> str:
    """Write a share as a percentage with about two digits, however small or large it is."""
    if share >= 100:
        return "over 10,000%"
    if share >= 0.1:
        return f"{share:,.0%}"
    if share < 1e-12:
        return "0%"
    return f"{float(f'{share * 100:.2g}'):.12f}".rstrip("0").rstrip(".") + "%"
