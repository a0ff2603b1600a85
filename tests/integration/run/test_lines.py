"""A checkpoint replaces only its own ancestors."""

import json
import os
import re
import shlex
import shutil

import pytest
import support
import torch
from ruins import save, weights
from safetensors.numpy import save_file
from support import cli, cli_json, contents, lose_local_state, pulled, push, steps, until
from writers import tick

import ckptsync


def names(dest="me/run"):
    return sorted(checkpoint.name for checkpoint in ckptsync.list_checkpoints(dest))


def torch_save(path, moment, seed=0, **state):
    tick()
    model = {name: torch.from_numpy(value) for name, value in weights(moment, seed).items()}
    torch.save({"model": model, "optimizer": {"state": {0: {"exp_avg": torch.ones(4)}}}, **state}, path)
    return path


@pytest.mark.parametrize("runs", [("seed1337", "seed2024"), ("lr1e-4", "lr3e-4"), ("bs32", "bs64"), ("dim2", "dim4")])
@pytest.mark.parametrize("later_steps", [(1, 2, 3), (4, 5, 6)])
def test_two_series_in_one_folder_keep_their_own(hub, out, runs, later_steps):
    for run, its_steps in zip(runs, [(1, 2, 3), later_steps], strict=True):
        for step in its_steps:
            torch_save(out / f"{run}_step{step}.pt", step, seed=runs.index(run))
        push(out, "me/run", keep=2, delete_local=True)
    assert names() == sorted(
        [f"{runs[0]}_step{n}.pt" for n in (2, 3)] + [f"{runs[1]}_step{n}.pt" for n in later_steps[1:]]
    )
    assert (out / f"{runs[0]}_step3.pt").exists()
    assert ckptsync.resume("me/run", out, in_place=True) == str(out / f"{runs[1]}_step{later_steps[-1]}.pt")
    assert (out / f"{runs[0]}_step3.pt").exists()


def test_each_run_of_a_sweep_keeps_its_own_and_loses_no_only_copy(hub, out):
    for seed, run in enumerate(("lr-1", "lr-2", "wide")):
        for step in (1, 2):
            save(out / run, step, seed=seed)
    notes = push(out, "me/sweep", keep=1, delete_local=True).notes
    assert any("there are 3 lines" in note for note in notes)
    assert names("me/sweep") == ["lr-1/checkpoint-2", "lr-2/checkpoint-2", "wide/checkpoint-2"]
    assert len(list(out.glob("*/checkpoint-2/model.safetensors"))) == 3
    assert cli("list", "me/sweep").stdout.count("Line ") == 3
    assert len(ckptsync.prune("me/sweep", group_by="none").checkpoints) == 3
    assert len(names("me/sweep")) == 1


def test_runs_with_a_number_in_their_names_are_no_series(hub, out):
    for seed, run in enumerate(("brisk-otter-1", "calm-river-2", "bs_16", "bs_32")):
        save(out, 1, seed=seed).rename(out / run)
    push(out, "me/sweep", keep=1, delete_local=True)
    assert len(names("me/sweep")) == len(list(out.glob("*/model.safetensors"))) == 4


@pytest.mark.parametrize("second", [(1, 2, 3, 4, 5), (7, 8, 9)])
@pytest.mark.anywhere
def test_a_second_fine_tune_removes_nothing_of_a_finished_one(dest, out, tmp_path, second):
    for step in (1, 2, 3, 4, 5):
        save(out, step)
    push(out, dest, keep=2, keep_every=2)
    first, final, notes = ckptsync.list_checkpoints(dest), contents(out / "checkpoint-5"), []
    for step in second:
        tick()
        save(tmp_path / "other", step, lambda tensors: {name: value * 1.01 for name, value in tensors.items()})
        notes += push(tmp_path / "other", dest).notes
    assert all(checkpoint in ckptsync.list_checkpoints(dest) for checkpoint in first)
    push(out, dest, delete_local=True)
    resumed = cli("resume", dest, out)
    assert contents(resumed.stdout.strip()) == final and "other lines" in resumed.stderr
    assert contents(ckptsync.resume(dest, tmp_path / "new")) == contents(tmp_path / f"other/checkpoint-{second[-1]}")

    [command] = re.findall("`ckptsync (delete .*?)`", " ".join(notes))
    cli(*shlex.split(command), "--yes")
    assert not any(checkpoint in ckptsync.list_checkpoints(dest) for checkpoint in first)
    assert "is no longer stored" in cli("push", out, dest, "--settle", 0, code=4).stderr
    assert len({checkpoint.group for checkpoint in ckptsync.list_checkpoints(dest)}) == 1


