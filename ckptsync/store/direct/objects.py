"""What a folder and S3 both do. The parent uses it for records, and the mover for checkpoints' files."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple, Protocol

PIECE = 8 << 20
"""Bytes that are read or sent at a time."""


class Listed(NamedTuple):
    """One file. Its `version` changes when it is replaced, and says nothing of its content."""

    bytes: int
    version: str
    written_at: float


class Objects(Protocol):
    """Each method makes one try, and raises one of our errors. Paths are relative to the run."""

    keeps_versions: bool

    def access(self) -> dict[str, Any]:
        """What a mover needs to `connect`. It may hold keys."""

    def create(self) -> None: ...

    def remove_if_empty(self) -> None: ...

    def check_writable(self) -> None: ...

    def check_visible(self) -> None: ...

    def list(self, folder: str) -> dict[str, Listed]: ...

    def stat(self, paths: Collection[str]) -> dict[str, Listed]: ...

    def read(self, path: str, limit: int) -> bytes: ...

    def get(self, path: str, start: int, end: int, at_once: int) -> Iterator[bytes]:
        """Yields that stretch, or as much of it as there is. It holds about `at_once` pieces in memory."""

    def put(self, path: str, blocks: Iterable[bytes], size: int, at_once: int) -> str:
        """The file appears whole or not at all. `size` is about how much will come. Returns its version."""

    def copy(self, origin: str, target: str, size: int) -> str: ...

    def delete(self, paths: Collection[str]) -> None: ...

    def discard_unfinished(self, sizes: Mapping[str, int]) -> None: ...

    def version_of(self, data: bytes) -> str | None:
        """The one that a small file with these bytes is likely to get."""


def connect(access: Mapping[str, Any]) -> Objects:
    """For the mover, which imports only what its job needs."""
    if "folder" in access:
        from ckptsync.store.direct.folder import Folder

        return Folder(access["folder"])
    from ckptsync.store.direct.s3 import S3

    return S3(**access)
