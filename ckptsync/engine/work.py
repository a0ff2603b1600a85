"""Carries out one job, and says in a report how it ended."""

import contextlib
import dataclasses
import shutil
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple

from ckptsync.engine import batches, identity
from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Check, CheckpointJob, Compare, Job, Maintenance, Outcome, Upload
from ckptsync.engine.pipeline import (
    Assignment,
    CheckpointPipeline,
    Pipeline,
    Publisher,
    SourceChanged,
    record_and_prune,
)
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.errors import BadCheckpoint, Cancelled, Error, QuotaFull
from ckptsync.hooks.delete_local import deletable, delete_local, may_be_no_save
from ckptsync.model import packs
from ckptsync.model.entry import Entry
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import Verdict
from ckptsync.run import Task, download, pruning, screening, upload, verdicts
from ckptsync.run.events import Changed
from ckptsync.source.candidate import Files
from ckptsync.source.spool import Spool
from ckptsync.store.failures import Vanished
from ckptsync.util import text


@dataclass(frozen=True)
class Report:
    """What a job hands back to the engine."""

    outcome: Outcome
    error: Exception | None = None
    match: Match | None = None
    """The stored checkpoint that its files turned out to be."""
    pipeline: Pipeline | None = None
    """From an upload, for the check lane."""
    others: Sequence[Pipeline] = ()
    """Those that were uploaded along with it."""


class Ticket(NamedTuple):
    """A job as a lane hands it out. `pipeline` is there for a check that follows its upload."""

    job: Job
    assignment: Assignment
    pipeline: Pipeline | None


