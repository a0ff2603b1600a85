"""What a repo and a bucket both offer. Paths are relative to the destination's prefix."""

import contextlib
import hashlib
import posixpath
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, Self, TypeVar

from huggingface_hub import constants

from ckptsync.errors import NeedsPerson, Unreachable
from ckptsync.model.destination import Destination
from ckptsync.model.entry import MANIFESTS, Entry, Rules
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import PACK, Manifest, Payload, bases_of, digest, objects_of
from ckptsync.model.part import Part, PartManifest
from ckptsync.model.record import Damaged, Document
from ckptsync.model.verdict import Verdict
from ckptsync.store.hub import account
from ckptsync.store.hub.client import Client, Missing
from ckptsync.store.hub.login import current_token
from ckptsync.store.hub.transfers import Control, ToPack, Transfers, Wanted
from ckptsync.util.log import log

D = TypeVar("D", bound=Document)
T = TypeVar("T")

RUN_RECORD = ".ckptsync/run"
"""The paths of a ledger's files begin like this, in a repo and in a bucket."""
_MAX_RECORD = 50_000_000
_CACHED_FILES = 4_000
"""Manifests are remembered for up to this many files, and each counts as twenty more."""


@dataclass(frozen=True)
class Stored:
    """A file as the Hub lists it."""

    bytes: int
    sha256: str | None = None
    git_blob: str | None = None
    xet_hash: str | None = None

    @classmethod
    def from_row(cls, row: Mapping[str, Any]) -> Self:
        large = row.get("lfs") or {}
        return cls(row["size"], large.get("oid"), None if large else row.get("oid"), row.get("xetHash"))

    @property
    def id(self) -> str | None:
        return self.git_blob or self.xet_hash

    def is_copy_of(self, payload: Payload) -> bool:
        pairs = [(self.sha256, payload.sha256), (self.git_blob, payload.git_blob), (self.xet_hash, payload.xet_hash)]
        # A repo may name its blobs with SHA-256, which cannot be compared with our SHA-1.
        return self.bytes == payload.bytes and all(a == b for a, b in pairs if a and b and len(a) == len(b))


@dataclass(frozen=True)
class Change:
    """One step of a run's record. `put` is stored before the ledger names it, and `remove` goes only after."""

    title: str
    ledger: Ledger
    put: Mapping[str, Payload | bytes] = field(default_factory=dict)
    remove: Mapping[str, Payload | None] = field(default_factory=dict)
    """A file with a payload is removed only if it still has those bytes."""


Edit = Callable[[Ledger], Change | None]
"""It may be called again, even after its change has landed, and must then return `None`."""


def chained(edits: Sequence[Edit]) -> Edit:
    """Returns one edit that makes all these changes, one after the other."""

    def edit(ledger: Ledger) -> Change | None:
        changes: list[Change] = []
        for one in edits:
            changes += filter(None, [one(changes[-1].ledger if changes else ledger)])
        if len(changes) < 2:
            return next(iter(changes), None)
        put = {path: content for change in changes for path, content in change.put.items()}
        remove = {path: file for change in changes for path, file in change.remove.items()}
        return Change(f"{changes[0].title}, and {len(changes) - 1} more", changes[-1].ledger, put, remove)

    return edit


