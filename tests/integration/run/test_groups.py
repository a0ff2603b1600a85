"""Unrelated runs that share a destination do not remove one another."""

import contextlib

import pytest
from ruins import nan, save
from support import cli, listed, push, push_bad, steps, until
from writers import tick

import ckptsync


def names(dest):
    return sorted(checkpoint.name for checkpoint in ckptsync.list_checkpoints(dest))


def test_each_run_of_a_sweep_keeps_its_own_and_loses_no_only_copy(hub, out):
    for seed, run in enumerate(("lr-1", "lr-2", "wide")):
        for step in (1, 2):
            save(out / run, step, seed=seed)
    notes = push(out, "me/sweep", keep=1, delete_local=True).notes
    assert any("there are 3 groups" in note for note in notes)
    assert names("me/sweep") == ["lr-1/checkpoint-2", "lr-2/checkpoint-2", "wide/checkpoint-2"]
    assert len(list(out.glob("*/checkpoint-2/model.safetensors"))) == 3
    assert "3 groups" in cli("list", "me/sweep").stdout
    assert len(ckptsync.prune("me/sweep", group_by="none").checkpoints) == 3
    assert len(names("me/sweep")) == 1


def test_a_second_model_does_not_purge_a_finished_run(hub, out, tmp_path):
    for step in (1, 2):
        save(out, step)
    push(out, "me/run", keep=2)
    tick()
    for step in (1, 3, 4):
        push(save(tmp_path / "other", step, prefix="critic.").parent, "me/run")
    assert steps("me/run") == [4, 3, 2, 1]
    assert len({checkpoint.group for checkpoint in ckptsync.list_checkpoints("me/run")}) == 2


def test_two_live_writers_are_warned_of(hub, out, tmp_path, watch):
    save(out, 1)
    daemon = watch(out, "me/run", "--settle", 0)
    daemon.wait_for("intact")
    assert not daemon.seen("shared destination")
    push(save(tmp_path / "other", 2).parent, "me/run")
    save(tmp_path, 3).rename(out / "checkpoint-3")
    daemon.wait_for("shared destination")
    until(lambda: "another source is sending" in cli("status").stdout)


def test_runs_with_a_number_in_their_names_are_no_series(hub, out):
    for seed, run in enumerate(("brisk-otter-1", "calm-river-2", "bs_16", "bs_32")):
        save(out, 1, seed=seed).rename(out / run)
    push(out, "me/sweep", keep=1, delete_local=True)
    assert len(names("me/sweep")) == len(list(out.glob("*/model.safetensors"))) == 4


def test_a_run_that_ends_in_nan_fails_the_push_of_its_sweep(hub, out):
    save(out / "a", 1, nan)
    save(out / "b", 2)
    assert "a/checkpoint-1 is rejected" in str(push_bad(out, "me/sweep"))
    cli("status", "me/sweep", "--check", code=4)


@pytest.mark.parametrize(("finished", "status"), [([10], "intact"), ([8, 9, 10], "suspect")])
def test_another_run_of_the_same_architecture_eats_nothing(hub, out, tmp_path, finished, status):
    for step in finished:
        push(save(out, step).parent, "me/run", keep=2)
    for step in (11, 12, 13):
        with contextlib.suppress(ckptsync.BadCheckpoint):
            push(save(tmp_path / "other", step, seed=7).parent, "me/run")
    assert listed("me/run") == [(13, status), (12, status), *((step, "intact") for step in finished[:-3:-1])]


def test_a_job_that_has_moved_to_another_folder_is_the_same_run(hub, out, tmp_path):
    push(save(out, 1).parent, "me/run", keep=1)
    push(save(tmp_path / "moved", 2).parent, "me/run")
    assert steps("me/run") == [2]
