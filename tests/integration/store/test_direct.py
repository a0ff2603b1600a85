"""What a folder and S3 have in common, where an upload goes straight to its path and a listing gives no hash."""

import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import places
import psutil
import pytest
from huggingface_hub import snapshot_download
from support import cli, cli_json, contents, listed, lose_local_state, pulled, push, save, start, steps, tensors, until

import ckptsync

pytestmark = pytest.mark.anywhere("folder")


def newest(dest, name="model.safetensors"):
    return f"{ckptsync.list_checkpoints(dest)[0].path}/{name}"


def unlisted(dest):
    folders = tuple(c.path.removeprefix(places.prefix_of(dest)) + "/" for c in ckptsync.list_checkpoints(dest))
    records = tuple(
        f".ckptsync/{kind}/{folder[:-1]}.json" for kind in ("manifests", "verdicts", "summaries") for folder in folders
    )
    files = (path for path in places.sizes(dest) if not path.startswith((*folders, *records)))
    return [path for path in files if not (path.startswith(".ckptsync/run/") and path.endswith(".json"))]


def test_files_lie_as_the_trainer_wrote_them_and_need_no_account(dest, hub, out):
    saved = contents(save(out, 1))
    offline = {"HF_TOKEN": "", "HF_HUB_OFFLINE": "1"}
    cli("watch", out, dest, "--settle", 0, "--resume", "--", "true", env=offline)
    assert {name: places.read(dest, newest(dest, name)) for name in saved} == saved
    shutil.rmtree(out)
    assert contents(cli("resume", dest, out, env=offline).stdout.strip()) == saved
    assert hub.stats()["log"] == []


def test_nothing_is_removed_for_a_checkpoint_that_was_replaced_by_a_file_of_its_size(dest, out):
    for step in (1, 2):
        push(save(out, step), dest)
    places.write(dest, newest(dest), bytes(len(places.read(dest, newest(dest)))))
    lose_local_state()
    assert not ckptsync.status(dest)[0]["safe"]
    ckptsync.prune(dest, keep=1)
    assert listed(dest) == [(2, "pending"), (1, "intact")]
    push(out, dest, delete_local=True)
    assert (listed(dest), pulled(dest), unlisted(dest)) == ([(2, "intact")], contents(out / "checkpoint-2"), [])


def test_equal_bytes_are_two_files_and_each_is_read_back(dest, hub, out):
    for step in (1, 2):
        tensors((folder := save(out, step)) / "frozen.safetensors", 0, name="frozen.weight")
        push(folder, dest, read_back="sampled")
    receipt = ckptsync.receipt(dest)["checkpoints"][0]
    assert receipt["verdict"]["read_back"] == {"method": "full", "bytes": receipt["bytes"]}
    places.damage(hub, dest, newest(dest, "frozen.safetensors"))
    cli("verify", dest, code=4)
    assert listed(dest) == [(2, "pending"), (1, "intact")]


def test_a_run_that_was_moved_with_another_tool_goes_on(dest, out):
    for step in (1, 2):
        push(save(out, step), f"{dest}/old", keep=2)
    for path in places.sizes(f"{dest}/old"):
        places.write(
            dest, f"{places.prefix_of(dest)}new/{path}", places.read(dest, f"{places.prefix_of(dest)}old/{path}")
        )
    push(save(out, 3).parent, f"{dest}/new")
    assert (listed(f"{dest}/new"), unlisted(f"{dest}/new")) == ([(3, "intact"), (2, "intact")], [])
    assert [run.dest for run in ckptsync.runs(dest)] == [f"{dest}/new", f"{dest}/old"]


