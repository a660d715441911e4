"""Metrics of one class with the same settings, which run the same ops. What was checked of one holds for the others."""

from __future__ import annotations

import dataclasses
from collections.abc import Hashable

from torch import Tensor

from devicesafe._core import trees
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric
from devicesafe._core.context import RunContext
from devicesafe._core.metrics.subclasses import stock_class
from devicesafe._core.sampling import SeenSignatures

MAX_KINDS = 256  # of one run
FEW = 8  # metrics of one kind; more are likely to be made in each step


@dataclasses.dataclass
class Kin:
    seen: dict[tuple[str, str], SeenSignatures] = dataclasses.field(default_factory=dict)  # by phase and device type
    members: int = 0

    @property
    def are_many(self) -> bool:
        return self.members > FEW


def join(metric: Metric, context: RunContext) -> Kin | None:
    """Count the metric among its kind in this run. Return None if its settings cannot be told."""
    kind = _kind_of(metric)
    if kind is None or (kind not in context.metric_kinds and len(context.metric_kinds) >= MAX_KINDS):
        return None
    kin: Kin = context.metric_kinds.setdefault(kind, Kin())
    kin.members += 1
    return kin


def _kind_of(metric: Metric) -> Hashable | None:
    skipped, settings = tm_compat.base_attributes(), list[Hashable]()
    for name, value in (*vars(metric).items(), *tm_compat.buffers(metric).items()):
        if name in skipped or name == "_devicesafe":
            continue
        if name in tm_compat.defaults(metric):
            value = tm_compat.defaults(metric)[name]
        if isinstance(value, Tensor):
            settings.append((name, value.shape, value.dtype))
        elif type(value) in trees.ATOMS:
            settings.append((name, value))
        elif type(value) in (list, tuple) and all(type(item) in trees.ATOMS for item in value):
            settings.append((name, *value))
        else:
            return None
    cls: Hashable = stock_class(metric)
    return None if tm_compat.children(metric) else (cls, *settings)
