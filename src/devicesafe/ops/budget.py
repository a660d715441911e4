"""The share of wall time that checks may take."""

from __future__ import annotations

import time

HEAD_START = 10.0  # seconds, so that the first checks need not wait until they have been earned


class Budget:
    def __init__(self, share: float) -> None:
        self.share = share
        self.started = time.perf_counter()
        self.spent = 0.0

    def left(self) -> float:
        """Seconds that may be spent now."""
        return HEAD_START + self.share * (time.perf_counter() - self.started) - self.spent
