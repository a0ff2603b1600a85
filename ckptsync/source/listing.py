"""One listing of a source, and the choice of a checkpoint's files from it. No file is opened."""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ckptsync.errors import UsageError
from ckptsync.model.destination import storable
from ckptsync.source import layouts, names
from ckptsync.source.found import File, Found

_MAX_ENTRIES = 500_000
_MAX_DEPTH = 40
_IGNORED = (".git", ".cache", "__pycache__", "lost+found")


@dataclass
class Folder:
    """A folder's entries, and those of the folders below it."""

    path: Path
    files: dict[str, os.DirEntry[str]] = field(default_factory=dict)
    folders: dict[str, "Folder"] = field(default_factory=dict)
    unread: list[str] = field(default_factory=list)
    """Excluded folders, and links that are not followed."""
    problem: str | None = None

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "Folder"]]:
        yield prefix, self
        for name, folder in self.folders.items():
            yield from folder.walk(f"{prefix}{name}/")

    def near_files(self) -> list[str]:
        """Its own files, and those one level down."""
        return [*self.files, *(f"{name}/{file}" for name, folder in self.folders.items() for file in folder.files)]


class Listing:
    """Lists a source within the limits, and applies --exclude, --attach and --weights-only."""

    def __init__(self, root: Path, exclude: Collection[str], attached: Collection[Path], weights_only: bool) -> None:
        self._root, self._weights_only = root, weights_only
        self._exclude = [glob.removeprefix("./").rstrip("/") for glob in exclude]
        self._attached = {str(path) for path in attached}
        self._entries = 0
        self.notes: set[str] = set()

    def read(self, path: Path, depth: int = 0) -> Folder:
        folder = Folder(path)
        try:
            with os.scandir(path) as listing:
                entries = sorted(listing, key=lambda entry: entry.name)
        except FileNotFoundError:
            return folder
        except OSError as error:
            folder.problem = f"{path} cannot be read ({error.strerror}); run ckptsync as the trainer's user"
            self.notes.add(folder.problem)
            return folder
        self._entries += len(entries)
        if self._entries > _MAX_ENTRIES or depth > _MAX_DEPTH:
            raise UsageError(
                f"{self._root} has over {_MAX_ENTRIES:,} entries or {_MAX_DEPTH} levels; "
                "give the run's own folder, or --exclude the data."
            )
        for entry in entries:
            if entry.name in _IGNORED or entry.name.startswith((".ckptsync", "._")):
                continue
            if entry.is_file(follow_symlinks=False) or (entry.is_symlink() and self._leads_to_own_file(entry)):
                folder.files[entry.name] = entry
            elif entry.is_dir(follow_symlinks=False) and not self.is_excluded(self.relative(entry.path)):
                folder.folders[entry.name] = self.read(Path(entry.path), depth + 1)
            else:
                folder.unread.append(entry.name)
        return folder

    def gather(
        self, top: Folder, files: Collection[str], folders: Collection[str], *, loose: bool, numbered: bool = False
    ) -> Found:
        """All that a `numbered` folder holds is of that one save. In any other, logs go on growing."""
        found = Found(self.relative(top.path) or self._root.name, top.path, {}, loose, names.number(top.path.name))
        chosen = Folder(top.path, {name: top.files[name] for name in files}, {}, [] if loose else top.unread)
        chosen.folders = {name: top.folders[name] for name in folders if numbered or not names.is_log_folder(name)}
        found.problem = top.problem
        for name in sorted(set(folders) - chosen.folders.keys()):
            self._leave_out(found, name, "holds logs or data, and is no part of a checkpoint; --attach sends it")
        everything: dict[str, File] = {}
        for prefix, folder in chosen.walk():
            found.problem = found.problem or folder.problem
            with contextlib.suppress(OSError):
                if not loose and (numbered or prefix):
                    found.folder_changed_at = max(found.folder_changed_at, folder.path.stat().st_mtime)
            for name in folder.unread:
                self._leave_out(found, prefix + name, "is left out, as it leads to no file inside the source")
                if self._has_lost_its_file(folder.path / name) and not self.is_excluded(prefix + name):
                    found.problem = f"{prefix}{name} links to a file that is gone; restore that, or --exclude the link"
            for name, entry in folder.files.items():
                if entry.path in self._attached and (names.is_log(name) or not numbered):
                    found.left_out.append(prefix + name)
                elif names.is_log(name) and not numbered:
                    self._leave_out(found, prefix + name, "is a log and no part of a checkpoint; --attach sends it")
                elif file := self._file(found, entry):
                    everything[sys.intern(prefix + name)] = file
        self._sort(found, everything)
        return found

    def is_excluded(self, *paths: str) -> bool:
        forms = {form for path in paths for form in (path, *path.split("/"))} if self._exclude else ()
        return any(fnmatchcase(form, glob) for glob in self._exclude for form in forms)

    def relative(self, path: Path | str) -> str:
        return str(path)[len(str(self._root)) :].lstrip("/")

    def _leads_to_own_file(self, link: os.DirEntry[str]) -> bool:
        target, name = Path(os.path.realpath(link.path)), self.relative(link.path)
        if target.is_relative_to(self._root):
            return os.path.isfile(target)  # noqa: PTH113 (the method can raise)
        # wandb links to its own logs in the home folder.
        if not (self.is_excluded(name) or names.is_log(link.name)):
            self.notes.add(f"{name} is a link that leads outside the source")
        return False

    def _has_lost_its_file(self, link: Path) -> bool:
        """Whether it leads to nothing, and led to a file that the source had."""
        is_inside = Path(os.path.realpath(link)).is_relative_to(self._root) and not self.is_excluded(
            self.relative(link)
        )
        return is_inside and link.is_symlink() and not os.path.exists(link) and not names.is_log(link.name)  # noqa: PTH110

    def _file(self, found: Found, entry: os.DirEntry[str]) -> File | None:
        try:
            # `entry.stat()` would keep each result until the whole listing is done with.
            return File.of(status) if stat.S_ISREG((status := os.stat(entry)).st_mode) else None  # noqa: PTH116
        except FileNotFoundError:
            return None
        except OSError as error:
            found.problem = f"{entry.path} cannot be read ({error.strerror}); run ckptsync as the trainer's user"
            return None

    def _leave_out(self, found: Found, path: str, why: str) -> None:
        found.left_out.append(path)
        name = self.relative(found.base / path)
        attached = any(file.startswith(f"{found.base / path}/") for file in self._attached)
        if not (attached or self.is_excluded(path, name)):
            found.notes.append(f"{name} {why}")

    def _sort(self, found: Found, everything: Mapping[str, File]) -> None:
        # Under ZeRO-3 the model's own files hold no weights.
        zero3 = self._weights_only and layouts.matching(r".*zero_pp_rank[^/]*model_states\.pt", everything)
        if zero3:
            found.notes.append(
                "the optim_states files are sent despite --weights-only, as ZeRO-3 has its weights there"
            )
        for path, file in everything.items():
            needed = zero3 and path.endswith("optim_states.pt")
            unwanted = self._weights_only and names.is_only_optimizer(path) and not needed
            if self._exclude and self.is_excluded(path, self.relative(found.base / path)):
                found.excluded[path] = file
            elif any(map(names.is_temporary, path.split("/"))):
                found.temporary[path] = file
            elif unwanted or re.fullmatch(layouts.INTERMEDIATE, path):
                found.excluded[path] = file
            else:
                found.files[path] = file
                if not all(map(storable, path.split("/"))):
                    found.problem = f"the Hub cannot store the name {path!r}; rename the file, or --exclude it"
