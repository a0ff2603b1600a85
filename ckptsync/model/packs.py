"""Which stored files serve as bases, and when it is time for new ones. It is pure."""

from collections import defaultdict
from collections.abc import Iterable
from statistics import fmean

from ckptsync.model import lines
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Base, Manifest

_MOST_LINES = 4
_MOST_SAVES_UNREAD, _MOST_SECONDS_UNREAD = 10, 86400


def givers(ledger: Ledger) -> list[Entry]:
    """The checkpoints whose bases the next ones may use: in each of the latest lines, the newest good packed one."""
    packed = lines.by_line(entry for entry in ledger.listed() if entry.good and entry.packed_bytes)
    return [line[0] for line in packed.values()][:_MOST_LINES]


def bases_in(manifest: Manifest) -> list[Base]:
    """For each packed file its base, or the file itself if it stands alone."""
    packed = ((name, file) for name, file in manifest.payloads.items() if file.pack)
    return [file.base or Base(folder=manifest.folder, name=name, file=file) for name, file in packed]


def needs_new_bases(entry: Entry, ledger: Ledger) -> bool:
    """Differences grow with the steps. New bases pay once the latest cost more than the average since the last ones."""
    if not (bases := entry.bases):
        return False
    folder = max(bases, key=bases.__getitem__)
    since = (e for e in ledger.checkpoints.values() if e.folder == folder or folder in (e.bases or ()))
    return _share(entry) > fmean(_share(e) for e in since if not (e.bad or e.suspect))


def with_unread_bases(ledger: Ledger, now: float) -> list[Entry]:
    """For each base that has not been read from the store for ten saves or a day, the newest checkpoint that needs it.

    A check unpacks differences against the base on the trainer's disk, and misses any rot in the store's.
    """
    users: dict[str, list[Entry]] = defaultdict(list)
    for entry in lines.newest_first(entry for entry in ledger.checkpoints.values() if entry.bases):
        for folder in entry.bases or ():
            users[folder].append(entry)
    due = {}
    for folder, entries in users.items():
        base = ledger.checkpoints.get(folder)
        read_at = max(base.last_checked_at if base else 0, *(entry.bases_read_at for entry in entries))
        saves = 1 + sum(entry.checked_at > read_at for entry in entries)
        newest = next((entry for entry in entries if entry.good and not entry.removed_at), None)
        if newest and (saves >= _MOST_SAVES_UNREAD or now - read_at > _MOST_SECONDS_UNREAD):
            due[newest.folder] = newest
    return list(due.values())


def storage(entries: Iterable[Entry]) -> int:
    """What these checkpoints take in storage, with the bases that have outlived their own."""
    by_folder = {entry.folder: entry for entry in entries}
    needs = sorted((size, folder) for entry in by_folder.values() for folder, size in (entry.bases or {}).items())
    outlived = {folder: size for size, folder in needs if folder not in by_folder}
    return sum(entry.stored_bytes for entry in by_folder.values()) + sum(outlived.values())


def storage_of(ledger: Ledger) -> int:
    """With the attached files."""
    return storage(ledger.listed()) + sum(file.bytes for file in ledger.attached.values())


def _share(entry: Entry) -> float:
    return entry.stored_bytes / entry.bytes
