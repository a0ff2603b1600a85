"""Keeps one source and one destination in step. `push` drives it until it is done, and `watch` for ever."""

import contextlib
import shutil
import threading
import time
from collections.abc import Collection
from pathlib import Path

from ckptsync import hub
from ckptsync.config import Settings, tuning
from ckptsync.errors import BadCheckpoint, Error, QuotaFull, UsageError
from ckptsync.hub import Change, Vanished
from ckptsync.model.ledger import Entry, Ledger, Segment
from ckptsync.model.record import Damaged, fingerprint
from ckptsync.model.verdict import Verdict
from ckptsync.results import Transfer, Waiting
from ckptsync.source import Candidate, Source
from ckptsync.source.spool import Spool, choose_home
from ckptsync.sync import fetching, parts, pruning
from ckptsync.sync.attaching import rescored
from ckptsync.sync.identity import Recogniser
from ckptsync.sync.joining import Joiner
from ckptsync.sync.planning import Job, Planner, Setback
from ckptsync.sync.run import Run
from ckptsync.sync.sending import Sender, Void
from ckptsync.sync.sharing import PartSender
from ckptsync.util import state, text


def spool_home(settings: Settings) -> Path:
    """Raises `UsageError` for settings that no syncer could start with."""
    if not settings.source:
        raise UsageError(f"The run for {settings.dest} has no source; give the folder that the trainer saves to.")
    return choose_home(settings.source, state.home(), settings.spool)


