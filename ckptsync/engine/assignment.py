"""What a job is given when it starts."""

from dataclasses import dataclass

from ckptsync.engine.head_start import HeadStart
from ckptsync.engine.jobs import CheckpointJob
from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.model.entry import Entry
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
        situation = self.situation

        def weights_of(entry: Entry) -> Files | None:
            key = situation.copies.get(entry.folder, entry.folder)
            if local := situation.local.get(key):
                files, roles = local.files, local.candidate.roles
            elif found := situation.snapshot.found.get(key):
                files, roles = Files.of(found), found.roles
            else:
                return None
            return files.in_its_folder().only({name for name in files.stats if roles.get(name) != "optimizer"})

        return Backlog(self.backlog(job), weights_of)
