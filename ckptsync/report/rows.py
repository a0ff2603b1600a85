"""The ledger's entries as the API's results."""

from ckptsync.model import lines
from ckptsync.model.destination import Destination
from ckptsync.model.entry import Entry, Rules, Unsent
from ckptsync.model.record import iso
from ckptsync.model.retention import Decision
from ckptsync.model.standing import problem_of
from ckptsync.results import Checkpoint, Planned


def checkpoint(dest: Destination, entry: Entry, rules: Rules) -> Checkpoint:
    is_stored = not isinstance(entry, Unsent)
    return Checkpoint(
        name=entry.name,
        step=entry.step,
        status=entry.status if is_stored else "pending",
        path=dest.path(entry.folder) if is_stored else "",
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
        checked_at=iso(entry.last_checked_at) if entry.last_checked_at else None,
    )


def reason(dest: Destination, entry: Entry) -> str | None:
    """With the remedy, where only a person can get it further."""
    problem = problem_of(entry)
    needs_a_person = problem and problem.kind in ("suspect", "damaged")
    return f"{entry.reason}; {problem.remedy(str(dest))}" if problem and needs_a_person else entry.reason


def planned(dest: Destination, decision: Decision, rules: Rules) -> Planned:
    return Planned(**vars(checkpoint(dest, decision.entry, rules)), keep=decision.keep, reasons=list(decision.reasons))
