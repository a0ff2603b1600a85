"""The head of a repo's main branch: its history, the files at it, and commits on top of it."""

import contextlib
import functools
import threading
import time
import weakref
from collections.abc import Callable, Collection, Mapping
from pathlib import PurePosixPath
from typing import cast

from ckptsync.config import tuning
from ckptsync.errors import Unreachable
from ckptsync.model.manifest import Payload, blob_payload
from ckptsync.model.record import Damaged, Document
from ckptsync.store.backend import Stored
from ckptsync.store.failures import Conflict, Missing
from ckptsync.store.hub import attributes
from ckptsync.store.hub.client import Refused
from ckptsync.store.hub.git import FOLDER, Commit
from ckptsync.store.hub.repo import RepoBackend
from ckptsync.store.store import D, Store

_MOST_PATHS = 3_000
_LISTINGS_LAG = 10
"""For so many seconds after our own commit, a history that lacks it is taken to be late."""


class Knowledge:
    """What is known about one repo. A commit never changes, so the runs of a daemon share this, and ask less."""

    def __init__(self) -> None:
        self.paths: tuple[str, Mapping[str, Stored | None]] = "", {}
        """A commit, and what lies at some of its paths. It is replaced, and never changed."""
        self.objects: Mapping[str, frozenset[str]] = {}
        """By commit, the sha256 of its large files."""


_knowledge: weakref.WeakValueDictionary[str, Knowledge] = weakref.WeakValueDictionary()
_lock = threading.Lock()


