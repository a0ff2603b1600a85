"""What is done with a run that is stored: `pull` of some files, `runs`, `verify --all` and `delete`."""

import os
import pty

import pytest
from huggingface_hub import HfApi
from places import damage
from support import (
    cli,
    cli_json,
    contents,
    files_on,
    listed,
    pulled,
    push,
    save,
    start,
    steps,
    tensors,
    tuned,
    until,
    with_a_config,
)

import ckptsync

BUCKET = "hf://buckets/me/store/run"


def test_pull_takes_only_the_files_asked_for_and_a_full_one_adds_the_rest(hub, out, tmp_path):
    everything = contents(save(out, 1))
    push(out, "me/run")
    assert sorted(pulled("me/run", weights_only=True)) == ["model.safetensors", "trainer_state.json"]
    result = cli_json("pull", "me/run", tmp_path / "some", "--include", "*.json")
    assert (list(contents(tmp_path / "some")), result["expected_files"]) == (["trainer_state.json"], 1)
    cli("pull", "me/run", tmp_path / "some")
    assert contents(tmp_path / "some") == everything
    assert (
        "choose among model.safetensors" in cli("pull", "me/run", tmp_path / "x", "--include", "*.bin", code=2).stderr
    )
    hub.damage("me/run", "checkpoint-1/model.safetensors")
    cli("pull", "me/run", tmp_path / "damaged", "--weights-only", code=4)


def test_runs_lists_those_of_an_owner_or_below_a_place(hub, out):
    dests = [BUCKET, "hf://me/run", "hf://me/sweep/a", "hf://me/sweep/b/c"]
    for dest in dests:
        push(save(out, 1), dest)
    HfApi().create_repo("me/other")
    found = cli_json("runs")["runs"]
    assert [(run["dest"], run["newest_good"]["name"]) for run in found] == [(dest, "checkpoint-1") for dest in dests]
    assert {run["stored_bytes"] for run in found} == {sum(map(len, contents(out).values()))}
    assert [run.dest for run in ckptsync.runs("me/sweep")] == dests[2:]
    assert [run.dest for run in ckptsync.runs("me/sweep/a")] == dests[2:3]
    assert (ckptsync.runs("someone"), len(ckptsync.runs("me"))) == ([], 4)


@pytest.mark.anywhere
def test_a_timer_works_through_a_run_and_finds_what_has_rotted(dest, hub, out):
    for step in (1, 2, 3):
        push(save(out, step), dest)
    audits = [cli_json("verify", dest, "--all", "--budget", "170kB") for _ in range(2)]
    assert [[row["checkpoint"]["step"] for row in audit["checked"]] for audit in audits] == [[1, 2], [3, 1]]
    assert sorted(ckptsync.list_checkpoints(dest), key=lambda c: c.checked_at)[0].step == 2
    assert "CHECKED" in cli("list", dest, "--checked").stdout
    path = f"{ckptsync.list_checkpoints(dest)[1].path}/optimizer.safetensors"
    damage(hub, dest, path)
    audit = cli_json("verify", dest, "--all", code=4)
    assert [bool(row["problem"]) for row in audit["checked"]] == [True, False, False]
    assert listed(dest) == [(3, "intact"), (2, "pending"), (1, "intact")]


def test_one_budget_serves_all_runs_below_a_place_and_attached_files_are_read(hub, out):
    (out / "train.log").write_bytes(os.urandom(300_000))
    for name in "ab":
        push(save(out, 1, seed=ord(name)).parent, f"me/sweep/{name}", attach="train.log")
    assert [ckptsync.verify_all("me/sweep", budget="1B").checked[0].dest[-1] for _ in range(3)] == ["a", "b", "a"]
    hub.damage("me/sweep", "a/train.log")
    assert "attached train.log" in cli("verify", "me/sweep", "--all", code=4).stderr
    assert "is not a budget" in cli("verify", "me/sweep", "--all", "--budget", "30", code=2).stderr


def test_delete_frees_all_of_one_run_and_touches_nothing_else(hub, out, passing):
    push(save(out.parent / "other", 9), "me/runs/other")
    HfApi().upload_file(path_or_fileobj=b"mine", path_in_repo="a/checkpoint-1/notes.txt", repo_id="me/runs")
    files, stored = files_on("me/runs"), hub.stats()["stored"]
    (out / "train.log").write_bytes(os.urandom(300_000))
    for step in (1, 2, 3):
        tuned(out, step)
        push(out, "me/runs/a", keep=2, pack=step < 3, attach="train.log", **passing)
    assert len(HfApi().list_repo_refs("me/runs").branches) == 2
    assert "add --yes" in cli("delete", "me/runs/a", code=2).stderr
    assert "choose one of them" in cli("delete", "me/runs", "--yes", code=2).stderr
    assert steps("me/runs/a") == [3, 2]
    assert cli_json("delete", "me/runs/a", "--yes")["bytes_reclaimed"] > 300_000
    assert (files_on("me/runs"), hub.stats()["stored"]) == (files, stored)
    assert len(HfApi().list_repo_refs("me/runs").branches) == 1
    assert [run.dest for run in ckptsync.runs()] == ["hf://me/runs/other"]
    assert [run["dest"] for run in cli_json("status")["runs"]] == ["hf://me/runs/other"]
    cli("delete", "me/runs/a", "--yes", code=3)
    assert push(out / "checkpoint-1", "me/runs/a").sent == ["checkpoint-1"]


