"""Which rules concern an op on a device, and how sure we are of each."""

from __future__ import annotations

from collections.abc import Iterable

import torch

from devicesafe._catalog import host, loader, probing
from devicesafe._catalog.rules import Rule, Standing
from devicesafe._config import Config


def settle(rule: Rule, by_version: Standing, outcome: probing.Outcome | None) -> Standing:
    """A probe overrules the version ranges both ways, except that a pass says nothing about an intermittent fault."""
    if outcome is None or outcome.result == "skipped":
        return by_version
    if outcome.result == "clean":
        return by_version if rule.intermittent else Standing.ABSENT
    # A probe that crashed or hung has not shown a wrong value, but is no reason to trust the op.
    return Standing.SHOWN if outcome.result == "fired" else (by_version if by_version.live else Standing.SUSPECTED)


def op_names(rule: Rule) -> dict[str, str]:
    """The ops that a rule is about, each with the name that lists it. An op's in-place form comes with it."""
    return {f"{op}_": op for op in rule.ops if not op.endswith("_")} | {op: op for op in rule.ops}


class Advisor:
    """The catalogue under one Config: users' rules added, and `ignore` applied."""

    def __init__(self, config: Config) -> None:
        self.ignored_ops = {loader.canonical_op(name) for name in config.ignore}
        ignored = {name.lower() for name in config.ignore}
        self.rules = [rule for rule in loader.load(config.catalog) if rule.id.lower() not in ignored]
        self._by_op: dict[torch.device, dict[str, list[tuple[Rule, str]]]] = {}

    def ignores(self, op: str) -> bool:
        return op in self.ignored_ops or op.removesuffix("_") in self.ignored_ops

    def by_op(self, device: torch.device) -> dict[str, list[tuple[Rule, str]]]:
        """For each op name, the rules that may hold for it here, each with the name under which it lists the op."""
        if device not in self._by_op:
            table: dict[str, list[tuple[Rule, str]]] = {}
            for rule in self.candidates(device):
                for name, listed in op_names(rule).items():
                    if not self.ignores(name):
                        table.setdefault(name, []).append((rule, listed))
            self._by_op[device] = table
        return self._by_op[device]

    def candidates(self, device: torch.device) -> list[Rule]:
        """The rules that hold on `device`, or that a probe might show to. Those that are by design only explain."""
        facts = host.current(device)
        return [
            rule
            for rule in self.rules
            if rule.is_for(facts) and not rule.by_design and (rule.probe or rule.standing(facts) != Standing.ABSENT)
        ]

    def by_version(self, rule: Rule, device: torch.device) -> Standing:
        return rule.standing(host.current(device))

    def standings(self, rules: Iterable[Rule], device: torch.device) -> dict[Rule, Standing]:
        """Settle the rules, running the probes that have not been run on this host."""
        rules = list(rules)
        facts = host.current(device)
        outcomes = probing.outcomes([rule.probe for rule in rules if rule.probe], device)
        return {rule: settle(rule, rule.standing(facts), outcomes.get(rule.probe or "")) for rule in rules}


def explain(rule: Rule, standing: Standing) -> str:
    """Why an op is distrusted, as the end of a sentence that begins with the op's name."""
    how = {
        Standing.SHOWN: "is wrong here, as a probe showed",
        Standing.KNOWN: "is known to be wrong here" if rule.builtin else "is listed as wrong in your rule file",
    }.get(standing, "may be wrong here (reported, but unconfirmed for this release)")
    fix = f" {rule.describe_fix(str(torch.__version__) if standing is Standing.SHOWN else None)}" if rule.fix else ""
    return f"{how}: {rule.summary.rstrip('.')} (rule {rule.id}).{fix}"
