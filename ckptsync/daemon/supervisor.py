"""Runs the trainer: resumes it, starts it again after a crash or a stall, and rolls it back when it has gone bad.

    restore ─> start ─> the trainer ends, stalls or goes bad ─> end its ranks and the workers ─> restore ─> …

Each start has workers of its own, so that nothing is sent from the folder while it is put in order.
"""

import contextlib
import signal
import time
from collections.abc import Callable, Sequence
from concurrent.futures import wait
from dataclasses import dataclass
from typing import Literal, TypeVar

from ckptsync.config import Config
from ckptsync.daemon.restoring import Restorer
from ckptsync.daemon.service import Daemon
from ckptsync.daemon.signals import Witness
from ckptsync.daemon.trainer import Trainer, become_the_trainer, left_running_in
from ckptsync.errors import BadCheckpoint, Error, Unreachable, UsageError, explained
from ckptsync.model.entry import Entry
from ckptsync.model.record import iso
from ckptsync.model.restarts import Point, Tries
from ckptsync.report import status
from ckptsync.results import Resumed
from ckptsync.run.events import Event, WentBad
from ckptsync.source.ready.readiness import Training
from ckptsync.util import text
from ckptsync.util.log import log
from ckptsync.util.threads import in_background

T = TypeVar("T")

_TRIES_UNLESS_GIVEN = 3
_AT_THE_END = 10
"""Seconds. A save this close to a crash may be one that the trainer makes on its way out."""
_AFTER_A_WARNING = 600
"""Seconds. A trainer that ends this soon after SIGUSR1 or its kin has done what a scheduler asked."""
_ASKED_TO_END = (128 + signal.SIGTERM, 128 + signal.SIGINT)


class _Stopped(Exception):
    """A signal asked for the end between two starts."""


@dataclass(frozen=True)
class _Ending:
    """How one start came to its end."""

    kind: Literal["finished", "stopped", "failed", "stalled", "went bad"]
    code: int
    words: str
    bad: Entry | None = None
    """The first save of the bad stretch."""


def check_the_flags(config: Config, command: Sequence[str]) -> None:
    """Raises for those that cannot work here."""
    service, run = config.service, config.runs[0]
    acting = {"--restarts": service.restarts, "--if-bad": service.if_bad != "continue"}
    flag = next((flag for flag, is_given in ({"--resume": service.resume} | acting).items() if is_given), None)
    if flag and not command:
        other_way = "; with no trainer, --on-bad runs a command" if flag == "--if-bad" else ""
        raise UsageError(f"{flag} needs a trainer; put its command after --{other_way}.")
    flag = flag or ("--stalled" if command and any(run.stalled for run in config.runs) else None)
    if flag and (len(config.runs) > 1 or run.dest.is_sweep):
        raise UsageError(f"{flag} is for the trainer of one run; give each run a `ckptsync watch` of its own.")
    flag = next(
        (flag for flag, is_given in (acting | {"--stalled": command and run.stalled}).items() if is_given), None
    )
    if flag and run.node and run.node.of > 1:
        raise UsageError(
            f"{flag} cannot stop the other nodes' ranks; save to a shared folder and run one `ckptsync watch` around "
            "srun or torchrun, or have the scheduler requeue the job, as with --on-bad."
        )


