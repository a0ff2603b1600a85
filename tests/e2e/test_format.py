"""What a release stored must open in every later one.

In tests/, `PYTHONPATH=$PWD/startup python -m e2e.test_format` records the current format.
"""

import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np
import pytest
from safetensors.numpy import save_file
from support import ROOT, contents, listed, pulled, push, push_bad, save, steps, tensors, tuned

import ckptsync
from ckptsync.model.record import FORMAT

FIXTURES = ROOT / "tests/fixtures"
DESTS = {"repo": "hf://me/run/e1", "bucket": "hf://buckets/me/store/e1"}


def restore(version, kind):
    from huggingface_hub import CommitOperationAdd, HfApi

    files = contents(version / kind)
    if kind != "bucket":
        HfApi().create_repo("me/run")
        HfApi().create_commit("me/run", [CommitOperationAdd(*file) for file in files.items()], commit_message="Restore")
    else:
        HfApi().create_bucket("me/store")
        HfApi().batch_bucket_files("me/store", add=[(data, path) for path, data in files.items()])


def restore_apart(hub, out, version, kind):
    """In a process of its own, since hf_xet would remember uploads that the emptied Hub no longer has."""
    command = [sys.executable, "-m", __name__, version, kind]
    subprocess.run(command, check=True, env=hub.env(out.parent / "home"), cwd=ROOT / "tests")


