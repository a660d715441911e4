"""The least precision of a metric, and what it means for each dtype."""

from __future__ import annotations

import torch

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
