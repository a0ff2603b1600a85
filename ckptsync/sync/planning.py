"""What to do next. Retention's plan, asked about checkpoints that are not on the Hub yet, also plans their uploads."""

import contextlib
import time
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

from ckptsync import retention
from ckptsync.errors import BadCheckpoint
from ckptsync.ledger import Entry, part_id
from ckptsync.source import Candidate, Source
from ckptsync.sync import judging
from ckptsync.sync.identity import Recogniser
from ckptsync.sync.parts import is_namesake
from ckptsync.sync.placing import stand_ins
from ckptsync.sync.run import Run

_SPARE_PINS = 8
"""Checkpoints that are not wanted now, but would be if the newer ones turned out bad."""


@dataclass(frozen=True)
class Job:
    kind: Literal["identify", "send", "check"]
    entry: Entry
    """For a checkpoint that is not listed, a stand-in whose folder is its stamp."""
    candidate: Candidate | None

    @property
    def key(self) -> str:
        return self.candidate.stamp if self.candidate else self.entry.folder


@dataclass
class Setback:
    """What became of a job that was tried, and is still wanted."""

    name: str
    tries: int = 0
    retry_at: float = 0
    problem: BadCheckpoint | None = None
    went_through: bool = False
    """The last try did all that could be done for now."""


