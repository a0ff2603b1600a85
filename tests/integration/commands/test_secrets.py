"""No secret leaves: not in a file of any size, a label, a log, an alert or an export."""

import argparse
import gzip
import json
import pickle
import subprocess
import sys
import zipfile
from pathlib import Path

import h5py
import numpy as np
import pytest
import torch
import torch.distributed.checkpoint as dcp
from huggingface_hub import HfApi
from safetensors.torch import save_file
from support import cli, contents, pulled, push, push_bad, save, steps, until

import ckptsync
from ckptsync.source.secrets import secret_in

pytestmark = pytest.mark.filterwarnings("ignore")

TOKEN = "hf_" + "aB3" * 11 + "x"
HALF = torch.ones(2_500_000)


def around(settings):
    """Over 16 MB, with the settings between two large tensors."""
    return {"state_dict": {"w": HALF}, "hyper_parameters": settings, "optimizer_states": [{"exp_avg": HALF * 2}]}


def as_hdf5(path, settings):
    with h5py.File(path, "w") as file:
        file["a"], file.attrs["config"], file["b"] = HALF.numpy(), json.dumps(settings), HALF.numpy()


def as_zip(path, settings):
    with zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("data", json.dumps(settings))


WRITERS = {
    "last.ckpt": lambda path, settings: torch.save(around(settings), path),
    "legacy.pt": lambda path, settings: torch.save(around(settings), path, _use_new_zipfile_serialization=False),
    "training_args.bin": lambda path, settings: torch.save(argparse.Namespace(**settings), path),
    "state.pkl": lambda path, settings: path.write_bytes(pickle.dumps([HALF.numpy(), settings, np.ones(2_000_000)])),
    "model.safetensors": lambda path, settings: save_file({"w": HALF}, path, {"args": json.dumps(settings)}),
    "model.h5": as_hdf5,
    "agent.zip": as_zip,
    "args.txt": lambda path, settings: path.write_text(json.dumps(settings), "utf-16"),
    "args.json.gz": lambda path, settings: path.write_bytes(gzip.compress(json.dumps(settings).encode())),
    "args.npz": lambda path, settings: np.savez(path, settings=json.dumps(settings)),
    ".metadata": lambda path, settings: dcp.save({"w": HALF, "settings": settings}, checkpoint_id=path.parent),
}


@pytest.mark.parametrize("name", WRITERS)
@pytest.mark.parametrize(
    ("settings", "kind"),
    [
        ({"token": TOKEN}, "a Hub token"),
        ({"a": {"password": None}, "b": {"password": "hunter2"}}, "a password"),
        ({"pad_token": "<pad>", "hub_token": "<HUB_TOKEN>", "password": None}, None),
    ],
)
def test_each_format_is_searched_around_its_tensors(tmp_path, name, settings, kind):
    WRITERS[name](tmp_path / name, settings)
    assert {secret_in(path, path.name, {}) for path in tmp_path.iterdir()} - {None} == {kind} - {None}


def test_large_weights_with_our_own_token_are_refused_with_an_alert(hub, out, watch, webhook):
    url, received = webhook
    torch.save(around({"whatever": hub.token}), out / "epoch=1-step=5.ckpt")
    daemon = watch(out, "me/run", "--settle", 0, "--public", env={"CKPTSYNC_WEBHOOK": url})
    assert "holds a Hub token" in until(lambda: received)[0]["text"]
    daemon.stop()
    assert (steps("me/run"), hub.stats()["bytes_up"] < 10_000) == ([], True)
    assert hub.token not in "".join(daemon.lines)


def test_secrets_may_go_only_where_that_is_allowed_and_private(hub, out):
    (folder := save(out, 1)).joinpath("hparams.yaml").write_text("db: mysql://me:hunter2@db/runs\n")
    push(out, "me/private", allow_secrets=True)
    assert pulled("me/private") == contents(folder)
    HfApi().create_repo("me/open", private=False)
    for dest, settings in (("me/plain", {}), ("me/open", {"allow_secrets": True})):
        assert "hparams.yaml holds a URL with a password" in push(out, dest, **settings).notes[0]
        assert "hparams.yaml" not in pulled(dest)


def test_export_searches_again(hub, out):
    (save(out, 1) / "hparams.yaml").write_text("password: hunter2\n")
    push(out, "me/run", allow_secrets=True)
    exported = ckptsync.export("me/run", "me/model", public=True)
    assert exported.files == ["README.md", "model.safetensors"] and "hparams.yaml holds a password" in exported.notes[0]
    save_file({"layer.weight": torch.randn(10_000)}, (folder := save(out, 2)) / "model.safetensors", {"t": TOKEN})
    (folder / "trainer_state.json").touch()
    assert "--allow-secrets" in str(push_bad(folder, "me/run"))
    push(folder, "me/run", allow_secrets=True, health="off")
    with pytest.raises(ckptsync.UsageError, match="not public"):
        ckptsync.export("me/run", "me/second", public=True, allow_secrets=True)
    assert not HfApi().repo_exists("me/second")


def test_labels_and_logs_are_written_without_them(hub, out):
    labels = "--label", f"cmd=train.py --hub_token {TOKEN} --lr 1", "--label", "db_password=hunter2"
    log = cli("push", save(out, 1), "me/run", "--public", *labels).stderr
    expected = {"cmd": "train.py --hub_token <secret> --lr 1", "db_password": "<secret>"}
    assert ckptsync.receipt("me/run")["labels"] == expected
    assert "left a secret out" in log and TOKEN not in log


def test_a_name_makes_no_link_in_discord(hub, out, watch, webhook):
    url, received = webhook
    save(out / "[x](y)", 1, nan=True)
    watch(out, "me/run", "--settle", 0, env={"CKPTSYNC_WEBHOOK": url})
    assert r"\[x\](y)" in until(lambda: received)[0]["content"]


DOWNLOAD = """
import sys, huggingface_hub as hub
print(hub.snapshot_download(sys.argv[1], allow_patterns=["*.json", "*.txt", "*.model", "*.md", "*.jinja"]))
"""


@pytest.mark.published
@pytest.mark.parametrize("model", ["HuggingFaceTB/SmolLM2-135M-Instruct", "gpt2", "bert-base-uncased", "t5-small"])
def test_nothing_of_a_published_model_is_left_out(outside_env, model):
    fetched = subprocess.run([sys.executable, "-c", DOWNLOAD, model], env=outside_env, capture_output=True, text=True)
    if fetched.returncode:
        pytest.skip(f"{model} cannot be downloaded")
    files = [path for path in Path(fetched.stdout.strip()).rglob("*") if path.is_file()]
    # Under another name too, since a vocabulary is not always called one.
    found = {(path.name, secret_in(path, name, {})) for path in files for name in (path.name, "words.json")}
    assert len(files) > 2 and {secret for _, secret in found} == {None}, found
