"""`mark`: a manual mark, which keeps a checkpoint for good or condemns it, or accepts a suspect."""

import contextlib
import time
from collections.abc import Iterator
from typing import Literal

from ckptsync.errors import BadCheckpoint
from ckptsync.model import health
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged
from ckptsync.model.signs import Summarised
from ckptsync.model.summary import Summary
from ckptsync.model.verdict import Verdict, judge
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.results import Checkpoint
from ckptsync.run import Run
from ckptsync.store.hub import Change


def mark(run: Run, name: str, word: Literal["keep", "bad", "ok", "clear"]) -> Checkpoint:
    run.refresh()
    named = selection.named(run, name)
    chosen = next((entry for entry in named if word == "ok" and entry.status == "suspect"), named[0])

    def edit(ledger: Ledger) -> Change | None:
        if not (entry := ledger.still_listed(chosen)):
            raise BadCheckpoint(f"{name} was pruned just now; `ckptsync list` shows what is left.")
        wanted = (
            None if word == "clear" or (word, entry.mark) == ("ok", "bad") else entry.mark if word == "ok" else word
        )
        if entry.mark != wanted or entry.fallback:
            entry = entry.replace(mark=wanted, fallback=None, marked_at=time.time())
        change = Change(f"Mark {entry.folder[:80]} {word}", ledger.with_entries(entry))
        change = _accepting(run, change, entry) if word == "ok" else change
        return change if change.ledger != ledger else None

    ledger = run.update(edit, tidy=True)
    return rows.checkpoint(run.dest, ledger.checkpoints[chosen.folder], ledger.rules)


def _accepting(run: Run, change: Change, entry: Entry) -> Change:
    """Returns the change extended by a new verdict for the suspect, and for each later one that follows from it."""
    if entry.status == "rejected":
        raise BadCheckpoint(f"{entry.name} is rejected ({entry.reason}), and no suspect; `mark keep` lets you pull it.")
    if entry.status == "pending":
        raise BadCheckpoint(
            f"{entry.name} is pending, and only a suspect can be accepted; run `ckptsync verify` on it."
        )
    ledger, put = change.ledger, {}
    for suspect in [entry, *_followers(run, ledger, entry)] if entry.suspect else ():
        verdict = run.store.document(Verdict, suspect.verdict_path)
        status, reason = judge(verdict.scan, verdict.forward)
        verdict = verdict.replace(status=status, reason=reason, checked_at=suspect.next_check_time())
        ledger = ledger.with_entries(suspect.with_verdict(verdict).replace(accepted=True))
        put[suspect.verdict_path] = verdict.encode()
    return Change(change.title, ledger, put)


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
    assessed = zip(points, health.follow(start[0], points), strict=True)
    return [point.entry for point, assessment in assessed if assessment.health.outcome in ("follows", "unusual")]


def _summarised(run: Run, entries: list[Entry]) -> Iterator[Summarised]:
    for entry in entries:
        with contextlib.suppress(Damaged):
            yield Summarised(entry, run.store.document(Summary, entry.summary_path))
