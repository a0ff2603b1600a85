"""`--pack`: what is stored, for how long, and that the trainer's own bytes always come back."""

import hashlib
import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import zstandard
from huggingface_hub import HfApi
from places import damage, kind_of, purge, sizes
from support import cli, cli_json, contents, fine_tune, listed, lose_local_state, pulled, push, steps, tuned, until

import ckptsync

BASE = "model.safetensors.pack"


def stored(dest):
    """The size of each file of the checkpoints, by its folder's step and its name."""
    rows = sizes(dest)
    files = ((path.partition("/"), size) for path, size in rows.items() if path.startswith(("checkpoint-", "step-")))
    return {(int(folder.split("-")[1]), name): size for (folder, _, name), size in files}


def packs(dest):
    return sorted(key for key in stored(dest) if key[1].endswith(".pack"))


def share(dest):
    newest = ckptsync.list_checkpoints(dest)[0]
    return newest.stored_bytes / newest.bytes


def local_bases():
    return [path for path in Path(os.environ["XDG_STATE_HOME"]).glob("ckptsync/spool/bases-*/*") if not path.suffix]


@pytest.mark.anywhere
def test_a_base_stays_for_as_long_as_it_is_needed_and_no_longer(dest, hub, out):
    push(tuned(out, 1, optimizer=True), dest, keep=1, pack=True)
    for step in (2, 3):
        shutil.rmtree(out / f"checkpoint-{step - 1}")
        push(saved := tuned(out, step, optimizer=True), dest)
    assert listed(dest) == [(3, "intact")]
    assert packs(dest) == [(1, BASE), (3, BASE), (3, "optimizer.safetensors.pack")]
    assert stored(dest)[3, BASE] < 0.3 * stored(dest)[1, BASE]
    assert len(local_bases()) == 1, "the optimizer's file is no base"
    assert pulled(dest) == contents(saved)
    assert cli_json("status", dest)["runs"][0]["stored_bytes"] == sum(stored(dest).values())
    named = ckptsync.receipt(dest)["final"]["weights"]
    assert named == {"model.safetensors": hashlib.sha256(contents(saved)["model.safetensors"]).hexdigest()}

    cli("push", tuned(out, 4), dest, "--pack", "off", "--settle", 0)
    assert steps(dest) == [4, 3], "the last with an optimizer stays, and with it its base"
    assert pulled(dest, step=3) == contents(saved)
    push(tuned(out, 5, optimizer=True), dest)
    assert (steps(dest), packs(dest), local_bases()) == ([5], [], [])
    assert kind_of(dest) != "repo" or hub.stats()["stored"] <= sum(stored(dest).values())


def test_the_command_packs_lists_both_sizes_and_estimates_the_gain(hub, out):
    for step in (1, 2):
        tuned(out, step, size=400_000)
    estimate = cli_json("push", out, "me/run", "--dry-run", "--settle", 0)["pack_estimate"]
    assert "with checkpoint-1 as its base" in cli("push", out, "me/run", "--dry-run", "--settle", 0).stdout
    cli("push", "--pack", out / "checkpoint-1", "me/run", "--settle", 0)
    cli("push", out, "me/run", "--settle", 0)
    later, first = cli_json("list", "me/run")["checkpoints"]
    assert estimate["alone"] == pytest.approx(first["stored_bytes"], rel=0.05)
    assert estimate["against_earlier"] == pytest.approx(later["stored_bytes"], rel=0.1)
    assert "SIZE   STORED" in cli("list", "me/run").stdout
    assert cli_json("verify", "me/run")["verdict"]["read_back"]["bytes"] == later["stored_bytes"]


