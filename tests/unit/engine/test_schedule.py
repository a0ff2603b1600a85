"""Which jobs start and stop, with the clock as an argument."""

import math

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsync.engine.jobs import Check, Lane, Maintenance, Outcome, RetryState, Upload
from ckptsync.engine.lifecycle import Pin, State
from ckptsync.engine.plan import plan
from ckptsync.engine.schedule import Activity, schedule
from ckptsync.engine.situation import Phase

from .world import described, local, situation, stored

CHECKING_1 = {Lane.CHECK: Check("c1", stored(1, "pending"))}


def orders(state, now=100, **activity):
    return schedule(state, plan(state), Activity(**activity), now)


def starts(state, now=100, **activity):
    return described(orders(state, now, **activity).start)


def test_an_upload_starts_while_a_check_runs_and_both_lanes_start_at_once():
    pending = [stored(1, "pending")]
    assert starts(situation([local(1, State.CHECKING), local(2)], pending), running=CHECKING_1) == ["Upload 2"]
    assert starts(situation([local(1, State.PUBLISHED), local(2)], pending)) == ["Upload 2", "Check 1"]


def test_the_ledger_is_read_before_an_upload_and_never_while_nothing_is_wanted():
    assert starts(situation([local(1)]), ledger_is_fresh=False) == ["REFRESH"]
    idle = orders(situation([local(1)], [stored(1)]), ledger_is_fresh=False)
    assert (idle.start, idle.wake_at) == ([], math.inf)


def test_milestones_take_turns_with_the_newest_in_both_lanes():
    on_disk, rules = [local(step) for step in range(1, 6)], {"keep": 1, "keep_every": 2}
    pending = [stored(step, "pending") for step in range(1, 6)]
    for on_hub, lane, kind in (([], Lane.UPLOAD, "Upload"), (pending, Lane.CHECK, "Check")):
        turns = [starts(situation(on_disk, on_hub, rules=rules), started={lane: count}) for count in (0, 1, 2)]
        assert turns == [[f"{kind} 5"], [f"{kind} 2"], [f"{kind} 5"]]


def test_a_job_waits_for_its_retry_time_and_the_others_go_on():
    stuck = situation([local(1), local(2)], retries={"c2": RetryState("c2", Outcome.STUCK, retry_at=130)})
    assert (starts(stuck, now=129), orders(stuck, now=129).wake_at) == (["Upload 1"], 130)
    assert starts(stuck, now=130) == ["Upload 2"]


def test_a_check_that_keeps_failing_goes_behind_the_others():
    on_hub, retries = [stored(1, "pending"), stored(2, "pending")], {"c2": RetryState("c2", Outcome.FAILED)}
    assert starts(situation([local(1), local(2)], on_hub, retries=retries)) == ["Check 1"]


@pytest.mark.parametrize(("paused", "job"), [(Lane.CHECK, "Upload 2"), (Lane.UPLOAD, "Check 1")])
def test_a_lane_that_pauses_holds_up_only_itself(paused, job):
    state = situation([local(1), local(2)], [stored(1, "pending")])
    assert (starts(state, paused_until={paused: 101}), orders(state, paused_until={paused: 101}).wake_at) == (
        [job],
        101,
    )


def test_it_wakes_when_a_quiet_time_ends():
    assert orders(situation([local(1, State.SETTLING, ready_at=105)])).wake_at == 105


def test_an_upload_waits_for_its_copy_except_in_the_grace_time():
    copying = [local(1, pin=Pin.COPYING)]
    assert (starts(situation(copying)), orders(situation(copying)).waits_for_a_copy) == ([], True)
    assert starts(situation(copying, phase=Phase.GRACE)) == ["Upload 1"]


@pytest.mark.parametrize("phase", [Phase.WATCHING, Phase.GRACE])
def test_at_a_full_quota_an_upload_waits_for_the_verdict_that_makes_room(phase):
    fields = {"retries": {"c2": RetryState("c2", Outcome.REMEDIED, met_full_quota=True)}, "phase": phase}
    state = situation([local(1, State.CHECKING), local(2)], [stored(1, "pending")], **fields)
    assert (starts(state, running=CHECKING_1), orders(state, running=CHECKING_1).cancel) == ([], [])
    assert starts(situation([local(2)], [stored(1)], **fields)) == ["Upload 2"]


