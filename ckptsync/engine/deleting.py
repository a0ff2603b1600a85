"""`--delete-local`: removes the trainer's copy of a checkpoint that is good on the Hub."""

import contextlib
import os
from pathlib import Path

from ckptsync.engine.situation import Situation
from ckptsync.model.ledger import Entry
from ckptsync.model.record import Damaged
from ckptsync.run import Run
from ckptsync.source.found import File, Found
from ckptsync.source.notes import Notes


def deletable(situation: Situation) -> list[tuple[Found, Entry]]:
    """The local checkpoints that the ledger says are good, less those that the trainer may need or write again."""
    found = situation.snapshot.found
    good = {key: e for key, e in situation.stored_as.items() if key in found and e.good and not e.removed_at}
    if not good:
        return []
    # The trainer resumes from its newest, whether by step or by time.
    spared = {max(good, key=lambda key: good[key].order), max(found, key=lambda key: found[key].saved_at)}
    return [
        (found[key], entry)
        for key, entry in good.items()
        if key not in spared and situation.matches[key].relation == "same"
        if found[key].number and not situation.snapshot.is_root(found[key])
    ]


def delete_local(run: Run, situation: Situation, notes: Notes) -> None:
    for found, entry in deletable(situation):
        if found.excluded or found.left_out or len(found.files) != entry.files:
            notes.add(f"{found.name} is not deleted here, since some of its files were left out")
            continue
        # The ledger says that the Hub had it. Before the only other copy goes, the Hub must say that it still has.
        with contextlib.suppress(Damaged):
            if not run.store.lacks(entry.folder, run.store.manifest(entry, afresh=True).payloads):
                _delete_if_unchanged(run, found)


def _delete_if_unchanged(run: Run, found: Found) -> None:
    with contextlib.suppress(OSError):
        if all(File.of((found.base / name).stat()) == file for name, file in found.files.items()):
            for name in found.files:
                (found.base / name).unlink()
            run.log.info("deleted the local copy", checkpoint=found.name)
            for folder, _, _ in () if found.loose else os.walk(found.base, topdown=False):
                Path(folder).rmdir()
