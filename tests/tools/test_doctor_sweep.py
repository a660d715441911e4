"""`devicesafe doctor --sweep` on the CPU, where it runs in a child process."""

import json

import pytest

from devicesafe._tools.sweep import worker
from devicesafe.cli import main
from tests.support.faults import needs_fault
from tests.support.helpers import python

pytestmark = pytest.mark.once


def test_it_survives_a_crash_and_finds_a_real_fault(monkeypatch, tmp_path, capsys):
    needs_fault("cpu-matrix-exp-half")
    stock = worker.child_command

    def crashing(plan, first):
        *start, code = stock(plan, first)[:3]
        planted = "import os, torch; L = torch.library.Library('aten', 'IMPL'); "
        planted += "L.impl('erfinv', lambda x: os.abort(), 'CPU'); "
        return [*start, planted + code, *stock(plan, first)[3:]]

    monkeypatch.setattr(worker, "child_command", crashing)
    words = ["--device", "cpu", "--ops", "^(erfinv|matrix_exp|abs)$", "--dtype", "bfloat16", "--out", "found"]
    assert main(["doctor", "--sweep", *words, "--ignore", "cpu-matrix-exp-half"]) == 1
    text, folder = capsys.readouterr().out, tmp_path / "found"
    assert "erfinv in bfloat16 crashed" in text
    assert "aten::linalg_matrix_exp on cpu is wrong" in text
    assert "None" not in text
    assert "repaired only once devicesafe is given the sweep's rule file (1)" in text
    assert "devicesafe repairs it (" not in text
    assert len(json.loads((folder / "report.json").read_text())["findings"]) == 2
    assert 'remedy = "upcast"' in (folder / "rules.toml").read_text()
    assert "WRONG" in python(folder / "cpu-linalg-matrix-exp.py", check=False).stdout


@pytest.mark.parametrize(
    ("words", "said"),
    [
        (["--ops", "abs"], "are for --sweep"),
        (["--sweep", "--torch", "2.2.2"], "runs on this machine"),
        (["--sweep", "--device", "xpu"], "this machine has no xpu"),
    ],
)
def test_bad_usage(words, said, capsys):
    assert main(["doctor", *words]) == 2
    assert said in capsys.readouterr().err
