"""Each fault ends in success, or in the right error with one sentence."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import threading

import pytest
from huggingface_hub import HfApi
from support import (
    CKPTSYNC,
    cli,
    contents,
    listed,
    lose_local_state,
    pulled,
    push,
    push_bad,
    save,
    steps,
    tensors,
    until,
)

import ckptsync

WRITE = "POST .*/(commit/main|batch)$"
BIG = 3_000_000


def overwrite(dest, path, data):
    if "buckets" in dest:
        HfApi().batch_bucket_files("me/store", add=[(data, f"run/{path}")])
    else:
        HfApi().upload_file(path_or_fileobj=data, path_in_repo=path, repo_id=dest)


def stored_path(dest, index=0):
    return ckptsync.list_checkpoints(dest)[index].path


def folder_of(dest, index=0):
    return stored_path(dest, index).removeprefix("run/")


def damage(hub, dest, name, index=0):
    hub.damage("buckets/me/store" if "buckets" in dest else dest, f"{stored_path(dest, index)}/{name}")


@pytest.mark.parametrize("do", [503, "reset", 429, "lose_reply"])
def test_passing_faults_on_every_kind_of_request(dest, hub, out, monkeypatch, do):
    monkeypatch.setenv("CKPTSYNC_LEASE", "2")
    push(save(out, 1), dest, keep=1)
    folder = save(out, 2, size=BIG)
    routes = [WRITE, "/v1/xorbs/", "/v1/shards", "/blob/", "/resolve/", "paths-info", "xet-write", "/tree/", "squash"]
    hub.faults(*({"match": route, "do": do, "retry_after": 0} for route in [*routes, "lfs-files/batch"]))
    push(out, dest)
    assert listed(dest) == [(2, "intact")]
    assert pulled(dest) == contents(folder)
    assert hub.stats()["stored"] < 2 * BIG + 40_000


def test_commits_whose_replies_are_lost_are_not_made_twice(hub, out):
    push(save(out, 1), "me/run", keep=1)
    hub.reset()
    hub.faults({"match": "commit/main", "do": "lose_reply"}, {"match": "commit/main", "do": "lose_reply", "skip": 1})
    result = push(save(out, 2), "me/run")
    assert (len(hub.stats()["commits"]), hub.stats()["squashes"], result.removed) == (2, 1, ["checkpoint-1"])


@pytest.mark.parametrize("route", ["POST /v1/shards", "POST /v1/xorbs/", "GET /blob/", "paths-info"])
@pytest.mark.hub
def test_what_hangs_is_ended_and_tried_again(hub, out, monkeypatch, route):
    monkeypatch.setenv("CKPTSYNC_TIMEOUT", "1")
    hub.faults({"match": route, "do": "hang"})
    push(save(out, 1, size=BIG), "me/run")
    assert listed("me/run") == [(1, "intact")]


def test_a_slow_link_that_keeps_moving_is_left_alone(hub, out, monkeypatch, caplog):
    monkeypatch.setenv("CKPTSYNC_TIMEOUT", "3")
    hub.set(rate=3_000_000)
    push(save(out, 1, size=20_000_000, optimizer=False), "me/run", read_back="sampled")
    assert "retrying" not in caplog.text
    assert hub.stats()["bytes_up"] < 21_000_000


@pytest.mark.parametrize(
    ("fault", "code", "words"),
    [
        ({"match": ".", "do": 503}, 5, "try again later"),
        ({"match": ".", "do": "reset"}, 5, "Cannot reach the Hub"),
        ({"match": "commit/", "do": 412}, 5, "nobody else commits"),
        ({"match": "commit/", "do": 409}, 5, "nobody else commits"),
        ({"match": "commit/", "do": 429, "message": "Too many repository commits. Retry in about 1 hour"}, 5, "60 min"),
        ({"match": "xorbs/", "do": 500}, 5, "A transfer failed"),
        ({"match": "commit/", "do": 400, "message": "You have exceeded your public storage space"}, 6, "needs"),
    ],
)
def test_faults_that_never_clear(hub, out, fault, code, words):
    hub.faults(fault | {"times": -1})
    said = cli("push", save(out, 1), "me/run", code=code).stderr.splitlines()[-1]
    assert said.startswith("error: ") and words in said
    hub.faults()
    assert steps("me/run") == []


@pytest.mark.hub
def test_an_expired_token_never_reads_as_an_empty_run(dest, hub, out, tmp_path):
    push(save(out, 1), dest)
    hub.set(token="hf_new")
    for job in (ckptsync.list_checkpoints, ckptsync.prune, lambda dest: ckptsync.resume(dest, tmp_path)):
        with pytest.raises(ckptsync.NeedsPerson, match="hf auth login"):
            job(dest)


def test_a_read_only_token_can_pull_and_cannot_push(dest, hub, out):
    push(folder := save(out, 1), dest)
    hub.set(read_only=1)
    assert pulled(dest) == contents(folder)
    with pytest.raises(ckptsync.NeedsPerson):
        push(save(out, 2), dest)


@pytest.mark.hub
def test_a_xet_token_that_expires_in_the_middle_of_a_file(hub, out):
    hub.set(xet_token_life=2, rate=4_000_000)
    push(save(out, 1, size=10_000_000, optimizer=False), "me/run")
    assert listed("me/run") == [(1, "intact")]
    assert sum("xet-write-token" in line for line in hub.stats()["log"]) > 1


@pytest.mark.parametrize("why", ["the endpoint has none", "it is switched off"])
@pytest.mark.hub
def test_without_xet_a_repo_uses_lfs(hub, out, tmp_path, why):
    env = {"HF_HUB_DISABLE_XET": "1"} if "off" in why else {}
    hub.set(xet=int(bool(env)))
    push(save(out, 1), "me/run", keep=1)
    hub.reset()
    cli("push", folder := save(out, 2, size=BIG), "me/run", env=env)
    cli("pull", "me/run", tmp_path / "back", env=env)
    assert contents(tmp_path / "back") == contents(folder)
    assert (hub.stats()["first_xorb_at"], steps("me/run")) == (None, [2])


def test_a_full_quota_sacrifices_nothing_and_says_what_is_needed(dest, hub, out):
    for step in (1, 2):
        push(save(out, step, size=400_000), dest, keep=2)
    hub.set(quota=2_000_000)
    with pytest.raises(ckptsync.NeedsPerson, match="checkpoint-3 needs 800 kB"):
        push(save(out, 3, size=400_000), dest)
    assert steps(dest) == [2, 1]
    push(out, dest, keep=1)
    assert steps(dest) == [3]


def test_a_prune_works_when_the_quota_is_already_exceeded(dest, hub, out):
    for step in (1, 2, 3):
        push(save(out, step), dest)
    hub.set(quota=150_000)
    ckptsync.prune(dest, keep=1)
    assert steps(dest) == [3]


@pytest.mark.hub
def test_a_partly_failed_batch_is_finished(hub, out):
    dest = "hf://buckets/me/store/run"
    hub.faults({"match": "batch", "do": "fail_some", "skip": 1, "times": 2})
    push(folder := save(out, 1), dest)
    assert pulled(dest) == contents(folder)


def test_an_abandoned_bucket_upload_is_collected_once_it_is_old(hub, out, monkeypatch):
    dest = "hf://buckets/me/store/run"
    push(save(out, 1), dest)
    before = hub.stats()["stored"]
    hub.faults({"match": "batch", "do": 418, "skip": 2})
    with pytest.raises(ckptsync.Error):
        push(save(out, 2), dest)
    ckptsync.prune(dest)
    assert hub.stats()["stored"] > before + 80_000
    monkeypatch.setenv("CKPTSYNC_ABANDON", "0")
    ckptsync.prune(dest)
    assert hub.stats()["stored"] == before


def test_one_bad_download_condemns_nothing(dest, hub, out):
    hub.faults({"match": "GET /blob/", "do": "corrupt"}, {"match": "resolve.*trainer_state", "do": "corrupt"})
    result = push(folder := save(out, 1, size=BIG), dest)
    assert result.checkpoints[0].status == "intact"
    assert hub.stats()["bytes_up"] < 2.1 * BIG
    hub.faults({"match": "GET /blob/", "do": "corrupt"}, {"match": "resolve.*manifests", "do": "corrupt"})
    assert pulled(dest) == contents(folder)


def test_a_read_back_that_keeps_failing_leaves_it_pending_until_it_is_sent_again(dest, hub, out):
    push(save(out, 1), dest, keep=1)
    hub.faults({"match": "resolve.*model.safetensors", "do": "corrupt", "times": -1})
    assert "differs from the manifest" in str(push_bad(save(out, 2), dest))
    assert listed(dest) == [(2, "pending"), (1, "intact")]
    hub.faults()
    push(out, dest)
    assert listed(dest) == [(2, "intact")]


@pytest.mark.parametrize("node", [None, "0/1"])
def test_a_large_file_whose_copy_is_bad_is_sent_again_by_the_same_push(hub, out, caplog, node):
    def good_again(transfer):
        if "sending a bad copy again" in caplog.text:
            hub.faults()

    hub.faults({"match": "GET /blob/", "do": "corrupt", "times": -1})
    push(folder := save(out, 1, size=17_000_000, optimizer=False), "me/run", node=node, progress=good_again)
    assert "sending a bad copy again" in caplog.text
    assert (listed("me/run"), pulled("me/run")) == ([(1, "intact")], contents(folder))


@pytest.mark.hub
def test_a_damaged_copy_is_passed_over_found_by_verify_and_repaired_by_push(dest, hub, out, tmp_path):
    older, newer = save(out, 1), save(out, 2, size=BIG)
    push(out, dest)
    damage(hub, dest, "model.safetensors")
    result = ckptsync.pull(dest, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(older)
    assert "checkpoint-2" in result.notes[0]
    with pytest.raises(ckptsync.BadCheckpoint, match="push it again"):
        ckptsync.verify(dest)
    assert listed(dest) == [(2, "pending"), (1, "intact")]
    push(out, dest)
    assert pulled(dest) == contents(newer)


@pytest.mark.hub
def test_sampled_read_back_fetches_little_and_says_so(dest, hub, out):
    push(save(out, 1, size=60_000_000, optimizer=False), dest, read_back="sampled")
    assert hub.stats()["bytes_down"] < 15_000_000
    assert ckptsync.receipt(dest)["checkpoints"][0]["verdict"]["read_back"]["method"] == "sampled"


@pytest.mark.parametrize("finisher", ["push", "pull"])
def test_checks_that_a_dead_node_left_pending_are_finished(dest, hub, out, tmp_path, finisher):
    folder = save(out, 2)
    hub.faults({"match": "resolve.*model.safetensors", "do": 418})
    with pytest.raises(ckptsync.Error):
        push(out, dest)
    assert listed(dest) == [(2, "pending")]
    lose_local_state()
    if finisher == "push":
        push(save(tmp_path / "elsewhere", 3), dest)
    else:
        assert pulled(dest) == contents(folder)
    assert listed(dest)[-1] == (2, "intact")


def test_a_manifest_from_a_newer_version_stops_all_pruning(dest, out):
    for step in (1, 2, 3):
        save(out, step)
    push(out, dest)
    overwrite(dest, f".ckptsync/manifests/{folder_of(dest, 1)}.json", b'{"format": 99}')
    with pytest.raises(ckptsync.UsageError, match="upgrade ckptsync"):
        ckptsync.prune(dest, keep=1)
    with pytest.raises(ckptsync.UsageError, match="upgrade ckptsync"):
        push(save(out, 4), dest, keep=1)
    assert steps(dest) == [4, 3, 2, 1]


def test_a_damaged_manifest_displaces_nothing_and_a_push_repairs_it(dest, out):
    older, newer = save(out, 1), save(out, 2)
    push(out, dest)
    overwrite(dest, f".ckptsync/manifests/{folder_of(dest)}.json", b"{ cut")
    ckptsync.prune(dest, keep=1)
    assert pulled(dest) == contents(older)
    push(out, dest)
    assert (steps(dest), pulled(dest)) == ([2], contents(newer))


def test_a_manifest_cannot_lead_out_of_the_folder(hub, out, tmp_path):
    push(save(out, 1), "me/run")
    path = ".ckptsync/manifests/checkpoint-1.json"
    manifest = json.loads(open(HfApi().hf_hub_download("me/run", path)).read())  # noqa: PTH123, SIM115
    manifest["payloads"]["../escaped"] = manifest["payloads"]["trainer_state.json"]
    overwrite("me/run", path, json.dumps(manifest).encode())
    HfApi().delete_file(".ckptsync/run.json", "me/run")
    with pytest.raises(ckptsync.BadCheckpoint, match="damaged"):
        ckptsync.pull("me/run", tmp_path / "deep/back")
    assert not list(tmp_path.rglob("escaped"))


def test_a_damaged_ledger_is_rebuilt_from_the_manifests(hub, out):
    for step in (1, 2):
        save(out, step, nan=step == 2)
    push_bad(out, "me/run")
    overwrite("me/run", ".ckptsync/run.json", b"\xff")
    assert listed("me/run") == [(2, "rejected"), (1, "intact")]
    push(save(out, 3), "me/run", keep=1)
    assert [(c.step, c.mark) for c in ckptsync.list_checkpoints("me/run")] == [(3, None), (2, "keep"), (1, "keep")]


def test_a_ledger_that_only_arrives_wrong_is_not_lost(dest, hub, out):
    push(save(out, 1), dest, keep=1, keep_steps=[1])
    hub.faults({"match": r"resolve.*ckptsync(/|%2F)run", "do": "corrupt", "times": -1})
    with contextlib.suppress(ckptsync.Unreachable):
        ckptsync.prune(dest, keep=2)
    hub.faults()
    assert (steps(dest), pulled(dest)) == ([1], contents(out / "checkpoint-1"))
    assert ckptsync.receipt(dest)["rules"].get("keep_steps") == [1] or ckptsync.list_checkpoints(dest)[0].mark == "keep"


def test_a_bare_404_never_reads_as_an_empty_run(dest, hub, out, tmp_path):
    push(save(out, 1), dest)
    hub.faults({"match": "/commits/|/tree/", "do": 404})
    with pytest.raises(ckptsync.Unreachable):
        ckptsync.resume(dest, tmp_path)


def test_a_refused_download_is_no_bad_copy(dest, hub, out):
    push(save(out, 1), dest)
    hub.faults({"match": "resolve.*model.safetensors", "do": 403, "times": -1})
    with pytest.raises(ckptsync.NeedsPerson):
        ckptsync.verify(dest)
    assert listed(dest) == [(1, "intact")]


def test_a_pull_changes_no_rule_and_needs_no_commit(hub, out):
    push(save(out, 1, loss=1.0, acc=0.1), "me/run", keep_best=1, metric="loss")
    hub.faults({"match": "resolve.*model.safetensors", "do": 418})
    with pytest.raises(ckptsync.Error):
        push(folder := save(out, 2, loss=2.0, acc=0.2), "me/run")
    hub.faults({"match": "commit/main", "do": 429, "message": "Too many repository commits", "retry_after": 3600})
    for status in ("pending", "intact"):
        assert pulled("me/run", best=True, metric="acc", mode="max") == contents(folder)
        assert listed("me/run")[0] == (2, status)
    assert ckptsync.receipt("me/run")["rules"]["metric"] == "loss"


def test_corrupt_local_state_costs_nothing(hub, out):
    push(save(out, 1), "me/run")
    for folder, _, names in os.walk(os.environ["XDG_STATE_HOME"]):
        for name in [*names, "identified.json"]:
            with open(f"{folder}/{name}", "wb") as file:  # noqa: PTH123
                file.write(b'{"dest": 7, "x": [1, 2, 3], "updated_at": "\xc3\xa9"}')
    assert push(save(out, 2), "me/run").sent == ["checkpoint-2"]
    cli("status")


def test_a_full_disk_during_a_pull_leaves_no_folder(hub, out, tmp_path):
    push(save(out, 1, size=BIG), "me/run")
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))  # noqa: E731
    assert "disk is full" in cli("pull", "me/run", tmp_path / "back", code=6, preexec_fn=limit).stderr
    assert not (tmp_path / "back").exists()


def test_a_disk_with_no_room_at_all_stops_a_push_and_lists_nothing(hub, out):
    limit = lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (0, 0))  # noqa: E731
    assert "disk is full" in cli("push", save(out, 1), "me/run", code=6, preexec_fn=limit).stderr
    assert steps("me/run") == []


def test_an_interrupted_pull_does_not_fetch_its_finished_files_again(dest, hub, out, tmp_path):
    tensors((folder := save(out, 1)) / "large.safetensors", 0, size=5 * BIG)
    push(out, dest)
    hub.faults({"match": "resolve.*trainer_state", "do": "hang"})
    with subprocess.Popen([CKPTSYNC, "pull", dest, tmp_path / "back"]) as process:
        until(lambda: any(path.stat().st_size > 5 * BIG for path in tmp_path.glob(".*/*/files/large*")))
        process.kill()
    assert not (tmp_path / "back").exists()
    hub.faults()
    hub.reset()
    assert contents(ckptsync.pull(dest, tmp_path / "back").folder) == contents(folder)
    assert hub.stats()["bytes_down"] < 200_000
    assert sorted(path.name for path in tmp_path.iterdir()) == ["back", "out"]


def test_a_prune_during_a_pull_ends_in_the_newer_checkpoint(dest, hub, out, tmp_path):
    push(save(out, 1), dest, keep=1)
    hub.reset()
    hub.faults({"match": "resolve.*checkpoint-1.*model", "do": "hang"})
    results = []
    puller = threading.Thread(target=lambda: results.append(ckptsync.pull(dest, tmp_path / "back")))
    puller.start()
    until(lambda: any("model" in line and "resolve" in line for line in hub.stats()["log"]))
    push(newer := save(out, 2), dest)
    hub.faults()
    puller.join()
    assert (results[0].checkpoint.step, contents(tmp_path / "back")) == (2, contents(newer))


def test_a_scan_that_crashes_in_verify_is_a_failure_and_lowers_nothing(hub, out, tmp_path):
    push(save(out, 1), "me/run")
    # The scan's child alone imports NumPy.
    (tmp_path / "numpy.py").write_text("raise ImportError('broken')")
    assert "could not be checked" in cli("verify", "me/run", code=1, env={"PYTHONPATH": str(tmp_path)}).stderr
    assert listed("me/run") == [(1, "intact")]


def test_a_dead_nodes_checkpoint_is_not_fetched_into_a_full_spool(hub, out, tmp_path):
    hub.faults({"match": "resolve.*model.safetensors", "do": 418})
    with pytest.raises(ckptsync.Error):
        push(save(out, 1), "me/run")
    result = push(save(tmp_path / "elsewhere", 2), "me/run", spool_max=1000)
    assert "no room to check checkpoint-1" in result.waiting[0].reason
    assert listed("me/run") == [(2, "intact"), (1, "pending")]


def test_a_pull_that_was_killed_while_it_moved_files_into_a_mount_is_finished(hub, out, tmp_path, monkeypatch):
    push(folder := save(out, 1), "me/run")
    (back := tmp_path / "back").mkdir()
    # Like a mount point, the working directory cannot be replaced by a rename.
    monkeypatch.chdir(back)
    hub.faults({"match": "resolve.*trainer_state", "do": 418})
    with pytest.raises(ckptsync.Error):
        ckptsync.pull("me/run", back)
    [staging] = back.glob(".*/files")
    shutil.copytree(folder, staging, dirs_exist_ok=True)
    (staging / "model.safetensors").rename(back / "model.safetensors")
    ckptsync.pull("me/run", back)
    assert contents(back) == contents(folder)


def test_a_folder_that_cannot_be_made_is_refused(hub, out):
    push(save(out, 1), "me/run")
    (out / "link").symlink_to("link")
    for folder in (out / "checkpoint-1/model.safetensors/back", "/proc/none/back", out / "link/back"):
        assert "choose another folder" in cli("pull", "me/run", folder, code=2).stderr
    assert "loop of links" in cli("watch", out / "link", "me/run", code=2).stderr


def test_a_manifest_that_only_arrives_wrong_leaves_no_files_behind(dest, hub, out):
    for step in (1, 2):
        # With enough files, the bit that is flipped is in their list.
        for number in range(10):
            (save(out, step) / f"{number}.txt").write_text("text")
        push(out / f"checkpoint-{step}", dest)
    hub.faults({"match": "resolve.*manifests.*checkpoint-1", "do": "corrupt", "times": -1})
    assert "cannot be read" in ckptsync.prune(dest, keep=1).checkpoints[1].reasons[0]
    hub.faults()
    ckptsync.prune(dest)
    assert steps(dest) == [2]
    assert hub.stats()["stored"] < 90_000


@pytest.mark.parametrize("pack", [False, True], ids=["plain", "packed"])
def test_a_download_that_is_refused_is_never_taken_for_damage(hub, out, monkeypatch, pack):
    tensors(out / "step-1/model.safetensors", 1, size=2_000_000)
    push(out, "me/run", pack=pack)
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "0.05")
    hub.faults({"match": "GET /v2/reconstructions/", "do": 403, "times": -1})
    # Xet hides such a failure about every second time.
    for _ in range(6):
        with pytest.raises(ckptsync.Error, match="try again later"):
            ckptsync.verify("me/run")
    hub.faults()
    assert listed("me/run") == [(1, "intact")]
