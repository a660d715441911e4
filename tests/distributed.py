"""A two-rank Lightning run on gloo, started by `test_processes.py`: python -m tests.distributed STRATEGY"""

import sys

import torch
from torchmetrics import MeanMetric

from devicesafe.lightning import DeviceSafe
from tests.helpers import Scorer, loader, trainer


class Reporting(Scorer):
    def on_train_epoch_end(self):
        value = self.trainer.callback_metrics["value"]
        self.print(f"value {float(value)}")


if __name__ == "__main__":
    run = trainer(
        DeviceSafe(audit="always", log_file="log.jsonl"), strategy=sys.argv[1], devices=2, precision="bf16-true"
    )
    run.fit(Reporting(MeanMetric), loader(torch.tensor([2.0, 3.0]).repeat(300), batch_size=1))
