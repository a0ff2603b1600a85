"""Stand-ins, by which checkpoints that are not on the Hub yet take part in retention's plan."""

from collections.abc import Collection, Iterable, Mapping

from ckptsync import order
from ckptsync.ledger import Entry, newest_first
from ckptsync.manifest import Save
from ckptsync.source import Source
from ckptsync.sync.identity import Recogniser


def stand_ins(saves: Iterable[Save], stored: Collection[Entry], source: Source, recogniser: Recogniser) -> list[Entry]:
    """Newest first. Each has its stamp for a folder, and no digest."""
    known = recogniser.known()
    placed: list[Save] = []
    fresh: list[Save] = []
    for save in saves:
        tombstone = known.get(save.stamps[0])
        if earlier := tombstone or recogniser.before_it_grew(save.stamps[0]):
            place = earlier.order if tombstone else earlier.order._replace(sequence=earlier.order.sequence + 1)
            replaces = None if tombstone else earlier.folder
            placed.append(save.but(order=place, generation_began_at=earlier.generation_began_at, replaces=replaces))
        else:
            fresh.append(save)
    placed += order.place(stored, fresh, _copied(fresh, stored, source, known))
    # Only a scan shows whether a lone file holds an optimizer, so it is taken to be like the others of its run.
    usual = any(entry.has_optimizer for entry in stored)

    def stand_in(save: Save) -> Entry:
        tombstone = known.get(save.stamps[0])
        resumable = tombstone.resumable if tombstone else save.has_optimizer or (usual and save.files == 1)
        return Entry.stand_in(save, save.stamps[0], resumable=resumable)

    return newest_first(map(stand_in, placed))


def _copied(fresh: Iterable[Save], stored: Collection[Entry], source: Source, known: Mapping[str, Entry]) -> set[str]:
    """What was written in one go with a copy of a stored checkpoint is part of that copy, however new it looks."""
    copies = {
        source.bursts.get(stamp)
        for stamp, entry in known.items()
        if stamp in source.found and stamp not in entry.stamps and source.found[stamp].saved_at > entry.found_at
    } - {None}
    names = {entry.name for entry in stored}
    return {save.stamps[0] for save in fresh if save.name not in names and source.bursts.get(save.stamps[0]) in copies}
