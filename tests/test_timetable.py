"""The real timetable of audits, on many ranks whose clock is made up."""

import pytest

from benchmarks.ranks import modelled

pytestmark = pytest.mark.once


@pytest.mark.parametrize("lengths", [range(512, 513), range(32, 513)])
@pytest.mark.parametrize("count", [1, 2, 64])
def test_the_cost_does_not_grow_with_the_ranks_and_checks_go_on(count, lengths):
    ratio, ranks = modelled(count, 2000, lengths)
    early = modelled(count, 200, lengths)[1]
    assert ratio < 1.03 and all(min(rank.longest) > 0 for rank in ranks)
    assert sum(rank.checks for rank in ranks) > sum(rank.checks for rank in early)
    assert max(min(rank.longest) for rank in ranks) > 512 / 1.25
