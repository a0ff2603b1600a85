"""What the live Hub is known to do, or may do: its limits, its wordings and its open questions."""

import os
from concurrent.futures import ThreadPoolExecutor

import pytest
from huggingface_hub import HfApi
from support import cli_json, contents, listed, lose_local_state, part, pulled, push, save, steps, tensors

import ckptsync

COMMIT = "POST .*/commit/main$"


def requests(hub, words):
    return sum(words in line for line in hub.stats()["log"])


@pytest.mark.parametrize(
    ("dest", "settings", "error"),
    [
        ("other/run", {}, ckptsync.NeedsPerson),
        ("hf://buckets/other/store", {}, ckptsync.NeedsPerson),
        ("me/run", {"scopes": "me=inference.write"}, ckptsync.NeedsPerson),
        ("acme/run", {"orgs": "Acme"}, ckptsync.NoCheckpoint),
    ],
)
def test_no_checkpoint_is_said_only_if_the_token_would_see_one(hub, tmp_path, dest, settings, error):
    hub.set(**settings)
    with pytest.raises(error, match="does not exist" if error is ckptsync.NoCheckpoint else "missing or private"):
        ckptsync.pull(dest, tmp_path / "back")


@pytest.mark.parametrize(
    ("status", "message", "error", "words"),
    [
        (
            403,
            "You need to setup automatic credit recharge in order to upload more data",
            ckptsync.NeedsPerson,
            "quota",
        ),
        (400, "It appears that one or more files contain valid Hugging Face secrets", ckptsync.NeedsPerson, "secrets"),
        (
            429,
            "You have exceeded the rate limit for repository commit creation",
            ckptsync.Unreachable,
            "limits commits",
        ),
    ],
)
def test_wordings(hub, out, status, message, error, words):
    hub.faults({"match": COMMIT, "do": status, "message": message, "times": -1, "retry_after": 3000})
    with pytest.raises(error, match=words):
        push(save(out, 1), "me/run")


def test_the_two_passing_conflicts_are_tried_again(dest, hub, out):
    creating = {
        "match": "POST /api/(repos/create|buckets/me/store)$",
        "message": "conflicting operation is in progress",
    }
    hub.faults(creating | {"do": 409}, {"match": "/api/buckets/.*/(batch|paths-info)", "do": 409, "times": 2})
    assert push(save(out, 1), dest).sent == ["checkpoint-1"]


@pytest.mark.parametrize("shards_v2", [False, True])
def test_a_stale_xet_cache_is_dropped(hub, out, shards_v2):
    hub.set(shards_v2=shards_v2)
    push(folder := save(out, 1, size=500_000), "me/run")
    HfApi().delete_repo("me/run")
    hub.forget_chunks()
    push(folder, "me/run")
    assert pulled("me/run") == contents(folder)


def test_a_refusal_to_read_what_is_not_committed_costs_one_request(hub, out):
    hub.set(reads_uncommitted=False, rate=0)
    for rank in range(3):
        tensors(out / f"step-1/model-rank{rank}.safetensors", rank)
    push(out, "me/run", node="0/1")
    assert requests(hub, "xet-read-token") == 1
    assert listed("me/run") == [(1, "intact")] and requests(hub, "reconstructions") <= 3


def test_a_tag_that_cannot_be_listed_by_its_id_still_keeps_its_objects(hub, out):
    push(save(out, 1), "me/run", keep=1)
    HfApi().create_tag("me/run", tag="v1", tag_message="Annotated")
    hub.set(lists_tags_by_id=False)
    assert (push(save(out, 2), "me/run").bytes_reclaimed, steps("me/run")) == (0, [2])


def test_gitattributes_stops_growing_after_the_first_checkpoint(hub, out, passing):
    def sizes():
        return [
            HfApi().get_paths_info("me/run", ".gitattributes", revision=ref)[0].size for ref in ("main", "verified")
        ]

    seen = []
    for step in (1, 2):
        for name in (f"sampler_{step}.state", ".seed", f"d/{step:032x}"):
            (path := save(out, step) / name).parent.mkdir(exist_ok=True)
            path.write_bytes(b"\0" + os.urandom(20))
        push(out / f"checkpoint-{step}", "me/run", **passing)
        seen.append(sizes())
    assert seen[0] == seen[1]


def test_a_checkpoint_of_many_files_comes_and_goes_in_small_commits_and_is_never_listed_in_part(hub, out, monkeypatch):
    def paths():
        return [
            path for path in HfApi().list_repo_files("me/run") if path.startswith("checkpoint-1") or "unlisted" in path
        ]

    folder = save(out, 1)
    for number in range(1_100):
        (folder / f"{number}.txt").write_text(str(number % 300))
    hub.set(commit_files=1_010, page=1_000)
    hub.faults({"match": COMMIT, "do": 418, "skip": 1, "times": -1})
    with pytest.raises(ckptsync.Error):
        push(folder, "me/run", keep=1)
    assert paths() and steps("me/run") == []

    hub.faults()
    lose_local_state()
    assert push(folder, "me/run", keep=1, health="off").checkpoints[0].path == "checkpoint-1"
    hub.reset()
    assert pulled("me/run") == contents(folder) and requests(hub, "/resolve/") < 250

    hub.faults({"match": COMMIT, "do": 418, "skip": 2, "times": -1})
    with pytest.raises(ckptsync.Error):
        push(save(out, 2), "me/run")
    assert paths() and listed("me/run") == [(2, "intact")]
    hub.faults()
    ckptsync.prune("me/run")
    assert paths() == [] and hub.stats()["stored"] < 90_000


def test_nodes_that_are_ready_at_once_commit_one_after_another(hub, tmp_path, node_push, monkeypatch):
    folders = [part(tmp_path, node, 1) for node in range(4)]
    monkeypatch.setenv("CKPTSYNC_TURN", "20")
    hub.set(commit_time=0.3)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda node: node_push(folders[node], "me/run", node, of=4), range(4)))
    titles = [commit["title"] for commit in hub.stats()["commits"]]
    # Node 0 cannot know at first that its disk is its own.
    assert titles[:5] == [f"Add part {node} of step-1" for node in (0, 1, 2, 3, 0)]
    assert listed("me/run") == [(1, "intact")] and requests(hub, "/commit/") <= 2 * 4


@pytest.mark.parametrize("is_harsh", [False, True])
def test_doctor_live_runs_the_job_asks_its_questions_and_leaves_nothing(dest, hub, warm_forward, is_harsh):
    if is_harsh:
        hub.set(reads_uncommitted=False, lists_tags_by_id=False, shards_v2=True)
    python = ["--check-python", "false"] * (is_harsh or "buckets" in dest)
    checks = cli_json("doctor", "--live", dest, *python)["checks"]
    said = "\n".join(check["message"] for check in checks)
    assert f"checkpoint-3 is {'intact' if python else 'verified'}, and " in said and "every byte is as it was" in said
    assert f"before it is committed? {'no' if is_harsh else 'yes'}" in said and hub.token not in said
    assert said.count("? no (") == is_harsh * (1 if "buckets" in dest else 2), said
    assert (checks[-1]["check"], hub.stats()["stored"]) == ("delete", 0)
