"""What only a repo has: history, refs, a card, and other people's work."""

import json
import subprocess
import sys
import xml.etree.ElementTree as ET
from pathlib import Path

import pytest
from huggingface_hub import HfApi, ModelCard
from support import CKPTSYNC, ROOT, contents, pulled, push, save, steps, tensors

import ckptsync

pytestmark = pytest.mark.hub

REPO = "me/run"


def read(path, revision="main"):
    return Path(HfApi().hf_hub_download(REPO, path, revision=revision, force_download=True)).read_bytes()


def put(path, data, **options):
    HfApi().upload_file(path_or_fileobj=data, path_in_repo=path, repo_id=REPO, **options)


def test_a_missing_repo_is_created_private_unless_asked(hub, out):
    push(save(out, 1), REPO)
    push(out, "me/open", public=True)
    assert (HfApi().model_info(REPO).private, HfApi().model_info("me/open").private) == (True, False)


def test_a_checkpoint_and_its_manifest_land_in_one_commit_as_plain_files(hub, out):
    push(folder := save(out, 1), REPO)
    added = set(hub.stats()["commits"][0]["added"])
    assert added >= {".ckptsync/manifests/checkpoint-1.json", *(f"checkpoint-1/{name}" for name in contents(folder))}
    assert read("checkpoint-1/model.safetensors") == contents(folder)["model.safetensors"]


@pytest.mark.parametrize("ref", ["tag", "branch", "pull request"])
def test_what_a_persons_ref_holds_is_not_reclaimed(hub, out, ref):
    first = contents(save(out, 1))
    push(out, REPO, keep=1)
    if ref == "pull request":
        put("notes.txt", b"hello", create_pr=True)
    else:
        getattr(HfApi(), f"create_{ref}")(REPO, **{ref: "mine"})
    push(save(out, 2), REPO)
    push(save(out, 3), REPO)
    assert read("checkpoint-1/model.safetensors", "refs/pr/1" if " " in ref else "mine") == first["model.safetensors"]
    assert len(list(HfApi().list_lfs_files(REPO))) == 4
    if ref == "tag":
        HfApi().delete_tag(REPO, tag="mine")
        assert ckptsync.prune(REPO).bytes_reclaimed > 80_000
        assert len(list(HfApi().list_lfs_files(REPO))) == 2


def test_a_repo_that_was_in_use_keeps_its_history_and_its_files(hub, out):
    HfApi().create_repo(REPO)
    theirs = {"README.md": b"# Mine", ".gitignore": b"*.json\ncheckpoint-*", "checkpoint-2/notes.txt": b"old"}
    for path in reversed(theirs):
        put(path, theirs[path])
    history = [commit.commit_id for commit in HfApi().list_repo_commits(REPO)]
    push(save(out, 1), REPO, keep=1)
    result = push(folder := save(out, 2), REPO)
    assert "in use before" in result.history_kept
    assert (steps(REPO), pulled(REPO), result.bytes_reclaimed) == ([2], contents(folder), 0)
    assert [commit.commit_id for commit in HfApi().list_repo_commits(REPO)][-len(history) :] == history
    assert ckptsync.prune(REPO, squash=True).bytes_reclaimed > 80_000
    assert {path: read(path) for path in theirs} == theirs


def test_no_squash_is_stored_and_binds_every_run_in_the_repo(hub, out):
    push(save(out, 1), f"hf://{REPO}/a", keep=1, squash=False)
    push(save(out, 2), f"hf://{REPO}/a")
    push(save(out, 3), f"hf://{REPO}/b", keep=1)
    assert "--no-squash" in push(save(out, 4), f"hf://{REPO}/b").history_kept
    assert (hub.stats()["squashes"], len(list(HfApi().list_lfs_files(REPO)))) == (0, 8)


def test_a_persons_files_inside_and_copied_from_a_checkpoint_stay(hub, out):
    weights = contents(save(out, 1))["model.safetensors"]
    push(out, REPO, keep=1)
    put("checkpoint-1/eval.txt", b"0.9")
    put("release/model.safetensors", weights)
    push(save(out, 2), REPO)
    assert (read("checkpoint-1/eval.txt"), read("release/model.safetensors")) == (b"0.9", weights)


def test_an_attached_file_that_a_person_edited_stays(hub, out):
    (log := out / "notes.txt").write_text("one")
    push(save(out, 1).parent, REPO, attach="notes.txt")
    put("notes.txt", b"edited")
    log.write_text("two")
    assert "not attached" in push(out, REPO, attach="notes.txt").notes[0]
    assert read("notes.txt") == b"edited"


