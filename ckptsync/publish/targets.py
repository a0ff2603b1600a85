"""Puts a model in a repo or a folder. What an earlier export put there is replaced, and nothing else is."""

import contextlib
import json
import shutil
from collections.abc import Collection, Mapping
from pathlib import Path
from typing import NamedTuple

from ckptsync.errors import Error, UsageError
from ckptsync.model.entry import Entry
from ckptsync.model.manifest import Payload, blob_payload, carried
from ckptsync.publish.model import CARD, Model
from ckptsync.restore.placement import files_in
from ckptsync.restore.staging import staging_for
from ckptsync.run import Run, Task, download
from ckptsync.run.readback import Proof
from ckptsync.source.candidate import hash_of
from ckptsync.store.backend import LARGEST_BLOB
from ckptsync.store.hub.model_repo import ModelRepo
from ckptsync.util import state

_RECORD = ".ckptsync-export.json"
"""In a folder: by path, the hashes that an export may have left there."""


class Delivery(NamedTuple):
    """What came of it."""

    bytes_sent: int
    revision: str | None = None


def _changes(
    model: Model, target: str, there: Collection[str], same: Collection[str], ours: Collection[str]
) -> tuple[list[str], list[str]]:
    """The files to write, and those to remove. Raises if someone else's file is in the way."""
    wanted = model.sizes
    foreign = sorted(path for path in there if path not in same and path not in ours and path != CARD)
    if in_the_way := [path for path in foreign if path in wanted or not ours]:
        what = f"a {in_the_way[0]} that no export wrote" if in_the_way[0] in wanted else in_the_way[0]
        raise UsageError(f"{target} is not empty, as it has {what}", "choose a new TARGET")
    if is_anothers := CARD in there and CARD not in ours and CARD not in same:
        model.notes.append(f"{CARD} stays as it is, since someone has written or edited it")
    missing = [path for path in wanted if path not in same and not (path == CARD and is_anothers)]
    return missing, [path for path in ours if path not in wanted]


def to_a_repo(run: Run, there: Run, task: Task, entry: Entry, model: Model, scratch: Path) -> Delivery:
    """In one commit."""
    repo = ModelRepo(there.store)
    files = model.stored | {name: _with_its_blob(path) for name, path in model.local.items()}
    listed, ours = repo.contents()
    # A repo names a large file by its sha256, whichever way it was sent.
    same = there.store.holding({name: file.replace(xet_hash=None) for name, file in files.items()}, listed)
    missing, stale = _changes(model, str(there.dest), listed, same, ours)
    if not (missing or stale):
        return Delivery(0, repo.revision())
    there.backend.create(there.settings.public)
    own = run.store.manifest(entry).payloads
    unchanged = {name: own[name] for name in missing if name in own and own[name].sha256 == files[name].sha256}
    shared = repo.copy_from(run.backend, {entry.path_of(name): file for name, file in unchanged.items()})
    copied = {name: file for name, file in unchanged.items() if entry.path_of(name) in shared}
    if run.settings.read_back == "full":
        _read_again(run, task, entry, {name: file for name, file in copied.items() if name in model.stored})
    passing = {name: model.local.get(name) or scratch / name for name in missing if name not in copied}
    download.fetch(run, task, entry, {name: files[name] for name in passing if name in model.stored}, scratch)
    size = sum(files[name].bytes for name in passing)
    sent = there.backend.upload(passing, "", task.begin("sending", entry.name, size))
    put = {name: carried(passing[name], file) for name, file in sent.items()} | dict(copied)
    repo.commit(f"{entry.name[-80:]} ({entry.digest[:12]})", put, stale)
    proof = Proof(there, task, entry.name, None)
    for file in copied.values():
        proof.accept(file)
    wrong = [name for name, file in sent.items() if file.sha256 != files[name].sha256]
    if wrong := wrong or proof.finish("", sent | copied):
        raise Error(f"{wrong[0]} did not arrive in {there.dest} as it was sent", "delete that repo, and export again")
    return Delivery(size, repo.revision())


def to_a_folder(run: Run, folder: Path, task: Task, entry: Entry, model: Model) -> Delivery:
    """Each file appears whole, once all are at hand."""
    files = model.stored | {name: hash_of(path) for name, path in model.local.items()}
    with staging_for(folder, "") as staging:
        record = state.load(folder / _RECORD)
        there = files_in(folder) - {_RECORD}
        hashes = {name: hash_of(folder / name).sha256 for name in there if name in files or name in record}
        same = {name for name, sha256 in hashes.items() if name in files and files[name].sha256 == sha256}
        ours = {name for name, sha256 in hashes.items() if sha256 in record.get(name, ())}
        missing, stale = _changes(model, str(folder), there, same, ours)
        download.fetch(run, task, entry, {name: files[name] for name in missing if name in model.stored}, staging)
        for name in model.local.keys() & missing:
            (staging / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(model.local[name], staging / name)
        # It names the old files and the new, so that an export which is cut short here can be repeated.
        written = {name: [hashes[name]] for name in ours}
        written |= {name: [*written.get(name, ()), files[name].sha256] for name in missing}
        folder.mkdir(parents=True, exist_ok=True)
        (folder / _RECORD).write_text(json.dumps(written))
        for name in missing:
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (staging / name).replace(folder / name)
        for name in stale:
            (folder / name).unlink()
            with contextlib.suppress(OSError):
                (folder / name).parent.rmdir()
    return Delivery(0)


def _with_its_blob(path: Path) -> Payload:
    return blob_payload(path.read_bytes()) if path.stat().st_size <= LARGEST_BLOB else hash_of(path)


def _read_again(run: Run, task: Task, entry: Entry, files: Mapping[str, Payload]) -> None:
    """The Hub copies damaged bytes as readily as sound ones, and the run may be deleted next."""
    if files and (bad := Proof(run, task, entry.name, None).finish(entry.place, files)):
        raise download.BadCopy(entry.name, bad[0], files[bad[0]].sha256)
