"""What happened to a run.

Whatever the ledger shows is read off the difference between two ledgers, so no event is lost when a later step fails.
Only `Sent`, `Changed` and `WentBad`, which it does not show, are reported by a job.
"""

import shlex
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

from structlog.stdlib import BoundLogger

from ckptsync.model import lines
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger, Segment
from ckptsync.model.standing import problem_of
from ckptsync.model.verdict import Verdict
from ckptsync.report import rows, troubles


@dataclass(frozen=True)
class Event:
    """Something that happened to one checkpoint."""

    entry: Entry


class Published(Event):
    """A checkpoint is listed."""


class Slimmed(Event):
    """A checkpoint's optimizer state is removed."""


@dataclass(frozen=True)
class WentBack(Event):
    """A checkpoint has a lower step than the one saved before it, as after a rollback or a resume that failed."""

    before: Entry

    @property
    def words(self) -> str:
        steps = f"from {self.before.step} to {self.entry.step}"
        return f"the step went back {steps}; if that was no rollback, a resume has failed"


@dataclass(frozen=True)
class NewLine(Event):
    """A checkpoint continues none of those that are stored."""

    other: Entry
    """The newest of the line that it might be taken for."""

    def words(self, dest: Destination) -> str:
        older = min(self.entry, self.other, key=lambda entry: entry.saved_at)
        command = shlex.join(["ckptsync", "delete", str(dest), older.line])
        return (
            f"{self.entry.name} does not continue {self.other.name}, so each line keeps its own checkpoints; "
            f"to remove the older line, that of {older.name}, run `{command}`"
        )


@dataclass(frozen=True)
class Judged(Event):
    """A checkpoint's status was recorded."""

    verdict: Verdict | None
    """`None` if a bad copy made it pending again."""
    is_newly_good: bool = False
    """It has never been good before."""
    alarm: str | None = None
    """What has gone wrong and what to do about it, unless the saves next to it have shown that already."""


@dataclass(frozen=True)
class WentBad(Event):
    """A save is rejected, or is the second suspect in a row. It may not be stored yet."""

    since: Entry
    """The first save of the bad stretch."""


class Removed(Event):
    """A checkpoint is no longer listed."""


@dataclass(frozen=True)
class Sent(Event):
    """A checkpoint's files, or this node's part of them, were uploaded and stored."""

    bytes: int


class Changed(Event):
    """A checkpoint's local files changed under its job."""


def between(dest: str, before: Ledger, after: Ledger, ours: Mapping[str, Verdict | None]) -> list[Event]:
    """What happened to the folders in `ours`, which has the verdict that was written for each, if any.

    Other writers announce their own changes. Verdicts come last, since one ends a checkpoint's story.
    """
    events = [event for folder, verdict in ours.items() for event in _changes(dest, before, after, folder, verdict)]
    return sorted(events, key=lambda event: (Published, WentBack, NewLine, Removed, Slimmed, Judged).index(type(event)))


def _changes(dest: str, before: Ledger, after: Ledger, folder: str, verdict: Verdict | None) -> Iterator[Event]:
    old, new = before.checkpoints.get(folder), after.checkpoints.get(folder)
    if not new:
        return
    if not old:
        yield Published(new)
        yield from _went_back(before, new, after.segments.values())
        yield from _new_line(before, new, after.rules)
    if new.removed_at and not (old and old.removed_at):
        yield Removed(new)
    elif old and new.slimmed_files > old.slimmed_files:
        yield Slimmed(new)
    if new.checked_at != (old.checked_at if old else 0):
        is_newly_good = new.good and not (new.removed_at or (old and old.is_trusted))
        yield Judged(new, verdict, is_newly_good, _alarm(dest, before, after, new))


