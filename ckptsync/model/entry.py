"""A checkpoint as the ledger has it, and the rules that decide whether it stays."""

import time
from typing import Any, Literal, Self

from ckptsync.model.manifest import Manifest, Order, Save, StoredSave, totals
from ckptsync.model.record import Record, Time
from ckptsync.model.trouble import Trouble
from ckptsync.model.verdict import PROBE_LOSS, Probe, Scanned, Status, Verdict, not_resumable

MANIFESTS = ".ckptsync/manifests"

_WITHOUT_OPTIMIZER = {"has_optimizer": False, "resumable": False}
_OF_ONE_COPY = (
    *("folder", "lies_in", "manifest_id", "files_hash", "audited_at", "bases_read_at"),
    *("bytes", "files", "packed_bytes", "bases", "optimizer_bytes", "slimmed_files"),
)


class Rules(Record):
    """What a run keeps. They are stored, so that a prune from anywhere applies the same ones."""

    keep: int | Literal["all"] | None = None
    keep_every: int | None = None
    keep_best: int | None = None
    keep_steps: tuple[int, ...] | None = None
    keep_optimizer: int | None = None
    metric: str | None = None
    mode: Literal["min", "max"] | None = None
    guard: float | None = None
    squash: bool | None = None
    group_by: str | None = None
    health: Literal["hold", "warn", "off"] | None = None
    pack: bool | None = None
    changed_at: Time = 0
    is_copied: bool | None = None
    """They came with `copy`, and follow the original's until someone changes them here."""

    @property
    def holds(self) -> bool:
        """Whether a sure sign makes a checkpoint suspect."""
        return self.health in (None, "hold")


