"""`ckptsync resume`: the trainer's own way of resuming finds the right checkpoint, and nothing is deleted."""

import json
import os
import shutil
import sys
import time

import pytest
import torch
from support import cli, cli_json, contents, listed, lose_local_state, push, push_bad, save, tensors

import ckptsync

OFFLINE = {"HF_HUB_OFFLINE": "1"}


def resume(folder, dest="me/run", **options):
    return cli("resume", dest, folder, **options).stdout.removesuffix("\n")


def visible(folder):
    return sorted(path.name for path in folder.iterdir() if not path.name.startswith("."))


def test_it_restores_under_the_trainers_name_and_a_daemon_sends_nothing_again(dest, hub, out, tmp_path):
    push(saved := save(out, 5), dest)
    lose_local_state()
    assert resume(new := tmp_path / "new", dest) == str(new / "checkpoint-5")
    assert (contents(new / "checkpoint-5"), [path.name for path in new.iterdir()]) == (
        contents(saved),
        ["checkpoint-5"],
    )
    hub.reset()
    assert resume(new, dest) == str(new / "checkpoint-5")
    assert hub.stats()["bytes_down"] < 20_000
    assert push(new, dest).sent == []


def test_only_a_run_with_no_checkpoint_at_all_exits_3(hub, out):
    assert resume(out, code=3) == ""
    save(out, 1)
    assert resume(out) == str(out / "checkpoint-1"), "the first job was killed before it had sent anything"
    hub.faults({"match": ".", "do": 503, "times": -1})
    assert resume(out, code=5) == ""


def test_a_later_save_that_was_never_sent_is_used_if_it_is_complete_and_sound(hub, out):
    push(save(out, 1), "me/run")
    save(out, 2)
    save(out, 3, nan=True)
    (save(out, 4) / "trainer_state.json").unlink()
    before = contents(out)
    result = cli_json("resume", "me/run", out)
    assert (result["path"], result["checkpoint"]) == (str(out / "checkpoint-2"), None)
    assert visible(out) == ["checkpoint-1", "checkpoint-2"]
    [aside] = (out / ".ckptsync-set-aside").iterdir()
    assert before.items() <= (contents(out) | contents(aside)).items()
    assert push(out, "me/run").sent == ["checkpoint-2"]


def test_what_is_bad_on_the_hub_or_follows_it_or_is_torn_here_is_set_aside(hub, out):
    good = contents(save(out, 1))
    save(out, 2)
    push(out, "me/run")
    ckptsync.mark("me/run", "checkpoint-2", "bad")
    save(out, 3)
    (out / "checkpoint-1/model.safetensors").write_bytes(b"torn")
    assert resume(out) == str(out / "checkpoint-1")
    assert (visible(out), contents(out / "checkpoint-1")) == (["checkpoint-1"], good)
    assert b"torn" in contents(out / ".ckptsync-set-aside").values()


def test_a_single_file_goes_back_under_its_name_and_a_later_save_of_it_is_kept(hub, out, tmp_path):
    def nanogpt(folder, step):
        state = {"model": {"w": torch.randn(50)}, "optimizer": {"state": {0: {"exp_avg": torch.ones(50)}}}}
        torch.save(state | {"iter_num": step}, folder / "ckpt.pt")
        return (folder / "ckpt.pt").read_bytes()

    first = nanogpt(out, 1)
    push(out, "me/run")
    (new := tmp_path / "new").mkdir()
    (new / "log.txt").write_text("mine")
    assert resume(new) == str(new / "ckpt.pt")
    assert contents(new) == {"ckpt.pt": first, "log.txt": b"mine"}
    later = nanogpt(new, 2)
    assert resume(new) == str(new / "ckpt.pt")
    assert (new / "ckpt.pt").read_bytes() == later
    assert "from_pretrained" not in cli("receipt", "me/run").stdout + card()


def card():
    from huggingface_hub import hf_hub_download

    with open(hf_hub_download("me/run", "README.md")) as file:  # noqa: PTH123
        return file.read()


@pytest.mark.parametrize(
    ("folder", "file", "tracker", "says"),
    [
        ("global_step7", "mp_rank_00_model_states.pt", "latest", "global_step7"),
        ("iter_0000007", "mp_rank_00/model_optim_rng.pt", "latest_checkpointed_iteration.txt", "7"),
    ],
)
def test_the_tracker_is_written(hub, out, tmp_path, folder, file, tracker, says):
    (out / folder / file).parent.mkdir(parents=True)
    torch.save({"module": {"w": torch.randn(50)}}, out / folder / file)
    (out / tracker).write_text(says)
    push(out, "me/run")
    resume(new := tmp_path / "new")
    assert contents(new) == contents(out)


