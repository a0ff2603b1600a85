"""Downloads. Files are asked for in pieces, several at once, and are hashed and written in order.

Xet by itself would hold 64 MB for each connection. And a file that is written in order can be taken up where it ends.
"""

import contextlib
import hashlib
import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import hf_xet

from ckptsync.mover.job import Job, Row

Span = tuple[int, int]
_FEWEST_AT_ONCE = 3


def fetch(job: Job) -> None:
    group, done = job.session().new_download_stream_group(**job.order["access"]), 0
    job.meters.append(lambda: done)
    plan = [(file, _spans(file, job.order["piece"])) for file in job.order["files"]]
    pieces = _in_order(job, group, ((file, span) for file, spans in plan for span in spans))
    writer = ThreadPoolExecutor(1)
    for file, spans in plan:
        digest, is_missing = hashlib.sha256(), False
        with Path(file["to"]).open("a+b") if file["to"] else contextlib.nullcontext() as out:
            if out:
                out.seek(0)
                digest, done = hashlib.file_digest(out, "sha256"), done + out.tell()
            for blocks in itertools.islice(pieces, len(spans)):
                is_missing = is_missing or blocks is None
                if blocks and not is_missing:
                    # Writing takes about as long as hashing, so the two go side by side.
                    written = out and writer.submit(out.writelines, blocks)
                    for block in blocks:
                        digest.update(block)
                        done += len(block)
                    if written:
                        written.result()
        job.finished({file["name"]: "" if is_missing else digest.hexdigest()})


def _spans(file: Row, piece: int) -> list[Span]:
    if file["ranges"]:
        return [(start, end) for start, end in file["ranges"]]
    there = Path(file["to"]).stat().st_size if file["to"] and Path(file["to"]).exists() else 0
    return [(start, min(start + piece, file["size"])) for start in range(there, file["size"], piece)]


def _in_order(job: Job, group: Any, wanted: Iterator[tuple[Row, Span]]) -> Iterator[list[bytes] | None]:
    """Asks ahead for as many bytes as the ramp allows, so small files go many at a time."""
    most = job.order["connections"]
    pool, ahead = ThreadPoolExecutor(most), deque[tuple[Future[list[bytes] | None], int]]()
    for file, (start, end) in wanted:
        ahead.append((pool.submit(_piece, group, file, start, end), end - start))
        while ahead and (len(ahead) >= 2 * most or _is_enough(job, sum(size for _, size in ahead))):
            yield ahead.popleft()[0].result()
    while ahead:
        yield ahead.popleft()[0].result()


def _is_enough(job: Job, asked: int) -> bool:
    return bool(asked >= min(_FEWEST_AT_ONCE * job.ramp.connections, job.order["connections"]) * job.order["piece"])


def _piece(group: Any, file: Row, start: int, end: int) -> list[bytes] | None:
    """`None` if the Hub lacks the file, for which the other files are not to blame."""
    try:
        return list(group.download_stream(hf_xet.XetFileInfo(file["xet_hash"], file["size"]), start, end))
    except Exception as error:
        if type(error).__name__ != "XetObjectNotFoundError" and "404 Not Found" not in str(error):
            raise
        return None
