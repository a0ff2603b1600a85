"""`push`, `status`, `runs` and the daemon give one answer, and "no checkpoint" needs proof."""

import os
import pty
import shutil

import pytest
from huggingface_hub import HfApi
from support import cli, cli_json, contents, part, push, push_bad, save, steps, until
from writers import pickled, weights

import ckptsync


def answers(out, dest="me/run"):
    pushed = cli("push", out, dest, "--settle", 0, code=None).returncode
    return {pushed, *(cli("status", *where, "--check", code=None).returncode for where in ([], [dest]))}


def test_a_torn_save_counts_until_its_own_series_goes_on(hub, out):
    save(out / "a", 1)
    os.truncate(save(out / "a", 2) / "model.safetensors", 100)
    save(out / "b", 3)
    assert "a/checkpoint-2 is not complete" in str(push_bad(out, "me/run"))
    assert answers(out) == {4}
    save(out / "a", 4)
    assert answers(out) == {0}


@pytest.mark.parametrize("pruned", [False, True])
def test_a_newest_that_is_marked_bad_is_not_safe_until_a_good_one_follows(hub, out, pruned):
    for step in (1, 2):
        push(save(out, step).parent, "me/run", keep=2)
    ckptsync.mark("me/run", "checkpoint-2", "bad")
    if pruned:
        ckptsync.prune("me/run")
    assert cli_json("status")["runs"][0]["problems"][0]["kind"] == "marked bad"
    ckptsync.resume("me/run", out, in_place=True)
    assert answers(out) == {4}
    save(out, 2, seed=9)
    assert (answers(out), steps("me/run")) == ({0}, [2, 1])


def test_a_run_that_ends_in_nan_is_not_safe_anywhere(hub, out):
    save(out / "a", 1)
    save(out / "a", 2, nan=True)
    save(out / "b", 3)
    assert answers(out) == {4}
    assert ckptsync.runs("me")[0].trouble == "a/checkpoint-2 is rejected"
    assert "a/checkpoint-2 is rejected" in cli("runs").stdout


@pytest.mark.anywhere
def test_a_daemon_notices_a_delete_from_elsewhere_and_sends_only_later_saves(dest, out, tmp_path, watch, webhook):
    url, received = webhook
    for step in (1, 2, 3):
        save(out, step)
    daemon = watch(out, dest, "--keep", 2, "--settle", 0, env={"CKPTSYNC_REFRESH": "0.3", "CKPTSYNC_WEBHOOK": url})
    until(lambda: len(daemon.seen("intact")) == 2)
    cli("delete", dest, "--yes", env={"XDG_STATE_HOME": str(tmp_path / "elsewhere")})
    until(lambda: "gone" in [body["event"] for body in received])
    [status] = until(lambda: [run for run in cli_json("status")["runs"] if not run["checkpoints"]])
    assert (status["safe"], status["trouble"]) == (False, "checkpoint-3 is no longer stored")
    save(out.parent, 4).rename(out / "checkpoint-4")
    daemon.wait_for("intact", checkpoint="checkpoint-4")
    daemon.stop()
    assert steps(dest) == [4]


def test_a_daemon_that_is_stopped_right_after_a_delete_sends_nothing(hub, out, tmp_path, watch):
    save(out, 1)
    (daemon := watch(out, "me/run", "--settle", 0)).wait_for("intact")
    cli("delete", "me/run", "--yes", env={"XDG_STATE_HOME": str(tmp_path / "elsewhere")})
    daemon.stop()
    assert steps("me/run") == []


@pytest.mark.parametrize("path", ["last-checkpoint/model.safetensors", "pytorch_model.bin"])
def test_weights_that_another_tool_stored_are_not_no_checkpoint(hub, out, path):
    HfApi().create_repo("me/run")
    HfApi().upload_file(path_or_fileobj=b"# notes", path_in_repo="README.md", repo_id="me/run")
    cli("resume", "me/run", out, code=3)
    HfApi().upload_file(path_or_fileobj=path.encode() + os.urandom(8), path_in_repo=path, repo_id="me/run")
    assert "did not store" in cli("resume", "me/run", out, code=4).stderr
    cli("resume", "hf://me/run/second", out, code=3)


@pytest.mark.parametrize("saves", [1, 2])
def test_a_node_with_a_mistyped_dest_moves_nothing(hub, tmp_path, saves):
    for step in range(saves):
        folder = part(tmp_path, 1, step + 1).parent
    before = contents(folder)
    assert "check DEST" in cli("resume", "me/rnu", folder, "--node", "1/2", code=4).stderr
    assert contents(folder) == before


@pytest.mark.parametrize("dest_has_one", [True, False])
def test_nodes_on_a_shared_disk_use_a_complete_save_that_was_not_sent(hub, out, dest_has_one):
    if dest_has_one:
        push(save(out, 1).parent, "me/run")
    newest = save(out, 2)
    for node in ("0/2", "1/2"):
        assert cli("resume", "me/run", out, "--node", node).stdout.strip() == str(newest)


def test_a_folder_of_notes_is_not_taken_for_a_torn_save(hub, out):
    for name in ("2026", "checkpoint-9"):
        (out / name).mkdir()
        (out / name / "notes.txt").write_text("mine")
    cli("resume", "me/run", out, code=3)
    save(out, 100).rename(out / "100")
    push(out, "me/run", exclude="checkpoint-9", checkpoints="100")
    shutil.rmtree(out / "100")
    cli("resume", "me/run", out)
    assert sorted(path.name for path in out.iterdir()) == ["100", "2026", "checkpoint-9"]


@pytest.mark.parametrize(
    ("flags", "typed", "code", "left"),
    [("--keep 1", "n", 1, 3), ("--keep 1", "y", 0, 1), ("--keep 1 --yes", "", 0, 1), ("--keep 5", "", 0, 3)],
)
def test_at_a_terminal_new_rules_remove_nothing_unasked(hub, out, flags, typed, code, left):
    for step in (1, 2, 3):
        save(out, step)
    push(out, "me/run", keep=10)
    keyboard, terminal = pty.openpty()
    os.write(keyboard, f"{typed}\n".encode())
    done = cli("prune", "me/run", *flags.split(), stdin=terminal, code=code)
    os.close(keyboard)
    os.close(terminal)
    assert ("[y/N]" in done.stderr, len(steps("me/run"))) == (bool(typed), left)
    assert (ckptsync.receipt("me/run")["rules"]["keep"] == 10) == (typed == "n")


@pytest.mark.parametrize("name", ["last.ckpt", "final.pt", "best.safetensors"])
def test_a_torn_file_with_a_label_is_not_safe_beside_good_saves(hub, out, name):
    (out / "step_1.pt").write_bytes(pickled(1))
    (out / name).write_bytes((weights(2) if name.endswith("safetensors") else pickled(2))[:-40])
    assert f"{name} is not complete" in str(push_bad(out, "me/run"))


def test_an_archive_or_a_branch_of_another_tools_is_not_no_checkpoint(hub, out):
    for repo in ("me/archive", "me/branches"):
        HfApi().create_repo(repo)
    HfApi().upload_file(path_or_fileobj=os.urandom(2 << 20), path_in_repo="run.tar.gz", repo_id="me/archive")
    HfApi().create_branch("me/branches", branch="step1000")
    assert "run.tar.gz" in cli("resume", "me/archive", out, code=4).stderr
    assert "step1000" in cli("resume", "me/branches", out, code=4).stderr
