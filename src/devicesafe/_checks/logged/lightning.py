"""What Lightning's `self.log` is given, and what its callbacks and schedulers monitor."""

from __future__ import annotations

import collections
import functools
import math
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from devicesafe._checks.logged.check import MAX_VALUES, LoggedCheck
from devicesafe._checks.logged.decisions import Monitor
from devicesafe._checks.logged.rounded_targets import RoundedTargets
from devicesafe._checks.logged.series import can_be_kept
from devicesafe._checks.logged.values import Logged
from devicesafe._core.compat import dynamo, lightning_results
from devicesafe._core.dispatch import call_site
from devicesafe._core.dispatch.mode import suspended
from devicesafe._core.events import Code
from devicesafe._core.placement import HALVES
from devicesafe._core.run import Pairs, Run, Step, Watcher

LAST_STEPS = 4  # of an epoch; a step's value is told if it is NaN in all of them


class LightningCheck(LoggedCheck):
    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._trainer, self._loader, self._is_among_steps = run.trainer, 0, False
        self._now: str | None = None
        self._last_steps: dict[str, tuple[Logged, collections.deque[Tensor]]] = {}  # of values that have no mean
        self._rounded = RoundedTargets(run.context)
        if not lightning_results.is_as_expected(run.trainer):
            self.context.emit(Code.LOGS_NOT_CHECKED, "self.log", "any", lightning_results.NOT_AS_EXPECTED)
            return
        for results in lightning_results.collections(run.trainer):
            update = functools.partial(self._update, results)
            run.hold(lightning_results.PATCH.method_replaced(results, lightning_results.UPDATE, update))

    def monitors(self) -> Iterator[Monitor]:
        if self.run.name != "fit":
            return
        for callback in self._trainer.callbacks:
            if isinstance(name := getattr(callback, "monitor", None), str):
                yield Monitor(name, type(callback).__name__, _mode_of(callback))
        for config in self._trainer.lr_scheduler_configs:
            if config.reduce_on_plateau and config.monitor is not None:
                yield Monitor(config.monitor, type(config.scheduler).__name__, _mode_of(config.scheduler))

    def describe_now(self) -> str | None:
        return self._now

    @property
    def is_among_steps(self) -> bool:
        return self._is_among_steps

    # ---- passes ----------------------------------------------------------------------------------------------------

    def on_trainer_hook(self, name: str, args: tuple[object, ...]) -> None:
        trainer = self._trainer
        if name.endswith("_batch_start"):
            self._loader = args[2] if len(args) > 2 and isinstance(args[2], int) else 0
        elif name in ("on_validation_epoch_end", "on_test_epoch_end", "on_train_epoch_end"):
            self._is_among_steps = False
            step = "" if trainer.val_check_interval == 1.0 else f", step {trainer.global_step:,}"
            self._now = f"epoch {trainer.current_epoch}{step}" if self.run.name == "fit" else None
            if name == "on_train_epoch_end":
                self._look_at_last_steps()
        elif name in ("on_validation_end", "on_test_end"):
            self.end_pass(is_training=False, is_judged=not trainer.sanity_checking)  # whose values are thrown away
            self._rounded.end_evaluation()
        elif name == "on_train_epoch_start":
            self.end_pass(is_training=True)

    def on_step_start(self, step: Step) -> Watcher | None:
        super().on_step_start(step)
        if self._trainer.predicting:
            return None
        self.begin_pass(step.is_training, 0 if step.is_training else self._loader)
        self._is_among_steps = True
        return None if step.is_training else self._rounded.begin_step(self._loader)

    def on_step_end(self) -> None:
        super().on_step_end()
        self._rounded.end_step()
        # In an evaluation, Lightning computes a loader's values before the next loader's first batch.
        self._is_among_steps = self._trainer.training

    def on_batch_cast(self, batch: object, converted: object, pairs: Pairs) -> Callable[[Pairs], None] | None:
        trainer = self._trainer
        if not pairs or not trainer.evaluating or trainer.sanity_checking:
            return None
        return self._rounded.note_cast(
            pairs, len(trainer.num_test_batches if trainer.testing else trainer.num_val_batches)
        )

    def watch_module_hook(self, name: str) -> Watcher | None:
        return self._rounded.shadows if name.endswith("_batch_transfer") else None

    def other_true_value(self, logged: Logged) -> float | None:
        problem, true = self._rounded.judge(logged)
        if problem is not None:
            self.warn(Code.LOSS_TARGETS_ROUNDED, logged, problem)
        return true

    # ---- self.log --------------------------------------------------------------------------------------------------

    def _update(self, results: Any, update: Callable[..., None], key: str, value: object, *args: Any) -> None:
        if not dynamo.is_compiling() and self.pass_ is not None and self.context.has_check("logged"):
            if dynamo.may_trace():  # before Lightning 2.3, the compiler does not leave this method alone
                dynamo.call_untraced(self._note, results, key, value, *args[:1])
            else:
                self._note(results, key, value, *args[:1])
        update(key, value, *args)

    def _note(self, results: Any, key: str, value: object, batch_size: object = 1) -> None:
        meta, all_logged = results[key].meta, self.logged_in(results.training)
        if not isinstance(value, Tensor) and len(self.logged_objects) < MAX_VALUES:
            self.logged_objects.add(id(value))
        if not meta.on_epoch and results.training and can_be_kept(value) and len(self._last_steps) < MAX_VALUES:
            with self.guarded():
                self._keep_steps_value(results[key], key, value)
        if not meta.on_epoch or (key not in all_logged and len(all_logged) >= MAX_VALUES):
            return
        with self.guarded():
            if key not in all_logged:
                all_logged[key] = self._new_value(results[key], value)
            if isinstance(value, Tensor):
                row = value if can_be_kept(value) and not value.requires_grad else None
                is_a_mean = meta.is_mean_reduction and isinstance(batch_size, (int, float))
                with suspended(hide_ops=True):
                    if is_a_mean:
                        all_logged[key].series.add(row, batch_size)  # type: ignore[arg-type]
                    self._rounded.note_logged(all_logged[key], row if is_a_mean else None, batch_size)

    def _keep_steps_value(self, item: Any, key: str, value: Any) -> None:
        if key not in self._last_steps:
            self._last_steps[key] = self._new_value(item, value), collections.deque(maxlen=LAST_STEPS)
        if not value.requires_grad:
            self._last_steps[key][1].append(value)

    def _look_at_last_steps(self) -> None:
        """A program that skips each step whose loss is NaN shows no loss to a callback, and may train on nothing."""
        last_steps, self._last_steps = self._last_steps, {}
        with suspended(hide_ops=True):
            for logged, values in last_steps.values():
                if len(values) == LAST_STEPS and all(math.isnan(each) for each in reversed(values)):
                    self.warn_if_nan(logged, math.nan)

    def _new_value(self, item: Any, value: object) -> Logged:
        names = lightning_results.names_of(item)
        logged = Logged(f"self.log({item.meta.name!r})", names, call_site.line_to_mend())
        logged.is_of_steps = self.run.is_in_step and isinstance(value, Tensor)
        if not isinstance(value, Tensor):
            logged.metric = value
            if lightning_results.is_per_loader(item):
                self.logged_per_loader.add(id(value))
        elif value.dtype in HALVES:
            logged.tolerance = torch.finfo(value.dtype).eps
        return logged


def _mode_of(monitor: object) -> str | None:
    mode = getattr(monitor, "mode", None)
    return mode if mode in ("min", "max") else None
