"""`copy`: a run's checkpoints and records go to another destination. Nothing is removed at either end."""

import contextlib
import dataclasses
from collections.abc import Sequence

from ckptsync.errors import BadCheckpoint, UsageError
from ckptsync.hooks.attached_files import Attachments
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.record import Damaged
from ckptsync.multinode import join
from ckptsync.report import rows
from ckptsync.restore import selection
from ckptsync.restore.selection import Choice
from ckptsync.results import Copied
from ckptsync.run import Run, Task, auditing, mirroring, pruning, relay
from ckptsync.run.mirroring import Mirroring, copy_of
from ckptsync.run.run import without_secrets
from ckptsync.source.notes import Notes
from ckptsync.store.journal import Change
from ckptsync.util import text


def copy(origin: Run, target: Run, task: Task, choice: Choice, *, dry_run: bool) -> Copied:
    """Raises `BadCheckpoint`, after it has copied the others, if one cannot be."""
    if target.dest.is_sweep or origin.dest.is_same_place(target.dest):
        raise UsageError(f"{target.dest} is not another run's place; give TO a repo, prefix or folder of its own.")
    result, failures, was_outrun = _one_round(origin, target, task, choice, dry_run=dry_run)
    if was_outrun:
        # What a prune took from under it has a successor.
        more, failures, _ = _one_round(origin, target, task, choice, dry_run=dry_run)
        checkpoints, bytes_sent = [*more.checkpoints, *result.checkpoints], result.bytes_sent + more.bytes_sent
        result = dataclasses.replace(
            more, checkpoints=checkpoints, already_there=result.already_there, bytes_sent=bytes_sent
        )
    if not (dry_run or failures or choice != Choice() or target.ledger.newest_good()):
        failures = [BadCheckpoint(f"{target.dest} has no good checkpoint", f"see `ckptsync list` on {origin.dest}")]
    if failures:
        raise failures[0].with_result(result)
    return result


def _one_round(
    origin: Run, target: Run, task: Task, choice: Choice, *, dry_run: bool
) -> tuple[Copied, list[BadCheckpoint], bool]:
    """Also returns whether the origin removed one before it was copied."""
    target.refresh()
    is_chosen = choice != Choice()
    wanted, notes = _chosen(origin, task, choice) if is_chosen else _all_good(origin, target)
    twins = [twin for entry in wanted if (twin := copy_of(entry, target.ledger))]
    damage = auditing.find_damage(target.store, twins, twins[:1])
    if damage and not dry_run:
        target.update(lambda ledger: Change("Record damage", auditing.with_damage(ledger, damage)))
    whole = {(twin.digest, twin.step) for twin in twins if twin.status != "pending" and twin.folder not in damage}
    missing = [entry for entry in wanted if (entry.digest, entry.step) not in whole]
    if dry_run:
        planned = [rows.checkpoint(origin.dest, entry, origin.rules) for entry in missing]
        size = sum(entry.stored_bytes for entry in missing)
        return Copied(str(origin.dest), str(target.dest), planned, len(whole), size, True, notes), [], False
    copied, failures, bytes_sent = [], [], 0
    for entry in missing:
        try:
            (one := Mirroring(origin, target, task, entry)).carry_out()
            copied.append(entry)
            bytes_sent += one.bytes_sent
        except BadCheckpoint as error:
            if origin.refresh().still_listed(entry):
                failures.append(error)
                notes.append(f"{entry.name} is not copied: {error.cause}")
    if target.ledger.listed():
        notes += _bring_up_to_date(origin, target, task)
    if not pruning.is_done(target.ledger):
        notes.append(f"the rules do not keep all that {target.dest} has, and `ckptsync prune` there removes the rest")
    there = [rows.checkpoint(target.dest, twin, target.rules) for e in copied if (twin := copy_of(e, target.ledger))]
    result = Copied(str(origin.dest), str(target.dest), there, len(whole), bytes_sent, False, notes)
    return result, failures, len(copied) + len(failures) < len(missing)


def _chosen(origin: Run, task: Task, choice: Choice) -> tuple[Sequence[Entry], list[str]]:
    def use(entry: Entry, notes: list[str]) -> tuple[Sequence[Entry], list[str]]:
        if entry.status == "pending":
            raise BadCheckpoint(f"{entry.name} is pending", "run `ckptsync verify` on it first")
        if bad := auditing.bad_copy(origin.store, entry):
            raise bad
        return [entry], notes

    return choice.use_first_good(origin, task, use)


