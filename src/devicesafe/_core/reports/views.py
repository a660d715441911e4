"""Reports as views of a run's events, and of its record of what was covered."""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence

from devicesafe._core.events import LEVELS, Code, Event, explanations
from devicesafe._core.reports import changes
from devicesafe._core.reports.data import Finding, Gate
from devicesafe._core.reports.report import Report
from devicesafe._core.reports.stages import Coverage, StageRecord, Work
from devicesafe._core.text import counted, first_few, percent

_FIRST = [
    code.text
    for code in (Code.MONITORED_VALUE_OFF, Code.LOSS_NOT_FINITE, Code.WEIGHTS_NOT_FINITE, Code.MADE_NAN, Code.OVERFLOW)
]

EventsWithRanks = Mapping[Event, Collection[int]]


def describe_unchecked(event: Event) -> str:
    return f"{event.subject}: {event.message}"


def add_events(report: Report, events: EventsWithRanks, names_ranks: bool) -> None:
    ordered = sorted(events, key=_urgency)
    for event in ordered:
        where = _name_ranks(events[event]) if names_ranks else ""
        explanation = explanations.of(event.code)
        if event.kind == "unchecked":
            report.unchecked.append(describe_unchecked(event) + where)
            if explanations.is_caveat(event.code):
                report.caveats.append(describe_unchecked(event))
            continue
        is_unresolved = explanations.is_unresolved(event.kind, event.code)
        finding = Finding(
            verdict="fault" if is_unresolved else "expected",
            message=event.message + where,
            op=event.op,
            subject=event.subject,
            rule=event.rule,
            cause=event.kind,
            count=event.count,
            code=event.code or None,
            remedy=explanation.action_after([event.step]) if explanation is not None and event.is_warning else None,
            location=_describe_when(event),
        )
        report.findings.append(finding)
    report.details["events"] = [{**event.to_dict(), "ranks": sorted(events[event])} for event in ordered]


def _urgency(event: Event) -> tuple[int, bool, int]:
    first = _FIRST.index(event.code) if event.code in _FIRST else len(_FIRST)
    return first, not explanations.is_unresolved(event.kind, event.code), list(LEVELS).index(event.kind)


def _describe_when(event: Event) -> str | None:
    """Name the layer's class, and say when the event first came."""
    step = event.step if event.kind in ("fault", "repair", "fallback") else None
    facts = (event.layer, event.during and f"during {event.during}", step and f"from step {step:,}")
    return ", ".join(str(fact) for fact in facts if fact) or None


def _name_ranks(ranks: Collection[int]) -> str:
    return f" On {'ranks' if len(ranks) > 1 else 'rank'} {', '.join(map(str, sorted(ranks)))}."


def add_stages(report: Report, stages: Sequence[StageRecord]) -> None:
    """Add the stages and their coverage. Ranks meet the same ops, so the sum is over the lowest rank's stages."""
    first_rank = min((stage.rank for stage in stages), default=0)
    summed = [stage for stage in stages if stage.rank == first_rank]
    coverage = Coverage.together(stage.coverage for stage in summed)
    report.checked = coverage.total.distinct_checked + sum(stage.graphs_checked for stage in summed)
    report.details["coverage"] = coverage.to_dict()
    report.stages = list(stages)
    report.details["stages"] = [stage.to_dict() for stage in stages]
    listed = {f"{each['subject']}: {each['message']}" for each in report.details["events"]} | set(report.unchecked)
    lines = []
    for stage in stages:
        lines += stage.unchecked
        report.caveats += stage.caveats
        if not stage.has_ended:
            report.caveats.append(f"{stage.name} began and has no record of its end: it was killed, or still runs.")
        elif stage.is_idle and not (stage.needs_no_audit and stage.metrics):
            report.caveats.append(f"No step of {stage.name} was seen, so any model that it ran was not checked.")
        elif coverage.total.distinct and not (stage.coverage.total.distinct or stage.graphs):
            report.caveats.append(f"No op of {stage.name} was checked.")
    report.caveats = list(dict.fromkeys(report.caveats))
    report.notes += changes.describe(report)
    if earlier := sum(stage.checked_earlier for stage in summed):
        report.notes.append(f"Of the ops that count as checked, {earlier:,} were checked earlier in the same process.")
    report.unchecked += [line for line in dict.fromkeys([*lines, *report.caveats]) if line not in listed]


