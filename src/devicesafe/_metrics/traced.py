"""A wrapped metric in a graph that may not be broken (`fullgraph=True`): precision and placement, and no watching."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from devicesafe import _compat
from devicesafe._compat.metrics import Metric
from devicesafe._events import Event, record


@_compat.constant_when_traced
def must_be_traced() -> bool:
    """Runs once, when Dynamo meets a wrapped metric. Elsewhere the graph is broken and the metric runs eagerly."""
    if not _compat.tracing_one_graph():
        return False
    message = (
        "A metric is called inside a graph compiled with fullgraph=True. It gets float32 inputs and no autocast, but "
        "its ops are not checked, and cannot fall back. Call it outside the compiled function, or drop fullgraph."
    )
    record(Event("unchecked", "compiled metrics", None, None, "any", message))
    return True


def call(metric: Metric, method: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    guard: Any = metric._devicesafe
    floor = guard.input_floor
    device = torch.device("cpu") if metric.device.type in guard.parked else metric.device

    def place(value: Any) -> Any:
        if not isinstance(value, Tensor):
            return value
        value = value.to(device)
        return value.to(floor) if floor and value.is_floating_point() and value.dtype != torch.float64 else value

    args, kwargs = [place(value) for value in args], {name: place(value) for name, value in kwargs.items()}
    if floor is None:
        return method(*args, **kwargs)
    with torch.autocast(device.type, enabled=False):
        return method(*args, **kwargs)
