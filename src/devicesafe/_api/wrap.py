"""`wrap()`: a metric is right on any device and at any precision."""

from __future__ import annotations

from typing import TypeVar

import torch
from typing_extensions import Unpack

from devicesafe import _config
from devicesafe._config import Config, Options, sources
from devicesafe._errors import InputError
from devicesafe._warnings import warn

T = TypeVar("T")


def wrap(metric: T, config: Config | None = None, **options: Unpack[Options]) -> T:
    """Make a Metric, a MetricCollection, or every metric in a module safe. Works in place, and returns its argument.

    Inputs are brought to the states' device, arithmetic and states are float32 or better, and work goes to the CPU
    where an op is known or shown to be wrong on the device.

    >>> from torchmetrics import MeanMetric
    >>> mean = wrap(MeanMetric()).to(torch.bfloat16)
    >>> for _ in range(600):
    ...     mean.update(torch.tensor(2.5, dtype=torch.bfloat16))
    >>> mean.compute()
    tensor(2.5000)

    Copies stay wrapped, and so does a metric that is sent to a child process. A pickle holds the stock class, so that
    it opens without devicesafe: wrap it again after loading.
    """
    if sources.is_switched_off():
        return metric
    if not isinstance(metric, (torch.nn.Module, list, tuple, dict)):
        found = f"the class {metric.__name__}; make an instance" if isinstance(metric, type) else type(metric).__name__
        raise InputError(f"wrap needs a Metric, a MetricCollection, or a module that holds some, not {found}.")
    from devicesafe._compat.inventory import Feature
    from devicesafe._context import RunContext
    from devicesafe._metrics import discovery, wrapping

    context = RunContext(_config.resolve(config, options))
    if not context.supports(Feature.METRICS):
        warn("devicesafe.wrap protects nothing with this release of torchmetrics. See devicesafe.events().")
        return metric
    context.supports(Feature.METRIC_RULES)
    has_user_options = config is not None or any(value is not None for value in options.values())
    metrics = list(discovery.find({"": metric}))
    if not metrics:
        warn(f"devicesafe.wrap found no torchmetrics Metric in this {type(metric).__name__}, so it protects nothing.")
    for each in metrics:
        wrapping.protect(each.metric, each.path, context, has_user_options=has_user_options)
    return metric