def test_a_killed_upload_lists_nothing_and_the_next_takes_its_finished_files_over(dest, out, request):
    tensors((folder := save(out, 1, size=12_000_000, optimizer=False)) / "ema.safetensors", 5, size=30_000_000)
    (folder / "trainer_state.json").touch()
    # On one core the files go one after the other.
    one_core = {"preexec_fn": lambda: os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])}
    pushing = start(["push", out, dest, "--settle", 0, "--max-rate", "20MB"], 1, 2, **one_core)
    [done] = until(lambda: [path for path in places.sizes(dest) if path.endswith("ema.safetensors")])
    time.sleep(0.1)
    children = psutil.Process(pushing.pid).children(recursive=True)
    pushing.kill()
    pushing.wait()
    until(lambda: not any(child.is_running() and child.status() != "zombie" for child in children), 10)
    assert steps(dest) == []
    # If it is taken over and not sent, the read-back finds this, and the file is repaired.
    places.write(dest, places.prefix_of(dest) + done, bytes(places.sizes(dest)[done]))
    assert "sending a bad copy again" in cli("push", out, dest, "--settle", 0).stderr
    assert (pulled(dest), unlisted(dest)) == (contents(folder), [])
    if places.kind_of(dest) == "s3":
        key = places.prefix_of(dest) + done.replace("ema", "model")
        assert request.getfixturevalue("s3").unfinished_uploads(key) == []


def test_writers_of_one_save_keep_one_copy_and_the_one_before(dest, out, tmp_path):
    cli("push", save(out, 1).parent, dest, "--keep", 2, "--settle", 0)
    save(out, 2)
    with ThreadPoolExecutor(4) as pool:
        homes = ({"XDG_STATE_HOME": str(tmp_path / f"home{n}"), "CKPTSYNC_PATIENCE": "30"} for n in range(4))
        list(pool.map(lambda env: cli("push", out, dest, "--settle", 0, env=env), homes))
    ckptsync.prune(dest)
    assert (listed(dest), unlisted(dest)) == ([(2, "intact"), (1, "intact")], [])


def test_the_rate_is_held_in_both_directions(dest, out, tmp_path):
    save(out, 1, size=1_500_000)
    for command in (("push", out, dest, "--settle", 0), ("pull", dest, tmp_path / "back")):
        began_at = time.monotonic()
        cli(*command, "--max-rate", "3MB")
        assert time.monotonic() - began_at > (1.9 if command[0] == "push" else 0.95)


def test_a_secret_goes_only_where_the_user_does_not_call_it_public(dest, out):
    (save(out, 1) / "hparams.yaml").write_text("password: hunter2hunter2\n")
    (out / "checkpoint-1/trainer_state.json").touch()
    push(out, f"{dest}/a", allow_secrets=True, public=True)
    push(out, f"{dest}/b", allow_secrets=True)
    assert ["hparams.yaml" in pulled(f"{dest}/{name}") for name in "ab"] == [False, True]


def test_a_sweep_is_pushed_listed_exported_and_deleted(dest, tmp_path):
    for name in ("lr1", "lr2"):
        (save(tmp_path / "sweep" / name, 1) / "config.json").write_text("{}")
        (tmp_path / "sweep" / name / "checkpoint-1/trainer_state.json").touch()
    cli("push", tmp_path / "sweep/*", f"{dest}/{{name}}", "--settle", 0, "--device", "none")
    assert [run["dest"] for run in cli_json("runs", dest)["runs"]] == [f"{dest}/lr1", f"{dest}/lr2"]
    assert "parent" in cli("resume", dest, tmp_path / "new", code=2).stderr
    cli("export", f"{dest}/lr2", "me/model")
    exported = contents(snapshot_download("me/model", cache_dir=tmp_path / "cache"))["model.safetensors"]
    assert exported == contents(tmp_path / "sweep/lr2/checkpoint-1")["model.safetensors"]
    places.write(dest, places.prefix_of(dest) + "lr1/notes.txt", b"mine")
    for name in ("lr1", "lr2"):
        cli("delete", f"{dest}/{name}", "--yes")
    assert [*places.sizes(dest)] == ["lr1/notes.txt"]
    cli("resume", f"{dest}/lr2", tmp_path / "new", code=3)


def test_doctor_live_runs_the_job_and_leaves_nothing(dest):
    checks = cli_json("doctor", "--live", dest, "--device", "none", env={"HF_TOKEN": ""})["checks"]
    assert "every byte is as it was saved" in str(checks) and "Hub" not in str(checks)
    assert (checks[-1]["check"], places.sizes(dest), ckptsync.status()) == ("delete", {}, [])
    assert not list(Path(dest).glob("*"))
