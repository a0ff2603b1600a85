"""What happened to a run.

Whatever the ledger shows is read off the difference between two ledgers, so no event is lost when a later step fails.
Only `Sent` and `Changed`, which it does not show, are reported by a job.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass

from structlog.stdlib import BoundLogger

from ckptsync.model.destination import Destination
from ckptsync.model.ledger import Entry, Ledger
from ckptsync.model.verdict import Verdict


@dataclass(frozen=True)
class Published:
    """A checkpoint is listed."""

    entry: Entry


@dataclass(frozen=True)
class Judged:
    """A checkpoint's status was recorded."""

    entry: Entry
    verdict: Verdict | None
    """`None` if a bad copy made it pending again."""


@dataclass(frozen=True)
class Removed:
    """A checkpoint is no longer listed."""

    entry: Entry


@dataclass(frozen=True)
class Sent:
    """A checkpoint's files, or this node's part of them, were uploaded and stored."""

    entry: Entry
    bytes: int


@dataclass(frozen=True)
class Changed:
    """A checkpoint's local files changed under its job."""

    entry: Entry


Event = Published | Judged | Removed | Sent | Changed


def between(before: Ledger, after: Ledger, ours: Mapping[str, Verdict | None]) -> list[Event]:
    """What happened to the folders in `ours`, which has the verdict that was written for each, if any.

    Other writers announce their own changes. Verdicts come last, since one ends a checkpoint's story.
    """
    events = [event for folder, verdict in ours.items() for event in _changes(before, after, folder, verdict)]
    return sorted(events, key=lambda event: (Published, Removed, Judged).index(type(event)))


def _changes(before: Ledger, after: Ledger, folder: str, verdict: Verdict | None) -> Iterator[Event]:
    old, new = before.checkpoints.get(folder), after.checkpoints.get(folder)
    if not new:
        return
    if not old:
        yield Published(new)
    if new.removed_at and not (old and old.removed_at):
        yield Removed(new)
    if new.checked_at != (old.checked_at if old else 0):
        yield Judged(new, verdict)


def write_to_log(log: BoundLogger, dest: Destination, event: Event, history_kept: str | None) -> None:
    entry = event.entry
    match event:
        case Published():
            log.info("published", checkpoint=entry.name, path=dest.path(entry.folder))
        case Removed():
            log.info("removed", checkpoint=entry.name, path=dest.path(entry.folder), history_kept=history_kept)
        case Changed():
            log.warning("changed while it was being sent", checkpoint=entry.name)
        case Judged(verdict=verdict):
            write = log.info if entry.good else log.error if entry.bad else log.warning
            write(entry.status, checkpoint=entry.name, device=verdict and verdict.forward.device, reason=entry.reason)
