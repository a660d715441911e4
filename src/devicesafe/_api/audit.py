"""`audit()`: check each distinct op of a real step against float64, and change nothing."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import torch

from devicesafe import _compat, _config
from devicesafe._audit import reproducer
from devicesafe._audit.auditor import Auditor, Case
from devicesafe._config import Config, Options
from devicesafe._context import Scope
from devicesafe._dispatch.mode import current
from devicesafe._progress import Progress
from devicesafe._reports.data import Finding, Report

if TYPE_CHECKING:
    from typing_extensions import Unpack


@contextlib.contextmanager
def audit(config: Config | None = None, **options: Unpack[Options]) -> Iterator[Report]:
    """Check the forward, backward and optimizer ops that run in the block. The report is complete when it ends.

    >>> net = torch.nn.Linear(4, 2)
    >>> with audit() as report:
    ...     net(torch.randn(8, 4)).square().mean().backward()
    >>> report.ok
    True

    Each op is run again on the CPU in float64, on its own inputs, so only the wrong op is blamed. It takes at most
    512 MiB of host memory, and checks a larger op in part. Of the options, `ignore` and `catalog` apply.
    """
    report = Report("audit", f"torch {torch.__version__}")
    if _config.switch() is False:
        report.unchecked.append("DEVICESAFE=0 is set, so nothing was checked.")
        yield report
        return
    with auditing(report, Scope(_config.resolve(config, options))):
        yield report


@contextlib.contextmanager
def auditing(
    report: Report, scope: Scope, model: torch.nn.Module | None = None, tf32_of: str | None = None
) -> Iterator[None]:
    """Add what an audit of the block finds to `report`."""
    found: dict[tuple[str, str, str], Finding] = {}

    def on_case(case: Case) -> Any:
        key = (case.call.name, case.place.phase, case.verdict.status)
        if key in found:
            found[key] = dataclasses.replace(found[key], count=found[key].count + 1)
        else:
            with current.standing_aside(), _compat.unobserved():
                found[key] = _finding(case, auditor, report)
        return case.result

    auditor = Auditor(scope, on_case, model)
    auditor.tf32_of, auditor.watches_metrics = tf32_of, True
    try:
        with Progress("auditing") as auditor.progress, auditor.active():
            yield
    finally:
        for (op, phase, status), finding in found.items():
            if status == "fault":
                report.findings.append(finding)
            elif (op, phase, "fault") not in found:
                report.unconfirmed.append(finding)
        report.unchecked += [f"{op}: {why}." for op, why in auditor.gaps()]
        if auditor.places.met_compiled:
            report.unchecked.append(
                "Compiled code ran eagerly, so its own kernels were not checked. "
                "Use devicesafe.compare(model, args, compile=True)."
            )
        coverage = report.details["coverage"] = auditor.coverage()
        report.checked += coverage["distinct_checked"]
        report.notes.append(_describe(coverage))
        if report.kind == "audit":
            devices = auditor.devices
            report.subject = ", ".join([*sorted(devices - {"cpu"} or devices), report.subject])


def _describe(coverage: dict[str, int]) -> str:
    share = coverage["calls_covered"] / max(coverage["calls"], 1)
    in_part = f", {coverage['distinct_in_part']} of them in part" if coverage["distinct_in_part"] else ""
    return (
        f"Checked {coverage['distinct_checked']} of {coverage['distinct']} distinct ops against float64{in_part}. "
        f"They stand for {int(share * 100)}% of {coverage['calls']:,} calls."
    )


def _finding(case: Case, auditor: Auditor, report: Report) -> Finding:
    call, verdict = case.call, case.verdict
    subject, is_fault = auditor.places.name(case.place, call), verdict.status == "fault"
    advisor, made = auditor.scope.advisor, None
    listed = advisor.by_op(call.device).get(call.name, ())
    rules = (r for r, op in listed if r.fires_on(op, call.arguments) and advisor.by_version(r, call.device).live)
    rule = next(rules, None)
    if is_fault:
        with contextlib.suppress(Exception):
            made = reproducer.make(case)
            report.reproducers.append(made)
    return Finding(
        verdict="fault" if is_fault else "expected",
        evidence="shown" if is_fault else "doubtful",
        message=f"{call.name} on {call.device.type} is {'wrong' if is_fault else 'doubtful'}: {verdict}.",
        op=call.name,
        subject=subject,
        phase=case.place.phase,
        rule=rule.id if rule else None,
        cause=f"the kernel of {call.name} on {call.device.type}",
        error=verdict.error,
        allowed=verdict.allowed,
        location=case.place.line,
        inputs=call.describe(),
        remedy="The callbacks repair it. For guard(), put its catalog_entry in a rule file." if made else None,
        reproducer=made.script if made else None,
        catalog_entry=made.entry if made else None,
    )
