"""The loop that keeps a source and a destination in step. `push` turns it until it is idle, and `watch` for ever."""

import dataclasses
import math
import threading
import time
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from ckptsync.config import Settings, tuning
from ckptsync.engine import batches, head_start
from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.identity import Identities
from ckptsync.engine.inventory import Inventory
from ckptsync.engine.jobs import (
    Attempts,
    Check,
    CheckpointJob,
    Compare,
    Job,
    Lane,
    Maintenance,
    MaintenanceDue,
    Outcome,
    Upload,
)
from ckptsync.engine.lanes import Lanes, ProgressBoard
from ckptsync.engine.late_facts import with_late_names
from ckptsync.engine.lifecycle import State, Trigger
from ckptsync.engine.memory import Memory
from ckptsync.engine.pins import Pins
from ckptsync.engine.pipeline import Publisher
from ckptsync.engine.plan import Plan, plan, plan_the_front
from ckptsync.engine.run_state import RunState
from ckptsync.engine.schedule import Activity, schedule
from ckptsync.engine.sentinel import Sentinel
from ckptsync.engine.situation import Phase, Situation
from ckptsync.engine.work import Report, Ticket, Work
from ckptsync.errors import UsageError
from ckptsync.hooks.user_commands import UserCommand
from ckptsync.model.record import fingerprint
from ckptsync.results import Progress
from ckptsync.run.verdicts import options_id
from ckptsync.source.bases import Bases
from ckptsync.source.ready.readiness import Readiness, Training
from ckptsync.source.scanner import Snapshot, scan
from ckptsync.source.spool import Spool, choose_home
from ckptsync.store import hub
from ckptsync.util import state

SCAN_SHARE = 1 / 400
"""The most of one core that periodic scans may take."""
_HEARTBEAT = 120
"""The longest sleep. Each turn shows other nodes that the pins have an owner."""
_LARGE = 50
"""Checkpoints in a source."""
_AFTER_A_READ = (Outcome.PROGRESSED, Outcome.FINISHED)
_STARTS = {Compare: Trigger.COMPARISON_STARTED, Upload: Trigger.UPLOAD_STARTED, Check: Trigger.CHECK_STARTED}


def spool_home(settings: Settings) -> Path:
    """The folder for this source's spools. Raises `UsageError` for settings that no engine could start with."""
    if not settings.source:
        raise UsageError(f"The run for {settings.dest} has no source; give the folder that the trainer saves to.")
    return choose_home(settings.source, state.home(), settings.spool)


def bases_of(settings: Settings) -> Bases:
    """They go by the destination alone, since each push of a single checkpoint has another source."""
    home = spool_home(settings) if settings.source else settings.spool or state.home() / "spool"
    return Bases(home, fingerprint([hub.endpoint(), str(settings.dest)]))


