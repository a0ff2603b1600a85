"""Parts that are all on the Hub are a checkpoint, whoever comes to join them."""

import contextlib
import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from support import contents, listed, part, pulled, push, save

import ckptsync

BUCKET = "hf://buckets/me/store/run"


@pytest.fixture
def unjoined(dest, hub, tmp_path, node_push):
    """The files of step 2, whose last node died between storing its part and the join."""
    parts = [part(tmp_path, node, 2) for node in (0, 1)]
    node_push(parts[0], dest, 0)
    hub.faults({"match": "resolve.*parts.*-0-of-2.json", "do": 418})
    with pytest.raises(ckptsync.Error):
        node_push(parts[1], dest, 1)
    return contents(parts[0]) | contents(parts[1])


@pytest.mark.parametrize(
    ("dest", "command"), [("me/run", "pull"), ("me/run", "prune"), (BUCKET, "resume"), (BUCKET, "verify")]
)
def test_whoever_finds_them_all_joins_them(dest, hub, tmp_path, unjoined, monkeypatch, command):
    # However old they are.
    monkeypatch.setenv("CKPTSYNC_ABANDON", "0")
    getattr(ckptsync, command)(dest, *([tmp_path / "back"] if command in ("pull", "resume") else []))
    assert (listed(dest), pulled(dest)) == ([(2, "intact")], unjoined)


def test_parts_whose_join_is_refused_stay_however_old_they_are(hub, tmp_path, node_push, monkeypatch):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(parts[0], "me/run", 0)
    # Only the node that has the trainer's state knows the metric.
    with pytest.raises(ckptsync.NoCheckpoint, match="waits for node 1"):
        ckptsync.prune("me/run", metric="loss")
    hub.faults({"match": "resolve.*parts.*-0-of-2.json", "do": 404, "times": -1})
    with contextlib.suppress(ckptsync.BadCheckpoint):
        node_push(parts[1], "me/run", 1)
    monkeypatch.setenv("CKPTSYNC_ABANDON", "0")
    with pytest.raises(ckptsync.BadCheckpoint, match="not joined"):
        ckptsync.prune("me/run")
    hub.faults()
    assert pulled("me/run") == contents(parts[0]) | contents(parts[1])


def test_until_then_they_never_read_as_no_checkpoint(dest, hub, tmp_path, unjoined):
    hub.reset()
    assert listed(dest) == [(2, "pending")]
    for reading in (ckptsync.receipt, lambda dest: ckptsync.prune(dest, dry_run=True)):
        with pytest.raises(ckptsync.BadCheckpoint, match="not joined"):
            reading(dest)
    assert hub.stats()["commits"] == []
    hub.set(read_only=1)
    with pytest.raises(ckptsync.NeedsPerson):
        ckptsync.resume(dest, tmp_path / "back")


def test_a_token_that_cannot_join_them_gets_the_one_before_and_is_told(dest, hub, out, tmp_path, request):
    push(save(out, 1), dest)
    request.getfixturevalue("unjoined")
    hub.set(read_only=1)
    result = ckptsync.pull(dest, tmp_path / "back")
    assert (result.checkpoint.step, "step-2 could not be joined" in result.notes[0]) == (1, True)


@pytest.mark.anywhere
def test_two_nodes_that_push_a_runs_first_checkpoint_at_once_always_join_it(dest, tmp_path, node_push, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "30")
    for attempt in range(2):
        run = f"{dest}{attempt}"
        parts = [part(tmp_path / str(attempt), node, 1, seed=attempt) for node in (0, 1)]
        # JSON keeps microseconds, and this time rounds down.
        for file in (file for folder in parts for file in folder.iterdir()):
            os.utime(file, ns=(0, parts[1].stat().st_mtime_ns // 1000 * 1000 + 400))
        with ThreadPoolExecutor() as pool:
            list(pool.map(node_push, parts, [run] * 2, (0, 1)))
        assert listed(run) == [(1, "intact")]
