"""A daemon's workers: one for each run of its config, and one for each folder that a sweep matches."""

import math
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from pathlib import Path

from ckptsync.config import Settings, sweeps
from ckptsync.daemon.file_events import FileEvents
from ckptsync.daemon.worker import Worker
from ckptsync.engine.engine import spool_home
from ckptsync.util.log import log
from ckptsync.util.threads import in_background

_LONGEST_BETWEEN_LOOKS = 5


class Workers:
    """Starts and ends the workers. It belongs to the main thread, but any thread may read `all`."""

    def __init__(self, new_worker: Callable[[Settings, FileEvents], Worker]) -> None:
        self.all: Sequence[Worker] = ()
        self._new_worker = new_worker
        self._configured: Sequence[Settings] = ()
        self._file_events: dict[Path, FileEvents] = {}
        self._look: Future[list[Settings]] | None = None
        self._looked_at = 0.0

    @property
    def sweeps(self) -> list[Settings]:
        return [settings for settings in self._configured if settings.dest.is_sweep]

    @staticmethod
    def check(configured: Sequence[Settings]) -> None:
        """Raises for settings that no worker could start with."""
        for settings in configured:
            spool_home(settings.model_copy(update={"source": sweeps.root(settings)}) if settings.source else settings)

    def configure(self, configured: Sequence[Settings]) -> None:
        """A run whose settings are the same is not disturbed."""
        self._configured, self._look, runs = configured, None, sweeps.expanded(configured)
        for sweep in self.sweeps:
            log.info("watching for runs", source=str(sweep.source), run=str(sweep.dest))
        self._end([worker for worker in self.all if worker.settings not in runs])
        self._start_missing(runs)

    def follow_sweeps(self) -> None:
        """Takes in the folders that have come and gone. They are listed on another thread, since a disk can hang."""
        pause = min([_LONGEST_BETWEEN_LOOKS, *(sweep.poll for sweep in self.sweeps)])
        if self._look and self._look.done():
            look, self._look = self._look, None
            self._follow(look.result())
        if self.sweeps and not self._look and time.monotonic() - self._looked_at >= pause:
            configured, self._looked_at = self._configured, time.monotonic()
            self._look = in_background(lambda: sweeps.expanded(configured))

    def follow_sweeps_now(self) -> None:
        self._follow(sweeps.expanded(self._configured))

    def close(self, patience: float = 0, dropping_since: float = math.inf) -> None:
        """The arguments are those of `Engine.close`."""
        self._configured, self._look = (), None
        self._end(self.all, patience, dropping_since)

    def _follow(self, runs: Sequence[Settings]) -> None:
        # A folder that was deleted may have left checkpoints in the spool.
        present = {settings.dest for settings in runs}
        gone = [worker for worker in self.all if worker.settings.dest not in present and worker.has_nothing_left()]
        self._end(gone)
        for worker in gone:
            worker.forget()
        self._start_missing(runs)

    def _start_missing(self, runs: Sequence[Settings]) -> None:
        served = {worker.settings.dest for worker in self.all}
        missing = [settings for settings in runs if settings.dest not in served]
        for settings in missing:
            worker = self._new_worker(settings, self._file_events_for(settings))
            self.all = (*self.all, worker)
            worker.start()

    def _file_events_for(self, settings: Settings) -> FileEvents:
        assert settings.source
        roots = (root for root in map(sweeps.root, self.sweeps) if settings.source.is_relative_to(root))
        # Events come only from the folders that really lie below a root.
        root = settings.source if settings.source.is_symlink() else next(roots, settings.source)
        return self._file_events.setdefault(root, FileEvents(root))

    def _end(self, workers: Sequence[Worker], patience: float = 0, dropping_since: float = math.inf) -> None:
        """All are told first, so that the waits for their threads do not add up."""
        for worker in workers:
            worker.stop(patience, dropping_since)
        deadline = time.monotonic() + 3 + patience
        for worker in workers:
            worker.close(max(0, deadline - time.monotonic()))
        self.all = [worker for worker in self.all if worker not in workers]
