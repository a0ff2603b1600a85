"""The daemon's main loop: signals, reloads, reports and alerts."""

import contextlib
import dataclasses
import importlib.util
import math
import shutil
import signal
import sys
import time
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Literal, Self

from ckptsync.config import Config, Settings
from ckptsync.daemon.file_events import FileEvents
from ckptsync.daemon.signals import STOPS, Signals
from ckptsync.daemon.systemd import Notifier
from ckptsync.daemon.webhook import Webhook
from ckptsync.daemon.worker import TrainingJob, Worker
from ckptsync.daemon.workers import Workers
from ckptsync.engine.situation import Phase, Situation
from ckptsync.errors import BadCheckpoint, Error
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Segment
from ckptsync.report import status
from ckptsync.results import Progress, Resumed
from ckptsync.run import provenance
from ckptsync.run.events import Event
from ckptsync.source.ready.readiness import Training
from ckptsync.source.scanner import first_scan
from ckptsync.store import hub, movers
from ckptsync.store.movers import LEAST_MEMORY, Movers
from ckptsync.util import text
from ckptsync.util.log import log

_WRITE_PATIENCE = 10
_FIRST_LOOK = 5
"""The seconds for which a trainer's start waits to learn what DEST holds."""


class Daemon:
    """Runs on the main thread, and gives each run a worker. The runs share the transfers' memory and the webhook.

    It is a context manager. `serve` drives it if it has no trainer, and otherwise a `Supervisor` does.
    """

    def __init__(
        self,
        load: Callable[[], Config],
        command: Sequence[str] = (),
        progress: Progress | None = None,
        mode: Literal["watch", "wrapper"] | None = None,
    ) -> None:
        self._load, self._command, self._progress = load, command, progress
        self._mode: Literal["watch", "wrapper"] = mode or ("wrapper" if command else "watch")
        self.config = load()
        self.notifier, self.movers = Notifier(), Movers(LEAST_MEMORY)
        self.starts: Sequence[Segment] = ()
        self.was_asked_to_stop = False
        self._workers, self._webhook = Workers(self._new_worker), Webhook()
        self._has_workers = False
        self._metrics: tuple[object, Callable[[], None]] = None, lambda: None
        self._signals = Signals(has_trainer=bool(command))
        self._saved: dict[str, tuple[status.RunStatus, float]] = {}
        self._listeners: list[Callable[[Event], None]] = []
        self._grace_ends_at = math.inf
        self._may_not_have_resumed: list[Worker] = []
        self.provenance = provenance.of_trainer(command) if command else None
        self._trainers_python = _python_for_checks(command, self.provenance) if self.provenance else None

    def __enter__(self) -> Self:
        self._configure(self.config)
        if self.is_offline:
            log.warning(
                "nothing is sent", cause="HF_HUB_OFFLINE is set; run `ckptsync watch` where the Hub can be reached"
            )
        # A token that cannot be had is for the workers to report, since they try again.
        with contextlib.suppress(Error):
            if (
                any(run.dest.is_on_the_hub for run in self.config.runs)
                and not self.is_offline
                and (why := hub.why_it_will_expire())
            ):
                log.warning("the token will not last", cause=why)
        return self

    def __exit__(self, *_: object) -> None:
        self._workers.close()
        self._webhook.flush(3)

    def serve(self) -> int:
        """Goes on until a signal asks for the end, and returns the exit code."""
        self.start_the_workers()
        self.notifier.send("READY=1")
        while not self.was_asked_to_stop:
            self.wait(1)
            if self._workers.all and all(worker.is_misconfigured for worker in self._workers.all):
                self._workers.all[0].raise_what_is_wrong()
        self.finish(Training.STOPPING)
        return self.exit_code(None)

    def wait(self, seconds: float) -> int | None:
        """Reports, and returns a signal if one comes in that time. SIGHUP is dealt with here."""
        number = self._tick(seconds)
        _surviving(self._workers.follow_sweeps, "could not look for new runs")
        if number == signal.SIGHUP:
            self._reload()
            return None
        return number

    def listen(self, listener: Callable[[Event], None]) -> None:
        """It gets every run's events, on the thread that caused each."""
        self._listeners.append(listener)

    def alert(self, event: str, message: str) -> None:
        """Logs and posts what has happened to the trainer."""
        dest = str(self.config.runs[0].dest)
        (log.warning if event == "rolled back" else log.error)(event, run=dest, reason=message)
        self._webhook.post(dest, event, message)

    def start_the_workers(self) -> None:
        if not (self._has_workers or self.is_offline):
            self._has_workers = True
            self._workers.configure([self.for_a_worker(run) for run in self.config.runs])

    def wait_for_the_ledgers(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while not all(w.state.has_read or w.error for w in self._workers.all) and time.monotonic() < deadline:
            self.wait(0.02)
        self.wait(0)

    def close_the_workers(self, dropping_since: Entry | None) -> Situation | None:
        """Returns what the first one last saw. That bad save and the later ones are not sent, if they have not been."""
        self._tick(0)
        workers, self._has_workers = self._workers.all, False
        self._workers.close(_WRITE_PATIENCE, dropping_since.saved_at if dropping_since else math.inf)
        return workers[0].state.situation if workers else None

    def begin_a_start(self, resumed: Resumed | None) -> None:
        assert self.provenance
        origin = {"resumed_from": resumed.name, "resumed_step": resumed.step} if resumed else {}
        self.starts = (*self.starts, self.provenance.replace(began_at=time.time(), **origin))
        self.start_the_workers()

    def end_the_start(self, ending: str, exit_code: int | None, reason: str) -> None:
        last = self.starts[-1].replace(ended_at=time.time(), ending=ending, exit_code=exit_code, reason=reason)
        self.starts = (*self.starts[:-1], last)
        for worker in self._workers.all:
            worker.take_note_of(self.starts)

    def why_it_has_stalled(self) -> str | None:
        return next(filter(None, (worker.pace.why_it_has_stalled() for worker in self._workers.all)), None)

    def warn_if_nothing_was_resumed(self) -> None:
        """Waits a little for each run whose source is empty to learn whether its destination is too."""
        deadline = time.monotonic() + _FIRST_LOOK
        self._may_not_have_resumed = [w for w in self._workers.all if not _has_saves(w.settings)]
        while self._may_not_have_resumed and time.monotonic() < deadline:
            self._look_for_runs_not_resumed()
            time.sleep(0.02)
        self._webhook.flush(2)

    def finish(self, training: Training, trainer_exit: int | None = None, until: Callable[[], bool] = bool) -> None:
        """Lets the workers send what is left. A signal starts the grace time, and a second one ends it."""
        self.start_the_workers()
        _surviving(self._workers.follow_sweeps_now, "could not look for new runs")
        if not all(worker.is_finished() for worker in self._workers.all) or not self._workers.all:
            grace = self.config.service.grace if self.was_asked_to_stop else None
            log.info("finishing", grace=grace, trainer_exit=trainer_exit)
        if self.was_asked_to_stop and self._grace_ends_at == math.inf:
            self._begin_grace(training)
        for worker in () if self.was_asked_to_stop else self._workers.all:
            worker.finish(Phase.FINISHING, training)
        while not (all(worker.is_finished() for worker in self._workers.all) or until()):
            if time.monotonic() > self._grace_ends_at:
                break
            if self._tick(0.1) in STOPS:
                self._grace_ends_at = self._begin_grace(training) if self._grace_ends_at == math.inf else 0
        self._tick(0)

    def exit_code(self, trainer_code: int | None) -> int:
        code = trainer_code or 0
        for worker in self._workers.all:
            for name in worker.not_sent():
                log.error("not sent", run=str(worker.settings.dest), checkpoint=name)
            if error := worker.shortfall():
                log.error("the newest checkpoint is not safe", run=str(worker.settings.dest), cause=str(error))
                # A trainer that crashed in the middle of a save has the more telling code.
                if trainer_code is not None and not (trainer_code and isinstance(error, BadCheckpoint)):
                    code = error.exit_code
        return code

    def for_a_worker(self, run: Settings) -> Settings:
        # A new rate is no reason to start a run's worker anew.
        return run.model_copy(update={"max_rate": None, "check_python": run.check_python or self._trainers_python})

    @property
    def is_offline(self) -> bool:
        """On a machine that is offline on purpose, a job must not fail for want of the Hub."""
        return bool(self._command) and all(hub.is_offline(run.dest) for run in self.config.runs)

    def _begin_grace(self, training: Training) -> float:
        """Returns when it ends."""
        self.notifier.send("STOPPING=1")
        movers.processes.use_normal_priority()
        for worker in self._workers.all:
            worker.finish(Phase.GRACE, training)
        self._grace_ends_at = time.monotonic() + self.config.service.grace
        return self._grace_ends_at

    def _look_for_runs_not_resumed(self) -> None:
        for worker in [w for w in self._may_not_have_resumed if w.state.has_read or w.error]:
            self._may_not_have_resumed.remove(worker)
            ledger, dest = worker.state.situation.ledger, str(worker.settings.dest)
            if (newest := ledger.newest_good()) and newest.found_at < self.starts[0].began_at:
                words = f"the source is empty and {newest.name} is stored; to go on from that, stop and give --resume"
                log.warning("not resumed", run=dest, reason=words)
                self._webhook.post(dest, "not resumed", words)

    def _on_event(self, dest: Destination, event: Event) -> None:
        self._webhook.on_event(dest, event)
        for listener in self._listeners:
            listener(event)

    def _tick(self, seconds: float) -> int | None:
        """Reports, then waits for a signal."""
        _surviving(self._report, "could not report")
        number = self._signals.next(min(seconds, self.notifier.interval or seconds))
        self.was_asked_to_stop = self.was_asked_to_stop or number in STOPS
        return number

    def _report(self) -> None:
        self._look_for_runs_not_resumed()
        statuses = [worker.status() for worker in self._workers.all]
        for worker, now in zip(self._workers.all, statuses, strict=True):
            worker.share_the_hub_with(len(statuses))
            self._webhook.observe(worker, now)
            before, saved_at = self._saved.get(now.dest, (None, 0))
            if now.stalled and not (before and before.stalled):
                log.warning("stalled", run=now.dest, reason=now.stalled)
            if now != before or time.monotonic() - saved_at > status.HEARTBEAT:
                worker.save(now)
                self._saved[now.dest] = dataclasses.replace(now), time.monotonic()
        self.notifier.status(text.printable("; ".join(map(_summary, statuses[:20]))))
        if all(worker.is_alive() for worker in self._workers.all):
            self.notifier.feed_watchdog()

    def _reload(self) -> None:
        self.notifier.send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._configure(self._load())
            log.info("reloaded")
        except Error as error:
            log.error("kept the old config", cause=str(error))
        self.notifier.send("READY=1")

    def _configure(self, config: Config) -> None:
        """Whatever can fail comes before any change. A run whose settings are the same is not disturbed."""
        Workers.check(config.runs)
        address, stop_the_old = self._metrics
        if config.service.prometheus != address:
            self._metrics = config.service.prometheus, self._serve_metrics(config)
            stop_the_old()
        self.config, self._webhook.url = config, config.service.webhook
        given = [run.transfer_memory for run in config.runs if "transfer_memory" in run.model_fields_set]
        rate = min((run.max_rate for run in config.runs if run.max_rate), default=None)
        self.movers.set_limits(max(given or [config.runs[0].memory_cap]), rate)
        if self._has_workers:
            self._workers.configure([self.for_a_worker(run) for run in config.runs])
        self._saved = {}

    def _new_worker(self, settings: Settings, file_events: FileEvents) -> Worker:
        job = TrainingJob(self._mode, self.starts, acts_on_bad=self.config.service.if_bad != "continue")
        return Worker(settings, job, self.movers, file_events, self._progress, self._on_event)

    def _serve_metrics(self, config: Config) -> Callable[[], None]:
        if not config.service.prometheus:
            return lambda: None
        from ckptsync.daemon import prometheus

        return prometheus.serve(*config.service.prometheus, lambda: self._workers.all)


def _has_saves(settings: Settings) -> bool:
    with contextlib.suppress(Error, OSError):
        return bool(first_scan(settings).found)
    return True


def _python_for_checks(command: Sequence[str], segment: Segment) -> str | None:
    """The trainer's has the model's packages. It is passed over if it is too old, or if only ours has torch."""
    facts, python = segment.provenance, shutil.which(provenance.interpreter(command[0]) or "")
    is_recent = [int(part) for part in facts.get("python", "0.0").split(".")[:2]] >= [3, 10]
    if not (python and is_recent) or Path(python).absolute().parent == Path(sys.executable).parent:
        return None
    return str(Path(python).absolute()) if "torch" in facts or not importlib.util.find_spec("torch") else None


def _surviving(work: Callable[[], None], event: str) -> None:
    """The trainer's exit code and its last checkpoint depend on the main loop."""
    try:
        work()
    except Exception:
        log.exception(event)


def _summary(run: status.RunStatus) -> str:
    good = f"{run.newest_good['name']} {run.newest_good['status']}" if run.newest_good else "no good checkpoint yet"
    waiting = f"{len(run.waiting)} waiting" if run.waiting else None
    return ", ".join(filter(None, [f"{run.dest}: {good}", waiting, None if run.trouble == good else run.trouble]))
