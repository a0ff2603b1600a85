"""Turns a checkpoint's findings into a verdict, and records it."""

import contextlib
from collections.abc import Callable
from pathlib import Path

from ckptsync.hub import Change
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import Forward, Health, ReadBack, Status, Verdict, judge
from ckptsync.run import auditing, fetching
from ckptsync.run.checking import Checks, Findings, Subject, options_id
from ckptsync.run.comparing import NO_BACKLOG, Backlog, Predecessors
from ckptsync.run.run import Run
from ckptsync.run.task import Task

_NO_PASS = Forward(outcome="skipped", reason="no node ran it on all of its files; `ckptsync verify` does")


def verdict_on(
    run: Run,
    task: Task,
    entry: Entry,
    read_back: ReadBack,
    findings: Findings,
    backlog: Backlog = NO_BACKLOG,
    found_by_a_node: Health | None = None,
) -> Verdict:
    """Judges a checkpoint by itself, and then beside those before it, whether they are stored or in the `backlog`."""
    scan, forward, health = findings.scan, findings.forward or _NO_PASS, None
    entry = entry.with_probe(forward.probe)
    before = Predecessors(run, task, entry, run.ledger.listed(), backlog)
    status, reason = judge(scan, forward, before.diverged(scan.summary))
    if scan.summary:
        health, summary = before.assess(scan.summary)
        scan = scan.replace(summary=summary if summary.rows else None)
        # A node's own backlog may lie between the Hub's last good checkpoint and this one.
        if found_by_a_node and (
            health.outcome != "ruined" or (found_by_a_node.last_good or ()) > (health.last_good or ())
        ):
            health = found_by_a_node
        if status in ("intact", "verified"):
            status, reason = _with_health(run, entry, status, reason, health)
    return Verdict(
        digest=entry.digest,
        status=status,
        reason=reason,
        checked_at=entry.next_check_time(),
        read_back=read_back,
        scan=scan,
        forward=forward,
        health=health,
    )


def download_and_check(run: Run, task: Task, entry: Entry, folder: Path, backlog: Backlog = NO_BACKLOG) -> Verdict:
    """Runs all the checks on the Hub's own bytes, which are left in `folder`. The download is the read-back."""
    payloads = run.store.manifest(entry).payloads
    if bad := auditing.bad_copy(run.store, entry):
        raise bad
    fetching.fetch(run, task, entry, payloads, folder)
    findings = Checks(entry.name, Subject(folder, payloads, payloads), run, task).result()
    return verdict_on(run, task, entry, ReadBack(method="full", bytes=entry.stored_bytes), findings, backlog)


def files_of(entry: Entry, verdict: Verdict) -> dict[str, bytes]:
    """What is stored for a verdict. A summary that is there stays, since it may have more history."""
    summary = None if entry.weights_hash and entry.is_trusted else verdict.scan.summary
    files = {entry.verdict_path: verdict.without_summary().encode()}
    return files | ({entry.summary_path: summary.encode()} if summary else {})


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
        scored = current.replace(checked_with=checked_with, metrics=entry.metrics | current.metrics)
        title = f"Mark {entry.folder[:80]} {verdict.status}"
        return extend(Change(title, ledger.with_verdict(scored, verdict), files_of(current, verdict)))

    return run.update(edit, tidy=True).checkpoints.get(entry.folder, entry)


def _with_health(
    run: Run, entry: Entry, status: Status, reason: str | None, health: Health
) -> tuple[Status, str | None]:
    # A comparison that is less sure than the first was does not clear a suspect.
    stays_suspect = health.outcome != "follows" and entry.last_good is not None and not entry.accepted
    if run.rules.holds and (health.outcome == "ruined" or stays_suspect):
        return "suspect", health.reason or "it did not follow from the last good checkpoint"
    return status, "; ".join(filter(None, [health.reason and f"warning: {health.reason}", reason])) or None


def _is_no_news(verdict: Verdict, current: Entry, checked_with: str | None) -> bool:
    return verdict.status == current.status and (current.checked_with == checked_with or verdict.status != "intact")


def _says_less(run: Run, verdict: Verdict, current: Entry) -> bool:
    """A check that could not run overturns nothing that one which did run has found."""
    if verdict.status not in ("intact", "suspect"):
        return verdict.status == "pending"
    if verdict.status == "suspect" and current.is_trusted:
        return True
    if verdict.scan.unread and current.status != "pending" and current.scanned == "all":
        return True
    if verdict.forward.outcome == "skipped" and current.status in ("suspect", "rejected"):
        with contextlib.suppress(Damaged):
            before = run.store.document(Verdict, current.verdict_path).forward.outcome
            return before == "failed" or (before == "passed" and verdict.status == current.status)
    return current.status == "verified"
