"""One checkpoint's way from its local files to its verdict: upload, publish, read back, check, record.

`multinode` extends `Pipeline` and `Publisher` for a node's part.
"""

import contextlib
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Check, CheckpointJob, Outcome, Upload
from ckptsync.engine.late_facts import with_late_facts, with_late_metrics
from ckptsync.engine.plan import Plan, Uploads, choose_by_the_rules
from ckptsync.engine.situation import Situation
from ckptsync.errors import BadCheckpoint, Cancelled
from ckptsync.hooks.attached_files import Attachments
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.model.manifest import Payload, carried, digest
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import ReadBack, Verdict
from ckptsync.results import Waiting
from ckptsync.run import Run, Task, provenance, pruning, upload, verdicts
from ckptsync.run.comparing import Backlog
from ckptsync.run.download import BadCopy
from ckptsync.run.events import Sent
from ckptsync.run.readback import Proof
from ckptsync.run.upload import Sender
from ckptsync.run.verdicts import Checks, Findings, Subject
from ckptsync.source.candidate import Files
from ckptsync.source.notes import Notes
from ckptsync.source.spool import Spool
from ckptsync.store.journal import Change, Edit, chained


@dataclass(frozen=True)
class Assignment:
    """A job's own task, and the engine's view at its start. A job sees nothing else of the engine."""

    task: Task
    situation: Situation
    plan: Plan
    is_alone: bool = False
    """The run has no other job in flight, so this one may begin its checks while it uploads."""
    head_start: HeadStart | None = None
    """For an upload that was begun during the quiet time."""

    def backlog(self, job: CheckpointJob) -> list[Entry]:
        """The other checkpoints that are ready here and not stored, newest first."""
        return [entry for entry in self.plan.unsent if entry.folder != job.key]

    def at_hand(self, job: CheckpointJob) -> Backlog:
        """All that this machine has to compare the job's checkpoint with."""
        situation = self.situation

        def files_of(entry: Entry) -> Files | None:
            # It may have been listed since the job began.
            key = situation.copies.get(entry.folder) or (
                entry.stat_hashes[0] if len(entry.stat_hashes) == 1 else entry.folder
            )
            if local := situation.local.get(key):
                return local.files.in_its_folder()
            return Files.of(found).in_its_folder() if (found := situation.snapshot.found.get(key)) else None

        return Backlog(self.backlog(job), files_of)


class SourceChanged(Exception):
    """The files changed under a job, so nothing that it found counts."""


