"""Carries out retention's plan. A dry run is the same plan, not carried out."""

import contextlib
import time
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass

from ckptsync.errors import NewerFormat
from ckptsync.model import lines, packs, retention
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import MAX_FILES, Payload
from ckptsync.model.record import Damaged
from ckptsync.model.retention import Decision
from ckptsync.report import rows
from ckptsync.results import Pruned
from ckptsync.run import auditing
from ckptsync.run.download import BadCopy
from ckptsync.run.readback import Proof
from ckptsync.run.run import Run, Task
from ckptsync.store.journal import Change
from ckptsync.store.store import Store
from ckptsync.util import text

_MOST_TO_AUDIT = 100
_MOST_TO_SLIM = 100
"""In one commit, which carries their manifests."""


@dataclass(frozen=True)
class _Removal:
    """As much of the plan as one commit can carry out."""

    decisions: list[Decision]
    ledger: Ledger
    """With the tombstones, and with the damage that was found."""
    paths: Mapping[str, Payload | None]
    manifests: Mapping[str, Payload | bytes]
    """Of those that are slimmed."""
    found_damage: bool

    @property
    def leaves_more(self) -> bool:
        left = ((decision, self.ledger.still_listed(decision.entry)) for decision in self.decisions)
        return any(entry and (not d.keep or (d.slim and not entry.slimmed_files)) for d, entry in left)

    def change(self) -> Change | None:
        if not self.paths:
            return Change("Record damage", self.ledger) if self.found_damage else None
        doomed = [d.entry.folder for d in self.decisions if not d.changes_nothing]
        what = doomed[0][:80] if len(doomed) == 1 else text.count(len(doomed), "checkpoint")
        verb = "Slim" if all(decision.keep for decision in self.decisions) else "Remove"
        return Change(f"{verb} {what}", self.ledger, self.manifests, self.paths)


def with_removals(run: Run, change: Change) -> Change:
    """Returns the change extended by the removal of what it displaces, so that both are one commit."""
    # An audit lists the whole run, so a verdict that removes nothing leaves that of a long run to the next prune.
    listed = change.ledger.listed()
    if len(listed) > _MOST_TO_AUDIT and retention.leaves_all_as_it_is(listed, change.ledger.rules):
        return change
    try:
        removal = _removal(run.store, change.ledger)
    except NewerFormat as error:
        run.log.warning("nothing is pruned", cause=str(error))
        return change
    put = {path: content for path, content in change.put.items() if path not in removal.paths}
    return Change(change.title, removal.ledger, put | dict(removal.manifests), {**change.remove, **removal.paths})


def _removal(store: Store, ledger: Ledger) -> _Removal:
    decisions, audited = _safe_plan(store, ledger)
    doomed = [decision.entry for decision in decisions if not decision.keep]
    # Without its manifest there is no telling which files in a folder are ours, and the next download may be right.
    change, unread = unlisting(store, audited, doomed, gives_up_on=lambda entry: entry.mark == "bad")
    change, unslimmed = _with_slimming(store, change, [decision.entry for decision in decisions if decision.slim])
    why = ("its manifest cannot be read; prune again, or mark it bad",)
    stays = [entry for entry in (*unread, *unslimmed) if entry.mark != "bad"]
    decisions = [Decision(d.entry, True, why) if d.entry in stays else d for d in decisions]
    return _Removal(decisions, change.ledger, change.remove, change.put, audited != ledger)


def _with_slimming(store: Store, change: Change, entries: Sequence[Entry]) -> tuple[Change, list[Entry]]:
    """Extends the change by as many as it can take. Also returns those whose manifests could not be read."""
    put, remove, slimmed, unread = dict(change.put), dict(change.remove), list[Entry](), []
    for entry in reversed(entries):
        if remove and (len(remove) + entry.files > MAX_FILES or len(slimmed) >= _MOST_TO_SLIM):
            break
        try:
            whole = store.manifest(entry)
        except Damaged:
            unread.append(entry)
            continue
        put[entry.manifest_path] = encoded = (slim := whole.slim()).encode()
        staying = slim.objects
        remove |= {path: file for path, file in whole.objects.items() if path not in staying}
        slimmed.append(entry.stored_as(slim, store.backend.id_of(encoded)))
    return Change(change.title, change.ledger.with_entries(*slimmed), put, remove), unread


