"""The edits that list a checkpoint whose bytes are on the Hub, or put one of its files there again."""

import itertools
from collections.abc import Mapping
from pathlib import Path

from ckptsync.errors import NeedsPerson
from ckptsync.hub import Change, Control
from ckptsync.model.ledger import MAX_LISTED, Entry, Ledger, Segment
from ckptsync.model.manifest import Manifest, Payload, Save, carried, digest
from ckptsync.run import fetching, provenance
from ckptsync.run.run import Run
from ckptsync.run.task import Task
from ckptsync.source import names
from ckptsync.util import text


def find_twin(ledger: Ledger, save: Save, identity: str) -> Entry | None:
    """The listed checkpoint with this digest. Equal bytes at two steps are two checkpoints."""
    return next((e for e in ledger.listed() if e.digest == identity and save.step in (e.step, None)), None)


def new_manifest(
    run: Run, ledger: Ledger, save: Save, payloads: Mapping[str, Payload], folder: str | None = None
) -> Manifest:
    """Builds the manifest, by default for a folder that was never used."""
    identity = digest(payloads)
    totals = {"bytes": sum(payload.bytes for payload in payloads.values()), "files": len(payloads)}
    folder = folder or _free_folder(run, ledger, save, identity)
    return Manifest(
        **save.save_fields() | totals, folder=folder, digest=identity, payloads=dict(sorted(payloads.items()))
    )


def listing(
    run: Run, ledger: Ledger, manifest: Manifest, contents: Mapping[str, Payload | bytes], segment: Segment | None
) -> Change:
    """The change that stores the files and the manifest. A new checkpoint is pending; a listed one is unchanged."""
    encoded = manifest.encode()
    entry = Entry.of(manifest, run.store.id_of(encoded))
    if listed := ledger.still_listed(entry):
        entry = listed.replace(manifest_id=entry.manifest_id, files_hash=entry.files_hash)
    elif (incomplete := ledger.checkpoints.get(manifest.replaces or "")) and incomplete.mark == "bad":
        entry = entry.replace(mark="bad", marked_at=incomplete.marked_at)
    ledger = provenance.with_history(run, ledger.with_entries(entry), manifest, segment)
    put = {f"{entry.folder}/{name}": content for name, content in contents.items()}
    return Change(f"Add {entry.folder[:80]}", ledger, put | {entry.manifest_path: encoded})


def repair_file(run: Run, task: Task, entry: Entry, name: str, file: Path) -> bool:
    """Sends one file of a stored checkpoint again, if `file` is that file. Returns whether it was."""
    if not fetching.matches(file, wanted := run.store.manifest(entry).payloads[name]):
        return False
    run.log.warning("sending a bad copy again", checkpoint=entry.name, file=name)
    payload = run.store.upload({name: file}, Control(task.cancel), afresh=True)[name]
    # The file is not pinned, so the trainer may have saved over it meanwhile.
    if payload.sha256 != wanted.sha256:
        return False
    put = {f"{entry.folder}/{name}": carried(file, payload)}
    # Nothing shows whether it has landed, and putting the same bytes twice does no harm.
    run.update(
        lambda ledger: Change(f"Repair {entry.folder[:80]}", ledger, put) if ledger.still_listed(entry) else None
    )
    return True


def _free_folder(run: Run, ledger: Ledger, save: Save, identity: str) -> str:
    if len(ledger.listed()) >= MAX_LISTED:
        limit = text.count(MAX_LISTED, "checkpoint")
        raise NeedsPerson(f"{run.dest} has reached the limit of {limit}; prune it, or go on under another prefix.")
    base = names.stem(save.name.rpartition("/")[2]).lstrip(".").encode()[:200].decode(errors="ignore") or "checkpoint"
    taken = {*ledger.checkpoints, "README.md", *(path.partition("/")[0] for path in ledger.attached)}
    if base not in taken and run.store.is_free(base):
        return base
    numbered = (f"{base}-{identity[:8]}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(folder for folder in numbered if folder not in taken)
