"""The ledger: one run's record on the Hub. It sums up the manifests and verdicts, so that one read lists the run."""

import time
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal, Self, TypeVar

from pydantic import Field

from ckptsync.manifest import Hash, Manifest, Order, Payload, SafePath, Save
from ckptsync.record import Document, Record, Time
from ckptsync.verdict import Forward, Scan, Status, Verdict

# With these limits the ledger stays under the 10 MB that a repo takes as a plain file.
MAX_LISTED = 4_000
MAX_TOMBSTONES = 1_000
MAX_OWED = 25_000
MAX_SCORES = 1_000
MAX_BACKLOG = 20

MANIFESTS = ".ckptsync/manifests"

S = TypeVar("S", bound=Save)


class Rules(Record):
    keep: int | Literal["all"] | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    keep_steps: tuple[int, ...] | None = None
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    guard: float | None = None
    squash: bool | None = None
    changed_at: Time = 0


class Entry(Save):
    """A checkpoint on the Hub or, once it has `removed_at`, its tombstone."""

    folder: SafePath
    digest: Hash
    manifest_id: str | None = None
    """The Hub's own hash of the manifest, so that one listing shows whether any manifest was changed."""
    status: Status = "pending"
    reason: str | None = None
    resumable: bool = False
    checked_at: Time = 0
    checked_with: str | None = None
    """A hash of the forward pass's settings. Other settings, or none recorded, are worth another pass."""
    mark: Literal["keep", "bad"] | None = None
    marked_at: Time = 0
    removed_at: Time | None = None

    @classmethod
    def of(cls, manifest: Manifest, manifest_id: str | None) -> Self:
        summary = {key: getattr(manifest, key) for key in (*Save.model_fields, "folder", "digest")}
        return cls(**summary, manifest_id=manifest_id)

    @classmethod
    def stand_in(cls, save: Save, folder: str, *, resumable: bool) -> "Entry":
        """By which a checkpoint that is not on the Hub takes part in a plan."""
        return cls.model_construct(set(), **vars(save), folder=folder, digest="", resumable=resumable)

    def judged(self, verdict: Verdict) -> Self:
        has_optimizer = self.has_optimizer or verdict.scan.has_optimizer
        return self.but(
            status=verdict.status,
            reason=verdict.reason or verdict.scan.bad_state,
            has_optimizer=has_optimizer,
            resumable=has_optimizer and not verdict.scan.bad_state,
            checked_at=verdict.checked_at,
        )

    @property
    def is_stored(self) -> bool:
        """False for a stand-in."""
        return bool(self.digest)

    @property
    def good(self) -> bool:
        return self.status in ("intact", "verified") and self.mark != "bad"

    @property
    def bad(self) -> bool:
        return self.status == "rejected" or self.mark == "bad"

    @property
    def manifest_path(self) -> str:
        return f"{MANIFESTS}/{self.folder}.json"

    @property
    def verdict_path(self) -> str:
        return f".ckptsync/verdicts/{self.folder}.json"


class Part(Save):
    """One node's share of a checkpoint that is not complete yet."""

    id: SafePath
    stored_at: Time
    node: int
    nodes: int
    began_at: Time
    ended_at: Time
    seen_at: Time = 0
    """When its node last saw that no later save had replaced it."""
    coordinator: bool = False
    """It holds DCP's `.metadata`, which is written after every node's shards."""
    view: str
    """A hash of all that the node sees of the checkpoint. Nodes on a shared file system have the same one."""
    whole_view: bool = True
    """The node sent all that it sees, and not only its share."""
    backlog: tuple[str, ...] = ()
    """The other checkpoints that the node may yet send, up to `MAX_BACKLOG` of them."""

    def may_be_followed_by(self, name: str) -> bool:
        return name in self.backlog or len(self.backlog) >= MAX_BACKLOG

    @property
    def folder(self) -> str:
        return f".ckptsync/parts/{self.id}"


def part_id(stamp: str, node: tuple[int, int], *, whole_view: bool) -> str:
    return f"{stamp}-{node[0]}-of-{node[1]}{'' if whole_view else '-share'}"


class PartManifest(Document):
    payloads: dict[SafePath, Payload]
    held: tuple[str, ...]
    """What `pull --node` gives this node."""
    needs: dict[str, int | None]
    facts: dict[str, Mapping[str, int]] = Field(default_factory=dict)
    """By folder, what its files say about the whole, such as the number of ranks."""
    proved: tuple[str, ...]
    """The files that the node has read back."""
    sampled: bool = False
    scan: Scan
    forward: Forward | None = None
    """Over all that the node sees. Whether that was enough is known only once every part is there."""
    by_loader: bool = False


class Score(Record):
    """The run's metric for a checkpoint that is not whole yet, from the one node that has the trainer's state."""

    metrics: dict[str, float | None]
    order: Order
    written_at: Time


class Written(Payload):
    """A file that belongs to the run and to no checkpoint."""

    written_at: Time


