"""Makes a `Found` of chosen files and folders, less what the settings leave out and what must not be sent."""

import contextlib
import os
import re
import stat
import sys
from collections.abc import Collection, Mapping
from enum import Enum, auto
from pathlib import Path

from ckptsync.config import Settings
from ckptsync.model.destination import storable
from ckptsync.source import trainers
from ckptsync.source.discover import model_files, names
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.discover.kinds import Kind, Kinds, in_company
from ckptsync.source.discover.listing import Folder, Listing
from ckptsync.source.discover.series import NOWHERE, Place
from ckptsync.util import text


class Scope(Enum):
    """How much of a folder is taken."""

    EVERYTHING = auto()
    """It is one numbered save."""
    ALL_BUT_LOGS = auto()
    """It is saved over, so its logs go on growing."""
    THE_MODEL = auto()
    """It may be anything that has a model in it, such as a project or a home folder."""


class Gatherer:
    """Applies --exclude, --attach and --weights-only."""

    def __init__(self, listing: Listing, kinds: Kinds, settings: Settings, attached: Collection[Path]) -> None:
        self._listing, self._kinds, self._weights_only = listing, kinds, settings.weights_only
        self._attached = {str(path) for path in attached}
        self._markers = {condition.partition(":")[0].removeprefix("./") for condition in settings.ready_when}

    def folder(self, top: Folder, place: Place, scope: Scope) -> Found:
        return self.gather(top, top.files, top.folders, place, scope, loose=False)

    def files(self, top: Folder, files: Collection[str], place: Place = NOWHERE) -> Found:
        """It is named after the first of them."""
        found = self.gather(top, sorted(files), (), place, Scope.ALL_BUT_LOGS, loose=True)
        found.name = self._listing.relative(top.path / next(iter(files)))
        return found

    def gather(
        self, top: Folder, files: Collection[str], folders: Collection[str], place: Place, scope: Scope, *, loose: bool
    ) -> Found:
        found = Found(self._listing.relative(top.path) or top.path.name, top.path, {}, loose, place)
        takes_logs = scope is Scope.EVERYTHING
        chosen = Folder(top.path, {name: top.files[name] for name in files}, {}, [] if loose else top.unread)
        chosen.folders = {name: top.folders[name] for name in folders if takes_logs or not names.is_log_folder(name)}
        found.problem = top.problem
        for name in sorted(set(folders) - chosen.folders.keys()):
            self._leave_out(found, name, "holds logs or data, and is no part of a checkpoint; --attach sends it")
        everything: dict[str, FileStat] = {}
        unrelated: list[str] = []
        for prefix, folder in chosen.walk():
            self._check_folder(found, prefix, folder, watch_it=not loose and (takes_logs or bool(prefix)))
            wanted = self._of_the_model(folder, prefix) if scope is Scope.THE_MODEL else folder.files
            for name, entry in folder.files.items():
                path = sys.intern(prefix + name)
                if model_files.is_credential(path):
                    self._leave_out(found, path, "holds credentials, so it is left out")
                elif entry.path in self._attached and (names.is_log(name) or not takes_logs):
                    found.left_out += (path,)
                elif names.is_log(name) and not takes_logs:
                    self._leave_out(found, path, "is a log and no part of a checkpoint; --attach sends it")
                elif name not in wanted:
                    unrelated.append(path)
                elif file := _stat(found, entry):
                    everything[path] = file
                    if (content := self._kinds.of(entry.path)).kind > Kind.OTHER or content.role:
                        found.contents[path] = content
        found.contents = in_company(found.contents, everything)
        self._sort(found, everything)
        self.leave_out_unrelated(found, unrelated)
        return found

    def leave_out_unrelated(self, found: Found, paths: Collection[str]) -> None:
        found.left_out += tuple(paths)
        if shown := [self._listing.relative(found.base / path) for path in paths if self._is_news(found, path)]:
            remedy = "--attach sends a file, and --checkpoints takes a folder with all that it holds"
            found.notes += (f"left out as no part of the model: {text.some_of(shown, 3)}; {remedy}",)

    def _of_the_model(self, folder: Folder, prefix: str) -> set[str]:
        kinds = {name: self._kinds.of(entry.path).kind for name, entry in folder.files.items()}
        weights = [name for name, kind in kinds.items() if kind >= Kind.PRESUMED]
        sure = {
            name
            for name, kind in kinds.items()
            if kind >= Kind.STATE
            or names.is_temporary(name)
            or prefix + name in self._markers
            # Only a model's own subfolders are looked into.
            or (prefix and name.endswith(".json"))
        }
        others = [name for name in kinds if not names.is_log(name) and (name not in sure or name.endswith(".json"))]
        return sure | model_files.of_a_model(folder.path, others, weights)

    def _check_folder(self, found: Found, prefix: str, folder: Folder, *, watch_it: bool) -> None:
        found.problem = found.problem or folder.problem
        with contextlib.suppress(OSError):
            if watch_it:
                found.folder_changed_at = max(found.folder_changed_at, folder.path.stat().st_mtime)
        for name in folder.unread:
            self._leave_out(found, prefix + name, "is left out, as it leads to no file inside the source")
            if self._listing.has_lost_its_file(folder.path / name) and not self._listing.is_excluded(prefix + name):
                found.problem = f"{prefix}{name} links to a file that is gone; restore that, or --exclude the link"

    def _leave_out(self, found: Found, path: str, why: str) -> None:
        found.left_out += (path,)
        if self._is_news(found, path):
            found.notes += (f"{self._listing.relative(found.base / path)} {why}",)

    def _is_news(self, found: Found, path: str) -> bool:
        """Whether the user has not already said what is to become of it."""
        attached = any(file.startswith(f"{found.base / path}/") for file in self._attached)
        return not (attached or self._listing.is_excluded(path, self._listing.relative(found.base / path)))

    def _sort(self, found: Found, everything: Mapping[str, FileStat]) -> None:
        if self._weights_only and any("optim_states" in path and found.role_of(path) == "shard" for path in everything):
            found.notes += ("the optim_states files are sent despite --weights-only, as ZeRO-3 has its weights there",)
        for path, file in everything.items():
            unwanted = self._weights_only and found.role_of(path) == "optimizer"
            if self._listing.is_excluded(path, self._listing.relative(f"{found.base}/{path}")):
                found.excluded[path] = file
            elif any(map(names.is_temporary, path.split("/"))):
                found.temporary[path] = file
            elif unwanted or re.fullmatch(trainers.INTERMEDIATE, path):
                found.excluded[path] = file
            else:
                found.files[path] = file
                if not all(map(storable, path.split("/"))):
                    found.problem = f"the name {path!r} cannot be stored; rename the file, or --exclude it"


def _stat(found: Found, entry: os.DirEntry[str]) -> FileStat | None:
    try:
        # `entry.stat()` would keep each result until the whole listing is done with.
        return FileStat.of(status) if stat.S_ISREG((status := os.stat(entry)).st_mode) else None  # noqa: PTH116
    except FileNotFoundError:
        return None
    except OSError as error:
        found.problem = f"{entry.path} cannot be read ({error.strerror}); run ckptsync as the trainer's user"
        return None