def test_a_folder_that_is_made_anew_ends_the_line_before(hub, out):
    for its_steps in [(1, 2, 3), (4, 5, 6)]:
        shutil.rmtree(out)
        for step in its_steps:
            tick()
            push(save(out, step).parent, "me/run", keep=2, keep_steps=[1])
    assert steps("me/run") == [6, 5, 3, 1]


def test_a_restart_whose_first_save_was_rotated_away_unsent_is_still_a_new_line(hub, out, watch):
    for step in (20, 30):
        save(out, step)
    daemon = watch(out, "me/run", "--keep", 1, "--settle", 0, "--poll", 0.2)
    daemon.wait_for("intact", checkpoint="checkpoint-30")
    hub.faults({"match": "POST .*/commit/", "do": 503, "times": 10_000})
    save(out.parent, 10).rename(out / "checkpoint-10")
    daemon.wait_for("sending", checkpoint="checkpoint-10")
    save(out.parent, 40).rename(out / "checkpoint-40")
    shutil.rmtree(out / "checkpoint-10")
    daemon.wait_for("sending", checkpoint="checkpoint-40")
    hub.faults()
    daemon.wait_for("intact", checkpoint="checkpoint-40")
    until(lambda: steps("me/run") == [40, 30])


def test_a_siblings_save_is_no_rollback_and_its_late_metric_counts(hub, out):
    rules = {"keep": 1, "keep_best": 1, "metric": "eval_loss", "attach": "*/log.jsonl"}
    for step, loss in enumerate([2.0, 1.0, 2.5, 2.6], 1):
        for run in "ab":
            tick()
            save(out / run, step, seed=ord(run))
            if step > 1:
                push(out, "me/run", **rules)
        for run in "ab":
            with (out / run / "log.jsonl").open("a") as log:
                log.write(json.dumps({"step": step, "eval_loss": loss}) + "\n")
    assert names() == ["a/checkpoint-2", "a/checkpoint-4", "b/checkpoint-2", "b/checkpoint-4"]


@pytest.mark.parametrize("evidence", ["its note", "its copy"])
@pytest.mark.anywhere
def test_a_job_that_moves_stays_one_line(dest, tmp_path, evidence):
    for machine in range(3):
        folder = tmp_path / f"machine{machine}"
        restored = ckptsync.resume(dest, folder, in_place=True)
        if evidence == "its copy":
            lose_local_state()
        elif restored:
            shutil.rmtree(restored)
        for step in (2 * machine + 1, 2 * machine + 2):
            tick()
            push(save(folder, step).parent, dest, keep=2)
    assert steps(dest) == [6, 5]


def test_a_final_model_is_the_save_whose_weights_it_has(hub, out):
    for step in (1, 2, 3):
        save(out, step, eval_loss=1 / step)
    tick()
    save_file(weights(3), out / "model.safetensors", {"format": "pt"})
    (out / "config.json").write_text("{}")
    push(out, "me/run", keep=2)
    stored = ckptsync.list_checkpoints("me/run")
    assert [(c.name, c.step) for c in stored] == [("out", 3), ("checkpoint-3", 3), ("checkpoint-2", 2)]
    assert len({c.group for c in stored}) == 1 and "eval_loss" in cli("list", "me/run").stdout
    assert "config.json" in pulled("me/run")


