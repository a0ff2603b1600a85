"""One checkpoint spread over many nodes."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from places import billed, damage, kind_of
from support import (
    CKPTSYNC,
    cli,
    cli_json,
    contents,
    free_port,
    listed,
    part,
    pulled,
    push,
    push_bad,
    save,
    steps,
    tensors,
    until,
)
from writers import play

import ckptsync

SAVER = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
dist.init_process_group("gloo")
mesh = init_device_mesh("cpu", (2,))
for step in (1, 2):
    torch.manual_seed(step)
    state = {"model": {"weight": distribute_tensor(torch.randn(1024, 1024), mesh, [Shard(0)])}}
    dcp.save(state, checkpoint_id=f"{sys.argv[1]}/node{dist.get_rank()}/step-{step}")
dist.barrier()
# Gloo's threads can abort the interpreter as it shuts down.
os._exit(0)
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


def test_two_ranks_save_torchrun_pushes_and_dcp_loads_at_another_world_size(hub, tmp_path):
    job = os.environ | {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port()), "WORLD_SIZE": "2"}
    ranks = [subprocess.Popen([sys.executable, "-c", SAVER, tmp_path], env=job | {"RANK": rank}) for rank in "01"]
    assert [rank.wait() for rank in ranks] == [0, 0]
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


@pytest.mark.anywhere
def test_a_node_that_comes_late_to_a_shared_file_system_completes_it(dest, out, node_push):
    folder = save(out, 1)
    for node in (0, 1):
        node_push(folder, dest, node)
    assert pulled(dest) == contents(folder)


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


@pytest.mark.anywhere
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


@pytest.mark.anywhere
def test_the_same_daemon_on_every_node_publishes_each_checkpoint_once(dest, hub, out, watch):
    for node in range(3):
        env = {"XDG_STATE_HOME": f"{os.environ['XDG_STATE_HOME']}{node}", "CKPTSYNC_PATIENCE": "30"}
        watch(out, dest, "--keep", 2, "--settle", 0.2, env=env).wait_for("watching")
    for step in (1, 2, 3):
        save(out, step)
        until(lambda: listed(dest)[:1] == [(step, "intact")])  # noqa: B023
    # Two checkpoints are 160 kB, and a leaked file would be 40 kB. Elsewhere than in a repo, records count too.
    until(lambda: steps(dest) == [3, 2] and billed(hub, dest) < 200_000)
    added = [Path(p).parent for c in hub.stats()["commits"] for p in c["added"] if p.endswith("model.safetensors")]
    assert len(added if kind_of(dest) == "repo" else set(added)) == 3 * (kind_of(dest) in ("repo", "bucket"))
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


def test_a_node_that_took_its_disk_for_a_shared_one_is_told_to_send_the_rest(hub, tmp_path, node_push):
    folder, other = tmp_path / "node0/step-1", tmp_path / "node1/step-1"
    shards = {f"w{n}": f"model-0000{n}-of-00002.safetensors" for n in (1, 2)}
    for seed, (name, file) in enumerate(shards.items()):
        tensors(folder / file, seed, name=name)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": shards}))
    play(other, [("dataloader_1.json", b"{}")])
    node_push(folder, "me/run", 0)
    assert "the rest from node 0" in node_push(other, "me/run", 1).waiting[0].reason
    node_push(folder, "me/run", 0)
    assert pulled("me/run") == contents(folder) | contents(other)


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
    with pytest.raises(ckptsync.UsageError, match="is not empty"):
        ckptsync.pull("me/run", tmp_path / "older", node="0/3")


def test_nodes_that_had_their_own_disks_last_time_commit_once(hub, tmp_path, node_push):
    for step in (1, 2):
        hub.reset()
        for node, folder in enumerate([part(tmp_path, node, step) for node in (0, 1)]):
            node_push(folder, "me/run", node)
    assert sum(any("/parts/" in path for path in commit["added"]) for commit in hub.stats()["commits"]) == 2


@pytest.mark.anywhere
def test_a_damaged_copy_is_repaired_by_the_node_that_has_the_file(dest, hub, tmp_path, node_push):
    parts = [part(tmp_path, node, 1) for node in (0, 1)]
    for node in (0, 1):
        node_push(parts[node], dest, node)
    path = ckptsync.list_checkpoints(dest)[0].path
    damage(hub, dest, f"{path}/model-rank1.safetensors")
    with pytest.raises(ckptsync.BadCheckpoint):
        ckptsync.verify(dest)
    assert "a machine that has it" in str(push_bad(parts[0], dest, node="0/2"))
    node_push(parts[1], dest, 1)
    assert (listed(dest), pulled(dest)) == ([(1, "intact")], contents(parts[0]) | contents(parts[1]))


def test_a_daemon_that_stored_its_share_and_not_the_rest_does_not_end_well(hub, tmp_path):
    # Node 1's share is the small file, which needs no Xet.
    hub.faults({"match": "xet-write-token", "do": 418, "times": -1})
    part(tmp_path, 1, 1)
    command = "watch", tmp_path / "node1", "me/run", "--node", "1/2", "--", "true"
    assert "not safe" in cli(*command, code=1, env={"CKPTSYNC_PEER": "0"}).stderr
