"""A Lightning run whose weights and logged values can be compared, and a batch that Lightning cannot move."""

import dataclasses
import functools
import importlib

import torch
from torchmetrics import MeanAbsoluteError

from tests.support.devices import trainer_on
from tests.support.helpers import Scorer, loader, trainer


@dataclasses.dataclass(frozen=True)
class Batch:
    x: torch.Tensor

    def __iter__(self):
        return iter([self.x])


class Regression(Scorer):
    def __init__(self):
        super().__init__(MeanAbsoluteError)
        self.net = torch.nn.Sequential(torch.nn.Linear(4, 16), torch.nn.Dropout(0.3), torch.nn.Linear(16, 1))

    def training_step(self, batch, index):
        out = self.net(batch[0]).squeeze(1)
        self.value = self.fitted(out, batch[1]).detach()
        self.log("value", self.fitted, on_step=True, on_epoch=True)
        return (out - batch[1]).square().mean()


def trained(*callbacks, prepare=lambda module: module, device=None, **options):
    torch.manual_seed(3)
    if str(device).startswith("xla"):  # whose stream torch does not seed
        importlib.import_module("torch_xla").manual_seed(3)
    module, data = Regression(), loader(torch.randn(100, 4), torch.randn(100))
    make = trainer if device is None else functools.partial(trainer_on, device)
    make(*callbacks, max_epochs=2, **options).fit(prepare(module), data)
    return module.value, [p.tolist() for p in module.parameters()], torch.rand(2).tolist()
