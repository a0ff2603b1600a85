"""One node's part of a checkpoint, on its way to the store.

Nodes commit their parts in the order of their numbers. If all tried at once, each commit would refuse all others.
"""

import random
import time
from collections.abc import Callable, Mapping, Sequence

from ckptsync.config import tuning
from ckptsync.config.values import Node
from ckptsync.engine.jobs import Outcome, Upload
from ckptsync.engine.pipeline import Assignment, Pipeline, Publisher
from ckptsync.errors import BadCheckpoint, Cancelled
from ckptsync.hooks.attached_files import Attachments
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload, totals
from ckptsync.model.part import Part, PartManifest
from ckptsync.model.summary import Summary
from ckptsync.model.verdict import Health, ReadBack
from ckptsync.multinode import join, parts
from ckptsync.multinode.parts import MAX_BACKLOG, complete_saves, is_namesake, part_id
from ckptsync.run import Run, Task, upload
from ckptsync.run.comparing import Backlog, Predecessors
from ckptsync.run.readback import Proof
from ckptsync.run.verdicts import Findings, Subject
from ckptsync.source.candidate import Files
from ckptsync.source.spool import Spool
from ckptsync.store.journal import Change

_MOST_TURNS = 8
"""So many nodes that show no sign of life are waited for."""


class PartPipeline(Pipeline):
    """Stores a part together with what its checks found, so that whoever joins the parts needs none of the files."""

    def __init__(
        self,
        publisher: Publisher,
        node: Node,
        job: Upload,
        files: Files,
        names: Sequence[str],
        assignment: Assignment,
        spool: Spool,
        join: Callable[[Task], None],
    ) -> None:
        """`names` has those of the files that this node sends."""
        self._notes, self._join = publisher.notes, join
        local, settings = assignment.situation.local[job.key], publisher.run.settings
        self._node, self._facts, self._backlog = node, local.candidate.part, assignment.backlog(job)
        self._at_hand, self._roles = assignment.at_hand(job), local.candidate.roles
        sent_all = len(names) == len(files.stats)
        # On a shared disk one pass is enough. A loader is not started on what is plainly a piece.
        tries_forward = (sent_all or settings.leads) and not (self._facts.is_piece and settings.loader)
        model, beside = files.stats if tries_forward else (), publisher.folder_of(job.entry)
        subject = Subject(files.folder, names, model, is_part=True, beside=beside)
        super().__init__(publisher.run, assignment.task, spool, job, files, subject)
        self._part = Part(
            **job.entry.save_fields(),
            id=part_id(job.key, node, sent_all=sent_all),
            stored_at=0,
            node=node.rank,
            nodes=node.of,
            began_at=self._facts.began_at,
            ended_at=self._facts.ended_at,
            seen_at=local.seen_at,
            coordinator=any(name.endswith(".metadata") for name in files.stats),
            stat_hash=job.key,
            sent_all=sent_all,
            backlog=tuple(other.name for other in self._backlog[:MAX_BACKLOG]),
        )
        self._sender.folder = self._part.folder

    def publish(self, *, repair: bool) -> str:
        run, part, payloads, proof = self._run, self._part, self._payloads, self._proof
        if not run.backend.needs_paths:
            # Elsewhere the join makes new objects, and it is those that must be read.
            proof.read_unpublished(payloads)
        manifest = self._manifest(payloads, proof, self._checks.result())
        attachments = Attachments.of_the_source(run, self.task, self._notes)
        put = upload.placed(part.folder, payloads, self.contents())
        put[part.manifest_path] = manifest.encode()

        def edit(ledger: Ledger) -> Change | None:
            is_joined = any(part.stat_hash in entry.stat_hashes for entry in ledger.listed())
            if is_joined or (part.id in ledger.parts and not repair):
                return None
            upload.ensure_bases_stay(run, ledger, payloads)
            stored_at = max(time.time(), ledger.closed_parts.get(part.id, 0) + 1)
            stored = part.replace(stored_at=stored_at, bases=totals(payloads)["bases"])
            replaced = [old for old in ledger.parts.values() if self._replaces(old)]
            ledger = ledger.replace(parts=ledger.parts | {part.id: stored})
            ledger = parts.with_scores(ledger, [part, *self._backlog], time.time())
            change = Change(f"Add part {part.node} of {part.name[-80:]}", ledger, put)
            return attachments.added_to(join.without(run.store, change, replaced))

        wait_for_turn(run, self.task, part)
        run.update(edit)
        run.log.info("part stored", checkpoint=part.name, node=str(self._node))
        return part.folder

    def is_still_stored(self) -> bool:
        return self._part.id in self._run.refresh().parts

    def conclude(self, read_back: ReadBack, findings: Findings, assignment: Assignment) -> Outcome:
        # Of two nodes that write at once and then read, at least one sees the other.
        complete = complete_saves(self._run.refresh())
        if self._part.sent_all or any(part.id == self._part.id for parts in complete for part in parts):
            self._join(self.task)
        # After a share, another job finds out whether the rest must follow.
        return Outcome.FINISHED if self._part.sent_all else Outcome.PROGRESSED

    def _manifest(self, payloads: Mapping[str, Payload], proof: Proof, findings: Findings) -> PartManifest:
        if findings.scan.outcome == "skipped":
            self.ensure_unchanged()
            raise BadCheckpoint(f"{self._part.name} could not be scanned ({findings.scan.reason}); try again.")
        return PartManifest(
            payloads=dict(payloads),
            roles=dict(self._roles),
            held=tuple(self._subject.scanned),
            needs=dict(self._facts.needs),
            facts=dict(self._facts.facts),
            proved=tuple(name for name, payload in payloads.items() if proof.has(payload)),
            sampled=proof.record.method == "sampled",
            scan=findings.scan,
            forward=findings.forward,
            was_searched=not self._run.settings.allow_secrets,
            by_loader=bool(self._run.settings.loader),
            ruin=self._ruin(findings.scan.summary),
        )

    def _ruin(self, summary: Summary | None) -> Health | None:
        """Compares the node's files with its unsent ones since the last good checkpoint. The join compares the rest."""
        last_good = next((e for e in self._run.ledger.listed() if e.good and e.line == self._part.line), None)
        unsent = [e for e in self._at_hand.unsent if not last_good or e.order[:2] > last_good.order[:2]]
        if not (summary and summary.rows and unsent) or self.task.hurry.is_set():
            return None
        # Another node's verdict may have made them suspects, which says nothing about this node's files.
        backlog = Backlog([entry.replace(status="pending") for entry in unsent], self._like_ours)
        health = Predecessors(self._run, self.task, self.job.entry, (), backlog).assess(summary).health
        return health if health.troubles else None

    def _like_ours(self, entry: Entry) -> Files | None:
        """Of an earlier checkpoint, a node that sends a share compares the same share."""
        files = self._at_hand.files_of(entry)
        return files if self._part.sent_all or not files else files.only(self._subject.scanned)

    def _replaces(self, old: Part) -> bool:
        part = self._part
        # A backlog goes newest first, so the part that is there may be the later one.
        return is_namesake(old, part) and old.node == part.node and old.id != part.id and old.found_at <= part.found_at


