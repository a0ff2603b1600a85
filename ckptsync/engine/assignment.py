"""What a job is given when it starts."""

from dataclasses import dataclass

from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.jobs import CheckpointJob
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.model.ledger import Entry
from ckptsync.run import Task
from ckptsync.run.comparing import Backlog
from ckptsync.source.candidate import Files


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
        """The other checkpoints that are ready here and not on the Hub, newest first."""
        return [entry for entry in self.plan.unsent if entry.folder != job.key]

    def at_hand(self, job: CheckpointJob) -> Backlog:
        """All that this machine has to compare the job's checkpoint with."""
        situation, files = self.situation, {}
        same = {key: match.entry for key, match in situation.matches.items() if match.relation == "same"}
        for key, found in situation.snapshot.found.items():
            if key in same:
                files[same[key].folder] = Files.of(found).in_its_folder()
        for key, local in situation.local.items():
            files[key] = local.files.in_its_folder()
            if key in same:
                files[same[key].folder] = files[key]
        return Backlog(self.backlog(job), files)
