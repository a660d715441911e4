"""A wrapped metric in a graph that may not be broken (`fullgraph=True`): precision and placement, and no checks."""

from __future__ import annotations

from collections.abc import Sequence

import torch
from torch import Tensor

from devicesafe._compat import dynamo
from devicesafe._compat.torchmetrics import Method, Metric
from devicesafe._events import Code, Event, recording
from devicesafe._metrics.runtime import ATTRIBUTE, MetricRuntime


@dynamo.constant_when_traced
def must_be_traced() -> bool:
    """Run once, when Dynamo meets a wrapped metric. Where the graph may be broken, the metric runs eagerly."""
    if not dynamo.is_tracing_one_graph():
        return False
    message = (
        "A metric is called inside a graph compiled with fullgraph=True. It gets float32 inputs and no autocast, but "
        "its ops are not checked, and cannot fall back. Call it outside the compiled function, or drop fullgraph."
    )
    recording.record(Event.of(Code.COMPILED_METRIC, "compiled metrics", "any", message))
    return True


def call(metric: Metric, method: Method, args: Sequence[object], kwargs: dict[str, object]) -> object:
    runtime: MetricRuntime | None = getattr(metric, ATTRIBUTE, None)
    if runtime is None:
        return method(*args, **kwargs)
    floor, device = runtime.input_floor, runtime.placement.device_of_states(metric.device)

    def place(value: object) -> object:
        if not isinstance(value, Tensor):
            return value
        value = value.to(device)
        return value.to(floor) if floor and value.is_floating_point() and value.dtype != torch.float64 else value

    args, kwargs = [place(value) for value in args], {name: place(value) for name, value in kwargs.items()}
    if floor is None:
        return method(*args, **kwargs)
    with torch.autocast(device.type, enabled=False):
        return method(*args, **kwargs)
