"""How a run stands, for `status`, the webhook and the metrics. Nothing here makes a request."""

import dataclasses
import os
from typing import Literal

from ckptsync.report.status import RunStatus
from ckptsync.sync import parts
from ckptsync.sync.run import Run
from ckptsync.sync.syncer import Syncer


def of_ledger(run: Run) -> RunStatus:
    listed, good = run.ledger.listed(), run.ledger.newest_good()
    pending = [entry for entry in listed if entry.status == "pending"]
    rows = parts.waiting(run.ledger) + [
        (entry.name, entry.reason or "its checks are not finished") for entry in pending
    ]
    ahead = [save.found_at for save in (*pending, *run.ledger.parts.values()) if not good or save.order > good.order]
    return RunStatus(
        dest=str(run.dest),
        mode="hub",
        process="stopped",
        newest_good=dataclasses.asdict(run.checkpoint(good)) if good else None,
        newest_good_at=good.saved_at if good else None,
        rejected=next((f"{entry.name}: {entry.reason}" for entry in listed[:1] if entry.status == "rejected"), None),
        waiting=[{"name": name, "reason": reason} for name, reason in rows],
        waiting_since=min(ahead, default=None),
        behind_after=run.settings.behind,
        checkpoints=len(listed),
        stored_bytes=sum(entry.bytes for entry in listed),
    )


def of_syncer(syncer: Syncer, mode: Literal["watch", "wrapper", "push"], before: RunStatus | None = None) -> RunStatus:
    status, good = of_ledger(syncer.run), syncer.run.ledger.newest_good()
    ahead = [entry.found_at for entry in syncer.planner.unsent if not good or entry.order > good.order]
    ahead += [held.saved_at for held in syncer.source.held if not good or held.saved_at > good.saved_at]
    ahead += filter(None, [status.waiting_since])
    # Checkpoints come and go while the Hub is out of reach, and the wait is counted from the first of them.
    if ahead and before and before.waiting_since and before.newest_good_at == status.newest_good_at:
        ahead.append(before.waiting_since)
    return dataclasses.replace(
        status,
        source=str(syncer.source.path),
        mode=mode,
        process="running",
        waiting=[dataclasses.asdict(row) for row in syncer.waiting()],
        waiting_since=min(ahead, default=None),
        notes=sorted(syncer.source.notes.copy())[:10]
        if os.path.lexists(syncer.source.path)
        else ["the source does not exist yet"],
    )
