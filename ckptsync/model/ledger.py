"""The ledger: one run's stored record. It sums up the manifests and verdicts, so that one read lists the run.

It is stored as a compressed base that is seldom written, and a small file of what has changed since. So a write costs
the same however long the run is. A short run has no base, and its one file is the whole ledger.
"""

import base64
import zlib
from collections.abc import Callable
from typing import Any, ClassVar, Literal, Self

from pydantic import Field

from ckptsync.model import lines
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.manifest import Payload, SafePath
from ckptsync.model.part import Part, Score
from ckptsync.model.record import Damaged, Document, Record, Time

# With these limits each of the ledger's files stays under the 10 MB that a repo takes as a plain file.
MAX_LISTED = 4_000
MAX_TOMBSTONES = 1_000
MAX_PENDING_DELETES = 25_000

MAX_IN_A_COMMIT = 1_000
"""The Hub gives a commit 60 s, and one of 2,000 files has been seen to take longer."""

UNPACK_SCRIPT = ".ckptsync/unpack.py"
_MOST_CHANGES = {"checkpoints": 14, "segments": 6, "closed_parts": 200, "pending_deletes": 40}
"""The tables that grow with a run, and how many changed rows of each call for a new base."""
_MAX_UNPACKED = 200_000_000


class Written(Payload):
    """A file that belongs to the run and to no checkpoint."""

    written_at: Time
    is_from_outside: bool = False
    """It did not lie in the source, so `resume` has no place for it."""


class Segment(Record):
    """One start of the training job."""

    began_at: Time
    first_step: int | None = None
    last_step: int | None = None
    provenance: dict[str, str] = Field(default_factory=dict)
    resumed_from: str | None = None
    resumed_step: int | None = None
    """Of the checkpoint that `watch` gave it."""
    ended_at: Time | None = None
    ending: Literal["finished", "stopped", "failed", "stalled", "went bad"] | None = None
    exit_code: int | None = None
    reason: str | None = None

    def without_its_cluster(self) -> Self:
        """For a public run, since a cluster is often named after one of its hosts."""
        return self.replace(provenance={key: value for key, value in self.provenance.items() if key != "cluster"})


class Ledger(Document):
    """All that is known about a run."""

    rules: Rules = Field(default_factory=Rules)
    checkpoints: dict[str, Entry] = Field(default_factory=dict)
    """By folder. A folder is never used twice."""
    parts: dict[str, Part] = Field(default_factory=dict)
    closed_parts: dict[str, Time] = Field(default_factory=dict)
    """The tombstones of parts that were joined, replaced or abandoned."""
    scores: dict[str, Score] = Field(default_factory=dict)
    """By the checkpoint's name."""
    pending_deletes: dict[str, int] = Field(default_factory=dict, alias="owed")
    """What was unlisted and is yet to be deleted, with its size: objects in a repo, paths in a bucket."""
    attached: dict[SafePath, Written] = Field(default_factory=dict)
    card: dict[str, Payload] = Field(default_factory=dict)
    segments: dict[str, Segment] = Field(default_factory=dict)
    labels: dict[str, str] = Field(default_factory=dict)
    started_from: dict[str, str | int | None] | None = None
    has_base: bool = False
    """As a file, it has only the changes since its base."""

    compact: ClassVar[bool] = True
    # A slot is no part of a record, so it is neither stored, copied nor compared.
    __slots__ = ("_listed",)

    def listed(self) -> list[Entry]:
        """Line by line, the latest line first, and newest first in each."""
        if not hasattr(self, "_listed"):
            listed = lines.newest_first(entry for entry in self.checkpoints.values() if entry.removed_at is None)
            object.__setattr__(self, "_listed", listed)
        return list(object.__getattribute__(self, "_listed"))

    def newest_good(self) -> Entry | None:
        """Of the latest line that has one."""
        return self._newest(lambda entry: entry.good)

    def _newest(self, is_wanted: Callable[[Entry], bool]) -> Entry | None:
        listed = self.listed()
        is_one_line = not listed or listed[0].line == listed[-1].line
        return next(
            filter(is_wanted, listed) if is_one_line else iter(lines.of_one_run(filter(is_wanted, listed))), None
        )

    def newest_verified(self) -> Entry | None:
        return self._newest(lambda entry: entry.status == "verified" and entry.good)

    def for_the_branch(self) -> Entry | None:
        """The newest verified one, unless it is packed or has more files than the branch's one commit can carry."""
        entry = None if self.rules.pack else self.newest_verified()
        return entry if entry and not entry.packed_bytes and entry.files <= MAX_IN_A_COMMIT // 2 else None

    def paths_in_use(self) -> Callable[[str], bool]:
        """Returns a test of whether a path belongs to something that is listed.

        Only a manifest tells that of a base, or of a file whose checkpoint does not fill its folder.
        """
        listed, parts = self.listed(), self.parts.values()
        files = {UNPACK_SCRIPT, *self.attached, *(path for entry in listed for path in entry.record_paths)}
        files |= {part.manifest_path for part in parts}
        folders = (
            *(f"{entry.folder}/" for entry in listed if entry.fills_its_folder),
            *(f"{part.folder}/" for part in parts),
        )
        return lambda path: path in files or path.startswith(folders)

    def still_listed(self, entry: Entry) -> Entry | None:
        """This ledger's own entry for that checkpoint, unless it has been removed or the folder is now another's."""
        current = self.checkpoints.get(entry.folder)
        return current if current and not current.removed_at and current.digest == entry.digest else None

    def with_entries(self, *entries: Entry) -> Self:
        """Returns the ledger with these entries added or replaced, and without the oldest tombstones."""
        checkpoints = self.checkpoints | {entry.folder: entry for entry in entries}
        tombstones = sorted((e for e in checkpoints.values() if e.removed_at), key=lambda e: (e.removed_at, e.order))
        for forgotten in tombstones[:-MAX_TOMBSTONES]:
            del checkpoints[forgotten.folder]
        return self.replace(checkpoints=checkpoints)

    def without_part(self, part: Part, now: float) -> Self:
        """Returns the ledger with a tombstone in the part's place."""
        closed = [*self.closed_parts.items(), (part.id, max(now, part.stored_at))]
        parts = {id: other for id, other in self.parts.items() if id != part.id}
        latest = sorted(closed, key=lambda item: item[1])[-MAX_TOMBSTONES:]
        return self.replace(parts=parts, closed_parts=dict(latest))

    def with_pending_deletes(self, more: dict[str, int]) -> Self:
        largest = sorted((self.pending_deletes | more).items(), key=lambda item: -item[1])[:MAX_PENDING_DELETES]
        return self.replace(pending_deletes=dict(largest))

    def merged(self, later: Self) -> Self:
        """Joins what two writers recorded without seeing each other, as happens in a bucket."""
        checkpoints = dict(self.checkpoints)
        for folder, theirs in later.checkpoints.items():
            checkpoints[folder] = checkpoints[folder].merged(theirs) if folder in checkpoints else theirs
        closed = dict(sorted([*self.closed_parts.items(), *later.closed_parts.items()], key=lambda item: item[1]))
        parts = sorted([*self.parts.values(), *later.parts.values()], key=lambda part: part.stored_at)
        attached = sorted([*self.attached.items(), *later.attached.items()], key=lambda item: item[1].written_at)
        return later.replace(
            rules=max(later.rules, self.rules, key=lambda rules: rules.changed_at),
            checkpoints=checkpoints,
            parts={part.id: part for part in parts if part.stored_at > closed.get(part.id, 0)},
            closed_parts=closed,
            scores=self.scores | later.scores,
            pending_deletes=self.pending_deletes | later.pending_deletes,
            attached=dict(attached),
            segments=self.segments | later.segments,
            labels=self.labels | later.labels,
            started_from=self.started_from or later.started_from,
        )


