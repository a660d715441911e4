import json

import pytest

from tests.helpers import ROOT, python


@pytest.mark.once
@pytest.mark.parametrize("strategy", ["ddp", "ddp_spawn"])
def test_two_ranks_sync_the_right_value_and_each_has_its_log(tmp_path, strategy):
    done = python("-m", "tests.distributed", strategy, env={"PYTHONPATH": str(ROOT), "MASTER_ADDR": "127.0.0.1"})
    assert "value 2.5\n" in done.stdout and done.stderr.count("devicesafe summary") == 1
    for rank, name in enumerate(["log.jsonl", "log.rank1.jsonl"]):
        events = [json.loads(line) for line in (tmp_path / name).read_text().splitlines()]
        assert {event["rank"] for event in events} == {rank} and {event["kind"] for event in events} <= {
            "upcast",
            "unchecked",
        }
