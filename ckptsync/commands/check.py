"""`check`: judges the saves in a run folder as a push would, with no Hub. It only reads."""

import itertools
import os
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from ckptsync.checks.forward import forward
from ckptsync.checks.scan import scan as scan_tensors
from ckptsync.config import Settings
from ckptsync.errors import BadCheckpoint, Error, NoCheckpoint, UsageError
from ckptsync.model import health, lines, losses, placing
from ckptsync.model.comparison import Summarised
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.trouble import Level
from ckptsync.model.verdict import PROBE_LOSS, Forward, Scan, judge, not_resumable
from ckptsync.report import troubles
from ckptsync.results import Checked, CheckedSave, Transfer, Trouble
from ckptsync.run import Task, verdicts
from ckptsync.source.candidate import Files
from ckptsync.source.describing import describe
from ckptsync.source.log_owners import LogOwners
from ckptsync.source.ready.readiness import Complete, Readiness, Training, Unfinished
from ckptsync.source.scanner import Snapshot, first_scan

_NO_PASS = Forward(outcome="skipped")


def check(settings: Settings, task: Task) -> Checked:
    snapshot = look_at(settings)
    sightings = list(Readiness(settings).assess(snapshot, (), (), Training.FAILED, named=snapshot.is_one_checkpoint))
    complete = [seen.candidate for seen in sightings if isinstance(seen, Complete)]
    saves = describe(complete, snapshot, None, named=False, is_part=False)
    unfinished = {seen.candidate.stat_hash: seen for seen in sightings if isinstance(seen, Unfinished)}
    entries = [*map(Unsent.of_save, [*saves.values(), *(seen.candidate.save for seen in unfinished.values())])]
    placed = placing.place((), entries, placing.Claims())
    found = _scan_all([entry for entry in placed if entry.folder in saves], snapshot, settings, task)
    rows: list[CheckedSave] = []
    open_troubles: list[Trouble] = []
    for line in reversed(lines.by_line(placed).values()):
        judged = _judged([entry for entry in reversed(line) if entry.folder in saves], found)
        rows += [
            _row(*judged[e.folder]) if e.folder in judged else _row(e, [unfinished[e.folder].reason])
            for e in reversed(line)
        ]
        onsets = troubles.onsets([judged[entry.folder][0] for entry in line if entry.folder in judged])
        open_troubles += [onset.as_trouble() for onset in onsets]
    notes = sorted(snapshot.notes)
    if len(rows) > 1 and not any(row.losses for row in rows):
        notes += [problem for problem in LogOwners(snapshot).problems() if problem not in notes]
        notes.append("no loss was found in the saves or in a log beside them, so only their tensors are compared")
    result = Checked(rows, open_troubles, notes)
    newest = {row.line: row for row in rows}.values()
    if bad := next((row for row in newest if row.status not in ("intact", "verified")), None):
        raise BadCheckpoint(f"{bad.name} is {bad.status}", "do not resume from it").with_result(result)
    return result


def look_at(settings: Settings) -> Snapshot:
    """Raises unless the source has a checkpoint."""
    assert settings.source
    if not settings.source.exists():
        raise UsageError(
            f"{settings.source} does not exist; give a checkpoint, or the folder that the trainer saves to."
        )
    if not (snapshot := first_scan(settings)).found:
        why = f" ({min(snapshot.notes)})" if snapshot.notes else ""
        raise NoCheckpoint(
            f"There is no checkpoint in {settings.source}{why}; give the folder that the trainer saves to."
        )
    return snapshot


def _scan_all(
    entries: Sequence[Entry], snapshot: Snapshot, settings: Settings, task: Task
) -> dict[str, tuple[Scan, Forward]]:
    """By stat hash, what each one's own checks find."""

    def checks(entry: Entry) -> tuple[Scan, Forward]:
        files = Files.of(snapshot.found[entry.folder]).in_its_folder()
        scanned = scan_tensors(files.folder, list(files.stats), task.cancel, python=settings.check_python)
        if scanned.outcome == "skipped":
            raise Error(f"{entry.name} could not be scanned ({scanned.reason}); try again.")
        if settings.device == "none" or scanned.outcome == "failed" or scanned.hollow:
            return scanned, _NO_PASS
        options, beside = verdicts.options(settings), files.folder.parent
        return scanned, forward(files.folder, list(files.stats), options, task.cancel, dict(os.environ), beside)

    found, total = {}, sum(entry.bytes for entry in entries)
    pool = ThreadPoolExecutor(2)
    try:
        read = itertools.accumulate(entry.bytes for entry in entries)
        for entry, done, findings in zip(entries, read, pool.map(checks, entries), strict=True):
            task.progress(Transfer("checking", entry.name, done, total))
            found[entry.folder] = findings
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
        task.progress(None)
    return found


def _judged(line: Sequence[Entry], found: dict[str, tuple[Scan, Forward]]) -> dict[str, tuple[Entry, list[str]]]:
    """By stat hash, each of a line's saves with its status, and its signs. The oldest comes first."""
    judged: dict[str, tuple[Entry, list[str]]] = {}
    points = []
    for entry in line:
        scanned, passed = found[entry.folder]
        status, reason = judge(scanned, passed)
        is_resumable = (entry.has_optimizer or scanned.has_optimizer) and not scanned.bad_state
        entry = entry.with_probe(passed.probe).replace(resumable=is_resumable, checked_at=time.time())
        judged[entry.folder] = (
            entry.replace(status=status, reason=reason),
            [*_own_signs(scanned, passed, status, reason)],
        )
        points += [Summarised(entry, scanned.summary)] if scanned.summary and status != "rejected" else []
    assessed = list(zip(points, health.follow(None, points), strict=True))
    cleared = {order for _, one in assessed for trouble in one.health.troubles for order in trouble.cleared}
    for point, (compared, _, signs) in assessed:
        entry, own = judged[point.entry.folder]
        if compared.outcome == "ruined" and entry.order not in cleared:
            entry = entry.replace(status="suspect", reason=compared.reason)
        first_of_a_kind = {sign.figure: sign for sign in reversed(signs)}.values()
        loud = [sign.words for sign in signs if sign.level > Level.HINT and sign in first_of_a_kind]
        judged[entry.folder] = entry.replace(troubles=compared.troubles), [*dict.fromkeys([*loud, *own])]
    return judged


def _own_signs(scanned: Scan, passed: Forward, status: str, reason: str | None) -> Iterator[str]:
    if reason and (status == "rejected" or scanned.extent != "all" or scanned.hollow or passed is not _NO_PASS):
        yield reason
    if scanned.bad_state and status != "rejected":
        yield not_resumable(scanned.bad_state)


def _row(entry: Entry, signs: list[str]) -> CheckedSave:
    """One that has not been judged is not complete."""
    names = [name for name in (*losses.names_of(entry.metrics), PROBE_LOSS) if name in entry.metrics]
    status: Any = "incomplete" if entry.status == "pending" else entry.status
    shown = {name: entry.metrics[name] for name in names}
    return CheckedSave(entry.name, entry.step, status, entry.line, shown, signs, entry.resumable and entry.good)
