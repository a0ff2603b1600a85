"""The kinds of work that the engine does, and what is remembered of a job that was tried. All of it is plain data."""

from dataclasses import dataclass, field
from enum import Enum, auto

from ckptsync.errors import BadCheckpoint
from ckptsync.model.entry import Entry


@dataclass(frozen=True)
class CheckpointJob:
    """Work on one checkpoint."""

    key: str
    """The stat hash of its local files or, if there are none, its folder on the Hub."""
    entry: Entry
    """Its entry in the ledger, or an `Unsent` one."""
    takes_turns: bool = field(default=False, kw_only=True)
    """The rules keep it whatever comes later, so it must not starve behind a stream of newer checkpoints."""


@dataclass(frozen=True)
class Compare(CheckpointJob):
    """Find out whether the Hub has had these files before."""

    lookalikes: tuple[Entry, ...]


@dataclass(frozen=True)
class Upload(CheckpointJob):
    """The pipeline's first half: send the bytes, and publish them."""


@dataclass(frozen=True)
class Check(CheckpointJob):
    """The pipeline's second half: read back, check, record the verdict and prune."""


@dataclass(frozen=True)
class CheckFromHub(CheckpointJob):
    """Download and check a pending checkpoint that is not on this machine."""


class Chore(Enum):
    """Work on the run as a whole."""

    REFRESH = auto()
    """Read the ledger, so that the plan knows what other writers have done."""
    TIDY = auto()
    """Store attached files and rules, look for damage, and finish a prune that was cut short."""
    DELETE_LOCAL = auto()


Job = CheckpointJob | Chore


class Lane(Enum):
    """A run has one job at a time in each, so its uploads never wait for its checks."""

    UPLOAD = auto()
    CHECK = auto()

    @classmethod
    def of(cls, job: Job) -> "Lane":
        return cls.CHECK if isinstance(job, Check | CheckFromHub) or job is Chore.DELETE_LOCAL else cls.UPLOAD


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
    """The Hub or this machine failed, so its whole lane pauses."""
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
