"""python -m benchmarks.soak [repo|bucket|folder|s3] [--pack]: the daemon under faults, ruined saves and SIGKILLs."""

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
from huggingface_hub import HfApi

from benchmarks.bench import BUCKET, Bench, checkpoint
from benchmarks.destinations import minio
from tests.s3_server import Proxy

_ROUTES = ["commit/|batch", "/v1/xorbs", "/v1/shards", "/resolve/", "paths-info", "squash", "lfs-files", "/tree", "."]
_FAULTS = [500, 503, 429, 412, "reset", "hang", "lose_reply", "corrupt", "fail_some"]
_S3_FAULTS = [500, 503, 429, "reset", "lose_reply"]
_LIMITS = {"CKPTSYNC_PATIENCE": "2", "CKPTSYNC_TIMEOUT": "2", "CKPTSYNC_LEASE": "6", "CKPTSYNC_BACKOFF": "1"}
_MILESTONE = 25
_RUINS = {
    "NaN saves": np.uint16(0x7FC0).tobytes(),
    "saves with a huge weight": np.uint16(0x7CA9).tobytes(),
    "saves with a zeroed block": bytes(4096),
}
"""What the weights then end with."""
_CALM_END = 12
"""How many of the last saves are neither ruined nor purged, so that it is known which must be kept."""


def group(step):
    """Every fifth save belongs to another run in the same source."""
    return "side" if step % 5 == 2 else "main"


class HubFaults:
    def __init__(self, bench, dest):
        self._hub, self.dest, self._api = bench.hub, dest, HfApi(bench.hub.url, bench.hub.token)

    def inject(self, dice):
        fault = {"match": dice.choice(_ROUTES), "do": dice.choice(_FAULTS), "times": dice.randint(1, 5)}
        # Corrupting the API's own answers is a fault that TLS rules out.
        self._hub.faults(fault | ({"match": "/resolve/"} if fault["do"] == "corrupt" else {}))

    def mend(self):
        self._hub.faults()

    def purge(self, path):
        """Deletes a file behind the daemon's back. In a repo its path stays listed."""
        if self.dest == BUCKET:
            self._api.batch_bucket_files("me/store", delete=[path])
            return
        hashes = [row.lfs.sha256 for row in self._api.get_paths_info(self.dest, [path])]
        if doomed := [file for file in self._api.list_lfs_files(self.dest) if file.file_oid in hashes]:
            self._api.permanently_delete_lfs_files(self.dest, doomed, rewrite_history=False)

    def stored(self):
        return self._hub.stats()["stored"]


class FolderFaults:
    """Its mount goes for a moment, and leaves an empty folder."""

    def __init__(self, bench):
        self._disk, self._mount = bench.folder / "disk", bench.folder / "mount"
        (self._disk / "run").mkdir(parents=True)
        (bench.folder / "bare").mkdir()
        self.dest = str(self._mount / "run")
        self.mend()

    def inject(self, dice):
        if (self._disk / "run/.ckptsync/run").exists():
            self._point_at("bare")
            time.sleep(dice.uniform(0, 0.4))
            self.mend()

    def mend(self):
        self._point_at("disk")

    def purge(self, path):
        Path(path).unlink(missing_ok=True)

    def stored(self):
        return sum(path.stat().st_size for path in self._disk.rglob("*") if path.is_file())

    def _point_at(self, name):
        (link := self._mount.with_name("next")).symlink_to(name)
        link.replace(self._mount)


class S3Faults:
    def __init__(self, bench):
        self._server = bench.enter_context(minio(bench))
        self._proxy, self.dest = bench.enter_context(Proxy(self._server)), self._server.new_prefix()
        bench.variables["AWS_ENDPOINT_URL"] = self._proxy.url

    def inject(self, dice):
        route, fault = dice.choice(["PUT", "GET", "HEAD", "DELETE", "list-type", "/run/"]), dice.choice(_S3_FAULTS)
        left = iter([fault] * dice.randint(1, 5))
        self._proxy.fault = lambda line: next(left, None) if route in line else None

    def mend(self):
        self._proxy.fault = lambda _: None

    def purge(self, path):
        self._server.client.delete_object(Bucket=self.dest.split("/")[2], Key=path)

    def stored(self):
        pages = self._server.client.get_paginator("list_objects_v2").paginate(Bucket=self.dest.split("/")[2])
        return sum(row["Size"] for page in pages for row in page["Contents"])


def drift(folder, step):
    """Puts weights in the checkpoint that move a little with each step, so that differences pay and then grow."""
    weights = (folder / "model.safetensors").read_bytes()
    start, direction = np.random.default_rng(int(group(step) == "main")).normal(0, 0.02, (2, 20_000))
    values = (start + direction * step * 2e-4).astype(np.float32).view(np.uint16)[1::2].tobytes()
    (folder / "model.safetensors").write_bytes(weights[: -len(values)] + values)
    (folder / "trainer_state.json").touch()


def hashes(folder):
    return {path.name: hashlib.sha256(path.read_bytes()).hexdigest() for path in folder.iterdir()}


