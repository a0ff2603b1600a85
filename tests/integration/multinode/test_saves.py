"""Which parts belong to one save."""

import re
import shutil
import tempfile
import time

import pytest
from support import (
    contents,
    part,
    pulled,
    push_bad,
    steps,
    tensors,
    until,
)

import ckptsync
from ckptsync.config import tuning


@pytest.mark.parametrize("saved_again", [False, True])
@pytest.mark.anywhere
def test_parts_are_combined_only_if_they_are_of_one_save(dest, tmp_path, node_push, saved_again):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(parts[0], dest, 0)
    time.sleep(tuning.seconds("clock_skew") + 0.05)
    if saved_again:
        shutil.rmtree(parts[1])
        parts = [part(tmp_path, node, 1, seed=5) for node in (0, 1)]
    waiting = node_push(parts[1], dest, 1).waiting
    assert ["from another save" in row.reason for row in waiting] == ([True] if saved_again else [])
    assert steps(dest) == ([] if saved_again else [1])
    node_push(parts[0], dest, 0)
    assert pulled(dest) == contents(parts[0]) | contents(parts[1])


def test_times_survive_a_spool_that_copies(hub, tmp_path, node_push):
    parts = [part(tmp_path, 0, 1, age=7200), part(tmp_path, 1, 1)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as spool:
        for node in (0, 1):
            node_push(parts[node], "me/run", node, spool=spool, min_free=0)
    assert steps("me/run") == []


def test_a_node_may_begin_late_by_the_quiet_time(hub, tmp_path, watch):
    flags = "--settle", 3, "--poll", 0.2
    for node in (0, 1):
        (tmp_path / f"node{node}").mkdir()
        watch(tmp_path / f"node{node}", "me/run", "--node", f"{node}/2", *flags, env={"CKPTSYNC_PEER": "0"}).wait_for(
            "watching"
        )
    part(tmp_path, 1, 1)
    time.sleep(1)
    part(tmp_path, 0, 1)
    until(lambda: steps("me/run") == [1])


def test_parts_whose_times_mislead_are_joined_when_the_user_says_so(hub, tmp_path, node_push, monkeypatch):
    parts = [part(tmp_path, 0, 1, age=600), part(tmp_path, 1, 1)]
    node_push(parts[0], "me/run", 0)
    advice = re.search(r"(CKPTSYNC_\w+)=(\d+)", node_push(parts[1], "me/run", 1).waiting[0].reason)
    assert steps("me/run") == []
    monkeypatch.setenv(*advice.groups())
    node_push(parts[1], "me/run", 1)
    assert steps("me/run") == [1]


def test_parts_under_two_names_say_so(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(parts[0].rename(tmp_path / "left"), "me/run", 0)
    waiting = node_push(parts[1].rename(tmp_path / "right"), "me/run", 1).waiting
    assert "whose part is named left" in {row.name: row.reason for row in waiting}["right"]


def test_a_mismatch_from_a_job_of_another_size_fails_no_push(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in range(3)]
    (parts[1] / "config.txt").write_text("another")
    node_push(parts[0], "me/run", 0)
    push_bad(parts[1], "me/run", node="1/2")
    assert node_push(parts[2], "me/run", 2, 3).sent == ["step-1"]


def test_a_file_left_from_an_earlier_save_does_not_tie_a_new_part_to_it(hub, tmp_path, node_push):
    old = [part(tmp_path, node, 1, age=600) for node in (0, 1)]
    node_push(old[1], "me/run", 1)
    tensors(old[0] / "model-rank0.safetensors", 99)
    assert "from another save" in node_push(old[0], "me/run", 0).waiting[0].reason
    assert steps("me/run") == []


def test_a_backlog_with_two_saves_of_one_step_ends_in_the_later(hub, tmp_path, node_push, watch):
    hub.faults({"match": "commit/main", "do": 418, "times": -1})
    daemons = [watch(tmp_path / f"node{n}", "me/run", "--node", f"{n}/2", "--settle", 0, "--poll", 0.1) for n in (0, 1)]
    for daemon in daemons:
        daemon.wait_for("watching")
    for seed in (0, 5):
        parts = [part(tmp_path / "staging", node, 1, seed) for node in (0, 1)]
        for node in (0, 1):
            shutil.rmtree(tmp_path / f"node{node}", ignore_errors=True)
            parts[node].parent.rename(tmp_path / f"node{node}")
        time.sleep(1.5)
    for daemon in daemons:
        daemon.stop()
        assert daemon.seen("left in the spool")
    hub.faults()
    for node in (0, 1):
        node_push(tmp_path / f"node{node}", "me/run", node)
    assert pulled("me/run") == contents(tmp_path / "node0/step-1") | contents(tmp_path / "node1/step-1")


def test_folders_that_are_named_by_epoch_join_under_the_step_that_one_node_knows(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1).rename(tmp_path / f"node{node}/epoch_3") for node in (0, 1)]
    (parts[0] / "meta.json").write_text('{"step": 300}')
    for node in (0, 1):
        node_push(parts[node], "me/run", node)
    assert steps("me/run") == [300]


def test_a_step_that_is_saved_again_completes_though_one_nodes_bytes_are_the_same(hub, tmp_path, node_push):
    for seed in (0, 5):
        parts = [part(tmp_path, 0, 1, seed), part(tmp_path, 1, 1)]
        for node in (0, 1):
            node_push(tmp_path / f"node{node}", "me/run", node)
        assert pulled("me/run") == contents(parts[0]) | contents(parts[1])


def test_a_pulled_part_is_not_sent_again(hub, tmp_path, node_push):
    for node, folder in enumerate([part(tmp_path, node, 1) for node in (0, 1)]):
        node_push(folder, "me/run", node)
    ckptsync.pull("me/run", tmp_path / "fresh/step-1", node="1/2")
    assert node_push(tmp_path / "fresh", "me/run", 1).sent == []
