"""The ramp on simulated links."""

import pytest

from ckptsync.store.mover.ramp import Ramp


def used(link, connection, seconds=300):
    """The number of connections in each tenth of a second."""
    ramp, carried, counts = Ramp(most=27), 0, []
    for tick in range(10 * seconds):
        carried += min(link, ramp.connections * connection) / 10
        ramp.observe(int(carried), tick / 10)
        counts.append(ramp.connections)
    return counts


@pytest.mark.parametrize("link", [10e6, 125e6])
def test_one_connection_that_fills_the_link_gets_only_a_short_trial_of_more(link):
    counts = used(link, link)
    assert max(counts) == 3 and counts.count(1) > 0.9 * len(counts)


def test_a_long_path_is_filled_within_two_seconds_and_stays_so():
    counts = used(link=500e6, connection=20e6)
    assert counts[20] == 27 and sum(count < 25 for count in counts) < 0.02 * len(counts)
