"""`copy`, between every kind of destination and a folder."""

import os
import threading
from pathlib import Path

import places
import pytest
from support import cli, cli_json, contents, listed, lose_local_state, pulled, push, push_bad, save, steps, tuned

import ckptsync


@pytest.fixture
def archive(hub, tmp_path):
    return str(tmp_path / "archive")


def records(dest):
    receipt = ckptsync.receipt(dest)
    facts = ("name", "step", "status", "mark", "digest", "metrics", "group", "verdict", "resumable")
    rules = {key: value for key, value in receipt["rules"].items() if key != "is_copied"}
    attached = {name: file["sha256"] for name, file in receipt["attached"].items()}
    checkpoints = [{fact: row[fact] for fact in facts} for row in receipt["checkpoints"] if row["status"] == "intact"]
    return checkpoints, rules, attached, receipt["labels"], receipt["segments"]


@pytest.mark.anywhere
def test_a_run_goes_there_and_back_with_its_records_and_goes_on(dest, archive, out, tmp_path):
    (out / "train.log").write_text("a line\n")
    for step in (1, 2):
        save(out, step, size=12_000_000 if step == 2 else 40_000, eval_loss=1 / step)
    cli(
        "watch",
        out,
        archive,
        "--keep",
        2,
        "--attach",
        "*.log",
        "--label",
        "a=b",
        "--settle",
        0,
        "--health",
        "off",
        "--",
        "true",
    )
    ckptsync.mark(archive, "checkpoint-1", "keep")
    push_bad(save(out, 3, nan=True), archive)
    before = places.sizes(archive)
    assert [c.step for c in ckptsync.copy(archive, dest, dry_run=True).checkpoints] == [2, 1]
    assert "Copied 2 checkpoints" in cli("copy", archive, dest).stdout
    there = places.sizes(dest)
    again = ckptsync.copy(archive, dest)
    assert (again.checkpoints, again.bytes_sent, again.already_there, places.sizes(dest)) == ([], 0, 2, there)
    ckptsync.copy(dest, back := str(tmp_path / "back"))
    assert records(archive) == records(dest) == records(back) and places.sizes(archive) == before
    assert pulled(back) == contents(out / "checkpoint-2")

    lose_local_state()
    ckptsync.resume(dest, new := tmp_path / "new", in_place=True)
    assert (new / "train.log").read_text() == "a line\n"
    for step in (4, 5):
        push(save(new, step).parent, dest)
    assert steps(dest) == [5, 4, 1]


@pytest.mark.anywhere
def test_packs_go_as_they_are_with_the_bases_that_they_need(dest, archive, out):
    for step in (1, 2, 3):
        push(tuned(out, step), archive, keep=1, pack=True)
    assert ckptsync.copy(archive, dest).checkpoints[0].stored_bytes < 10_000
    push(tuned(out, 4), archive)
    assert ckptsync.copy(archive, dest).bytes_sent < 10_000
    ckptsync.prune(dest)
    lose_local_state()
    assert (listed(dest), pulled(dest)) == ([(4, "intact")], contents(out / "checkpoint-4"))


@pytest.mark.anywhere
def test_what_is_lost_at_the_far_end_is_sent_again(dest, archive, out):
    push(save(out, 1), archive)
    ckptsync.copy(archive, dest)
    places.purge(dest, f"{ckptsync.list_checkpoints(dest)[0].path}/model.safetensors")
    assert 40_000 < ckptsync.copy(archive, dest).bytes_sent < 41_000
    assert (listed(dest), pulled(dest)) == ([(1, "intact")], contents(out / "checkpoint-1"))


@pytest.mark.parametrize("size", [40_000, 11_000_000])
def test_a_damaged_checkpoint_is_not_copied_and_the_others_are(hub, archive, out, size):
    for step in (1, 2):
        push(save(out, step, size=size, optimizer=False), archive)
    places.damage(hub, archive, f"{ckptsync.list_checkpoints(archive)[0].path}/model.safetensors")
    assert "differs from the manifest" in cli("copy", archive, "me/run", code=4, env={"CKPTSYNC_PATIENCE": "9"}).stderr
    assert listed("me/run") == [(1, "intact")]


def test_the_far_end_is_read_back_and_a_transfer_that_breaks_begins_again(hub, archive, out, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "9")
    push(folder := save(out, 1, size=11_000_000, optimizer=False), archive)
    hub.faults({"match": "POST /v1/shards", "do": 400})
    ckptsync.copy(archive, "me/run")
    assert hub.stats()["bytes_down"] > 10_000_000 and pulled("me/run") == contents(folder)


