"""Fabric has no hooks for a callback: `wrap` protects the metrics, and `guard` repairs known faults in the loop."""

import lightning
import torch
from sklearn.datasets import load_digits
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics import MeanMetric

import devicesafe


class Digits(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
        self.mean_loss = MeanMetric()

    def forward(self, images: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        loss = torch.nn.functional.cross_entropy(self.net(images), labels)
        self.mean_loss.update(loss)
        return loss


def main() -> None:
    torch.manual_seed(0)
    fabric = lightning.Fabric(accelerator="cpu", precision="bf16-true")
    images, labels = load_digits(return_X_y=True)
    data = DataLoader(TensorDataset(torch.tensor(images / 16).float(), torch.tensor(labels)), 4, shuffle=True)
    digits = devicesafe.wrap(Digits())  # before `setup`, which casts the module to bfloat16
    model, optimizer = fabric.setup(digits, torch.optim.SGD(digits.parameters(), 0.1))
    losses = []
    with devicesafe.guard():
        for batch in fabric.setup_dataloaders(data):
            optimizer.zero_grad()
            loss = model(*batch)
            fabric.backward(loss)
            optimizer.step()
            losses.append(loss.item())
    exact = sum(losses) / len(losses)
    fabric.print(f"mean loss: {digits.mean_loss.compute():.4f} by the metric, {exact:.4f} in float64")
    for event in devicesafe.events():
        fabric.print(event)


if __name__ == "__main__":
    main()
