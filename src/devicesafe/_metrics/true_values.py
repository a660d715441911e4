"""Giving metrics a batch's own values, after a trainer has rounded it to 16 bits for the model."""

from __future__ import annotations

import dataclasses
from collections import Counter

import torch
from torch import Tensor

from devicesafe import _trees
from devicesafe._compat import devices, modes
from devicesafe._dispatch.mode import suspended
from devicesafe._events import Code
from devicesafe._metrics import rounding_effect
from devicesafe._metrics.batch import Request
from devicesafe._placement import fits, move
from devicesafe._text import dtype_name

MEASURED_CALLS = 3  # of each metric, on which the effect of values that could not be restored is measured
_HALVES = (torch.float16, torch.bfloat16)


@dataclasses.dataclass
class _Cast:
    original: Tensor
    rounded: Tensor  # which also keeps its address from being used again
    _beside: Tensor | None = None

    def view_like(self, view: Tensor, dtype: torch.dtype) -> Tensor:
        """Return the original's elements that `view`, which shares the rounded tensor's memory, stands for."""
        if self._beside is None or self._beside.dtype != dtype:
            rounded, original = self.rounded, self.original.detach().to(dtype)
            if original.stride() != rounded.stride() or original.storage_offset() or not original.is_contiguous():
                laid_out = torch.empty_strided(rounded.shape, rounded.stride(), dtype=dtype, device=original.device)
                original = laid_out.copy_(original)
            is_cuda = rounded.device.type == "cuda"
            self._beside = original.to(rounded.device, non_blocking=True) if is_cuda else move(original, rounded.device)
        return self._beside.as_strided(view.shape, view.stride(), view.storage_offset())


class TrueValues:
    """The originals of the latest batch's rounded tensors."""

    def __init__(self) -> None:
        self._by_path: dict[str, _Cast] = {}
        self._by_memory: dict[tuple[torch.device, int], _Cast] = {}
        self._calls: Counter[str] = Counter()

    def __bool__(self) -> bool:
        return bool(self._by_path)

    def note_cast(self, before: object, after: object) -> None:
        """Forget the previous batch, and remember this one."""
        self._by_path, self._by_memory = {}, {}
        if after is before or not any(tensor.dtype in _HALVES for tensor in _trees.tensors(after)):
            return
        originals = _trees.named_tensors(before, "")
        for path, rounded in _trees.named_tensors(after, "").items():
            original = originals.get(path, rounded)
            if rounded.dtype in _HALVES and original.is_floating_point() and original.element_size() > 2:
                self._remember(path, original, rounded)

    def note_move(self, batch: object) -> None:
        """Find the rounded tensors again in the batch that the step gets, which may be on another device."""
        for path, moved in _trees.named_tensors(batch, "").items():
            cast = self._by_path.get(path)
            if cast is not None and moved.device != cast.rounded.device and moved.dtype == cast.rounded.dtype:
                self._remember(path, cast.original, moved)

    def _remember(self, path: str, original: Tensor, rounded: Tensor) -> None:
        if _is_plain(rounded) and _is_plain(original) and original.shape == rounded.shape:
            size = rounded.untyped_storage().nbytes()
            if size == rounded.numel() * rounded.element_size():  # so that each of its views has an original
                self._by_path[path] = self._by_memory[rounded.device, devices.address(rounded)] = _Cast(
                    original, rounded
                )

    def restore(self, request: Request) -> Request:
        """Return the call with the originals in place of rounded tensors, and of views of those."""
        runtime = request.runtime
        if runtime.input_floor is None:
            return request

        restored: list[Tensor] = []

        def restore_tensor(tensor: Tensor) -> Tensor:
            if tensor.dtype not in _HALVES or tensor.requires_grad or not _is_plain(tensor):
                return tensor
            cast = self._by_memory.get((tensor.device, devices.address(tensor)))
            if cast is None or cast.rounded.dtype != tensor.dtype:
                return tensor
            floor = runtime.input_floor or torch.float32
            what = (
                f"Gave it the batch's own values, and not those that the trainer rounded to {dtype_name(tensor.dtype)}"
            )
            runtime.say_upcast(what, tensor.device, Code.TRUE_VALUES)
            with suspended(hide_ops=True):
                original = cast.view_like(tensor, floor if fits(floor, tensor.device) else torch.float32)
                # Elements that the step has overwritten keep their new values.
                restored.append(torch.where(original.to(tensor.dtype) == tensor, original, tensor.to(original.dtype)))
            return restored[-1]

        args, kwargs = _trees.map_tensors((request.args, request.kwargs), restore_tensor)
        request = dataclasses.replace(request, args=args, kwargs=kwargs)
        self._calls[runtime.options.path] += 1
        if self._calls[runtime.options.path] <= MEASURED_CALLS:
            rounding_effect.check(request, [(cast.original, cast.rounded) for cast in self._by_path.values()], restored)
        return request


def _is_plain(tensor: Tensor) -> bool:
    is_dense = tensor.layout is torch.strided and not tensor.is_nested and tensor.numel() > 0
    return is_dense and tensor.device.type in devices.WITH_STORAGE and modes.has_data(tensor)