@pytest.mark.parametrize("kind", DESTS)
@pytest.mark.parametrize("version", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_a_stored_run_can_be_listed_pulled_pruned_and_continued(hub, out, version, kind):
    restore_apart(hub, out, version, kind)
    files, dest = contents(version / kind), DESTS[kind]
    assert listed(dest) == [(4, "rejected"), (3, "intact"), (200, "intact"), (100, "verified")]
    newest = ckptsync.list_checkpoints(dest)[1]
    assert (newest.generation, newest.metrics, newest.resumable) == (1, {"loss": 0.5}, True)
    assert pulled(dest) == {p.removeprefix(f"{newest.path}/"): d for p, d in files.items() if p.startswith(newest.path)}
    receipt = ckptsync.receipt(dest)
    assert (receipt["rules"]["keep"], receipt["labels"], receipt["checkpoints"][2]["mark"]) == (3, {"run": "a"}, "keep")
    assert receipt["attached"]["train.log"]["sha256"] == hashlib.sha256(files["e1/train.log"]).hexdigest()
    ckptsync.resume(dest, out)
    push(save(out, 5), dest)
    assert ckptsync.prune(dest, keep=1).bytes_reclaimed > 0
    assert steps(dest) == [5, 200, 100]


@pytest.mark.parametrize("kind", DESTS)
def test_format_1_moves_up_with_its_first_write_and_is_compared_with(hub, out, kind):
    restore_apart(hub, out, FIXTURES / "format-1", kind)
    before = ckptsync.receipt(dest := DESTS[kind])
    ckptsync.mark(dest, "checkpoint-100", "keep")
    after = ckptsync.receipt(dest)
    assert (before["format"], after["format"]) == (1, FORMAT)
    assert {key for key in before if before[key] != after[key]} <= {"format", "revision", "verified", "checkpoints"}
    assert [c | {"mark": "keep"} if c["step"] == 100 else c for c in before["checkpoints"]] == after["checkpoints"]
    ckptsync.resume(dest, out)
    save_file({"layer.weight": np.full(16, 7e36, np.float32)}, save(out, 5) / "model.safetensors")
    (out / "checkpoint-5/trainer_state.json").touch()
    assert "in checkpoint-3" in str(push_bad(out / "checkpoint-5", dest, keep=1))
    assert (3, "intact") in listed(dest)


@pytest.mark.parametrize("version", sorted(FIXTURES.glob("format-*")), ids=lambda path: path.name)
def test_stored_parts_can_be_pulled_and_completed(hub, out, monkeypatch, version):
    restore_apart(hub, out, version, "parts")
    assert (listed("me/run"), list(pulled("me/run", node="1/2"))) == ([(1, "intact")], ["model-rank1.safetensors"])
    monkeypatch.setenv("CKPTSYNC_SAVE_GAP", "inf")
    # The part is older than any limit by now, and must be joined before it is collected.
    monkeypatch.setenv("CKPTSYNC_ABANDON", "0")
    push(part(out, 1, 2), "me/run", node="1/2")
    assert listed("me/run") == [(2, "intact"), (1, "intact")]
    assert sorted(pulled("me/run")) == ["model-rank0.safetensors", "model-rank1.safetensors"]


@pytest.mark.parametrize(
    "version", sorted(path.parent for path in FIXTURES.glob("*/packed")), ids=lambda path: path.name
)
def test_a_packed_run_can_be_pulled_continued_and_freed(hub, out, version):
    from huggingface_hub import HfApi

    restore_apart(hub, out, version, "packed")
    assert listed("me/run") == [(3, "intact"), (2, "intact")]
    saved = json.loads((version / "packed.sha256.json").read_text())
    assert {name: hashlib.sha256(data).hexdigest() for name, data in pulled("me/run").items()} == saved
    ckptsync.pull("me/run", out / "checkpoint-3")
    for step in (4, 5):
        push(tuned(out, step, size=16_000, optimizer=True), "me/run")
    assert (steps("me/run"), ckptsync.verify_all("me/run").problems) == ([5, 4], [])
    assert not [path for path in HfApi().list_repo_files("me/run") if path.startswith("checkpoint-1/")]


@pytest.mark.parametrize(
    "version", sorted(path.parent for path in FIXTURES.glob("*/folder")), ids=lambda path: path.name
)
def test_a_folder_with_an_adopted_and_a_slimmed_checkpoint_can_be_pulled_continued_and_freed(hub, out, version):
    dest = shutil.copytree(version / "folder", out.with_name("archive"))
    assert [(c.step, c.slimmed) for c in ckptsync.list_checkpoints(dest)] == [(3, False), (2, True), (1, True)]
    assert pulled(dest, step=1) == contents(dest / "old/checkpoint-1") and ckptsync.verify_all(dest).problems == []
    ckptsync.resume(dest, out, in_place=True)
    push(save(out / "old", 4, size=64).parents[1], dest, keep=1, keep_every="off")
    assert steps(dest) == [4] and len([*dest.rglob("model.safetensors")]) == 1


def test_the_current_format_has_a_fixture():
    manifest = next((FIXTURES / f"format-{FORMAT}/repo").rglob("manifests/*.json"))
    assert json.loads(manifest.read_text())["format"] == FORMAT


def part(root, node, step):
    tensors((folder := root / f"node{node}/step-{step}") / f"model-rank{node}.safetensors", 10 * step + node, size=64)
    return folder


def record_parts(scratch):
    """One checkpoint from two nodes, and half of the next."""
    os.environ["CKPTSYNC_PEER"] = "0"
    for node, folder in [(node, part(scratch, node, step)) for node, step in ((0, 1), (1, 1), (0, 2))]:
        push(folder, "me/parts", node=f"{node}/2")
    download("me/parts", "parts")


def record_packed(scratch):
    """Two checkpoints whose base has outlived its own."""
    for step in (1, 2, 3):
        push(folder := tuned(scratch / "packed", step, size=16_000), "me/packed", keep=2, pack=True)
    download("me/packed", "packed")
    hashes = {name: hashlib.sha256(data).hexdigest() for name, data in sorted(contents(folder).items())}
    (FIXTURES / f"format-{FORMAT}/packed.sha256.json").write_text(json.dumps(hashes, indent=1) + "\n")


def record_folder(scratch):
    save((dest := scratch / "archive") / "old", 1, size=64)
    ckptsync.adopt(dest, keep_every=1, keep_optimizer=1)
    ckptsync.resume(dest, out := scratch / "resumed", in_place=True)
    for step in (2, 3):
        push(save(out / "old", step, size=64).parents[1], dest)
    shutil.copytree(dest, FIXTURES / f"format-{FORMAT}/folder")


def download(repo, kind):
    from huggingface_hub import HfApi

    target = FIXTURES / f"format-{FORMAT}" / kind
    HfApi().snapshot_download(repo, local_dir=target, ignore_patterns=".gitattributes")
    shutil.rmtree(target / ".cache")


def record(scratch):
    from huggingface_hub import HfApi

    (loader := scratch / "loader.py").write_text(
        "import torch\nload = lambda *_: (torch.nn.Linear(2, 2), torch.eye(2))"
    )
    for kind, dest in DESTS.items():
        out = scratch / kind
        push(save(out, 50, size=64, loss=3.0), dest, keep=3, label="run=a")
        save(out, 100, size=64, loss=2.0)
        push(out, dest, loader=f"{loader}:load")
        push(save(out, 200, size=64, loss=1.0), dest)
        ckptsync.mark(dest, "checkpoint-200", "keep")
        (out / "train.log").write_text("a line\n")
        save(out, 3, size=64, loss=0.5)
        push(out, dest, attach="train.log")
        push_bad(save(out, 4, size=64, nan=True), dest)
    download("me/run", "repo")
    HfApi().sync_bucket("hf://buckets/me/store", str(FIXTURES / f"format-{FORMAT}/bucket"))
    record_parts(scratch)
    record_packed(scratch)
    record_folder(scratch)


if __name__ == "__main__" and sys.argv[1:]:
    restore(Path(sys.argv[1]), sys.argv[2])
elif __name__ == "__main__":
    from ckptsync.testing import LoopbackHub

    with LoopbackHub() as hub, tempfile.TemporaryDirectory() as scratch:
        env = hub.env(Path(scratch))
        os.environ.clear()
        os.environ.update(env)
        record(Path(scratch))
