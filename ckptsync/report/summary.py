"""A run's status as far as its ledger shows it."""

from collections.abc import Sequence
from dataclasses import asdict

from ckptsync.config import Settings
from ckptsync.model.ledger import Ledger
from ckptsync.report import rows
from ckptsync.report.status import RunStatus
from ckptsync.results import Waiting


def of_ledger(settings: Settings, ledger: Ledger, waiting_parts: Sequence[Waiting]) -> RunStatus:
    listed, good = ledger.listed(), ledger.newest_good()
    pending = [entry for entry in listed if entry.status == "pending"]
    unchecked = [Waiting(entry.name, entry.reason or "its checks are not finished") for entry in pending]
    ahead = [save.found_at for save in (*pending, *ledger.parts.values()) if not good or save.order > good.order]
    return RunStatus(
        dest=str(settings.dest),
        mode="hub",
        process="stopped",
        newest_good=asdict(rows.checkpoint(settings.dest, good)) if good else None,
        newest_good_at=good.saved_at if good else None,
        rejected=next((f"{entry.name}: {entry.reason}" for entry in listed[:1] if entry.status == "rejected"), None),
        waiting=[asdict(row) for row in (*waiting_parts, *unchecked)],
        waiting_since=min(ahead, default=None),
        behind_after=settings.behind,
        checkpoints=len(listed),
        stored_bytes=sum(entry.bytes for entry in listed),
    )
