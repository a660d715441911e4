"""LightningCLI names the callback on the command line, or in YAML, so this script has no word of devicesafe in it.

python examples/lightning_cli.py fit --config examples/lightning_cli.yaml
"""

import lightning.pytorch as pl
import torch
from lightning.pytorch.cli import LightningCLI
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric


class Digits(pl.LightningModule):
    def __init__(self, width: int = 32) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, width), torch.nn.ReLU(), torch.nn.Linear(width, 10))
        self.mean_loss = MeanMetric()
        self.losses: list[float] = []

    def training_step(self, batch: list[torch.Tensor], index: int) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(batch[0]), batch[1])
        self.mean_loss.update(loss)
        self.losses.append(loss.item())
        return loss

    def on_train_end(self) -> None:
        exact = sum(self.losses) / len(self.losses)
        self.print(f"mean loss: {self.mean_loss.compute():.4f} by the metric, {exact:.4f} in float64")

    def train_dataloader(self) -> DataLoader:
        images, labels = load_digits(return_X_y=True)
        return DataLoader(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), 4, shuffle=True)

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), 0.1)


if __name__ == "__main__":
    LightningCLI(Digits, save_config_callback=None)
