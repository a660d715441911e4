"""The private parts of Hugging Face's Trainer."""

from __future__ import annotations

import copyreg
import functools
from collections.abc import Callable
from contextlib import AbstractContextManager
from typing import Any

from devicesafe._core.compat import modules
from devicesafe._core.errors import MissingPackageError

try:
    from transformers import Trainer, TrainerCallback
except ModuleNotFoundError as error:
    if error.name != "transformers":
        raise
    message = "devicesafe.transformers needs transformers. Run: pip install transformers accelerate"
    raise MissingPackageError(message) from error

__all__ = ["Trainer", "TrainerCallback"]

AroundStage = Callable[[Any, str], AbstractContextManager[None]]

STAGES = ("train", "evaluate", "predict")
_MARK = "_devicesafe_stock"


def missing_apis() -> list[str]:
    return [f"Trainer.{name}" for name in (*STAGES, "training_step", "prediction_step") if not hasattr(Trainer, name)]


def calling_trainer(state: object) -> Any:
    """Return the Trainer whose event is running, or None. Callbacks are not given it."""
    return modules.calling_trainer(Trainer, state)


def callbacks(trainer: Any) -> list[Any]:
    return trainer.callback_handler.callbacks


def around_stages(trainer: Any, around: AroundStage) -> None:
    """Enter `around(trainer, stage)` for each later `train`, `evaluate` and `predict`.

    There is no event for the start of an evaluation, nor for an exception. The methods go on a subclass, which pickles
    as the stock class: on the instance they would keep it, and its model, alive.
    """
    stock: type = type(trainer)
    if not has_stages_surrounded(trainer):
        trainer.__class__ = _subclass(stock, around)


def has_stages_surrounded(trainer: object) -> bool:
    return hasattr(type(trainer), _MARK)


@functools.cache
def _subclass(stock: type, around: AroundStage) -> type:
    def surrounded(stage: str) -> Callable[..., object]:
        @functools.wraps(getattr(stock, stage))
        def run(trainer: object, *args: object, **kwargs: object) -> object:
            with around(trainer, stage):
                return getattr(stock, stage)(trainer, *args, **kwargs)

        return run

    def reduce(trainer: object, protocol: int) -> tuple[object, ...]:
        state = getattr(trainer, "__getstate__", lambda: vars(trainer))()
        return copyreg._reconstructor, (stock, object, None), state  # type: ignore[attr-defined]

    members = {_MARK: stock, "__module__": stock.__module__, "__reduce_ex__": reduce}
    return type(stock.__name__, (stock,), {**members, **{stage: surrounded(stage) for stage in STAGES}})


def loggers(trainer: Any) -> list[Any]:
    """List the callbacks that `report_to` has added."""
    return [each for each in callbacks(trainer) if _is_integration(type(each))]


def _is_integration(cls: type) -> bool:
    return any(base.__module__.startswith("transformers.integrations") for base in cls.__mro__)


def log(trainer: Any, logger: Any, values: dict[str, float]) -> None:
    """Write to one logger, and not to `state.log_history`, whose last entry scripts read."""
    handler = trainer.callback_handler
    names = (
        "model",
        "processing_class",
        "tokenizer",
        "optimizer",
        "lr_scheduler",
        "train_dataloader",
        "eval_dataloader",
    )
    extras = {name: vars(handler)[name] for name in names if name in vars(handler)}
    logger.on_log(trainer.args, trainer.state, trainer.control, logs=values, **extras)


def tries_a_smaller_batch(trainer: Any, error: BaseException | None) -> bool:
    """Return whether `auto_find_batch_size` is about to take this error for a batch that was too large."""
    if not trainer.args.auto_find_batch_size or not trainer.is_in_train or not isinstance(error, Exception):
        return False
    from accelerate.utils.memory import should_reduce_batch_size

    return should_reduce_batch_size(error) and trainer._train_batch_size > 1


def is_last_step(trainer: Any) -> bool:
    """Return whether the batch in hand ends an epoch, or belongs to the run's last step."""
    gradients = getattr(getattr(trainer, "accelerator", None), "gradient_state", None)
    is_final = trainer.state.global_step + 1 >= trainer.state.max_steps and trainer.is_in_train
    ends_loader = getattr(gradients, "end_of_dataloader", False)
    return bool(
        (is_final or ends_loader) and (getattr(gradients, "sync_gradients", True) or not trainer.model.training)
    )
