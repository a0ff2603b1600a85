"""Markers that are old, late or home-made, and copies whose times say nothing."""

import os
import shutil
import subprocess
import time

import pytest
from support import contents, pulled, push, push_bad, save, steps
from writers import (
    RenamedFrom,
    Watcher,
    as_json,
    later,
    make,
    pickled,
    play,
    real,
    rebuilt,
    stops,
    tick,
    under,
    weights,
)

import ckptsync
from ckptsync.source.ready.readiness import Training

pytestmark = pytest.mark.filterwarnings("ignore")

MODEL = "model.safetensors"


def move_its_time(path):
    """Within a few seconds, a rank's time may be another machine's."""
    os.utime(path, (path.stat().st_mtime + 10,) * 2)


def test_a_torn_dcp_rewrite_is_held_back_and_named(hub):
    torn, whole = (contents(real.two_ranks() / name) for name in ("torn", "whole"))
    assert torn["__1_0.distcp"] == whole["__1_0.distcp"]
    assert torn["__0_0.distcp"] != whole["__0_0.distcp"]
    move_its_time(real.two_ranks() / "torn/__0_0.distcp")
    assert ".metadata is older than __0_0.distcp" in str(push_bad(real.two_ranks() / "torn", "me/run"))
    assert steps("me/run") == []


@pytest.mark.parametrize("seen_before", [False, True])
def test_trainer_s_resumed_rewrite_is_held_until_its_state_is_new(out, seen_before):
    watcher, ready = Watcher(out), []
    real.new_trainer(out, save_steps=1).train()
    if seen_before:
        watcher.scan()
    later()
    trainer = real.new_trainer(out)
    trainer.train_dataset = [{"input_ids": [7, 8, 9], "labels": [7, 8, 9]}]
    with real.recording() as (root, rewrite):
        trainer.args.output_dir = str(root)
        trainer.train(resume_from_checkpoint=str(out / "checkpoint-1"))
    # safetensors replaces its file, so nothing but the times shows that this one is new.
    at = [name for name, _ in rewrite].index(model := f"checkpoint-2/{MODEL}")
    rewrite[at : at + 1] = [(draft := "checkpoint-2/.tmpA1b2C3", rewrite[at][1]), (model, RenamedFrom(draft))]
    old_weights = (out / model).read_bytes()
    for stop in stops(out, rewrite):
        found = (watcher if seen_before else Watcher(out)).scan().get("checkpoint-2")
        ready += [stop] * bool(found and (found.files.folder / MODEL).read_bytes() != old_weights)
    assert ready == []
    assert (watcher.scan()["checkpoint-2"].files.folder / MODEL).read_bytes() != old_weights


@pytest.mark.parametrize("writer", [rebuilt.megatron_by_rank, rebuilt.deepspeed])
def test_a_tracker_does_not_vouch_for_a_rewrite(out, writer):
    play(out, writer().steps)
    # Within that time, a rank's file may only have another machine's clock.
    time.sleep(2.3)
    rewrite = writer(seed=7)
    for stop in stops(play(out, rewrite.steps[:1]), rewrite.steps[1:]):
        # DeepSpeed's ranks empty their files before any of them goes on.
        if stop == "before latest":
            (out / rewrite.steps[-1][0]).write_bytes(b"")
        assert Watcher(out).steps() == {}, stop
    assert Watcher(out).steps() == {rewrite.name: rewrite.step}


COPIED = [real.trainer, real.accelerate, real.dcp, rebuilt.torchtitan_export, rebuilt.deepspeed, rebuilt.megatron]


@pytest.mark.parametrize("writer", COPIED)
def test_a_copy_is_whole_whatever_order_its_files_came_in(tmp_path, writer):
    original = play(tmp_path / "original", writer().steps)
    subprocess.run(["cp", "-r", original, tmp_path / "cp"], check=True)
    shutil.copytree(original, tmp_path / "with times")
    paths = sorted(contents(original), key=lambda name: (original / name).stat().st_mtime_ns, reverse=True)
    for name in paths:
        play(tmp_path / "backwards", [(name, (original / name).read_bytes())])
        tick()
    for copy in ("cp", "with times", "backwards"):
        assert [*Watcher(tmp_path / copy).steps().values()] == [writer().step], Watcher(tmp_path / copy).held()


