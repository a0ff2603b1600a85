"""Logs and launch records, which travel with the run."""

import contextlib
import glob
import os
from collections.abc import Collection, Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ckptsync.model.destination import storable
from ckptsync.source.discover import model_files


class Attached(NamedTuple):
    """What the globs of --attach have matched."""

    files: dict[str, Path]
    """By the path that each is stored at: its own inside the source, or else its bare name."""
    notes: list[str]


def find(source: Path, globs: Collection[str]) -> Attached:
    root = source.resolve()
    root = root.parent if root.is_file() else root
    found: dict[str, Path] = {}
    notes = []
    for pattern in globs:
        outside, has_matched = Path(pattern).is_absolute() or ".." in Path(pattern).parts, False
        for match in sorted(set(_matches(root, Path(pattern).parts))):
            top = Path(os.path.normpath(match))
            # A folder that is named is meant with all it holds. One that `*` happens to match is not.
            for path in sorted(top.rglob("*")) if not glob.has_magic(pattern) and top.is_dir() else [top]:
                target = Path(os.path.realpath(path))
                name = str(path.relative_to(root if path.is_relative_to(root) else top.parent))
                if found.get(name, target) != target:
                    name = f"{top.parent.name}/{name}"
                allowed = (outside or target.is_relative_to(root)) and not name.startswith(".ckptsync")
                if allowed and all(map(storable, name.split("/"))) and os.path.isfile(target):  # noqa: PTH113
                    has_matched = True
                    if model_files.is_credential(str(target)):
                        notes.append(f"{name} holds credentials, so it is left out")
                    else:
                        found[name] = target
        if not has_matched:
            notes.append(f"--attach {pattern} matches no file; it starts from {root}")
    return Attached(found, notes)


def _matches(folder: Path, segments: Sequence[str]) -> Iterator[Path]:
    """As `glob` does, but `**` follows no link, since one may lead back to where it lies."""
    if not segments:
        yield folder
    elif segments[0] == "**":
        for inner, subfolders, _ in os.walk(folder):
            subfolders[:] = [name for name in subfolders if not name.startswith(".")]
            yield from _matches(Path(inner), segments[1:] or ["*"])
    else:
        with contextlib.suppress(ValueError):
            for name in glob.iglob(segments[0], root_dir=folder):  # noqa: PTH207 (it may be `/` or `..`)
                yield from _matches(folder / name, segments[1:])


def snapshot(log: Path, copy: Path) -> None:
    """Copies as much as the log held when this began, however fast it grows."""
    with log.open("rb") as reader, copy.open("wb") as writer:
        left = os.fstat(reader.fileno()).st_size
        while left and (block := reader.read(min(left, 1 << 20))):
            left -= writer.write(block)
        # The writer was in the middle of a line if more has come since, so end at the last whole one.
        if reader.read(1) and writer.tell() and b"\n" in block:
            writer.truncate(writer.tell() - len(block.rpartition(b"\n")[2]))
