"""A function mode that finishes on the CPU what the device refuses, so that the user's code is never run twice."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode

from devicesafe import _compat, _trees
from devicesafe._dispatch import copies
from devicesafe._placement import CPU, NARROWER, fits, move

REFUSALS = (TypeError, RuntimeError)  # NotImplementedError is a RuntimeError


class Tolerant(TorchFunctionMode):
    """Runs a torch function again with CPU tensors if it fails on the device and works there.

    That covers float64, missing kernels, `.numpy()` and mixed devices. It sits above autograd, so its results can
    stay on the CPU. `refused(name, error, needs_float64)` hears of each case, and returns whether to go on.
    `avoid(name, args, kwargs)` sends a function to the CPU without trying it.
    """

    paused = False

    def __init__(
        self, refused: Callable[[str, Exception, bool], bool], avoid: Callable[[str, Any, Any], bool] | None = None
    ) -> None:
        super().__init__()
        self.refused, self.avoid = refused, avoid
        self.on_result: Callable[[Any], None] | None = None

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        if self.paused:
            return func(*args, **kwargs)
        result = self._run(func, args, kwargs)
        if self.on_result is not None and not (args and result is args[0]):  # only what the call made
            self.on_result(result)
        return result

    def _run(self, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
        name = getattr(func, "__name__", str(func))
        if self.avoid and self.avoid(name, args, kwargs):
            return _on_cpu(func, args, kwargs, come_back=True)
        try:
            return func(*args, **kwargs)
        except REFUSALS as error:
            is_collective = str(getattr(func, "__module__", "")).startswith("torch.distributed")
            if isinstance(error, torch.cuda.OutOfMemoryError) or is_collective or not _touches_device(args, kwargs):
                raise
            refusal = error
        try:
            result = _on_cpu(func, args, kwargs)
        except REFUSALS:
            raise refusal from None
        wide = isinstance(refusal, TypeError) and any(t.dtype in NARROWER for t in _trees.tensors((args, result)))
        if not self.refused(name, refusal, wide):
            raise refusal
        return result


def _is_device(value: Any) -> bool:
    if isinstance(value, str):
        return value.partition(":")[0] in ("mps", "cuda", "xpu")
    return isinstance(value, torch.device) and value.type != "cpu"


def _touches_device(args: Any, kwargs: dict[str, Any]) -> bool:
    return any(map(_is_device, (*args, *kwargs.values()))) or not all(t.is_cpu for t in _trees.tensors((args, kwargs)))


def _on_cpu(func: Any, args: Any, kwargs: dict[str, Any], come_back: bool = False) -> Any:
    twins: list[tuple[Tensor, Tensor]] = []

    def to_host(tensor: Tensor) -> Tensor:
        if tensor.is_cpu:
            return tensor
        twins.append((tensor, _compat.with_version(move, tensor, CPU)))
        return twins[-1][1]

    args, kwargs = _trees.map_tensors((args, kwargs), to_host)
    args = [CPU if _is_device(value) else value for value in args]
    result = func(*args, **{name: CPU if _is_device(value) else value for name, value in kwargs.items()})
    for tensor, twin in twins:
        if _compat.version_of(twin):
            copies.store(tensor, twin)
            result = tensor if result is twin else result
    if come_back and twins:
        device = twins[0][0].device
        return _trees.map_tensors(result, lambda t: move(t, device) if fits(t.dtype, device) else t)
    return result
