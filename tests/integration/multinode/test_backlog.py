"""Nodes that lag or die, and the rules that decide what each sends."""

import json
import shutil

import pytest
from huggingface_hub import HfApi
from support import (
    cli_json,
    listed,
    part,
    push_bad,
    steps,
)

import ckptsync


def test_the_parts_that_a_dead_node_never_joined_are_reclaimed(dest, hub, tmp_path, node_push):
    node_push(part(tmp_path, 0, 1, age=600), dest, 0)
    for node, folder in enumerate([part(tmp_path, node, 2) for node in (0, 1)]):
        node_push(folder, dest, node)
    assert (steps(dest), cli_json("status", dest)["runs"][0]["waiting"]) == ([2], [])
    assert hub.stats()["stored"] < 90_000


def test_a_lone_part_is_collected_in_time_and_sent_again_only_by_name(dest, hub, tmp_path, node_push, monkeypatch):
    node_push((folder := part(tmp_path, 0, 1)).parent, dest, 0)
    with monkeypatch.context() as patch, pytest.raises(ckptsync.NoCheckpoint):
        patch.setenv("CKPTSYNC_ABANDON", "0")
        ckptsync.prune(dest)
    assert hub.stats()["stored"] < 5_000
    assert (node_push(folder.parent, dest, 0).sent, node_push(folder, dest, 0).sent) == ([], ["step-1"])


def test_a_slow_node_finishes_what_the_fast_one_began(hub, tmp_path, node_push):
    for node in (0, 1):
        part(tmp_path, node, 1)
    node_push(tmp_path / "node0", "me/run", 0, keep=1)
    for node in (0, 1):
        part(tmp_path, node, 2)
    assert node_push(tmp_path / "node1", "me/run", 1, keep=1).sent == ["step-1", "step-2"]
    assert steps("me/run") == [1]
    node_push(tmp_path / "node0", "me/run", 0)
    assert steps("me/run") == [2]


def scored_part(root, node, step, loss):
    folder = part(root, node, step)
    if not node:
        (folder / "metrics.json").write_text(json.dumps({"eval_loss": loss}))


@pytest.mark.parametrize("first", [0, 1])
def test_the_best_of_a_backlog_lands_though_only_one_node_knows_the_metric(hub, tmp_path, node_push, first):
    for step, loss in enumerate([1.03, 1.0, 1.02, 1.04], 1):
        for node in (0, 1):
            scored_part(tmp_path, node, step, loss)
    rules = {"keep": 1, "keep_best": 1, "metric": "eval_loss"}
    sent = {node: node_push(tmp_path / f"node{node}", "me/run", node, **rules).sent for node in (first, 1 - first)}
    assert (steps("me/run"), cli_json("status", "me/run")["runs"][0]["waiting"]) == ([4, 2], [])
    assert (len(sent[0]), len(sent[1])) == (2, 4 if first else 2)
    assert hub.stats()["stored"] < 170_000
    assert node_push(tmp_path / "node1", "me/run", 1).sent == []


def test_a_pruned_checkpoint_is_not_sent_again_by_a_node_that_lacks_its_metric(hub, tmp_path, node_push):
    for step in (1, 2):
        for node in (0, 1):
            scored_part(tmp_path, node, step, 1 / step)
        for node in (0, 1):
            sent = node_push(tmp_path / f"node{node}", "me/run", node, keep_best=1, metric="eval_loss").sent
            assert sent == [f"step-{step}"]
    assert steps("me/run") == [2]


def test_a_slow_node_with_a_long_backlog_costs_no_milestone(hub, tmp_path, node_push):
    for step in range(1, 24):
        for node in (0, 1):
            part(tmp_path, node, step)
    for node in (0, 1):
        node_push(tmp_path / f"node{node}", "me/run", node, keep=1, keep_steps=[1])
    assert steps("me/run") == [23, 1]


def test_the_first_node_sends_no_more_than_the_rules_keep(hub, tmp_path, node_push):
    for step in (1, 2, 3):
        part(tmp_path, 0, step)
    assert node_push(tmp_path / "node0", "me/run", 0, keep=1).sent == ["step-3"]


def test_parts_whose_join_was_cut_off_are_joined_with_the_next(dest, hub, tmp_path, node_push):
    first = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(first[0], dest, 0)
    hub.faults({"match": "resolve.*parts.*-0-of-2.json", "do": 418})
    with pytest.raises(ckptsync.Error):
        node_push(first[1], dest, 1)
    second = [part(tmp_path, node, 2) for node in (0, 1)]
    hub.faults({"match": "resolve.*parts.*-0-of-2.json", "do": 418})
    with pytest.raises(ckptsync.Error):
        node_push(second[0], dest, 0)
    node_push(second[1], dest, 1)
    assert steps(dest) == [2, 1]


def test_the_guard_knows_the_backlog(hub, tmp_path, node_push):
    for step, loss in enumerate([1.0, 50.0], 1):
        for node in (0, 1):
            scored_part(tmp_path, node, step, loss)
    node_push(tmp_path / "node0", "me/run", 0, keep=1, guard=2, metric="eval_loss")
    assert "worse than step-1's" in str(push_bad(tmp_path / "node1", "me/run", node="1/2"))
    again = push_bad(tmp_path / "node0", "me/run", node="0/2")
    assert (again.result.sent, listed("me/run")) == (["step-1"], [(2, "rejected"), (1, "intact")])


def test_a_score_outlives_the_rotation_on_the_node_that_knew_it(hub, tmp_path, node_push):
    for step, loss in enumerate([2.0, 1.0], 1):
        for node in (0, 1):
            scored_part(tmp_path, node, step, loss)
    node_push(tmp_path / "node0", "me/run", 0, keep_best=1, metric="eval_loss")
    shutil.rmtree(tmp_path / "node0/step-1")
    for node in (0, 1):
        scored_part(tmp_path, node, 3, 0.5)
    node_push(tmp_path / "node0", "me/run", 0)
    assert node_push(tmp_path / "node1", "me/run", 1).sent == ["step-3"]


def test_a_part_that_is_damaged_on_the_hub_holds_up_no_later_checkpoint(hub, tmp_path, node_push):
    first = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(first[0], "me/run", 0)
    HfApi().delete_file(next(p for p in HfApi().list_repo_files("me/run") if p.endswith("of-2.json")), "me/run")
    push_bad(first[1], "me/run", node="1/2")
    for node, folder in enumerate([part(tmp_path, node, 2) for node in (0, 1)]):
        result = node_push(folder, "me/run", node)
    assert (steps("me/run"), result.waiting) == ([2], [])
    assert hub.stats()["stored"] < 90_000
