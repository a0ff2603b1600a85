"""Pins: private links to, or copies of, a checkpoint's files, which the trainer's rotation cannot take."""

import contextlib
import itertools
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ckptsync.errors import UsageError
from ckptsync.source import names
from ckptsync.source.candidate import Candidate
from ckptsync.source.found import File

_ORPHANED_AFTER = 3600


def choose_home(source: Path, state: Path, chosen: Path | None) -> Path:
    """A folder on the source's own file system, where hard links work, and where no rotation will count it."""
    source = source.resolve()
    if chosen:
        if chosen.resolve().is_relative_to(source):
            raise UsageError(f"The spool {chosen} is inside the source, which would upset the trainer; move it out.")
        return chosen
    device = _device(source)
    if _device(state) != device:
        for inner, folder in list(itertools.pairwise((source, *source.parents)))[:3]:
            home = folder / f".ckptsync-spool-{os.getuid()}"
            with contextlib.suppress(OSError):
                # In a folder that all may write to, another user could have taken the name.
                ours = not os.path.lexists(home) or home.lstat().st_uid == os.getuid()
                usable = folder.stat().st_dev == device and os.access(folder, os.W_OK) and ours
                if usable and not any(map(_is_trainers, (folder, inner, *folder.iterdir()))):
                    return home
    return state / "spool"


def _is_trainers(path: Path) -> bool:
    number = names.number(names.stem(path.name))
    return bool(number and number.is_deliberate) or names.is_weights(path.name)


def _device(path: Path) -> int:
    return next(folder for folder in (path, *path.parents) if os.path.exists(folder)).stat().st_dev  # noqa: PTH110


class Spool:
    def __init__(self, folder: Path, cap: int | None, floor: int | None) -> None:
        """The folder's name is `<run>.<owner>`."""
        self.folder, self._cap, self._floor = folder, cap, floor

    def recover(self) -> Iterator[Candidate]:
        """The pins that an earlier process left, here or on a node that has since gone. The rest is cleared away."""
        for other in self.folder.parent.glob(f"{self.folder.name.partition('.')[0]}.*"):
            with contextlib.suppress(OSError):
                if other != self.folder and time.time() - other.stat().st_mtime > _ORPHANED_AFTER:
                    self._make()
                    for pin in other.iterdir():
                        shutil.rmtree(self.folder / pin.name, ignore_errors=True)
                        pin.rename(self.folder / pin.name)
                    other.rmdir()
        for pin in self.folder.glob("*"):
            with contextlib.suppress(OSError, ValueError):
                candidate = Candidate.model_validate_json((pin / "pin.json").read_bytes())
                candidate.folder = pin / "files"
                if candidate.stamp == pin.name and candidate.is_unchanged():
                    yield candidate
                    continue
            shutil.rmtree(pin, ignore_errors=True)

    def heartbeat(self) -> None:
        with contextlib.suppress(OSError):
            os.utime(self.folder)

    def scratch(self, name: str) -> Path:
        """An empty folder. A crash's leftovers go at the next start."""
        self._make()
        shutil.rmtree(self.folder / name, ignore_errors=True)
        (self.folder / name).mkdir()
        return self.folder / name

    def pin(self, candidate: Candidate, *, copy: bool) -> bool:
        """Whether it worked. A candidate that is not pinned can still be sent from where it is."""
        home = self.folder / candidate.stamp
        try:
            files = self.scratch(candidate.stamp) / "files"
            for name, origin in candidate.paths().items():
                (files / name).parent.mkdir(parents=True, exist_ok=True)
                (shutil.copyfile if copy else os.link)(origin.resolve(), files / name)
            if candidate.is_unchanged():
                candidate.files = {name: File.of((files / name).stat()) for name in candidate.files}
                candidate.folder, candidate.pinned = files, True
                self.note(candidate)
                return True
        except OSError:
            pass
        shutil.rmtree(home, ignore_errors=True)
        return False

    def note(self, candidate: Candidate) -> None:
        with contextlib.suppress(OSError):
            if candidate.pinned:
                (draft := candidate.folder.with_name("pin.new")).write_text(candidate.model_dump_json())
                draft.replace(draft.with_name("pin.json"))

    def release(self, candidate: Candidate) -> None:
        if candidate.pinned:
            shutil.rmtree(candidate.folder.parent, ignore_errors=True)

    def held_bytes(self, candidate: Candidate) -> int:
        """What releasing it would free."""
        total = 0
        for path in candidate.paths().values() if candidate.pinned else ():
            with contextlib.suppress(OSError):
                total += status.st_size if (status := path.stat()).st_nlink == 1 else 0
        return total

    def excess(self, held: int, adding: int, checkpoint: int) -> int:
        """By how many bytes the spool would be past its cap, or the disk past its floor."""
        try:
            disk = shutil.disk_usage(next(f for f in (self.folder, *self.folder.parents) if f.exists()))
        except OSError:
            return adding
        cap = disk.total // 4 if self._cap is None else self._cap
        floor = 2 * checkpoint if self._floor is None else self._floor
        return max(held + adding - cap, floor + adding - disk.free)

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self.folder.rmdir()
            if self.folder.parent.name.startswith(".ckptsync"):
                self.folder.parent.rmdir()

    def _make(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