def test_the_stored_script_restores_a_checkpoint_without_ckptsync(hub, out, tmp_path, passing):
    for step in (1, 2):
        push(saved := tuned(out, step, optimizer=True), "hf://me/run/a b", keep=1, pack=True, **passing)
    assert listed("hf://me/run/a b") == [(2, "verified")]
    assert [branch.name for branch in HfApi().list_repo_refs("me/run").branches] == ["main"]
    HfApi().snapshot_download("me/run", local_dir=tmp_path / "run")
    (only := tmp_path / "packages").mkdir()
    for package in (*Path(np.__file__).parents[1].glob("numpy*"), Path(zstandard.__file__).parent):
        (only / package.name).symlink_to(package)
    assert "| Size | Stored |" in (tmp_path / "run/a b/README.md").read_text()
    line = (tmp_path / "run/a b/README.md").read_text().splitlines()[-1].replace("python", f"{sys.executable} -S", 1)

    def restore():
        return subprocess.run(line, shell=True, cwd=tmp_path, env={"PYTHONPATH": str(only)}, capture_output=True)

    assert restore().returncode == 0
    assert contents(tmp_path / "checkpoint") == contents(saved)
    shutil.rmtree(tmp_path / "checkpoint")
    (base := tmp_path / "run/a b/checkpoint-1" / BASE).write_bytes(base.read_bytes()[:-9])
    assert restore().stderr.startswith(b"Nothing is restored")
    assert not (tmp_path / "checkpoint").exists()


@pytest.mark.parametrize("how", ["lost", "changed", "changed with its time", "no room"])
def test_a_base_that_is_not_on_this_disk_costs_only_a_new_one(hub, out, how):
    push(tuned(out, 1), "me/run", keep=1, pack=True, spool_max="1kB" if how == "no room" else None)
    if how == "lost":
        lose_local_state()
    elif how != "no room":
        then = (weights := out / "checkpoint-1/model.safetensors").stat()
        with weights.open("r+b") as file:
            file.seek(-2, os.SEEK_END)
            file.write(b"\1\1")
        if how == "changed with its time":
            os.utime(weights, ns=(then.st_atime_ns, then.st_mtime_ns))
    push(saved := tuned(out, 2), "me/run")
    assert (packs("me/run"), pulled("me/run")) == ([(2, BASE)], contents(saved))
    push(tuned(out, 3), "me/run")
    assert share("me/run") < 0.3


@pytest.mark.anywhere
def test_a_job_goes_on_from_a_pulled_checkpoint_on_a_new_machine(dest, out, tmp_path):
    for step in (1, 2):
        push(tuned(out, step, optimizer=True), dest, keep=1, pack=True)
    lose_local_state()
    there = tmp_path / "there"
    assert contents(ckptsync.resume(dest, there)) == contents(out / "checkpoint-2")
    for step in (3, 4):
        tuned(there, step, optimizer=True)
        assert push(there, dest).sent == [f"checkpoint-{step}"]
    assert {step for step, _ in packs(dest)} == {3, 4}
    assert pulled(dest) == contents(there / "checkpoint-4")


@pytest.mark.parametrize("how", ["flipped", "purged"])
@pytest.mark.anywhere
def test_a_damaged_base_is_reported_for_each_that_needs_it_and_they_are_repaired(dest, hub, out, how):
    push(tuned(out, 1), dest, keep=2, pack=True)
    base = f"{ckptsync.list_checkpoints(dest)[0].path}/{BASE}"
    for step in (2, 3):
        push(tuned(out, step), dest)
    damage(hub, dest, base) if how == "flipped" else purge(dest, base)
    with pytest.raises(ckptsync.BadCheckpoint, match=r"model.safetensors's base checkpoint-1\S*/model.safetensors"):
        ckptsync.verify(dest)
    assert [("base" in c.reason, c.status) for c in ckptsync.list_checkpoints(dest)] == [(True, "pending")] * 2
    push(out, dest)
    # In S3 the base was replaced, and a file that someone else has written stays.
    foreign = [(1, BASE)] * ((kind_of(dest), how) == ("s3", "flipped"))
    assert (listed(dest), packs(dest)) == ([(3, "intact"), (2, "intact")], [*foreign, (2, BASE), (3, BASE)])
    assert pulled(dest, step=2) == contents(out / "checkpoint-2")
    assert kind_of(dest) != "repo" or hub.stats()["stored"] <= sum(stored(dest).values())


@pytest.mark.anywhere
def test_nothing_is_removed_for_a_checkpoint_whose_base_is_gone(dest, out):
    push(tuned(out, 1), dest, pack=False)
    for step in (2, 3):
        push(tuned(out, step), dest, pack=True)
    purge(dest, f"{ckptsync.list_checkpoints(dest)[1].path}/{BASE}")
    assert not cli_json("status", dest)["runs"][0]["safe"]
    ckptsync.prune(dest, keep=1)
    assert pulled(dest) == contents(out / "checkpoint-1")


