"""`push`: sends what a source holds now, and says how its newest checkpoint fared."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator

from ckptsync.errors import BadCheckpoint, Error, NoCheckpoint, Unreachable, UsageError
from ckptsync.model import retention
from ckptsync.model.ledger import Entry, newest_first
from ckptsync.model.record import Damaged
from ckptsync.results import Pushed, Waiting
from ckptsync.source import Held
from ckptsync.sync import pruning, reporting
from ckptsync.sync.run import Run
from ckptsync.sync.syncer import Syncer

_ROUNDS = 4
"""How often a checkpoint that keeps changing is waited for."""


def push(run: Run, *, dry_run: bool = False) -> Pushed:
    source = run.settings.source
    if source and not source.exists():
        raise UsageError(f"{source} does not exist; give the folder that the trainer saves to.")
    with _syncer(run, reported=not dry_run) as syncer:
        run.refresh()
        _settle(syncer)
        if not (syncer.source.found or syncer.source.candidates):
            why = f" ({min(syncer.source.notes)})" if syncer.source.notes else ""
            raise NoCheckpoint(f"There is no checkpoint in {source}{why}; give the folder that the trainer saves to.")
        if run.settings.metric and (run.rules.keep_best or run.rules.guard):
            _check_metric(syncer)
        if dry_run:
            return _rehearsal(syncer)
        _audit(syncer)
        scope, unsent = set(syncer.source.candidates), {entry.name for entry in syncer.planner.unsent}
        for _ in range(_ROUNDS):
            while syncer.step(scope):
                pass
            # A name whose attempt was void gets another, but saves that come later are not this call's.
            unsent -= {entry.name for entry in syncer.sent}
            if not any(found.name in unsent and stat_hash not in scope for stat_hash, found in syncer.source.found.items()):
                break
            _settle(syncer)
            scope |= {stat_hash for stat_hash, candidate in syncer.source.candidates.items() if candidate.name in unsent}
        if not syncer.sent or run.settings.attach or not pruning.is_done(run):
            syncer.tidy()
        syncer.survey()
        result = _result(syncer)
        if error := shortfall(syncer, scope):
            error.result = result
            raise error
        return result


@contextlib.contextmanager
def _syncer(run: Run, *, reported: bool) -> Iterator[Syncer]:
    syncer, problem = Syncer(run, daemon=False), None
    try:
        yield syncer
    except Error as error:
        problem = str(error)
        raise
    finally:
        if reported and syncer.source.found:
            status = reporting.of_syncer(syncer, "push")
            dataclasses.replace(status, error=problem, process="stopped").save(syncer.slot.folder)
        syncer.close()


def shortfall(syncer: Syncer, scope: set[str] | None = None) -> Error | None:
    """What keeps the source's newest checkpoint from being safe, if anything does."""
    newest = _newest(syncer, scope)
    if isinstance(newest, Held):
        return BadCheckpoint(f"{newest.name} is not whole, as {newest.reason}; push again once it is.")
    if newest and (problem := syncer.problems().get(newest.name)):
        return problem
    if not newest or (newest.removed_at and not newest.bad):
        return None
    if newest.bad:
        why = "marked bad" if newest.mark == "bad" else f"rejected: {newest.reason}"
        return BadCheckpoint(f"{newest.name} is {why}; go back to a good one with `ckptsync pull`.")
    if newest.status == "intact" and syncer.run.settings.require == "verified":
        return BadCheckpoint(f"{newest.name} is intact but not verified: {(newest.reason or '').rstrip('.')}.")
    if newest.status == "pending" and any(job.entry.folder == newest.folder for job in syncer.planner.jobs):
        if newest.is_stored:
            return BadCheckpoint(f"{newest.name} is stored, but its checks are not finished; push it again.")
        if not syncer.planner.has_done_its_share(newest.folder):
            return Unreachable(f"{newest.name} did not reach the Hub; send it with `ckptsync push`.")
    return None


