"""List what is known, or can be shown, to be wrong on this machine or another."""

from __future__ import annotations

import argparse

import torch
from packaging.version import InvalidVersion, Version

from devicesafe._api import doctor
from devicesafe._catalog import loader
from devicesafe._catalog.host import Host
from devicesafe._cli import shared
from devicesafe._compat import devices
from devicesafe._errors import InputError
from devicesafe._progress import ProgressLine
from devicesafe._text import suggest


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="mps, cuda, rocm, xpu, xla, lazy or cpu (default: this machine's accelerator)")
    other = parser.add_argument_group("another machine", "With any of these, the catalogue alone is asked.")
    other.add_argument("--torch", type=_version, metavar="VERSION", help="such as 2.2.2")
    other.add_argument("--macos", type=_version, metavar="VERSION", help="such as 14.4.1")
    other.add_argument("--chip", help="such as M1 or H100")
    parser.add_argument("--slow", action="store_true", help="also run the probes that compile code")
    parser.add_argument("--ignore", action="append", metavar="ID", help="an entry to leave out; may be repeated")
    shared.add_catalog_arguments(parser)


def run(args: argparse.Namespace) -> int:
    device = (args.device or ("mps" if args.macos else devices.available_types()[-1])).strip().lower()
    kind, known = device.partition(":")[0], loader.device_names()
    if kind not in known:
        raise InputError(f"--device {device!r} is not valid.{suggest(kind, known)} Choose from: {', '.join(known)}.")
    if args.torch or args.macos or args.chip or kind == "rocm":
        host = Host(kind, args.torch or str(torch.__version__), macos=args.macos, chip=args.chip)
        return shared.show(doctor.ask(host, shared.config(args)), args)
    with ProgressLine("probing") as progress:
        report = doctor.doctor(device, config=shared.config(args), slow=args.slow, progress=progress)
    return shared.show(report, args)


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version. Write, for example, 2.2.2 or 14.4.1.") from None
