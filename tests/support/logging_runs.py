"""Lightning runs that log in any way, on scores that are given, so that scikit-learn knows every true value."""

import re

import lightning.pytorch as pl
import torch

import devicesafe
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import loader, trainer

NUMBER = r"(-?\d[\d,]*(?:\.\d+)?(?:e-?\d+)?)"


def scored(rows=256, positives=0.5, skill=0.9, seed=0, is_sorted=False):
    generator = torch.Generator().manual_seed(seed)
    labels = (torch.rand(rows, generator=generator) < positives).long()
    labels = labels.sort().values if is_sorted else labels
    return (torch.randn(rows, generator=generator) + skill * (2 * labels - 1)).sigmoid(), labels


class Logs(pl.LightningModule):
    """Each hook is a function of the module, and in a step of the batch's tensors too."""

    def __init__(self, step=None, end=None, train_step=None, train_end=None, **metrics):
        super().__init__()
        self.weight, self.kept = torch.nn.Parameter(torch.ones(())), []
        self.hooks = {"step": step, "end": end, "train_step": train_step, "train_end": train_end}
        for name, metric in metrics.items():
            setattr(self, name, metric)

    def call(self, name, *args):
        return self.hooks[name] and self.hooks[name](self, *args)

    def training_step(self, batch, index):
        loss = self.call("train_step", *batch)
        return loss if isinstance(loss, torch.Tensor) and loss.requires_grad else self.weight.square()

    def validation_step(self, batch, index, dataloader_idx=0):
        self.call("step", *batch)

    def on_validation_epoch_end(self):
        self.call("end")

    def on_train_epoch_end(self):
        self.call("train_end")

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.01)


def validate(module, data, batch_size=32, **options):
    run = trainer(DeviceSafe(), **options)
    run.validate(module, loader(*data, batch_size=batch_size), verbose=False)
    return {name: float(value) for name, value in run.callback_metrics.items()}


def fit(module, training, validation, *callbacks, batch_size=32, **options):
    callback = DeviceSafe()
    run = trainer(callback, *callbacks, **options)
    run.fit(module, loader(*training, batch_size=batch_size), loader(*validation, batch_size=batch_size))
    return {name: float(value) for name, value in run.callback_metrics.items()}, callback.report


def warnings():
    return {event.code: event for event in devicesafe.events() if event.is_warning}


def figures(pattern, event):
    """Return the numbers that stand in the event's message where the pattern has `#`."""
    found = re.search(pattern.replace("#", NUMBER), event.message)
    assert found, event.message
    return [float(each.replace(",", "")) for each in found.groups()]
