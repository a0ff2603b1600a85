"""`demo`: the real daemon and a real Trainer against a loopback Hub. The user's endpoint and token are never used."""

import importlib.util
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from ckptsync.errors import Error, UsageError
from ckptsync.testing import LoopbackHub
from ckptsync.util import text

_REPO = "demo/run"
_NIGHT = ("watch", "night", "demo/night", "--keep", "2", "--resume", "--restarts", "3", "--if-bad", "rollback")
_PYTHON = [sys.executable, "-P", "-m"]


def show() -> None:
    if missing := [name for name in ("torch", "transformers", "accelerate") if not importlib.util.find_spec(name)]:
        raise UsageError(f"The demo trains a small model, and {missing[0]} is missing; install 'ckptsync[torch]'.")
    with tempfile.TemporaryDirectory(prefix="ckptsync-demo-") as scratch, LoopbackHub() as hub:
        env = hub.env(Path(scratch, "home")) | {"CUDA_VISIBLE_DEVICES": "", "CKPTSYNC_WEBHOOK": ""}

        def start(*command: str, **pipes: int) -> subprocess.Popen[str]:
            return subprocess.Popen([*_PYTHON, *command], env=env, cwd=scratch, text=True, **pipes)  # type: ignore[call-overload,no-any-return]

        _say(f"A loopback Hub is at {hub.url}. Trainer saves five times and keeps one.")
        _say("The fourth save has a NaN. The fifth is finite and runs, but part of one matrix is zeros.\n")
        _say(f"$ ckptsync watch out {_REPO} --keep 2")
        daemon = start(
            "ckptsync", "watch", "out", _REPO, "--keep", "2", "--settle", "0.2", "--json", stderr=subprocess.PIPE
        )
        trainer = start("ckptsync.demo.trainer", stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        try:
            freed = _follow(trainer, daemon)
            _say(f"\n$ ckptsync list {_REPO}")
            if start("ckptsync", "list", _REPO).wait():
                raise Error("The demo could not list its run; see the message above.")
            _say(f"\nThe Hub stores {text.size(hub.stats()['stored'])}, and {text.size(freed)} was freed.")
            _say(f'\n>>> AutoModelForCausalLM.from_pretrained("{_REPO}", revision="verified")')
            if not (loaded := trainer.communicate(f"{_REPO}\n")[0].strip()) or trainer.returncode:
                raise Error("The demo could not load the verified revision; see the message above.")
            _say(loaded)
        finally:
            for process in (trainer, daemon):
                process.kill()
                process.communicate() if process is daemon else process.wait()
        _say("\nNow ckptsync runs the trainer itself. A NaN gets into its weights at step 25.\n")
        _say(f"$ ckptsync {' '.join(_NIGHT)} -- python train.py")
        quick = "--settle", "0.2", "--device", "none", "--json"
        command = "ckptsync", *_NIGHT, *quick, "--", *_PYTHON, "ckptsync.demo.trainer", "night"
        with start(*command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as night:
            _follow_the_night(night)
        _say(f"\n$ ckptsync list {_NIGHT[2]}")
        if night.returncode or start("ckptsync", "list", _NIGHT[2]).wait():
            raise Error("The demo's second run did not end well; see the messages above.")


def _follow_the_night(watch: subprocess.Popen[str]) -> None:
    assert watch.stdout
    for line in watch.stdout:
        event = json.loads(line) if line.startswith("{") else None
        if not event:
            _say(f"  trainer   {line.strip()}")
        elif event["event"] in ("rolled back", "gave up", "failing"):
            _say(f"  ckptsync  {event['event']}: {event.get('reason') or event['cause']}")


def _follow(trainer: subprocess.Popen[str], daemon: subprocess.Popen[str]) -> int:
    """Lets training go on after each verdict, so that every save is seen. Returns the bytes freed."""
    assert trainer.stdin and trainer.stdout and daemon.stderr
    freed = 0
    while (saved := trainer.stdout.readline().strip()) != "done":
        if not saved:
            raise Error("The demo's trainer failed; see the message above.")
        _say(f"  trainer   {saved}")
        for line in daemon.stderr:
            event = json.loads(line) if line.startswith("{") else {"event": ""}
            kind, name = event["event"], event.get("checkpoint")
            if kind in ("failing", "stuck"):
                raise Error(f"The demo's daemon failed: {event['cause']}")
            if kind == "reclaimed":
                freed += int(event["bytes"])
            if kind in ("published", "removed"):
                _say(f"  ckptsync  {kind} {name}")
            if kind in ("verified", "intact", "suspect", "rejected"):
                detail = event.get("reason") or f"read back, scanned and run on {event['device']}"
                _say(f"  ckptsync  {kind} {name}: {detail}")
                break
        print(file=trainer.stdin, flush=True)
    return freed


def _say(line: str) -> None:
    print(line, flush=True)
