"""What a run's state says about its newest checkpoint."""

import pytest

from ckptsync.engine.lifecycle import State
from ckptsync.engine.plan import plan
from ckptsync.engine.run_state import RunState

from .world import local, situation, stored


def run_state(*arguments, require="intact", **fields):
    return RunState(state := situation(*arguments, **fields), plan(state), lines={"c#@1"}, require=require)


@pytest.mark.parametrize(
    ("newest", "on_hub", "require", "code", "words"),
    [
        (local(2), [], "intact", 5, "c2 is not stored"),
        (local(2, State.INCOMPLETE), [], "intact", 4, "c2 is not complete"),
        (local(2), [stored(2, "pending")], "intact", 4, "c2 is pending"),
        (local(2), [stored(2, "rejected", removed_at=9)], "intact", 4, "c2 is rejected"),
        (local(2), [stored(2, mark="bad")], "intact", 4, "c2 is marked bad"),
        (local(2), [stored(2)], "verified", 4, "intact but not verified"),
    ],
)
def test_why_the_newest_is_not_safe(newest, on_hub, require, code, words):
    error = run_state([local(1), newest], [stored(1), *on_hub], require=require).shortfall("me/run")
    assert (error.exit_code, words in str(error)) == (code, True)


@pytest.mark.parametrize("folder", ["a", "z"])
def test_another_writers_unchecked_copy_of_a_good_save_is_no_shortfall(folder):
    copy = stored(2, "pending").replace(folder=folder)
    assert run_state([local(2)], [stored(2), copy]).shortfall("me/run") is None
    assert run_state([local(2)], [stored(2).replace(folder="0"), copy.replace(digest="f" * 64)]).shortfall("me/run")


def test_an_older_ones_trouble_and_a_save_that_came_during_a_push_are_no_shortfall():
    assert run_state([local(1, State.INCOMPLETE), local(2)], [stored(2)]).shortfall("me/run") is None
    pushed = run_state([local(1), local(2), local(3, State.SETTLING)], [stored(1)], scope=frozenset({"c1"}))
    assert (pushed.shortfall("me/run"), sorted(row.name for row in pushed.waiting())) == (None, ["c2", "c3"])


def test_all_that_the_rules_want_and_the_hub_lacks_is_named():
    on_disk = [local(1, loss=0), local(2), local(3), local(4), local(5, State.SETTLING)]
    assert run_state(on_disk, [stored(4, "pending")], rules={"keep": 2, "keep_best": 1}).not_sent() == [
        "c5",
        "c3",
        "c1",
    ]
