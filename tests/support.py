"""What many tests need: small checkpoints, the installed command, and a daemon to listen to."""

import atexit
import contextlib
import functools
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import warm
from safetensors.numpy import save_file

import ckptsync

CKPTSYNC = str(Path(sys.executable).with_name("ckptsync"))
ROOT = Path(__file__).parent.parent


def tensors(path, seed, size=40_000, nan=False, name="layer.weight"):
    values = np.random.default_rng(seed).standard_normal(size // 4, dtype=np.float32)
    values[-1] = np.nan if nan else values[-1]
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({name: values}, path)


def save(out, step, *, seed=None, size=40_000, nan=False, optimizer=True, nan_optimizer=False, **metrics):
    """A checkpoint in Trainer's layout with no config.json, so it is `intact` without the cost of importing torch."""
    folder, seed = Path(out) / f"checkpoint-{step}", step if seed is None else seed
    tensors(folder / "model.safetensors", seed, size, nan)
    if optimizer:
        tensors(folder / "optimizer.safetensors", seed + 10**6, size, nan_optimizer, "state.0.exp_avg")
    state = {"global_step": step, "log_history": [{"step": step, **metrics}]}
    (folder / "trainer_state.json").write_text(json.dumps(state))
    return folder


def fine_tune(folder, step, *, name="model.safetensors", size=40_000, seed=0):
    """Weights that drift a little with each step, so that differences from an earlier save are small."""
    values = np.random.default_rng(seed).standard_normal(size // 2)
    values += np.random.default_rng([seed, step]).standard_normal(size // 2) * 1e-4
    folder.mkdir(parents=True, exist_ok=True)
    save_file({"layer.weight": values.astype(np.float16)}, folder / name)


def tuned(out, step, *, optimizer=False, **weights):
    """As `save`, with such weights."""
    fine_tune(folder := save(out, step, optimizer=optimizer), step, **weights)
    (folder / "trainer_state.json").touch()
    return folder


def part(root, node, step, seed=0, nan=False, age=0):
    """One node's files of a checkpoint, on a disk of its own."""
    folder = root / f"node{node}/step-{step}"
    tensors(folder / f"model-rank{node}.safetensors", seed + 10 * step + node, nan=nan)
    (folder / "config.txt").write_text("the same everywhere")
    for path in (*folder.iterdir(), folder) if age else ():
        os.utime(path, (path.stat().st_mtime - age,) * 2)
    return folder


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def push(source, dest, **settings):
    return ckptsync.push(source, dest, **{"settle": 0} | settings)


def push_bad(source, dest, **settings):
    """The error of a push that must end in exit 4."""
    try:
        push(source, dest, **settings)
    except ckptsync.BadCheckpoint as error:
        return error
    raise AssertionError("the push succeeded")


def listed(dest):
    return [(c.step, c.status) for c in ckptsync.list_checkpoints(dest)]


def steps(dest):
    return [c.step for c in ckptsync.list_checkpoints(dest)]


def pulled(dest, **choice):
    with tempfile.TemporaryDirectory() as scratch:
        ckptsync.pull(dest, Path(scratch, "pulled"), **choice)
        return contents(Path(scratch, "pulled"))


def assert_all_good_ones_restore(dest, saved):
    """There must be one. `saved` has each step's files."""
    good = [checkpoint for checkpoint in ckptsync.list_checkpoints(dest) if checkpoint.status == "intact"]
    assert good
    for one in good:
        expected = {name: data for name, data in saved[one.step].items() if not (one.slimmed and "optimizer" in name)}
        assert pulled(dest, step=one.step) == expected


def lose_local_state():
    from ckptsync.store.movers import processes

    processes.end_idle()
    shutil.rmtree(os.environ["XDG_STATE_HOME"], ignore_errors=True)


@functools.cache
def command_server():
    atexit.register((stack := contextlib.ExitStack()).close)
    return stack.enter_context(warm.server("command", "command_imports"))


def start(arguments, stdout, stderr, env=None, cwd=".", **options):
    """Starts the installed command: warm, unless it gets an option of `Popen` or a variable that is read at import."""
    command, changed = [CKPTSYNC, *map(str, arguments)], env or {}
    if options or any(name.startswith(("HF_", "PYTHON")) for name in changed):
        return subprocess.Popen(command, stdout=stdout, stderr=stderr, env=os.environ | changed, cwd=cwd, **options)
    return warm.Process(command_server(), command, [0, stdout, stderr], os.environ | changed, cwd)


def cli(*arguments, code=0, **options):
    (stdout, their_stdout), (stderr, their_stderr) = os.pipe(), os.pipe()
    process = start(arguments, their_stdout, their_stderr, **options)
    os.close(their_stdout)
    os.close(their_stderr)
    with os.fdopen(stdout) as results, os.fdopen(stderr) as log, ThreadPoolExecutor(1) as pool:
        printed, logged = pool.submit(results.read), log.read()
        done = subprocess.CompletedProcess(arguments, process.wait(), printed.result(), logged)
    assert code is None or done.returncode == code, done.stdout + done.stderr
    assert "Traceback" not in done.stderr, done.stderr
    return done


def cli_json(*arguments, **options):
    return json.loads(cli(*arguments, "--json", **options).stdout)


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def until(condition, seconds=60):
    deadline, pause = time.monotonic() + seconds, 0.02
    while not (result := condition()):
        assert time.monotonic() < deadline, "it did not happen in time"
        time.sleep(pause := min(1.3 * pause, 0.4))
    return result


class Daemon:
    """`ckptsync watch` in a process of its own, with its JSON log parsed into `events`."""

    def __init__(self, *arguments, **options):
        self._log, theirs = os.pipe()
        self.process = start(["watch", "--json", *arguments], 1, theirs, **options)
        os.close(theirs)
        self.events, self.lines = [], []
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.process.kill()
        self.process.wait()
        print("".join(self.lines))

    def _read(self):
        with os.fdopen(self._log) as log:
            for line in log:
                self.lines.append(line)
                with contextlib.suppress(ValueError):
                    if line.startswith('{"'):
                        self.events.append(json.loads(line))

    def seen(self, event, **fields):
        return [e for e in self.events if e.get("event") == event and fields.items() <= e.items()]

    def wait_for(self, event, seconds=60, **fields):
        until(lambda: self.seen(event, **fields) or not self._reader.is_alive(), seconds)
        assert self.seen(event, **fields), f"the daemon ended without {event} {fields}"
        return self.seen(event, **fields)[-1]

    def wait(self, seconds=90):
        code = self.process.wait(seconds)
        self._reader.join(5)
        return code

    def stop(self):
        self.process.terminate()
        return self.wait()


def with_a_config(out, step, **options):
    """A fine-tune's save, with the small files that lie beside a model."""
    (folder := out / f"checkpoint-{step}").mkdir()
    for name in ("config.json", "tokenizer.json", "scheduler.json", "README.md"):
        (folder / name).write_text("{}")
    return tuned(out, step, optimizer=True, **options)


def files_on(repo):
    from huggingface_hub import HfApi

    return sorted(HfApi().list_repo_files(repo))
