"""Lightning's two package names, and its private parts."""

from __future__ import annotations

import contextlib
import importlib
import sys
from collections.abc import Callable, Container, Iterator, Mapping
from contextlib import AbstractContextManager
from types import ModuleType
from typing import Any

import torch

from devicesafe._core import patches
from devicesafe._core.compat.inventory import Feature
from devicesafe._core.errors import MissingPackageError
from devicesafe._core.patches import Patch

_CALLERS = Patch(
    what="Lightning's callers of hooks",
    when="a Lightning stage lasts",
    why="To know of a batch before any callback does, to see the module's hooks, and to end the stage if "
    "another callback's `on_exception` raises",
    targets=(
        "lightning.pytorch.trainer.call:_call_callback_hooks",
        "lightning.pytorch.trainer.call:_call_lightning_module_hook",
        "lightning.pytorch.trainer.call:_call_lightning_datamodule_hook",
        "pytorch_lightning.trainer.call:_call_callback_hooks",
        "pytorch_lightning.trainer.call:_call_lightning_module_hook",
        "pytorch_lightning.trainer.call:_call_lightning_datamodule_hook",
    ),
)
_BATCH_MOVE = Patch(
    what="Lightning's `move_data_to_device`",
    when="a Lightning stage lasts",
    why="To move a batch that Lightning cannot. `batch_to_device` would take in the user's own hooks too",
    targets=("lightning.pytorch.core.hooks:move_data_to_device", "pytorch_lightning.core.hooks:move_data_to_device"),
)
_HOOK_CALLERS = ("_call_lightning_module_hook", "_call_lightning_datamodule_hook")
_CALLBACK_CALLER = "_call_callback_hooks"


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


def _private_apis() -> list[str]:
    names = ["core.hooks:move_data_to_device", *(f"trainer.call:{name}" for name in (*_HOOK_CALLERS, _CALLBACK_CALLER))]
    return [f"{package.__name__}.{name}" for package in PACKAGES for name in names]


FEATURE = Feature("Lightning", "This run is NOT protected:", _private_apis)


def _module(trainer: object, name: str) -> ModuleType:
    package = next(package for package in PACKAGES if isinstance(trainer, package.Trainer))
    return sys.modules[f"{package.__name__}.{name}"]


def wrap_batch_move(trainer: object, wrapper: patches.Wrapper) -> AbstractContextManager[None]:
    """Wrap the `move_data_to_device` that the default `transfer_batch_to_device` calls, for all trainers."""
    return _BATCH_MOVE.wrapped(_module(trainer, "core.hooks"), "move_data_to_device", wrapper)


def around_callbacks(
    trainer: object,
    names: Container[str],
    before: Callable[[str, tuple[object, ...]], None],
    after_exception: Callable[[], None],
) -> AbstractContextManager[None]:
    """Call `before(hook_name, args)` ahead of all callbacks for the hooks in `names`.

    `after_exception` follows their `on_exception`, even if one of them raises, and so keeps the rest from running.
    """

    def wrapper(original: Callable[..., None]) -> Callable[..., None]:
        def call_hooks(caller: object, hook_name: str, *args: object, **kwargs: object) -> None:
            if hook_name in names and caller is trainer:
                before(hook_name, args)
            try:
                original(caller, hook_name, *args, **kwargs)
            finally:
                if hook_name == "on_exception" and caller is trainer:
                    after_exception()

        return call_hooks

    return _CALLERS.wrapped(_module(trainer, "trainer.call"), _CALLBACK_CALLER, wrapper)


@contextlib.contextmanager
def around_hooks(
    trainer: object, names: Container[str], around: Callable[[str], AbstractContextManager[None] | None]
) -> Iterator[None]:
    """Enter `around(name)`, unless it is None, for each call of those hooks of the trainer's module and data module."""

    def wrapper(original: Callable[..., object]) -> Callable[..., object]:
        def call_hook(caller: object, hook_name: str, *args: object, **kwargs: object) -> object:
            if hook_name not in names or caller is not trainer or (block := around(hook_name)) is None:
                return original(caller, hook_name, *args, **kwargs)
            with block:
                return original(caller, hook_name, *args, **kwargs)

        return call_hook

    with contextlib.ExitStack() as stack:
        for name in _HOOK_CALLERS:
            stack.enter_context(_CALLERS.wrapped(_module(trainer, "trainer.call"), name, wrapper))
        yield


def allow_logging(module: torch.nn.Module, names: Mapping[int, str] | None) -> None:
    """Tell `self.log` the metrics that it may take, by id; or with None, let it look among the submodules again."""
    for each in module.modules():
        if isinstance(each, MODULES):
            vars(each)["_metric_attributes"] = names


def is_tuning(trainer: Any) -> bool:
    """Return whether this `fit` is the Tuner's, which ends after its trials."""
    return any(getattr(callback, "_early_exit", False) for callback in trainer.callbacks)


def is_csv_logger(logger: object) -> bool:
    return any(cls.__name__ == "CSVLogger" and cls.__module__.endswith(".csv_logs") for cls in type(logger).__mro__)
