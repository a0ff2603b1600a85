"""What ckptsync keeps on this machine. All of it is a cache, and may be deleted or damaged at any time."""

import contextlib
import fcntl
import itertools
import json
import os
import socket
import tempfile
from pathlib import Path
from typing import IO, Any

from ckptsync.util import owners, scratch


def home() -> Path:
    """A folder that can be written. A home folder may be read-only or missing on a compute node."""
    with contextlib.suppress(OSError, RuntimeError):
        folder = Path(os.environ.get("XDG_STATE_HOME") or Path.home() / ".local/state") / "ckptsync"
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if os.access(folder, os.W_OK):
            return folder
    return scratch.elsewhere() or Path(tempfile.mkdtemp(prefix="ckptsync-"))


def host() -> str:
    return socket.gethostname().partition(".")[0].replace("/", "-")


def load(path: Path) -> dict[str, Any]:
    with contextlib.suppress(OSError, ValueError):
        if isinstance(value := json.loads(path.read_bytes()), dict):
            return value
    return {}


def save(path: Path, value: dict[str, Any]) -> None:
    draft = path.with_name(f".{path.name}.{owners.new_name()}")
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft.write_text(json.dumps(value))
        draft.replace(path)
    except OSError:
        with contextlib.suppress(OSError):
            draft.unlink()


def keep_latest(folder: Path, count: int) -> None:
    """Deletes all but the files that were written last."""
    with contextlib.suppress(OSError):
        for path in sorted(folder.iterdir(), key=lambda path: path.stat().st_mtime)[:-count]:
            path.unlink()


class Slot:
    """A folder that one process has to itself. The next process of the same run on this host inherits it."""

    def __init__(self, key: str) -> None:
        self._lock: IO[str] | None = None
        for number in itertools.count():
            self.name = f"{key}.{host()}.{number}"
            self.folder = home() / "runs" / self.name
            try:
                self.folder.mkdir(parents=True, exist_ok=True)
                self._lock = (self.folder / "lock").open("a")
                fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
            except BlockingIOError:
                self.close()
                continue
            except OSError:
                # GPFS and Lustre may have no locks. Two processes that share a slot only cost each other time.
                pass
            return

    def close(self) -> None:
        if self._lock:
            self._lock.close()
