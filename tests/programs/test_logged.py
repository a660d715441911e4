"""A share of the programs that log rightly or wrongly. `python -m tests.programs.logged` runs all of them."""

import collections

import pytest

from tests.programs import logged


@pytest.mark.filterwarnings("ignore")
def test_mistakes_are_told_and_sound_programs_are_not(request):
    first = {"composer": 100, "old": 200, "latest": 300}.get(request.config.getoption("--stack"), 0)
    programs = [each for each in map(logged.generate, range(first, first + 50)) if each.can_run_here]
    outcomes = {program: logged.judge(program) for program in programs}
    assert {program: outcome for program, outcome in outcomes.items() if outcome.startswith("BROKEN")} == {}
    counts = collections.Counter(outcomes.values())
    assert counts["sound, and quiet"] >= 5
    assert counts["off by over 1%, and told"] >= 5
