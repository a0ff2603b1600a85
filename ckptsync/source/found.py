"""What looks like a checkpoint, by its names, sizes and times."""

import os
from collections import Counter
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from ckptsync.model.record import fingerprint
from ckptsync.source import names


class File(NamedTuple):
    """What `stat` says about a file."""

    size: int
    mtime_ns: int
    inode: int

    @classmethod
    def of(cls, status: os.stat_result) -> Self:
        return cls(status.st_size, status.st_mtime_ns, status.st_ino)

    @property
    def modified_at(self) -> float:
        """`st_mtime` rounds in another way, so it must not be compared with this."""
        return self.mtime_ns / 1e9


@dataclass
class Found:
    """What looks like one checkpoint. Discovery fills it in, and nothing changes it once it is in a snapshot."""

    name: str
    base: Path
    """The folder that its files' paths start from."""
    files: dict[str, File]
    loose: bool
    """Its files lie among others that are no part of it."""
    number: names.Number | None = None
    excluded: dict[str, File] = field(default_factory=dict)
    temporary: dict[str, File] = field(default_factory=dict)
    left_out: list[str] = field(default_factory=list)
    """Logs, links and folders that lie in it and were not looked at."""
    notes: list[str] = field(default_factory=list)
    problem: str | None = None
    folder_changed_at: float = 0
    sibling: "Found | None" = field(default=None, repr=False, compare=False)
    """Another of its series that has weights: the one before it, if there is one."""

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def is_one_file(self) -> bool:
        return self.loose and len(self.files) == 1

    @property
    def is_numbered(self) -> bool:
        return bool(self.number and self.number.is_deliberate)

    @property
    def lacks_usual_files(self) -> bool:
        usual = self.sibling.files if self.sibling else ()
        return bool(Counter(map(names.pattern, usual)) - Counter(map(names.pattern, self.files)))

    @cached_property
    def has_weights(self) -> bool:
        return any(map(names.is_model, self.files))

    @property
    def all_files(self) -> dict[str, File]:
        """A file that is not sent still counts towards the save being finished."""
        return self.files | self.excluded if self.excluded else self.files

    @cached_property
    def stat_hash(self) -> str:
        """Identifies these very files, without reading them."""
        # A lone file is the same checkpoint under any name, as timm's `last` and `model_best` are.
        return fingerprint([*self.files.values()] if self.is_one_file else [self.basename, self.files])

    @cached_property
    def saved_at(self) -> float:
        weights = [file for path, file in self.files.items() if names.is_weights(path)] or self.files.values()
        return max((file.modified_at for file in weights), default=self.folder_changed_at)

    @cached_property
    def changed_at(self) -> float:
        # Any other file that is excluded may have been so because it changes all the time.
        weights = (file for path, file in self.excluded.items() if names.is_weights(path))
        everything = (*self.files.values(), *weights, *self.temporary.values())
        return max([self.folder_changed_at, *(file.modified_at for file in everything)])
