"""Retention and order are pure, so a state machine can try thousands of histories on them."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ckptsync.model import order, retention
from ckptsync.model.ledger import Entry, Ledger, Rules
from ckptsync.model.manifest import Order

_clock = itertools.count(1)


def entry(step, status="intact", generation=0, loss=1.0, **fields):
    now = next(_clock)
    facts = {"name": f"c{step}", "folder": f"c{step}-{now}", "digest": "0" * 64, "bytes": 1, "files": 1}
    facts |= {"saved_at": now, "found_at": now + 0.5, "order": Order(generation, step or 0, now)}
    return Entry(**facts | fields, step=step, status=status, metrics={"loss": loss})


def kept(entries, **rules):
    plan = retention.plan(entries, Rules(metric="loss", **{"mode": "min"} | rules))
    return {decision.entry.step: ", ".join(decision.reasons) for decision in plan if decision.keep}


def test_with_no_rule_everything_is_kept():
    assert kept([entry(1), entry(2, "rejected"), entry(3)]).keys() == {1, 2, 3}


def test_what_is_always_kept():
    entries = [
        entry(5000),
        entry(1, "verified", 1),
        entry(2, generation=1, resumable=True),
        entry(3, generation=1),
        entry(100, "rejected", 1),
        entry(101, generation=1),
        entry(102, "rejected", 1),
        entry(103, "rejected", 1),
        entry(104, "pending", 1),
    ]
    assert kept(entries, keep=1, keep_steps=(100,)) == {
        104: "last 1, if found good",
        103: "newest rejected",
        101: "last 1",
        100: "rejected milestone",
        2: "newest to resume from",
        1: "newest verified",
        5000: "highest step",
    }


def test_a_pending_one_that_no_rule_would_keep_goes():
    assert kept([entry(1, "pending"), entry(2)], keep=1).keys() == {2}


@pytest.mark.parametrize(("mode", "winner"), [("min", 2), ("max", 3)])
def test_nan_never_wins_best(mode, winner):
    entries = [entry(1, loss=None), entry(2, loss=-1.0), entry(3, loss=0.0), entry(4, loss=None)]
    assert kept(entries, keep_best=1, mode=mode).keys() == {winner, 4}


def test_a_milestone_is_the_latest_good_checkpoint_of_its_step():
    entries = [entry(10), entry(10, generation=1), entry(11, generation=1)]
    assert [d.keep for d in retention.plan(entries, Rules(keep_every=10))] == [True, True, False]


@pytest.mark.parametrize(
    ("mode", "best", "value", "rejected"),
    [
        ("min", 1, 1.04, False),
        ("min", 1, 1.06, True),
        ("max", 0.9, 0.87, False),
        ("max", 0.9, 0.8, True),
        ("min", -2, -1.95, False),
        ("min", -2, -1.5, True),
        ("min", 1, None, True),
    ],
)
def test_the_guard(mode, best, value, rejected):
    others = [entry(1, loss=best), entry(2, "rejected", loss=-9.0), entry(9, loss=-9.0)]
    assert (
        bool(retention.diverged(entry(3, loss=value), others, Rules(metric="loss", mode=mode, guard=1.05))) == rejected
    )


class Run(RuleBasedStateMachine):
    """Saves, rollbacks, bad saves, verdicts, marks and prunes, in any order."""

    def __init__(self):
        super().__init__()
        self.ledger, self.step, self.history = Ledger(), 0, []
        self.last_good = None

    @rule(jump=st.integers(-6, 3), loss=st.none() | st.floats(0, 2), resumable=st.booleans())
    def save(self, jump, loss, resumable):
        self.step = max(0, self.step + jump)
        new = entry(self.step, "pending", loss=loss, resumable=resumable)
        [placed] = order.place(self.ledger.checkpoints.values(), [new])
        self.ledger = self.ledger.with_entries(placed)
        self.history.append(placed.folder)

    @precondition(lambda self: any(e.status == "pending" for e in self.ledger.listed()))
    @rule(data=st.data(), status=st.sampled_from(["verified", "intact", "rejected"]))
    def judge(self, data, status):
        pending = data.draw(st.sampled_from([e for e in self.ledger.listed() if e.status == "pending"]))
        self.ledger = self.ledger.with_entries(pending.replace(status=status))

    @precondition(lambda self: self.ledger.listed())
    @rule(data=st.data(), mark=st.sampled_from(["keep", "bad", None]))
    def mark(self, data, mark):
        self.ledger = self.ledger.with_entries(data.draw(st.sampled_from(self.ledger.listed())).replace(mark=mark))

    @rule(keep=st.none() | st.integers(1, 3), every=st.none() | st.integers(2, 5), best=st.none() | st.integers(1, 2))
    def prune(self, keep, every, best):
        rules = Rules(keep=keep, keep_every=every, keep_best=best, metric="loss", mode="min")
        before = self.ledger.listed()
        plan = retention.plan(before, rules)
        self.ledger = self.ledger.with_entries(*(d.entry.replace(removed_at=1) for d in plan if not d.keep))
        after = self.ledger.listed()
        good = [e for e in before if e.good]
        losses = sorted(e.metrics["loss"] for e in good if e.metrics["loss"] is not None)
        promised = [
            *good[: keep or 1],
            *[e for e in good if e.status == "verified"][:1],
            *[e for e in good if e.resumable][:1],
            *[e for e in before if e.mark == "keep"],
            *{e.step: e for e in reversed(good) if every and e.step % every == 0}.values(),
        ]
        assert all(e in after for e in promised)
        assert max((e.step for e in good), default=0) == max((e.step for e in after if e.good), default=0)
        left = sorted(e.metrics["loss"] for e in after if e.good and e.metrics["loss"] is not None)
        assert left[: best or 0] == losses[: best or 0]
        assert all(decision.reasons for decision in plan)
        assert all(decision.keep for decision in retention.plan(after, rules)), "a second prune would remove more"

    @invariant()
    def the_order_is_the_order_of_saving(self):
        listed = [e.folder for e in self.ledger.listed()]
        assert listed == [folder for folder in reversed(self.history) if folder in listed]

    @invariant()
    def the_ledger_survives_storing_and_merging(self):
        stored = Ledger.decode(self.ledger.encode(), "run.json")
        assert stored.merged(self.ledger).listed() == self.ledger.listed()


TestRun = Run.TestCase
TestRun.settings = settings(max_examples=60, stateful_step_count=40, derandomize=True, deadline=None, database=None)


def test_two_writers_snapshots_merge_to_both_their_changes():
    first, second = entry(1), entry(2, "pending")
    base = Ledger().with_entries(first, second)
    one = base.with_entries(first.replace(removed_at=5), second.replace(status="verified", checked_at=6))
    other = base.with_entries(second.replace(mark="keep", marked_at=7), entry(3))
    for merged in (one.merged(other), other.merged(one)):
        assert [(e.step, e.status, e.mark) for e in merged.listed()] == [(3, "intact", None), (2, "verified", "keep")]


def test_a_backlog_after_a_rollback_stays_on_the_new_line():
    known = entry(5000)
    backlog = [entry(step, found_at=10**6) for step in (200, 5100)]
    assert [save.order[:2] for save in order.place([known], backlog)] == [(1, 200), (1, 5100)]