class Engine:
    """Owns all that changes about one run on this machine. It belongs to the thread that turns it.

    Other threads may call `wake` and `nudge`, and read `board` and the latest `state`.
    """

    def __init__(
        self, publisher: Publisher, phase: Phase, progress: Progress | None = None, *, acts_on_bad: bool = False
    ) -> None:
        self._publisher, self._run = publisher, publisher.run
        settings, log, daemon = self._run.settings, self._run.log, phase is Phase.WATCHING
        home = spool_home(settings)
        assert settings.source
        self._slot = state.Slot(fingerprint([str(settings.source), hub.endpoint(), str(settings.dest), settings.node]))
        self.state_folder, self.board = self._slot.folder, ProgressBoard(progress)
        self._urgent, self._awake = threading.Event(), threading.Event()
        self._spool = Spool(home / self._slot.name, settings.spool_max, settings.min_free, bases_of(settings))
        pins = Pins(self._spool, publisher.notes, log, self.wake)
        self._inventory = Inventory(Readiness(settings), pins, publisher.notes, log, daemon=daemon)
        self._lanes = Lanes(Work(publisher, self._spool), self.board, self.wake)
        self._attempts, self._maintenance, self._training = (
            Attempts(),
            MaintenanceDue(must_tidy=daemon),
            Training.RUNNING,
        )
        self._situation = Situation(
            Snapshot(settings.source),
            self._run.ledger,
            identities=Identities.load(self.state_folder / "identified.json"),
            phase=phase,
            daemon=daemon,
            check_options=options_id(settings),
        )
        self._memory = Memory(self._run, daemon=daemon)
        self._plan = self._full_plan = Plan()
        self._planned_for: Situation | None = None
        self._basis: object = None
        self._survey_all_at, self._source_has_changed = 0.0, True
        self.refresh_every = math.inf
        """Seconds between two looks at the ledger while there is nothing to do."""
        self._started: Counter[Lane] = Counter()
        self._wake_at = math.inf
        self._has_read = self._has_tried = False
        self._read_at = 0.0
        self._head_start: HeadStart | None = None
        self._commands = [
            UserCommand(flag, self._run, self._spool, lambda entry: self._situation.files_of(entry), self.wake)
            for flag in ("on-good", "on-bad")
        ]
        self._sentinel = Sentinel(self._run, self.wake) if acts_on_bad or settings.on_bad else None
        self._helpers: list[UserCommand | Sentinel] = [*self._commands, *filter(None, [self._sentinel])]
        for listener in self._helpers:
            self._run.listen(listener.on_event)
        self.state = RunState(self._situation)

    def turn(self) -> RunState:
        """Takes in the jobs that have ended, scans, plans, pins, and starts what is due. It makes no request."""
        # If this turn raises, a time that has passed must not cut the next sleep short.
        self._wake_at = math.inf
        ledger_is_fresh = self._collect() or not self._situation.daemon
        situation, next_jobs = self._survey()
        is_watching = situation.phase is Phase.WATCHING and self._has_read
        activity = Activity(
            running=self._lanes.running(),
            paused_until={lane: failure.until for lane, failure in self._attempts.failures.items()},
            ledger_is_fresh=ledger_is_fresh,
            started=self._started,
            tidy_at=self._maintenance.tidy_at,
            refresh_at=self._run.read_at + self.refresh_every if is_watching else math.inf,
            delete_local=self._maintenance.may_delete_local and self._deletes_local(),
        )
        orders = schedule(situation, next_jobs, activity, time.time())
        for key in orders.hurry:
            self._lanes.hurry(key)
        for key in orders.cancel:
            self._cancel(key)
        for job in orders.start:
            self._start(job, batches.companions(job, next_jobs, situation, self._lanes.pace[Lane.of(job)]))
        self.send_ahead()
        if self._sentinel and situation.daemon and situation.phase is not Phase.GRACE:
            self._sentinel.look(situation, next_jobs)
        self._wake_at = min(orders.wake_at, self._survey_all_at if next_jobs.later else math.inf)
        is_busy = (
            self._lanes.running() or orders.waits_for_a_copy or orders.cancel or any(c.is_busy for c in self._commands)
        )
        return self._new_state(is_idle=not is_busy)

    def look(self) -> RunState:
        """Scans, plans and pins, but starts nothing."""
        self._source_has_changed = True
        self._survey()
        return self._new_state(is_idle=not self._lanes.running())

    def send_ahead(self) -> None:
        """Begins to send a checkpoint in its quiet time, if the link is free, and ends that once it is of no use."""
        situation, ahead = self._situation, self._head_start
        if ahead:
            local, wanted = situation.local.get(ahead.stat_hash), {job.key for job in self._plan.jobs}
            if not local or not (local.state is State.SETTLING or local.stat_hash in wanted):
                self._end_head_start()
        is_free = not (self._head_start or self._plan.uploads or Lane.UPLOAD in self._attempts.failures)
        # A node's share of the files is not known yet, and wrong rules must be refused before anything is sent.
        may_send = self._publisher.sees_all_files and (self._has_read or not situation.daemon) and not situation.scope
        if is_free and may_send and not self._run.backend.needs_paths and (local := head_start.candidate(situation)):
            self._head_start = HeadStart(self._run, self._publisher.notes, local, self._spool)

    def sleep(self, at_most: float = math.inf, *, at_least: float = 0) -> None:
        """Waits until a turn may be of use. Only `wake` cuts `at_least` short."""
        self._urgent.wait(at_least)
        self._awake.wait(max(0, min(at_most, self._wake_at - time.time(), _HEARTBEAT)))
        self._urgent.clear()
        self._awake.clear()

    def wake(self) -> None:
        self._urgent.set()
        self._awake.set()

    def nudge(self) -> None:
        """As `wake`, for what can come in floods, such as file events."""
        self._source_has_changed = True
        self._awake.set()

    def read_ledger(self, seconds: float) -> None:
        """Asks the store and waits so long. What it has need not be looked at, which can shorten the first scan."""
        self._start(Maintenance.REFRESH)
        self._urgent.wait(seconds)

    def finish(self, phase: Phase, training: Training) -> None:
        """Ends the watching. Each job that is wanted gets one more try, and what is stored is looked over once more."""
        if self._situation.phase is Phase.WATCHING:
            self._attempts = self._attempts.due_at_once()
            self.request_tidy()
        if self._sentinel and phase is Phase.GRACE:
            self._sentinel.close()
        self._situation, self._training = dataclasses.replace(self._situation, phase=phase), training

    def limit_to(self, stat_hashes: Iterable[str]) -> None:
        """Sends no other checkpoints than these."""
        self._situation = dataclasses.replace(self._situation, scope=frozenset(stat_hashes))

    def request_tidy(self) -> None:
        self._maintenance = dataclasses.replace(self._maintenance, must_tidy=True)

    def close(self, patience: float = 0, dropping_since: float = math.inf) -> None:
        """Ends the jobs, and releases the pins that the trainer still has, and those of saves from that time on."""
        self._run.close(patience)
        self._end_head_start()
        self._lanes.close(1)
        for helper in self._helpers:
            helper.close()
        self._inventory.close(self._situation.snapshot)
        for key in (key for key, local in self._situation.local.items() if local.save.saved_at >= dropping_since):
            self._spool.release(key)
        self._slot.close()

    def _collect(self) -> bool:
        """Returns whether one of the jobs that have ended was in the upload lane, and so has just read the ledger."""
        has_read, ended, ledger = False, list(self._lanes.collect()), self._run.ledger
        needs_tidy, awaits = (
            bool(ended) and self._publisher.needs_tidy(ledger),
            self._publisher.awaits_other_nodes(ledger),
        )
        for ticket, report in ended:
            job = ticket.job
            if isinstance(job, CheckpointJob):
                self._learn_from(job, report)
            now, backoff = time.time(), self._backoff(ticket)
            self._attempts = self._attempts.after(job, report.outcome, report.error, now, backoff)
            self._maintenance = self._maintenance.after(
                job, report.outcome, now, backoff, needs_tidy=needs_tidy, awaits_other_nodes=awaits
            )
            has_read = has_read or (Lane.of(job) is Lane.UPLOAD and report.outcome in _AFTER_A_READ)
            self._has_tried = self._has_tried or job is not Maintenance.REFRESH or bool(report.error)
        self._has_read = self._has_read or has_read
        return has_read

    def _backoff(self, ticket: Ticket) -> float:
        if self._situation.phase is Phase.WATCHING:
            return tuning.seconds("backoff")
        # A job that began before the end was in sight has not had its last try yet.
        return 0 if ticket.assignment.situation.phase is Phase.WATCHING else math.inf

    def _learn_from(self, job: CheckpointJob, report: Report) -> None:
        """Moves the checkpoint to its next state, and remembers what its files turned out to be."""
        situation, present = self._situation, {*self._situation.snapshot.found, *self._situation.local}
        identities = situation.identities
        if isinstance(job, Compare) and report.outcome is Outcome.PROGRESSED:
            identities = identities.with_compared(job.key, job.lookalikes, present)
        if report.match and job.key not in report.match.entry.stat_hashes:
            identities = identities.with_match(job.key, report.match, present)
            identities.save(self.state_folder / "identified.json")
        self._situation = dataclasses.replace(situation, identities=identities)
        if report.pipeline:
            self._inventory.advance(
                job.key, Trigger.BYTES_ARRIVED if report.outcome is Outcome.HALFWAY else Trigger.PUBLISHED
            )
        elif type(job) in _STARTS:
            self._inventory.advance(job.key, Trigger.JOB_ENDED)
            if report.outcome is Outcome.SOURCE_CHANGED:
                self._inventory.drop_if_changed(job.key)

    def _survey(self) -> tuple[Situation, Plan]:
        """Brings the situation, the plan and the pins up to date. Returns what the next jobs are chosen from."""
        before, self._read_at = self._situation, self._run.read_at
        ledger, retries = self._memory.with_deleted(self._run.ledger), self._attempts.retries
        matches = before.identities.matches(ledger)
        self._situation = dataclasses.replace(before, ledger=ledger, matches=matches, retries=retries)
        self._spool.heartbeat()
        if self._may_do_without_a_scan():
            if ledger == before.ledger and self._is_at_rest():
                return self._situation, self._plan
            if front := self._front_of_a_long_backlog():
                return front
        began_at, self._source_has_changed = time.thread_time(), False
        self._survey_all()
        self._full_plan, self._basis = self._plan, self._basis_of_a_full_plan()
        due = (local.ready_at for local in self._situation.local.values() if local.state is State.SETTLING)
        pause = max(self._run.settings.poll, (time.thread_time() - began_at) / SCAN_SHARE)
        self._survey_all_at = min([time.time() + pause, *due])
        return self._situation, self._plan

    def _may_do_without_a_scan(self) -> bool:
        """In a large source a turn costs what has changed."""
        is_large = len(self._situation.snapshot.found) > _LARGE and self._publisher.sees_all_files
        is_due = self._source_has_changed or time.time() >= self._survey_all_at or self._attempts.failures
        return is_large and not is_due and self._basis == self._basis_of_a_full_plan()

    def _is_at_rest(self) -> bool:
        """Whether a daemon had nothing to do, so that it was woken only to look at the ledger."""
        is_waiting = any(local.is_held_back or local.has_job for local in self._situation.local.values())
        return self._situation.phase is Phase.WATCHING and not (self._full_plan.jobs or is_waiting)

    def _front_of_a_long_backlog(self) -> tuple[Situation, Plan] | None:
        """Plans only the next jobs."""
        self._inventory.retire(self._situation.done)
        self._situation = dataclasses.replace(self._situation, local=self._inventory.records())
        near, made = plan_the_front(self._situation, self._full_plan)
        # What the comparisons have shown may give the others another line.
        if not made.jobs or bool(made.comparisons) != bool(self._full_plan.comparisons):
            return None
        self._inventory.pin(made.pins if near.phase is not Phase.DRY_RUN else {})
        records = self._inventory.records()
        self._plan, self._planned_for = made, None
        self._situation = dataclasses.replace(self._situation, local=records)
        self._memory.lines.update(job.entry.line for job in made.checks)
        return dataclasses.replace(near, local={key: records[key] for key in near.local}), made

    def _basis_of_a_full_plan(self) -> object:
        """It stays the same while nothing happens but that our own jobs succeed."""
        situation, sources = self._situation, self._situation.snapshot.sources
        entries = situation.ledger.checkpoints.values()
        unusual = [e.folder for e in entries if e.sources != sources or e.bad or e.suspect or e.damaged or e.deleted]
        failed = [key for key, retry in situation.retries.items() if retry.outcome is not Outcome.FINISHED]
        rules = situation.ledger.rules.replace(changed_at=0)
        return situation.phase, situation.scope, self._training, self._has_read, rules, unusual, failed

    def _survey_all(self) -> None:
        inventory, snapshot = self._inventory, scan(self._run.settings, self._situation.snapshot, time.time())
        self._publisher.notes.take_from_a_scan(snapshot.notes)
        situation = dataclasses.replace(self._situation, snapshot=snapshot)
        self._situation = situation = dataclasses.replace(situation, matches=self._publisher.recognised(situation))
        self._memory.take_note_of(situation)
        ledger = situation.ledger
        inventory.update(snapshot, ledger.checkpoints.values(), situation.done, ledger.rules.metric, self._training)
        self._replan()
        if situation.phase is not Phase.DRY_RUN:
            largest = max((local.save.bytes for local in self._situation.local.values()), default=0)
            self._spool.drop_bases_in_the_way(0, largest)
            inventory.arrange_pins(self._plan.pins, self._plan.expendable, snapshot, self._cancel)
            self._replan()
        if with_late_names(ledger, self._situation) and not self._attempts.failures:
            self.request_tidy()
        running = (job for job in self._lanes.running().values() if isinstance(job, CheckpointJob))
        self._attempts = self._attempts.only({job.key for job in (*self._plan.jobs, *running)})

    def _replan(self) -> None:
        departed = self._inventory.departed = self._memory.still_telling(self._inventory.departed, self._situation)
        local, held = self._inventory.records(), self._memory.held
        self._situation = situation = dataclasses.replace(self._situation, local=local, held=held, departed=departed)
        # Planning a long run takes a while, and at most scans nothing has happened.
        if not (self._planned_for and situation.gives_the_same_plan_as(self._planned_for)):
            self._plan, self._planned_for = plan(situation, self._publisher.choose), situation
            is_final = (self._has_read or situation.scope is not None) and situation.phase is not Phase.DRY_RUN
            if is_final and not self._plan.comparisons:
                self._memory.log_what_is_passed_over(situation, self._plan)
                self._note_saves_past_the_end(situation)

    def _note_saves_past_the_end(self, situation: Situation) -> None:
        known = {entry.folder for entry in self._plan.unsent} | situation.stored_as.keys()
        for key, local in situation.local.items():
            if (last := local.save.last_step) and (local.save.step or 0) > last and key not in known:
                self._publisher.notes.add(f"{local.name} is not sent, as its trainer had finished at step {last}")

    def _start(self, job: Job, companions: Sequence[Job] = ()) -> None:
        for one in (job, *companions):
            if isinstance(one, CheckpointJob) and type(one) in _STARTS:
                self._inventory.advance(one.key, _STARTS[type(one)])
        self._started[Lane.of(job)] += isinstance(job, Upload | Check)
        ahead = None
        if isinstance(job, Upload):
            if self._head_start and self._head_start.stat_hash == job.key:
                ahead, self._head_start = self._head_start, None
            self._end_head_start()
        self._lanes.start([job, *companions], self._situation, self._plan, ahead)

    def _end_head_start(self) -> None:
        if self._head_start:
            self._head_start.cancel()
        self._head_start = None

    def _cancel(self, key: str) -> None:
        if self._lanes.cancel(key):
            self._inventory.advance(key, Trigger.JOB_ENDED)
            self.wake()

    def _deletes_local(self) -> bool:
        return self._run.settings.delete_local and self._publisher.sees_all_files

    def _new_state(self, *, is_idle: bool) -> RunState:
        situation, retries = self._situation, self._attempts.retries.values()
        self.state = RunState(
            situation=situation,
            plan=self._plan,
            under_way=frozenset(job.key for job in self._lanes.running().values() if isinstance(job, CheckpointJob)),
            problems={**{r.name: r.problem for r in retries if r.problem}, **self._publisher.problems()},
            waiting_parts=self._publisher.waiting(situation.ledger),
            notes=self._publisher.notes.all(),
            errors=[failure.error for failure in self._attempts.failures.values()],
            uploads_fail=Lane.UPLOAD in self._attempts.failures,
            is_idle=is_idle,
            has_read=self._has_read,
            has_tried=self._has_tried,
            read_at=self._read_at,
            lines=frozenset(self._memory.lines),
            require=self._run.settings.require,
        )
        return self.state
