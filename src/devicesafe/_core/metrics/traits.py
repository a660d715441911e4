"""What a metric or a function is like, as far as that decides how it may be called."""

from __future__ import annotations

import dataclasses
import inspect

import torch
from torch import nn

from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric
from devicesafe._core.metrics import chunking, states, widening

# The families of torchmetrics that are known to run no convolution and no recurrent layer.
_NEVER_CONVOLVE = ("torchmetrics.classification.", "torchmetrics.regression.", "torchmetrics.aggregation")

# These hand their rows, in order, to the metrics inside them, which sync for themselves.
PASS_ROWS_ON = frozenset(
    {"ClasswiseWrapper", "MinMaxMetric", "MultioutputWrapper", "MultitaskWrapper", "CompositionalMetric"}
)


@dataclasses.dataclass(frozen=True)
class MetricTraits:
    """What a finished metric is like. It changes only when the metric is inspected again."""

    has_parameters: bool = False
    has_weight_matrices: bool = False
    has_attention: bool = False  # whose fast path a function mode would switch off
    may_convolve: bool = True
    has_stock_forward: bool = False  # which hands its inputs to `update` as they are
    has_stock_update: bool = False  # one of torchmetrics' own
    is_pure: bool = False  # it draws no random numbers, makes no collective, and changes nothing but its states
    may_write_inputs: bool = False
    holds_bound_method: bool = False  # of a network, which is then no part of the metric
    passes_rows_on: bool = False
    split: chunking.Split | None = None  # for an `update` that is additive over rows
    integer_dtype: torch.dtype | None = None  # to which small integers are widened

    @classmethod
    def of(cls, metric: Metric) -> MetricTraits:
        tensors = list(states.network_tensors(metric))
        return cls(
            has_parameters=bool(tensors),
            has_weight_matrices=any(tensor.dim() > 1 for tensor in tensors),
            has_attention=any(isinstance(module, nn.MultiheadAttention) for module in metric.modules()),
            may_convolve=not type(metric).__module__.startswith(_NEVER_CONVOLVE),
            has_stock_forward=getattr(type(metric).forward, "__wrapped__", None) is Metric.forward,
            has_stock_update=tm_compat.has_stock_update(metric),
            is_pure=states.has_pure_update(metric),
            may_write_inputs=not tm_compat.has_stock_update(metric)
            or isinstance(vars(metric).get("nan_strategy"), float),
            holds_bound_method=any(_is_networks_method(value) for value in vars(metric).values() if callable(value)),
            passes_rows_on=tm_compat.is_among(metric, PASS_ROWS_ON),
            split=chunking.split_for(metric),
            integer_dtype=widening.integer_dtype_for(type(metric).update),
        )

    @classmethod
    def of_function(cls, function: object) -> MetricTraits:
        family = str(getattr(function, "__module__", "")).replace(".functional.", ".")
        return cls(
            may_convolve=not family.startswith(_NEVER_CONVOLVE),
            integer_dtype=widening.integer_dtype_for(function),
        )


def _is_networks_method(value: object) -> bool:
    owner = value.__self__ if inspect.ismethod(value) else None
    return isinstance(owner, nn.Module) and not isinstance(owner, Metric)
