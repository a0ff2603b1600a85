"""The trainer's disk: pins that outlive a rotation without upsetting it, and disks that are not as one would wish."""

import ctypes
import os
import shutil
import subprocess
import tempfile
from pathlib import Path

import pytest
from support import CKPTSYNC, cli, contents, pulled, push, save, steps, until
from writers import Watcher, make, play, real, rebuilt

import ckptsync
from ckptsync.engine.lifecycle import Pin
from ckptsync.source.spool import choose_home

pytestmark = pytest.mark.filterwarnings("ignore")


@pytest.fixture
def elsewhere(tmp_path):
    """A folder on another file system than the spool's usual one."""
    if not os.access("/dev/shm", os.W_OK) or Path("/dev/shm").stat().st_dev == tmp_path.stat().st_dev:
        pytest.skip("it needs a second file system")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        # A random name can look like a checkpoint's, as one that ends in `15e2` does.
        (disk := Path(folder, "disk")).mkdir()
        yield disk


def pinned(watcher):
    return sorted(local.save.step for local in watcher.ready() if local.pin is Pin.HELD)


def test_trainer_s_rotation_is_not_upset_and_takes_nothing(hub, out):
    from transformers import TrainerCallback

    watcher = Watcher(out)

    class Pinning(TrainerCallback):
        def on_save(self, *_, **__):
            before = {path: path.stat().st_mtime_ns for path in (out, *out.rglob("*"))}
            watcher.pin()
            assert {path: path.stat().st_mtime_ns for path in (out, *out.rglob("*"))} == before

    real.new_trainer(out, max_steps=4, save_steps=1, save_total_limit=2, callbacks=[Pinning()]).train()
    assert sorted(path.name for path in out.iterdir()) == ["checkpoint-3", "checkpoint-4"]
    assert pinned(watcher) == [1, 2, 3, 4]


def test_accelerate_s_rotation_is_not_upset_by_a_spool_that_must_lie_near_it(elsewhere, tmp_path):
    source, accelerator = elsewhere / "checkpoints", real.new_accelerator(elsewhere, total_limit=2)
    watcher = Watcher(source, choose_home(source, tmp_path, None))
    for _ in range(4):
        accelerator.save_state()
        watcher.pin()
    assert sorted(path.name for path in source.iterdir()) == ["checkpoint_2", "checkpoint_3"]
    assert pinned(watcher) == [0, 1, 2, 3]
    assert (source / "checkpoint_3/model.safetensors").stat().st_nlink == 2


@pytest.mark.parametrize("source", ["saves/checkpoint_0", "saves/checkpoint_0/unet", "last/model.pt", "new/step_1"])
def test_the_spool_is_never_in_a_checkpoint_or_beside_one(elsewhere, tmp_path, source):
    make(elsewhere, "saves/checkpoint_0/unet/model.pt", "last/model.pt", "new/config.json")
    assert choose_home(elsewhere / source, tmp_path, None).parent == elsewhere
    with pytest.raises(ckptsync.UsageError, match="inside the source"):
        choose_home(elsewhere, tmp_path, elsewhere / "spool")


@pytest.mark.parametrize("spool", ["chosen", "default"])
def test_a_source_on_another_file_system(hub, elsewhere, tmp_path, spool):
    folder = save(elsewhere / "out", 5)
    push(elsewhere / "out", "me/run", spool=tmp_path / "spool" if spool == "chosen" else None)
    assert pulled("me/run") == contents(folder)
    assert (os.listdir(elsewhere), contents(tmp_path)) == (["out"], {})  # noqa: PTH208


def test_a_file_that_is_overwritten_in_place_is_copied_within_its_quiet_time(out):
    watcher = Watcher(play(out, rebuilt.nanogpt(1).steps), settle=1000).pin()
    assert watcher.steps() == {}
    play(out, rebuilt.nanogpt(2).steps)
    assert contents(watcher.scan()["ckpt.pt"].files.folder) == dict(rebuilt.nanogpt(1).steps)


@pytest.mark.parametrize(("limit", "left"), [({"spool_max": "200kB"}, [3, 4, 5]), ({"min_free": "900TB"}, [5])])
def test_a_full_spool_drops_in_the_order_given_and_only_what_frees_space(out, limit, left):
    folders = [save(out, step) for step in range(1, 6)]
    watcher = Watcher(out, **limit).pin()
    for folder in folders[:-1]:
        shutil.rmtree(folder)
    watcher.pin(expendable=[1, 2, 3, 4, 5])
    assert pinned(watcher) == left
    assert len(list(watcher.spool.folder.iterdir())) == len(left)


