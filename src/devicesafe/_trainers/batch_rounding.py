"""Noticing that true 16-bit precision rounds away what a training batch has to tell the model and its loss."""

from __future__ import annotations

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._context import RunContext
from devicesafe._events import Code
from devicesafe._text import dtype_name

LIMIT = 0.1  # of a column's spread; ordinary data loses about 0.002 to bfloat16
_EVERY = 16  # batches, after the first 16
_COLUMNS = 16  # a tensor with more values in a row is sampled as one column


class BatchRounding:
    """Sums over a sample of a stage's batches, for each floating tensor of a batch that is still on the CPU."""

    def __init__(self) -> None:
        self.batches = 0
        self.dtype: torch.dtype | None = None
        self.sums: dict[tuple[int, int], tuple[Tensor, Tensor]] = {}

    def note(self, before: object, after: object) -> None:
        self.batches += 1
        if after is before or (self.batches > _EVERY and self.batches % _EVERY):
            return
        for index, (old, new) in enumerate(zip(_trees.tensors(before)[:16], _trees.tensors(after), strict=False)):
            is_narrowed = old.is_floating_point() and new.element_size() == 2 < old.element_size()
            if is_narrowed and old.is_cpu and old.layout == torch.strided and old.numel() and old.shape == new.shape:
                self.dtype = new.dtype
                columns = old.shape[1] if old.dim() == 2 and old.shape[1] <= _COLUMNS else 1
                rows = slice(None, None, 1 + old.numel() // 4096)
                exact, rounded = (t.detach().reshape(-1, columns)[rows].double() for t in (old, new))
                origin, sums = self.sums.get((index, columns), (exact[0], torch.zeros((), dtype=torch.float64)))
                terms = torch.stack(
                    [torch.ones_like(exact), exact - origin, (exact - origin) ** 2, (rounded - exact) ** 2]
                )
                self.sums[index, columns] = origin, sums + terms.where(exact.isfinite(), 0).sum(1)

    def report(self, context: RunContext) -> None:
        for (index, _), (origin, (count, total, squares, errors)) in self.sums.items():
            variance = squares / count - (total / count) ** 2
            share = (errors / count / variance).where((variance > 0) & (count >= 8), 0).sqrt()
            if share.max() > LIMIT:
                near = float((origin + total / count)[share.argmax()])
                message = (
                    f"Tensor {index} of the batch holds values near {near:.5g}, and the cast to "
                    f"{dtype_name(self.dtype)} moves them by {float(share.max()):.0%} of their spread before the "
                    "model and its loss see them. Use precision='bf16-mixed', or rescale them."
                )
                context.emit(Code.BATCH_ROUNDED, f"batch[{index}]", "cpu", message)
