"""Composer resets and copies its own metrics. Those of the model and of callbacks can go wrong as anywhere else."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor

from devicesafe._checks.logged.check import LoggedCheck
from devicesafe._checks.logged.decisions import Monitor
from devicesafe._checks.logged.values import Logged, of_number
from devicesafe._core.dispatch import call_site
from devicesafe._core.patches import Patch
from devicesafe._core.run import Run, Step, Watcher

_LOGGER = Patch(
    what="Composer's `logger.log_metrics`",
    when="a Composer stage lasts",
    why="To see what is logged for an epoch or an evaluation",
)
_MODES: dict[object, str] = {torch.less: "min", torch.greater: "max"}


class ComposerCheck(LoggedCheck):
    """An evaluation is judged when something else begins, since other callbacks' `eval_end` may follow ours."""

    def __init__(self, run: Run) -> None:
        super().__init__(run)
        self._state, self._has_logger = run.trainer, False
        self._now: str | None = None

    def monitors(self) -> Iterator[Monitor]:
        for callback in self._state.callbacks if self.run.name == "fit" else ():
            name, label = getattr(callback, "monitor", None), getattr(callback, "dataloader_label", None)
            if isinstance(name, str) and isinstance(label, str):
                mode = _MODES.get(getattr(callback, "comp_func", None))
                yield Monitor(f"metrics/{label}/{name}", type(callback).__name__, mode)

    def describe_now(self) -> str | None:
        return self._now

    def on_trainer_hook(self, name: str, args: tuple[object, ...]) -> None:
        if not self._has_logger:
            self._has_logger = True
            self.run.hold(_LOGGER.method_replaced(args[0], "log_metrics", self._log_metrics))
        if name == "eval_end":
            time = self._state.timestamp
            self._now = f"epoch {int(time.epoch)}, batch {int(time.batch):,}"
            return
        self.end_pass(is_training=False)
        if name == "epoch_start":
            self.end_pass(is_training=True)

    def on_step_start(self, step: Step) -> Watcher | None:
        if step.is_training and self.pass_ is not None and not self.pass_.is_training:
            self.end_pass(is_training=False)
        if self.run.name != "predict":
            self.begin_pass(step.is_training)
        return super().on_step_start(step)

    def _log_metrics(self, log_metrics: Callable[..., None], metrics: Any, *args: object, **kwargs: object) -> None:
        if self.pass_ is not None and not self.run.is_in_step and isinstance(metrics, Mapping):
            with self.guarded():
                self._note(metrics, self.logged_in(self.pass_.is_training))
        log_metrics(metrics, *args, **kwargs)

    def _note(self, metrics: Mapping[str, object], all_logged: dict[str, Logged]) -> None:
        for name, value in metrics.items():
            if isinstance(value, (float, Tensor)) and not str(name).startswith("time/"):
                line = all_logged[name].line if name in all_logged else call_site.line_to_mend()
                all_logged[name] = of_number(str(name), line, value)