class Store(ABC):
    """One run's place on the Hub. `read` and `update` are for one thread at a time, and the rest for any."""

    exists = True
    """What the last read found."""
    was_interrupted = False
    """A writer may have stored files that the ledger does not know of."""
    root_card: Callable[[Sequence[str]], bytes] | None = None
    """Makes the card of a repo's root from the prefixes of its runs."""

    def __init__(self, dest: Destination, client: Client, transfers: Transfers) -> None:
        self.dest, self.client, self.transfers = dest, client, transfers
        self.reclaimed = 0
        self._has_rebuilt = False
        self._identity: tuple[str | None, Any] = None, {}
        self._manifests: dict[tuple[str, str, str | None], Manifest] = {}

    @abstractmethod
    def create(self, public: bool) -> None:
        """Makes the repo or bucket if it is missing."""

    @abstractmethod
    def delete_everything(self) -> None:
        """Deletes the whole repo or bucket. It is only for one that this process has made as a scratch."""

    @abstractmethod
    def is_public(self) -> bool: ...

    @abstractmethod
    def read(self) -> Ledger: ...

    @abstractmethod
    def update(self, edit: Edit, seen: Callable[[Ledger], None], *, tidy: bool = False) -> None:
        """Applies `edit` to the latest ledger. `tidy` also reclaims storage and updates the verified branch.

        `seen` gets each ledger that is read or written, so the caller knows what landed even if a later step fails.
        """

    @abstractmethod
    def forget(self) -> bool:
        """Deletes the records of a run that lists nothing and owes nothing. Returns whether that was so."""

    @abstractmethod
    def stat(self, paths: Collection[str]) -> dict[str, Stored]: ...

    @abstractmethod
    def list(self, folder: str) -> dict[str, Stored]:
        """All files below a folder, or below the prefix if that is `""`."""

    @abstractmethod
    def url(self, path: str) -> str: ...

    @abstractmethod
    def id_of(self, data: bytes) -> str | None:
        """The `Stored.id` that a record with these bytes will have."""

    def runs_below(self) -> Sequence[Destination]:
        """The runs under longer prefixes. It lists every file below this one."""
        return [dest for dest in self.runs() if dest != self.dest]

    def runs(self) -> Sequence[Destination]:
        """As `runs_below`, with this one if it is a run."""
        return self._runs_among(self.list(""))

    def _runs_among(self, paths: Iterable[str]) -> Sequence[Destination]:
        records = (f"/{self.dest.path(path)}".partition(f"/{RUN_RECORD}") for path in paths)
        prefixes = {prefix[1:] for prefix, is_record, _ in records if is_record}
        return [replace(self.dest, prefix=prefix) for prefix in sorted(prefixes)]

    @abstractmethod
    def may_hold_runs(self) -> bool:
        """A few requests, to save listing a place that ckptsync has never written to."""

    @abstractmethod
    def share_with(self, others: Sequence[Self]) -> None:
        """After `runs`, spares the next `read` of each of those runs all requests but the one for its own ledger."""

    def other_refs(self) -> Sequence[str]:
        """The tags, branches and pull requests that are not ours, whose files are never deleted."""
        return ()

    def is_known_parent(self) -> bool:
        """Whether the last read showed runs under longer prefixes. Only a repo keeps a list of them."""
        return False

    def is_root_card(self, stored: Stored) -> bool:
        """Whether it is our list of the repo's runs, which gives way to the card of a run at the root."""
        return False

    def stat_as_read(self, paths: Collection[str]) -> dict[str, Stored]:
        """As `stat`, for an edit. A repo answers for the commit that the change will follow, often from memory."""
        return self.stat(paths)

    def is_free(self, folder: str) -> bool:
        """For an edit: whether a change can be sure to have this folder to itself. In a bucket none can."""
        return False

    def head(self) -> str | None:
        """The commit that was last read, where there are commits."""
        return None

    def revision(self, entry: Entry) -> str | None:
        """The commit of the verified branch, if that holds this checkpoint."""
        return None

    def why_history_stays(self, rules: Rules) -> str | None:
        """Why removing a checkpoint frees no storage, if that is so."""
        return None

    def purged(self, files: Mapping[str, Stored]) -> set[str]:
        """Those of these listed paths whose objects have been deleted. In a bucket a path goes with its bytes."""
        return set()

    def upload(
        self,
        files: Mapping[str, Path | ToPack],
        control: Control,
        arrived: Callable[[str, Payload], None] = lambda *_: None,
        afresh: bool = False,
        largest_blob: int = 10_000_000,
    ) -> dict[str, Payload]:
        """Sends the bytes. They have no path on the Hub until a change puts them somewhere.

        A payload with a `git_blob` has not been sent: its bytes go in the change itself.
        """
        payloads = self._blobs({name: file for name, file in files.items() if isinstance(file, Path)}, largest_blob)

        def note(name: str, payload: Payload) -> None:
            payloads[name] = payload
            arrived(name, payload)

        self.transfers.upload(
            {name: file for name, file in files.items() if name not in payloads}, note, control, afresh
        )
        return payloads

    def hash(
        self,
        folder: str | None,
        wanted: Mapping[str, Wanted],
        arrived: Callable[[str, str], None],
        control: Control,
    ) -> None:
        """Fetches files of `folder`, past every cache. With `None`, fetches uploads that have no path yet."""

        def url(name: str) -> str:
            return self.url(posixpath.join(folder or "", wanted[name].payload.stored_name(name)))

        self.transfers.fetch(wanted, None if folder is None else url, arrived, control, self._is_purged)

    def fetch(self, path: str, sha256: str, limit: int = _MAX_RECORD) -> bytes:
        """A small file."""

        def checked(data: bytes) -> bytes:
            if hashlib.sha256(data).hexdigest() != sha256:
                raise Damaged(f"{path} on the Hub is not what was stored; run `ckptsync verify`.")
            return data

        return self.read_file(self.url(path), path, checked, limit)

    def document(self, kind: type[D], path: str) -> D:
        return self.read_file(self.url(path), path, lambda data: kind.decode(data, path))

    def manifest(self, entry: Entry, *, afresh: bool = False) -> Manifest:
        path = entry.manifest_path

        def checked(data: bytes) -> Manifest:
            manifest = Manifest.decode(data, path)
            is_as_stored = entry.files_hash in (None, manifest.files_hash)
            if not is_as_stored or (digest(manifest.payloads), manifest.folder) != (entry.digest, entry.folder):
                raise Damaged(f"{path} on the Hub was changed", f"push {entry.name} again to repair it")
            return manifest

        # A folder's name alone would not do: a repo that is deleted and made again has other files under it.
        key = entry.folder, entry.digest, entry.manifest_id
        if afresh or not (manifest := self._manifests.get(key)):
            manifest = self.read_file(self.url(path), path, checked)
            kept = [*self._manifests.items(), (key, manifest)]
            while len(kept) > 1 and sum(20 + len(other.payloads) for _, other in kept) > _CACHED_FILES:
                del kept[0]
            self._manifests = dict(kept)
        return manifest

    def lacks(self, folder: str, payloads: Mapping[str, Payload]) -> Sequence[str]:
        """The files for which the Hub lacks an object, or lists another than the manifest has."""
        objects = objects_of(folder, payloads)
        lacking = self.lacking(objects)
        return [name for name, payload in payloads.items() if not lacking.isdisjoint(payload.objects(folder, name))]

    def lacking(self, objects: Mapping[str, Payload]) -> set[str]:
        """The paths that do not hold these objects, or are listed without them."""
        found = self.stat(objects)
        sound = (path for path, there in found.items() if path in objects and there.is_copy_of(objects[path]))
        return objects.keys() - sound | self.purged(found)

    def not_in_use(
        self, ledger: Ledger, files: Mapping[str, T], put: Mapping[str, Payload | bytes] | None = None
    ) -> dict[str, T]:
        """Those of the files that nothing listed needs, not even as a base. `put` has manifests yet to be stored.

        One whose manifest cannot be read is taken to need all the packs in the folders that its entry names.
        """
        in_use = ledger.paths_in_use()
        free = {path: file for path, file in files.items() if not in_use(path)}
        users: list[Entry | Part] = [*ledger.listed(), *ledger.parts.values()]
        for user in users:
            folders = tuple(f"{folder}/" for folder in user.bases or ())
            if folders and (needed := {path for path in free if path.startswith(folders) and path.endswith(PACK)}):
                with contextlib.suppress(Damaged):
                    needed &= bases_of(self._payloads_of(user, (put or {}).get(user.manifest_path))).keys()
                free = {path: file for path, file in free.items() if path not in needed}
        return free

    def possible_bases(self, entry: Entry) -> dict[str, Payload | None]:
        """For a checkpoint whose manifest is damaged: all the packs in the folders that hold its bases."""
        listed = (item for folder in entry.bases or () for item in self.list(folder).items() if item[0].endswith(PACK))
        return {path: Payload(bytes=s.bytes, sha256=s.sha256) if s.sha256 else None for path, s in listed}

    def _payloads_of(self, user: Entry | Part, unstored: object) -> Mapping[str, Payload]:
        path = user.manifest_path
        if isinstance(unstored, bytes):
            return (Manifest if isinstance(user, Entry) else PartManifest).decode(unstored, path).payloads
        return (self.manifest(user) if isinstance(user, Entry) else self.document(PartManifest, path)).payloads

    def carry(self, path: str, payload: Payload) -> Payload | bytes:
        """What to `put` in order to copy a stored file. Only a blob's bytes travel again."""
        return self.fetch(path, payload.sha256) if payload.git_blob else payload.stored

    def check_writable(self) -> bool:
        """Raises if the token cannot write here. Returns whether transfers go over Xet."""
        if not current_token():
            raise NeedsPerson("There is no token; run `hf auth login`, or set HF_TOKEN.")
        if not self.exists:
            # Whether a login may create it shows only when that is tried.
            if account.token_of(self.whoami()):
                self.check_visible()
            if account.token_of(self.whoami()).get("role") == "read":
                raise NeedsPerson("The token can only read; make one with write access.")
            return self.dest.bucket or not constants.HF_HUB_DISABLE_XET
        if not self.dest.bucket:
            self.client.request("GET", f"/api/models/{self.dest.id}/auth-check/write")
        return self.transfers.has_xet("write")

    def check_visible(self) -> None:
        """A private repo that the token may not see looks just like a missing one. Raises unless it would see it."""
        if not current_token():
            raise NeedsPerson(f"{self.dest} is missing or private; run `hf auth login`, or set HF_TOKEN.")
        if why := account.why_it_may_be_hidden(self.whoami(), self.dest.id):
            raise NeedsPerson(
                f"{self.dest} is missing or private, and {why}", "check DEST, or create it, or use a token for it"
            )

    def whoami(self) -> Any:
        """The Hub allows few of these requests."""
        if self._identity[0] != (token := current_token()):
            self._identity = token, self.client.json("GET", "/api/whoami-v2")
        return self._identity[1]

    def _blobs(self, files: Mapping[str, Path], largest: int) -> dict[str, Payload]:
        """Those of the files that are stored in git itself."""
        return {}

    def _absent(self, missing: Missing) -> Ledger:
        """Only the Hub's own word that there is no such repo counts. Any proxy can say 404."""
        if missing.code != "RepoNotFound":
            raise Unreachable(f"The answer about {self.dest} is a bare 404; check HF_ENDPOINT and try again.")
        self.exists = False
        return Ledger()

    def _is_purged(self, payload: Payload) -> bool:
        """Whether the Hub refuses this file because its object was deleted, and not because of who asks."""
        return False

    def read_file(self, url: str, path: str, parse: Callable[[bytes], T], limit: int = _MAX_RECORD) -> T:
        """One bad download does not condemn a file."""
        for _ in range(2):
            data = self._get(url, path, limit)
            with contextlib.suppress(Damaged):
                return parse(data)
        return parse(self._get(url, path, limit))

    def _get(self, url: str, path: str, limit: int) -> bytes:
        def attempt() -> bytes:
            data = bytearray()
            with self.client.stream("GET", url) as response:
                for block in response.iter_bytes():
                    data += block
                    if len(data) > limit:
                        raise Damaged(f"{path} on the Hub is far too large to be ours; restore or delete it.")
            return bytes(data)

        try:
            return self.client.retrying(attempt)
        except Missing as missing:
            if missing.code == "RevisionNotFound":
                raise
            raise Damaged(f"{path} is missing from {self.dest}", "push that checkpoint again to repair it") from missing

    def _rebuilt(self) -> Ledger:
        """The ledger as the manifests and verdicts imply it. Why each was kept is lost, so they are marked to stay."""
        entries = []
        for path, stored in self.list(MANIFESTS).items():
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


def chunks(items: Collection[T], size: int) -> Iterator[Sequence[T]]:
    everything = tuple(items)
    return (everything[start : start + size] for start in range(0, len(everything), size))
