"""The engine's publishers for runs that may have parts."""

import re
import time
from collections.abc import Mapping, Sequence

from ckptsync.config import tuning
from ckptsync.config.values import Node
from ckptsync.engine.assignment import Assignment
from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Upload
from ckptsync.engine.pipeline import Pipeline
from ckptsync.engine.plan import Choice
from ckptsync.engine.publisher import Publisher
from ckptsync.engine.situation import Situation
from ckptsync.errors import BadCheckpoint
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.multinode import choosing, joining, leftovers, parts
from ckptsync.multinode.publication import PartPipeline
from ckptsync.results import Waiting
from ckptsync.run import Run, Task, pruning
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.scanner import Snapshot
from ckptsync.source.spool import Spool
from ckptsync.util.limit import Limit


class JoiningPublisher(Publisher):
    """Sends complete checkpoints, and finishes or clears away the parts that nodes have left in the run."""

    def needs_tidy(self, ledger: Ledger) -> bool:
        has_leftovers = parts.complete_saves(ledger) or leftovers.stale(ledger, self.run.store.client.now())
        return bool(has_leftovers) or super().needs_tidy(ledger)

    def tidy(self, task: Task, snapshot: Snapshot) -> None:
        self._join(task)
        leftovers.remove_stale(self.run)
        super().tidy(task, snapshot)

    def waiting(self, ledger: Ledger) -> list[Waiting]:
        return parts.waiting(ledger)

    def _join(self, task: Task) -> None:
        joining.join_all(self.run, task, self.segment)


class PartPublisher(JoiningPublisher):
    """Sends this node's part of each checkpoint, and joins the parts if it is the last."""

    sees_all_files = False

    def __init__(self, run: Run, segment: Segment | None, node: Node) -> None:
        super().__init__(run, segment)
        self._node = node
        self._joins = Limit(1)
        """Both lanes may come to join. The two fields below are replaced during a turn, and never changed."""
        self._problems: Mapping[str, BadCheckpoint] = {}
        self._troubles: frozenset[Waiting] = frozenset()

    def recognised(self, situation: Situation) -> Mapping[str, Match]:
        return choosing.recognised(situation)

    def choose(self, situation: Situation, unsent: Sequence[Entry]) -> Choice:
        return choosing.choose(situation, unsent, self._node)

    def begin(self, job: Upload, files: Files, assignment: Assignment, spool: Spool) -> Pipeline | None:
        """A node that sees a complete checkpoint sends its share first, and the rest only if it turns out it must."""
        candidate, names = assignment.situation.local[job.key].candidate, list(files.stats)
        if not candidate.part.is_piece and self._node.of > 1:
            has_share = parts.part_id(job.key, self._node, sent_all=False) in self.run.ledger.parts
            if not self._must_send_all(candidate, assignment.task, wait=has_share):
                if has_share:
                    return None
                names = parts.share({name: file.size for name, file in files.stats.items()}, *self._node)
        return PartPipeline(self, self._node, job, files, names, assignment, spool, self._join_and_prune)

    def awaits_other_nodes(self, ledger: Ledger) -> bool:
        return bool(ledger.parts)

    def problems(self) -> Mapping[str, BadCheckpoint]:
        return self._problems

    def _must_send_all(self, candidate: Candidate, task: Task, *, wait: bool) -> bool:
        """A node that sees a complete checkpoint may share its disk with the others, or just hold most of the files."""
        needs = candidate.part.needs
        numbered = [name for name in candidate.files.stats if re.search(r"\d\.\w+$|rank", name) and name not in needs]
        plainly_shared = len(needs) > 1 and not numbered
        deadline = time.monotonic() + tuning.seconds("peer")
        while True:
            ledger = self.run.ledger
            peers = [p for p in ledger.parts.values() if p.name == candidate.name and p.node != self._node.rank]
            share_is_gone = wait and parts.part_id(candidate.stat_hash, self._node, sent_all=False) not in ledger.parts
            if share_is_gone or any(candidate.stat_hash in entry.stat_hashes for entry in ledger.listed()):
                return False
            if peers:
                return all(peer.stat_hash != candidate.stat_hash for peer in peers)
            # Each disk leaves a stat hash of its own on a checkpoint.
            if (last := ledger.newest_good()) and len(last.stat_hashes) > 1:
                return True
            if plainly_shared or not wait:
                return False
            if time.monotonic() > deadline:
                return True
            self.run.store.client.sleep(1, task.cancel)
            self.run.refresh()

    def _join_and_prune(self, task: Task) -> None:
        before = self.run.ledger.parts.keys()
        self._join(task)
        if before - self.run.ledger.parts.keys():
            leftovers.remove_stale(self.run)
            pruning.prune(self.run, task)

    def _join(self, task: Task) -> None:
        """Also logs, once each, what keeps parts from being joined."""
        log = self.run.log
        with self._joins.turn(task.cancel):
            refusals = joining.join_all(self.run, task, self.segment, checked_here=True)
            # What a job of another size left behind is no fault of this one.
            problems = {part.name: problem for part, problem in refusals if part.nodes == self._node.of}
            troubles = frozenset(parts.troubles(self.run.ledger))
            for name in problems.keys() - self._problems.keys():
                log.error("stuck", checkpoint=name, cause=str(problems[name]))
            for trouble in sorted(troubles - self._troubles, key=lambda trouble: trouble.name):
                log.warning("held back", checkpoint=trouble.name, reason=trouble.reason)
            self._problems, self._troubles = problems, troubles
