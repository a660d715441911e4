""""""

import os
import re
import socket
import subprocess
import sys
from pathlib import Path

import lightning.pytorch as pl
import torch
from torch.utils.data import DataLoader, TensorDataset

import devicesafe
from devicesafe._core.dispatch.mode import thread_state

ROOT = Path(__file__).parents[2]
aten = torch.ops.aten
WARNINGS = ("fallback", "repair", "fault", "precision")


def events(*kinds):
    return [event for event in devicesafe.events() if event.kind in kinds]


def is_users_call():
    """Tell the run's own call of a compiled graph from those that a check makes."""
    return thread_state.suspensions == 0


def scaled(factor):
    """A planted fault: the right result, times `factor`."""
    return lambda real, *args, **kwargs: real(*args, **kwargs) * factor


def plus_one(real, *args, **kwargs):
    return real(*args, **kwargs) + 1


def scores_and_labels(n=256, seed=0):
    generator = torch.Generator().manual_seed(seed)
    labels = torch.randint(2, (n,), generator=generator)
    return (torch.randn(n, generator=generator) + labels).sigmoid(), labels


def loader(*tensors, batch_size=32):
    return DataLoader(TensorDataset(*tensors), batch_size=batch_size)


def trainer(*callbacks, package=pl, **options):
    quiet = {"logger": False, "enable_checkpointing": False, "enable_progress_bar": False, "accelerator": "cpu"}
    quiet |= {"enable_model_summary": False, "max_epochs": 1, "num_sanity_val_steps": 0}
    return package.Trainer(callbacks=list(callbacks), **quiet | options)


class Scorer(pl.LightningModule):
    """Feeds each batch to a metric for the stage, and logs it as "value"."""

    def __init__(self, make):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(()))
        self.fitted, self.validated, self.tested = make(), make(), make()

    def step(self, metric, batch):
        metric.update(*batch)
        self.log("value", metric, on_step=False, on_epoch=True, batch_size=1)

    def training_step(self, batch, index):
        self.step(self.fitted, batch)
        return self.weight.square()

    def validation_step(self, batch, index):
        self.step(self.validated, batch)

    def test_step(self, batch, index):
        self.step(self.tested, batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def logged(module, data, *callbacks, stage="validate", **options):
    run = trainer(*callbacks, **options)
    getattr(run, stage)(module, data, **({} if stage == "fit" else {"verbose": False}))
    return float(run.callback_metrics["value"])


def python(*args, env=None, check=True):
    env = {**os.environ, **(env or {})}
    if "PYTHONPATH" in os.environ and env["PYTHONPATH"] != os.environ["PYTHONPATH"]:  # it may lead to the package
        env["PYTHONPATH"] += os.pathsep + os.environ["PYTHONPATH"]
    done = subprocess.run([sys.executable, *map(str, args)], capture_output=True, text=True, env=env)
    assert not check or done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def on_two_ranks():
    """Python's arguments that launch the script after them on two ranks of this machine."""
    address = ("--master-addr=127.0.0.1", f"--master-port={free_port()}")
    return ("-m", "torch.distributed.run", "--nproc-per-node=2", *address)


def rule_file(folder, body, name="rules.toml"):
    path = folder / name
    path.write_text(f'format = 1\n[[fault]]\nid = "ours"\nsummary = "wrong on our build"\n{body}\n')
    return path


def values(done):
    """The metric's value and the reference's, as an example prints them."""
    return [float(x) for x in re.search(r"([\d.]+) by the metric, ([\d.]+)", done.stdout).groups()]
