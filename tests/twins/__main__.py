"""Stock against devicesafe, bit for bit, on inputs that others wrote: python -m tests.twins [DEVICE ...]

With no device it runs on every one that this machine has, each in a process of its own. It exits with 1 if any case
differs, or has a `fault` or `repair` event that is no real fault listed in `expected.py`.
"""

import argparse
import collections
import json
import logging
import os
import random
import re
import subprocess
import sys
import tempfile
import warnings
from pathlib import Path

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
    return random.Random(f"{args.seed} {case}").random() < share


def differences(case, stock, ours, counts):
    has_run_further = False
    for number, (theirs, mine) in enumerate(zip(stock, ours, strict=True)):
        if isinstance(theirs, Exception):
            counts["samples that stock refuses"] += 1
            has_run_further |= not isinstance(mine, Exception)
        elif has_run_further and number == len(stock) - 1:  # and so has drawn more random numbers
            counts["cases that run only with devicesafe"] += 1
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


def problems(case, options, counts, journal):
    journal.write(case, running="stock")
    try:
        stock = case.outcome([])
    except Exception:
        counts["cases that cannot be built here"] += 1
        return []
    journal.write(case, running="devicesafe")
    devicesafe.events(clear=True)
    ours = case.outcome([DeviceSafe(**options)])
    events = [event for event in devicesafe.events() if event.kind in ("fault", "repair", "fallback")]
    counts["cases"] += 1
    if any(expected.is_real_fault(case, event) for event in events):
        counts["cases with a real fault"] += 1
        return [str(event) for event in events if not expected.is_real_fault(case, event)]
    broken = [event for event in devicesafe.events() if event.code in ("op-check-broke", "audits-broke")]
    return [*differences(case, stock, ours, counts), *map(str, events + broken)]


class Journal:
    """How far each case got. Some of torch's kernels end the process, and the next one goes on from there."""

    def __init__(self, path):
        self.path = Path(path)
        self.path.touch()

    def write(self, case, **facts):
        with self.path.open("a") as file:
            print(json.dumps({"case": str(case), "source": case.source, **facts}), file=file)

    def read(self):
        return {entry["case"]: entry for entry in map(json.loads, self.path.read_text().splitlines())}


def run_here(name, args):
    warnings.simplefilter("ignore")
    logging.disable(logging.CRITICAL)
    logging.getLogger("devicesafe").setLevel(logging.ERROR)
    device = devices.start(name.removesuffix("-audited"))
    options = {"audit": "always"} if name.endswith("-audited") else {}
    journal = Journal(args.journal)
    begun = journal.read()
    for source in args.source or SOURCES:
        for case in cases(source, device):
            if is_chosen(case, args) and str(case) not in begun:
                counts = collections.Counter()
                for problem in problems(case, options, counts, journal)[:3]:
                    counts["FAILURES"] += 1
                    print(f"FAILED on {name}: {case}: {problem}", flush=True)
                journal.write(case, counts=counts)


def run_in_children(name, args, folder):
    """Run one device's cases, print their counts, and return whether all passed."""
    journal = Journal(Path(folder, f"{name}.jsonl"))
    env = {"DEVICESAFE_CACHE_DIR": folder, **os.environ, **(devices.XLA_ENV if name == "xla" else {})}
    command = [sys.executable, "-m", "tests.twins", *sys.argv[1:], "--here", name, "--journal", journal.path]
    while True:
        begun = len(journal.read())
        done = subprocess.run(command, env=env, stderr=subprocess.PIPE, text=True, errors="replace")
        if done.returncode == 0:
            break
        if done.returncode > 0 or len(journal.read()) == begun:  # it was no kernel that ended it
            sys.exit(done.stderr)
    counts = collections.defaultdict(collections.Counter)
    for case, entry in journal.read().items():
        if entry.get("running") == "devicesafe":
            print(f"FAILED on {name}: {case}: it ends the process")
        ending = "cases on which stock ends the process" if entry.get("running") == "stock" else "FAILURES"
        counts[entry["source"]].update(entry.get("counts", {ending: 1}))
    for source, counted in counts.items():
        print(f"{name}, {source}s: {', '.join(f'{n:,} {what}' for what, n in sorted(counted.items()))}", flush=True)
    return bool(counts) and not any(counted["FAILURES"] for counted in counts.values())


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
    parser.add_argument("--seed", default="0", help="for the choice of that share")
    parser.add_argument("--only", metavar="REGEX", help="run just the cases whose names match")
    parser.add_argument("--here", help=argparse.SUPPRESS)
    parser.add_argument("--journal", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.here:
        del sys.argv[1:]  # torch 2.7's test modules parse them too, when they are imported
        return run_here(args.here, args)
    with tempfile.TemporaryDirectory() as folder:
        passed = [run_in_children(name, args, folder) for name in args.devices or all_devices()]
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
