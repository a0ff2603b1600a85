"""What every destination offers: named bytes. Paths are relative to its prefix."""

import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeVar

from ckptsync.model.destination import Destination
from ckptsync.model.manifest import Payload, Placed
from ckptsync.store.retries import Retries
from ckptsync.store.transfers import Control, Source, Transfers, Wanted

T = TypeVar("T")
Arrived = Callable[[str, Payload], None]

LARGEST_BLOB = 10_000_000
"""A repo may want a file of up to this size in the commit itself."""


@dataclass(frozen=True)
class Stored:
    """A file as its backend lists it, with all that this can say about its content."""

    bytes: int
    sha256: str | None = None
    git_blob: str | None = None
    xet_hash: str | None = None
    placed: Placed | None = None
    written_at: float | None = None

    @property
    def id(self) -> str | None:
        return self.git_blob or self.xet_hash or (self.placed.version if self.placed else None)

    def compare(self, payload: Payload) -> bool | None:
        """Whether it has the payload's bytes, or `None` if the listing cannot tell. An equal size proves nothing."""
        if self.bytes != payload.bytes:
            return False
        pairs = [(self.sha256, payload.sha256), (self.git_blob, payload.git_blob), (self.xet_hash, payload.xet_hash)]
        # A repo may name its blobs with SHA-256, which cannot be compared with our SHA-1.
        if agreements := [a == b for a, b in pairs if a and b and len(a) == len(b)]:
            return all(agreements)
        # Another version may have the same bytes, as after a copy of the whole run.
        return True if not self.bytes or (self.placed and self.placed == payload.placed) else None

    def as_payload(self, sha256: str) -> Payload:
        """For one that is known to have this hash."""
        ids = {"git_blob": self.git_blob, "xet_hash": self.xet_hash, "placed": self.placed}
        return Payload.model_validate({"bytes": self.bytes, "sha256": sha256} | ids)


class Backend(ABC):
    """One run's place. Any thread may use it."""

    exists = True
    """What the last read of the ledger found."""
    needs_paths = False
    """An upload goes straight to a path. On the Hub it gets one only from the change that lists it."""

    def __init__(self, dest: Destination, retries: Retries, transfers: Transfers) -> None:
        self.dest, self.retries, self.transfers = dest, retries, transfers

    @abstractmethod
    def create(self, public: bool) -> None:
        """Makes the place if it is missing."""

    @abstractmethod
    def destroy(self) -> None:
        """Deletes the place with all that is in it. It is only for one that this process has made as a scratch."""

    @abstractmethod
    def is_public(self) -> bool: ...

    @abstractmethod
    def check_writable(self) -> None:
        """Raises if whoever asks cannot write here."""

    @abstractmethod
    def check_visible(self) -> None:
        """For a place that seems to hold no run. Raises unless one that was there would have been seen."""

    @abstractmethod
    def list(self, folder: str) -> dict[str, Stored]:
        """All files below a folder, or below the prefix if that is `""`."""

    @abstractmethod
    def stat(self, paths: Collection[str]) -> dict[str, Stored]: ...

    @abstractmethod
    def read(self, path: str, limit: int) -> bytes:
        """A small file, or more than `limit` bytes of it. Raises `Missing`."""

    @abstractmethod
    def id_of(self, data: bytes) -> str | None:
        """The `Stored.id` that a small file with these bytes will have, if that can be known."""

    @abstractmethod
    def upload(
        self,
        files: Mapping[str, Source],
        folder: str,
        control: Control,
        arrived: Arrived = lambda *_: None,
        *,
        afresh: bool = False,
        largest_blob: int = LARGEST_BLOB,
    ) -> dict[str, Payload]:
        """Sends the bytes, into `folder` if it `needs_paths`. `afresh` relies on nothing that it is thought to have.

        A payload with a `git_blob` has not been sent: its bytes go in the change itself.
        """

    @abstractmethod
    def download(
        self, folder: str | None, wanted: Mapping[str, Wanted], arrived: Callable[[str, str], None], control: Control
    ) -> None:
        """Fetches files of `folder` past every cache, and reports each one's sha256. One that is missing gets none.

        With `None`, it fetches uploads that no change has put anywhere yet.
        """

    def purged(self, files: Mapping[str, Stored]) -> set[str]:
        """Those of these listed paths whose objects have been deleted. Only a repo keeps the two apart."""
        return set()

    def now(self) -> float:
        """The time by a clock that all writers share."""
        return time.time()


class WritableBackend(Backend):
    """One whose paths are written and deleted one by one, with no commit."""

    @abstractmethod
    def write(self, *stages: Mapping[str, Payload | bytes]) -> None:
        """Puts small files and uploads at these paths. No stage begins until the one before is durable."""

    @abstractmethod
    def delete(self, paths: Collection[str]) -> None:
        """A path that is missing is no error."""

    def keeps_versions(self) -> bool:
        """Whether what is deleted stays stored."""
        return False

    def copy(self, origin: str, payload: Payload, target: str) -> Payload:
        """Returns what to `write` so that `target` has these bytes too. They do not pass through this machine."""
        return payload

    def discard_unfinished(self, sizes: Mapping[str, int]) -> None:
        """Frees what writes took before they were cut short: those to these paths, and any known to have ended."""
        return


def chunks(items: Collection[T], size: int) -> Iterator[Sequence[T]]:
    everything = tuple(items)
    return (everything[start : start + size] for start in range(0, len(everything), size))
