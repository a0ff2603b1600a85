"""The records of a source's checkpoints, kept in step with the snapshots. Only the engine's own thread uses it."""

import dataclasses
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from types import MappingProxyType

from structlog.stdlib import BoundLogger

from ckptsync.engine.lifecycle import LocalCheckpoint, Pin, State, Trigger
from ckptsync.engine.pins import Method, Pins
from ckptsync.model.manifest import Save
from ckptsync.source.describing import describe
from ckptsync.source.notes import Notes
from ckptsync.source.ready.readiness import Complete, Readiness, Training, Unfinished
from ckptsync.source.scanner import Snapshot


class Inventory:
    """Holds one `LocalCheckpoint` for each checkpoint that may still need work, by stat hash."""

    def __init__(self, readiness: Readiness, pins: Pins, notes: Notes, log: BoundLogger, *, daemon: bool) -> None:
        self._readiness, self._pins, self._notes, self._log, self._daemon = readiness, pins, notes, log, daemon
        self._records = {local.stat_hash: local for local in pins.recover()}
        self.departed: tuple[Save, ...] = ()
        """Those that were ready, and are gone."""
        self._metric: str | None = None
        self._logged: set[tuple[str, str]] = set()

    def records(self) -> Mapping[str, LocalCheckpoint]:
        """Returns a copy that later changes leave alone."""
        return MappingProxyType(dict(self._records))

    def is_named(self, snapshot: Snapshot) -> bool:
        """Whether a person has pointed `push` at one checkpoint."""
        return snapshot.is_one_checkpoint and not self._daemon

    def update(
        self,
        snapshot: Snapshot,
        stored: Collection[Save],
        done: Collection[str],
        metric: str | None,
        training: Training,
    ) -> None:
        """Brings the records up to a new snapshot. `done` has the stat hashes that need nothing more."""
        self.retire(done)
        known_complete = {*done, *(key for key, local in self._records.items() if not local.is_held_back)}
        named = self.is_named(snapshot)
        sightings = list(self._readiness.assess(snapshot, stored, known_complete, training, named=named))
        for sighting in sightings:
            self._note_sighting(sighting)
        sighted = {sighting.candidate.stat_hash for sighting in sightings}
        for key, local in list(self._records.items()):
            if key in snapshot.found and (key in sighted or not local.is_held_back):
                self._records[key] = dataclasses.replace(local, seen_at=snapshot.taken_at)
            elif not local.has_job and not _outlives_its_source(local, sightings):
                self.advance(key, Trigger.FILES_LOST)
        self._describe(snapshot, metric)
        self._log_what_is_held_back(snapshot)

    def retire(self, done: Collection[str]) -> None:
        """The part of `update` that needs no new snapshot."""
        self._keep(self._pins.finish_copy(self._records))
        for local in [local for key, local in self._records.items() if key in done and not local.has_job]:
            self.advance(local.stat_hash, Trigger.NOTHING_LEFT_TO_DO)

    def advance(self, stat_hash: str, trigger: Trigger) -> None:
        """Moves a checkpoint to its next state, and forgets it if that is a last one."""
        if trigger is Trigger.FILES_LOST and self._records[stat_hash].state is State.READY:
            self.departed += (self._records[stat_hash].save,)
        self._records[stat_hash] = local = self._records[stat_hash].after(trigger)
        if local.state in (State.DONE, State.GONE):
            self._pins.release(self._records.pop(stat_hash))

    def drop_if_changed(self, stat_hash: str) -> None:
        """For a job whose files changed. It may have read the trainer's, while a pin that was made since is sound."""
        if not self._records[stat_hash].files.is_unchanged():
            self.advance(stat_hash, Trigger.FILES_LOST)

    def arrange_pins(
        self,
        requests: Mapping[str, Method],
        expendable: Sequence[str],
        snapshot: Snapshot,
        cancel: Callable[[str], None],
    ) -> None:
        """Makes the spool hold what is requested and no more, and then drops from `expendable` until it fits.

        `cancel` ends the job of a checkpoint that waits for the check lane, since a job's pin cannot be dropped.
        """
        for key in self._records.keys() - requests.keys():
            self._unpin(key, snapshot)
        self.pin(requests)
        for key in self._pins.beyond_the_limits(self._records, expendable):
            cancel(key)
            self._unpin(key, snapshot)

    def pin(self, requests: Mapping[str, Method]) -> None:
        self._keep(self._pins.pin(self._records[key], method) for key, method in requests.items())

    def close(self, snapshot: Snapshot) -> None:
        """Keeps, for the next start, only the pins that the trainer no longer has."""
        self._pins.close(self._records.values(), snapshot.found.keys())

    def _keep(self, records: Iterable[LocalCheckpoint]) -> None:
        self._records.update((local.stat_hash, local) for local in records)

    def _unpin(self, stat_hash: str, snapshot: Snapshot) -> None:
        """Lets the trainer's rotation take it. The record stays for as long as the trainer keeps the files."""
        local = self._records[stat_hash]
        if local.has_job or local.pin not in (Pin.HELD, Pin.COPYING):
            return
        if found := snapshot.found.get(stat_hash):
            self._keep([self._pins.unpin(local, found)])
        else:
            self.advance(stat_hash, Trigger.FILES_LOST)

    def _note_sighting(self, sighting: Unfinished | Complete) -> None:
        key = sighting.candidate.stat_hash
        known = self._records.get(key)
        # timm's `last` gets its numbered name a moment later.
        if known and known.name != sighting.candidate.name:
            self.advance(key, Trigger.FILES_LOST)
        local = self._records.get(key) or LocalCheckpoint.found(sighting.candidate)
        if isinstance(sighting, Unfinished):
            self._keep([dataclasses.replace(local.after(Trigger.SEEN_INCOMPLETE), reason=sighting.reason)])
            return
        if local.state is State.INCOMPLETE:
            local = dataclasses.replace(LocalCheckpoint.found(sighting.candidate), state=local.state)
        reason = f"it must stay unchanged for {sighting.quiet_time:g} s"
        self._keep([dataclasses.replace(local.after(Trigger.SEEN_COMPLETE), reason=reason, ready_at=sighting.ready_at)])
        for note in sighting.notes:
            self._notes.add(note)

    def _describe(self, snapshot: Snapshot, metric: str | None) -> None:
        """Reads the step and metrics of those whose quiet time is over, and of all again if the metric is another."""

        def is_due(local: LocalCheckpoint) -> bool:
            if local.state is not State.SETTLING:
                return local.state is State.READY and metric != self._metric
            if local.stat_hash in snapshot.found:
                return snapshot.taken_at >= local.ready_at
            return local.pin is Pin.HELD

        due = {key: local for key, local in self._records.items() if is_due(local)}
        self._metric = metric
        if not due:
            return
        saves = describe(
            [dataclasses.replace(local.candidate, files=local.files) for local in due.values()],
            snapshot,
            metric,
            named=self.is_named(snapshot),
            is_part=self._readiness.may_be_part,
        )
        for key, local in due.items():
            if key not in saves:
                self.advance(key, Trigger.FILES_LOST)
                continue
            ready = local.after(Trigger.QUIET_TIME_OVER) if local.state is State.SETTLING else local
            self._records[key] = dataclasses.replace(
                ready, candidate=dataclasses.replace(ready.candidate, save=saves[key])
            )
            self._pins.remember(self._records[key])

    def _log_what_is_held_back(self, snapshot: Snapshot) -> None:
        # A save that is under way is incomplete at every scan, and is worth a line only if it stops there.
        stalled = {
            (local.name, local.reason)
            for key, local in self._records.items()
            if local.state is State.INCOMPLETE
            if not self._daemon or snapshot.taken_at - snapshot.changed_at[key] > 1
        }
        for name, reason in sorted(stalled - self._logged):
            self._log.info("held back", checkpoint=name, reason=reason)
        self._logged = stalled


def _outlives_its_source(local: LocalCheckpoint, sightings: Iterable[Unfinished | Complete]) -> bool:
    """Whether a checkpoint that the trainer no longer has can be sent from its pin: it must have been finished."""
    if local.state is State.INCOMPLETE or (local.state is State.SETTLING and not _was_finished(local, sightings)):
        return False
    return local.pin is Pin.COPYING or (local.pin is Pin.HELD and local.files.is_unchanged())


def _was_finished(local: LocalCheckpoint, sightings: Iterable[Unfinished | Complete]) -> bool:
    """For one whose quiet time was cut short: a marker vouched for it, and its save has not gone on since."""
    candidate = local.candidate
    weights = {path: file for path, file in candidate.files.stats.items() if path in candidate.weights}
    successors = (seen.candidate.files.stats for seen in sightings if seen.candidate.name == candidate.name)
    went_on = any(weights.items() <= files.items() for files in successors)
    return candidate.marked and not candidate.part.is_piece and not went_on
