"""`--keep-optimizer`: optimizer state goes on the same evidence as a checkpoint, and weights never do."""

import json
import shutil

import places
import pytest
import torch
from support import cli, cli_json, contents, listed, lose_local_state, pulled, push, push_bad, save, tensors, tuned
from writers import recorded

import ckptsync


def holders(dest):
    return [c.step for c in ckptsync.list_checkpoints(dest) if not c.slimmed]


def model_files(folder):
    return {name: data for name, data in contents(folder).items() if "optimizer" not in name}


@pytest.mark.anywhere
def test_ten_milestones_take_under_half_and_each_still_verifies_and_pulls(dest, hub, out):
    torch.manual_seed(0)
    model = torch.nn.Linear(400, 400)
    optimizer = torch.optim.AdamW(model.parameters())
    for step in range(1, 11):
        model(torch.randn(8, 400)).square().mean().backward()
        optimizer.step()
        (folder := out / f"checkpoint-{step}").mkdir()
        torch.save(model.state_dict(), folder / "pytorch_model.bin")
        torch.save(optimizer.state_dict(), folder / "optimizer.pt")
        (folder / "trainer_state.json").write_text(json.dumps({"global_step": step}))
        pushed = push(out, dest, keep_every=1, keep_optimizer=1, device="none")
    assert (pushed.slimmed, holders(dest), len(listed(dest))) == (["checkpoint-9"], [10], 10)
    assert places.billed(hub, dest) <= 0.42 * sum(map(len, contents(out).values()))
    assert pulled(dest, step=3) == model_files(out / "checkpoint-3")
    assert ckptsync.verify(dest, "checkpoint-3", device="none").checkpoint.status == "intact"
    assert [*ckptsync.receipt(dest)["checkpoints"][1]["slimmed_away"]] == ["optimizer.pt"]
    lose_local_state()
    assert push(shutil.copytree(out, out.with_name("copy")), dest, device="none").sent == []
    assert ckptsync.status(dest)[0]["safe"] and holders(dest) == [10]


def test_marks_fallbacks_and_other_lines_hold_theirs(hub, out, tmp_path):
    for step in (1, 2, 3):
        push(save(out, step), "me/run")
    push(save(tmp_path / "other", 7), "me/run")
    ckptsync.mark("me/run", "checkpoint-1", "keep")
    planned = cli_json("prune", "me/run", "--keep-optimizer", 1, "--dry-run")
    assert [row["step"] for row in planned["checkpoints"] if row["slim"]] == [2] and holders("me/run") == [7, 3, 2, 1]
    assert (ckptsync.prune("me/run", keep_optimizer=1).paths_removed, planned["paths_removed"]) == (1, 1)
    push(save(out, 4, nan_optimizer=True), "me/run")
    push_bad(save(out, 5, nan=True), "me/run")
    assert holders("me/run") == [5, 4, 3, 1, 7]
    assert contents(ckptsync.resume("me/run", tmp_path / "new")) == contents(out / "checkpoint-3")


def test_nothing_is_slimmed_for_a_checkpoint_that_cannot_be_restored(hub, out):
    for step in (1, 2):
        push(save(out, step), "me/run", keep="all")
    push(save(out, 3, optimizer=False), "me/run", health="off")
    places.purge("me/run", "checkpoint-2/optimizer.safetensors")
    ckptsync.prune("me/run", keep_optimizer=1)
    assert (holders("me/run"), pulled("me/run", step=1)) == ([3, 2, 1], contents(out / "checkpoint-1"))


@pytest.mark.parametrize("kind", ["with_optimizer.safetensors", "zero3", "zero2"])
def test_no_file_that_holds_weights_goes(hub, out, warm_forward, kind):
    for step in (1, 2):
        if kind.startswith("zero"):
            (shutil.copytree(recorded.FOLDER / kind, out / f"step-{step}", copy_function=shutil.copy) / "n").write_text(
                str(step)
            )
        else:
            tensors(out / f"step-{step}/{kind}", step)
            tensors(out / f"step-{step}/adam.safetensors", step + 9, name="state.0.exp_avg")
        push(out / f"step-{step}", "me/run", keep_optimizer=1, health="off", group_by="none")
    first = ckptsync.list_checkpoints("me/run")[-1]
    gone = contents(out / "step-1").keys() - pulled("me/run", name=first.digest).keys()
    assert {name.rpartition("_")[2] for name in gone} == {"zero3": set(), "zero2": {"states.pt"}}.get(
        kind, {"adam.safetensors"}
    )
    assert ckptsync.verify("me/run", first.digest).verdict["status"] == first.status


@pytest.mark.anywhere
def test_a_packed_one_is_slimmed_repaired_copied_and_exported(dest, out, tmp_path):
    for step in (1, 2, 3):
        push(tuned(out, step, optimizer=True), dest, pack=True, keep_optimizer=1)
    assert sum("optimizer" in path for path in places.sizes(dest)) == 1
    places.purge(dest, f"{ckptsync.list_checkpoints(dest)[1].path}/model.safetensors.pack")
    push(out, dest)
    assert (listed(dest), holders(dest)) == ([(3, "intact"), (2, "intact"), (1, "intact")], [3])
    ckptsync.copy(dest, mirror := tmp_path / "mirror")
    assert (holders(mirror), pulled(mirror, step=2)) == ([3], model_files(out / "checkpoint-2"))
    ckptsync.export(mirror, tmp_path / "model", step=2)
    assert contents(tmp_path / "model")["model.safetensors"] == model_files(out / "checkpoint-2")["model.safetensors"]


def test_the_trainers_copy_of_a_slimmed_one_is_deleted_when_asked(hub, out):
    for step in (1, 2, 3):
        save(out, step)
        said = cli("push", out, "me/run", "--keep-optimizer", 1, "--delete-local", "--settle", 0).stdout
    assert [path.name for path in out.iterdir()] == ["checkpoint-3"] and "and slimmed checkpoint-2" in said


def test_going_back_to_a_slimmed_one_resumes_from_its_weights_and_says_so(hub, out, tmp_path):
    for step in (1, 2, 3):
        save(out, step)
    push(out, "me/run", keep_every=1, keep_optimizer=1)
    ckptsync.mark("me/run", "checkpoint-2", "last-good")
    resumed = cli("resume", "me/run", tmp_path / "new")
    assert resumed.stdout.strip().endswith("checkpoint-2") and "from its weights alone" in resumed.stderr
    assert "from its weights alone" not in cli("resume", "me/run", out).stderr
    assert (out / "checkpoint-2/optimizer.safetensors").exists()
