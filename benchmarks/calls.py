"""The cost of single calls: a metric's, which has no target, `colocate`, and the import."""

import collections
import contextlib
import functools
import statistics
import subprocess
import sys
from collections.abc import Callable, Iterator

import lightning.pytorch as pl
import torch
from lightning.fabric.utilities import move_data_to_device
from lightning.pytorch.plugins import HalfPrecision
from torchmetrics import MeanSquaredError, Metric
from torchmetrics.classification import MulticlassAccuracy
from torchmetrics.functional.classification import multiclass_accuracy

from benchmarks.timing import Row, race
from devicesafe import colocate, wrap
from devicesafe.lightning import DeviceSafe

Pair = collections.namedtuple("Pair", "ids mask")


def metrics() -> Iterator[Row]:
    for make, preds, target in (
        (lambda: MulticlassAccuracy(10), torch.randn(256, 10), torch.randint(10, (256,))),
        (MeanSquaredError, torch.randn(256), torch.randn(256)),
    ):
        yield from _metric(wrap(make()), make(), preds, target)


def _metric(ours: Metric, stock: Metric, x: torch.Tensor, y: torch.Tensor) -> Iterator[Row]:
    name, is_float = type(stock).__name__, y.is_floating_point()
    yield race(f"{name}.update", None, lambda: ours.update(x, y), lambda: stock.update(x, y))
    a, b = x.bfloat16(), y.bfloat16() if is_float else y
    for setting, block in (
        ("with bf16 inputs", contextlib.nullcontext()),
        ("under autocast", torch.autocast("cpu")),
        ("under bf16-true", HalfPrecision("bf16-true").forward_context()),
    ):
        with block:
            row = race(
                f"{name}.update {setting}",
                None,
                lambda: ours.update(a, b),
                lambda: stock.update(a.float(), b.float() if is_float else b),
            )
        yield row
    yield race(f"{name}.forward", None, lambda: ours(x, y), lambda: stock(x, y))


def functions() -> Iterator[Row]:
    """Time a protected function, as `wrap` returns it and as a run finds it."""
    batch = torch.randn(256, 10), torch.randint(10, (256,))

    def timed(name: str, *pair: Callable[..., object]) -> Row:
        return race(name, None, *(functools.partial(each, *batch, num_classes=10) for each in pair), calls=10)

    yield timed("wrap(multiclass_accuracy)", wrap(multiclass_accuracy), multiclass_accuracy)
    rows = []

    class Timing(pl.LightningModule):
        def validation_step(self, batch: torch.Tensor) -> None:
            if batch.item() == 9:  # The first steps are watched.
                rows.append(timed("multiclass_accuracy in a run", multiclass_accuracy, multiclass_accuracy.__wrapped__))

    callbacks: list[pl.Callback] = [DeviceSafe(checks=["functions"])]
    trainer = pl.Trainer(accelerator="cpu", callbacks=callbacks, logger=False, enable_progress_bar=False)
    trainer.validate(Timing(), torch.utils.data.DataLoader(torch.arange(10)), verbose=False)
    yield from rows


def batches() -> Iterator[Row]:
    def ids() -> torch.Tensor:
        return torch.randint(100, (8, 16))

    batch = {
        "text": Pair(ids(), ids()),
        "views": [torch.randn(8, 3, 8, 8) for _ in range(2)],
        "targets": [{"boxes": torch.rand(3, 4), "labels": ids(), "id": number} for number in range(4)],
        "names": ["a", "b"],
    }
    cpu, meta = torch.device("cpu"), torch.device("meta")
    yield race("colocate, 12 tensors in place", 1.0, lambda: colocate(batch), lambda: move_data_to_device(batch, cpu))
    # The meta device has no memory, so this is the cost of the walk and the calls, without that of the copies.
    yield race(
        "colocate, 12 tensors to move",
        1.0,
        lambda: colocate(batch, device=meta),
        lambda: move_data_to_device(batch, meta),
    )


def importing() -> Iterator[Row]:
    code = "import time, torch; t = time.perf_counter(); import devicesafe; print(time.perf_counter() - t)"
    times = [float(subprocess.check_output([sys.executable, "-c", code])) for _ in range(5)]
    yield Row("import devicesafe, after torch", statistics.median(times) * 1e3, 50, unit=" ms")
