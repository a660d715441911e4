"""The callback for PyTorch Lightning, under either of its package names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from devicesafe import _trees
from devicesafe._compat import lightning as _lightning
from devicesafe._compat.patching import patched
from devicesafe._context import Scope
from devicesafe._errors import brief, warn
from devicesafe._metrics.guard import guard_of
from devicesafe._placement import CPU, Placer
from devicesafe._trainers.session import CallbackBase, Monitor

__all__ = ["DeviceSafe"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
else:
    _Callback = type("_Callback", _lightning.CALLBACKS, {})

# What Lightning raises for a frozen dataclass, float64 on mps, and a cyclic batch.
_BATCH_ERRORS = (ValueError, TypeError, RecursionError)


class DeviceSafe(CallbackBase, _Callback):
    """Keeps every metric of a run right, on any device and at any precision, and logs what that took.

    >>> from lightning.pytorch import Trainer
    >>> trainer = Trainer(callbacks=[DeviceSafe()], logger=False, enable_checkpointing=False)

    It takes a `devicesafe.Config`, or its options as keywords. It adds nothing to checkpoints.
    """

    def setup(self, trainer: Any, pl_module: Any, stage: str) -> None:
        if not self._leads(trainer.callbacks):
            return

        def roots() -> dict[str, Any]:
            callbacks = {f"callbacks.{i}.{type(c).__name__}": c for i, c in enumerate(trainer.callbacks)}
            others = {path: each for path, each in callbacks.items() if not isinstance(each, CallbackBase)}
            return {"": pl_module, "datamodule": trainer.datamodule, **others}

        stage = getattr(stage, "value", stage)
        monitor = self._monitor = Monitor(Scope(self.config), stage, roots, trainer.global_rank)
        monitor.on_change = functools.partial(_allow_logging, monitor, pl_module)
        monitor.stack.callback(_lightning.allow_logging, pl_module, None)
        plugin, hooks = trainer.precision_plugin, _lightning.hooks_module(trainer)
        for owner, name, replacement in (
            # No public hook sits between the making of metrics and their cast to 16 bits.
            (plugin, "convert_module", _scan_first),
            (plugin, "convert_input", _convert_input),
            (hooks, "move_data_to_device", _move_batch),
        ):
            stock = getattr(owner, name)
            monitor.stack.enter_context(patched(owner, name, functools.partial(replacement, monitor, stock)))
        monitor.guard_steps(pl_module, trainer.strategy.root_device)
        monitor.scan()

    def _scan(self, trainer: Any, pl_module: Any) -> None:
        if self._monitor is not None:
            self._monitor.end_batch()
            self._monitor.scan()

    on_fit_start = on_train_start = on_validation_start = on_test_start = on_predict_start = _scan

    def _begin_batch(self, trainer: Any, pl_module: Any, batch: Any, *args: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            self._monitor.begin_batch(batch, trainer.training)

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch

    def _end_batch(self, *args: Any, **kwargs: Any) -> None:
        if self._monitor is not None:
            self._monitor.end_batch()

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_train_epoch_end = _end_batch  # a module may skip a batch after it has begun

    def teardown(self, trainer: Any, pl_module: Any, stage: str) -> None:
        self._finish(trainer)

    def on_exception(self, trainer: Any, pl_module: Any, exception: BaseException) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Any) -> None:
        monitor, self._monitor = self._monitor, None
        if monitor is None:
            return
        monitor.finish()
        for metric in monitor.metrics():
            guard = guard_of(metric)
            if guard is not None and guard.followed:  # Lightning has just moved the others back
                guard.followed = False
                metric.to(CPU)
        if trainer.is_global_zero and (counts := monitor.counts()):
            for logger in trainer.loggers:
                _log(logger, monitor, counts, trainer.global_step)


def _log(logger: Any, monitor: Monitor, counts: dict[str, float], step: int) -> None:
    try:
        logger.log_metrics(counts, step=step)
        if add_text := getattr(type(getattr(logger, "experiment", None)), "add_text", None):
            # Indented, so that TensorBoard shows names as text and not as Markdown.
            text = "\n".join(f"    {event}" for event in monitor.events())
            add_text(logger.experiment, f"devicesafe/{monitor.stage}", text, step)
        logger.save()
    except Exception as error:
        warn(f"devicesafe could not write to {type(logger).__name__} ({brief(error)}). See devicesafe.events().")


def _allow_logging(monitor: Monitor, pl_module: Any) -> None:
    """`self.log` refuses a metric that is no submodule."""
    if monitor.newborn or not all(each.registered for each in monitor.found):
        names = {key: type(metric).__name__ for key, metric in monitor.newborn.items()}
        _lightning.allow_logging(pl_module, names | {id(each.metric): each.path for each in monitor.found})


def _scan_first(monitor: Monitor, convert_module: Callable[[Any], Any], module: Any) -> Any:
    monitor.scan()
    return convert_module(module)


def _convert_input(monitor: Monitor, convert_input: Callable[[Any], Any], batch: Any) -> Any:
    converted = None
    with contextlib.suppress(*_BATCH_ERRORS):
        converted = convert_input(batch)
    if converted is None:
        converted = _trees.map_tensors(batch, convert_input)
    monitor.rounding.note(batch, converted)
    return converted


def _move_batch(monitor: Monitor, move_data_to_device: Callable[..., Any], batch: Any, device: Any) -> Any:
    try:
        return move_data_to_device(batch, device)
    except _BATCH_ERRORS:
        pass
    placer = Placer(torch.device(device))
    batch = placer(batch)
    placer.report("batch")
    return batch
