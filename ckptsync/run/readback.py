"""Proof that the store holds the bytes that were sent."""

import contextlib
import hashlib
import random
import threading
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path

from ckptsync.errors import Cancelled, Error
from ckptsync.model import packs
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Payload
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import ReadBack, Verdict
from ckptsync.run import download
from ckptsync.run.run import Run, Task
from ckptsync.source.bases import Bases
from ckptsync.store.transfers import Control, Wanted
from ckptsync.util import cores
from ckptsync.util.threads import in_background

_SAMPLES, _SAMPLE_BYTES = 8, 1 << 20
_WORTH_OVERLAPPING = 16_000_000


class Proof:
    """Reads one checkpoint's files back, and remembers which have matched. Sampling needs the `local` files.

    A pack is always read in full, and must unpack to the file's own hash. A base that is not among `bases` is fetched.
    """

    def __init__(self, run: Run, task: Task, name: str, local: Path | None, bases: Bases | None = None) -> None:
        self._run, self._task, self._name, self._bases = run, task, name, bases
        # Off the Hub, nothing vouches for the bytes between the samples.
        self._local = local if run.settings.read_back == "sampled" and not run.backend.needs_paths else None
        self._proved: set[tuple[object, ...]] = set()
        self._bytes = 0
        self._sampled = self._was_refused = False
        self._inherited_from: Entry | None = None
        self._early_reader = futures.ThreadPoolExecutor(1)
        """Its thread starts with the first early read, and ends when this is dropped."""
        self._early_reads: list[futures.Future[None]] = []
        self._is_due = threading.Event()

    @property
    def record(self) -> ReadBack:
        return ReadBack(method="sampled" if self._sampled else "full", bytes=self._bytes)

    def has(self, payload: Payload) -> bool:
        return _key(payload) in self._proved

    def accept(self, payload: Payload, *, sampled: bool = False) -> None:
        """Counts a file as proved."""
        self._proved.add(_key(payload))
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
        """Reads an upload back while the next goes up. If that is refused, `finish` does it."""
        if payload.bytes >= _WORTH_OVERLAPPING:
            self._early_reads.append(self._early_reader.submit(self._read_early, name, payload))

    def read_unpublished(self, payloads: Mapping[str, Payload]) -> None:
        """As `read_early`, for all that is left, and waits."""
        self._is_due.set()
        futures.wait(self._early_reads)
        self._try_unpublished(payloads)

    def finish(self, folder: str, payloads: Mapping[str, Payload]) -> list[str]:
        """Reads what is left from `folder`. Returns the files that are missing, or came back wrong twice."""
        if lacking := self._run.store.lacks(folder, payloads):
            return list(lacking)
        self._task.begin("reading back", self._name)
        self._is_due.set()
        futures.wait(self._early_reads)
        if based := [(file, file.base.file.stored.sha256) for file in payloads.values() if file.base]:
            sound = self._sound_bases()
            self._proved -= {_key(file) for file, base in based if base not in sound}
        for _ in range(2):
            self._fetch(folder, payloads)
        return [name for name, payload in payloads.items() if not self.has(payload)]

    def _read_early(self, name: str, payload: Payload) -> None:
        # It would take the cores from the next file's packing or, off the Hub, its hashing. Then all go at once.
        if needs_a_core := payload.pack or payload.placed:
            cores.wait_for_a_free_one(self._is_due, self._task.cancel, self._task.hurry)
        if not (needs_a_core and self._is_due.is_set()):
            self._try_unpublished({name: payload})

    def _try_unpublished(self, payloads: Mapping[str, Payload]) -> None:
        try:
            if not (self._task.hurry.is_set() or self._was_refused):
                self._fetch(None, payloads)
        except (Error, OSError, Cancelled):
            self._was_refused = True

    def _fetch(self, folder: str | None, payloads: Mapping[str, Payload]) -> None:
        distinct = {_key(p): name for name, p in payloads.items() if not self.has(p)}
        wanted, far = {}, {}
        sound = self._sound_bases() if any(payloads[name].base for name in distinct.values()) else set()
        for name, payload in ((name, payloads[name]) for name in distinct.values()):
            if not (base := payload.base and payload.base.file):
                wanted[name] = Wanted(payload, ranges=self._ranges(name, payload))
            elif self._bases and base.stored.sha256 in sound and (path := self._bases.path_of(base)):
                wanted[name] = Wanted(payload, base=path)
            else:
                far[name] = payload
        self._read(folder, wanted, bases_are_local=True)
        if far and folder is not None:
            with contextlib.suppress(download.BadCopy), self._run.scratch_folder() as room:
                for batch in download.with_bases(self._run, self._task, self._name, far, room / "bases"):
                    self._read(folder, batch, bases_are_local=False)
        self._sampled = self._sampled or bool(self._local)

    def _sound_bases(self) -> set[str]:
        """A local base stands for the store's only while a good checkpoint has it, so never after damage was found."""
        sound: set[str] = set()
        for giver in packs.givers(self._run.ledger):
            with contextlib.suppress(Damaged):
                sound |= {base.file.stored.sha256 for base in packs.bases_in(self._run.store.manifest(giver))}
        return sound

    def _read(self, folder: str | None, wanted: Mapping[str, Wanted], *, bases_are_local: bool) -> None:
        # A local base that has changed would give the right file, from a pack that is of no use with the store's base.
        bases = {w.base: w.payload.base.file for w in wanted.values() if bases_are_local and w.base and w.payload.base}
        changed = in_background(lambda: {path for path, file in bases.items() if not download.matches(path, file)})
        matched = []

        def arrived(name: str, sha256: str) -> None:
            self._bytes += wanted[name].bytes
            if sha256 == self._expected(name, wanted[name]):
                matched.append(wanted[name])

        try:
            if wanted:
                total, is_published = sum(file.bytes for file in wanted.values()), folder is not None
                control = (
                    self._task.begin("reading back", self._name, total) if is_published else Control(self._task.hurry)
                )
                self._run.backend.download(folder, wanted, arrived, control)
        finally:
            for file in matched:
                if not (file.base and file.base in changed.result()):
                    self.accept(file.payload, sampled=bool(file.ranges))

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


def _key(payload: Payload) -> tuple[object, ...]:
    """Names the objects. On the Hub equal bytes are one object, and elsewhere each path has its own."""
    objects = [payload.stored, *([payload.base.file.stored] if payload.base else [])]
    return payload.sha256, *((stored.xet_hash, stored.placed) for stored in objects)