def add_block(report: Report, events: Sequence[Event], work: Work, device_types: Collection[str]) -> None:
    """Add what an audited block has found and covered. `events` are a guard's. Only `device_types` count as checked."""
    wrong = {(each.op, each.details.phase) for each in work.failures if each.details and not _is_doubtful(each)}
    for finding in map(_measured_finding, work.failures):
        if finding.verdict == "fault":
            report.findings.append(finding)
        elif (finding.op, finding.phase) not in wrong:
            report.unconfirmed.append(finding)
    report.reproducers += [
        each.details.reproducer for each in work.failures if each.details and each.details.reproducer
    ]
    _add_listed_faults(report, events)
    for event in events:
        if event.code == Code.WEIGHTS_NOT_FINITE.text:
            report.findings.append(Finding("fault", event.message, subject=event.subject, code=event.code))
    report.unchecked += dict.fromkeys([*work.unchecked, *work.caveats])
    report.caveats += work.caveats
    if work.graphs_checked:
        report.notes.append(f"Checked {counted(work.graphs_checked, 'compiled graph')} against eager.")
    coverage = Coverage.together(work.coverage.values())
    report.details["coverage"] = coverage.to_dict()
    report.notes.append(_describe(coverage))
    checked = {kind: work.coverage.get(kind, Coverage()).total.distinct_checked for kind in device_types}
    if all(checked.values()):
        report.checked += sum(checked.values())
    elif work.coverage:
        blind = ", ".join(sorted(kind for kind, count in checked.items() if not count))
        report.unchecked.append(f"No op on {blind} could be checked.")


def _is_doubtful(event: Event) -> bool:
    return event.code in (Code.OP_DOUBTFUL.text, Code.GRAPH_DOUBTFUL.text)


def _measured_finding(event: Event) -> Finding:
    assert event.details is not None
    fields = vars(event.details).copy()
    reproducer = fields.pop("reproducer")
    return Finding(
        verdict="expected" if event.code == Code.OP_DOUBTFUL.text else "fault",
        evidence="doubtful" if _is_doubtful(event) else "shown",
        message=event.message,
        op=event.op,
        subject=event.subject,
        rule=event.rule,
        count=event.count,
        reproducer=reproducer and reproducer.script,
        catalog_entry=reproducer and reproducer.entry,
        **fields,
    )


def _add_listed_faults(report: Report, events: Sequence[Event]) -> None:
    """Add the faults that rules name. Those calls were repaired, so the audit has not seen them."""
    for event in events:
        is_unconfirmed = event.code == Code.OP_UNCONFIRMED.text
        if event.rule is None or event.kind not in ("fault", "repair"):
            continue
        if any((each.op, each.rule) == (event.op, event.rule) for each in report.findings):
            continue
        finding = Finding(
            verdict="fault",
            evidence="unconfirmed" if is_unconfirmed else "known",
            message=event.message,
            op=event.op,
            subject=event.subject,
            rule=event.rule,
            count=event.count,
            code=event.code,
        )
        (report.unconfirmed if is_unconfirmed else report.findings).append(finding)


def _describe(coverage: Coverage) -> str:
    total = coverage.total
    in_part = f", {total.distinct_in_part} of them in part" if total.distinct_in_part else ""
    phases = f" ({coverage.describe_phases()})" if total.distinct else ""
    return (
        f"Checked {total.distinct_checked} of {total.distinct} distinct ops against float64{in_part}{phases}. "
        f"They stand for {100 * total.calls_covered // max(total.calls, 1)}% of {total.calls:,} calls."
    )


def coverage_gate(stages: Sequence[StageRecord], least: float) -> Gate:
    """Judge whether every stage, on every rank, checked at least that share of its distinct ops."""
    busy = [stage for stage in stages if not stage.is_idle]
    if not busy:
        return Gate(False, f"The log records no coverage, and --min-coverage asks for {percent(least)}.")
    failures, seen = [], Counter[str]()
    for stage in busy:
        seen[stage.name] += 1
        name = stage.name if seen[stage.name] == 1 else f"{stage.name} number {seen[stage.name]}"
        if (why := shortfall(stage, least)) is not None:
            failures.append(f"{name} {why}")
    if failures:
        return Gate(False, f"--min-coverage asks for {percent(least)}, but {first_few(failures, 3)}.")
    return Gate(True, f"Every stage checked at least {percent(least)} of its ops.")


def shortfall(stage: StageRecord, least: float) -> str | None:
    """Say why a stage fails the coverage gate, if it does."""
    total = stage.coverage.total
    if not stage.has_ended:
        return "never ended"
    if not total.distinct_checked:
        return "checked no op"
    if total.share < least:
        return f"checked {total.distinct_checked:,} of {total.distinct:,} ({total.percent()})"
    if stage.error:
        return f"was cut short by {stage.error}"
    if stage.caveats:
        return "left out work that its coverage does not count"
    return None
