"""What both callbacks share: the options, the metrics of a run, and the summary at its end."""

from __future__ import annotations

import contextlib
import os
import weakref
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any

import torch

from devicesafe import _config, _events
from devicesafe._audit.steps import StepAudits
from devicesafe._compat import compiler
from devicesafe._compat import metrics as tm
from devicesafe._config import Config
from devicesafe._context import Scope
from devicesafe._errors import warn
from devicesafe._events import Event, log_file, summary
from devicesafe._metrics import discovery, wrapping
from devicesafe._metrics.guard import guard_of
from devicesafe._repair.repairer import Repairer
from devicesafe._trainers.batch_rounding import Rounding

MAX_SEARCHES = 64  # for the names of metrics that are made during a run; one may be made at every step


class CallbackBase:
    """The constructor of both callbacks."""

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
        **unknown: Any,
    ) -> None:
        """Options overrule `config`. See `devicesafe.Config` for where the others come from.

        Args:
            config: A ready set of options.
            fallback: When metrics go to the CPU: auto, always or never.
            metric_dtype: The least precision of metrics: float32, float64 or keep.
            on_fault: What to do about a wrong model or optimizer op: repair, warn or raise.
            audit: Check real calls against the CPU: auto, always or never.
            audit_budget: The share of wall time for those checks.
            ignore: Catalogue ids, op names and metric paths to leave alone.
            catalog: Paths of your own rule files.
            log_file: Where to write events, as JSON Lines.
        """
        options = {name: value for name, value in locals().items() if name in _config.Options.__annotations__}
        self.automatic = False  # added by DEVICESAFE=1, so that it gives way to one that the user made
        self.is_on = _config.switch() is not False
        self.config = _config.resolve(config, {**options, **unknown}) if self.is_on else Config()
        if self.is_on:
            Scope(self.config)  # a broken rule file shows now, not when the run starts
        self._monitor: Monitor | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_monitor": None}

    def _leads(self, callbacks: list[Any]) -> bool:
        """Several instances on one trainer act as one: the first that the user made."""
        peers = sorted((each for each in callbacks if isinstance(each, CallbackBase)), key=lambda each: each.automatic)
        if not self.is_on or _config.switch() is False or self._monitor is not None:
            return False
        if peers and peers[0] is not self and not self.automatic and peers[0].config != self.config:
            warn("This trainer has two DeviceSafe callbacks with different options. The first one's are used.")
        return not peers or peers[0] is self


class Monitor:
    """One stage of a run. `stack` holds everything that must be undone when it ends."""

    def __init__(self, scope: Scope, stage: str, roots: Callable[[], Mapping[str, Any]], rank: int) -> None:
        self.scope, self.stage, self.roots, self.rank = scope, stage, roots, rank
        self.stack = contextlib.ExitStack()
        self.found: list[discovery.Found] = []
        self.newborn: weakref.WeakValueDictionary[int, tm.Metric] = weakref.WeakValueDictionary()
        self.on_change: Callable[[], None] = lambda: None
        self._tally = _events.Tally()
        self._searches = 0
        self.rounding = Rounding()
        self.audits: StepAudits | None = None
        scope.rank = rank
        file = scope.log_file()
        if file is not None:
            file.start()
        listeners: list[_events.Listener] = [self._tally, file] if file else [self._tally]
        for listener in listeners:
            _events.listeners.append(listener)
            self.stack.callback(_events.listeners.remove, listener)
        self.stack.callback(log_file.flush_all)
        self.stack.enter_context(tm.on_birth(self._adopt))

    def guard_steps(self, model: torch.nn.Module, device: torch.device) -> None:
        """From now on, check and repair the model's and the optimizer's ops."""
        repairer = Repairer(self.scope, list(dict.fromkeys(["cpu", device.type])), model)
        self.stack.enter_context(repairer)
        self.audits = StepAudits(self.scope, repairer, model, device)
        self.stack.callback(self.audits.finish)
        if any(map(compiler.is_compiled, model.modules())):
            repairer.say_compiled()

    def begin_batch(self, batch: Any, is_training: bool) -> None:
        if self.audits is not None:
            self.audits.begin(batch, is_training)

    def end_batch(self) -> None:
        if self.audits is not None:
            self.audits.end()
            self.audits.repairer.between_steps()

    def scan(self) -> None:
        """Wrap every metric that can be reached now."""
        self.found = discovery.find(self.roots())
        for each in self.found:
            if guard := wrapping.protect(each.metric, each.path, self.scope):
                guard.follows = not each.registered
        self.on_change()

    def _adopt(self, metric: tm.Metric) -> None:
        """Wrap a metric as it is made, since it may be used at once. It gets its path when it is first called."""
        wrapping.adopt(metric, self.scope, _namer(weakref.ref(self)))
        self.newborn[id(metric)] = metric
        self.on_change()

    def search_for(self, metric: tm.Metric) -> None:
        if self._searches < MAX_SEARCHES:
            self.scan()
            self._searches += not any(each.metric is metric for each in self.found)

    def counts(self) -> dict[str, float]:
        """The numbers for a trainer's loggers: this stage's distinct events, by kind."""
        kinds = Counter(event.kind for event in self._tally.first.values())
        return {f"devicesafe/{kind}": float(kinds[kind]) for kind in _events.LEVELS if kinds[kind]}

    def events(self) -> list[Event]:
        return self._tally.events()

    def metrics(self) -> list[tm.Metric]:
        """The wrapped metrics that are still alive."""
        known = {id(each.metric): each.metric for each in self.found} | dict(self.newborn)
        return [metric for metric in known.values() if isinstance(metric, tm.Metric) and guard_of(metric)]

    def finish(self) -> None:
        """Undo every hook, and show the summary."""
        self.rounding.report(self.scope)
        self.stack.close()
        self._searches = MAX_SEARCHES
        if not self.rank:
            subjects = {event.subject for event in self.events()}
            used = {g.path for g in map(guard_of, self.metrics()) if g and (g.was_used or g.path in subjects)}
            steps, file = self.audits.audits if self.audits else 0, self.scope.log_file()
            summary.show(self.stage, self.events(), len(used), steps, file and file.path)


def _namer(monitor: weakref.ref[Monitor]) -> Callable[[tm.Metric], None]:
    def prepare(metric: tm.Metric) -> None:
        if (running := monitor()) is not None:
            running.search_for(metric)
        if guard_of(metric) is not None:
            wrapping.survey(metric)

    return prepare
