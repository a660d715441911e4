import io
import json
import re
import sys

import pytest
import torch

import devicesafe
from devicesafe._core.reports import text
from devicesafe._core.rules import probing
from devicesafe._core.rules.host import Host
from devicesafe._tools import doctor
from devicesafe.cli import main
from tests.support.faults import is_real, needs_fault
from tests.support.helpers import ROOT, python, rule_file

pytestmark = pytest.mark.once
ANY_DEVICE = {
    "fused-sgd-skipped-first-step",
    "muon-bf16-momentum",
    "nll-loss2d-fp16-mean",
    "cpu-inductor-attention-permuted-key",
}


def faults(capsys, *words):
    status = main(["doctor", "--json", *words])
    found = {each["rule"] for each in json.loads(capsys.readouterr().out)["findings"] if each["verdict"] == "fault"}
    assert status == bool(found)
    return found


def test_the_faults_of_old_macs(capsys):
    found = faults(capsys, "--device", "mps", "--torch", "2.2.2", "--macos", "14.4.1")
    assert {"mps-linear-1x1-grad", "mps-scalar-fill-macos-14-4"} <= found
    assert "mps-lstm-backward" not in found
    assert "mps-lstm-backward" in faults(capsys, "--device", "MPS", "--torch", "1.13.1")
    assert "mps-scalar-fill-macos-14-4" not in faults(capsys, "--torch", "2.2.2", "--macos", "14.3")
    assert "mps-bmm-large-k" in faults(capsys, "--device", "mps", "--torch", "2.13.0", "--chip", "m2")
    assert "mps-bmm-large-k" not in faults(capsys, "--device", "mps", "--torch", "2.13.0", "--chip", "M4 Pro")
    assert not faults(capsys, "--device", "cuda", "--torch", "2.7.0", "--ignore", "inductor-recomputed-dropout")


def test_a_chip_names_its_device_and_rules_out_other_processors(capsys):
    for chip in ("M2", "H100"):  # their faults that cannot be repaired raise errors
        assert main(["doctor", "--chip", chip, "--torch", "2.13.0", "--fail-on", "unrepairable"]) == 0
    capsys.readouterr()
    assert faults(capsys, "--chip", "M2") == faults(capsys, "--chip", "M2", "--device", "mps")
    assert "cpu-bf16-conv-onednn" in faults(capsys, "--device", "cpu", "--torch", "2.13.0")
    assert "cpu-bf16-conv-onednn" not in faults(capsys, "--device", "cpu", "--torch", "2.13.0", "--chip", "M2")


@pytest.mark.parametrize(("remedy", "status", "label"), [("cpu", 0, "OK"), ("warn", 1, "FAULT FOUND")])
def test_a_gate_on_the_faults_that_cannot_be_repaired(tmp_path, capsys, remedy, status, label):
    rules = rule_file(tmp_path, f'device = "cuda"\nops = ["sum"]\nremedy = "{remedy}"')
    words = ["doctor", "--device", "cuda", "--torch", "2.7.0", "--catalog", str(rules)]
    assert main(words) == 1
    assert "\nOK. " not in capsys.readouterr().out
    assert main([*words, "--fail-on", "unrepairable"]) == status
    assert f"\n{label}. " in capsys.readouterr().out


def test_the_real_faults_of_this_cpu(tmp_path):
    needs_fault("nll-loss2d-fp16-mean")
    done = python(
        "-m", "devicesafe", "doctor", "--device", "cpu", "--json", env={"XDG_CACHE_HOME": str(tmp_path)}, check=False
    )
    report = json.loads(done.stdout)
    assert (done.returncode, report["ok"]) == (1, False)
    assert all(line.startswith("devicesafe: probing") for line in done.stderr.splitlines())
    assert {each["rule"] for each in report["findings"] if each["evidence"] == "shown"} >= set(
        filter(is_real, ANY_DEVICE)
    )


def test_a_probe_that_crashes_or_hangs_is_a_finding(monkeypatch):
    planted = (
        "import os, time; from devicesafe._core.rules.probes._tools import REGISTRY as R; "
        "R['fused-sgd-skipped-first-step'] = lambda d: os.abort(); R['muon-bf16-momentum'] = lambda d: time.sleep(99); "
    )
    stock = probing.child_command
    monkeypatch.setattr(probing, "child_command", lambda *a: [*stock(*a)[:2], planted + stock(*a)[2], *stock(*a)[3:]])
    monkeypatch.setattr(probing, "PROBE_SECONDS", 3.0)
    monkeypatch.setattr(probing, "_known", {})
    report = devicesafe.doctor("cpu", config=devicesafe.Config(ignore="cpu-inductor-attention-permuted-key"))
    evidence = {finding.rule: finding.evidence for finding in report.faults}
    assert (evidence["fused-sgd-skipped-first-step"], evidence["muon-bf16-momentum"]) == ("crashed", "hung")
    assert report.details["probes"]["cpu-bf16-matmul-no-onednn"] == "clean"


