import json
import re

import pytest

from devicesafe._events import Event
from devicesafe._events.log_file import LogFile
from devicesafe.cli import main

pytestmark = pytest.mark.once
FALLBACK = Event("fallback", "<b>auroc</b>\x1b[2J", "aten::cumsum", None, "mps:0", "It went to the CPU.")
UPCAST = Event("upcast", "mean", None, None, "mps:0", "It was widened.")


def write(path, rank, *events):
    file = LogFile(str(path), rank)
    file.start()
    for event in events:
        file.entry_for(event).count += 1
    file.flush()
    return file.path


@pytest.mark.parametrize("given", ["log.jsonl", "log.rank1.jsonl", "."])
def test_all_ranks_together_and_a_torn_last_line(tmp_path, capsys, given):
    write(tmp_path / "log.jsonl", 0, UPCAST, FALLBACK, FALLBACK)
    with write(tmp_path / "log.jsonl", 1, FALLBACK).open("a") as file:
        file.write('{"format": 1, "ki')
    assert main(["report", given, "--json"]) == 1
    report = json.loads(capsys.readouterr().out)
    assert [(e["kind"], e["count"], e["ranks"]) for e in report["events"]] == [
        ("fallback", 3, [0, 1]),
        ("upcast", 1, [0]),
    ]
    assert "log.rank1.jsonl: line 2 is torn" in report["unchecked"][0]


def test_names_stay_text(tmp_path, capsys):
    write(tmp_path / "log.jsonl", 0, FALLBACK)
    main(["report", "log.jsonl", "--html", "page.html"])
    assert r"<b>auroc</b>\x1b[2J" in capsys.readouterr().out
    assert "&lt;b&gt;auroc" in (tmp_path / "page.html").read_text()


@pytest.mark.parametrize("events", [(), (UPCAST,)])
@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_clean_log_however_it_was_saved(tmp_path, events, encoding):
    path = write(tmp_path / "log.jsonl", 0, *events)
    path.write_bytes(path.read_text().replace("\n", "\r\n").encode(encoding))
    assert main(["report", "log.jsonl"]) == 0


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "no such log file"),
        ("epoch,loss\n", "line 1 is not JSON"),
        ('{"loss": 1}\n', "line 1 is no devicesafe event"),
        ('{"format": 2, "kind": "move", "subject": "", "message": ""}', "format 2.*Upgrade"),
        ('{"kind": [], "subject": "", "message": ""}', "a kind from: fault"),
    ],
)
def test_bad_logs(tmp_path, capsys, content, words):
    if content is not None:
        (tmp_path / "log.jsonl").write_text(content)
    assert main(["report", "log.jsonl"]) == 2 and re.search(words, capsys.readouterr().err)


def test_the_log_is_not_overwritten_by_its_page(tmp_path):
    before = write(tmp_path / "log.jsonl", 0, UPCAST).read_text()
    assert main(["report", "log.jsonl", "--html", "log.jsonl"]) == 2
    assert (tmp_path / "log.jsonl").read_text() == before
