"""Five published training runs, replayed with small models through the daemon and the configs in examples/runs."""

import hashlib
import importlib.metadata
import json
import os
import platform
import re
import runpy
import shutil
import signal
import socket
import subprocess
import sys
import sysconfig
import venv
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi, hf_hub_download, snapshot_download
from safetensors.torch import save_file
from support import CKPTSYNC, ROOT, cli, cli_json, contents, listed, lose_local_state, pulled, push, save, until
from torch import nn

import ckptsync

EXAMPLES, REPLAYS = ROOT / "examples/runs", ROOT / "tests/replays"


@pytest.fixture
def adopt(tmp_path, warm_forward):
    def copy(example):
        """Copies an example as a user would, and returns its config file."""
        return shutil.copytree(EXAMPLES / example, tmp_path / "project") / "ckptsync.toml"

    return copy


def stand_in(example, name, seed):
    torch.manual_seed(seed)
    return runpy.run_path(str(EXAMPLES / example / "loader.py"))[name]()


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git(folder, *arguments):
    command = ["git", "-C", folder, "-c", "user.name=t", "-c", "user.email=t@example.invalid", *arguments]
    return subprocess.run(command, capture_output=True, text=True, check=True).stdout.strip()


def commit_all(folder):
    git(folder, "init")
    git(folder, "add", ".")
    git(folder, "commit", "--no-gpg-sign", "--no-verify", "--allow-empty", "-m", folder.name)
    return git(folder, "rev-parse", "HEAD")


def verdict_of(receipt, step):
    return next(checkpoint["verdict"] for checkpoint in receipt["checkpoints"] if checkpoint["step"] == step)


# 1. A trajectory on a SLURM cluster


def trainers_python(folder):
    """The bin/ of an environment that is layered over the daemon's, and has another accelerate."""
    venv.create(folder, symlinks=True)
    packages = next(folder.glob("lib/*/site-packages"))
    (packages / "base.pth").write_text(sysconfig.get_path("purelib"))
    (packages / "accelerate-0.0.1.dist-info").mkdir()
    (packages / "accelerate-0.0.1.dist-info/METADATA").write_text("Name: accelerate\nVersion: 0.0.1\n")
    return folder / "bin"


def all_text_in(repo):
    """Every commit's message, and every name and text file that any commit on any branch has held."""
    api, texts = HfApi(), set()
    for branch in api.list_repo_refs(repo).branches:
        for commit in api.list_repo_commits(repo, revision=branch.name):
            texts |= {commit.title, commit.message}
            for name in api.list_repo_files(repo, revision=commit.commit_id):
                texts.add(name)
                if not name.endswith(".bin"):
                    texts.add(Path(hf_hub_download(repo, name, revision=commit.commit_id)).read_text())
    return "\n".join(texts)