class Head:
    """Belongs to one store, and to one thread at a time. Paths are the repo's own."""

    def __init__(self, store: Store, backend: RepoBackend) -> None:
        self.history: list[Commit] = []
        self._store, self._git, self._client = store, backend.git, backend.client
        self._documents: dict[str, tuple[str | None, Document]] = {}
        self._attributes: tuple[str | None, bytes] = None, b""
        self._committed_at = -float("inf")
        self._is_fresh = False
        self._refusals: list[tuple[str, float]] = []
        """The parent and the time of each commit that was refused since the head last moved."""
        with _lock:
            self._known = _knowledge.setdefault(store.dest.id, Knowledge())

    @property
    def id(self) -> str:
        return self.history[0].id

    def take_from(self, other: "Head") -> None:
        """Lets what another run of the repo has just read stand in for the next `read`."""
        self.history, self._documents, self._is_fresh = other.history, dict(other._documents), True

    def read(self) -> None:
        if self._is_fresh:
            self._is_fresh = False
            return
        latest = self._git.history("main")
        if not (time.monotonic() - self._committed_at < _LISTINGS_LAG and latest[0] in self.history[1:2]):
            self.history = latest

    def entries(self, paths: Collection[str]) -> dict[str, Stored]:
        """The files, and the folders as `FOLDER`."""
        commit, known = self._known.paths
        known = dict(known) if commit == self.id else {}
        if unknown := [path for path in paths if path not in known]:
            try:
                known |= dict.fromkeys(unknown) | self._git.entries(self.id, unknown)
            except Missing as missing:
                raise Conflict(f"{self._store.dest} keeps being squashed while it is read; try again.") from missing
            self._remember(known)
        return {path: stored for path in paths if (stored := known[path])}

    def files(self, paths: Collection[str]) -> dict[str, Stored]:
        return {path: stored for path, stored in self.entries(paths).items() if stored is not FOLDER}

    def document(self, decode: Callable[[bytes, str], D], path: str) -> D | None:
        """`None` if it is missing or damaged."""
        if not (stored := self.files([path]).get(path)):
            return None
        blob, known = self._documents.get(path, (None, None))
        if known and blob == stored.git_blob:
            return cast(D, known)
        with contextlib.suppress(Damaged):
            document = decode(self._content(path, stored), path)
            self._documents[path] = stored.git_blob, document
            return document
        return None

    def attributes_for(self, put: Mapping[str, Payload | bytes]) -> bytes:
        """The repo's `.gitattributes`, with lines for the large files among these."""
        stored = self.files([attributes.PATH]).get(attributes.PATH)
        if self._attributes[0] != (stored and stored.id):
            self._attributes = (stored.id, self._content(attributes.PATH, stored)) if stored else (None, b"")
        return attributes.covering(self._attributes[1], [path for path, c in put.items() if isinstance(c, Payload)])

    def commit(
        self,
        title: str,
        put: Mapping[str, Payload | bytes],
        remove: Collection[str],
        documents: Mapping[str, tuple[bytes, Document]],
    ) -> None:
        """Raises `Conflict` if another commit came first. `documents` are put too, and need not be read afterwards."""
        put = {**put, **{path: data for path, (data, _) in documents.items()}}
        has_large_files = any(isinstance(content, Payload) for content in put.values())
        if has_large_files and (covering := self.attributes_for(put)) != self._attributes[1]:
            put[attributes.PATH] = covering
        try:
            made = self._git.commit("main", self.id, title, put, remove)
        except Refused as refusal:
            # After a race the next try has another parent, unless the history lags.
            self._refusals = [*(r for r in self._refusals if r[0] == self.id), (self.id, time.monotonic())]
            if len(self._refusals) < 3 or time.monotonic() - self._refusals[0][1] < tuning.seconds("patience") / 2:
                raise
            self._refusals = []
            cause = f"The Hub refuses commits to {self._store.dest} though nobody else commits ({refusal.said})"
            raise Unreachable(cause, "try again later, or give DEST a new repo") from None
        finally:
            self._committed_at = -float("inf")
        commit, known = self._known.paths
        known = _after(known if commit == self.id else {}, put, remove)
        self.history, self._committed_at = [Commit(made, title), *self.history], time.monotonic()
        self._remember(known)
        self._documents |= {path: (blob_payload(data).git_blob, doc) for path, (data, doc) in documents.items()}

    def squash(self, title: str, guard: Callable[[], None]) -> None:
        commit, known = self._known.paths
        self._committed_at = -float("inf")
        if (made := self._git.squash("main", title, guard)) and commit == self.id:
            self._known.paths = made, known

    def objects_in_use(self) -> set[str]:
        """The sha256 of each large file at the head of any branch, tag or pull request."""
        try:
            objects = {
                commit: self._known.objects[commit] if commit in self._known.objects else self._objects_at(commit, ref)
                for commit, ref in self._git.heads().items()
            }
        except Missing as missing:
            raise Conflict(
                f"The refs of {self._store.dest} keep changing while they are listed; try again."
            ) from missing
        self._known.objects = {commit: hashes for commit, hashes in objects.items() if len(hashes) < _MOST_PATHS}
        return set[str]().union(*objects.values())

    def _objects_at(self, commit: str, ref: str) -> frozenset[str]:
        try:
            tree = self._git.tree(commit)
        except Missing:
            # The id of an annotated tag may not be a commit's.
            if not ref.startswith("refs/tags/"):
                raise
            tree = self._git.tree(ref)
        return frozenset(stored.sha256 for stored in tree.values() if stored.sha256)

    def _content(self, path: str, stored: Stored) -> bytes:
        def checked(data: bytes) -> bytes:
            # A record that only arrives wrong must be neither used nor replaced.
            if stored.compare(blob_payload(data)) is False:
                raise Conflict(f"{path} keeps arriving damaged from the Hub; try again later.")
            return data

        url = self._git.url(self.id, path)
        try:
            return self._store.parsed(path, checked, read=functools.partial(self._client.content, url))
        except Missing as missing:
            raise Conflict(f"{self._store.dest} keeps being squashed while it is read; try again.") from missing

    def _remember(self, known: Mapping[str, Stored | None]) -> None:
        self._known.paths = self.id, known if len(known) <= _MOST_PATHS else {}


def _after(
    known: Mapping[str, Stored | None], put: Mapping[str, Payload | bytes], remove: Collection[str]
) -> dict[str, Stored | None]:
    """What is still known once a commit has landed. Only the paths that were asked about before are followed."""
    above = {str(folder) for path in (*put, *remove) for folder in PurePosixPath(path).parents}
    after = {path: None if path in remove else stored for path, stored in known.items() if path not in above}
    filled = {str(folder) for path in put for folder in PurePosixPath(path).parents}
    after |= dict.fromkeys(filled & known.keys(), FOLDER)
    for path in put.keys() & known.keys():
        content = put[path]
        if isinstance(content, bytes):
            after[path] = Stored(len(content), git_blob=blob_payload(content).git_blob)
        else:
            after[path] = Stored(content.bytes, content.sha256, xet_hash=content.xet_hash)
    return after