class Supervisor:
    """Belongs to the main thread."""

    def __init__(self, daemon: Daemon, command: Sequence[str]) -> None:
        self._daemon, self._command, self._service = daemon, command, daemon.config.service
        self._settings = daemon.for_a_worker(daemon.config.runs[0])
        assert self._settings.source
        self._source = self._settings.source
        self._may_restart = bool(self._service.restarts or self._settings.stalled or self._service.if_bad != "continue")
        self._tries, self._rollbacks = Tries(), 0
        self._tried: list[str] = []
        """Where each start has begun, since training last got further."""
        self._restorer = Restorer(self._settings, daemon.movers)
        self._there_at_first: set[str] = set()
        self._there_at_the_start: set[str] = set()
        self._bad: WentBad | None = None
        daemon.listen(self._on_event)

    def run(self) -> int:
        """Returns the exit code."""
        if self._service.resume or self._may_restart:
            self._refuse_to_start_beside_a_trainer()
        try:
            resumed = self._patiently(self._restorer.for_the_first_start) if self._service.resume else None
        except _Stopped:
            return _ASKED_TO_END[0]
        self._tries = self._tries.with_newest_good(_point(resumed))
        self._there_at_first = set(self._restorer.saves_here()) if self._may_restart else set()
        if self._daemon.is_offline and not self._may_restart:
            become_the_trainer(self._command, self._variables(resumed))
        while True:
            ending = self._one_start(resumed)
            if not self._is_worth_another_start(ending):
                return self._conclude(ending)
            try:
                resumed, is_to_go_on = self._prepare_the_next(ending)
            except _Stopped:
                return self._conclude(_Ending("stopped", ending.code, ending.words))
            except (Error, OSError) as caught:
                error = explained(caught)
                self._daemon.alert("gave up", f"{ending.words}, and it cannot be started again: {error}")
                self._conclude(ending)
                return error.exit_code
            if not is_to_go_on:
                self._daemon.alert("gave up", self._what_was_tried(ending, resumed))
                return self._conclude(ending)

    def _refuse_to_start_beside_a_trainer(self) -> None:
        """A trainer goes on when its `watch` is killed, and two in one folder would ruin each other's saves."""
        was_killed = any(run.process == "dead" and run.source == str(self._source) for run in status.read_all())
        if was_killed and (pid := left_running_in(self._source)):
            raise UsageError(
                f"The trainer of a `watch` that was killed still runs in {self._source} (process {pid}); "
                "end it, or watch it with no command and none of the trainer's flags."
            )

    def _one_start(self, resumed: Resumed | None) -> _Ending:
        daemon, self._bad = self._daemon, None
        self._there_at_the_start = set(self._restorer.saves_here()) if self._may_restart else set()
        self._tried.append(_named(resumed))
        daemon.begin_a_start(resumed)
        if len(daemon.starts) == 1 and not self._service.resume:
            daemon.warn_if_nothing_was_resumed()
        trainer = Trainer(self._command, self._variables(resumed), self._source)
        daemon.notifier.send("READY=1")
        ending = self._follow(trainer)
        daemon.end_the_start(ending.kind, trainer.exit_code, ending.words)
        if ending.kind == "finished" and self._service.if_bad == "rollback":
            # Its last save may be the bad one.
            daemon.finish(Training.SUCCEEDED, until=lambda: bool(self._bad))
            if self._bad and not daemon.was_asked_to_stop:
                ending = _gone_bad(self._bad)
                daemon.end_the_start(ending.kind, 0, ending.words)
        if ending.kind == "failed":
            sequel = "; it is started again if a try is left" * self._is_worth_another_start(ending)
            daemon.alert("trainer failed", ending.words + sequel)
        if ending.kind in ("stalled", "went bad") or self._is_worth_another_start(ending):
            trainer.end()
        return ending

    def _follow(self, trainer: Trainer) -> _Ending:
        """Passes signals on until the trainer has ended, or must be ended."""
        warned_at = -float("inf")
        with contextlib.closing(Witness()) as witness:
            while trainer.is_running():
                number = self._daemon.wait(0.25)
                went_to_all = witness.look(0.3 if number else 0)
                if number:
                    warned_at = time.monotonic()
                trainer.pass_on(number, went_to_our_group=went_to_all)
                if self._daemon.was_asked_to_stop:
                    continue
                if self._bad:
                    return _gone_bad(self._bad)
                if self._settings.stalled and (why := self._daemon.why_it_has_stalled()):
                    self._daemon.wait(0)
                    return _Ending("stalled", 1, why)
        code = trainer.exit_code or 0
        words = f"the trainer {_how_it_ended(code)}"
        if self._daemon.was_asked_to_stop or code in _ASKED_TO_END:
            return _Ending("stopped", code, words)
        if self._bad:
            return _gone_bad(self._bad)
        was_warned = time.monotonic() - warned_at < _AFTER_A_WARNING
        return _Ending("finished" if not code else "stopped" if was_warned else "failed", code, words)

    def _is_worth_another_start(self, ending: _Ending) -> bool:
        if ending.kind == "went bad":
            return self._service.if_bad == "rollback"
        return ending.kind in ("failed", "stalled") and self._most_tries(ending) > 0

    def _most_tries(self, ending: _Ending) -> int:
        if self._service.restarts is not None:
            return self._service.restarts
        return 0 if ending.kind == "failed" else _TRIES_UNLESS_GIVEN

    def _prepare_the_next(self, ending: _Ending) -> tuple[Resumed | None, bool]:
        """Puts a good checkpoint in place. Returns it, and whether a try is left."""
        restorer, bad = self._restorer, ending.bad
        if not bad:
            # The workers go on sending meanwhile. A scheduler's signal may reach the trainer a moment before us.
            self._pause(self._pause_after_a_crash(ending))
        seen = self._daemon.close_the_workers(dropping_since=bad)
        if bad and seen:
            resumed = self._patiently(lambda: restorer.after_a_bad_save(bad, seen, self._there_at_the_start))
        else:
            resumed = self._patiently(lambda: restorer.after_a_crash(seen))
        if not resumed:
            self._clear_for_a_start_from_scratch()
        self._pause(0)
        ended_at = self._daemon.starts[-1].ended_at or 0
        is_from_the_end = bool(resumed and not bad and resumed.saved_at > iso(ended_at - _AT_THE_END))
        if (tries := self._tries.with_newest_good(_point(resumed), is_from_the_end=is_from_the_end)) is not self._tries:
            self._tries, self._tried = tries, []
        if self._tries.used >= self._most_tries(ending):
            return resumed, False
        if bad and seen and (last := self._tries.rolled_back_to):
            resumed = self._patiently(lambda: restorer.one_further_back(last, seen)) or resumed
            self._pause(0)
        self._tries = self._tries.after_a_rollback(_point(resumed)) if bad else self._tries.after_a_restart()
        self._rollbacks += bool(bad)
        count = f"try {self._tries.used} of {self._most_tries(ending)}"
        words = f"{ending.words}, so it starts again from {_named(resumed)} ({count})"
        if bad:
            self._daemon.alert("rolled back", words)
        else:
            log.warning("restarting", run=str(self._settings.dest), reason=words)
        return resumed, True

    def _pause_after_a_crash(self, ending: _Ending) -> float:
        has_saved = not self._restorer.saves_here().keys() <= self._there_at_the_start
        is_the_last = self._tries.used >= self._most_tries(ending)
        return (Tries() if has_saved or is_the_last else self._tries).pause

    def _clear_for_a_start_from_scratch(self) -> None:
        if self._tries.furthest:
            raise BadCheckpoint("No good checkpoint is left to go on from", "see `ckptsync list`")
        self._patiently(lambda: self._restorer.clear_for_a_first_start(self._there_at_first))

    def _what_was_tried(self, ending: _Ending, resumed: Resumed | None) -> str:
        places = ", ".join(self._tried[-self._tries.used :] if self._tries.used else ())
        tried = f"after {text.count(self._tries.used, 'more start')}, from {places}" if places else "and no try is left"
        kept = f"{_named(resumed)} is the last good checkpoint, and is in place" if resumed else "no save was good"
        return f"{ending.words}, {tried}; {kept}."

    def _conclude(self, ending: _Ending) -> int:
        """Lets the workers send what is left, and returns the exit code."""
        daemon = self._daemon
        if ending.bad and self._service.if_bad == "stop":
            daemon.alert("trainer stopped", f"{ending.words}, so the trainer was stopped")
        is_whole = ending.kind == "finished" and not daemon.was_asked_to_stop
        daemon.finish(Training.SUCCEEDED if is_whole else Training.FAILED, trainer_exit=ending.code)
        code = daemon.exit_code(ending.code)
        return ending.code if ending.bad else code

    def _variables(self, resumed: Resumed | None) -> dict[str, str]:
        attempt = max(0, len(self._daemon.starts) - 1)
        values = {"RESUME": resumed and resumed.path, "ATTEMPT": attempt, "ROLLBACKS": self._rollbacks}
        return {f"CKPTSYNC_{name}": str(value) for name, value in values.items() if value}

    def _patiently(self, work: Callable[[], T]) -> T:
        """Heeds signals while it is done. Once there has been a trainer, it also waits for a store that is down."""
        while True:
            future = in_background(work)
            while not wait([future], 0.05).done:
                self._pause(0)
            if not (isinstance(error := future.exception(), Unreachable) and self._daemon.starts):
                return future.result()
            log.warning("retrying", cause=error.cause)
            self._pause(self._tries.pause)

    def _pause(self, seconds: float) -> None:
        deadline = time.monotonic() + seconds
        while True:
            self._daemon.wait(min(0.25, max(0, deadline - time.monotonic())))
            if self._daemon.was_asked_to_stop:
                self._restorer.task.stop()
                raise _Stopped
            if time.monotonic() >= deadline:
                return

    def _on_event(self, event: Event) -> None:
        """Any thread may call this. What an earlier start saved has been dealt with."""
        if isinstance(event, WentBad) and self._service.if_bad != "continue":
            entry, start = event.entry, self._daemon.starts[-1]
            if entry.found_at >= start.began_at and self._there_at_the_start.isdisjoint(entry.stat_hashes):
                self._bad = self._bad or event


def _gone_bad(event: WentBad) -> _Ending:
    bad = event.entry
    what = "rejected" if bad.status == "rejected" else "the second suspect in a row"
    return _Ending("went bad", BadCheckpoint.exit_code, f"{_named(bad)} is {what} ({bad.reason})", event.since)


def _named(save: Entry | Resumed | None) -> str:
    """With its step, if its name is one that each save has."""
    if not save:
        return "the beginning"
    return save.name if save.step is None or str(save.step) in save.name else f"{save.name} of step {save.step}"


def _how_it_ended(code: int) -> str:
    with contextlib.suppress(ValueError):
        if code > 128:
            return f"was ended by {signal.Signals(code - 128).name}"
    return f"exited with {code}"


def _point(resumed: Resumed | None) -> Point | None:
    return Point(resumed.step, resumed.saved_at) if resumed else None
