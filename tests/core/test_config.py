import argparse
import dataclasses
import pickle

import pytest
import torch
from torchmetrics import MeanMetric

import devicesafe
from devicesafe import Config, DeviceSafeError


def parse(*words):
    return Config.add_arguments(argparse.ArgumentParser()).parse_args(words)


def test_defaults_are_frozen_and_picklable():
    config = Config()
    assert dataclasses.astuple(config) == (
        "auto",
        "float32",
        "repair",
        "auto",
        0.02,
        (),
        (),
        None,
        ("ops", "compiled", "precision", "functions", "ranks", "logged"),
    )
    assert pickle.loads(pickle.dumps(config)) == config
    assert dataclasses.replace(config, audit="never").audit == "never"
    with pytest.raises(dataclasses.FrozenInstanceError):
        config.audit = "never"


def test_precedence(tmp_path, monkeypatch):
    (tmp_path / "pyproject.toml").write_text("[tool.devicesafe]\naudit_budget = 0.1\nlog_file = 'log.jsonl'\n")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert (Config().audit_budget, Config().log_file) == (0.1, str(tmp_path / "log.jsonl"))
    monkeypatch.setenv("DEVICESAFE_AUDIT_BUDGET", "0.2")
    assert Config.from_args(parse()).audit_budget == 0.2
    flags = parse("--devicesafe-audit-budget", "0.3")
    assert Config.from_args(flags).audit_budget == 0.3
    assert Config.from_args(flags, audit_budget=0.4).audit_budget == 0.4


def test_lists(monkeypatch):
    assert Config.from_args(parse("--devicesafe-ignore", "a, b", "--devicesafe-ignore", "c")).ignore == ("a", "b", "c")
    monkeypatch.setenv("DEVICESAFE_IGNORE", "aten::sum,val_acc")
    assert Config().ignore == ("aten::sum", "val_acc")
    assert Config(ignore=[]).ignore == ()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(tmp_path, encoding):
    text = '[Tool.DeviceSafe]\r\nFallback = " NEVER"\r\nmetric-dtype = "Float64"\r\n'
    (tmp_path / "pyproject.toml").write_bytes(text.encode(encoding))
    assert (Config().fallback, Config().metric_dtype) == ("never", "float64")


@pytest.mark.parametrize(
    ("options", "words"),
    [
        ({"fallback": "sometimes"}, "keyword: fallback='sometimes'.*auto, always, never"),
        ({"falback": "never"}, "unknown option 'falback'. Did you mean 'fallback'"),
        ({"audit_budget": 2}, "audit_budget=2.*from 0 to 1"),
        ({"audit_budget": float("nan")}, "audit_budget=nan"),
        ({"ignore": [1]}, "ignore=.*list of strings"),
        ({"log_file": 3}, "log_file=3.*path"),
    ],
)
def test_bad_keywords(options, words):
    with pytest.raises(DeviceSafeError, match=words):
        devicesafe.wrap(MeanMetric(), **options)


@pytest.mark.parametrize(
    ("name", "words"),
    [
        ("DEVICESAFE_AUDIT", "environment: DEVICESAFE_AUDIT='maybe'.*auto, always, never"),
        ("DEVICESAFE_AUDITS", "unknown variable 'DEVICESAFE_AUDITS'. Did you mean 'DEVICESAFE_AUDIT'"),
        ("DEVICESAFE", "DEVICESAFE='maybe'.*1, true"),
    ],
)
def test_bad_variables(monkeypatch, name, words):
    monkeypatch.setenv(name, "maybe")
    with pytest.raises(DeviceSafeError, match=words):
        Config()


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[tool.devicesafe]\non_fault = 'fix'",
            r"pyproject.toml \[tool.devicesafe\]: on_fault='fix'.*repair, warn, raise",
        ),
        ("[tool.devicesafe]\nfault = 'warn'", "pyproject.toml.*unknown option 'fault'"),
        ("[tool.devicesafe]\naudit = never", "pyproject.toml: not valid TOML.*line 2"),
        ("[tool]\ndevicesafe = 1", "must be a table"),
    ],
)
def test_bad_project_files(tmp_path, text, words):
    (tmp_path / "pyproject.toml").write_text(text)
    with pytest.raises(DeviceSafeError, match=words):
        Config()


def test_a_broken_project_file_that_does_not_mention_us_is_not_our_business(tmp_path):
    (tmp_path / "pyproject.toml").write_text("[broken")
    assert Config().fallback == "auto"


def test_a_bad_flag(capsys):
    with pytest.raises(SystemExit):
        parse("--devicesafe-fallback", "cpu")
    assert "--devicesafe-fallback: fallback='cpu' is not valid. Choose from: auto, always" in capsys.readouterr().err


def test_switched_off(monkeypatch):
    monkeypatch.setenv("DEVICESAFE", "0")
    monkeypatch.setenv("DEVICESAFE_AUDIT", "nonsense")
    assert type(devicesafe.wrap(MeanMetric())) is MeanMetric
    assert devicesafe.colocate(torch.ones(1), device="meta")[0].is_cpu
