"""`adopt`: checkpoints that another tool has stored become ours where they lie."""

import itertools
import json
import shutil

import places
import pytest
import support
import torch
from huggingface_hub import HfApi, constants
from safetensors.torch import save_file
from support import cli, cli_json, contents, listed, pulled, push, steps, tensors

import ckptsync

_seeds = itertools.count(7_000)


def save(out, step, **options):
    """The Hub's own client remembers what it has sent, also to the Hubs of earlier tests."""
    return support.save(out, step, seed=(seed := next(_seeds)), epoch=step + seed / 1e9, **options)


def upload(dest, folder, below=""):
    if places.kind_of(dest) == "repo":
        HfApi().create_repo(dest, exist_ok=True)
        HfApi().upload_folder(folder_path=folder, repo_id=dest, path_in_repo=below)
        return
    if places.kind_of(dest) == "bucket":
        HfApi().create_bucket("me/store", exist_ok=True)
    for name, data in contents(folder).items():
        places.write(dest, places.prefix_of(dest) + f"{below}/{name}".lstrip("/"), data)


@pytest.mark.anywhere
@pytest.mark.parametrize("below", ["", "outputs/first"])
def test_they_are_listed_where_they_lie_and_then_resumed_and_pruned(dest, hub, out, tmp_path, below):
    for step in (5, 10, 15):
        save(out, step, size=400_000, nan=step == 15)
    (out / "notes.txt").write_text(f"mine, {next(_seeds)}")
    upload(dest, out, below)
    assert "ckptsync adopt" in cli("resume", dest, tmp_path / "new", code=4).stderr
    assert len(cli_json("adopt", dest, code=2)["found"]) == 3 and steps(dest) == []
    before = places.billed(hub, dest)
    assert "Adopted 3 checkpoints" in cli("adopt", dest, "--yes", "--keep", 1, "--squash").stdout
    assert (
        listed(dest) == [(15, "rejected"), (10, "intact"), (5, "intact")] and places.billed(hub, dest) < before + 50_000
    )
    assert ckptsync.list_checkpoints(dest)[1].path == places.prefix_of(dest) + f"{below}/checkpoint-10".lstrip("/")
    assert ckptsync.adopt(dest).found == []

    resumed = ckptsync.resume(dest, tmp_path / "new", in_place=True)
    assert contents(resumed) == contents(out / "checkpoint-10")
    assert push(save(tmp_path / "new" / below, 20, size=400_000).parent, dest).sent == ["checkpoint-20"]
    assert steps(dest) == [20] and places.billed(hub, dest) < before / 2.5
    assert f"{below}/notes.txt".lstrip("/") in places.sizes(dest)


def test_a_push_of_the_same_folder_adds_no_second_copies(hub, out):
    for step in (1, 2):
        save(out, step)
    upload("me/run", out)
    save(out, 3)
    ckptsync.adopt("me/run")
    pushed = push(out, "me/run", keep=2)
    assert (pushed.sent, pushed.removed, steps("me/run")) == (["checkpoint-3"], ["checkpoint-1"], [3, 2])


def test_second_copies_that_a_push_has_added_are_pruned(hub, out):
    upload("me/run", save(out, 1).parent)
    push(out, "me/run")
    ckptsync.adopt("me/run")
    ckptsync.prune("me/run")
    assert (steps("me/run"), pulled("me/run")) == ([1], contents(out / "checkpoint-1"))


def test_loose_files_and_a_checkpoint_at_the_top_take_nothing_else_with_them(hub, out, tmp_path):
    for step in (100, 200):
        torch.save({"model": {"w": torch.randn(99, 99)}, "step": step}, out / f"ckpt_step{step}.pt")
    (out / "train.py").write_text("mine")
    upload("me/loose", out)
    ckptsync.adopt("me/loose", keep=1, device="none")
    ckptsync.prune("me/loose")
    assert [path for path in places.sizes("me/loose") if path[0] != "." and path != "README.md"] == [
        "ckpt_step200.pt",
        "train.py",
    ]
    ckptsync.copy("me/loose", tmp_path / "mirror")
    assert [*pulled(tmp_path / "mirror")] == ["ckpt_step200.pt"]

    upload("me/top", folder := save(tmp_path, 7))
    HfApi().upload_file(path_or_fileobj=b"mine", path_in_repo="README.md", repo_id="me/top")
    assert [c.step for c in ckptsync.adopt("me/top").checkpoints] == [7] and pulled("me/top") == contents(folder)
    ckptsync.delete("me/top")
    assert [path for path in places.sizes("me/top") if path[0] != "."] == ["README.md"]