@pytest.mark.parametrize("pushes", ["at the end", "after each file"])
def test_an_epoch_under_three_names_counts_once_and_comes_back_under_each(hub, out, tmp_path, pushes):
    files = ["latest_ckpt.pth", "last_epoch_ckpt.pth", "epoch_{}_ckpt.pth"]
    for epoch in (1, 2, 3):
        for name in files:
            torch_save(out / name.format(epoch), epoch, start_epoch=epoch, saved_as=name)
            if pushes == "after each file":
                push(out, "me/run", keep=2)
    push(out, "me/run", keep=2)
    assert names() == ["epoch_2_ckpt.pth", "epoch_3_ckpt.pth"]
    ckptsync.resume("me/run", tmp_path / "new", in_place=True)
    assert sorted(contents(tmp_path / "new")) == sorted(name.format(3) for name in files)


def test_the_save_that_is_also_the_best_stays(hub, out):
    shutil.copy(torch_save(out / "model_100.pt", 1), out / "best.pt")
    for step in (2, 3, 4):
        torch_save(out / f"model_{step}00.pt", step)
        push(out, "me/run", keep=1)
    assert names() == ["model_100.pt", "model_400.pt"]


def test_another_model_under_the_same_name_leaves_the_first_a_fallback(hub, out):
    for step, prefix in enumerate(["", "critic.", "critic."], 1):
        push(save(out, step, prefix=prefix).parent, "me/run", keep=1)
    assert steps("me/run") == [3, 1]
    ckptsync.mark("me/run", "checkpoint-1", "ok")
    assert [c.step for c in ckptsync.prune("me/run").checkpoints if c.keep] == [3]


@pytest.mark.anywhere
def test_delete_removes_only_the_named_and_they_are_not_sent_again(dest, out):
    for step in (1, 2, 3):
        save(out, step)
    push(out, dest)
    cli("delete", dest, "checkpoint-2", code=2)
    cli("delete", dest, "checkpoint-2", "checkpoint-7", "--yes", code=4)
    assert [c["step"] for c in cli_json("delete", dest, "checkpoint-2", "--yes")["checkpoints"]] == [2]
    assert (push(out, dest, delete_local=True).sent, steps(dest)) == ([], [3, 1])
    assert (out / "checkpoint-2").exists()
    assert push(out / "checkpoint-2", dest).sent == ["checkpoint-2"]


def test_delete_refuses_a_name_that_two_lines_have(hub, tmp_path):
    for seed in (1, 2):
        push(save(tmp_path / f"run{seed}", 1, seed=seed).parent, "me/run")
    assert "give the digest of one" in cli("delete", "me/run", "checkpoint-1", "--yes", code=2).stderr
    ckptsync.delete("me/run", ckptsync.list_checkpoints("me/run")[1].digest[:8])
    assert pulled("me/run") == contents(tmp_path / "run2/checkpoint-1")


def test_saves_that_are_passed_over_are_named(hub, out):
    for step in range(1, 26):
        save(out, step)
    log = cli("push", out, "me/run", "--keep", 2, "--settle", 0).stderr
    passed_over = " ".join(line for line in log.splitlines() if "passed over" in line)
    assert sorted(map(int, re.findall(r"checkpoint-(\d+)", passed_over))) == list(range(1, 24))


def test_a_long_backlog_is_sent_from_its_front_and_gives_way_to_a_new_save(hub, out, watch):
    for step in range(1, 61):
        save(out, step)
    daemon = watch(out, "me/run", "--keep", 1, "--keep-every", 4, "--settle", 0, "--health", "off")
    daemon.wait_for("intact")
    save(out.parent, 61).rename(out / "checkpoint-61")
    until(lambda: steps("me/run") == [61, *range(60, 0, -4)] and cli("status", "--check", code=None).returncode == 0)
    assert daemon.stop() == 0
    assert [event["checkpoint"] for event in daemon.seen("published")].index("checkpoint-61") < 12


def test_a_second_fine_tune_in_the_same_folder_is_known_by_its_history(hub, out):
    for loss, its_steps in [(2.0, [20]), (2.1, [50, 100, 150])]:
        for step in its_steps:
            history = [{"step": logged, "loss": loss} for logged in range(10, step + 1, 10)]
            state = save(out, step) / "trainer_state.json"
            state.write_text(json.dumps({"global_step": step, "log_history": history}))
            push(out, "me/run", keep=2)
    assert steps("me/run") == [150, 100, 20]


