"""One line gets the real Trainer through kills, a NaN and a divergence, on one rank and on two."""

import json
import shutil
import sys

import pytest
from support import ROOT, cli, free_port, listed, lose_local_state

import ckptsync

LINE = "--keep", 2, "--resume", "--restarts", 3, "--if-bad", "rollback", "--device", "none", "--settle", 0.1


@pytest.fixture(params=[1, 2], ids=["one rank", "torchrun"])
def night(request, watch, tmp_path):
    """Runs the line once, and returns its log."""

    def night(*mishaps, dest="me/run", flags=(), code=0):
        two = [
            "-m",
            "torch.distributed.run",
            "--nproc-per-node=2",
            "--master-addr=127.0.0.1",
            f"--master-port={free_port()}",
        ]
        trainer = sys.executable, *two * (request.param == 2), ROOT / "tests/replays/night.py", "out", *mishaps
        daemon = watch("out", dest, *LINE, *flags, "--", *trainer, cwd=tmp_path)
        assert daemon.wait(200) in ((code,) if code is not None else (1, 137))
        return "".join(daemon.lines)

    return night


def result(folder):
    return json.loads((folder / "result.json").read_text())


def starts(folder):
    return [json.loads(line)["from"] for line in (folder / "starts.jsonl").read_text().splitlines()]


def lose_the_disk(folder):
    shutil.rmtree(folder / "out")
    lose_local_state()


def test_a_run_that_loses_its_disk_three_times_ends_as_one_that_did_not(night, tmp_path):
    night(dest="me/calm")
    calm = result(tmp_path)
    (tmp_path / "result.json").unlink()
    for step in (15, 37, 61):
        lose_the_disk(tmp_path)
        assert "trainer failed" in night(f"kill:{step}", flags=("--restarts", 0), code=None)
    lose_the_disk(tmp_path)
    night()
    assert starts(tmp_path)[1:] == [None, "checkpoint-10", "checkpoint-30", "checkpoint-60"]
    assert (result(tmp_path), listed("me/run")) == (calm, [(80, "intact"), (70, "intact")])


@pytest.mark.parametrize("night", [1], indirect=True)
def test_a_finished_job_that_is_started_again_changes_nothing(night, tmp_path):
    night()
    stored = ckptsync.list_checkpoints("me/run")
    assert all("checkpoint-81 is not sent" in night() for _ in range(2))
    assert starts(tmp_path)[1:] == ["checkpoint-80"] * 2 and ckptsync.list_checkpoints("me/run") == stored


@pytest.mark.parametrize("fault", ["nan:34", "diverge:34"])
def test_a_passing_fault_is_rolled_back(night, tmp_path, fault):
    assert "rolled back" in night(fault)
    assert starts(tmp_path) == [None, "checkpoint-30"] and result(tmp_path)["loss"] < 3
    assert listed("me/run") == [(80, "intact"), (70, "intact")]
    assert [start["ending"] for start in ckptsync.receipt("me/run")["segments"]] == ["went bad", "finished"]


def test_a_lasting_fault_ends_after_its_tries_with_the_last_good_checkpoint(night, tmp_path):
    log = night("nan:34:9", flags=("--restarts", 2), code=4)
    assert starts(tmp_path) == [None, "checkpoint-30", "checkpoint-20"]
    assert "after 2 more starts, from checkpoint-30, checkpoint-20; checkpoint-30 is the last good" in log
    lose_the_disk(tmp_path)
    assert cli("resume", "me/run", tmp_path / "out").stdout.strip() == str(tmp_path / "out/checkpoint-30")
