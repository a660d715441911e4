"""`Report`: what a check found, and the ways to show and save it."""

from __future__ import annotations

import json
import os
from pathlib import Path
from typing import Any, Protocol

from devicesafe._core.reports import headline as headlines
from devicesafe._core.reports import html, text
from devicesafe._core.reports.data import ReportData


class _NotebookPrinter(Protocol):
    def text(self, text: str) -> None: ...


class Report(ReportData):
    """The result of a callback's stages, `audit`, `compare` or `doctor`.

    Print it, show it in a notebook, or take `to_dict()`.
    `findings` holds what was found, and `unchecked` says what was not checked, and why.
    """

    @property
    def status(self) -> headlines.Status:
        """What the headline says: "ok", "partial" or "unchecked" with no fault, and else "repaired" or "fault"."""
        return headlines.of(self).status

    @property
    def headline(self) -> str:
        """The one line that says how it came out, as in the summary and in `to_dict()`."""
        return str(headlines.of(self))

    def to_dict(self) -> dict[str, Any]:
        """Return plain data that `json.dumps` takes. An infinite error is the string "inf"."""
        return {**super().to_dict(), "status": self.status, "headline": self.headline}

    def to_html(self) -> str:
        """Return one self-contained page."""
        return html.render(self, is_page=True)

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write the report as HTML, JSON or text, by the path's suffix."""
        suffix = Path(path).suffix.lower()
        if suffix in (".html", ".htm"):
            content = self.to_html()
        elif suffix == ".json":
            content = json.dumps(self.to_dict(), indent=2)
        else:
            content = str(self)
        Path(path).write_text(content, encoding="utf-8")

    def save_reproducers(self, folder: str | os.PathLike[str], include_data: bool = False) -> list[Path]:
        """Write a script and a rule file for each wrong op, and return their paths.

        Only with `include_data` are real inputs written, and only for a fault that synthetic ones do not show.
        """
        return [path for reproducer in self.reproducers for path in reproducer.save(Path(folder), include_data)]

    def __str__(self) -> str:
        return text.render(self)

    def __repr__(self) -> str:
        return f"<Report of {self.kind}: ok={self.ok}, {len(self.faults)} faults, {len(self.unchecked)} unchecked>"

    def _repr_html_(self) -> str:
        return html.render(self, is_page=False)

    def _repr_pretty_(self, printer: _NotebookPrinter, cycle: bool) -> None:
        printer.text(str(self))
