"""Downloads. Files are asked for in pieces, several at once, and only as many as make it faster."""

import contextlib
import itertools
import queue
from collections import deque
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import hf_xet

from ckptsync.store.mover.job import Job, Row
from ckptsync.store.mover.receiving import receive, resume_point

Span = tuple[int, int]
Arrivals = queue.SimpleQueue[bytes | Exception | None]
"""A piece's blocks, and then `None` or what went wrong."""
_SMALLEST_STEP = 24 << 20
"""Bytes that are asked for ahead for each of the ramp's connections, if pieces are smaller."""
_TRIES_FOR_THE_CAUSE = 10
_MEGABYTE_IN_MIB = 10**6 / 2**20


class _Missing(Exception):
    """The Hub lacks a file, for which the other files are not to blame."""


def fetch(job: Job) -> None:
    group, done = job.session().new_download_stream_group(**job.order["access"]), dict[str, int]()
    job.meters.append(lambda: sum(done.copy().values()))
    plan = [(file, _spans(file, job.order["piece"])) for file in job.order["files"]]
    pieces = _in_order(job, group, ((file, span) for file, spans in plan for span in spans))

    def sha256_of(file: Row, its_pieces: Iterator[Iterator[bytes]]) -> str:
        blocks, sha256 = itertools.chain.from_iterable(its_pieces), ""
        with contextlib.suppress(_Missing):
            sha256 = receive(file, lambda _: blocks, lambda n: done.update({file["name"]: n}), job.order["cores"])
        # What is left of a bad file must not be taken for the next one's.
        for rest in itertools.chain([blocks], its_pieces):
            with contextlib.suppress(_Missing):
                deque(rest, maxlen=0)
        return sha256

    for file, spans in plan:
        job.finished({file["name"]: sha256_of(file, itertools.islice(pieces, len(spans)))})


def _spans(file: Row, piece: int) -> list[Span]:
    """Xet stores blocks of a large piece's size. A piece that lies across two comes over two connections."""
    if file["ranges"]:
        return [(start, end) for start, end in file["ranges"]]
    start, size = resume_point(file), file["size"]
    cuts = [cut for cut in range(piece // 2, size, piece) if cut > start]
    # The half piece at the start must not cost a request more.
    cuts = cuts[1:] if len(cuts) * piece * _MEGABYTE_IN_MIB >= size - start else cuts
    return list(itertools.pairwise([start, *cuts, size])) if start < size else []


def _in_order(job: Job, group: Any, wanted: Iterator[tuple[Row, Span]]) -> Iterator[Iterator[bytes]]:
    """Yields each piece's blocks. It asks ahead for as many bytes as the ramp allows, be they of many files."""
    most, tries = job.order["connections"], _TRIES_FOR_THE_CAUSE if job.order["patient"] else 1
    pool, ahead = ThreadPoolExecutor(most), deque[tuple[Arrivals, int]]()

    def ask_ahead() -> None:
        while len(ahead) < 2 * most and not _is_enough(job, sum(size for _, size in ahead)):
            if not (piece := next(wanted, None)):
                return
            file, (start, end) = piece
            ahead.append((arrivals := Arrivals(), end - start))
            pool.submit(_fetch_piece, group, file, (start, end), tries, arrivals)

    def blocks_of_the_first() -> Iterator[bytes]:
        while True:
            # A block may take seconds, and the ramp does not wait for it.
            ask_ahead()
            with contextlib.suppress(queue.Empty):
                if not isinstance(block := ahead[0][0].get(timeout=0.05), bytes):
                    break
                yield block
        ahead.popleft()
        if block:
            raise block

    ask_ahead()
    while ahead:
        yield blocks_of_the_first()
        ask_ahead()


def _is_enough(job: Job, asked: int) -> bool:
    """More is asked for than the ramp's connections carry, so that the link is busy while a piece is hashed."""
    each, connections = job.order["block"], job.ramp.connections
    return bool(
        asked >= min(max((connections + 2) * each, connections * _SMALLEST_STEP), job.order["connections"] * each)
    )


def _fetch_piece(group: Any, file: Row, span: Span, tries: int, arrivals: Arrivals) -> None:
    (start, end), info = span, hf_xet.XetFileInfo(file["xet_hash"], file["size"])
    try:
        # When a request fails, Xet's stream may just end, with no error. Taken for data, that would look like damage.
        for _ in range(tries):
            for block in group.download_stream(info, start, end):
                arrivals.put(block)
                start += len(block)
            if start >= end:
                return arrivals.put(None)
        raise ConnectionError("a download ended early")
    except Exception as error:
        is_missing = type(error).__name__ == "XetObjectNotFoundError" or "404 Not Found" in str(error)
        return arrivals.put(_Missing() if is_missing else error)
