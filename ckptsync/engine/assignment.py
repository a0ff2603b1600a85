"""What a job is given when it starts."""

from dataclasses import dataclass

from ckptsync.engine.jobs import CheckpointJob
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.model.ledger import Entry
from ckptsync.run import Task


@dataclass(frozen=True)
class Assignment:
    """A job's own task, and the engine's view at its start. A job sees nothing else of the engine."""

    task: Task
    situation: Situation
    plan: Plan
    is_alone: bool = False
    """The run has no other job in flight, so this one may begin its checks while it uploads."""

    def backlog(self, job: CheckpointJob) -> list[Entry]:
        """The other checkpoints that are ready here and not on the Hub, newest first."""
        return [entry for entry in self.plan.unsent if entry.folder != job.key]
