"""Uploads to a folder or S3, and downloads from there. A file is hashed as it passes."""

import contextlib
import hashlib
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import FIRST_EXCEPTION, Future, wait
from pathlib import Path

from ckptsync.store.direct.objects import PIECE, connect
from ckptsync.store.failures import Missing
from ckptsync.store.mover.job import Job, Row
from ckptsync.store.mover.receiving import receive
from ckptsync.util.threads import in_background

_MOST_PIECES = 12
"""In memory at once, for each four cores. Each has a connection of its own."""
_SMALL_AT_ONCE = 8


def put(job: Job) -> None:
    objects, done = connect(job.order["access"]), _metered(job)

    def send(file: Row, at_once: int) -> Row:
        stored = {"bytes": 0}
        digest = hashlib.sha256()

        def hashed(blocks: Iterable[bytes]) -> Iterator[bytes]:
            for block in _paced(job, blocks):
                digest.update(block)
                stored["bytes"] += len(block)
                done[file["name"]] = data.tell() if "pack" in file else stored["bytes"]
                yield block
            if file.get("pipe") and stored["bytes"] != file["bytes"]:
                raise EOFError

        def as_stored(blocks: Iterable[bytes]) -> Row:
            version = objects.put(file["object"], hashed(blocks), file["bytes"], at_once)
            return stored | {"sha256": digest.hexdigest(), "placed": [file["object"], version]}

        with Path(file["path"]).open("rb") as data:
            if "pack" not in file:
                return as_stored(iter(lambda: data.read(min(PIECE, file["bytes"] + 1)), b""))
            from ckptsync.packing.streams import Packer

            with Packer(file["pack"]["base"], job.order["cores"]) as packer:
                pack = as_stored(packer.pack(data, file["pack"]["stretches"]))
            return {"bytes": packer.done, "sha256": packer.digest.hexdigest(), "pack": pack}

    _for_each_file(job, send)


def get(job: Job) -> None:
    objects, done = connect(job.order["access"]), _metered(job)

    def sha256_of(file: Row, at_once: int) -> str:
        def blocks(start: int) -> Iterable[bytes]:
            return _paced(job, objects.get(file["object"], start, file["size"], at_once))

        with contextlib.suppress(Missing):
            return receive(file, blocks, lambda count: done.update({file["name"]: count}), job.order["cores"])
        return ""

    _for_each_file(job, sha256_of)


def _metered(job: Job) -> dict[str, int]:
    """By name, how many bytes of each file are done."""
    done: dict[str, int] = {}
    job.meters.append(lambda: sum(done.copy().values()))
    return done


def _for_each_file(job: Job, move: Callable[[Row, int], object]) -> None:
    """A few large files go at once, since hashing one takes a core. The small ones go beside them."""
    files, cores = sorted(job.order["files"], key=lambda file: -file["bytes"]), len(os.sched_getaffinity(0))
    large, small = ([file for file in files if (file["bytes"] > PIECE) is is_large] for is_large in (True, False))
    pieces = max(2, min(_MOST_PIECES * min(max(cores // 4, 1), 2), int(job.order["memory"] / 3 // PIECE)))
    if job.order["rate"]:
        # More would only fill more buffers on the way, from which bytes then come in a burst.
        pieces = min(pieces, 1 + job.order["connections"])
    # A packer takes all the cores that the job may have.
    lanes = 1 if job.order["cores"] else max(1, min(cores, 4, len(large), pieces // 3))
    lanes_for_small = 1 if job.order["cores"] else min(_SMALL_AT_ONCE, pieces // 2, len(small))

    def lane(queue: Iterator[Row], at_once: int) -> Future[None]:
        def work() -> None:
            for file in queue:
                job.finished({file["name"]: move(file, at_once)})

        return in_background(work)

    large_ones, small_ones = iter(large), iter(small)
    working = [lane(large_ones, pieces // lanes) for _ in range(lanes)]
    working += [lane(small_ones, 1) for _ in range(lanes_for_small)]
    for work in wait(working, return_when=FIRST_EXCEPTION).done:
        work.result()


def _paced(job: Job, blocks: Iterable[bytes]) -> Iterator[bytes]:
    """A folder's bytes pass no proxy that could hold them to --max-rate, so the parent is asked for their turn."""
    if not (job.order["rate"] and "folder" in job.order["access"]):
        yield from blocks
        return
    step = max(4096, job.order["rate"] // 20)
    for block in blocks:
        for start in range(0, len(block), step):
            job.wait_for_turn(len(some := block[start : start + step]))
            yield some
