"""Where Xet remembers which chunks a repo has. It can go stale, and must then be dropped while uploads still use it."""

import contextlib
import fcntl
import os
import shutil
import time
from collections.abc import Iterator
from pathlib import Path

from ckptsync.util import scratch, state

_MOST_SHARDS, _SHARDS_KEPT = 100, 12
"""Each upload leaves a shard, and Xet opens them all for the next."""


class XetCache:
    """A folder for each generation. The newest is used, and an older one is deleted once no transfer holds its lock."""

    def __init__(self, name: str) -> None:
        self._name = name

    @contextlib.contextmanager
    def in_use(self) -> Iterator[Path]:
        *older, newest = self._generations() or [self._new_generation("0")]
        with contextlib.suppress(OSError):
            newest = self._thinned(newest)
        for folder in older:
            with contextlib.suppress(OSError), scratch.locked(folder, fcntl.LOCK_EX | fcntl.LOCK_NB):
                shutil.rmtree(folder)
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError):
                stack.enter_context(scratch.locked(newest, fcntl.LOCK_SH))
            yield newest

    def forget(self) -> None:
        """Makes later transfers take nothing to be on the Hub already."""
        numbers = [int(folder.name) + 2 for folder in self._generations()]
        self._new_generation(str(max([time.time_ns(), *numbers])))

    def _thinned(self, folder: Path) -> Path:
        """What a save has in common with earlier ones is named by the first, the largest or the latest shards."""
        if len(shards := list(folder.glob("*/shard-cache/*.mdb"))) <= _MOST_SHARDS:
            return folder
        by_time, by_size = sorted(shards, key=os.path.getmtime), sorted(shards, key=os.path.getsize)
        # If the cache is dropped meanwhile, that later generation still comes after this one.
        thinned = self._new_generation(str(int(folder.name) + 1))
        for shard in {*by_time[:_SHARDS_KEPT], *by_time[-_SHARDS_KEPT:], *by_size[-_SHARDS_KEPT:]}:
            (link := thinned / shard.relative_to(folder)).parent.mkdir(parents=True, exist_ok=True)
            link.hardlink_to(shard)
        return thinned

    def _generations(self) -> list[Path]:
        return sorted((path for path in self._home().glob("*") if path.name.isdigit()), key=lambda path: int(path.name))

    def _new_generation(self, name: str) -> Path:
        (folder := self._home() / name).mkdir(parents=True, exist_ok=True)
        return folder

    def _home(self) -> Path:
        """Xet fails an upload if it cannot write here."""
        usual = state.home()
        return (usual if scratch.has_room(usual) else scratch.elsewhere() or usual) / "xet" / self._name
