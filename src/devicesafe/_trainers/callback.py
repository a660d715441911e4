"""What the callbacks of all trainers share: their constructor, and the choice of one among several."""

from __future__ import annotations

import os
from collections.abc import Iterable
from typing import Any

from devicesafe import _config
from devicesafe._config import Config, sources
from devicesafe._config.options import OPTIONS
from devicesafe._context import RunContext
from devicesafe._reports.report import Report
from devicesafe._trainers.session import StageSession
from devicesafe._warnings import warn


class CallbackBase:
    """The three callbacks take the same options, and have the same `report`.

    That is the Report of the last stage on this rank: what it checked and found. It is None until a stage has ended,
    and in the parent of processes that a trainer spawns, where `log_file` has the same record.
    """

    report: Report | None = None
    _session: StageSession | None = None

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
        options = {name: value for name, value in locals().items() if name in OPTIONS}
        self.automatic = False
        self.is_on = not sources.is_switched_off()
        self.config = _config.resolve(config, {**options, **unknown}) if self.is_on else Config()
        if self.is_on:
            RunContext(self.config)  # a broken rule file shows now, not when the run starts

    def __getstate__(self) -> dict[str, object]:
        return {**vars(self), "_session": None, "report": None}

    def _finish_session(self, session: StageSession) -> None:
        # A callback that was added for the user is out of their reach.
        self.report = session.finish("devicesafe.events(), or set a log_file" if self.automatic else "callback.report")

    def _should_start(self, callbacks: Iterable[object]) -> bool:
        """Return whether to start a stage. Of several instances on a trainer, the first that the user made does."""
        if not self.is_on or sources.is_switched_off() or self._session is not None:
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
