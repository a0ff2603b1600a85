"""Finds the stored checkpoints that could not be restored now, and records them as damaged.

A damaged checkpoint is pending again. So it displaces nothing, vouches for no file that another shares, and is checked
and repaired by the next writer that has its files.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ckptsync.hub import Change, Store
from ckptsync.hub.store import Stored
from ckptsync.model.ledger import Entry, Ledger
from ckptsync.model.record import Damaged
from ckptsync.run.fetching import BadCopy
from ckptsync.run.run import Run


def find_damage(store: Store, entries: Collection[Entry], closely: Collection[Entry]) -> dict[str, str]:
    """By folder, what is wrong. Raises `NewerFormat`.

    One listing shows whether each has its manifest, as many files and bytes as it should, and their objects. Only those
    that fail that, and those to be looked at `closely`, cost a request for their manifest.
    """
    if not entries:
        return {}
    listing, by_folder = store.list(""), defaultdict[str, dict[str, Stored]](dict)
    for path, stored in listing.items():
        by_folder[path.partition("/")[0]][path] = stored
    purged = store.purged({path: stored for entry in entries for path, stored in by_folder[entry.folder].items()})
    close, damage = {entry.folder for entry in closely}, {}
    for entry in entries:
        files = {path: stored for path, stored in by_folder[entry.folder].items() if path not in purged}
        has_its_manifest = entry.manifest_path in listing and listing[entry.manifest_path].id == entry.manifest_id
        adds_up = (len(files), sum(stored.bytes for stored in files.values())) == (entry.files, entry.bytes)
        if has_its_manifest and adds_up and entry.folder not in close:
            continue
        try:
            payloads = store.manifest(entry, afresh=not has_its_manifest).payloads
        except Damaged:
            damage[entry.folder] = "its manifest is damaged; push it again, or mark it bad"
            continue
        for name, payload in payloads.items():
            if not ((there := files.get(f"{entry.folder}/{name}")) and there.is_copy_of(payload)):
                damage.setdefault(entry.folder, BadCopy(entry.name, name).reason)
    return damage


def with_damage(ledger: Ledger, damage: Mapping[str, str]) -> Ledger:
    """Those that are bad or pending in any case stay as they are."""
    judged = (entry for entry in ledger.listed() if entry.folder in damage and (entry.good or entry.suspect))
    return ledger.with_entries(*(entry.as_damaged(damage[entry.folder]) for entry in judged))


def record_bad_copy(run: Run, entry: Entry, bad: BadCopy) -> None:
    """Also records each checkpoint that shares the file's bytes, since the Hub stores those once."""
    damage = {entry.folder: bad.reason} | _sharing(run.store, run.ledger.listed(), bad.sha256)

    def edit(ledger: Ledger) -> Change | None:
        changed = with_damage(ledger, damage)
        if (current := changed.still_listed(entry)) and not (current.bad or current.damaged):
            changed = changed.with_entries(current.as_damaged(bad.reason))
        verdicts = [e.verdict_path for e in changed.listed() if e != ledger.checkpoints[e.folder]]
        return (
            Change(f"Mark {entry.folder[:80]} pending", changed, remove=dict.fromkeys(verdicts)) if verdicts else None
        )

    run.update(edit, tidy=True)


def _sharing(store: Store, entries: Iterable[Entry], sha256: str | None) -> dict[str, str]:
    damage = {}
    for entry in entries if sha256 else ():
        with contextlib.suppress(Damaged):
            for name in (name for name, p in store.manifest(entry).payloads.items() if p.sha256 == sha256):
                damage[entry.folder] = BadCopy(entry.name, name).reason
    return damage