@pytest.mark.parametrize("runs", [("ckpt_4812345_", "ckpt_4812399_"), ("20260101-120000_step", "20260103-093000_step")])
def test_a_job_number_or_a_start_time_in_the_name_tells_runs_apart(hub, out, runs):
    for run, its_steps in zip(runs, [(100, 200), (300, 400, 500)], strict=True):
        for step in its_steps:
            torch_save(out / f"{run}{step}.pt", step // 100, seed=runs.index(run), step=step)
        push(out, "me/run", keep=2)
    assert {f"{runs[0]}200.pt", f"{runs[1]}400.pt", f"{runs[1]}500.pt"} <= set(names())
    assert f"{runs[1]}300.pt" not in names()


def test_a_restart_is_seen_on_a_disk_whose_clock_is_behind(hub, out):
    for step in (10, 20, 5, 15, 25):
        tick()
        for path in (*(folder := save(out, step)).iterdir(), folder):
            os.utime(path, (path.stat().st_mtime - 60,) * 2)
        push(out, "me/run", keep=2)
    assert steps("me/run") == [25, 15, 20]


@pytest.mark.parametrize("source", ["out", "elsewhere"])
def test_one_run_of_a_source_resumes_into_its_own_folder(hub, out, source):
    for run in "ab":
        save(out / run, 1, seed=ord(run))
    push(out, "me/run")
    folder = out.with_name(source) / "a"
    assert ckptsync.resume("me/run", folder, in_place=True) == str(folder / "checkpoint-1")
    assert contents(folder) == contents(out / "a") and not (folder / "a").exists()


@pytest.mark.parametrize("form", ["customer_{}/model.pt", "model_subject{}.pt"])
def test_what_only_a_guess_calls_a_save_is_never_gone_from_both_places(hub, out, form):
    for number in (101, 317, 422, 590):
        (path := out / form.format(number)).parent.mkdir(exist_ok=True)
        torch_save(path, 1, seed=number)
        notes = push(out, "me/run", keep=2, delete_local=True).notes
    assert len(contents(out)) == 4 and any("not known to be a step" in note for note in notes)


@pytest.mark.parametrize("some", [{"include": "*.json"}, {"weights_only": True}])
def test_pulling_some_files_takes_no_line_over(hub, out, tmp_path, some):
    push(support.save(out, 200), "me/run", keep=1)
    ckptsync.pull("me/run", tmp_path / "tune/checkpoint-200", **some)
    push(support.save(tmp_path / "tune", 500).parent, "me/run", exclude=[] if "weights_only" in some else "*-200")
    assert steps("me/run") == [500, 200]


def test_a_best_that_is_copied_from_an_earlier_save_stays(hub, out):
    first, *_ = [torch_save(out / f"step_{step}.pt", step) for step in (1, 2)]
    tick()
    shutil.copy(first, out / "best.pt")
    push(out, "me/run", keep=2)
    for step in (3, 4):
        torch_save(out / f"step_{step}.pt", step)
    push(out, "me/run")
    assert [*pulled("me/run", name="best.pt").values()] == [first.read_bytes()]


def test_a_folder_whose_line_was_deleted_gets_no_other_and_sends_its_later_saves(hub, out, tmp_path):
    push(save(tmp_path / "other", 1, seed=1).parent, "me/run", keep=1)
    push(save(out, 9).parent, "me/run")
    ckptsync.delete("me/run", "checkpoint-9")
    assert "was deleted" in cli("resume", "me/run", out, code=4).stderr
    tick()
    assert push(save(out, 2).parent, "me/run").sent == ["checkpoint-2"]


def test_runs_knows_of_a_torn_save_on_this_machine(hub, out):
    save(out, 1)
    os.truncate(save(out, 2) / "model.safetensors", 1000)
    cli("push", out, "me/run", "--settle", 0, code=4)
    assert [run.trouble for run in ckptsync.runs("me/run")] == ["checkpoint-2 is not complete"]
