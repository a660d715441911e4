"""The cost of the callback to a Lightning run: single steps, a lasting repair, and five minutes with audits."""

import contextlib
import itertools
import os
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

import lightning.pytorch as pl
import torch
import transformers as hf
from torchmetrics.classification import MulticlassAccuracy

from benchmarks.timing import Row, answer, child, show
from devicesafe import events, testing
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import free_port, trainer

WARM_UP = 12  # steps
MINUTES = 5
PAIRS = 3
# glibc gives freed memory back, and faults it in again in the next step. How much is a matter of chance in each
# process, and moves ResNet's step by a tenth either way.
KEEP_THE_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 32)}


class Learner(pl.LightningModule):
    """ResNet-18 on 32 images of 32 x 32, a GPT-2 of 4 layers of 256 on 8 x 64 tokens, or four small Linear layers.

    Each has one logged metric. One that is "kept alive" has class weights on the CPU, and an op that mps is to lack.
    """

    def __init__(self, name: str, kind: str = "") -> None:
        super().__init__()
        torch.manual_seed(0)
        self.kind = kind
        if name == "ResNet-18":
            sizes = {"layer_type": "basic", "depths": [2] * 4, "hidden_sizes": [64, 128, 256, 512], "num_labels": 10}
            self.net = hf.ResNetForImageClassification(hf.ResNetConfig(**sizes))
            self.batch = torch.randn(32, 3, 32, 32), torch.randint(10, (32,))
        elif name == "MLP":
            self.net = torch.nn.Sequential(*(torch.nn.Linear(32, width) for width in (32, 32, 32, 10)))
            self.batch = torch.randn(32, 32), torch.randint(10, (32,))
        elif name == "GPT-16":  # a small one, since most processors are slow in bfloat16
            sizes = {"vocab_size": 10, "n_embd": 32, "n_layer": 4, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1}
            self.net = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
            self.batch = torch.randint(10, (4, 16)), torch.randint(10, (4 * 16,))
        else:
            sizes = {"vocab_size": 1000, "n_embd": 256, "n_layer": 4, "n_head": 4, "bos_token_id": 1, "eos_token_id": 1}
            self.net = hf.GPT2LMHeadModel(hf.GPT2Config(**sizes))
            self.batch = torch.randint(1000, (8, 64)), torch.randint(1000, (8 * 64,))
        self.accuracy = MulticlassAccuracy(1000 if name == "GPT" else 10, average="micro")
        self.weights = torch.ones(self.accuracy.num_classes)
        if kind == "mended":
            self.register_buffer("buffer", self.weights)

    def training_step(self, batch: Any, index: int) -> torch.Tensor:
        output = self.net(batch[0])
        logits = getattr(output, "logits", output).flatten(0, -2)
        self.accuracy(logits, batch[1])
        self.log("accuracy", self.accuracy)
        if self.kind == "kept alive":
            loss = torch.nn.functional.cross_entropy(logits, batch[1], self.weights)
            return loss + (loss + 1).lgamma()
        if self.kind == "mended":
            loss = torch.nn.functional.cross_entropy(logits, batch[1], self.buffer)
            return loss + (loss + 1).cpu().lgamma().to(self.device)
        return torch.nn.functional.cross_entropy(logits, batch[1])

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-5)


def fit(module: Learner, callbacks: list[Any], goes_on: Callable[[int], bool], **options: str) -> None:
    def batches() -> Iterator[Any]:
        step = 0
        while goes_on(step):
            yield module.batch
            step += 1

    ranks = {"strategy": "ddp", "devices": 2, "use_distributed_sampler": False} if "RANK" in os.environ else {}
    trainer(*callbacks, **options, **ranks).fit(module, batches())


def _callbacks(kind: str, folder: str) -> list[Any]:
    if kind == "repair":
        # Each backward matmul has a transposed argument, which the remedy copies.
        rule = 'id = "ours"\ndevice = "cpu"\nops = ["mm"]\nsummary = "wrong"\nremedy = "contiguous"'
        Path(folder, "rules.toml").write_text(f"format = 1\n[[fault]]\n{rule}\n")
        return [DeviceSafe(catalog=Path(folder, "rules.toml"))]
    return [] if kind in ("stock", "mended") else [DeviceSafe(audit="always" if kind == "audits" else None)]


class CopyClock:
    """The processor time of `Tensor.clone`: the remedy's copies, which are the repaired op's own cost."""

    def __init__(self) -> None:
        self.seconds, clone = 0.0, torch.Tensor.clone

        def timed(*args: Any, **kwargs: Any) -> torch.Tensor:
            started = time.process_time()
            reading = time.process_time() - started  # a system call, of which as much again falls outside the span
            copy = clone(*args, **kwargs)
            self.seconds += time.process_time() - started + reading
            return copy

        torch.Tensor.clone = timed


def _on_one_core(model: str, kinds: tuple[str, str], seconds: float, warm_up: int) -> list[list[float]]:
    """Two runs share one core, so the scheduler interleaves them finely, and both meet the same noise."""
    with tempfile.TemporaryDirectory() as folder:
        env = KEEP_THE_HEAP if warm_up else {"DEVICESAFE_CACHE_DIR": folder}  # a whole run pays for its probes too
        runs = [child(__name__, model, kind, seconds, warm_up, folder, **env) for kind in kinds]
        for run in runs:
            run.stdout.readline()
        for run in runs:
            print(file=run.stdin, flush=True)
        return [answer(run) for run in runs]


