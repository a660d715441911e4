"""Protecting a whole process, for `devicesafe run`. A trainer's callback takes over for as long as it runs."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections.abc import Callable
from typing import Any

import torch

from devicesafe import _compat, _config, _events
from devicesafe._compat.patching import patched
from devicesafe._config import Config
from devicesafe._context import Scope
from devicesafe._errors import DeviceSafeError
from devicesafe._events import summary
from devicesafe._launch.script_audits import LoopAudits
from devicesafe._repair.repairer import Repairer

_process: Process | None = None


def protect() -> None:
    """Start, and cover the libraries that have been imported since the last call."""
    global _process
    if _config.switch() is not False:
        _process = _process or Process()
        _process.cover_imports()


def add_device(kind: str) -> None:
    """Tell the protection, if there is any, of a kind of device that has come into use."""
    if _process is not None:
        _process.add_device(kind)


class Process:
    def __init__(self) -> None:
        self.scope = Scope(Config())
        self.metrics = 0  # that were used outside any trainer
        self._uncovered = {"torchmetrics": self._cover_metrics, "composer": self._cover_composer}
        self._stack = contextlib.ExitStack()  # never closed: the script's own exit handlers are protected too
        self._repairer = self._stack.enter_context(Repairer(self.scope, ["cpu"]))
        self._audits = LoopAudits(self.scope, self._repairer)
        if torch.backends.mps.is_available():
            self.add_device("mps")
        # Asking for CUDA would start its driver, before the script has chosen its GPUs or forked.
        for kind in ("cuda", "xpu"):
            _compat.when_initialised(kind, functools.partial(self.add_device, kind))
        atexit.register(self._finish)

    def add_device(self, kind: str) -> None:
        self._repairer.add_device(kind)
        self._audits.arm()

    def cover_imports(self) -> None:
        for name in [name for name in self._uncovered if name in sys.modules]:
            self._uncovered.pop(name)()

    def _cover_metrics(self) -> None:
        from devicesafe._compat import metrics as tm
        from devicesafe._metrics import wrapping

        def first_call(metric: tm.Metric) -> None:
            self.metrics += 1
            wrapping.survey(metric)

        self._stack.enter_context(tm.on_birth(lambda metric: wrapping.adopt(metric, self.scope, first_call)))

    def _cover_composer(self) -> None:
        trainer = getattr(sys.modules["composer"], "Trainer", None)
        if trainer is not None and trainer.__module__.startswith("composer.trainer"):  # else a namesake
            self._stack.enter_context(patched(trainer, "__init__", _with_callback(trainer.__init__)))

    def _finish(self) -> None:
        with contextlib.suppress(DeviceSafeError):  # it is too late to stop the script; the event is there
            self._repairer.between_steps()
        self._audits.finish()
        events = [event for event in _events.events() if event.key not in summary.shown]
        file = self.scope.log_file()
        if events or self.metrics or self._audits.steps:  # else it is a launcher, a worker, or a trainer has spoken
            if file is not None:
                file.start()
            if not _compat.global_rank():
                summary.show("the script", events, self.metrics, self._audits.audited, file and file.path)


def _with_callback(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def with_callback(self: Any, *args: Any, callbacks: Any = None, **kwargs: Any) -> None:
        from composer.utils import ensure_tuple

        from devicesafe.composer import DeviceSafe

        given = list(ensure_tuple(callbacks))
        if not any(isinstance(each, DeviceSafe) for each in given):
            given.append(DeviceSafe())
        init(self, *args, callbacks=given, **kwargs)

    return with_callback
