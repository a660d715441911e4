"""A share of the twin suite of programs on an accelerator: those for Lightning on one rank, in this process."""

import argparse
import collections
import contextlib
import io
import logging
import sys
import time
import traceback
import warnings

import torch

import devicesafe
from tests.programs import hosts, worker
from tests.programs.program import COUNT, generate
from tests.programs.verdict import judge
from tests.support import devices


def outcome_of(program, side):
    devicesafe.events(clear=True)
    torch.compiler.reset()
    with contextlib.redirect_stderr(io.StringIO()) as output:
        try:
            outcome = worker.run_rank(program, side, rank=0, port=None)
        except Exception:
            outcome = {"error": traceback.format_exc()}
    # A listed fault of the device is no false alarm.
    events = [(event.code, event.subject, event.is_warning and event.rule is None) for event in devicesafe.events()]
    return [{**outcome, "events": events, "output": output.getvalue()}]


def main():
    parser = argparse.ArgumentParser("python -m tests.programs.on_device", description=__doc__)
    parser.add_argument("device", help="cuda, mps, xla or simulated-mps")
    parser.add_argument("--seconds", type=float, default=600, help="after which no further program is begun")
    args = parser.parse_args()
    warnings.simplefilter("ignore")
    hosts.device = devices.start(args.device)
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    counts, end = collections.Counter(), time.monotonic() + args.seconds
    for program in map(generate, range(COUNT)):
        if program.host == "lightning" and program.ranks == 1 and program.can_run_here and time.monotonic() < end:
            stock, ours = outcome_of(program, "stock"), outcome_of(program, "callback")
            if repaired := {event.rule for event in devicesafe.events() if event.kind == "repair" and event.rule}:
                counts[f"programs that are wrong in stock, and repaired ({', '.join(sorted(repaired))})"] += 1
                continue
            verdict = judge(program, stock, ours)
            counts += verdict.counts
            if verdict.broken:
                counts["programs that break a promise"] += 1
                print(program, *list(dict.fromkeys(verdict.broken))[:3], sep="\n    ")
    print(*(f"{count:7,} {what}" for what, count in sorted(counts.items())), sep="\n")
    return int(counts["programs that break a promise"] > 0 or not counts["programs compared"])


if __name__ == "__main__":
    sys.exit(main())
