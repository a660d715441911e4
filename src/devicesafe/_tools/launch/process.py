"""Protecting a whole process, for `devicesafe run`. A trainer's callback takes over for as long as it runs."""

from __future__ import annotations

import atexit
import contextlib
import functools
import sys
from collections import Counter
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import torch

from devicesafe._core import first_process
from devicesafe._core.compat import devices, dynamo_import, inventory, metric_libraries
from devicesafe._core.compat.distributed import is_loader_worker
from devicesafe._core.configuration import Config, sources
from devicesafe._core.context import RunContext
from devicesafe._core.errors import DeviceSafeError
from devicesafe._core.events import recording
from devicesafe._core.patches import Patch
from devicesafe._core.reports import stages
from devicesafe._core.reports.history import History
from devicesafe._core.run import Run

if TYPE_CHECKING:
    from torchmetrics import Metric

_TRAINERS = Patch(
    what="`Trainer.__init__` of Composer and of Hugging Face",
    when="`devicesafe run` lasts",
    why="To add the callback",
    targets=("composer:Trainer.__init__", "transformers.trainer:Trainer.__init__"),
)
_MOST_OF_A_CLASS = 100


def protect() -> None:
    """Start, and cover the libraries that have been imported since the last call."""
    if not sources.is_switched_off():
        _this_process().cover_imports()


@functools.cache
def _this_process() -> ProtectedProcess:
    return ProtectedProcess()


class ProtectedProcess:
    def __init__(self) -> None:
        dynamo_import.leave_to_the_script()
        self._context = RunContext(Config())
        self._run = Run(self._context, "script", stages.SCRIPT)  # never ended: exit handlers are protected too
        self._metrics_used: Counter[str] = Counter()  # outside any trainer, by class
        self._uncovered: dict[str, Callable[[], None]] = {
            "torchmetrics": self._cover_metrics,
            metric_libraries.TORCHEVAL: functools.partial(self._cover_third_party, metric_libraries.TORCHEVAL),
            metric_libraries.IGNITE: functools.partial(self._cover_third_party, metric_libraries.IGNITE),
            "composer": self._cover_composer,
            "transformers.trainer": self._cover_transformers,
            "torch_xla": functools.partial(self._run.add_device, "xla"),
            "torch._dynamo": self._cover_dynamo,  # last, since covering another library may import it
        }
        self._run.start()
        if torch.backends.mps.is_available():
            self._run.add_device("mps")
        # Asking for CUDA would start its driver, before the script has chosen its GPUs or forked.
        devices.on_first_use(self._run.add_device)
        atexit.register(self._finish)

    def cover_imports(self) -> None:
        for name in list(self._uncovered):
            if sys.modules.get(name) is not None and name in self._uncovered:
                self._uncovered.pop(name)()
                self._run.notify(lambda check: check.on_change())

    def _cover_dynamo(self) -> None:
        context = self._context
        dynamo_import.catch_up(lambda: not context.config.checks or context.supports(inventory.OPS))

    def _cover_metrics(self) -> None:
        from devicesafe._core.compat import torchmetrics as tm_compat
        from devicesafe._core.metrics import groups, wrapping
        from devicesafe._core.metrics.torchmetrics_adapter import adapter_of

        def on_first_call(metric: Metric) -> None:
            self._count(metric)
            if (adapter := adapter_of(metric)) is not None:
                adapter.inspect()

        if self._context.supports(inventory.METRICS):
            wrap = functools.partial(wrapping.wrap_unfinished, context=self._context, on_first_call=on_first_call)
            self._run.hold(tm_compat.on_metric_created(wrap))
            self._run.hold(tm_compat.around_group_test(groups.may_share_states))

    def _cover_third_party(self, module: str) -> None:
        def wrap(metric: object) -> None:
            from devicesafe._core.metrics import third_party

            if third_party.is_third_party(metric):
                third_party.protect(metric, type(metric).__name__, self._context)
                if (adapter := third_party.adapter_of(metric)) is not None:
                    adapter.on_first_call = self._count

        if (base := metric_libraries.base_class(module)) is not None:
            self._run.hold(metric_libraries.on_metric_created(base, wrap))

    def _count(self, metric: object) -> None:
        self._metrics_used[type(metric).__name__] += 1

    def _cover_composer(self) -> None:
        trainer = getattr(sys.modules["composer"], "Trainer", None)
        if trainer is not None and trainer.__module__.startswith("composer.trainer"):  # else a namesake
            self._run.hold(_TRAINERS.wrapped(trainer, "__init__", _with_callback))

    def _cover_transformers(self) -> None:
        trainer = getattr(sys.modules["transformers.trainer"], "Trainer", None)
        if trainer is not None:
            self._run.hold(_TRAINERS.wrapped(trainer, "__init__", _adding_callback))

    def _finish(self) -> None:
        if is_loader_worker():  # a spawned one; a forked one runs no exit handlers
            return
        with contextlib.suppress(DeviceSafeError):  # it is too late to stop the script; the event is there
            self._run.finish_checks()
        work, events = self._run.work, recording.not_yet_summarised()
        work.metrics += _numbered(self._metrics_used)
        has_news = bool(events or work.metrics or work.steps or work.audited_steps or work.graphs)
        if has_news or first_process.owes_a_summary(work.error):
            # CUDA is among the run's devices only once it is used, but mps as soon as the machine has it.
            used = [*(kind for kind in self._run.device_types if kind != "mps"), *work.coverage, *work.devices]
            device = torch.device(next((kind for kind in reversed(used) if kind != "cpu"), "cpu"))
            where_else = "run it with --log-file FILE, then devicesafe report FILE"
            self._run.recorder.summarise(device, work, events, where_else, History())


def _numbered(names: Counter[str]) -> list[str]:
    """Give each of the first metrics of a class a name. A script may make one at every step."""
    return [
        name if number == 0 else f"{name} ({number + 1})"
        for name, count in names.items()
        for number in range(min(count, _MOST_OF_A_CLASS))
    ]


def _with_callback(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def with_callback(self: object, *args: object, callbacks: object = None, **kwargs: object) -> None:
        from composer.utils import ensure_tuple

        from devicesafe.composer import DeviceSafe

        given = list(ensure_tuple(callbacks))
        if not any(isinstance(each, DeviceSafe) for each in given):
            given.append(DeviceSafe())
            given[-1].automatic = True
        init(self, *args, callbacks=given, **kwargs)

    return with_callback


def _adding_callback(init: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(init)
    def add_callback(self: Any, *args: object, **kwargs: object) -> None:
        from devicesafe.transformers import _add_automatic_callback

        init(self, *args, **kwargs)
        _add_automatic_callback(self)

    return add_callback
