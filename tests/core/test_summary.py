"""The first line of a summary tells runs apart, and no word of it misleads."""

import contextlib
import io
import json
import logging
import signal
import sys
from pathlib import Path

import lightning.pytorch as pl
import pytest
import tqdm

import devicesafe
from devicesafe.cli import main
from devicesafe.lightning import DeviceSafe
from tests.support.helpers import python, rule_file, trainer
from tests.support.regressor import Regressor, data, fit


def crashed(error):
    calls = iter(range(9))

    def extra(x):
        if next(calls) == 2:
            raise error
        return x

    def run(folder):
        callback = DeviceSafe(log_file="log.jsonl")
        with contextlib.suppress(ZeroDivisionError, SystemExit):  # after Ctrl-C, Lightning exits
            trainer(callback).fit(Regressor(extra=extra), data())
        return callback.report

    return run


def not_covered(folder):
    trainer(callback := DeviceSafe(log_file="log.jsonl"), max_epochs=0).fit(Regressor(), data())
    return callback.report


def worked_around(folder):
    rules = rule_file(folder, 'device = "cpu"\nops = ["tanh"]\nremedy = "upcast"')
    return fit(catalog=rules, run={"precision": "bf16-mixed"})


RUNS = {
    "OK. It finished. Nothing needed changing.": (lambda folder: fit(), "ok", 0),
    "CORRECTED. It finished. devicesafe corrected mse.": (lambda folder: fit(run={"precision": "bf16-mixed"}), "ok", 0),
    "REPAIRED. devicesafe repaired 1 wrong op.": (worked_around, "repaired", 1),
    "NEEDS ATTENTION. An op overflowed to infinity": (lambda folder: fit(Regressor(rate=1e9), 9), "fault", 1),
    "CRASHED. fit ended with ZeroDivisionError.": (crashed(ZeroDivisionError), "unchecked", 0),
    "INTERRUPTED. fit was stopped by KeyboardInterrupt.": (crashed(KeyboardInterrupt), "unchecked", 0),
    "NOT COVERED.": (not_covered, "unchecked", 0),
}


@pytest.fixture(autouse=True)
def ctrl_c_works_again():
    handler = signal.getsignal(signal.SIGINT)
    yield
    signal.signal(signal.SIGINT, handler)


@pytest.mark.parametrize("start", RUNS)
def test_the_first_line_tells_runs_apart_in_the_terminal_the_log_and_the_page(start, tmp_path, capsys):
    run, status, exit_status = RUNS[start]
    report = run(tmp_path)
    assert report.headline.startswith(start)
    assert (report.status, report.ok) == (status, status == "ok")
    summary = capsys.readouterr().err.partition("devicesafe summary of fit: ")[2].splitlines()
    assert summary[0] == report.headline == report.to_dict()["headline"]
    assert main(["report", "log.jsonl", "--json", "--html", "page.html"]) == exit_status
    assert json.loads(capsys.readouterr().out)["headline"] == report.headline
    assert f"<b>{start.partition('.')[0]}</b>" in Path("page.html").read_text()


def test_a_healthy_run_on_a_cpu_takes_three_calm_lines(capsys):
    fit()
    assert capsys.readouterr().err.splitlines() == [
        "devicesafe summary of fit: OK. It finished. Nothing needed changing.",
        "  Checked: 1 metric, losses and weights. On the CPU, ops are audited only with audit='always'.",
        "  Details: devicesafe report log.jsonl",
    ]


def test_corrected_values_are_named_with_the_reason(capsys):
    report = fit(run={"precision": "bf16-true"})
    line = "Values corrected: mse (computed in full precision and given the batch&#39;s unrounded values)."
    assert line in report.to_html()
    assert line.replace("&#39;", "'") in capsys.readouterr().err


def test_a_test_does_not_erase_a_bad_fit(capsys):
    run = trainer(callback := DeviceSafe())
    run.fit(Regressor(rate=1e9), data(9))
    run.test(Regressor(), data(), verbose=False)
    assert not callback.report.ok
    assert [stage["stage"] for stage in callback.report.to_dict()["stages"]] == ["fit", "test"]
    summary = capsys.readouterr().err.partition("devicesafe summary of test: ")[2]
    assert summary.startswith("NEEDS ATTENTION.")
    assert "during fit" in summary


