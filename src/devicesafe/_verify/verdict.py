"""The scale-free verdict: an error is measured in units of what one rounding of the inputs does to the result.

For a result `y`, its float64 reference `r`, and references `s` from inputs shaken by one epsilon:

    unit  = rms(s - r) + eps * |r|                         for each element
    error = max(|y - r| / |unit|,  max_i |y_i - r_i| / (unit_i + rms(unit)))

In 16 bits, an error along the result itself of 3 eps, a wrong scale, also counts as the limit. Differences
below the smallest normal number count as none, since some devices flush subnormals.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence

import torch
from torch import Tensor

TF32_EPS = 2.0**-10
LIMIT_16_BIT = 10.0  # healthy kernels reach 1.9 units, and real faults start at 52
LIMIT_32_BIT = 10_000.0  # 847, in sums of millions of terms, and 130,000
LIMIT_POINTWISE = 300.0
DOUBTFUL = 1 / 3  # of the limit


@dataclasses.dataclass(frozen=True)
class Verdict:
    """`status` is "ok", "doubtful", "fault" or "unchecked".

    `trivial` marks a result that is all zeros. `gaps` says why some of a call's results could not be judged.
    """

    status: str
    error: float = 0.0
    allowed: float = 0.0
    note: str = ""
    trivial: bool = False
    gaps: tuple[str, ...] = ()

    @property
    def is_bad(self) -> bool:
        return self.status in ("doubtful", "fault")

    def __str__(self) -> str:
        if self.note:
            return self.note
        error = f"{self.error:,.1f}" if self.error < 100 else f"{self.error:,.0f}"
        return f"its error is {error} rounding units, where {self.allowed:,.0f} are allowed"


def wrong(note: str) -> Verdict:
    return Verdict("fault", math.inf, 0.0, note)


def worst(verdicts: Sequence[Verdict]) -> Verdict:
    """The verdict on a call, from those on its results."""
    if not verdicts:
        return Verdict("unchecked", note="it has no result that can be compared")
    rank = {"fault": 3, "doubtful": 2, "ok": 1, "unchecked": 0}
    top = max(verdicts, key=lambda v: (rank[v.status] - v.trivial * 1.5, v.error / (v.allowed or 1)))
    gaps = (gap for v in verdicts for gap in ((v.note,) if v.status == "unchecked" else v.gaps))
    return dataclasses.replace(top, gaps=tuple(dict.fromkeys(gaps)))


def epsilon(dtype: torch.dtype) -> float:
    # A float64 result has no better reference than float64, so it gets room for the reference's own error.
    return max(torch.finfo(dtype).eps, 2.0**-44)


def limit(eps: float, terms: int) -> float:
    """The allowed error. Rounding errors in a sum grow with the root of its length; `terms` is 1 if there is none."""
    if eps >= TF32_EPS:
        return LIMIT_16_BIT
    return LIMIT_POINTWISE if terms <= 1 else min(LIMIT_32_BIT, 1000 + 30 * math.sqrt(terms))


def is_close(found: Tensor, right: Tensor, tolerance: float) -> bool:
    """Whether each element is within `tolerance` of its own right value. Works in pieces, to save memory."""
    if found.shape != right.shape:
        return False
    if found.dtype == right.dtype and torch.equal(found, right):
        return True
    if not (right.is_floating_point() or right.is_complex()):
        return False
    pieces = zip(found.reshape(-1).split(1 << 20), right.reshape(-1).split(1 << 20), strict=True)
    return all(torch.allclose(a.to(b.dtype), b, tolerance, _floor(found.dtype), equal_nan=True) for a, b in pieces)


def measure(found: Tensor, right: Tensor, shaken: Sequence[Tensor], eps: float, allowed: float) -> Verdict:
    """Judge one floating result."""
    largest, floor = torch.finfo(found.dtype).max, _floor(found.dtype)
    found, right, *shaken = (_real(tensor).reshape(-1) for tensor in (found, right, *shaken))
    # Where the right value overflows the result's dtype, or nearly does, infinity is right too.
    agreed = (found == right) | (found.isnan() & right.isnan()) | (found.isinf() & (right * found.sign() > largest / 2))
    stable = right.isfinite()
    for other in shaken:
        stable &= other.isfinite()
    if (broken := stable & ~agreed & ~found.isfinite()).any():
        return wrong(f"{int(broken.sum())} of {found.numel()} values are NaN or infinite, and should not be")
    lost = ~right.isfinite() & ~agreed & found.isfinite() & (found.abs() < largest / 2) & right.isinf()
    if lost.any() and all(other[lost].isinf().any() for other in shaken):
        return wrong(f"{int(lost.sum())} of {found.numel()} values should be infinite, and are not")
    keep = stable & found.isfinite()
    # Mask values such as -3e38 would drown every other element.
    keep &= ~((right.abs() > max(largest * 1e-4, 3e4)) & ((found - right).abs() <= 4 * eps * right.abs()))
    if not keep.all():
        found, right, *shaken = (tensor[keep] for tensor in (found, right, *shaken))
    if not found.numel():
        return Verdict("ok", 0.0, allowed, trivial=True)
    spread = sum(((other - right).square_() for other in shaken), torch.zeros_like(right)).div_(len(shaken)).sqrt_()
    unit = spread.add_(right.abs(), alpha=eps)
    error = _in_units((found - right).abs_().sub_(floor).clamp_min_(0), unit)
    if eps >= TF32_EPS and right.numel() >= 16 and (size := float(right.norm())):
        # Rounding has no direction. An error along the result itself is a wrong scale, and shows below the noise.
        along = abs(float(torch.dot(found - right, right))) / size
        if along > 1.5 * float(unit.norm()):
            error = max(error, allowed * along / size / (3 * eps))
    if error >= allowed * DOUBTFUL:
        return Verdict("fault" if error >= allowed else "doubtful", error, allowed)
    trivial = not right.any()
    if not trivial and _in_units(right.abs(), unit) < allowed * DOUBTFUL:
        return Verdict("unchecked", error, allowed, "its inputs are so ill-conditioned that all zeros would pass")
    return Verdict("ok", error, allowed, trivial=trivial)


def _in_units(difference: Tensor, unit: Tensor) -> float:
    if not difference.any():
        return 0.0
    size = float(unit.norm())
    if not size:
        return math.inf
    return max(float(difference.norm()) / size, float((difference / (unit + size / unit.numel() ** 0.5)).max()))


def _floor(dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    # float16's subnormals are ordinary gradient values, so only their spacing is forgiven.
    return limits.tiny * limits.eps if dtype == torch.float16 else limits.tiny


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
