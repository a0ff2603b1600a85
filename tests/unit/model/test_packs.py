"""When new bases pay, and what a manifest may say about a base."""

import pytest

from ckptsync.model import packs
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Base, Payload


def run_of(*sizes):
    """A base, and checkpoints whose differences from it have these sizes."""
    fields = {"digest": "0" * 64, "bytes": 100, "files": 1, "saved_at": 0, "found_at": 0, "status": "intact"}
    return [
        Entry(name=f"c{n}", folder=f"c{n}", packed_bytes=size, bases={"c0": 66} if n else None, **fields)
        for n, size in enumerate((66, *sizes))
    ]


@pytest.mark.parametrize(
    ("sizes", "is_time"),
    [((), False), ((21,) * 50, False), ((21, 25, 27, 29), False), ((21, 25, 27, 29, 31, 33, 35), True), ((55,), False)],
)
def test_new_bases_come_once_differences_cost_more_than_the_average(sizes, is_time):
    entries = run_of(*sizes)
    assert packs.needs_new_bases(entries[-1], Ledger().with_entries(*entries)) == is_time


def test_a_base_counts_once_whether_its_checkpoint_is_listed_or_not():
    entries = run_of(21, 25)
    assert packs.storage(entries) == packs.storage(entries[1:]) == 66 + 21 + 25


def test_a_manifest_cannot_hold_a_chain_or_lead_out_of_the_run():
    plain = Payload(bytes=1, sha256="0" * 64)
    alone = plain.replace(pack=plain)
    delta = alone.replace(base=Base(folder="a", name="b", file=alone))
    for folder, file in (("a", delta), ("a", plain), ("..", alone)):
        with pytest.raises(ValueError, match=r"stands alone|outside"):
            alone.replace(base=Base(folder=folder, name="b", file=file))


@pytest.mark.parametrize(("saves", "hours", "is_due"), [(8, 23, False), (9, 0, True), (1, 25, True)])
def test_a_base_is_read_every_ten_saves_or_every_day(saves, hours, is_due):
    facts = {"digest": "0" * 64, "bytes": 1, "files": 1, "saved_at": 0, "found_at": 0, "status": "intact"}
    base = Entry(name="base", folder="base", checked_at=1, **facts)
    later = [base.replace(folder=f"c{n}", bases={"base": 1}, checked_at=2 + n) for n in range(saves)]
    ledger = Ledger().with_entries(base, *later)
    assert bool(packs.with_unread_bases(ledger, hours * 3600)) == is_due
    assert not packs.with_unread_bases(ledger.with_entries(later[0].replace(bases_read_at=9999)), hours * 3600)
