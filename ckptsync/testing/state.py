"""Everything that the Hub knows. Its ports share one of these, and routes run with its lock held."""

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from ckptsync.testing.blobs import Blobs
from ckptsync.testing.cas import Cas
from ckptsync.testing.faults import Cut, Fault
from ckptsync.testing.git import Repo, TreeEntry
from ckptsync.testing.settings import HubSettings
from ckptsync.testing.web import Refusal


class BucketFile(NamedTuple):
    xet: str
    size: int
    mtime: float
    uploaded_at: float


class Bucket(NamedTuple):
    created_at: float
    files: dict[str, BucketFile]


@dataclass
class HubContents:
    """What a snapshot holds. Stored bytes need no copy, because only `Hub.clear` removes any."""

    repos: dict[str, Repo] = field(default_factory=dict)
    buckets: dict[str, Bucket] = field(default_factory=dict)
    uploaded: dict[str, TreeEntry] = field(default_factory=dict)  # by sha256: the large files that a commit may name

    def copy(self) -> "HubContents":
        repos = {name: repo.copy() for name, repo in self.repos.items()}
        buckets = {name: Bucket(bucket.created_at, dict(bucket.files)) for name, bucket in self.buckets.items()}
        return HubContents(repos, buckets, dict(self.uploaded))


@dataclass
class Counters:
    """Control requests count nowhere."""

    bytes_up: int = 0  # of bodies
    bytes_down: int = 0
    log: list[str] = field(default_factory=list)  # "METHOD /path" of each request as it arrives, refused or not
    requests: dict[str, int] = field(default_factory=dict)  # those that reached a route, by its function's name
    commits: list[dict[str, Any]] = field(default_factory=list)  # and bucket batches: at, repo, branch, title, added
    squashes: int = 0
    first_xorb_at: float | None = None  # time.time() when the first xorb began to arrive

    def count(self, route: str) -> None:
        self.requests[route] = self.requests.get(route, 0) + 1


class Hub:
    def __init__(self, folder: Path) -> None:
        self.lock = threading.Lock()
        self.blobs = Blobs(folder)
        # A request from an earlier epoch is dropped, so that a slow one cannot land in the next test.
        self.epoch = 0
        self.clear()

    def clear(self) -> None:
        self.epoch += 1
        self.blobs.clear()
        self.cas = Cas(self.blobs)
        self.contents = HubContents()
        self.snapshots: list[HubContents] = []
        self.damaged_git_blobs: set[str] = set()
        self.settings = HubSettings()
        self.faults: list[Fault] = []
        self.cut: Cut | None = None
        self.counters = Counters()

    def close(self) -> None:
        """Keeps the lock, so that no request makes a file in the folder while that is being removed."""
        self.lock.acquire()

    @contextlib.contextmanager
    def unlocked(self) -> Iterator[None]:
        self.lock.release()
        try:
            yield
        finally:
            self.lock.acquire()

    def repo(self, name: str) -> Repo:
        if name not in self.contents.repos:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return self.contents.repos[name]

    def bucket(self, name: str) -> Bucket:
        if name not in self.contents.buckets:
            raise Refusal(404, "Repository not found", "RepoNotFound")
        return self.contents.buckets[name]

    def committed(self) -> set[str]:
        """The Xet hashes that a repo or a bucket names."""
        in_repos = {pushed.entry.xet for repo in self.contents.repos.values() for pushed in repo.lfs.values()}
        return in_repos | {file.xet for bucket in self.contents.buckets.values() for file in bucket.files.values()}

    def stored(self) -> int:
        in_buckets = sum(file.size for bucket in self.contents.buckets.values() for file in bucket.files.values())
        return in_buckets + sum(repo.stored() for repo in self.contents.repos.values())

    def check_quota(self, adding: int) -> None:
        if adding and self.settings.quota and self.stored() + adding > self.settings.quota:
            raise Refusal(403, "Private repository storage limit reached")
