"""Events are the difference between two ledgers."""

import pytest

from ckptsync.model.ledger import Ledger
from ckptsync.run import events
from unit.engine.world import stored


def news(before, after, ours=("hub-c1", "hub-c2")):
    found = events.between("me/run", Ledger().with_entries(*before), Ledger().with_entries(*after), dict.fromkeys(ours))
    return [f"{type(event).__name__} {event.entry.step}" for event in found]


@pytest.mark.parametrize(
    ("before", "after", "expected"),
    [
        ([], [stored(1, "pending")], ["Published 1"]),
        ([], [stored(1)], ["Published 1", "Judged 1"]),
        ([stored(1), stored(2, "pending")], [stored(1, removed_at=5), stored(2)], ["Removed 1", "Judged 2"]),
        ([stored(1, "pending")], [stored(1, "rejected", removed_at=5)], ["Removed 1", "Judged 1"]),
        ([stored(1)], [stored(1, mark="keep")], []),
        ([stored(1, removed_at=5)], [stored(1, removed_at=5)], []),
    ],
)
def test_what_a_change_means(before, after, expected):
    assert news(before, after) == expected


def test_another_writers_changes_are_left_to_it():
    assert news([stored(1, "pending")], [stored(1, "rejected"), stored(2)], ours=()) == []
