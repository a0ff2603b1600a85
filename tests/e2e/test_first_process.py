"""ckptsync as a container's first process, in a PID namespace, with the start commands of docs/containers.md."""

import json
import os
import pty
import re
import shlex
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psutil
import pytest
from support import CKPTSYNC, ROOT, listed, save, until

NAMESPACE = ["unshare", "--map-root-user", "--pid", "--fork", "--mount-proc", "--kill-child"]
PAGE = (ROOT / "docs/containers.md").read_text().replace("\\\n", "")
IN_THE_DOCKERFILE = json.loads(re.search(r"^CMD (.*)", PAGE, re.MULTILINE)[1])
FOR_HF_JOBS = shlex.split(re.search(r"^hf jobs run .* me/trainer +(.*)", PAGE, re.MULTILINE)[1])
# It saves on its way out, and notes each signal.
TRAINER = """
import os, signal, sys
signals = {signal.SIGTERM, signal.SIGINT, signal.SIGUSR1}
signal.pthread_sigmask(signal.SIG_BLOCK, signals)
import support
step = int(os.environ.get("CKPTSYNC_RESUME", "-0").rpartition("-")[2]) + 1
open("started", "w").close()
while sent := signal.sigtimedwait(signals, 1 if os.path.exists(f"out/checkpoint-{step}") else 60):
    print(signal.Signals(sent.si_signo).name, file=open("signals", "a"), flush=True)
    if sent.si_signo != signal.SIGUSR1:
        support.save("out", step)
sys.exit(143)
"""


@pytest.fixture
def container(hub, tmp_path, monkeypatch):
    """Starts a command in a new namespace. Returns `unshare`, which exits as the first process does, and that one."""
    if not shutil.which("unshare") or subprocess.call([*NAMESPACE, "true"]):
        pytest.skip("this machine lets nobody make a PID namespace")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests"), prepend=os.pathsep)
    Path("train.py").write_text(TRAINER)
    started = []

    def start(*command, **options):
        started.append(outside := psutil.Popen([*NAMESPACE, *map(str, command)], **options))
        return outside, until(outside.children)[0]

    yield start
    for outside in started:
        if outside.poll() is None:
            outside.kill()
            outside.wait()


def test_each_start_command_sends_the_last_save_and_resumes_on_an_empty_disk(container):
    for step, command in enumerate((IN_THE_DOCKERFILE, FOR_HF_JOBS), 1):
        outside, first = container(*command)
        until(Path("started").exists)
        first.send_signal(signal.SIGUSR1)
        until(Path("signals").exists)
        first.terminate()
        assert (outside.wait(60), listed("me/run")[0]) == (143, (step, "intact"))
        assert Path("signals").read_text().split() == ["SIGUSR1", "SIGTERM"]
        subprocess.run(["rm", "-r", "out", "started", "signals", os.environ["XDG_STATE_HOME"]], check=True)


def test_ctrl_c_at_its_terminal_reaches_the_trainer_once(container):
    ours, theirs = pty.openpty()
    command = "setsid", "--ctty", CKPTSYNC, "watch", "out", "me/run", "--settle", 0, "--", "python", "train.py"
    outside, _ = container(*command, stdin=theirs)
    until(Path("started").exists)
    os.write(ours, b"\x03")
    assert (outside.wait(60), listed("me/run"), Path("signals").read_text()) == (143, [(1, "intact")], "SIGINT\n")
    os.close(ours)
    os.close(theirs)


@pytest.mark.parametrize(("ending", "code"), [("exit 7", 7), ("kill -KILL $$", 137)])
def test_orphans_are_reaped_and_the_exit_code_is_the_trainers(container, out, ending, code):
    save(out, 1)
    # A process has its folder in /proc until it is reaped.
    orphans = "for n in 1 2 3; do (sleep 0.1 & echo $! >> orphans); done"
    reaped = "for pid in $(cat orphans); do while [ -e /proc/$pid ]; do sleep 0.05; done; done"
    script = f"{orphans}; {reaped}; {ending}"
    outside, _ = container(CKPTSYNC, "watch", out, "me/run", "--settle", 0, "--", "sh", "-c", script)
    assert (outside.wait(60), listed("me/run")) == (code, [(1, "intact")])


def test_sigterm_ends_a_trainer_that_has_taken_the_daemons_place(container):
    command = CKPTSYNC, "watch", "out", "me/run", "--", "sh", "-c", "touch started; exec sleep 100"
    outside, first = container(*command, env=os.environ | {"HF_HUB_OFFLINE": "1"})
    until(Path("started").exists)
    first.terminate()
    assert outside.wait(60) == 143