def soak(bench, faults, saves, dice, pack):
    dest = faults.dest
    run, tally, saved, purged = bench.folder / "run", collections.Counter(), {}, set()
    for name in ("main", "side"):
        (run / name).mkdir(parents=True)
    bench.fresh()
    bench.env |= _LIMITS
    log = bench.enter_context((bench.folder / "log").open("w+"))

    def start():
        rules = ("--keep", 2, "--keep-every", _MILESTONE, "--settle", 0.1, "--grace", 60, "--json")
        return bench.start("ckptsync", "watch", run, dest, *rules, *["--pack"] * pack, stderr=log)

    def ask(*arguments):
        process = bench.start("ckptsync", *arguments, *["--json"] * (arguments[0] != "receipt"), stdout=subprocess.PIPE)
        return json.loads(process.communicate()[0])

    def restore(*choice):
        with bench.scratch() as folder:
            report = ask("pull", dest, folder, *choice)
            assert hashes(folder) == saved.get(report["checkpoint"]["step"]), report
        tally["restores compared"] += 1

    daemon, started = start(), time.time()
    try:
        for step in range(1, saves + 1):
            folder = checkpoint(run / ".saving", step, 200_000)
            if pack:
                drift(folder, step)
            is_exposed = _MILESTONE < step <= saves - _CALM_END
            if dice.random() < 0.15 and step % _MILESTONE and is_exposed:
                weights, ruin = (folder / "model.safetensors").read_bytes(), dice.choice([*_RUINS])
                (folder / "model.safetensors").write_bytes(weights[: -len(_RUINS[ruin])] + _RUINS[ruin])
                (folder / "trainer_state.json").touch()
                tally[ruin] += 1
            else:
                saved[step] = hashes(folder)
            folder.rename(run / group(step) / folder.name)
            for old in [n for n in range(1, step + 1) if group(n) == group(step)][-7:-6]:
                shutil.rmtree(run / group(step) / f"checkpoint-{old}")
            if dice.random() < 0.04 and is_exposed:
                faults.mend()
                good = [row for row in ask("list", dest)["checkpoints"] if row["status"] == "intact"]
                assert {row["step"] for row in good} <= saved.keys(), "a ruined save counts as good"
                # A daemon that is behind may not have repaired the last one yet, and one of the line must be left.
                spare = {row["path"] for row in good[1:] if row["group"] == good[0]["group"]} - purged
                if spare and good[0]["step"] % _MILESTONE:
                    purged.add(good[0]["path"])
                    # No base is purged, since the milestones that need it would be lost for good.
                    name = "optimizer.safetensors.pack" if pack else "model.safetensors"
                    faults.purge(f"{good[0]['path']}/{name}")
                    restore()
                    tally["purges"] += 1
            if dice.random() < 0.4:
                faults.inject(dice)
                tally["faults"] += 1
            time.sleep(dice.uniform(0.1, 1))
            assert daemon.poll() is None, "the daemon died"
            if dice.random() < 0.04:
                daemon.kill()
                daemon.wait()
                daemon = start()
                tally["SIGKILLs"] += 1
            if step % 50 == 0:
                faults.mend()
                restore()
        faults.mend()
        time.sleep(10)
    finally:
        daemon.terminate()
        daemon.wait()
    bench.env["CKPTSYNC_ABANDON"] = "0"
    kept = [row for row in ask("prune", dest)["checkpoints"] if row["keep"]]
    newest = [step for name in ("main", "side") for step in [n for n in saved if group(n) == name][-2:]]
    log.seek(0)
    events = [json.loads(line) for line in log if line.startswith("{")]
    amiss = {row["step"] for row in kept} ^ {*newest, *range(_MILESTONE, saves + 1, _MILESTONE)}
    assert not amiss, {step: [e for e in events if e.get("checkpoint", "").endswith(f"-{step}")] for step in amiss}
    for row in kept:
        restore("--step", row["step"])
    assert not (unexpected := [event for event in events if "exception" in event]), unexpected
    tally.update(e["event"] for e in events if e["event"] in ("published", "suspect", "rejected", "retrying"))
    verdicts = [(int(e["checkpoint"].rpartition("-")[2]), e) for e in events if e["event"] in ("intact", "suspect")]
    assert not (wrong := [e for step, e in verdicts if (step in saved) != (e["event"] == "intact")]), wrong
    needed = {}
    for row in ask("receipt", dest)["checkpoints"]:
        for name, file in row["payloads"].items():
            needed[row["path"].rpartition("/")[2], name] = file.get("pack", file)["bytes"]
            if base := file.get("base"):
                needed[base["folder"], base["name"]] = base["file"]["pack"]["bytes"]
                tally["kept files with a base"] += 1
    overhead = faults.stored() - sum(needed.values())
    # A repo is billed for large files alone. Elsewhere the records count too, and are smaller than any two checkpoints.
    assert overhead <= (0 if dest == "me/run" else 400_000), f"{overhead} bytes were never reclaimed"
    return {
        "saves": saves,
        **tally,
        "kept": len(kept),
        "bytes beyond the kept": overhead,
        "seconds": round(time.time() - started),
    }


_KINDS = {
    "repo": lambda bench: HubFaults(bench, "me/run"),
    "bucket": lambda bench: HubFaults(bench, BUCKET),
    "folder": FolderFaults,
    "s3": S3Faults,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--saves", type=int, default=500)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("kind", nargs="?", choices=_KINDS, default="repo")
    parser.add_argument("--pack", action="store_true")
    asked = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch, Bench(Path(scratch), 1) as bench:
        print(json.dumps(soak(bench, _KINDS[asked.kind](bench), asked.saves, random.Random(asked.seed), asked.pack)))
