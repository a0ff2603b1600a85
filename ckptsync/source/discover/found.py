"""What looks like a checkpoint."""

import dataclasses
import os
import re
from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import NamedTuple, Self

from ckptsync.model.manifest import FileRole
from ckptsync.model.record import fingerprint
from ckptsync.source.discover import names
from ckptsync.source.discover.kinds import NOTHING, Content, Kind
from ckptsync.source.discover.series import NOWHERE, Number, Place

ALL_HERE: Mapping[str, Path] = {}
_MOST_KINDS = 40


class FileStat(NamedTuple):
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
    """Files that were saved together. Discovery fills it in, and nothing changes it once it is in a snapshot."""

    name: str
    base: Path
    """The folder that its files' paths start from."""
    files: dict[str, FileStat]
    loose: bool
    """Its files lie among others that are no part of it."""
    place: Place = NOWHERE
    contents: dict[str, Content] = field(default_factory=dict)
    """Of the files that hold tensors or state, whether they are sent or not."""
    excluded: dict[str, FileStat] = field(default_factory=dict)
    temporary: dict[str, FileStat] = field(default_factory=dict)
    left_out: tuple[str, ...] = ()
    """Logs, links, secrets and folders that lie in it and are no part of it."""
    elsewhere: Mapping[str, Path] = field(default_factory=lambda: ALL_HERE)
    """Where those of its files lie that are not under `base`."""
    borrowed: tuple[str, ...] = ()
    """The files that the next save will overwrite, and that will then be that one's."""
    is_a_run: bool = False
    """It is a folder whose name does not say that it is one of several saves."""
    counts_saves: bool = False
    """Such a folder's number or date tells it from the other saves of one run all the same."""
    family: str = ""
    """Its series as far as its name shows that."""
    given_series: str | None = None
    """From --checkpoints."""
    also_named: tuple[str, ...] = ()
    """The other files in the source that hold this same save."""
    notes: tuple[str, ...] = ()
    problem: str | None = None
    folder_changed_at: float = 0
    sibling: "Found | None" = field(default=None, repr=False, compare=False)
    """Another of its series that has weights: the one before it, if there is one."""

    @property
    def basename(self) -> str:
        return self.name.rpartition("/")[2]

    @property
    def number(self) -> Number | None:
        return self.place.number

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

    @property
    def file_kinds(self) -> dict[str, int]:
        """As in `Save`. Whether they are sent plays no part."""
        kinds = Counter[str]()
        for path in (*self.own_files, *filter(self.role_of, self.excluded)):
            if not names.is_occasional(path):
                kind = "/".join(re.sub(r"[0-9a-f]{8,}|\d+", "#", path).split("/")[:2])[-100:]
                # The number of a format's pieces changes by itself, and its own metadata says whether any is missing.
                kinds[kind] = 1 if "/" in path or names.is_piece_of_a_format(path) else kinds[kind] + 1
        return dict(sorted(kinds.items())[:_MOST_KINDS])

    def path(self, name: str) -> Path:
        return self.elsewhere.get(name) or self.base / name

    def kind_of(self, name: str) -> Kind:
        return self.contents.get(name, NOTHING).kind

    def role_of(self, name: str) -> FileRole | None:
        return self.contents.get(name, NOTHING).role

    @property
    def roles(self) -> dict[str, FileRole]:
        return {name: content.role for name, content in self.contents.items() if content.role and name in self.files}

    def at_least(self, kind: Kind) -> list[str]:
        """Those of the files to be sent that are of this kind, or more like a model."""
        return [name for name, content in self.contents.items() if content.kind >= kind and name in self.files]

    @property
    def own_files(self) -> dict[str, FileStat]:
        """Those that stay its own whatever is saved later."""
        return {n: file for n, file in self.files.items() if n not in self.borrowed} if self.borrowed else self.files

    @property
    def has_weights(self) -> bool:
        return bool(self.at_least(Kind.PRESUMED))

    @property
    def has_optimizer(self) -> bool:
        return any(content.has_optimizer for name, content in self.contents.items() if name in self.files)

    @property
    def tensor_names(self) -> frozenset[str | None]:
        """Two saves that have the same hold the same networks."""
        return frozenset(self.contents[name].tensor_names for name in self.at_least(Kind.PRESUMED))

    @property
    def all_files(self) -> dict[str, FileStat]:
        """A file that is not sent still counts towards the save being finished."""
        return self.files | self.excluded if self.excluded else self.files

    @cached_property
    def stat_hash(self) -> str:
        """Identifies these very files, without reading them."""
        # A lone file is the same checkpoint under any name, as timm's `last` and `model_best` are.
        return fingerprint([*self.files.values()] if self.is_one_file else [self.basename, self.files])

    @cached_property
    def saved_at(self) -> float:
        own = [name for name in self.at_least(Kind.OPTIMIZER) if name not in self.borrowed]
        return max((self.files[name].modified_at for name in own or self.files), default=self.folder_changed_at)

    @cached_property
    def changed_at(self) -> float:
        # Any other file that is excluded may have been so because it changes all the time.
        weights = (file for name, file in self.excluded.items() if self.kind_of(name) >= Kind.OPTIMIZER)
        everything = (*self.files.values(), *weights, *self.temporary.values())
        return max([self.folder_changed_at, *(file.modified_at for file in everything)])

    def joined(self, other: "Found", *, is_borrowed: bool = False) -> Self:
        """Returns it with the other's files too. Those outside `base` keep their paths from the folder above both."""
        top = Path(os.path.commonpath([self.base, other.base]))
        prefix = "".join(f"{part}/" for part in other.base.relative_to(top).parts)
        outside = {} if top == self.base else {prefix + name: other.path(name) for name in other.all_files}
        return dataclasses.replace(
            self,
            files=self.files | {prefix + name: file for name, file in other.files.items()},
            contents=self.contents | {prefix + name: content for name, content in other.contents.items()},
            excluded=self.excluded | {prefix + name: file for name, file in other.excluded.items()},
            temporary=self.temporary | {prefix + name: file for name, file in other.temporary.items()},
            left_out=(*self.left_out, *(prefix + name for name in other.left_out)),
            elsewhere={**self.elsewhere, **outside},
            borrowed=(*self.borrowed, *(prefix + name for name in other.files if is_borrowed)),
            notes=self.notes + other.notes,
            problem=self.problem or other.problem,
        )
