"""Proof that the Hub holds the bytes that were sent."""

import contextlib
import hashlib
import random
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path

from ckptsync.errors import Cancelled, Error
from ckptsync.hub import Control, Wanted
from ckptsync.model.ledger import Entry
from ckptsync.model.manifest import Payload
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import ReadBack, Verdict
from ckptsync.run.run import Run
from ckptsync.run.task import Task

_SAMPLES, _SAMPLE_BYTES = 8, 1 << 20
_WORTH_OVERLAPPING = 16_000_000


class Proof:
    """Reads one checkpoint's files back, and remembers which have matched. Sampling needs the `local` files."""

    def __init__(self, run: Run, task: Task, name: str, local: Path | None) -> None:
        self._run, self._task, self._name = run, task, name
        self._local = local if run.settings.read_back == "sampled" else None
        self._proved: set[tuple[str, str | None]] = set()
        self._bytes = 0
        self._sampled = self._was_refused = False
        self._inherited_from: Entry | None = None
        self._early_reader = futures.ThreadPoolExecutor(1)
        """Its thread starts with the first early read, and ends when this is dropped."""
        self._early_reads: list[futures.Future[None]] = []

    @property
    def record(self) -> ReadBack:
        return ReadBack(method="sampled" if self._sampled else "full", bytes=self._bytes)

    def has(self, payload: Payload) -> bool:
        return (payload.sha256, payload.xet_hash) in self._proved

    def accept(self, payload: Payload, *, sampled: bool = False) -> None:
        """Counts a file as proved."""
        self._proved.add((payload.sha256, payload.xet_hash))
        self._sampled = self._sampled or sampled

    def inherit(self) -> None:
        """Accepts the files of the newest good checkpoint, which were proved with it."""
        entry = self._run.ledger.newest_good()
        if not entry or entry == self._inherited_from:
            return
        self._inherited_from = entry
        with contextlib.suppress(Damaged):
            payloads = self._run.store.manifest(entry).payloads.values()
            if self._local or self._run.store.document(Verdict, entry.verdict_path).read_back.method == "full":
                for payload in payloads:
                    self.accept(payload)

    def read_early(self, name: str, payload: Payload) -> None:
        """Reads an upload back by its Xet hash while the next goes up. If the Hub refuses, `finish` does it."""
        if payload.bytes >= _WORTH_OVERLAPPING:
            self._early_reads.append(self._early_reader.submit(self._try_unpublished, {name: payload}))

    def read_unpublished(self, payloads: Mapping[str, Payload]) -> None:
        """As `read_early`, for all that is left, and waits."""
        futures.wait(self._early_reads)
        self._try_unpublished(payloads)

    def finish(self, folder: str, payloads: Mapping[str, Payload]) -> list[str]:
        """Reads what is left from `folder`. Returns the files that are missing, or came back wrong twice."""
        if lacking := self._run.store.lacks(folder, payloads):
            return list(lacking)
        self._task.begin("reading back", self._name)
        futures.wait(self._early_reads)
        for _ in range(2):
            self._fetch(folder, payloads)
        return [name for name, payload in payloads.items() if not self.has(payload)]

    def _try_unpublished(self, payloads: Mapping[str, Payload]) -> None:
        try:
            if not (self._task.hurry.is_set() or self._was_refused):
                self._fetch(None, payloads)
        except (Error, OSError, Cancelled):
            self._was_refused = True

    def _fetch(self, folder: str | None, payloads: Mapping[str, Payload]) -> None:
        distinct = {p.sha256: name for name, p in payloads.items() if not self.has(p)}
        wanted = {name: Wanted(payloads[name], ranges=self._ranges(name, payloads[name])) for name in distinct.values()}

        def arrived(name: str, sha256: str) -> None:
            self._bytes += wanted[name].bytes
            if sha256 == self._expected(name, wanted[name]):
                self.accept(wanted[name].payload, sampled=bool(wanted[name].ranges))

        if wanted:
            total = sum(file.bytes for file in wanted.values())
            control = self._task.begin("reading back", self._name, total) if folder else Control(self._task.hurry)
            self._run.store.hash(folder, wanted, arrived, control)
        self._sampled = self._sampled or bool(self._local)

    def _ranges(self, name: str, payload: Payload) -> tuple[tuple[int, int], ...]:
        # Without a Xet hash, nothing would vouch for the bytes between the samples.
        if not (self._local and payload.xet_hash) or payload.bytes <= 2 * _SAMPLES * _SAMPLE_BYTES:
            return ()
        if not (self._local / name).exists():
            return ()
        last = payload.bytes - _SAMPLE_BYTES
        starts = sorted([0, last, *(random.randrange(last) for _ in range(_SAMPLES - 2))])
        return tuple((start, start + _SAMPLE_BYTES) for start in starts)

    def _expected(self, name: str, wanted: Wanted) -> str:
        if not (wanted.ranges and self._local):
            return wanted.payload.sha256
        digest = hashlib.sha256()
        with (self._local / name).open("rb") as stream:
            for start, end in wanted.ranges:
                stream.seek(start)
                digest.update(stream.read(end - start))
        return digest.hexdigest()
