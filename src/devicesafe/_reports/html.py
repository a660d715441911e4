"""Reports as HTML that needs nothing else: no script, font or image. Every text is escaped."""

from __future__ import annotations

import html
import math
from typing import Any

from devicesafe._errors import plain
from devicesafe._reports import text
from devicesafe._reports.data import Finding, Report

_STYLE = """
.devicesafe { font: 15px/1.5 system-ui, sans-serif; max-width: 60rem; overflow-wrap: anywhere; }
.devicesafe h1 { font-size: 1.3em; margin-bottom: .3em; }
.devicesafe h2 { font-size: 1.05em; margin: 1.6em 0 .5em; }
.devicesafe p { margin: .3em 0; }
.devicesafe .card { border-left: 4px solid #8a8f98; background: #8a8f9814; padding: .5em .9em; margin: .5em 0; }
.devicesafe .fault { border-color: #d1383d; background: #d1383d14; }
.devicesafe .ok { border-color: #2e8b57; background: #2e8b5714; }
.devicesafe dl { display: grid; grid-template-columns: 4.5em 1fr; margin: .3em 0 0; font-size: .9em; }
.devicesafe dt { opacity: .7; }
.devicesafe dd { margin: 0; }
.devicesafe table { border-collapse: collapse; font-size: .9em; }
.devicesafe th, .devicesafe td { text-align: left; padding: .15em 1.2em .15em 0; border-bottom: 1px solid #8a8f9840; }
.devicesafe pre { overflow-x: auto; font-size: .85em; }
.devicesafe svg { width: 100%; font-size: 11px; fill: currentColor; }
"""
_WIDTH, _HEIGHT, _LEFT, _BOTTOM, _TOP = 900, 330, 105, 110, 12


def _escaped(value: object) -> str:
    return html.escape(plain(value))


def page(report: Report) -> str:
    return (
        '<!doctype html>\n<html lang="en"><head><meta charset="utf-8">'
        '<meta name="viewport" content="width=device-width, initial-scale=1">'
        """<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">"""
        f"<title>devicesafe {_escaped(report.kind)}</title>"
        "<style>:root { color-scheme: light dark; }"
        "body { margin: 2rem auto; padding: 0 1rem; max-width: 60rem; }</style>"
        f"</head><body>{fragment(report)}</body></html>\n"
    )


def fragment(report: Report) -> str:
    """The report alone, for a notebook. Its styles apply to nothing else."""
    parts = [f"<h1>devicesafe {_escaped(report.kind)}: {_escaped(report.subject)}</h1>"]
    parts.append(f'<p class="card {"ok" if report.ok else "fault"}"><b>{_escaped(text.conclusion(report))}</b></p>')
    parts += [f"<p>{_escaped(note)}</p>" for note in report.notes]
    for heading, findings in text.sections(report):
        parts += [f"<h2>{heading} ({len(findings)})</h2>", *(_card(finding, report.kind) for finding in findings)]
    if report.layers:
        parts += ["<h2>Error of each layer's output, relative to float64</h2>", plot(report.layers)]
    for heading, (names, *rows) in text.tables(report, most=20):
        cells = ["".join(f"<td>{_escaped(cell)}</td>" for cell in row) for row in rows]
        head = "".join(f"<th>{name}</th>" for name in names)
        parts.append(f"<h2>{heading}</h2><table>{''.join(f'<tr>{row}</tr>' for row in [head, *cells])}</table>")
    if report.unchecked:
        items = "".join(f"<li>{_escaped(line)}</li>" for line in report.unchecked)
        parts.append(f"<h2>Not checked ({len(report.unchecked)})</h2><ul>{items}</ul>")
    body = "\n".join(parts)
    return f'<div class="devicesafe"><style>{_STYLE}</style>\n{body}\n</div>'


def _card(finding: Finding, kind: str) -> str:
    facts = "".join(f"<dt>{label}</dt><dd>{_escaped(value)}</dd>" for label, value in text.facts(finding, kind))
    files = "".join(
        f"<details><summary>{label}</summary><pre>{html.escape(source)}</pre></details>"
        for label, source in (("Reproducer", finding.reproducer), ("Rule file", finding.catalog_entry))
        if source
    )
    is_fault = finding.verdict == "fault" and finding.evidence != "unconfirmed"
    return (
        f'<div class="card{" fault" * is_fault}"><b>{_escaped(text.title(finding, kind))}</b>'
        f"<p>{_escaped(finding.message)}</p><dl>{facts}</dl>{files}</div>"
    )


def plot(layers: list[dict[str, Any]]) -> str:
    """The layers in the order of running, against their error on a log scale. Pointing at one names it."""
    logs = [math.log10(layer["error"]) for layer in layers if 0 < layer["error"] < math.inf] or [-8.0]
    low = math.floor(min(logs))
    high = max(math.ceil(max(logs)), low + 1)
    floor = _HEIGHT - _BOTTOM

    def y(error: float) -> float:
        level = low if not error else high if error == math.inf else math.log10(error)
        return round(floor - (level - low) / (high - low) * (floor - _TOP), 1)

    xs = [round(_LEFT + (i + 0.5) / len(layers) * (_WIDTH - _LEFT), 1) for i in range(len(layers))]
    shapes = []
    for level in range(low, high + 1, 1 + (high - low) // 10):
        at = y(10.0**level)
        shapes.append(f'<line x1="{_LEFT}" x2="{_WIDTH}" y1="{at}" y2="{at}" stroke="#8a8f9850"/>')
        shapes.append(f'<text x="{_LEFT - 8}" y="{at + 4}" text-anchor="end">1e{level}</text>')
    points = " ".join(f"{x},{y(layer['error'])}" for x, layer in zip(xs, layers, strict=True))
    shapes.append(f'<polyline points="{points}" fill="none" stroke="#3574c4" stroke-width="1.5"/>')
    for index, (x, layer) in enumerate(zip(xs, layers, strict=True)):
        tip = _escaped(f"{layer['name']} ({layer['type']}): {layer['error']:.2e}")
        shapes.append(f'<circle cx="{x}" cy="{y(layer["error"])}" r="3" fill="#3574c4"><title>{tip}</title></circle>')
        if index % (1 + len(layers) // 36) == 0:
            name = layer["name"] if len(layer["name"]) <= 24 else "…" + layer["name"][-23:]
            shapes.append(
                f'<text transform="translate({x},{floor + 14}) rotate(-45)" text-anchor="end">{_escaped(name)}</text>'
            )
    return f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="Error by layer">{"".join(shapes)}</svg>'
