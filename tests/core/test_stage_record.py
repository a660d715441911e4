"""What a stage says of itself: in its summary, in `callback.report`, in the log and in the trainers' loggers."""

import io
import json
import re
import signal
from collections import Counter
from pathlib import Path

import lightning.pytorch as pl
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

import devicesafe
from devicesafe._core.reports import text
from devicesafe.cli import main
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import ROOT, python, rule_file, trainer
from tests.support.regressor import Regressor, data, fit

COLOURS = {"ok": "32", "partial": "34", "repaired": "33", "fault": "31"}


def lines(kind):
    found = map(json.loads, Path("log.jsonl").read_text().splitlines())
    return [line for line in found if line["kind"] == kind]


def healthy(folder):
    return fit(audit="always")


def repaired(folder):
    rules = rule_file(folder, 'device = "cpu"\nops = ["sin"]\nremedy = "contiguous"')
    return fit(Regressor(extra=lambda x: x.t().sin().t()), audit="always", catalog=rules)


def warned(folder):
    return fit(Regressor(rate=1e-7), batches=120, run={"precision": "bf16-true"}, audit="always")


class Terminal(io.StringIO):
    def isatty(self):
        return True


@pytest.mark.parametrize(
    ("run", "status", "label", "exit_status"),
    [
        (healthy, "ok", "OK", 0),
        (repaired, "repaired", "REPAIRED", 1),
        (warned, "fault", "NEEDS ATTENTION", 1),
    ],
)
def test_audited_runs_are_told_apart_everywhere(tmp_path, capsys, monkeypatch, run, status, label, exit_status):
    monkeypatch.setenv("TERM", "xterm"), monkeypatch.delenv("NO_COLOR", False)
    report = run(tmp_path)
    summary = capsys.readouterr().err.partition("devicesafe summary of fit: ")[2]
    assert summary.startswith(f"{label}. ")
    assert (report.status, report.ok) == (status, status == "ok")
    assert (len(summary.splitlines()) == 3) == (exit_status == 0)
    assert main(["report", "log.jsonl", "--json", "--html", "page.html"]) == exit_status
    from_log = json.loads(capsys.readouterr().out)
    assert [from_log[key] for key in ("status", "headline", "coverage", "ok")] == [
        report.to_dict()[key] for key in ("status", "headline", "coverage", "ok")
    ]
    colour = {"ok": "green", "repaired": "yellow", "fault": "red", "unchecked": "grey"}[status]
    assert f'class="headline {colour}"><b>{label}</b>' in Path("page.html").read_text()
    style = f"1;{COLOURS[status]}" if status in COLOURS else "1"
    assert f"\x1b[{style}m{label}. " in text.render(report, Terminal())


def test_a_warning_says_what_to_do_and_a_healthy_run_never_says_unchecked(tmp_path, capsys):
    warned(tmp_path)
    assert re.search(r"! Rounding loses .*\[updates-lost\]\n +Use mixed precision", capsys.readouterr().err)
    healthy(tmp_path)
    assert "unchecked" not in capsys.readouterr().err


def test_the_record():
    assert DeviceSafe().report is None
    report = fit(audit="always")
    (stage,), (line,) = report.to_dict()["stages"], lines("stage")
    assert {key: line[key] for key in stage} == stage
    assert line["format"] == 2
    assert (stage["stage"], stage["device"], stage["metrics"], stage["steps"]) == ("fit", "cpu", ["mse"], 4)
    assert stage["versions"]["torch"] == torch.__version__
    assert stage["options"]["audit"] == "always"
    coverage = report.to_dict()["coverage"]
    for key in ("calls", "distinct", "distinct_checked"):
        by_phase = [coverage["by_phase"][phase][key] for phase in ("forward", "backward", "optimizer")]
        assert all(by_phase)
        assert sum(by_phase) == coverage[key]
    with devicesafe.audit() as audited:
        torch.randn(4).sum()
    assert audited.to_dict()["coverage"].keys() == coverage.keys()