def unlisting(
    store: Store, ledger: Ledger, entries: Sequence[Entry], *, gives_up_on: Callable[[Entry], bool]
) -> tuple[Change, list[Entry]]:
    """The change that removes as many as one can, the oldest first, and those whose manifests could not be read.

    Of those, the ones that it `gives_up_on` are unlisted all the same, and their files stay.
    """
    paths: dict[str, Payload | None] = {}
    tombstones, unread = [], []
    for entry in reversed(entries):
        if paths and len(paths) + entry.files > MAX_FILES:
            break
        try:
            paths |= store.manifest(entry).objects
        except Damaged:
            unread.append(entry)
            if not gives_up_on(entry):
                continue
            paths |= store.possible_bases(entry)
        paths |= dict.fromkeys(entry.record_paths)
        tombstones.append(entry.as_tombstone(ledger.rules.metric))
    title = f"Remove {text.count(len(tombstones), 'checkpoint')}"
    return Change(title, ledger.with_entries(*tombstones), remove=paths), unread


def _safe_plan(store: Store, ledger: Ledger) -> tuple[list[Decision], Ledger]:
    """The plan, once the store has shown that what stays can be restored, and the ledger with any damage in it.

    Nothing is removed from a line in which damage has just been found. Raises `NewerFormat`.
    """
    listed, rules = ledger.listed(), ledger.rules
    decisions = retention.plan(listed, rules)
    lacks_the_metric = rules.keep_best and not any(rules.metric in entry.metrics for entry in listed)
    if lacks_the_metric and not all(decision.keep for decision in decisions):
        decisions = [Decision(entry, True, (f"no checkpoint has the metric {rules.metric} yet",)) for entry in listed]
    damage = auditing.find_damage(store, [d.entry for d in decisions if d.keep], _displacing(decisions))
    audited = auditing.with_damage(ledger, damage)
    damaged = {
        lines.group_of(e, rules): e for e in audited.listed() if e.damaged and not ledger.checkpoints[e.folder].damaged
    }

    def after_the_audit(decision: Decision) -> Decision:
        entry, culprit = audited.checkpoints[decision.entry.folder], damaged.get(lines.group_of(decision.entry, rules))
        if entry.folder in damage:
            return Decision(entry, True, (*decision.reasons, damage[entry.folder]))
        return (
            Decision(entry, True, (f"{culprit.name} cannot be restored",))
            if culprit and not decision.changes_nothing
            else decision
        )

    return list(map(after_the_audit, decisions)), audited


def _displacing(decisions: list[Decision]) -> list[Entry]:
    """The newest good one, and all for which something may go. A milestone replaces only its own step."""
    kept, doomed_steps = (
        [d for d in decisions if d.keep and d.entry.good],
        {d.entry.step for d in decisions if not d.keep},
    )
    rivals = (d for d in kept if d.entry.step in doomed_steps or set(d.reasons) - retention.LASTING)
    holders = (d for d in kept if d.entry.resumable and not d.slim) if any(d.slim for d in kept) else ()
    return [decision.entry for decision in (*kept[:1], *(rivals if doomed_steps else ()), *holders)]


def prove_bases(run: Run, task: Task, ledger: Ledger) -> bool:
    """Reads back the bases that are due for it. Returns whether all were sound.

    That is every ten saves or every day, and before a good checkpoint that does without them is removed.
    """
    if not any(entry.bases for entry in ledger.listed()):
        return True
    decisions = retention.plan(ledger.listed(), ledger.rules)
    doomed = [decision.entry for decision in decisions if not decision.changes_nothing and decision.entry.good]
    due = packs.with_unread_bases(ledger, time.time())
    for entry in _displacing(decisions):
        rivals = [e for e in doomed if lines.group_of(e, ledger.rules) == lines.group_of(entry, ledger.rules)]
        if any(folder not in (e.folder, *(e.bases or ())) for folder in entry.bases or () for e in rivals):
            due.append(entry)
    if not (is_sound := read_bases(run, task, due)) or not due:
        return is_sound
    now = time.time()

    def note(stored: Ledger) -> Change | None:
        read = [e for entry in due if (e := stored.still_listed(entry)) and e.bases_read_at < now - 0.001]
        noted = stored.with_entries(*(entry.replace(bases_read_at=now) for entry in read))
        return Change("Note bases as read", noted) if read else None

    run.update(note)
    return True


