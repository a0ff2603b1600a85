"""Keeps a mover for a moment after its job, since the next often follows at once and a start idles the link."""

import contextlib
import os
import re
import sys
import threading
from collections.abc import Iterator
from pathlib import Path

from ckptsync.children import Child

_LINGER_SECONDS = 2


class Movers:
    def __init__(self, cache: Path, cancel: threading.Event) -> None:
        self._cache, self._cancel = cache, cancel
        self._idle: dict[Child, threading.Timer] = {}

    @contextlib.contextmanager
    def one(self) -> Iterator[Child]:
        """One that fails in any way is killed."""
        try:
            child, timer = self._idle.popitem()
            timer.cancel()
        except KeyError:
            command = [sys.executable, "-P", str(Path(__file__).with_name("mover.py"))]
            child = Child(command, self._environment(), self._cancel, nice=10)
        try:
            yield child
        except BaseException:
            child.close()
            raise
        self._idle[child] = timer = threading.Timer(_LINGER_SECONDS, self._end, [child])
        timer.daemon = True
        timer.start()

    def end_idle(self) -> None:
        for child in list(self._idle):
            self._end(child)

    def _end(self, child: Child) -> None:
        # Whoever takes it out of the dict owns it, so no lock is needed.
        if timer := self._idle.pop(child, None):
            timer.cancel()
            child.close()

    def _environment(self) -> dict[str, str]:
        inherited = {k: v for k, v in os.environ.items() if not re.fullmatch("HF_XET_(HP|HIGH_PERFORMANCE)", k)}
        return inherited | {
            "HF_XET_CACHE": str(self._cache),
            "HF_XET_LOG_DIR_MAX_SIZE": "10mb",
            # The mover calls hf_xet itself, and wants huggingface_hub only for the route without Xet.
            "HF_HUB_DISABLE_XET": "1",
            "HF_HUB_DISABLE_PROGRESS_BARS": "1",
            # Else the allocator keeps a freed block for each thread that ever used one.
            "MALLOC_ARENA_MAX": "2",
            # Xet's blocks are 64 MB each, and touching them a small page at a time takes a quarter of a fast pull.
            "GLIBC_TUNABLES": os.environ.get("GLIBC_TUNABLES", "glibc.malloc.hugetlb=1"),
        }
