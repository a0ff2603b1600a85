"""A stored checkpoint's files, brought to this machine and checked against their manifest."""

import hashlib
import shutil
from collections.abc import Mapping
from pathlib import Path

from ckptsync.errors import NeedsPerson
from ckptsync.hub import Wanted
from ckptsync.model.ledger import Entry
from ckptsync.model.manifest import Payload
from ckptsync.model.record import Damaged
from ckptsync.run.run import Run
from ckptsync.run.task import Task
from ckptsync.util import text


class BadCopy(Damaged):
    """One file on the Hub is not what its manifest says."""

    def __init__(self, entry_name: str, path: str, sha256: str | None = None) -> None:
        """`sha256` is given if the Hub lists the file, and its bytes are what is wrong."""
        self.path, self.sha256 = path, sha256
        self.reason = f"the Hub's copy of {path} is missing or differs from the manifest"
        super().__init__(f"In {entry_name}, {self.reason}; push it again from a machine that has it.")


def fetch(run: Run, task: Task, entry: Entry, payloads: Mapping[str, Payload], folder: Path) -> None:
    """Leaves exactly these files in `folder`. What an earlier try has written is not fetched again."""
    left = {name: Wanted(payload, folder / name) for name, payload in payloads.items()}
    begun = 0
    for path in sorted(folder.rglob("*"), reverse=True):
        name = path.relative_to(folder).as_posix()
        if path.is_symlink():
            path.unlink()
        elif path.is_dir() and not any(path.iterdir()):
            path.rmdir()
        elif name in payloads and matches(path, payloads[name]):
            del left[name]
        elif name in payloads and path.is_file() and path.stat().st_size < payloads[name].bytes:
            begun += path.stat().st_size
        elif not path.is_dir():
            path.unlink()
    total = sum(wanted.bytes for wanted in left.values())
    if total - begun > (free := shutil.disk_usage(folder).free):
        raise NeedsPerson(f"{entry.name} needs {text.size(total)} and {folder} has {text.size(free)}; free some space.")
    for name in left:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)

    def arrived(name: str, sha256: str) -> None:
        if sha256 == payloads[name].sha256:
            del left[name]
        else:
            (folder / name).unlink(missing_ok=True)

    # What was begun may be of another checkpoint, and that says nothing about the Hub's copy.
    for _ in range(3 + bool(begun)):
        if left:
            run.store.hash(entry.folder, dict(left), arrived, task.begin("fetching", entry.name, total))
    if left:
        name = next(iter(left))
        raise BadCopy(entry.name, name, payloads[name].sha256)


def matches(path: Path, payload: Payload) -> bool:
    """Whether the file has the payload's size and sha256."""
    if not path.is_file() or path.stat().st_size != payload.bytes:
        return False
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, "sha256").hexdigest() == payload.sha256