class Pipeline(ABC):
    """`upload` runs in the upload lane, and `check` in the check lane. One thread has it at a time.

    A complete checkpoint and one node's part differ only in how their files enter the run's record.
    """

    entry: Entry | None = None
    """Its entry in the ledger, once it is listed. A node's part gets none."""

    def __init__(self, run: Run, task: Task, spool: Spool, job: CheckpointJob, files: Files, subject: Subject) -> None:
        self.task, self.job, self.files = task, job, files
        self._run, self._subject, self._name = run, subject, job.entry.name
        self._checks = Checks(self._name, subject, run, task)
        self._proof = Proof(run, task, self._name, subject.folder, spool.bases)
        self._sender = Sender(run, job.entry, files, spool)
        self._payloads: dict[str, Payload] = {}
        self._slimmed: Mapping[str, Payload] = {}
        self._folder = ""
        self._is_new = False

    @abstractmethod
    def publish(self, *, repair: bool) -> str:
        """Gives the files their stored paths, and returns their folder. `repair` stores them over a bad copy."""

    @abstractmethod
    def is_still_stored(self) -> bool:
        """Asks the store. Another writer may have pruned the checkpoint, or joined the part."""

    @abstractmethod
    def conclude(self, read_back: ReadBack, findings: Findings, assignment: Assignment) -> Outcome:
        """Records what the checks found."""

    def contents(self) -> dict[str, Payload | bytes]:
        """Returns what a commit must carry. Small files are read for it, so they must not have changed."""
        contents = {name: carried(self.files.folder / name, payload) for name, payload in self._payloads.items()}
        self.ensure_unchanged()
        return contents

    def ensure_unchanged(self) -> None:
        if not self.files.is_unchanged():
            raise SourceChanged

    def upload(self, assignment: Assignment) -> None:
        """Sends the bytes and, unless they are a part, lists the checkpoint as pending."""
        self.send(assignment)
        if not self._subject.is_part:
            self._publish_new()

    def send(self, assignment: Assignment) -> None:
        self._is_new = True
        if assignment.is_alone:
            self._checks.start_early()
        self._proof.inherit()
        self._send(self._subject.scanned, head_start=assignment.head_start)

    def resume(self, entry: Entry) -> None:
        """Takes the place of `upload` for a checkpoint that is listed. Only missing files are sent again."""
        self._folder, lacking = entry.place, self._subject.scanned
        with contextlib.suppress(Damaged):
            manifest = self._run.store.manifest(entry, afresh=True)
            self._payloads, self._slimmed = dict(manifest.payloads), manifest.slimmed or {}
            lacking = self._run.store.lacks(entry.place, self._payloads)
            if entry.good and not lacking:
                method = self._run.store.document(Verdict, entry.verdict_path).read_back.method
                for payload in self._payloads.values():
                    self._proof.accept(payload, sampled=method == "sampled")
        if lacking:
            self._repair(lacking)

    def check(self, assignment: Assignment) -> Outcome:
        """Reads the stored copy back while the checks run, repairs it once if need be, and records the verdict."""
        if not (findings := self.examine()):
            return Outcome.PROGRESSED
        outcome = self.conclude(self._proof.record, findings, assignment)
        # A link does not survive an overwrite in place, which is how a name with no number is saved again.
        is_numbered = bool(assignment.situation.local[self.job.key].candidate.number)
        self._sender.keep_bases(self._payloads, may_link=is_numbered)
        return outcome

    def examine(self) -> Findings | None:
        """Returns `None` if it has been removed meanwhile."""
        self._checks.start()
        if self._is_new:
            # Another checkpoint may have been proved while this one waited.
            self._proof.inherit()
        if self._subject.is_part:
            self._publish_new()
        if bad := self._proof.finish(self._folder, self._payloads):
            if not self.is_still_stored():
                return None
            self._run.log.warning("sending a bad copy again", checkpoint=self._name, file=bad[0])
            self._repair(bad)
            if bad := self._proof.finish(self._folder, self._payloads):
                raise BadCopy(self._name, bad[0])
        findings = self._checks.result()
        self.ensure_unchanged()
        return findings

    def _send(self, names: Collection[str], *, afresh: bool = False, head_start: HeadStart | None = None) -> None:
        files = self.files
        total = sum(files.stats[name].size for name in names)
        self._run.log.info("sending", checkpoint=self._name, bytes=total)
        control = self.task.begin("sending", self._name, total)
        sent = head_start.take_over(files, control, self._proof.read_early) if head_start else {}
        self._payloads |= {name: sent[name] for name in names if name in sent}
        # A repair keeps a checkpoint in the form that it has, since others may need its packs.
        pack = bool(listed.packed_bytes if (listed := self.entry) else self._run.rules.pack)
        left = [name for name in names if name not in sent]
        self._payloads |= self._sender.send(left, control, self._proof.read_early, pack=pack, afresh=afresh)

    def _publish_new(self) -> None:
        self._folder = self.publish(repair=False)
        self.announce()

    def announce(self) -> None:
        self._run.announce(Sent(self.job.entry, sum(p.stored.bytes for p in self._payloads.values())))

    def _repair(self, names: Collection[str]) -> None:
        self._send(names, afresh=True)
        self._folder = self.publish(repair=True)


class Publisher:
    """Every question on which the number of nodes has a bearing. The engine asks them here, and nowhere else.

    `begin` and `tidy` run on a job's thread. The other methods make no request.
    """

    sees_all_files = True
    """Whether what this machine has of a checkpoint is all that there is."""

    def __init__(self, run: Run, starts: Sequence[Segment] = ()) -> None:
        """`starts` are those of the trainer, if it is ours. Another thread may replace them."""
        self.run, self.starts, self.notes = run, starts, Notes(run.log)

    def recognised(self, situation: Situation) -> Mapping[str, Match]:
        """Returns those of the matches that show their files to be stored."""
        return situation.matches

    def choose(self, situation: Situation, unsent: Sequence[Entry]) -> Uploads:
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

    def tidy(self, task: Task, situation: Situation) -> None:
        """Stores attached files, late metrics and rules, looks for damage, and finishes a prune that was cut short."""
        if not self.run.ledger.checkpoints:
            return
        attachments = Attachments.of_the_source(self.run, task, self.notes)

        def edit(ledger: Ledger) -> Change | None:
            scored = provenance.with_endings(
                self.run, with_late_facts(ledger, self.run.settings, situation), self.starts
            )
            change = attachments.added_to(Change("Update attached files", scored))
            return change if change.ledger != ledger else None

        self.run.update(edit)
        pruning.prune(self.run, task)

    def awaits_other_nodes(self, ledger: Ledger) -> bool:
        """Whether the store must be asked now and then, though nothing changes on this machine."""
        return False

    def waiting(self, ledger: Ledger) -> list[Waiting]:
        """The checkpoints that are stored in part."""
        return []

    def problems(self) -> Mapping[str, BadCheckpoint]:
        """By name, why a checkpoint's parts cannot be joined."""
        return {}


