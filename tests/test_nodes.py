"""One checkpoint spread over many nodes."""

import json
import os
import pickle
import re
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import HfApi
from support import (
    CKPTSYNC,
    cli,
    cli_json,
    contents,
    free_port,
    listed,
    pulled,
    push,
    push_bad,
    save,
    steps,
    tensors,
    until,
)
from writers import play, rebuilt

import ckptsync

SAVER = """
import sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
for step in (1, 2):
    torch.manual_seed(step)
    state = {"model": {"weight": distribute_tensor(torch.randn(1024, 1024), mesh, [Shard(0)])}}
    dcp.save(state, checkpoint_id=f"{sys.argv[1]}/node{dist.get_rank()}/step-{step}")
dist.destroy_process_group()
"""


def torchrun(*command):
    """Two nodes on loopback. `{node}` in the command is each one's number."""
    launcher = [sys.executable, "-m", "torch.distributed.run", "--nnodes=2", f"--master-port={free_port()}"]
    nodes = [
        subprocess.Popen(
            [*launcher, f"--node-rank={node}", *(str(word).replace("{node}", str(node)) for word in command)]
        )
        for node in (0, 1)
    ]
    return [node.wait() for node in nodes]


def test_torchrun_saves_and_pushes_and_dcp_loads_at_another_world_size(hub, tmp_path):
    (tmp_path / "saver.py").write_text(SAVER)
    assert torchrun(tmp_path / "saver.py", tmp_path) == [0, 0]
    assert os.listdir(tmp_path / "node1/step-1") == ["__1_0.distcp"]  # noqa: PTH208
    assert torchrun(
        "--no-python", "--", CKPTSYNC, "push", tmp_path / "node{node}/step-1", "me/run", "--node", "auto"
    ) == [
        0,
        0,
    ]
    assert listed("me/run") == [(1, "intact")]

    push(tmp_path / "node0/step-2", "me/run", node="0/2", keep=1)
    hub.reset()
    hub.faults({"match": "POST /v1/shards", "do": "hang"})
    with subprocess.Popen([CKPTSYNC, "push", tmp_path / "node1/step-2", "me/run", "--node", "1/2"]) as dying:
        until(lambda: "POST /v1/shards" in hub.stats()["log"])
        dying.kill()
    assert "step-2: it waits for node 1" in cli("status", "me/run").stdout
    assert "waits for node 1" in cli("status").stdout

    for step in (1, 2):
        state = {"model": {"weight": torch.zeros(1024, 1024)}}
        dcp.load(state, checkpoint_id=ckptsync.pull("me/run", tmp_path / f"back{step}").folder, no_dist=True)
        torch.manual_seed(step)
        assert torch.equal(state["model"]["weight"], torch.randn(1024, 1024))
        push(tmp_path / "node1/step-2", "me/run", node="1/2")
    assert steps("me/run") == [2]
    assert ckptsync.receipt("me/run")["checkpoints"][0]["tensors"] == 1
    assert pulled("me/run", node="1/2") == contents(tmp_path / "node1/step-2")


def part(root, node, step, seed=0, nan=False, age=0):
    folder = root / f"node{node}/step-{step}"
    tensors(folder / f"model-rank{node}.safetensors", seed + 10 * step + node, nan=nan)
    (folder / "config.txt").write_text("the same everywhere")
    for path in (*folder.iterdir(), folder) if age else ():
        os.utime(path, (path.stat().st_mtime - age,) * 2)
    return folder


@pytest.fixture
def node_push(monkeypatch):
    # A lone node cannot tell that its disk is its own until it has waited for a peer.
    monkeypatch.setenv("CKPTSYNC_PEER", "0")
    return lambda source, dest, node, of=2, **settings: push(source, dest, node=f"{node}/{of}", **settings)


@pytest.mark.hub
def test_it_is_listed_only_when_every_part_is_there(dest, hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in range(3)]
    for node in (2, 0):
        assert "waits for node" in node_push(parts[node], dest, node, 3).waiting[0].reason
        assert steps(dest) == []
    node_push(parts[1], dest, 1, 3)
    assert pulled(dest) == contents(parts[0]) | contents(parts[1]) | contents(parts[2])
    assert pulled(dest, node="2/3") == contents(parts[2])
    assert hub.stats()["stored"] < 130_000
    hub.reset()
    assert node_push(parts[0], dest, 0, 3).checkpoints[0].status == "intact"
    assert hub.stats()["commits"] == []


