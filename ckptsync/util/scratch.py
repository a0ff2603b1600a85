"""Room for files that are needed only for a while."""

import contextlib
import fcntl
import os
import shutil
import subprocess
import tempfile
from collections.abc import Iterator
from pathlib import Path

_ROOM = 50_000_000
_PREFIX = "verify-"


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

    A shell waits for that and deletes it. If the shell is killed too, the next call finds the folder unlocked.
    """
    home.mkdir(parents=True, exist_ok=True)
    for earlier in home.glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError), locked(earlier, fcntl.LOCK_EX | fcntl.LOCK_NB):
            if any(earlier.iterdir()):
                shutil.rmtree(earlier)
    folder = Path(tempfile.mkdtemp(prefix=_PREFIX, dir=home))
    # A transfer may write for a moment longer than its parent lives.
    wait_and_delete = ["sh", "-c", 'read _; rm -rf -- "$0" || { sleep 1; rm -rf -- "$0"; }', str(folder)]
    quiet = subprocess.DEVNULL
    with contextlib.ExitStack() as stack:
        stack.enter_context(
            subprocess.Popen(wait_and_delete, stdin=subprocess.PIPE, stdout=quiet, stderr=quiet, start_new_session=True)
        )
        with contextlib.suppress(OSError):
            stack.enter_context(locked(folder, fcntl.LOCK_SH))
        yield folder


@contextlib.contextmanager
def locked(path: Path, how: int) -> Iterator[None]:
    """Holds a `flock` on a file or folder. Raises `OSError` also where the file system has no locks."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, how)
        yield
    finally:
        os.close(descriptor)
