"""What a script could tell `devicesafe run` from `python` by."""

import json
import os
import re
import subprocess
import sys
import zipapp

import pytest

from devicesafe._tools.cli import run
from devicesafe.cli import main
from tests.support.helpers import python

RUN = ("-m", "devicesafe", "run")
LOOK_AROUND = """
import os, signal, sys
print(__name__, sorted(globals()), sys.argv, sys.orig_argv[1:], sys.path, sys.flags, sys.executable)
print(list(map(signal.getsignal, (signal.SIGINT, signal.SIGPIPE))), os.listdir("/dev/fd"))
print(any(type(finder).__name__ == "AfterImport" for finder in sys.meta_path), file=sys.stderr)
raise SystemExit(5)
"""
SCRIPT_FLAGS = ["--device", "cpu", "--devices", "2", "--a", "--log", "x", "-h", "--version", "--"]
on_simulated_mps = pytest.mark.skipif(sys.platform != "linux", reason="the simulated device needs Linux")


@pytest.mark.once
@pytest.mark.skipif(os.name != "posix", reason="it lists /dev/fd")
@pytest.mark.parametrize(
    ("program", "words"),
    [([], ["look.py"]), ([], ["-m", "look"]), ([], ["-uO", "-"]), ([sys.executable], ["look.py"])],
    ids=["script", "module", "flags and stdin", "interpreter's path"],
)
def test_a_script_finds_all_as_under_python(tmp_path, program, words):
    (tmp_path / "look.py").write_text(LOOK_AROUND)
    stock, ours = (
        subprocess.run(
            [sys.executable, *start, *words, *SCRIPT_FLAGS], input=LOOK_AROUND, capture_output=True, text=True
        )
        for start in ([], [*RUN, "--fallback", "never", *program])
    )
    assert (stock.stderr, ours.stderr.partition("devicesafe: NOT COVERED")[0]) == ("False\n", "True\n")
    assert ours.stdout == stock.stdout
    assert ours.returncode == 5


@pytest.fixture
def started(monkeypatch):
    """Runs the command in this process, up to the point where the script would take its place."""
    commands = []

    def execve(path, command, environment):
        commands.append(command)
        raise SystemExit

    def start(*words):
        with pytest.raises(SystemExit):
            main(["run", *words])
        return commands.pop()

    monkeypatch.setattr(run.os, "execve", execve)
    monkeypatch.setattr(run.signal, "signal", lambda *args: None)
    return start


@pytest.mark.skipif(os.name != "posix", reason="it needs executable files")
@pytest.mark.parametrize(
    ("name", "content", "is_for_python"),
    [
        ("train.py", b"#!/other/bin/python\n", True),
        ("train", b"#!/usr/bin/env python3\n", True),
        ("train", b"print()\n", True),
        ("train.sh", b"#!/bin/sh\n", False),
        ("torchrun", b"#!/other/bin/python\n", False),
        ("python3.12", b"\x7fELF\2\1\1\0", False),
    ],
)
def test_an_executable_file_is_run_by_what_it_is_for(tmp_path, started, name, content, is_for_python):
    (tmp_path / name).write_bytes(content)
    (tmp_path / name).chmod(0o755)
    assert started(name, "-x") == ([sys.executable, name, "-x"] if is_for_python else [str(tmp_path / name), "-x"])


@pytest.mark.skipif(os.name != "posix", reason="it needs exec")
def test_folders_and_archives_go_to_python(tmp_path, started):
    (tmp_path / "app").mkdir()
    (tmp_path / "app" / "__main__.py").touch()
    zipapp.create_archive("app", interpreter="/other/bin/python")
    assert started("--audit=never", "app") == [sys.executable, "app"]
    assert started("--audit", "never", "--", "app.pyz") == [sys.executable, "app.pyz"]


@pytest.mark.skipif(os.name != "posix", reason="it needs exec")
@pytest.mark.parametrize(
    ("flags", "is_told"),
    [("-I", True), ("-uE", True), ("-X dev -S", True), ("-u", False), ("-WError", False), ("-m x -I", False)],
)
def test_a_flag_that_keeps_devicesafe_out_is_told(started, capsys, flags, is_told):
    started(sys.executable, *flags.split(), "script.py", "-I")
    assert ("NOT protected" in capsys.readouterr().err) == is_told


def test_variables_that_are_set_after_importing_torch_reach_dynamo(tmp_path):
    (tmp_path / "script.py").write_text("""
import os, sys, torch
torch.nn.Linear(4, 4)(torch.ones(2, 4)).tanh().sum().backward()
print("torch._dynamo" in sys.modules)
os.environ["TORCH_COMPILE_DISABLE"] = "1"
import torch._inductor.compile_fx
print(bool(torch._dynamo.config.disable))
""")
    done = python(*RUN, "--audit", "always", "script.py")
    assert done.stdout == "False\nTrue\n"
    assert "1 of 1 step audited" in done.stderr


