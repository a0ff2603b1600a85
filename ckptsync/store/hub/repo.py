"""A model repo on the Hub, as far as it can be read and uploaded to. Only a commit changes its paths."""

from collections.abc import Collection, Mapping
from pathlib import Path

from ckptsync.errors import NeedsPerson
from ckptsync.model.destination import Destination
from ckptsync.model.manifest import Payload, blob_payload
from ckptsync.store.backend import Stored
from ckptsync.store.failures import Forbidden, Missing
from ckptsync.store.hub.backend import HubBackend
from ckptsync.store.hub.client import Client
from ckptsync.store.hub.git import FOLDER, Git
from ckptsync.store.hub.xet import XetTransfers
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.store.movers import Movers

REPO_RECORD = ".ckptsync/repo.json"
_MAX_BLOB_BYTES = 64_000_000
_MOST_BLOBS = 200
"""Each takes a request to read, and the Hub limits those. Further small files go as large ones."""
_MOST_PROBES = 50
_FEW_PROBES = 12


class RepoBackend(HubBackend):
    """A prefix of its main branch."""

    has_many_objects = False
    """Listing all the repo's objects would take more requests than asking for a few."""

    def __init__(self, dest: Destination, client: Client, cache: XetCache, movers: Movers) -> None:
        route = f"/api/models/{dest.id}/xet-{{}}-token/main"
        super().__init__(dest, client, XetTransfers(client, route, cache, movers, dest.id))
        self.git = Git(client, dest.id)

    def create(self, public: bool) -> None:
        if not self.exists:
            self.git.create(public)
            self.exists = True

    def destroy(self) -> None:
        self.git.delete()

    def is_public(self) -> bool:
        return self.git.is_public()

    def stat(self, paths: Collection[str]) -> dict[str, Stored]:
        entries = self.git.entries("main", [self.dest.path(path) for path in paths])
        return self.relative({path: stored for path, stored in entries.items() if stored is not FOLDER})

    def list(self, folder: str) -> dict[str, Stored]:
        try:
            return self.relative(self.git.tree("main", self.dest.path(folder).rstrip("/")))
        except Missing:
            return {}

    def url(self, path: str) -> str:
        return self.git.url("main", self.dest.path(path))

    def id_of(self, data: bytes) -> str | None:
        return blob_payload(data).git_blob

    def purged(self, files: Mapping[str, Stored]) -> set[str]:
        by_size = sorted(files, key=lambda path: -files[path].bytes)
        large = {sha256: path for path in by_size if (sha256 := files[path].sha256)}
        if self.has_many_objects and len(large) <= _FEW_PROBES and all(map(self._resolves, large.values())):
            return set()
        try:
            doubtful = list(large.keys() - self.git.objects()) if large else []
        except (NeedsPerson, Missing):
            # Not every token may list a repo's objects.
            doubtful = list(large)[:_MOST_PROBES]
        # That list may lag behind a commit, so the file itself has the last word.
        gone = {sha256 for sha256 in doubtful[:_MOST_PROBES] if not self._resolves(large[sha256])}
        gone.update(doubtful[_MOST_PROBES:] if gone else ())
        return {path for path, stored in files.items() if stored.sha256 in gone}

    def may_hold_runs(self) -> bool:
        return REPO_RECORD in self.git.entries("main", [REPO_RECORD])

    def _blobs(self, files: Mapping[str, Path], largest: int) -> dict[str, Payload]:
        sizes = {name: size for name, file in files.items() if (size := file.stat().st_size) <= largest}
        # The config and the tokenizer are among the first.
        first = sorted((name for name in sizes if sizes[name]), key=lambda name: (name.count("/"), len(name)))
        asked = {f"new/{name}": (sizes[name], _start_of(files[name])) for name in first[:_MOST_BLOBS]}
        wanted = [path.removeprefix("new/") for path in self.git.blobs_among(asked)]
        blobs, room = {}, _MAX_BLOB_BYTES
        for name in sorted([*wanted, *(name for name in sizes if not sizes[name])], key=sizes.__getitem__):
            # A commit is built in memory, so past a point the rest go as large files.
            if (room := room - sizes[name]) >= 0:
                blobs[name] = blob_payload(files[name].read_bytes())
        return blobs

    def _resolves(self, path: str) -> bool:
        def attempt() -> bool:
            with self.client.stream("GET", self.url(path), headers={"Range": "bytes=0-0"}):
                return True

        try:
            return self.client.retrying(attempt)
        except (Forbidden, Missing):
            return False

    def _is_purged(self, payload: Payload) -> bool:
        return not payload.git_blob and payload.sha256 not in self.git.objects()

    def relative(self, files: Mapping[str, Stored]) -> dict[str, Stored]:
        return {path.removeprefix(self.dest.path("")): stored for path, stored in files.items()}


def _start_of(file: Path) -> bytes:
    with file.open("rb") as stream:
        return stream.read(512)