@pytest.mark.parametrize("writer", [real.dcp, rebuilt.megatron])
def test_a_pulled_folder_is_whole_even_without_its_tracker(hub, out, tmp_path, writer):
    push(play(out, writer().steps), "me/run", check_python="false")
    ckptsync.pull("me/run", tmp_path / "new" / writer().name)
    assert Watcher(tmp_path / "new").steps() == {writer().name: writer().step}


def test_a_download_is_whole_until_a_trainer_saves_over_it(out):
    files = contents(real.two_ranks() / "whole")
    for name in sorted(files):
        play(out, [(name, b"")])
    for name in sorted(files):
        tick()
        play(out, [(name, files[name]), (f".cache/huggingface/download/{name}.metadata", b"etag")])
    assert Watcher(out).steps() == {"out": None}
    tick()
    play(out, [("__0_0.distcp", files["__1_0.distcp"])])
    move_its_time(out / "__0_0.distcp")
    assert "earlier save" in Watcher(out).held()["out"]


def overwritten(step):
    names = [f"{name}.safetensors" for name in ("model", "ema", "optim")]
    files = [*((name, weights(step)) for name in names), ("state.json", as_json(step=step, tx={"status": "done"}))]
    return [step for name, data in files for step in ((f"{name}.tmp", data), (name, RenamedFrom(f"{name}.tmp")))]


@pytest.mark.parametrize("ready_when", [(), "state.json:tx.status=done"])
def test_a_folder_that_mixes_two_saves_is_never_ready(out, ready_when):
    watcher = Watcher(play(out, overwritten(1)), ready_when=ready_when)
    first = watcher.pin().scan()["out"]
    later()
    for stop in stops(out, overwritten(2)):
        assert [local.files for local in watcher.ready()] == [first.files], stop
        if stop != "before model.safetensors.tmp":
            assert Watcher(out, out.with_name("other"), daemon=False, ready_when=ready_when).steps() == {}, stop
    assert [c.save.step for c in watcher.ready()] == [1, 2]
    assert (first.files.folder / MODEL).read_bytes() == weights(1)


@pytest.mark.parametrize("state_comes", ["first", "last"])
def test_a_file_list_in_meta_json_is_waited_for(out, state_comes):
    files = [(MODEL, weights()), ("optim_rank0.safetensors", weights(1)), ("optim_rank0.json", b"{}")]
    meta = ("meta.json", as_json(step=877, files={"model": [MODEL], "optim": [name for name, _ in files[1:]]}))
    play(out, under("step_0", [*files, meta]))
    watcher = Watcher(out)
    for stop in stops(out, under("step_877", [meta, *files] if state_comes == "first" else [*files, meta])):
        assert watcher.steps() == {"step_0": 0}, stop
        tick()
    assert watcher.steps() == {"step_0": 0, "step_877": 877}


def test_a_state_file_that_is_not_written_last_holds_nothing_back_in_a_numbered_folder(out):
    watcher = Watcher(play(make(out, f"step_5/{MODEL}"), [("step_5/state.json", as_json(step=5))]))
    watcher.scan()
    tick()
    make(out, "step_5/optim.safetensors")
    assert watcher.files() == {"step_5": [MODEL, "optim.safetensors", "state.json"]}


