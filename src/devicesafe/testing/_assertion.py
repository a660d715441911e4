"""An assertion for pytest, on top of `compare`."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from devicesafe._reports.data import Report


def assert_matches_float64(model: Any, args: Any, device: Any = "cuda", **options: Any) -> Report:
    """Fail, with the whole report, unless `devicesafe.compare(model, args, device, **options)` is ok.

    >>> import torch
    >>> report = assert_matches_float64(torch.nn.Linear(16, 4), torch.randn(8, 16), "cpu", dtype=torch.bfloat16)

    It needs no simulated device. It also fails if nothing could be checked.
    """
    __tracebackhide__ = True
    from devicesafe._compare.compare import compare

    report = compare(model, args, device, **options)
    if not report.ok:
        raise AssertionError(str(report))
    return report
