"""`watch` around a trainer: --resume, --restarts, --if-bad, --on-bad and --stalled."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest
from support import CKPTSYNC, ROOT, cli, cli_json, listed, push, save, steps, until

import ckptsync

TRAINER = sys.executable, ROOT / "tests/replays/scripted.py"
QUICK = "--settle", 0, "--device", "none", "--keep", 2


@pytest.fixture
def job(hub, out, tmp_path, watch, webhook, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def job(flags, *script, dest="me/run", **env):
        env |= {"CKPTSYNC_WEBHOOK": webhook[0]}
        return watch("out", dest, *QUICK, *flags.split(), "--", *TRAINER, *script, cwd=tmp_path, env=env)

    return job


def starts():
    return [json.loads(line) for line in Path("starts.jsonl").read_text().splitlines()]


def resumed_from():
    return [int(start.get("resume", "-0").rpartition("-")[2]) for start in starts()]


def alerts(webhook):
    return [body["event"] for body in webhook[1] if body["event"] not in ("rejected", "suspect")]


def is_gone(pid_file):
    try:
        return psutil.Process(int(Path(pid_file).read_text())).status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.anywhere
def test_resume_gives_the_path_and_a_finished_job_may_be_started_again(job, out, dest):
    assert job("--resume", "good good", dest=dest, CKPTSYNC_RESUME="inherited-7").wait() == 0
    shutil.rmtree(out)
    assert job("--resume --restarts 2 --if-bad rollback", "", dest=dest).wait() == 0
    assert starts() == [{}, {"resume": str(out / "checkpoint-2")}]
    assert listed(dest) == [(2, "intact"), (1, "intact")]


def test_resume_fails_as_the_command_would_and_starts_no_trainer(job, hub):
    hub.faults({"match": "/api/", "do": 500, "times": -1})
    assert job("--resume", "good").wait() == 5 and not Path("starts.jsonl").exists()


def test_resume_makes_the_repo_that_a_login_cannot_prove_to_be_missing(job, hub):
    hub.set(oauth=True)
    assert (job("--resume", "good").wait(), steps("me/run")) == (0, [1])


def test_an_empty_source_beside_checkpoints_is_news_before_training_begins(job, webhook, tmp_path):
    push(save(tmp_path / "earlier", 5), "me/run")
    daemon = job("", "wait")
    until(Path("starts.jsonl").exists)
    assert alerts(webhook) == ["not resumed"] and "--resume" in daemon.wait_for("not resumed")["reason"]
    daemon.stop()


def test_restarts_are_counted_afresh_after_each_new_checkpoint(job, webhook):
    script = "good rank torn signal:SIGKILL", "good exit:1", "good exit:1", "exit:7"
    assert job("--restarts 1", *script).wait() == 7
    assert resumed_from() == [0, 1, 2, 3] and [start.get("attempt") for start in starts()] == [None, "1", "2", "3"]
    assert is_gone("rank.pid") and listed("me/run") == [(3, "intact"), (2, "intact")]
    assert alerts(webhook) == ["trainer failed"] * 4 + ["gave up"]
    endings = [(s["exit_code"], s.get("first_step"), s["ending"]) for s in ckptsync.receipt("me/run")["segments"]]
    assert endings == [(137, 1, "failed"), (1, 2, "failed"), (1, 3, "failed"), (7, None, "failed")]


def test_a_crash_is_news_and_the_run_is_not_called_safe(job, webhook):
    assert (job("", "good exit:3").wait(), alerts(webhook)) == (3, ["trainer failed"])
    assert "training has ended, as the trainer exited with 3" in cli("status", "--check", code=4).stdout


def test_a_restart_without_resume_takes_no_other_runs_checkpoint(job, tmp_path):
    push(save(tmp_path / "earlier", 5), "me/run")
    assert job("--restarts 1", "exit:1", "good").wait() == 0
    assert resumed_from() == [0, 0] and sorted(steps("me/run")) == [1, 5]


def test_saves_that_cannot_be_judged_are_not_moved_away_for_a_start_from_scratch(hub, out, watch, tmp_path):
    script = "for n in 1 2; do mkdir out/checkpoint-$n; echo $n > out/checkpoint-$n/model.xyz; done; exit 1"
    daemon = watch("out", "me/run", "--restarts", 2, "--", "sh", "-c", script, cwd=tmp_path)
    assert daemon.wait() == 4 and "cannot be started again" in daemon.seen("gave up")[0]["reason"]
    assert sorted(path.name for path in out.iterdir()) == ["checkpoint-1", "checkpoint-2"]


def test_a_restart_does_not_wait_for_a_hub_that_is_down(job, hub):
    hub.faults({"match": "/api/", "do": 503, "times": -1})
    daemon = job("--restarts 1 --if-bad rollback", "good exit:1", "good nan wait", "good wait")
    until(lambda: Path("out/checkpoint-3/trainer_state.json").exists() and len(starts()) == 3)
    hub.faults()
    daemon.wait_for("intact", checkpoint="checkpoint-3")
    daemon.stop()
    assert resumed_from() == [0, 1, 2]


@pytest.mark.parametrize("how", ["to watch", "to the trainer", "in the pause", "a warning"])
def test_a_stop_that_was_asked_for_is_not_restarted(job, webhook, how):
    script = {"to the trainer": "good signal:SIGTERM", "in the pause": "good exit:1"}.get(how, "good wait")
    daemon = job("--restarts 3", script)
    daemon.wait_for("trainer failed" if how == "in the pause" else "intact")
    if how != "to the trainer":
        daemon.process.send_signal(signal.SIGUSR1 if how == "a warning" else signal.SIGTERM)
    assert daemon.wait() and len(starts()) == 1 and steps("me/run") == [1]
    assert alerts(webhook) == ["trainer failed"] * (how == "in the pause")


# It needs a while to save on a signal, prints meanwhile, and has a worker that no signal may reach before that.
SAVES_ON_ITS_WAY_OUT = """
import signal, subprocess
signals = {signal.SIGTERM, signal.SIGUSR1}
worker = subprocess.Popen(["sleep", "60"], start_new_session=True)
signal.signal(signal.SIGUSR1, print)
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
import support
open("started", "w").close()
signal.sigwait(signals)
assert not signal.sigtimedwait(signals, 1.5) and worker.poll() is None
print(end=" ", flush=True)
support.save("out", 1)
worker.kill()
"""


@pytest.mark.parametrize(
    ("script", "number", "send", "code"),
    [
        ("(trap '' TERM; exec sleep 40 >&- 2>&-) & python train.py | tee log; true", signal.SIGTERM, os.kill, 143),
        ("sh -c 'python train.py; true' | tee log; true", signal.SIGUSR1, os.kill, 0),
        ("python train.py > log; true", signal.SIGTERM, os.killpg, 143),
    ],
)
def test_a_trainer_behind_a_script_is_signalled_once_and_waited_for(
    hub, tmp_path, monkeypatch, script, number, send, code
):
    (tmp_path / "train.py").write_text(SAVES_ON_ITS_WAY_OUT)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    command = [CKPTSYNC, "watch", "out", "me/run", *map(str, QUICK), "--restarts", "1", "--", "sh", "-c", script]
    with subprocess.Popen(command, cwd=tmp_path, start_new_session=True) as daemon:
        until((tmp_path / "started").exists)
        send(daemon.pid, number)
        assert (daemon.wait(30), steps("me/run")) == (code, [1])


@pytest.mark.parametrize("fault", ["nan wait", "zeroed zeroed wait", "nan", "nan exit:1"])
def test_a_rollback_ends_all_ranks_and_keeps_nothing_bad(job, webhook, fault):
    ranks = "rank" if fault == "nan wait" else ""
    assert job("--if-bad rollback --restarts 1", f"good good {ranks} {fault}", "good good good").wait() == 0
    assert resumed_from() == [0, 2] and starts()[1]["rollbacks"] == "1" and (not ranks or is_gone("rank.pid"))
    assert listed("me/run") == [(5, "intact"), (4, "intact")] and alerts(webhook) == ["rolled back"]
    assert [*Path("out/.ckptsync-set-aside").glob("*/checkpoint-3/model.safetensors")]


def test_a_rollback_passes_over_the_first_suspect_though_none_is_stored(job, hub):
    hub.faults({"match": "POST /v1/xorbs/", "do": "hang", "times": -1})
    daemon = job("--if-bad rollback", "good good rotate:1 zeroed rotate:2 zeroed wait", "good")
    daemon.wait_for("rolled back", 20)
    hub.faults()
    assert (daemon.wait(), resumed_from(), listed("me/run")) == (0, [0, 2], [(3, "intact"), (2, "intact")])


def test_a_stop_during_a_rollback_is_heeded(job):
    daemon = job("--if-bad rollback", "good rank nan wait", "good")
    daemon.wait_for("went bad")
    time.sleep(1)
    assert daemon.stop() and len(starts()) == 1


def test_the_very_same_bad_save_is_rolled_back_again(job):
    daemon = job("--if-bad rollback --restarts 1", "good nan", "nan", SAME_BYTES="1")
    assert (daemon.wait(), resumed_from()) == (4, [0, 1]) and daemon.seen("gave up")
    assert not Path("out/checkpoint-2").exists()


def test_a_trainer_with_a_new_folder_for_each_start_ends_safe(job):
    daemon = job("--if-bad rollback", "good nan", "good good", FOLDER="out/version_{}")
    assert (daemon.wait(), resumed_from(), daemon.seen("went back")) == (0, [0, 1], [])
    cli("status", "--check")


def test_no_second_trainer_is_started_beside_one_whose_watch_was_killed(job):
    first = job("--resume", "good rank wait:6")
    first.wait_for("intact")
    until(Path("rank.pid").exists)
    first.process.kill()
    first.process.wait()
    second = job("--resume", "good")
    code = second.wait()
    os.kill(int(Path("rank.pid").read_text()), signal.SIGKILL)
    assert code == 2 and "still runs" in "".join(second.lines) and len(starts()) == 1


def test_one_suspect_is_not_acted_on(job):
    assert job("--if-bad rollback", "good good zeroed good").wait() == 0 and len(starts()) == 1


def test_a_rollback_waits_for_no_upload_and_finds_a_good_save_in_the_spool(job, hub):
    hub.faults({"match": "POST /v1/xorbs/", "do": "hang", "times": -1})
    daemon = job("--if-bad rollback", "good rotate:1 nan wait", "good")
    daemon.wait_for("rolled back", 20)
    hub.faults()
    assert (daemon.wait(), resumed_from(), listed("me/run")) == (0, [0, 1], [(2, "intact"), (1, "intact")])


def test_a_bad_first_save_is_rolled_back_to_the_beginning(job):
    assert job("--if-bad rollback", "nan wait", "good good").wait() == 0
    assert resumed_from() == [0, 0] and listed("me/run") == [(2, "intact"), (1, "intact")]


def test_a_fault_that_comes_back_goes_one_further_back_and_then_gives_up(job, webhook, out):
    daemon = job("--if-bad rollback --restarts 3", "good good nan wait", "nan wait", "good nan wait", "nan wait")
    assert daemon.wait() == 4 and resumed_from()[:3] == [0, 2, 1]
    assert alerts(webhook) == ["rolled back"] * 3 + ["gave up"]
    assert "after 3 more starts, from checkpoint-2, checkpoint-1" in daemon.seen("gave up")[0]["reason"]
    shutil.rmtree(out)
    assert cli_json("resume", "me/run", out)["step"] == 2


def test_stop_ends_the_trainer_and_leaves_the_folder(job, webhook, out):
    assert job("--if-bad stop --restarts 3", "good nan wait").wait() == 4
    assert len(starts()) == 1 and listed("me/run") == [(2, "rejected"), (1, "intact")]
    assert alerts(webhook) == ["trainer stopped"] and (out / "checkpoint-2").exists()


def test_on_bad_runs_once_and_before_the_upload_is_over(hub, out, watch, tmp_path):
    (script := tmp_path / "note.sh").write_text(f'echo "$CKPTSYNC_NAME $CKPTSYNC_STATUS" >> {tmp_path}/noted\n')
    hub.faults({"match": "POST /v1/xorbs/", "do": "hang", "times": -1})
    daemon = watch(out, "me/run", *QUICK, "--on-bad", f"sh {script}")
    save(out, 1, nan=True)
    daemon.wait_for("on-bad done", 20)
    hub.faults()
    daemon.wait_for("rejected")
    daemon.stop()
    assert (tmp_path / "noted").read_text() == "checkpoint-1 rejected\n"


def test_a_save_that_only_its_forward_pass_rejects_is_acted_on_before_the_upload(job, hub, passing):
    passing["check_python"].write_text("""#!/bin/sh\nread request; echo '{"outcome": "failed", "reason": "no"}'\n""")
    hub.faults({"match": "POST /v1/xorbs/", "do": "hang", "times": -1})
    daemon = job(
        f"--if-bad stop --device cpu --loader {passing['loader']} --check-python {passing['check_python']}", "good wait"
    )
    daemon.wait_for("trainer stopped", 20)
    hub.faults()
    assert daemon.wait() == 4


