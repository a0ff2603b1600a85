"""A checkpoint in the trainer's folder, and its files wherever they lie."""

import hashlib
from collections.abc import Collection, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path

from ckptsync.model.manifest import MAY_BE_WEIGHTS, FileRole, Payload, Save
from ckptsync.source.discover.found import ALL_HERE, FileStat, Found
from ckptsync.source.discover.series import Number
from ckptsync.source.trainers import Facts


def hash_of(path: Path) -> Payload:
    """Reads the file, and returns its size and sha256."""
    with path.open("rb") as stream:
        return Payload(sha256=hashlib.file_digest(stream, "sha256").hexdigest(), bytes=stream.tell())


@dataclass(frozen=True, slots=True)
class Files:
    """A checkpoint's files in one folder, the trainer's or the spool's, with the sizes and times that they had."""

    folder: Path
    stats: Mapping[str, FileStat]
    elsewhere: Mapping[str, Path] = field(default_factory=lambda: ALL_HERE)
    """As in `Found`. A pin has all its files in its folder."""

    @classmethod
    def of(cls, found: Found) -> "Files":
        return cls(found.base, found.files, found.elsewhere)

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.stats.values())

    def paths(self) -> dict[str, Path]:
        return {name: self.path(name) for name in self.stats}

    def path(self, name: str) -> Path:
        return self.elsewhere.get(name) or self.folder / name

    def only(self, names: Collection[str]) -> "Files":
        return Files(self.folder, {name: file for name, file in self.stats.items() if name in names}, self.elsewhere)

    def in_its_folder(self) -> "Files":
        """Returns them without those that lie elsewhere."""
        return Files(self.folder, {name: file for name, file in self.stats.items() if name not in self.elsewhere})

    def is_unchanged(self) -> bool:
        """Whether every file still has its size and its time."""
        try:
            return all(FileStat.of(self.path(name).stat())[:2] == file[:2] for name, file in self.stats.items())
        except OSError:
            return False

    def hashed(self, names: Iterable[str]) -> dict[str, Payload]:
        """Reads these files, and returns their sizes and sha256."""
        return {name: hash_of(self.path(name)).replace(bytes=self.stats[name].size) for name in names}

    def sample_hash(self, *, with_names: bool) -> str:
        """Hashes the sizes, and about eight blocks of each file."""
        digest = hashlib.sha256()
        for name, file in sorted(self.stats.items()):
            digest.update(f"{name if with_names else ''}\0{file.size}\0".encode())
            with self.path(name).open("rb", buffering=0) as stream:
                for offset in range(0, file.size, max(4096, file.size // 8)):
                    stream.seek(offset)
                    digest.update(stream.read(4096))
        return digest.hexdigest()[:20]


@dataclass(frozen=True, slots=True)
class PartFacts:
    """What is needed to match a checkpoint's files with those on other nodes, and to check them together."""

    is_piece: bool = False
    """These files do not make a checkpoint by themselves."""
    needs: Mapping[str, int | None] = field(default_factory=dict)
    facts: Mapping[str, Facts] = field(default_factory=dict)
    began_at: float = 0
    ended_at: float = 0
    """The save's own times, which a copy in the spool does not keep."""


NO_PART_FACTS = PartFacts()


@dataclass(frozen=True, slots=True)
class Candidate:
    """A checkpoint as it was found in the trainer's folder. Any change to its files makes it another candidate."""

    save: Save
    """What its names, sizes and times say, until `describe` has added what must be read from inside."""
    files: Files
    roles: Mapping[str, FileRole]
    number: Number | None
    one_file: bool
    marked: bool = False
    """A marker or a format vouches for all of it."""
    part: PartFacts = NO_PART_FACTS

    @property
    def stat_hash(self) -> str:
        return self.save.stat_hashes[0]

    @property
    def name(self) -> str:
        return self.save.name

    @property
    def weights(self) -> list[str]:
        """The files that may hold the model."""
        return [name for name, role in self.roles.items() if role in MAY_BE_WEIGHTS]
