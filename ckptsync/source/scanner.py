"""Follows a source from scan to scan: what is whole, what has lain still, and what is pinned."""

import contextlib
import os
import time
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ckptsync import text, tuning
from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint
from ckptsync.log import log
from ckptsync.manifest import Order, Save
from ckptsync.source import aliases, attachments, metrics, names, secrets, times
from ckptsync.source.candidate import Candidate
from ckptsync.source.discovery import Discovery
from ckptsync.source.found import File, Found
from ckptsync.source.spool import Spool
from ckptsync.source.wholeness import Judge, NotWhole, Whole

_SETTLE_MARKED, _SETTLE_UNKNOWN = 5, 30


@dataclass(frozen=True)
class Held:
    """A checkpoint that is not ready to be sent."""

    name: str
    stamp: str
    reason: str
    step: int | None
    saved_at: float
    ready_at: float | None = None
    """Set if it is whole, and only has to lie still until then."""


class Source:
    def __init__(self, settings: Settings, spool: Spool, token: Callable[[], str | None], *, daemon: bool) -> None:
        assert settings.source
        self.path, self.spool = settings.source, spool
        self._settings, self._token, self._daemon = settings, token, daemon
        self._log = log.bind(run=str(settings.dest))
        self.candidates = {candidate.stamp: candidate for candidate in spool.recover()}
        self.found: dict[str, Found] = {}
        self.held: list[Held] = []
        self.notes: set[str] = set()
        self.is_one_checkpoint = False
        self.bursts: dict[str, float] = {}
        self._first_seen: dict[str, float] = {}
        self._last_whole: dict[str, dict[str, File]] = {}
        self._seals: dict[str, float] = {}
        self._metric: str | None = None
        self._reported: set[tuple[str, str]] = set()
        self._scanned = False
        self.trainer_ended: Literal["well", "badly"] | None = None
        """Once it has, nothing more will be written, so nothing is waited for."""
        self.hurry = False

    @property
    def is_named(self) -> bool:
        """Whether a person has pointed `push` at one checkpoint."""
        return self.is_one_checkpoint and not self._daemon

    def attachments(self) -> dict[str, Path]:
        return attachments.find(self.path, self._settings.attach)

    def logs_of(self, checkpoints: Collection[str], logs: Collection[Path]) -> dict[str, tuple[Path, ...]]:
        """Where runs are nested, a log speaks only for the checkpoints that lie nearest to it."""
        root = self.path.resolve()
        everyone = {*checkpoints, *(found.name for found in self.found.values())} if checkpoints else ()
        near = {log: attachments.nearest(log, root, everyone) for log in logs}
        return {name: tuple(log for log in logs if name in near[log]) for name in checkpoints}

    def scan(self, stored: Collection[Save], settled: Collection[str], metric: str | None) -> list[Candidate]:
        """The candidates that are ready. `settled` has the stamps that need nothing more."""
        now = time.time()
        attached = list(self.attachments().values())
        discovery = Discovery(self.path, self._settings.exclude, attached, self._settings.weights_only)
        before, self.found = self.found, {found.stamp: found for found in aliases.without_repeats(discovery.run())}
        # Candidates hold on to the first listing of their files, and one is enough.
        for stamp, found in self.found.items():
            if stamp in before and before[stamp].files == found.files:
                found.files = before[stamp].files
        self.is_one_checkpoint = [self._is_root(found) for found in self.found.values()] == [True]
        for note in discovery.notes:
            self.note(note)
        # File times can come from another machine's clock, so a change that we saw counts from when we saw it.
        self._first_seen = {
            stamp: self._first_seen.get(stamp, now if self._scanned else min(now, found.changed_at))
            for stamp, found in self.found.items()
        }
        self._scanned = True
        for stamp in self.candidates.keys() & settled:
            self.forget(self.candidates[stamp])
        self._last_whole = {f.name: self._last_whole[f.name] for f in self.found.values() if f.name in self._last_whole}
        self._last_whole |= {found.name: found.files for stamp, found in self.found.items() if stamp in settled}
        new = [found for stamp, found in self.found.items() if stamp not in settled and not self._is_remnant(found)]
        new = [found for found in new if not ((known := self.candidates.get(found.stamp)) and known.save)]
        self.bursts = times.bursts(self.found.values()) if new else self.bursts
        seals = self._seals | {save.seal: save.saved_at for save in stored if save.seal}
        judge = Judge(self._settings.ready_when, seals, self.bursts, leads=self._settings.leads)
        held = [hold for found in new if (hold := self._consider(found, judge, stored, now))]
        # A save that is under way is held back at every scan, and is worth a word only if it stops there.
        stalled = [h for h in held if not h.ready_at and (not self._daemon or now - self._first_seen[h.stamp] > 1)]
        for name, reason in sorted((reported := {(h.name, h.reason) for h in stalled}) - self._reported):
            self._log.info("held back", checkpoint=name, reason=reason)
        self._reported = reported
        self.held = held
        self._review_departed()
        for stamp in self.candidates.keys() & self.found.keys() if self._settings.node else ():
            self.candidates[stamp].seen_at = now
        waiting = {hold.name for hold in held}
        ready = [c for c in self.candidates.values() if c.save or c.stamp not in self.found or c.name not in waiting]
        self._describe([c for c in ready if not c.save or metric != self._metric], attached, metric)
        self._metric = metric
        self.spool.heartbeat()
        return [candidate for candidate in self.candidates.values() if candidate.save]

    def pin(self, candidate: Candidate, *, may_copy: bool = True, reused: bool = False) -> None:
        if candidate.pinned or candidate.unpinnable:
            return
        full = may_copy and not self.has_room(candidate.bytes)
        may_copy = may_copy and not full
        # A hard link does not survive an overwrite in place. A one-shot push would rather start again than copy.
        copy_first = may_copy and self._daemon and (reused or not candidate.number)
        if not copy_first and self.spool.pin(candidate, copy=False):
            return
        if full:
            self.note("the spool has no room for a copy, so a rotation may take a checkpoint first; see --spool-max")
        elif may_copy and not self.spool.pin(candidate, copy=True) and candidate.is_unchanged():
            # A copy that fails late, as at a disk quota, must not be made again at every scan.
            candidate.unpinnable = not self.spool.pin(candidate, copy=False)
            self.note(f"{self.spool.folder} cannot be written, so nothing is pinned; choose another with --spool")

    def has_room(self, size: int) -> bool:
        return self.spool.excess(sum(map(self.spool.held_bytes, [*self.candidates.values()])), size, size) <= 0

    def without_secrets(self, candidate: Candidate) -> Candidate:
        """A copy, which later scans leave alone."""
        secret = [name for name, path in candidate.paths().items() if self.is_secret(path, f"{candidate.name}/{name}")]
        if weights := next((name for name in secret if candidate.one_file or names.is_model(name)), None):
            raise BadCheckpoint(f"{weights} holds a Hub token beside the weights; save it without the token.")
        return candidate.model_copy(update={"files": {n: f for n, f in candidate.files.items() if n not in secret}})

    def is_secret(self, path: Path, name: str, limit: float = secrets.SMALL) -> bool:
        if found := path.stat().st_size <= limit and secrets.holds_token(path, self._token()):
            self.note(f"{name} holds a Hub token, so it is left out")
        return found

    def unpin(self, candidate: Candidate) -> None:
        """Lets the trainer's rotation take it. It stays a candidate for as long as the trainer keeps it."""
        if candidate.pinned:
            self.spool.release(candidate)
            if found := self.found.get(candidate.stamp):
                candidate.folder, candidate.files, candidate.pinned = found.base, found.files, False
            else:
                del self.candidates[candidate.stamp]

    def forget(self, candidate: Candidate) -> None:
        self.spool.release(candidate)
        self.candidates.pop(candidate.stamp, None)

    def trim(self, expendable: Sequence[Candidate]) -> None:
        """Drops pins, in the order given, until the spool is within its limits."""
        held = {candidate.stamp: self.spool.held_bytes(candidate) for candidate in self.candidates.values()}
        largest = max((candidate.bytes for candidate in self.candidates.values()), default=0)
        for candidate in expendable:
            if held.get(candidate.stamp) and self.spool.excess(sum(held.values()), 0, largest) > 0:
                freed = text.size(held.pop(candidate.stamp))
                self._log.warning("dropped from the full spool", checkpoint=candidate.name, freed=freed)
                self.unpin(candidate)

    def may_delete(self, found: Found, stored_files: int) -> bool:
        """Whether every file of it was sent, and the trainer is done with its name."""
        if not found.number or self._is_root(found):
            return False
        if incomplete := bool(found.excluded or found.left_out or len(found.files) != stored_files):
            self.note(f"{found.name} is not deleted here, since some of its files were left out")
        return not incomplete

    def delete(self, found: Found) -> None:
        with contextlib.suppress(OSError):
            if all(File.of((found.base / name).stat()) == file for name, file in found.files.items()):
                for name in found.files:
                    (found.base / name).unlink()
                self._log.info("deleted the local copy", checkpoint=found.name)
                for folder, _, _ in () if found.loose else os.walk(found.base, topdown=False):
                    Path(folder).rmdir()

    def close(self) -> None:
        """Keeps, for the next start, only the pins that the trainer no longer has."""
        for candidate in list(self.candidates.values()):
            if candidate.stamp in self.found:
                self.forget(candidate)
            elif candidate.pinned:
                self._log.warning("left in the spool", checkpoint=candidate.name, folder=str(candidate.folder))
        self.spool.close()

    def note(self, note: str) -> None:
        if note not in self.notes:
            self.notes.add(note)
            self._log.warning("passed over", reason=note)

    def _is_root(self, found: Found) -> bool:
        return self.path.resolve() in (found.base, found.base / found.name) and (not found.loose or self.path.is_file())

    def _is_remnant(self, found: Found) -> bool:
        whole = self._last_whole.get(found.name, {})
        return len(found.files) < len(whole) and found.files.items() <= whole.items() and not found.temporary

    def _consider(self, found: Found, judge: Judge, stored: Collection[Save], now: float) -> Held | None:
        step = found.number.value if found.number else None
        named = self.is_named
        self._forget_unfinished(found)
        try:
            whole, is_whole = self._judged(found, judge)
        except NotWhole as reason:
            if found.stamp in self.candidates:
                self.forget(self.candidates[found.stamp])
            # Nothing was written since this name was stored, so the trainer is deleting it.
            untouched_since = max((file.modified_at for file in found.files.values()), default=0)
            if not named and any(s.name == found.name and s.found_at >= untouched_since for s in stored):
                return None
            return Held(found.name, found.stamp, str(reason), step, found.saved_at)
        still_since = self._first_seen[found.stamp]
        still_since = max(still_since, found.changed_at) if found.changed_at <= now else still_since
        trusted = (named and not whole.may_be_mixed) or self.trainer_ended == "well"
        if whole.doubt and not trusted and now < still_since + tuning.seconds("doubt"):
            return Held(found.name, found.stamp, whole.doubt, step, found.saved_at)
        # timm's `last` gets its numbered name a moment later.
        if (known := self.candidates.get(found.stamp)) and known.name != found.name:
            self.forget(known)
        candidate = self.candidates.get(found.stamp) or self._admit(found, whole, is_whole, now)
        settle = self._settings.settle
        if settle is None:
            settle = _SETTLE_MARKED if whole.marked and not found.lacks_usual_files else _SETTLE_UNKNOWN
        if self.hurry and whole.marked:
            settle = min(settle, 1)
        if named or self.trainer_ended or now >= still_since + settle:
            return None
        self.pin(candidate, may_copy=self._daemon, reused=any(save.name == found.name for save in stored))
        return Held(
            found.name,
            found.stamp,
            f"it must lie unchanged for {settle:g} s",
            step,
            found.saved_at,
            still_since + settle,
        )

    def _forget_unfinished(self, found: Found) -> None:
        """What was taken for whole was not, if its save went on before it had lain still."""
        for earlier in list(self.candidates.values()):
            if earlier.name == found.name and earlier.stamp != found.stamp and not earlier.save:
                before = self._last_whole.get(found.name, {})
                same_weights = all(found.files.get(path) == before[path] for path in filter(names.is_weights, before))
                if same_weights or not earlier.marked:
                    self.forget(earlier)

    def _judged(self, found: Found, judge: Judge) -> tuple[Whole, bool]:
        try:
            whole = judge(found)
            if not (self._settings.node and whole.doubt):
                return whole, True
        except NotWhole:
            if not self._settings.node:
                raise
        return judge(found, part=True), False

    def _admit(self, found: Found, whole: Whole, is_whole: bool, now: float) -> Candidate:
        for note in found.notes:
            self.note(note)
        last_written = [path for path in found.files if path.endswith(".metadata")] or found.files
        self._last_whole[found.name] = found.files
        self.candidates[found.stamp] = Candidate.model_construct(
            set(),
            stamp=found.stamp,
            name=found.name,
            folder=found.base,
            files=found.files,
            number=found.number,
            one_file=found.is_one_file,
            marked=whole.marked,
            whole=is_whole,
            needs=whole.needs if self._settings.node else {},
            facts=whole.facts if self._settings.node else {},
            seal=whole.seal,
            saved_at=min(found.saved_at, now),
            found_at=now,
            began_at=times.save_began_at(found) if self._settings.node else 0,
            ended_at=max(found.files[path].modified_at for path in last_written),
        )
        if whole.seal:
            self._seals = dict([*self._seals.items()][-100:]) | {whole.seal: found.saved_at}
        return self.candidates[found.stamp]

    def _review_departed(self) -> None:
        """A pin outlives the trainer's own copy, if it was finished: it had lain still, or a marker vouched for it."""
        for candidate in list(self.candidates.values()):
            finished = candidate.save or (candidate.marked and candidate.whole)
            if candidate.stamp not in self.found and not (candidate.pinned and finished and candidate.is_unchanged()):
                self.forget(candidate)

    def _describe(self, candidates: Sequence[Candidate], logs: Collection[Path], metric: str | None) -> None:
        own_logs = self.logs_of({candidate.name for candidate in candidates}, logs)
        facts = metrics.of(candidates, own_logs, metric, alone=len(self.found) == 1)
        for candidate in sorted(candidates, key=lambda candidate: not candidate.number):
            try:
                sketch = candidate.save.sketch if candidate.save else candidate.sketch()
            except OSError:
                self.forget(candidate)
                continue
            (step, scores), saved_at = facts[candidate.stamp], candidate.saved_at
            numbered = (c.save for c in self.candidates.values() if c.number and c.save and not candidate.number)
            # A copy named `best` goes behind its original, which is then sent first, and is no sign of a rollback.
            if original := next(
                (save for save in numbered if save.sketch == sketch and step in (save.step, None)), None
            ):
                step, saved_at = original.step, original.saved_at - 0.002
            # What a person pushes by name is the newest, however old its files are.
            placed_at = candidate.found_at if self.is_named else saved_at
            candidate.save = Save(
                name=candidate.name,
                step=step,
                bytes=candidate.bytes,
                files=len(candidate.files),
                has_optimizer=any(map(names.is_optimizer, candidate.files)),
                saved_at=saved_at,
                found_at=candidate.found_at,
                order=Order(0, 0, int(placed_at * 1000)),
                stamps=(candidate.stamp,),
                sketch=sketch,
                seal=candidate.seal,
                metrics=scores,
            )
            self.spool.note(candidate)