def read_bases(run: Run, task: Task, entries: Iterable[Entry], *, their_own_too: bool = False) -> bool:
    """Reads from the store the bases that these need, and records any damage. Returns whether there was none."""
    proof, is_sound = Proof(run, task, "a base", None), True
    for entry in entries:
        with contextlib.suppress(Damaged):
            manifest = run.store.manifest(entry)
            names = [name for name, file in manifest.payloads.items() if file.pack]
            bases = dict(zip(names, packs.bases_in(manifest), strict=True))
            bases = {name: base for name, base in bases.items() if their_own_too or base.folder != entry.folder}
            bad = set(proof.finish("", {path: file for base in bases.values() for path, file in base.objects.items()}))
            for name, base in bases.items():
                if not bad.isdisjoint(base.objects):
                    is_sound, foreign = False, manifest.payloads[name].base
                    auditing.record_bad_copy(run, entry, BadCopy(entry.name, name, base.file.stored.sha256, foreign))
    return is_sound


def prune(run: Run, task: Task | None = None, *, dry_run: bool = False) -> Pruned:
    """Removes what the rules do not keep, and frees its storage."""
    plans: list[_Removal] = []
    reclaimed_before = run.journal.reclaimed

    def edit(ledger: Ledger) -> Change | None:
        plans.append(_removal(run.store, ledger))
        return plans[-1].change()

    if dry_run:
        edit(run.ledger)
    else:
        prove_bases(run, task or Task(), run.ledger)
        run.update(edit, tidy=True)
        while plans and plans[-1].leaves_more:
            run.update(edit, tidy=True)
    # A plan is made again after a conflict and for each commit of a long removal, and the last decision on each counts.
    latest = {decision.entry.folder: decision for plan in plans for decision in plan.decisions}
    slimmed = {d.entry.folder: d for plan in plans for d in plan.decisions if d.slim}
    now = run.ledger.checkpoints
    slimmed = {folder: d for folder, d in slimmed.items() if dry_run or (folder in now and now[folder].slimmed_files)}
    latest |= {folder: decision for folder, decision in slimmed.items() if latest[folder].keep}
    decisions = [latest[entry.folder] for entry in lines.newest_first(decision.entry for decision in latest.values())]
    doomed = [decision.entry for decision in decisions if not decision.keep]
    return Pruned(
        checkpoints=[rows.planned(run.dest, decision, run.ledger) for decision in decisions],
        dry_run=dry_run,
        paths_removed=sum(entry.files for entry in doomed) + sum(_optimizer_files(run.store, now[f]) for f in slimmed),
        bytes_removed=sum(e.stored_bytes for e in doomed) + sum(d.entry.optimizer_bytes for d in slimmed.values()),
        bytes_reclaimed=run.journal.reclaimed - reclaimed_before,
        history_kept=run.journal.why_history_stays(run.rules) if doomed or slimmed else None,
        notes=list(filter(None, [lines.note_on((d.entry for d in decisions if d.keep), run.rules)])),
    )


def _optimizer_files(store: Store, entry: Entry) -> int:
    return entry.slimmed_files or len(store.manifest(entry).optimizer_files)


def is_done(ledger: Ledger) -> bool:
    """Whether the rules keep all that is listed, and no base is due to be read."""
    is_all_kept = retention.leaves_all_as_it_is(ledger.listed(), ledger.rules)
    return is_all_kept and not packs.with_unread_bases(ledger, time.time())