class Entry(StoredSave):
    """A stored checkpoint or, once it has `removed_at`, its tombstone."""

    manifest_id: str | None = None
    """The store's own hash of the manifest, so that one listing shows whether any manifest was changed."""
    files_hash: str | None = None
    """Its manifest's, since the digest does not cover all that a restore relies on."""
    status: Status = "pending"
    reason: str | None = None
    resumable: bool = False
    checked_at: Time = 0
    audited_at: Time = 0
    """When `verify` last read it back, even if that changed nothing."""
    checked_with: str | None = None
    """A hash of the forward pass's settings. Other settings, or none recorded, are worth another pass."""
    mark: Literal["keep", "bad"] | None = None
    marked_at: Time = 0
    removed_at: Time | None = None
    scanned: Scanned | None = None
    weights_hash: str | None = None
    """From its summary, if one is stored."""
    last_good: Order | None = None
    """For a suspect, the place of the checkpoint that it does not follow from."""
    accepted: bool = False
    """A person has accepted it, or it was good before its copy was damaged. Either way it is never suspect again."""
    damaged: bool = False
    """It is pending because the stored copy cannot be restored."""
    probe: Probe | None = None
    libraries: tuple[str, ...] = ()
    """Its manifest's, for the card."""
    troubles: tuple[Trouble, ...] = ()
    """Those of its line that are open as of it."""
    deleted: bool = False
    """A person removed it by name, so it is not sent again."""
    rolled_back: bool = False
    """A rollback has marked it bad, so the run no longer waits for a good save to follow it."""
    bases_read_at: Time = 0
    """When its bases were last read from the store, apart from their own checks."""
    optimizer_bytes: int = 0
    """What slimming would free."""
    slimmed_files: int = 0
    """How many of its files slimming has removed. `bytes` and `files` count those that are left."""

    @classmethod
    def of(cls, manifest: Manifest, manifest_id: str | None) -> Self:
        entry = cls(**manifest.save_fields(), folder=manifest.folder, digest=manifest.digest)
        return entry.stored_as(manifest, manifest_id)

    def stored_as(self, manifest: Manifest, manifest_id: str | None) -> Self:
        """Returns it with all that follows from this manifest's files."""
        return self.replace(
            **totals(manifest.payloads) | (_WITHOUT_OPTIMIZER if manifest.slimmed else {}),
            manifest_id=manifest_id,
            files_hash=manifest.files_hash,
            lies_in=manifest.lies_in,
            libraries=manifest.libraries,
            optimizer_bytes=sum(file.stored.bytes for file in manifest.optimizer_files.values()),
            slimmed_files=len(manifest.slimmed or ()),
        )

    def stored_like(self, other: "Entry") -> Self:
        """Returns it with what the other entry says about how the checkpoint is stored."""
        slim = _WITHOUT_OPTIMIZER if other.slimmed_files else {}
        whole = {name: getattr(other, name) for name in _WITHOUT_OPTIMIZER} if self.slimmed_files else {}
        return self.replace(**{name: getattr(other, name) for name in _OF_ONE_COPY} | whole | slim)

    def with_verdict(self, verdict: Verdict) -> Self:
        # The files that were checked may be the trainer's own, and have what slimming has removed.
        has_optimizer = (self.has_optimizer or verdict.scan.has_optimizer) and not self.slimmed_files
        health, summary = verdict.health, verdict.scan.summary
        reason, broken = verdict.reason or "", verdict.scan.bad_state
        if broken and broken not in reason and verdict.status != "rejected":
            reason = not_resumable(broken) + f"; {reason}" * bool(reason)
        return self.with_probe(verdict.forward.probe).replace(
            status=verdict.status,
            scanned=verdict.scan.extent,
            weights_hash=summary.weights_hash if summary else self.weights_hash,
            last_good=((health and health.last_good) or self.last_good) if verdict.status == "suspect" else None,
            damaged=False,
            reason=reason or None,
            troubles=health.troubles if health and not self.is_trusted else self.troubles,
            has_optimizer=has_optimizer,
            resumable=has_optimizer and not verdict.scan.bad_state,
            checked_at=verdict.checked_at,
        )

    def merged(self, later: Self) -> Self:
        """Joins two records of one checkpoint. A removal or slimming wins, as do the later verdict and mark."""
        entry = max((later, self), key=lambda e: (e.removed_at is not None, e.checked_at))
        marked = max((later, self), key=lambda e: e.marked_at)
        names = ["mark", "marked_at", "rolled_back", *["troubles", "accepted"] * (marked.marked_at > entry.checked_at)]
        entry = entry.replace(**{name: getattr(marked, name) for name in names})
        slimmed = max((later, self), key=lambda e: e.slimmed_files)
        return entry.stored_like(slimmed) if slimmed.slimmed_files > entry.slimmed_files else entry

    def with_probe(self, probe: Probe | None) -> Self:
        """A later check on another text leaves the figure by which it is ranked."""
        if not probe or (self.probe and self.probe.tokens_hash != probe.tokens_hash):
            return self
        return self.replace(probe=probe, metrics=self.metrics | {PROBE_LOSS: probe.loss})

    def as_damaged(self, reason: str) -> Self:
        """A bad copy is not a bad checkpoint. It is pending until a node that has the files sends them again."""
        return self.replace(
            status="pending", reason=reason, damaged=True, accepted=self.is_trusted, checked_at=self.next_check_time()
        )

    def as_tombstone(self, metric: str | None) -> Self:
        """Keeps what is needed to recognise its files, to draw the plot and to apply the guard."""
        metrics = {name: value for name, value in self.metrics.items() if name == metric or "loss" in name.lower()}
        needless = {} if self.bad or self.suspect else {"reason": None, "weights_hash": None}
        needless |= dict.fromkeys(("manifest_id", "files_hash", "checked_with"))
        needless |= {} if metric == PROBE_LOSS else {"probe": None}
        return self.replace(removed_at=time.time(), metrics=metrics, libraries=(), loader=None, troubles=(), **needless)

    def was_compared_across(self, other: "Entry") -> bool:
        """Whether the other lies between this suspect and the last good one, where its checks found none to be good."""
        if not self.last_good or other.line != self.line:
            return False
        # Each node has its own times for one save.
        is_the_last_good = other.step is not None and other.order[:2] == self.last_good[:2]
        return self.last_good < other.order < self.order and not is_the_last_good

    def next_check_time(self) -> float:
        """Now, or just after its last check if another machine's clock put that later. The later verdict wins."""
        return max(time.time(), self.checked_at + 0.001)

    @property
    def fills_its_folder(self) -> bool:
        return self.lies_in is None and not self.slimmed_files

    @property
    def last_checked_at(self) -> float:
        return max(self.checked_at, self.audited_at)

    @property
    def good(self) -> bool:
        return self.status in ("intact", "verified") and self.mark != "bad"

    @property
    def bad(self) -> bool:
        return self.status == "rejected" or self.mark == "bad"

    @property
    def suspect(self) -> bool:
        return self.status == "suspect" and self.mark != "bad"

    @property
    def may_be_good(self) -> bool:
        """Whether it is not removed, and nothing has been found against it."""
        return not (self.removed_at or self.bad or self.suspect)

    @property
    def is_trusted(self) -> bool:
        """Whether later checkpoints can be judged by it."""
        return self.good or (self.accepted and not self.bad)

    @property
    def was_scanned(self) -> bool:
        """Whether any of its weights were. Format 1 says so only in the reason."""
        if self.scanned is None:
            return self.checked_at > 0 and "cannot be scanned" not in (self.reason or "")
        return self.scanned != "none"

    @property
    def manifest_path(self) -> str:
        return f"{MANIFESTS}/{self.folder}.json"

    @property
    def verdict_path(self) -> str:
        return f".ckptsync/verdicts/{self.folder}.json"

    @property
    def summary_path(self) -> str:
        return f".ckptsync/summaries/{self.folder}.json"

    @property
    def record_paths(self) -> tuple[str, ...]:
        return self.manifest_path, self.verdict_path, self.summary_path


class Unsent(Entry):
    """Stands for a checkpoint that is not stored, so that the retention rules can be asked about it.

    The rules know a checkpoint by its `folder`. This one has none yet, and is given its stat hash there instead.
    """

    digest: str = ""

    @classmethod
    def of_save(cls, save: Save, **fields: Any) -> Self:
        return cls(**save.save_fields() | {"folder": save.stat_hashes[0]} | fields)