def test_state_that_lay_beside_the_checkpoint_goes_back_there(hub, out, tmp_path):
    tensors(out / "run/epoch_0/model.safetensors", 1)
    tensors(out / "run/recipe_state/optimizer.safetensors", 2, name="state.0.exp_avg")
    push(out, "me/run")
    assert resume(new := tmp_path / "new") == str(new / "run/epoch_0")
    assert contents(new) == contents(out)


def test_offline_the_newest_sound_local_one_is_used_and_a_job_keeps_its_exit_code(hub, out):
    assert "HF_HUB_OFFLINE" in cli("resume", "me/run", out, env=OFFLINE, code=3).stderr
    save(out, 1, nan=True)
    cli("resume", "me/run", out, env=OFFLINE, code=4)
    save(out, 2)
    (save(out, 10) / "model.safetensors").write_bytes(b"torn")
    done = cli("resume", "me/run", out, env=OFFLINE)
    assert (done.stdout, "Hub was not asked" in done.stderr) == (f"{out}/checkpoint-2\n", True)
    assert visible(out) == ["checkpoint-1", "checkpoint-2"]
    for code in (0, 7):
        job = cli("watch", out, "me/run", "--", sys.executable, "-c", f"exit({code})", env=OFFLINE, code=code)
        assert "nothing is sent" in job.stderr
    assert hub.stats()["log"] == []


def test_offline_a_checkpoint_that_a_daemon_here_holds_suspect_is_passed_over(hub, out):
    push(save(out, 1), "me/run")
    (weights := save(out, 2) / "model.safetensors").write_bytes(weights.read_bytes()[:-4] + b"\0\0\0\x7e")
    (out / "checkpoint-2/trainer_state.json").touch()
    push_bad(out, "me/run")
    assert listed("me/run")[0] == (2, "suspect")
    assert resume(out, env=OFFLINE) == str(out / "checkpoint-1")


def test_a_best_checkpoint_that_is_not_stored_is_named(hub, out, tmp_path):
    state = {"global_step": 2, "best_model_checkpoint": "out/checkpoint-1"}
    (save(out, 2) / "trainer_state.json").write_text(json.dumps(state))
    push(out, "me/run")
    shutil.rmtree(out)
    [note] = cli_json("resume", "me/run", out)["notes"]
    assert note.startswith("checkpoint-1, which load_best_model_at_end would load, is not restored")


@pytest.mark.parametrize("damage", ["purged", "torn", "another"])
@pytest.mark.parametrize("in_place", [True, False])
def test_a_folder_with_the_best_checkpoints_name_is_not_taken_for_it(hub, out, damage, in_place):
    best = contents(save(out, 1))
    state = {"global_step": 2, "best_model_checkpoint": "out/checkpoint-1"}
    (save(out, 2) / "trainer_state.json").write_text(json.dumps(state))
    push(out, "me/run")
    if damage == "purged":
        for path in (out / "checkpoint-1").iterdir():
            path.unlink()
    elif damage == "torn":
        (out / "checkpoint-1/model.safetensors").write_bytes(b"torn")
    else:
        save(out, 1, seed=99)
    if damage != "another":
        assert "is not restored" in cli_json("resume", "me/run", out, env=OFFLINE)["notes"][-1]
    assert ckptsync.resume("me/run", out, in_place=in_place) == str(out / "checkpoint-2")
    assert contents(out / "checkpoint-1") == best


@pytest.mark.parametrize("env", [{}, OFFLINE], ids=["online", "offline"])
@pytest.mark.parametrize("has_weights", [True, False])
def test_a_first_save_that_is_torn_is_set_aside_for_a_start_from_scratch(hub, out, env, has_weights):
    (out / "checkpoint-10").mkdir()
    (out / "checkpoint-10" / ("model.safetensors" if has_weights else "config.json")).write_text("{}")
    (out / "logs").mkdir()
    tensors(out / "base/model.safetensors", 1)
    before = sorted(contents(out).values())
    resume(out, env=env, code=3)
    assert (visible(out), sorted(contents(out).values())) == (["base", "logs"], before)


