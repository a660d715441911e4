"""What a metric's `compute` gave between steps, and whether its states held more than the pass that it stands for."""

from __future__ import annotations

import dataclasses
import functools
from collections.abc import Callable

from torch import Tensor

from devicesafe._checks.logged import formulas
from devicesafe._checks.logged.passes import Feeding, Pass, adds_up
from devicesafe._checks.logged.series import is_close, is_off
from devicesafe._core.compat import torchmetrics as tm_compat
from devicesafe._core.compat.torchmetrics import Metric, State
from devicesafe._core.metrics.torchmetrics_adapter import TorchMetricsAdapter
from devicesafe._core.placement import host_copy


@dataclasses.dataclass(frozen=True)
class Mixture:
    """`given` is this rank's value as it is, and `true` that of the pass alone. Both are None if they cannot be had."""

    what: str
    cure: str
    given: list[float] | None = None
    true: list[float] | None = None

    def worst_column(self) -> int | None:
        """Return the value that the mixing moves most, if it moves any too far."""
        pairs = enumerate(zip(self.given or (), self.true or (), strict=False))
        errors = {column: abs(given - true) for column, (given, true) in pairs if is_off(given, true)}
        return max(errors, key=errors.__getitem__, default=None)


SHARED = Mixture("training with evaluation", "Give training and each evaluation a metric of its own.")


@dataclasses.dataclass
class Reading:
    adapter: TorchMetricsAdapter
    line: str | None
    mixture: Mixture | None
    row: Tensor | None = None  # as the caller got it, after any sync

    @functools.cached_property
    def values(self) -> list[float]:
        return [] if self.row is None else host_copy(self.row).tolist()


def is_kind(metric: Metric, *names: str) -> bool:
    """Return whether the metric is of one of torchmetrics' classes with these names, or of a subclass."""
    return any(cls.__name__ in names and cls.__module__.startswith("torchmetrics.") for cls in type(metric).__mro__)


def is_meant_to_span(adapter: TorchMetricsAdapter) -> bool:
    """A best-so-far, a total or a moving window is. So may a network's features of the real data be."""
    metric = adapter.metric
    is_aggregator = is_kind(metric, "BaseAggregator") and not is_kind(metric, "MeanMetric")
    return is_aggregator or adapter.traits.has_parameters or bool(tm_compat.children(metric))


def mixture_in(adapter: TorchMetricsAdapter, feeding: Feeding, now: Pass, is_per_loader: bool) -> Mixture | None:
    """Look at a metric that is computed at the end of `now`. That waits for the device only if passes are mixed."""
    metric, passes = adapter.metric, feeding.passes()
    own = next((each for each in reversed(passes) if each.is_training == now.is_training), feeding.latest)
    if own is None:
        return None

    def is_own(each: Pass) -> bool:
        return each == own or (each.number == own.number and not is_per_loader)

    others = [each for each in passes if not is_own(each)]
    if not others or all(each.is_training for each in passes):  # a training metric may be meant to span epochs
        return None
    mixture = _describe(own, others)
    states = feeding.states_in(is_own, metric)
    if not tm_compat.is_torchmetrics_own(metric) and not (adds_up(metric) and states and _has_counted(metric, states)):
        return None  # it may be a moving average, or the best so far
    whole = tm_compat.states_of(metric)
    given, true = formulas.of_states(adapter, whole), formulas.of_states(adapter, states)
    if given is None or true is None or len(given) != len(true):
        return mixture
    if _is_a_total(given, true, lambda: formulas.of_states(adapter, _without(whole, states))):
        return None
    return dataclasses.replace(mixture, given=given, true=true)


def _describe(own: Pass, others: list[Pass]) -> Mixture:
    if any(each.is_training != own.is_training for each in others):
        return SHARED
    if any(each.number != own.number for each in others):
        return Mixture("this evaluation with earlier ones", "Call reset() after compute().")
    return Mixture("this loader's batches with another loader's", "Give each loader a metric of its own.")


def _has_counted(metric: Metric, states: dict[str, State]) -> bool:
    """Return whether some state has grown as a list or a count does. One that is overwritten at each update has not."""
    defaults = tm_compat.defaults(metric)
    for name, state in states.items():
        if isinstance(state, list):
            if state:
                return True
        elif not state.is_complex():
            growth = host_copy(state).double() - host_copy(defaults[name]).double()
            if (growth >= 0).all() and (growth == growth.round()).all() and growth.sum() > 1:
                return True
    return False


def _without(whole: dict[str, State], part: dict[str, State] | None) -> dict[str, State] | None:
    rest: dict[str, State] = {}
    for name, state in whole.items():
        if part is None or not isinstance(state, Tensor) or not isinstance(own := part[name], Tensor):
            return None
        rest[name] = host_copy(state) - host_copy(own)
    return rest


def _is_a_total(given: list[float], true: list[float], of_the_rest: Callable[[], list[float] | None]) -> bool:
    """Return whether the value is that of this pass plus that of the others, as a count of all items so far is."""
    rest = of_the_rest() if any(map(is_off, given, true)) else None
    if rest is None or len(rest) != len(true) or not any(true) or not any(rest):
        return False
    return all(is_close(whole, one + other, 1e-3) for whole, one, other in zip(given, true, rest, strict=True))