def _newest(syncer: Syncer, scope: set[str] | None = None) -> Entry | Held | None:
    source, local = syncer.source, syncer.planner.local
    in_scope = {s: e for s, e in local.items() if scope is None or s in scope or e.is_stored}
    stat_hash = max(in_scope, key=lambda stat_hash: in_scope[stat_hash].order, default=None)
    held = [h for h in source.held if not (stat_hash and h.ready_at and scope is not None)]
    if stat_hash is None:
        return max(held, key=lambda h: (h.step or 0, h.saved_at), default=None)
    entry = in_scope[stat_hash]
    saved_at = source.found[stat_hash].saved_at if stat_hash in source.found else entry.saved_at

    def is_newer(other: Held) -> bool:
        # Within one copy, file times say nothing.
        if (
            other.step is not None
            and entry.step is not None
            and source.bursts.get(stat_hash) == source.bursts.get(other.stat_hash)
        ):
            return other.step >= entry.step
        return other.saved_at >= saved_at

    return max(filter(is_newer, held), key=lambda h: h.saved_at, default=entry)


def _settle(syncer: Syncer) -> None:
    """Waits until all that is whole has lain still, so that the newest is among the first to be sent."""
    syncer.survey()
    for _ in range(2):
        if times := [held.ready_at for held in syncer.source.held if held.ready_at]:
            pause = max(0, max(times) - time.time())
            if pause > 1:
                syncer.run.log.info("waiting for the newest to lie still", seconds=round(pause))
            syncer.run.store.client.sleep(pause + 0.01)
            syncer.survey()


def _check_metric(syncer: Syncer) -> None:
    entries = [*syncer.planner.unsent, *syncer.run.ledger.checkpoints.values()]
    # Only the node that holds the trainer's state file knows the metrics.
    if not syncer.run.settings.node:
        pruning.check_metric(entries, syncer.run.rules.metric)


def _audit(syncer: Syncer) -> None:
    """A push that has nothing to send still makes sure that the Hub has what it is said to have."""
    newest, store = _newest(syncer), syncer.run.store
    if isinstance(newest, Entry) and newest.good and not newest.removed_at:
        try:
            sound = not store.lacks(newest.folder, store.manifest(newest).payloads)
        except Damaged:
            sound = False
        if not sound:
            syncer.planner.doubted.add(newest.folder)
            syncer.survey()


def _rehearsal(syncer: Syncer) -> Pushed:
    run = syncer.run
    while unknown := next((job.candidate for job in syncer.planner.jobs if job.kind == "identify"), None):
        syncer.recogniser.identify(syncer.source.without_secrets(unknown))
        syncer.survey()
    hoped = [entry.replace(status="intact") for entry in syncer.planner.unsent]
    plan = [run.planned(decision) for decision in retention.plan([*run.ledger.listed(), *hoped], run.rules)]
    return Pushed(
        sent=[row.name for row in plan if row.keep and not row.digest],
        removed=[row.name for row in plan if not row.keep and row.digest],
        waiting=[Waiting(held.name, held.reason) for held in syncer.source.held],
        notes=sorted(syncer.source.notes),
        plan=[row if row.digest else dataclasses.replace(row, status="pending", path="") for row in plan],
    )


def _result(syncer: Syncer) -> Pushed:
    run, newest = syncer.run, _newest(syncer)
    folders = {entry.folder for entry in syncer.judged} | ({newest.folder} if isinstance(newest, Entry) else set())
    notes = sorted(syncer.source.notes)
    waiting = syncer.waiting()
    if isinstance(newest, Entry) and not newest.is_stored and newest.name not in {row.name for row in waiting}:
        notes.append(f"{newest.name} is not sent, since no rule would keep it")
    return Pushed(
        checkpoints=[run.checkpoint(e) for e in newest_first(run.ledger.checkpoints.values()) if e.folder in folders],
        sent=[entry.name for entry in syncer.sent],
        removed=[entry.name for entry in run.removed],
        waiting=waiting,
        notes=notes,
        bytes_reclaimed=run.store.reclaimed,
        history_kept=run.store.why_history_stays(run.rules) if run.removed else None,
    )
