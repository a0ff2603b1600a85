"""Finds what looks like a checkpoint under a source. It reads names and sizes, and no contents."""

import contextlib
import os
import stat
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from ckptsync.destination import storable
from ckptsync.errors import UsageError
from ckptsync.record import fingerprint
from ckptsync.source import layouts, names

_MAX_ENTRIES = 500_000
_MAX_DEPTH = 40


class File(NamedTuple):
    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)

    @property
    def modified_at(self) -> float:
        return self.mtime_ns / 1e9


@dataclass
class Found:
    name: str
    base: Path
    """The folder that its files' paths start from."""
    files: dict[str, File]
    loose: bool
    """Its files lie among others that are no part of it."""
    number: names.Number | None = None
    excluded: dict[str, File] = field(default_factory=dict)
    temporary: dict[str, File] = field(default_factory=dict)
    logs: list[str] = field(default_factory=list)
    problem: str | None = None
    folder_changed_at: float = 0

    @property
    def is_one_file(self) -> bool:
        return self.loose and len(self.files) == 1

    @cached_property
    def stamp(self) -> str:
        # A lone file is the same checkpoint under any name, as timm's `last` and `model_best` are.
        return fingerprint([*self.files.values()] if self.is_one_file else [self.name.rpartition("/")[2], self.files])

    @cached_property
    def saved_at(self) -> float:
        weights = [file for path, file in self.files.items() if names.is_weights(path)] or self.files.values()
        return max((file.modified_at for file in weights), default=self.folder_changed_at)

    @cached_property
    def changed_at(self) -> float:
        everything = (*self.files.values(), *self.excluded.values(), *self.temporary.values())
        return max([self.folder_changed_at, *(file.modified_at for file in everything)])


@dataclass
class _Folder:
    path: Path
    files: dict[str, os.DirEntry[str]] = field(default_factory=dict)
    folders: dict[str, "_Folder"] = field(default_factory=dict)
    problem: str | None = None

    def walk(self, prefix: str = "") -> Iterator[tuple[str, "_Folder"]]:
        yield prefix, self
        for name, folder in self.folders.items():
            yield from folder.walk(f"{prefix}{name}/")


