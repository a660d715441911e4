"""List what is known, or can be shown, to be wrong on this machine or another."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import os
import re
import sys
from pathlib import Path

import torch
from packaging.version import InvalidVersion, Version

from devicesafe._core.compat import devices
from devicesafe._core.errors import InputError
from devicesafe._core.reports.data import Gate
from devicesafe._core.reports.report import Report
from devicesafe._core.rules import loader
from devicesafe._core.rules.host import Host
from devicesafe._core.terminal import ProgressLine
from devicesafe._core.text import brief, suggest
from devicesafe._tools import doctor
from devicesafe._tools.cli import shared

_DTYPES = ("float64", "float32", "float16", "bfloat16", "complex64", "int64", "int32", "uint8", "bool")
_CHIPS = {
    "mps": r"\bApple\b|\bM[1-9]\b",
    "rocm": r"\bMI\d{2,3}|Radeon|Instinct",
    "xpu": r"\bArc\b|\bA[357][0-9]0\b",
    "cuda": r"NVIDIA|GeForce|\b[RG]TX|\bG?[VAHB][12]00\b|\b(T4|L4|L40S?|A10G?|A40)\b",
}
_FOLDER = "devicesafe-sweep"


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", help="mps, cuda, rocm, xpu, xla, lazy or cpu (default: this machine's accelerator)")
    parser.add_argument(
        "--import",
        dest="imports",
        action="append",
        default=[],
        metavar="MODULE",
        help="import this first, for a back end that registers itself only then; may be repeated",
    )
    other = parser.add_argument_group("another machine", "With any of these, the catalogue alone is asked.")
    other.add_argument("--torch", type=_version, metavar="VERSION", help="such as 2.2.2")
    other.add_argument("--macos", type=_version, metavar="VERSION", help="such as 14.4.1")
    other.add_argument("--chip", help="such as M1 or H100")
    parser.add_argument("--slow", action="store_true", help="also run the probes that compile code")
    parser.add_argument("--ignore", action="append", metavar="ID", help="an entry to leave out; may be repeated")
    parser.add_argument(
        "--fail-on",
        choices=("any", "unrepairable"),
        default="any",
        help="exit with 1 on any fault (the default), or only on a silent one that devicesafe cannot repair",
    )
    shared.add_catalog_arguments(parser)
    sweep = parser.add_argument_group("faults that nobody has listed")
    sweep.add_argument("--sweep", action="store_true", help="audit PyTorch's own operator samples on this device")
    sweep.add_argument("--ops", type=_pattern, metavar="REGEX", help="only the operators whose names match")
    sweep.add_argument(
        "--dtype", action="append", choices=_DTYPES, help=f"may be repeated (default: {', '.join(doctor.SWEPT_DTYPES)})"
    )
    sweep.add_argument(
        "--samples", type=_count, metavar="N", help=f"of each operator in each dtype (default: {doctor.SWEPT_SAMPLES})"
    )
    sweep.add_argument("--out", type=Path, metavar="FOLDER", help=f"for the report and rules (default: {_FOLDER})")


def run(args: argparse.Namespace) -> int:
    for name in args.imports:
        _import_back_end(name)
    device = (args.device or _implied_device(args) or devices.available_types()[-1]).strip().lower()
    kind, known = device.partition(":")[0], loader.device_names()
    if kind not in known:
        hint = "If its back end registers itself when it is imported, add --import MODULE."
        raise InputError(
            f"--device {device!r} is not valid.{suggest(kind, known)} Choose from: {', '.join(known)}. {hint}"
        )
    if args.sweep:
        return _sweep("cuda" if kind == "rocm" else device, args)
    if args.ops or args.dtype or args.samples or args.out:
        raise InputError("--ops, --dtype, --samples and --out are for --sweep.")
    if args.torch or args.macos or args.chip or kind == "rocm":
        host = Host(kind, args.torch or str(torch.__version__), macos=args.macos, chip=args.chip)
        if _device_of_chip(args.chip) == "mps":
            host = dataclasses.replace(host, arch="arm64", cpu_features=())
        report = doctor.ask(host, shared.config(args))
        if args.chip and not (args.device or _implied_device(args)):
            report.notes.append(
                f"The chip's name does not tell its device, so {kind} was taken. Give --device for another."
            )
        return _show(report, args)
    with ProgressLine("probing") as progress:
        report = doctor.doctor(device, config=shared.config(args), slow=args.slow, progress=progress)
    return _show(report, args)


def _import_back_end(name: str) -> None:
    if not all(part.isidentifier() for part in name.split(".")):
        raise InputError(f"--import {name!r} is not the name of a module. Write, for example, torch_npu.")
    if os.getcwd() not in sys.path:  # as under `python -m`, but without hiding an installed package
        sys.path.append(os.getcwd())
    try:
        importlib.import_module(name)
    except Exception as error:
        raise InputError(f"--import {name} has failed ({brief(error)}).") from None
    devices.imported_back_ends.append(name)


def _show(report: Report, args: argparse.Namespace) -> int:
    if args.fail_on == "unrepairable":
        left = [each for each in report.faults if each.is_repairable is False or each.rule is None]
        report.gate = Gate(passed=report.checked > 0 and not left)
    return shared.show(report, args)


def _implied_device(args: argparse.Namespace) -> str | None:
    return "mps" if args.macos else _device_of_chip(args.chip)


def _device_of_chip(chip: str | None) -> str | None:
    return next((device for device, names in _CHIPS.items() if chip and re.search(names, chip, re.IGNORECASE)), None)


def _sweep(device: str, args: argparse.Namespace) -> int:
    if args.torch or args.macos or args.chip or args.slow:
        raise InputError("--sweep runs on this machine, and has no use for --torch, --macos, --chip or --slow.")
    report = doctor.sweep(
        device,
        args.out or Path(_FOLDER),
        pattern=args.ops or "",
        dtypes=args.dtype or doctor.SWEPT_DTYPES,
        most_samples=args.samples or doctor.SWEPT_SAMPLES,
        config=shared.config(args),
    )
    return _show(report, args)


def _pattern(text: str) -> str:
    try:
        return re.compile(text).pattern
    except re.error as error:
        raise argparse.ArgumentTypeError(f"{text!r} is not a regular expression: {error}.") from None


def _count(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a whole number above 0.")
    return int(text)


def _version(text: str) -> str:
    try:
        return str(Version(text))
    except InvalidVersion:
        raise argparse.ArgumentTypeError(f"{text!r} is not a version. Write, for example, 2.2.2 or 14.4.1.") from None
