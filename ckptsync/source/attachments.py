"""Logs and launch records, which travel with the run."""

import glob
from collections.abc import Collection
from pathlib import Path

from ckptsync.destination import storable


def find(source: Path, globs: Collection[str]) -> dict[str, Path]:
    """By the path that each gets on the Hub: its own inside the source, or else its bare name."""
    root = source.resolve()
    root = root.parent if root.is_file() else root
    found = {}
    for pattern in globs:
        for match in glob.iglob(pattern, root_dir=root, recursive=True):  # noqa: PTH207 (it may be absolute)
            path, target = root / match, (root / match).resolve()
            outside = Path(pattern).is_absolute() or ".." in Path(pattern).parts
            name = path.name if outside else match.removeprefix("./")
            allowed = outside or target.is_relative_to(root)
            if allowed and target.is_file() and all(map(storable, name.split("/"))) and name[:9] != ".ckptsync":
                found[name] = target
    return found


def snapshot(log: Path, copy: Path) -> None:
    """Copies as much as the log held when this began, however fast it grows."""
    with log.open("rb") as reader, copy.open("wb") as writer:
        left = log.stat().st_size
        while left and (block := reader.read(min(left, 1 << 20))):
            left -= writer.write(block)
        # The writer was in the middle of a line if more has come since, so end at the last whole one.
        if reader.read(1) and writer.tell() and b"\n" in block:
            writer.truncate(writer.tell() - len(block.rpartition(b"\n")[2]))