def test_a_listing_error_aborts_the_reclaim_and_the_next_prune_finishes_it(hub, out):
    for step in (1, 2):
        push(save(out, step), REPO)
    hub.faults({"match": "/refs", "do": 500, "times": -1})
    with pytest.raises(ckptsync.Unreachable):
        ckptsync.prune(REPO, keep=1)
    assert (hub.stats()["squashes"], len(list(HfApi().list_lfs_files(REPO)))) == (0, 4)
    hub.faults()
    assert ckptsync.prune(REPO).bytes_reclaimed > 80_000


def test_a_squash_that_timed_out_is_waited_out(hub, out, monkeypatch):
    for step in (1, 2):
        push(save(out, step), REPO)
    monkeypatch.setenv("CKPTSYNC_TIMEOUT", "1")
    monkeypatch.setenv("CKPTSYNC_LEASE", "5")
    hub.set(squash_gap=0.8)
    hub.faults({"match": "super-squash", "do": "delay", "seconds": 1})
    ckptsync.prune(REPO, keep=1)
    hub.set(squash_gap=0)
    push(save(out, 3), REPO)
    assert steps(REPO) == [3]


def test_the_card_is_valid_keeps_names_as_text_and_yields_to_an_edit(hub, out):
    save(out, 1, loss=2.0)
    save(out, 2, loss=1.0).rename(out / "<img src=x>|[a](b) step-2")
    push(out, REPO)
    card = ModelCard(read("README.md").decode())
    assert "ckptsync" in card.data.tags
    assert "<img" not in card.text and "[a]" not in card.text
    assert "| checkpoint-1 | 1 | intact | 2 |" in card.text
    assert len(ET.fromstring(read(".ckptsync/plot.svg")).findall(".//{*}circle")) == 2 + 3
    put("README.md", b"# Edited")
    push(save(out, 3), REPO)
    assert read("README.md") == b"# Edited"


WRITER = """
import json, sys, ckptsync, support
out, dest, base = sys.argv[1:]
for step in range(1, 6):
    folder = support.save(out, step, seed=int(base) + step)
    support.tensors(folder / "shared.safetensors", step // 2)
    print(json.dumps([c.step for c in ckptsync.push(folder, dest, keep=2, keep_steps=[1]).checkpoints]), flush=True)
"""


def test_three_writers_and_a_pruner_lose_nothing_that_was_acknowledged(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("CKPTSYNC_PATIENCE", "60")
    monkeypatch.setenv("CKPTSYNC_LEASE", "30")
    hub.set(squash_gap=0.3)
    writers = {}
    for number in range(3):
        monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / f"state{number}"))
        command = [sys.executable, "-c", WRITER, tmp_path / f"out{number}", f"hf://{REPO}/{number}", str(100 * number)]
        writers[number] = subprocess.Popen(command, cwd=ROOT / "tests", stdout=subprocess.PIPE, text=True)
    while any(writer.poll() is None for writer in writers.values()):
        assert subprocess.run([CKPTSYNC, "prune", f"hf://{REPO}/0", "--keep", "1"], capture_output=True).returncode in (
            0,
            3,
        )
    for number, writer in writers.items():
        assert [json.loads(line) for line in writer.communicate()[0].splitlines()] == [[1], [2], [3], [4], [5]]
        dest = f"hf://{REPO}/{number}"
        assert set(steps(dest)) >= {5, 1} | ({4} if number else set())
        for step in steps(dest):
            assert pulled(dest, step=step) == contents(tmp_path / f"out{number}/checkpoint-{step}")
    assert hub.stats()["squashes"] >= 6


def test_an_object_that_is_reclaimed_between_upload_and_commit_is_sent_again(hub, out):
    tensors((first := save(out, 1)) / "frozen.safetensors", 0)
    push(first, REPO, keep=1, health="off")
    push(save(out, 2), REPO)
    tensors((third := save(out, 3)) / "frozen.safetensors", 0)
    hub.faults({"match": "commit/main", "do": 400, "message": "an LFS pointer pointed to a file that does not exist"})
    push(third, REPO)
    assert pulled(REPO) == contents(third)


def test_a_verified_branch_that_is_refused_holds_up_no_reclaim(hub, out, passing):
    push(save(out, 1), REPO, keep=1)
    hub.faults({"match": "commit/verified", "do": 403, "times": -1})
    with pytest.raises(ckptsync.NeedsPerson):
        push(save(out, 2), REPO, **passing)
    assert (steps(REPO), len(list(HfApi().list_lfs_files(REPO)))) == ([2], 2)
    hub.faults()
    ckptsync.prune(REPO)
    assert read("model.safetensors", "verified") == contents(out / "checkpoint-2")["model.safetensors"]
