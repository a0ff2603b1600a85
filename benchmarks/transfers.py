"""Time and bytes, beside `hf upload`, `hf buckets sync` and `hf download`."""

import shutil
import time

from benchmarks.bench import BUCKET, GIGABIT, LONG_PATH, checkpoint, finish, link, peak_memory, write_tensors


def _sending(bench, rate, program, *arguments):
    def case():
        bench.fresh(rate)
        if "buckets" in arguments:
            bench.run("hf", "buckets", "create", "me/store")
        started = time.time()
        done = bench.run(program, *arguments)
        landings = [c["at"] for c in bench.hub.stats()["commits"] if any(".safetensors" in p for p in c["added"])]
        return {"on the Hub": landings[0] - started, "done": done}

    return case


def _with_ratios(seconds):
    ratios = {
        f"{key} / hf": value / seconds["hf " + ("on the Hub" if key.endswith("on the Hub") else "done")]
        for key, value in seconds.items()
        if not key.startswith("hf")
    }
    return seconds | ratios


def upload(bench, rate=GIGABIT):
    push = ("ckptsync", "push", bench.gpt2, "me/run", "--require", "verified")
    cases = {"hf": ("hf", "upload", "me/run", bench.gpt2), "full": push, "sampled": (*push, "--read-back", "sampled")}
    return _with_ratios(bench.alternate(**{name: _sending(bench, rate, *case) for name, case in cases.items()}))


def long_path(bench):
    return upload(bench, rate=LONG_PATH)


def unthrottled(bench):
    return upload(bench, rate=0)


def bucket(bench):
    with bench.scratch() as scratch:
        for shard in range(10):
            write_tensors(scratch / f"model-rank{shard}.safetensors", {"w": (57_500_000,)}, "BF16", shard)
        cases = {
            "hf": ("hf", "buckets", "sync", bench.gpt2, BUCKET),
            "two files": ("ckptsync", "push", bench.gpt2, BUCKET),
        }
        seconds = bench.alternate(**{name: _sending(bench, GIGABIT, *case) for name, case in cases.items()})
        cases = {"hf": ("hf", "buckets", "sync", scratch, BUCKET), "ten shards": ("ckptsync", "push", scratch, BUCKET)}
        sharded = bench.alternate(**{name: _sending(bench, GIGABIT, *case) for name, case in cases.items()})
    return _with_ratios(seconds) | {key: value for key, value in _with_ratios(sharded).items() if "shards" in key}


def pull(bench):
    bench.fresh()
    bench.run("ckptsync", "push", bench.gpt2, "me/run")

    def fetching(*command):
        def case():
            bench.fresh_client()
            with bench.scratch() as scratch:
                return bench.run(*command, scratch)

        return case

    figures = {}
    for label, rate in (("long path", LONG_PATH), ("125 MB/s", GIGABIT), ("unthrottled", 0)):
        bench.hub.set(**link(rate))
        ours, theirs = fetching("ckptsync", "pull", "me/run"), fetching("hf", "download", "me/run", "--local-dir")
        seconds = bench.alternate(pull=ours, hf=theirs)
        figures |= {f"{key} {label}": value for key, value in seconds.items()}
        figures[f"pull / hf {label}"] = seconds["pull"] / seconds["hf"]
    return figures


def backlog(bench):
    with bench.scratch() as run:
        for step in range(1, 11):
            checkpoint(run, step, 100e6)
        bench.fresh()
        bench.run("hf", "upload", "me/run", run)
        theirs = bench.hub.stats()["bytes_up"]
        bench.fresh()
        bench.run("ckptsync", "push", run, "me/run", "--keep", 2, "--settle", 0)
    stats = bench.hub.stats()
    newest_first = "checkpoint-10/model.safetensors" in stats["commits"][0]["added"]
    return {"bytes / hf": stats["bytes_up"] / theirs, "newest first": newest_first}


def unchanged(bench):
    with bench.scratch() as run:
        bench.fresh()
        write_tensors(frozen := run / "frozen", {"w": (500_000_000,)}, "BF16", 99)
        for step in (1, 2):
            shutil.copy(frozen, checkpoint(run, step, 1e6) / "frozen.safetensors")
            bench.hub.reset()
            bench.run("ckptsync", "push", run / f"checkpoint-{step}", "me/run")
    stats = bench.hub.stats()
    return {"sent again %": stats["bytes_up"] / 1e7, "read back %": stats["bytes_down"] / 1e7}


def kill(bench):
    """Also the memory at 10 GB, since making and sending that much takes minutes."""
    inherited = {"HF_XET_HIGH_PERFORMANCE": "1"}
    with bench.scratch() as run:
        push = ("ckptsync", "push", checkpoint(run, 1, 10e9), "me/run")
        bench.fresh(GIGABIT)
        first = bench.start(*push, env=inherited)
        # Xet compresses a little, so the share that this comes to is worked out afterwards.
        peak = peak_memory(first, until=lambda: bench.hub.stats()["bytes_up"] > 7.7e9)
        first.kill()
        first.communicate()
        before = bench.hub.stats()["bytes_up"]
        bench.hub.reset()
        peak = max(peak, peak_memory(second := bench.start(*push, env=inherited)))
        finish(second)
        after = bench.hub.stats()
    # What the second push read back is what one uninterrupted upload sends.
    whole = after["bytes_down"]
    bench.fresh()
    return {
        "killed at %": 100 * before / whole,
        "sent after the kill %": 100 * after["bytes_up"] / whole,
        "peak MB": peak / 1e6,
    }


_NO_COUNTERS = """
import socket
plain = socket.socket.getsockopt
socket.socket.getsockopt = lambda self, *a: bytes(136) if a[:2] == (6, socket.TCP_INFO) else plain(self, *a)
"""


def no_counters(bench):
    """A push and a pull on the long path where `TCP_INFO` is all zeros, as under gVisor."""

    def case(env):
        with bench.scratch() as scratch:
            scratch.mkdir()
            (scratch / "sitecustomize.py").write_text(_NO_COUNTERS)
            env = {"PYTHONPATH": str(scratch)} if env else None
            bench.fresh(LONG_PATH)
            push = bench.run("ckptsync", "push", bench.gpt2, "me/run", "--device", "none", env=env)
            return {"push": push, "pull": bench.run("ckptsync", "pull", "me/run", scratch / "back", env=env)}

    seconds = bench.alternate(counted=lambda: case(False), zeroed=lambda: case(True))
    return seconds | {f"{do} ratio": seconds[f"zeroed {do}"] / seconds[f"counted {do}"] for do in ("push", "pull")}
