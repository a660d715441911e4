"""What the callback costs on an accelerator: python -m benchmarks.device cuda|mps|xla|simulated-mps

Runs with and without it take turns in one process. Each step waits for the device, so that its time is its own.
"""

import itertools
import statistics
import sys
import time
from collections.abc import Iterator
from typing import Any

import lightning.pytorch as pl
import torch

from benchmarks.__main__ import quieten
from benchmarks.timing import show
from benchmarks.training import Learner
from devicesafe.lightning import DeviceSafe
from tests.support import devices

MODELS = ("MLP", "GPT", "ResNet-18")
FIRST_STEPS, LEAST_STEPS = 4, 8
SECONDS = 1.5  # of steady steps, in each run


class Clock(pl.Callback):
    def __init__(self) -> None:
        self.marks = [time.perf_counter()]

    def on_train_batch_end(self, trainer: Any, module: Any, outputs: Any, batch: Any, index: int) -> None:
        devices.end_step(module.device)
        next(module.parameters()).flatten()[0].item()
        self.marks.append(time.perf_counter())

    @property
    def has_enough(self) -> bool:
        return len(self.marks) > LEAST_STEPS and self.marks[-1] - self.marks[FIRST_STEPS] > SECONDS


def times(model: str, device: torch.device, has_callback: bool) -> tuple[float, float]:
    """Return the seconds until the first steps have ended, and those of a steady step."""
    module, clock = Learner(model), Clock()

    def batches() -> Iterator[Any]:
        while not clock.has_enough:
            yield module.batch

    devices.trainer_on(device, *[DeviceSafe()] * has_callback, clock).fit(module, batches())
    steady = [b - a for a, b in itertools.pairwise(clock.marks[FIRST_STEPS:])]
    return clock.marks[FIRST_STEPS] - clock.marks[0], statistics.median(steady)


def main(name: str) -> None:
    quieten()
    device = devices.start(name)
    print(f"{'':12}{'steady step':>12}{'in stock':>12}{'first steps, added':>22}")
    for model in MODELS[: {"xla": 1, "simulated-mps": 2}.get(name)]:  # those two compute on the CPU
        runs = [times(model, device, has_callback) for has_callback in (False, True, False, True)]
        ours, stock = min(runs[1][1], runs[3][1]), min(runs[0][1], runs[2][1])
        print(f"{model:12}{ours / stock:12.3f}{show(stock):>12}{runs[1][0] - runs[2][0]:20.1f} s", flush=True)


if __name__ == "__main__":
    main(sys.argv[1])
