"""What the callbacks of all trainers share: their constructor, the choice of one among several, and a stage."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

import torch

from devicesafe._core import configuration
from devicesafe._core.configuration import Config, sources
from devicesafe._core.configuration.options import OPTIONS
from devicesafe._core.context import RunContext
from devicesafe._core.events import LEVELS, recording
from devicesafe._core.reports.history import History
from devicesafe._core.reports.report import Report
from devicesafe._core.run import Framework, Run
from devicesafe._core.terminal import warn
from devicesafe._core.trainers.stage_metrics import Roots, StageMetrics


class Stage(Run):
    """A trainer's run, such as `fit`, with the metrics that it protects. Making one starts it; `finish` ends it."""

    device: torch.device

    def __init__(
        self,
        context: RunContext,
        name: str,
        model: torch.nn.Module,
        device: torch.device,
        roots: Roots,
        on_unusual_metric: Callable[[dict[int, str]], None] = lambda paths: None,
        *,
        framework: Framework,
        trainer: object,
    ) -> None:
        kinds = ["cpu", device.type]
        super().__init__(
            context, "stage", name, kinds, model=model, device=device, framework=framework, trainer=trainer
        )
        self._events_by_kind: Counter[str] = Counter()
        context.during = name
        self.start()
        try:
            self.hold(recording.showing_warnings_again(context.tally))
            self.recorder.write_start(device)
            self.metrics = StageMetrics(context, roots, on_unusual_metric)
            self.hold(self.metrics.wrapping_new_ones())
        except BaseException:
            self._held.close()  # the caller never gets this stage, and so cannot end it
            raise

    def finish(self, where_else: str, history: History) -> Report:
        """Undo every patch, write the stage's record, and show the summary. `where_else` is where to read on."""
        self.end()
        events = self.context.tally.events()
        recording.mark_summarised(events)
        self.work.metrics += self.metrics.list_used({event.subject for event in events})
        report = self.recorder.summarise(self.device, self.work, events, where_else, history)
        if any(finding.is_warning for finding in report.findings):
            self._events_by_kind = Counter(event["kind"] for event in report.details["events"])
        return report

    def finish_as_trial(self) -> None:
        """End a tuner's trial, which is no stage of its own: it has no summary, and no report or gate counts it."""
        self.end()
        recording.mark_summarised(self.context.tally.events())
        self.recorder.write_trial(self.device, self.work)

    def counts(self) -> dict[str, float]:
        """Count the report's distinct events by kind, for a trainer's loggers. With no warning there are none."""
        return {
            f"devicesafe/{kind}": float(self._events_by_kind[kind]) for kind in LEVELS if self._events_by_kind[kind]
        }


class CallbackBase:
    """The three callbacks take the same options, and have the same `report`.

    That is the Report of all the callback's stages on this rank: what they checked and found. It is None until a stage
    has ended, and in the parent of processes that a trainer spawns, where `log_file` has the same record.
    """

    report: Report | None = None
    _stage: Stage | None = None
    _history: History | None = None

    # Configuration tools read this signature, and know only plain types.
    def __init__(
        self,
        config: Config | None = None,
        *,
        fallback: str | None = None,
        metric_dtype: str | None = None,
        on_fault: str | None = None,
        audit: str | None = None,
        audit_budget: float | None = None,
        ignore: list[str] | str | None = None,
        catalog: list[str] | str | None = None,
        log_file: str | os.PathLike | None = None,
        checks: list[str] | str | None = None,
        **unknown: Any,
    ) -> None:
        """Options overrule `config`. See `devicesafe.Config` for where the others come from.

        Args:
            config: A ready set of options.
            fallback: When metrics go to the CPU: auto, always or never. Never also lets a refused step raise.
            metric_dtype: The least precision of metrics: float32, float64 or keep.
            on_fault: What to do about a wrong model or optimizer op: repair, warn or raise.
            audit: Check real calls against the CPU: auto, always or never.
            audit_budget: The share of wall time for those checks.
            ignore: Catalogue ids, op names and metric paths to leave alone.
            catalog: Paths of your own rule files.
            log_file: Where to write events, as JSON Lines.
            checks: The checks to run beside the core. The default is all of them, and [] is none.
        """
        options = {name: value for name, value in locals().items() if name in OPTIONS}
        self.automatic = False
        self.is_on = not sources.is_switched_off()
        self.config = configuration.resolve(config, {**options, **unknown}) if self.is_on else Config()
        if self.is_on:
            RunContext(self.config)  # a broken rule file shows now, not when the run starts

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_stage": None, "_history": None, "report": None}

    def _finish_stage(self, stage: Stage) -> None:
        # A callback that was added for the user is out of their reach.
        where_else = "devicesafe.events(), or set a log_file" if self.automatic else "callback.report"
        self._history = self._history or History()
        self.report = stage.finish(where_else, self._history)

    def _should_start(self, callbacks: Iterable[object]) -> bool:
        """Return whether to start a stage. Of several instances on a trainer, the first that the user made does."""
        if not self.is_on or sources.is_switched_off() or self._stage is not None:
            return False
        peers = [each for each in callbacks if isinstance(each, CallbackBase)]
        leader = min(peers, key=lambda each: each.automatic, default=self)
        if not self.automatic and leader.config != self.config:
            warn("This trainer has two DeviceSafe callbacks with different options. The first one's are used.")
        return leader is self


def other_callbacks(callbacks: Iterable[object]) -> dict[str, object]:
    """Return the callbacks that may hold metrics, each under the path that those get."""
    numbered = enumerate(callbacks)
    return {f"callbacks.{i}.{type(each).__name__}": each for i, each in numbered if not isinstance(each, CallbackBase)}
