"""`list`: a run's checkpoints. It only reads."""

from ckptsync.model import lines
from ckptsync.multinode import join
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.results import Checkpoint
from ckptsync.run import Run


def list_checkpoints(run: Run) -> list[Checkpoint]:
    """Raises `NoCheckpoint` if there is none."""
    entries = lines.run_by_run([*run.refresh().listed(), *join.unjoined(run)])
    if not entries:
        selection.check_is_empty(run)
        raise selection.none_in(run).with_result([])
    return rows.checkpoints(run.dest, run.ledger, entries)
