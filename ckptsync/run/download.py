"""A stored checkpoint's files, brought to this machine and checked against their manifest."""

import dataclasses
import shutil
from collections.abc import Iterator, Mapping
from pathlib import Path

from ckptsync.errors import NeedsPerson
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Base, Payload, blob_payload, digest
from ckptsync.model.record import Damaged
from ckptsync.run.run import Run, Task
from ckptsync.source.candidate import hash_of
from ckptsync.store.backend import Stored
from ckptsync.store.mover.receiving import bookmark_of
from ckptsync.store.transfers import Wanted
from ckptsync.util import text

_BASES = ".ckptsync-bases"
_BASES_AT_ONCE = 2_000_000_000
"""Bytes. Bases lie unpacked on the disk while their files are fetched."""


class BadCopy(Damaged):
    """One stored file is not what its manifest says."""

    def __init__(self, entry_name: str, path: str, sha256: str | None = None, base: Base | None = None) -> None:
        """`sha256` is an object's, if it is listed and its bytes are wrong. `base` is given if that is at fault."""
        self.path, self.sha256 = path, sha256
        what = f"{path}'s base {base.folder}/{base.name}" if base else path
        self.reason = f"the stored copy of {what} is missing or differs from the manifest"
        super().__init__(f"In {entry_name}, {self.reason}", "push it again from a machine that has it")


def fetch(run: Run, task: Task, entry: Entry, payloads: Mapping[str, Payload], folder: Path) -> None:
    """Leaves exactly these files in `folder`. What an earlier try has written is not fetched again."""
    left, begun = _take_stock(folder, payloads)
    needed = sum(payload.bytes for payload in left.values()) + max(map(_size_of_bases, _batches(left)), default=0)
    _ensure_room(entry.name, needed, folder, begun)
    for batch in with_bases(run, task, entry.name, left, folder / _BASES):
        wanted = {name: dataclasses.replace(file, to=folder / name) for name, file in batch.items()}
        if name := _fetch_to_disk(run, task, entry.name, entry.place, wanted):
            raise BadCopy(entry.name, name, payloads[name].stored.sha256)


def fetch_unlisted(run: Run, task: Task, name: str, files: Mapping[str, Stored], folder: Path) -> dict[str, Payload]:
    """For files that no manifest names. Returns their payloads, each checked against all that its listing says."""
    total, payloads = sum(file.bytes for file in files.values()), dict[str, Payload]()
    _ensure_room(name, total, folder)

    def arrived(path: str, sha256: str) -> None:
        stored, local = files[path], folder / path
        if _size(local) == stored.bytes and sha256:
            found = blob_payload(local.read_bytes()) if stored.git_blob else Payload(bytes=stored.bytes, sha256=sha256)
            if stored.compare(found) is not False:
                payloads[path] = stored.as_payload(sha256)

    for _ in range(3):
        for path in (left := files.keys() - payloads.keys()):
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).unlink(missing_ok=True)
        wanted = {path: Wanted(files[path].as_payload(files[path].sha256 or "0" * 64), folder / path) for path in left}
        if wanted:
            run.backend.download("", wanted, arrived, task.begin("fetching", name, total))
    if bad := files.keys() - payloads.keys():
        raise Damaged(f"{min(bad)} is missing, or differs from its listing")
    return payloads


def _ensure_room(name: str, needed: int, folder: Path, begun: int = 0) -> None:
    if needed - begun > (free := shutil.disk_usage(folder).free):
        raise NeedsPerson(f"{name} needs {text.size(needed)} and {folder} has {text.size(free)}; free some space.")


