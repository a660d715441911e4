"""What devicesafe costs, beside stock: `python -m benchmarks [PART ...]`. It exits with 1 if a target is missed."""

import argparse
import importlib
import logging
import warnings

import torch

PARTS = {
    "metrics": "calls",
    "functions": "calls",
    "batches": "calls",
    "importing": "calls",
    "launcher": "start",
    "sweep": "start",
    "perplexity": "memory",
    "compiled": "memory",
    "transfers": "simulated",
    "growth": "simulated",
    "steps": "training",
    "small_steps": "training",
    "kept_alive": "training",
    "kept_alive_memory": "simulated",
    "long_run": "training",
    "two_ranks": "training",
    "many_ranks": "ranks",
    "audited_step": "sizes",
    "host_work": "sizes",
    "coverage": "sizes",
    "planted": "sizes",
    "operators": "operators",
    "long_16_bit_run": "training",
}


def quieten() -> None:
    """One thread, and no output but the figures."""
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    logging.getLogger("devicesafe").setLevel(logging.ERROR)


def main() -> int:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"any of {', '.join(PARTS)} (default: all)")
    parts = parser.parse_args().parts or PARTS
    if unknown := set(parts) - set(PARTS):
        parser.error(f"unknown part {min(unknown)!r}; choose from {', '.join(PARTS)}")
    quieten()
    print(f"torch {torch.__version__}, one thread\n{'':48}{'measured':>10}{'target':>8}")
    missed = False
    for part in parts:
        for row in getattr(importlib.import_module(f"benchmarks.{PARTS[part]}"), part)():
            value = f"{row.value:.0f}{row.unit}" if row.unit else f"{row.value:.3f}"
            target = "" if row.target is None else f"{row.target:g}"
            print(f"{row.work:48}{value:>10}{target:>8}  {'MISSED  ' * row.misses}{row.detail}", flush=True)
            missed |= row.misses
    return int(missed)


if __name__ == "__main__":
    raise SystemExit(main())
