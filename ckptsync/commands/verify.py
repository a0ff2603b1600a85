"""`verify`: checks stored checkpoints again, from the stored bytes."""

import contextlib
import time
from collections.abc import Collection, Iterator, Sequence

from ckptsync.config.values import Budget
from ckptsync.errors import BadCheckpoint, Error, NoCheckpoint
from ckptsync.model import packs
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged
from ckptsync.model.verdict import Verdict
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.results import Audit, Audited, Verified
from ckptsync.run import Run, Task, auditing, download, verdicts
from ckptsync.run.readback import Proof
from ckptsync.store.failures import Forbidden
from ckptsync.store.journal import Change
from ckptsync.util import text

_NOTED_EVERY = 300
"""Seconds. Checks that change nothing are noted together, since the Hub limits commits."""


def verify(run: Run, task: Task, name: str | None) -> Verified:
    run.refresh()
    selection.join_parts(run, task)
    entry = selection.named(run, name)[0]
    verdict = _check(run, task, entry)
    if verdict.status == "pending":
        raise Error(f"{entry.name} could not be checked, as {verdict.reason}; try again.")
    task.progress(None)
    entry = _record(run, entry, verdict)
    if entry.checked_at != verdict.checked_at:
        entry = _note_as_checked(run, [entry.replace(audited_at=time.time())]).checkpoints.get(entry.folder, entry)
    result = Verified(rows.checkpoint(run.dest, entry, run.rules), verdict.without_summary().as_json())
    if entry.mark == "bad":
        problem = f"{entry.name} is marked bad; if it is not, run `ckptsync mark` on it with clear."
    elif entry.status not in ("verified", run.settings.require):
        problem = f"{entry.name} is {entry.status}: {(entry.reason or verdict.reason or '').rstrip('.')}."
    else:
        return result
    raise BadCheckpoint(problem).with_result(result)


def verify_all(runs: Sequence[Run], task: Task, budget: Budget) -> Audited:
    """The longest unchecked come first. The first is checked whatever the budget, so that each call gets further."""
    began_at, spent, audits, queue = time.monotonic(), 0, list[Audit](), []
    for run in runs:
        run.refresh()
        selection.join_parts(run, task)
        queue += [(run, entry) for entry in run.ledger.listed()]
    if not queue:
        for run in runs[:1]:
            selection.listed(run)
        raise NoCheckpoint("There is no checkpoint to check; send one with `ckptsync push`.")
    to_note: dict[Run, list[Entry]] = {run: [] for run in runs}

    def note_all() -> None:
        for run, entries in to_note.items():
            if entries:
                _note_as_checked(run, entries)
                entries.clear()

    noted_at = began_at
    try:
        for run, entry in sorted(queue, key=lambda item: item[1].last_checked_at):
            size = packs.storage([entry])
            if audits and (spent + size > budget.bytes or time.monotonic() - began_at > budget.seconds):
                break
            spent += size
            audits.append(_audit(run, task, entry, to_note[run]))
            if time.monotonic() - noted_at > _NOTED_EVERY:
                note_all()
                noted_at = time.monotonic()
    finally:
        note_all()
    problems = [f"{audit.dest}: {audit.problem}" for audit in audits if audit.problem]
    for run in (run for run in runs if any(audit.dest == str(run.dest) for audit in audits)):
        problems += _damaged_attachments(run, task)
    result = Audited(audits, spent, len(queue) - len(audits), problems)
    if problems:
        raise BadCheckpoint(f"The audit found {text.count(len(problems), 'problem')}. {problems[0]}").with_result(
            result
        )
    return result


def _check(run: Run, task: Task, entry: Entry) -> Verdict:
    with run.scratch_folder() as folder:
        try:
            return verdicts.download_and_check(run, task, entry, folder)
        except download.BadCopy as bad:
            with _unless_read_only(run):
                auditing.record_bad_copy(run, entry, bad)
            raise


def _record(run: Run, entry: Entry, verdict: Verdict) -> Entry:
    """Returns the entry as it is with the verdict, whether or not that can be stored."""
    with _unless_read_only(run):
        return verdicts.record(run, entry, verdict, anew=True)
    return verdicts.as_if_recorded(run, entry, verdict)


@contextlib.contextmanager
def _unless_read_only(run: Run) -> Iterator[None]:
    """A token that can only read is good enough for checking."""
    try:
        yield
    except Forbidden:
        run.log.warning("not recorded", cause="the token can only read")


def _audit(run: Run, task: Task, entry: Entry, to_note: list[Entry]) -> Audit:
    """One that was known to be bad or suspect, and still is, is no problem."""
    entry, problem, skipped = run.ledger.checkpoints.get(entry.folder, entry), None, None
    try:
        verdict = _check(run, task, entry)
        if verdict.forward.outcome == "skipped" and verdict.status != "rejected":
            skipped = verdict.forward.reason
        if verdict.status == "pending":
            problem = f"{entry.name} could not be checked, as {verdict.reason}; try again."
        elif verdict.status != entry.status and not (verdict.status == "intact" and entry.status == "verified"):
            before, entry = entry, _record(run, entry, verdict)
            if not entry.good and not (before.bad or before.suspect):
                problem = f"{entry.name} is {entry.status}: {(entry.reason or '').rstrip('.')}."
        if not problem and entry.status == "intact" and run.settings.require == "verified":
            problem = f"{entry.name} is intact: {(verdict.reason or '').rstrip('.')}."
    except Damaged as damage:
        current = run.refresh().still_listed(entry)
        # A prune may have removed it meanwhile.
        entry, problem = current or entry, str(damage) if current else None
    to_note.append(entry := entry.replace(audited_at=time.time()))
    task.progress(None)
    run.log.info("checked", checkpoint=entry.name, status=entry.status, problem=problem, no_forward_pass=skipped)
    return Audit(str(run.dest), rows.checkpoint(run.dest, entry, run.rules), problem, skipped)


def _damaged_attachments(run: Run, task: Task) -> list[str]:
    attached = run.refresh().attached
    bad = Proof(run, task, "attached files", None).finish("", attached) if attached else []
    # A daemon may have replaced it meanwhile.
    same = (name for name in bad if run.refresh().attached.get(name) == attached[name])
    return [f"{run.dest}: the attached {name} is missing or differs from its record." for name in same]


def _note_as_checked(run: Run, entries: Collection[Entry]) -> Ledger:
    """Stores their `audited_at`, and nothing else of them."""

    def edit(ledger: Ledger) -> Change | None:
        pairs = ((ledger.still_listed(entry), entry.audited_at) for entry in entries)
        noted = ledger.with_entries(*(entry.replace(audited_at=at) for entry, at in pairs if entry))
        return Change(f"Note {text.count(len(entries), 'checkpoint')} as checked", noted) if noted != ledger else None

    with _unless_read_only(run):
        return run.update(edit)
    return run.ledger
