"""Retention and order are pure, so a state machine can try thousands of histories on them."""

import itertools

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from ckptsync.model import placing, retention
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Order
from ckptsync.run.auditing import with_damage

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


def test_a_suspect_takes_no_place_and_the_newest_stays_beside_the_good_ones():
    entries = [entry(1), entry(2), *(entry(step, "suspect") for step in (3, 4, 5))]
    assert kept(entries, keep=2) == {5: "last 2, if accepted", 2: "last 2", 1: "last 2"}


def test_a_suspect_wins_no_best_or_milestone_from_a_good_one():
    entries = [entry(10, loss=2.0), entry(11), entry(10, "suspect", 1, loss=0.1), entry(12, generation=1, loss=3.0)]
    plan = retention.plan(entries, Rules(keep_best=1, keep_every=10, metric="loss", mode="min"))
    assert all(decision.keep for decision in plan)


def test_the_newest_that_was_scanned_stays():
    entries = [
        entry(step, scanned=extent) for step, extent in enumerate(["all", "all", "some", "some", "none", "none"])
    ]
    assert kept(entries, keep=1) == {5: "last 1", 3: "newest partly scanned", 1: "newest scanned"}


@pytest.mark.parametrize(
    ("group_by", "survivors"), [(None, {2, 3, 4}), ("folder", {3, 4}), ("model", {2, 4}), ("none", {4})]
)
def test_the_rules_apply_to_each_group_by_itself(group_by, survivors):
    series = enumerate(["a/actor#", "a/actor#", "a/critic#", "b/critic#"], 1)
    entries = [entry(n, series=name, line=name, names_hash=name[2:]) for n, name in series]
    assert kept(entries, keep=1, group_by=group_by).keys() == survivors


class Run(RuleBasedStateMachine):
    """Saves of several runs, rollbacks, bad and ruined saves, verdicts, marks, purges and prunes, in any order."""

    def __init__(self):
        super().__init__()
        self.ledger, self.step, self.history = Ledger(), 0, []

    @rule(
        jump=st.integers(-6, 3),
        loss=st.none() | st.floats(0, 2),
        resumable=st.booleans(),
        group=st.sampled_from([("a#", "here")] * 4 + [("b#", "here"), ("a#", "there")]),
    )
    def save(self, jump, loss, resumable, group):
        self.step = max(0, self.step + jump)
        place = {"series": group[0], "sources": [group[1]], "counts": "steps"}
        new = entry(self.step, "pending", loss=loss, resumable=resumable, **place)
        [placed] = placing.place(self.ledger.checkpoints.values(), [new], placing.Claims())
        self.ledger = self.ledger.with_entries(placed)
        self.history.append(placed.folder)

    @precondition(lambda self: any(e.status == "pending" for e in self.ledger.listed()))
    @rule(
        data=st.data(),
        status=st.sampled_from(["verified", "intact", "suspect", "rejected"]),
        scanned=st.sampled_from(["all", "some", "none"]),
    )
    def judge(self, data, status, scanned):
        pending = data.draw(st.sampled_from([e for e in self.ledger.listed() if e.status == "pending"]))
        earlier = (e.order for e in self.ledger.listed() if e.good and e.order < pending.order)
        last_good = next(earlier, None) if status == "suspect" else None
        judged = pending.replace(status=status, scanned=scanned, last_good=last_good, damaged=False, checked_at=1)
        self.ledger = self.ledger.with_entries(judged)

    @precondition(lambda self: self.ledger.listed())
    @rule(data=st.data(), mark=st.sampled_from(["keep", "bad", None]))
    def mark(self, data, mark):
        self.ledger = self.ledger.with_entries(data.draw(st.sampled_from(self.ledger.listed())).replace(mark=mark))

    @precondition(lambda self: self.ledger.listed())
    @rule(data=st.data())
    def find_objects_purged(self, data):
        self.ledger = with_damage(self.ledger, {data.draw(st.sampled_from(self.ledger.listed())).folder: "purged"})

    @rule(keep=st.none() | st.integers(1, 3), every=st.none() | st.integers(2, 5), best=st.none() | st.integers(1, 2))
    def prune(self, keep, every, best):
        rules = Rules(keep=keep, keep_every=every, keep_best=best, metric="loss", mode="min")
        before = self.ledger.listed()
        plan = retention.plan(before, rules)
        self.ledger = self.ledger.with_entries(*(d.entry.replace(removed_at=1) for d in plan if not d.keep))
        after = self.ledger.listed()
        for line in {e.line for e in before}:
            ours, left = ([e for e in entries if e.line == line] for entries in (before, after))
            assert len({(e.series, e.sources) for e in ours}) == 1
            kin = (e for e in before if e.line != line and (e.series, e.sources) == (ours[0].series, ours[0].sources))
            has_ended = any(e.good and e.saved_at > ours[0].saved_at for e in kin)
            self.check_promises(ours, left, rules.replace(keep=1) if has_ended else rules)
        assert all(decision.reasons for decision in plan)
        assert all(decision.keep for decision in retention.plan(after, rules)), "a second prune would remove more"

    @staticmethod
    def check_promises(before, after, rules):
        good = [e for e in before if e.good]
        promised = [
            *[e for e in before if e.good or e.suspect][: rules.keep or 1],
            *good[:1],
            *[e for e in good if e.status == "verified"][:1],
            *[e for e in good if e.scanned == "all"][:1],
            *[e for e in good if e.scanned != "none"][:1],
            *[e for e in good if e.resumable][:1],
            *[e for e in before if e.mark == "keep"],
            *{e.step: e for e in reversed(good) if rules.keep_every and e.step % rules.keep_every == 0}.values(),
        ]
        assert all(e in after for e in promised)
        assert max((e.step for e in good), default=0) == max((e.step for e in after if e.good), default=0)
        losses, left = (
            sorted(e.metrics["loss"] for e in entries if e.good and e.metrics["loss"] is not None)
            for entries in (before, after)
        )
        assert left[: rules.keep_best or 0] == losses[: rules.keep_best or 0]

    @invariant()
    def the_order_is_the_order_of_saving(self):
        for line in {e.line for e in self.ledger.listed()}:
            listed = [e.folder for e in self.ledger.listed() if e.line == line]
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