@pytest.mark.parametrize("limit", [{"spool_max": "1kB"}, {"min_free": "900TB"}])
def test_no_copy_is_made_past_the_limits_and_that_is_said(elsewhere, tmp_path, limit):
    watcher = Watcher(save(elsewhere, 5).parent, tmp_path, **limit).pin()
    assert (watcher.steps(), contents(tmp_path)) == ({"checkpoint-5": 5}, {})
    assert "no room" in watcher.notes()


def test_a_restart_keeps_the_sound_pins_and_clears_the_rest_away(out):
    folders = [save(out, step) for step in (1, 2, 3)]
    crashed = Watcher(out).pin()
    (crashed.scan()["checkpoint-2"].files.folder / "model.safetensors").unlink()
    (crashed.scan()["checkpoint-3"].files.folder.parent / "pin.json").write_text('{"stamp"')
    make(crashed.spool.scratch("fetched"), "model.pt")
    for folder in folders:
        shutil.rmtree(folder)
    assert pinned(Watcher(out)) == [1]
    assert len(list(crashed.spool.folder.iterdir())) == 1


@pytest.mark.parametrize(("last_heard", "adopted"), [(None, []), ((0, 0), [1])])
def test_the_pins_of_another_node_are_adopted_only_once_it_is_gone(out, last_heard, adopted):
    folder = save(out, 1)
    spool = Watcher(out).pin().spool.folder
    os.utime(spool.rename(spool.with_suffix(".other")), last_heard)
    shutil.rmtree(folder)
    assert pinned(Watcher(out)) == adopted


def test_a_pin_outlives_an_outage_a_rotation_and_a_kill(hub, watch, out):
    files, home = contents(folder := save(out, 5)), Path(os.environ["XDG_STATE_HOME"])
    hub.faults({"match": ".", "do": 503, "times": -1})
    daemon = watch(out, "me/run", "--settle", 0)
    until(lambda: list(home.rglob("pin.json")))
    daemon.process.kill()
    daemon.wait()
    shutil.rmtree(folder)
    hub.faults()
    assert push(out, "me/run").sent == ["checkpoint-5"]
    assert pulled("me/run") == files
    assert list(home.rglob("*.safetensors")) == []


def _obey_permissions():
    """Takes CAP_DAC_OVERRIDE, CAP_DAC_READ_SEARCH and CAP_FOWNER from root. For another user it does nothing."""
    for capability in (1, 2, 3):
        ctypes.CDLL(None).prctl(24, capability, 0, 0, 0)


def _give_away(path, mode):
    """Makes it another user's, or where that cannot be done, as closed to us as it would be then."""
    if os.getuid() == 0:
        os.chown(path, 65534, 65534)
    path.chmod(mode if os.getuid() == 0 else (mode & 0o7) * 0o111)


def test_a_read_only_source_is_sent_and_an_unreadable_file_is_named(hub, out):
    good, _, _ = (save(out, step) for step in (5, 6, 7))
    for path in (*out.rglob("*"), out):
        _give_away(path, 0o755 if path.is_dir() else 0o644)
    _give_away(out / "checkpoint-6", 0o700)
    _give_away(out / "checkpoint-7/model.safetensors", 0o600)
    done = cli("push", out, "me/run", "--settle", 0, code=4, preexec_fn=_obey_permissions)
    assert "model.safetensors cannot be read; run ckptsync as the trainer's user" in done.stderr
    assert "checkpoint-6 cannot be read" in done.stderr
    assert (steps("me/run"), pulled("me/run")) == ([5], contents(good))


def test_a_missing_folder_is_an_error_for_push_and_is_waited_for_by_watch(watch, out):
    with pytest.raises(ckptsync.UsageError, match="does not exist"):
        push(out / "new", "me/run")
    daemon = watch(out / "new", "me/run", "--settle", 0, "--poll", 0.1)
    daemon.wait_for("watching", note="it does not exist yet")
    save(out / "new", 5)
    daemon.wait_for("published", checkpoint="checkpoint-5")


@pytest.mark.parametrize("limit", ["max_inotify_watches", "max_inotify_instances"])
def test_with_no_file_events_the_periodic_scan_finds_the_save(hub, out, limit):
    # The limit is that of a user namespace of the daemon's own.
    confined = ["unshare", "-Ur", "sh", "-c", f'echo 0 > /proc/sys/user/{limit} && exec "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*confined, "true"]).returncode:
        pytest.skip("it needs user namespaces")
    command = [*confined, CKPTSYNC, "watch", out, "me/run", "--settle", "0", "--poll", "0.1"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("there are no file events" in line for line in daemon.stderr)
            save(out, 5)
            assert any("published" in line for line in daemon.stderr)
        finally:
            daemon.kill()
    assert steps("me/run") == [5]
