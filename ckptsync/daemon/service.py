"""The daemon's main loop: signals, reloads, reports, and the trainer if it was given one."""

import contextlib
import dataclasses
import importlib.util
import math
import os
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import NoReturn

from ckptsync.config import Config, Settings
from ckptsync.daemon.file_events import FileEvents
from ckptsync.daemon.signals import STOPS, Signals, Witness
from ckptsync.daemon.systemd import Notifier
from ckptsync.daemon.webhook import Webhook
from ckptsync.daemon.worker import Worker
from ckptsync.daemon.workers import Workers
from ckptsync.engine.situation import Phase
from ckptsync.errors import BadCheckpoint, Error, UsageError
from ckptsync.model.ledger import Segment
from ckptsync.report import status
from ckptsync.results import Progress
from ckptsync.run import provenance
from ckptsync.source.ready.readiness import Training
from ckptsync.store import hub
from ckptsync.store.hub import movers
from ckptsync.store.hub.movers import LEAST_MEMORY, Movers
from ckptsync.util import text
from ckptsync.util.log import log


class Daemon:
    """Runs on the main thread, and gives each run a worker. The runs share the transfers' memory and the webhook."""

    def __init__(self, load: Callable[[], Config], command: Sequence[str], progress: Progress | None) -> None:
        self._load, self._command, self._progress = load, command, progress
        self._config: Config | None = None
        self._workers = Workers(self._new_worker)
        self._notifier, self._webhook = Notifier(), Webhook()
        self._movers = Movers(LEAST_MEMORY)
        self._stop_metrics: Callable[[], None] = lambda: None
        self._signals = Signals(has_trainer=bool(command))
        self._saved: dict[str, tuple[status.RunStatus, float]] = {}
        self._segment = provenance.of_trainer(command) if command else None
        self._trainers_python = _python_for_checks(command, self._segment) if self._segment else None

    def run(self) -> int:
        """Returns the exit code."""
        try:
            self._configure(self._load())
            self._warn_of_a_login_that_expires()
            trainer = _start_trainer(self._command) if self._command else None
            self._notifier.send("READY=1")
            asked_to_stop = self._serve_beside(trainer) if trainer else self._serve()
            self._notifier.send("STOPPING=1")
            code = None if not trainer else trainer.returncode if trainer.returncode >= 0 else 128 - trainer.returncode
            self._finish(code, hurried=asked_to_stop)
            return self._exit_code(code)
        finally:
            self._workers.close()
            self._webhook.flush(3)

    def _warn_of_a_login_that_expires(self) -> None:
        # A token that cannot be had is for the workers to report, since they try again.
        with contextlib.suppress(Error):
            if why := hub.why_it_will_expire():
                log.warning("the token will not last", cause=why)

    def _serve(self) -> bool:
        """Returns once a signal has asked for the end."""
        while self._wait_for_a_signal(1) not in STOPS:
            if self._workers.all and all(worker.is_misconfigured for worker in self._workers.all):
                self._workers.all[0].raise_what_is_wrong()
        return True

    def _serve_beside(self, trainer: subprocess.Popen[bytes]) -> bool:
        """Passes signals on until the trainer has ended. Returns whether one asked for that."""
        asked = False
        with contextlib.closing(Witness()) as witness:
            while trainer.poll() is None:
                number = self._wait_for_a_signal(0.25)
                asked = asked or number in STOPS
                went_to_all = witness.look(0.3 if number else 0)
                # A trainer may have left our process group. One that has ended is there until it is waited for.
                if number and not (went_to_all and os.getpgid(trainer.pid) == os.getpgrp()):
                    trainer.send_signal(number)
        return asked

    def _wait_for_a_signal(self, seconds: float) -> int | None:
        """SIGHUP is dealt with here."""
        number = self._tick(seconds)
        _surviving(self._workers.follow_sweeps, "could not look for new runs")
        if number == signal.SIGHUP:
            self._reload()
            return None
        return number

    def _finish(self, trainer_code: int | None, *, hurried: bool) -> None:
        """Lets the workers send what is left. A signal starts the grace time, and a second one ends it."""
        assert self._config
        grace = self._config.service.grace
        _surviving(self._workers.follow_sweeps_now, "could not look for new runs")
        log.info("finishing", grace=grace if hurried else None, trainer_exit=trainer_code)
        training = Training.STOPPING
        if trainer_code is not None:
            training = Training.FAILED if trainer_code or hurried else Training.SUCCEEDED
        deadline = self._begin_grace(grace, training) if hurried else math.inf
        for worker in () if hurried else self._workers.all:
            worker.finish(Phase.FINISHING, training)
        while not all(worker.is_finished() for worker in self._workers.all) and time.monotonic() < deadline:
            if self._tick(0.1) in STOPS:
                deadline = self._begin_grace(grace, training) if deadline == math.inf else 0
        self._tick(0)

    def _begin_grace(self, grace: float, training: Training) -> float:
        """Returns when it ends."""
        movers.processes.use_normal_priority()
        for worker in self._workers.all:
            worker.finish(Phase.GRACE, training)
        return time.monotonic() + grace

    def _exit_code(self, trainer_code: int | None) -> int:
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

    def _tick(self, seconds: float) -> int | None:
        """Reports, then waits for a signal."""
        _surviving(self._report, "could not report")
        return self._signals.next(min(seconds, self._notifier.interval or seconds))

    def _report(self) -> None:
        statuses = [worker.status() for worker in self._workers.all]
        for worker, now in zip(self._workers.all, statuses, strict=True):
            worker.share_the_hub_with(len(statuses))
            self._webhook.observe(worker, now)
            before, saved_at = self._saved.get(now.dest, (None, 0))
            if now != before or time.monotonic() - saved_at > status.HEARTBEAT:
                worker.save(now)
                self._saved[now.dest] = dataclasses.replace(now), time.monotonic()
        self._notifier.status(text.printable("; ".join(map(_summary, statuses[:20]))))
        if all(worker.is_alive() for worker in self._workers.all):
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
        Workers.check(config.runs)
        if config.service.prometheus != (self._config and self._config.service.prometheus):
            stop_old, self._stop_metrics = self._stop_metrics, self._serve_metrics(config)
            stop_old()
        self._config, self._webhook.url = config, config.service.webhook
        given = [run.transfer_memory for run in config.runs if "transfer_memory" in run.model_fields_set]
        rate = min((run.max_rate for run in config.runs if run.max_rate), default=None)
        self._movers.set_limits(max(given or [config.runs[0].memory_cap]), rate)
        self._workers.configure([self._for_a_worker(run) for run in config.runs])
        self._saved = {}

    def _for_a_worker(self, run: Settings) -> Settings:
        # A new rate is no reason to start a run's worker anew.
        return run.model_copy(update={"max_rate": None, "check_python": run.check_python or self._trainers_python})

    def _new_worker(self, settings: Settings, file_events: FileEvents) -> Worker:
        return Worker(settings, self._segment, self._movers, file_events, self._progress, self._webhook.on_event)

    def _serve_metrics(self, config: Config) -> Callable[[], None]:
        if not config.service.prometheus:
            return lambda: None
        from ckptsync.daemon import prometheus

        return prometheus.serve(*config.service.prometheus, lambda: self._workers.all)


def become_the_trainer(command: Sequence[str]) -> NoReturn:
    """For a machine that is offline on purpose, where a job must not fail for want of the Hub."""
    log.warning("nothing is sent", cause="HF_HUB_OFFLINE is set; run `ckptsync watch` where the Hub can be reached")
    for number in (signal.SIGPIPE, signal.SIGXFSZ):
        signal.signal(number, signal.SIG_DFL)
    with _explaining(command):
        os.execvp(command[0], list(command))


def _start_trainer(command: Sequence[str]) -> subprocess.Popen[bytes]:
    with _explaining(command):
        return subprocess.Popen(command, close_fds=False)


@contextlib.contextmanager
def _explaining(command: Sequence[str]) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise UsageError(f"Cannot run {command[0]!r} ({error.strerror}); check the command after --.") from None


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
