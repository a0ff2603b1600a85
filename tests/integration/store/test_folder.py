"""A folder as DEST: its forms, its mount, and its disk."""

import json
import os
import resource
import shutil
from pathlib import Path

import pytest
from support import cli, contents, listed, lose_local_state, pulled, push, save, steps, until

import ckptsync
from ckptsync import config
from ckptsync.store.direct import mounts


def test_each_form_names_the_same_run(hub, out, tmp_path):
    save(out, 1)
    cli("push", "out", "./an archive/run", "--settle", 0, cwd=tmp_path)
    folder = tmp_path / "an archive/run"
    (tmp_path / "ckptsync.toml").write_text('dest = "./an archive/run"')
    for dest in (str(folder), f"{folder}/", folder.as_uri(), f"file://{folder}", folder):
        assert steps(dest) == [1]
    assert "checkpoint-1" in cli("list", "--config", tmp_path / "ckptsync.toml").stdout
    stored = Path(ckptsync.list_checkpoints(folder)[0].path)
    assert contents(stored) == contents(out / "checkpoint-1")
    assert all(path.stat().st_nlink == 1 and not path.is_symlink() for path in stored.iterdir())


@pytest.mark.parametrize("dest", ["out", "out/archive", "link/archive", "other/../out/a"])
def test_a_dest_inside_the_source_is_refused(hub, out, tmp_path, dest):
    save(out, 1)
    (tmp_path / "link").symlink_to(out)
    for command in (("push", "out", f"./{dest}"), ("resume", f"./{dest}", "out"), ("pull", f"./{dest}", "out")):
        assert "lies inside" in cli(*command, cwd=tmp_path, code=2).stderr
    assert [path.name for path in out.iterdir()] == ["checkpoint-1"]


def test_a_sweep_may_not_match_its_own_dest(tmp_path):
    config.settings(source=tmp_path / "exp-*", dest=f"{tmp_path}/archive/{{name}}")
    with pytest.raises(ckptsync.UsageError, match="lies inside"):
        config.settings(source=tmp_path / "*", dest=f"{tmp_path}/archive/{{name}}")


@pytest.mark.parametrize(
    "dest", ["file://host/path", "/", "/a/.ckptsync/b", "./a\nb", "s3://key:secret@host/b", "s3://"]
)
def test_what_is_no_destination_is_refused(dest):
    with pytest.raises(ckptsync.UsageError) as refusal:
        config.settings(dest=dest)
    assert "secret" not in str(refusal.value)


@pytest.mark.parametrize("left", ["nothing", "the mount point"])
@pytest.mark.parametrize("machine", ["the same", "another"])
def test_a_mount_that_has_gone_is_never_no_checkpoint(hub, out, tmp_path, left, machine):
    push(save(out, 1), dest := str(tmp_path / "mount/run"))
    (tmp_path / "mount").rename(tmp_path / "unmounted")
    if left == "the mount point":
        (tmp_path / "mount").mkdir()
    if machine == "another":
        lose_local_state()
    else:
        cli("push", out, dest, "--settle", 0, code=6)
    for command in (("resume", dest, tmp_path / "new"), ("list", dest), ("watch", out, dest, "--resume", "--", "true")):
        assert "mount it" in cli(*command, code=6).stderr
    assert not Path(dest).exists()


def test_a_link_into_a_mount_that_has_gone_is_never_no_checkpoint(hub, out, tmp_path):
    (link := tmp_path / "link").symlink_to(tmp_path / "mount/run")
    save(out, 1)
    for command in (("resume", link, tmp_path / "new"), ("push", out, link / "below", "--settle", 0), ("runs", link)):
        assert "which is missing" in cli(*command, code=6).stderr


def test_a_first_start_is_no_checkpoint_and_a_deleted_run_can_begin_again(hub, out, tmp_path):
    cli("resume", dest := tmp_path / "archive", out, code=3)
    push(save(out, 1), dest)
    shutil.rmtree(dest)
    cli("resume", dest, out, code=6)
    assert push(out, dest).sent == ["checkpoint-1"]


def test_a_usual_mount_point_with_nothing_on_it_is_not_written_to(hub):
    assert (
        mounts.why_it_seems_unmounted(Path("/mnt/no-such-disk/run"))
        == "nothing seems to be mounted on /mnt/no-such-disk"
    )


def test_a_daemon_waits_for_its_mount_and_writes_nothing_in_its_place(out, tmp_path, watch):
    save(out, 1)
    daemon = watch(out, dest := tmp_path / "mount", "--settle", 0, "--keep", 1)
    daemon.wait_for("intact")
    dest.rename(tmp_path / "unmounted")
    dest.mkdir()
    save(tmp_path, 2).rename(out / "checkpoint-2")
    until(lambda: "is not there" in "".join(daemon.lines))
    dest.rmdir()
    (tmp_path / "unmounted").rename(dest)
    daemon.wait_for("intact", checkpoint="checkpoint-2")
    assert (daemon.stop(), listed(dest)) == (0, [(2, "intact")])


def test_a_full_disk_needs_a_person_and_costs_no_checkpoint(hub, out, tmp_path):
    push(save(out, 1), dest := tmp_path / "archive", keep=1)
    save(out, 2, size=3_000_000)
    limit = {"preexec_fn": lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (1_000_000, 1_000_000))}
    assert f"The disk of {dest} is full" in cli("push", out, dest, "--settle", 0, code=6, **limit).stderr
    assert (pulled(dest), [*(dest / ".ckptsync/drafts").iterdir()]) == (contents(out / "checkpoint-1"), [])


_RECORD_SYNCS = """
import json, os
def note(*what):
    with open(os.environ["SYNC_LOG"], "a") as log:
        print(json.dumps(what), file=log)
def around(name, describe):
    real = getattr(os, name)
    setattr(os, name, lambda *a, **k: (real(*a, **k), note(name, *describe(*a)))[0])
around("fsync", lambda fd: [os.readlink(f"/proc/self/fd/{fd}")])
around("replace", lambda a, b: [str(a), str(b)])
around("posix_fadvise", lambda fd, start, length, advice: [os.readlink(f"/proc/self/fd/{fd}"), length, advice])
"""


def test_files_and_folders_are_synced_before_they_are_listed_and_read_past_the_cache(hub, out, tmp_path):
    (tmp_path / "site").mkdir()
    (tmp_path / "site/sitecustomize.py").write_text(_RECORD_SYNCS)
    save(out, 1)
    env = {"PYTHONPATH": str(tmp_path / "site"), "SYNC_LOG": str(tmp_path / "log")}
    cli("push", out, dest := tmp_path / "archive", "--settle", 0, env=env)
    calls = [json.loads(line) for line in (tmp_path / "log").read_text().splitlines()]
    renames = [(at, *call[1:]) for at, call in enumerate(calls) if call[0] == "replace" and str(dest) in call[2]]
    listed_at = next(at for at, _, target in renames if "/run/" in target and target.endswith(".json"))
    folder = ckptsync.list_checkpoints(dest)[0].path
    assert ["fsync", str(dest)] in calls[:listed_at]
    for name in contents(out / "checkpoint-1"):
        [(at, draft, target)] = [rename for rename in renames if rename[2] == f"{folder}/{name}"]
        assert ["fsync", draft] in calls[:at] and ["fsync", folder] in calls[at:listed_at]
        assert ["posix_fadvise", target, 0, os.POSIX_FADV_DONTNEED] in calls[at:]
