"""A run's records, and whether its destination has the objects that they name."""

import contextlib
import hashlib
from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ckptsync.model.entry import MANIFESTS, Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import PACK, Manifest, Payload, digest, objects_of
from ckptsync.model.part import Part, PartManifest
from ckptsync.model.record import Damaged, Document, fingerprint
from ckptsync.model.verdict import Verdict
from ckptsync.store.backend import Backend, Stored
from ckptsync.store.failures import Missing
from ckptsync.store.transfers import Control, Wanted
from ckptsync.util import state
from ckptsync.util.log import log

D = TypeVar("D", bound=Document)
T = TypeVar("T")

_MAX_RECORD = 50_000_000
_CACHED_FILES = 4_000
"""Manifests are remembered for up to this many files, and each counts as twenty more."""
_REMEMBERED_HASHES = 40_000


class Store:
    """It only reads, and any thread may use it."""

    def __init__(self, backend: Backend) -> None:
        self.dest, self.backend = backend.dest, backend
        self._has_rebuilt = False
        self._manifests: dict[tuple[object, ...], Manifest] = {}

    def fetch(self, path: str, sha256: str, limit: int = _MAX_RECORD) -> bytes:
        """A small file."""

        def checked(data: bytes) -> bytes:
            if hashlib.sha256(data).hexdigest() != sha256:
                raise Damaged(f"{path} in {self.dest} is not what was stored; run `ckptsync verify`.")
            return data

        return self.parsed(path, checked, limit)

    def document(self, kind: type[D], path: str) -> D:
        return self.parsed(path, lambda data: kind.decode(data, path))

    def manifest(self, entry: Entry, *, afresh: bool = False) -> Manifest:
        path = entry.manifest_path

        def checked(data: bytes) -> Manifest:
            manifest = Manifest.decode(data, path)
            is_as_stored = entry.files_hash in (None, manifest.files_hash)
            if not is_as_stored or (digest(manifest.as_saved), manifest.folder) != (entry.digest, entry.folder):
                raise Damaged(f"{path} in {self.dest} was changed", f"push {entry.name} again to repair it")
            # Slimming writes the manifest first, and has happened only once the ledger says so.
            return manifest.slim() if entry.slimmed_files else manifest.whole()

        # A folder's name alone would not do: a repo that is deleted and made again has other files under it.
        key = entry.folder, entry.digest, entry.manifest_id, entry.files_hash, entry.slimmed_files
        if afresh or not (manifest := self._manifests.get(key)):
            manifest = self.parsed(path, checked)
            kept = [*self._manifests.items(), (key, manifest)]
            while len(kept) > 1 and sum(20 + len(other.payloads) for _, other in kept) > _CACHED_FILES:
                del kept[0]
            self._manifests = dict(kept)
        return manifest

    def lacks(self, folder: str, payloads: Mapping[str, Payload]) -> Sequence[str]:
        """The files for which an object is missing, or is another than the manifest has."""
        lacking = self.lacking(objects_of(folder, payloads))
        return [name for name, payload in payloads.items() if not lacking.isdisjoint(payload.objects(folder, name))]

    def lacking(self, objects: Mapping[str, Payload]) -> set[str]:
        """The paths that do not hold these objects, or are listed without them."""
        found = self.backend.stat(objects)
        return objects.keys() - self.holding(objects, found) | self.backend.purged(found)

    def holding(self, objects: Mapping[str, Payload | None], listing: Mapping[str, Stored]) -> set[str]:
        """The listed paths that hold these objects, for which `None` stands for any.

        Where the listing cannot tell, the object is read. This machine remembers what it found in each version.
        """
        known = {path: not p or listing[path].compare(p) for path, p in objects.items() if path in listing}
        if doubtful := {path: p for path, p in objects.items() if p and known.get(path, False) is None}:
            hashes = self._hashes_of(doubtful, listing)
            known |= {path: hashes.get(path) == payload.sha256 for path, payload in doubtful.items()}
        return {path for path, is_held in known.items() if is_held}

    def not_in_use(
        self, ledger: Ledger, files: Mapping[str, T], put: Mapping[str, Payload | bytes] | None = None
    ) -> dict[str, T]:
        """Those of the files that nothing listed needs, not even as a base. `put` has manifests yet to be stored.

        One whose manifest cannot be read is taken to need all that it might.
        """
        in_use = ledger.paths_in_use()
        free = {path: file for path, file in files.items() if not in_use(path)}
        users: list[Entry | Part] = [*ledger.listed(), *ledger.parts.values()]
        for user in users:
            folders = tuple(f"{folder}/" for folder in user.bases or ())
            needed = {path for path in free if path.startswith(folders) and path.endswith(PACK)} if folders else set()
            if isinstance(user, Entry) and not user.fills_its_folder:
                needed |= {path for path in free if path.startswith(user.path_of(""))}
            if needed:
                with contextlib.suppress(Damaged):
                    needed &= self._objects_of(user, (put or {}).get(user.manifest_path)).keys()
                free = {path: file for path, file in free.items() if path not in needed}
        return free

    def possible_bases(self, entry: Entry) -> dict[str, Payload | None]:
        """For a checkpoint whose manifest is damaged: all the packs in the folders that hold its bases."""
        listed = (item for folder in entry.bases or () for item in self.backend.list(folder).items())
        packs = ((path, stored) for path, stored in listed if path.endswith(PACK))
        return {path: Payload(bytes=s.bytes, sha256=s.sha256) if s.sha256 else None for path, s in packs}

    def _objects_of(self, user: Entry | Part, unstored: object) -> Mapping[str, Payload]:
        path = user.manifest_path
        if isinstance(user, Entry):
            return (Manifest.decode(unstored, path) if isinstance(unstored, bytes) else self.manifest(user)).objects
        part = PartManifest.decode(unstored, path) if isinstance(unstored, bytes) else self.document(PartManifest, path)
        return objects_of(user.folder, part.payloads)

    def carry(self, path: str, payload: Payload) -> Payload | bytes:
        """What to `put` in order to copy a stored file. Only a blob's bytes travel again."""
        return self.fetch(path, payload.sha256) if payload.git_blob else payload.stored

    def parsed(
        self,
        path: str,
        parse: Callable[[bytes], T],
        limit: int = _MAX_RECORD,
        read: Callable[[int], bytes] | None = None,
    ) -> T:
        """One bad download does not condemn a file. `read` fetches it from elsewhere, up to a limit."""

        def content() -> bytes:
            try:
                data = read(limit) if read else self.backend.read(path, limit)
            except Missing as missing:
                if missing.code == "RevisionNotFound":
                    raise
                remedy = "push that checkpoint again to repair it"
                raise Damaged(f"{path} is missing from {self.dest}", remedy) from missing
            if len(data) > limit:
                raise Damaged(f"{path} in {self.dest} is far too large to be ours; restore or delete it.")
            return data

        for _ in range(2):
            data = content()
            with contextlib.suppress(Damaged):
                return parse(data)
        return parse(content())

    def rebuilt(self) -> Ledger:
        """The ledger as the manifests and verdicts imply it. Why each was kept is lost, so they are marked to stay."""
        entries = []
        for path, stored in self.backend.list(MANIFESTS).items():
            # One that cannot be read is still listed, so that a damaged run never looks like an empty one.
            folder = path.removeprefix(f"{MANIFESTS}/").removesuffix(".json")
            entry = Entry(name=folder, folder=folder, digest="0" * 64, bytes=0, files=0, saved_at=0, found_at=0)
            with contextlib.suppress(Damaged):
                entry = Entry.of(self.document(Manifest, path), stored.id)
                entry = entry.with_verdict(self.document(Verdict, entry.verdict_path)).replace(mark="keep")
            entries.append(entry)
        if entries and not self._has_rebuilt:
            self._has_rebuilt = True
            log.warning("rebuilt the ledger, and marked all to be kept", run=str(self.dest))
        return Ledger().with_entries(*entries)

    def _hashes_of(self, objects: Mapping[str, Payload], listing: Mapping[str, Stored]) -> dict[str, str]:
        memory = state.home() / "hashes" / f"{fingerprint(str(self.dest))}.json"
        keys = {path: fingerprint([path, listing[path].bytes, listing[path].id]) for path in objects}
        remembered = state.load(memory)
        hashes = {path: p.sha256 for path, p in objects.items() if remembered.get(keys[path]) == p.sha256}
        # With its other hashes, a file would be fetched by those and not by its path.
        unread = {
            path: Wanted(Payload(bytes=p.bytes, sha256=p.sha256)) for path, p in objects.items() if path not in hashes
        }
        if unread:
            self.backend.download("", unread, hashes.__setitem__, Control(self.backend.retries.cancel))
            remembered |= {keys[path]: sha256 for path, sha256 in hashes.items() if listing[path].id}
            state.save(memory, dict([*remembered.items()][-_REMEMBERED_HASHES:]))
        return hashes