def test_pull_passes_over_a_damaged_pack_with_or_without_xet(hub, out, tmp_path):
    for step in (1, 2, 3):
        push(tuned(out, step, size=3_000_000), "me/run", pack=True)
    damage(hub, "me/run", f"checkpoint-3/{BASE}")
    for name, env in (("plain", {"HF_HUB_DISABLE_XET": "1"}), ("xet", {})):
        [note] = cli_json("pull", "me/run", tmp_path / name, env=env)["notes"]
        assert "checkpoint-3, the stored copy of model.safetensors is missing or differs" in note
        assert contents(tmp_path / name) == contents(out / "checkpoint-2")


def test_a_rejected_checkpoint_gives_no_base(hub, out):
    push(tuned(out, 1), "me/run", pack=True)
    fine_tune(folder := tuned(out, 2), 2, seed=5)
    (weights := folder / "model.safetensors").write_bytes(weights.read_bytes()[:-2] + b"\xff\x7f")
    (folder / "trainer_state.json").touch()
    with pytest.raises(ckptsync.BadCheckpoint):
        push(folder, "me/run")
    push(tuned(out, 3), "me/run")
    assert (
        ckptsync.receipt("me/run")["checkpoints"][0]["payloads"]["model.safetensors"]["base"]["folder"]
        == "checkpoint-1"
    )


def test_a_file_that_is_overwritten_in_place_is_packed_against_its_earlier_self(hub, out, tmp_path):
    for step in (1, 2):
        fine_tune(tmp_path, step)
        (out / "last.safetensors").write_bytes((tmp_path / "model.safetensors").read_bytes())
        push(out, "me/run", keep=1, pack=True)
    assert share("me/run") < 0.3
    assert pulled("me/run") == contents(out)


def test_a_base_that_is_pruned_during_an_upload_is_not_relied_on(dest, hub, out, watch, tmp_path):
    push(tuned(out, 1), dest, keep=1, pack=True)
    hub.faults({"match": "POST /v1/xorbs/", "do": "hang"})
    hub.reset()
    saved = tuned(out, 3)
    daemon = watch(out, dest, "--settle", 0, env={"CKPTSYNC_PATIENCE": "30"})
    until(lambda: any("xorbs" in line for line in hub.stats()["log"]))
    push(tuned(tmp_path / "elsewhere", 2, seed=7), dest, spool=tmp_path / "spool", health="off", group_by="none")
    assert packs(dest) == [(2, BASE)]
    hub.faults()
    daemon.wait_for("intact", checkpoint="checkpoint-3")
    assert not daemon.seen("sending a bad copy again")
    assert pulled(dest, step=3) == contents(saved)


@pytest.mark.anywhere
def test_each_node_packs_against_its_own_base(dest, hub, tmp_path, node_push, monkeypatch):
    unpublished_reads = "buckets" not in dest
    for step in (1, 2, 3):
        for node in (0, 1):
            fine_tune(tmp_path / f"node{node}/step-{step}", step, name=f"model-rank{node}.safetensors", seed=node)
        for node in (0, 1):
            monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / f"state{node}"))
            hub.faults(*[{"match": "reconstruction", "do": 404}] * (not unpublished_reads))
            node_push(tmp_path / f"node{node}", dest, node, keep=1, pack=True)
    assert listed(dest) == [(3, "intact")]
    assert [step for step, _ in packs(dest)] == [1, 1, 3, 3]
    assert share(dest) < 0.3
    assert pulled(dest, node="1/2") == contents(tmp_path / "node1/step-3")


def test_a_pull_of_a_pack_goes_on_where_it_was_cut(hub, out, tmp_path):
    push(saved := tuned(out, 1, size=100_000_000), "me/run", pack=True)
    hub.faults({"match": "reconstruction", "do": 400, "skip": 9, "times": -1})
    with pytest.raises(ckptsync.Error):
        ckptsync.pull("me/run", tmp_path / "pulled", transfer_memory="500MB")
    hub.faults()
    hub.reset()
    ckptsync.pull("me/run", tmp_path / "pulled")
    assert contents(tmp_path / "pulled") == contents(saved)
    assert hub.stats()["bytes_down"] < 0.7 * ckptsync.list_checkpoints("me/run")[0].stored_bytes


