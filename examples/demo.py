"""The three things that devicesafe is for, each without the callback and with it, on scikit-learn's data sets."""

import logging
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import lightning.pytorch as pl
import torch
from sklearn import datasets, metrics, model_selection, preprocessing
from torch import Tensor
from torch.nn import functional
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, R2Score

import devicesafe
from devicesafe import testing
from devicesafe.lightning import DeviceSafe

PASSES = 20  # over the held-out patients, to make an epoch of ordinary length: 2,800 samples
# Ops that a step might use to watch its predictions. A Mac lacks the first, and CUDA the second.
STATISTICS: dict[str, Callable[[Tensor], Tensor]] = {
    "torch.mode": lambda scores: scores.argmax(1).mode().values,
    "torch.histogram": lambda scores: torch.histogram(scores[:, 1], bins=8).hist.max(),
}


class Classifier(pl.LightningModule):
    def __init__(
        self, class_weights: Tensor | None = None, statistic: Callable[[Tensor], Tensor] | None = None
    ) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(30, 16), torch.nn.ReLU(), torch.nn.Linear(16, 2))
        self.class_weights = class_weights  # a plain attribute, which stays on the CPU when the model moves
        self.statistic = statistic

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        scores = self.net(batch[0])
        if self.statistic is not None:
            self.log("statistic", self.statistic(scores.detach()).float())
        return functional.cross_entropy(scores, batch[1], self.class_weights)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


class Regressor(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        torch.manual_seed(0)
        self.net = torch.nn.Sequential(torch.nn.Linear(10, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
        self.scores = MetricCollection({"MAE": MeanAbsoluteError(), "MSE": MeanSquaredError(), "R2": R2Score()})
        self.predictions: list[Tensor] = []

    def forward(self, x: Tensor) -> Tensor:
        return 150 + 75 * self.net(x).squeeze(1)

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return ((self(batch[0]) - batch[1]) / 75).square().mean()

    def test_step(self, batch: list[Tensor], index: int) -> None:
        predicted = self(batch[0])
        self.scores.update(predicted, batch[1])
        self.log_dict(self.scores)
        self.predictions.append(predicted.cpu())

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def choose_device() -> str:
    """Say which device the demo runs on, and return its name."""
    if torch.cuda.is_available():
        print(f"Device: cuda ({torch.cuda.get_device_name()}).")
        return "cuda"
    if torch.backends.mps.is_available():
        print("Device: mps.")
        return "mps"
    try:
        testing.simulate_mps(with_every_op=False)
    except devicesafe.DeviceSafeError as error:
        print(f"Device: the CPU. There is no accelerator, and none can be simulated. {str(error).splitlines()[0]}")
        return "cpu"
    print("Device: simulated mps. It computes on the CPU, and refuses what a Mac refuses.")
    return "mps"


def split(load: Callable[..., object], dtype: torch.dtype) -> list[Tensor]:
    x, y = load(return_X_y=True)
    parts = model_selection.train_test_split(preprocessing.scale(x), y, test_size=140, random_state=1)
    return [torch.tensor(part, dtype=torch.float32 if part.ndim == 2 else dtype) for part in parts]


def make_trainer(device: str, callbacks: list[pl.Callback], precision: str = "32-true") -> pl.Trainer:
    quiet = {
        "logger": False,
        "enable_checkpointing": False,
        "enable_progress_bar": False,
        "enable_model_summary": False,
    }
    return pl.Trainer(accelerator=device, devices=1, precision=precision, callbacks=callbacks, max_epochs=8, **quiet)


def classify(model: Classifier, device: str, callbacks: list[pl.Callback]) -> tuple[bool, str]:
    """Train on the breast cancer set. Return whether that worked, and how it went."""
    x_train, x_test, y_train, y_test = split(datasets.load_breast_cancer, torch.int64)
    try:
        make_trainer(device, callbacks).fit(model, DataLoader(TensorDataset(x_train, y_train), 32))
    except Exception as error:
        return False, f"{type(error).__name__}: {str(error).splitlines()[0].partition(' (')[0]}"
    accuracy = metrics.accuracy_score(y_test, model.cpu().net(x_test).argmax(1))
    return True, f"It trains, to an accuracy of {accuracy:.3f} on held-out patients."


def mixed_devices(device: str) -> None:
    weights = torch.tensor([1.7, 1.0])
    print(f"   Without the callback: {classify(Classifier(weights), device, [])[1]}")
    print(f"   With it: {classify(Classifier(weights), device, [callback := DeviceSafe()])[1]}")
    print(f"   On the CPU: {classify(Classifier(weights), 'cpu', [])[1]}")
    print(f"   devicesafe says: {callback.report.headline}")
    for finding in callback.report.findings:
        if finding.code == "stray-tensor":
            print(f"      {finding.subject}: {finding.message}")


def score(device: str, callbacks: list[pl.Callback]) -> tuple[dict[str, float], dict[str, float]]:
    """Train on the diabetes set under bf16-true. Return the logged scores, and scikit-learn's."""
    x_train, x_test, y_train, y_test = split(datasets.load_diabetes, torch.float32)
    model, trainer = Regressor(), make_trainer(device, callbacks, "bf16-true")
    trainer.fit(model, DataLoader(TensorDataset(x_train, y_train), 32, shuffle=True))
    held_out = TensorDataset(x_test.repeat(PASSES, 1), y_test.repeat(PASSES))
    (logged,) = trainer.test(model, DataLoader(held_out, 4), verbose=False)
    references = {"MAE": metrics.mean_absolute_error, "MSE": metrics.mean_squared_error, "R2": metrics.r2_score}
    truth, predicted = held_out.tensors[1].double(), torch.cat(model.predictions).double()
    return dict(logged), {name: reference(truth, predicted) for name, reference in references.items()}


def sixteen_bits(device: str) -> None:
    without, _ = score(device, [])
    guarded, true = score(device, [callback := DeviceSafe()])
    print(f"   {'':4}{'without callback':>18}{'with callback':>16}{'scikit-learn':>16}")
    for name in true:
        print(f"   {name:4}{without[name]:18.3f}{guarded[name]:16.3f}{true[name]:16.3f}")
    print(f"   devicesafe says: {callback.report.headline}")


def missing_op(device: str) -> None:
    for name, statistic in STATISTICS.items():
        has_trained, outcome = classify(Classifier(statistic=statistic), device, [])
        if not has_trained:
            print(f"   The step calls {name}.\n   Without the callback: {outcome}")
            with tempfile.TemporaryDirectory() as folder:
                callback = DeviceSafe(log_file=(log := Path(folder, "events.jsonl")))
                print(f"   With it: {classify(Classifier(statistic=statistic), device, [callback])[1]}")
                lines = [line for line in log.read_text().splitlines() if '"kind": "fallback"' in line]
            print(f"   devicesafe says: {callback.report.headline}")
            print("   Its line of the log:", *lines[:1], sep="\n      ")
            return
    print(f"   This device runs all of {', '.join(STATISTICS)}, so there is nothing to show.")


def main() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_fabric", "devicesafe"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    device = choose_device()
    parts = {
        "1. A step whose class weights were left on the CPU": mixed_devices,
        "2. Metrics under bf16-true": sixteen_bits,
        "3. An op that the device lacks": missing_op,
    }
    for title, show in parts.items():
        print(f"\n{title}", flush=True)
        if device == "cpu" and show is not sixteen_bits:
            print("   Skipped: it takes a device other than the CPU.")
        else:
            show(device)


if __name__ == "__main__":
    main()
