"""Retries, pauses and chores, with the clock as an argument."""

import math

import pytest

from ckptsync.engine.jobs import Attempts, Check, Lane, Maintenance, MaintenanceDue, Outcome, Upload
from ckptsync.errors import BadCheckpoint, QuotaFull, Unreachable

from .world import stored

UPLOAD, CHECK = Upload("c1", stored(1)), Check("c1", stored(1))
DOWN = Unreachable("down")


def history(count, job, outcome, error, backoff=300):
    attempts = Attempts()
    return [attempts := attempts.after(job, outcome, error, 1000, backoff) for _ in range(count)]


def test_a_failing_lane_pauses_ever_longer_up_to_the_backoff():
    pauses = [a.failures[Lane.UPLOAD].until - 1000 for a in history(6, UPLOAD, Outcome.FAILED, DOWN, backoff=10)]
    assert pauses == [1, 2, 4, 8, 10, 10]


def test_a_pause_that_the_hub_asks_for_is_kept():
    [attempts] = history(1, UPLOAD, Outcome.FAILED, Unreachable("too many commits", retry_after=3600))
    assert attempts.failures[Lane.UPLOAD].until == 4600


def test_a_stuck_checkpoint_waits_ever_longer_and_pauses_no_lane():
    tries = history(8, CHECK, Outcome.STUCK, problem := BadCheckpoint("torn"))
    assert [a.retries["c1"].retry_at - 1000 for a in tries] == [60, 120, 240, 480, 960, 1920, 3600, 3600]
    assert (tries[-1].retries["c1"].problem, tries[-1].failures) == (problem, {})


@pytest.mark.parametrize("backoff", [0, math.inf])
def test_at_the_end_a_job_gets_one_more_try_or_none(backoff):
    attempts = (
        Attempts().after(UPLOAD, Outcome.FAILED, DOWN, 0, backoff).after(CHECK, Outcome.FINISHED, None, 0, backoff)
    )
    assert (attempts.failures[Lane.UPLOAD].until, attempts.retries["c1"].retry_at) == (backoff, backoff)
    assert (attempts.due_at_once().failures[Lane.UPLOAD].until, attempts.due_at_once().retries["c1"].retry_at) == (0, 0)


@pytest.mark.parametrize(
    ("job", "outcome", "still_failing"),
    [
        (Maintenance.REFRESH, Outcome.FINISHED, {Lane.UPLOAD, Lane.CHECK}),
        (UPLOAD, Outcome.CANCELLED, {Lane.UPLOAD, Lane.CHECK}),
        (UPLOAD, Outcome.REMEDIED, {Lane.UPLOAD, Lane.CHECK}),
        (UPLOAD, Outcome.PROGRESSED, {Lane.CHECK}),
        (CHECK, Outcome.FINISHED, {Lane.UPLOAD}),
        (Maintenance.TIDY, Outcome.FINISHED, set()),
    ],
)
def test_only_work_that_got_through_counts_as_a_recovery(job, outcome, still_failing):
    failing = Attempts().after(UPLOAD, Outcome.FAILED, DOWN, 0, 1).after(CHECK, Outcome.FAILED, DOWN, 0, 1)
    assert failing.after(job, outcome, None, 5, 1).failures.keys() == still_failing


@pytest.mark.parametrize(("outcome", "remembered"), [(Outcome.PROGRESSED, False), (Outcome.HALFWAY, True)])
def test_a_full_quota_is_tried_again_at_once_and_forgotten_when_the_checkpoint_is_stored(outcome, remembered):
    [attempts] = history(1, UPLOAD, Outcome.REMEDIED, QuotaFull("full"), backoff=math.inf)
    assert (attempts.retries["c1"].met_full_quota, attempts.retries["c1"].retry_at, attempts.failures) == (
        True,
        1000,
        {},
    )
    assert ("c1" in attempts.after(UPLOAD, outcome, None, 1001, math.inf).retries) == remembered


def ended(chores, job, outcome=Outcome.FINISHED, *, needs_tidy=False, awaits=False):
    return chores.after(job, outcome, 1000, 4, needs_tidy=needs_tidy, awaits_other_nodes=awaits)


def test_a_failure_or_a_leftover_calls_for_one_tidy_and_no_more():
    for due in (ended(MaintenanceDue(), CHECK, Outcome.FAILED), ended(MaintenanceDue(), CHECK, needs_tidy=True)):
        tidied = ended(due, Maintenance.TIDY, needs_tidy=True)
        assert (due.tidy_at, tidied.tidy_at) == (0, math.inf)
        assert ended(tidied, Maintenance.DELETE_LOCAL, needs_tidy=True).tidy_at == math.inf


def test_a_node_asks_about_the_others_ever_more_seldom():
    chores, times = MaintenanceDue(), []
    for job in (CHECK, Maintenance.TIDY, Maintenance.TIDY, Maintenance.TIDY, CHECK):
        times.append((chores := ended(chores, job, awaits=True)).tidy_at - 1000)
    assert times == [1, 2, 4, 4, 1]
