"""What stays, what is said and what is resumed from when a run is in trouble."""

import shlex
import shutil
import sys
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi
from ruins import huge_weight, nan, save, weights, zeroed_block
from support import cli, cli_json, listed, lose_local_state, push, push_bad, steps, until

import ckptsync


def run_with(out, dest, losses, **settings):
    for step, loss in enumerate(losses, 1):
        save(out, step, loss=loss)
        push(out, dest, keep=2, **settings)


def command_in(words, verb):
    return next(shlex.split(part)[1:] for part in words.split("`") if part.startswith(f"ckptsync {verb}"))


def test_a_fallback_shows_everywhere_until_it_is_let_go(hub, out):
    run_with(out, "me/run", [2.2, 2.1, 2.0, 6.0, 6.1, 6.2])
    assert steps("me/run") == [6, 5, 3]
    card = Path(HfApi().hf_hub_download("me/run", "README.md", local_dir=out / ".hub")).read_text()
    shown = [cli(*words, "me/run").stdout for words in (["list"], ["status"], ["prune", "--dry-run"])]
    for words in (*shown, card):
        assert all(part in words for part in ("fallback", "its loss is 6, against at most 2.2", "checkpoint-3 ok")), (
            words
        )
    assert all("since step 4 (checkpoint-4)" in words for words in (*shown[:2], card))
    [trouble] = ckptsync.list_checkpoints("me/run")[0].troubles
    assert (trouble.since_step, trouble.fallback) == (4, "checkpoint-3")
    assert ckptsync.status("me/run")[0]["troubles"] == cli_json("status")["runs"][0]["troubles"] == [vars(trouble)]
    cli(*command_in(shown[0], "mark"))
    push(save(out, 7, loss=6.15).parent, "me/run")
    assert steps("me/run") == [7, 6] and "trouble" not in cli("list", "me/run").stdout


@pytest.mark.anywhere
def test_the_way_back_that_is_named_works(dest, out):
    run_with(out, dest, [2.2, 2.1, 2.0, 6.0, 6.1])
    shown = cli("list", dest).stdout
    cli(*command_in(shown.partition("To go back")[2], "mark"))
    for _ in range(2):
        resumed = cli(*(out if word == "FOLDER" else word for word in command_in(shown, "resume"))).stdout
        assert resumed.strip() == str(max(out.glob("checkpoint-*"))) == str(out / "checkpoint-3")
    for step in (4, 5):
        push(save(out, step, loss=1.9).parent, dest)
    assert steps(dest) == [5, 4] and "trouble" not in cli("list", dest).stdout


def test_resume_goes_back_to_a_step_and_the_line_that_it_left_is_in_no_trouble(hub, out):
    run_with(out, "me/run", [2.2, 2.1, 2.0, 6.0, 6.1])
    assert cli("resume", "me/run", out, "--step", 3).stdout.strip() == str(max(out.glob("checkpoint-*")))
    cli("resume", "me/run", out, "--name", "checkpoint-9", code=4)
    push(save(out, 4, loss=1.9).parent, "me/run")
    assert steps("me/run") == [4, 5, 3] and "In trouble" not in cli("list", "me/run").stdout


def test_an_optimizer_that_has_lost_its_state_is_a_trouble(hub, out):
    for step in (1, 2, 3, 4):
        folder = home_made(out, step)
        if step > 2:
            torch.save({"state": {}, "param_groups": [{"lr": 0.1}]}, folder / "optimizer.pt")
        push(out, "me/run", keep=1)
    assert steps("me/run") == [4, 2]


@pytest.mark.anywhere
def test_a_fallback_goes_once_the_loss_has_recovered(dest, out):
    run_with(out, dest, [2.2, 2.1, 2.0, 6.0, 6.1, 2.0])
    assert steps(dest) == [6, 5]


def test_a_backlog_gets_the_fallback_that_it_would_have_got_save_by_save(hub, out):
    for step in range(1, 401):
        save(out, step, loss=2 + step % 2 / 100 if step <= 21 else 7)
    push(out, "me/run", keep=2)
    assert steps("me/run") == [400, 399, 21]


def test_keep_counts_good_ones_beside_the_newest_suspect_and_suspect_milestones(hub, out):
    for step in range(1, 11):
        save(out, step, huge_weight if step > 5 else None)
    push_bad(out, "me/run", keep=5, keep_steps=[7])
    assert listed("me/run") == [(10, "suspect"), (7, "suspect"), *((step, "intact") for step in (5, 4, 3, 2, 1))]


@pytest.mark.parametrize("at_once", [False, True])
def test_a_suspect_that_training_goes_on_from_becomes_good_and_its_fallback_stays(hub, out, tmp_path, at_once):
    for step in range(1, 6):
        save(out, step, zeroed_block if step > 3 else None, loss=2 - step / 100)
        if not at_once:
            (push_bad if step == 4 else push)(out, "me/run", keep=2)
    push(out, "me/run", keep=2)
    assert listed("me/run") == [(5, "intact"), (4, "intact"), (3, "intact")]
    assert Path(ckptsync.resume("me/run", tmp_path / "new")).name == "checkpoint-5"