def nodes_ahead(node: int, nodes: int, stored: Sequence[int]) -> int:
    """How many should commit first. `stored` has those that did, in order. One that missed its turn goes last."""
    latest = stored[-1] if stored else -1
    between = ((latest + step) % nodes for step in range(1, (node - latest - 1) % nodes + 1))
    return sum(other not in stored for other in between)


def wait_for_turn(run: Run, task: Task, part: Part) -> None:
    """Returns once no node is ahead, or those ahead have let their turns pass. Only a repo has commits.

    Raises `Cancelled` for a share of a disk that turns out not to be shared. The next job then sends all at once.
    """
    began_at = moved_at = time.monotonic()
    first: int | None = None
    stored: list[int] = []
    most = _MOST_TURNS * random.uniform(1, 2)
    while not (run.dest.kind != "repo" or task.hurry.is_set() or part.nodes == 1):
        others = [other for other in run.refresh().parts.values() if is_namesake(other, part)]
        before, stored, now = stored, [other.node for other in others], time.monotonic()
        first, moved_at = len(stored) if first is None else first, now if stored != before else moved_at
        peers = [other for other in others if other.node != part.node]
        if peers and not part.sent_all and all(peer.stat_hash != part.stat_hash for peer in peers):
            raise Cancelled
        ahead = 0 if part.id in run.ledger.parts else nodes_ahead(part.node, part.nodes, stored)
        left = moved_at + min(ahead, most) * tuning.seconds("turn") - now
        if left <= 0:
            return
        pace = (moved_at - began_at) / (len(stored) - first) if len(stored) > first else 0.25
        task.sleep(min(left, max(0.15, 0.5 * ahead * min(pace, 2))))