def test_no_large_file_touches_this_disk(hub, archive, out):
    push(save(out, 1, size=30_000_000), "me/run")
    state, peak, done = Path(os.environ["XDG_STATE_HOME"]), [0], threading.Event()

    def measure():
        while not done.wait(0.01):
            peak.append(sum(path.stat().st_size for path in state.glob("ckptsync/verify-*/*/*.safetensors")))

    (measuring := threading.Thread(target=measure)).start()
    ckptsync.copy("me/run", archive, max_rate="100MB")
    done.set()
    measuring.join()
    assert len(peak) > 20 and max(peak) == 0 and pulled(archive) == contents(out / "checkpoint-1")


def test_a_mirror_follows_marks_and_keeps_what_the_original_removes(archive, out, tmp_path):
    mirror = str(tmp_path / "mirror")
    for step in (1, 2, 3):
        push(save(out, step), archive, keep=1)
        notes = ckptsync.copy(archive, mirror).notes
    assert steps(mirror) == [3, 2, 1] and "ckptsync prune" in notes[-1]
    ckptsync.mark(archive, "checkpoint-3", "bad")
    push(save(out, 4), archive)
    ckptsync.copy(archive, mirror)
    assert [c.mark for c in ckptsync.list_checkpoints(mirror)] == [None, "bad", None, None]

    ckptsync.prune(mirror, keep="all")
    ckptsync.prune(archive, keep=2)
    ckptsync.delete(mirror, "checkpoint-4")
    assert ckptsync.copy(archive, mirror).checkpoints == [] and ckptsync.receipt(mirror)["rules"]["keep"] == "all"
    ckptsync.copy(archive, mirror, name="checkpoint-4")
    assert pulled(mirror) == contents(out / "checkpoint-4")


def test_another_runs_checkpoints_and_rules_stay_as_they_are(archive, hub, out, tmp_path):
    push(theirs := save(tmp_path / "other", 2, seed=9), "me/there")
    for step in (1, 2):
        push(tuned(out, step), "me/run", keep=1, pack=True)
    ckptsync.copy("me/run", "me/there")
    ckptsync.prune("me/there")
    found = [pulled("me/there", name=checkpoint.digest) for checkpoint in ckptsync.list_checkpoints("me/there")]
    assert found == [contents(out / "checkpoint-2"), contents(theirs)]
    assert "keep" not in ckptsync.receipt("me/there")["rules"]


def test_a_secret_that_was_let_through_goes_no_further_unless_it_is_allowed_again(archive, out):
    (save(out, 1) / "hparams.yaml").write_text("password: hunter2hunter2\n")
    (out / "checkpoint-1/trainer_state.json").touch()
    push(out, archive, allow_secrets=True)
    for flags in ((), ("--allow-secrets", "--public")):
        assert "hparams.yaml holds" in cli("copy", archive, "me/run", *flags, code=4).stderr
    cli("copy", archive, "me/run", "--allow-secrets")
    assert "hparams.yaml" in pulled("me/run")


def test_one_is_chosen_as_for_pull_and_a_sweep_goes_run_by_run(archive, out, tmp_path):
    for step, loss in ((1, 1.0), (2, 1.1)):
        save(out, step, eval_loss=loss)
    for name in "ab":
        push(out, f"{archive}/{name}", metric="eval_loss")
    assert [c.step for c in ckptsync.copy(archive, "me/best", best=True).checkpoints] == [1]
    assert len(cli_json("copy", archive, "hf://me/sweep", "--step", 1)["runs"]) == 2
    assert [steps(f"hf://me/sweep/{name}") for name in "ab"] == [[1], [1]]
    cli("copy", f"{archive}/a", f"{archive}/../archive/a", code=2)
    assert "lies among the runs" in cli("copy", archive, f"{archive}/backup", code=2).stderr
    cli("copy", f"{archive}/none", "me/run", code=3)


def test_a_mirror_gets_back_what_it_pruned_for_a_save_that_turns_out_bad(archive, out, tmp_path):
    for step in (1, 2):
        push(save(out, step), archive)
    ckptsync.copy(archive, mirror := tmp_path / "mirror")
    ckptsync.prune(mirror, keep=1)
    ckptsync.mark(archive, "checkpoint-2", "bad")
    ckptsync.copy(archive, mirror)
    assert pulled(mirror) == contents(out / "checkpoint-1")
    ckptsync.mark(archive, "checkpoint-1", "bad")
    assert "has no good checkpoint" in cli("copy", archive, mirror, code=4).stderr


def test_a_checkpoint_that_is_pruned_from_under_it_gives_way_to_its_successor(archive, out, tmp_path):
    push(save(out, 1), archive, keep=1)

    def prune_it(transfer):
        if transfer and steps(archive) == [1]:
            push(save(out, 2), archive)

    ckptsync.copy(archive, mirror := tmp_path / "mirror", progress=prune_it)
    assert listed(mirror) == [(2, "intact")]
