"""`doctor`: what the catalogue and its probes say about a machine."""

from __future__ import annotations

import dataclasses

import torch

from devicesafe import _config
from devicesafe._catalog import advisor, probes, probing
from devicesafe._catalog import host as hosts
from devicesafe._catalog.host import Host
from devicesafe._catalog.rules import REMEDIES, Rule, Standing
from devicesafe._errors import InputError
from devicesafe._placement import as_device, available_device_types
from devicesafe._reports.data import Finding, Report


def doctor(
    device: torch.device | str | None = None,
    *,
    config: _config.Config | None = None,
    slow: bool = False,
    progress: probing.Progress | None = None,
) -> Report:
    """What is known, or can be shown, to be wrong on a device of this machine: by default its accelerator.

    >>> doctor("cpu").checked > 0
    True

    Probes run in a child process, for a few seconds. `slow=True` adds those that compile code or import torchmetrics.
    A device that this machine lacks is judged by the catalogue alone.
    """
    chosen = as_device(available_device_types()[-1] if device is None else device, "doctor")
    if chosen.type not in available_device_types() and chosen.type != "xla":
        return ask(Host(chosen.type, str(torch.__version__)), config)
    if chosen.type == "cuda" and (chosen.index or 0) >= torch.cuda.device_count():
        raise InputError(f"doctor: there is no {chosen}. This machine has {torch.cuda.device_count()} CUDA devices.")
    host = hosts.current(chosen)
    rules = _rules(host, config)
    names = [rule.probe for rule in rules if rule.probe and (slow or rule.probe not in probes.SLOW)]
    report = _report(host, rules, probing.outcomes(names, chosen, fresh=True, progress=progress))
    if left := [rule.id for rule in rules if rule.probe and rule.probe not in names and rule.remedy != "wrap"]:
        report.unchecked.append(f"Slow probes were not run (--slow runs them): {', '.join(left)}.")
    return report


def ask(host: Host, config: _config.Config | None = None) -> Report:
    """What the catalogue alone says about another machine."""
    report = _report(host, _rules(host, config), {})
    report.notes.insert(0, "By the catalogue alone: no probe was run.")
    return report


def _rules(host: Host, config: _config.Config | None) -> list[Rule]:
    return [rule for rule in advisor.Advisor(_config.resolve(config, {})).rules if rule.is_for(host)]


def _report(host: Host, rules: list[Rule], outcomes: dict[str, probing.Outcome]) -> Report:
    report = Report("doctor", str(host), checked=len(rules))
    facts = {name: value for name, value in dataclasses.asdict(host).items() if name != "cpu_features"}
    report.details["host"] = {**facts, "libraries": dict(host.libraries)}
    report.details["probes"] = {name: outcome.result for name, outcome in outcomes.items()}
    for rule in rules:
        outcome = outcomes.get(rule.probe or "")
        by_version = rule.standing(host)
        standing = advisor.settle(rule, by_version, outcome)
        if outcome and outcome.result in ("crashed", "hung"):
            report.findings.append(_finding(rule, outcome.result, f"Its probe {outcome.result}: {outcome.detail}."))
        elif standing is Standing.SHOWN and outcome:
            report.findings.append(_finding(rule, "shown", f"Probe: {outcome.detail}."))
        elif standing is Standing.KNOWN:
            report.findings.append(_finding(rule, "known", _assumptions(rule, host)))
        elif standing is not Standing.ABSENT:
            report.unconfirmed.append(_finding(rule, "unconfirmed", rule.reported and f"Reported: {rule.reported}"))
        if outcome and outcome.result == "skipped" and by_version is not Standing.ABSENT:
            report.unchecked.append(f"{rule.id}: its probe could not run ({outcome.detail}).")
    return report


def _assumptions(rule: Rule, host: Host) -> str:
    """A fact that is not known counts as matching, and the reader should know which."""
    unknown = [
        f"{name} {' or '.join(wanted)}"
        for name, wanted, fact in (
            ("macOS", rule.macos, host.macos),
            ("the chip", rule.chips, host.chip),
            ("a build for", rule.arch, host.arch),
            ("compute capability", rule.capability, host.capability),
            ("a CPU with", rule.cpu_features, host.cpu_features is not None),
            *((name, ranges, dict(host.libraries).get(name)) for name, ranges in rule.libraries.items()),
        )
        if wanted and not fact and not (rule.remedy == "wrap" and name == "torchmetrics")
    ]
    return f"Only with {', and '.join(unknown)}." if unknown else ""


def _finding(rule: Rule, evidence: str, detail: str) -> Finding:
    # The limits of torchmetrics' own arithmetic are the same on every machine, and `wrap` deals with them.
    is_expected = (rule.by_design or (rule.device, rule.remedy) == ("any", "wrap")) and evidence not in (
        "crashed",
        "hung",
    )
    return Finding(
        verdict="expected" if is_expected else "fault",
        message=f"{rule.summary.rstrip('.')}. {detail}".strip(),
        op=rule.ops[0] if rule.ops else None,
        subject=rule.device,
        phase=rule.phases[0] if rule.phases else None,
        rule=rule.id,
        cause=rule.summary,
        evidence=evidence,
        remedy=remedy(rule),
        fix=rule.describe_fix(str(torch.__version__) if evidence == "shown" else None),
    )


def remedy(rule: Rule) -> str:
    """What devicesafe does about a fault, and what the user can."""
    if rule.advice and (rule.by_design or rule.remedy == "warn" or (rule.remedy == "wrap" and rule.device != "any")):
        return rule.advice
    return f"devicesafe {REMEDIES[rule.remedy]}. {rule.advice}".strip()
