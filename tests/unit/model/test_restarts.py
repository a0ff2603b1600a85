"""The count of tries, and when a run has stalled."""

import pytest

from ckptsync.model.restarts import Point, Tries, longest_silence


def at(step, second=0):
    return Point(step, f"2026-01-01T00:00:{second:02d}.000000Z")


def test_only_a_checkpoint_beyond_all_earlier_ones_is_progress():
    tries = Tries().with_newest_good(at(200)).after_a_rollback(at(200)).after_a_rollback(at(100))
    assert [tries.with_newest_good(point).used for point in (None, at(100), at(200, 59), at(300))] == [2, 2, 2, 0]
    assert tries.with_newest_good(at(300)).rolled_back_to is None


def test_without_steps_a_save_that_is_made_again_is_no_progress():
    tries = Tries().with_newest_good(at(None, 20)).after_a_rollback(at(None, 20))
    assert tries.with_newest_good(at(None, 30)).used == 0
    assert tries.after_a_rollback(at(None, 10)).with_newest_good(at(None, 30)).used == 2


def test_the_pause_grows_to_two_minutes():
    assert [Tries(used).pause for used in range(5)] == [2, 8, 32, 120, 120]


@pytest.mark.parametrize(
    ("times", "expected"),
    [([], None), ([5], None), ([5, 5.1, 5.2], None), ([0, 1, 2], 30), ([0, 600, 1200, 90_000, 90_600], 2400)],
)
def test_the_longest_silence_follows_the_usual_interval(times, expected):
    assert longest_silence(times) == expected


def test_saves_that_each_crash_makes_are_progress_only_a_few_times():
    tries, used = Tries(), []
    for second in range(6):
        tries = tries.with_newest_good(at(None, second), is_from_the_end=True).after_a_restart()
        used.append(tries.used)
    assert used == [1, 1, 1, 2, 3, 4]