def test_the_start_of_a_trouble_is_known_after_that_save_is_removed(hub, out):
    push(save(out, 1).parent, "me/run", keep=1)
    for step, ruin in enumerate([nan, huge_weight, huge_weight, nan], 2):
        push_bad(save(out, step, ruin).parent, "me/run")
    assert 2 not in steps("me/run")
    assert all("since step 2" in cli(command, "me/run").stdout for command in ("list", "status"))


@pytest.mark.parametrize(
    ("saves", "alerts"),
    [
        ([(huge_weight, 90), (huge_weight, 900), (nan, None), (nan, None)], ["suspect"]),
        ([(None, 6), (None, 9), (None, 14), (None, 15)], ["unusual"]),
    ],
)
def test_one_trouble_gives_one_alert_that_says_how_to_go_back(hub, out, watch, webhook, saves, alerts):
    url, received = webhook
    daemon = watch(out, "me/run", "--keep", 2, "--settle", 0, env={"CKPTSYNC_WEBHOOK": url})
    for step, (ruin, loss) in enumerate([(None, 2.1), (None, 2.0), *saves], 1):
        save(out.parent, step, ruin, loss=loss).rename(out / f"checkpoint-{step}")
        until(lambda step=step: listed("me/run")[:1] not in ([], [(step, "pending")]) and steps("me/run")[0] == step)
    daemon.stop()
    assert [body["event"] for body in received] == alerts
    assert "ckptsync resume" in received[0]["text"] and " ok`" in received[0]["text"]


FILES = ("model.pt", "optimizer.pt", "scheduler.pt", "rng.pt", "loader.pt")


def home_made(out, step, count=5, moment=lambda squares: squares):
    model = {name: torch.from_numpy(value) for name, value in weights(step).items()}
    state = {n: {"step": torch.tensor(float(step)), "exp_avg_sq": moment(w**2)} for n, w in enumerate(model.values())}
    (folder := out / f"step_{step}").mkdir(exist_ok=True)
    for name, content in [*zip(FILES, [model, {"state": state}, *[{"at": step}] * 3], strict=True)][:count]:
        if not (folder / name).exists():
            torch.save(content, folder / name)
    return folder


@pytest.mark.parametrize("count", [1, 2, 4])
def test_a_piece_that_a_killed_trainer_left_replaces_nothing(hub, out, tmp_path, count):
    push(home_made(out, 1).parent, "me/run", keep=1)
    piece = home_made(tmp_path, 2, count)
    trainer = f"import os; os.rename({str(piece)!r}, {str(out / piece.name)!r}); os.kill(os.getpid(), 9)"
    cli("watch", out, "me/run", "--delete-local", "--", sys.executable, "-c", trainer, code=137)
    assert listed("me/run") == [(2, "suspect"), (1, "intact")] and (out / "step_1").exists()
    assert Path(ckptsync.resume("me/run", tmp_path / "new")).name == "step_1"


def test_a_save_that_stalls_is_a_piece_until_its_other_files_arrive(hub, out):
    push(home_made(out, 1).parent, "me/run", keep=1)
    error = push_bad(home_made(out, 2, 2).parent, "me/run", delete_local=True)
    assert "it lacks loader.pt, rng.pt, scheduler.pt" in str(error) and (out / "step_1").exists()
    push(home_made(out, 2).parent, "me/run")
    assert listed("me/run") == [(2, "intact")]


@pytest.mark.parametrize(
    ("moment", "words"),
    [
        (torch.neg, "negative"),
        (torch.zeros_like, "are zero"),
        (lambda m: m + 1e30, "1e+30"),
        (lambda m: m / 0, "infinity"),
    ],
)
def test_broken_optimizer_state_is_not_resumed_from_and_says_so(hub, out, tmp_path, moment, words):
    home_made(out, 1)
    for step in (2, 3):
        push(home_made(out, step, moment=moment).parent, "me/run", keep=1, device="none")
    newest = ckptsync.list_checkpoints("me/run")[0]
    assert not newest.resumable and all(words in cli(command, "me/run").stdout for command in ("list", "status"))
    assert Path(ckptsync.resume("me/run", tmp_path / "new")).name == "step_1"


def test_a_predecessor_that_cannot_be_read_is_damaged_and_stays(hub, out):
    push(save(out, 1).parent, "me/run", keep=1)
    shutil.rmtree(out / "checkpoint-1")
    lose_local_state()
    unreadable = ("summaries/checkpoint-1", "checkpoint-1/")
    hub.faults(*({"match": f"resolve/.*{path}", "do": 404, "times": -1} for path in unreadable))
    for step in (2, 3):
        push_bad(save(out, step, zeroed_block).parent, "me/run")
    assert listed("me/run") == [(3, "intact"), (1, "pending")]
    assert "cannot be restored" in cli("status", "me/run", "--check", code=4).stdout
