"""The callback for Hugging Face's Trainer."""

from __future__ import annotations

import contextlib
import functools
import inspect
from collections.abc import Callable, Iterator

from devicesafe._core.compat import transformers as hf_compat
from devicesafe._core.compat.transformers import Trainer, TrainerCallback
from devicesafe._core.context import RunContext
from devicesafe._core.events import Code
from devicesafe._core.metrics import discovery
from devicesafe._core.patches import Patch
from devicesafe._core.terminal import warn
from devicesafe._core.text import brief
from devicesafe._core.trainers.callback import CallbackBase, Stage, other_callbacks

__all__ = ["DeviceSafe"]


_STEPS = Patch(
    what="The trainer's `training_step` and `prediction_step`",
    when="a Hugging Face stage lasts",
    why="To see batches and losses",
)


class DeviceSafe(CallbackBase, TrainerCallback):
    """Keeps every metric of a run right, on any device and at any precision, and logs what that took.

    Pass it as `Trainer(..., callbacks=[DeviceSafe()])`, with a `devicesafe.Config` or its options as keywords. It
    covers `train`, `evaluate` and `predict`, and adds nothing to checkpoints or to `state.log_history`.
    """

    def _attach(self, trainer: Trainer) -> None:
        if self.is_on and trainer is not None:
            hf_compat.around_stages(trainer, _covered)

    @contextlib.contextmanager
    def covering(self, trainer: Trainer, stage: str) -> Iterator[None]:
        """Cover one call of `train`, `evaluate` or `predict`. The Trainer enters this itself."""
        is_part_of_another = self._stage is not None
        try:
            if self._stage is not None:
                self._stage.metrics.scan()
            elif stage != "train":
                self._start(trainer, stage)
            self._tell_checks(f"{stage}_start")
            yield
        finally:
            self._tell_checks(f"{stage}_end")
            if not is_part_of_another:
                self._finish(trainer)

    def _tell_checks(self, name: str, *args: object) -> None:
        if self._stage is not None:
            self._stage.notify(lambda check: check.on_trainer_hook(name, args))

    def on_init_end(self, args: object, state: object, control: object, **kwargs: object) -> None:
        self._attach(hf_compat.calling_trainer(state))

    def on_train_begin(self, args: object, state: object, control: object, **kwargs: object) -> None:
        # Not at the start of `train`, which may make the model again. It begins anew when it looks for a batch size.
        trainer = hf_compat.calling_trainer(state)
        self._finish(trainer)
        self._start(trainer, "train")

    def on_epoch_begin(self, args: object, state: object, control: object, **kwargs: object) -> None:
        if self._stage is not None:
            self._stage.metrics.scan()
            self._tell_checks("epoch_start")

    def on_step_end(self, args: object, state: object, control: object, **kwargs: object) -> None:
        if self._stage is not None:
            self._stage.end_step()

    on_substep_end = on_step_end

    def on_log(self, args: object, state: object, control: object, **kwargs: object) -> None:
        logs = kwargs.get("logs")
        self._tell_checks("log", logs)
        if isinstance(logs, dict) and "train_runtime" in logs:  # by `on_train_end` the loggers have been closed
            self._finish(hf_compat.calling_trainer(state))

    def on_train_end(self, args: object, state: object, control: object, **kwargs: object) -> None:
        self._finish(hf_compat.calling_trainer(state))

    def on_prediction_step(self, args: object, state: object, control: object, **kwargs: object) -> None:
        trainer = hf_compat.calling_trainer(state) if self._stage is None and self.is_on else None
        if trainer is not None and not hf_compat.has_stages_surrounded(trainer):
            self._attach(trainer)
            warn(
                "devicesafe does NOT cover this evaluation, only later ones: the Trainer tells no callback of its "
                "start. Pass DeviceSafe() in Trainer(callbacks=[...]), and not to add_callback."
            )

    def _start(self, trainer: Trainer, name: str) -> None:
        if trainer is None or not self._should_start(hf_compat.callbacks(trainer)):
            return
        context = RunContext(self.config, trainer.args.process_index)
        if missing := hf_compat.missing_apis():
            message = f"This run is NOT protected: devicesafe needs {', '.join(missing)}. Upgrade devicesafe."
            context.emit(Code.API_MOVED, "transformers", "any", message)
            warn(f"devicesafe: {message}")
            return
        self._attach(trainer)
        assert trainer.model is not None
        roots = functools.partial(_roots, trainer)
        device = trainer.args.device
        stage = Stage(context, name, trainer.model, device, roots, framework="transformers", trainer=trainer)
        self._stage = stage
        stage.hold(
            _STEPS.method_replaced(trainer, "training_step", functools.partial(self._training_step, trainer)),
            _STEPS.method_replaced(trainer, "prediction_step", functools.partial(self._prediction_step, trainer)),
        )
        stage.metrics.scan()

    def _training_step(
        self,
        trainer: Trainer,
        step: Callable[..., object],
        model: object,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> object:
        """Begin a batch, which lasts until the optimizer has stepped."""
        if self._stage is not None:
            self._stage.begin_step(inputs, is_training=True, is_last=lambda: hf_compat.is_last_step(trainer))
        try:
            loss = step(model, inputs, *args, **kwargs)
        except BaseException:
            self._finish(trainer)  # `train` may have begun before this callback was attached
            raise
        if self._stage is not None:
            self._stage.on_loss(loss)
        return loss

    def _prediction_step(
        self,
        trainer: Trainer,
        step: Callable[..., object],
        model: object,
        inputs: object,
        *args: object,
        **kwargs: object,
    ) -> object:
        if self._stage is not None:
            self._stage.begin_step(inputs, is_training=False, is_last=lambda: hf_compat.is_last_step(trainer))
        try:
            result = step(model, inputs, *args, **kwargs)
        finally:
            if self._stage is not None:
                self._stage.end_step()
        self._tell_checks("prediction_step", inputs, result)
        return result

    def _finish(self, trainer: Trainer) -> None:
        stage, self._stage = self._stage, None
        if stage is None:
            return
        if trainer is not None and hf_compat.tries_a_smaller_batch(trainer, stage.recorder.error_in_flight()):
            stage.finish_as_trial()
            return
        self._finish_stage(stage)
        for logger in hf_compat.loggers(trainer) if trainer is not None and stage.counts() else ():
            try:
                hf_compat.log(trainer, logger, stage.counts())
            except Exception as error:
                warn(
                    f"devicesafe could not write to {type(logger).__name__} ({brief(error)}). See devicesafe.events()."
                )


def _add_automatic_callback(trainer: Trainer) -> None:
    """Give a trainer that has none a callback, which gives way to any that the user adds later."""
    if not any(isinstance(each, DeviceSafe) for each in hf_compat.callbacks(trainer)):
        callback = DeviceSafe()
        callback.automatic = True
        trainer.add_callback(callback)
        if callback.is_on:
            hf_compat.around_stages(trainer, _covered)


@contextlib.contextmanager
def _covered(trainer: Trainer, stage: str) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for callback in hf_compat.callbacks(trainer):
            if isinstance(callback, DeviceSafe):
                stack.enter_context(callback.covering(trainer, stage))
        yield


def _roots(trainer: Trainer) -> dict[str, object]:
    """Return where metrics are kept: in the model, the trainer, its callbacks, and around `compute_metrics`."""
    compute = trainer.compute_metrics
    named: dict[str, object] = {"compute_metrics": getattr(compute, "__self__", compute)}
    if inspect.isfunction(compute):
        with contextlib.suppress(ValueError):  # one of its variables has no value yet
            variables = inspect.getclosurevars(compute)
            named |= {**variables.globals, **variables.nonlocals}
    own = {name: value for name, value in vars(trainer).items() if discovery.may_hold_metrics(value)}
    return {"": trainer.model, **own, **named, **other_callbacks(hf_compat.callbacks(trainer))}