class CheckpointPipeline(Pipeline):
    """Lists a checkpoint as pending as soon as its bytes are up. Its verdict is a later commit."""

    def __init__(
        self, publisher: Publisher, job: CheckpointJob, files: Files, assignment: Assignment, spool: Spool
    ) -> None:
        subject = Subject(files.folder, files.stats, files.stats, beside=publisher.folder_of(job.entry), key=job.key)
        super().__init__(publisher.run, assignment.task, spool, job, files, subject)
        self._starts, self._notes = publisher.starts, publisher.notes
        self._roles = assignment.situation.local[job.key].candidate.roles
        self.entry = job.entry if isinstance(job, Check) else None

    def publish(self, *, repair: bool) -> str:
        return self.find_in(self._run.update(self.listing(repair=repair)))

    def listing(self, *, repair: bool = False, with_attachments: bool = True) -> Edit:
        run, save, payloads = self._run, self.entry or self.job.entry, self._payloads
        identity = digest({**payloads, **self._slimmed})
        if self.entry and self.entry.digest != identity:
            raise Damaged(f"The local {save.name} is not what was stored under that name; mark that one bad.")
        attachments, contents = (
            Attachments.of_the_source(run, self.task, self._notes) if with_attachments else None,
            self.contents(),
        )

        def edit(ledger: Ledger) -> Change | None:
            twin = upload.find_twin(ledger, save, identity)
            is_listed_already, was_pruned_meanwhile = twin and not repair, repair and not twin
            if is_listed_already or was_pruned_meanwhile:
                return None
            upload.ensure_bases_stay(run, ledger, payloads)
            # The folder that the files were sent to is taken only if a try that got no answer has been removed since.
            ours = self._sender.folder if self._sender.folder not in ledger.checkpoints else None
            folder, files = twin.folder if twin else ours, {**payloads, **self._slimmed}
            manifest = upload.new_manifest(run, ledger, twin or save, files, self._roles, folder)
            manifest = manifest.replace(lies_in=twin.lies_in) if twin else manifest
            manifest = manifest.without(self._slimmed)
            manifest = manifest if run.settings.allow_secrets or repair else manifest.replace(was_searched=True)
            change = upload.listing(run, ledger, manifest, contents, self._starts)
            return attachments.added_to(change) if attachments else change

        return edit

    def find_in(self, ledger: Ledger) -> str:
        """Takes note of its entry there, and returns its folder."""
        if not (
            entry := upload.find_twin(ledger, self.entry or self.job.entry, digest({**self._payloads, **self._slimmed}))
        ):
            raise Cancelled
        self.entry, self._folder = entry, entry.place
        if entry.slimmed_files:
            self._slimmed = self._run.store.manifest(entry).slimmed or {}
            self._payloads = {name: file for name, file in self._payloads.items() if name not in self._slimmed}
        return entry.place

    def is_still_stored(self) -> bool:
        return bool(self.entry and self._run.refresh().still_listed(self.entry))

    def conclude(self, read_back: ReadBack, findings: Findings, assignment: Assignment) -> Outcome:
        return record_and_prune(self._run, self.task, [self.judge(findings, assignment)], assignment.situation)

    def judge(self, findings: Findings, assignment: Assignment) -> tuple[Entry, Verdict]:
        assert self.entry
        local = assignment.situation.local[self.job.key]
        entry = self.entry.replace(metrics=self.entry.metrics | local.save.metrics)
        [entry] = with_late_metrics([entry], self._run.rules.metric, self._run.settings, assignment.situation.snapshot)
        verdict = verdicts.verdict_on(
            self._run, self.task, entry, self._proof.record, findings, assignment.at_hand(self.job)
        )
        self.task.progress(None)
        return entry, verdict


def record_and_prune(run: Run, task: Task, judged: Sequence[tuple[Entry, Verdict]], situation: Situation) -> Outcome:
    """Stores the verdicts and, in the same commit, unlists what they displace. The outcome is the first one's."""
    recording = chained([verdicts.recording(run, entry, verdict) for entry, verdict in judged])

    def edit(ledger: Ledger) -> Change | None:
        if not (change := recording(ledger)):
            return None
        scored = with_late_facts(change.ledger, run.settings, situation)
        return pruning.with_removals(run, dataclasses.replace(change, ledger=scored))

    entry, verdict = judged[0]
    current = run.ledger.still_listed(entry)
    if current and not pruning.prove_bases(run, task, run.ledger.with_entries(current.with_verdict(verdict))):
        return Outcome.PROGRESSED
    run.update(edit, tidy=True)
    # If it has gone, as when the repo was made again, the plan may want it sent once more.
    if not (recorded := run.ledger.still_listed(entry)):
        return Outcome.PROGRESSED
    if recorded.status == "pending":
        raise BadCheckpoint(f"{entry.name} is stored, but its checks broke down; try again.")
    return Outcome.FINISHED
