"""The only copy is never destroyed, and `safe` means that the newest checkpoint can be restored."""

import contextlib
import hashlib
import os
import shutil

import places
import pytest
from huggingface_hub import HfApi
from support import (
    cli,
    cli_json,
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
from writers import tick

import ckptsync
from ckptsync.config import settings
from ckptsync.run import Run
from ckptsync.store.journal import Change


def purge(file):
    """Deletes the object as the Hub's storage page does. Its path stays listed."""
    sha256, api = hashlib.sha256(file.read_bytes()).hexdigest(), HfApi()
    [doomed] = [stored for stored in api.list_lfs_files("me/run") if stored.file_oid == sha256]
    api.permanently_delete_lfs_files("me/run", [doomed], rewrite_history=False)


def test_a_purged_checkpoint_displaces_nothing_and_is_repaired(hub, out):
    older, newer = save(out, 1), save(out, 2)
    push(out, "me/run")
    purge(newer / "model.safetensors")
    assert "1 checkpoint cannot be restored" in cli("status", "me/run", "--check", code=4).stdout
    ckptsync.prune("me/run", keep=1)
    assert (listed("me/run"), pulled("me/run")) == ([(2, "pending"), (1, "intact")], contents(older))
    push(out, "me/run")
    assert (listed("me/run"), pulled("me/run")) == ([(2, "intact")], contents(newer))


@pytest.mark.parametrize("lost", ["object", "path"])
def test_delete_local_spares_a_damaged_checkpoint_until_it_is_repaired(hub, out, lost):
    expected = contents(first := save(out, 1))
    save(out, 2)
    push(out, "me/run")
    if lost == "object":
        purge(first / "model.safetensors")
    else:
        HfApi().delete_file("checkpoint-1/model.safetensors", "me/run")
    push(out, "me/run", delete_local=True)
    assert (pulled("me/run", step=1), first.exists()) == (expected, False)


def test_a_damaged_file_is_not_inherited_as_proved(dest, hub, out):
    for step in (1, 2, 3):
        tensors(save(out.parent, step, optimizer=False) / "frozen.safetensors", 0, name="frozen.weight")
    for step in (1, 2):
        push(out.parent / f"checkpoint-{step}", dest)
    hub.damage(dest.removeprefix("hf://").removesuffix("/run") if "buckets" in dest else dest, frozen(dest))
    with pytest.raises(ckptsync.BadCheckpoint, match=r"frozen\.safetensors"):
        ckptsync.verify(dest)
    assert listed(dest) == [(2, "pending"), (1, "pending")]
    push(out.parent / "checkpoint-3", dest)
    assert pulled(dest, step=3) == contents(out.parent / "checkpoint-3")


def frozen(dest):
    return f"{ckptsync.list_checkpoints(dest)[0].path}/frozen.safetensors"


def test_only_the_missing_object_is_blamed(hub, out):
    for shard in "abcd":
        tensors(out / f"step-1/{shard}.safetensors", ord(shard), name=f"{shard}.weight")
    push(out, "me/run")
    purge(out / "step-1/c.safetensors")
    for command in (ckptsync.verify, pulled):
        lose_local_state()
        with pytest.raises(ckptsync.BadCheckpoint, match=r"copy of c\.safetensors"):
            command("me/run")


@pytest.mark.parametrize("obstacle", ["a link to a folder", "a link to a file", "a link to nothing", "a folder"])
def test_pull_writes_through_no_link_and_over_no_folder(hub, out, tmp_path, obstacle):
    tensors(out / "step-1/inner/model.safetensors", 1)
    push(out / "step-1", "me/run")
    (outside := tmp_path / "outside").mkdir()
    (outside / "model.safetensors").write_text("mine")
    (back := tmp_path / "back").mkdir()
    if obstacle == "a link to a folder":
        (back / "inner").symlink_to(outside)
    else:
        (file := back / "inner/model.safetensors").parent.mkdir()
        file.mkdir() if obstacle == "a folder" else file.symlink_to(
            outside / f"{'model' if 'file' in obstacle else 'x'}.safetensors"
        )
    with pytest.raises(ckptsync.UsageError, match="choose an empty folder"):
        ckptsync.pull("me/run", back)
    assert contents(outside) == {"model.safetensors": b"mine"}


def test_delete_local_spares_a_file_that_a_later_checkpoint_links_to(hub, out):
    tensors(shared := save(out, 1) / "frozen.safetensors", 0, name="frozen.weight")
    (out / "checkpoint-1/trainer_state.json").touch()
    (out / "checkpoint-2").mkdir()
    (out / "checkpoint-2/frozen.safetensors").symlink_to("../checkpoint-1/frozen.safetensors")
    save(out, 2)
    notes = push(out, "me/run", delete_local=True).notes
    assert shared.exists() and any("checkpoint-2/frozen.safetensors links to it" in note for note in notes)


def test_a_checkpoint_whose_link_has_lost_its_file_is_not_published(hub, out):
    (out / "checkpoint-2").mkdir()
    (out / "checkpoint-2/frozen.safetensors").symlink_to("../checkpoint-1/frozen.safetensors")
    save(out, 2)
    assert "links to a file that is gone" in str(push_bad(out, "me/run"))


def test_delete_local_works_with_keep_1(hub, out):
    for step in (1, 2, 3):
        save(out, step)
        push(out, "me/run", keep=1, delete_local=True)
    assert ([path.name for path in out.glob("checkpoint-*")], steps("me/run")) == (["checkpoint-3"], [3])


def test_a_mistyped_repo_and_a_run_that_is_marked_bad_are_not_safe(hub, out):
    push(save(out, 1), "me/run")
    assert "does not exist" in cli("status", "me/rnu", "--check", code=3).stdout
    assert cli_json("status", "me/run", "--check")["runs"][0]["safe"]
    ckptsync.mark("me/run", "checkpoint-1", "bad")
    for command in (("status", "me/run", "--check"), ("status", "--check"), ("verify", "me/run")):
        done = cli(*command, code=4)
        assert "marked bad" in done.stdout + done.stderr


def test_a_damaged_milestone_is_not_safe_under_an_idle_daemon(hub, out, watch):
    push(save(out, 10), "me/run", keep=1, keep_every=10)
    shutil.rmtree(out / "checkpoint-10")
    save(out, 11)
    watch(out, "me/run", "--settle", 0).wait_for("intact")
    hub.damage("me/run", "checkpoint-10/model.safetensors")
    with contextlib.suppress(ckptsync.BadCheckpoint):
        ckptsync.verify("me/run", "checkpoint-10")
    for dest in ((), ("me/run",)):
        assert "checkpoint-10: the stored copy of model.safetensors" in cli("status", *dest, "--check", code=4).stdout


def test_a_daemon_none_of_whose_saves_were_sent_is_not_safe(hub, out, tmp_path, watch):
    push(save(tmp_path / "earlier", 1), "me/run")
    save(out, 2)
    watch(out, "me/run", "--ready-when", "DONE").wait_for("held back")
    assert "checkpoint-2 is not complete" in cli("status", "me/run", "--check", code=4).stdout


@pytest.mark.parametrize("is_still_here", [True, False])
def test_a_repo_that_was_deleted_is_filled_again_or_fails_the_job(hub, out, tmp_path, watch, is_still_here):
    save(out, 1)
    wait = 'while [ ! -e "$0" ]; do sleep 0.1; done'
    daemon = watch(out, "me/run", "--settle", 0, "--", "sh", "-c", wait, tmp_path / "end")
    daemon.wait_for("intact")
    HfApi().delete_repo("me/run")
    if not is_still_here:
        shutil.rmtree(out / "checkpoint-1")
    (tmp_path / "end").touch()
    assert (daemon.wait(), steps("me/run")) == ((0, [1]) if is_still_here else (4, []))


def test_the_daemon_repairs_at_its_start_and_with_each_save(hub, out, tmp_path, watch):
    push(first := save(out, 1), "me/run")
    purge(first / "model.safetensors")
    daemon = watch(out, "me/run", "--settle", 0)
    daemon.wait_for("intact", checkpoint="checkpoint-1")
    HfApi().delete_file("checkpoint-1/optimizer.safetensors", "me/run")
    save(tmp_path, 2).rename(out / "checkpoint-2")
    until(lambda: len(daemon.seen("intact", checkpoint="checkpoint-1")) == 2)
    assert pulled("me/run", step=1) == contents(first)


def test_a_long_ledger_is_read_whole_by_another_machine_and_survives_the_loss_of_its_base(dest, out):
    push(save(out, 100), dest, keep=2)
    run = Run(settings(dest=dest))
    [entry] = run.refresh().listed()
    tombstones = [entry.replace(folder=f"old-{n}", stat_hashes=()).as_tombstone(None) for n in range(20)]
    run.update(lambda ledger: Change("Lengthen", ledger.with_entries(*tombstones)))
    push(save(out, 101), dest)
    assert len(Run(settings(dest=dest)).refresh().checkpoints) == 22
    [base] = [run.dest.path(path) for path in run.backend.list(".ckptsync") if "base" in path]
    HfApi().delete_file(base, dest) if run.dest.kind == "repo" else places.purge(dest, base)
    assert (steps(dest), ckptsync.receipt(dest)["rules"]["keep"]) == ([101, 100], 2)


def test_damage_that_pull_finds_is_repaired_by_the_next_push(hub, out):
    push(folder := save(out, 1), "me/run")
    hub.damage("me/run", "checkpoint-1/model.safetensors")
    with pytest.raises(ckptsync.BadCheckpoint):
        pulled("me/run")
    cli("status", "--check", code=4)
    push(out, "me/run")
    assert pulled("me/run") == contents(folder)


@pytest.mark.parametrize("changed", ["times", "hashes"])
@pytest.mark.anywhere
def test_a_manifest_may_be_another_writer_s_of_the_same_files(dest, out, changed):
    older, newer = save(out, 1), save(out, 2)
    push(out, dest)
    run = Run(settings(dest=dest))
    manifest = run.store.manifest(entry := run.refresh().listed()[0])
    wrong = {path: payload.replace(xet_hash="0" * 64) for path, payload in manifest.payloads.items()}
    theirs = manifest.replace(found_at=1) if changed == "times" else manifest.replace(payloads=wrong)
    run.update(lambda ledger: Change("Add it too", ledger, {entry.manifest_path: theirs.encode()}))
    assert pulled(dest) == contents(newer if changed == "times" else older)


def test_a_save_after_the_last_push_is_not_safe(hub, out):
    save(out, 1)
    save(out / "scratch", 9)
    push(out, "me/run", exclude="scratch")
    cli("status", "--check")
    tick()
    save(out, 2)
    for arguments in ([], ["me/run"]):
        assert "checkpoint-2 was saved later" in cli("status", *arguments, "--check", code=4).stdout


def test_a_local_copy_that_was_rewritten_with_its_size_and_time_is_not_deleted(hub, out):
    for step in (1, 2):
        save(out, step)
    push(out, "me/run")
    before = (path := out / "checkpoint-1/model.safetensors").stat()
    with path.open("r+b") as stream:
        stream.seek(-8, os.SEEK_END)
        stream.write(b"\1" * 8)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert "no longer has the bytes" in " ".join(push(out, "me/run", delete_local=True).notes)
    assert path.exists()


@pytest.mark.parametrize(
    ("form", "goes"),
    [
        ("customer_{}/model.safetensors", False),
        ("model_subject{}.safetensors", False),
        ("{}/model.safetensors", False),
        ("model_step{}.safetensors", True),
    ],
)
def test_a_copy_that_is_no_longer_stored_goes_only_if_its_number_is_a_step(hub, out, form, goes):
    for number in (101, 317, 422):
        tensors(out / form.format(number), number)
        push(out, "me/run", keep=1, delete_local=True)
    assert (out / form.format(317)).exists() != goes or 317 in steps("me/run")
