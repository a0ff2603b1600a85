"""Room for files that are needed only for a while."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from ckptsync.util import owners

_ROOM = 50_000_000
_PREFIX = "verify-"
_LONGEST_USE = 3 * 86400


def has_room(folder: Path, size: int = 0) -> bool:
    """Makes the folder, and tries whether it can be written. A quota does not show in the free space."""
    with contextlib.suppress(OSError):
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder, buffering=0) as probe:
            probe.write(bytes(8192))
        return shutil.disk_usage(folder).free > _ROOM + size
    return False


def elsewhere(size: int = 0) -> Path | None:
    """A folder of this user's that has room, for when the usual one has none. The last resort is memory."""
    for parent in filter(None, [os.environ.get("TMPDIR"), "/tmp", "/var/tmp", "/dev/shm"]):
        folder = Path(parent, f"ckptsync-{os.getuid()}")
        if has_room(folder, size) and folder.lstat().st_uid == os.getuid():
            return folder
    return None


@contextlib.contextmanager
def small_folder(size: int = 0) -> Iterator[Path]:
    """A temporary folder, also if TMPDIR is full."""
    with tempfile.TemporaryDirectory(dir=elsewhere(size), ignore_cleanup_errors=True) as folder:
        yield Path(folder)


@contextlib.contextmanager
def download_folder(home: Path) -> Iterator[Path]:
    """A temporary folder that goes even if this process is killed.

    A shell waits for that and deletes it. If the shell is killed too, a later call does. `home` may be shared, so that
    takes only what is of a process known to have died, or has lain there for longer than any download lasts.
    """
    home.mkdir(parents=True, exist_ok=True)
    for earlier in home.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            if owners.has_died(earlier.name) or time.time() - earlier.stat().st_mtime > _LONGEST_USE:
                shutil.rmtree(earlier)
    (folder := home / f"{_PREFIX}{owners.new_name()}").mkdir(mode=0o700)
    # A transfer may write for a moment longer than its parent lives.
    wait_and_delete = ["sh", "-c", 'read _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }', str(folder)]
    quiet = subprocess.DEVNULL
    with subprocess.Popen(wait_and_delete, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True):
        yield folder


def nearest_existing(path: Path) -> Path:
    """The path itself, or the first above it that exists."""
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder))  # noqa: PTH110 (it must not raise)


def has_links_and_renames(folder: Path) -> tuple[bool, bool]:
    """Tries both in this folder, which must exist. A mounted bucket has neither."""
    first, link, renamed = (folder / f".ckptsync-{owners.new_name()}" for _ in range(3))
    for step in (lambda: first.touch(), lambda: os.link(first, link), lambda: first.rename(renamed)):
        with contextlib.suppress(OSError):
            step()
    found = os.path.lexists(link), os.path.lexists(renamed)
    for path in (first, link, renamed):
        with contextlib.suppress(OSError):
            path.unlink()
    return found


@contextlib.contextmanager
def locked(path: Path, how: int) -> Iterator[None]:
    """Holds a `flock` on a file or folder. Raises `OSError` also where the file system has no locks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
