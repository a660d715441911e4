"""What one `wrap` or one run works with: its options, rules, budget and events, and the checks that are on."""

from __future__ import annotations

import contextlib
import dataclasses
import fnmatch
import functools
import importlib
import itertools
import sys
import weakref
from collections.abc import Callable, Hashable, Iterator, Mapping
from typing import Any, TypeVar

import torch

from devicesafe._core import configuration
from devicesafe._core.check_table import CHECKS
from devicesafe._core.compat import distributed, inventory
from devicesafe._core.configuration import Config
from devicesafe._core.errors import DeviceSafeError, log_swallowed
from devicesafe._core.events import LEVELS, Code, Event, log_file, recording
from devicesafe._core.rules.conditions import ConditionError
from devicesafe._core.rules.index import RuleIndex
from devicesafe._core.rules.rules import Rule
from devicesafe._core.sampling import Budget
from devicesafe._core.terminal import warn
from devicesafe._core.text import brief

P = TypeVar("P")
T = TypeVar("T")

_numbers = itertools.count()


class RunContext:
    """Making one reads the rule files, and raises if one is broken. `rank` is for a trainer that knows it early."""

    def __init__(self, config: Config, rank: int | None = None) -> None:
        self.config, self.number = config, next(_numbers)
        self.rules = RuleIndex(config, self._report_broken_rule)
        self.budget = Budget(config.audit_budget)
        self.tally = recording.Tally()
        self.ignored_metrics: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
        self.metric_kinds: dict[Hashable, Any] = {}  # `metrics/kin.py` fills it
        self.broken_checks: dict[str, str] = {}  # those that have been switched off, each with its message
        # Where its run is: the stage's name, and the number of the latest training step, or 0 before the first.
        self.during: str | None = None
        self.step = 0
        self._rank = rank

    def has_check(self, name: str) -> bool:
        return name in self.config.checks and name not in self.broken_checks

    def make_checks(self, factory: str, owner: object) -> dict[str, Any]:
        """Import each check that is on, and return what its `for_run` or `for_metric` makes for `owner`, by name."""

        def make(module: str) -> object:
            function = getattr(importlib.import_module(module), factory, None)
            return None if function is None else function(owner)

        return self.call_each({name: CHECKS[name] for name in self.config.checks}, make)

    def call_each(self, parts: Mapping[str, P], hook: Callable[[P], T | None]) -> dict[str, T]:
        """Call a hook on a part of each check that is on. Return the answers that are not None, by the check's name."""
        answers = {}
        for name, part in parts.items():
            if name not in self.broken_checks:
                try:
                    if (answer := hook(part)) is not None:
                        answers[name] = answer
                except Exception as error:
                    self.switch_off(name, error)
        return answers

    def switch_off(self, name: str, error: Exception) -> None:
        """Call no more hooks of a check that has raised, and say so. An error that `on_fault` asks for is raised."""
        if isinstance(error, DeviceSafeError):
            raise error
        log_swallowed(error)
        if name not in self.broken_checks:
            message = f"The check {name!r} broke, and is off for the rest of this run ({brief(error)})."
            self.broken_checks[name] = message
            code = getattr(sys.modules.get(CHECKS[name]), "CODE_IF_BROKEN", Code.CHECK_BROKE)
            self.emit(code, f"the check {name}", "any", message)

    def should_audit(self, device: torch.device) -> bool:
        """Return whether ops on this device are to be compared with a reference."""
        is_wanted = self.config.audit == "always" or (self.config.audit == "auto" and device.type != "cpu")
        return is_wanted and self.has_check("ops")

    def ignores_path(self, path: str) -> bool:
        """Return whether `ignore` names this path, one above it, or its last parts. `*` is a wildcard."""
        dotted = f".{_with_dots(path)}."
        return any(fnmatch.fnmatchcase(dotted, f"*.{_with_dots(name)}.*") for name in self.config.ignore)

    @functools.cached_property
    def has_user_rules_for_cpu(self) -> bool:
        return any(not rule.builtin and rule.device in ("cpu", "any") for rule in self.rules.rules)

    @property
    def rank(self) -> int:
        return distributed.global_rank() if self._rank is None else self._rank

    def log_file(self) -> log_file.LogFile | None:
        path = configuration.log_path(self.config)
        return None if path is None else log_file.writer_for(path, self.rank)

    def sinks(self) -> list[recording.Sink]:
        file = self.log_file()
        return [self.tally] if file is None else [self.tally, file]

    def emit(
        self, code: Code, subject: str, device: object, message: str, op: str | None = None, rule: str | None = None
    ) -> None:
        self.record(Event.of(code, subject, device, message, op, rule))

    def record(self, event: Event) -> None:
        if event.kind not in LEVELS:
            raise ValueError(f"an event's kind must be one of {', '.join(LEVELS)}, not {event.kind!r}")
        if event.is_warning and event.key not in self.tally:
            event = dataclasses.replace(event, during=self.during, step=self.step or None)
        recording.record(event, self.sinks())

    @contextlib.contextmanager
    def listening(self) -> Iterator[None]:
        """Count every event of this thread as this run's during the block, and bring the log up to date after it."""
        if (file := self.log_file()) is not None:
            file.start()
        try:
            with recording.listening(self.sinks()):
                yield
        finally:
            log_file.flush_all()

    def supports(self, feature: inventory.Feature) -> bool:
        """Return whether the private APIs that a feature needs can be relied on, and emit an event if not."""
        if inventory.is_untested(feature):
            message = (
                f"torch {torch.__version__} is newer than {inventory.NEWEST_TESTED_TORCH}, the last release that "
                "devicesafe was tested with. So ops and compiled graphs are NOT checked, listed faults are NOT "
                "repaired, steps that the device refuses are NOT cured, "
                "and ops are NOT watched for 16-bit trouble. Metrics still run in float32, on their device "
                "or else on the CPU. Upgrade devicesafe, or go back to an earlier release of torch."
            )
            self.emit(Code.TORCH_UNTESTED, "torch", "any", message)
            return False
        moved = inventory.moved(feature)
        if moved:
            message = (
                f"{feature.without_it} devicesafe needs {', '.join(moved)}, which this release no longer has. "
                "Upgrade devicesafe, or go back to an earlier release of that library."
            )
            self.emit(Code.API_MOVED, feature.label, "any", message)
        return not moved

    @functools.cached_property
    def can_watch_ops(self) -> bool:
        return self.supports(inventory.OPS)

    def _report_broken_rule(self, rule: Rule, device: torch.device, error: ConditionError) -> None:
        message = (
            f"The rule {rule.id} does NOT apply to a call for which its condition fails: {error}. Mend its `when`."
        )
        self.emit(Code.RULE_BROKEN, "rules", device, message, rule=rule.id)
        warn(f"devicesafe: {message}")

    def __reduce__(self) -> tuple[object, ...]:
        return RunContext, (self.config,)

    def __deepcopy__(self, memo: object) -> RunContext:
        return self


def _with_dots(path: str) -> str:
    return path.replace("[", ".").replace("]", "")
