"""The engine, turned by hand against the loopback Hub, so that a test decides what happens between two turns."""

import contextlib
import logging
import os
import shutil

import pytest
from huggingface_hub import HfApi
from support import contents, listed, pulled, push, save, steps, until
from writers import Watcher

import ckptsync
from ckptsync import config, multinode
from ckptsync.engine.engine import Engine
from ckptsync.engine.lifecycle import Pin, State
from ckptsync.engine.pins import Method, Pins
from ckptsync.engine.situation import Phase
from ckptsync.run import Run
from ckptsync.source.notes import Notes
from ckptsync.source.spool import Spool
from ckptsync.util.log import log


@pytest.fixture
def engine_for(hub, out):
    with contextlib.ExitStack() as stack:

        def start(dest="me/run", **settings):
            run = Run(config.settings(source=out, dest=dest, settle=0, **settings), sets_rules=True)
            return stack.enter_context(contextlib.closing(Engine(multinode.publisher_for(run), Phase.WATCHING)))

        yield start


def records(outlook):
    return [(local.state, local.pin) for local in outlook.situation.local.values()]


def until_idle(engine):
    until(lambda: engine.turn().is_idle and not engine.state.errors)


def test_a_pin_that_was_made_under_a_job_outlives_that_jobs_failure(hub, out, tmp_path, engine_for, caplog):
    files = contents(folder := save(out, 1))
    # Until this file is gone, the spool cannot be made.
    (spool := tmp_path / "spool").touch()
    hub.faults({"match": "preupload", "do": "hang"})
    engine = engine_for(spool=spool, spool_max=1)
    until(lambda: (State.UPLOADING, Pin.NONE) in records(engine.turn()))
    spool.unlink()
    until(lambda: (State.UPLOADING, Pin.HELD) in records(engine.turn()), 5)
    shutil.rmtree(folder)
    hub.faults()
    until_idle(engine)
    assert "changed while it was being sent" in caplog.text
    assert pulled("me/run") == files


def test_a_copy_into_the_spool_that_hangs_holds_up_neither_a_turn_nor_the_end(out, tmp_path):
    [local] = Watcher(save(out, 1).parent).ready()
    # Opening it blocks, as a file on a network disk may.
    (pipe := out / "checkpoint-1/model.safetensors").unlink()
    os.mkfifo(pipe)
    pins = Pins(spool := Spool(tmp_path / "pins/run.host", None, 0), Notes(log), log, lambda: None)
    copying = pins.pin(local, Method.COPY_OR_LINK)
    assert (copying.pin, pins.finish_copy({local.stat_hash: copying})) == (Pin.COPYING, [])
    pins.close([copying], in_source=[])
    assert not spool.folder.exists()
    pipe.open("w").close()


@pytest.mark.parametrize("do", [418, 500])
def test_a_verdict_and_a_removal_are_announced_though_the_squash_fails(hub, out, caplog, monkeypatch, do):
    monkeypatch.setenv("CKPTSYNC_LEASE", "1")
    caplog.set_level(logging.INFO, "ckptsync")
    push(save(out, 1), "me/run", keep=1)
    with pytest.raises(ckptsync.BadCheckpoint):
        push(save(out, 2, nan=True), "me/run")
    caplog.clear()
    hub.faults({"match": "super-squash", "do": do, "times": -1})
    with pytest.raises(ckptsync.Error):
        push(save(out, 3, nan=True), "me/run")
    told = [
        (r.fields["event"], r.fields["checkpoint"]) for r in caplog.records if "checkpoint" in vars(r).get("fields", ())
    ]
    assert told[-2:] == [("removed", "checkpoint-2"), ("rejected", "checkpoint-3")]


def test_a_repo_that_is_deleted_and_made_again_gets_no_manifest_of_the_old_one(hub, out, tmp_path, engine_for, passing):
    engine = engine_for(keep=1, **passing)
    save(out, 1)
    until_idle(engine)
    HfApi().delete_repo("me/run")
    shutil.rmtree(out / "checkpoint-1")
    again = contents(save(out, 1, seed=7))
    until_idle(engine)
    HfApi().hf_hub_download("me/run", "model.safetensors", revision="verified", local_dir=tmp_path / "back")
    assert (tmp_path / "back/model.safetensors").read_bytes() == again["model.safetensors"]
    save(out, 2)
    until_idle(engine)
    assert listed("me/run") == [(2, "verified")]
    assert [name for name in HfApi().list_repo_files("me/run") if "checkpoint-1" in name] == []


def test_a_checkpoint_whose_repo_is_made_again_during_its_check_is_sent_again_at_once(hub, out, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_BACKOFF", "3600")
    times = []

    def make_again(transfer):
        if transfer and transfer.action == "checking" and not times:
            times.append(HfApi().delete_repo("me/run"))
            HfApi().create_repo("me/run")

    push(folder := save(out, 1), "me/run", progress=make_again)
    assert (len(times), pulled("me/run")) == (1, contents(folder))


def test_a_backlog_lands_within_a_quota_that_has_room_for_just_one_more(dest, hub, out):
    for step in (1, 2):
        push(save(out, step, size=400_000), dest, keep=2)
    hub.set(quota=2_600_000)
    for step in (3, 4):
        save(out, step, size=400_000)
    push(out, dest)
    assert steps(dest) == [4, 3]
