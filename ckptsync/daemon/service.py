"""The daemon's main loop: signals, reloads, reports, and the trainer if it was given one."""

import contextlib
import dataclasses
import math
import os
import queue
import signal
import subprocess
import time
from collections.abc import Callable, Sequence

from ckptsync.config import Config, Settings
from ckptsync.daemon.crew import Crew
from ckptsync.daemon.file_events import FileEvents
from ckptsync.daemon.systemd import Notifier
from ckptsync.daemon.webhook import Webhook
from ckptsync.daemon.worker import Worker
from ckptsync.engine.situation import Phase
from ckptsync.errors import BadCheckpoint, Error, UsageError
from ckptsync.hub import movers
from ckptsync.hub.movers import LEAST_MEMORY, Movers
from ckptsync.report import status
from ckptsync.results import Progress
from ckptsync.run import provenance
from ckptsync.source.readiness import Training
from ckptsync.util import text
from ckptsync.util.log import log

_STOPS = (signal.SIGTERM, signal.SIGINT)
_FOR_THE_TRAINER = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGQUIT)


class Daemon:
    """Runs on the main thread, and gives each run a worker. The runs share the transfers' memory and the webhook."""

    def __init__(self, load: Callable[[], Config], command: Sequence[str], progress: Progress | None) -> None:
        self._load, self._command, self._progress = load, command, progress
        self._config: Config | None = None
        self._crew = Crew(self._new_worker)
        self._notifier, self._webhook = Notifier(), Webhook()
        self._movers = Movers(LEAST_MEMORY)
        self._stop_metrics: Callable[[], None] = lambda: None
        self._signals: queue.SimpleQueue[int] = queue.SimpleQueue()
        self._saved: dict[str, tuple[status.RunStatus, float]] = {}
        self._segment = provenance.of_trainer(command) if command else None

    def run(self) -> int:
        """Returns the exit code."""
        for number in (*_STOPS, signal.SIGHUP, *(_FOR_THE_TRAINER if self._command else ())):
            # Under nohup, a closed terminal must not reach the trainer through us.
            if not (self._command and signal.getsignal(number) == signal.SIG_IGN):
                signal.signal(number, lambda number, _: self._signals.put(number))
        try:
            self._configure(self._load())
            trainer = self._start_trainer()
            self._notifier.send("READY=1")
            asked_to_stop = self._serve(trainer)
            self._notifier.send("STOPPING=1")
            code = None if not trainer else trainer.returncode if trainer.returncode >= 0 else 128 - trainer.returncode
            self._finish(code, hurried=asked_to_stop)
            return self._exit_code(code)
        finally:
            self._crew.close()
            self._webhook.flush(3)

    def _serve(self, trainer: subprocess.Popen[bytes] | None) -> bool:
        """Returns whether a signal asked for the end."""
        asked = False
        while not trainer or trainer.poll() is None:
            number = self._tick(0.25 if trainer else 1)
            asked = asked or number in _STOPS
            _surviving(self._crew.follow_sweeps, "could not look for new runs")
            if number == signal.SIGHUP:
                self._reload()
            elif number and not trainer:
                break
            # A terminal sends Ctrl-C to the trainer itself, and a second one would make it skip its last save.
            elif number and trainer and not (number == signal.SIGINT and _in_foreground()):
                trainer.send_signal(number)
            if not trainer and self._crew.workers and all(worker.is_misconfigured for worker in self._crew.workers):
                self._crew.workers[0].raise_what_is_wrong()
        return asked

    def _finish(self, trainer_code: int | None, *, hurried: bool) -> None:
        """Lets the workers send what is left. A signal starts the grace time, and a second one ends it."""
        assert self._config
        grace = self._config.service.grace
        _surviving(self._crew.follow_sweeps_now, "could not look for new runs")
        log.info("finishing", grace=grace if hurried else None, trainer_exit=trainer_code)
        training = Training.STOPPING
        if trainer_code is not None:
            training = Training.FAILED if trainer_code or hurried else Training.SUCCEEDED
        deadline = self._begin_grace(grace, training) if hurried else math.inf
        for worker in () if hurried else self._crew.workers:
            worker.finish(Phase.FINISHING, training)
        while not all(worker.is_finished() for worker in self._crew.workers) and time.monotonic() < deadline:
            if self._tick(0.1) in _STOPS:
                deadline = self._begin_grace(grace, training) if deadline == math.inf else 0
        self._tick(0)

    def _begin_grace(self, grace: float, training: Training) -> float:
        """Returns when it ends."""
        movers.processes.use_normal_priority()
        for worker in self._crew.workers:
            worker.finish(Phase.GRACE, training)
        return time.monotonic() + grace

    def _exit_code(self, trainer_code: int | None) -> int:
        code = trainer_code or 0
        for worker in self._crew.workers:
            for name in worker.not_sent():
                log.error("not sent", run=str(worker.settings.dest), checkpoint=name)
            if error := worker.shortfall():
                log.error("the newest checkpoint is not safe", run=str(worker.settings.dest), cause=str(error))
                # A trainer that crashed in the middle of a save has the more telling code.
                if trainer_code is not None and not (trainer_code and isinstance(error, BadCheckpoint)):
                    code = error.exit_code
        return code

    def _tick(self, seconds: float) -> int | None:
        """Reports, then waits for a signal."""
        _surviving(self._report, "could not report")
        with contextlib.suppress(queue.Empty):
            return self._signals.get(timeout=min(seconds, self._notifier.interval or seconds))
        return None

    def _report(self) -> None:
        statuses = [worker.status() for worker in self._crew.workers]
        for worker, now in zip(self._crew.workers, statuses, strict=True):
            self._webhook.observe(worker, now)
            before, saved_at = self._saved.get(now.dest, (None, 0))
            if now != before or time.monotonic() - saved_at > status.HEARTBEAT:
                worker.save(now)
                self._saved[now.dest] = dataclasses.replace(now), time.monotonic()
        self._notifier.status(text.printable("; ".join(map(_summary, statuses[:20]))))
        if all(worker.is_alive() for worker in self._crew.workers):
            self._notifier.feed_watchdog()

    def _reload(self) -> None:
        self._notifier.send(f"RELOADING=1\nMONOTONIC_USEC={time.monotonic_ns() // 1000}")
        try:
            self._configure(self._load())
            log.info("reloaded")
        except Error as error:
            log.error("kept the old config", cause=str(error))
        self._notifier.send("READY=1")

    def _configure(self, config: Config) -> None:
        """Whatever can fail comes before any change. A run whose settings are the same is not disturbed."""
        Crew.check(config.runs)
        if config.service.prometheus != (self._config and self._config.service.prometheus):
            stop_old, self._stop_metrics = self._stop_metrics, self._serve_metrics(config)
            stop_old()
        self._config, self._webhook.url = config, config.service.webhook
        given = [run.transfer_memory for run in config.runs if "transfer_memory" in run.model_fields_set]
        rate = min((run.max_rate for run in config.runs if run.max_rate), default=None)
        self._movers.set_limits(max(given or [config.runs[0].memory_cap]), rate)
        # A new rate is no reason to start a run's worker anew.
        self._crew.configure([run.model_copy(update={"max_rate": None}) for run in config.runs])
        self._saved = {}

    def _new_worker(self, settings: Settings, file_events: FileEvents) -> Worker:
        return Worker(settings, self._segment, self._movers, file_events, self._progress, self._webhook.on_event)

    def _serve_metrics(self, config: Config) -> Callable[[], None]:
        if not config.service.prometheus:
            return lambda: None
        from ckptsync.daemon import prometheus

        return prometheus.serve(*config.service.prometheus, lambda: self._crew.workers)

    def _start_trainer(self) -> subprocess.Popen[bytes] | None:
        try:
            return subprocess.Popen(self._command, close_fds=False) if self._command else None
        except OSError as error:
            raise UsageError(
                f"Cannot run {self._command[0]!r} ({error.strerror}); check the command after --."
            ) from None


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


def _in_foreground() -> bool:
    with contextlib.suppress(OSError), open("/dev/tty", "rb") as terminal:  # noqa: PTH123
        return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    return False
