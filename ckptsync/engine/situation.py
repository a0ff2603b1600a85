"""All that a plan is made from."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum, auto
from functools import cached_property

from ckptsync.engine.identity import Identities, Match
from ckptsync.engine.jobs import RetryState
from ckptsync.engine.lifecycle import LocalCheckpoint
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Save
from ckptsync.source.candidate import Files
from ckptsync.source.scanner import Snapshot


class Phase(Enum):
    """How long the engine goes on, and so what comes first."""

    WATCHING = auto()
    """For ever. What fails is tried again."""
    FINISHING = auto()
    """Until each job has been tried once: a push, or a daemon whose trainer has ended."""
    GRACE = auto()
    """As FINISHING, but time is short: all that the rules want is uploaded before anything is checked."""
    DRY_RUN = auto()
    """Until the comparisons are made. Nothing is pinned or written."""


@dataclass(frozen=True)
class Situation:
    """The disk, the store and the engine's memory at one moment. It never changes, so any thread may keep one."""

    snapshot: Snapshot
    ledger: Ledger
    local: Mapping[str, LocalCheckpoint] = field(default_factory=dict)
    matches: Mapping[str, Match] = field(default_factory=dict)
    """By stat hash, the stored checkpoints that local files are known to belong to."""
    identities: Identities = field(default_factory=Identities)
    retries: Mapping[str, RetryState] = field(default_factory=dict)
    phase: Phase = Phase.WATCHING
    daemon: bool = True
    check_options: str = ""
    """The hash of this process's settings for the forward pass."""
    scope: frozenset[str] | None = None
    """For a push that has begun, the stat hashes that it is about. Later saves are not."""
    held: Mapping[str, str | None] = field(default_factory=dict)
    """As in `placing.Claims`."""
    departed: Sequence[Save] = ()
    """Saves that a rotation took before they were sent. They may be all that shows that the step went back."""

    @property
    def is_named(self) -> bool:
        """Whether a person has pointed `push` at one checkpoint."""
        return self.snapshot.is_one_checkpoint and not self.daemon

    @cached_property
    def stored_as(self) -> dict[str, Entry]:
        """By stat hash, the entry or tombstone that holds all of those files."""
        return {key: match.entry for key, match in self.matches.items() if match.relation != "grown"}

    @cached_property
    def copies(self) -> dict[str, str]:
        """By stored folder, the stat hash of local files that are that checkpoint."""
        here = (key for key in self.matches if key in self.local or key in self.snapshot.found)
        return {self.matches[key].entry.folder: key for key in here if self.matches[key].relation == "same"}

    @cached_property
    def done(self) -> frozenset[str]:
        """The stat hashes that need nothing more. A removed one is not among them: the rules may want it again."""
        return frozenset(
            key
            for key, entry in self.stored_as.items()
            if entry.bad or self.matches[key].relation == "piece" or not (entry.removed_at or self.needs_check(entry))
        )

    def files_of(self, entry: Entry) -> tuple[Files | None, Files | None]:
        """The trainer's files, and those to link to. One node's part is not the checkpoint."""
        keys = [*entry.stat_hashes, *(key for key, e in self.stored_as.items() if e.folder == entry.folder)]
        own = (Files.of(self.snapshot.found[key]) for key in keys if key in self.snapshot.found)
        pinned = (self.local[key].files for key in keys if key in self.local)
        first_own, first_pinned = (next((f for f in files if f.bytes >= entry.bytes), None) for files in (own, pinned))
        return first_own, first_pinned or first_own

    def needs_check(self, entry: Entry) -> bool:
        """Whether it is pending, or other settings might raise the newest good one to verified."""
        if entry.status == "pending":
            return True
        return entry.status == "intact" and entry.checked_with != self.check_options and entry is self._newest_good

    def gives_the_same_plan_as(self, other: "Situation") -> bool:
        """Whether the two differ only in what no plan looks at: when the scan was, and which pins are made."""
        return self._basis_of_the_plan() == other._basis_of_the_plan()

    def _basis_of_the_plan(self) -> list[object]:
        local = {key: (local.state, local.save) for key, local in self.local.items()}
        others = [getattr(self, f.name) for f in fields(self) if f.name not in ("snapshot", "local")]
        return [self.snapshot.found.keys(), self.snapshot.is_one_checkpoint, local, *others]

    @cached_property
    def _newest_good(self) -> Entry | None:
        return self.ledger.newest_good()