class Syncer:
    def __init__(self, run: Run, *, daemon: bool, segment: Segment | None = None) -> None:
        settings = run.settings
        home = spool_home(settings)
        self.slot = state.Slot(fingerprint([str(settings.source), hub.endpoint(), str(run.dest), settings.node]))
        spool = Spool(home / self.slot.name, settings.spool_max, settings.min_free)
        self.run, self.source = run, Source(settings, spool, hub.current_token, daemon=daemon)
        show_progress = run.progress

        def with_heartbeat(transfer: Transfer | None) -> None:
            # A push does not scan while it sends, and its pins must not look orphaned meanwhile.
            spool.heartbeat()
            show_progress(transfer)

        run.progress = with_heartbeat
        self.recogniser = Recogniser(run, self.source, self.slot.folder / "identified.json")
        self.planner = Planner(run, self.source, self.recogniser)
        self._sender = Sender(run, self.source, segment)
        self._joiner = Joiner(run, self._sender) if settings.node else None
        self._lock = threading.RLock()
        self._created = False
        self.sent: list[Entry] = []
        self.judged: list[Entry] = []

    def close(self) -> None:
        self.run.cancel.set()
        with self._lock:
            self.source.close()
        self.slot.close()

    def survey(self) -> None:
        """Safe to call from another thread while a job runs."""
        with self._lock:
            self.planner.survey()

    def has_work(self) -> bool:
        return bool(self.planner.due())

    def step(self, scope: Collection[str] | None = None) -> bool:
        """Does the most urgent job, if there is one. `scope` limits that to some stat_hashes."""
        with self._lock:
            self.survey()
            if not (job := self.planner.next(scope)):
                return False
            self.planner.active = job.key
            candidate = job.candidate and job.candidate.model_copy()
        try:
            self._attempt(job, candidate)
        finally:
            self.planner.active = None
            self.run.progress(None)
        return True

    def tidy(self) -> None:
        """What is left when no checkpoint is: attached files, rules, and a prune that was cut short."""
        run = self.run
        if self._joiner:
            self._joiner.join()
        if run.ledger.checkpoints:
            self._sender.refresh_attachments()
            run.update(self._attach_and_rescore)
            pruning.prune(run)
        self._delete_local()

    def problems(self) -> dict[str, BadCheckpoint]:
        """By name, what is wrong with a checkpoint that cannot get further. The others go on."""
        stuck = {setback.name: setback.problem for setback in self.planner.setbacks.copy().values() if setback.problem}
        return stuck | (dict(self._joiner.problems) if self._joiner else {})

    def waiting(self) -> list[Waiting]:
        rows = [(name, str(error).rstrip(".")) for name, error in self.problems().items()]
        rows += [(held.name, held.reason) for held in self.source.held] + parts.waiting(self.run.ledger)
        rows += [
            (job.entry.name, "it is under way" if job.key == self.planner.active else "it is in the queue")
            for job in self.planner.jobs
            if job.entry.status == "pending"
        ]
        first: dict[str, Waiting] = {}
        for name, reason in rows:
            first.setdefault(name, Waiting(name, reason))
        return list(first.values())

    def _attempt(self, job: Job, candidate: Candidate | None) -> None:
        setback = self.planner.setbacks.get(job.key) or Setback(job.entry.name)
        setback.went_through = False
        try:
            self._within_quota(job, candidate and self.source.without_secrets(candidate))
        except (Void, OSError, Error) as error:
            if isinstance(error, Void) or (candidate and not candidate.is_unchanged()):
                self.run.log.warning("changed while it was being sent", checkpoint=job.entry.name)
                with self._lock:
                    if job.candidate:
                        self.source.forget(job.candidate)
                return
            if not isinstance(error, BadCheckpoint):
                self.planner.setbacks[job.key] = setback
                raise
            self.run.log.error("stuck", checkpoint=job.entry.name, cause=str(error))
            setback.problem = error
        else:
            setback.problem, setback.went_through = None, True
            if job.kind == "identify":
                return
        # A job that is still wanted after this, as when the GPU was busy, must not spin.
        setback.tries += 1
        setback.retry_at = time.time() + tuning.seconds("backoff") * min(2 ** min(setback.tries, 10) / 10, 12)
        self.planner.setbacks[job.key] = setback

    def _within_quota(self, job: Job, candidate: Candidate | None) -> None:
        for last_try in (False, True):
            try:
                return self._do(job, candidate)
            except Vanished:
                if last_try:
                    raise
                self.run.store.transfers.forget()
            except QuotaFull as full:
                if last_try:
                    kept = sum(entry.bytes for entry in self.run.ledger.listed())
                    raise QuotaFull(
                        f"The Hub's storage quota is full: {job.entry.name} needs {text.size(job.entry.bytes)} "
                        f"({job.entry.bytes} bytes) beside the {text.size(kept)} that is kept, since keeping N needs "
                        "room for N + 1; raise the quota or keep fewer."
                    ) from full
                with contextlib.suppress(QuotaFull):
                    pruning.prune(self.run)
        return None

    def _do(self, job: Job, candidate: Candidate | None) -> None:
        run = self.run
        if job.kind == "identify":
            assert candidate
            return self.recogniser.identify(candidate)
        if not self._created or not run.store.exists:
            run.store.create(run.settings.public)
            self._created = True
        self._sender.refresh_attachments()
        backlog = [other for other in self.planner.unsent if other.folder != job.key]
        if not candidate:
            entry: Entry | None = self._check_from_hub(job.entry)
        elif self._joiner and job.kind == "send":
            PartSender(run, self._sender).send(candidate, job.entry, backlog)
            # Of two nodes that write at once and then read, at least one sees the other.
            run.refresh()
            entry = self._joiner.join()
        else:
            stored = job.entry if job.kind == "check" else None
            save = job.entry.replace(metrics=job.entry.metrics | (candidate.save.metrics if candidate.save else {}))
            entry = self._sender.send(candidate, save, stored, backlog)
            self.recogniser.remember(candidate.stat_hash, entry, "same")
            self.planner.doubted.discard(entry.folder)
        if job.kind == "send":
            self.sent.append(job.entry)
        if entry:
            self.judged.append(entry)
            if entry.status == "pending":
                raise BadCheckpoint(f"{entry.name} is stored, but its checks broke down; try again.")
        return self._delete_local()

    def _check_from_hub(self, entry: Entry) -> Entry | None:
        """Finishes what a node that died left pending."""
        if not self.source.has_room(entry.bytes):
            raise BadCheckpoint(f"The spool has no room to check {entry.name}; run `ckptsync verify` on it elsewhere.")
        scratch = self.source.spool.scratch("fetched")
        try:
            return self._sender.record(entry, self._examine_and_mend(entry, scratch))
        except Damaged:
            if entry.folder in {listed.folder for listed in self.run.refresh().listed()}:
                raise
            return None
        finally:
            shutil.rmtree(scratch, ignore_errors=True)

    def _examine_and_mend(self, entry: Entry, scratch: Path) -> Verdict:
        """A node that has only its own part of a checkpoint can still send those files again."""
        with self._lock:
            pieces = [f for s, f in self.source.found.items() if self.planner.local.get(s) == entry]
        at_hand = {name: found.base / name for found in pieces for name in found.files}
        while True:
            try:
                return fetching.examine(self.run, entry, scratch)
            except fetching.BadCopy as bad:
                if not (bad.path in at_hand and self._sender.mend(entry, bad.path, at_hand.pop(bad.path))):
                    raise

    def _attach_and_rescore(self, ledger: Ledger) -> Change | None:
        change = self._sender.with_attachments(Change("Update attached files", rescored(self.source, ledger)))
        return change if change.ledger != ledger else None

    def _delete_local(self) -> None:
        if not self.run.settings.delete_local or self.run.settings.node:
            return
        with self._lock:
            self.survey()
            local, found = self.planner.local, self.source.found
            good = {s: e for s, e in local.items() if s in found and e.good and not e.removed_at}
            if not good:
                return
            # The trainer resumes from its newest, whether by step or by time.
            spared = {max(good, key=lambda s: good[s].order), max(found, key=lambda s: found[s].saved_at)}
            doomed = {s: e for s, e in good.items() if s not in spared and self.recogniser.is_whole_copy(s, e)}
        for stat_hash, entry in doomed.items():
            # The ledger says that the Hub had it. Before the only other copy goes, the Hub must say that it still has.
            with contextlib.suppress(Damaged):
                if self.source.may_delete(found[stat_hash], entry.files):
                    payloads = self.run.store.manifest(entry, afresh=True).payloads
                    if not self.run.store.lacks(entry.folder, payloads):
                        self.source.delete(found[stat_hash])
