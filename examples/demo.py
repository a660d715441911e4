"""Train a small network on scikit-learn's diabetes set under bf16-true, and score it with and without devicesafe."""

import logging
import warnings

import lightning.pytorch as pl
import torch
from sklearn import datasets, metrics, model_selection, preprocessing
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanAbsoluteError, MeanSquaredError, MetricCollection, R2Score

from devicesafe.lightning import DeviceSafe

PASSES = 50  # over the held-out patients, to make an epoch of ordinary length: 7,000 samples


class Regressor(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(10, 16), torch.nn.ReLU(), torch.nn.Linear(16, 1))
        self.scores = MetricCollection({"MAE": MeanAbsoluteError(), "MSE": MeanSquaredError(), "R2": R2Score()})
        self.predictions: list[torch.Tensor] = []

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return 150 + 75 * self.net(x).squeeze(1)

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        return ((self(batch[0]) - batch[1]) / 75).square().mean()

    def test_step(self, batch: list[torch.Tensor], index: int) -> None:
        predicted = self(batch[0])
        self.scores.update(predicted, batch[1])
        self.log_dict(self.scores)
        self.predictions.append(predicted)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.Adam(self.parameters(), 0.01)


def run(callbacks: list[pl.Callback]) -> tuple[dict[str, float], torch.Tensor]:
    """Return the logged scores, and the true targets and the predictions that they are about."""
    x, y = datasets.load_diabetes(return_X_y=True)
    parts = model_selection.train_test_split(preprocessing.scale(x), y, test_size=140, random_state=1)
    x_train, x_test, y_train, y_test = (torch.tensor(part, dtype=torch.float32) for part in parts)
    torch.manual_seed(0)
    model = Regressor()
    trainer = pl.Trainer(
        precision="bf16-true",
        callbacks=callbacks,
        accelerator="cpu",
        max_epochs=8,
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(model, DataLoader(TensorDataset(x_train, y_train), 32, shuffle=True))
    held_out = TensorDataset(x_test.repeat(PASSES, 1), y_test.repeat(PASSES))
    (scores,) = trainer.test(model, DataLoader(held_out, 8), verbose=False)
    return dict(scores), torch.stack([held_out.tensors[1], torch.cat(model.predictions).float()]).double()


def main() -> None:
    for name in ("lightning.pytorch", "lightning.fabric", "lightning_fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    without, seen_without = run([])
    guarded, seen = run([DeviceSafe()])  # the only change
    assert torch.equal(seen, seen_without), "both runs train the same model"
    references = {"MAE": metrics.mean_absolute_error, "MSE": metrics.mean_squared_error, "R2": metrics.r2_score}
    print("\nThe same model's predictions under bf16-true, scored three ways:\n")
    print(f"{'':6}{'without callback':>18}{'with callback':>16}{'scikit-learn':>16}")
    for name, reference in references.items():
        print(f"{name:6}{without[name]:18.4f}{guarded[name]:16.4f}{reference(*seen.numpy()):16.4f}")


if __name__ == "__main__":
    main()
