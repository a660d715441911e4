"""One entry of the catalogue, and what it says about a host."""

from __future__ import annotations

import dataclasses
import enum
import re
from collections.abc import Mapping
from typing import Any

from packaging.specifiers import SpecifierSet
from packaging.version import InvalidVersion, Version

from devicesafe._catalog.conditions import Condition
from devicesafe._catalog.host import ABSENT, Host

REMEDIES = {
    "cpu": "runs the op on the CPU",
    "contiguous": "gives the op contiguous copies of its arguments",
    "upcast": "runs the op in float32",
    "blocking": "makes the copy blocking",
    "attention": "computes attention with the math backend, on the device",
    "unfused": "composes the op from simpler ones, on the device",
    "split": "does the long matmul in pieces, on the device",
    "patch": "works around it in place",
    "wrap": "keeps the metric in float32 or better, once it is wrapped",
    "warn": "cannot repair it",
}
FIXES = ("verified", "inferred", "unknown", "open", "by design")
EVIDENCE = ("reported", "measured")
PHASES = ("forward", "backward", "optimizer", "transfer", "metric", "compile")


class Standing(enum.Enum):
    """How much is known about a fault on one host."""

    ABSENT = "absent"
    DATED = "dated"  # unconfirmed, and no longer being reported
    SUSPECTED = "suspected"  # unconfirmed, and open or reported on a later release
    KNOWN = "known"  # a version reported or verified bad, or a user's own rule
    SHOWN = "shown"  # its probe failed here

    @property
    def proven(self) -> bool:
        return self in (Standing.KNOWN, Standing.SHOWN)

    @property
    def live(self) -> bool:
        """Enough to move a metric to the CPU, or to warn about a model's op."""
        return self.proven or self is Standing.SUSPECTED


@dataclasses.dataclass(frozen=True, eq=False)
class Rule:
    """A fault. `docs/rule-files.md` describes each field."""

    id: str
    device: str
    summary: str
    ops: tuple[str, ...] = ()
    when: Mapping[str, Condition] = dataclasses.field(default_factory=dict)  # by op
    phases: tuple[str, ...] = ()
    symptom: str = "wrong value"
    torch: tuple[str, ...] | None = None
    good: tuple[str, ...] = ()
    fix: str | None = None
    fixed_in: str | None = None
    fix_note: str = ""
    still_reported: bool = False
    macos: tuple[str, ...] = ()
    chips: tuple[str, ...] = ()
    arch: tuple[str, ...] = ()
    capability: tuple[str, ...] = ()
    cpu_features: tuple[str, ...] = ()
    libraries: Mapping[str, tuple[str, ...]] = dataclasses.field(default_factory=dict)
    remedy: str = "cpu"
    advice: str = ""
    probe: str | None = None
    intermittent: bool = False
    evidence: str | None = None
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

    def is_for(self, host: Host) -> bool:
        # On AMD's GPUs the torch device is called cuda, so that is what a user would write.
        return self.device in ("any", host.device) or (not self.builtin, self.device, host.device) == _USER_ROCM

    def fires_on(self, op: str, arguments: Mapping[str, Any]) -> bool:
        """Whether a call of `op`, one of `self.ops`, meets the conditions on its arguments."""
        return op not in self.when or self.when[op].holds(arguments)

    def standing(self, host: Host) -> Standing:
        """What the version ranges say, before any probe."""
        if not self.is_for(host) or not self._host_matches(host) or (self.good and _within(host.torch, self.good)):
            return Standing.ABSENT
        if self.torch is None or (self.torch and _within(host.torch, self.torch)):
            return Standing.KNOWN
        if self.fix is None:
            return Standing.ABSENT
        if self.fixed_in is not None:
            if _within(host.torch, (f">={self.fixed_in}",), exactly=True):
                return Standing.ABSENT if self.fix == "verified" else Standing.DATED
            return Standing.SUSPECTED
        return Standing.SUSPECTED if self.fix == "open" or self.still_reported else Standing.DATED

    def may_hold(self, torch_version: str) -> bool:
        """Whether there is any host with this torch on which the fault may be."""
        return self.standing(Host(self.device, torch_version)) is not Standing.ABSENT

    def describe_fix(self, seen_on: str | None = None) -> str:
        """The fixing release, in words that never state an inference as a fact. `seen_on` is a torch that has it."""
        if seen_on and self.fixed_in and _within(seen_on, (f">={self.fixed_in}",), exactly=True):
            return f"It was thought to be fixed in torch {self.fixed_in}: please report it to PyTorch."
        if self.fix == "verified":
            return f"Fixed in torch {self.fixed_in}." if self.fixed_in else f"Fixed in {self.fix_note}"
        if self.fix == "inferred":
            return f"Probably fixed in torch {self.fixed_in} (inferred, not confirmed)."
        return {"open": "Not fixed yet.", "by design": "This is by design."}.get(self.fix or "", "No fix is known.")

    def _host_matches(self, host: Host) -> bool:
        libraries = dict(host.libraries)
        ranges = [(host.macos, self.macos), (host.capability, self.capability)]
        ranges += [(libraries.get(name), wanted) for name, wanted in self.libraries.items()]
        if not all(_within(version, wanted) for version, wanted in ranges if wanted):
            return False
        if self.chips and host.chip and not any(_names(host.chip, chip) for chip in self.chips):
            return False
        if self.arch and host.arch and host.arch.lower() not in self.arch:
            return False
        return host.cpu_features is None or set(self.cpu_features) <= set(host.cpu_features)


_USER_ROCM = (True, "cuda", "rocm")


def _names(chip: str, word: str) -> bool:
    return re.search(rf"(?<![a-z0-9]){re.escape(word)}(?![0-9])", chip, re.IGNORECASE) is not None


def _within(version: str | None, ranges: tuple[str, ...], exactly: bool = False) -> bool:
    """Whether `version` is in any of the ranges. Unless `exactly`, a nightly also counts as its release."""
    if version in (None, ABSENT):
        return version is None
    try:
        parsed = Version(str(version))
    except InvalidVersion:
        return not exactly
    forms = [parsed.public] if exactly else [parsed.public, parsed.base_version]
    return any(SpecifierSet(text).contains(form, prereleases=True) for text in ranges for form in forms)
