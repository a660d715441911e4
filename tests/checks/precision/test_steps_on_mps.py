"""The checks of 16-bit training, on simulated mps."""

import lightning.pytorch as pl
import torch

from devicesafe import testing
from devicesafe.lightning import DeviceSafe
from tests.support.training import InPlace, Training, adamw, data, fit


def test_each_kind_is_told_on_the_device():
    assert "overflow" in fit(Training(optimizer=adamw(1e-3)), data(3), "16-true", accelerator="mps")
    assert "updates-lost" in fit(Training(optimizer=adamw(2e-5)), data(10), "bf16-true", accelerator="mps")

    class OnDevice(InPlace):
        def on_train_start(self):
            self.total = torch.full((), 1024, dtype=torch.bfloat16, device=self.device)

    assert "total-stalled" in fit(OnDevice(), data(10), "bf16-true", accelerator="mps")


class Counting(pl.Callback):
    """Counts what crosses between the host and the device in batches 5 to 289."""

    def on_train_batch_start(self, trainer, module, batch, index):
        if index == 5:
            self.block = testing.counting()
            self.counts = self.block.__enter__()
        elif index == 290:
            self.block.__exit__(None, None, None)


def test_steady_steps_wait_for_nothing_and_a_bad_loss_among_them_is_still_found():
    def step(module, x):
        return module.net(x).float().square().mean() + (torch.inf if module.index == 20 else 0)

    crossings = []
    for callback in (pl.Callback(), DeviceSafe(audit_budget=0)):
        counting = Counting()
        found = fit(Training(step=step), data(300, size=1), "bf16-true", counting, callback, accelerator="mps")
        crossings.append(
            [getattr(counting.counts, name) for name in ("to_host", "to_device", "items", "implicit_syncs")]
        )
    assert crossings[0] == crossings[1]
    assert "step 21 " in found["loss-not-finite"].message
