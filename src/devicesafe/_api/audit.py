"""`audit()`: check each distinct op of a real step against float64, and change nothing."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator

import torch
from typing_extensions import Unpack

from devicesafe import _config
from devicesafe._audit.findings import BlockAudit
from devicesafe._config import Config, Options, sources
from devicesafe._context import RunContext
from devicesafe._reports.report import Report

_FOR_METRICS = "Give it to wrap() or to a callback."
_UNUSED = {
    "on_fault": "An audit only reports. To repair or raise, use guard(audit='always', on_fault=...).",
    "audit_budget": "An audit checks the whole block. For a budget, use guard(audit='always', audit_budget=...).",
    "fallback": _FOR_METRICS,
    "metric_dtype": _FOR_METRICS,
}


@contextlib.contextmanager
def audit(config: Config | None = None, **options: Unpack[Options]) -> Iterator[Report]:
    """Check the forward, backward and optimizer ops that run in the block. The report is complete when it ends.

    >>> net = torch.nn.Linear(4, 2)
    >>> with audit() as report:
    ...     net(torch.randn(8, 4)).square().mean().backward()
    >>> report.ok
    True

    Each op is run again on the CPU in float64, on its own inputs, so only the wrong op is blamed. Of a large op that
    is a sample, and its device compares every element with the same op on tiles. Compiled graphs are compared with
    eager. It takes at most 512 MiB of host memory. Of the options, `ignore`, `catalog` and `log_file` apply.
    """
    report = Report("audit", f"torch {torch.__version__}")
    if sources.is_switched_off():
        report.unchecked.append("DEVICESAFE=0 is set, so nothing was checked.")
        yield report
        return
    context = RunContext(_config.resolve(config, options))
    unused = _UNUSED if context.config.audit == "always" else {**_UNUSED, "audit": "It always audits."}
    _config.warn_of_unused(context.config, "audit()", unused)
    with context.listening(), BlockAudit(report, context).active():
        yield report
