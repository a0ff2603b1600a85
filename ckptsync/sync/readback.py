"""Proof that the Hub holds the bytes that were sent."""

import contextlib
import hashlib
import random
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Self

from ckptsync.errors import Cancelled, Error
from ckptsync.hub import Wanted
from ckptsync.manifest import Payload
from ckptsync.record import Damaged
from ckptsync.sync.run import Run
from ckptsync.verdict import ReadBack, Verdict

_SAMPLES, _SAMPLE_BYTES = 8, 1 << 20
_WORTH_OVERLAPPING = 16_000_000


class Proof:
    def __init__(self, run: Run, name: str, local: Path | None) -> None:
        """Sampling needs the `local` files to compare with."""
        self._run, self._name = run, name
        self._local = local if run.settings.read_back == "sampled" else None
        self._proved: set[tuple[str, str | None]] = set()
        self._bytes = 0
        self._sampled = False
        self._pool = ThreadPoolExecutor(1)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._pool.shutdown(wait=False, cancel_futures=True)

    @property
    def record(self) -> ReadBack:
        return ReadBack(method="sampled" if self._sampled else "full", bytes=self._bytes)

    def has(self, payload: Payload) -> bool:
        return (payload.sha256, payload.xet_hash) in self._proved

    def accept(self, payload: Payload, *, sampled: bool = False) -> None:
        self._proved.add((payload.sha256, payload.xet_hash))
        self._sampled = self._sampled or sampled

    def inherit(self) -> None:
        """A file that the newest good checkpoint has too was proved with it."""
        if entry := self._run.ledger.newest_good():
            with contextlib.suppress(Damaged):
                payloads = self._run.store.manifest(entry).payloads.values()
                if self._local or self._run.store.document(Verdict, entry.verdict_path).read_back.method == "full":
                    for payload in payloads:
                        self.accept(payload)

    def early(self, name: str, payload: Payload) -> None:
        """Reads an upload back by its Xet hash while the next goes up. If the Hub refuses, `finish` does it."""

        def attempt() -> None:
            with contextlib.suppress(Error, OSError, Cancelled):
                self._fetch(None, {name: payload})

        if payload.bytes >= _WORTH_OVERLAPPING:
            self._pool.submit(attempt)

    def ahead(self, payloads: Mapping[str, Payload]) -> None:
        """As `early`, for all that is left, and waits."""
        self._pool.submit(lambda: None).result()
        with contextlib.suppress(Error):
            self._fetch(None, payloads)

    def finish(self, folder: str, payloads: Mapping[str, Payload]) -> list[str]:
        """The files that the Hub lacks, or that came back wrong twice."""
        if lacking := self._run.store.lacks(folder, payloads):
            return list(lacking)
        self._run.meter("reading back", self._name, 0)
        self._pool.submit(lambda: None).result()
        for _ in range(2):
            self._fetch(folder, payloads)
        return [name for name, payload in payloads.items() if not self.has(payload)]

    def _fetch(self, folder: str | None, payloads: Mapping[str, Payload]) -> None:
        distinct = {p.sha256: name for name, p in payloads.items() if not self.has(p)}
        wanted = {name: Wanted(payloads[name], ranges=self._ranges(payloads[name])) for name in distinct.values()}

        def arrived(name: str, sha256: str) -> None:
            self._bytes += wanted[name].bytes
            if sha256 == self._expected(name, wanted[name]):
                self.accept(wanted[name].payload, sampled=bool(wanted[name].ranges))

        if wanted and folder:
            meter = self._run.meter("reading back", self._name, sum(w.bytes for w in wanted.values()))
            self._run.store.hash(folder, wanted, arrived, meter)
        elif wanted:
            self._run.store.hash(None, wanted, arrived)
        self._sampled = self._sampled or bool(self._local)

    def _ranges(self, payload: Payload) -> tuple[tuple[int, int], ...]:
        # Without a Xet hash, nothing would vouch for the bytes between the samples.
        if not (self._local and payload.xet_hash) or payload.bytes <= 2 * _SAMPLES * _SAMPLE_BYTES:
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
