"""A ledger as a base and the changes since."""

import hashlib

import pytest

from ckptsync.model.entry import Entry
from ckptsync.model.ledger import (
    MAX_LISTED,
    MAX_PENDING_DELETES,
    MAX_TOMBSTONES,
    Ledger,
    decode_base,
    encode_base,
    joined,
    split,
)
from ckptsync.model.manifest import Order
from ckptsync.model.record import Damaged


def noise(*seed):
    return hashlib.sha256(repr(seed).encode()).hexdigest()


def entry(step):
    """With as many metrics as are stored, and a hash in every field that takes one."""
    hashes = ("sample_hash", "marker_hash", "manifest_id", "checked_with", "weights_hash", "names_hash", "weights_id")
    return Entry(
        **{key: noise(step, key)[:20] for key in hashes},
        **dict.fromkeys(("saved_at", "found_at", "checked_at", "generation_began_at"), 1.8e9 + step / 7),
        **dict.fromkeys(("name", "folder"), f"checkpoint-{step}"),
        step=step,
        series="checkpoint-#",
        line="checkpoint-#@3fa94c",
        sources=["1b2c3d4e"],
        sites=["5f6a7b8c"],
        order=Order(0, step, 1800000000000 + step),
        digest=noise(step),
        stat_hashes=[noise(step, "stat")[:20]],
        bytes=10**11,
        files=30,
        status="intact",
        reason="no forward pass ran, since it has no config.json; give --loader FILE:FUNCTION to build the model",
        metrics={f"eval_some_long_benchmark_{n}/accuracy": int(noise(step, n), 16) / 2**256 for n in range(20)},
    )


def read(changes, base):
    changes = Ledger.decode(changes.encode(), "")
    return joined(changes, decode_base(encode_base(base), "")) if base else changes


def test_every_write_reads_back_whole_and_a_late_one_is_no_larger():
    ledger, base, sizes = Ledger(), None, []
    for step in range(1, 61):
        doomed = [old.as_tombstone(None) for old in ledger.listed()[1:]]
        ledger = ledger.with_entries(entry(step), *doomed).replace(pending_deletes={noise(step // 2): 1})
        changes, base = split(ledger, base)
        assert read(changes, base).replace(has_base=False) == ledger
        sizes.append(len(changes.encode()))
    assert max(sizes[20:]) < 1.1 * max(sizes[:20])


def test_a_ledger_at_its_limits_fits_in_plain_files():
    entries = [entry(step) for step in range(MAX_LISTED + MAX_TOMBSTONES)]
    entries[:MAX_TOMBSTONES] = [old.as_tombstone(None) for old in entries[:MAX_TOMBSTONES]]
    ledger = Ledger().with_entries(*entries).with_pending_deletes({noise(n): n for n in range(MAX_PENDING_DELETES)})
    changes, base = split(ledger, None)
    assert len(changes.encode()) < 1000 and len(encode_base(base)) < 5e6


@pytest.mark.parametrize("data", [b"", b'{"format": 2, "ledger": "not base64"}', b'{"format": 2, "ledger": "AAAA"}'])
def test_a_damaged_base_is_named(data):
    with pytest.raises(Damaged, match=r"base\.json"):
        decode_base(data, "base.json")
