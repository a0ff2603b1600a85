"""A sweep's winner: `runs`, `--best` on a parent, and `delete --except-best`."""

import places
import pytest
from support import cli, cli_json, contents, pulled, push, save

import ckptsync

LOSSES = {"a": (2.0, 1.9), "b": (1.2, 1.3), "c": (1.6, 1.5), "d": (1.8, 1.7)}


@pytest.fixture
def sweep(hub, tmp_path):
    for name, losses in LOSSES.items():
        for step, loss in enumerate(losses, 1):
            save(
                tmp_path / name, step, seed=ord(name) + 9 * step, eval_loss=loss, eval_batches=9, eval_accuracy=loss / 9
            )
        push(tmp_path / name, f"{tmp_path}/sweep/{name}", health="off")
    return f"{tmp_path}/sweep"


def names(runs):
    return "".join(run.dest[-1] for run in runs)


def test_runs_are_sorted_by_their_best_value(sweep, tmp_path):
    push(save(tmp_path / "e", 1), f"{sweep}/_")
    assert [(run.dest[-1], run.best) for run in ckptsync.runs(sweep)] == [
        *zip("bcda_", (1.2, 1.5, 1.7, 1.9, None), strict=True)
    ]
    assert names(ckptsync.runs(sweep, metric="eval_accuracy", mode="max")) == "adcb_"
    assert "eval_loss" in cli("runs", sweep).stdout.splitlines()[0]


def test_the_best_is_chosen_across_runs_and_a_damaged_one_is_passed_over(sweep, hub, tmp_path):
    assert "--metric" in cli("pull", sweep, tmp_path / "x", "--best", code=2).stderr
    assert pulled(sweep, best=True, metric="eval_loss") == contents(tmp_path / "b/checkpoint-1")
    for checkpoint in ckptsync.list_checkpoints(f"{sweep}/b"):
        places.damage(hub, sweep, f"{checkpoint.path}/model.safetensors")
    result = cli_json("export", f"{sweep}/{{name}}", tmp_path / "model", "--best", "--metric", "eval_loss")
    assert (
        contents(tmp_path / "model")["model.safetensors"] == contents(tmp_path / "c/checkpoint-2")["model.safetensors"]
    )
    assert f"{sweep}/c has the best eval_loss, 1.5" in str(result["notes"])


def test_the_losers_go_after_the_plan_and_any_doubt_keeps_a_run(sweep, tmp_path):
    push(save(tmp_path / "e", 1), f"{sweep}/_")
    ckptsync.mark(f"{sweep}/a", "checkpoint-1", "keep")
    command = ("delete", sweep, "--except-best", 2, "--metric", "eval_loss")
    assert [run["dest"][-1] for run in cli_json(*command, code=2)["runs"] if not run["keep"]] == ["d"]
    assert "To be deleted: 1 run" in cli(*command, "--dry-run").stdout and names(ckptsync.runs(sweep)) == "bcda_"
    assert "Deleted 1 run" in cli(*command, "--yes").stdout and names(ckptsync.runs(sweep)) == "bca_"
    cli("delete", f"{sweep}/b", "--except-best", 1, "--yes", code=2)
    cli("delete", sweep, "--except-best", 1, "--metric", "eval_los", "--yes", code=2)


def test_no_run_goes_for_a_winner_that_cannot_be_restored(sweep):
    places.purge(sweep, f"{ckptsync.list_checkpoints(f'{sweep}/b')[1].path}/model.safetensors")
    with pytest.raises(ckptsync.BadCheckpoint, match="cannot be restored"):
        ckptsync.delete_except_best(sweep, 1, metric="eval_loss")
    assert len(ckptsync.runs(sweep)) == 4
