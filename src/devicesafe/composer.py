"""The callback for MosaicML Composer."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from typing import Any

import torch

from devicesafe import _compat
from devicesafe._compat import composer as _composer
from devicesafe._compat.patching import patched
from devicesafe._context import Scope
from devicesafe._metrics import discovery, wrapping
from devicesafe._metrics.guard import Guard, guard_of
from devicesafe._placement import NARROWER, Placer
from devicesafe._trainers.session import CallbackBase, Monitor
from devicesafe._trainers.update_metric import Handover

__all__ = ["DeviceSafe"]

_STARTS = ("init", "fit_start", "eval_start", "predict_start")


class DeviceSafe(CallbackBase, _composer.Callback):
    """Keeps every metric of a run right, on any device and at any precision, and logs what that took.

    Pass it as `Trainer(..., callbacks=[DeviceSafe()])`, with a `devicesafe.Config` or its options as keywords. On mps,
    evaluation's outputs stay on the device for as long as the metrics are sound there.
    """

    _run: _Run | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**super().__getstate__(), "_run": None}

    def run_event(self, event: Any, state: Any, logger: Any) -> None:
        if event.value == "init":
            self._run = None
        if self._run is None and event.value in _STARTS and self._leads(state.callbacks):
            self._run = _Run(Scope(self.config), state)
        if self._run is not None and (handler := getattr(self._run, f"on_{event.value}", None)):
            handler(state, logger)
        super().run_event(event, state, logger)

    def close(self, state: Any, logger: Any) -> None:
        if self._run is not None:
            self._run.abandon()


class _Run:
    """One trainer's life. Each `on_<event>` method is called at that Composer event."""

    def __init__(self, scope: Scope, state: Any) -> None:
        self.scope = scope
        self.monitor: Monitor | None = None
        self.evaluation = contextlib.ExitStack()
        self.batch = contextlib.ExitStack()
        self.keeps_outputs = False
        if (trainer := _composer.calling_trainer(state)) is not None:
            _composer.on_failure(trainer, self.abandon)

    def abandon(self) -> None:
        self.batch.close()
        self.evaluation.close()
        monitor, self.monitor = self.monitor, None
        if monitor is not None:
            monitor.finish()

    def on_init(self, state: Any, logger: Any) -> None:
        # Composer copies the model's metrics after this event, and the copies stay wrapped.
        for each in discovery.find({"model": state.model}):
            wrapping.protect(each.metric, each.path, self.scope)

    def on_fit_start(self, state: Any, logger: Any) -> None:
        self.abandon()
        self._start("fit", state).scan()
        for guard in _guards(state.train_metrics):
            guard.per_batch = True

    def on_epoch_start(self, state: Any, logger: Any) -> None:
        if self.monitor is not None:
            self.monitor.scan()

    def on_batch_start(self, state: Any, logger: Any) -> None:
        if self.monitor is not None:
            self.monitor.begin_batch(state.batch, is_training=True)

    def on_eval_batch_start(self, state: Any, logger: Any) -> None:
        if self.monitor is not None:
            self.monitor.begin_batch(state.batch, is_training=False)

    on_predict_batch_start = on_eval_batch_start

    def on_after_backward(self, state: Any, logger: Any) -> None:
        if state.train_metrics:
            self._hand_over(state, expects_cpu=False)

    def on_eval_start(self, state: Any, logger: Any) -> None:
        monitor = self.monitor or self._start("eval", state)
        self.keeps_outputs = isinstance(state.device, _composer.DeviceMPS)
        if self.keeps_outputs:
            self.evaluation.enter_context(patched(state, "device", _composer.StandIn(state.device)))
        monitor.scan()
        for guard in _guards(state.eval_metrics.get(state.dataloader_label)):
            guard.results_to_cpu, guard.per_batch = self.keeps_outputs, False

    def on_eval_after_forward(self, state: Any, logger: Any) -> None:
        self._hand_over(state, expects_cpu=self.keeps_outputs)

    def on_after_train_batch(self, state: Any, logger: Any) -> None:
        self.batch.close()

    def on_batch_end(self, state: Any, logger: Any) -> None:
        self.batch.close()
        if self.monitor is not None:
            self.monitor.end_batch()

    on_eval_batch_end = on_predict_batch_end = on_batch_end

    def on_predict_start(self, state: Any, logger: Any) -> None:
        if self.monitor is None:
            self._start("predict", state).scan()

    def on_predict_end(self, state: Any, logger: Any) -> None:
        if self.monitor is not None and self.monitor.stage == "predict":
            self.on_fit_end(state, logger)

    def on_eval_end(self, state: Any, logger: Any) -> None:
        self.evaluation.close()
        if self.monitor is not None and self.monitor.stage == "eval":
            self.on_fit_end(state, logger)

    def on_fit_end(self, state: Any, logger: Any) -> None:
        if self.monitor is not None and (counts := self.monitor.counts()):
            logger.log_metrics(counts)
        self.abandon()

    def _start(self, stage: str, state: Any) -> Monitor:
        def roots() -> dict[str, Any]:
            found = {f"train_metrics.{name}": metric for name, metric in (state.train_metrics or {}).items()}
            for label, metrics in state.eval_metrics.items():
                found |= {f"eval_metrics.{label}.{name}": metric for name, metric in metrics.items()}
            callbacks = {f"callbacks.{i}.{type(each).__name__}": each for i, each in enumerate(state.callbacks)}
            others = {path: each for path, each in callbacks.items() if not isinstance(each, CallbackBase)}
            return {**found, "model": state.model, **others}

        monitor = self.monitor = Monitor(self.scope, stage, roots, _compat.global_rank())
        device = state.device
        monitor.guard_steps(state.model, device.tensor_to_device(torch.empty(0)).device)
        if isinstance(device, _composer.DeviceMPS):
            monitor.stack.enter_context(patched(device, "tensor_to_device", _narrowing(device.tensor_to_device)))
        return monitor

    def _hand_over(self, state: Any, expects_cpu: bool) -> None:
        self.batch.close()
        model = _composer.original_model(state)
        stock = model.update_metric
        handover = Handover(stock, trusted=_composer.is_composers_own(stock), expects_cpu=expects_cpu)
        self.batch.enter_context(patched(model, "update_metric", handover))


def _guards(metrics: Any) -> Iterator[Guard]:
    return filter(None, (guard_of(each.metric) for each in discovery.find({"": metrics})))


def _narrowing(tensor_to_device: Any) -> Any:
    """Composer's move of a batch's tensors, with float64 narrowed for a device that lacks it."""

    def move(tensor: Any) -> Any:
        if tensor.dtype not in NARROWER:
            return tensor_to_device(tensor)
        placer = Placer(torch.device("mps"))
        moved = placer(tensor)
        placer.report("batch")
        return moved

    return move
