"""The engine's publishers for runs that may have parts, and which of its checkpoints one node of several sends."""

import re
import time
from collections.abc import Mapping, Sequence

from ckptsync.config import tuning
from ckptsync.config.values import Node
from ckptsync.engine.identity import Match
from ckptsync.engine.jobs import Outcome, Upload
from ckptsync.engine.pipeline import Assignment, Pipeline, Publisher
from ckptsync.engine.plan import Uploads, kept_if_all_goes_well
from ckptsync.engine.situation import Situation
from ckptsync.errors import BadCheckpoint
from ckptsync.model import retention
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.multinode import join, parts
from ckptsync.multinode.parts import is_namesake, part_id
from ckptsync.multinode.pipeline import PartPipeline
from ckptsync.results import Waiting
from ckptsync.run import Run, Task, pruning
from ckptsync.source.candidate import Candidate, Files
from ckptsync.source.spool import Spool
from ckptsync.util.limit import Limit


class JoiningPublisher(Publisher):
    """Sends complete checkpoints, and finishes or clears away the parts that nodes have left in the run."""

    def needs_tidy(self, ledger: Ledger) -> bool:
        has_leftovers = parts.complete_saves(ledger) or join.stale(ledger, self.run.backend.now())
        return bool(has_leftovers) or super().needs_tidy(ledger)

    def tidy(self, task: Task, situation: Situation) -> None:
        self._join(task)
        join.remove_stale(self.run)
        super().tidy(task, situation)

    def waiting(self, ledger: Ledger) -> list[Waiting]:
        return parts.waiting(ledger)

    def _join(self, task: Task) -> None:
        join.join_all(self.run, task, self.starts)


class PartPublisher(JoiningPublisher):
    """Sends this node's part of each checkpoint, and joins the parts if it is the last."""

    sees_all_files = False

    def __init__(self, run: Run, starts: Sequence[Segment], node: Node) -> None:
        super().__init__(run, starts)
        self._node = node
        self._joins = Limit(1)
        """Both lanes may come to join. The two fields below are replaced during a turn, and never changed."""
        self._problems: Mapping[str, BadCheckpoint] = {}
        self._troubles: frozenset[Waiting] = frozenset()

    def recognised(self, situation: Situation) -> Mapping[str, Match]:
        return recognised(situation)

    def choose(self, situation: Situation, unsent: Sequence[Entry]) -> Uploads:
        return choose(situation, unsent, self._node)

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
            task.sleep(1)
            self.run.refresh()

    def _join_and_prune(self, task: Task) -> None:
        before = self.run.ledger.parts.keys()
        self._join(task)
        if before - self.run.ledger.parts.keys():
            join.remove_stale(self.run)
            pruning.prune(self.run, task)

    def _join(self, task: Task) -> None:
        """Also logs, once each, what keeps parts from being joined."""
        log = self.run.log
        with self._joins.turn(task.cancel):
            refusals = join.join_all(self.run, task, self.starts, checked_here=True)
            # What a job of another size left behind is no fault of this one.
            problems = {part.name: problem for part, problem in refusals if part.nodes == self._node.of}
            troubles = frozenset(parts.troubles(self.run.ledger))
            for name in problems.keys() - self._problems.keys():
                log.error("stuck", checkpoint=name, cause=str(problems[name]))
            for trouble in sorted(troubles - self._troubles, key=lambda trouble: trouble.name):
                log.warning("held back", checkpoint=trouble.name, reason=trouble.reason)
            self._problems, self._troubles = problems, troubles


def choose(situation: Situation, unsent: Sequence[Entry], node: Node) -> Uploads:
    """What the rules want, and what other nodes have begun: nodes of different speeds must finish the same ones."""
    ledger = situation.ledger
    scored, may_be_best = _with_metrics(situation, unsent)
    parts = {e.folder: sum(is_namesake(part, e) for part in ledger.parts.values()) for e in unsent}
    about_to_join = {key for key, count in parts.items() if count and situation.local[key].has_job}
    hoped = (e.replace(status="intact") if e.folder in about_to_join else e for e in scored)
    still_needed = retention.kept([*ledger.listed(), *hoped], ledger.rules)
    wanted = kept_if_all_goes_well(situation, scored) | may_be_best
    sent = wanted | {key for key in still_needed & parts.keys() if parts[key]}
    open_ones = [e for e in unsent if not _is_closed(e.folder, situation, node)]
    by_urgency = sorted(open_ones, key=lambda e: (-parts[e.folder], e.folder not in wanted))
    needed = retention.kept([*ledger.listed(), *scored], ledger.rules)
    return Uploads(
        uploads=[Upload(e.folder, e) for e in by_urgency if e.folder in sent],
        spare={e.folder for e in open_ones if e.folder in needed - sent},
        delivered={e.folder for e in unsent if _is_delivered(e.folder, situation, node)},
    )


def recognised(situation: Situation) -> Mapping[str, Match]:
    """Leaves out the pieces of a step that was saved again, in which this node's bytes came out the same as before."""

    def is_part_of_a_new_save(key: str, match: Match) -> bool:
        found = situation.snapshot.found.get(key)
        if not found or match.relation != "piece" or key in match.entry.stat_hashes:
            return False
        others_have_begun = any(part.name == found.name for part in situation.ledger.parts.values())
        return found.saved_at > match.entry.horizon and (situation.is_named or others_have_begun)

    return {key: match for key, match in situation.matches.items() if not is_part_of_a_new_save(key, match)}


def _with_metrics(situation: Situation, unsent: Sequence[Entry]) -> tuple[Sequence[Entry], set[str]]:
    """Returns them with the metric that another node knows, and the stat hashes of those that nobody has scored."""
    ledger = situation.ledger
    if not ledger.rules.keep_best or any(ledger.rules.metric in entry.metrics for entry in unsent):
        return unsent, set()

    def scored(entry: Entry) -> Entry | None:
        tombstone = situation.stored_as.get(entry.folder)
        return entry.replace(metrics=tombstone.metrics) if tombstone else parts.with_metric(entry, ledger)

    known = {entry.folder: scored(entry) for entry in unsent}
    return [known[entry.folder] or entry for entry in unsent], {key for key, entry in known.items() if not entry}


def _is_closed(key: str, situation: Situation, node: Node) -> bool:
    """Whether all of it is stored, or its part was given up on. One that is pushed by name gets another chance."""
    everything, share = (part_id(key, node, sent_all=sent_all) for sent_all in (True, False))
    ledger = situation.ledger
    if everything in ledger.parts or share in ledger.parts:
        return everything in ledger.parts
    was_given_up = everything in ledger.closed_parts or share in ledger.closed_parts
    return was_given_up and not (key in situation.stored_as or situation.is_named)


def _is_delivered(key: str, situation: Situation, node: Node) -> bool:
    """A share is enough only once a job has looked whether the node must send the rest."""
    retry, parts = situation.retries.get(key), situation.ledger.parts
    share_is_enough = retry is not None and retry.outcome is Outcome.FINISHED
    return part_id(key, node, sent_all=True) in parts or (
        share_is_enough and part_id(key, node, sent_all=False) in parts
    )
