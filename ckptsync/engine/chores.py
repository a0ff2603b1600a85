"""When the work on a run as a whole is due. It is pure."""

import dataclasses
import math
from dataclasses import dataclass

from ckptsync.engine.attempts import longer
from ckptsync.engine.jobs import Chore, Job, Outcome, Upload


@dataclass(frozen=True)
class Chores:
    """Which chores are due, and why."""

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
    ) -> "Chores":
        """Takes in the end of a job, and what the ledger shows now."""
        if outcome is Outcome.FAILED:
            may_delete_local = self.may_delete_local and job is not Chore.DELETE_LOCAL
            return dataclasses.replace(self, must_tidy=True, may_delete_local=may_delete_local)
        if job is Chore.REFRESH:
            return self
        if job is Chore.DELETE_LOCAL:
            return dataclasses.replace(self, may_delete_local=False)
        tidied = job is Chore.TIDY
        pause = longer(self.pause if tidied else 0, backoff)
        return Chores(
            must_tidy=self.must_tidy and not tidied,
            # What a tidy has left, such as a checkpoint whose manifest is damaged, another would leave too.
            has_leftovers=needs_tidy and not tidied,
            ask_at=now + pause if awaits_other_nodes and backoff < math.inf else math.inf,
            pause=pause,
            may_delete_local=self.may_delete_local or not isinstance(job, Upload),
        )
