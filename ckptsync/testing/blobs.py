"""Stored bytes: Xet's xorbs and whole git-LFS objects, each in a file named by its hash."""

import itertools
import os
from pathlib import Path

from ckptsync.testing.web import Body, Extent, flip_bit


class Blobs:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._uploads = itertools.count()
        self._flipped: dict[str, set[int]] = {}

    def path(self, name: str) -> Path:
        return self._folder / name

    def new_upload(self) -> Path:
        return self._folder / f"upload-{next(self._uploads)}"

    def keep(self, name: str, upload: Path) -> None:
        upload.replace(self.path(name))
        self._flipped.pop(name, None)

    def size(self, name: str) -> int:
        return self.path(name).stat().st_size

    def read(self, name: str, first: int, stop: int) -> Body:
        return [Extent(self.path(name), first, stop)]

    def is_damaged(self, name: str, first: int, stop: int) -> bool:
        return any(first <= at < stop for at in self._flipped.get(name, ()))

    def damage(self, name: str, at: int) -> None:
        flipped = self._flipped.setdefault(name, set())
        if at not in flipped:  # A second flip would be a repair.
            flipped.add(at)
            with self.path(name).open("r+b") as file:
                os.pwrite(file.fileno(), flip_bit(os.pread(file.fileno(), 1, at), 0), at)

    def clear(self) -> None:
        self._flipped.clear()
        for path in self._folder.iterdir():
            path.unlink(missing_ok=True)
