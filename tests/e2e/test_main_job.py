"""The whole job with a real Trainer and real forward passes."""

import os
import subprocess
import sys
import threading
import uuid

import pytest
import torch
from huggingface_hub import HfApi
from support import ROOT, cli, cli_json, contents, listed, pulled, push, push_bad
from transformers import AutoModelForCausalLM, GPT2Config, GPT2LMHeadModel, Trainer, TrainingArguments, set_seed

import ckptsync


def model(seed=0):
    set_seed(seed)
    return GPT2LMHeadModel(GPT2Config(vocab_size=64, n_positions=16, n_embd=64, n_layer=2, n_head=2))


def train(out, resume=None, **arguments):
    data = [{"input_ids": row, "labels": row} for row in torch.arange(16) + torch.arange(48)[:, None]]
    arguments = TrainingArguments(out, use_cpu=True, report_to=[], disable_tqdm=True, **arguments)
    trainer = Trainer(model(), arguments, train_dataset=data)
    trainer.train(resume_from_checkpoint=resume)
    return trainer.model.state_dict()


def same(a, b):
    return a.keys() == b.keys() and all(torch.equal(a[key], b[key]) for key in a)


def saved(folder, seed):
    model(seed).save_pretrained(folder)
    return folder


def test_trainer_resumes_from_a_pull_to_the_same_weights(hub, out, tmp_path, warm_forward):
    assert ckptsync.resume("me/run", out) is None
    uninterrupted = train(out, max_steps=8, save_steps=4)
    push(out / "checkpoint-4", "me/run")
    verdict = ckptsync.receipt("me/run")["checkpoints"][0]["verdict"]
    assert (verdict["status"], verdict["forward"]["device"], verdict["read_back"]["method"]) == (
        "verified",
        "cpu",
        "full",
    )
    fresh = tmp_path / "another node"
    assert same(train(fresh, ckptsync.resume("me/run", fresh), max_steps=8, save_steps=4), uninterrupted)


def test_a_trainer_that_saves_faster_than_the_link_lands_its_last_checkpoint(hub, out, watch, warm_forward):
    hub.set(rate=1_000_000)
    daemon = watch(out, "me/run", "--keep", 1, "--grace", 60, "--settle", 0.1)
    daemon.wait_for("watching")
    seen, done = set(), threading.Event()

    def look():
        while not done.wait(0.3):
            seen.update(c.files for c in ckptsync.list_checkpoints("me/run"))

    (looker := threading.Thread(target=look, daemon=True)).start()
    final = train(out, max_steps=30, save_steps=1, save_total_limit=1)
    assert daemon.stop() == 0
    done.set()
    looker.join()
    hub.set(rate=0)
    assert listed("me/run") == [(30, "verified")]
    assert seen == {len(contents(out / "checkpoint-30"))}
    assert pulled("me/run") == contents(out / "checkpoint-30")
    assert same(AutoModelForCausalLM.from_pretrained("me/run", revision="verified").state_dict(), final)


def test_the_verified_branch_follows_the_newest_verified_checkpoint(hub, out, passing):
    api = HfApi()
    weights = lambda: api.get_paths_info("me/run", "model.safetensors", revision="verified-a-b")[0].lfs.sha256  # noqa: E731
    stored = lambda name: api.get_paths_info("me/run", f"a/b/{name}/model.safetensors")[0].lfs.sha256  # noqa: E731
    (saved(out / "step-1", 1) / "README.md").write_text("---\nbase_model: /local\n---")
    push(out / "step-1", "hf://me/run/a/b", keep=2, **passing)
    hub.reset()
    push(saved(out / "step-2", 2), "hf://me/run/a/b", **passing)
    assert len(hub.stats()["commits"]) <= 4 and hub.stats()["bytes_up"] < 1.2 * len(
        contents(out / "step-2")["model.safetensors"]
    )
    assert weights() == stored("step-2")
    assert len(api.list_repo_commits("me/run", revision="verified-a-b")) == 1
    ckptsync.mark("hf://me/run/a/b", "step-2", "bad")
    assert weights() == stored("step-1")
    assert set(api.list_repo_files("me/run", revision="verified-a-b")) == {".gitattributes", *contents(out / "step-2")}
    api.upload_file(path_or_fileobj=b"mine", path_in_repo="note", repo_id="me/run", revision="verified-a-b")
    ckptsync.mark("hf://me/run/a/b", "step-2", "clear")
    assert weights() == stored("step-1")