class Segment(Record):
    """One start of the training job."""

    began_at: Time
    first_step: int | None = None
    last_step: int | None = None
    provenance: dict[str, str] = Field(default_factory=dict)


class Ledger(Document):
    rules: Rules = Field(default_factory=Rules)
    checkpoints: dict[str, Entry] = Field(default_factory=dict)
    """By folder. A folder is never used twice."""
    parts: dict[str, Part] = Field(default_factory=dict)
    closed_parts: dict[str, Time] = Field(default_factory=dict)
    """The tombstones of parts that were joined, replaced or abandoned."""
    scores: dict[str, Score] = Field(default_factory=dict)
    """By the checkpoint's name."""
    owed: dict[str, int] = Field(default_factory=dict)
    """What was unlisted and is yet to be deleted, with its size: objects in a repo, paths in a bucket."""
    attached: dict[SafePath, Written] = Field(default_factory=dict)
    card: dict[str, Payload] = Field(default_factory=dict)
    segments: dict[str, Segment] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    started_from: dict[str, str | int | None] | None = None

    def listed(self) -> list[Entry]:
        """Newest first."""
        return newest_first(entry for entry in self.checkpoints.values() if entry.removed_at is None)

    def newest_good(self) -> Entry | None:
        return next((entry for entry in self.listed() if entry.good), None)

    def newest_verified(self) -> Entry | None:
        return next((entry for entry in self.listed() if entry.good and entry.status == "verified"), None)

    def scored(self, save: S, metric: str | None) -> S | None:
        """A node's part with its checkpoint's metric, or `None` while no node has said what that is."""
        if metric in save.metrics:
            return save
        score = self.scores.get(save.name)
        if not score or metric not in score.metrics or save.saved_at > score.written_at:
            return None
        return save.but(metrics=save.metrics | score.metrics)

    def scoring(self, saves: Sequence[Save]) -> Self:
        """`saves` has one node's unsent checkpoints, the most urgent first."""
        metric = self.rules.metric
        if not (metric and any(metric in save.metrics for save in saves)):
            return self
        whole = {entry.name for entry in self.checkpoints.values()}
        scores = {name: score for name, score in self.scores.items() if name not in whole}
        for save in reversed(saves):
            scores.pop(save.name, None)
            scores[save.name] = Score(
                metrics={metric: save.metrics.get(metric)}, order=save.order, written_at=time.time()
            )
        return self.but(scores=dict([*scores.items()][-MAX_SCORES:]))

    def having(self, *entries: Entry) -> Self:
        checkpoints = self.checkpoints | {entry.folder: entry for entry in entries}
        tombstones = sorted((e for e in checkpoints.values() if e.removed_at), key=lambda e: (e.removed_at, e.order))
        for forgotten in tombstones[:-MAX_TOMBSTONES]:
            del checkpoints[forgotten.folder]
        return self.but(checkpoints=checkpoints)

    def closing(self, part: Part) -> Self:
        closed = [*self.closed_parts.items(), (part.id, max(time.time(), part.stored_at))]
        parts = {id: other for id, other in self.parts.items() if id != part.id}
        return self.but(parts=parts, closed_parts=dict(sorted(closed, key=lambda item: item[1])[-MAX_TOMBSTONES:]))

    def owing(self, more: dict[str, int]) -> Self:
        largest = sorted((self.owed | more).items(), key=lambda item: -item[1])[:MAX_OWED]
        return self.but(owed=dict(largest))

    def merged(self, later: Self) -> Self:
        """Joins what two writers recorded without seeing each other, as happens in a bucket."""
        checkpoints = dict(self.checkpoints)
        for folder, theirs in later.checkpoints.items():
            both = (theirs, checkpoints.get(folder, theirs))
            entry = max(both, key=lambda e: (e.removed_at is not None, e.status != "pending", e.checked_at))
            marked = max(both, key=lambda e: e.marked_at)
            checkpoints[folder] = entry.but(mark=marked.mark, marked_at=marked.marked_at)
        closed = dict(sorted([*self.closed_parts.items(), *later.closed_parts.items()], key=lambda item: item[1]))
        parts = sorted([*self.parts.values(), *later.parts.values()], key=lambda part: part.stored_at)
        attached = sorted([*self.attached.items(), *later.attached.items()], key=lambda item: item[1].written_at)
        return later.but(
            rules=max(later.rules, self.rules, key=lambda rules: rules.changed_at),
            checkpoints=checkpoints,
            parts={part.id: part for part in parts if part.stored_at > closed.get(part.id, 0)},
            closed_parts=closed,
            scores=self.scores | later.scores,
            owed=self.owed | later.owed,
            attached=dict(attached),
            segments=self.segments | later.segments,
            labels=self.labels | later.labels,
            started_from=self.started_from or later.started_from,
        )


def newest_first(entries: Iterable[Entry]) -> list[Entry]:
    return sorted(entries, key=lambda entry: (entry.order, entry.found_at, entry.folder), reverse=True)
