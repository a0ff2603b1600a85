"""`list`: a run's checkpoints. It only reads."""

from ckptsync.commands import parents, selection
from ckptsync.model.ledger import newest_first
from ckptsync.multinode import joining
from ckptsync.report import rows
from ckptsync.results import Checkpoint
from ckptsync.run import Run


def list_checkpoints(run: Run) -> list[Checkpoint]:
    """Raises `NoCheckpoint` if there is none."""
    entries = newest_first([*run.refresh().listed(), *joining.unjoined(run)])
    if not entries:
        parents.check_is_empty(run)
        error = selection.none_in(run)
        error.result = []
        raise error
    return [rows.checkpoint(run.dest, entry, run.rules) for entry in entries]