class Planner:
    def __init__(self, run: Run, source: Source, recogniser: Recogniser) -> None:
        self._run, self._source, self._recogniser = run, source, recogniser
        self.jobs: list[Job] = []
        self.unsent: list[Entry] = []
        self.local: dict[str, Entry] = {}
        """By stamp, the entry or the stand-in of each whole checkpoint in the source."""
        self.active: str | None = None
        self.setbacks: dict[str, Setback] = {}
        """By the job's key."""
        self.doubted: set[str] = set()
        """The folders whose copy on the Hub must be mended."""
        self._milestone_turn = False
        self._planned_for: object = None

    def survey(self) -> None:
        """Scans the source, plans, and pins what the plan needs. It makes no request."""
        ledger, rules = self._run.ledger, self._run.rules
        known = self._recogniser.known()
        settled = {stamp for stamp, entry in known.items() if self._is_settled(stamp, entry)}
        ready = self._source.scan(ledger.checkpoints.values(), settled - {self.active}, rules.metric)
        situation = ledger, [c.stamp for c in ready], [*self._source.found], self._recogniser.lessons, {*self.doubted}
        if self.jobs or situation != self._planned_for:
            self._planned_for = situation
            self._plan([candidate for candidate in ready if candidate.stamp not in settled], known)

    def due(self) -> list[Job]:
        return [job for job in self.jobs if self._retry_at(job) <= time.time()]

    def next(self, scope: Collection[str] | None = None) -> Job | None:
        current = {job.key for job in self.jobs}
        self.setbacks = {key: setback for key, setback in self.setbacks.items() if key in current}
        jobs = [job for job in self.due() if scope is None or job.key in scope or not job.candidate]
        sends = [job for job in jobs if job.kind == "send"]
        begun = [job for job in jobs if job.kind == "check" and job.candidate and job.entry.status == "pending"]
        if unknown := [job for job in jobs if job.kind == "identify"]:
            return unknown[0]
        if self._source.hurry:
            return max(jobs, key=lambda job: job.entry.order, default=None)
        # One that keeps failing, or that an earlier push left, must not keep newer ones off the Hub.
        if begun and (not sends or (scope is None and begun[0].key not in self.setbacks)):
            return begun[0]
        if not sends:
            return jobs[0] if jobs else None
        if self._run.settings.node:
            # Nodes of different speeds finish the same checkpoints only if each joins what the others have begun.
            return max(sends, key=lambda job: self._parts_of(job.entry))
        milestones = [job for job in sends if retention.is_milestone(job.entry, self._run.rules)]
        job = milestones[-1] if milestones and self._milestone_turn else sends[0]
        self._milestone_turn = not self._milestone_turn
        return job

    def _retry_at(self, job: Job) -> float:
        return setback.retry_at if (setback := self.setbacks.get(job.key)) else 0

    def _is_settled(self, stamp: str, entry: Entry) -> bool:
        if entry.bad or not self._recogniser.is_whole_copy(stamp, entry):
            return True
        # A tombstone stays in play, since the rules may come to want it again.
        return not entry.removed_at and not self._needs_check(entry)

    def _needs_check(self, entry: Entry) -> bool:
        if entry.status == "intact" and entry.checked_with != judging.options_id(self._run.settings):
            return entry == self._run.ledger.newest_good()
        return entry.status == "pending" or entry.folder in self.doubted

    def has_done_its_share(self, stamp: str) -> bool:
        """A share is not enough while the node is still waiting to learn, or knows, that it must send the rest."""
        setback = self.setbacks.get(stamp)
        return self._has_part(stamp) and bool(setback and setback.went_through)

    def _has_part(self, stamp: str) -> bool:
        return not self._run.ledger.parts.keys().isdisjoint(self._part_ids(stamp))

    def _parts_of(self, entry: Entry) -> int:
        return sum(is_namesake(part, entry) for part in self._run.ledger.parts.values())

    def _part_ids(self, stamp: str) -> list[str]:
        node = self._run.settings.node
        return [part_id(stamp, node, whole_view=whole) for whole in (True, False)] if node else []

    def _part_is_dealt_with(self, stamp: str, *, is_known: bool) -> bool:
        """It is stored, or was given up on. One that a person pushes by name gets another chance."""
        ids, ledger = self._part_ids(stamp), self._run.ledger
        if self._has_part(stamp):
            return ids[0] in ledger.parts
        return not (is_known or self._source.is_named or ledger.closed_parts.keys().isdisjoint(ids))

    def _plan(self, ready: list[Candidate], known: dict[str, Entry]) -> None:
        ledger, rules = self._run.ledger, self._run.rules
        listed = ledger.listed()
        parted = {c.stamp for c in ready if self._part_is_dealt_with(c.stamp, is_known=c.stamp in known)}
        holder = {known[c.stamp].folder: c for c in ready if c.stamp in known and not known[c.stamp].removed_at}
        new = {c.stamp: c for c in ready if c.stamp not in known or known[c.stamp].removed_at}
        saves = (candidate.save for candidate in new.values() if candidate.save)
        self.unsent = stand_ins(saves, ledger.checkpoints.values(), self._source, self._recogniser)
        self.local = {s: known[s] for s in self._source.found if s in known} | {e.folder: e for e in self.unsent}
        scored, unranked = self._with_scores(known)
        needed = {d.entry.folder for d in retention.plan([*listed, *scored], rules) if d.keep} | unranked
        stuck = {job.entry.folder for job in self.jobs if self._retry_at(job)} - parted
        hoped = [
            e.but(status="intact") if e.status == "pending" and e.folder not in stuck else e for e in (*listed, *scored)
        ]
        wanted = {d.entry.folder for d in retention.plan(hoped, rules) if d.keep} | unranked
        sends = [e for e in self.unsent if e.folder in wanted]
        if self._run.settings.node:
            sends += [e for e in self.unsent if e.folder in needed and e.folder not in wanted and self._parts_of(e)]
        unknown = [e for e in self.unsent if e.folder not in known and self._recogniser.suspects(new[e.folder])]
        self.jobs = [
            *(Job("identify", entry, new[entry.folder]) for entry in unknown),
            *(Job("send", e, new[e.folder]) for e in sends if e.folder not in parted),
            *(
                Job("check", entry, holder.get(entry.folder))
                for entry in listed
                if entry.folder in needed and not entry.bad and self._needs_check(entry)
                if entry.folder in holder or entry.status == "pending"
            ),
        ]
        spare = needed - parted - {entry.folder for entry in sends}
        self._pin([new[e.folder] for e in self.unsent if e.folder in spare])

    def _with_scores(self, known: dict[str, Entry]) -> tuple[list[Entry], set[str]]:
        """The unsent with the metric that another node knows, and the stamps of those that may be the best."""
        ledger, rules = self._run.ledger, self._run.rules
        if not (self._run.settings.node and rules.keep_best) or any(rules.metric in e.metrics for e in self.unsent):
            return self.unsent, set()
        scored = {
            e.folder: e.but(metrics=known[e.folder].metrics) if e.folder in known else ledger.scored(e, rules.metric)
            for e in self.unsent
        }
        return [scored[e.folder] or e for e in self.unsent], {stamp for stamp, entry in scored.items() if not entry}

    def _pin(self, spare: list[Candidate]) -> None:
        source = self._source
        wanted = list({job.key: job.candidate for job in self.jobs if job.candidate}.values())
        keep = {candidate.stamp for candidate in (*wanted, *spare)} | {self.active}
        for candidate in list(source.candidates.values()):
            if candidate.save and candidate.stamp not in keep:
                source.unpin(candidate)
        names = {entry.name for entry in self._run.ledger.checkpoints.values()}
        sending = {job.key for job in self.jobs if job.kind == "send"}
        for candidate in (*wanted, *spare[:_SPARE_PINS]):
            source.pin(candidate, may_copy=candidate.stamp in sending, reused=candidate.name in names)
        protected = sorted(
            wanted[1:], key=lambda c: (bool(c.save and retention.is_milestone(c.save, self._run.rules)), c.saved_at)
        )
        with contextlib.suppress(OSError):
            source.trim([c for c in (*reversed(spare), *protected) if c.stamp != self.active])
        self.jobs = [job for job in self.jobs if not job.candidate or job.key in source.candidates]
