"""Whether a checkpoint in a snapshot may be sent: it must be complete, and then stay unchanged for the quiet time."""

import dataclasses
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from enum import Enum, auto

from ckptsync.config import Settings, tuning
from ckptsync.model.manifest import Save
from ckptsync.source import times
from ckptsync.source.candidate import NO_PART_FACTS, Candidate, PartFacts
from ckptsync.source.describing import candidate_of
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.ready.completeness import CompletenessCheck, Evidence, Incomplete
from ckptsync.source.scanner import Snapshot

_QUIET_MARKED, _QUIET_UNKNOWN, _QUIET_STOPPING = 5, 30, 1


class Training(Enum):
    """What is known about the trainer. Once it has ended, nothing more is written, so nothing is waited for."""

    RUNNING = auto()
    STOPPING = auto()
    """We were told to stop, and so, most likely, was the trainer."""
    SUCCEEDED = auto()
    FAILED = auto()


@dataclass(frozen=True)
class Unfinished:
    """A save that is under way, was cut short, or cannot be sent as it is."""

    candidate: Candidate
    reason: str


@dataclass(frozen=True)
class Complete:
    """A save that may be sent from `ready_at` on, if it stays unchanged until then."""

    candidate: Candidate
    quiet_time: float
    ready_at: float
    notes: tuple[str, ...]


def quiet_time(settle: float | None, training: Training, *, marked: bool, lacks_usual_files: bool) -> float:
    """How long a complete checkpoint must stay unchanged. `settle` is the user's choice, if there is one."""
    if training in (Training.SUCCEEDED, Training.FAILED):
        return 0
    if settle is None:
        settle = _QUIET_MARKED if marked and not lacks_usual_files else _QUIET_UNKNOWN
    return min(settle, _QUIET_STOPPING) if marked and training is Training.STOPPING else settle


class Readiness:
    """Judges the checkpoints of snapshot after snapshot.

    It remembers which files each name had when it was last complete, which tells a rotation from a save, and which
    markers have vouched for a save already.
    """

    def __init__(self, settings: Settings) -> None:
        self._settings = settings
        self.may_be_part = settings.node is not None
        self._last_complete: dict[str, dict[str, FileStat]] = {}
        self._marker_hashes: dict[str, float] = {}

    def assess(
        self,
        snapshot: Snapshot,
        stored: Collection[Save],
        known_complete: Collection[str],
        training: Training,
        *,
        named: bool,
    ) -> Iterator[Unfinished | Complete]:
        """Judges all but the stat hashes in `known_complete`, and what a rotation is deleting.

        `named` means that a person has pointed `push` at this one checkpoint, so it needs no quiet time.
        """
        present = {found.name for found in snapshot.found.values()}
        self._last_complete = {name: files for name, files in self._last_complete.items() if name in present}
        self._last_complete |= {f.name: f.own_files for key, f in snapshot.found.items() if key in known_complete}
        used_markers = self._marker_hashes | {save.marker_hash: save.saved_at for save in stored if save.marker_hash}
        check = CompletenessCheck(self._settings.ready_when, used_markers, snapshot.bursts, leads=self._settings.leads)
        for found in [f for key, f in snapshot.found.items() if key not in known_complete and not self._has_shrunk(f)]:
            try:
                yield self._assess(found, snapshot, check, training, named)
            except Incomplete as reason:
                if named or not _is_being_deleted(found, stored):
                    yield Unfinished(candidate_of(found, snapshot), str(reason))

    def _assess(
        self, found: Found, snapshot: Snapshot, check: CompletenessCheck, training: Training, named: bool
    ) -> Unfinished | Complete:
        now, candidate = snapshot.taken_at, candidate_of(found, snapshot)
        evidence, part = self._check_part(found, check) if self.may_be_part else (check(found), NO_PART_FACTS)
        changed_at = snapshot.changed_at[found.stat_hash]
        if found.changed_at <= now:
            changed_at = max(changed_at, found.changed_at)
        needs_no_marker = (named and not evidence.may_be_mixed) or training is Training.SUCCEEDED
        if evidence.doubt and not needs_no_marker and now < changed_at + tuning.seconds("doubt"):
            return Unfinished(candidate, evidence.doubt)
        if evidence.marker_hash:
            recent = dict([*self._marker_hashes.items()][-100:])
            self._marker_hashes = recent | {evidence.marker_hash: found.saved_at}
        quiet = quiet_time(
            0 if named else self._settings.settle,
            training,
            marked=evidence.marked,
            lacks_usual_files=evidence.marked and found.lacks_usual_files,
        )
        # With no marker, a file that goes during the quiet time may be the trainer's scratch file.
        if evidence.marked or now >= changed_at + quiet:
            self._last_complete[found.name] = found.own_files
        is_finished = bool(evidence.vouches) or training is Training.SUCCEEDED
        save = candidate.save.replace(marker_hash=evidence.marker_hash, is_finished=is_finished)
        candidate = dataclasses.replace(candidate, save=save, marked=evidence.marked, part=part)
        return Complete(candidate, quiet, changed_at + quiet, found.notes)

    def _check_part(self, found: Found, check: CompletenessCheck) -> tuple[Evidence, PartFacts]:
        """What is not a complete checkpoint may still be this node's complete piece of one."""
        try:
            is_piece = bool((evidence := check(found)).doubt)
        except Incomplete:
            is_piece = True
        if is_piece:
            evidence = check(found, part=True)
        last_written = [path for path in found.files if path.endswith(".metadata")] or found.files
        ended_at = max(found.files[path].modified_at for path in last_written)
        return evidence, PartFacts(is_piece, evidence.needs, evidence.facts, times.save_began_at(found), ended_at)

    def _has_shrunk(self, found: Found) -> bool:
        """Whether it is a checkpoint that was complete, less some files: the trainer is deleting it."""
        before = self._last_complete.get(found.name, {})
        return len(found.files) < len(before) and found.files.items() <= before.items() and not found.temporary


def _is_being_deleted(found: Found, stored: Collection[Save]) -> bool:
    """Whether nothing was written to an incomplete checkpoint since its name was stored."""
    last_write = max((file.modified_at for file in found.files.values()), default=0)
    return any(save.name == found.name and save.horizon >= last_write for save in stored)
