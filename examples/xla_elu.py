"""A real fault on a real back end, found and cured with no rule for it: the gradient of ELU in torch_xla 2.7.

The catalogue lists that fault, so the callback is told to ignore its rule, and has to find it by an audit.

It trains one network on scikit-learn's digits three times: on the CPU, on xla, and on xla with the callback. It needs
torch 2.7, torch-xla 2.7, Lightning and scikit-learn, but no TPU: set PJRT_DEVICE=CPU.
"""

import logging
import warnings

import lightning.pytorch as pl
import torch
import torch_xla
from lightning.pytorch.accelerators import CPUAccelerator
from lightning.pytorch.strategies import SingleDeviceStrategy
from sklearn.datasets import load_digits
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

from devicesafe.lightning import DeviceSafe


class Digits(pl.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.net = nn.Sequential(nn.Linear(64, 32), nn.ELU(), nn.Linear(32, 10))

    def training_step(self, batch: list[Tensor], index: int) -> Tensor:
        return nn.functional.cross_entropy(self.net(batch[0]), batch[1])

    def on_train_batch_end(self, *args: object) -> None:
        torch_xla.sync()

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.SGD(self.parameters(), lr=0.1)


class AnyDevice(CPUAccelerator):
    """Lightning's own accelerator for xla asks for a TPU."""

    def setup_device(self, device: torch.device) -> None:
        pass


def train(device: torch.device, callbacks: list[pl.Callback]) -> Tensor:
    """Return the weights after two epochs."""
    images, labels = map(torch.tensor, load_digits(return_X_y=True))
    batches = DataLoader(TensorDataset(images.float() / 4 - 1, labels), batch_size=64, drop_last=True)
    torch.manual_seed(0)
    model = Digits()
    quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
    strategy = SingleDeviceStrategy(device, AnyDevice())
    pl.Trainer(strategy=strategy, callbacks=callbacks, max_epochs=2, **quiet).fit(model, batches)
    return nn.utils.parameters_to_vector(model.cpu().parameters()).detach()


def main() -> None:
    for name in ("lightning.pytorch", "lightning.fabric"):
        logging.getLogger(name).setLevel(logging.ERROR)
    warnings.filterwarnings("ignore", module="lightning")
    xla = torch_xla.device()  # it must start before the first backward pass
    right = train(torch.device("cpu"), [])
    stock = train(xla, [])
    ours = train(xla, [DeviceSafe(ignore="xla-elu-backward")])
    print("The largest difference from the CPU's weights:")
    print(f"  xla                    {(stock - right).abs().max():.1e}")
    print(f"  xla with devicesafe    {(ours - right).abs().max():.1e}")


if __name__ == "__main__":
    main()
