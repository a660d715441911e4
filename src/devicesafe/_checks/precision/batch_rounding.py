"""Noticing that true 16-bit precision rounds away what a training batch has to tell the model and its loss."""

from __future__ import annotations

import contextlib
import dataclasses
from typing import Any

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.context import RunContext
from devicesafe._core.dispatch.call import Call
from devicesafe._core.dispatch.mode import OpMode, OpObserver, suspended
from devicesafe._core.events import Code
from devicesafe._core.finiteness import can_be_read
from devicesafe._core.placement import Memory, memory_of
from devicesafe._core.sampling import Sampler
from devicesafe._core.text import dtype_name

LIMIT = 0.1  # of a column's spread; ordinary data loses about 0.002 to bfloat16
_EVERY = 16  # batches, after the first 16
_COLUMNS = 16  # a tensor with more values in a row is sampled as one column


@dataclasses.dataclass
class _Columns:
    """Sums over samples of the columns of one tensor of the batch."""

    origin: Tensor  # the first row, from which the others are measured
    sums: Tensor  # of ones, the values, their squares, and the squares of their rounding errors
    read: set[int] | None = None  # the columns that ops have read; None until a step has been watched for that

    def add(self, exact: Tensor, rounded: Tensor) -> None:
        values = exact - self.origin
        terms = torch.stack([torch.ones_like(exact), values, values**2, (rounded - exact) ** 2])
        self.sums = self.sums + terms.where(exact.isfinite(), 0).sum(1)

    def spoiled(self) -> dict[int, float]:
        """Return the columns that rounding moves too far, each with that distance as a share of its spread."""
        count, total, squares, errors = self.sums
        variance = squares / count - (total / count) ** 2
        shares = (errors / count / variance).where((variance > 0) & (count >= 8), 0).sqrt()
        return {column: share for column, share in enumerate(shares.tolist()) if share > LIMIT}

    def note_read(self, view: Tensor | None) -> None:
        """Note the columns that a view of the tensor covers. None stands for all of them."""
        width = len(self.origin)
        columns = set(range(width))
        if view is not None:
            columns = {int(view.storage_offset()) % width}
            for size, stride in zip(view.shape, view.stride(), strict=True):
                columns = {(column + i * stride) % width for column in columns for i in range(min(size, width))}
        self.read = (self.read or set()) | columns


class _Reads(OpObserver):
    """Notes which columns of the rounded tensors the ops of a step read, here or after a move to the device."""

    def __init__(self, rounded: list[tuple[Tensor, _Columns]]) -> None:
        self._followed: dict[Memory, tuple[Tensor, _Columns]] = {}  # a tensor that is held keeps its address
        for tensor, columns in rounded:
            columns.read = columns.read or set()
            self._follow(tensor, columns)

    def _follow(self, tensor: Tensor, columns: _Columns) -> None:
        if can_be_read(tensor):
            self._followed[memory_of(tensor)] = tensor, columns
        else:
            columns.note_read(None)

    def on_skipped(self, name: str, why: str) -> None:
        for _, columns in self._followed.values():  # what is not seen, such as compiled code, may read anything
            columns.note_read(None)

    def after_op(self, call: Call, result: Any) -> None:
        if call.name.endswith("_like") or call.name.startswith(("aten::new_", "aten::record_stream")):
            return
        for tensor in filter(can_be_read, call.tensors):
            if memory_of(tensor) in self._followed:
                whole, columns = self._followed[memory_of(tensor)]
                if call.name == "aten::_to_copy" and _is_same_layout(tensor, whole) and _is_same_layout(result, whole):
                    self._follow(result, columns)
                else:
                    columns.note_read(tensor if whole.is_contiguous() else None)


def _is_same_layout(first: Tensor, second: Tensor) -> bool:
    return (first.dtype, first.shape, first.stride()) == (second.dtype, second.shape, second.stride())


class BatchRounding:
    """Measures a sample of a stage's batches, for each floating tensor of a batch that is still on the CPU.

    While a spoiled column has not been seen to be read, a few steps are watched for that, from the cast to `end_step`.
    """

    def __init__(self, context: RunContext, precision_plugin: object) -> None:
        self._context, self._plugin = context, precision_plugin
        self._measured = Sampler(_EVERY, least_gap=_EVERY, most_gap=_EVERY)
        self._dtype: torch.dtype | None = None
        self._columns: dict[tuple[int, int], _Columns] = {}  # by the tensor's place in the batch, and its width
        self._watching = contextlib.ExitStack()

    def note(self, before: object, after: object) -> None:
        """Take a training batch as it was before and after the cast."""
        self.end_step()
        if not self._measured.step() or after is before:
            return
        pairs = enumerate(zip(trees.tensors(before)[:16], trees.tensors(after), strict=False))
        with suspended(hide_ops=True):
            rounded = [(new, self._measure(index, old, new)) for index, (old, new) in pairs if _is_rounded(old, new)]
            is_due = any(self._is_due_watching(columns) for _, columns in rounded)
        if is_due and self._context.config.audit != "never" and self._context.can_watch_ops:
            mode = OpMode(None, {"precision": _Reads(rounded)}, self._context.switch_off, sees_into_metrics=True)
            self._watching.enter_context(mode.active())

    def _measure(self, index: int, old: Tensor, new: Tensor) -> _Columns:
        self._dtype = new.dtype
        width = old.shape[1] if old.dim() == 2 and old.shape[1] <= _COLUMNS else 1
        rows = slice(None, None, 1 + old.numel() // 4096)
        exact, rounded = (each.detach().reshape(-1, width)[rows].double() for each in (old, new))
        columns = self._columns.setdefault((index, width), _Columns(exact[0], exact.new_zeros(())))
        columns.add(exact, rounded)
        return columns

    def _is_due_watching(self, columns: _Columns) -> bool:
        if columns.read is None:
            return bool(columns.spoiled())
        return self._measured.steps.bit_count() == 1 and not columns.spoiled().keys() <= columns.read

    def end_step(self) -> None:
        self._watching.close()

    def report(self) -> None:
        self.end_step()
        for (index, _), columns in self._columns.items():
            shares = {
                key: share for key, share in columns.spoiled().items() if columns.read is None or key in columns.read
            }
            if shares:
                worst = max(shares, key=shares.__getitem__)
                near = float((columns.origin + columns.sums[1] / columns.sums[0])[worst])
                message = (
                    f"Tensor {index} of the batch holds values near {near:.5g}, and the cast to "
                    f"{dtype_name(self._dtype)} moves them by {shares[worst]:.0%} of their spread before the "
                    f"model and its loss see them. {self._advice()}"
                )
                self._context.emit(Code.BATCH_ROUNDED, f"batch[{index}]", "cpu", message)

    def _advice(self) -> str:
        is_deepspeed = any(cls.__name__ == "DeepSpeedPrecision" for cls in type(self._plugin).__mro__)
        if getattr(self._plugin, "precision", None) in ("bf16-true", "16-true") and not is_deepspeed:
            return "Use precision='bf16-mixed', or rescale them in the dataset."
        return (
            f"Rescale them in the dataset. Mixed precision is no cure: {type(self._plugin).__name__} still casts them."
        )


def _is_rounded(old: Tensor, new: Tensor) -> bool:
    is_narrowed = old.is_floating_point() and new.element_size() == 2 < old.element_size()
    return is_narrowed and old.is_cpu and old.layout == torch.strided and old.numel() > 0 and old.shape == new.shape
