"""Show a run's log files, all ranks together."""

from __future__ import annotations

import argparse
import logging
from pathlib import Path

from devicesafe._cli import shared
from devicesafe._errors import InputError
from devicesafe._events import LEVELS
from devicesafe._reports import logs


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("log", nargs="+", metavar="LOG", help="the run's log_file, or its folder")
    parser.add_argument("--html", type=Path, metavar="FILE", help="also write one self-contained page")


def run(args: argparse.Namespace) -> int:
    report = logs.read(args.log)
    if args.html:
        if args.html.resolve() in [file.resolve() for path in args.log for file in logs.files_of(Path(path))]:
            raise InputError(f"{args.html} is one of the logs. Give --html another path.")
        try:
            args.html.write_text(report.to_html(), encoding="utf-8")
        except OSError as error:
            raise InputError(f"{args.html}: cannot be written ({error.strerror}).") from None
    shared.show(report, args)
    has_warnings = any(LEVELS[event["kind"]] >= logging.WARNING for event in report.details["events"])
    return 1 if has_warnings else 0
