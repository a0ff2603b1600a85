"""`--delete-local`: removes the trainer's copy of a checkpoint that is good on the Hub, or has been replaced there."""

import contextlib
import os
from collections.abc import Collection, Iterator
from pathlib import Path
from typing import NamedTuple

from ckptsync.engine.plan import Plan
from ckptsync.engine.situation import Situation
from ckptsync.model.groups import group_of, groups
from ckptsync.model.ledger import Entry
from ckptsync.run import Run, auditing
from ckptsync.source.found import File, Found
from ckptsync.source.notes import Notes

_MOST_HOPS = 40


class Deletion(NamedTuple):
    """A local checkpoint that may go, as long as the Hub can restore `stand_in`."""

    found: Found
    entry: Entry
    stand_in: Entry
    """Its own stored copy or, if the rules have removed that, the newest good checkpoint of its group."""


def deletable(situation: Situation, plan: Plan) -> list[Deletion]:
    """What the ledger allows to go, less what the trainer may need or write again. One that was never sent stays."""
    found, ledger = situation.snapshot.found, situation.ledger
    stored = {key: entry for key, entry in situation.stored_as.items() if key in found}
    good = groups((entry for entry in ledger.listed() if entry.good), ledger.rules)
    spared = {*_needed_by_the_trainer(situation, stored), *(job.key for job in plan.jobs)}
    deletions = []
    for key, entry in stored.items():
        if key in spared or situation.matches[key].relation != "same" or entry.bad or entry.suspect:
            continue
        stand_in = next(iter(good.get(group_of(entry, ledger.rules), ())), entry) if entry.removed_at else entry
        is_stored = stand_in.good and not stand_in.removed_at and stand_in.order >= entry.order
        if is_stored and found[key].number and not situation.snapshot.is_root(found[key]):
            deletions.append(Deletion(found[key], entry, stand_in))
    return deletions


def delete_local(run: Run, situation: Situation, plan: Plan, notes: Notes) -> None:
    if any(entry.folder not in situation.stored_as for entry in plan.unsent) and not plan.uploads:
        notes.add("checkpoints that were never sent, as no rule keeps them, are not deleted here")
    if not (deletions := deletable(situation, plan)):
        return
    # The ledger says that the Hub had them. Before the only other copy goes, the Hub must say that it still has.
    ledger, stand_ins = run.refresh(), {d.stand_in.folder: d.stand_in for d in deletions}.values()
    damage = auditing.find_damage(run.store, stand_ins, stand_ins)
    links = list(_links(situation.snapshot.root))
    # The newest first, since it may be all that links to an older one.
    for found, entry, stand_in in sorted(deletions, key=lambda deletion: deletion.entry.order, reverse=True):
        if found.excluded or found.left_out or len(found.files) != entry.files:
            notes.add(f"{found.name} is not deleted here, since some of its files were left out")
        elif link := _link_into(found, links):
            notes.add(
                f"{found.name} is not deleted here, since {link.relative_to(situation.snapshot.root)} links to it"
            )
        elif stand_in.folder not in damage and (current := ledger.still_listed(stand_in)) and current.good:
            _delete_if_unchanged(run, found)


def _needed_by_the_trainer(situation: Situation, stored: dict[str, Entry]) -> Iterator[str]:
    """In each folder: the newest by time, and of each model the newest good one and the newest to resume from."""
    found = situation.snapshot.found
    by_time = sorted(found, key=lambda key: found[key].saved_at)
    yield from {found[key].name.rpartition("/")[0]: key for key in by_time}.values()
    good = sorted((key for key in stored if stored[key].good), key=lambda key: stored[key].order)
    for keys in (good, [key for key in good if stored[key].resumable]):
        yield from {(stored[key].subfolder, stored[key].model_id): key for key in keys}.values()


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


def _delete_if_unchanged(run: Run, found: Found) -> None:
    with contextlib.suppress(OSError):
        if all(File.of(found.path(name).stat()) == file for name, file in found.files.items()):
            for name in found.files:
                found.path(name).unlink()
            run.log.info("deleted the local copy", checkpoint=found.name)
            subfolders = {found.base / name.partition("/")[0] for name in found.files if name not in found.elsewhere}
            for top in subfolders if found.loose else [found.base]:
                for folder, _, _ in os.walk(top, topdown=False):
                    Path(folder).rmdir()
