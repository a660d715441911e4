"""What a trainer knows about the batch in hand, and the metrics of its thread need to know."""

from __future__ import annotations

import dataclasses
import threading
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from devicesafe._compat.torchmetrics import Method, Metric
    from devicesafe._metrics.padding import Padding
    from devicesafe._metrics.runtime import MetricPhase, MetricRuntime
    from devicesafe._metrics.true_values import TrueValues

Args = Sequence[object]
Kwargs = dict[str, object]


@dataclasses.dataclass(frozen=True)
class Request:
    """A call of a metric with a batch's data. `run(args, kwargs)` makes it, with these arguments or others."""

    runtime: MetricRuntime
    metric: Metric
    phase: MetricPhase
    method: Method
    args: Args
    kwargs: Kwargs
    run: Callable[[Args, Kwargs], object]


@dataclasses.dataclass
class BatchFacts:
    true_values: TrueValues | None = None
    padding: Padding | None = None

    def serve(self, request: Request) -> object:
        """Make the call with the batch's true values, and without its repeated item."""
        current.facts = None  # the calls that this one makes get what it hands on
        try:
            if self.true_values is not None:
                request = self.true_values.restore(request)
            if self.padding is not None:
                return self.padding.serve(request)
            return request.run(request.args, request.kwargs)
        finally:
            current.facts = self


class _Current(threading.local):
    facts: BatchFacts | None = None


current = _Current()


def announce(true_values: TrueValues | None, padding: Padding | None) -> None:
    """Set what this thread's metrics are told from now on."""
    current.facts = None if true_values is None and padding is None else BatchFacts(true_values, padding)
