"""A run's status, from its ledger and from what its source adds to that."""

import dataclasses
from dataclasses import asdict

from ckptsync.model import lines, packs
from ckptsync.model.destination import Destination
from ckptsync.model.ledger import Ledger
from ckptsync.model.standing import standing
from ckptsync.report import rows
from ckptsync.report.status import RunStatus


def of_ledger(status: RunStatus, ledger: Ledger, read_at: float, *, all_lines: bool = False) -> RunStatus:
    """Returns the status as it is with this ledger. With no source, it is about all the run's lines."""
    listed, dest, view = ledger.listed(), Destination.parse(status.dest), status.view
    own_lines = view.lines if view and not all_lines else ()
    ours = [entry for entry in listed if entry.good and (not own_lines or entry.line in own_lines)]
    good = next(iter(lines.of_one_run(ours)), None)
    return dataclasses.replace(
        status,
        problems=standing(ledger, view, all_lines=all_lines),
        newest_good=asdict(rows.checkpoint(dest, good, ledger.rules)) if good else None,
        newest_good_at=good.saved_at if good else None,
        suspects=sum(entry.suspect for entry in listed),
        sample_hashes=[entry.sample_hash for entry in listed[:200]],
        read_at=read_at,
        lines_note=lines.note_on(listed, ledger.rules),
        checkpoints=len(listed),
        stored_bytes=packs.storage(listed),
    )
