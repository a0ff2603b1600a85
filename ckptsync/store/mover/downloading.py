"""Downloads. Files are asked for in pieces, several at once, and only as many as make it faster."""

import itertools
from collections import deque
from collections.abc import Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import Any

import hf_xet

from ckptsync.store.mover.job import Job, Row
from ckptsync.store.mover.receiving import receive, resume_point

Span = tuple[int, int]
_SMALLEST_STEP = 24 << 20
"""Bytes that are asked for ahead for each of the ramp's connections, if pieces are smaller."""
_TRIES_FOR_THE_CAUSE = 10


class _Missing(Exception):
    """The Hub lacks a file, for which the other files are not to blame."""


def fetch(job: Job) -> None:
    group, done = job.session().new_download_stream_group(**job.order["access"]), dict[str, int]()
    job.meters.append(lambda: sum(done.copy().values()))
    plan = [(file, _spans(file, job.order["piece"])) for file in job.order["files"]]
    pieces = _in_order(job, group, ((file, span) for file, spans in plan for span in spans))

    def sha256_of(file: Row, its_pieces: Iterator[list[bytes] | None]) -> str:
        def blocks(_: int) -> Iterator[bytes]:
            for piece in its_pieces:
                if piece is None:
                    raise _Missing
                yield from piece

        try:
            sha256 = receive(file, blocks, lambda count: done.update({file["name"]: count}), job.order["cores"])
        except _Missing:
            sha256 = ""
        # What is left of a bad file must not be taken for the next one's.
        deque(its_pieces, maxlen=0)
        return sha256

    for file, spans in plan:
        job.finished({file["name"]: sha256_of(file, itertools.islice(pieces, len(spans)))})


def _spans(file: Row, piece: int) -> list[Span]:
    if file["ranges"]:
        return [(start, end) for start, end in file["ranges"]]
    return [(start, min(start + piece, file["size"])) for start in range(resume_point(file), file["size"], piece)]


def _in_order(job: Job, group: Any, wanted: Iterator[tuple[Row, Span]]) -> Iterator[list[bytes] | None]:
    """Asks ahead for as many bytes as the ramp allows, so small files go many at a time."""
    most, tries = job.order["connections"], _TRIES_FOR_THE_CAUSE if job.order["patient"] else 1
    pool, ahead = ThreadPoolExecutor(most), deque[tuple[Future[list[bytes] | None], int]]()
    for file, (start, end) in wanted:
        ahead.append((pool.submit(_piece, group, file, start, end, tries), end - start))
        while ahead and (len(ahead) >= 2 * most or _is_enough(job, sum(size for _, size in ahead))):
            # A piece may take seconds, and the ramp does not wait for it.
            if wait([ahead[0][0]], 0.05).done:
                yield ahead.popleft()[0].result()
    while ahead:
        yield ahead.popleft()[0].result()


def _is_enough(job: Job, asked: int) -> bool:
    """One piece more than the ramp has connections, so that the link is busy while a piece is hashed."""
    piece = job.order["piece"]
    wanted = max((job.ramp.connections + 1) * piece, job.ramp.connections * _SMALLEST_STEP)
    return bool(asked >= min(wanted, job.order["connections"] * piece))


def _piece(group: Any, file: Row, start: int, end: int, tries: int) -> list[bytes] | None:
    """`None` if the Hub lacks the file."""
    # When a request fails, Xet's stream may just end, with no error. Taken for data, that would look like damage.
    for _ in range(tries):
        try:
            blocks = list(group.download_stream(hf_xet.XetFileInfo(file["xet_hash"], file["size"]), start, end))
        except Exception as error:
            if type(error).__name__ != "XetObjectNotFoundError" and "404 Not Found" not in str(error):
                raise
            return None
        if sum(map(len, blocks)) >= end - start:
            return blocks
    raise ConnectionError("a download ended early")