@pytest.mark.filterwarnings("ignore:torch.distributed is")
def test_a_trajectory_on_slurm_from_cold_start_to_receipt(hub, adopt, tmp_path):
    import torch.distributed.checkpoint as dcp

    project = adopt("slurm-trajectory").parent
    shutil.copytree(REPLAYS / "trajectory", project, dirs_exist_ok=True)
    code_commit = commit_all(project)
    config = runpy.run_path(str(project / "configuration_lm.py"))["Config"]()
    model = runpy.run_path(str(project / "modeling_lm.py"))["LanguageModel"](config)
    dcp.save({"model": model.state_dict()}, checkpoint_id=tmp_path / "step-0", no_dist=True)
    base, start = push(tmp_path / "step-0", "me/base").checkpoints[0], contents(tmp_path / "step-0")
    assert start.keys() == {".metadata", "__0_0.distcp"}

    private = {
        "SLURM_CLUSTER_NAME": "login7.example.invalid",
        "SLURMD_NODENAME": "gpu-node-0417",
        "SLURM_JOB_NODELIST": "gpu-node-[0417-0418]",
        "WANDB_API_KEY": "made-up-key",
    }
    path = os.pathsep.join([str(trainers_python(tmp_path / "env")), str(Path(CKPTSYNC).parent), os.environ["PATH"]])
    for job, steps in {"4101": "1000 3500", "4188": "50000"}.items():
        env = os.environ | private | {"PATH": path, "SLURM_JOB_ID": job, "SAVE_AT": steps}
        subprocess.run(["bash", "job.sh"], cwd=project, env=env, check=True)
        lose_local_state()

    assert contents(project / "start") == start
    receipt, out = json.loads(cli("receipt", "me/trajectory").stdout), project / "out"
    assert receipt["steps"] == [1000, 3500, 50000]
    assert receipt["revision"] == HfApi().repo_info("me/trajectory").sha
    assert receipt["verified"]["revision"] == HfApi().repo_info("me/trajectory", revision="verified").sha
    assert receipt["verified"]["name"] == receipt["final"]["name"] == "step_00050000"
    held = Path(snapshot_download("me/trajectory", revision=receipt["revision"]))
    for checkpoint in receipt["checkpoints"]:
        files = contents(out / checkpoint["name"])
        assert (checkpoint["status"], checkpoint["tensors"], len(files)) == ("verified", 3, 5)
        assert contents(held / checkpoint["path"]) == files
        assert checkpoint["payloads"].keys() == files.keys()
        for name, payload in checkpoint["payloads"].items():
            assert (payload["bytes"], payload["sha256"]) == (len(files[name]), sha256(files[name]))
            if name == "pytorch_model.bin":
                assert payload["xet_hash"]
            else:
                assert payload["git_blob"] == git(out, "hash-object", f"{checkpoint['name']}/{name}")
    final = contents(out / "step_00050000")
    assert receipt["final"]["weights"] == {"pytorch_model.bin": sha256(final["pytorch_model.bin"])}
    assert receipt["final"]["trainer_says"] == {"manifest.json": {"run_id": "trajectory-01", "slurm_job_id": "4188"}}
    assert {name: file["sha256"] for name, file in receipt["attached"].items()} == {
        name: sha256((out / name).read_bytes()) for name in ("metrics.jsonl", "launch/4101.json", "launch/4188.json")
    }
    assert receipt["labels"] == {"run_id": "trajectory-01", "cluster": "north"}
    assert receipt["started_from"] == {
        "dest": "hf://me/base",
        "name": "step-0",
        "step": 0,
        "digest": base.digest,
        "files": 2,
        "bytes": sum(map(len, start.values())),
    }
    segments = [(s["provenance"]["slurm_job_id"], s["first_step"], s["last_step"]) for s in receipt["segments"]]
    assert segments == [("4101", 1000, 3500), ("4188", 50000, 50000)]
    for segment in receipt["segments"]:
        assert segment["provenance"].items() >= {
            ("git_commit", code_commit),
            ("git_dirty", "false"),
            ("python", platform.python_version()),
            ("torch", importlib.metadata.version("torch")),
            ("accelerate", "0.0.1"),
        }

    assert not HfApi().repo_info("me/trajectory").private
    published = all_text_in("me/trajectory")
    assert code_commit in published
    for secret in (*private, *private.values(), socket.gethostname(), str(tmp_path), sys.prefix, hub.token):
        assert not re.search(rf"(?<!\w){re.escape(secret)}(?!\w)", published), secret

    assert pulled("me/trajectory", step=3500) == contents(out / "step_00003500")
    report = cli_json("pull", "me/base", tmp_path / "again", "--step", 0)
    assert (report["expected_files"], report["found_files"]) == (2, 2)
    assert report["expected_bytes"] == report["found_bytes"] == base.bytes
    # With every download of a payload refused, a local folder can still be checked.
    hub.faults({"match": "GET /blob/|/resolve/[^/]+/step-0/", "do": 418, "times": -1})
    assert cli_json("verify", "me/base", "step-0", "--local", project / "start")["notes"] == []
    (project / "start/__0_0.distcp").write_bytes(start["__0_0.distcp"][::-1])
    (project / "start/.metadata").unlink()
    report = cli_json("verify", "me/base", "step-0", "--local", project / "start", code=4)
    assert (report["expected_files"], report["found_files"]) == (2, 1)
    assert report["notes"] == [".metadata is missing", "__0_0.distcp differs"]


def wrap(out, *command, **options):
    """The provenance that is recorded for a trainer whose one act is to move a finished save into `out`."""
    step = len(list(out.iterdir())) + 1
    save(out.parent / "staged", step)
    arguments = ("watch", out, "me/run", "--", *command, out.parent / f"staged/checkpoint-{step}", out)
    cli(*arguments, **options)
    return ckptsync.receipt("me/run")["segments"][-1]["provenance"]


