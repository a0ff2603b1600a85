"""One run inside the daemon: the thread that turns its engine, and what the main thread may ask about it."""

import ctypes
import dataclasses
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

from ckptsync import multinode
from ckptsync.config import Settings, tuning
from ckptsync.daemon.file_events import FileEvents
from ckptsync.daemon.pace import Pace
from ckptsync.engine.engine import SCAN_SHARE, Engine
from ckptsync.engine.run_state import RunState
from ckptsync.engine.situation import Phase
from ckptsync.errors import Error, Unreachable, UsageError, explained
from ckptsync.model.destination import Destination
from ckptsync.model.ledger import Segment
from ckptsync.report.status import RunStatus
from ckptsync.results import Progress
from ckptsync.run import Run, rules
from ckptsync.run.events import Event, Judged, Sent
from ckptsync.source.ready.readiness import Training
from ckptsync.store.movers import Movers

_STUCK_AFTER = 1800
_STARTS_SHOWN = 10
_POLL_IN_GRACE = 0.2
_POLL_FOR_THE_SOURCE = 1
"""No event comes when a source that is missing is made."""
# glibc keeps what a scan has freed, unless it is asked.
_give_back_memory = getattr(ctypes.CDLL(None), "malloc_trim", lambda _: None)


class TrainingJob(NamedTuple):
    """What a worker knows about the trainer."""

    mode: Literal["watch", "wrapper"]
    starts: Sequence[Segment]
    acts_on_bad: bool


