"""Keeping torchmetrics right: discovery, precision, placement and the CPU fallback."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, TypeVar

import torch

from devicesafe import _config
from devicesafe._config import Config, Options
from devicesafe._errors import InputError, warn

if TYPE_CHECKING:
    from typing_extensions import Unpack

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
    if _config.switch() is False:
        return metric
    if not isinstance(metric, (torch.nn.Module, list, tuple, dict)):
        found = f"the class {metric.__name__}; make an instance" if isinstance(metric, type) else type(metric).__name__
        raise InputError(f"wrap needs a Metric, a MetricCollection, or a module that holds some, not {found}.")
    from devicesafe._context import Scope
    from devicesafe._metrics import discovery, wrapping

    scope = Scope(_config.resolve(config, options))
    chosen: dict[str, Any] = {name: value for name, value in options.items() if value is not None}
    found_metrics = discovery.find({"": metric})
    if not found_metrics:
        warn(f"devicesafe.wrap found no torchmetrics Metric in this {type(metric).__name__}, so it protects nothing.")
    for each in found_metrics:
        wrapping.protect(each.metric, each.path, scope, chosen=config is not None or bool(chosen))
    return metric