@pytest.mark.parametrize("route", ["/branch/", "commit/verified", "super-squash/verified"])
def test_a_verified_branch_that_was_left_half_made_is_finished(hub, out, route, passing):
    hub.faults({"match": route, "do": 418})
    with pytest.raises(ckptsync.Error):
        push(saved(out / "step-1", 1), "me/run", **passing)
    ckptsync.prune("me/run")
    assert set(HfApi().list_repo_files("me/run", revision="verified")) == {".gitattributes", *contents(out / "step-1")}
    assert len(HfApi().list_repo_commits("me/run", revision="verified")) == 1


@pytest.mark.anywhere
def test_verify_raises_intact_to_verified_and_a_check_that_cannot_run_lowers_nothing(dest, out, passing):
    (saved(out / "step-1", 1) / "config.json").unlink()
    assert "--loader" in push(out, dest).checkpoints[0].reason
    assert "intact" in str(push_bad(out, dest, require="verified"))
    flags = "--loader", passing["loader"], "--check-python", passing["check_python"]
    assert cli_json("verify", dest, *flags)["verdict"]["forward"]["outcome"] == "passed"
    assert "step-1 is verified" in cli("verify", dest, "step-1").stdout
    assert listed(dest) == [(1, "verified")]


def test_a_push_with_a_new_loader_checks_the_newest_again_and_sends_nothing(hub, out, passing):
    (saved(out / "step-1", 1) / "config.json").unlink()
    push(out, "me/run")
    hub.reset()
    assert push(out, "me/run", require="verified", **passing).checkpoints[0].status == "verified"
    assert hub.stats()["first_xorb_at"] is None


def test_the_demo_runs_from_a_wheel_outside_the_checkout_and_ignores_the_users_hub(hub, tmp_path, warm_forward):
    run = lambda *command, **options: subprocess.run(command, check=True, capture_output=True, text=True, **options)  # noqa: E731
    run(sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path, cwd=ROOT)
    run(sys.executable, "-m", "zipfile", "-e", next(tmp_path.glob("*.whl")), tmp_path / "site")
    env = os.environ | {"PYTHONPATH": f"{tmp_path / 'site'}:{os.environ['PYTHONPATH']}", "HF_HUB_DISABLE_XET": "1"}
    del env["WARM_SCAN"]
    assert str(tmp_path) in run(sys.executable, "-c", "import ckptsync; print(ckptsync)", cwd=tmp_path, env=env).stdout
    shown = run(sys.executable, "-m", "ckptsync", "demo", cwd=tmp_path, env=env).stdout
    for words in (
        "verified checkpoint-30",
        "removed checkpoint-10",
        "rejected checkpoint-40",
        "suspect checkpoint-50: 16,384 values of tensor transformer.h.1.mlp.c_fc.weight have become zeros",
        "5.25 MB was freed",
        "Loaded",
        "so it starts again from checkpoint-20 (try 1 of 3)",
    ):
        assert words in shown
    assert hub.stats()["log"] == []


@pytest.mark.live
@pytest.mark.parametrize("where", ["CKPTSYNC_LIVE_REPO", "CKPTSYNC_LIVE_BUCKET"])
def test_the_main_job_on_the_live_hub(outside_env, out, tmp_path, where):
    if not (outside_env.get("CKPTSYNC_LIVE_TOKEN") and outside_env.get(where)):
        pytest.skip(f"CKPTSYNC_LIVE_TOKEN and {where} are not set")
    dest = f"hf://{'buckets/' * ('BUCKET' in where)}{outside_env[where]}/{uuid.uuid4().hex[:8]}"
    env = outside_env | {"HF_TOKEN": outside_env["CKPTSYNC_LIVE_TOKEN"], "XDG_STATE_HOME": str(tmp_path / "state")}
    env.pop("HF_HUB_DISABLE_XET", None)

    def live(*arguments):
        return subprocess.run(
            [sys.executable, "-m", "ckptsync", *arguments], env=env, check=True, stdout=subprocess.PIPE, text=True
        ).stdout

    train(out, max_steps=3, save_steps=1)
    for step in (1, 2, 3):
        live("push", out / f"checkpoint-{step}", dest, "--keep", "2", "--require", "verified")
    assert [line.split()[0] for line in live("list", dest).splitlines()[1:]] == ["checkpoint-3", "checkpoint-2"]
    live("pull", dest, tmp_path / "back")
    assert contents(tmp_path / "back") == contents(out / "checkpoint-3")
