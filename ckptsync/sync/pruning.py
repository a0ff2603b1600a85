"""Carries out retention's plan. A dry run is the same plan, not carried out."""

import time
from dataclasses import dataclass

from ckptsync import retention, text, tuning
from ckptsync.errors import UsageError
from ckptsync.hub import Change, Store
from ckptsync.ledger import Entry, Ledger, Part, PartManifest, newest_first
from ckptsync.manifest import MAX_FILES, Payload
from ckptsync.record import Damaged
from ckptsync.results import Pruned
from ckptsync.retention import Decision
from ckptsync.sync.parts import known_step
from ckptsync.sync.run import Run


@dataclass(frozen=True)
class Removal:
    decisions: list[Decision]
    ledger: Ledger
    """With tombstones for as many as one commit can remove."""
    paths: dict[str, Payload | None]

    @property
    def more(self) -> bool:
        return len(self.ledger.listed()) > sum(decision.keep for decision in self.decisions)

    def change(self) -> Change | None:
        doomed = [d.entry.folder for d in self.decisions if not d.keep]
        what = (
            doomed[0][:80] if len(doomed) == 1 else text.count(len(doomed), "checkpoint") if doomed else "stale parts"
        )
        return Change(f"Remove {what}", self.ledger, remove=self.paths) if self.paths else None


def removal(store: Store, ledger: Ledger) -> Removal:
    decisions = _safe_plan(store, ledger)
    paths: dict[str, Payload | None] = {}
    tombstones = []
    for entry in reversed([decision.entry for decision in decisions if not decision.keep]):
        if paths and len(paths) + entry.files > MAX_FILES:
            break
        try:
            paths |= {f"{entry.folder}/{name}": payload for name, payload in store.manifest(entry).payloads.items()}
        except Damaged:
            # Without it there is no telling which files in the folder are ours, and it may arrive whole next time.
            if entry.mark != "bad":
                kept = Decision(entry, True, ("its manifest cannot be read; prune again, or mark it bad",))
                decisions = [kept if decision.entry is entry else decision for decision in decisions]
                continue
        paths |= dict.fromkeys([entry.manifest_path, entry.verdict_path])
        metrics = {k: v for k, v in entry.metrics.items() if k == ledger.rules.metric or "loss" in k}
        tombstones.append(entry.but(removed_at=time.time(), metrics=metrics))
    too_old = store.client.now() - tuning.seconds("abandon")
    for part in [part for part in ledger.parts.values() if part.stored_at < too_old or _is_outrun(part, ledger)]:
        ledger, staged = without_part(store, ledger, part)
        paths |= staged
    return Removal(decisions, ledger.having(*tombstones), paths)


def _is_outrun(part: Part, ledger: Ledger) -> bool:
    """Whether its checkpoint would be removed as soon as it was whole."""
    newest = ledger.newest_good()
    scored = ledger.scored(part, ledger.rules.metric) if ledger.rules.keep_best else part
    # A node that knows no step cannot place its part in the run's order.
    if not (newest and scored) or known_step(part) is None or part.saved_at >= newest.saved_at:
        return False
    stand_in = Entry.stand_in(scored, part.folder, resumable=part.has_optimizer or newest.has_optimizer)
    return not any(d.keep for d in retention.plan([*ledger.listed(), stand_in], ledger.rules) if d.entry is stand_in)


def without_part(
    store: Store, ledger: Ledger, part: Part, manifest: PartManifest | None = None
) -> tuple[Ledger, dict[str, Payload | None]]:
    paths: dict[str, Payload | None] = {f"{part.folder}.json": None}
    try:
        manifest = manifest or store.document(PartManifest, f"{part.folder}.json")
        paths |= {f"{part.folder}/{name}": payload for name, payload in manifest.payloads.items()}
    except Damaged:
        # Unlike a checkpoint's folder, this one holds nothing but ours.
        for path, stored in store.list(part.folder).items():
            paths[path] = Payload(bytes=stored.bytes, sha256=stored.sha256) if stored.sha256 else None
    return ledger.closing(part), paths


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
    trusted = [entry.but(status="pending") if entry.folder in {*damaged, *incomplete} else entry for entry in listed]
    return [
        Decision(d.entry, True, (damaged[d.entry.folder],))
        if d.entry.folder in damaged and d.entry.mark != "bad"
        else d
        for d in retention.plan(trusted, ledger.rules)
    ]


def prune(run: Run, *, dry_run: bool = False) -> Pruned:
    plans: list[Removal] = []
    reclaimed_before = run.store.reclaimed

    def edit(ledger: Ledger) -> Change | None:
        plans.append(removal(run.store, ledger))
        return plans[-1].change()

    if dry_run:
        edit(run.ledger.but(rules=run.rules))
    else:
        run.update(edit, tidy=True)
        while plans and plans[-1].more:
            run.update(edit, tidy=True)
    # A plan is made again after a conflict and for each commit of a long removal, and the last word on each counts.
    latest = {decision.entry.folder: decision for plan in plans for decision in plan.decisions}
    decisions = [latest[entry.folder] for entry in newest_first(decision.entry for decision in latest.values())]
    doomed = [decision.entry for decision in decisions if not decision.keep]
    return Pruned(
        checkpoints=[run.planned(decision) for decision in decisions],
        dry_run=dry_run,
        paths_removed=sum(entry.files for entry in doomed),
        bytes_removed=sum(entry.bytes for entry in doomed),
        bytes_reclaimed=run.store.reclaimed - reclaimed_before,
        history_kept=run.store.why_history_stays(run.rules) if doomed else None,
    )


def is_done(run: Run) -> bool:
    return all(decision.keep for decision in retention.plan(run.ledger.listed(), run.rules))


def check_metric(entries: list[Entry], metric: str | None) -> None:
    """A misspelt metric would protect nothing, so it is refused before anything is removed."""
    if metric and entries and not any(metric in entry.metrics for entry in entries):
        names = ", ".join(sorted({name for entry in entries for name in entry.metrics})[:30])
        remedy = f"choose one of: {names}" if names else "--attach the log that has it"
        raise UsageError(f"No checkpoint has the metric {metric!r}; {remedy}.")
