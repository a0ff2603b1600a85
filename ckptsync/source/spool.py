"""Pins: private links to, or copies of, a checkpoint's files, which the trainer's rotation cannot take."""

import contextlib
import dataclasses
import functools
import itertools
import os
import shutil
import stat
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from pydantic import BaseModel, ConfigDict, model_validator

from ckptsync.errors import Cancelled, UsageError
from ckptsync.model.manifest import Save, role_by_name
from ckptsync.model.upgrade import with_series
from ckptsync.source.bases import Bases
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.discover import names, series
from ckptsync.source.discover.found import FileStat
from ckptsync.util import scratch

_ORPHANED_AFTER = 3600
_COPY, _COPY_BLOCK = "copying", 16 << 20


class PinFile(BaseModel):
    """A candidate, with the sizes and times of its pinned files."""

    model_config = ConfigDict(frozen=True, defer_build=True)

    candidate: Candidate
    seen_at: float
    is_ready: bool
    """Its quiet time was over, and it has been described."""

    @model_validator(mode="before")
    @classmethod
    def _from_an_earlier_release(cls, old: Any) -> Any:
        """Those wrote a candidate's fields side by side, and knew no series."""
        if "stamp" not in old:
            return old
        files, candidate = old["files"], {key: old[key] for key in ("number", "one_file", "marked")}
        outline = {key: old[key] for key in ("name", "saved_at", "found_at")} | {"stamps": [old["stamp"]]}
        outline |= {"bytes": sum(file[0] for file in files.values()), "files": len(files)}
        candidate |= {
            "save": with_series(Save(**old.get("save") or outline)),
            "files": {"folder": "", "stats": files},
            "roles": {path: role for path in files if (role := role_by_name(path, files))},
            "part": {key: old[key] for key in ("needs", "facts", "began_at", "ended_at")}
            | {"is_piece": not old["whole"]},
        }
        return {"candidate": candidate, "seen_at": old["seen_at"], "is_ready": bool(old.get("save"))}


def choose_home(source: Path, state: Path, chosen: Path | None) -> Path:
    """A folder on the source's own file system, where hard links work, and where no rotation will count it."""
    source = source.resolve()
    if chosen:
        if chosen.resolve().is_relative_to(source):
            raise UsageError(f"The spool {chosen} is inside the source, which would upset the trainer; move it out.")
        if not any(_what_works_in(chosen)) and os.access(scratch.nearest_existing(chosen), os.W_OK | os.X_OK):
            raise UsageError(f"Files cannot be renamed in {chosen}, as in a mounted bucket; give --spool another.")
        return chosen
    device = _device(source)
    if _device(state) != device:
        for inner, folder in list(itertools.pairwise((source, *source.parents)))[:3]:
            home = folder / f".ckptsync-spool-{os.getuid()}"
            with contextlib.suppress(OSError):
                # In a folder that all may write to, another user could have taken the name.
                ours = not os.path.lexists(home) or home.lstat().st_uid == os.getuid()
                usable = folder.stat().st_dev == device and os.access(folder, os.W_OK) and ours
                usable = usable and not any(map(_is_trainers, (folder, inner, *folder.iterdir())))
                if usable and all(_what_works_in(home)):
                    return home
    return (state if any(_what_works_in(state)) else scratch.elsewhere() or state) / "spool"


@functools.cache
def _what_works_in(folder: Path) -> tuple[bool, bool]:
    return scratch.has_links_and_renames(scratch.nearest_existing(folder))


def _is_trainers(path: Path) -> bool:
    number = series.place_of(path.name).number
    return bool(number and number.is_deliberate) or names.is_weights(path.name)


def _device(path: Path) -> int:
    return scratch.nearest_existing(path).stat().st_dev


