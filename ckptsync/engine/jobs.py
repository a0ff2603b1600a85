"""The kinds of work that the engine does, and what the end of one job means for the next. All of it is pure."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Self

from ckptsync.errors import BadCheckpoint, QuotaFull
from ckptsync.model.entry import Entry


@dataclass(frozen=True)
class CheckpointJob:
    """Work on one checkpoint."""

    key: str
    """The stat hash of its local files or, if there are none, its stored folder."""
    entry: Entry
    """Its entry in the ledger, or an `Unsent` one."""
    takes_turns: bool = field(default=False, kw_only=True)
    """The rules keep it whatever comes later, so it must not starve behind a stream of newer checkpoints."""


@dataclass(frozen=True)
class Compare(CheckpointJob):
    """Find out whether the store has had these files before."""

    lookalikes: tuple[Entry, ...]


@dataclass(frozen=True)
class Upload(CheckpointJob):
    """The pipeline's first half: send the bytes, and publish them."""


@dataclass(frozen=True)
class Check(CheckpointJob):
    """The pipeline's second half: read back, check, record the verdict and prune."""


@dataclass(frozen=True)
class CheckFromStore(CheckpointJob):
    """Download and check a pending checkpoint that is not on this machine."""


class Maintenance(Enum):
    """Work on the run as a whole."""

    REFRESH = auto()
    """Read the ledger, so that the plan knows what other writers have done."""
    TIDY = auto()
    """Store attached files and rules, look for damage, and finish a prune that was cut short."""
    DELETE_LOCAL = auto()


Job = CheckpointJob | Maintenance


class Lane(Enum):
    """A run has one job at a time in each, so its uploads never wait for its checks."""

    UPLOAD = auto()
    CHECK = auto()

    @classmethod
    def of(cls, job: Job) -> "Lane":
        return cls.CHECK if isinstance(job, Check | CheckFromStore) or job is Maintenance.DELETE_LOCAL else cls.UPLOAD


class Outcome(Enum):
    """How a job ended."""

    PROGRESSED = auto()
    """It got a step further, and the next may follow at once."""
    HALFWAY = auto()
    """A part's bytes are up. Nothing is stored until its check has run, so earlier failures still count."""
    FINISHED = auto()
    """It did all that can be done for now. If it is still wanted, as when the GPU was busy, it waits for a while."""
    CANCELLED = auto()
    SOURCE_CHANGED = auto()
    """Its files changed, so nothing that it found counts."""
    REMEDIED = auto()
    """It failed, and has removed what may have been the cause. The next try is its last."""
    FAILED = auto()
    """The store or this machine failed, so its whole lane pauses."""
    STUCK = auto()
    """Something is wrong with this one checkpoint. The others go on."""


@dataclass(frozen=True)
class RetryState:
    """When a checkpoint's job is tried again, and why."""

    name: str
    outcome: Outcome
    tries: int = 1
    retry_at: float = 0
    problem: BadCheckpoint | None = None
    """For `STUCK`, what is wrong."""
    met_full_quota: bool = False


_GOT_THROUGH = (Outcome.PROGRESSED, Outcome.FINISHED, Outcome.STUCK)
_WAITS = (Outcome.FINISHED, Outcome.STUCK)
_IS_REMEMBERED = (*_WAITS, Outcome.REMEDIED, Outcome.FAILED)


@dataclass(frozen=True)
class Failure:
    """Why a lane's last job failed, and how long the lane pauses."""

    error: Exception
    pause: float
    until: float


