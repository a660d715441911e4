"""What one `wrap`, callback or `guard` works with: its options, catalogue, budget and log file."""

from __future__ import annotations

import fnmatch
import weakref
from typing import Any

import torch

from devicesafe._budget import Budget
from devicesafe._catalog.advisor import Advisor
from devicesafe._config import Config
from devicesafe._events import Event, log_file, record


class Scope:
    def __init__(self, config: Config) -> None:
        self.config = config
        self.advisor = Advisor(config)
        self.budget = Budget(config.audit_budget)
        self.rank: int | None = None  # where a trainer knows it better than torch.distributed
        self.left_alone: weakref.WeakValueDictionary[int, Any] = weakref.WeakValueDictionary()  # ignored metrics
        self.first_checks: set[tuple[str, str]] = set()

    def audits(self, device: torch.device) -> bool:
        return self.config.audit == "always" or (self.config.audit == "auto" and device.type != "cpu")

    def ignores_path(self, path: str) -> bool:
        """Whether `ignore` names this path, one above it, or its last parts. `*` is a wildcard."""
        dotted = f".{path.replace('[', '.').replace(']', '')}."
        patterns = (name.replace("[", ".").replace("]", "") for name in self.config.ignore)
        return any(fnmatch.fnmatchcase(dotted, f"*.{pattern}.*") for pattern in patterns)

    def log_file(self) -> log_file.LogFile | None:
        return log_file.log_file(self.config.log_file, self.rank) if self.config.log_file else None

    def emit(
        self, kind: str, subject: str, device: object, message: str, op: str | None = None, rule: str | None = None
    ) -> None:
        record(Event(kind, subject, op, rule, str(device), message), self.log_file())

    def __reduce__(self) -> tuple[object, ...]:
        return Scope, (self.config,)

    def __deepcopy__(self, memo: object) -> Scope:
        return self
