"""The callback for MosaicML Composer."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable

import torch
from torch import Tensor

from devicesafe._core.compat import composer as composer_compat
from devicesafe._core.compat import inventory
from devicesafe._core.compat.composer import Callback, DeviceMPS, Event, Logger, State
from devicesafe._core.configuration import Config
from devicesafe._core.context import RunContext
from devicesafe._core.metrics import discovery, wrapping
from devicesafe._core.metrics.torchmetrics_adapter import adapter_of
from devicesafe._core.patches import Patch
from devicesafe._core.placement import NARROWER, DeviceMover
from devicesafe._core.terminal import warn
from devicesafe._core.trainers.callback import CallbackBase, Stage, other_callbacks
from devicesafe._core.trainers.update_metric import UpdateMetricAdapter

__all__ = ["DeviceSafe"]

_OUTPUTS = Patch(
    what="Composer's `state.device`, its `tensor_to_device`, and the model's `update_metric`",
    when="a Composer stage lasts",
    why="To keep outputs on mps, to narrow float64, and to protect the user's own `update_metric`",
)
_STARTS = ("init", "fit_start", "eval_start", "predict_start")
_PASSED_ON = ("fit_start", "epoch_start", "eval_start", "eval_end")  # to the checks


class DeviceSafe(CallbackBase, Callback):
    """Keeps every metric of a run right, on any device and at any precision, and logs what that took.

    Pass it as `Trainer(..., callbacks=[DeviceSafe()])`, with a `devicesafe.Config` or its options as keywords. On mps,
    evaluation's outputs stay on the device for as long as the metrics are sound there.
    """

    _run: _TrainerRun | None = None

    def __getstate__(self) -> dict[str, object]:
        return {**super().__getstate__(), "_run": None}

    def run_event(self, event: Event, state: State, logger: Logger) -> None:
        if event.value == "init":
            self._run = None
        if self._run is None and event.value in _STARTS and self._should_start(state.callbacks):
            if RunContext(self.config).supports(composer_compat.FEATURE):
                self._run = _TrainerRun(self.config, state, self._finish_stage)
            else:
                warn("devicesafe protects nothing with this release of Composer. See devicesafe.events().")
        if self._run is not None and (handler := getattr(self._run, f"on_{event.value}", None)):
            handler(state, logger)
        if self._run is not None and event.value in _PASSED_ON:
            self._run.tell_checks(event.value, logger)
        super().run_event(event, state, logger)

    def close(self, state: State, logger: Logger) -> None:
        if self._run is not None:
            self._run.finish_stage()


class _TrainerRun:
    """One trainer's life. Each `on_<event>` method is called at that Composer event."""

    def __init__(self, config: Config, state: State, summarise: Callable[[Stage], None]) -> None:
        self._config, self._finish_stage = config, summarise
        self._stage: Stage | None = None
        self._evaluation = contextlib.ExitStack()
        self._batch = contextlib.ExitStack()
        self._keeps_outputs = False
        if (trainer := composer_compat.calling_trainer(state)) is not None:
            composer_compat.on_failure(trainer, self.finish_stage)

    def finish_stage(self) -> None:
        self._batch.close()
        self._evaluation.close()
        stage, self._stage = self._stage, None
        if stage is not None:
            self._finish_stage(stage)

    def tell_checks(self, name: str, logger: Logger) -> None:
        if self._stage is not None:
            self._stage.notify(lambda check: check.on_trainer_hook(name, (logger,)))

    def on_init(self, state: State, logger: Logger) -> None:
        # Composer copies the model's metrics after this event, and the copies stay wrapped.
        context = RunContext(self._config)
        if context.supports(inventory.METRICS):
            for found in list(discovery.find({"model": state.model})):
                wrapping.protect(found.metric, found.path, context)

    def on_fit_start(self, state: State, logger: Logger) -> None:
        self.finish_stage()
        self._start("fit", state).metrics.scan()
        _set_options(state.train_metrics, computes_per_batch=True)

    def on_epoch_start(self, state: State, logger: Logger) -> None:
        if self._stage is not None:
            self._stage.metrics.scan()

    def on_batch_start(self, state: State, logger: Logger) -> None:
        if self._stage is not None:
            self._stage.begin_step(state.batch, is_training=True, is_last=lambda: _is_last(state))

    def on_eval_batch_start(self, state: State, logger: Logger) -> None:
        if self._stage is not None:
            batches = state.dataloader_len
            is_last = batches is not None and int(state.eval_timestamp.batch) + 1 == int(batches)
            self._stage.begin_step(state.batch, is_training=False, is_last=lambda: is_last)

    on_predict_batch_start = on_eval_batch_start

    def on_after_loss(self, state: State, logger: Logger) -> None:
        if self._stage is not None:
            self._stage.on_loss(state.loss)

    def on_after_backward(self, state: State, logger: Logger) -> None:
        if state.train_metrics:
            self._adapt_update_metric(state, expects_cpu=False)

    def on_eval_start(self, state: State, logger: Logger) -> None:
        stage = self._stage or self._start("eval", state)
        self._keeps_outputs = isinstance(state.device, DeviceMPS)
        if self._keeps_outputs:
            self._evaluation.enter_context(_OUTPUTS.wrapped(state, "device", composer_compat.StandIn))
        stage.metrics.scan()
        metrics = state.eval_metrics.get(state.dataloader_label)
        _set_options(metrics, results_to_cpu=self._keeps_outputs, computes_per_batch=False)

    def on_eval_after_forward(self, state: State, logger: Logger) -> None:
        self._adapt_update_metric(state, expects_cpu=self._keeps_outputs)

    def on_after_train_batch(self, state: State, logger: Logger) -> None:
        self._batch.close()

    def on_batch_end(self, state: State, logger: Logger) -> None:
        self._batch.close()
        if self._stage is not None:
            self._stage.end_step()

    on_eval_batch_end = on_predict_batch_end = on_batch_end

    def on_predict_start(self, state: State, logger: Logger) -> None:
        if self._stage is None:
            self._start("predict", state).metrics.scan()

    def on_predict_end(self, state: State, logger: Logger) -> None:
        if self._stage is not None and self._stage.name == "predict":
            self.on_fit_end(state, logger)

    def on_eval_end(self, state: State, logger: Logger) -> None:
        self._evaluation.close()
        if self._stage is not None and self._stage.name == "eval":
            self.on_fit_end(state, logger)

    def on_fit_end(self, state: State, logger: Logger) -> None:
        stage = self._stage
        self.finish_stage()
        if stage is not None and stage.counts():
            logger.log_metrics(stage.counts())

    def _start(self, name: str, state: State) -> Stage:
        device = state.device.tensor_to_device(torch.empty(0)).device
        roots = functools.partial(_roots, state)
        context = RunContext(self._config)
        stage = self._stage = Stage(context, name, state.model, device, roots, framework="composer", trainer=state)
        if isinstance(state.device, DeviceMPS):
            stage.hold(_OUTPUTS.method_replaced(state.device, "tensor_to_device", _move_and_narrow))
        return stage

    def _adapt_update_metric(self, state: State, expects_cpu: bool) -> None:
        self._batch.close()
        model = composer_compat.original_model(state)
        adapter = UpdateMetricAdapter(
            is_trusted=composer_compat.is_composers_own(model.update_metric), expects_cpu=expects_cpu
        )
        self._batch.enter_context(_OUTPUTS.method_replaced(model, "update_metric", adapter))


