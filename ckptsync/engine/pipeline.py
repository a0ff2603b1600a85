"""One checkpoint's way from its local files to its verdict: upload, publish, read back, check, record."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Collection

from ckptsync.engine.assignment import Assignment
from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.jobs import CheckpointJob, Outcome
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Payload, carried
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import ReadBack, Verdict
from ckptsync.run import Run, Task
from ckptsync.run.checking import Checks, Findings, Subject
from ckptsync.run.events import Sent
from ckptsync.run.fetching import BadCopy
from ckptsync.run.readback import Proof
from ckptsync.run.sending import Sender
from ckptsync.source.candidate import Files
from ckptsync.source.spool import Spool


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
        self._folder = ""
        self._is_new = False

    @abstractmethod
    def publish(self, *, repair: bool) -> str:
        """Gives the files their paths on the Hub, and returns their folder. `repair` stores them over a bad copy."""

    @abstractmethod
    def is_still_stored(self) -> bool:
        """Asks the Hub. Another writer may have pruned the checkpoint, or joined the part."""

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
        self._is_new = True
        if assignment.is_alone:
            self._checks.start_early()
        self._proof.inherit()
        self._send(self._subject.scanned, head_start=assignment.head_start)
        if not self._subject.is_part:
            self._publish_new()

    def resume(self, entry: Entry) -> None:
        """Takes the place of `upload` for a checkpoint that is listed. Only missing files are sent again."""
        self._folder, lacking = entry.folder, self._subject.scanned
        with contextlib.suppress(Damaged):
            self._payloads = dict(self._run.store.manifest(entry, afresh=True).payloads)
            lacking = self._run.store.lacks(entry.folder, self._payloads)
            if entry.good and not lacking:
                method = self._run.store.document(Verdict, entry.verdict_path).read_back.method
                for payload in self._payloads.values():
                    self._proof.accept(payload, sampled=method == "sampled")
        if lacking:
            self._repair(lacking)

    def check(self, assignment: Assignment) -> Outcome:
        """Reads the Hub's copy back while the checks run, repairs it once if need be, and records the verdict."""
        self._checks.start()
        if self._is_new:
            # Another checkpoint may have been proved while this one waited.
            self._proof.inherit()
        if self._subject.is_part:
            self._publish_new()
        if bad := self._proof.finish(self._folder, self._payloads):
            if not self.is_still_stored():
                return Outcome.PROGRESSED
            self._run.log.warning("sending a bad copy again", checkpoint=self._name, file=bad[0])
            self._repair(bad)
            if bad := self._proof.finish(self._folder, self._payloads):
                raise BadCopy(self._name, bad[0])
        findings = self._checks.result()
        self.ensure_unchanged()
        outcome = self.conclude(self._proof.record, findings, assignment)
        # A link does not survive an overwrite in place, which is how a name with no number is saved again.
        is_numbered = bool(assignment.situation.local[self.job.key].candidate.number)
        self._sender.keep_bases(self._payloads, may_link=is_numbered)
        return outcome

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
        self._run.announce(Sent(self.job.entry, sum(p.stored.bytes for p in self._payloads.values())))

    def _repair(self, names: Collection[str]) -> None:
        self._send(names, afresh=True)
        self._folder = self.publish(repair=True)
