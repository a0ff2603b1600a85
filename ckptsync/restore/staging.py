"""The hidden folder in which a download grows. All the ranks of a job may ask for one at once.

Each process writes only into a folder with its own name, so no result depends on a lock. To save work they take turns
all the same: one waits for as long as another's folder shows signs of life. An interrupted download leaves its files
under a name that is nobody's, and the next one goes on from those.
"""

import contextlib
import os
import random
import shutil
import threading
import time
from collections.abc import Iterator
from pathlib import Path

from ckptsync.config import tuning
from ckptsync.errors import Error, UsageError
from ckptsync.model.record import fingerprint
from ckptsync.util import owners
from ckptsync.util.log import log

STAGING = ".ckptsync-pull-"
_NOBODYS = "files"
_SURELY_SILENT = 3600
"""Seconds by which the clocks of two nodes are taken never to differ."""


class LostItsTurn(Error):
    """This process stood still for so long that another took its folder away. What it found then means nothing."""


@contextlib.contextmanager
def staging_for(folder: Path, part: str) -> Iterator[Path]:
    """Waits for its turn, and gives a folder from which files can be renamed into `folder`."""
    if folder.exists() and not folder.is_dir():
        raise UsageError(f"{folder} is a file; choose an empty or a new folder.")
    fixed = folder.is_dir() and (folder.is_mount() or folder == Path.cwd() or not os.access(folder.parent, os.W_OK))
    home = (folder if fixed else folder.parent) / f"{STAGING}{fingerprint(folder.name + part)}"
    own, left = home / owners.new_name(), home / _NOBODYS
    if link := next((path for path in (home, left) if path.is_symlink()), None):
        raise UsageError(f"{link} is a link where ckptsync keeps unfinished files; delete it.")
    _wait_for_a_turn(own, folder)
    try:
        with contextlib.suppress(OSError):
            left.rename(own / "files")
        (own / "files").mkdir(exist_ok=True)
        with _showing_life(own):
            yield own / "files"
    except BaseException as error:
        if isinstance(error, Exception) and not (own / "alive").exists():
            raise LostItsTurn(f"Another process has taken over the download to {folder}", "try again") from error
        if any(own.glob("files/*")):
            _leave_to_the_next(own)
        raise
    finally:
        shutil.rmtree(own, ignore_errors=True)
        with contextlib.suppress(OSError):
            home.rmdir()


def _wait_for_a_turn(own: Path, folder: Path) -> None:
    """Makes `own`, once it is the only one that is in use."""
    signs: dict[Path, tuple[float, float]] = {}
    failures, has_said_so = 0, False
    while True:
        if not _others_at_work(own, signs):
            try:
                own.mkdir(parents=True, exist_ok=True)
                (own / "alive").touch()
            except (FileNotFoundError, FileExistsError, NotADirectoryError) as error:
                # The one before us may be clearing the parent away just now.
                if (failures := failures + 1) < 20:
                    continue
                raise UsageError(f"{folder} cannot be made ({error.strerror}); choose another folder.") from None
            if not _others_at_work(own, signs):
                return
            shutil.rmtree(own, ignore_errors=True)
        elif not has_said_so:
            has_said_so = True
            log.info("waiting for another download", folder=str(folder))
        time.sleep(random.uniform(0.02, 0.3))


def _others_at_work(own: Path, signs: dict[Path, tuple[float, float]]) -> bool:
    """Clears away those that are not. `signs` has each one's last sign of life, and when we first saw that."""
    found = False
    for other in (path for path in own.parent.glob("*") if path != own and path.name != _NOBODYS and path.is_dir()):
        try:
            sign = other.lstat().st_mtime
        except OSError:
            continue
        if signs.get(other, (None,))[0] != sign:
            signs[other] = sign, time.monotonic()
        # Going by our own clock alone, we need not trust theirs.
        is_silent = time.monotonic() - signs[other][1] > tuning.seconds("lease") or time.time() - sign > _SURELY_SILENT
        if has_died := owners.has_died(other.name):
            _leave_to_the_next(other)
        if has_died or is_silent:
            # One that is only silent may wake and write on, so its files are of no use.
            shutil.rmtree(other, ignore_errors=True)
        else:
            found = True
    return found


def _leave_to_the_next(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if not (folder / "files").is_symlink():
            (folder / "files").rename(folder.with_name(_NOBODYS))


@contextlib.contextmanager
def _showing_life(own: Path) -> Iterator[None]:
    def beat() -> None:
        while not ended.wait(min(1, tuning.seconds("lease") / 10)):
            with contextlib.suppress(OSError):
                os.utime(own)

    ended = threading.Event()
    threading.Thread(target=beat, daemon=True).start()
    try:
        yield
    finally:
        ended.set()
