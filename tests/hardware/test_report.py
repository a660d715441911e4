"""The file that `scripts/hardware` writes holds nothing personal, and a part that hangs is stopped."""

import getpass
import os
import platform
from pathlib import Path

import pytest

from tests.hardware.__main__ import parts, run, without_personal_details
from tests.support.helpers import ROOT

pytestmark = pytest.mark.once


def test_folders_and_names_are_taken_out(monkeypatch):
    monkeypatch.setattr(getpass, "getuser", lambda: "someone")
    monkeypatch.setattr(platform, "node", lambda: "Their-Laptop.local")
    text = f"{ROOT}/tests/a.py {Path.home()}/b pytest-of-someone their-laptop"
    assert without_personal_details(text) == "<clone>/tests/a.py <home>/b pytest-of-<user> <host>"


def test_a_part_that_hangs_is_stopped_and_keeps_its_output():
    assert run(["-c", "import time; print('so far'); time.sleep(60)"], 2, os.environ) == (None, "so far\n")


def test_the_limits_add_up_to_under_ten_minutes():
    assert sum(seconds for seconds, _ in parts("cuda", "journal").values()) + 15 < 600
