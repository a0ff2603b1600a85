"""What is uploaded, checked and pinned."""

import dataclasses

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ckptsync.engine.jobs import Outcome, RetryState
from ckptsync.engine.lifecycle import State
from ckptsync.engine.pins import Method
from ckptsync.engine.plan import plan
from ckptsync.engine.situation import Phase
from ckptsync.hooks.delete_local import deletable
from ckptsync.model import retention

from .world import described, local, situation, steps, stored

BACKLOG = [local(step, loss=abs(step - 4)) for step in range(1, 11)]


@pytest.mark.parametrize(
    ("rules", "sent"),
    [
        ({}, [10, 9, 8, 7, 6, 5, 4, 3, 2, 1]),
        ({"keep": 2}, [10, 9]),
        ({"keep": 1, "keep_every": 3}, [10, 9, 6, 3]),
        ({"keep": 1, "keep_best": 1}, [10, 4]),
        ({"keep_steps": (2,)}, [10, 2]),
    ],
)
def test_a_backlog_sends_what_the_rules_would_keep_newest_first(rules, sent):
    assert steps(plan(situation(BACKLOG, rules=rules)).uploads) == sent


def test_a_pending_checkpoint_is_taken_to_be_good_and_a_rejected_one_is_not():
    assert described(plan(situation(BACKLOG, [stored(10, "pending")], rules={"keep": 1})).jobs) == ["Check 10"]
    assert described(plan(situation(BACKLOG, [stored(10, "rejected")], rules={"keep": 1})).jobs) == ["Upload 9"]


@pytest.mark.parametrize("on_hub", [[], [stored(10, "pending")]])
def test_an_older_one_is_sent_in_place_of_one_that_is_stuck(on_hub):
    retries = {"c10": RetryState("c10", Outcome.STUCK)}
    assert 9 in steps(plan(situation(BACKLOG, on_hub, rules={"keep": 1}, retries=retries)).uploads)


def test_an_older_one_follows_a_newest_that_cannot_be_resumed_from():
    assert steps(plan(situation(BACKLOG, [stored(10, resumable=False)], rules={"keep": 1})).uploads) == [9]


def test_what_was_removed_is_sent_again_only_when_the_rules_want_it():
    on_hub = [stored(10), stored(9, removed_at=20), stored(8, "rejected", removed_at=20)]
    assert plan(situation(BACKLOG[7:], on_hub, rules={"keep": 1})).jobs == []
    assert steps(plan(situation(BACKLOG[7:], on_hub, rules={"keep": 3})).uploads) == [9]


def test_in_the_grace_time_the_best_goes_before_the_second_newest():
    in_grace = situation(BACKLOG, rules={"keep": 3, "keep_best": 1}, phase=Phase.GRACE)
    assert steps(plan(in_grace).uploads) == [10, 4, 9, 8]


def test_a_push_leaves_out_what_was_saved_after_it_began():
    assert steps(plan(situation(BACKLOG, rules={"keep": 1}, scope=frozenset({"c1", "c2"}))).uploads) == [2]


def test_files_that_look_like_a_stored_checkpoint_are_compared_once():
    copied = situation([local(1)], [stored(1, stat_hashes=("elsewhere",))])
    [job] = plan(copied).comparisons
    compared = copied.identities.with_compared("c1", job.lookalikes, {"c1"})
    assert described(plan(dataclasses.replace(copied, identities=compared)).jobs) == ["Upload 1"]


@pytest.mark.parametrize(
    ("on_disk", "entry", "fields", "jobs"),
    [
        ([], stored(1, "pending"), {}, ["CheckFromStore 1"]),
        ([local(1, State.SETTLING)], stored(1, "pending"), {}, []),
        ([local(1)], stored(1, "pending", mark="bad"), {}, []),
        ([local(1)], stored(1), {}, []),
        ([local(1)], stored(1, checked_with="other settings"), {}, ["Check 1"]),
        ([], stored(1, checked_with="other settings"), {}, []),
        ([local(1)], stored(1, "verified", checked_with="other settings"), {}, []),
        ([local(1)], stored(1).as_damaged("a file is gone"), {}, ["Check 1"]),
    ],
)
def test_which_stored_checkpoints_are_checked(on_disk, entry, fields, jobs):
    assert described(plan(situation(on_disk, [entry], **fields)).jobs) == jobs


