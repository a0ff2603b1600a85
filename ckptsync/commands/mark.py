"""`mark`: a manual mark, which keeps a checkpoint for good or condemns it."""

import time
from typing import Literal

from ckptsync.commands import selection
from ckptsync.errors import BadCheckpoint
from ckptsync.hub import Change
from ckptsync.model.ledger import Ledger
from ckptsync.report import rows
from ckptsync.results import Checkpoint
from ckptsync.run import Run


def mark(run: Run, name: str, wanted: Literal["keep", "bad"] | None) -> Checkpoint:
    run.refresh()
    chosen = selection.named(run, name)[0]

    def edit(ledger: Ledger) -> Change | None:
        if not (entry := ledger.still_listed(chosen)):
            raise BadCheckpoint(f"{name} was pruned just now; `ckptsync list` shows what is left.")
        if entry.mark == wanted:
            return None
        marked = entry.replace(mark=wanted, marked_at=time.time())
        return Change(f"Mark {entry.folder[:80]} {wanted or 'clear'}", ledger.with_entries(marked))

    return rows.checkpoint(run.dest, run.update(edit, tidy=True).checkpoints[chosen.folder])
