"""A record equals its stored copy, so no decision can depend on whether it has been through storage."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import ValidationError

from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.model.part import Part
from ckptsync.multinode import parts

TIMES = st.floats(1.7e9, 1.7e9 + 100)


def test_a_misspelled_field_or_a_wrong_value_is_refused():
    with pytest.raises(TypeError, match="no field 'kepe'"):
        Rules().replace(kepe=2)
    with pytest.raises(ValidationError):
        Rules().replace(mode="lowest")


def test_a_key_from_a_later_version_is_carried_along():
    ledger = Ledger.decode(b'{"format": 1, "novelty": [1], "owed": {"a": 1}}', "run.json").replace(labels={"a": "b"})
    assert ledger.as_json().items() >= {"novelty": [1], "owed": {"a": 1}}.items()


@st.composite
def ledgers(draw):
    def save():
        return {"name": "step-1", "bytes": 1, "files": 1, "saved_at": draw(TIMES), "found_at": draw(TIMES)}

    def part(node):
        times = {key: draw(TIMES) for key in ("stored_at", "began_at", "ended_at", "seen_at")}
        return Part(**save(), **times, id=f"p{node}", node=node, nodes=2, stat_hash=f"h{node}", backlog=["step-0"])

    entry = Entry(**save(), folder="a", digest="0" * 64, metrics={"loss": draw(st.floats(-9, 9))})
    return (
        Ledger(rules=Rules(keep_steps=[1]), segments={"s": Segment(began_at=draw(TIMES))})
        .with_entries(entry.replace(checked_at=draw(TIMES), order=[0, 1, 2], stat_hashes=["h"]))
        .replace(parts={f"p{node}": part(node) for node in (0, 1)}, closed_parts={"old": draw(TIMES)})
    )


@settings(max_examples=50, derandomize=True, deadline=None)
@given(ledgers())
def test_a_ledger_and_all_that_follows_from_it_is_the_same_after_storage(ledger):
    restored = Ledger.decode(ledger.encode(), "run.json")
    assert restored == ledger
    for finished in parts.complete_saves(ledger):
        assert parts.abandoned(restored, finished, refused=()) == []
