"""One catalogue entry, written out: for `devicesafe explain`, and for the manual's page of known faults."""

from __future__ import annotations

import dataclasses
import difflib
from collections.abc import Sequence
from typing import Any

from devicesafe._catalog.rules import Rule
from devicesafe._errors import InputError


def find(name: str, rules: Sequence[Rule]) -> Rule:
    ids = {rule.id.lower(): rule for rule in rules}
    wanted = name.strip().lower().replace("_", "-")
    if found := ids.get(name.strip().lower()) or ids.get(wanted):
        return found
    near = [key for key in ids if wanted and wanted in key] or difflib.get_close_matches(wanted, list(ids), 3, 0.5)
    hint = f"Did you mean: {', '.join(near[:8])}?" if near else "`devicesafe doctor` lists those that apply here."
    raise InputError(f"The catalogue has no entry {name!r}. {hint}")


def rows(rule: Rule) -> list[tuple[str, str]]:
    """List the entry's facts, each under a label."""
    by_text: dict[str, list[str]] = {}
    for op, condition in rule.when.items():
        by_text.setdefault(condition.text, []).append(op.removeprefix("aten::"))
    when = [f"`{text}`" + (f" for {', '.join(ops)}" if len(by_text) > 1 else "") for text, ops in by_text.items()]
    ranges = {"torch": rule.torch or (), "macOS": rule.macos, "compute capability": rule.capability, **rule.libraries}
    hosts = [f"{name} {' or '.join(f'`{v}`' for v in values)}" for name, values in ranges.items() if values]
    hosts += [" or ".join(values) for values in (rule.chips, rule.arch, rule.cpu_features) if values]
    note = "" if rule.fix == "verified" and not rule.fixed_in else rule.fix_note
    probe = rule.probe and ("yes; the fault is intermittent, so a pass proves nothing" if rule.intermittent else "yes")
    found = [
        ("Device", rule.device),
        ("Ops", ", ".join(f"`{op}`" for op in rule.ops)),
        ("Symptom", rule.symptom + (f", in {', '.join(rule.phases)}" if rule.phases else "")),
        ("Condition", rule.condition),
        ("Arguments", "; ".join(when)),
        ("Known on", "; ".join(hosts)),
        ("Reported", rule.reported),
        ("Trigger", rule.trigger),
        ("Affects", rule.affects),
        ("Fix", rule.describe_fix() + (f" Note: {note}" if note else "")),
        ("Remedy", rule.describe_remedy()),
        ("Probe", probe or "none"),
        ("Evidence", (rule.evidence or "") + (f"; checked {rule.checked}" if rule.checked else "")),
        ("Related", ", ".join(rule.related)),
    ]
    return [(label, value) for label, value in found if value]


def to_dict(rule: Rule) -> dict[str, Any]:
    fields = {field.name: getattr(rule, field.name) for field in dataclasses.fields(rule)}
    return {**fields, "when": {op: condition.text for op, condition in rule.when.items()}}
