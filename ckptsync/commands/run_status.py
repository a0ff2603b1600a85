"""How one run stands in the store and in its source. It only reads."""

import contextlib
import dataclasses
from collections.abc import Iterator

from ckptsync import config
from ckptsync.errors import Error
from ckptsync.model.ledger import Ledger
from ckptsync.model.standing import Problem
from ckptsync.multinode import parts
from ckptsync.report import status
from ckptsync.report.status import RunStatus
from ckptsync.restore import selection
from ckptsync.results import Waiting
from ckptsync.run import auditing
from ckptsync.run.run import Run
from ckptsync.source.candidate import Files
from ckptsync.source.discover.found import Found
from ckptsync.source.scanner import first_scan
from ckptsync.util import state


def from_hub(run: Run) -> list[RunStatus]:
    """That of each daemon here which serves the run, or else the store's. It looks whether the files are there too."""
    ledger = run.refresh()
    if not ledger.listed():
        selection.check_is_empty(run)
    good = [entry for entry in ledger.listed() if entry.good]
    ledger = auditing.with_damage(ledger, auditing.find_damage(run.store, good, good[:1]))
    here = [status.of_ledger(one, ledger, run.read_at, all_lines=True) for one in _update_all(run, ledger)]
    if served := [one for one in here if one.mode != "push"]:
        return list(map(with_later_saves, served))
    pending = (entry for entry in ledger.listed() if entry.status == "pending")
    waiting = [*parts.waiting(ledger), *(Waiting(e.name, e.reason or "its checks are not finished") for e in pending)]
    bare = RunStatus(str(run.dest), mode="hub", process="stopped", waiting=[vars(row) for row in waiting])
    bare.notes = [] if run.backend.exists else ["it does not exist; check the spelling of DEST"]
    on_hub = status.of_ledger(bare, ledger, run.read_at)
    # A push adds what its source has and the store lacks, until something newer has been stored.
    latest = [with_later_saves(one) for one in here if not good or good[0].found_at <= one.updated_at]
    knowing_more = (one for one in latest if not set(one.problems) <= set(on_hub.problems))
    return [max(knowing_more, key=lambda one: one.updated_at, default=on_hub)]


@contextlib.contextmanager
def keeping_up_to_date(run: Run) -> Iterator[Run]:
    """For a command that changes the ledger, so that a bare `status` knows of that at once."""
    try:
        yield run
    finally:
        if run.read_at:
            _update_all(run, run.ledger)


def with_later_saves(run: RunStatus) -> RunStatus:
    """For a push or a job that has ended: the trainer may have saved since, and nothing would send that."""
    if run.process != "stopped" or not run.source or run.source_seen_until is None or run.host != state.host():
        return run
    try:
        settings = config.settings(dest=run.dest, source=run.source, **run.discovery)
        found = first_scan(settings).found.values()
        later = [one for one in found if one.saved_at > run.source_seen_until and not _is_a_copy(one, run)]
    except (Error, OSError):
        return run
    newest = sorted(later, key=lambda one: one.saved_at)[-1:]
    return dataclasses.replace(run, problems=[*run.problems, *(Problem("saved later", one.name) for one in newest)])


def _is_a_copy(found: Found, run: RunStatus) -> bool:
    """Samples are too little to go by for a name that each save overwrites."""
    return found.is_numbered and Files.of(found).sample_hash(with_names=not found.is_one_file) in run.sample_hashes


def _update_all(run: Run, ledger: Ledger) -> list[RunStatus]:
    here = [status.of_ledger(one, ledger, run.read_at) for one in status.read_all() if one.dest == str(run.dest)]
    for one in here:
        one.save_as_update()
    return here
