"""`--delete-local`: removes the trainer's copy of a checkpoint that is stored and good, or has been replaced."""

import contextlib
import itertools
import os
from collections.abc import Collection, Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from ckptsync.model import retention
from ckptsync.model.entry import Entry, Rules
from ckptsync.model.ledger import Ledger
from ckptsync.run import Run, auditing, pruning
from ckptsync.run.download import is_copy_of
from ckptsync.run.run import Task
from ckptsync.source.candidate import Files
from ckptsync.source.discover import names
from ckptsync.source.discover.found import FileStat, Found
from ckptsync.source.notes import Notes
from ckptsync.source.scanner import Snapshot

_MOST_HOPS = 40
_DIFFERS = "{} is not deleted here, since it no longer has the bytes that were sent; touch it to send it again"


class Deletion(NamedTuple):
    """A local checkpoint that may go, as long as the store can restore its `stand_ins`."""

    found: Found
    entry: Entry
    stand_ins: tuple[Entry, ...]
    """Its own stored copy or, if the rules have removed that, the newest good checkpoint of its line. For one that is
    slimmed, also the newest to resume from."""


def deletable(snapshot: Snapshot, ledger: Ledger, stored: Mapping[str, Entry], busy: Collection[str]) -> list[Deletion]:
    """What the ledger allows to go, less what the trainer may need or write again.

    `stored` has the entry or tombstone that each is a copy of, and `busy` those that have a job, by stat hash.
    """
    found = snapshot.found
    newest_good = {entry.line: entry for entry in reversed(ledger.listed()) if entry.good and not entry.is_alias}
    spared = {*_needed_by_the_trainer(found, stored), *busy}
    deletions = []
    for key, entry in stored.items():
        if key in spared or not found[key].number or may_be_no_save(found[key], entry, ledger.rules):
            continue
        was_replaced = entry.removed_at and not entry.deleted and _counts_steps(found[key], entry)
        stand_in = newest_good.get(entry.line, entry) if was_replaced else entry
        is_stored = stand_in.good and not stand_in.removed_at and stand_in.order >= entry.order
        later = (
            e for e in ledger.listed() if e.line == entry.line and e.good and e.resumable and e.order > entry.order
        )
        holder = tuple(itertools.islice(later, 1)) if entry.slimmed_files else ()
        is_stored = is_stored and (not entry.slimmed_files or (bool(holder) and _counts_steps(found[key], entry)))
        if is_stored and not (entry.bad or entry.suspect or snapshot.is_root(found[key])):
            deletions.append(Deletion(found[key], entry, (stand_in, *holder)))
    return deletions


def may_be_no_save(found: Found, entry: Entry, rules: Rules) -> bool:
    """Whether the rules may remove its stored copy, on the mere guess that later ones replace it."""
    return bool(found.number) and not (_counts_steps(found, entry) or retention.stays_for_good(entry, rules))


def _counts_steps(found: Found, entry: Entry) -> bool:
    """Whether its name or its content says that its number counts saves. `customer_317` replaces no `customer_101`."""
    assert found.number
    if found.number.is_deliberate and not names.stem(found.basename).isdigit():
        return True
    is_the_step = entry.counts is not None and abs((entry.step or 0) - found.number.value) <= 1
    return is_the_step or found.number.value == entry.metrics.get("epoch")


def delete_local(run: Run, task: Task, root: Path, deletions: Collection[Deletion], notes: Notes) -> None:
    if not (deletions := [d for d in deletions if not notes.has(_DIFFERS.format(d.found.name))]):
        return
    # The ledger says that the store had them. Before the only other copy goes, the store must say that it still has.
    run.refresh()
    links = list(_links(root))
    stand_ins = {entry.folder: entry for deletion in deletions for entry in deletion.stand_ins}.values()
    damage, read = auditing.find_damage(run.store, stand_ins, stand_ins), set[str]()

    def can_be_restored(entry: Entry) -> bool:
        objects = {*(entry.bases or ()), *([entry.folder] if entry.packed_bytes else ())}
        if entry.folder not in damage and not read.issuperset(objects):
            pruning.read_bases(run, task, [entry], their_own_too=True)
            read.update(objects)
        return entry.folder not in damage and bool((current := run.ledger.still_listed(entry)) and current.good)

    # The newest first, since it may be all that links to an older one.
    for found, entry, its_stand_ins in sorted(deletions, key=lambda deletion: deletion.entry.order, reverse=True):
        if found.excluded or found.left_out or len(found.files) != entry.files + entry.slimmed_files:
            notes.add(f"{found.name} is not deleted here, since some of its files were left out")
        elif link := _link_into(found, links):
            notes.add(f"{found.name} is not deleted here, since {link.relative_to(root)} links to it")
        elif not _has_the_stored_bytes(found, entry):
            notes.add(_DIFFERS.format(found.name))
        elif all(map(can_be_restored, its_stand_ins)):
            _delete_if_unchanged(run, found)


def _needed_by_the_trainer(found: Mapping[str, Found], stored: Mapping[str, Entry]) -> Iterator[str]:
    """The newest of each series by time, and of each line the newest good one and the newest to resume from."""
    by_time = sorted(found, key=lambda key: found[key].saved_at)
    yield from {found[key].family: key for key in by_time}.values()
    good = sorted((key for key in stored if stored[key].good), key=lambda key: stored[key].order)
    for keys in (good, [key for key in good if stored[key].resumable]):
        yield from {(stored[key].line, stored[key].is_alias): key for key in keys}.values()


def _links(root: Path) -> Iterator[tuple[Path, Path]]:
    """Each link in the source with each path that it leads to or through."""
    for folder, subfolders, files in os.walk(root):
        for link in (Path(folder, name) for name in (*subfolders, *files)):
            target = link
            for _ in range(_MOST_HOPS):
                try:
                    target = target.parent / target.readlink()
                except OSError:
                    break
                yield link, (target := Path(os.path.normpath(Path(os.path.realpath(target.parent), target.name))))


def _link_into(found: Found, links: Collection[tuple[Path, Path]]) -> Path | None:
    files = set(map(found.path, found.files))

    def is_its_own(path: Path) -> bool:
        return path in files or (not found.loose and path.is_relative_to(found.base))

    return next(
        (link for link, target in links if is_its_own(target) and not is_its_own(link) and link.is_symlink()), None
    )


def _has_the_stored_bytes(found: Found, entry: Entry) -> bool:
    """A file can be rewritten with its size and its time kept."""
    try:
        return is_copy_of(Files.of(found).hashed(found.files), entry, one_file=found.is_one_file)
    except OSError:
        return False


def _delete_if_unchanged(run: Run, found: Found) -> None:
    with contextlib.suppress(OSError):
        if all(FileStat.of(found.path(name).stat()) == file for name, file in found.files.items()):
            for name in found.files:
                found.path(name).unlink()
            run.log.info("deleted the local copy", checkpoint=found.name)
            subfolders = {found.base / name.partition("/")[0] for name in found.files if name not in found.elsewhere}
            for top in subfolders if found.loose else [found.base]:
                for folder, _, _ in os.walk(top, topdown=False):
                    Path(folder).rmdir()