def test_provenance_is_only_what_is_known_of_the_trainer(hub, out, tmp_path):
    code, elsewhere = tmp_path / "code", tmp_path / "elsewhere"
    for folder in (code, elsewhere):
        folder.mkdir()
        (folder / "train.sh").write_text('cp -r "$1" "$2"')
    code_commit = commit_all(code)
    commit_all(elsewhere)
    for name in ("train.sh", "untracked.sh"):
        (code / name).write_text('cp -R "$1" "$2"')

    # A shell script may start any Python, so the daemon's own versions are no answer.
    slurm = {"SLURM_JOB_ID": "9", "SLURM_CLUSTER_NAME": "north"}
    assert wrap(out, "sh", code / "train.sh", cwd=elsewhere, env=slurm) == {
        "slurm_job_id": "9",
        "cluster": "north",
        "git_commit": code_commit,
        "git_dirty": "true",
    }
    assert "git_commit" not in wrap(out, "sh", code / "untracked.sh", cwd=elsewhere)


def test_where_a_run_started_is_not_guessed(hub, out, tmp_path, monkeypatch):
    def started_from(dest, step, **settings):
        push(save(out, step), dest, **settings)
        return (ckptsync.receipt(dest)["started_from"] or {}).get("step")

    for step in (1, 2):
        push(save(tmp_path / "base", step), "me/base")
    monkeypatch.setenv("SLURM_JOB_ID", "9")
    assert started_from("me/scratch", 10) is None
    ckptsync.pull("me/base", tmp_path / "student", step=1)
    assert started_from("me/scratch", 20) is None
    assert started_from("me/one-pull", 10) == 1
    ckptsync.pull("me/base", tmp_path / "teacher", step=2)
    assert started_from("me/two-pulls", 10) is None
    assert started_from("me/two-pulls", 20, started_from=tmp_path / "student") == 1
    lost = cli("push", out / "checkpoint-10", "me/lost", "--started-from", tmp_path / "never-pulled")
    assert "the receipt will not say where the run started" in lost.stderr


# 2. Keep two, private, squashed


def train(out, last, *crash):
    return subprocess.run([sys.executable, REPLAYS / "keep_two.py", out, str(last), *crash]).returncode


def test_keep_two_through_a_crash_in_the_middle_of_a_save(hub, adopt, watch, tmp_path):
    config = adopt("keep-two")
    out = config.parent / "out"
    daemon = watch("--config", config, "--settle", 0)
    assert train(out, 1754) == 0
    for name in ("step_000877", "step_001754"):
        daemon.wait_for("verified", checkpoint=name)

    assert train(out, 2631, "crash") == -signal.SIGKILL
    daemon.wait_for("held back", checkpoint="step_002631")
    assert listed("me/lm") == [(1754, "verified"), (877, "verified")]
    assert not daemon.seen("sending", checkpoint="step_002631")

    assert train(out, 2631) == 0
    daemon.wait_for("verified", checkpoint="step_002631")
    assert daemon.stop() == 0
    assert listed("me/lm") == [(2631, "verified"), (1754, "verified")]
    assert HfApi().repo_info("me/lm").private
    assert len(HfApi().list_repo_commits("me/lm")) == 1
    kept = sum(checkpoint.bytes for checkpoint in ckptsync.list_checkpoints("me/lm"))
    assert hub.stats()["stored"] == pytest.approx(kept, rel=0.05)

    shutil.rmtree(out)
    lose_local_state()
    name = cli_json("pull", "me/lm", out / "restored", "--resumable")["checkpoint"]["name"]
    (out / "restored").rename(out / name)
    assert train(out, 3508) == train(tmp_path / "uninterrupted", 3508) == 0
    assert contents(out) == contents(tmp_path / "uninterrupted")


# 3. One folder, overwritten, with a health guard


def replace_weights(folder, step, names=("model", "ema", "optim")):
    folder.mkdir(parents=True, exist_ok=True)
    for offset, name in enumerate(names):
        state = stand_in("one-folder", "Denoiser", step + offset).state_dict()
        state = {f"{key}.exp_avg": value for key, value in state.items()} if name == "optim" else state
        save_file(state, folder / f"{name}.safetensors.tmp")
        (folder / f"{name}.safetensors.tmp").replace(folder / f"{name}.safetensors")


def replace_state(folder, step, loss, status):
    state = {
        "step": step,
        "transaction": {"status": status},
        "run_history": [{"job": "71", "from_step": 0}, {"job": "72", "from_step": 120_000}],
        "guard_state": {"stability_controller": {"last_metrics": {"loss": loss}}},
    }
    (folder / "state.json.tmp").write_text(json.dumps(state))
    (folder / "state.json.tmp").replace(folder / "state.json")


