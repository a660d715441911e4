"""`devicesafe run --simulate-mps` lists what a Mac would refuse, by line, and gates a job."""

import sys

import pytest

from tests.support.helpers import on_two_ranks, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")

REFUSED = """\
import subprocess, sys, torch
device = sys.argv[1]
torch.manual_seed(0)
net, weights, x = torch.nn.Linear(4, 4).to(device), torch.tensor([1.0, 2, 3, 4]), torch.randn(4, 4)
optimizer = torch.optim.SGD(net.parameters(), 0.1)
for step in range(12):
    out = net(x.to(device))
    loss = torch.nn.functional.cross_entropy(out, torch.arange(4, device=device), weights)
    if step == 10:
        loss = loss + torch.linalg.eigvals(out).abs().mean()
    loss.backward()
    optimizer.step()
print(*net.bias.tolist())
subprocess.run([sys.executable, "child.py", device], check=True)
"""
CHILD = "import sys, torch\ntorch.ones(1, device=sys.argv[1]).numpy()\n"
HEALTHY = """\
import torch
import lightning.pytorch as pl

class Module(pl.LightningModule):
    def __init__(self):
        super().__init__()
        conv = [torch.nn.Conv2d(1, 4, 3), torch.nn.BatchNorm2d(4), torch.nn.GroupNorm(2, 4), torch.nn.MaxPool2d(2)]
        encoder = torch.nn.TransformerEncoderLayer(9, 3, 8, activation="gelu")
        self.net = torch.nn.Sequential(*conv, torch.nn.Flatten(2), encoder, torch.nn.LSTM(9, 2))
    def training_step(self, batch, index):
        assert batch.is_mps
        return self.net(batch)[0].log_softmax(1).mean()
    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())

pl.Trainer(max_steps=2, logger=False, enable_checkpointing=False).fit(Module(), iter(torch.randn(2, 2, 1, 8, 8)))
"""
SWALLOWING = "import torch\ntry:\n    torch.ones(1, device='mps').double()\nexcept Exception:\n    pass"
ON_TWO_RANKS = """\
import sys, torch
torch.distributed.init_process_group("gloo")
weights = torch.ones(2)
for _ in range(5):
    torch.ones(2, device="mps") * weights
torch.distributed.barrier()
"""


def simulated(*words):
    return python("-m", "devicesafe", "run", "--simulate-mps", "--checks", "none", *words, check=False)


def test_it_lists_what_a_mac_would_refuse_in_a_script_and_its_children(tmp_path):
    (tmp_path / "train.py").write_text(REFUSED)
    (tmp_path / "child.py").write_text(CHILD)
    done = simulated("train.py", "mps")
    ours, reference = (list(map(float, each.stdout.split())) for each in (done, python("train.py", "cpu")))
    assert ours == pytest.approx(reference, abs=1e-5)
    assert done.returncode == 1
    ending = done.stderr.partition("devicesafe: a Mac would refuse")[2]
    for line, code in (("train.py:4", "stray-tensor"), ("train.py:10", "op-on-cpu"), ("child.py:2", "numpy-copied")):
        assert any(f"{line}: " in each and each.endswith(f"[{code}]") for each in ending.splitlines()), ending
    assert "This was a simulation" in ending


def test_a_script_that_a_mac_runs_passes(tmp_path):
    (tmp_path / "train.py").write_text(HEALTHY)
    done = simulated("train.py")
    assert "a Mac would refuse nothing" in done.stderr, done.stderr
    assert done.returncode == 0


def test_one_tensor_is_listed_once_for_all_ranks(tmp_path):
    (tmp_path / "train.py").write_text(ON_TWO_RANKS)
    done = simulated(*on_two_ranks(), "train.py")
    assert done.stderr.count("devicesafe [repair]") == 1, done.stderr
    assert "a Mac would refuse 1 thing" in done.stderr


@pytest.mark.parametrize(
    ("code", "status", "words"),
    [
        ("import torch", 1, "no op ran on mps"),
        ("exit(3)", 3, "ended with status 3"),
        (SWALLOWING, 1, "catches every error"),
    ],
)
def test_a_run_that_did_not_get_far_is_no_all_clear(code, status, words):
    done = simulated("-c", code)
    assert (done.returncode, words in done.stderr) == (status, True)


def test_the_missing_ops_are_those_of_torchs_own_table():
    from devicesafe.testing._missing_ops import missing_on_a_mac

    missing = set(missing_on_a_mac())
    assert {"linalg_eig", "_cdist_backward"} & missing
    assert not missing & {"add.Tensor", "add.out", "mm", "relu", "linear", "native_group_norm_backward", "view"}
