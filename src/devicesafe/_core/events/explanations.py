"""What each event's code means, and what to do: for the summary, reports, `devicesafe explain` and the manual."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Sequence
from pathlib import Path

from devicesafe._core import toml
from devicesafe._core.events.event import Code, Kind


@dataclasses.dataclass(frozen=True)
class Explanation:
    """An `unchecked` event `is_caveat` if it leaves out work that a stage's coverage does not count.

    With `shows_message`, a summary repeats the event's own message, which has the figures.
    """

    code: str
    kind: Kind
    title: str
    meaning: str
    action: str
    is_caveat: bool = False
    shows_message: bool = False
    action_in_first_step: str | None = None

    def action_after(self, steps: Sequence[int | None]) -> str:
        """Say what to do about events that first came in these steps."""
        return (self.action_in_first_step if set(steps) == {1} else None) or self.action


@functools.cache
def by_code() -> dict[str, Explanation]:
    path = Path(__file__).with_name("explanations.toml")
    texts = toml.parse(path.read_text(encoding="utf-8"), path)
    return {code.text: Explanation(code.text, code.kind, **texts[code.text]) for code in Code if code.text in texts}


def of(code: str) -> Explanation | None:
    """Return None for the code of a later release, and for an event of log format 1, which has none."""
    return by_code().get(code)


def is_unresolved(kind: str, code: str) -> bool:
    """Return whether the event says that a result may be wrong, and not that something was worked around."""
    return kind in ("fault", "precision") and code != Code.FLOAT64_NARROWED.text


def is_caveat(code: str) -> bool:
    explanation = of(code)
    return explanation is not None and explanation.is_caveat
