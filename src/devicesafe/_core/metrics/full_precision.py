"""Switching off what lowers the precision of a metric's call: autocast, TF32 and a 16-bit default dtype.

torch has one default dtype for the whole process. It is set only while no other thread could make a tensor. Otherwise
a function mode, which belongs to this thread alone, gives float32 wherever the default would have given 16 bits.
"""

from __future__ import annotations

import contextlib
import functools
import sys
import threading
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import arithmetic, original_calls
from devicesafe._core.dispatch import threads
from devicesafe._core.dispatch.mode import FunctionMode
from devicesafe._core.events import Code
from devicesafe._core.metrics import training
from devicesafe._core.metrics.adapter import MetricAdapter
from devicesafe._core.patches import Patch
from devicesafe._core.placement import HALVES
from devicesafe._core.text import dtype_name

Work = Callable[[], object]

_DEFAULT_DTYPE = Patch(
    what="A 16-bit default dtype",
    when="a metric is called, and the process has no other thread",
    why="To have the metric make float32 tensors",
)
# Their threads draw progress bars and write logs, and run none of the user's code.
_WITHOUT_TENSORS = ("tqdm.", "rich.", "tensorboard.")
_OF_LOADERS = ("QueueFeederThread", "(_pin_memory_loop)")  # the ends of the names of threads that only pass batches on
_RANDOM = (torch.rand, torch.randn, torch.normal)  # which must not be called twice
_FROM_DATA = frozenset({"tensor", "as_tensor", "asarray", "arange", "full"})
_CASTS = frozenset({"half", "bfloat16", "type"})
_COMPARISONS = frozenset({"eq", "ne", "lt", "le", "gt", "ge"})


def run(adapter: MetricAdapter, device: torch.device, work: Work, is_quiet: bool = False) -> object:
    """Do the work with all three off. Each is an event, except that `is_quiet` leaves out those for 16 bits."""
    if adapter.min_dtype is None:
        return work()
    if arithmetic.may_use_tf32(device.type, adapter.traits.may_convolve):
        work = functools.partial(_without_tf32, adapter, device, work)
    if (default := torch.get_default_dtype()) in HALVES:  # it is never raised to float64, under which some metrics fail
        if not is_quiet:
            adapter.emit_upcast(f"Switched off the default dtype {dtype_name(default)}", device)
        work = functools.partial(_with_float32_default, work)
    elif adapter.is_16_bit_in_stock and not training.is_main_thread_of_run():  # the trainer may lower it at any moment
        work = functools.partial(_with_float32_default, work)
    if not arithmetic.is_autocast_enabled():
        return work()
    if not is_quiet:
        adapter.emit_upcast("Switched off autocast", device)
    with arithmetic.no_autocast():
        return work()


def _with_float32_default(work: Work) -> object:
    with float32_by_default():
        return work()


def _without_tf32(adapter: MetricAdapter, device: torch.device, work: Work) -> object:
    mode = arithmetic.matmul_mode(device.type)
    if not is_only_thread() and not (training.is_main_thread_of_run() and threads.is_only_computing_thread()):
        if mode:
            message = (
                f"Its matmuls may round to {mode.upper()}: another thread is at work, whose own arithmetic would "
                "change with that switch. Use metric_dtype='float64', or call it while no other thread uses torch."
            )
            adapter.emit(Code.PRECISION_NOT_CHECKED, device, message)
        return work()
    if mode:
        adapter.emit_upcast(f"Switched off {mode.upper()} matmuls", device)
    # cuDNN's TF32 is held without a word: it is on by default, and matters only if the metric convolves.
    convolutions = arithmetic.exact_conv(device.type) if adapter.traits.may_convolve else contextlib.nullcontext()
    with arithmetic.exact_matmul(device.type), convolutions:
        return work()


def is_only_thread() -> bool:
    """Return whether no other thread of this process can be using torch."""
    others = (each for each in threading.enumerate() if each is not threading.current_thread())
    return all(type(each).__module__.startswith(_WITHOUT_TENSORS) or each.name.endswith(_OF_LOADERS) for each in others)


def float32_by_default() -> AbstractContextManager[object]:
    """Return a block in which this thread gets float32 where a 16-bit default dtype would apply."""
    if not is_only_thread():
        return _Float32Mode()
    if torch.get_default_dtype() in HALVES:  # float64 is never lowered
        return _DEFAULT_DTYPE.shared("float32 as the default dtype", _set_to_float32)
    return contextlib.nullcontext()


def _set_to_float32() -> Callable[[], None]:
    undo = functools.partial(torch.set_default_dtype, torch.get_default_dtype())
    torch.set_default_dtype(torch.float32)
    return undo


class _Float32Mode(FunctionMode):
    """A 16-bit result of a call that has no floating tensor and names no dtype comes from the default dtype."""

    def __torch_function__(self, func: Callable[..., Any], types: object, args: Any = (), kwargs: Any = None) -> object:
        func, kwargs = original_calls.restore(func, kwargs, sys._getframe(1))
        name = getattr(func, "__name__", "").strip("_")
        if func in _RANDOM and kwargs.get("dtype") is None and not trees.tensors((args, kwargs)):
            return func(*args, **{**kwargs, "dtype": torch.float32})
        if (
            name in _COMPARISONS
            and len(args) == 2
            and type(args[1]) is float
            and not func.__name__.endswith(f"{name}_")
        ):
            return func(_as_floating(args[0]), args[1], **kwargs)  # torch compares them in the default dtype
        try:
            result = func(*args, **kwargs)
        except RuntimeError:  # `torch.Tensor([...])` passes no mode, and some ops refuse its 16 bits beside float32
            dtypes = {tensor.dtype for tensor in trees.tensors((args, kwargs))}
            if not dtypes >= {torch.float32, torch.get_default_dtype()} or func.__name__ == f"{name}_":
                raise
            args, kwargs = trees.map_tensors(
                (args, kwargs), lambda each: each.float() if each.dtype in HALVES else each
            )
            return func(*args, **kwargs)
        if type(result) is not Tensor or result.dtype not in HALVES or name in _CASTS:
            return result
        if any(isinstance(value, torch.dtype) for value in (*args, *kwargs.values())):
            return result
        tensors = trees.tensors((args, kwargs))
        if any(tensor.is_floating_point() for tensor in tensors) or not _is_torchs(func):
            return result
        if not tensors or name in _FROM_DATA:
            return func(*args, **{**kwargs, "dtype": torch.float32})
        if name == "where":  # its condition stays as it is
            return func(
                *_numbers_as_tensors(args), **dict(zip(kwargs, _numbers_as_tensors(kwargs.values()), strict=True))
            )
        args, kwargs = trees.map_tensors((args, kwargs), _as_floating)
        return func(*args, **kwargs)


def _is_torchs(func: object) -> bool:
    """Return False for a custom op, which may well make 16-bit values from integers."""
    return not str(getattr(func, "__module__", "")).startswith("torch._ops")


def _as_floating(tensor: Tensor) -> Tensor:
    return tensor if tensor.is_floating_point() or tensor.is_complex() else tensor.float()


def _numbers_as_tensors(values: Any) -> list[object]:
    return [torch.tensor(value, dtype=torch.float32) if type(value) is float else value for value in values]
