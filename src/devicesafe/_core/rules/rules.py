"""One entry of the catalogue, and what it says about a host."""

from __future__ import annotations

import dataclasses
import enum
import functools
import re
from collections.abc import Mapping
from typing import Literal

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from devicesafe._core.op_specs.spec import REMEDIES, Remedy
from devicesafe._core.rules.conditions import Condition
from devicesafe._core.rules.host import ABSENT, Host

Fix = Literal["verified", "inferred", "unknown", "open", "by design"]
Evidence = Literal["reported", "measured"]
Phase = Literal["forward", "backward", "optimizer", "transfer", "metric", "compile"]


class RuleStatus(enum.Enum):
    """How much is known about a fault on one host."""

    ABSENT = "absent"
    DATED = "dated"  # unconfirmed, and no longer being reported
    SUSPECTED = "suspected"  # unconfirmed, and open or reported on a later release
    KNOWN = "known"  # a version reported or verified bad, or a user's own rule
    SHOWN = "shown"  # its probe failed here

    @functools.cached_property
    def is_proven(self) -> bool:
        return self in (RuleStatus.KNOWN, RuleStatus.SHOWN)

    @property
    def is_live(self) -> bool:
        """Whether it is enough to move a metric to the CPU, or to warn about a model's op."""
        return self.is_proven or self is RuleStatus.SUSPECTED


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A fault. `docs/rule-files.md` describes each field."""

    id: str
    device: str
    summary: str
    ops: tuple[str, ...] = ()
    when: Mapping[str, Condition] = dataclasses.field(default_factory=dict)  # by op
    phases: tuple[Phase, ...] = ()
    symptom: str = "wrong value"
    torch: tuple[str, ...] | None = None
    good: tuple[str, ...] = ()
    fix: Fix | None = None
    fixed_in: str | None = None
    fix_note: str = ""
    still_reported: bool = False
    macos: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    arch: tuple[str, ...] = ()
    capability: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    libraries: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    remedy: Remedy = "cpu"
    advice: str = ""
    probe: str | None = None
    intermittent: bool = False
    exhausts_memory: bool = False
    unsafe_to_run: bool = False
    evidence: Evidence | None = None
    checked: str | None = None
    condition: str = ""
    trigger: str = ""
    reported: str = ""
    affects: str = ""
    related: tuple[str, ...] = ()
    sources: tuple[str, ...] = ()
    builtin: bool = False

    @property
    def by_design(self) -> bool:
        return self.fix == "by design"

    @property
    def is_for_models(self) -> bool:
        return self.phases != ("metric",)

    @property
    def can_repair(self) -> bool:
        return self.remedy not in ("warn", "wrap")

    @property
    def device_type(self) -> str:
        """The type that torch gives the rule's device, or "any"."""
        return "cuda" if self.device == "rocm" else self.device

    @functools.cached_property
    def op_names(self) -> dict[str, str]:
        """The ops that the rule is about, each with the name that lists it. An op's in-place form comes with it."""
        in_place = {f"{op}_": op for op in self.ops if not op.endswith("_")}
        return in_place | {op: op for op in self.ops}

    def is_for(self, host: Host) -> bool:
        if self.device in ("any", host.device):
            return True
        # On AMD's GPUs the torch device is called cuda, so that is what a user would write.
        return not self.builtin and self.device == "cuda" and host.device == "rocm"

    def condition_for(self, op: str) -> Condition | None:
        return self.when.get(self.op_names.get(op, op))

    def fires_on(self, op: str, arguments: Mapping[str, object]) -> bool:
        """Return whether a call of one of `op_names` meets the conditions. Raise ConditionError if those are broken."""
        condition = self.condition_for(op)
        return condition is None or condition.holds(arguments)

    def status(self, host: Host) -> RuleStatus:
        """Return what the version ranges say, before any probe."""
        if not self.is_for(host) or not self._host_matches(host) or (self.good and _within(host.torch, self.good)):
            return RuleStatus.ABSENT
        if self.torch is None or (self.torch and _within(host.torch, self.torch)):
            return RuleStatus.KNOWN
        if self.fix is None:
            return RuleStatus.ABSENT
        if self.fixed_in is not None:
            if _within(host.torch, (f">={self.fixed_in}",), exactly=True):
                return RuleStatus.ABSENT if self.fix == "verified" else RuleStatus.DATED
            return RuleStatus.SUSPECTED
        return RuleStatus.SUSPECTED if self.fix == "open" or self.still_reported else RuleStatus.DATED

    def may_hold(self, torch_version: str) -> bool:
        """Return whether there is any host with this torch on which the fault may be."""
        return self.status(Host(self.device, torch_version)) is not RuleStatus.ABSENT

    def describe_fix(self, seen_on: str | None = None) -> str:
        """Name the fixing release, and never state an inference as a fact. `seen_on` is a torch that has it."""
        if seen_on and self.fixed_in and _within(seen_on, (f">={self.fixed_in}",), exactly=True):
            return f"It was thought to be fixed in torch {self.fixed_in}: please report it to PyTorch."
        if self.fix == "verified":
            return f"Fixed in torch {self.fixed_in}." if self.fixed_in else f"Fixed in {self.fix_note}"
        if self.fix == "inferred":
            return f"Probably fixed in torch {self.fixed_in} (inferred, not confirmed)."
        return {"open": "Not fixed yet.", "by design": "This is by design."}.get(self.fix or "", "No fix is known.")

    def describe_remedy(self) -> str:
        """Say what devicesafe does about the fault, and what the user can."""
        does_nothing = self.by_design or self.remedy == "warn" or (self.remedy == "wrap" and self.device != "any")
        if self.advice and does_nothing:
            return self.advice
        return f"devicesafe {REMEDIES[self.remedy].action}. {self.advice}".strip()

    def _host_matches(self, host: Host) -> bool:
        libraries = dict(host.libraries)
        ranges = [(host.macos, self.macos), (host.capability, self.capability)]
        ranges += [(libraries.get(name), wanted) for name, wanted in self.libraries.items()]
        if not all(_within(version, wanted) for version, wanted in ranges if wanted):
            return False
        if self.chips and host.chip and not any(_names_chip(host.chip, chip) for chip in self.chips):
            return False
        if self.arch and host.arch and host.arch.lower() not in self.arch:
            return False
        return host.cpu_features is None or set(self.cpu_features) <= set(host.cpu_features)


def _names_chip(chip: str, word: str) -> bool:
    return re.search(rf"(?<![a-z0-9]){re.escape(word)}(?![0-9])", chip, re.IGNORECASE) is not None


@functools.lru_cache(maxsize=1024)
def _within(version: str | None, ranges: tuple[str, ...], exactly: bool = False) -> bool:
    """Return whether `version` is in any of the ranges. Unless `exactly`, a nightly also counts as its release."""
    if version in (None, ABSENT):
        return version is None
    try:
        parsed = Version(str(version))
    except InvalidVersion:
        return not exactly
    forms = [parsed.public] if exactly else [parsed.public, parsed.base_version]
    return any(SpecifierSet(text).contains(form, prereleases=True) for text in ranges for form in forms)
