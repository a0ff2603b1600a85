"""Gives the checkpoints that are not on the Hub their lines, so that the retention rules can be asked about them."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ckptsync.engine.identity import Match
from ckptsync.engine.situation import Situation
from ckptsync.model import lines, naming, placing, retention
from ckptsync.model.entry import Entry, Unsent
from ckptsync.model.manifest import Order, Save
from ckptsync.source.scanner import Snapshot


def unsent_entries(saves: Sequence[Save], situation: Situation) -> list[Entry]:
    """Returns an entry for each that a person has not deleted, newest first, with its stat hash for a folder."""
    stored, rules = situation.ledger.checkpoints.values(), situation.ledger.rules
    run_has_optimizer = any(entry.has_optimizer for entry in stored)
    unscannable = {e.names_hash for e in stored if e.good} - {e.names_hash for e in stored if e.was_scanned}
    placed: list[Entry] = []
    fresh: list[Entry] = []
    for save in (*saves, *situation.departed):
        guesses = {"resumable": retention.looks_resumable(save, run_has_optimizer)}
        entry = Unsent.of_save(save, **guesses, scanned="none" if save.names_hash in unscannable else None)
        if match := situation.matches.get(entry.folder):
            placed.append(_in_its_old_place(entry, match))
        else:
            fresh.append(entry)
    claims = placing.Claims(situation.held, copied(fresh, situation.snapshot, situation.stored_as))
    placed += placing.place(stored, fresh, claims, as_one=rules.group_by == "none")
    gone, suspects = {save.stat_hashes[0] for save in situation.departed}, [e for e in stored if e.status == "suspect"]
    is_deleted = _test_of_deletion(situation)
    return lines.newest_first(_doubted(e, suspects) for e in placed if e.folder not in gone and not is_deleted(e))


def copied(fresh: Iterable[Entry], snapshot: Snapshot, stored_as: Mapping[str, Entry]) -> set[str]:
    """What was written in one go with a copy of a stored checkpoint is part of that copy, however new it looks."""
    found, bursts = snapshot.found, snapshot.bursts
    copies = {
        bursts.get(key)
        for key, entry in stored_as.items()
        if key in found and key not in entry.stat_hashes and found[key].saved_at > entry.horizon
    } - {None}
    names = {entry.name for entry in stored_as.values()} if copies else ()
    return {entry.folder for entry in fresh if entry.name not in names and bursts.get(entry.folder) in copies}


def _in_its_old_place(entry: Entry, match: Match) -> Entry:
    """One that was removed goes back to its place, and one that has grown comes right after its earlier self."""
    earlier, has_grown = match.entry, match.relation == "grown"
    is_another_name = entry.series != earlier.series and not naming.is_numbered_as_a_run(entry.series)
    entry = entry.replace(
        line=earlier.line,
        step=earlier.step,
        is_alias=earlier.is_alias or (is_another_name and naming.is_numbered_as_a_run(earlier.series)),
        order=earlier.order._replace(sequence=earlier.order.sequence + has_grown),
        generation_began_at=earlier.generation_began_at,
        replaces=earlier.folder if has_grown else None,
    )
    # What its checks measured is not in its files.
    known = {key: getattr(earlier, key) for key in ("resumable", "scanned", "checked_at", "probe")}
    return entry if has_grown else entry.replace(**known, metrics=earlier.metrics | entry.metrics)


def _doubted(entry: Entry, suspects: Sequence[Entry]) -> Entry:
    later = next((suspect for suspect in suspects if suspect.was_compared_across(entry)), None)
    return entry.replace(status="suspect", last_good=later.last_good) if later else entry


def _test_of_deletion(situation: Situation) -> Callable[[Entry], bool]:
    """Who deletes a line's oldest checkpoints does not want still older ones in their place."""
    deleted = [entry for entry in situation.ledger.checkpoints.values() if entry.deleted and not situation.is_named]
    oldest = {entry.line: entry.order for entry in situation.ledger.listed()} if deleted else {}
    floors: dict[str, Order] = {}
    for entry in deleted:
        if entry.order <= oldest.get(entry.line, entry.order):
            floors[entry.line] = max(entry.order, floors.get(entry.line, entry.order))
    folders = {entry.folder for entry in deleted}

    def is_deleted(entry: Entry) -> bool:
        tombstone = situation.stored_as.get(entry.folder)
        return bool(tombstone and tombstone.folder in folders) or entry.order <= floors.get(entry.line, ())

    return is_deleted
