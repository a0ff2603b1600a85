"""What ckptsync costs the machine that it shares with a trainer."""

import contextlib
import json
import os
import resource
import shutil
import subprocess
import sys
import time

import psutil

from benchmarks.bench import GIGABIT, LONG_PATH, checkpoint, finish, peak_memory

_TRAINING_LOOP = """
import sys, time, torch
layer, batch = torch.nn.Linear(1024, 1024), torch.randn(256, 1024)
print(flush=True)
input()
steps, end = 0, time.time() + 10
while time.time() < end:
    layer(batch).square().mean().backward()
    steps += 1
print(steps / 10)
"""


def wait_for(daemon, event, times=1):
    for line in daemon.stderr:
        if json.loads(line)["event"] == event and not (times := times - 1):
            return
    raise RuntimeError(f"the daemon ended before {event}")


def stop(process):
    process.kill()
    process.communicate()


def memory(bench):
    def peak(rate, *command):
        bench.fresh(rate)
        most = peak_memory(
            process := bench.start(*command, env={"HF_XET_HIGH_PERFORMANCE": "1"} if "push" in command else {})
        )
        finish(process)
        return most / 1e6

    return {
        "push MB at 40 MB/s": peak(40e6, "ckptsync", "push", bench.gpt2, "me/run"),
        "push MB at 125 MB/s": peak(GIGABIT, "ckptsync", "push", bench.gpt2, "me/run"),
        "push MB on the long path": peak(LONG_PATH, "ckptsync", "push", bench.gpt2, "me/run"),
        "the same capped at 500": peak(
            LONG_PATH, "ckptsync", "push", bench.gpt2, "me/run", "--transfer-memory", "500MB"
        ),
        "the same capped at 1000": peak(
            LONG_PATH, "ckptsync", "push", bench.gpt2, "me/run", "--transfer-memory", "1GB"
        ),
        "hf MB at 40 MB/s": peak(40e6, "hf", "upload", "me/run", bench.gpt2),
        "push MB unthrottled": peak(0, "ckptsync", "push", bench.gpt2, "me/run"),
    }


def idle(bench):
    with bench.scratch() as run:
        for step in range(1, 1001):
            folder = checkpoint(run, step, 1e4)
            for number in range(5):
                (folder / f"tokenizer{number}.txt").write_text("text")
        bench.fresh()
        daemon = bench.start("ckptsync", "watch", run, "me/run", "--keep", 2, "--settle", 0, "--json")
        wait_for(daemon, "intact", times=2)
        return _at_rest(bench, daemon)


def sweep(bench):
    """One line for 100 runs, each with a checkpoint."""
    with bench.scratch() as root:
        for number in range(100):
            checkpoint(root / f"run{number}", 1, 1e4)
        bench.fresh()
        daemon = bench.start("ckptsync", "watch", root / "*", "hf://me/sweep/{name}", "--settle", 0, "--json")
        wait_for(daemon, "intact", times=100)
        return _at_rest(bench, daemon)


def _at_rest(bench, daemon):
    time.sleep(10)
    bench.hub.reset()
    before, seconds = sum(daemon.cpu_times()[:2]), 60
    time.sleep(seconds)
    figures = {
        "MB": daemon.memory_info().rss / 1e6,
        "% of a core": 100 * (sum(daemon.cpu_times()[:2]) - before) / seconds,
        "requests": len(bench.hub.stats()["log"]),
    }
    stop(daemon)
    return figures


def many_runs(bench):
    """One daemon, whose 30 runs all have a checkpoint to send."""

    def peak(size):
        with bench.scratch() as root:
            for number in range(30):
                checkpoint(root / str(number), number + 1, size)
            tables = "".join(f'[[run]]\nsource = "{number}"\ndest = "me/run{number}"\n' for number in range(30))
            (config := root / "ckptsync.toml").write_text(f"settle = 0\n{tables}")
            bench.fresh(GIGABIT)
            most = peak_memory(daemon := bench.start("ckptsync", "watch", "--config", config, "--", "true"))
            finish(daemon)
        return most / 1e6

    return {"MB with 10 kB checkpoints": peak(1e4), "MB with 200 MB checkpoints": peak(2e8)}


def latency(bench):
    """From a save's last write until it is on the Hub, beside `hf upload` started at that moment."""

    def case(rate, is_ours):
        with bench.scratch() as run:
            shutil.copytree(
                bench.gpt2, folder := run / "checkpoint-1", ignore=shutil.ignore_patterns("trainer_state.json")
            )
            (folder / "training_args.bin").write_text("It shows that Trainer's marker is to come.")
            bench.fresh(rate)
            if is_ours:
                wait_for(process := bench.start("ckptsync", "watch", run, "me/run", "--json"), "held back")
            shutil.copy(bench.gpt2 / "trainer_state.json", folder)
            saved_at = time.time()
            process = process if is_ours else bench.start("hf", "upload", "me/run", folder)
            while not (commits := bench.hub.stats()["commits"]):
                time.sleep(0.1)
            stop(process)
        return commits[0]["at"] - saved_at

    figures = {}
    for label, rate in (("125 MB/s", GIGABIT), ("long path", LONG_PATH)):
        seconds = bench.alternate(watch=lambda r=rate: case(r, True), hf=lambda r=rate: case(r, False))
        figures |= {f"seconds, {label}": seconds["watch"], f"watch / hf, {label}": seconds["watch"] / seconds["hf"]}
    return figures