class LedgerBase(Document):
    """The older rows of a ledger's tables."""

    ledger: str
    """Its JSON, compressed with zlib, in base64. A repo takes only text as a plain file."""


def encode_base(base: Ledger) -> bytes:
    return LedgerBase(ledger=base64.b64encode(zlib.compress(base.encode())).decode()).encode()


def decode_base(data: bytes, path: str) -> Ledger:
    try:
        packed = base64.b64decode(LedgerBase.decode(data, path).ledger)
        return Ledger.decode(zlib.decompressobj().decompress(packed, _MAX_UNPACKED), path)
    except (ValueError, zlib.error) as error:
        raise Damaged(f"The stored {path} is damaged; restore an earlier copy of it.") from error


def split(ledger: Ledger, base: Ledger | None) -> tuple[Ledger, Ledger | None]:
    """Returns the changes since a base, and that base: the one given, for as long as it serves."""
    changes = _changes(ledger, base)
    # No other table loses rows, but for the oldest tombstones, which are dropped again when it is read.
    has_lost_rows = base is not None and not base.pending_deletes.keys() <= ledger.pending_deletes.keys()
    # The files of the checkpoints that were just removed are about to be deleted, which would call for another base.
    passing = _MOST_CHANGES["pending_deletes"] + 2 * max((entry.files for entry in ledger.listed()[:2]), default=0)
    limits = _MOST_CHANGES | {"pending_deletes": passing}
    if has_lost_rows or any(len(changes[table]) > most for table, most in limits.items()):
        tables = {table: getattr(ledger, table) for table in _MOST_CHANGES}
        if len(ledger.pending_deletes) <= passing:
            del tables["pending_deletes"]
        changes = _changes(ledger, base := Ledger(**tables))
    return ledger.replace(**changes, has_base=base is not None), base


def joined(changes: Ledger, base: Ledger) -> Ledger:
    tables = {table: getattr(base, table) | getattr(changes, table) for table in _MOST_CHANGES}
    return changes.replace(**tables).with_entries()


def _changes(ledger: Ledger, base: Ledger | None) -> dict[str, dict[str, Any]]:
    def changed(rows: dict[str, Any], before: dict[str, Any]) -> dict[str, Any]:
        return {key: row for key, row in rows.items() if row is not before.get(key) and row != before.get(key)}

    return {table: changed(getattr(ledger, table), getattr(base, table, {})) for table in _MOST_CHANGES}
