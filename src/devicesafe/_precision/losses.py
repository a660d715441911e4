"""Finding the first training batch whose loss is not finite, without waiting for a device at each step."""

from __future__ import annotations

import math

import torch
from torch import Tensor

MAX_KEPT = 256  # losses, after which they are reduced on their device to one number


class Losses:
    def __init__(self) -> None:
        self.first_bad_batch: int | None = None  # as far as the losses have been read
        self._kept: list[tuple[int, Tensor]] = []
        self._earlier: Tensor | None = None  # the first bad batch among those that are no longer kept, or infinity

    def add(self, batch: int, loss: Tensor) -> None:
        if self.first_bad_batch is not None:
            return
        if loss.is_cpu:  # reading it waits for nothing
            self.first_bad_batch = None if math.isfinite(loss.detach()) else batch
            return
        if len(self._kept) >= MAX_KEPT or (self._kept and self._kept[-1][0] + 1 != batch):
            self._reduce()
        self._kept.append((batch, loss.detach().clone()))  # the step's own tensor may be written to again

    def _reduce(self) -> None:
        """Reduce the kept losses, which are those of consecutive batches."""
        kept, self._kept = self._kept, []
        values = torch.stack([loss.reshape(()) for _, loss in kept])
        batches = torch.arange(kept[0][0], kept[-1][0] + 1, dtype=torch.float32, device=values.device)
        first = batches.masked_fill(values.isfinite(), math.inf).min()
        self._earlier = first if self._earlier is None else torch.minimum(self._earlier, first)

    def read(self) -> None:
        """Bring `first_bad_batch` up to date. That waits for the device."""
        if self._kept:
            self._reduce()
        earlier, self._earlier = self._earlier, None
        if self.first_bad_batch is None and earlier is not None and math.isfinite(first := float(earlier)):
            self.first_bad_batch = int(first)
