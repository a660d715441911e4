"""A small Lightning fit with one metric, and a log."""

import lightning.pytorch as pl
import torch
from torchmetrics import MeanSquaredError

from devicesafe.lightning import DeviceSafe
from tests.support.helpers import loader, trainer


class Regressor(pl.LightningModule):
    def __init__(self, rate=0.1, extra=lambda x: x):
        super().__init__()
        self.net = torch.nn.Sequential(torch.nn.Linear(8, 32), torch.nn.Tanh(), torch.nn.Linear(32, 1))
        self.mse, self.rate, self.extra = MeanSquaredError(), rate, extra

    def training_step(self, batch, index):
        predictions = self.net(self.extra(batch[0]))
        self.mse.update(predictions, batch[1])
        loss = (predictions - batch[1]).square().mean()
        self.log("loss", loss)
        return loss

    def test_step(self, batch, index):
        self.net(batch[0])

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), self.rate)


def data(batches=4):
    return loader(torch.randn(32 * batches, 8), torch.randn(32 * batches, 1))


def fit(module=None, batches=4, run=None, **options):
    callback = DeviceSafe(log_file="log.jsonl", **options)
    trainer(callback, **run or {}).fit(module or Regressor(), data(batches))
    return callback.report
