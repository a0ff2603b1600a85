"""`status DEST`: how a run stands on the Hub. It only reads."""

import contextlib
from collections.abc import Iterator

from ckptsync.model.ledger import Ledger
from ckptsync.multinode import parts
from ckptsync.report import summary
from ckptsync.report.status import RunStatus
from ckptsync.run import Run, auditing


def from_hub(run: Run) -> RunStatus:
    """Also looks whether each checkpoint's files and objects are there."""
    ledger = run.refresh()
    if not run.store.exists:
        run.store.check_visible()
    good = [entry for entry in ledger.listed() if entry.good]
    status = _of(run, auditing.with_damage(ledger, auditing.find_damage(run.store, good, good[:1])))
    if not run.store.exists:
        status.notes.append("it does not exist; check the spelling of DEST")
    status.save_for_all()
    return status


@contextlib.contextmanager
def keeping_up_to_date(run: Run) -> Iterator[Run]:
    """For a command that changes the ledger. A daemon that is idle would not learn of that."""
    try:
        yield run
    finally:
        if run.read_at:
            _of(run, run.ledger).save_for_all()


def _of(run: Run, ledger: Ledger) -> RunStatus:
    return summary.of_ledger(run.settings, ledger, parts.waiting(ledger), run.read_at)