def test_dcp_shards_gain_when_the_number_of_ranks_changes(hub, out):
    for step, ranks in ((1, 1), (2, 2)):
        subprocess.run([sys.executable, "-c", SHARDED_SAVE, out / f"step-{step}", str(step), str(ranks)], check=True)
        push(out, "me/run", keep=1, pack=True)
    assert share("me/run") < 0.3
    assert pulled("me/run") == contents(out / "step-2")
    assert json.dumps(ckptsync.receipt("me/run")).count('"base"') == 2


SHARDED_SAVE = """
import os, sys, torch, torch.distributed as dist, torch.distributed.checkpoint as dcp
from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh
folder, step, ranks = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
child = os.fork() if ranks > 1 else None
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
store = f"file://{os.path.dirname(folder)}-store{step}"
dist.init_process_group("gloo", store, world_size=ranks, rank=int(child == 0))
torch.manual_seed(0)
weight = (torch.randn(600, 200) + step * 1e-4).bfloat16()
sharded = distribute_tensor(weight, init_device_mesh("cpu", (ranks,)), [Shard(0)])
dcp.save({"model.weight": sharded}, checkpoint_id=folder)
if child:
    os.waitpid(child, 0)
os._exit(0)
"""


def test_a_sound_checkpoint_is_not_removed_for_those_whose_base_has_rotted(hub, out):
    push(tuned(out, 1), "me/run", keep=2)
    for step in (2, 3):
        push(saved := tuned(out, step), "me/run", pack=True)
        if step == 2:
            damage(hub, "me/run", f"checkpoint-2/{BASE}")
    assert (listed("me/run")[0], pulled("me/run")) == ((3, "intact"), contents(saved))


def test_a_part_is_not_joined_on_a_base_that_was_found_damaged_meanwhile(hub, tmp_path, node_push):
    for step, senders in ((1, (0, 1)), (2, (0,))):
        for node in (0, 1):
            fine_tune(tmp_path / f"node{node}/step-{step}", step, name=f"model-rank{node}.safetensors", seed=node)
        for node in senders:
            node_push(tmp_path / f"node{node}", "me/run", node, pack=True)
    damage(hub, "me/run", "step-1/model-rank0.safetensors.pack")
    with pytest.raises(ckptsync.BadCheckpoint):
        ckptsync.verify("me/run")
    with pytest.raises(ckptsync.BadCheckpoint):
        node_push(tmp_path / "node1/step-2", "me/run", 1)
    assert (2, "intact") not in listed("me/run")


def test_the_repair_of_a_lost_manifest_leaves_no_base_behind(hub, out):
    for step in (1, 2):
        push(tuned(out, step), "me/run", keep=1, pack=True)
    HfApi().delete_file(".ckptsync/manifests/checkpoint-2.json", "me/run")
    ckptsync.prune("me/run")
    push(out / "checkpoint-2", "me/run")
    assert (listed("me/run"), packs("me/run")) == ([(2, "intact")], [(2, BASE)])


def test_a_backlog_is_packed_against_its_newest_and_a_long_name_is_no_trouble(hub, out):
    for step in (1, 2, 3):
        fine_tune(out / f"checkpoint-{step}", step, name="m" * 235 + ".safetensors")
    push(out, "me/run", pack=True)
    assert [c.stored_bytes < 0.3 * c.bytes for c in ckptsync.list_checkpoints("me/run")] == [False, True, True]
    assert pulled("me/run", step=1) == contents(out / "checkpoint-1")


def test_no_local_copy_is_deleted_for_a_pack_whose_base_has_rotted(hub, out):
    push(tuned(out, 1).parent, "me/run", pack=True)
    saved = {2: contents(tuned(out, 2))}
    push(out, "me/run", delete_local=True)
    damage(hub, "me/run", f"checkpoint-1/{BASE}")
    for step in (3, 4, 5):
        saved[step] = contents(tuned(out, step))
        cli("push", out, "me/run", "--settle", 0, "--delete-local", code=None)
    assert {step: pulled("me/run", step=step) for step in saved} == saved
    assert "cannot be restored" in cli("status", "me/run", "--check", code=4).stdout


def test_a_base_that_has_rotted_is_found_within_ten_saves(hub, out):
    push(tuned(out, 1), "me/run", pack=True, keep=2)
    damage(hub, "me/run", f"checkpoint-1/{BASE}")
    for step in range(2, 12):
        push(newest := tuned(out, step), "me/run")
    assert pulled("me/run") == contents(newest)
