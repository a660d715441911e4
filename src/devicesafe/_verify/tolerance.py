"""The scale-free tolerance: an error is measured in units of what one rounding of the inputs does to the result.

For a result `y`, its float64 reference `r`, and references `s` from inputs that are perturbed by one epsilon:

    unit  = rms(s - r) + eps * |r|                         for each element
    error = max(|y - r| / |unit|,  max_i |y_i - r_i| / (unit_i + rms(unit)))

In 16 bits, an error along the result itself of 3 eps, a wrong scale, also counts as the limit. Differences below the
smallest normal number count as none, since some devices flush subnormals.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from devicesafe._core.events import Code
from devicesafe._core.text import percent
from devicesafe._verify.verdict import Verdict, unchecked, wrong

TF32_EPS = 2.0**-10
# On an H100, healthy 16-bit kernels reached 1.9 units, and the smallest real fault was 52.
LIMIT_16_BIT = 10.0
# Healthy float32 kernels reached 847 units, in sums of millions of terms, and the smallest real fault was 130,000.
LIMIT_32_BIT = 10_000.0
LIMIT_ELEMENTWISE = 300.0
DOUBTFUL_SHARE = 1 / 3  # of the limit
WINDOW = 1 << 18  # elements that are measured at once
_WRONG_SCALE = 3  # epsilons


def epsilon(dtype: torch.dtype) -> float:
    # A float64 result has no better reference than float64, so it gets room for the reference's own error.
    return max(torch.finfo(dtype).eps, 2.0**-44)


def limit(eps: float, terms: int) -> float:
    """Return the allowed error. It grows with the root of the length of a sum; `terms` is 1 if there is none."""
    if eps >= TF32_EPS:
        return LIMIT_16_BIT
    return LIMIT_ELEMENTWISE if terms <= 1 else min(LIMIT_32_BIT, 1000 + 30 * math.sqrt(terms))


def is_close(actual: Tensor, expected: Tensor, tolerance: float) -> bool:
    """Return whether each element is within `tolerance` of its own right value."""
    if actual.shape != expected.shape:
        return False
    if actual.dtype == expected.dtype and torch.equal(actual, expected):
        return True
    if not (expected.is_floating_point() or expected.is_complex()):
        return False
    floor = _floor(actual.dtype)
    pieces = zip(actual.reshape(-1).split(1 << 20), expected.reshape(-1).split(1 << 20), strict=True)  # saves memory
    return all(torch.allclose(_real(a), _real(b), tolerance, floor, equal_nan=True) for a, b in pieces)


def worst_window(actual: Tensor, expected: Tensor, eps: float) -> Callable[[Tensor], Tensor] | None:
    """Return a function that cuts a result down to the stretch with the largest error, so that measuring is cheap.

    Return None if every error is within a few roundings of a typical value, which needs no perturbed run.
    """
    if actual.is_complex() or expected.is_complex():
        return lambda tensor: tensor
    right = expected.reshape(-1)
    off, size = (actual.reshape(-1) - right).abs_(), right.abs()
    typical = float(size.mean())
    if 0 < typical < math.inf and float(size.max()) < 3e4:  # no mask sets the scale
        scores = off.div_(size.add_(typical))
        if float(scores.max()) <= eps * (0.5 if eps >= TF32_EPS else 16) and len(right) >= 16:
            return None
    else:
        scores = off.div_(size.add_(_floor(actual.dtype))).masked_fill_(actual.reshape(-1) == right, 0)
    if len(right) <= WINDOW:
        return lambda tensor: tensor
    start = min(max(int(scores.argmax()) - WINDOW // 2, 0), len(right) - WINDOW)
    return lambda tensor: tensor.reshape(-1)[start : start + WINDOW]


def measure(actual: Tensor, expected: Tensor, perturbed: Sequence[Tensor], eps: float, allowed: float) -> Verdict:
    """Judge one floating result."""
    largest, floor = torch.finfo(actual.dtype).max, _floor(actual.dtype)
    actual, expected, *perturbed = (_real(tensor).reshape(-1) for tensor in (actual, expected, *perturbed))
    is_stable = expected.isfinite()
    for other in perturbed:
        is_stable &= other.isfinite()
    flaw = _non_finite_flaw(actual, expected, perturbed, is_stable, largest)
    if flaw is not None and flaw.flaw != "nan dropped":
        return flaw
    # Mask values such as -3e38 would drown every other element.
    is_mask = (expected.abs() > max(largest * 1e-4, 3e4)) & ((actual - expected).abs() <= 4 * eps * expected.abs())
    keep = is_stable & actual.isfinite() & ~is_mask
    if not keep.all():
        actual, expected, *perturbed = (tensor[keep] for tensor in (actual, expected, *perturbed))
    verdict = _measure_finite(actual, expected, perturbed, eps, allowed, floor)
    return flaw if flaw is not None and verdict.status != "fault" else verdict


def _non_finite_flaw(
    actual: Tensor, expected: Tensor, perturbed: Sequence[Tensor], is_stable: Tensor, largest: float
) -> Verdict | None:
    total = actual.numel()
    # Where the right value overflows the result's dtype, or nearly does, infinity is right too.
    overflows = actual.isinf() & (expected * actual.sign() > largest / 2)
    broken = is_stable & ~actual.isfinite() & ~overflows
    if broken.any():
        note = f"{int(broken.sum())} of {total} values are NaN or infinite, and should not be"
        return wrong(note, "nan" if actual[broken].isnan().any() else "infinity")
    lost = expected.isinf() & (actual.abs() < largest / 2)
    if lost.any() and all(other[lost].isinf().any() for other in perturbed):
        return wrong(f"{int(lost.sum())} of {total} values should be infinite, and are not", "infinity")
    dropped = expected.isnan() & actual.isfinite()
    for other in perturbed:
        dropped &= other.isnan()
    if dropped.any():
        return wrong(f"{int(dropped.sum())} of {total} values should be NaN, and are not", "nan dropped")
    return None


def _measure_finite(
    actual: Tensor, expected: Tensor, perturbed: Sequence[Tensor], eps: float, allowed: float, floor: float
) -> Verdict:
    if actual.numel() == 0:
        return Verdict("ok", 0.0, allowed, is_all_zeros=True)
    squares = sum(((other - expected).square_() for other in perturbed), torch.zeros_like(expected))
    unit = squares.div_(len(perturbed)).sqrt_().add_(expected.abs(), alpha=eps)
    difference = (actual - expected).abs_().sub_(floor).clamp_min_(0)
    error, size = _in_units(difference, unit), float(expected.norm())
    if eps >= TF32_EPS and expected.numel() >= 16 and size > 0:
        # Rounding has no direction. An error along the result itself is a wrong scale, and shows below the noise.
        along = abs(float(torch.dot(actual - expected, expected))) / size
        if along > 1.5 * float(unit.norm()):
            error = max(error, allowed * along / size / (_WRONG_SCALE * eps))
    if error >= allowed * DOUBTFUL_SHARE:
        share_off = float(difference.norm()) / size if size > 0 else math.inf
        passed = allowed if error >= allowed else allowed * DOUBTFUL_SHARE  # the limit that the note speaks of
        note = _describe(difference, size, share_off, error / passed)
        return Verdict("fault" if error >= allowed else "doubtful", error, allowed, note, share_off)
    if size > 0 and _in_units(expected.abs(), unit) < allowed * DOUBTFUL_SHARE:
        why = "its result is no larger than its rounding error on these inputs, so a wrong one would pass too"
        return unchecked(Code.OP_INCONCLUSIVE, why, is_about_inputs=True)
    return Verdict("ok", error, allowed, is_all_zeros=size == 0)


def _describe(difference: Tensor, size: float, share_off: float, times_the_limit: float) -> str:
    if size == 0:
        return f"it gives values of up to {float(difference.max()):.2g}, where all should be zero"
    total, worst = difference.numel(), float(difference.max())
    far_off = int((difference > worst / 10).sum())
    if far_off * 20 > total:
        return f"it is {percent(share_off)} off, where the limit is {percent(share_off / times_the_limit)}"
    share = worst / (size / total**0.5)
    return (
        f"{far_off} of its {total:,} values {'is' if far_off == 1 else 'are'} off by up to {percent(share)} of a "
        f"typical value, where the limit is {percent(share / times_the_limit)}"
    )


def _in_units(difference: Tensor, unit: Tensor) -> float:
    if not difference.any():
        return 0.0
    size = float(unit.norm())
    if size == 0:
        return math.inf
    return max(float(difference.norm()) / size, float((difference / (unit + size / unit.numel() ** 0.5)).max()))


def _floor(dtype: torch.dtype) -> float:
    limits = torch.finfo(dtype)
    # float16's subnormals are ordinary gradient values. Only what a sum in float16 loses to underflow is forgiven.
    return limits.tiny / 16 if dtype == torch.float16 else limits.tiny


def _real(tensor: Tensor) -> Tensor:
    return (torch.view_as_real(tensor.resolve_conj()) if tensor.is_complex() else tensor).double()
