"""Logs and launch records, which travel with the run."""

import glob
import os
from collections.abc import Collection
from pathlib import Path

from ckptsync.model.destination import storable


def find(source: Path, globs: Collection[str]) -> dict[str, Path]:
    """By the path that each gets on the Hub: its own inside the source, or else its bare name."""
    root = source.resolve()
    root = root.parent if root.is_file() else root
    found: dict[str, Path] = {}
    for pattern in globs:
        outside = Path(pattern).is_absolute() or ".." in Path(pattern).parts
        for match in sorted(glob.iglob(pattern, root_dir=root, recursive=True)):  # noqa: PTH207 (it may be absolute)
            top = Path(os.path.normpath(root / match))
            # A folder that is named is meant with all it holds. One that `*` happens to match is not.
            for path in sorted(top.rglob("*")) if not glob.has_magic(pattern) and top.is_dir() else [top]:
                target = Path(os.path.realpath(path))
                name = str(path.relative_to(root if path.is_relative_to(root) else top.parent))
                if found.get(name, target) != target:
                    name = f"{top.parent.name}/{name}"
                allowed = (outside or target.is_relative_to(root)) and not name.startswith(".ckptsync")
                if allowed and all(map(storable, name.split("/"))) and os.path.isfile(target):  # noqa: PTH113
                    found[name] = target
    return found


def nearest(log: Path, root: Path, checkpoints: Collection[str]) -> set[str]:
    """The checkpoints that share the most folders with a log."""
    shared = {name: len(os.path.commonpath([log.parent, root / name])) for name in checkpoints}
    most = max(shared.values(), default=0)
    return {name for name, count in shared.items() if count == most}


def snapshot(log: Path, copy: Path) -> None:
    """Copies as much as the log held when this began, however fast it grows."""
    with log.open("rb") as reader, copy.open("wb") as writer:
        left = os.fstat(reader.fileno()).st_size
        while left and (block := reader.read(min(left, 1 << 20))):
            left -= writer.write(block)
        # The writer was in the middle of a line if more has come since, so end at the last whole one.
        if reader.read(1) and writer.tell() and b"\n" in block:
            writer.truncate(writer.tell() - len(block.rpartition(b"\n")[2]))
