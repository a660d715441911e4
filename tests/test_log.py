import json
import logging
import warnings

import pytest
import torch
from torchmetrics import SumMetric

import devicesafe
from devicesafe import wrap
from devicesafe._events import log_file

HALF = torch.ones(1).half()


def test_an_event_is_logged_once_and_counted(caplog):
    metric = wrap(SumMetric())
    with caplog.at_level(logging.INFO, "devicesafe"):
        for _ in range(3):
            metric.update(HALF)
    assert [
        (record.levelname, "SumMetric: Widened its inputs from float16" in record.message) for record in caplog.records
    ] == [("INFO", True)]
    assert [event.count for event in devicesafe.events(clear=True)] == [3]
    assert devicesafe.events() == []


def test_the_file_has_one_line_an_event_with_its_final_count(tmp_path):
    path = tmp_path / "new folder" / "log.jsonl"
    for metric in wrap({"a": SumMetric(), "b": SumMetric()}, log_file=path).values():
        for _ in range(12):
            metric.update(HALF)
    log_file.flush_all()
    lines = [json.loads(line) for line in path.read_text().splitlines()]
    assert [(line["format"], line["kind"], line["subject"], line["count"]) for line in lines] == [
        (2, "upcast", "a", 12),
        (2, "upcast", "b", 12),
    ]


def test_an_earlier_log_is_kept_even_if_torn(tmp_path):
    path = tmp_path / "log.jsonl"
    path.write_text('{"kind": "mo')
    wrap(SumMetric(), log_file=path).update(HALF)
    first, second = path.read_text().splitlines()
    assert first == '{"kind": "mo' and json.loads(second)["kind"] == "upcast"


def test_each_rank_has_its_file(tmp_path, monkeypatch):
    monkeypatch.setenv("RANK", "3")
    wrap(SumMetric(), log_file="log.jsonl").update(HALF)
    assert json.loads((tmp_path / "log.rank3.jsonl").read_text())["rank"] == 3


@pytest.mark.parametrize("name", [".", "file/log.jsonl", "/dev/full"])
def test_a_file_that_cannot_be_written_never_ends_a_run(tmp_path, name):
    (tmp_path / "file").touch()
    metrics = wrap([SumMetric(), SumMetric()], log_file=tmp_path / name)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("error")
        for metric in metrics:
            metric.update(HALF)
    assert [metric.compute() for metric in metrics] == [1, 1] and len(devicesafe.events()) == 2
    assert ["cannot write its log_file" in str(warning.message) for warning in caught] == [True]


def test_names_cannot_drive_a_terminal(caplog):
    with caplog.at_level(logging.INFO, "devicesafe"):
        wrap({"a\x1b[2J\nb %s": SumMetric()})["a\x1b[2J\nb %s"].update(HALF)
    assert r"a\x1b[2J\nb %s" in caplog.records[0].message
