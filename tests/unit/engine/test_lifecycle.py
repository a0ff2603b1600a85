"""What the table of transitions guarantees."""

import pytest

from ckptsync.engine.lifecycle import TRANSITIONS, State, Trigger

from .world import local


def reachable_from(state):
    seen = {state}
    while new := {after for before in seen for after in TRANSITIONS[before].values()} - seen:
        seen |= new
    return seen


def test_every_state_can_be_reached_and_can_come_to_an_end():
    assert reachable_from(State.FOUND) == set(State)
    assert all({State.DONE, State.GONE} & reachable_from(state) for state in State)


@pytest.mark.parametrize("state", [State.COMPARING, State.UPLOADING, State.UPLOADED, State.PUBLISHED, State.CHECKING])
@pytest.mark.parametrize("ending", [Trigger.FILES_LOST, Trigger.NOTHING_LEFT_TO_DO])
def test_a_checkpoint_cannot_lose_its_record_or_its_pin_under_a_job(state, ending):
    with pytest.raises(RuntimeError, match="cannot happen"):
        local(1, state).after(ending)
    assert local(1, state).after(Trigger.JOB_ENDED).after(ending).state in (State.DONE, State.GONE)


def test_no_job_starts_before_the_quiet_time_is_over():
    starts = {Trigger.COMPARISON_STARTED, Trigger.UPLOAD_STARTED, Trigger.CHECK_STARTED}
    assert [
        state for state in (State.FOUND, State.INCOMPLETE, State.SETTLING) if starts & set(TRANSITIONS[state])
    ] == []
