"""The few lines that end a stage: how it ended, what devicesafe did for it, and what was checked."""

from __future__ import annotations

import logging
import sys
from typing import Any

from devicesafe._core.events import LEVELS, Code, explanations, recording
from devicesafe._core.reports import changes, headline
from devicesafe._core.reports.data import ReportData
from devicesafe._core.reports.stages import LEFT_OUT, StageRecord, describe_error
from devicesafe._core.reports.text import Page
from devicesafe._core.terminal import clear_of_progress_bars
from devicesafe._core.text import counted, first_few, joined

_MOST_TOPICS, _MOST_NAMES = 6, 3
_MOST_LINES = 12
_LINES_TO_MEND = {code.text for code in (Code.STRAY_TENSOR, Code.NUMPY_COPIED, Code.OP_ON_CPU, Code.FLOAT64_NARROWED)}
_DATED = (Code.OP_REPAIRED.text, Code.GRAPH_RUNS_EAGERLY.text)  # it matters when these began


def show(report: ReportData, stage: StageRecord, details: str) -> None:
    """Print the summary to stderr, or give it to the logger if that is set up. `details` says where the rest is."""
    logger = recording.logger
    with clear_of_progress_bars():
        if logger.level == logging.NOTSET and not logger.isEnabledFor(logging.INFO):
            print(_page(report, stage, details, Page(sys.stderr)), file=sys.stderr)
        else:
            logger.info("%s", _page(report, stage, details, Page()))


def _page(report: ReportData, stage: StageRecord, details: str, page: Page) -> Page:
    head = headline.of(report)
    page.add(f"devicesafe summary of {stage.stage}: {head}", head.colour)
    events = report.details["events"]
    warnings = [event for event in events if LEVELS[event["kind"]] >= logging.WARNING]
    earlier = [event for event in warnings if event.get("during", stage.stage) != stage.stage]
    _add_warnings(page, [event for event in warnings if event not in earlier])
    for name in dict.fromkeys(event["during"] for event in earlier):
        topics = dict.fromkeys(f"{each['subject']} [{each['code']}]" for each in earlier if each["during"] == name)
        page.add(f"First seen during {name}: {first_few(list(topics), _MOST_TOPICS)}.", "yellow", 2, "! ")
    costs = [event["message"] for event in events if event["code"] == Code.BYTES_MOVED.text]
    for line in (*costs[:_MOST_LINES], *changes.describe(report)):
        page.add(line, None, 2)
    left_out = report.caveats or (report.unchecked[:_MOST_NAMES] if head.status == "partial" else [])
    left_out = [line for line in left_out if stage.error is None or line != describe_error(stage.stage, stage.error)]
    for line in left_out[:_MOST_TOPICS]:
        page.add(line, None, 2, "? ")
    if checks := _describe_checks(stage, left_out):
        page.add(checks, None, 2)
    page.add(f"Details: {details}", "dim", 2)
    return page


def _add_warnings(page: Page, warnings: list[dict[str, Any]]) -> None:
    """Say once for each code what happened, where, and what to do. The messages were logged as they came."""
    by_code: dict[str, list[dict[str, Any]]] = {}
    for event in warnings:
        by_code.setdefault(event["code"], []).append(event)
    for code, events in list(by_code.items())[:_MOST_TOPICS]:
        explanation = explanations.of(code)
        if explanation is None or explanation.shows_message:  # None from a rank with another release, or a new check
            for event in events[:_MOST_NAMES]:
                page.add(f"{_place(event)}: {event['message']} [{code}]", "red", 2, "! ")
            if others := [event["subject"] for event in events[_MOST_NAMES:]]:
                page.add(f"The same for {first_few(others, _MOST_NAMES)}.", None, 4)
            continue
        places = list(dict.fromkeys(_place(event) for event in events))
        where = first_few(places, _MOST_LINES if code in _LINES_TO_MEND else _MOST_NAMES)
        colour, mark = ("red", "! ") if explanations.is_unresolved(explanation.kind, code) else ("yellow", "+ ")
        page.add(f"{explanation.title}: {where}. [{code}]".replace("`", ""), colour, 2, mark)
        page.add(explanation.action_after([event.get("step") for event in events]).replace("`", ""), None, 4)
    if len(by_code) > _MOST_TOPICS:
        page.add(f"Also: {', '.join(list(by_code)[_MOST_TOPICS:])}.", None, 2, "! ")


def _place(event: dict[str, Any]) -> str:
    place = f"{event['subject']} ({event['layer']})" if "layer" in event else event["subject"]
    if event["op"]:
        place = f"{event['op']} in {place}"
    if 0 not in event["ranks"]:
        place += f" on rank {', '.join(map(str, event['ranks']))}"
    if event["code"] in _DATED and "step" in event:
        place += f", from step {event['step']:,}"
    return place


def _describe_checks(stage: StageRecord, shown: list[str]) -> str:
    checked = [counted(len(stage.metrics), "metric")] * bool(stage.metrics) + stage.looked_at
    if stage.graphs:
        checked.append(f"{stage.graphs_checked} of {counted(stage.graphs, 'compiled graph')}")
    sentences = [f"Checked: {joined(checked)}."] if checked else []
    if stage.coverage.total.distinct:
        steps = f"; {stage.audited_steps:,} of {counted(stage.steps, 'step')} audited" if stage.audited_steps else ""
        earlier = f"; {stage.checked_earlier:,} were checked earlier in this process" if stage.checked_earlier else ""
        sentences.append(f"Ops on {stage.device}: {stage.coverage.describe_phases()}{steps}{earlier}.")
    elif stage.unchecked and not stage.is_idle:
        sentences.append(stage.unchecked[0])
    sentences += [line for line in stage.unchecked if line.startswith(LEFT_OUT)]
    return " ".join(line for line in dict.fromkeys(sentences) if line not in shown)