def test_what_is_torn_or_no_model_is_named_and_stays_someone_elses(hub, out):
    for step in (1, 2):
        save(out, step)
    (torn := out / "checkpoint-2/model.safetensors").write_bytes(torn.read_bytes()[:9000])
    upload("me/run", out)
    assert "checkpoint-2 is not adopted" in str(ckptsync.adopt("me/run").notes) and steps("me/run") == [1]
    ckptsync.delete("me/run")
    assert "checkpoint-2/model.safetensors" in places.sizes("me/run")
    cli("adopt", "me/none", "--yes", code=3)


def test_a_run_below_is_not_adopted(hub, out):
    push(save(out, 1), "hf://me/run/below")
    tensors(out.with_name("theirs") / "step-9/model.safetensors", next(_seeds))
    upload("me/run", out.with_name("theirs"))
    assert [one.path for one in ckptsync.adopt("me/run", dry_run=True).found] == ["step-9/model.safetensors"]


@pytest.mark.parametrize("strategy", ["checkpoint", "all_checkpoints"])
def test_trainers_own_pushes_resume_and_its_published_model_stays(
    hub, out, tmp_path, warm_forward, monkeypatch, strategy
):
    from e2e.test_main_job import same, train

    pushing = {"push_to_hub": True, "hub_model_id": "me/run", "hub_strategy": strategy, "hub_always_push": True}
    monkeypatch.setattr(constants, "HF_HUB_DISABLE_XET", True)
    uninterrupted = train(out, max_steps=8, save_steps=8 if strategy == "checkpoint" else 4, **pushing)
    shutil.rmtree(out)
    adopted = ckptsync.adopt("me/run")
    assert adopted.checkpoints[0].name == "checkpoint-8" and "at the top is left alone" in adopted.notes[0]
    assert {checkpoint.status for checkpoint in adopted.checkpoints} == {"verified"}
    resumed = ckptsync.resume("me/run", out, in_place=True, step=adopted.checkpoints[-1].step)
    assert strategy == "checkpoint" or same(train(out, resumed, max_steps=8, save_steps=4), uninterrupted)
    ckptsync.delete("me/run")
    assert "model.safetensors" in places.sizes("me/run")


def network(folder, **config):
    folder.mkdir(parents=True)
    save_file({"layer.weight": torch.randn(32, 32)}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(config))


@pytest.mark.parametrize("name", ["final", "best", "old2", "step-7"])
def test_the_name_of_dest_does_not_make_one_line_of_several_models(hub, tmp_path, name):
    for stage in ("base", "sft", "dpo"):
        network(tmp_path / name / stage)
    shutil.copytree(tmp_path / name / "dpo", tmp_path / name / "release")
    before = contents(tmp_path / name)
    adopted = ckptsync.adopt(tmp_path / name, keep=1, device="none")
    assert sorted(checkpoint.name for checkpoint in adopted.checkpoints) == ["base", "dpo", "release", "sft"]
    ckptsync.prune(tmp_path / name)
    assert before.items() <= contents(tmp_path / name).items()


def test_data_and_the_parts_of_a_published_model_are_not_adopted(hub, tmp_path):
    network(theirs := tmp_path / "theirs")
    for part in ("onnx", "2_Dense", "3_Dense"):
        network(theirs / part)
    for folder in ("latents", "activations"):
        (theirs / folder).mkdir()
    for number in (1, 2, 3):
        save_file({"latents": torch.randn(99, 32)}, theirs / f"latents/0000{number}.safetensors")
        torch.save({"resid": torch.randn(99, 32), "mlp": torch.randn(99, 8)}, theirs / f"activations/step_{number}.pt")
    before = contents(theirs)
    save(theirs, 5)
    adopted = ckptsync.adopt(theirs, keep=1, device="none")
    assert [checkpoint.name for checkpoint in adopted.checkpoints] == ["checkpoint-5"]
    assert "activations/step_1.pt is not adopted" in str(adopted.notes)
    ckptsync.delete(theirs)
    assert contents(theirs) == before
    named = ckptsync.adopt(theirs, checkpoints="activations/step_{step}.pt", device="none")
    assert [checkpoint.step for checkpoint in named.checkpoints] == [3, 2, 1]
