"""The callback for PyTorch Lightning, under either of its package names."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import TYPE_CHECKING

import torch

from devicesafe._core import configuration
from devicesafe._core.compat import lightning as lightning_compat
from devicesafe._core.context import RunContext
from devicesafe._core.terminal import warn
from devicesafe._core.text import brief
from devicesafe._core.trainers.callback import CallbackBase, Stage, other_callbacks
from devicesafe._core.trainers.lightning_batches import PLUGIN, LightningBatches

__all__ = ["DeviceSafe"]

if TYPE_CHECKING:
    from lightning.pytorch import Callback as _Callback
    from lightning.pytorch import LightningModule, Trainer
    from lightning.pytorch.loggers import Logger
else:
    _Callback = type("_Callback", lightning_compat.CALLBACKS, {})

# The hooks outside a step in which modules commonly compute.
_WATCHED_HOOKS = frozenset(
    {
        *("on_before_batch_transfer", "on_after_batch_transfer", "on_train_batch_end"),
        *("on_validation_batch_end", "on_test_batch_end"),
        *("on_train_epoch_end", "on_validation_epoch_end", "on_test_epoch_end", "on_predict_epoch_end"),
    }
)

# Whether training steps begin or end at each of these hooks. Those between two steps count as a part of them.
_STEP_BOUNDS = {"on_train_batch_start": True, "on_train_epoch_end": False, "on_validation_start": False}

# The hooks that checks are told of before any callback, since other callbacks may update metrics.
_TRAINER_HOOKS = frozenset(
    {
        *_STEP_BOUNDS,
        *(f"on_{stage}_batch_start" for stage in ("validation", "test", "predict")),
        *("on_train_batch_end", "on_validation_epoch_end", "on_test_epoch_end", "on_validation_end", "on_test_end"),
        "on_train_epoch_start",
    }
)


class DeviceSafe(CallbackBase, _Callback):
    """Keeps every metric of a run right, on any device and at any precision, and logs what that took.

    >>> from lightning.pytorch import Trainer
    >>> trainer = Trainer(callbacks=[DeviceSafe()], logger=False, enable_checkpointing=False)

    It takes a `devicesafe.Config`, or its options as keywords. It adds nothing to checkpoints.
    """

    _is_tuning = False

    def setup(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        if not self._should_start(trainer.callbacks):  # type: ignore[attr-defined]
            return
        self._is_tuning = lightning_compat.is_tuning(trainer)
        # A search for the learning rate diverges on purpose, so its events stay out of the log that gates read.
        config = configuration.resolve(self.config, {"log_file": ""}) if self._is_tuning else self.config
        context = RunContext(config, trainer.global_rank)
        if not context.supports(lightning_compat.FEATURE):
            warn("devicesafe protects nothing with this release of Lightning. See devicesafe.events().")
            return
        run = self._stage = Stage(
            context,
            getattr(stage, "value", stage),
            pl_module,
            trainer.strategy.root_device,
            functools.partial(_roots, trainer, pl_module),
            functools.partial(lightning_compat.allow_logging, pl_module),  # `self.log` takes only submodules
            framework="lightning",
            trainer=trainer,
        )

        def before_hook(name: str, args: tuple[object, ...]) -> None:
            if name in _STEP_BOUNDS:
                run.set_in_training_step(_STEP_BOUNDS[name])
            if name.endswith("_epoch_end"):  # a loader with no length does not tell which batch is its last
                run.refusals.on_epoch_end()
            run.notify(lambda check: check.on_trainer_hook(name, args))

        endings = contextlib.ExitStack()
        endings.callback(lightning_compat.allow_logging, pl_module, None)
        finish = functools.partial(self._finish, trainer)
        run.hold(
            endings,
            LightningBatches(run).followed(),
            PLUGIN.method_replaced(trainer.precision_plugin, "convert_module", functools.partial(_convert_module, run)),
            lightning_compat.around_callbacks(trainer, _TRAINER_HOOKS, before_hook, finish),
            lightning_compat.around_hooks(trainer, _WATCHED_HOOKS, run.watching_module_hook),
        )
        run.metrics.scan()

    def _scan(self, trainer: Trainer, pl_module: LightningModule) -> None:
        if self._stage is not None:
            self._stage.end_step()
            self._stage.metrics.scan()

    on_fit_start = on_train_start = on_validation_start = on_test_start = on_predict_start = _scan

    def _begin_batch(
        self, trainer: Trainer, pl_module: LightningModule, batch: object, batch_idx: int, dataloader_idx: int = 0
    ) -> None:
        if self._stage is not None:
            self._stage.begin_step(batch, trainer.training, lambda: _is_last(trainer, batch_idx, dataloader_idx))

    on_train_batch_start = on_validation_batch_start = on_test_batch_start = on_predict_batch_start = _begin_batch

    def _end_batch(self, *args: object, **kwargs: object) -> None:
        if self._stage is not None:
            self._stage.end_step(hooks_follow=True)

    def on_before_backward(self, trainer: Trainer, pl_module: LightningModule, loss: torch.Tensor) -> None:
        if self._stage is not None:
            self._stage.on_loss(loss)

    on_train_batch_end = on_validation_batch_end = on_test_batch_end = on_predict_batch_end = _end_batch
    on_train_epoch_end = _end_batch  # a module may skip a batch after it has begun

    def teardown(self, trainer: Trainer, pl_module: LightningModule, stage: str) -> None:
        self._finish(trainer)

    def on_exception(self, trainer: Trainer, pl_module: LightningModule, exception: BaseException) -> None:
        self._finish(trainer)

    def _finish(self, trainer: Trainer) -> None:
        stage, self._stage = self._stage, None
        if stage is None:
            return
        if self._is_tuning:
            stage.finish_as_trial()
        else:
            self._finish_stage(stage)
        for _, adapter in stage.metrics.wrapped():
            adapter.undo_auto_move()  # Lightning has just moved the others back
        if trainer.is_global_zero and stage.counts():
            for logger in trainer.loggers:
                # New columns would make a CSVLogger rewrite its file, and a new row is what `df.iloc[-1]` would read.
                if not lightning_compat.is_csv_logger(logger):
                    _log(logger, stage, trainer.global_step)


def _roots(trainer: Trainer, pl_module: LightningModule) -> dict[str, object]:
    return {"": pl_module, "datamodule": trainer.datamodule, **other_callbacks(trainer.callbacks)}  # type: ignore[attr-defined]


def _log(logger: Logger, stage: Stage, step: int) -> None:
    try:
        logger.log_metrics(stage.counts(), step=step)
        experiment = getattr(logger, "experiment", None)
        if add_text := getattr(type(experiment), "add_text", None):
            # Indented, so that TensorBoard shows names as text and not as Markdown.
            text = "\n".join(f"    {event}" for event in stage.context.tally.events())
            add_text(experiment, f"devicesafe/{stage.name}", text, step)
        logger.save()
    except Exception as error:
        warn(f"devicesafe could not write to {type(logger).__name__} ({brief(error)}). See devicesafe.events().")


def _convert_module(stage: Stage, convert_module: Callable[[object], object], module: object) -> object:
    """No public hook sits between the making of metrics and their cast to 16 bits."""
    stage.metrics.scan()
    stage.notify(lambda check: check.on_trainer_hook("before_cast", ()))
    converted = convert_module(module)
    stage.notify(lambda check: check.on_trainer_hook("after_cast", ()))
    return converted


def _is_last(trainer: Trainer, index: int, loader_index: int) -> bool:
    """Return whether a batch ends its epoch, or the whole run."""
    if trainer.training:
        ends_run = trainer.global_step + 1 == trainer.max_steps and (index + 1) % trainer.accumulate_grad_batches == 0
        return trainer.is_last_batch or index + 1 == trainer.num_training_batches or ends_run
    if trainer.sanity_checking or trainer.predicting:
        return False
    counts = trainer.num_test_batches if trainer.testing else trainer.num_val_batches
    return loader_index < len(counts) and index + 1 == counts[loader_index]