@pytest.mark.parametrize(
    ("condition", "early", "reason", "final"),
    [
        ("DONE", None, "DONE does not exist yet", b""),
        (
            "s.json:tx.status=committed",
            as_json(tx={"status": "open"}),
            "is 'open'",
            as_json(tx={"status": "committed"}),
        ),
        ("status:ok=true", b'{"ok": tr', "ok in status is missing", as_json(ok=True)),
    ],
)
def test_ready_when_replaces_the_trainers_markers_and_not_the_formats(out, condition, early, reason, final):
    marker = f"checkpoint-5/{condition.partition(':')[0]}"
    watcher = Watcher(make(out, f"checkpoint-5/{MODEL}", "checkpoint-5/training_args.bin"), ready_when=condition)
    play(out, [(marker, early)] if early else [])
    assert reason in watcher.held()["checkpoint-5"]
    play(out, [(marker, final)])
    assert watcher.steps() == {"checkpoint-5": 5}
    play(out, [(f"checkpoint-5/{MODEL}", weights()[:-1]), (marker, final)])
    assert "ends 1 byte before" in watcher.held()["checkpoint-5"]


def test_weights_of_an_unknown_format_are_sent_after_a_long_wait_or_with_a_marker(out, monkeypatch):
    make(out, "step_5/blob.zst", "step_5/DONE")
    assert "--ready-when" in Watcher(out).held()["step_5"]
    assert Watcher(out, ready_when="DONE").steps() == {"step_5": 5}
    monkeypatch.setenv("CKPTSYNC_DOUBT", "0")
    assert Watcher(out).steps() == {"step_5": 5}


def test_a_marker_that_the_other_checkpoints_have_is_waited_for_for_ever(out, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_DOUBT", "0")
    assert Watcher(make(out, f"checkpoint-6/{MODEL}")).steps() == {"checkpoint-6": 6}
    save(out, 5)
    assert "trainer_state.json" in Watcher(out).held()["checkpoint-6"]
    assert Watcher(out / "checkpoint-6", daemon=False).steps() == {}


@pytest.mark.parametrize(
    ("steps", "reason"),
    [
        ([("checkpoint-is-incomplete.txt", b"")], "says that it is unfinished"),
        ([("config.json", b'{"a": ')], "config.json is not complete JSON"),
        ([("x.index.json", as_json(weight_map={"w": "x.safetensors"}))], "x.safetensors is missing"),
        ([("m.keras", rebuilt.keras(["metadata.json", "config.json"]).steps[0][1])], "m.keras lacks its weights"),
        ([(MODEL, None)], "optimizer's state and no weights"),
    ],
)
def test_a_marker_is_not_enough(out, steps, reason):
    play(save(out, 5), steps)
    assert reason in Watcher(out).held()["checkpoint-5"]


def test_what_verl_s_rotation_leaves_is_never_ready(out):
    play(out, rebuilt.verl(10).steps + rebuilt.verl(20).steps)
    for gone in ("actor/model_world_size_2_rank_1.pt", "actor", "critic"):
        play(out, [(f"global_step_10/{gone}", None)])
        assert Watcher(out).steps() == {"global_step_20": 20}, gone


def test_a_file_that_follows_the_marker_within_the_quiet_time_is_waited_for(out):
    watcher = Watcher(play(out, real.accelerate().steps), settle=1000)
    late = [(f"{real.accelerate().name}/custom_checkpoint_0.pkl", pickled())]
    for stop in stops(out, late):
        assert watcher.steps() == {}, stop
    watcher.training = Training.SUCCEEDED
    assert ["custom_checkpoint_0.pkl" in c.files.stats for c in watcher.ready()] == [True]


def test_another_rank_s_late_file_joins_its_checkpoint(hub, out):
    folder = save(out, 5)
    push(out, "me/run")
    make(folder, "rng_state_1.pth")
    push(out, "me/run")
    assert (steps("me/run"), pulled("me/run")) == ([5], contents(folder))


def test_the_quiet_time_counts_from_the_last_change_even_if_the_clocks_differ(out):
    model = make(out, f"step_5/{MODEL}") / "step_5" / MODEL
    for path in (model, model.parent):
        os.utime(path, (0, 10**9))
    watcher = Watcher(out, settle=None)
    assert watcher.steps() == {"step_5": 5}
    for path in (make(out, f"step_6/{MODEL}") / "step_6" / MODEL, out / "step_6"):
        os.utime(path, (0, 10**9))
    assert watcher.held() == {"step_6": "it must stay unchanged for 30 s"}
