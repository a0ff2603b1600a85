"""`mark`: a manual mark, which keeps a checkpoint for good or condemns it, or accepts a suspect or a trouble."""

import contextlib
import dataclasses
import time
from collections.abc import Iterator
from typing import Literal

from ckptsync.errors import BadCheckpoint
from ckptsync.model import health, retention
from ckptsync.model.comparison import Summarised
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged
from ckptsync.model.summary import Summary
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.results import Checkpoint
from ckptsync.run import Run, verdicts
from ckptsync.store.journal import Change

Word = Literal["keep", "bad", "ok", "last-good", "clear"]


def mark(run: Run, name: str, word: Word) -> Checkpoint:
    run.refresh()
    named = selection.named(run, name)
    chosen = next((entry for entry in named if word == "ok" and entry.status == "suspect"), named[0])

    def edit(ledger: Ledger) -> Change | None:
        if not (entry := ledger.still_listed(chosen)):
            raise BadCheckpoint(f"{name} was pruned just now; `ckptsync list` shows what is left.")
        if word == "last-good":
            return _condemning_the_later(ledger, entry)
        wanted = (
            None if word == "clear" or (word, entry.mark) == ("ok", "bad") else entry.mark if word == "ok" else word
        )
        if entry.mark != wanted:
            entry = entry.replace(mark=wanted, marked_at=time.time())
        change = Change(f"Mark {entry.folder[:80]} {word}", ledger.with_entries(entry))
        change = _letting_go(_accepting(run, change, entry), entry) if word == "ok" else change
        return change if change.ledger != ledger else None

    ledger = run.update(edit, tidy=True)
    return rows.checkpoints(run.dest, ledger, [ledger.checkpoints[chosen.folder]])[0]


def _condemning_the_later(ledger: Ledger, entry: Entry) -> Change | None:
    if not entry.good:
        raise BadCheckpoint(f"{entry.name} is not good itself", "choose another from `ckptsync list`")
    later = (e for e in ledger.listed() if e.line == entry.line and e.order > entry.order and not e.mark)
    marked = [e.replace(mark="bad", marked_at=time.time()) for e in later if not (e.is_alias and e.step == entry.step)]
    return Change(f"Mark all after {entry.folder[:80]} bad", ledger.with_entries(*marked)) if marked else None


def _accepting(run: Run, change: Change, entry: Entry) -> Change:
    """Returns the change extended by a new verdict for the suspect, and for each later one that follows from it."""
    if entry.status == "rejected":
        raise BadCheckpoint(f"{entry.name} is rejected ({entry.reason}), and no suspect; `mark keep` lets you pull it.")
    if entry.status == "pending" and not entry.accepted:
        raise BadCheckpoint(
            f"{entry.name} is pending, and only a suspect can be accepted; run `ckptsync verify` on it."
        )
    for suspect in [entry, *_followers(run, change.ledger, entry)] if entry.suspect else ():
        change = verdicts.as_good(run, change, suspect, accepted=True)
    return change


def _letting_go(change: Change, entry: Entry) -> Change:
    """Closes the trouble that the checkpoint is the fallback of or, if there is none, the latest that it is in."""
    line = [other for other in change.ledger.listed() if other.line == entry.line]
    closed = {trouble.before for fallback, trouble in retention.fallbacks(line) if fallback.folder == entry.folder}
    closed = {trouble.before for trouble in entry.troubles[-1:]} if entry.suspect or not closed else closed
    now, changed = time.time(), []
    for other in line:
        if len(left := [trouble for trouble in other.troubles if trouble.before not in closed]) < len(other.troubles):
            # Its loss is the usual one from now on.
            changed.append(other.replace(troubles=left, marked_at=now, accepted=other.is_trusted))
    return dataclasses.replace(change, ledger=change.ledger.with_entries(*changed)) if changed else change


def _followers(run: Run, ledger: Ledger, accepted: Entry) -> list[Entry]:
    later = [
        entry
        for entry in reversed(ledger.listed())
        if entry.suspect and entry.order > accepted.order
        if entry.line == accepted.line
    ]
    if not (start := list(_summarised(run, [accepted]))):
        return [entry for entry in later if not entry.weights_hash and entry.names_hash == accepted.names_hash]
    points = list(_summarised(run, later))
    assessed = zip(
        points,
        health.follow(start[0]._replace(entry=accepted.replace(status="intact", accepted=True)), points),
        strict=True,
    )
    return [point.entry for point, assessment in assessed if assessment.health.outcome != "ruined"]


def _summarised(run: Run, entries: list[Entry]) -> Iterator[Summarised]:
    for entry in entries:
        with contextlib.suppress(Damaged):
            yield Summarised(entry, run.store.document(Summary, entry.summary_path))
