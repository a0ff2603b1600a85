"""Disks with no locks or with other clocks, little memory, and tokens that see or may do less than they seem to."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import pytest
import torch
from huggingface_hub import HfApi
from safetensors.torch import save_file
from support import CKPTSYNC, cli, contents, listed, push, save, steps, until

import ckptsync
from ckptsync.source.spool import choose_home
from ckptsync.util import scratch

NO_LOCKS = """
import fcntl, os, socket
fcntl.flock = fcntl.lockf = lambda *_: None
socket.gethostname = lambda: f"node{os.getpid()}"
"""
LITTLE_MEMORY = """
import os, pathlib
read = pathlib.Path.read_text
pathlib.Path.read_text = lambda self, *a, **k: read(
    pathlib.Path(os.environ["MEMINFO"]) if str(self) == "/proc/meminfo" else self, *a, **k
)
"""
NO_LINKS = """
import errno, os
def refuse(*_, **__):
    raise OSError(errno.ENOSYS, "Function not implemented")
rename = os.rename
os.link = refuse
os.rename = lambda a, b, **k: (refuse if "mount" in str(a) else rename)(a, b, **k)
"""


@pytest.fixture
def machine(tmp_path):
    """The environment of a process that first runs this code."""

    def machine(code):
        (tmp_path / "site").mkdir(exist_ok=True)
        (tmp_path / "site/sitecustomize.py").write_text(code)
        return {"PYTHONPATH": os.pathsep.join([str(tmp_path / "site"), os.environ["PYTHONPATH"]])}

    return machine


def started(*arguments, env):
    return subprocess.Popen([CKPTSYNC, *map(str, arguments)], env=os.environ | env, stdout=subprocess.DEVNULL)


@pytest.mark.parametrize("command", ["pull", "resume"])
def test_all_ranks_fetch_at_once_with_no_lock_and_the_bytes_come_once(hub, out, tmp_path, machine, command):
    push(folder := save(out, 1, size=4_000_000), "me/run")
    hub.reset()
    hub.set(rate=8e6)
    ranks = [started(command, "me/run", tmp_path / "new", env=machine(NO_LOCKS)) for _ in range(3)]
    assert [rank.wait() for rank in ranks] == [0, 0, 0]
    assert contents(tmp_path / "new") == contents(folder if command == "pull" else out)
    assert hub.stats()["bytes_down"] < 10_000_000 and not [*tmp_path.rglob(".ckptsync-*")]


@pytest.mark.parametrize("command", ["pull", "resume"])
def test_a_rank_that_stands_still_holds_up_and_harms_nobody(hub, out, tmp_path, machine, command):
    push(folder := save(out, 1, size=2_000_000), "me/run")
    hub.set(rate=2e6)
    env = machine(NO_LOCKS) | {"CKPTSYNC_LEASE": "1"}
    sleeper = started(command, "me/run", tmp_path / "new", env=env)
    until(lambda: [*tmp_path.rglob(".ckptsync-pull-*/*/files/*")])
    sleeper.send_signal(signal.SIGSTOP)
    code = started(command, "me/run", tmp_path / "new", env=env).wait()
    sleeper.send_signal(signal.SIGCONT)
    assert (code, sleeper.wait(), listed("me/run")) == (0, 0, [(1, "intact")])
    assert contents(tmp_path / "new") == contents(folder if command == "pull" else out)


def test_another_nodes_download_in_a_shared_home_is_left_alone(tmp_path, machine):
    code = f"import pathlib, ckptsync.util.scratch as s\nwith s.download_folder(pathlib.Path({str(tmp_path)!r})): pass"
    with scratch.download_folder(tmp_path) as folder:
        (folder / "model.bin").touch()
        subprocess.run([sys.executable, "-c", code], env=os.environ | machine(NO_LOCKS), check=True)
        assert (folder / "model.bin").exists()


def test_a_spool_needs_renames_and_is_placed_only_where_links_work(hub, out, tmp_path, machine):
    (tmp_path / "mount").mkdir()
    said = cli("push", save(out, 1), "me/run", "--spool", tmp_path / "mount/spool", env=machine(NO_LINKS), code=2)
    assert "cannot be renamed" in said.stderr
    state = Path("/dev/shm")
    code = f"from ckptsync.source.spool import *; print(choose_home(Path({str(out / 'a/b')!r}), Path('{state}'), None))"
    (out / "a/b").mkdir(parents=True)
    without_links = subprocess.check_output([sys.executable, "-c", code], env=os.environ | machine(NO_LINKS), text=True)
    assert choose_home(out / "a/b", state, None).parent == out / "a" and without_links.strip() == f"{state}/spool"


@pytest.mark.parametrize(("late", "is_sent"), [(0.1, True), (1, True), (2, True), (10, False)])
def test_a_shard_may_be_a_little_later_than_its_metadata(hub, out, late, is_sent):
    import torch.distributed.checkpoint as dcp

    dcp.save({"weight": torch.randn(8, 8)}, checkpoint_id=(folder := out / "step-1"))
    written_at = (folder / ".metadata").stat().st_mtime + 0.01
    os.utime(folder / ".metadata", (written_at,) * 2)
    os.utime(folder / "__0_0.distcp", (written_at + late,) * 2)
    cli("watch", out, "me/run", "--", "true", code=0 if is_sent else 4)
    assert steps("me/run") == [1] * is_sent


def test_with_little_memory_a_pass_and_a_large_transfer_wait(hub, out, tmp_path, machine, passing):
    (meminfo := tmp_path / "meminfo").write_text("MemAvailable:  300000 kB\n")
    env = machine(LITTLE_MEMORY) | {"MEMINFO": str(meminfo)}
    checks = "--loader", passing["loader"], "--check-python", passing["check_python"]
    cli("push", save(out, 1), "me/run", *checks, env=env)
    [checkpoint] = ckptsync.list_checkpoints("me/run")
    assert checkpoint.status == "intact" and "too little memory" in checkpoint.reason
    save_file({"w": torch.ones(18_000_000)}, tmp_path / "large.safetensors")
    assert "to spare" in cli("push", tmp_path / "large.safetensors", "me/large", env=env, code=5).stderr
    meminfo.write_text("MemAvailable:  8000000 kB\n")
    cli("push", out / "checkpoint-1", "me/run", *checks, env=env)
    assert listed("me/run") == [(1, "verified")]


def test_a_pass_gives_way_when_the_trainer_grows(hub, out, tmp_path, machine, passing):
    (meminfo := tmp_path / "meminfo").write_text("MemAvailable:  8000000 kB\n")
    low, high = (f"echo 'MemAvailable:  {kb} kB' > {meminfo}.new; mv {meminfo}.new {meminfo}" for kb in (9000, 9000000))
    script = f'#!/bin/sh\n{low}\nsetsid sh -c "sleep 0.5; {high}" >/dev/null &\nsleep 20\n'
    passing["check_python"].write_text(script)
    checks = "--loader", passing["loader"], "--check-python", passing["check_python"]
    cli("push", save(out, 1), "me/run", *checks, env=machine(LITTLE_MEMORY) | {"MEMINFO": str(meminfo)})
    assert "too little memory" in ckptsync.list_checkpoints("me/run")[0].reason


@pytest.mark.parametrize(
    ("dest", "account", "code"),
    [
        ("me/run", {"oauth": True}, 6),
        ("acme/run", {"orgs": "acme=no_access"}, 6),
        ("acme/run", {"orgs": "acme=no_access", "scopes": "acme=repo.content.read"}, 6),
        ("acme/run", {"orgs": "acme=read"}, 3),
    ],
)
def test_no_checkpoint_needs_a_token_that_is_known_to_see_the_repo(hub, out, dest, account, code):
    hub.set(**account)
    cli("resume", dest, out, code=code)


@pytest.mark.hub
def test_a_login_that_nothing_will_refresh_is_named_at_the_start(hub, out, tmp_path):
    import huggingface_hub

    (tmp_path / "token").write_text(hub.token)
    login = f"[login]\nhf_token = {hub.token}\nrefresh_token = made-up\nexpires_at = {int(time.time()) + 86400}\n"
    (tmp_path / "stored_tokens").write_text(login)
    env = {"HF_TOKEN": "", "HF_TOKEN_PATH": str(tmp_path / "token")}
    said = cli("watch", out, "me/run", "--", "true", env=env, code=None).stderr
    assert ("expires in 24 h" in said) == huggingface_hub.__version__.startswith("0.")
    copied = env | {"HF_TOKEN": hub.token}
    assert "expires in 24 h" in cli("doctor", out, "me/run", "--device", "none", env=copied).stdout


def test_a_token_that_cannot_be_had_needs_a_person(hub):
    env = {"HF_TOKEN": "", "HF_OIDC_RESOURCE": "me/run"}
    assert "HF_OIDC_RESOURCE" in cli("list", "me/run", env=env, code=6).stderr


def test_a_refusal_that_lasts_while_the_head_stands_still_is_no_race(hub, out):
    push(save(out, 1), "me/run")
    hub.faults({"match": "POST .*/commit/", "do": 412, "times": -1, "message": "no, thanks"})
    with pytest.raises(ckptsync.Unreachable, match=r"nobody else commits \(no, thanks\)"):
        push(save(out, 2), "me/run")


def test_a_403_on_a_block_is_a_token_once_and_then_perhaps_the_quota(hub, out):
    hub.faults({"match": "POST /v1/xorbs/", "do": 403})
    push(save(out, 1), "me/run")
    hub.faults({"match": "POST /v1/xorbs/", "do": 403, "times": -1})
    with pytest.raises(ckptsync.NeedsPerson, match="quota may be full"):
        push(save(out, 2), "me/run")


def test_a_token_that_only_reads_verifies_without_recording(hub, out, dest):
    push(save(out, 1), dest)
    hub.set(read_only=True)
    assert "not recorded" in cli("verify", dest).stderr
    assert ckptsync.verify_all(dest).problems == []
    place, prefix = ("buckets/me/store", "run/") if "buckets" in dest else (dest, "")
    hub.damage(place, f"{prefix}{ckptsync.list_checkpoints(dest)[0].path.rpartition('/')[2]}/model.safetensors")
    assert "differs from the manifest" in cli("verify", dest, code=4).stderr


@pytest.mark.parametrize("parent", ["hf://me/sweep", "hf://buckets/me/store/sweep"])
def test_runs_takes_about_one_request_for_each(hub, out, parent):
    def requests(count):
        for number in range(count - 4, count):
            push(save(out / str(number), 1), f"{parent}/{number}")
        hub.reset()
        assert [run.checkpoints for run in ckptsync.runs(parent)] == [1] * count
        return len(hub.stats()["log"])

    few, many = requests(4), requests(8)
    assert many - few <= (9 if "buckets" in parent else 5)


def test_runs_does_not_list_a_large_bucket_of_other_files(hub, out):

    hub.set(page=10)
    for name in ("me/data", "me/mixed"):
        HfApi().create_bucket(name)
        HfApi().batch_bucket_files(name, add=[(b"data", f"data/{number}.txt") for number in range(200)])
    push(save(out, 1), "hf://buckets/me/mixed/runs/a")
    hub.reset()
    assert [run.dest for run in ckptsync.runs()] == ["hf://buckets/me/mixed/runs/a"]
    assert sum("/me/data/" in line for line in hub.stats()["log"]) <= 4


def test_a_download_takes_one_reconstruction_for_each_64_mb(hub, out, tmp_path):
    push(folder := save(out, 1, size=120_000_000, optimizer=False), "me/run", read_back="sampled")
    hub.reset()
    ckptsync.pull("me/run", tmp_path / "back", max_rate="200MB")
    assert sum("reconstruction" in line for line in hub.stats()["log"]) == 2
    assert contents(tmp_path / "back") == contents(folder)