def test_a_pending_one_that_a_newer_good_one_displaces_is_not_checked():
    assert plan(situation([local(1)], [stored(1, "pending"), stored(2)], rules={"keep": 1})).jobs == []


def test_only_what_is_to_be_sent_is_worth_a_copy_and_a_few_spares_are_linked():
    pins = plan(situation([*BACKLOG, local(11, State.SETTLING)], rules={"keep": 1}, rotated=[1])).pins
    by_method = {method: [key for key in pins if pins[key] is method] for method in Method}
    assert by_method[Method.LINK_OR_COPY] == ["c11", "c10"]
    assert (len(by_method[Method.LINK]), by_method[Method.KEEP]) == (8, ["c1"])


def test_a_name_that_the_trainer_uses_again_is_copied_but_not_in_the_grace_time():
    saved_again = situation([local(1)], [stored(1, stat_hashes=("before",), sample_hash="other", bytes=1)])
    assert [*plan(saved_again).pins.values()] == [Method.COPY_OR_LINK]
    assert [*plan(dataclasses.replace(saved_again, phase=Phase.GRACE)).pins.values()] == [Method.LINK]


def test_a_full_spool_gives_up_spares_then_what_the_hub_has_and_milestones_last():
    on_disk, rules = [local(step) for step in range(1, 7)], {"keep": 3, "keep_steps": (1,)}
    assert plan(situation(on_disk, [stored(5, "pending")], rules=rules)).expendable == ["c2", "c3", "c5", "c4", "c1"]


def test_local_copies_may_go_only_if_they_are_good_or_replaced_on_the_hub_and_not_the_newest():
    on_hub = [stored(2, "rejected"), stored(3, "pending"), stored(4, removed_at=9), stored(5), stored(6)]
    on_hub += [stored(7, "suspect", removed_at=9), stored(8, "suspect"), stored(9, "suspect")]
    now = situation(BACKLOG[:9], on_hub, rules={"keep": 2})
    assert [
        (d.found.name, d.stand_ins[0].name) for d in deletable(now.snapshot, now.ledger, now.stored_as, ["c3"])
    ] == [
        ("c4", "c6"),
        ("c5", "c5"),
    ]


@settings(max_examples=60, derandomize=True, deadline=None)
@given(
    saves=st.lists(st.tuples(st.integers(0, 5), st.booleans(), st.booleans()), min_size=1, max_size=8),
    rules=st.fixed_dictionaries(
        {"keep": st.integers(1, 3)}, optional={"keep_best": st.just(1), "keep_every": st.just(3)}
    ),
    order=st.randoms(use_true_random=False),
)
def test_in_any_order_of_jobs_the_good_ones_that_end_up_stored_are_those_that_the_rules_want(saves, rules, order):
    """Each save has a loss, is healthy or not, and can be resumed from or not."""
    on_disk = [local(step, loss=loss) for step, (loss, _, _) in enumerate(saves, 1)]
    truth = {
        step: stored(step, "intact" if healthy else "rejected", loss=loss, resumable=resumable)
        for step, (loss, healthy, resumable) in enumerate(saves, 1)
    }
    on_hub = {}
    for _ in range(4 * len(saves)):
        if not (jobs := plan(now := situation(on_disk, on_hub.values(), rules=rules)).jobs):
            break
        step = order.choice(jobs).entry.step
        if step in on_hub and not on_hub[step].removed_at:
            on_hub[step] = truth[step]
            kept = retention.kept([entry for entry in on_hub.values() if not entry.removed_at], now.ledger.rules)
            on_hub = {s: e if e.folder in kept else e.replace(removed_at=99) for s, e in on_hub.items()}
        else:
            on_hub[step] = stored(step, "pending", loss=truth[step].metrics["loss"])
    assert not jobs
    wanted = retention.kept(truth.values(), now.ledger.rules)
    assert {e.folder for e in now.ledger.listed() if e.good} >= {e.folder for e in truth.values() if e.good} & wanted