def _all_good(origin: Run, target: Run) -> tuple[Sequence[Entry], list[str]]:
    """What the target has had and removed is not sent again, or a timer would undo each prune there."""
    origin.refresh()
    listed = selection.listed(origin)
    if not (good := [entry for entry in listed if entry.good]) and not target.ledger.listed():
        raise BadCheckpoint(f"{origin.dest} has no good checkpoint", "see `ckptsync list`")
    removed = {(entry.digest, entry.step): entry for entry in target.ledger.checkpoints.values() if entry.removed_at}
    bad = {(entry.digest, entry.step) for entry in origin.ledger.checkpoints.values() if entry.bad}
    standing = [entry for entry in target.ledger.listed() if entry.good and (entry.digest, entry.step) not in bad]

    def was_let_go(entry: Entry) -> bool:
        """Not if all that took its place has since been found bad."""
        if not (tombstone := removed.get((entry.digest, entry.step))) or copy_of(entry, target.ledger):
            return False
        is_the_newest = entry is next(other for other in good if other.line == entry.line)
        is_replaced = any(other.line == tombstone.line and other.order >= tombstone.order for other in standing)
        return tombstone.deleted or is_replaced or not is_the_newest

    wanted = [entry for entry in good if not was_let_go(entry)]
    notes = [f"{entry.name} is not copied, as its parts are not joined" for entry in join.unjoined(origin)]
    if others := len(listed) - len(good):
        notes.append(
            f"{text.count(others, 'checkpoint')} not known to be good {'is' if others == 1 else 'are'} left out"
        )
    if good and good[0] not in wanted:
        notes.append(f"{good[0].name} was removed from {target.dest}, and is copied again only with --name")
    return wanted, notes


def _bring_up_to_date(origin: Run, target: Run, task: Task) -> list[str]:
    """Copies later verdicts and marks, the rules, the receipt and the attached files. Returns notes on those."""
    theirs, notes = origin.ledger, Notes(target.log)
    segments = theirs.segments
    if any("cluster" in segment.provenance for segment in segments.values()) and target.backend.is_public():
        segments = {key: segment.without_its_cluster() for key, segment in segments.items()}
    labels = dict(without_secrets(key, value) for key, value in theirs.labels.items())

    def edit(ledger: Ledger) -> Change | None:
        merged = ledger.replace(
            segments=ledger.segments | segments,
            labels=ledger.labels | labels,
            started_from=ledger.started_from or theirs.started_from,
        )
        change = Change("Copy the run's records", _with_rules_of(theirs, merged))
        twins = {(twin.digest, twin.step): twin for twin in ledger.listed() if twin.status != "pending"}
        # A listed one comes last, and has the last word over a tombstone of the same files.
        latest = {(e.digest, e.step): e for e in (*theirs.checkpoints.values(), *theirs.listed())}
        for key in latest.keys() & twins.keys():
            with contextlib.suppress(Damaged):
                change = mirroring.with_news_of(origin, change, latest[key], twins[key])
        return change if change.ledger != ledger else None

    target.update(edit, tidy=True)
    ours = target.ledger.attached
    changed = {n: file for n, file in theirs.attached.items() if n not in ours or ours[n].sha256 != file.sha256}
    for name, file in changed.items():
        try:
            for folder, _ in relay.on_disk(origin, task, target.ledger.listed()[0], {name: file}):
                attachments = Attachments(target, task, notes, {name: folder / name}, [name] * file.is_from_outside)
                target.update(attachments.edit)
        except Damaged:
            notes.add(f"the attached {name} is not copied, as it is damaged or has just been replaced")
    return notes.all()


def _with_rules_of(theirs: Ledger, ledger: Ledger) -> Ledger:
    """Rules that a person has set at the target stay, and so do those that protect a run of its own there."""
    lines = {entry.line for entry in theirs.checkpoints.values()}
    has_its_own = ledger.rules.changed_at or any(entry.line not in lines for entry in ledger.listed())
    if has_its_own and not ledger.rules.is_copied:
        return ledger
    # To squash one repo's history says nothing about another's.
    return ledger.replace(rules=theirs.rules.replace(squash=ledger.rules.squash, is_copied=True))
