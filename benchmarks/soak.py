"""python -m benchmarks.soak [--saves 500] [--bucket]: the real daemon under random faults and SIGKILLs."""

import argparse
import collections
import hashlib
import json
import random
import shutil
import subprocess
import tempfile
import time
from pathlib import Path

import numpy as np

from benchmarks.bench import BUCKET, Bench, checkpoint

_ROUTES = ["commit/|batch", "/v1/xorbs", "/v1/shards", "/resolve/", "paths-info", "squash", "lfs-files", "/tree", "."]
_FAULTS = [500, 503, 429, 412, "reset", "hang", "lose_reply", "corrupt", "fail_some"]
_LIMITS = {"CKPTSYNC_PATIENCE": "2", "CKPTSYNC_TIMEOUT": "2", "CKPTSYNC_LEASE": "6", "CKPTSYNC_BACKOFF": "1"}
_MILESTONE = 25


def hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def soak(bench, dest, saves, dice):
    run, tally, saved = bench.folder / "run", collections.Counter(), {}
    run.mkdir()
    bench.fresh()
    bench.env |= _LIMITS
    log = bench.enter_context((bench.folder / "log").open("w+"))

    def start():
        rules = ("--keep", 2, "--keep-every", _MILESTONE, "--settle", 0.1, "--grace", 60, "--json")
        return bench.start("ckptsync", "watch", run, dest, *rules, stderr=log)

    def ask(*arguments):
        process = bench.start("ckptsync", *arguments, "--json", stdout=subprocess.PIPE)
        return json.loads(process.communicate()[0])

    def restore(*choice):
        with bench.scratch() as folder:
            report = ask("pull", dest, folder, *choice)
            assert hashes(folder) == saved[report["checkpoint"]["step"]], report
        tally["restores compared"] += 1

    daemon, started = start(), time.time()
    try:
        for step in range(1, saves + 1):
            folder = checkpoint(run / ".saving", step, 200_000)
            if dice.random() < 0.1 and step % _MILESTONE and 1 < step < saves - 1:
                weights = (folder / "model.safetensors").read_bytes()
                (folder / "model.safetensors").write_bytes(weights[:-2] + np.uint16(0x7FC0).tobytes())
                (folder / "trainer_state.json").touch()
                tally["NaN saves"] += 1
            else:
                saved[step] = hashes(folder)
            folder.rename(run / folder.name)
            shutil.rmtree(run / f"checkpoint-{step - 6}", ignore_errors=True)
            if dice.random() < 0.4:
                fault = {"match": dice.choice(_ROUTES), "do": dice.choice(_FAULTS), "times": dice.randint(1, 5)}
                # Corrupting the API's own answers is a fault that TLS rules out.
                bench.hub.faults(fault | ({"match": "/resolve/"} if fault["do"] == "corrupt" else {}))
                tally["faults"] += 1
            time.sleep(dice.uniform(0.1, 1))
            assert daemon.poll() is None, "the daemon died"
            if dice.random() < 0.04:
                daemon.kill()
                daemon.wait()
                daemon = start()
                tally["SIGKILLs"] += 1
            if step % 50 == 0:
                bench.hub.faults()
                restore()
        bench.hub.faults()
        time.sleep(10)
    finally:
        daemon.terminate()
        daemon.wait()
    bench.env["CKPTSYNC_ABANDON"] = "0"
    kept = [row for row in ask("prune", dest)["checkpoints"] if row["keep"]]
    assert {row["step"] for row in kept} == {saves, saves - 1, *range(_MILESTONE, saves + 1, _MILESTONE)}, kept
    for row in kept:
        restore("--step", row["step"])
    log.seek(0)
    events = [json.loads(line) for line in log if line.startswith("{")]
    assert not (unexpected := [event for event in events if "exception" in event]), unexpected
    tally.update(e["event"] for e in events if e["event"] in ("published", "rejected", "retrying"))
    overhead = bench.hub.stats()["stored"] - sum(row["bytes"] for row in kept)
    # A repo is billed for large files alone, and a bucket for the records too.
    assert dest == BUCKET or overhead <= 0, f"{overhead} bytes were never reclaimed"
    return {
        "saves": saves,
        **tally,
        "kept": len(kept),
        "bytes beyond the kept": overhead,
        "seconds": round(time.time() - started),
    }


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--bucket", action="store_true")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Bench(Path(scratch), 1) as bench:
        print(json.dumps(soak(bench, BUCKET if asked.bucket else "me/run", asked.saves, random.Random(asked.seed))))