def startup(bench):
    bench.fresh()
    commands = {"hf --help": ("hf", "--help"), "--help": ("ckptsync", "--help"), "status": ("ckptsync", "status")}
    return bench.alternate(
        **{name: lambda c=command: min(bench.run(*c) for _ in range(3)) for name, command in commands.items()}
    )


def scaling(bench):
    def push(prepare, *flags):
        with bench.scratch() as run:
            source = prepare(run)

            def case():
                bench.fresh()
                return bench.run("ckptsync", "push", source, "me/run", "--settle", 0, *flags)

            return bench.alternate(seconds=case)["seconds"]

    def files(count):
        def prepare(run):
            folder = checkpoint(run, 1, 1e4)
            for number in range(count):
                (folder / f"{number}.data").write_bytes(b"\0" + os.urandom(2000))
            return folder

        return prepare

    def history(count):
        def prepare(run):
            for step in range(count):
                checkpoint(run, step, 1e4)
            return run

        return prepare

    return {
        "10x bytes": push(lambda run: checkpoint(run, 1, 2e9)) / push(lambda run: checkpoint(run, 1, 2e8)),
        "10x files": push(files(3000)) / push(files(300)),
        "10x history": push(history(100)) / push(history(10)),
    }


def ledger(bench):
    """What a save of next to nothing sends, in a run that keeps two."""
    with bench.scratch() as run:
        bench.fresh()
        sent = {}
        for step in range(1, 101):
            state = {"global_step": step, "log_history": [{"step": step, "loss": 1 / step}]}
            (checkpoint(run, step, 100) / "trainer_state.json").write_text(json.dumps(state))
            bench.hub.reset()
            bench.run("ckptsync", "push", run / f"checkpoint-{step}", "me/run", "--keep", 2)
            sent[step] = bench.hub.stats()["bytes_up"] / 1e3
    return {"kB for save 10": sent[10], "kB for save 100": sent[100], "kB at most": max(sent.values())}


def training(bench):
    """Steps a second of a loop that uses every core. The Hub stands for another machine, so it gets what is left."""
    for child in psutil.Process().children():
        child.nice(19)

    def beside(*command):
        def case():
            bench.fresh(GIGABIT)
            loop = bench.start("python", "-c", _TRAINING_LOOP, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
            loop.stdout.readline()
            sync = command and bench.start(*command)
            steps = float(loop.communicate("\n")[0])
            if sync:
                stop(sync)
            return steps

        return case

    push, upload = ("ckptsync", "push", bench.gpt2, "me/run"), ("hf", "upload", "me/run", bench.gpt2)
    rates = bench.alternate(alone=beside(), push=beside(*push), hf=beside(*upload))
    for child in psutil.Process().children():
        with contextlib.suppress(psutil.AccessDenied):
            child.nice(0)
    return {f"slowdown % beside {name}": 100 * (1 - rates[name] / rates["alone"]) for name in ("push", "hf")}


def long_backlog(bench):
    """CPU seconds for each checkpoint of a backlog with no rule, with all children, from the first to the last."""

    def cost(count):
        with bench.scratch() as run:
            for step in range(1, count + 1):
                checkpoint(run, step, 20_000)
            bench.fresh()
            before = resource.getrusage(resource.RUSAGE_CHILDREN)
            bench.run("ckptsync", "push", run, "me/run", "--settle", 0, "--device", "none")
            after = resource.getrusage(resource.RUSAGE_CHILDREN)
        return (after.ru_utime + after.ru_stime - before.ru_utime - before.ru_stime) / count

    few, many = cost(300), cost(3000)
    return {"300 on disk": few, "3,000 on disk": many, "ratio": many / few}


_GOES_BAD = """
import os, pathlib, shutil, sys, time
if "CKPTSYNC_ATTEMPT" in os.environ:
    sys.exit(pathlib.Path("restarted").touch())
shutil.copytree("bad", "out/checkpoint-2", ignore=shutil.ignore_patterns("*.json"), copy_function=shutil.copy)
shutil.copy("bad/trainer_state.json", "out/checkpoint-2")
pathlib.Path("saved").touch()
time.sleep(600)
"""


def rollback(bench):
    """From a bad 1 GB save's last write to the trainer's new start, on a link that would take 100 s to send it."""

    def case():
        with bench.scratch() as root:
            bench.fresh()
            bench.run("ckptsync", "push", checkpoint(root / "out", 1, 1e9), "me/run", "--read-back", "sampled")
            bad = checkpoint(root, 2, 1e9).rename(root / "bad")
            with (bad / "model.safetensors").open("r+b") as weights:
                weights.seek(-2, os.SEEK_END)
                weights.write(b"\xc0\x7f")
            started = time.time()
            bench.start("ckptsync", "check", bad).communicate()
            checks = time.time() - started
            bench.hub.set(rate=10e6)
            line = "watch", "out", "me/run", "--resume", "--if-bad", "rollback", "--", sys.executable, "-c", _GOES_BAD
            finish(bench.start("ckptsync", *line, cwd=root))
            seconds = (root / "restarted").stat().st_mtime - (root / "saved").stat().st_mtime
        return {"checks": checks, "to the new start": seconds, "more than the checks": seconds - checks}

    return bench.alternate(s=case)
