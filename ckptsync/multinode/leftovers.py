"""Removes the parts that will never be joined, or whose checkpoint no rule would keep."""

import time
from collections.abc import Iterable

from ckptsync.config import tuning
from ckptsync.hub import Change, Store
from ckptsync.model import retention
from ckptsync.model.entry import Unsent
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload, objects_of
from ckptsync.model.part import Part, PartManifest
from ckptsync.model.record import Damaged
from ckptsync.multinode import scores
from ckptsync.multinode.parts import complete_saves, known_step
from ckptsync.run import Run


def stale(ledger: Ledger, now: float) -> list[Part]:
    """Age alone does not condemn a save that has all its parts: its join may only have met a full quota."""
    too_old, complete = now - tuning.seconds("abandon"), {part.id for save in complete_saves(ledger) for part in save}
    return [
        p for p in ledger.parts.values() if (p.stored_at < too_old and p.id not in complete) or _is_outrun(p, ledger)
    ]


def remove_stale(run: Run) -> None:
    """Unlists them. The prune that follows frees their storage."""

    def edit(ledger: Ledger) -> Change | None:
        doomed = stale(ledger, run.store.client.now())
        return without(run.store, Change("Remove stale parts", ledger), doomed) if doomed else None

    if stale(run.ledger, run.store.client.now()):
        run.update(edit)


def without(store: Store, change: Change, parts: Iterable[Part], manifests: Iterable[PartManifest] = ()) -> Change:
    """Returns the change extended by the removal of these parts. `manifests` may have those of the first few."""
    ledger, remove, known = change.ledger, dict(change.remove), iter(manifests)
    for part in parts:
        ledger = ledger.without_part(part, time.time())
        remove |= _paths(store, part, next(known, None))
    return Change(change.title, ledger, change.put, remove)


def _paths(store: Store, part: Part, manifest: PartManifest | None) -> dict[str, Payload | None]:
    paths: dict[str, Payload | None] = {part.manifest_path: None}
    try:
        manifest = manifest or store.document(PartManifest, part.manifest_path)
        paths |= objects_of(part.folder, manifest.payloads)
    except Damaged:
        # Unlike a checkpoint's folder, this one holds nothing but ours.
        for path, stored in store.list(part.folder).items():
            paths[path] = Payload(bytes=stored.bytes, sha256=stored.sha256) if stored.sha256 else None
    return paths


def _is_outrun(part: Part, ledger: Ledger) -> bool:
    """Whether its checkpoint would be removed as soon as it was joined."""
    newest = ledger.newest_good()
    scored = scores.with_metric(part, ledger) if ledger.rules.keep_best else part
    # A node that knows no step cannot place its part in the run's order.
    if not (newest and scored) or known_step(part) is None or part.saved_at >= newest.saved_at:
        return False
    joined = Unsent(**scored.save_fields(), folder=part.folder, resumable=part.has_optimizer or newest.has_optimizer)
    return part.folder not in retention.kept([*ledger.listed(), joined], ledger.rules)
