"""What file times show: a copy, whose files are born one after another, differs from a rewrite."""

import ctypes
import itertools
import os
import re
import struct
from collections.abc import Iterable
from pathlib import Path

from ckptsync.config import tuning
from ckptsync.source.discover.found import FileStat, Found

PAUSE = 0.5
"""The longest pause, in seconds, that a copy makes between two files."""

SHORT_PAUSE = 5
"""The longest between two files that nothing but their times ties together."""

LONG_PAUSE = 60
"""The longest that a save makes."""

MOST_SKEW = 2 * 86400
"""How far a disk's clock may be ahead of ours. A time beyond that is no time at all."""

_COARSEST = 2
"""Seconds to which a file system may round its times."""
_OF_A_RANK = re.compile(r"\.distcp$|rank|shard|-of-|_\d+\.\w+$")

_SLOW, _FAST = 20e6, 200e6
"""A disk's speed in bytes per second, for where the time of a file's birth is not known."""

_AT_FDCWD, _STATX_BTIME = -100, 0x800
_statx = getattr(ctypes.CDLL(None), "statx", None)


def born_at(path: Path) -> float | None:
    """`None` where the file system does not say."""
    result = ctypes.create_string_buffer(256)
    if not _statx or _statx(_AT_FDCWD, os.fsencode(path), 0, _STATX_BTIME, result):
        return None
    (mask,), (seconds, nanoseconds) = struct.unpack_from("I", result), struct.unpack_from("qI", result, 80)
    return (seconds * 10**9 + nanoseconds) / 1e9 if mask & _STATX_BTIME and seconds else None


def began_at(path: Path, size: int, modified_at: float) -> float:
    """When the writing of these bytes began. A file that was rewritten in place was born long before that."""
    born = born_at(path)
    if born and modified_at - size / _SLOW - 1 <= born <= modified_at:
        return born
    return modified_at - size / _FAST


def save_began_at(found: Found) -> float:
    """When the writes that led up to its weights began. Files from long before are left from an earlier save."""
    newest_first = sorted(found.files, key=lambda path: -found.files[path].mtime_ns)
    anchor = max(newest_first, key=found.kind_of)
    began = found.files[anchor].modified_at
    for path in newest_first:
        if (file := found.files[path]).modified_at >= began - LONG_PAUSE:
            began = min(began, began_at(found.path(path), file.size, file.modified_at))
    return began


def is_after(path: str, file: FileStat, marker_written_at: float) -> bool:
    """Whether the file was written after a marker. A rank's may have the time of another machine, in whole seconds."""
    allowed = _COARSEST + tuning.seconds("clock_skew") if _OF_A_RANK.search(path) else 0
    return file.modified_at > marker_written_at + allowed


def in_one_burst(files: Iterable[FileStat], pause: float = LONG_PAUSE) -> bool:
    """Whether each was begun within `pause` of the end of the one before it."""
    pairs = itertools.pairwise(sorted(files, key=lambda file: file.mtime_ns))
    return all(later.modified_at - later.size / _SLOW <= earlier.modified_at + pause for earlier, later in pairs)


def bursts(founds: Iterable[Found]) -> dict[str, float]:
    """For each checkpoint, when the run of writes that made it began. A copy makes many in one such run."""
    starts: dict[str, float] = {}
    start = last_write = float("-inf")
    for found in sorted(founds, key=lambda found: found.saved_at):
        if first := min(found.files.items(), key=lambda item: item[1].mtime_ns, default=None):
            began = began_at(found.path(first[0]), first[1].size, first[1].modified_at)
            starts[found.stat_hash] = start = began if began > last_write + PAUSE else start
            last_write = max(last_write, *(file.modified_at for file in found.files.values()))
    return starts


def was_rewritten(found: Found, marker: FileStat, newest: FileStat, *, pauses_count: bool) -> bool:
    """Whether what was written between these two comes from a later save, and not from a copy's own order."""
    last_write = marker.modified_at
    for path, file in sorted(found.all_files.items(), key=lambda item: item[1].mtime_ns):
        if marker.mtime_ns < file.mtime_ns <= newest.mtime_ns:
            born = born_at(found.path(path))
            began = born or file.modified_at - file.size / _SLOW
            if (born and born < marker.modified_at) or (pauses_count and began > last_write + PAUSE):
                return True
            last_write = file.modified_at
    return False


def was_fetched(found: Found) -> bool:
    """Whether `hf download` or `pull` wrote it, so that its times say nothing about the save."""
    for folder in (found.base, *found.base.parents[:2]):
        records = folder / ".cache/huggingface/download" / found.base.relative_to(folder)
        # A trainer may have saved over the download since.
        if all(_modified_at(records / f"{path}.metadata") >= file.modified_at for path, file in found.files.items()):
            return True
    # `pull` gives all files one time, once the last has arrived.
    one_time = len(found.files) > 1 and len({file.mtime_ns for file in found.files.values()}) == 1
    return one_time and all((born_at(found.base / path) or found.saved_at) < found.saved_at for path in found.files)


def _modified_at(path: Path) -> float:
    try:
        return FileStat.of(path.stat()).modified_at
    except OSError:
        return 0
