"""A Composer script that takes devicesafe's options as flags, beside its own.

python examples/composer_flags.py --epochs 2 --devicesafe-audit always --devicesafe-log-file events.jsonl
composer -n 2 examples/composer_flags.py
"""

import argparse

import torch
from composer import Trainer
from composer.models import ComposerClassifier
from composer.utils import dist
from sklearn.datasets import load_digits
from sklearn.metrics import accuracy_score
from torch.utils.data import DataLoader, TensorDataset

import devicesafe
from devicesafe.composer import DeviceSafe


def main() -> None:
    parser = argparse.ArgumentParser(description="Train a classifier of scikit-learn's digits.")
    parser.add_argument("--epochs", type=int, default=1)
    parser.add_argument("--device", default="cpu", choices=["cpu", "gpu", "mps"])
    args = devicesafe.Config.add_arguments(parser).parse_args()

    images, labels = load_digits(return_X_y=True)
    images, labels = torch.tensor(images / 16).float(), torch.tensor(labels)

    def loader(rows: slice) -> DataLoader:
        data = TensorDataset(images[rows], labels[rows])
        return DataLoader(data, 16, sampler=dist.get_sampler(data))

    torch.manual_seed(0)
    net = torch.nn.Sequential(torch.nn.Linear(64, 32), torch.nn.ReLU(), torch.nn.Linear(32, 10))
    trainer = Trainer(
        model=ComposerClassifier(net, num_classes=10),
        optimizers=torch.optim.Adam(net.parameters(), 0.01),
        train_dataloader=loader(slice(0, 1408)),
        eval_dataloader=loader(slice(1408, 1792)),
        max_duration=f"{args.epochs}ep",
        device=args.device,
        progress_bar=False,
        callbacks=[DeviceSafe(devicesafe.Config.from_args(args))],
    )
    trainer.fit()
    logged = trainer.state.eval_metrics["eval"]["MulticlassAccuracy"].compute()
    exact = accuracy_score(labels[1408:1792], net.cpu()(images[1408:1792]).argmax(1))
    if dist.get_global_rank() == 0:
        print(f"accuracy: {logged:.4f} by the metric, {exact:.4f} by scikit-learn")


if __name__ == "__main__":
    main()