def test_a_stalled_trainer_is_restarted_only_with_the_flag(job, webhook):
    assert job("--stalled 2s", "good wait", "good").wait() == 0
    assert resumed_from() == [0, 1] and alerts(webhook)[0] == "stalled"
    assert [start["ending"] for start in cli_json("status")["runs"][0]["starts"]] == ["stalled", "finished"]


def test_a_run_has_stalled_after_several_of_its_usual_intervals(job, webhook):
    daemon = job("--restarts 1", "good good good wait")
    assert daemon.wait_for("stalled")["reason"] == "no save has come for 30 s"
    until(lambda: alerts(webhook) == ["stalled"])
    assert "safe, but no save has come" in cli("status").stdout
    assert (daemon.stop(), len(starts())) == (143, 1)


def test_offline_the_flags_work_from_the_folder_alone(job, out):
    save(out, 4)
    assert job("--resume", "good", HF_HUB_OFFLINE="1").wait() == 0
    assert job("--resume --restarts 1", "", "good exit:1", "", HF_HUB_OFFLINE="1").wait() == 0
    assert resumed_from() == [4, 5, 6]


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("out me/run --resume", "--resume needs a trainer"),
        ("out me/run --restarts 2", "--restarts needs a trainer"),
        ("out me/run --if-bad stop", "--on-bad"),
        ("out me/run --restarts -1 -- true", "--restarts"),
        ("out me/run --if-bad retry -- true", "rollback"),
        ("out me/run --node 0/2 --restarts 2 -- true", "one `ckptsync watch` around srun or torchrun"),
        ("out/* hf://me/sweep/{name} --resume -- true", "the trainer of one run"),
    ],
)
def test_a_flag_that_cannot_work_is_refused(hub, tmp_path, words, cause):
    assert cause in cli("watch", *words.split(), cwd=tmp_path, code=2).stderr
