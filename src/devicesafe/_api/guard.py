"""`guard()`: known faults are repaired in any training loop."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import TYPE_CHECKING

import torch
from typing_extensions import Unpack

from devicesafe import _config
from devicesafe._compat import devices
from devicesafe._config import Config, Options, sources

if TYPE_CHECKING:
    from devicesafe._reports.report import Report

_FOR_METRICS = dict.fromkeys(("fallback", "metric_dtype"), "Give it to wrap(), which protects metrics.")
_WITHOUT_AUDITS = {**_FOR_METRICS, "audit_budget": "It audits only with audit='always'."}


@contextlib.contextmanager
def guard(config: Config | None = None, **options: Unpack[Options]) -> Iterator[Report | None]:
    """Repair the forward, backward and optimizer ops that the catalogue, or your rule files, list as wrong here.

    >>> scores, target = torch.randn(4, 5, 160, 160).log_softmax(1), torch.zeros(4, 160, 160, dtype=torch.int64)
    >>> with guard():
    ...     loss = torch.nn.functional.nll_loss(scores, target)

    It holds for every thread of the process, and costs only the ops that rules name. `on_fault` chooses between
    repairing, warning and raising.

    Given `audit="always"`, it also audits each distinct op that this thread runs in the block, repairs those that are
    wrong, and yields a Report, which is complete when the block ends. Otherwise it yields None.
    """
    from devicesafe._audit.findings import BlockAudit
    from devicesafe._context import RunContext
    from devicesafe._repair.repairer import Repairer
    from devicesafe._reports.report import Report

    report = Report("audit", f"torch {torch.__version__}")
    if sources.is_switched_off():
        report.unchecked.append("DEVICESAFE=0 is set, so nothing was checked.")
        yield report if options.get("audit") == "always" or getattr(config, "audit", None) == "always" else None
        return
    config = _config.resolve(config, options)
    context = RunContext(config)
    should_audit = config.audit == "always" and _config.is_given(config, "audit")
    _config.warn_of_unused(config, "guard()", _FOR_METRICS if should_audit else _WITHOUT_AUDITS)
    repairer = Repairer(context, watches_steps=False)
    with context.listening(), repairer.active(devices.available_types()):
        if not should_audit:
            yield None
            return
        budget = context.budget if _config.is_given(config, "audit_budget") else None
        with BlockAudit(report, context, repairer=repairer).active(budget=budget):
            yield report