def test_a_callbacks_stages_take_bounded_memory():
    run, module = trainer(callback := DeviceSafe()), Regressor()
    for _ in range(40):
        run.test(module, data(1), verbose=False)
    stages = callback.report.to_dict()["stages"]
    assert (len(stages), sum(stage["steps"] for stage in stages)) == (34, 40)


@pytest.mark.parametrize("search", ["lr_find", "scale_batch_size"])
def test_a_tuners_trials_are_no_stage(search, capsys):
    class Tuned(Regressor):
        lr, batch_size = 0.1, 2

        def train_dataloader(self):
            return data(8)

    run, module = trainer(callback := DeviceSafe(audit="always", log_file="log.jsonl")), Tuned()
    options = {"max_lr": 1e30, "num_training": 8, "update_attr": False} if search == "lr_find" else {"max_trials": 2}
    getattr(pl.tuner.Tuner(run), search)(module, **options)
    run.fit(module)
    assert callback.report.ok
    assert capsys.readouterr().err.count("devicesafe summary") == 1
    assert main(["report", "log.jsonl", "--min-coverage", "0.8"]) == 0


def test_an_op_that_raises_is_not_blamed_on_the_budget():
    with pytest.raises(RuntimeError):
        fit(Regressor(extra=lambda x: x @ x), audit="always")
    line = json.loads(Path("log.jsonl").read_text().splitlines()[-1])
    assert any("aten::mm" in each and "it raised RuntimeError" in each for each in line["unchecked"])
    assert "used up" not in str(line)


def test_a_repair_names_its_step_and_its_layers_class(tmp_path, capsys):
    assert "Tanh, during fit, from step 1" in worked_around(tmp_path).to_html()
    summary = capsys.readouterr().err
    assert "aten::tanh in net.1 (Tanh), from step 1." in summary
    assert "it was repaired from the first step on" in summary


def test_routine_events_take_one_line_of_an_info_log_and_no_column(caplog):
    class Columns(pl.loggers.logger.DummyLogger):
        def log_metrics(self, metrics, step=None):
            columns.update(metrics)

    columns = {}
    with caplog.at_level(logging.INFO):
        fit(run={"precision": "bf16-true", "logger": Columns()})
    assert len([event for event in devicesafe.events() if event.kind == "upcast"]) > 1
    assert caplog.text.count("Nothing needs doing") == 1
    assert not [name for name in columns if name.startswith("devicesafe")]


def test_each_run_shows_its_warnings(caplog):
    for _ in range(2):
        fit(Regressor(rate=1e9), 9)
    assert len([record for record in caplog.records if "[precision]" in record.getMessage()]) == 2


def test_a_warning_is_not_glued_to_a_live_bar(monkeypatch):
    monkeypatch.setattr(sys, "stderr", stream := io.StringIO())
    monkeypatch.setattr(logging.getLogger("devicesafe"), "handlers", [logging.StreamHandler(stream)])
    monkeypatch.setattr(tqdm.tqdm, "monitor_interval", 0)
    with tqdm.tqdm(total=3, file=stream):
        fit(Regressor(rate=1e9), 9)
    shown = [line.rpartition("\r")[2] for line in stream.getvalue().split("\n")]
    assert [line[:11] for line in shown if "[precision]" in line or "summary" in line] == ["devicesafe "] * 2


@pytest.mark.once
@pytest.mark.parametrize(
    ("script", "words"),
    [
        ("print(1)", "NOT COVERED. The script never imported torch"),
        ("import torch; torch.nn.Linear(2, 2)(torch.ones(2))", "NOT COVERED."),
        ("import torch; 1 / 0", "CRASHED. the script ended with ZeroDivisionError."),
        (
            "import subprocess, sys, torch; "
            "subprocess.run([sys.executable, '-c', 'import torchmetrics; torchmetrics.SumMetric()(1.0)'])",
            "OK.",
        ),
    ],
)
def test_a_script_always_ends_with_one_summary(script, words, tmp_path):
    done = python("-m", "devicesafe", "run", "-c", script, env={"TMPDIR": str(tmp_path)}, check=False)
    (line,) = [line for line in done.stderr.splitlines() if line.startswith("devicesafe")]
    assert words in line
    assert not list(tmp_path.glob("devicesafe-*"))
