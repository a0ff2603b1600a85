"""`push`: sends what a source holds now, and says how its newest checkpoint fared."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from ckptsync import multinode
from ckptsync.config import Settings
from ckptsync.engine.engine import Engine
from ckptsync.engine.lifecycle import State
from ckptsync.engine.run_state import RunState
from ckptsync.engine.situation import Phase
from ckptsync.errors import Error, NoCheckpoint, UsageError
from ckptsync.model import lines, retention
from ckptsync.model.entry import Unsent
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.results import Progress, Pushed, Waiting
from ckptsync.run import Run, rules
from ckptsync.run.events import Changed, Event, Judged, NewLine, Published, Removed, Sent, Slimmed, WentBack
from ckptsync.source import describing
from ckptsync.source.log_owners import LogOwners

_ROUNDS = 4
"""How often a checkpoint that keeps changing is waited for."""


def push(settings: Settings, progress: Progress | None, *, dry_run: bool) -> Pushed:
    if settings.dest.is_sweep:
        raise UsageError(f"{settings.dest} stands for a sweep; push each of its folders, or use the command.")
    if settings.source and not settings.source.exists():
        raise UsageError(f"{settings.source} does not exist; give the folder that the trainer saves to.")
    events: list[Event] = []
    run = Run(settings, sets_rules=True, listener=events.append)
    if not dry_run:
        run.backend.transfers.warm_up()
    publisher = multinode.publisher_for(run)
    with _closing(Engine(publisher, Phase.DRY_RUN if dry_run else Phase.FINISHING, progress), settings) as engine:
        with rules.spelling_first(lambda: _wait_for_the_quiet_time(run, engine).saves(), settings.metric):
            run.refresh()
        run_state = _wait_for_the_quiet_time(run, engine)
        if not (run_state.situation.snapshot.found or run_state.situation.local):
            why = f" ({run_state.notes[0]})" if run_state.notes else ""
            raise NoCheckpoint(
                f"There is no checkpoint in {settings.source}{why}; give the folder that the trainer saves to."
            )
        # Among several nodes, only the one that holds the trainer's state knows the metrics.
        if settings.metric and (run.rules.keep_best or run.rules.guard) and publisher.sees_all_files:
            rules.check_metric(run_state.saves(), run.rules.metric, LogOwners(run_state.situation.snapshot).problems())
        if dry_run:
            return _dry_run_result(run, _until_idle(engine))
        run_state = _send(run, engine, run_state, events)
        # A push that has nothing to send still makes sure that the store has what it is said to have.
        if settings.attach or not _sent(events):
            engine.request_tidy()
            run_state = _until_idle(engine)
        result = _result(run, run_state, events)
        if error := run_state.shortfall(settings.dest):
            raise error.with_result(result)
        return result


@contextlib.contextmanager
def _closing(engine: Engine, settings: Settings) -> Iterator[Engine]:
    """Closes the engine, and leaves word of the push for `status`."""
    problem = None
    try:
        yield engine
    except Error as error:
        # One that has a result comes from the run's standing, which `status` works out by itself.
        problem = None if error.result else str(error)
        raise
    finally:
        situation = engine.state.situation
        if situation.snapshot.found and situation.phase is not Phase.DRY_RUN:
            status = engine.state.status(settings, "push")
            dataclasses.replace(status, error=problem, process="stopped").save(engine.state_folder)
        engine.close()


def _until_idle(engine: Engine) -> RunState:
    """Runs every job that can be run, and then raises the first failure."""
    while not (run_state := engine.turn()).is_idle:
        engine.sleep()
    if run_state.errors:
        raise run_state.errors[0]
    return run_state


def _wait_for_the_quiet_time(run: Run, engine: Engine) -> RunState:
    """Waits before anything is sent, so that the newest checkpoint is among the first."""
    run_state = engine.look()
    for _ in range(2):
        if run_state.quiet_until:
            pause = max(0, run_state.quiet_until - time.time())
            if pause > 1:
                run.log.info("waiting for the newest to stay unchanged", seconds=round(pause))
            # A metric that turns out to be misspelled must be refused before anything is sent.
            if not run.settings.metric or run.ledger.checkpoints:
                engine.send_ahead()
            time.sleep(pause + 0.01)
            run_state = engine.look()
    return run_state


def _send(run: Run, engine: Engine, run_state: RunState, events: list[Event]) -> RunState:
    """Sends what is there now. A name whose files change meanwhile gets another try, but later saves do not."""
    scope = {key for key, local in run_state.situation.local.items() if local.state is not State.INCOMPLETE}
    scope |= run_state.situation.stored_as.keys()
    names = {entry.name for entry in run_state.plan.unsent}
    for _ in range(_ROUNDS):
        engine.limit_to(scope)
        run_state = _until_idle(engine)
        names -= set(_sent(events))
        if not any(
            found.name in names and key not in scope for key, found in run_state.situation.snapshot.found.items()
        ):
            break
        run_state = _wait_for_the_quiet_time(run, engine)
        local = run_state.situation.local
        scope |= {key for key in local if local[key].name in names and local[key].state is not State.INCOMPLETE}
    engine.limit_to(scope)
    return run_state if run_state.situation.scope == frozenset(scope) else engine.look()


def _sent(events: list[Event]) -> list[str]:
    """The names of the checkpoints that were sent, less those whose files changed before they were checked."""
    sent: dict[tuple[str, ...], str] = {}
    for event in events:
        if isinstance(event, Sent):
            sent.setdefault(event.entry.stat_hashes, event.entry.name)
        elif isinstance(event, Changed):
            sent.pop(event.entry.stat_hashes, None)
    return list(sent.values())


def _dry_run_result(run: Run, run_state: RunState) -> Pushed:
    from ckptsync.source.pack_estimate import pack_estimate

    entries = [*run.ledger.listed(), *retention.presumed_good(run_state.plan.unsent)]
    held_back = {local.name for local in run_state.held_back}
    decisions = retention.plan(entries, run.rules)
    return Pushed(
        sent=[d.entry.name for d in decisions if d.keep and isinstance(d.entry, Unsent)],
        removed=[d.entry.name for d in decisions if not d.keep and not isinstance(d.entry, Unsent)],
        waiting=[Waiting(local.name, local.reason) for local in run_state.held_back],
        notes=[*run_state.notes, *filter(None, [lines.note_on(entries, run.rules)])],
        plan=[rows.planned(run.dest, decision, run.ledger) for decision in decisions],
        series=describing.series_in(run_state.situation.snapshot),
        pack_estimate=pack_estimate(
            [f for f in run_state.situation.snapshot.found.values() if f.name not in held_back]
        ),
    )


def _result(run: Run, run_state: RunState, events: list[Event]) -> Pushed:
    waiting, notes, stored_as = run_state.waiting(), list(run_state.notes), run_state.situation.stored_as
    folders = {event.entry.folder for event in events if isinstance(event, Published | Judged)}
    here = [entry for key, entry in stored_as.items() if key in run_state.situation.snapshot.found]
    folders.update(entry.folder for entry in lines.of_one_run(e for e in here if not e.deleted)[:1])
    newest = lines.newest_first([*here, *run_state.plan.unsent])[:1]
    if newest and isinstance(newest[0], Unsent) and newest[0].name not in {row.name for row in waiting}:
        notes.append(f"{newest[0].name} is not sent, since no rule would keep it")
    deleted = [entry.name for entry in here if entry.deleted]
    notes += [
        f"{name} was deleted from the run, and is sent again only if it is pushed by name" for name in deleted[:5]
    ]
    notes += [event.words(run.dest) for event in events if isinstance(event, NewLine)]
    notes += [event.words for event in events if isinstance(event, WentBack)]
    notes += filter(None, [lines.note_on(run.ledger.listed(), run.rules)])
    notes += selection.notes_on(run)
    removed = [event.entry.name for event in events if isinstance(event, Removed)]
    slimmed = [event.entry.name for event in events if isinstance(event, Slimmed)]
    entries = lines.newest_first(entry for entry in run.ledger.checkpoints.values() if entry.folder in folders)
    return Pushed(
        checkpoints=rows.checkpoints(run.dest, run.ledger, entries),
        sent=_sent(events),
        removed=removed,
        waiting=waiting,
        notes=notes,
        bytes_reclaimed=run.journal.reclaimed,
        history_kept=run.journal.why_history_stays(run.rules) if removed or slimmed else None,
        slimmed=slimmed,
    )