def test_tidying_waits_until_nothing_else_is_left():
    assert starts(situation([local(1)]), tidy_at=0) == ["Upload 1"]
    assert starts(situation([local(1, State.CHECKING)], [stored(1, "pending")]), running=CHECKING_1, tidy_at=0) == []
    assert starts(situation([]), tidy_at=0) == [Maintenance.TIDY.name]


def test_a_dry_run_only_compares():
    on_disk, on_hub = [local(1), local(2), local(3)], [stored(1, stat_hashes=("elsewhere",)), stored(2, "pending")]
    assert starts(situation(on_disk, on_hub, phase=Phase.DRY_RUN), tidy_at=0) == ["Compare 1"]


def test_a_check_that_became_needless_while_it_waited_is_called_off():
    state = situation([local(1, State.PUBLISHED)], [stored(1, "pending"), stored(2)], rules={"keep": 1})
    assert orders(state).cancel == ["c1"]


def test_in_the_grace_time_nothing_is_checked_while_there_is_something_to_send():
    pending = [stored(2, "pending")]
    assert starts(situation([local(1), local(2, State.PUBLISHED)], pending, phase=Phase.GRACE)) == ["Upload 1"]
    sending = situation([local(1, State.UPLOADING), local(2, State.PUBLISHED)], pending, phase=Phase.GRACE)
    running = {Lane.UPLOAD: plan(sending).uploads[0]}
    assert (starts(sending, running=running), orders(sending, running=running).hurry) == ([], ["c1", "c2"])
    assert starts(situation([local(2, State.PUBLISHED)], pending, phase=Phase.GRACE)) == ["Check 2"]


@pytest.mark.parametrize(("phase", "cancelled"), [(Phase.GRACE, ["c1"]), (Phase.FINISHING, []), (Phase.WATCHING, [])])
def test_only_in_the_grace_time_does_a_running_job_give_way_to_a_newer_save(phase, cancelled):
    checking = situation([local(1, State.CHECKING), local(2)], [stored(1, "pending")], phase=phase)
    assert orders(checking, running=CHECKING_1).cancel == cancelled
    uploading = situation([local(1, State.UPLOADING), local(2)], phase=phase)
    assert orders(uploading, running={Lane.UPLOAD: Upload("c1", plan(uploading).unsent[1])}).cancel == cancelled


def test_in_the_grace_time_a_part_gets_the_scan_that_it_needs_to_be_stored():
    state = situation([local(1), local(2, State.UPLOADED)], phase=Phase.GRACE)
    assert (starts(state), orders(state).hurry) == (["Upload 1", "Check 2"], ["c2"])


@settings(max_examples=100, derandomize=True, deadline=None)
@given(
    losses=st.lists(st.integers(0, 9), min_size=2, max_size=6),
    rules=st.fixed_dictionaries(
        {"keep": st.integers(1, 4)}, optional={"keep_best": st.just(1), "keep_every": st.just(2)}
    ),
)
def test_in_the_grace_time_an_upload_that_was_started_is_not_stopped_unless_something_changes(losses, rules):
    on_disk, on_hub = {step: local(step, loss=loss) for step, loss in enumerate(losses, 1)}, []

    def now():
        return situation(on_disk.values(), on_hub, rules=rules, phase=Phase.GRACE)

    while uploads := [job for job in orders(now()).start if isinstance(job, Upload)]:
        step = uploads[0].entry.step
        on_disk[step] = local(step, State.UPLOADING, loss=losses[step - 1])
        assert orders(now(), running={Lane.UPLOAD: uploads[0]}).cancel == []
        on_disk[step] = local(step, State.PUBLISHED, loss=losses[step - 1])
        on_hub.append(stored(step, "pending", loss=losses[step - 1]))
    assert on_hub and plan(now()).uploads == []


def test_at_the_end_no_tidy_goes_ahead_of_a_save_in_its_quiet_time():
    settling = [local(1, State.SETTLING, ready_at=101)]
    assert starts(situation(settling, phase=Phase.GRACE), tidy_at=0) == []
    assert starts(situation(settling), tidy_at=0) == ["TIDY"]
