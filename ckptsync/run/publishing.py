"""The edits that list a checkpoint whose bytes are on the Hub, or put one of its files there again."""

import itertools
from collections.abc import Mapping
from importlib import resources
from pathlib import Path

from ckptsync.errors import NeedsPerson
from ckptsync.hub import Change, Control, Vanished
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import MAX_LISTED, UNPACK_SCRIPT, Ledger, Segment
from ckptsync.model.manifest import FileRole, Manifest, Payload, Save, bases_of, carried, digest, totals
from ckptsync.model.record import Damaged
from ckptsync.run import fetching, provenance
from ckptsync.run.run import Run
from ckptsync.run.sending import Sender
from ckptsync.run.task import Task
from ckptsync.source import names
from ckptsync.source.candidate import Files
from ckptsync.source.found import File
from ckptsync.util import text


def find_twin(ledger: Ledger, save: Save, identity: str) -> Entry | None:
    """The listed checkpoint with this digest. Equal bytes at two steps are two checkpoints."""
    return next((e for e in ledger.listed() if e.digest == identity and save.step in (e.step, None)), None)


def new_manifest(
    run: Run,
    ledger: Ledger,
    save: Save,
    payloads: Mapping[str, Payload],
    roles: Mapping[str, FileRole],
    folder: str | None = None,
) -> Manifest:
    """Builds the manifest, by default for a folder that was never used."""
    identity = digest(payloads)
    folder = folder or _free_folder(run, ledger, save, identity)
    files, roles = dict(sorted(payloads.items())), {path: roles[path] for path in sorted(payloads) if path in roles}
    return Manifest(**save.save_fields() | totals(files), folder=folder, digest=identity, payloads=files, roles=roles)


def listing(
    run: Run, ledger: Ledger, manifest: Manifest, contents: Mapping[str, Payload | bytes], segment: Segment | None
) -> Change:
    """The change that stores the files and the manifest. A new checkpoint is pending; a listed one keeps its status."""
    encoded, replaced = manifest.encode(), dict[str, Payload | None]()
    entry = Entry.of(manifest, run.store.id_of(encoded))
    if listed := ledger.still_listed(entry):
        entry = listed.replace(manifest_id=entry.manifest_id, files_hash=entry.files_hash, **totals(manifest.payloads))
        # A file that is packed again may come out as other bytes, or no longer need its base.
        try:
            before, after = run.store.manifest(listed).objects if listed.packed_bytes else {}, manifest.objects
            replaced = {path: stored for path, stored in before.items() if stored != after.get(path)}
        except Damaged:
            replaced = run.store.possible_bases(listed)
    elif (incomplete := ledger.checkpoints.get(manifest.replaces or "")) and incomplete.mark == "bad":
        entry = entry.replace(mark="bad", marked_at=incomplete.marked_at)
    ledger = provenance.with_history(run, ledger.with_entries(entry), manifest, segment)
    put = placed(entry.folder, manifest.payloads, contents) | {entry.manifest_path: encoded}
    if entry.packed_bytes:
        put[UNPACK_SCRIPT] = resources.files("ckptsync.packing").joinpath("unpack.py").read_bytes()
    return Change(f"Add {entry.folder[:80]}", ledger, put, replaced)


def placed(
    folder: str, payloads: Mapping[str, Payload], contents: Mapping[str, Payload | bytes]
) -> dict[str, Payload | bytes]:
    """Returns the contents by their paths on the Hub."""
    return {f"{folder}/{payloads[name].stored_name(name)}": content for name, content in contents.items()}


def ensure_bases_stay(run: Run, ledger: Ledger, payloads: Mapping[str, Payload]) -> None:
    """Raises `Vanished` if a base was given up while these were sent. They must then be packed again."""
    if (bases := bases_of(payloads)) and run.store.not_in_use(ledger, bases):
        raise Vanished(f"A base in {run.dest} was removed while differences from it were sent; try again.")


def repair_file(run: Run, task: Task, entry: Entry, name: str, file: Path) -> Entry | None:
    """Sends one file of a stored checkpoint again, if `file` is that file. Returns the entry as it is then."""
    manifest = run.store.manifest(entry)
    if not fetching.matches(file, wanted := manifest.payloads[name]):
        return None
    run.log.warning("sending a bad copy again", checkpoint=entry.name, file=name)
    sender = Sender(run, entry, Files(file.parent, {file.name: File.of(file.stat())}))
    payload = sender.send([file.name], Control(task.cancel), lambda *_: None, pack=bool(wanted.pack), afresh=True)[
        file.name
    ]
    # The file is not pinned, so the trainer may have saved over it meanwhile.
    if payload.sha256 != wanted.sha256:
        return None
    payloads = manifest.payloads | {name: payload}
    manifest, contents = manifest.replace(payloads=payloads, **totals(payloads)), {name: carried(file, payload)}
    # Nothing shows whether it has landed, and putting the same bytes twice does no harm.
    ledger = run.update(lambda now: listing(run, now, manifest, contents, None) if now.still_listed(entry) else None)
    return ledger.still_listed(entry)


def _free_folder(run: Run, ledger: Ledger, save: Save, identity: str) -> str:
    if len(ledger.listed()) >= MAX_LISTED:
        limit = text.count(MAX_LISTED, "checkpoint")
        raise NeedsPerson(f"{run.dest} has reached the limit of {limit}; prune it, or go on under another prefix.")
    base = names.stem(save.name.rpartition("/")[2]).lstrip(".").encode()[:200].decode(errors="ignore") or "checkpoint"
    taken = {*ledger.checkpoints, "README.md", *(path.partition("/")[0] for path in ledger.attached)}
    taken.update(folder for entry in ledger.listed() for folder in entry.bases or ())
    if base not in taken and run.store.is_free(base):
        return base
    numbered = (f"{base}-{identity[:8]}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(folder for folder in numbered if folder not in taken)
