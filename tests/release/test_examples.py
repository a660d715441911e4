import json
import re
import sys

import pytest
import torch

from tests.support.helpers import ROOT, free_port, python, values

EXAMPLES = ROOT / "examples"


@pytest.mark.once
def test_lightning_cli():
    command = (EXAMPLES / "lightning_cli.py", "fit", "--config", EXAMPLES / "lightning_cli.yaml")
    found, right = values(python(*command))
    assert found == pytest.approx(right, abs=1e-4)
    assert values(python(*command, env={"DEVICESAFE": "0"}))[0] != pytest.approx(right, rel=0.05)


@pytest.mark.once
def test_fabric():
    done = python(EXAMPLES / "fabric_loop.py")
    found, right = values(done)
    assert found == pytest.approx(right, abs=1e-4)
    assert "[upcast] mean_loss" in done.stdout


def test_composer_with_flags_on_two_ranks_of_its_launcher(tmp_path):
    pytest.importorskip("composer")
    flags = ("--devicesafe-audit", "always", "--devicesafe-log-file", "log.jsonl")
    launcher = ("-m", "composer", "-n", 2, "--master_port", free_port(), "--stderr", "rank{rank}.txt")
    done = python(*launcher, EXAMPLES / "composer_flags.py", *flags)
    found, right = values(done)
    assert found == pytest.approx(right, abs=1e-4)
    assert right > 0.5
    assert done.stderr.count("devicesafe summary") == 1
    assert "steps audited" in done.stderr
    assert "devicesafe" not in (tmp_path / "rank1.txt").read_text()
    assert sorted(path.name for path in tmp_path.glob("log*")) == ["log.jsonl", "log.rank1.jsonl"]


@pytest.mark.once
@pytest.mark.skipif(sys.platform != "linux" or torch.cuda.is_available(), reason="it is for simulated mps")
@pytest.mark.parametrize("has_compiler", [True, False])
def test_the_demo(has_compiler, tmp_path):
    env = {} if has_compiler else {"CXX": "no-such-compiler", "DEVICESAFE_CACHE_DIR": str(tmp_path)}
    device, mixed, metrics, missing = python(EXAMPLES / "demo.py", env=env).stdout.split("\n\n")
    for row in metrics.splitlines()[2:5]:
        without, guarded, true = map(float, row.split()[1:])
        assert guarded == pytest.approx(true, abs=1e-3, rel=1e-4)
        assert without != pytest.approx(true, rel=0.05)
    if not has_compiler:
        assert "needs a C++ compiler" in device
        assert "Skipped" in mixed
        assert "Skipped" in missing
        return
    assert "simulated mps" in device
    assert "Without the callback: RuntimeError" in mixed
    on_mps, on_cpu = re.findall(r"accuracy of ([\d.]+)", mixed)
    assert on_mps == on_cpu
    assert "Without the callback: NotImplementedError" in missing
    assert "With it: It trains" in missing
    assert json.loads(missing.splitlines()[-1])["op"] == "aten::mode"
