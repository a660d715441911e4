"""Accelerate has no hooks for a callback: `wrap` protects the metrics, and `guard` repairs known faults in the loop.

`devicesafe run` does the same for a script that names neither, and also looks for lost weight updates.
"""

import torch
from accelerate import Accelerator
from sklearn.datasets import load_diabetes
from sklearn.metrics import r2_score as exact_r2_score
from torch.utils.data import DataLoader, TensorDataset
from torchmetrics.functional import r2_score

import devicesafe

r2_score = devicesafe.wrap(r2_score)


def main() -> None:
    torch.manual_seed(0)
    accelerator = Accelerator(cpu=True)
    features, targets = (torch.tensor(array).bfloat16() for array in load_diabetes(return_X_y=True))
    dataset = TensorDataset(20 * features, targets)
    model = torch.nn.Linear(10, 1).bfloat16()
    optimizer = torch.optim.SGD(model.parameters(), 0.05)
    model, optimizer, training, testing = accelerator.prepare(
        model, optimizer, DataLoader(dataset, 32, shuffle=True), DataLoader(dataset, 64)
    )
    with devicesafe.guard():
        for _ in range(10):
            for inputs, target in training:
                optimizer.zero_grad()
                accelerator.backward(torch.nn.functional.mse_loss(model(inputs)[:, 0], target))
                optimizer.step()
        with torch.no_grad():
            # `gather_for_metrics` leaves out the items that are repeated to even out the processes.
            batches = [accelerator.gather_for_metrics((model(inputs)[:, 0], target)) for inputs, target in testing]
    preds, target = map(torch.cat, zip(*batches, strict=True))
    exact = exact_r2_score(target.double(), preds.double())
    accelerator.print(f"R2: {r2_score(preds, target):.4f} by the metric, {exact:.4f} in float64")
    for event in devicesafe.events():
        accelerator.print(event)


if __name__ == "__main__":
    main()