class Spool:
    """A folder of pins, each `<stat hash>/files/` with a `pin.json` beside it. It keeps no state in memory."""

    def __init__(self, folder: Path, cap: int | None, floor: int | None, bases: Bases | None = None) -> None:
        """The folder's name is `<run>.<owner>`. The limits hold for the pins and the `bases` together."""
        self.folder, self._cap, self._floor = folder, cap, floor
        self.bases = bases or Bases(folder.parent, folder.name)

    def recover(self) -> Iterator[PinFile]:
        """The pins that an earlier process left, here or on a node that has since gone. The rest is cleared away."""
        self.bases.forget_finished_runs()
        for other in self.folder.parent.glob(f"{self.folder.name.partition('.')[0]}.*"):
            with contextlib.suppress(OSError):
                if other != self.folder and time.time() - other.stat().st_mtime > _ORPHANED_AFTER:
                    self._make()
                    for pin in other.iterdir():
                        self.release(pin.name)
                        pin.rename(self.folder / pin.name)
                    other.rmdir()
        for pin in self.folder.glob("*"):
            with contextlib.suppress(OSError, ValueError, KeyError, TypeError):
                stored = PinFile.model_validate_json((pin / "pin.json").read_bytes())
                candidate = dataclasses.replace(
                    stored.candidate, files=Files(pin / "files", stored.candidate.files.stats)
                )
                if candidate.stat_hash == pin.name and candidate.files.is_unchanged():
                    yield stored.model_copy(update={"candidate": candidate})
                    continue
            self.release(pin.name)

    def heartbeat(self) -> None:
        """Shows other nodes that these pins have an owner."""
        with contextlib.suppress(OSError):
            os.utime(self.folder)

    def scratch(self, name: str) -> Path:
        """Makes an empty folder. A crash's leftovers go at the next start."""
        self._make()
        self.release(name)
        (self.folder / name).mkdir()
        return self.folder / name

    def link(self, stat_hash: str, files: Files) -> Files | None:
        """Pins by hard link, which is quick. Returns `None` if that cannot be done."""
        return self._fill(stat_hash, files, os.link)

    def copy(self, files: Files, cancel: threading.Event) -> Files | None:
        """Makes a copy for `adopt`, which is slow. Returns `None` if it fails or is cancelled."""

        def copy_file(origin: Path, target: Path) -> None:
            with origin.open("rb") as reader, target.open("wb") as writer:
                while not cancel.is_set():
                    if not os.sendfile(writer.fileno(), reader.fileno(), None, _COPY_BLOCK):
                        return
            raise Cancelled

        return self._fill(_COPY, files, copy_file)

    def adopt(self, stat_hash: str, copy: Files) -> Files | None:
        """Turns the finished copy into a pin."""
        try:
            return Files((self.folder / _COPY).rename(self.folder / stat_hash) / "files", copy.stats)
        except OSError:
            return None

    def discard_copy(self) -> None:
        self.release(_COPY)

    def write(self, pin: PinFile) -> None:
        """Lets a later process recover the pin."""
        with contextlib.suppress(OSError):
            (draft := self.folder / pin.candidate.stat_hash / "pin.new").write_text(pin.model_dump_json(by_alias=True))
            draft.replace(draft.with_name("pin.json"))

    def release(self, name: str) -> None:
        shutil.rmtree(self.folder / name, ignore_errors=True)

    def held_bytes(self, name: str = "") -> int:
        """What releasing one pin, or all, would free. A file that the trainer still has costs nothing."""
        total = 0
        for path in (self.folder / name).glob("files/**/*" if name else "*/files/**/*"):
            with contextlib.suppress(OSError):
                status = path.stat()
                total += status.st_size if stat.S_ISREG(status.st_mode) and status.st_nlink == 1 else 0
        return total

    def has_room(self, size: int) -> bool:
        """For a pin or a download, either of which comes before the bases."""
        self.drop_bases_in_the_way(size, size)
        return self.excess(self.held_bytes(), size, size) <= 0

    def has_room_beside_bases(self, adding: int, checkpoint: int) -> bool:
        return self.excess(self.held_bytes() + self.bases.bytes(), adding, checkpoint) <= 0

    def drop_bases_in_the_way(self, adding: int, checkpoint: int) -> None:
        if self.bases.bytes() and not self.has_room_beside_bases(adding, checkpoint):
            self.bases.keep_only()

    def excess(self, held: int, adding: int, checkpoint: int) -> int:
        """By how many bytes the spool would be past its cap, or the disk past its floor."""
        try:
            disk = shutil.disk_usage(scratch.nearest_existing(self.folder))
        except OSError:
            return adding
        cap = disk.total // 4 if self._cap is None else self._cap
        floor = 2 * checkpoint if self._floor is None else self._floor
        return max(held + adding - cap, floor + adding - disk.free)

    def close(self) -> None:
        """Removes the folder if it is empty."""
        with contextlib.suppress(OSError):
            self.folder.rmdir()
            if self.folder.parent.name.startswith(".ckptsync"):
                self.folder.parent.rmdir()

    def _fill(self, name: str, files: Files, place: Callable[[Path, Path], None]) -> Files | None:
        with contextlib.suppress(OSError, Cancelled):
            folder = self.scratch(name) / "files"
            for path, origin in files.paths().items():
                (folder / path).parent.mkdir(parents=True, exist_ok=True)
                place(origin.resolve(), folder / path)
            if files.is_unchanged():
                return Files(folder, {path: FileStat.of((folder / path).stat()) for path in files.stats})
        self.release(name)
        return None

    def _make(self) -> None:
        self.folder.mkdir(mode=0o700, parents=True, exist_ok=True)
