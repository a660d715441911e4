"""What a short run pays: whole processes under `devicesafe run`, the trials of a sweep, and metrics made in a step."""

import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks.timing import Row, alternate, answer, child, seconds, show

LOOP = """
import torch
torch.set_num_threads(1)
{model}
optimizer = torch.optim.AdamW(model.parameters(), 1e-4)
for _ in range({steps}):
    optimizer.zero_grad()
    {loss}.backward()
    optimizer.step()
"""
SMALL = LOOP.format(
    model="model = torch.nn.Sequential(torch.nn.Linear(32, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))",
    steps=50,
    loss="torch.nn.functional.cross_entropy(model(torch.randn(32, 32)), torch.randint(10, (32,)))",
)
GPT = LOOP.format(
    model="import transformers as hf\n"
    "config = hf.GPT2Config(vocab_size=1000, n_embd=256, n_layer=4, n_head=4, bos_token_id=1, eos_token_id=1)\n"
    "model, ids = hf.GPT2LMHeadModel(config), torch.randint(1000, (8, 64))",
    steps=100,
    loss="model(ids, labels=ids).loss",
)
TRIALS = 8


def _timed(*words: str) -> Callable[[], float]:
    return lambda: seconds(lambda: subprocess.run([sys.executable, *words], check=True, capture_output=True))


def launcher() -> Iterator[Row]:
    ours, stock = _timed("-m", "devicesafe", "run", "-c", "pass"), _timed("-c", "pass")
    added = statistics.median(ours() - stock() for _ in range(9))
    yield Row("devicesafe run with no torch: added", 1000 * added, 300, unit=" ms")
    for name, script, rounds in (("50 small steps", SMALL, 9), ("100 steps of the GPT", GPT, 3)):
        ours, stock = _timed("-m", "devicesafe", "run", "-c", script), _timed("-c", script)
        if script is SMALL:
            ours()  # which fills the probes' cache, and Python's
        yield alternate(f"devicesafe run on {name}", 1.15, ours, stock, rounds)


def sweep() -> Iterator[Row]:
    for name, target, what in (
        ("GPT", 1.2, "a later 50-step trial of the GPT on mps"),
        ("GPT-16", 1.2, "the same with the smaller GPT"),
        ("MLP", 1.2, "the same with four Linear layers"),
        ("cpu", 1.5, "a step that makes a metric"),
        ("mps", 1.5, "the same on simulated mps"),
    ):
        ratio, ours, stock = answer(child(__name__, name))
        yield Row(what, ratio, target, f"{show(ours)} against {show(stock)}")


def _serve(name: str) -> None:
    """Runs with and without the callback take turns in one process. The first pair is not counted."""
    from torchmetrics.classification import MulticlassAccuracy

    from benchmarks.training import Learner, fit
    from devicesafe import testing
    from devicesafe.lightning import DeviceSafe

    class MakesItsMetric(Learner):
        def training_step(self, batch: Any, index: int) -> Any:
            logits = self.net(batch[0])
            self.log("accuracy", MulticlassAccuracy(10, average="micro").to(self.device)(logits, batch[1]))
            return logits.logsumexp(1).mean()

    is_trial = name not in ("cpu", "mps")

    def trial(has_callback: bool) -> float:
        started, marks = time.perf_counter(), []

        def goes_on(step: int) -> bool:
            marks.append(time.perf_counter())
            return step < (50 if is_trial else 200)

        module = Learner(name) if is_trial else MakesItsMetric("MLP")
        fit(module, [DeviceSafe()] if has_callback else [], goes_on, accelerator="cpu" if name == "cpu" else "mps")
        return time.perf_counter() - started if is_trial else (marks[-1] - marks[100]) / 100

    if name != "cpu":
        testing.simulate_mps()
    pairs = [(trial(True), trial(False)) for _ in range(3 if name == "GPT" else TRIALS)][1:]
    print(statistics.median(ours / stock for ours, stock in pairs), *map(statistics.median, zip(*pairs, strict=True)))


if __name__ == "__main__":
    from benchmarks.__main__ import quieten

    quieten()
    _serve(sys.argv[1])
