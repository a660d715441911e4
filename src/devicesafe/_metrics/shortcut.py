"""The way in to a wrapped method. A call that needs nothing but wider inputs goes no further.

A small metric's update takes 50 microseconds, and each Python call here would add one or two percent. So this is one
flat function; whatever it is unsure of goes to `route.call`, which can deal with every call.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, float32, get_default_dtype

from devicesafe import _compat
from devicesafe._compat import any_autocast, dynamo_may_run, is_compiling
from devicesafe._compat.metrics import COUNTERS, Metric
from devicesafe._compat.tf32 import conv_mode, matmul_mode
from devicesafe._dispatch.mode import current
from devicesafe._metrics import precision, route, states, traced
from devicesafe._metrics.chunking import PIECE
from devicesafe._metrics.guard import ATTRIBUTE
from devicesafe._metrics.watching import is_done
from devicesafe._placement import CPU
from devicesafe._trees import ATOMS

_NARROW = precision.WIDER[float32]
_WIDENED = {dtype: f"Widened its inputs from {precision.name(dtype)}" for dtype in (torch.float16, torch.bfloat16)}


def enter(metric: Metric, phase: str, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if is_compiling():
        if traced.must_be_traced():
            return traced.call(metric, method, args, kwargs)
        return _compat.break_graph_and_call(enter, metric, phase, method, args, kwargs)
    attributes = metric.__dict__
    guard = attributes.get(ATTRIBUTE)
    if guard is None:
        return method(*args, **kwargs)
    if dynamo_may_run():
        return _compat.uncompiled_caller()(route.call, guard, metric, phase, method, args, kwargs)

    home = attributes["_device"]
    kind = "cpu" if home == CPU else home.type
    is_plain = (
        guard.floor is float32
        and not (guard.prepare or guard.has_parts or guard.results_to_cpu or guard.originals.kept or current.watch)
        and get_default_dtype() is float32
        and not (any_autocast() or matmul_mode(kind) or (guard.may_convolve and conv_mode(kind)))
    )
    if is_plain and (kind != "cpu" or guard.watches_cpu):
        inputs = states.values(metric) if phase == "compute" else (*args, *kwargs.values())
        is_at_home = kind in route.COMPLETE and not (guard.parked or guard.compute_on_cpu)
        is_plain = is_at_home and is_done(guard, phase, kind, inputs)
    narrow = None
    if is_plain:
        for name in attributes["_defaults"]:
            state = attributes.get(name)
            if type(state) is not Tensor:
                is_plain = is_plain and type(state) is list and phase != "compute"
            elif state.dtype in _NARROW or state.device != home or state.is_inference():
                is_plain = is_plain and states.is_settled(metric, home, float32, lists=False)
        for value in (*args, *kwargs.values()) if kwargs else args:
            if type(value) is not Tensor:
                is_plain = is_plain and type(value) in ATOMS
            elif value.device != home:
                is_plain = False
            elif value.dtype in _NARROW:
                narrow = value.dtype
                is_plain = is_plain and not kwargs and narrow in _WIDENED and value.numel() <= PIECE
    if not is_plain:
        return route.call(guard, metric, phase, method, args, kwargs)

    given = args
    if narrow is not None:
        guard.upcast(home, _WIDENED[narrow])
        args = [value.float() if type(value) is Tensor and value.dtype in _NARROW else value for value in args]
    was_in_forward, guard.was_used = guard.in_forward, True
    guard.in_forward = was_in_forward or phase == "forward"
    current.aside += 1
    try:
        result = method(*args, **kwargs)
        if guard.limit is not None and phase != "forward":
            route.mind_limits(guard, metric, phase, given, kwargs)
        return result
    finally:
        current.aside -= 1
        guard.in_forward = was_in_forward


def set_attribute(metric: Metric, name: str, value: Any) -> None:
    """`Metric.__setattr__`, without its search among parameters, modules and buffers for a name that is none of them.

    An update sets four or more states and counters, and the time saved on those pays for most of `enter`.
    """
    if not is_compiling() and (type(value) is Tensor or type(value) in ATOMS):
        attributes = metric.__dict__
        if name in attributes and (name in COUNTERS or name in attributes.get("_defaults", ())):
            return object.__setattr__(metric, name, value)
    return Metric.__setattr__(metric, name, value)
