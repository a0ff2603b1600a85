"""Intents: records that are written ahead of files, so that those are found if the ledger never comes to name them."""

import contextlib
import weakref
from collections.abc import Callable, Collection, Iterator, Mapping

from ckptsync.config import tuning
from ckptsync.model.entry import MANIFESTS
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload, SafePath
from ckptsync.model.record import Damaged, Document, fingerprint
from ckptsync.store.backend import Stored, WritableBackend
from ckptsync.store.journal import RUN_RECORD, Claim
from ckptsync.store.store import Store
from ckptsync.util import owners

INTENT = ".intent"

_held: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()
"""By owner, the claims of this process's uploads that may yet be listed."""


class Intent(Document):
    """The files of one change or, with a `folder`, of one upload."""

    paths: dict[SafePath, int]
    folder: SafePath | None = None
    key: str | None = None
    """The stat hash of the local files."""
    owner: str | None = None
    """The process that has the folder to itself."""


def is_old(record: Stored, backend: WritableBackend) -> bool:
    """Whether its writer must have given up by now."""
    return record.written_at is not None and backend.now() - record.written_at > tuning.seconds("abandon")


def delete_in_order(backend: WritableBackend, paths: Collection[str]) -> None:
    """A manifest goes first, so that a ledger which is rebuilt lists nothing that is half gone."""
    backend.delete([path for path in paths if path.startswith(MANIFESTS)])
    backend.delete([path for path in paths if not path.startswith(MANIFESTS)])


class Intents:
    """Those of one run. Any thread may `claim`."""

    def __init__(self, store: Store, backend: WritableBackend) -> None:
        self._store, self._backend = store, backend
        self._claims: weakref.WeakValueDictionary[str, Claim] = weakref.WeakValueDictionary()
        """By the path of their intents."""

    def claim(self, folder: str, sizes: Mapping[str, int], key: str | None, *, shared: bool) -> Claim:
        others = self.read(self._backend.list(RUN_RECORD) if key else {})
        claim = Claim(folder, [other.folder for _, other in others if other.folder and other.key == key])
        owner, paths = owners.new_name(), {f"{folder}/{name}": size for name, size in sizes.items()}
        path = f"{RUN_RECORD}/{fingerprint(owner)}{INTENT}"
        _held[owner] = self._claims[path] = claim
        self._backend.write(
            {path: Intent(paths=paths, folder=folder, key=key, owner=None if shared else owner).encode()}
        )
        return claim

    def ahead_of(self, put: Mapping[str, Payload | bytes]) -> dict[str, bytes]:
        """The intent that a change needs, if it gives paths to uploads that had none."""
        if not any(isinstance(content, Payload) and not content.placed for content in put.values()):
            return {}
        sizes = {path: len(c) if isinstance(c, bytes) else c.bytes for path, c in put.items()}
        return {f"{RUN_RECORD}/{fingerprint(sorted(put))}{INTENT}": Intent(paths=sizes).encode()}

    def fulfil(self, put: Mapping[str, Payload | bytes]) -> list[str]:
        """For a change that has landed. Deletes the uploads that it copied elsewhere, and returns their intents."""
        origins = {c.placed.path: path for path, c in put.items() if isinstance(c, Payload) and c.placed}
        done: list[str] = []
        for intent, claim in self._claims.copy().items():
            if its_own := [origin for origin in origins if origin.startswith(f"{claim.folder}/")]:
                del self._claims[intent]
                # One call deletes in no order, and nothing would name these if their intent went first.
                if copied := [origin for origin in its_own if origins[origin] != origin]:
                    self._backend.delete(copied)
                done.append(intent)
        return done

    def collect(self, ledger: Ledger, records: Mapping[str, Stored], read: Callable[[], Ledger]) -> int:
        """Deletes what writers that gave up have left behind. Returns its size."""
        intents, freed = dict(self.read(records)), 0
        ended = {p for p, intent in intents.items() if is_old(records[p], self._backend) or _has_ended(intent)}
        # A writer may have listed its files just before it ended.
        ledger = read() if any(intents[path].folder for path in ended) else ledger
        busy = {intent.folder for path, intent in intents.items() if path not in ended and intent.folder}
        for path, intent in intents.items():
            if not (strays := self._strays(ledger, intent)) or (path in ended and intent.folder not in busy):
                freed += self._delete(strays)
                self._close(path, intent)
            elif any(intent.key in entry.stat_hashes for entry in ledger.listed()):
                # Another writer has stored the same save. The intent stays, since more of its files may yet come.
                freed += self._delete(strays)
        self._backend.discard_unfinished({})
        return freed

    def delete_all(self, ledger: Ledger, records: Mapping[str, Stored]) -> None:
        for path, intent in self.read(records):
            self._delete(self._strays(ledger, intent))
            self._close(path, intent)

    def read(self, records: Mapping[str, Stored]) -> Iterator[tuple[str, Intent]]:
        for path in [path for path in records if path.endswith(INTENT)]:
            with contextlib.suppress(Damaged):
                yield path, self._store.document(Intent, path)

    def _close(self, path: str, intent: Intent) -> None:
        self._backend.discard_unfinished(intent.paths)
        self._backend.delete([path])

    def _strays(self, ledger: Ledger, intent: Intent) -> dict[str, int]:
        manifest = {f"{MANIFESTS}/{intent.folder}.json": 0} if intent.folder else {}
        return self._store.not_in_use(ledger, intent.paths | manifest)

    def _delete(self, strays: Mapping[str, int]) -> int:
        there = self._backend.stat(strays)
        delete_in_order(self._backend, there)
        return sum(file.bytes for file in there.values())


def _has_ended(intent: Intent) -> bool:
    owner = intent.owner
    return bool(owner and (owners.has_died(owner) or (owners.is_mine(owner) and owner not in _held)))
