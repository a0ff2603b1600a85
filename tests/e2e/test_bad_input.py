"""Odd files and odd surroundings get a clear sentence, or make no difference."""

import os
import shutil
import subprocess
import tracemalloc

import pytest
from support import CKPTSYNC, cli, listed, push, push_bad, save, steps
from writers import Watcher, play, rebuilt


def test_a_recursive_attach_follows_no_link_back(out):
    (save(out, 1).parent / "logs").mkdir()
    (out / "logs/train.log").write_text('{"step": 1}\n')
    for name in "abc":
        (out / name).symlink_to(".")
    (watcher := Watcher(out, attach="**/*.log")).scan()
    assert watcher.snapshot.attached == (out / "logs/train.log",)


def test_a_fifo_in_a_tracker_s_place_is_no_tracker(out):
    play(out, rebuilt.deepspeed().steps)
    (out / "latest").unlink()
    os.mkfifo(out / "latest")
    assert list(Watcher(out).held().values()) == ["there is no latest beside it"]


def test_a_name_that_the_hub_cannot_store_is_refused_and_the_others_are_sent(hub, out):
    save(out, 1)
    save(out, 2).rename(out / "a\\checkpoint-2")
    assert "its name cannot be stored; rename it" in str(push_bad(out, "me/run"))
    assert steps("me/run") == [1]


def test_a_name_that_ends_like_a_lease_holds_up_nobody(hub, out):
    save(out, 1).rename(out / "checkpoint-1 [lease 0123456789ab until 2099-01-01T00:00:00.000000Z]")
    push(out, "me/run")
    assert listed("me/run") == [(1, "intact")]


def test_a_json_of_millions_of_empty_lists_is_not_parsed(out):
    (save(out, 1) / "state.json").write_bytes(b"[" + b"[]," * 3_000_000 + b"[]]")
    tracemalloc.start()
    found, peak = Watcher(out).steps(), tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert found == {"checkpoint-1": 1} and peak < 60e6


@pytest.mark.parametrize("flag", ["--label", "--metric"])
def test_a_setting_that_is_stored_must_be_utf_8(hub, out, flag):
    said = cli("push", save(out, 1), "me/run", flag, "a=caf\udce9", code=2, env={"PYTHONUTF8": "1"}).stderr
    assert f"{flag}: 'a=caf\\udce9' is not UTF-8" in said


def test_a_closed_stream_changes_neither_the_work_nor_the_exit_code(hub, out):
    save(out, 1)
    assert (
        subprocess.call(["sh", "-c", '"$@" <&- >&- 2>&-', "sh", CKPTSYNC, "push", out, "me/run", "--settle", "0"]) == 0
    )
    assert listed("me/run") == [(1, "intact")]
    reader, writer = os.pipe()
    os.close(reader)
    assert subprocess.call([CKPTSYNC, "list", "me/none"], stdout=writer, stderr=writer) == 3
    os.close(writer)


def test_a_source_that_is_deleted_and_made_again_still_has_its_file_events(out, watch):
    save(out, 1)
    daemon = watch(out, "me/run", "--settle", 0, "--poll", "1h")
    daemon.wait_for("intact", checkpoint="checkpoint-1")
    shutil.rmtree(out)
    out.mkdir()
    for step in (2, 3):
        save(out, step)
        daemon.wait_for("intact", checkpoint=f"checkpoint-{step}", seconds=30)
