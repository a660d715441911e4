"""Making sure that a script under `devicesafe run` ends with a summary, in its first process or in another.

In the first process `sitecustomize` names a file, and removes it at the end. Another that shows a summary makes it.
"""

from __future__ import annotations

import contextlib
import os
from pathlib import Path

# `sitecustomize` reads these too.
PID_VARIABLE = "_DEVICESAFE_FIRST_PID"  # set by `devicesafe run`, whose place the script takes
_FILE_VARIABLE = "_DEVICESAFE_SUMMARY"

_summarised: set[str | None] = set()  # the errors that ended this process's stages, with None for no error


def is_this_one() -> bool:
    return os.environ.get(PID_VARIABLE) == str(os.getpid())


def note_summary(error: str | None) -> None:
    _summarised.add(error)
    if _FILE_VARIABLE in os.environ and not is_this_one():
        with contextlib.suppress(OSError):
            Path(os.environ[_FILE_VARIABLE]).touch()


def owes_a_summary(error: str | None) -> bool:
    """Return whether no process has shown one, or none has told of the error that is ending this, the first."""
    if not is_this_one():
        return False
    if error is not None:
        return error not in _summarised
    return not _summarised and not os.path.exists(os.environ.get(_FILE_VARIABLE, ""))
