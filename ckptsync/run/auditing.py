"""Finds the stored checkpoints that could not be restored now, and records them as damaged.

A damaged checkpoint is pending again. So it displaces nothing, vouches for no file that another shares, and is checked
and repaired by the next writer that has its files.
"""

import contextlib
from collections import defaultdict
from collections.abc import Collection, Iterable, Mapping

from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Payload, objects_of
from ckptsync.model.record import Damaged
from ckptsync.run.download import BadCopy
from ckptsync.run.run import Run
from ckptsync.store.backend import Stored
from ckptsync.store.journal import Change
from ckptsync.store.store import Store

_BAD_MANIFEST = "its manifest is damaged"


def find_damage(store: Store, entries: Collection[Entry], closely: Collection[Entry]) -> dict[str, str]:
    """By folder, what is wrong. Raises `NewerFormat`.

    One listing shows whether each has its manifest, as many files and bytes as it should, and their objects. Only those
    that fail that, and those to be looked at `closely`, cost a request for their manifest. For the latter, a size will
    not do: each object must be shown to be the one that was stored.
    """
    if not entries:
        return {}
    listing, by_folder = store.backend.list(""), defaultdict[str, dict[str, Stored]](dict)
    for path, stored in listing.items():
        by_folder[path.partition("/")[0]][path] = stored
    folders = {folder for entry in entries for folder in (entry.folder, *(entry.bases or ()))}
    # An adopted one may lie anywhere.
    folders |= by_folder.keys() if any(entry.lies_in is not None for entry in entries) else set()
    for path in store.backend.purged(
        {path: stored for folder in folders for path, stored in by_folder[folder].items()}
    ):
        del listing[path], by_folder[path.partition("/")[0]][path]
    sizes = {folder: sum(stored.bytes for stored in by_folder[folder].values()) for folder in folders}
    adding_up = {e.folder for e in entries if (len(by_folder[e.folder]), sizes[e.folder]) == (e.files, e.stored_bytes)}
    close, damage = {entry.folder for entry in closely}, {}
    for entry in entries:
        manifest = listing.get(entry.manifest_path)
        has_its_manifest = manifest and entry.manifest_id and manifest.id == entry.manifest_id
        has_its_bases = all(f in adding_up or sizes[f] == size for f, size in (entry.bases or {}).items())
        if has_its_manifest and has_its_bases and entry.folder in adding_up and entry.folder not in close:
            continue
        try:
            payloads = store.manifest(entry, afresh=not has_its_manifest).payloads
        except Damaged:
            damage[entry.folder] = _BAD_MANIFEST
            continue
        objects = objects_of(entry.place, payloads)
        if entry.folder in close:
            held = store.holding(objects, listing)
        else:
            held = {
                path for path, file in objects.items() if path in listing and listing[path].compare(file) is not False
            }
        if bad := _first_bad(entry, payloads, objects.keys() - held):
            damage[entry.folder] = bad.reason
    return damage


def bad_copy(store: Store, entry: Entry) -> BadCopy | None:
    """Asks the store whether it has all the objects that one checkpoint needs."""
    manifest = store.manifest(entry)
    lacking = store.lacking(manifest.objects)
    return _first_bad(entry, manifest.payloads, lacking)


def _first_bad(entry: Entry, payloads: Mapping[str, Payload], bad: Collection[str]) -> BadCopy | None:
    """The first file that needs an object at one of these paths."""
    for name, payload in payloads.items():
        for path, stored in payload.objects(entry.place, name).items():
            if path in bad:
                return BadCopy(entry.name, name, base=None if stored is payload.stored else payload.base)
    return None


def with_damage(ledger: Ledger, damage: Mapping[str, str]) -> Ledger:
    """Those that are bad or pending in any case stay as they are."""
    judged = (entry for entry in ledger.listed() if entry.folder in damage and (entry.good or entry.suspect))
    return ledger.with_entries(*(entry.as_damaged(damage[entry.folder]) for entry in judged))


def record_bad_copy(run: Run, entry: Entry, bad: Damaged) -> None:
    """Also records each checkpoint that needs the same bytes, as its own file or as a base."""
    listed = run.ledger.listed()
    sha256, reason = (bad.sha256, bad.reason) if isinstance(bad, BadCopy) else (None, _BAD_MANIFEST)
    with_bases = [other for other in listed if other.bases and run.backend.needs_paths]
    sharing = _sharing(run.store, listed, entry, sha256) if sha256 else find_damage(run.store, listed, with_bases)
    damage = sharing | {entry.folder: reason}

    def edit(ledger: Ledger) -> Change | None:
        changed = with_damage(ledger, damage)
        if (current := changed.still_listed(entry)) and not (current.bad or current.damaged):
            changed = changed.with_entries(current.as_damaged(reason))
        verdicts = [e.verdict_path for e in changed.listed() if e != ledger.checkpoints[e.folder]]
        return (
            Change(f"Mark {entry.folder[:80]} pending", changed, remove=dict.fromkeys(verdicts)) if verdicts else None
        )

    run.update(edit, tidy=True)


def _bad_paths(store: Store, entry: Entry, sha256: str) -> set[str]:
    return {path for path, stored in store.manifest(entry).objects.items() if stored.sha256 == sha256}


def _sharing(store: Store, entries: Iterable[Entry], culprit: Entry, sha256: str) -> dict[str, str]:
    damage = {}
    for entry in entries:
        with contextlib.suppress(Damaged):
            manifest = store.manifest(entry)
            paths = {path for path, stored in manifest.objects.items() if stored.sha256 == sha256}
            if store.backend.needs_paths:
                # Each path has an object of its own there, whatever its bytes.
                paths &= _bad_paths(store, culprit, sha256)
            if bad := _first_bad(entry, manifest.payloads, paths):
                damage[entry.folder] = bad.reason
    return damage
