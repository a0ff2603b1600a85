"""A run in a folder. A file is written under another name, synced and renamed, so no lock is needed."""

import contextlib
import errno
import hashlib
import os
import shlex
import stat
import time
from collections.abc import Collection, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, BinaryIO

from ckptsync.errors import Error, NeedsPerson, QuotaFull, UsageError
from ckptsync.store.direct import mounts
from ckptsync.store.direct.objects import PIECE, Listed
from ckptsync.store.failures import Absent, Forbidden, Missing, Transient
from ckptsync.util import owners, scratch
from ckptsync.util.writing import free_the_cache_behind, write_all

_RECORDS, _DRAFTS = ".ckptsync", ".ckptsync/drafts"
_NOT_THERE = (errno.ENOENT, errno.ENOTDIR, errno.EISDIR)
_SYNC_EVERY = 512 << 20
"""Bytes. One sync at the end of a large file would look like a transfer that stands still."""
_LONGEST_WRITE = 3 * 86400

_being_written: set[str] = set()
"""The names of this process's drafts."""


class Folder:
    """Its `.ckptsync` shows that the disk is there. Only `create` makes it, so nothing lands on a bare mount point."""

    keeps_versions = False

    def __init__(self, path: str) -> None:
        self._root = Path(path)
        self._was_there = False

    def access(self) -> dict[str, Any]:
        return {"folder": str(self._root)}

    def create(self) -> None:
        with self._explaining():
            if not self._has_records():
                self._make_folders(self._root / _RECORDS, below=Path("/"))
                self._has_records()

    def remove_if_empty(self) -> None:
        for folder, _, _ in os.walk(self._root, topdown=False):
            with contextlib.suppress(OSError):
                Path(folder).rmdir()
        mounts.forget(self._root)

    def check_writable(self) -> None:
        nearest = scratch.nearest_existing(self._root / _RECORDS)
        with self._explaining():
            (probe := nearest / f".ckptsync-{owners.new_name()}").write_bytes(bytes(4096))
            probe.replace(probe := probe.with_suffix(".renamed"))
            probe.unlink()

    def check_visible(self) -> None:
        with self._explaining():
            if self._has_records():
                return
            if mounts.held_a_run(self._root):
                raise self._gone(mounts.WAS_HERE)
            if not mounts.is_plainly_new(self._root):
                raise NeedsPerson(
                    f"{self._root} is missing, and the folder above it is missing or empty, as if it were not mounted",
                    f"mount it, or for a new run make it with `mkdir -p {shlex.quote(str(self._root))}`",
                )

    def list(self, folder: str) -> dict[str, Listed]:
        with self._explaining():
            if not (self._has_records() or self._root.is_dir()):
                raise Absent(f"{self._root} does not exist; check its spelling.")
            found = dict(self._below(folder))
            self._has_records()
            return found

    def stat(self, paths: Collection[str]) -> dict[str, Listed]:
        found = {}
        with self._explaining():
            for path in paths:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    if stat.S_ISREG((status := (self._root / path).stat()).st_mode):
                        found[path] = _listed(status)
            self._has_records()
        return found

    def read(self, path: str, limit: int) -> bytes:
        with self._explaining(path), (self._root / path).open("rb") as file:
            return file.read(min(limit, os.fstat(file.fileno()).st_size) + 1)

    def get(self, path: str, start: int, end: int, at_once: int) -> Iterator[bytes]:
        with self._explaining(path), (self._root / path).open("rb", buffering=0) as file, ThreadPoolExecutor(1) as pool:
            # What is in the page cache may never have reached the disk.
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_SEQUENTIAL)
            file.seek(start)
            coming = pool.submit(file.read, min(PIECE, end - start))
            while block := coming.result():
                start += len(block)
                coming = pool.submit(file.read, min(PIECE, end - start))
                yield block

    def put(self, path: str, blocks: Iterable[bytes], size: int, at_once: int) -> str:
        with self._draft_of(path) as draft:
            with self._explaining():
                file = draft.open("xb")
            try:
                self._fill(file, blocks)
            finally:
                with self._explaining():
                    file.close()
            return self._publish(draft, path)

    def copy(self, origin: str, target: str, size: int) -> str:
        # Both names are ours, and no file of ours is ever written to again.
        with self._draft_of(target) as draft, contextlib.suppress(OSError):
            os.link(self._root / origin, draft)
            return self._publish(draft, target)
        return self.put(target, self.get(origin, 0, size, 1), size, 1)

    def delete(self, paths: Collection[str]) -> None:
        with self._explaining():
            for path in paths:
                with contextlib.suppress(FileNotFoundError, NotADirectoryError):
                    (self._root / path).unlink()
            # Others are writing to the folders of records all the time.
            above = {folder for path in paths for folder in Path(path).parents[:-1]}
            for folder in sorted(above, reverse=True):
                if folder.parts[0] != _RECORDS or len(folder.parts) > 2:
                    with contextlib.suppress(OSError):
                        (self._root / folder).rmdir()
            # What is deleted next may rely on these being gone.
            for folder in {(self._root / path).parent for path in paths}:
                with contextlib.suppress(FileNotFoundError):
                    _sync_folder(folder)
            self._has_records()

    def discard_unfinished(self, sizes: Mapping[str, int]) -> None:
        marks = tuple(map(_mark_of, sizes))
        for draft in (self._root / _DRAFTS).glob("*"):
            with contextlib.suppress(OSError):
                is_old = time.time() - draft.stat().st_ctime > _LONGEST_WRITE
                owner = draft.name.partition("-")[2]
                has_ended = owners.has_died(owner) or (owners.is_mine(owner) and draft.name not in _being_written)
                if draft.name.startswith(marks) or has_ended or is_old:
                    draft.unlink()

    def version_of(self, data: bytes) -> str | None:
        return None

    def _has_records(self) -> bool:
        """Raises if they are missing because the disk is."""
        if (self._root / _RECORDS).is_dir():
            if not self._was_there:
                self._was_there = True
                mounts.remember(self._root)
            return True
        if file := next((path for path in (self._root, *self._root.parents) if path.is_file()), None):
            raise UsageError(f"{file} is a file; give a folder as DEST.")
        if why := mounts.WAS_HERE if self._was_there else mounts.why_it_seems_unmounted(self._root):
            # Another process may have begun the run, and left its note, since the first look.
            if not (self._root / _RECORDS).is_dir():
                raise self._gone(why)
            return True
        return False

    def _gone(self, why: str) -> NeedsPerson:
        command = f"mkdir -p {shlex.quote(str(self._root / _RECORDS))}"
        return NeedsPerson(f"{self._root} is not there ({why})", f"mount it, or begin a new run there with `{command}`")

    def _below(self, folder: str) -> Iterator[tuple[str, Listed]]:
        files: dict[str, Listed] | None = None
        while files is None:
            try:
                entries = [*os.scandir(self._root / folder)]
            except (FileNotFoundError, NotADirectoryError):
                return
            except PermissionError:
                # Such as lost+found. Passing over one of ours would make its files look lost.
                if folder.rpartition("/")[2] == "lost+found":
                    return
                raise
            # A snapshot that has gone since it was named has a successor, which was not named.
            with contextlib.suppress(FileNotFoundError):
                files = {entry.name: _listed(entry.stat()) for entry in entries if entry.is_file()}
        inside = folder and f"{folder}/"
        yield from ((inside + name, file) for name, file in files.items())
        for entry in entries:
            if entry.is_dir(follow_symlinks=False) and inside + entry.name != _DRAFTS:
                yield from self._below(inside + entry.name)

    @contextlib.contextmanager
    def _draft_of(self, path: str) -> Iterator[Path]:
        draft = self._root / _DRAFTS / f"{_mark_of(path)}-{owners.new_name()}"
        with self._explaining():
            self._make_folders(draft.parent, below=self._root / _RECORDS)
        _being_written.add(draft.name)
        try:
            yield draft
        finally:
            _being_written.discard(draft.name)
            with contextlib.suppress(OSError):
                draft.unlink()

    def _fill(self, file: BinaryIO, blocks: Iterable[bytes]) -> None:
        """An error of `blocks` is not this folder's."""

        def write(block: bytes, _: bool) -> None:
            with self._explaining():
                start = file.tell()
                file.write(block)
                free_the_cache_behind(file)
                if start // _SYNC_EVERY != (start + len(block)) // _SYNC_EVERY:
                    os.fdatasync(file.fileno())

        write_all(blocks, write)
        with self._explaining():
            file.flush()
            os.fsync(file.fileno())

    def _publish(self, draft: Path, path: str) -> str:
        target = self._root / path
        with self._explaining():
            version = _listed(draft.stat()).version
            self._make_folders(target.parent, below=self._root)
            draft.replace(target)
            _sync_folder(target.parent)
        return version

    @staticmethod
    def _make_folders(folder: Path, *, below: Path) -> None:
        for missing in reversed([f for f in (folder, *folder.parents) if below in f.parents and not f.is_dir()]):
            missing.mkdir(exist_ok=True)
            _sync_folder(missing.parent)

    @contextlib.contextmanager
    def _explaining(self, reading: str | None = None) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self._failure(error, reading) from error

    def _failure(self, error: OSError, reading: str | None) -> Error:
        root, said = self._root, error.strerror
        if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
            return QuotaFull(f"The disk of {root} is full ({said})", "free some space")
        if error.errno in (errno.EACCES, errno.EPERM, errno.EROFS):
            return Forbidden(
                f"{error.filename or root} cannot be used ({said})", "run as a user who may, or remount it"
            )
        if error.errno in (errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.ENAMETOOLONG, errno.EXDEV):
            remedy = "use one that can name and rename files freely, or s3:// for a mounted bucket"
            return NeedsPerson(f"The file system of {root} refuses a file ({said})", remedy)
        if error.errno in _NOT_THERE:
            if not os.path.isdir(root / _RECORDS):  # noqa: PTH112 (it must not raise)
                return self._gone("it has gone while it was used")
            if reading:
                return Missing(f"{reading} is missing from {root}; push that checkpoint again to repair it.")
        return Transient(f"{root} cannot be used just now ({said})", "check its disk, and try again")


def _listed(status: os.stat_result) -> Listed:
    return Listed(status.st_size, str(status.st_mtime_ns), status.st_mtime)


def _mark_of(path: str) -> str:
    return hashlib.sha256(path.encode()).hexdigest()[:16]


def _sync_folder(folder: Path) -> None:
    descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems have no such thing, since they make each change of a folder durable at once.
        if error.errno not in (errno.EINVAL, errno.EOPNOTSUPP, errno.ENOSYS):
            raise
    finally:
        os.close(descriptor)
