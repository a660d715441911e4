"""Timing things side by side."""

import dataclasses
import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable

Work = Callable[[], object]


@dataclasses.dataclass
class Row:
    work: str
    value: float
    target: float | None  # the most that is allowed
    detail: str = ""
    unit: str = ""

    @property
    def misses(self) -> bool:
        return self.target is not None and self.value > self.target


def seconds(work: Work, calls: int = 1) -> float:
    started = time.perf_counter()
    for _ in range(calls):
        work()
    return (time.perf_counter() - started) / calls


def alternate(
    name: str, target: float | None, ours: Callable[[], float], stock: Callable[[], float], rounds: int
) -> Row:
    """The median ratio of two measurements that take turns, and take turns to go first."""
    pairs = [(ours(), stock()) if turn % 2 else (stock(), ours())[::-1] for turn in range(rounds)]
    ours_took, stock_took = (show(statistics.median(side)) for side in zip(*pairs, strict=True))
    return Row(name, statistics.median(a / b for a, b in pairs), target, f"{ours_took} against {stock_took}")


def race(name: str, target: float | None, ours: Work, stock: Work, calls: int = 50, rounds: int = 300) -> Row:
    for work in (ours, stock):
        seconds(work, 2 * calls)
    return alternate(name, target, lambda: seconds(ours, calls), lambda: seconds(stock, calls), rounds)


def show(duration: float) -> str:
    return f"{duration * 1e6:.0f} us" if duration < 2e-3 else f"{duration * 1e3:.1f} ms"


def child(module: str, *args: object, **variables: str) -> subprocess.Popen:
    """Start a fresh process, which talks through its standard streams."""
    command = [sys.executable, "-m", module, *map(str, args)]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    return subprocess.Popen(command, text=True, env={**os.environ, **variables}, **pipes)


def answer(process: subprocess.Popen) -> list[float]:
    """The numbers on a child's last line."""
    output = process.communicate()[0]
    if process.returncode:
        raise SystemExit(f"{process.args} failed")
    return [float(word) for word in output.splitlines()[-1].split()]
