"""How a machine that has complete checkpoints publishes them. `multinode` extends this for parts."""

import dataclasses
from collections.abc import Mapping, Sequence
from pathlib import Path

from ckptsync.engine.assignment import Assignment
from ckptsync.engine.attaching import Attachments, with_late_facts
from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Check, CheckpointJob, Outcome, Upload
from ckptsync.engine.pipeline import Pipeline
from ckptsync.engine.plan import Choice, choose_by_the_rules
from ckptsync.engine.situation import Situation
from ckptsync.errors import BadCheckpoint, Cancelled
from ckptsync.hub import Change
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.model.manifest import digest
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import ReadBack, Verdict
from ckptsync.results import Waiting
from ckptsync.run import Run, Task, pruning, publishing, verdicts
from ckptsync.run.checking import Findings, Subject
from ckptsync.source.candidate import Files
from ckptsync.source.notes import Notes
from ckptsync.source.scanner import Snapshot
from ckptsync.source.spool import Spool


class Publisher:
    """Every question on which the number of nodes has a bearing. The engine asks them here, and nowhere else.

    `begin` and `tidy` run on a job's thread. The other methods make no request.
    """

    sees_all_files = True
    """Whether what this machine has of a checkpoint is all that there is."""

    def __init__(self, run: Run, segment: Segment | None = None) -> None:
        self.run, self.segment, self.notes = run, segment, Notes(run.log)

    def recognised(self, situation: Situation) -> Mapping[str, Match]:
        """Returns those of the matches that show their files to be stored."""
        return situation.matches

    def choose(self, situation: Situation, unsent: Sequence[Entry]) -> Choice:
        return choose_by_the_rules(situation, unsent)

    def begin(self, job: Upload, files: Files, assignment: Assignment, spool: Spool) -> Pipeline | None:
        """Decides which of the files to send. `None` means that there are none."""
        return CheckpointPipeline(self, job, files, assignment, spool)

    def folder_of(self, entry: Entry) -> Path | None:
        """The folder in which the trainer saved a checkpoint."""
        source = self.run.settings.source
        return source and (source.parent if source.name == entry.name else (source / entry.name).parent)

    def needs_tidy(self, ledger: Ledger) -> bool:
        return not pruning.is_done(ledger)

    def tidy(self, task: Task, snapshot: Snapshot) -> None:
        """Stores attached files, late metrics and rules, looks for damage, and finishes a prune that was cut short."""
        if not self.run.ledger.checkpoints:
            return
        attachments = Attachments(self.run, task, self.notes)

        def edit(ledger: Ledger) -> Change | None:
            scored = with_late_facts(ledger, self.run.settings, snapshot)
            change = attachments.added_to(Change("Update attached files", scored))
            return change if change.ledger != ledger else None

        self.run.update(edit)
        pruning.prune(self.run, task)

    def awaits_other_nodes(self, ledger: Ledger) -> bool:
        """Whether the Hub must be asked now and then, though nothing changes on this machine."""
        return False

    def waiting(self, ledger: Ledger) -> list[Waiting]:
        """The checkpoints that are on the Hub in part."""
        return []

    def problems(self) -> Mapping[str, BadCheckpoint]:
        """By name, why a checkpoint's parts cannot be joined."""
        return {}


class CheckpointPipeline(Pipeline):
    """Lists a checkpoint as pending as soon as its bytes are up. Its verdict is a later commit."""

    def __init__(
        self, publisher: Publisher, job: CheckpointJob, files: Files, assignment: Assignment, spool: Spool
    ) -> None:
        subject = Subject(files.folder, files.stats, files.stats, beside=publisher.folder_of(job.entry))
        super().__init__(publisher.run, assignment.task, spool, job, files, subject)
        self._segment, self._notes = publisher.segment, publisher.notes
        self._roles = assignment.situation.local[job.key].candidate.roles
        self.entry = job.entry if isinstance(job, Check) else None

    def publish(self, *, repair: bool) -> str:
        run, save, payloads = self._run, self.entry or self.job.entry, self._payloads
        identity = digest(payloads)
        if self.entry and self.entry.digest != identity:
            raise Damaged(f"The local {save.name} is not what was stored under that name; mark that one bad.")
        attachments, contents = Attachments(run, self.task, self._notes), self.contents()

        def edit(ledger: Ledger) -> Change | None:
            twin = publishing.find_twin(ledger, save, identity)
            is_listed_already, was_pruned_meanwhile = twin and not repair, repair and not twin
            if is_listed_already or was_pruned_meanwhile:
                return None
            publishing.ensure_bases_stay(run, ledger, payloads)
            manifest = publishing.new_manifest(
                run, ledger, twin or save, payloads, self._roles, twin.folder if twin else None
            )
            return attachments.added_to(publishing.listing(run, ledger, manifest, contents, self._segment))

        if not (entry := publishing.find_twin(run.update(edit), save, identity)):
            raise Cancelled
        self.entry = entry
        return entry.folder

    def is_still_stored(self) -> bool:
        return bool(self.entry and self._run.refresh().still_listed(self.entry))

    def conclude(self, read_back: ReadBack, findings: Findings, assignment: Assignment) -> Outcome:
        assert self.entry
        local = assignment.situation.local[self.job.key]
        entry = self.entry.replace(metrics=self.entry.metrics | local.save.metrics)
        verdict = verdicts.verdict_on(self._run, self.task, entry, read_back, findings, assignment.at_hand(self.job))
        self.task.progress(None)
        return record_and_prune(self._run, self.task, entry, verdict, assignment.situation.snapshot)


def record_and_prune(run: Run, task: Task, entry: Entry, verdict: Verdict, snapshot: Snapshot) -> Outcome:
    """Stores the verdict and, in the same commit, unlists what it displaces."""

    def and_prune(change: Change) -> Change:
        scored = with_late_facts(change.ledger, run.settings, snapshot)
        return pruning.with_removals(run, dataclasses.replace(change, ledger=scored))

    current = run.ledger.still_listed(entry)
    if current and not pruning.prove_bases(run, task, run.ledger.with_verdict(current, verdict)):
        return Outcome.PROGRESSED
    verdicts.record(run, entry, verdict, and_prune)
    # If it has gone, as when the repo was made again, the plan may want it sent once more.
    if not (recorded := run.ledger.still_listed(entry)):
        return Outcome.PROGRESSED
    if recorded.status == "pending":
        raise BadCheckpoint(f"{entry.name} is stored, but its checks broke down; try again.")
    return Outcome.FINISHED
