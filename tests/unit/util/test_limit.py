"""The limit that the runs of a daemon share."""

import contextlib
import threading

import pytest
from support import until

from ckptsync.errors import Cancelled
from ckptsync.util.limit import Limit
from ckptsync.util.threads import in_background


def enters_at_once(limit, cost):
    impatient = threading.Event()
    impatient.set()
    with contextlib.suppress(Cancelled), limit.turn(impatient, cost):
        return True
    return False


@pytest.mark.parametrize(("cost", "enters"), [(4, True), (5, False)])
def test_work_enters_while_it_fits(cost, enters):
    with (limit := Limit(10)).turn(threading.Event(), 6):
        assert enters_at_once(limit, cost) == enters
    assert not limit.is_in_use()


def test_work_that_is_larger_than_the_limit_runs_alone():
    with (limit := Limit(10)).turn(threading.Event(), 50):
        assert not enters_at_once(limit, 1)


def test_small_work_passes_large_work_only_if_that_is_not_delayed():
    limit = Limit(10)

    def large():
        with limit.turn(threading.Event(), 8):
            return "done"

    with limit.turn(threading.Event(), 5):
        waiting = in_background(large)
        until(limit.has_queue)
        assert (enters_at_once(limit, 2), enters_at_once(limit, 3)) == (True, False)
    assert waiting.result(10) == "done"