def _is_last(state: State) -> bool:
    """Return whether a training batch ends its epoch, or the whole run."""
    time, end = state.timestamp, state.max_duration
    if end is not None and end.unit.value == "ba" and int(time.batch) + 1 == end.value:
        return True
    return state.dataloader_len is not None and int(time.batch_in_epoch) + 1 == int(state.dataloader_len)


def _roots(state: State) -> dict[str, object]:
    roots = {f"train_metrics.{name}": metric for name, metric in (state.train_metrics or {}).items()}
    for label, metrics in state.eval_metrics.items():
        roots |= {f"eval_metrics.{label}.{name}": metric for name, metric in metrics.items()}
    return {**roots, "model": state.model, **other_callbacks(state.callbacks)}


def _set_options(metrics: object, **options: bool) -> None:
    for found in discovery.find({"": metrics}):
        if (adapter := adapter_of(found.metric)) is not None:
            adapter.set_options(**options)


def _move_and_narrow(tensor_to_device: Callable[[Tensor], Tensor], tensor: Tensor) -> Tensor:
    """Move a tensor of a batch as Composer does, with float64 narrowed for a device that lacks it."""
    if tensor.dtype not in NARROWER:
        return tensor_to_device(tensor)
    mover = DeviceMover(torch.device("mps"))
    moved = mover(tensor)
    mover.report("batch")
    return moved
