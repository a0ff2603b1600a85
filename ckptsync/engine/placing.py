"""Gives checkpoints that are not on the Hub their place in the run's order, so that retention can judge them."""

from collections.abc import Collection, Iterable

from ckptsync.engine.situation import Situation
from ckptsync.model import order, retention
from ckptsync.model.groups import likely_model
from ckptsync.model.ledger import Entry, Unsent, newest_first
from ckptsync.model.manifest import Save


def unsent_entries(saves: Iterable[Save], situation: Situation) -> list[Entry]:
    """Returns an entry for each, newest first, with its stat hash for a folder."""
    stored = situation.ledger.checkpoints.values()
    placed: list[Save] = []
    fresh: list[Save] = []
    for save in saves:
        if not (match := situation.matches.get(save.stat_hashes[0])):
            fresh.append(save)
            continue
        # One that was removed goes back to its place, and one that has grown comes right after its earlier self.
        earlier, has_grown = match.entry, match.relation == "grown"
        place = earlier.order._replace(sequence=earlier.order.sequence + has_grown)
        replaces = earlier.folder if has_grown else None
        placed.append(save.replace(order=place, generation_began_at=earlier.generation_began_at, replaces=replaces))
    placed += order.place(stored, fresh, _copied(fresh, situation))
    run_has_optimizer = any(entry.has_optimizer for entry in stored)
    suspects = [entry for entry in stored if entry.status == "suspect"]
    unscannable = {e.names_hash for e in stored if e.good} - {e.names_hash for e in stored if e.was_scanned}
    models: dict[tuple[str, str | None], str] = {}

    def model_of(save: Save) -> str:
        if (key := (save.subfolder, save.names_hash)) not in models:
            models[key] = likely_model(save, stored)
        return models[key]

    def unsent(save: Save) -> Entry:
        tombstone = situation.stored_as.get(save.stat_hashes[0])
        guess = retention.looks_resumable(save, run_has_optimizer)
        known: dict[str, object]
        if tombstone:
            known = {"resumable": tombstone.resumable, "scanned": tombstone.scanned, "model_id": tombstone.model_id}
            # What its checks measured is not in its files.
            known |= {"metrics": tombstone.metrics | save.metrics, "checked_at": tombstone.checked_at}
            known |= {"probe": tombstone.probe}
        else:
            scanned = "none" if save.names_hash in unscannable else None
            known = {"resumable": guess, "scanned": scanned, "model_id": model_of(save)}
        entry = Unsent(**save.save_fields() | known, folder=save.stat_hashes[0])
        later = next((suspect for suspect in suspects if suspect.was_compared_across(entry)), None)
        return entry.replace(status="suspect", last_good=later.last_good) if later else entry

    return newest_first(map(unsent, placed))


def _copied(fresh: Collection[Save], situation: Situation) -> set[str]:
    """What was written in one go with a copy of a stored checkpoint is part of that copy, however new it looks."""
    found, bursts = situation.snapshot.found, situation.snapshot.bursts
    copies = {
        bursts.get(key)
        for key, entry in situation.stored_as.items()
        if key in found and key not in entry.stat_hashes and found[key].saved_at > entry.horizon
    } - {None}
    names = {entry.name for entry in situation.ledger.checkpoints.values()}
    return {s.stat_hashes[0] for s in fresh if s.name not in names and bursts.get(s.stat_hashes[0]) in copies}
