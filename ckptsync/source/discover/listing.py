"""One listing of a source. No file is opened."""

import os
from collections.abc import Collection, Iterator
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from pathlib import Path

from ckptsync.errors import UsageError
from ckptsync.source.discover import names

_MAX_ENTRIES = 500_000
_MAX_DEPTH = 40
_IGNORED = (".git", ".cache", "__pycache__", "lost+found", "site-packages", "node_modules")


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

    def written_at(self, name: str) -> float:
        """When one of its entries was last changed."""
        try:
            return (self.path / name).stat().st_mtime
        except OSError:
            return 0


class Listing:
    """Lists a source within the limits, without the folders that --exclude names."""

    def __init__(self, root: Path, exclude: Collection[str]) -> None:
        self.root = root
        self._exclude = [glob.removeprefix("./").rstrip("/") for glob in exclude]
        self._entries = 0
        self.blobs = next((p.with_name("blobs") for p in root.parents[:3] if p.name == "snapshots"), None)
        """If the source is in a Hub cache, the folder that its files link to."""
        self.notes: set[str] = set()
        self.logs: list[str] = []
        """The paths of the files that are named as if they had metrics."""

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
                f"{self.root} has over {_MAX_ENTRIES:,} entries or {_MAX_DEPTH} levels; "
                "give the run's own folder, or --exclude the data."
            )
        for entry in entries:
            if entry.name in _IGNORED or entry.name.startswith((".ckptsync", "._")):
                continue
            if entry.is_file(follow_symlinks=False) or (entry.is_symlink() and self._leads_to_own_file(entry)):
                folder.files[entry.name] = entry
                self.logs += [entry.path] * names.may_have_metrics(entry.name)
            elif entry.is_dir(follow_symlinks=False) and not self.is_excluded(self.relative(entry.path)):
                folder.folders[entry.name] = self.read(Path(entry.path), depth + 1)
            else:
                folder.unread.append(entry.name)
        return folder

    def is_excluded(self, *paths: str) -> bool:
        forms = {form for path in paths for form in (path, *path.split("/"))} if self._exclude else ()
        return any(fnmatchcase(form, glob) for glob in self._exclude for form in forms)

    def relative(self, path: Path | str) -> str:
        return str(path)[len(str(self.root)) :].lstrip("/")

    def has_lost_its_file(self, link: Path) -> bool:
        """Whether it leads to nothing, and led to a file that the source had."""
        is_ours = link.is_symlink() and self._leads_inside(link) and not self.is_excluded(self.relative(link))
        return is_ours and not os.path.exists(link) and not names.is_log(link.name)  # noqa: PTH110

    def _leads_to_own_file(self, link: os.DirEntry[str]) -> bool:
        if self._leads_inside(Path(link.path)):
            return os.path.isfile(link)  # noqa: PTH113 (the method can raise)
        # wandb links to its own logs in the home folder.
        if not (self.is_excluded(name := self.relative(link.path)) or names.is_log(link.name)):
            self.notes.add(f"{name} is a link that leads outside the source")
        return False

    def _leads_inside(self, link: Path) -> bool:
        target = Path(os.path.realpath(link))
        return target.is_relative_to(self.root) or target.parent == self.blobs
