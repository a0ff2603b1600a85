"""Uploads. Xet sends a file in blocks of 64 MB, one on each connection, and holds each in memory until it is up.

So the files are fed to it as streams, and only as fast as the ramp's connections can take their blocks.
"""

import contextlib
import functools
import hashlib
import io
import time
from collections import deque
from collections.abc import Callable, Iterable
from concurrent import futures
from pathlib import Path
from typing import Any

from ckptsync.store.mover.job import Job, Row
from ckptsync.util.threads import in_background

_ALONE = 32_000_000
"""A file this large is finished by itself, so that it can be read back while the next goes up, and a kill keeps it."""
_TOGETHER = 2_000
_READ = 4_000_000
_LEFT_OF_A_BLOCK = 40_000_000
"""What a connection has yet to send, on average."""
_LEAD = 0.7
"""Seconds from feeding a block's first byte until it can go."""


def upload(job: Job) -> None:
    _Upload(job).run()


class _Upload:
    """One job's files, the threads that feed them, and the commits that are on their way."""

    def __init__(self, job: Job) -> None:
        self._job, files = job, sorted(job.order["files"], key=lambda file: -file["bytes"])
        self._large = deque([file] for file in files if file["bytes"] >= _ALONE)
        small = [file for file in files if file["bytes"] < _ALONE]
        self._small = deque(small[start : start + _TOGETHER] for start in range(0, len(small), _TOGETHER))
        self._open: list[Any] = []
        self._work: list[futures.Future[None]] = []
        self._waited_at = time.monotonic()

    def run(self) -> None:
        session, feeders = self._job.session() if self._large else None, 0
        while self._large or self._small or not all(work.done() for work in self._work):
            # Where the link never makes a feeder wait, the feeder's own core is the limit.
            is_too_slow = feeders < self._job.order["feeders"] and time.monotonic() - self._waited_at > 1
            if self._large and (not feeders or is_too_slow):
                feeders, self._waited_at = feeders + 1, time.monotonic()
                self._start(self._feed, session, self._large)
            # The small files go while the first large one does, so that they delay neither its start nor the end.
            if self._small and (self._job.done() or all(work.done() for work in self._work)):
                # Asking the Hub whether it has a file's chunks would take a request for each.
                quiet = self._job.session(**{"deduplication.global_dedup_query_enabled": False})
                self._start(self._feed, quiet, self._small)
                self._small = deque()
            futures.wait([work for work in self._work if not work.done()], 0.1, futures.FIRST_COMPLETED)
            for work in [work for work in self._work if work.done()]:
                work.result()

    def _start(self, work: Callable[..., None], *arguments: object) -> None:
        self._work.append(in_background(functools.partial(work, *arguments)))

    def _feed(self, session: Any, groups: deque[list[Row]]) -> None:
        with contextlib.suppress(IndexError):
            while group := groups.popleft():
                commit = session.new_upload_commit(**self._job.order["access"])
                self._job.meters.append(functools.partial(_done, commit))
                self._open.append(commit)
                self._start(self._finish, commit, {file["name"]: self._stream(commit, file) for file in group})

    def _stream(self, commit: Any, file: Row) -> Row:
        with Path(file["path"]).open("rb") if "path" in file else io.BytesIO(file["text"].encode("latin-1")) as data:
            if "pack" not in file:
                return self._write(commit, iter(lambda: data.read(min(_READ, file["bytes"] + 1)), b""))
            from ckptsync.packing.streams import Packer

            with Packer(file["pack"]["base"], self._job.order["cores"]) as packer:
                # Xet's own meter counts the bytes of the pack.
                self._job.meters.append(lambda: packer.saved)
                pack = self._write(commit, packer.pack(data, file["pack"]["stretches"]))
            return {"bytes": packer.done, "sha256": packer.digest.hexdigest(), "pack": pack}

    def _write(self, commit: Any, blocks: Iterable[bytes]) -> Row:
        stream = commit.start_upload_stream()
        for block in blocks:
            self._wait_for_room()
            stream.write(block)
        info = stream.finish().xet_info
        # hf_xet's sha256 of an empty file is all zeros.
        sha256 = info.sha256 if info.file_size else hashlib.sha256().hexdigest()
        return {"bytes": info.file_size, "sha256": sha256, "xet_hash": info.hash}

    def _wait_for_room(self) -> None:
        ramp = self._job.ramp
        while self._unsent() > 4_000_000 + ramp.rate * _LEAD + (ramp.connections - 1) * _LEFT_OF_A_BLOCK:
            self._waited_at = time.monotonic()
            time.sleep(0.02)

    def _unsent(self) -> int:
        reports = [commit.progress() for commit in self._open.copy()]
        return sum(report.total_transfer_bytes - report.total_transfer_bytes_completed for report in reports)

    def _finish(self, commit: Any, payloads: Row) -> None:
        commit.wait_to_finish()
        self._open.remove(commit)
        self._job.finished(payloads)


def _done(commit: Any) -> int:
    return int(commit.progress().total_bytes_completed)


def upload_lfs(job: Job) -> None:
    from huggingface_hub import CommitOperationAdd, HfApi

    def send(file: Row) -> None:
        # The Hub takes a name like this as a large file, and the object has no name until it is committed.
        operation = CommitOperationAdd("object.safetensors", file["path"])
        api = HfApi(job.order["endpoint"], job.order["token"])
        api.preupload_lfs_files(job.order["repo"], [operation], free_memory=False, gitignore_content="")
        job.meters.append(lambda: file["bytes"])
        info = operation.upload_info
        job.finished({file["name"]: {"bytes": info.size, "sha256": info.sha256.hex()}})

    pool = futures.ThreadPoolExecutor(min(4, job.order["connections"]))
    for sent in futures.as_completed([pool.submit(send, file) for file in job.order["files"]]):
        sent.result()