class Work:
    """Carries out one run's jobs. It keeps no state, so both lanes use it at once."""

    def __init__(self, publisher: Publisher, spool: Spool) -> None:
        self._publisher, self._run, self._notes, self._spool = publisher, publisher.run, publisher.notes, spool

    def do(self, ticket: Ticket, others: Sequence[Ticket]) -> Report:
        """Never raises. The `others` share its commit, as far as they can."""
        job, assignment, pipeline = ticket
        try:
            if isinstance(job, Maintenance):
                return self._maintenance(job, assignment)
            return self._explaining_failures(job, assignment, pipeline, others)
        except Cancelled:
            return Report(Outcome.CANCELLED)
        except Exception as error:
            return Report(Outcome.FAILED, error)

    def _maintenance(self, maintenance: Maintenance, assignment: Assignment) -> Report:
        match maintenance:
            case Maintenance.REFRESH:
                self._run.refresh_unless_busy()
            case Maintenance.TIDY:
                self._publisher.tidy(assignment.task, assignment.situation)
            case Maintenance.DELETE_LOCAL:
                self._delete_local(assignment.task, assignment.situation, assignment.plan)
        return Report(Outcome.FINISHED)

    def _delete_local(self, task: Task, situation: Situation, plan: Plan) -> None:
        if any(e.folder not in situation.stored_as and not e.is_alias for e in plan.unsent) and not plan.uploads:
            self._notes.add("checkpoints that were never sent, as no rule keeps them, are not deleted here")
        snapshot, busy = situation.snapshot, [job.key for job in (*plan.jobs, *plan.later)]
        same = {key: m.entry for key, m in situation.matches.items() if m.relation == "same" and key in snapshot.found}
        if any(may_be_no_save(snapshot.found[key], entry, situation.ledger.rules) for key, entry in same.items()):
            self._notes.add(
                "checkpoints whose number is not known to be a step are not deleted here; "
                "if it is one, name it as {step} in --checkpoints"
            )
        delete_local(self._run, task, snapshot.root, deletable(snapshot, situation.ledger, same, busy), self._notes)

    def _explaining_failures(
        self, job: CheckpointJob, assignment: Assignment, pipeline: Pipeline | None, others: Sequence[Ticket]
    ) -> Report:
        local = assignment.situation.local.get(job.key)
        files = pipeline.files if pipeline else local and local.files
        try:
            if others:
                return self._batch(Ticket(job, assignment, pipeline), others)
            return self._checkpoint_job(job, assignment, pipeline)
        except (SourceChanged, Error, OSError) as error:
            if isinstance(error, SourceChanged) or (files and not files.is_unchanged()):
                self._run.announce(Changed(job.entry))
                return Report(Outcome.SOURCE_CHANGED)
            if isinstance(error, Vanished | QuotaFull):
                return self._remedy(job, assignment, error)
            if not isinstance(error, BadCheckpoint):
                raise
            self._run.log.error("stuck", checkpoint=job.entry.name, cause=str(error))
            return Report(Outcome.STUCK, error)

    def _remedy(self, job: CheckpointJob, assignment: Assignment, error: Vanished | QuotaFull) -> Report:
        retry = assignment.situation.retries.get(job.key)
        if retry and retry.outcome is Outcome.REMEDIED:
            raise self._room_needed(job.entry, error) if isinstance(error, QuotaFull) else error
        if isinstance(error, Vanished):
            self._run.backend.transfers.forget()
        else:
            with contextlib.suppress(QuotaFull):
                pruning.prune(self._run, assignment.task)
        return Report(Outcome.REMEDIED, error)

    def _room_needed(self, entry: Entry, error: QuotaFull) -> QuotaFull:
        kept = packs.storage(self._run.ledger.listed())
        return QuotaFull(
            f"{error.cause}: {entry.name} needs {text.size(entry.bytes)} ({entry.bytes} bytes) "
            f"beside the {text.size(kept)} that is kept, since keeping N needs room for N + 1; "
            "raise the quota or keep fewer."
        )

    def _checkpoint_job(self, job: CheckpointJob, assignment: Assignment, pipeline: Pipeline | None) -> Report:
        if pipeline:
            return Report(pipeline.check(assignment))
        if isinstance(job, Compare):
            one_file = assignment.situation.local[job.key].candidate.one_file
            match = identity.compare(self._run.store, self._files(job, assignment), job.lookalikes, one_file=one_file)
            return Report(Outcome.PROGRESSED, match=match)
        if isinstance(job, Upload):
            return self._upload(job, assignment)
        # What the ledger said may be old, and another writer may have finished or removed the checkpoint since.
        if self._run.refresh().still_listed(job.entry) != job.entry:
            return Report(Outcome.PROGRESSED)
        if not isinstance(job, Check):
            return self._check_from_store(job, assignment)
        # It is checked from its local files, as after a restart.
        return Report(self._member(Ticket(job, assignment, None))[0].check(assignment))

    def _batch(self, first: Ticket, others: Sequence[Ticket]) -> Report:
        if isinstance(first.job, Check):
            return Report(batches.check(self._run, self._member(first), map(self._member, others)))
        pipeline, *more = batches.upload(self._run, self._member(first), map(self._member, others))
        return dataclasses.replace(uploaded(pipeline), others=more)

    def _member(self, ticket: Ticket) -> batches.Member:
        job, assignment, pipeline = ticket
        assert isinstance(job, CheckpointJob)
        if not isinstance(pipeline, CheckpointPipeline):
            pipeline = CheckpointPipeline(self._publisher, job, self._files(job, assignment), assignment, self._spool)
            if isinstance(job, Check):
                pipeline.resume(job.entry)
        return pipeline, assignment

    def _files(self, job: CheckpointJob, assignment: Assignment) -> Files:
        local = assignment.situation.local[job.key]
        if local.files.elsewhere and isinstance(job, Upload):
            self._notes.add(f"{local.name} is sent without the state that lies outside it, as it is not in the spool")
        files = local.files if isinstance(job, Compare) else local.files.in_its_folder()
        return screening.what_may_leave(self._run, local.candidate, files, self._notes)

    def _upload(self, job: Upload, assignment: Assignment) -> Report:
        files = self._files(job, assignment)
        self._run.backend.create(self._run.settings.public)
        if not (pipeline := self._publisher.begin(job, files, assignment, self._spool)):
            return Report(Outcome.FINISHED)
        pipeline.upload(assignment)
        return uploaded(pipeline)

    def _check_from_store(self, job: CheckpointJob, assignment: Assignment) -> Report:
        """Finishes what a node that died left pending."""
        entry = job.entry
        if not self._spool.has_room(entry.bytes):
            raise BadCheckpoint(f"The spool has no room to check {entry.name}; run `ckptsync verify` on it elsewhere.")
        scratch = self._spool.scratch("fetched")
        try:
            verdict = self._download_check_and_repair(job, assignment, scratch)
            assignment.task.progress(None)
            return Report(record_and_prune(self._run, assignment.task, [(entry, verdict)], assignment.situation))
        except Damaged:
            if self._run.refresh().still_listed(entry):
                raise
            return Report(Outcome.PROGRESSED)
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _download_check_and_repair(self, job: CheckpointJob, assignment: Assignment, scratch: Path) -> Verdict:
        """A machine that has only a piece of the checkpoint can still send those files again."""
        run, task, situation = self._run, assignment.task, assignment.situation
        pieces = [found for key, found in situation.snapshot.found.items() if situation.stored_as.get(key) == job.entry]
        at_hand = {name: found.path(name) for found in pieces for name in found.files}
        entry = job.entry
        while True:
            try:
                return verdicts.download_and_check(run, task, entry, scratch, assignment.at_hand(job))
            except download.BadCopy as bad:
                file = at_hand.pop(bad.path, None)
                if not (file and (repaired := upload.repair_file(run, task, entry, bad.path, file))):
                    raise
                entry = repaired


def uploaded(pipeline: Pipeline) -> Report:
    if not pipeline.entry:
        return Report(Outcome.HALFWAY, pipeline=pipeline)
    return Report(Outcome.PROGRESSED, match=Match(pipeline.entry, "same"), pipeline=pipeline)