def with_bases(
    run: Run, task: Task, entry_name: str, payloads: Mapping[str, Payload], scratch: Path
) -> Iterator[dict[str, Wanted]]:
    """Yields the files in batches, each with its bases fetched and unpacked into `scratch`. Raises `BadCopy`."""
    for batch in _batches(payloads):
        bases = {name: payload.base for name, payload in batch.items() if payload.base}
        for folder in {base.folder for base in bases.values()}:
            # Two files of the same bytes must not be written to one path at once.
            distinct = {base.file.sha256: base for base in bases.values() if base.folder == folder}
            wanted = {base.name: Wanted(base.file, scratch / sha256) for sha256, base in distinct.items()}
            if bad := _fetch_to_disk(run, task, entry_name, folder, wanted):
                name = next(name for name, base in bases.items() if (base.folder, base.name) == (folder, bad))
                raise BadCopy(entry_name, name, bases[name].file.stored.sha256, bases[name])
        yield {name: Wanted(p, base=scratch / p.base.file.sha256 if p.base else None) for name, p in batch.items()}
        for base in bases.values():
            (scratch / base.file.sha256).unlink(missing_ok=True)
    shutil.rmtree(scratch, ignore_errors=True)


def _batches(payloads: Mapping[str, Payload]) -> Iterator[dict[str, Payload]]:
    batch: dict[str, Payload] = {}
    bases: dict[str, int] = {}
    for name, payload in payloads.items():
        if base := payload.base and payload.base.file:
            if base.sha256 not in bases and bases and sum(bases.values()) + base.bytes > _BASES_AT_ONCE:
                yield batch
                batch, bases = {}, {}
            bases[base.sha256] = base.bytes
        batch[name] = payload
    if batch:
        yield batch


def _size_of_bases(payloads: Mapping[str, Payload]) -> int:
    return sum({p.base.file.sha256: p.base.file.bytes for p in payloads.values() if p.base}.values())


def _take_stock(folder: Path, payloads: Mapping[str, Payload]) -> tuple[dict[str, Payload], int]:
    """Deletes what is of no use. Returns the files that are yet to be fetched, and the bytes that they have already."""
    left, begun = dict(payloads), 0
    sizes = {f"{_BASES}/{p.base.file.sha256}": p.base.file.bytes + 1 for p in payloads.values() if p.base}
    sizes |= {name: payload.bytes for name, payload in payloads.items()}
    bookmarks = {bookmark_of(folder / name) for name in sizes if name not in payloads or payloads[name].pack}
    for path in sorted(folder.rglob("*"), reverse=True):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif name in payloads and matches(path, payloads[name]):
            del left[name]
            if payloads[name].pack:
                bookmark_of(path).unlink(missing_ok=True)
        elif path.is_file() and path.stat().st_size < sizes.get(name, 0):
            begun += path.stat().st_size
        elif not (path.is_dir() or path in bookmarks):
            path.unlink(missing_ok=True)
    return left, begun


def _fetch_to_disk(run: Run, task: Task, entry_name: str, folder: str, wanted: Mapping[str, Wanted]) -> str | None:
    """Returns a file that keeps arriving wrong, if there is one."""
    left, paths = dict(wanted), {name: file.to for name, file in wanted.items() if file.to}
    # What was begun may be of another checkpoint, and that says nothing about the stored copy.
    tries, total = 3 + any(path.exists() for path in paths.values()), sum(file.bytes for file in wanted.values())
    for path in paths.values():
        path.parent.mkdir(parents=True, exist_ok=True)

    def arrived(name: str, sha256: str) -> None:
        # The hash is of the bytes as they passed. Only a file of their length holds nothing else.
        if (sha256, _size(paths[name])) == (wanted[name].payload.sha256, wanted[name].payload.bytes):
            del left[name]
        else:
            paths[name].unlink(missing_ok=True)

    for _ in range(tries):
        if left:
            run.backend.download(folder, dict(left), arrived, task.begin("fetching", entry_name, total))
    return next(iter(left), None)


def _size(path: Path) -> int | None:
    return path.stat().st_size if path.is_file() else None


def matches(path: Path, payload: Payload) -> bool:
    """Whether the file has the payload's size and sha256."""
    return _size(path) == payload.bytes and hash_of(path).sha256 == payload.sha256


def is_copy_of(payloads: Mapping[str, Payload], entry: Entry, *, one_file: bool) -> bool:
    """A lone file is the same checkpoint under any name."""
    renamed = dict.fromkeys([entry.name.rpartition("/")[2]], *payloads.values()) if one_file else payloads
    return entry.digest in (digest(payloads), digest(renamed))