class Discovery:
    """One look at a source."""

    def __init__(self, source: Path, exclude: Collection[str], attached: Collection[Path], weights_only: bool) -> None:
        self._root, self._exclude, self._weights_only = source.resolve(), exclude, weights_only
        self._attached = {str(path) for path in attached}
        self._entries = 0
        self.notes: set[str] = set()
        """What was passed over, and why."""

    def run(self) -> list[Found]:
        if self._root.is_file():
            name = self._root.name
            files = {name: File.of(self._root.stat())}
            return [Found(name, self._root.parent, files, True, names.number(names.stem(name)))]
        founds = [found for found in self._classify(self._read(self._root, 0)) if found.files or not found.excluded]
        # Of several hard links to one file, the one with a number speaks for all.
        by_stamp = {found.stamp: found for found in sorted(founds, key=lambda found: found.number is not None)}
        return list(by_stamp.values())

    def _read(self, path: Path, depth: int) -> _Folder:
        folder = _Folder(path)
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
            if entry.name in (".git", ".cache", "__pycache__") or entry.name.startswith(".ckptsync"):
                continue
            if entry.is_symlink():
                target = Path(os.path.realpath(entry.path))
                if not target.is_relative_to(self._root):
                    self.notes.add(f"{self._relative(Path(entry.path))} is a link that leads outside the source")
                elif target.is_file():
                    folder.files[entry.name] = entry
            elif not entry.is_dir():
                if entry.path not in self._attached:
                    folder.files[entry.name] = entry
            elif not self._is_excluded(self._relative(Path(entry.path))):
                folder.folders[entry.name] = self._read(Path(entry.path), depth + 1)
        return folder

    def _classify(self, folder: _Folder) -> list[Found]:
        number = names.number(folder.path.name)
        numbered = number is not None and number.is_deliberate
        subfolders = [
            f for name, f in folder.folders.items() if not name.startswith(".") and not names.is_temporary(name)
        ]
        inside = [found for subfolder in subfolders for found in self._classify(subfolder)]
        lone, rest = self._lone_files(folder)
        # `checkpoint-5/global_step5` is one checkpoint, and `42/checkpoint-5` is a run.
        steps = [found for found in inside + lone if found.number and found.number.is_deliberate]
        is_run = any(not number or (found.number and found.number.value != number.value) for found in steps)
        is_date = numbered and folder.path.name.isdigit() and any(found.is_one_file for found in inside + lone)
        encloses = bool(layouts.matching(layouts.ENCLOSES, folder.files))
        if ((numbered and not is_date) or encloses) and not is_run:
            return [self._gather(folder, folder.files, folder.folders, loose=False, with_logs=numbered)]
        if not (encloses or any(map(names.is_weights, rest)) or ".metadata" in rest):
            return inside + lone
        if not (inside or lone):
            return [self._gather(folder, rest, folder.folders, loose=False, with_logs=False)]
        # A final model, saved in the run folder itself.
        numbered_in = {found.base.relative_to(folder.path).parts[:1] for found in steps}
        parts = [name for name in folder.folders if encloses and (name,) not in numbered_in]
        outside = [f for f in inside if f.base.relative_to(folder.path).parts[0] not in parts]
        return [*outside, *lone, self._gather(folder, rest, parts, loose=True, with_logs=False)]

    def _lone_files(self, folder: _Folder) -> tuple[list[Found], list[str]]:
        """The checkpoints that are single files or same-numbered sets of files, and the folder's other files."""
        signs = [
            name for name in layouts.matching(layouts.ONE_MODEL, folder.files) if not names.number(names.stem(name))
        ]
        one_model = bool(signs) or any("-of-" in name for name in folder.files)
        groups: dict[str | int, list[str]] = defaultdict(list)
        rest = []
        for name in folder.files:
            number = names.number(names.stem(name))
            if names.is_temporary(name):
                rest.append(name)
            elif name.endswith((".ckpt", ".pth.tar", ".keras", ".h5", ".nemo")) and not one_model:
                groups[name].append(name)
            elif number and (number.is_deliberate or not (one_model or number.value < 10)):
                groups[number.value].append(name)
            elif names.stands_alone(name) and not one_model:
                groups[name].append(name)
            else:
                rest.append(name)
        lone = []
        for group in groups.values():
            weights = sorted(filter(names.is_weights, group), key=names.is_optimizer)
            if not weights:
                rest += group
            elif not folder.files[weights[0]].is_symlink():
                found = self._gather(folder, group, (), loose=True, with_logs=False)
                found.name = self._relative(folder.path / weights[0])
                found.number = names.number(names.stem(weights[0]))
                lone.append(found)
        if all(map(names.is_temporary, filter(names.is_weights, rest))) and ".metadata" not in rest:
            rest = [name for name in rest if not names.is_weights(name)]
        return lone, rest

    def _gather(
        self, top: _Folder, files: Collection[str], folders: Collection[str], loose: bool, with_logs: bool
    ) -> Found:
        found = Found(self._relative(top.path) or self._root.name, top.path, {}, loose, names.number(top.path.name))
        chosen = _Folder(top.path, {name: top.files[name] for name in files}, problem=top.problem)
        chosen.folders = {name: top.folders[name] for name in folders if with_logs or not names.is_log_folder(name)}
        everything: dict[str, File] = {}
        for prefix, folder in chosen.walk():
            found.problem = found.problem or folder.problem
            with contextlib.suppress(OSError):
                if not loose and (with_logs or prefix):
                    found.folder_changed_at = max(found.folder_changed_at, folder.path.stat().st_mtime)
            for name, entry in folder.files.items():
                try:
                    if stat.S_ISREG((status := entry.stat()).st_mode):
                        everything[prefix + name] = File.of(status)
                except PermissionError:
                    found.problem = f"{entry.path} cannot be read; run ckptsync as the trainer's user"
                except OSError:
                    continue
        self._sort(found, everything, with_logs)
        return found

    def _sort(self, found: Found, everything: Mapping[str, File], with_logs: bool) -> None:
        # Under ZeRO-3 the model's own files hold no weights.
        zero3 = any("zero_pp_rank" in path and path.endswith("model_states.pt") for path in everything)
        for path, file in everything.items():
            segments = path.split("/")
            unwanted = self._weights_only and names.is_optimizer(path) and not (zero3 or "model_and_optim" in segments)
            if any(map(names.is_temporary, segments)):
                found.temporary[path] = file
            elif not with_logs and names.is_log(segments[-1]):
                found.logs.append(path)
            elif unwanted or segments[0] == "sharded" or self._is_excluded(path, self._relative(found.base / path)):
                found.excluded[path] = file
            else:
                found.files[path] = file
                if not all(map(storable, segments)):
                    found.problem = f"the Hub cannot store the name {path!r}; rename the file, or --exclude it"

    def _is_excluded(self, *paths: str) -> bool:
        forms = {form for path in paths for form in (path, *path.split("/"))} if self._exclude else ()
        return any(fnmatchcase(form, glob.rstrip("/")) for glob in self._exclude for form in forms)

    def _relative(self, path: Path) -> str:
        return str(path)[len(str(self._root)) :].lstrip("/")