def _alarm(dest: str, before: Ledger, after: Ledger, new: Entry) -> str | None:
    """One trouble raises one alarm, and one more if it was a doubt and now leaves the line without good saves."""
    problem, loud = problem_of(new), [trouble for trouble in new.troubles if not trouble.is_quiet]
    if new.damaged or not (new.status in ("suspect", "rejected") or (new.good and loud)):
        return str(problem.as_error(dest)) if problem and new.damaged else None
    near = _neighbours(before, new)
    if problem:
        return None if any(e.status in ("suspect", "rejected") for e in near) else str(problem.as_error(dest))
    known = [trouble for entry in near for trouble in entry.troubles if not trouble.is_quiet]
    if any(t.is_fresh for t in known) or {t.before for t in loud} <= {t.before for t in known}:
        return None
    found = [
        t for line, onset, t in troubles.of_ledger(dest, after) if (line, onset.before) == (new.line, loud[-1].before)
    ]
    return next(
        (f"in trouble {troubles.in_words(t)}; {t.fallback} is kept; {t.remedy}" for t in found if t.fallback), None
    )


def _neighbours(ledger: Ledger, new: Entry) -> list[Entry]:
    """What was known of it before, the judged saves on either side, and the newest of its run's other names."""
    judged = [e for e in ledger.checkpoints.values() if e.checked_at and e.status != "pending" and e.mark != "bad"]
    by_line = lines.by_line(e for e in judged if e.line != new.line or e.order.generation == new.order.generation)
    own = by_line.pop(new.line, [])
    later, earlier = [e for e in own if e.order > new.order], [e for e in own if e.order < new.order]
    others = (line[0] for line in by_line.values() if lines.are_one_run(line[0], new))
    return [*(e for e in own if e.folder == new.folder), *later[-1:], *earlier[:1], *others]


def _went_back(ledger: Ledger, new: Entry, starts: Iterable[Segment]) -> Iterator[WentBack]:
    """Only the first of a generation that is listed has gone back. It is no news if `watch` has arranged it."""
    start = max((s for s in starts if s.began_at <= new.saved_at), key=lambda start: start.began_at, default=None)
    if start and start.resumed_step is not None and start.resumed_step < new.order.step:
        return
    series = (e for e in ledger.checkpoints.values() if e.series == new.series and e.step is not None)
    series = (e for e in series if not (e.is_alias or new.is_alias))
    alike = (e for e in series if e.line == new.line or not set(e.sources).isdisjoint(new.sources))
    latest = max(alike, key=lambda entry: entry.order, default=None)
    if latest and latest.rolled_back and not (start and start.resumed_from):
        return
    if latest and latest.order.generation < new.order.generation and new.order.step < latest.order.step:
        yield WentBack(new, latest)


def _new_line(ledger: Ledger, new: Entry, rules: Rules) -> Iterator[NewLine]:
    if any(lines.group_of(entry, rules) == lines.group_of(new, rules) for entry in ledger.checkpoints.values()):
        return
    others = (e for e in lines.apart(ledger.listed(), rules) if not lines.are_one_run(e, new))
    if other := min(others, key=lambda entry: entry.series != new.series, default=None):
        yield NewLine(new, other)


def write_to_log(log: BoundLogger, dest: Destination, event: Event, history_kept: str | None) -> None:
    entry = event.entry
    match event:
        case Published():
            log.info("published", checkpoint=entry.name, path=rows.path(dest, entry))
        case WentBack():
            log.warning("went back", checkpoint=entry.name, reason=event.words)
        case NewLine():
            log.warning("new line", checkpoint=entry.name, reason=event.words(dest))
        case Removed():
            log.info("removed", checkpoint=entry.name, path=rows.path(dest, entry), history_kept=history_kept)
        case Slimmed():
            log.info("slimmed", checkpoint=entry.name, history_kept=history_kept)
        case WentBad():
            log.error("went bad", checkpoint=entry.name, reason=entry.reason)
        case Changed():
            log.warning("changed while it was being sent", checkpoint=entry.name)
        case Judged(verdict=verdict, alarm=alarm):
            if entry.good and alarm:
                log.warning("unusual", checkpoint=entry.name, reason=alarm)
            write = (
                log.info
                if entry.good
                else log.warning
                if entry.status == "pending" and not entry.damaged
                else log.error
            )
            device, reason = verdict and verdict.forward.device, rows.reason(dest, entry)
            write(entry.status, checkpoint=entry.name, device=device, reason=reason)
