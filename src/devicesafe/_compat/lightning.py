"""Lightning's two package names, and its private parts."""

from __future__ import annotations

import importlib
import sys
from collections.abc import Mapping
from types import ModuleType
from typing import Any

from devicesafe._errors import MissingPackageError


def _packages() -> list[ModuleType]:
    found, failure = [], None
    # Each package points a shared helper at its own logger on import. The one that the user has imported keeps it.
    loggers = []
    for name in sorted(("lightning.pytorch", "pytorch_lightning"), key=lambda name: name not in sys.modules):
        try:
            found.append(importlib.import_module(name))
        except ImportError as error:
            failure = failure or error
        else:
            shared: Any = importlib.import_module("lightning_utilities.core.rank_zero")
            loggers.append(shared.log)
            shared.log = loggers[0]
    if not found:
        raise MissingPackageError("devicesafe.lightning needs Lightning. Run: pip install lightning") from failure
    return found


PACKAGES = _packages()
CALLBACKS = tuple(dict.fromkeys(package.Callback for package in PACKAGES))
MODULES = tuple(package.LightningModule for package in PACKAGES)


def hooks_module(trainer: Any) -> Any:
    """The module whose `move_data_to_device` the default `transfer_batch_to_device` calls."""
    package = next(package for package in PACKAGES if isinstance(trainer, package.Trainer))
    return sys.modules[f"{package.__name__}.core.hooks"]


def allow_logging(module: Any, names: Mapping[int, str] | None) -> None:
    """Tell `self.log` the metrics that it may take, by id; or with None, let it look among the submodules again."""
    for each in module.modules():
        if isinstance(each, MODULES):
            each._metric_attributes = names
