"""What the end of one job means for the next: when to try again, and which lane pauses. It is pure."""

import dataclasses
import math
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Self

from ckptsync.engine.jobs import CheckpointJob, Chore, Job, Lane, Outcome, RetryState
from ckptsync.errors import BadCheckpoint, QuotaFull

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
        elif job is Chore.TIDY and outcome in _GOT_THROUGH:
            # It runs only when no other job is left to try, so no other would ever clear the check lane's failure.
            failures.clear()
        elif job is not Chore.REFRESH and outcome in _GOT_THROUGH:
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