def test_a_first_save_with_nan_is_set_aside_too(hub, out):
    save(out, 1, nan=True)
    assert ckptsync.resume("me/run", out) is None
    assert visible(out) == ["checkpoint-1"]
    resume(out, code=3)
    assert visible(out) == []


def test_another_models_save_is_not_the_runs_next(hub, out):
    push(save(out, 1), "me/run")
    tensors(save(out, 2) / "model.safetensors", 2, name="other.weight")
    (out / "checkpoint-2/trainer_state.json").touch()
    assert resume(out) == str(out / "checkpoint-1")
    assert visible(out) == ["checkpoint-1"]


def test_a_checkpoint_with_no_optimizer_state_comes_with_a_warning_and_its_run_is_safe(hub, out, tmp_path):
    save(out, 1)
    push(out, "me/run", weights_only=True)
    cli("status", "--check")
    done = cli("resume", "me/run", tmp_path / "new", "--json")
    assert "from its weights alone" in done.stderr and "from its weights alone" in json.loads(done.stdout)["notes"][0]


def test_status_does_not_take_what_was_restored_for_a_later_save(hub, out):
    save(out, 1)
    push(out, "me/run")
    shutil.rmtree(out)
    resume(out)
    cli("status", "--check")
    save(out, 2)
    assert "checkpoint-2 was saved later" in cli("status", "--check", code=4).stdout


def home_made(path, *, age=0, tensor="w", optimizer=True, **state):
    """One file with the weights, and with their optimizer's state."""
    state |= {"optimizer": {"state": {0: {"exp_avg": torch.ones(50)}}}} if optimizer else {}
    path.parent.mkdir(exist_ok=True)
    torch.save({"model": {tensor: torch.linspace(0, 1, 50) + torch.rand(50) / 100}} | state, path)
    os.utime(path, (time.time() - age,) * 2)
    return path


def test_the_step_decides_and_not_a_files_time(hub, out, tmp_path):
    for epoch in (1, 2, 3):
        home_made(out / f"epoch_{epoch}.pt", age=400 - 100 * epoch)
    push(out, "me/run", keep=1)
    shutil.copytree(out, copy := tmp_path / "copy", copy_function=shutil.copy)
    assert resume(copy) == str(copy / "epoch_3.pt")
    # The node that saved it has a clock that is behind.
    home_made(out / "epoch_4.pt", age=200)
    assert resume(out) == str(out / "epoch_4.pt")

    push(home_made(tmp_path / "one/ckpt.pt", age=100, step=500), "me/one")
    resume(home_made(tmp_path / "stale/ckpt.pt", step=100).parent, "me/one")
    assert torch.load(tmp_path / "stale/ckpt.pt")["step"] == 500


@pytest.mark.parametrize("env", [{}, OFFLINE], ids=["online", "offline"])
def test_other_models_in_the_folder_are_neither_resumed_from_nor_moved(hub, out, env):
    tensors(out / "base/model.safetensors", 1)
    home_made(out / "clip.pt", optimizer=False)
    assert "Training starts from scratch" in cli("resume", "me/run", out, env=env, code=3).stderr
    for step in (400, 200):
        home_made(out / f"ckpt_{step}.pt", step=step)
    home_made(out / "best.pt", step=200)
    home_made(out / "teacher.pt", tensor="other", step=90_000)
    home_made(out / "teachers/ckpt_50000.pt", tensor="other", step=50_000)
    before = contents(out)
    assert (resume(out, env=env), contents(out)) == (str(out / "ckpt_400.pt"), before)


def test_a_folder_full_of_checkpoints_that_look_torn_does_not_start_from_scratch(hub, out):
    for step in (1, 2):
        (save(out, step) / "model.safetensors").write_bytes(b"torn")
    assert "move them away to start from scratch" in cli("resume", "me/run", out, code=4).stderr
    assert visible(out) == ["checkpoint-1", "checkpoint-2"]


def test_a_first_save_that_has_only_its_weights_so_far_is_set_aside(hub, out):
    (save(out, 10, optimizer=False) / "trainer_state.json").unlink()
    resume(out, code=3)
    assert visible(out) == []


def test_a_save_in_a_format_that_is_not_known_stays(hub, out):
    (out / "step-5").mkdir()
    (out / "step-5/model.own").write_bytes(b"a format that only its trainer knows")
    resume(out, code=3)
    assert visible(out) == ["step-5"]