def test_nan_on_one_node_rejects_the_whole(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1, nan=not node) for node in (0, 1)]
    node_push(parts[0], "me/run", 0)
    assert "model-rank0" in str(push_bad(parts[1], "me/run", node="1/2"))
    assert listed("me/run") == [(1, "rejected")]


def test_one_path_with_different_bytes_is_a_clear_error(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    (parts[1] / "config.txt").write_text("another")
    node_push(parts[0], "me/run", 0)
    assert "Nodes 0 and 1 have different bytes for config.txt" in str(push_bad(parts[1], "me/run", node="1/2"))
    assert "different bytes" in str(push_bad(parts[0], "me/run", node="0/2"))
    assert steps("me/run") == []


def test_a_union_that_lacks_a_shard_of_its_index_is_not_listed(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    shards = ", ".join(f'"w{n}": "model-rank{n}.safetensors"' for n in range(3))
    (parts[0] / "model.safetensors.index.json").write_text(f'{{"weight_map": {{{shards}}}}}')
    node_push(parts[0], "me/run", 0)
    assert "model-rank2.safetensors is missing" in str(push_bad(parts[1], "me/run", node="1/2"))


def test_parts_of_two_saves_of_one_step_are_never_combined(dest, tmp_path, node_push):
    node_push(part(tmp_path, 0, 1), dest, 0)
    second = [part(tmp_path, node, 1, seed=5) for node in (0, 1)]
    assert "from another save" in node_push(second[1], dest, 1).waiting[0].reason
    assert steps(dest) == []
    node_push(second[0], dest, 0)
    assert pulled(dest) == contents(second[0]) | contents(second[1])


def test_the_parts_that_a_dead_node_never_joined_are_reclaimed(dest, hub, tmp_path, node_push):
    node_push(part(tmp_path, 0, 1, age=600), dest, 0)
    for node, folder in enumerate([part(tmp_path, node, 2) for node in (0, 1)]):
        node_push(folder, dest, node)
    assert (steps(dest), cli_json("status", dest)["runs"][0]["waiting"]) == ([2], [])
    assert hub.stats()["stored"] < 90_000


def test_times_survive_a_spool_that_copies(hub, tmp_path, node_push):
    parts = [part(tmp_path, 0, 1, age=7200), part(tmp_path, 1, 1)]
    with tempfile.TemporaryDirectory(dir="/dev/shm") as spool:
        for node in (0, 1):
            node_push(parts[node], "me/run", node, spool=spool, min_free=0)
    assert steps("me/run") == []


def test_a_lone_part_is_collected_in_time_and_sent_again_only_by_name(dest, hub, tmp_path, node_push, monkeypatch):
    node_push((folder := part(tmp_path, 0, 1)).parent, dest, 0)
    with monkeypatch.context() as patch, pytest.raises(ckptsync.NoCheckpoint):
        patch.setenv("CKPTSYNC_ABANDON", "0")
        ckptsync.prune(dest)
    assert hub.stats()["stored"] < 5_000
    assert (node_push(folder.parent, dest, 0).sent, node_push(folder, dest, 0).sent) == ([], ["step-1"])


def test_a_node_that_comes_late_to_a_shared_file_system_completes_it(dest, out, node_push):
    folder = save(out, 1)
    for node in (0, 1):
        node_push(folder, dest, node)
    assert pulled(dest) == contents(folder)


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


def test_nodes_on_a_shared_file_system_divide_the_files(dest, hub, out):
    folder = save(out, 1)
    for number in range(4):
        tensors(folder / f"extra-{number}.safetensors", 100 + number, size=2_000_000)

    def run(node):
        env = {"XDG_STATE_HOME": f"{os.environ['XDG_STATE_HOME']}{node}", "CKPTSYNC_PATIENCE": "30"}
        return cli("push", folder, dest, "--node", f"{node}/2", env=env)

    with ThreadPoolExecutor() as pool:
        list(pool.map(run, (0, 1)))
    assert hub.stats()["bytes_up"] < 8_500_000
    assert (listed(dest), pulled(dest)) == ([(1, "intact")], contents(folder))
    assert sum(map(len, pulled(dest, node="1/2").values())) == pytest.approx(4_040_000, rel=0.01)


def test_daemons_with_node_meet_on_the_hub(dest, tmp_path, watch):
    env = {"CKPTSYNC_PEER": "0", "CKPTSYNC_PATIENCE": "30"}
    for node in (0, 1):
        watch(
            tmp_path / f"node{node}", dest, "--node", f"{node}/2", "--keep", 1, "--settle", 0.2, "--poll", 0.2, env=env
        )
    for step in (1, 2):
        parts = [part(tmp_path, node, step) for node in (0, 1)]
        until(lambda: steps(dest) == [step])  # noqa: B023
    assert pulled(dest) == contents(parts[0]) | contents(parts[1])
    until(lambda: [run["waiting"] for run in cli_json("status")["runs"]] == [[], []])


def test_the_same_daemon_on_every_node_publishes_each_checkpoint_once(dest, hub, out, watch):
    for node in range(3):
        env = {"XDG_STATE_HOME": f"{os.environ['XDG_STATE_HOME']}{node}", "CKPTSYNC_PATIENCE": "30"}
        watch(out, dest, "--keep", 2, "--settle", 0.2, env=env).wait_for("watching")
    for step in (1, 2, 3):
        save(out, step)
        until(lambda: listed(dest)[:1] == [(step, "intact")])  # noqa: B023
    until(lambda: steps(dest) == [3, 2] and hub.stats()["stored"] < 175_000)
    added = [Path(p).parent for c in hub.stats()["commits"] for p in c["added"] if p.endswith("model.safetensors")]
    assert len(set(added) if "buckets" in dest else added) == 3
    assert pulled(dest) == contents(out / "checkpoint-3")


@pytest.mark.parametrize(
    ("env", "node"),
    [
        ({"GROUP_RANK": "1", "GROUP_WORLD_SIZE": "4", "SLURM_NODEID": "0", "SLURM_NNODES": "9"}, (1, 4)),
        ({"SLURM_NODEID": "2", "SLURM_STEP_NUM_NODES": "3", "SLURM_NNODES": "9"}, (2, 3)),
    ],
)
def test_auto_reads_the_launchers_environment(monkeypatch, env, node):
    from ckptsync.config import settings

    for name, value in env.items():
        monkeypatch.setenv(name, value)
    assert settings(dest="me/run", node="auto").node == node


def scored_part(root, node, step, loss):
    folder = part(root, node, step)
    if not node:
        (folder / "metrics.json").write_text(json.dumps({"eval_loss": loss}))


@pytest.mark.parametrize("first", [0, 1])
def test_the_best_of_a_backlog_lands_though_only_one_node_knows_the_metric(hub, tmp_path, node_push, first):
    for step, loss in enumerate([3.0, 1.0, 2.0, 4.0], 1):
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


def test_a_file_that_every_node_has_counts_once(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    for folder in parts:
        tensors(folder / "embeddings.safetensors", 7)
    for node, folder in enumerate(parts):
        node_push(folder, "me/run", node)
    assert ckptsync.receipt("me/run")["checkpoints"][0]["tensors"] == 3


def small_model():
    from transformers import GPT2Config, GPT2LMHeadModel

    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=32, n_layer=2, n_head=2))


@pytest.fixture
def sharded(out):
    small_model().save_pretrained(out / "step-1", max_shard_size="40KB")
    return out / "step-1"


def test_nodes_that_share_a_disk_verify_the_checkpoint_between_them(hub, sharded, node_push):
    for node in (0, 1):
        node_push(sharded, "me/run", node, require="verified")
    assert listed("me/run") == [(1, "verified")]
    assert "config.json" in HfApi().list_repo_files("me/run", revision="verified")
    assert len(hub.stats()["commits"]) <= 2 + 4


def test_a_node_that_holds_the_model_verifies_it(hub, sharded, tmp_path, node_push):
    tensors((other := tmp_path / "node1/step-1") / "state/model-rank1.safetensors", 1)
    # Node 0 sees by the other's part that the disk is not shared.
    node_push(other, "me/run", 1)
    node_push(sharded, "me/run", 0)
    assert listed("me/run") == [(1, "verified")]


def test_the_pass_of_one_node_counts_when_another_finishes(hub, out, tmp_path, node_push):
    small_model().save_pretrained(folder := out / "step-1")
    tensors((other := tmp_path / "node1/step-1") / "optimizer-rank1.safetensors", 1, name="state.0.exp_avg")
    node_push(folder, "me/run", 0)
    node_push(other, "me/run", 1)
    assert listed("me/run") == [(1, "verified")]


def test_a_model_that_no_node_holds_is_intact_until_it_is_verified(hub, sharded, tmp_path, node_push):
    (other := tmp_path / "node1/step-1").mkdir(parents=True)
    shutil.move(max(sharded.glob("*.safetensors")), other)
    node_push(sharded, "me/run", 0)
    node_push(other, "me/run", 1)
    assert listed("me/run") == [(1, "intact")]
    assert ckptsync.verify("me/run").checkpoint.status == "verified"


def test_a_loader_that_fails_on_one_nodes_piece_rejects_nothing(hub, tmp_path, node_push):
    (loader := tmp_path / "loader.py").write_text(
        "import torch\ndef load(*_):\n    torch.nn.Linear(2, 2).load_state_dict({})"
    )
    parts = [part(tmp_path, 0, 1), play(tmp_path / "node1/step-1", [("rank1.pkl", pickle.dumps([0.5] * 9))])]
    node_push(parts[0], "me/run", 0, loader=f"{loader}:load")
    node_push(parts[1], "me/run", 1)
    assert listed("me/run") == [(1, "intact")]


def spread(root, saved, without=None):
    """Rank 1's files on node 1, and all else on node 0."""
    for path, what in saved.steps:
        if not (without and re.search(without, path)):
            play(root / f"node{int(bool(re.search('rank_1|rank_01', path)))}", [(path, what)])


@pytest.mark.parametrize(
    ("trainer", "lost"),
    [(rebuilt.zero3, "rank_1.*optim"), (rebuilt.verl, "actor/model.*rank_1")],
    ids=["DeepSpeed", "verl"],
)
def test_a_union_that_lacks_a_rank_is_not_listed(hub, tmp_path, node_push, trainer, lost):
    spread(tmp_path / "torn", trainer(), without=lost)
    node_push(tmp_path / "torn/node0", "me/torn", 0)
    assert "only 1 of 2 ranks" in str(push_bad(tmp_path / "torn/node1", "me/torn", node="1/2"))
    spread(tmp_path, trainer())
    for node in (0, 1):
        node_push(tmp_path / f"node{node}", "me/run", node)
    assert (steps("me/torn"), steps("me/run")) == ([], [500])


def test_the_first_node_waits_for_the_trainers_tracker(hub, tmp_path, node_push):
    spread(tmp_path, rebuilt.megatron_by_rank())
    (tracker := tmp_path / "node0" / rebuilt.TRACKER).write_text("50")
    node_push(tmp_path / "node1", "me/run", 1)
    assert "has not reached its step" in str(push_bad(tmp_path / "node0", "me/run", node="0/2"))
    tracker.write_text("100")
    node_push(tmp_path / "node0", "me/run", 0)
    assert steps("me/run") == [100]


def test_ready_when_holds_the_first_node_and_any_other_that_writes_the_marker(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(parts[1], "me/run", 1, ready_when="DONE")
    assert "DONE does not exist yet" in str(push_bad(parts[0], "me/run", node="0/2", ready_when="DONE"))
    (parts[0] / "DONE").touch()
    node_push(parts[0], "me/run", 0, ready_when="DONE")
    assert steps("me/run") == [1]
    (parts[1] / "DONE").touch()
    assert "DONE does not exist yet" in str(push_bad(part(tmp_path, 1, 2), "me/run", node="1/2", ready_when="DONE"))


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


def test_parts_whose_times_mislead_are_joined_on_a_persons_word(hub, tmp_path, node_push, monkeypatch):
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


def test_a_node_that_took_its_disk_for_a_shared_one_is_told_to_send_the_rest(hub, tmp_path, node_push):
    folder, other = tmp_path / "node0/step-1", tmp_path / "node1/step-1"
    shards = {f"w{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for seed, name in enumerate(shards.values()):
        tensors(folder / name, seed)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    play(other, [("dataloader_1.json", b"{}")])
    node_push(folder, "me/run", 0)
    assert "the rest from node 0" in node_push(other, "me/run", 1).waiting[0].reason
    node_push(folder, "me/run", 0)
    assert pulled("me/run") == contents(folder) | contents(other)


def test_the_first_node_sends_no_more_than_the_rules_keep(hub, tmp_path, node_push):
    for step in (1, 2, 3):
        part(tmp_path, 0, step)
    assert node_push(tmp_path / "node0", "me/run", 0, keep=1).sent == ["step-3"]


def test_a_mismatch_from_a_job_of_another_size_fails_no_push(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in range(3)]
    (parts[1] / "config.txt").write_text("another")
    node_push(parts[0], "me/run", 0)
    push_bad(parts[1], "me/run", node="1/2")
    assert node_push(parts[2], "me/run", 2, 3).sent == ["step-1"]


def test_nodes_pull_their_parts_into_one_shared_folder(hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in range(3)]
    for node, folder in enumerate(parts):
        node_push(folder, "me/run", node, 3)
    with ThreadPoolExecutor() as pool:
        list(pool.map(lambda node: cli("pull", "me/run", tmp_path / "back", "--node", f"{node}/3"), (0, 1)))
    result = ckptsync.pull("me/run", tmp_path / "back", node="2/3")
    assert (result.expected_files, result.found_files) == (2, 2)
    assert contents(tmp_path / "back") == contents(parts[0]) | contents(parts[1]) | contents(parts[2])
    tensors(tmp_path / "older/model-rank1.safetensors", 99)
    with pytest.raises(ckptsync.UsageError, match="holds other files"):
        ckptsync.pull("me/run", tmp_path / "older", node="0/3")


def test_nodes_that_had_their_own_disks_last_time_commit_once(hub, tmp_path, node_push):
    for step in (1, 2):
        hub.reset()
        for node, folder in enumerate([part(tmp_path, node, step) for node in (0, 1)]):
            node_push(folder, "me/run", node)
    assert sum(any("/parts/" in path for path in commit["added"]) for commit in hub.stats()["commits"]) == 2


def test_a_file_left_from_an_earlier_save_does_not_tie_a_new_part_to_it(hub, tmp_path, node_push):
    old = [part(tmp_path, node, 1, age=600) for node in (0, 1)]
    node_push(old[1], "me/run", 1)
    tensors(old[0] / "model-rank0.safetensors", 99)
    assert "from another save" in node_push(old[0], "me/run", 0).waiting[0].reason
    assert steps("me/run") == []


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


def test_a_damaged_copy_is_mended_by_the_node_that_has_the_file(dest, hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    for node in (0, 1):
        node_push(parts[node], dest, node)
    path = ckptsync.list_checkpoints(dest)[0].path
    hub.damage("buckets/me/store" if "buckets" in dest else dest, f"{path}/model-rank1.safetensors")
    with pytest.raises(ckptsync.BadCheckpoint):
        ckptsync.verify(dest)
    assert "a machine that has it" in str(push_bad(parts[0], dest, node="0/2"))
    node_push(parts[1], dest, 1)
    assert (listed(dest), pulled(dest)) == ([(1, "intact")], contents(parts[0]) | contents(parts[1]))


def test_a_shard_in_a_folder_on_another_node_rejects_nothing(hub, tmp_path, node_push):
    folder, other = tmp_path / "node0/step-1", tmp_path / "node1/step-1"
    shards = {"a": "model-rank0.safetensors", "b": "shards/model-rank1.safetensors"}
    tensors(folder / shards["a"], 0)
    tensors(other / shards["b"], 1)
    (folder / "config.json").write_text('{"model_type": "gpt2"}')
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    node_push(folder, "me/run", 0)
    node_push(other, "me/run", 1)
    assert listed("me/run") == [(1, "intact")]


def test_a_part_that_is_damaged_on_the_hub_holds_up_no_later_checkpoint(hub, tmp_path, node_push):
    first = [part(tmp_path, node, 1) for node in (0, 1)]
    node_push(first[0], "me/run", 0)
    HfApi().delete_file(next(p for p in HfApi().list_repo_files("me/run") if p.endswith("of-2.json")), "me/run")
    push_bad(first[1], "me/run", node="1/2")
    for node, folder in enumerate([part(tmp_path, node, 2) for node in (0, 1)]):
        result = node_push(folder, "me/run", node)
    assert (steps("me/run"), result.waiting) == ([2], [])
    assert hub.stats()["stored"] < 90_000


def test_a_daemon_that_stored_its_share_and_not_the_rest_does_not_end_well(hub, tmp_path):
    # Node 1's share is the small file, which needs no Xet.
    hub.faults({"match": "xet-write-token", "do": 418, "times": -1})
    part(tmp_path, 1, 1)
    command = "watch", tmp_path / "node1", "me/run", "--node", "1/2", "--", "true"
    assert "not safe" in cli(*command, code=1, env={"CKPTSYNC_PEER": "0"}).stderr
