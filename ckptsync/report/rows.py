"""The ledger's entries as the API's results."""

import dataclasses
from collections.abc import Iterable

from ckptsync.model import lines
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry, Rules, Unsent
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import iso
from ckptsync.model.retention import Decision
from ckptsync.model.standing import accepting, problem_of
from ckptsync.report import troubles
from ckptsync.results import Checkpoint, Planned


def checkpoint(dest: Destination, entry: Entry, rules: Rules) -> Checkpoint:
    is_stored = not isinstance(entry, Unsent)
    return Checkpoint(
        name=entry.name,
        step=entry.step,
        status=entry.status if is_stored else "pending",
        path=path(dest, entry) if is_stored else "",
        bytes=entry.bytes,
        files=entry.files,
        digest=entry.digest,
        generation=entry.order.generation,
        reason=reason(dest, entry),
        mark=entry.mark,
        resumable=entry.resumable and entry.good,
        metrics=entry.metrics,
        saved_at=iso(entry.saved_at),
        group=lines.group_of(entry, rules),
        stored_bytes=entry.stored_bytes,
        slimmed=bool(entry.slimmed_files),
        checked_at=iso(entry.last_checked_at) if entry.last_checked_at else None,
    )


def path(dest: Destination, entry: Entry) -> str:
    return dest.path(entry.place).rstrip("/")


def checkpoints(dest: Destination, ledger: Ledger, entries: Iterable[Entry]) -> list[Checkpoint]:
    """With what only the whole ledger shows: which are fallbacks, and which were saved in a time of trouble."""
    notes, found = troubles.fallback_notes(str(dest), ledger), list(troubles.of_ledger(str(dest), ledger))

    def row(entry: Entry) -> Checkpoint:
        begun = [t for line, onset, t in found if line == entry.line and entry.order > (onset.before or ())]
        return dataclasses.replace(
            checkpoint(dest, entry, ledger.rules), fallback=notes.get(entry.folder), troubles=begun
        )

    return list(map(row, entries))


def reason(dest: Destination, entry: Entry) -> str | None:
    """With the remedy, where only a person can get it further."""
    if entry.suspect:
        return f"{entry.reason}; {accepting(str(dest), entry.name)}"
    problem = problem_of(entry)
    return f"{entry.reason}; {problem.remedy(str(dest))}" if problem and problem.kind == "damaged" else entry.reason


def planned(dest: Destination, decision: Decision, ledger: Ledger) -> Planned:
    fields = vars(checkpoint(dest, decision.entry, ledger.rules))
    fields |= {"fallback": troubles.fallback_note(str(dest), decision, ledger)}
    return Planned(**fields, keep=decision.keep, reasons=list(decision.reasons), slim=decision.slim)
