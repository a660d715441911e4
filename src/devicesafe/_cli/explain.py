"""Print one entry of the catalogue."""

from __future__ import annotations

import argparse
import json
import sys

from devicesafe import _config
from devicesafe._catalog import loader
from devicesafe._cli import shared
from devicesafe._reports import explain, text


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("id", metavar="ID", help="such as mps-linear-1x1-grad")
    shared.add_catalog_arguments(parser)


def run(args: argparse.Namespace) -> int:
    rule = explain.find(args.id, loader.load(_config.catalog_paths(shared.config(args))))
    if args.json:
        print(json.dumps(explain.to_dict(rule), indent=2))
        return 0
    page = text.Page(sys.stdout)
    page.add(rule.id, "bold")
    page.add(f"{rule.summary.rstrip('.')}.")
    page.add()
    sources = [("" if number else "Sources", source) for number, source in enumerate(rule.sources)]
    for label, value in explain.rows(rule) + sources:
        page.add(value.replace("`", ""), None, 2, f"{label:11}")
    print(page)
    return 0
