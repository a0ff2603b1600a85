"""Which logs in a source speak of which checkpoint."""

import contextlib
import heapq
import os
import re
from collections.abc import Collection
from functools import cached_property
from pathlib import Path

from ckptsync.source.discover import names
from ckptsync.source.metrics import Logs
from ckptsync.source.scanner import Snapshot

_SETTING = re.compile(r"(?<![a-z])(?!step|epoch|iter|checkpoint|ckpt)[a-z]+[-_=]?\d+(?:\.\d+)?(?:e-?\d+)?")
_MOST_UNASKED = 30
_SLACK = 2
"""Seconds by which a log's last write may come before the save that it speaks of."""


class LogOwners:
    """Where runs are nested, a log belongs to the nearest. `others` has the names of checkpoints that have gone."""

    def __init__(self, snapshot: Snapshot, others: Collection[str] = ()) -> None:
        self._snapshot = snapshot
        self._founds = {found.name: found for found in snapshot.found.values()}
        self._everyone = {*others, *self._founds}

    def logs_of(self, name: str, saved_at: float) -> Logs:
        """Of several starts of a job, the one that made a save is the first whose log went on until then."""

        def likelihood(log: Path) -> tuple[bool, float]:
            written_at = self._unasked[log][0]
            return written_at >= saved_at - _SLACK, -abs(written_at - saved_at)

        found = self._founds.get(name)
        own = [found.path(file) for file in found.files if names.may_have_metrics(file)][:3] if found else []
        unasked = sorted((log for log, (_, owners) in self._unasked.items() if name in owners), key=likelihood)
        return Logs(tuple(log for log, owners in self._attached.items() if name in owners), (*unasked, *own))

    @cached_property
    def _attached(self) -> dict[Path, set[str]]:
        return {log: self._nearest(log) for log in self._snapshot.attached}

    @cached_property
    def _unasked(self) -> dict[Path, tuple[float, set[str]]]:
        """The latest of the other logs, each with its time. One that may be of either of two runs is of neither."""
        snapshot, times = self._snapshot, {}
        numbered = {str(found.base) for found in self._founds.values() if found.number and not found.loose}
        for log in map(Path, snapshot.logs):
            is_aside = any(map(names.is_side_folder, log.relative_to(snapshot.root).parts[:-1]))
            if not (is_aside or log in snapshot.attached or numbered.intersection(map(str, log.parents))):
                with contextlib.suppress(OSError):
                    times[log] = log.stat().st_mtime
        owners = {log: self._nearest(log) for log in heapq.nlargest(_MOST_UNASKED, times, key=times.__getitem__)}
        return {log: (times[log], near) for log, near in owners.items() if self._are_one_run(near)}

    def _are_one_run(self, checkpoints: Collection[str]) -> bool:
        founds = (self._founds[name] for name in checkpoints if name in self._founds)
        return len({found.family for found in founds if found.number}) < 2

    def _nearest(self, log: Path) -> set[str]:
        """The checkpoints that share the most folders with a log, and then the most settings, such as `seed2`."""
        settings, root = set(_SETTING.findall(log.stem)), self._snapshot.root
        shared = {
            name: (len(os.path.commonpath([log.parent, f"{root}/{name}"])), len(settings & {*_SETTING.findall(name)}))
            for name in self._everyone
        }
        most = max(shared.values(), default=None)
        return {name for name, count in shared.items() if count == most}
