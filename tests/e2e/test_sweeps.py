"""One line gives each folder of a sweep a run of its own, and the parent speaks for them all."""

import shutil

import pytest
from support import cli, cli_json, contents, listed, pulled, push, save, steps, until

import ckptsync


def by_dest(result):
    return {run["dest"]: run for run in result["runs"]}


@pytest.mark.parametrize("parent", ["hf://me/sweep", "hf://buckets/me/store/sweep"], ids=["repo", "bucket"])
def test_push_prune_list_status_and_pull(hub, out, tmp_path, parent):
    for name, first in (("lr=0.1", 10), ("b", 20)):
        for step in (first, first + 1):
            save(out / name, step)
    (out / "notes.txt").write_text("a file is no run")
    (out / "empty").mkdir()
    (out / "latest").symlink_to("b")
    runs = [f"{parent}/b", f"{parent}/lr=0.1"]
    pushed = by_dest(cli_json("push", f"{out}/*", parent + "/{name}", "--settle", 0))
    assert {dest: run.get("exit_code") for dest, run in pushed.items()} == {f"{parent}/empty": 3} | dict.fromkeys(runs)

    assert [run["paths_removed"] for run in cli_json("prune", parent, "--keep", 1)["runs"]] == [3, 3]
    for dest in (parent, parent + "/{name}"):
        shown = by_dest(cli_json("list", dest))
        assert {dest: [c["step"] for c in run["checkpoints"]] for dest, run in shown.items()} == dict(
            zip(runs, [[21], [11]], strict=True)
        )
    assert {dest: run["safe"] for dest, run in by_dest(cli_json("status", parent)).items()} == dict.fromkeys(runs, True)

    assert ", ".join(runs) in cli("pull", parent, tmp_path / "back", code=2).stderr
    with pytest.raises(ckptsync.UsageError, match="parent of these"):
        ckptsync.resume(parent, tmp_path / "back")
    assert pulled(runs[0]) == contents(out / "b/checkpoint-21")
    assert ckptsync.resume(f"{parent}/new", tmp_path / "back") is None


def test_the_daemon_takes_up_folders_that_appear_and_lets_go_of_those_that_are_deleted(hub, out, watch):
    save(out / "a/ckpts", 1)
    daemon = watch(f"{out}/*/ckpts", "me/sweep-{name}", "--settle", 0, "--poll", 0.2)
    daemon.wait_for("intact", run="hf://me/sweep-a")
    save(out / "b/ckpts", 2)
    daemon.wait_for("intact", run="hf://me/sweep-b")
    assert (listed("me/sweep-a"), listed("me/sweep-b")) == ([(1, "intact")], [(2, "intact")])
    shutil.rmtree(out / "a")
    until(lambda: by_dest(cli_json("status", "me/sweep-{name}")).keys() == {"hf://me/sweep-b"})
    assert daemon.stop() == 0


def test_a_config_has_a_sweep_beside_a_run_of_its_own_and_a_job_s_last_folder_is_sent(hub, out, tmp_path):
    for step in (1, 2):
        save(tmp_path / "late", step)
        save(out / "special", step)
    push(tmp_path / "late", "me/sweep-unrelated")
    (config := tmp_path / "ckptsync.toml").write_text(
        'settle = 0\n[[run]]\nsource = "out/*"\ndest = "me/sweep-{name}"\n'
        '[[run]]\nsource = "out/special"\ndest = "me/special"\n'
    )
    cli("watch", "--config", config, "--", "mv", tmp_path / "late", out)
    pruned = cli_json("prune", "--config", config, "--keep", 1)
    assert [run["dest"] for run in pruned["runs"] if "error" not in run] == ["hf://me/sweep-late", "hf://me/special"]
    assert [steps(f"me/{name}") for name in ("sweep-late", "sweep-special", "sweep-unrelated")] == [[2], [], [2, 1]]


def test_the_root_s_card_lists_the_runs_until_a_run_or_a_person_writes_one(hub, out):
    from huggingface_hub import HfApi, hf_hub_download

    def card(repo):
        with open(hf_hub_download(repo, "README.md")) as file:  # noqa: PTH123
            return file.read()

    save(out, 1)
    for prefix in ("b", "a <x>"):
        push(out, f"me/sweep/{prefix}")
    assert "- [a &#60;x&#62;](./a%20%3Cx%3E/README.md)\n- [b](./b/README.md)\n" in card("me/sweep")
    assert "does not cover the runs below it" in push(out, "me/sweep").notes[0]
    assert "| checkpoint-1 |" in card("me/sweep")
    HfApi().upload_file(path_or_fileobj=b"Mine", path_in_repo="README.md", repo_id="me/sweep")
    push(out, "me/sweep/c")
    assert card("me/sweep") == "Mine"


def test_a_wildcard_without_a_name_or_without_a_match_is_refused(hub, out):
    assert "put {name} in DEST" in cli("watch", f"{out}/*", "me/sweep", code=2).stderr
    assert "matches no folder" in cli("push", f"{out}/*", "me/sweep/{name}", code=2).stderr
