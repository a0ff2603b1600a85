"""Which logs in a source speak of which checkpoint."""

import contextlib
import functools
import heapq
import os
import re
from collections.abc import Collection, Iterator
from functools import cached_property
from pathlib import Path

from ckptsync.source.discover import names
from ckptsync.source.metrics import Logs, problem_in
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
        self._everyone = frozenset({*others, *self._founds})
        self._nearest = functools.partial(_nearest, root=snapshot.root, checkpoints=self._everyone)

    def logs_of(self, name: str, saved_at: float) -> Logs:
        """Of several starts of a job, the one that made a save is the first whose log went on until then."""

        def likelihood(log: Path) -> tuple[bool, float]:
            written_at = self._unasked[log][0]
            return written_at >= saved_at - _SLACK, -abs(written_at - saved_at)

        found = self._founds.get(name)
        own = (
            [found.path(file) for file in found.files if names.may_have_metrics(file) and not file.endswith(".json")][
                :3
            ]
            if found
            else []
        )
        unasked = sorted((log for log, (_, owners) in self._unasked.items() if name in owners), key=likelihood)
        return Logs(tuple(log for log, owners in self._attached.items() if name in owners), (*unasked, *own))

    def problems(self) -> Iterator[str]:
        """What is wrong with its logs, for when a metric is missing. Console output may rightly have no rows."""
        yield from self._snapshot.log_problems.values()
        for log in self._unasked:
            if log.suffix.lower() in (".csv", ".tsv", ".jsonl") and (why := problem_in(log, 1 << 20)):
                yield f"{log.relative_to(self._snapshot.root)} {why}"

    @cached_property
    def _attached(self) -> dict[Path, frozenset[str]]:
        return {log: self._nearest(log) for log in self._snapshot.attached}

    @cached_property
    def _unasked(self) -> dict[Path, tuple[float, frozenset[str]]]:
        """The latest of the other logs, each with its time. One that may be of either of two runs is of neither."""
        snapshot, times = self._snapshot, {}
        for log in map(Path, snapshot.logs):
            is_aside = any(map(names.is_side_folder, log.relative_to(snapshot.root).parts[:-1]))
            if not (is_aside or log in snapshot.attached or self._is_in_a_save(log)):
                with contextlib.suppress(OSError):
                    times[log] = log.stat().st_mtime
        owners = {log: self._nearest(log) for log in heapq.nlargest(_MOST_UNASKED, times, key=times.__getitem__)}
        of_one_run = set(filter(self._are_one_run, set(owners.values())))
        return {log: (times[log], near) for log, near in owners.items() if near in of_one_run}

    def _are_one_run(self, checkpoints: Collection[str]) -> bool:
        founds = (self._founds[name] for name in checkpoints if name in self._founds)
        return len({found.family for found in founds if found.number}) < 2

    def _is_in_a_save(self, log: Path) -> bool:
        above = (self._founds.get(str(folder)) for folder in log.relative_to(self._snapshot.root).parents)
        return any(found and found.number for found in above)


@functools.lru_cache(maxsize=2 * _MOST_UNASKED)
def _nearest(log: Path, root: Path, checkpoints: frozenset[str]) -> frozenset[str]:
    """The checkpoints that share the most folders with a log, and then the most settings, such as `seed2`."""
    settings = set(_SETTING.findall(log.stem))
    shared = {
        name: (len(os.path.commonpath([log.parent, f"{root}/{name}"])), len(settings & {*_SETTING.findall(name)}))
        for name in checkpoints
    }
    most = max(shared.values(), default=None)
    return frozenset(name for name, count in shared.items() if count == most)