@dataclass(frozen=True)
class Attempts:
    """All that is remembered of one run's earlier jobs."""

    retries: Mapping[str, RetryState] = field(default_factory=dict)
    """By the job's key."""
    failures: Mapping[Lane, Failure] = field(default_factory=dict)
    """In the order in which they came."""

    def after(self, job: Job, outcome: Outcome, error: Exception | None, now: float, backoff: float) -> "Attempts":
        """Takes in the end of a job. `backoff` scales every wait: 0 tries again at once, and infinity never."""
        retries, failures, lane = dict(self.retries), dict(self.failures), Lane.of(job)
        if isinstance(job, CheckpointJob) and outcome in _IS_REMEMBERED:
            tries = 1 + (retries[job.key].tries if job.key in retries else 0)
            wait = backoff * min(2 ** min(tries, 10) / 10, 12) if outcome in _WAITS else 0
            problem = error if outcome is Outcome.STUCK and isinstance(error, BadCheckpoint) else None
            retries[job.key] = RetryState(
                job.entry.name, outcome, tries, now + wait, problem, isinstance(error, QuotaFull)
            )
        elif isinstance(job, CheckpointJob) and outcome is Outcome.PROGRESSED:
            retries.pop(job.key, None)
        if error and outcome is Outcome.FAILED:
            pause = longer(failures[lane].pause if lane in failures else 0, backoff)
            wait = math.inf if backoff == math.inf else max(pause, getattr(error, "retry_after", 0) if backoff else 0)
            failures[lane] = Failure(error, pause, now + wait)
        elif job is Maintenance.TIDY and outcome in _GOT_THROUGH:
            # It runs only when no other job is left to try, so no other would ever clear the check lane's failure.
            failures.clear()
        elif job is not Maintenance.REFRESH and outcome in _GOT_THROUGH:
            failures.pop(lane, None)
        return Attempts(retries, failures)

    def due_at_once(self) -> Self:
        """Returns these with every wait over, for one last try."""
        retries = {key: dataclasses.replace(retry, retry_at=0) for key, retry in self.retries.items()}
        failures = {lane: dataclasses.replace(failure, until=0) for lane, failure in self.failures.items()}
        return dataclasses.replace(self, retries=retries, failures=failures)

    def only(self, keys: Collection[str]) -> Self:
        """Returns these without the jobs that are no longer wanted."""
        return dataclasses.replace(self, retries={key: retry for key, retry in self.retries.items() if key in keys})


def longer(pause: float, most: float) -> float:
    """The next in a row of pauses: 1 s, 2 s, 4 s and so on."""
    return min(max(2 * pause, 1), most)


@dataclass(frozen=True)
class MaintenanceDue:
    """Which maintenance is due, and why."""

    must_tidy: bool = False
    """Nothing shows what is left to do: the process has just started or is about to end, or a job has failed."""
    has_leftovers: bool = False
    """The ledger showed something to tidy when the last job on a checkpoint ended."""
    ask_at: float = math.inf
    """When to look whether other nodes have sent their parts."""
    pause: float = 0
    may_delete_local: bool = False
    """A job has ended that may have made a local copy needless."""

    @property
    def tidy_at(self) -> float:
        return 0 if self.must_tidy or self.has_leftovers else self.ask_at

    def after(
        self, job: Job, outcome: Outcome, now: float, backoff: float, *, needs_tidy: bool, awaits_other_nodes: bool
    ) -> "MaintenanceDue":
        """Takes in the end of a job, and what the ledger shows now."""
        if outcome is Outcome.FAILED:
            may_delete_local = self.may_delete_local and job is not Maintenance.DELETE_LOCAL
            return dataclasses.replace(self, must_tidy=True, may_delete_local=may_delete_local)
        if job is Maintenance.REFRESH:
            return self
        if job is Maintenance.DELETE_LOCAL:
            return dataclasses.replace(self, may_delete_local=False)
        tidied = job is Maintenance.TIDY
        pause = longer(self.pause if tidied else 0, backoff)
        return MaintenanceDue(
            must_tidy=self.must_tidy and not tidied,
            # What a tidy has left, such as a checkpoint whose manifest is damaged, another would leave too.
            has_leftovers=needs_tidy and not tidied,
            ask_at=now + pause if awaits_other_nodes and backoff < math.inf else math.inf,
            pause=pause,
            may_delete_local=self.may_delete_local or not isinstance(job, Upload),
        )
