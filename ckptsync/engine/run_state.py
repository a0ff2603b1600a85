"""How a run stands after a turn of its engine: what waits, and what the source adds to `standing`."""

import dataclasses
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from ckptsync.config import Settings
from ckptsync.engine.jobs import CheckpointJob, Upload
from ckptsync.engine.lifecycle import LocalCheckpoint, State
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Phase, Situation
from ckptsync.errors import BadCheckpoint, Error
from ckptsync.model import lines
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.standing import Problem, SourceView, standing
from ckptsync.report.status import RunStatus, of_ledger
from ckptsync.results import Waiting


@dataclass(frozen=True)
class RunState:
    """It never changes, so any thread may keep one. Nothing here makes a request."""

    situation: Situation
    plan: Plan = dataclasses.field(default_factory=Plan)
    under_way: frozenset[str] = frozenset()
    """The keys of the jobs that are running."""
    problems: Mapping[str, BadCheckpoint] = dataclasses.field(default_factory=dict)
    """By name, what is wrong with a checkpoint that cannot get further."""
    waiting_parts: Sequence[Waiting] = ()
    notes: Sequence[str] = ()
    errors: Sequence[Exception] = ()
    """Why lanes are failing, the earliest first."""
    uploads_fail: bool = False
    is_idle: bool = False
    """No job is running, and none can start until time passes or the source changes."""
    has_read: bool = False
    """The ledger has been read, and its rules can be applied."""
    has_tried: bool = False
    """A job has ended, so the lack of an error means something."""
    read_at: float = 0
    """When the store was last seen to have the situation's ledger."""
    lines: Collection[str] = ()
    """The stored lines that the source has saves of, or has had since this process began."""
    require: str = "intact"

    @property
    def held_back(self) -> list[LocalCheckpoint]:
        found = self.situation.snapshot.found
        return [local for key, local in self.situation.local.items() if local.is_held_back and key in found]

    @property
    def quiet_until(self) -> float | None:
        """When the last quiet time ends, if one is running."""
        return max((local.ready_at for local in self.held_back if local.state is State.SETTLING), default=None)

    def saves(self) -> list[Entry]:
        """All that are ready here, or are or were in the store."""
        return [*self.plan.unsent, *self.situation.ledger.checkpoints.values()]

    def not_sent(self) -> list[str]:
        """The names of the complete checkpoints that the rules want, or may want, and that the store lacks."""
        settling = [local.name for local in self.held_back if local.state is State.SETTLING]
        unsent = {entry.folder for entry in self.plan.unsent}.difference(self.plan.delivered)
        return [*settling, *(job.entry.name for job in self._jobs if isinstance(job, Upload) and job.key in unsent)]

    def waiting(self) -> list[Waiting]:
        """Each checkpoint that has no verdict yet, with the first thing that it waits for."""
        rows = [Waiting(name, str(error).rstrip(".")) for name, error in self.problems.items()]
        rows += [*(Waiting(local.name, local.reason) for local in self.held_back), *self.waiting_parts]
        for job in (job for job in self._jobs if job.entry.status == "pending" or isinstance(job.entry, Unsent)):
            queued = "it is in the queue" if isinstance(job.entry, Unsent) else "it is stored, and waits for its checks"
            rows.append(Waiting(job.entry.name, "it is under way" if job.key in self.under_way else queued))
        rows += [Waiting(local.name, "it was saved after this push began") for local in self._too_late]
        first: dict[str, Waiting] = {}
        for row in rows:
            first.setdefault(row.name, row)
        return list(first.values())

    @cached_property
    def view(self) -> SourceView:
        unstored = (*self._unsent_problems(), *self._held_back_problems())
        return SourceView(tuple(sorted(self.lines)), unstored, self.require)

    def shortfall(self, dest: Destination) -> Error | None:
        """Why a push or a job must fail, if it must."""
        problems = standing(self.situation.ledger, self.view)
        if self.situation.is_named:
            # The push of one checkpoint has not the files to repair another.
            names = {entry.name for entry in self.situation.stored_as.values() if entry.folder in self.situation.copies}
            problems = [problem for problem in problems if problem.kind != "damaged" or problem.name in names]
        problem = next(iter(problems), None)
        return problem.as_error(str(dest)) if problem and problem.fails_a_push else None

    def _unsent_problems(self) -> Iterator[Problem]:
        """For each line that has a save here which is newer than its newest stored one."""
        stored = {entry.line: entry for entry in reversed(self.situation.ledger.listed()) if not entry.is_alias}
        wanted = {job.key for job in self._jobs}.difference(self.plan.delivered)
        ahead = (e for e in self.plan.unsent if e.line not in stored or e.is_alias or e.order > stored[e.line].order)
        for line in lines.by_line(ahead).values():
            if (newest := line[0]).folder in wanted or newest.name in self.problems:
                yield self._stuck(newest) or Problem("unsent", newest.name, since=min(entry.found_at for entry in line))
        yield from filter(None, (self._stuck(e) for e in stored.values() if e.line in self.lines and not e.good))

    def _stuck(self, entry: Entry) -> Problem | None:
        error = self.problems.get(entry.name)
        return Problem("stuck", entry.name, str(error), entry.found_at) if error else None

    def _held_back_problems(self) -> Iterator[Problem]:
        """For each series whose newest save is not ready, or came after a push began."""
        situation, found = self.situation, self.situation.snapshot.found
        held = {local.stat_hash: local for local in (*self.held_back, *self._too_late) if local.stat_hash in found}
        families = {found[key].family for key in held}
        newest: dict[str, str] = {}
        for key in (key for key in found if found[key].family in families):
            newest[found[key].family] = self._later(newest.get(found[key].family, key), key)
        for local in (held[key] for key in newest.values() if key in held):
            # A push answers for what was there when it began, and a complete save that came later is no fault.
            may_wait = situation.phase is Phase.WATCHING or (situation.scope is not None and len(held) < len(found))
            if local.state is State.INCOMPLETE or (local.is_held_back and not may_wait):
                yield Problem("incomplete", local.name, local.reason, local.save.saved_at)
            else:
                yield Problem("waiting", local.name, since=local.save.saved_at)

    def _later(self, *keys: str) -> str:
        """Of two saves of one series. Within one copy, file times say nothing."""
        found, bursts = self.situation.snapshot.found, self.situation.snapshot.bursts
        by_number = len({bursts.get(key) for key in keys}) == 1
        return max(keys, key=lambda key: (by_number and (found[key].number or ()), found[key].saved_at))

    @property
    def _too_late(self) -> list[LocalCheckpoint]:
        situation = self.situation
        if situation.scope is None:
            return []
        return [
            situation.local[key]
            for key in sorted(situation.local.keys() - situation.scope - situation.stored_as.keys())
        ]

    @property
    def _jobs(self) -> list[CheckpointJob]:
        return [*self.plan.jobs, *self.plan.later]

    def status(
        self, settings: Settings, mode: Literal["watch", "wrapper", "push"], before: RunStatus | None = None
    ) -> RunStatus:
        """Returns it as `status` shows it. `before` is the last that this process made."""
        assert settings.source
        status = RunStatus(
            dest=str(settings.dest),
            source=str(settings.source),
            mode=mode,
            view=self.view,
            waiting=[vars(row) for row in self.waiting()],
            behind_after=settings.behind,
            source_seen_until=max((found.saved_at for found in self.situation.snapshot.found.values()), default=0),
            discovery={key: getattr(settings, key) for key in ("exclude", "checkpoints", "weights_only")},
            notes=list(self.notes[:10]) if os.path.lexists(settings.source) else ["the source does not exist yet"],
        )
        status = of_ledger(status, self.situation.ledger, self.read_at)
        # Checkpoints come and go while the store is out of reach, and the wait is counted from the first of them.
        since = before.waiting_since if before and before.newest_good_at == status.newest_good_at else None
        status.problems = [
            dataclasses.replace(p, since=min(p.since, since)) if p.since and since else p for p in status.problems
        ]
        return status
