"""The losses that Hugging Face's Trainer scales, averages and logs itself."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from devicesafe._checks.logged.check import LoggedCheck
from devicesafe._checks.logged.decisions import Monitor
from devicesafe._checks.logged.judge import on_this_rank
from devicesafe._checks.logged.loss_ops import LossOps
from devicesafe._checks.logged.series import Series, can_be_kept, is_close, is_off
from devicesafe._checks.logged.values import Logged, of_number
from devicesafe._core import trees
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code
from devicesafe._core.patches import Patch
from devicesafe._core.placement import HALVES, move
from devicesafe._core.reports.stages import Work
from devicesafe._core.run import Run, Step, Watcher

_COMPUTE_LOSS = Patch(
    what="The trainer's `compute_loss`",
    when="a Hugging Face stage lasts",
    why="To see the `num_items_in_batch` that the model is given",
)
IGNORED_LABEL = -100
MAX_TRIES = 3  # evaluation steps that are watched to learn how the loss is made


class TransformersCheck(LoggedCheck):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trainer, self._args = run.trainer, run.trainer.args
        self._ops: LossOps | None = None  # of the latest step, if that is watched
        self._item_count: Tensor | None = None  # of the latest step
        self._has_watched_training, self._tries = False, 0
        self._factors = {True: 1.0, False: 1.0}  # by which the loss is too large, by whether it is training's
        self._first_label: int | None = None  # in each row, once the loss is shown to be a mean over labels
        self._divides_by_count = self._is_count_off = False
        self._losses = Series()  # of this evaluation: each batch's loss, its sum over labels, and the number of those
        self._loss_name: str | None = None  # under which the Trainer logs their mean
        self._is_predicting = False
        run.hold(_COMPUTE_LOSS.method_replaced(run.trainer, "compute_loss", self._compute_loss))

    def monitors(self) -> Iterator[Monitor]:
        name = self._args.metric_for_best_model
        if name is None or self.run.name != "train":
            return
        name = name if name.startswith("eval_") else f"eval_{name}"
        mode = "max" if self._args.greater_is_better else "min"
        yield Monitor(name, "The choice of the best model", mode)
        for part in (*self._trainer.callback_handler.callbacks, self._trainer.lr_scheduler):
            if type(part).__name__ in ("EarlyStoppingCallback", "ReduceLROnPlateau"):
                yield Monitor(name, type(part).__name__, mode)

    def describe_now(self) -> str:
        return f"step {self._trainer.state.global_step:,}"

    # ---- steps -----------------------------------------------------------------------------------------------------

    def on_step_start(self, step: Step) -> Watcher | None:
        super().on_step_start(step)
        self.begin_pass(step.is_training)
        self._item_count = None
        may_watch = self.context.config.audit != "never" and not self._is_predicting
        self._ops = LossOps() if may_watch and self._is_due(step) and self.context.can_watch_ops else None
        return self._ops

    def _is_due(self, step: Step) -> bool:
        has_ranks = self._args.world_size > 1
        if step.is_training:
            is_first, self._has_watched_training = not self._has_watched_training, True
            return is_first and (has_ranks or self._args.gradient_accumulation_steps > 1)
        labels = self._labels_in(step.batch)
        if self._first_label is not None or self._tries >= MAX_TRIES or not (has_ranks or labels is not None):
            return False
        self._tries += 1
        return True

    def _labels_in(self, batch: object) -> Tensor | None:
        """Return the batch's labels, if each row has several."""
        labels = batch.get("labels") if isinstance(batch, Mapping) else None
        is_sequence = isinstance(labels, Tensor) and labels.dim() > 1 and not labels.is_floating_point()
        return labels if is_sequence and can_be_kept(labels) else None

    def _compute_loss(self, compute_loss: Callable[..., object], *args: object, **kwargs: object) -> object:
        count = kwargs.get("num_items_in_batch")
        if isinstance(count, Tensor) and count.numel() == 1 and can_be_kept(count):
            self._item_count = count
            if self._ops is not None:
                self._ops.item_count = count
        return compute_loss(*args, **kwargs)

    def on_loss(self, loss: object) -> None:
        if self._ops is not None:
            steps = getattr(
                self._trainer, "current_gradient_accumulation_steps", self._args.gradient_accumulation_steps
            )
            self._factors[True] = self._excess(self._ops, steps)
            self._ops.item_count = None  # the optimizer's ops are of no interest

    def _excess(self, ops: LossOps, accumulation_steps: int) -> float:
        """Return by how much a loss that is a mean over its own batch, and ignores the count, is too large."""
        if ops.item_count is None or ops.reads_item_count or ops.has_unseen_ops or not ops.takes_a_mean:
            return 1.0
        ranks = self._args.world_size
        excess = float(ranks) if ranks > 1 and any(is_close(each, ranks) for each in ops.factors) else 1.0
        # The program's own code may divide, by these numbers or by a count of rows that holds them.
        for divisor in (excess * accumulation_steps, accumulation_steps, excess):
            if divisor > 1 and any(_is_whole(1 / (each * divisor)) for each in ops.factors):
                return excess * accumulation_steps / divisor
        return excess * accumulation_steps

    def _note_evaluation_step(self, inputs: object, result: object) -> None:
        loss = result[0] if isinstance(result, tuple) and result else None
        if not isinstance(loss, Tensor) or not can_be_kept(loss) or loss.numel() != 1:
            return
        labels, loss = self._labels_in(inputs), loss.detach().reshape(())
        if self._ops is not None:
            self._factors[False] = self._excess(self._ops, 1)
            if labels is not None:
                self._learn_the_mean(self._ops, loss, labels)
        rows = next((len(each) for each in trees.tensors(inputs) if each.dim()), 1)
        loss = loss.float()
        total = count = torch.zeros_like(loss)
        if labels is not None and self._first_label is not None:
            count = move(_counted(labels, self._first_label), loss.device, torch.float32)
            total = loss * count / self._factors[False]
            if self._divides_by_count and self._item_count is not None:
                total = loss * self._item_count.reshape(()) / self._ranks_in_count()
        self._losses.add(torch.stack([loss, total, count]), rows)

    def _ranks_in_count(self) -> int:
        return self._args.world_size if getattr(self._args, "average_tokens_across_devices", False) else 1

    def _learn_the_mean(self, ops: LossOps, loss: Tensor, labels: Tensor) -> None:
        """Find out whether the loss is a cross entropy's sum over the batch's labels, divided by a count of labels."""
        tolerance = 2e-2 if loss.dtype in HALVES else 1e-4
        for total, count in ops.cross_entropies:
            # A causal model has no prediction for the first label of a row.
            first = next((each for each in (0, 1) if int(_counted(labels, each)) == int(count) > 0), None)
            divisor = float(count) / self._factors[False]
            if ops.reads_item_count and ops.item_count is not None:
                divisor = float(ops.item_count) / self._ranks_in_count()
            if first is not None and is_close(float(loss) * divisor, float(total), tolerance):
                self._first_label, self._divides_by_count = first, ops.reads_item_count
                self._is_count_off = ops.reads_item_count and self._args.world_size == 1 and divisor != float(count)

    # ---- logs ------------------------------------------------------------------------------------------------------

    def on_trainer_hook(self, name: str, args: tuple[object, ...]) -> None:
        if name == "prediction_step":
            with suspended(hide_ops=True):
                self._note_evaluation_step(*args)
        elif name == "log" and isinstance(args[0], Mapping):
            self._note_logs(args[0])
        elif name == "epoch_start":
            self.end_pass(is_training=True)
        elif name.startswith(("evaluate_", "predict_")):
            self.end_pass(is_training=False)
            self._losses, self._is_predicting = Series(), name == "predict_start"

    def _note_logs(self, logs: Mapping[str, Any]) -> None:
        if self.pass_ is not None and not self.pass_.is_training:
            numbers = {name: value for name, value in logs.items() if isinstance(value, float) and name != "epoch"}
            for name in (each for each in numbers if each.endswith("_runtime")):
                self._loss_name = f"{name.removesuffix('_runtime')}_loss"
            for name, value in numbers.items():
                logged = self.logged_in(False)[name] = of_number(name, None, value)
                logged.is_of_steps = name == self._loss_name
        elif isinstance(loss := logs.get("loss", logs.get("train_loss")), float):
            self._judge_training_loss(loss, logs.get("grad_norm"))

    def _judge_training_loss(self, loss: float | None, norm: object = None) -> None:
        logged, factor = Logged("loss", ("loss",), None), self._factors[True]
        self._factors[True] = 1.0  # it is told once
        if factor > 1:
            figures = "" if loss is None else f" It is logged as {loss:.4g}, and should be about {loss / factor:.4g}."
            if isinstance(norm, float):
                figures += f" The gradients' norm is {norm:.4g}, and should be about {norm / factor:.4g}."
            self._warn_of_excess(logged, factor, figures)
        finiteness = self.run.finiteness
        if loss is not None and math.isfinite(loss) and self._args.logging_nan_inf_filter and finiteness is not None:
            if (step := finiteness.read()) is not None:  # the Trainer has just waited for the device itself
                message = (
                    f"The Trainer logs {loss:.4g}, but the loss of training step {step:,} was not finite. It leaves "
                    "out such losses, and logs 0 once all are. Pass logging_nan_inf_filter=False to see them."
                )
                self.warn(Code.BAD_LOSS_HIDDEN, logged, message)

    def _cure(self) -> str:
        if getattr(self._trainer, "compute_loss_func", None) is not None:
            return "In compute_loss_func, divide a summed loss by num_items_in_batch."
        return "Set trainer.model_accepts_loss_kwargs = False, or divide a summed loss by num_items_in_batch."

    def _warn_of_excess(self, logged: Logged, factor: float, figures: str) -> None:
        message = (
            f"The loss of {type(self._trainer.model).__name__} is {factor:g} times too large. The Trainer counts "
            "on its being divided by num_items_in_batch, which spans the accumulated batches and the ranks, but no op "
            f"reads that.{figures} {self._cure()}"
        )
        self.warn(Code.LOSS_MISSCALED, logged, message)

    def other_true_value(self, logged: Logged) -> float | None:
        name, value = logged.subject, logged.number
        means = self._losses.means() if name == self._loss_name and value is not None else []
        if not means or value is None:
            return None
        loss, total, count = means
        has_ranks, factor = self._args.world_size > 1, self._factors[False]
        if not math.isfinite(loss.plain) and math.isfinite(value):
            message = f"The Trainer logs {value:.4g}, and has left out batches whose loss was not finite."
            self.warn(Code.BAD_LOSS_HIDDEN, logged, f"{message} Pass logging_nan_inf_filter=False to see that.")
            return None
        # On one process the numbers show that this is the Trainer's mean. On several, it has other ranks' too.
        if not (has_ranks or is_close(value, loss.weighted, 5e-3)):
            return None
        if factor > 1:
            figures = f" It is logged as {value:.4g}, and should be about {value / factor:.4g}."
            self._warn_of_excess(logged, factor, figures)
        if not count.plain:
            return None
        given, true = loss.weighted / factor if has_ranks else value, total.plain / count.plain
        if is_off(given, true) and not (has_ranks and self._divides_by_count and self._ranks_in_count() > 1):
            why = "The Trainer weights each batch's mean by its rows, and these have different numbers of labels"
            if self._is_count_off:
                why = "Each batch's sum is divided by a count that takes in labels which are not scored"
            message = (
                f"It is {given:.4g}{on_this_rank()}, where the mean over all labels is {true:.4g}. {why}. Compute the "
                "loss over all labels in compute_metrics."
            )
            self.warn(Code.EVAL_LOSS_UNWEIGHTED, logged, message)
        return true

    def finish(self, work: Work) -> None:
        if self.context.has_check("logged"):
            self._judge_training_loss(None)
        super().finish(work)


def _is_whole(number: float) -> bool:
    return math.isfinite(number) and round(number) >= 1 and is_close(number, round(number))


def _counted(labels: Tensor, first: int) -> Tensor:
    return labels[..., first:].ne(IGNORED_LABEL).sum()