class Worker:
    """Its thread scans and pins but makes no request, so a slow or absent store never lets a rotation win.

    The public methods are for other threads. They read only values that are replaced, and never changed in place.
    """

    def __init__(
        self,
        settings: Settings,
        job: TrainingJob,
        movers: Movers,
        file_events: FileEvents,
        progress: Progress | None,
        listener: Callable[[Destination, Event], None],
    ) -> None:
        self.settings, self._file_events, self._listener = settings, file_events, listener
        self._source_exists = True
        self._run = Run(settings, sets_rules=True, listener=self._on_event, movers=movers)
        self._publisher = multinode.publisher_for(self._run, job.starts)
        self._engine = Engine(self._publisher, Phase.WATCHING, progress, acts_on_bad=job.acts_on_bad)
        self._mode, self.pace = job.mode, Pace(settings.stalled, has_trainer=bool(job.starts))
        self._closing: tuple[float, float] = 0, math.inf
        self._status = self._engine.state.status(settings, self._mode)
        self._errors: list[Error] = []
        self.has_tried = False
        """A job has ended, so the lack of an error means something."""
        self._ending: tuple[Phase, Training] | None = None
        self._stopped = threading.Event()
        self._turning_since: float | None = None
        self.counts: Counter[str] = Counter()
        """The bytes that were sent, and the verdicts by status."""
        self._counting = threading.Lock()
        self._thread = threading.Thread(target=self._serve, daemon=True)

    def start(self) -> None:
        missing = None if os.path.lexists(self.settings.source or "") else "it does not exist yet"
        self._run.log.info("watching", source=str(self.settings.source), note=missing)
        self._thread.start()

    @property
    def error(self) -> Error | None:
        return next(iter(self._errors), None)

    @property
    def is_misconfigured(self) -> bool:
        """Whether the run cannot start at all, as when its rules need a metric that it lacks."""
        run_state = self._engine.state
        return not run_state.has_read and any(isinstance(error, UsageError) for error in run_state.errors)

    def raise_what_is_wrong(self) -> None:
        run_state = self._engine.state
        with rules.spelling_first(run_state.saves, self.settings.metric):
            raise next(error for error in run_state.errors if isinstance(error, UsageError))

    @property
    def state(self) -> RunState:
        return self._engine.state

    def take_note_of(self, starts: Sequence[Segment]) -> None:
        self._publisher.starts = starts

    @property
    def retries(self) -> int:
        return self._run.backend.retries.count

    def share_the_hub_with(self, runs: int) -> None:
        """The Hub limits an account's requests, so each of many idle runs looks less often."""
        self._engine.refresh_every = tuning.seconds("refresh") * max(1, runs / 10)

    def is_alive(self) -> bool:
        stuck = (since := self._turning_since) is not None and time.monotonic() - since > _STUCK_AFTER
        return (self._thread.is_alive() or self._ending is not None) and not stuck

    def is_finished(self) -> bool:
        return not self._thread.is_alive()

    def status(self) -> RunStatus:
        transfer, error = self._engine.board.current, self.error
        return dataclasses.replace(
            self._status,
            transfer=dataclasses.asdict(transfer) if transfer else None,
            error=str(error) if error else None,
            stalled=None if self._ending else self.pace.why_it_has_stalled(),
            starts=[start.as_json() for start in self._publisher.starts[-_STARTS_SHOWN:]],
        )

    def save(self, status: RunStatus) -> None:
        status.save(self._engine.state_folder)

    def finish(self, phase: Phase, training: Training) -> None:
        """Asks it to send what is left, and then to end."""
        self._ending = phase, training
        self._engine.wake()

    def not_sent(self) -> list[str]:
        return self._engine.state.not_sent()

    def has_nothing_left(self) -> bool:
        """Whether its source is empty or gone, and so is its spool."""
        run_state = self._engine.state
        return run_state.is_idle and not (run_state.situation.snapshot.found or run_state.situation.local)

    def forget(self) -> None:
        """Takes it out of `status`, once it is closed."""
        RunStatus.delete(self._engine.state_folder)

    def shortfall(self) -> Error | None:
        """Why the newest checkpoint is not safe, once the worker has finished or run out of time."""
        shortfall = self._engine.state.shortfall(self.settings.dest)
        return (self.error or shortfall) if isinstance(shortfall, Unreachable) else shortfall

    def stop(self, patience: float = 0, dropping_since: float = math.inf) -> None:
        """Asks it to end now. The arguments are those of `Engine.close`."""
        self._closing = patience, dropping_since
        self._stopped.set()
        self._engine.wake()

    def close(self, seconds: float) -> None:
        """Waits so long for it to end, and records that it has."""
        if self._thread.is_alive():
            self._thread.join(seconds)
        self.save(dataclasses.replace(self.status(), process="stopped", transfer=None, stalled=None))

    def _serve(self) -> None:
        assert self.settings.source
        engine = self._engine
        self._file_events.listen(self.settings.source, engine.nudge)
        try:
            engine.read_ledger(2)
            while not self._stopped.is_set():
                ending, cpu = self._ending, time.thread_time()
                if self._turn(ending) and ending:
                    return
                cost = time.thread_time() - cpu
                poll = max(self.settings.poll, cost / SCAN_SHARE)
                poll = poll if self._source_exists else min(poll, _POLL_FOR_THE_SOURCE)
                is_grace = ending is not None and ending[0] is Phase.GRACE
                engine.sleep(_POLL_IN_GRACE if is_grace else poll, at_least=min(max(0.02, cost), 1))
        finally:
            self._file_events.leave(engine.nudge)
            engine.close(*self._closing)

    def _turn(self, ending: tuple[Phase, Training] | None) -> bool:
        """Returns whether nothing is left to do. Whatever goes wrong, the daemon says so once and stays up."""
        self._turning_since = time.monotonic()
        try:
            if ending:
                self._engine.finish(*ending)
            self._source_exists = self._file_events.renew(self._publisher.notes.add)
            run_state = self._engine.turn()
            self.pace.observe(run_state)
            self._status = run_state.status(self.settings, self._mode, self._status)
        except Exception as error:
            self._report([error, *self._engine.state.errors])
            return True
        finally:
            self._turning_since = None
            _give_back_memory(0)
        self._report(list(run_state.errors))
        self.has_tried = run_state.has_tried
        return run_state.is_idle and (run_state.uploads_fail or not run_state.quiet_until)

    def _report(self, caught: list[Exception]) -> None:
        """Logs each failure when it begins, and the recovery when the last has ended."""
        errors, known = [explained(error) for error in caught], {str(error) for error in self._errors}
        for cause, original in dict(zip(map(str, errors), caught, strict=True)).items():
            if cause not in known:
                is_expected = isinstance(original, Error | OSError)
                self._run.log.error("failing", cause=cause, exc_info=None if is_expected else original)
        if self._errors and not errors:
            self._run.log.info("recovered")
        self._errors = errors

    def _on_event(self, event: Event) -> None:
        """Runs on the thread of the job that caused it."""
        with self._counting:
            if isinstance(event, Sent):
                self.counts["bytes"] += event.bytes
            elif isinstance(event, Judged):
                self.counts[event.entry.status] += 1
        if isinstance(event, Judged) and self._publisher.sees_all_files:
            try:
                rules.check_metric(self._run.ledger.checkpoints.values(), self._run.rules.metric)
            except UsageError as error:
                self._publisher.notes.add(str(error))
        self._listener(self.settings.dest, event)
        self._engine.wake()
