"""Carries out retention's plan. A dry run is the same plan, not carried out."""

import time
from dataclasses import dataclass

from ckptsync.errors import NewerFormat
from ckptsync.hub import Change, Store
from ckptsync.model import retention
from ckptsync.model.ledger import Ledger, newest_first
from ckptsync.model.manifest import MAX_FILES, Payload
from ckptsync.model.record import Damaged
from ckptsync.model.retention import Decision
from ckptsync.report import rows
from ckptsync.results import Pruned
from ckptsync.run.run import Run
from ckptsync.util import text


@dataclass(frozen=True)
class _Removal:
    """As much of the plan as one commit can carry out."""

    decisions: list[Decision]
    ledger: Ledger
    """With the tombstones."""
    paths: dict[str, Payload | None]

    @property
    def leaves_more(self) -> bool:
        return len(self.ledger.listed()) > sum(decision.keep for decision in self.decisions)

    def change(self) -> Change | None:
        if not self.paths:
            return None
        doomed = [d.entry.folder for d in self.decisions if not d.keep]
        what = doomed[0][:80] if len(doomed) == 1 else text.count(len(doomed), "checkpoint")
        return Change(f"Remove {what}", self.ledger, remove=self.paths)


def with_removals(run: Run, change: Change) -> Change:
    """Returns the change extended by the removal of what it displaces, so that both are one commit."""
    try:
        removal = _removal(run.store, change.ledger)
    except NewerFormat as error:
        run.log.warning("nothing is pruned", cause=str(error))
        return change
    put = {path: content for path, content in change.put.items() if path not in removal.paths}
    return Change(change.title, removal.ledger, put, {**change.remove, **removal.paths})


def _removal(store: Store, ledger: Ledger) -> _Removal:
    decisions = _safe_plan(store, ledger)
    paths: dict[str, Payload | None] = {}
    tombstones = []
    for entry in reversed([decision.entry for decision in decisions if not decision.keep]):
        if paths and len(paths) + entry.files > MAX_FILES:
            break
        try:
            paths |= {f"{entry.folder}/{name}": payload for name, payload in store.manifest(entry).payloads.items()}
        except Damaged:
            # Without it there is no telling which files in the folder are ours, and the next download may be right.
            if entry.mark != "bad":
                kept = Decision(entry, True, ("its manifest cannot be read; prune again, or mark it bad",))
                decisions = [kept if decision.entry is entry else decision for decision in decisions]
                continue
        paths |= dict.fromkeys([entry.manifest_path, entry.verdict_path])
        metrics = {k: v for k, v in entry.metrics.items() if k == ledger.rules.metric or "loss" in k}
        tombstones.append(entry.replace(removed_at=time.time(), metrics=metrics))
    return _Removal(decisions, ledger.with_entries(*tombstones), paths)


def _safe_plan(store: Store, ledger: Ledger) -> list[Decision]:
    """The plan, once the Hub has shown that what displaces a checkpoint is still there. Raises `NewerFormat`."""
    listed = ledger.listed()
    decisions = retention.plan(listed, ledger.rules)
    if all(decision.keep for decision in decisions):
        return decisions
    if ledger.rules.keep_best and not any(ledger.rules.metric in entry.metrics for entry in listed):
        return [Decision(entry, True, (f"no checkpoint has the metric {ledger.rules.metric} yet",)) for entry in listed]
    there = store.stat([entry.manifest_path for entry in listed])
    damaged: dict[str, str] = {}
    for entry in listed:
        if not (stored := there.get(entry.manifest_path)) or stored.id != entry.manifest_id:
            try:
                store.manifest(entry, afresh=True)
            except Damaged:
                damaged[entry.folder] = "its manifest is damaged; push it again, or mark it bad"
    incomplete = set()
    for entry in (entry for entry in listed if entry.good and entry.folder not in damaged):
        if not store.lacks(entry.folder, store.manifest(entry).payloads):
            break
        incomplete.add(entry.folder)
    if not (damaged or incomplete):
        return decisions
    trusted = [
        entry.replace(status="pending") if entry.folder in {*damaged, *incomplete} else entry for entry in listed
    ]
    return [
        Decision(d.entry, True, (damaged[d.entry.folder],))
        if d.entry.folder in damaged and d.entry.mark != "bad"
        else d
        for d in retention.plan(trusted, ledger.rules)
    ]


def prune(run: Run, *, dry_run: bool = False) -> Pruned:
    """Removes what the rules do not keep, and frees its storage."""
    plans: list[_Removal] = []
    reclaimed_before = run.store.reclaimed

    def edit(ledger: Ledger) -> Change | None:
        plans.append(_removal(run.store, ledger))
        return plans[-1].change()

    if dry_run:
        edit(run.ledger)
    else:
        run.update(edit, tidy=True)
        while plans and plans[-1].leaves_more:
            run.update(edit, tidy=True)
    # A plan is made again after a conflict and for each commit of a long removal, and the last decision on each counts.
    latest = {decision.entry.folder: decision for plan in plans for decision in plan.decisions}
    decisions = [latest[entry.folder] for entry in newest_first(decision.entry for decision in latest.values())]
    doomed = [decision.entry for decision in decisions if not decision.keep]
    return Pruned(
        checkpoints=[rows.planned(run.dest, decision) for decision in decisions],
        dry_run=dry_run,
        paths_removed=sum(entry.files for entry in doomed),
        bytes_removed=sum(entry.bytes for entry in doomed),
        bytes_reclaimed=run.store.reclaimed - reclaimed_before,
        history_kept=run.store.why_history_stays(run.rules) if doomed else None,
    )


def is_done(ledger: Ledger) -> bool:
    """Whether the rules keep all that is listed."""
    return all(decision.keep for decision in retention.plan(ledger.listed(), ledger.rules))
