"""A whole checkpoint on this machine, on its way to the Hub."""

import hashlib
from collections.abc import Iterable
from pathlib import Path

from pydantic import BaseModel, ConfigDict, Field

from ckptsync.manifest import Payload, Save
from ckptsync.source import names
from ckptsync.source.found import File
from ckptsync.source.layouts import Facts


class Candidate(BaseModel):
    model_config = ConfigDict(defer_build=True)

    stamp: str
    name: str
    folder: Path
    """Where its files are: in the trainer's folder at first, and in the spool once it is pinned."""
    files: dict[str, File]
    number: names.Number | None
    one_file: bool
    marked: bool
    whole: bool = True
    """False for one node's part."""
    needs: dict[str, int | None] = Field(default_factory=dict)
    facts: dict[str, Facts] = Field(default_factory=dict)
    seal: str | None
    saved_at: float
    found_at: float
    began_at: float = 0
    ended_at: float = 0
    """The save's own times, which a copy in the spool does not keep. Known for the parts of several nodes only."""
    seen_at: float = 0
    """When the trainer's folder last held just these files. Known for parts only, too."""
    pinned: bool = False
    unpinnable: bool = False
    save: Save | None = None
    """Set once it has lain still for long enough."""

    @property
    def bytes(self) -> int:
        return sum(file.size for file in self.files.values())

    def paths(self) -> dict[str, Path]:
        return {name: self.folder / name for name in self.files}

    def is_unchanged(self) -> bool:
        try:
            return all(File.of((self.folder / name).stat())[:2] == file[:2] for name, file in self.files.items())
        except OSError:
            return False

    def hashed(self, names: Iterable[str]) -> dict[str, Payload]:
        payloads = {}
        for name in names:
            with (self.folder / name).open("rb") as stream:
                sha256 = hashlib.file_digest(stream, "sha256").hexdigest()
            payloads[name] = Payload(bytes=self.files[name].size, sha256=sha256)
        return payloads

    def sketch(self) -> str:
        sketch = hashlib.sha256()
        for name, file in sorted(self.files.items()):
            sketch.update(f"{'' if self.one_file else name}\0{file.size}\0".encode())
            with (self.folder / name).open("rb", buffering=0) as stream:
                for offset in range(0, file.size, max(4096, file.size // 8)):
                    stream.seek(offset)
                    sketch.update(stream.read(4096))
        return sketch.hexdigest()[:20]
