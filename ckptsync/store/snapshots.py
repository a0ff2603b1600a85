"""A run's ledger where there is no atomic write of several files, no precondition and no lock.

So nothing is overwritten to record a change. A writer adds a snapshot of the ledger under a new name and then deletes
the snapshots that it had read, and a reader merges whatever snapshots it finds. A long run's base is one of them, and
stays until a writer makes a new one.
"""

import hashlib
import time
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Self

from ckptsync.errors import QuotaFull
from ckptsync.model import ledger
from ckptsync.model.destination import Destination
from ckptsync.model.entry import MANIFESTS, Rules
from ckptsync.model.ledger import UNPACK_SCRIPT, Ledger, encode_base, split
from ckptsync.model.manifest import PACK, Payload
from ckptsync.model.record import Damaged
from ckptsync.store.backend import Stored, WritableBackend
from ckptsync.store.failures import Absent, Conflict, Missing
from ckptsync.store.intents import INTENT, Intents, delete_in_order, is_old
from ckptsync.store.journal import RUN_RECORD, Change, Claim, Edit, Journal
from ckptsync.store.store import Store
from ckptsync.util.log import log

_BASE = "-base-"


class SnapshotJournal(Journal):
    """That of a run in a Hub bucket, in S3 or in a folder."""

    def __init__(self, store: Store, backend: WritableBackend) -> None:
        super().__init__(store)
        self._backend, self._intents = backend, Intents(store, backend)
        self._snapshots: dict[str, Ledger | None] = {}
        self._records: dict[str, Stored] = {}
        """The snapshots and intents, as they were last listed."""
        self._records_below: dict[str, Stored] = {}
        self._shared_records: dict[str, Stored] = {}

    def read(self) -> Ledger:
        return self._retries.retrying(self._read, Conflict)

    def update(self, edit: Edit, seen: Callable[[Ledger], None], *, tidy: bool = False) -> None:
        seen(ledger := self.read())
        if change := edit(ledger):
            ledger = self._apply(change, seen)
        if tidy or change:
            seen(ledger := self._reclaim(ledger))
        if tidy:
            kinds = Counter(_BASE in path for path, read in self._snapshots.items() if read)
            if max(kinds.values(), default=0) > 1:
                self._write(ledger, {})
            self._count_as_freed(self._intents.collect(ledger, self._records, self.read))

    def claim(self, folder: str, sizes: Mapping[str, int], key: str | None = None, *, shared: bool = False) -> Claim:
        return self._intents.claim(folder, sizes, key, shared=shared) if self._backend.needs_paths else Claim(folder)

    def folders_in_the_making(self) -> Collection[str]:
        return {path.partition("/")[0] for _, intent in self._intents.read(self._records) for path in intent.paths}

    def forget(self) -> bool:
        ledger = self.read()
        if ledger.listed() or ledger.parts or ledger.pending_deletes:
            return False
        self._intents.delete_all(ledger, self._records)
        self._backend.delete([*self._backend.stat([UNPACK_SCRIPT]), *self._records])
        return True

    def why_history_stays(self, rules: Rules) -> str | None:
        why = "the bucket keeps old versions (a lifecycle rule can expire them)"
        return why if self._backend.keeps_versions() else None

    def runs(self) -> Sequence[Destination]:
        self._records_below = {path: file for path, file in self._backend.list("").items() if RUN_RECORD in path}
        return self._runs_among(self._records_below)

    def share_with(self, others: Sequence[Self]) -> None:
        records = {self.dest.path(path): file for path, file in self._records_below.items()}
        for other in others:
            its_own = (item for item in records.items() if item[0].startswith(other.dest.path(RUN_RECORD)))
            other._shared_records = {path.removeprefix(other.dest.path("")): file for path, file in its_own}

    def _read(self) -> Ledger:
        shared, self._shared_records = self._shared_records, {}
        try:
            self._records = shared or self._backend.list(RUN_RECORD)
        except Absent:
            self._backend.exists = False
            return Ledger()
        self._backend.exists = True
        self.was_interrupted = any(path.endswith(INTENT) for path in self._records)
        paths = sorted((path for path in self._records if path.endswith(".json")), key=lambda p: (_BASE not in p, p))
        self._snapshots = {path: self._snapshots.get(path) or self._snapshot(path) for path in paths}
        sound = [snapshot for snapshot in self._snapshots.values() if snapshot]
        lacks_its_base = any(snapshot.has_base for snapshot in sound) and _BASE not in paths[0]
        ledger = sound[0] if sound and len(sound) == len(paths) and not lacks_its_base else self._store.rebuilt()
        for snapshot in sound:
            ledger = ledger.merged(snapshot)
        return ledger.with_entries()

    def _snapshot(self, path: str) -> Ledger | None:
        try:
            decode = ledger.decode_base if _BASE in path else Ledger.decode
            return decode(self._store.fetch(path, path.removesuffix(".json").rpartition("-")[2]), path)
        except Damaged as error:
            if isinstance(error.__cause__, Missing):
                raise Conflict(f"The record of {self.dest} keeps changing while it is read; try again.") from error
            return None

    def _apply(self, change: Change, seen: Callable[[Ledger], None]) -> Ledger:
        there = self._backend.stat(change.remove.keys() - change.put.keys())
        unlisted = {path: there[path].bytes for path in sorted(self._store.holding(change.remove, there))}
        ledger = change.ledger.replace(pending_deletes=change.ledger.pending_deletes | unlisted)
        try:
            self._write(ledger, change.put, seen)
        except QuotaFull:
            if not unlisted or any(isinstance(content, Payload) for content in change.put.values()):
                raise
            # There is no room even for the tombstones. The manifests stay, so a rerun can repeat this removal.
            self._backend.delete([path for path in unlisted if not path.startswith(MANIFESTS)])
            self._write(ledger, change.put, seen)
        return ledger

    def _write(
        self, ledger: Ledger, put: Mapping[str, Payload | bytes], seen: Callable[[Ledger], None] = lambda _: None
    ) -> None:
        (snapshots, encoded), intent = self._snapshots_for(ledger), self._intents.ahead_of(put)
        manifests = {path: content for path, content in put.items() if path.startswith(MANIFESTS)}
        files = {path: content for path, content in put.items() if path not in manifests}
        self._backend.write(intent, files, manifests, *({path: data} for path, data in encoded.items()))
        seen(ledger)
        # One that could not be read stays for a while, in case only the downloads were bad.
        superseded = [p for p, read in self._snapshots.items() if read or is_old(self._records[p], self._backend)]
        self._snapshots = dict(snapshots)
        self._records |= {path: Stored(len(data)) for path, data in encoded.items()}
        done = [*(path for path in superseded if path not in snapshots), *intent, *self._intents.fulfil(put)]
        self._backend.delete(done)
        self._records = {path: file for path, file in self._records.items() if path not in done}

    def _snapshots_for(self, ledger: Ledger) -> tuple[dict[str, Ledger], dict[str, bytes]]:
        """The snapshots that hold this ledger, the base first, and the bytes of those that are new."""
        bases = {path: read for path, read in self._snapshots.items() if read and _BASE in path}
        # Of several, any may be about to be deleted by the writer of another.
        old_base = next(iter(bases.values())) if len(bases) == 1 else None
        changes, base = split(ledger, old_base)
        new = [(_BASE, encode_base(base), base)] if base and base is not old_base else []
        snapshots, encoded = ({} if new or not base else bases), {}
        for kind, data, snapshot in [*new, ("-", changes.encode(), changes)]:
            path = f"{RUN_RECORD}/{time.time_ns()}{kind}{hashlib.sha256(data).hexdigest()}.json"
            snapshots[path], encoded[path] = snapshot, data
        return snapshots, encoded

    def _reclaim(self, ledger: Ledger) -> Ledger:
        if not ledger.pending_deletes:
            return ledger
        if any(path.endswith(PACK) for path in ledger.pending_deletes):
            # Another writer may have listed a checkpoint that needs one as its base, since the ledger was read.
            ledger = self.read()
        free = self._store.not_in_use(ledger, ledger.pending_deletes)
        delete_in_order(self._backend, free)
        self._count_as_freed(sum(free.values()))
        self._write(ledger := ledger.replace(pending_deletes={}), {})
        return ledger

    def _count_as_freed(self, size: int) -> None:
        if size and not self._backend.keeps_versions():
            self.reclaimed += size
            log.info("reclaimed", run=str(self.dest), bytes=size)
