"""When files were created. It tells a copy, whose files are born one after another, from a rewrite."""

import ctypes
import os
import struct
from pathlib import Path

PAUSE = 0.5
"""The longest pause, in seconds, that a copy makes between two files."""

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
    if born and modified_at - size / 20e6 - 1 <= born <= modified_at:
        return born
    return modified_at - size / 200e6
