"""`list`: a run's checkpoints. It only reads."""

from ckptsync.commands import parents, selection
from ckptsync.model import lines
from ckptsync.multinode import joining
from ckptsync.report import rows
from ckptsync.results import Checkpoint
from ckptsync.run import Run


def list_checkpoints(run: Run) -> list[Checkpoint]:
    """Raises `NoCheckpoint` if there is none."""
    entries = lines.run_by_run([*run.refresh().listed(), *joining.unjoined(run)])
    if not entries:
        parents.check_is_empty(run)
        error = selection.none_in(run)
        error.result = []
        raise error
    return [rows.checkpoint(run.dest, entry, run.rules) for entry in entries]
