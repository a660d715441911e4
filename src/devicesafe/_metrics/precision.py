"""The least precision of a metric, and what it means for each dtype."""

from __future__ import annotations

import torch

from devicesafe._compat.torchmetrics import RELEASE, Metric, has_stock_update
from devicesafe._config.options import MetricDtype

Floor = torch.dtype | None  # None leaves every dtype as it is

FLOORS: dict[MetricDtype, Floor] = {"float32": torch.float32, "float64": torch.float64, "keep": None}
_COMPLEX = {torch.float32: torch.complex64, torch.float64: torch.complex128}


def widened(dtype: torch.dtype, floor: Floor) -> torch.dtype:
    """Raise `dtype` to `floor`, if it is a narrower floating one."""
    if floor is None or not (dtype.is_floating_point or dtype.is_complex):
        return dtype
    least = _COMPLEX[floor] if dtype.is_complex else floor
    return least if dtype.itemsize < least.itemsize else dtype


_DTYPES = {value for value in vars(torch).values() if isinstance(value, torch.dtype)}
# The same as a table for each floor, of the dtypes that change.
WIDER = {floor: {d: widened(d, floor) for d in _DTYPES if widened(d, floor) is not d} for floor in FLOORS.values()}


# These count, or add up differences: they hold no matmul, and make no tensor of the default dtype. The tests show that
# for releases of torchmetrics up to `_LAST_TESTED`. Accuracy, precision, recall and F1 inherit the stat scores' update.
_EXACT_UPDATES = frozenset(
    {
        *(f"{task}StatScores.update" for task in ("Binary", "Multiclass", "Multilabel")),
        *(f"{task}ConfusionMatrix.update" for task in ("Binary", "Multiclass", "Multilabel")),
        *("MeanSquaredError.update", "MeanAbsoluteError.update"),
    }
)
_LAST_TESTED = (1, 9)


def update_ignores_settings(metric: Metric) -> bool:
    """Return whether autocast, TF32 and the default dtype need no switching off, which takes 8 microseconds a call."""
    return has_stock_update(metric) and type(metric).update.__qualname__ in _EXACT_UPDATES and RELEASE <= _LAST_TESTED
