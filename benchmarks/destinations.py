"""A folder beside `cp` and `sync`, and MinIO beside `s5cmd`. Both must be on the PATH; see `make test-s3`."""

import contextlib
import json
import os
import shutil
import subprocess
import time
from datetime import datetime

from benchmarks.bench import checkpoint, finish, peak_memory
from tests.s3_server import BUCKET, S3Server, without_an_account

_SIZE = 1.3e9


def _saved(bench):
    if not (folder := bench.folder / "large/checkpoint-1").exists():
        checkpoint(folder.parent, 1, _SIZE)
        os.sync()
    return folder


def _settle(bench):
    """On a virtual machine, memory that was freed a moment ago is faster, which would favour whoever starts sooner."""
    bench.fresh_client()
    time.sleep(3)


def _timed(*commands, env=None):
    started = time.time()
    for command in commands:
        subprocess.run(list(map(str, command)), check=True, env=env, stdout=subprocess.DEVNULL)
    return time.time() - started


def _push(bench, dest):
    started, process = time.time(), bench.start("ckptsync", "push", _saved(bench), dest, "--json")
    events = [json.loads(line) for line in process.stderr]
    finish(process)
    [listed_at] = [datetime.fromisoformat(e["timestamp"]).timestamp() for e in events if e["event"] == "published"]
    return {"listed": listed_at - started, "done": time.time() - started}


def _memory(bench, *arguments):
    peak = peak_memory(process := bench.start("ckptsync", *arguments))
    finish(process)
    return peak / 1e6


def folder(bench):
    saved = _saved(bench)

    def afresh(case):
        def run():
            _settle(bench)
            with bench.scratch() as scratch:
                scratch.mkdir()
                return case(scratch)

        return run

    seconds = bench.alternate(
        push=afresh(lambda scratch: _push(bench, scratch)),
        cp=afresh(lambda scratch: _timed(["cp", "-r", saved, scratch], ["sync"])),
    )
    memory = afresh(lambda scratch: _memory(bench, "push", saved, scratch))()
    return seconds | {"listed / cp": seconds["push listed"] / seconds["cp"], "push MB": memory}


@contextlib.contextmanager
def minio(bench):
    (data := bench.folder / "minio").mkdir()
    with S3Server("minio", data) as server:
        bench.variables = without_an_account(bench.folder) | server.env
        bench.fresh_client()
        yield server
    bench.variables = {}
    shutil.rmtree(data)


def s3(bench):
    saved, dest = _saved(bench), f"s3://{BUCKET}/run"
    with minio(bench) as server:

        def s5cmd(*arguments):
            return _timed(["s5cmd", "--endpoint-url", server.env["AWS_ENDPOINT_URL"], *arguments], env=bench.env)

        def sending(case):
            def run():
                s5cmd("rm", f"s3://{BUCKET}/*")
                shutil.rmtree(server.folder / ".minio.sys/tmp/.trash", ignore_errors=True)
                _settle(bench)
                return case()

            return run

        def fetching(case):
            def run():
                _settle(bench)
                with bench.scratch() as scratch:
                    return case(scratch)

            return run

        theirs = sending(lambda: s5cmd("cp", f"{saved}/", f"{dest}/"))
        figures = bench.alternate(**{"s5cmd up": theirs, "push": sending(lambda: _push(bench, dest))})
        figures |= bench.alternate(
            pull=fetching(lambda scratch: bench.run("ckptsync", "pull", dest, scratch)),
            **{"s5cmd down": fetching(lambda scratch: s5cmd("cp", f"{dest}/checkpoint-*", f"{scratch}/"))},
        )
        return figures | {
            "listed / s5cmd": figures["push listed"] / figures["s5cmd up"],
            "pull / s5cmd": figures["pull"] / figures["s5cmd down"],
            "pull MB": fetching(lambda scratch: _memory(bench, "pull", dest, scratch))(),
            "copy MB": fetching(lambda scratch: _memory(bench, "copy", dest, scratch))(),
            "push MB": sending(lambda: _memory(bench, "push", saved, dest))(),
        }
