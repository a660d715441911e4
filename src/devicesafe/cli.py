"""The `devicesafe` command. It exits with 0 if all is clean, 1 on findings, and 2 on bad usage or input."""

from __future__ import annotations

import argparse
import importlib
import os
import sys
from collections.abc import Sequence

from devicesafe import __version__
from devicesafe._core.errors import DeviceSafeError
from devicesafe._core.text import escape_controls
from devicesafe._tools.cli import run

_COMMANDS = ("doctor", "explain", "run", "report")


def main(argv: Sequence[str] | None = None) -> int:
    parser = argparse.ArgumentParser("devicesafe", description="Find and repair what PyTorch gets wrong on a device.")
    parser.add_argument("--version", action="version", version=f"devicesafe {__version__}")
    commands = parser.add_subparsers(title="commands", required=True, metavar="COMMAND")
    arguments, words = list(sys.argv[1:] if argv is None else argv), list[str]()
    for name in ["run"] if arguments[:1] == ["run"] else _COMMANDS:  # the others import torch
        command = importlib.import_module(f"devicesafe._tools.cli.{name}")
        summary = str(command.__doc__).splitlines()[0]
        subparser = commands.add_parser(name, help=summary, description=summary)
        command.add_arguments(subparser)
        if command is not run:  # whose output and exit status are the script's
            subparser.add_argument("--json", action="store_true", help="print JSON")
        subparser.set_defaults(run=command.run)
    if arguments[:1] == ["run"]:
        arguments[1:], words = run.split(arguments[1:])
    args = parser.parse_args(arguments, argparse.Namespace(words=words))
    if hasattr(sys.stdout, "reconfigure"):
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        status = args.run(args)
        sys.stdout.flush()
        return status
    except DeviceSafeError as error:
        print(f"devicesafe: error: {escape_controls(error)}", file=sys.stderr)
        return 2
    except BrokenPipeError:  # the reader has had enough, as `head` does
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 1
    except KeyboardInterrupt:
        return 130