@pytest.mark.skipif(not hasattr(torch.library, "custom_op"), reason="this torch has no custom_op")
def test_what_was_never_checked_is_counted_and_named(capsys):
    @torch.library.custom_op("stage_record::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    report = fit(Regressor(extra=twice), audit="always")
    forward = report.to_dict()["coverage"]["by_phase"]["forward"]
    assert forward["distinct_checked"] < forward["distinct"]
    assert any("stage_record::twice" in line and "custom op" in line for line in report.unchecked)
    assert main(["report", "log.jsonl", "--min-coverage", "0.5"]) == 0
    assert main(["report", "log.jsonl", "--min-coverage", "100%"]) == 1
    assert re.search(r"TOO LITTLE CHECKED.*fit checked \d+ of \d+", capsys.readouterr().out)


def test_coverage_counts_the_ops_that_a_mode_of_our_own_sees():
    class Counting(TorchDispatchMode):
        def __torch_dispatch__(self, func, types, args=(), kwargs=None):
            calls[func] += 1
            return func(*args, **kwargs or {})

    calls, x = Counter(), torch.randn(4, 4)
    with Counting():
        (x.sin().sin() @ x).sum()
    with devicesafe.audit(log_file="log.jsonl"):
        (x.sin().sin() @ x).sum()
    (line,) = lines("stage")
    assert (line["coverage"]["calls"], line["coverage"]["distinct"]) == (sum(calls.values()), len(calls))


def test_the_gate_fails_if_any_stage_checked_nothing(capsys):
    fit(audit="always")
    assert main(["report", "log.jsonl", "--min-coverage", "0.5"]) == 0
    trainer(DeviceSafe(log_file="log.jsonl")).test(Regressor(), data(), verbose=False)
    assert main(["report", "log.jsonl"]) == 0
    assert "PARTLY CHECKED" in capsys.readouterr().out
    assert main(["report", "log.jsonl", "--min-coverage", "0"]) == 1
    assert "test checked no op" in capsys.readouterr().out


@pytest.mark.once
def test_a_stage_that_was_killed_is_no_all_clear(capsys):
    fit(audit="always")
    script = (
        "import os, signal; from tests.core.test_stage_record import *; "
        "fit(Regressor(extra=lambda x: os.kill(os.getpid(), signal.SIGKILL)), audit='always')"
    )
    paths = {"PYTHONPATH": f"{ROOT}:{Path(devicesafe.__file__).parents[1]}"}
    assert python("-c", script, env=paths, check=False).returncode == -signal.SIGKILL
    assert main(["report", "log.jsonl", "--min-coverage", "0.1"]) == 1
    assert "2 never ended" in capsys.readouterr().out


def test_a_stage_that_fails_says_so(capsys):
    with pytest.raises(ZeroDivisionError):
        fit(Regressor(extra=lambda x: 1 // 0), audit="always")
    assert "CRASHED. fit ended with ZeroDivisionError" in capsys.readouterr().err
    assert lines("stage")[0]["error"] == "ZeroDivisionError"


def test_a_stage_that_was_cut_short_is_no_all_clear(capsys):
    calls = iter(range(3))
    with pytest.raises(ZeroDivisionError):
        fit(Regressor(extra=lambda x: x * (1 // (2 - next(calls)) + 1)), audit="always")
    assert "CRASHED" in capsys.readouterr().err
    assert main(["report", "log.jsonl", "--min-coverage", "0.5"]) == 1


def test_ignored_ops_count_as_not_checked():
    everything = fit(audit="always").to_dict()["coverage"]
    report = fit(audit="always", ignore=["aten::addmm", "aten::mm"])
    coverage = report.to_dict()["coverage"]
    assert coverage["distinct"] == everything["distinct"]
    assert coverage["distinct_checked"] < everything["distinct_checked"]
    assert any("aten::mm" in line and "ignore" in line for line in report.unchecked)


def test_a_csv_is_as_stock_writes_it(tmp_path):
    def text(*callbacks):
        logger = pl.loggers.CSVLogger(tmp_path)
        torch.manual_seed(0)
        run = trainer(*callbacks, logger=logger, log_every_n_steps=1, precision="bf16-true")
        run.fit(Regressor(), data())
        run.test(Regressor(), data(), verbose=False)  # which logs nothing
        logger.log_metrics({"loss": 1.0}, step=9)  # with no new key, for which Lightning would write the header again
        logger.save()
        return (Path(logger.log_dir) / "metrics.csv").read_text()

    assert text(DeviceSafe()) == text()
    assert devicesafe.events()
