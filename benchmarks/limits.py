"""What the Hub counts, commits and requests, and what a shared link notices."""

import itertools
import os
import time

from benchmarks.bench import LONG_PATH, checkpoint, finish, peak_memory, write_tensors
from benchmarks.footprint import stop, wait_for


def _counted(bench):
    log = bench.hub.stats()["log"]
    kinds = {"API requests": " /api/", "resolves": "/resolve/", "commit requests": "/commit/"}
    return {kind: sum(words in line for line in log) for kind, words in kinds.items()}


def _labelled(label, figures):
    return {f"{label}: {key}": value for key, value in figures.items()}


def nodes_at_once(bench):
    """Each node has a disk of its own, and a commit takes a second."""
    figures = {}
    for count in (8, 16):
        with bench.scratch() as root:
            for node in range(count):
                write_tensors(
                    root / f"{node}/step-1/model-rank{node}.safetensors",
                    {f"w{node}": (10_000,)},
                    "BF16",
                    node,
                )
            bench.fresh()
            bench.hub.set(commit_time=1)
            began_at = time.time()
            pushes = [
                bench.start(
                    "ckptsync",
                    "push",
                    root / f"{n}/step-1",
                    "me/run",
                    "--node",
                    f"{n}/{count}",
                    env={"XDG_STATE_HOME": str(root / f"state{n}")},
                )
                for n in range(count)
            ]
            for process in pushes:
                finish(process)
            figures |= _labelled(count, _counted(bench) | {"seconds": time.time() - began_at})
            bench.run("ckptsync", "pull", "me/run", root / "back")
    return figures


def runs_at_once(bench):
    """20 runs of one daemon in one repo. The second save displaces the first."""
    figures = {}
    with bench.scratch() as root:
        for number in range(20):
            (root / f"run{number}").mkdir(parents=True)
        bench.fresh()
        daemon = bench.start(
            "ckptsync", "watch", root / "*", "hf://me/sweep/{name}", "--keep", 1, "--settle", 0, "--json"
        )
        for step in (1, 2):
            for number in range(20):
                checkpoint(root / f"run{number}", step, 1e4, seed=100 * step + number)
            wait_for(daemon, "intact", times=20)
            time.sleep(2)
            figures |= _labelled(f"save {step}", _counted(bench))
            bench.hub.reset()
        stop(daemon)
    return figures


def many_files(bench):
    with bench.scratch() as run:
        folder = checkpoint(run, 1, 1e4)
        for number in range(10_000):
            data = os.urandom(1000)
            (folder / f"{number}.{'txt' if number % 2 else 'data'}").write_bytes(
                data.hex().encode() if number % 2 else b"\0" + data
            )
        bench.fresh()
        figures = {}
        for command in (("push", folder, "me/run"), ("pull", "me/run", run / "back")):
            bench.hub.reset()
            began_at, peak = time.time(), peak_memory(process := bench.start("ckptsync", *command))
            finish(process)
            figures |= _labelled(command[0], _counted(bench) | {"MB": peak / 1e6, "seconds": time.time() - began_at})
    return figures


def max_rate(bench):
    """The most that the Hub saw in any three seconds of a push at --max-rate 20MB."""
    with bench.scratch() as run:
        folder = checkpoint(run, 1, 300e6)
        bench.fresh()
        process, samples = bench.start("ckptsync", "push", folder, "me/run", "--max-rate", "20MB"), []
        while process.poll() is None:
            samples.append((time.time(), bench.hub.stats()))
            time.sleep(0.1)
        finish(process)
    windows = list(zip(samples, itertools.islice(samples, 30, None), strict=False))
    return {
        f"MB/s {direction}": max(
            (b[f"bytes_{direction}"] - a[f"bytes_{direction}"]) / (end - start) for (start, a), (end, b) in windows
        )
        / 1e6
        for direction in ("up", "down")
    }


def cut_pull(bench):
    with bench.scratch() as run:
        write_tensors(run / "step-1/model.safetensors", {"w": (500_000_000,)}, "BF16", 1)
        bench.fresh()
        bench.run("ckptsync", "push", run / "step-1", "me/run", "--read-back", "sampled")
        whole = bench.hub.stats()["bytes_up"]
        bench.hub.reset()
        bench.hub.set(**LONG_PATH)
        first = bench.start(*(pull := ("ckptsync", "pull", "me/run", run / "back")))
        peak_memory(first, until=lambda: bench.hub.stats()["bytes_down"] > 0.7 * whole)
        stop(first)
        before = bench.hub.stats()["bytes_down"]
        bench.run(*pull)
    return {
        "killed at %": 100 * before / whole,
        "fetched after %": 100 * (bench.hub.stats()["bytes_down"] - before) / whole,
    }


def reconstructions(bench):
    """The megabytes that a pull fetches for each request to Xet's reconstruction route."""
    with bench.scratch() as run:
        write_tensors(run / "step-1/model.safetensors", {"w": (135_000_000,)}, "BF16", 1)
        bench.fresh()
        bench.run("ckptsync", "push", run / "step-1", "me/run", "--read-back", "sampled")
        figures = {}
        for label, flags in (("requests for 270 MB", ()), ("the same at 5 MB/s", ("--max-rate", "5MB"))):
            bench.hub.reset()
            bench.run("ckptsync", "pull", "me/run", run / label, *flags)
            figures[label] = sum("reconstruction" in line for line in bench.hub.stats()["log"])
    return figures


def many_listed(bench):
    """The requests of `runs` for a sweep of 300, and for an account that also has a bucket of other files."""
    with bench.scratch() as root:
        for number in range(300):
            checkpoint(root / f"run{number}", 1, 1e4)
        bench.fresh()
        bench.run("ckptsync", "push", root / "*", "hf://me/sweep/{name}", "--settle", 0, "--device", "none")
    bench.hub.reset()
    bench.run("ckptsync", "runs", "me/sweep")
    figures = {"sweep of 300": len(bench.hub.stats()["log"])}
    with bench.scratch() as root:
        for number in range(20_000):
            (path := root / f"shard{number % 20}/{number}.txt").parent.mkdir(parents=True, exist_ok=True)
            path.write_text("data")
        bench.fresh()
        bench.run("hf", "buckets", "create", "me/data")
        bench.run("hf", "buckets", "sync", root, "hf://buckets/me/data")
    bench.hub.reset()
    bench.run("ckptsync", "runs")
    return figures | {"beside 20,000 files": len(bench.hub.stats()["log"])}