def test_one_overwritten_folder_with_a_guard_and_its_history(hub, adopt, watch, tmp_path):
    config = adopt("one-folder")
    latest, saves = config.parent / "out/latest", {}
    commit_all(config.parent)
    daemon = watch("--config", config, "--settle", 0, env={"SLURM_JOB_ID": "the-daemons-own"}, cwd=config.parent)

    def commit(step, loss):
        replace_weights(latest, step)
        replace_state(latest, step, loss, "committed")
        saves[step] = contents(latest)
        until(lambda: len(daemon.seen("verified") + daemon.seen("rejected")) == len(saves))

    def held_back(since, words):
        until(lambda: any(e["event"] == "held back" and words in e["reason"] for e in daemon.events[since:]))

    commit(190_000, 0.52)
    first = ckptsync.receipt("me/dit")
    commit(200_000, 0.50)

    since = len(daemon.events)
    replace_weights(latest, 210_000, ["model"])
    held_back(since, "state.json is older than model.safetensors")
    replace_weights(latest, 210_000, ["ema", "optim"])
    replace_state(latest, 210_000, 0.49, "open")
    held_back(since, "transaction.status in state.json is 'open'")

    commit(220_000, 0.48)
    commit(230_000, 0.50)
    good = [(230_000, "verified"), (220_000, "verified"), (200_000, "verified")]
    assert listed("me/dit") == good
    commit(240_000, 0.51)
    assert daemon.stop() == 0
    assert listed("me/dit") == [(240_000, "rejected"), *good]
    assert len(daemon.seen("published")) == len(saves)

    receipt = ckptsync.receipt("me/dit")
    diverged = verdict_of(receipt, 240_000)
    assert diverged["scan"]["outcome"] == diverged["forward"]["outcome"] == "passed"
    assert "0.51 is over 1.05 times worse" in diverged["reason"]
    # This daemon did not start the trainer, so its own job and commit say nothing about the run.
    assert receipt["segments"] == [] and "the-daemons-own" not in json.dumps(receipt)
    assert [job["job"] for job in receipt["final"]["trainer_says"]["state.json"]["run_history"]] == ["71", "72"]

    assert pulled("me/dit") == saves[230_000]
    assert pulled("me/dit", step=200_000) == saves[200_000]
    assert contents(snapshot_download("me/dit", revision="verified")).items() >= saves[230_000].items()
    removed = first["checkpoints"][0]["path"]
    assert not any(name.startswith(f"{removed}/") for name in HfApi().list_repo_files("me/dit"))
    assert first["revision"] in [commit.commit_id for commit in HfApi().list_repo_commits("me/dit")]
    assert contents(Path(snapshot_download("me/dit", revision=first["revision"]), removed)) == saves[190_000]


# 4. A converted model with a parity check


DEPTH = 136
"""With the embedding and the head, this makes 275 tensors. The converter loses any block beyond it."""


class Native(nn.Module):
    def __init__(self, depth=DEPTH):
        super().__init__()
        self.wte, self.out = nn.Embedding(128, 16), nn.Linear(16, 128)
        self.blocks = nn.ModuleList(nn.Linear(16, 16) for _ in range(depth))

    def forward(self, tokens):
        hidden = self.wte(tokens)
        for block in self.blocks:
            hidden = hidden + block(hidden).tanh()
        return self.out(hidden)


def convert(native, export, *, transposed=None):
    """Returns the reference's input and output. A tensor that is `transposed` still has a shape that loads."""
    renames = {"wte": "embed_tokens", "blocks": "layers", "out": "lm_head"}
    weights = {
        re.sub(r"^\w+", lambda match: renames[match[0]], name): tensor.T.contiguous() if name == transposed else tensor
        for name, tensor in native.state_dict().items()
        if not name.startswith(f"blocks.{DEPTH}.")
    }
    export.mkdir(parents=True)
    save_file(weights, export / "model.safetensors", {"format": "pt"})
    shutil.copy(REPLAYS / "converted/modeling_deep.py", export)
    auto_map = {"AutoConfig": "modeling_deep.DeepConfig", "AutoModelForCausalLM": "modeling_deep.DeepForCausalLM"}
    config = {"model_type": "deep", "architectures": ["DeepForCausalLM"], "auto_map": auto_map, "dtype": "bfloat16"}
    (export / "config.json").write_text(json.dumps(config | {"vocab_size": 128, "hidden_size": 16, "depth": DEPTH}))

    tokens = torch.randint(128, (1, 64), generator=torch.Generator().manual_seed(7))
    with torch.no_grad():
        logits = native.eval()(tokens)
    ckptsync.save_reference(export, tokens, logits, rtol=1e-4, atol=1e-5, seed=7, tensors=len(native.state_dict()))
    return tokens, logits


