"""The share of wall time that checks may take."""

from __future__ import annotations

import time

HEAD_START = 6.0  # seconds advanced to the first checks; the default share pays them back in five minutes


class Budget:
    def __init__(self, share: float) -> None:
        self.share = share
        self.started = time.perf_counter()
        self.spent = 0.0

    def left(self) -> float:
        """Seconds that may be spent now."""
        return max(HEAD_START - self.spent, self.earned())

    def earned(self) -> float:
        """The same, without the head start."""
        return self.share * (time.perf_counter() - self.started) - self.spent
