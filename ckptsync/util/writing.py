"""Writing a large file while its next bytes are fetched and hashed."""

import contextlib
import os
from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import BinaryIO

_WORTH_A_THREAD = 1 << 18
_WINDOW = 512 << 20


def write_all(blocks: Iterable[bytes], write: Callable[[bytes, bool], None]) -> None:
    """Writes each block while the next is made. `write` is also told whether the block had to wait for the last."""
    writing: Future[None] | None = None
    with ThreadPoolExecutor(1) as writer:
        for block in blocks:
            is_behind = bool(writing and not writing.done())
            if writing:
                writing.result()
            if len(block) >= _WORTH_A_THREAD:
                writing = writer.submit(write, block, is_behind)
            else:
                write(block, False)
    if writing:
        writing.result()


def free_the_cache_behind(file: BinaryIO) -> None:
    """Starts what was written on its way to the disk, and frees the page cache of what has arrived. It never waits.

    The next writes reuse that memory, which on a virtual machine is several times as fast as getting more.
    """
    # A pipe has no cache.
    with contextlib.suppress(OSError):
        os.posix_fadvise(file.fileno(), max(0, file.tell() - _WINDOW), 0, os.POSIX_FADV_DONTNEED)