def test_a_converted_model_must_match_the_native_one(hub, adopt, watch, tmp_path):
    from transformers import AutoModelForCausalLM

    config = adopt("converted")
    export = config.parent / "export"
    torch.manual_seed(0)
    daemon = watch("--config", config, "--settle", 0)
    tokens, logits = convert(Native().bfloat16(), export / "step75080")
    daemon.wait_for("verified", checkpoint="step75080")
    convert(Native().bfloat16(), export / "step76000", transposed="blocks.70.weight")
    daemon.wait_for("rejected", checkpoint="step76000")
    convert(Native(depth=DEPTH + 1).bfloat16(), export / "step77000")
    assert (
        "275 tensors where its reference expects 277" in daemon.wait_for("rejected", checkpoint="step77000")["reason"]
    )
    assert daemon.stop() == 0
    cli("push", "--config", config, "--settle", 0, code=4)

    receipt = ckptsync.receipt("me/converted")
    accepted = verdict_of(receipt, 75080)
    assert accepted["scan"]["weights"] == accepted["forward"]["tensors"] == 275
    assert (accepted["forward"]["model"], accepted["forward"]["seed"]) == ("DeepForCausalLM", 7)
    assert list(accepted["forward"]["inputs"].values()) == [[1, 64]]
    (parity,) = accepted["forward"]["parity"]
    assert parity["shape"] == parity["reference_shape"] == [1, 64, 128]
    assert parity["dtype"] == parity["reference_dtype"] == "bfloat16"
    assert (parity["rtol"], parity["atol"]) == (1e-4, 1e-5)
    assert (parity["max_abs_diff"], parity["mean_abs_diff"], parity["unequal"]) == (0, 0, 0)
    (parity,) = verdict_of(receipt, 76000)["forward"]["parity"]
    assert parity["max_abs_diff"] > parity["mean_abs_diff"] > 1e-4 and parity["unequal"] > 0

    assert pulled("me/converted") == contents(export / "step75080")
    model = AutoModelForCausalLM.from_pretrained("me/converted", revision="verified", trust_remote_code=True)
    assert torch.equal(model(tokens).logits, logits)


# 5. A fine-tune in a Storage Bucket


def test_a_fine_tune_in_a_bucket_is_ranked_by_its_log(hub, adopt, watch, tmp_path):
    config, dest = adopt("bucket-finetune"), "hf://buckets/me/finetunes/e1"
    (run := config.parent / "runs/e1").mkdir(parents=True)
    daemon, saves = watch("--config", config, "--settle", 1), {}
    # The best accuracy is neither the newest nor the one with the best loss.
    for step, ce, acc in [(250, 0.359, 0.876), (500, 0.371, 0.902), (750, 0.340, 0.889)]:
        weights = stand_in("bucket-finetune", "Tagger", step).state_dict()
        with (run / "train.log").open("a", buffering=1) as log:
            print("UserWarning: {'pad_token'} is not set", file=log)
            print(json.dumps({"step": step, "loss": 51 / step}), file=log)
            print(json.dumps({"event": "dev", "step": step, "K1": {"ce": ce, "acc": acc}}), file=log)
            save_file(weights, run / "model.safetensors")
            print(json.dumps({"event": "saved", "path": "runs/e1/model.safetensors"}), file=log)
        saves[step] = {"model.safetensors": (run / "model.safetensors").read_bytes()}
        until(lambda: len(daemon.seen("verified")) == len(saves))
    assert daemon.stop() == 0

    kept = [(c.step, c.status, c.metrics["K1.acc"]) for c in ckptsync.list_checkpoints(dest)]
    assert kept == [(750, "verified", 0.889), (500, "verified", 0.902)]
    stored = [file.path for file in HfApi().list_bucket_tree("me/finetunes", recursive=True)]
    assert sum(path.endswith("model.safetensors") for path in stored) == 2
    HfApi().download_bucket_files("me/finetunes", [("e1/train.log", tmp_path / "train.log")])
    log = (run / "train.log").read_bytes()
    assert (tmp_path / "train.log").read_bytes() == log
    assert ckptsync.receipt(dest)["attached"]["train.log"]["sha256"] == sha256(log)

    lose_local_state()
    cli("pull", dest, tmp_path / "best", "--best")
    assert contents(tmp_path / "best") == saves[500]
    assert pulled(dest) == saves[750]