def test_delete_empties_a_buckets_prefix_with_its_parts(hub, out, tmp_path, node_push):
    for step in (1, 2):
        push(tuned(out, step), BUCKET, keep=1, pack=True)
    tensors(tmp_path / "node/step-3/model-rank0.safetensors", 3)
    node_push(tmp_path / "node", BUCKET, 0)
    ckptsync.delete(BUCKET)
    assert (list(HfApi().list_bucket_tree("me/store", recursive=True)), hub.stats()["stored"]) == ([], 0)


def test_delete_keeps_the_history_of_a_repo_that_was_in_use_until_it_is_told(hub, out):
    HfApi().create_repo("me/run")
    HfApi().upload_file(path_or_fileobj=b"mine", path_in_repo="notes.txt", repo_id="me/run")
    push(save(out, 1), "me/run")
    assert "No storage is freed" in cli("delete", "me/run", "--yes").stdout
    assert hub.stats()["stored"] > 0
    cli("delete", "me/run", "--yes", "--squash")
    assert (files_on("me/run"), hub.stats()["stored"]) == ([".ckptsync/repo.json", ".gitattributes", "notes.txt"], 0)


@pytest.mark.parametrize(("answer", "code", "left"), [(b"\n", 1, [1]), (b"y\n", 0, [])])
def test_delete_shows_its_plan_and_asks_in_a_terminal(hub, out, answer, code, left):
    push(save(out, 1), "me/run")
    ours, theirs = pty.openpty()
    process = start(["delete", "me/run"], theirs, theirs, stdin=theirs)
    os.write(ours, answer)
    assert (process.wait(), steps("me/run")) == (code, left)
    assert b"checkpoint-1" in os.read(ours, 10_000).partition(b"[y/N]")[0]


def test_delete_refuses_a_run_that_a_daemon_here_is_sending_to(hub, out, watch):
    save(out, 1)
    watch(out, "me/run", "--settle", 0).wait_for("intact")
    until(lambda: cli_json("status")["runs"])
    assert "stop it first" in cli("delete", "me/run", "--yes", code=2).stderr


def test_every_command_that_names_a_dest_takes_it_from_a_config(hub, out, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    push(with_a_config(out, 1), "me/run", device="none")
    (tmp_path / "one.toml").write_text('source = "new"\ndest = "me/run"\ndevice = "none"\npublic = true\n')
    (tmp_path / "two.toml").write_text('device = "none"\n[[run]]\ndest = "me/other"\n[[run]]\ndest = "me/run"\n')
    lines = ["list", "runs", "pull x", "verify checkpoint-1", "verify --all", "mark checkpoint-1 keep", "receipt"]
    for command, *rest in map(str.split, [*lines, "export me/model", "resume y", "prune", "delete --dry-run"]):
        assert "checkpoint-1" in cli(command, *rest, "--config", "one.toml").stdout
        assert "checkpoint-1" in cli(command, "me/run", *rest, "--config", "two.toml").stdout
    assert HfApi().repo_info("me/model").private
    assert cli("resume", "--config", "one.toml").stdout == f"{tmp_path}/new/checkpoint-1\n"
    assert "give one as DEST" in cli("pull", "x", "--config", "two.toml", code=2).stderr
    assert "has no run for" in cli("list", "me/third", "--config", "two.toml", code=2).stderr


def test_an_audit_says_that_no_forward_pass_ran(hub, out, passing):
    push(save(out, 1), "me/run", **passing)
    push(save(out, 2), "me/run")
    audit = ("verify", "me/run", "--all", "--device", "none")
    assert all(row["no_forward_pass"] for row in cli_json(*audit)["checked"])
    assert cli(*audit).stdout.count("; no forward pass") == 2
    assert "1 problem. hf://me/run: checkpoint-2 is intact" in cli(*audit, "--require", "verified", code=4).stderr


def test_delete_names_a_tag_that_keeps_the_storage(hub, out):
    push(save(out, 1), "me/run")
    HfApi().create_tag("me/run", tag="v1")
    assert "refs/tags/v1 can reach stays stored" in cli("delete", "me/run", "--yes").stdout
    assert hub.stats()["stored"] > 0


def test_a_config_serves_a_machine_that_lacks_the_programs_for_its_checks(hub, out, tmp_path):
    push(save(out, 1), "me/run")
    lacking = 'check_python = "/no/python"\nloader = "no.py:load"\non_good = "no-such-program"\n'
    (config := tmp_path / "run.toml").write_text(f'source = "out"\ndest = "me/run"\n{lacking}')
    for command in ("prune", "list", "runs", "receipt"):
        assert "checkpoint-1" in cli(command, "--config", config).stdout
    assert cli("push", "--config", config, code=2).stderr.count("error:") == 3