class Terminal(io.StringIO):
    def isatty(self):
        return True


def test_colour_in_a_terminal_only_and_users_text_stays_text(tmp_path, monkeypatch):
    monkeypatch.setenv("TERM", "xterm"), monkeypatch.setenv("COLUMNS", "80"), monkeypatch.delenv("NO_COLOR", False)
    config = devicesafe.Config(catalog=rule_file(tmp_path, 'device = "mps"\nops = ["sum"]\nadvice = "\\u001b[2Jboo"'))
    report = doctor.ask(Host("mps", "2.2.2"), config)
    assert "\x1b" not in str(report)
    assert r"\x1b[2Jboo" in str(report)
    styled = text.render(report, Terminal())
    assert "\x1b[1;33mWrong, and devicesafe repairs it" in styled
    assert "\x1b[2J" not in styled
    assert max(map(len, re.sub(r"\x1b\[[\d;]+m", "", styled).splitlines())) <= 80


def test_explain(capsys):
    assert main(["explain", "MPS-Linear-1x1-grad"]) == 0
    printed = capsys.readouterr().out
    assert "Probably fixed in torch 2.3.0 (inferred" in printed
    assert "pytorch/issues/123259" in printed
    assert main(["explain", "mps-pad-large-1d", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)["ops"] == ["aten::constant_pad_nd"]


@pytest.mark.parametrize("typed", ["updates-lost", "[updates-lost]", "UPDATES_LOST"])
def test_explain_prints_a_codes_entry_of_the_manual(capsys, typed):
    assert main(["explain", typed]) == 0
    entry = (ROOT / "docs/event-codes.md").read_text().partition("### updates-lost")[2].partition("###")[0]
    assert entry.partition("To do: ")[2].strip() in capsys.readouterr().out


def test_explain_searches_for_a_word(capsys):
    assert main(["explain", "cumsum"]) == 0
    assert "mps-cumsum-bool" in capsys.readouterr().out
    assert main(["explain", "Overflow", "metric", "--json"]) == 0
    assert json.loads(capsys.readouterr().out)[0]["code"] == "metric-overflow"


@pytest.mark.parametrize(
    ("words", "message"),
    [
        (["explain", "mps-lstm-bakward"], "Did you mean: mps-lstm-backward"),
        (["explain", "zzzz"], "No event's code or catalogue entry matches"),
        (["doctor", "--device", "gpu"], "--device 'gpu' is not valid.*mps, cuda"),
        (["doctor", "--torch", "latest"], "--torch: 'latest' is not a version"),
        (["doctor", "--torch", "2.2", "--catalog", "none.toml"], "none.toml: cannot be read"),
        ([], "required"),
    ],
)
def test_bad_usage_exits_with_2(capsys, words, message):
    with pytest.raises(SystemExit) as exit:
        raise SystemExit(main(words))
    assert exit.value.code == 2
    assert re.search(message, capsys.readouterr().err)


@pytest.mark.skipif(not hasattr(torch._C, "_acc"), reason="this torch has no back ends in Python")
@pytest.mark.parametrize("sweep", [(), ("--sweep", "--ops", "^tanh$", "--dtype", "float32")], ids=["doctor", "sweep"])
def test_a_back_end_that_registers_itself_on_import(sweep):
    command, env = ("-m", "devicesafe", "doctor", "--device", "toy", "--json", *sweep), {"PYTHONPATH": str(ROOT)}
    assert "--import MODULE" in python(*command, env=env, check=False).stderr
    report = json.loads(python(*command, "--import", "tests.support.private_use", env=env, check=False).stdout)
    assert report["subject"].startswith("toy")
    assert report["checked"] > 0


@pytest.mark.parametrize("name", ["no_such_back_end", "os; print(1)"])
def test_an_import_that_fails_is_named(name, capsys, monkeypatch):
    monkeypatch.setattr("sys.path", list(sys.path))
    assert main(["doctor", "--import", name]) == 2
    assert name in capsys.readouterr().err
