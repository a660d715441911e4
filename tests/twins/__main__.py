"""Stock against devicesafe, bit for bit, on inputs that others wrote: python -m tests.twins [DEVICE ...]

With no device it runs on every one that this machine has, each in a process of its own. It exits with 1 if any case
differs, or has a `fault` or `repair` event that is no real fault listed in `expected.py`.
"""

import argparse
import collections
import faulthandler
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings

import torch

import devicesafe
from devicesafe.lightning import DeviceSafe
from tests import devices
from tests.twins import expected

SOURCES = ("operator", "module", "optimizer", "architecture")
COMPILED_SHARE = 0.1  # in a part of the suite, of compiled cases but architectures: they take ten times as long


def cases(source, device):
    if source == "architecture":
        from tests.twins.architectures import architectures

        return architectures(device)
    from tests.twins import samples

    return getattr(samples, f"{source}s")(device)


def is_chosen(case, args):
    if args.only:
        return re.search(args.only, str(case)) is not None
    share = args.share
    if case.setting.backend is not None and case.source != "architecture" and share < 1:
        share *= COMPILED_SHARE
    if case.source == "optimizer":  # there are few of them
        share *= 10
    return random.Random(f"{args.seed} {case}").random() < share and not expected.cannot_run(case)


def differences(case, stock, ours, counts):
    for number, (theirs, mine) in enumerate(zip(stock, ours, strict=True)):
        if isinstance(theirs, Exception):
            counts["samples that stock refuses"] += 1
        elif isinstance(mine, Exception):
            yield f"sample {number} raises {mine!r:.300}"
        elif theirs == mine:
            counts["samples equal"] += number < len(stock) - 1  # the last is the random streams
        elif expected.rounds_differently(case) and all(a.is_close(b) for a, b in zip(mine, theirs, strict=True)):
            counts["samples that torch rounds differently under any mode"] += 1
        elif case.outcome([])[number] != theirs:
            counts["samples that differ between two stock runs"] += 1
        else:
            first = next(index for index, pair in enumerate(zip(mine, theirs, strict=False)) if pair[0] != pair[1])
            layouts = f"{mine[first].layout} for {theirs[first].layout}"
            yield f"sample {number} of {len(stock) - 1} differs in result {first}: {layouts:.300}"


def problems(case, options, counts):
    try:
        stock = case.outcome([])
    except Exception:
        counts["cases that cannot be built here"] += 1
        return []
    devicesafe.events(clear=True)
    ours = case.outcome([DeviceSafe(**options)])
    events = [event for event in devicesafe.events() if event.kind in ("fault", "repair", "fallback")]
    counts["cases"] += 1
    if any(expected.is_real_fault(case, event) for event in events):
        counts["cases with a real fault"] += 1
        return [str(event) for event in events if not expected.is_real_fault(case, event)]
    broken = [event for event in devicesafe.events() if event.code in ("op-check-broke", "audits-broke")]
    return [*differences(case, stock, ours, counts), *map(str, events + broken)]


def run_here(name, args):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    logging.getLogger("devicesafe").setLevel(logging.ERROR)
    faulthandler.enable()
    device = devices.start(name.removesuffix("-audited"))
    options = {"audit": "always"} if name.endswith("-audited") else {}
    failures = 0
    for source in args.source or SOURCES:
        counts = collections.Counter()
        for case in cases(source, device):
            if is_chosen(case, args):
                if args.verbose:
                    print(case, file=sys.stderr, flush=True)
                for problem in problems(case, options, counts)[:3]:
                    failures += 1
                    print(f"FAILED on {name}: {case}: {problem}", flush=True)
        print(f"{name}, {source}s: {', '.join(f'{n:,} {what}' for what, n in sorted(counts.items()))}", flush=True)
    return 1 if failures else 0


def all_devices():
    found = ["cpu", "cpu-audited"]
    if sys.platform == "linux":
        found.append("simulated-mps")
    if devices.XLA_FOLDER.exists():
        found.append("xla")
    return found + [name for name in ("cuda", "mps") if getattr(torch, name).is_available()]


def main():
    parser = argparse.ArgumentParser("python -m tests.twins", description=__doc__)
    parser.add_argument(
        "devices", nargs="*", metavar="DEVICE", help="cpu, cpu-audited, simulated-mps, xla, lazy, cuda or mps"
    )
    parser.add_argument("--source", action="append", choices=SOURCES)
    parser.add_argument("--share", type=float, default=1.0, help="of the cases, from 0 to 1")
    parser.add_argument("--seed", type=int, default=0, help="for the choice of that share")
    parser.add_argument("--only", metavar="REGEX", help="run just the cases whose names match")
    parser.add_argument("--verbose", action="store_true", help="name each case before it runs")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        return run_here(args.here, args)
    statuses = []
    with tempfile.TemporaryDirectory() as cache:  # for the reproducers of real faults
        for name in args.devices or all_devices():
            env = {"DEVICESAFE_CACHE_DIR": cache, **os.environ, **(devices.XLA_ENV if name == "xla" else {})}
            command = [sys.executable, "-m", "tests.twins", *sys.argv[1:], "--here", name]
            statuses.append(subprocess.call(command, env=env))
    return 1 if any(statuses) else 0


if __name__ == "__main__":
    sys.exit(main())