@pytest.mark.once
def test_loader_workers_are_not_audited(tmp_path):
    (tmp_path / "script.py").write_text("""
import torch

class Items(torch.utils.data.Dataset):
    transforms = torch.nn.Tanh(), torch.nn.Linear(2, 2)
    def __len__(self):
        return 2
    def __getitem__(self, index):
        self.transforms[index](torch.ones(2))
        return torch._C._len_torch_dispatch_stack()

if __name__ == "__main__":
    for method in ("fork", "spawn"):
        print(*torch.utils.data.DataLoader(Items(), None, num_workers=1, multiprocessing_context=method))
    print(Items()[1])
""")
    done = python(*RUN, "--audit", "always", "--log-file", "log.jsonl", "script.py")
    assert done.stdout == "0 0\n0 0\n1\n"
    assert done.stderr.count("devicesafe summary") == 1
    assert (tmp_path / "log.jsonl").read_text().count('"kind": "stage"') == 1


@pytest.mark.once
def test_modules_with_no_weights_are_not_watched_for_ever(tmp_path):
    (tmp_path / "script.py").write_text("""
import torch
from devicesafe._checks.ops import plain_loop
plain_loop.MAX_OPS_OUTSIDE_MODULES = 50
transform, x = torch.nn.Tanh(), torch.ones(2)
print(torch._C._len_torch_dispatch_stack())
for _ in range(200):
    transform(x)
print(torch._C._len_torch_dispatch_stack())
""")
    assert python(*RUN, "--audit", "always", "--log-file", "log.jsonl", "script.py").stdout == "1\n0\n"
    assert '"script-gaps"' in (tmp_path / "log.jsonl").read_text()


@pytest.mark.once
def test_a_metrics_tensor_has_stocks_dtype_in_a_loop_with_no_optimizer(tmp_path):
    (tmp_path / "script.py").write_text("""
import torch
from torchmetrics.functional import pairwise_cosine_similarity
for grad_mode in (torch.no_grad, torch.enable_grad, torch.inference_mode):
    with grad_mode():
        print(pairwise_cosine_similarity(torch.ones(2, 3).bfloat16()).dtype)
""")
    assert python(*RUN, "script.py").stdout.split() == ["torch.bfloat16", "torch.bfloat16", "torch.float32"]


BY_HAND = """
import torch
from devicesafe import testing
from devicesafe._checks.ops.timetable import Timetable
testing.simulate_mps()
Timetable.has_budget_for_sample = property(lambda self: 50 <= step < 60)

layer, step = torch.nn.Linear(4, 4).to("mps"), 1
weights, x = list(layer.parameters()), torch.randn(8, 4).to("mps")
with testing.inject("tanh", lambda real, x: real(x) * (1.5 if step >= 20 else 1)) as fault:
    for step in range(1, 201):
        {step}
        with torch.no_grad():
            for weight, gradient in zip(weights, gradients):
                weight -= 0.01 * gradient
        layer.zero_grad()
        if step in (30, 200):  # before the first sample, and after it
            print(torch.allclose(x.tanh().cpu(), x.cpu().tanh()))
assert fault.calls
"""
WITH_MODULE = "layer(x).tanh().square().sum().backward(); gradients = [each.grad for each in weights]"
WITH_TENSORS = "gradients = torch.autograd.grad((x @ weights[0] + weights[1]).tanh().square().sum(), weights)"


@on_simulated_mps
@pytest.mark.parametrize("step", [WITH_MODULE, pytest.param(WITH_TENSORS, marks=pytest.mark.once)], ids=["nn", "grad"])
def test_a_loop_with_no_optimizer_is_sampled_on_simulated_mps(tmp_path, step):
    (tmp_path / "script.py").write_text(BY_HAND.format(step=step))
    done = python(*RUN, "--log-file", "log.jsonl", "script.py")
    assert done.stdout == "False\nTrue\n"
    lines = [json.loads(line) for line in (tmp_path / "log.jsonl").read_text().splitlines()]
    assert {line["op"] for line in lines if line["kind"] == "repair"} == {"aten::tanh"}
    assert re.search(r"\d of 200 steps audited", done.stderr)


@pytest.mark.once
def test_it_imports_no_library_that_the_script_does_not(tmp_path):
    (tmp_path / "script.py").write_text("""
import sys, torch
torch.nn.Linear(2, 2)(torch.ones(2)).sum().backward()
print([name for name in ("torchmetrics", "torch._dynamo", "lightning") if name in sys.modules])
""")
    assert python(*RUN, "script.py").stdout == "[]\n"