def _steady_step(name: str, model: str, kind: str, target: float | None, seconds: float) -> Row:
    """The median of several pairs of processes, since each process has a speed of its own, give or take 1%."""
    other = "mended" if kind == "kept alive" else "stock"
    pairs = [_on_one_core(model, (kind, other), seconds, WARM_UP) for _ in range(PAIRS)]
    ratios = sorted(ours[1] / stock[1] for ours, stock in pairs)
    detail = f"from {ratios[0]:.3f} to {ratios[-1]:.3f}; stock's step takes {show(pairs[0][1][1])}"
    return Row(name, statistics.median(ratios), target, detail)


def steps() -> Iterator[Row]:
    for name, model, kind, target in (
        ("ResNet-18 step with the callback", "ResNet-18", "callback", 1.01),
        ("GPT step with the callback", "GPT", "callback", 1.01),
        ("GPT step with mm under repair, less its copies", "GPT", "repair", 1.05),
        ("GPT step, stock against itself", "GPT", "stock", None),
    ):
        yield _steady_step(name, model, kind, target, 30)


def small_steps() -> Iterator[Row]:
    yield _steady_step("four Linear layers' step on simulated mps", "MLP", "callback", 1.15, 15)


def kept_alive() -> Iterator[Row]:
    """On simulated mps, beside the same script mended by hand and run without devicesafe."""
    for model in ("ResNet-18", "GPT"):
        yield _steady_step(f"{model} step that mps refuses", model, "kept alive", 1.05, 20)


def long_run() -> Iterator[Row]:
    (ours, _, checks), (stock, _, _) = _on_one_core("GPT", ("audits", "stock"), 60 * MINUTES, 0)
    detail = f"{ours:.0f} steps against {stock:.0f}; {checks:.0f} audited"
    yield Row(f"{MINUTES} minutes of GPT with audits", stock / ours, 1.03, detail)


def two_ranks() -> Iterator[Row]:
    yield _on_two_ranks("GPT", "GPT")
    yield _on_two_ranks("GPT-16", "a bf16-true GPT")


def _on_two_ranks(model: str, name: str) -> Row:
    """Two runs of two gloo ranks each. Ranks with the same number share a core."""
    with tempfile.TemporaryDirectory() as folder:
        runs = []
        for kind in ("audits", "stock"):
            group = {"WORLD_SIZE": "2", "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
            group |= {"DEVICESAFE_CACHE_DIR": folder, "GLOO_SOCKET_IFNAME": "lo"}
            arguments = (__name__, model, kind, 60 * MINUTES, 0, folder)
            runs += [child(*arguments, LOCAL_RANK=rank, RANK=rank, **group) for rank in "01"]
        for run in runs:
            run.stdout.readline()
        for run in runs:
            print(file=run.stdin, flush=True)
        (ours, _, checks), _, (stock, _, _), _ = map(answer, runs)
    detail = f"{ours:.0f} steps against {stock:.0f}; {checks:.0f} audited"
    return Row(f"{MINUTES} minutes of {name} on two gloo ranks", stock / ours, 1.03, detail)


def long_16_bit_run() -> Iterator[Row]:
    (ours, step, _), (stock, stock_step, _) = _on_one_core("GPT-16", ("audits", "stock"), 60 * MINUTES, 0)
    yield Row(
        f"{MINUTES} minutes of a small GPT in bf16-true", stock / ours, 1.03, f"{ours:.0f} steps against {stock:.0f}"
    )
    yield Row("its median step", step / stock_step, None, f"{show(step)} against {show(stock_step)}")


def _serve(model: str, kind: str, seconds: float, warm_up: int, folder: str) -> None:
    """Train for that long, from the word to start. Prints the steps, a step's processor time, and the audits."""
    with contextlib.suppress(AttributeError):  # Linux only
        cores = sorted(os.sched_getaffinity(0), reverse=True)
        os.sched_setaffinity(0, [cores[int(os.environ.get("RANK", 0)) % len(cores)]])
    is_on_mps = model == "MLP" or kind in ("kept alive", "mended")
    if is_on_mps:
        testing.simulate_mps()
    module, callbacks = Learner(model, kind), _callbacks(kind, folder)
    marks: list[tuple[float, float]] = []
    copies = CopyClock()

    def start() -> float:
        print("ready", flush=True)
        input()
        return time.perf_counter()

    def goes_on(step: int) -> bool:
        nonlocal started
        started = start() if step == warm_up > 0 else started
        if step >= warm_up:
            marks.append((time.perf_counter() - started, time.process_time() - copies.seconds))
        has_time = torch.tensor(not marks or marks[-1][0] < seconds)
        if torch.distributed.is_initialized():  # all ranks must stop at one step
            torch.distributed.broadcast(has_time, 0)
        return bool(has_time)

    started = 0.0 if warm_up else start()
    precision = "bf16-true" if model == "GPT-16" else "32-true"
    with contextlib.ExitStack() as stack:
        for op in ("lgamma", "digamma") if kind == "kept alive" else ():
            stack.enter_context(testing.unimplemented(op))
        fit(module, callbacks, goes_on, accelerator="mps" if is_on_mps else "cpu", precision=precision)
    assert kind != "repair" or any(event.kind == "repair" and event.count > len(marks) for event in events())
    audits = callbacks[0].report.details["stages"][0]["audited_steps"] if callbacks else 0
    times = [b[1] - a[1] for a, b in itertools.pairwise(marks)]
    print(len(times) * seconds / marks[-1][0], statistics.median(times), audits)


if __name__ == "__main__":
    from benchmarks.__main__ import quieten

    quieten()
    _serve(sys.argv[1], sys.argv[2], float(sys.argv[3]), int(sys.argv[4]), sys.argv[5])
