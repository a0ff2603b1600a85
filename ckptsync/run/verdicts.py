"""Turns a checkpoint's findings into a verdict, and records it."""

import contextlib
import time
from collections.abc import Callable, Iterable

from ckptsync.hub import Change
from ckptsync.model import retention
from ckptsync.model.ledger import Entry, Ledger
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import Forward, ReadBack, Verdict, judge
from ckptsync.run.checking import Findings, options_id
from ckptsync.run.run import Run

_NO_PASS = Forward(outcome="skipped", reason="no node ran it on all of its files; `ckptsync verify` does")


def verdict_on(
    entry: Entry, ledger: Ledger, read_back: ReadBack, findings: Findings, unsent: Iterable[Entry] = ()
) -> Verdict:
    """The guard's reference may be a checkpoint that is not judged yet, or one of the `unsent`."""
    others = retention.presumed_good([*ledger.checkpoints.values(), *unsent])
    forward = findings.forward or _NO_PASS
    status, reason = judge(findings.scan, forward, retention.diverged(entry, others, ledger.rules))
    return Verdict(
        digest=entry.digest,
        status=status,
        reason=reason,
        checked_at=time.time(),
        read_back=read_back,
        scan=findings.scan,
        forward=forward,
    )


def record(
    run: Run, entry: Entry, verdict: Verdict, extend: Callable[[Change], Change] = lambda c: c, *, anew: bool = False
) -> Entry:
    """Stores the verdict, and returns the entry as it is then.

    `extend` may add to the same commit. `anew` stores the verdict even if it has the same status as the last.
    """
    checked_with = None if verdict.forward.retry else options_id(run.settings)

    def edit(ledger: Ledger) -> Change | None:
        current = ledger.still_listed(entry)
        if not current or current.checked_at == verdict.checked_at:
            return None
        if _says_less(run, verdict, current) or (not anew and _is_no_news(verdict, current, checked_with)):
            return None
        metrics = entry.metrics | current.metrics
        judged = current.with_verdict(verdict).replace(checked_with=checked_with, metrics=metrics)
        title = f"Mark {entry.folder[:80]} {verdict.status}"
        return extend(Change(title, ledger.with_entries(judged), {entry.verdict_path: verdict.encode()}))

    return run.update(edit, tidy=True).checkpoints.get(entry.folder, entry)


def record_bad_copy(run: Run, entry: Entry, reason: str) -> None:
    """Makes it pending until a node that has the files sends them again. A bad copy is not a bad checkpoint."""

    def edit(ledger: Ledger) -> Change | None:
        current = ledger.still_listed(entry)
        if not current or current.bad or (current.status, current.reason) == ("pending", reason):
            return None
        pending = current.replace(status="pending", reason=reason, checked_at=time.time())
        title = f"Mark {entry.folder[:80]} pending"
        return Change(title, ledger.with_entries(pending), remove={entry.verdict_path: None})

    run.update(edit, tidy=True)


def _is_no_news(verdict: Verdict, current: Entry, checked_with: str | None) -> bool:
    return verdict.status == current.status and (current.checked_with == checked_with or verdict.status != "intact")


def _says_less(run: Run, verdict: Verdict, current: Entry) -> bool:
    """A check that could not run overturns nothing that one which did run has found."""
    if verdict.status != "intact":
        return verdict.status == "pending"
    if current.status == "rejected":
        with contextlib.suppress(Damaged):
            return run.store.document(Verdict, current.verdict_path).forward.outcome == "failed"
    return current.status == "verified"