def test_all_files_of_a_torn_save_are_set_aside(hub, out):
    def pair(epoch, step, is_torn):
        home_made(out / f"model_epoch{epoch}_step{step}.pt", optimizer=False)
        torch.save({"state": {0: {"exp_avg": torch.ones(50)}}}, path := out / f"optim_epoch{epoch}_step{step}.pt")
        path.write_bytes(path.read_bytes()[: -100 if is_torn else None])

    pair(0, 100, is_torn=True)
    resume(out, code=3)
    assert visible(out) == []
    pair(0, 100, is_torn=False)
    pair(1, 200, is_torn=True)
    assert "the trainer would take it" in cli("resume", "me/run", out).stderr
    assert visible(out) == ["model_epoch0_step100.pt", "optim_epoch0_step100.pt"]


@pytest.mark.parametrize("steps", [({"step": 20}, {"step": 40}), ({}, {})], ids=["steps", "no steps"])
@pytest.mark.parametrize("names", [("best.pt", "latest.pt"), ("best-epoch=1.ckpt", "epoch=4.ckpt")], ids=" ".join)
def test_a_later_save_is_used_although_the_hubs_newest_is_of_another_series(hub, out, names, steps):
    push(home_made(out / names[0], age=100, **steps[0]).parent, "me/run")
    home_made(out / "earlier-stage.pt", age=200, step=900)
    home_made(out / "weights.pt", optimizer=False, step=50)
    home_made(out / "critic.pt", tensor="other", step=50)
    later = home_made(out / names[1], **steps[1])
    before = contents(out)
    assert (resume(out), contents(out)) == (str(later), before)


def test_in_a_copied_folder_a_files_time_does_not_make_an_old_best_the_latest(hub, out, tmp_path):
    best, latest = home_made(out / "best.pt", age=200), home_made(out / "latest.pt", age=100)
    assert push(out, "me/run", keep=1).sent == ["latest.pt", "best.pt"]
    (copy := tmp_path / "copy").mkdir()
    for path in (latest, best):
        shutil.copy(path, copy)
    assert resume(copy) == str(copy / "latest.pt")


def test_a_later_save_is_used_although_the_hubs_newest_was_sent_from_a_fresh_copy(hub, out, tmp_path):
    sent, later = (home_made(out / f"step_{step}.pt", age=9000 - step) for step in (20, 40))
    (tmp_path / "copy").mkdir()
    push(shutil.copy(sent, tmp_path / "copy"), "me/run")
    assert resume(out) == str(later)
    home_made(sent, age=9000)
    assert "it is complete, but" in cli("resume", "me/run", out).stderr, "both are of an earlier attempt"
    assert visible(out) == ["step_20.pt"]


@pytest.mark.parametrize(("health", "step"), [("hold", 2), ("warn", 3)])
def test_a_later_save_that_would_be_suspect_is_passed_over(hub, out, health, step):
    push(save(out, 1), "me/run", health=health)
    save(out, 2)
    (weights := save(out, 3) / "model.safetensors").write_bytes(weights.read_bytes()[:-20_000] + bytes(20_000))
    (out / "checkpoint-3/trainer_state.json").touch()
    done = cli("resume", "me/run", out)
    assert (done.stdout, "become zeros" in done.stderr) == (f"{out}/checkpoint-{step}\n", health == "hold")


@pytest.mark.parametrize(
    "name", ["teacher/step_40.pt", "pretrained/ckpt.pt", "base/model.pt", "base-checkpoint/model.pt"]
)
def test_a_first_start_does_not_resume_from_what_is_named_as_another_model(hub, out, name):
    home_made(out / name, step=40)
    resume(out, code=3)
    assert list(contents(out)) == [name]


def test_an_earlier_stage_does_not_pass_for_the_run_while_the_hub_is_empty(hub, out):
    for path in (*save(out / "sft", 40).iterdir(), *save(out, 50).rename(out / "checkpoint-50-sft").iterdir()):
        os.utime(path, (time.time() - 9000,) * 2)
    first = save(out, 10)
    assert resume(out) == str(first)
    (first / "optimizer.safetensors").unlink()
    (first / "trainer_state.json").unlink()
    resume(out, code=3)
    assert visible(out) == ["checkpoint-50-sft", "sft"]
