"""One checkpoint's way from the spool to its verdict: upload, publish, read back, check, record."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from pathlib import Path

from ckptsync import text
from ckptsync.errors import NeedsPerson, NewerFormat
from ckptsync.hub import Change
from ckptsync.ledger import MAX_LISTED, Entry, Ledger, Segment
from ckptsync.manifest import Manifest, Payload, Save, carried, digest
from ckptsync.record import Damaged
from ckptsync.source import Candidate, Source, names
from ckptsync.sync import judging, provenance, pruning
from ckptsync.sync.attaching import Attachments, rescored
from ckptsync.sync.fetching import BadCopy, matches
from ckptsync.sync.readback import Proof
from ckptsync.sync.run import Run
from ckptsync.verdict import Verdict


class Void(Exception):
    """The files changed under an attempt, so nothing that it found counts."""


class Sender:
    def __init__(self, run: Run, source: Source, segment: Segment | None) -> None:
        self._run, self._source, self._segment = run, source, segment
        self._attachments: Attachments | None = None

    def refresh_attachments(self) -> None:
        self._attachments = None

    def with_attachments(self, change: Change) -> Change:
        """The snapshots are taken as late as can be, and once however often a commit is tried."""
        if self._attachments is None:
            self._attachments = Attachments(self._run, self._source)
        return self._attachments.added_to(change)

    def send(self, candidate: Candidate, save: Save, stored: Entry | None, backlog: Collection[Entry]) -> Entry:
        """Does whatever is left to do. `stored` is its entry, if it was published before."""
        run = self._run
        with (
            judging.checking(run, save.name, candidate.folder, candidate.files) as checks,
            Proof(run, save.name, candidate.folder) as proof,
        ):
            payloads = self._still_stored(stored, proof)
            if not (stored and payloads):
                payloads = self.upload(candidate, candidate.files, proof, afresh=bool(stored))
                stored = self._publish(candidate, save, payloads, stored)
            checks.start_now()
            if bad := proof.finish(stored.folder, payloads):
                run.log.warning("sending a bad copy again", checkpoint=save.name, file=bad[0])
                payloads |= self.upload(candidate, bad, proof, afresh=True)
                stored = self._publish(candidate, save, payloads, stored)
                if bad := proof.finish(stored.folder, payloads):
                    raise BadCopy(save.name, bad[0])
            found = checks.result()
        ensure_unchanged(candidate)
        stored = stored.but(metrics=stored.metrics | save.metrics)
        return self.record(stored, judging.verdict_on(stored, run.ledger, proof.record, found, backlog))

    def record(self, entry: Entry, verdict: Verdict) -> Entry:
        """Stores the verdict and, in the same commit, unlists what it displaces."""

        def and_prune(change: Change) -> Change:
            try:
                removal = pruning.removal(self._run.store, rescored(self._source, change.ledger))
            except NewerFormat as error:
                self._run.log.warning("nothing is pruned", cause=str(error))
                return change
            put = {path: content for path, content in change.put.items() if path not in removal.paths}
            return Change(change.title, removal.ledger, put, removal.paths)

        return judging.record(self._run, entry, verdict, and_prune)

    def upload(
        self, candidate: Candidate, files: Collection[str], proof: Proof, *, afresh: bool = False
    ) -> dict[str, Payload]:
        total = sum(candidate.files[name].size for name in files)
        self._run.log.info("sending", checkpoint=candidate.name, bytes=total)
        if not afresh:
            proof.inherit()
        paths = {name: candidate.folder / name for name in files}
        return self._run.store.upload(paths, proof.early, self._run.meter("sending", candidate.name, total), afresh)

    def mend(self, entry: Entry, name: str, file: Path) -> bool:
        """Sends one file of a stored checkpoint again, if this is that file."""
        store = self._run.store
        if not matches(file, wanted := store.manifest(entry).payloads[name]):
            return False
        self._run.log.warning("sending a bad copy again", checkpoint=entry.name, file=name)
        payload = store.upload({name: file}, afresh=True)[name]
        # The file is not pinned, so the trainer may have saved over it meanwhile.
        if payload.sha256 != wanted.sha256:
            return False
        put = {f"{entry.folder}/{name}": carried(file, payload)}

        # Nothing shows whether it has landed, and putting the same bytes twice does no harm.
        def edit(ledger: Ledger) -> Change | None:
            listed = any(other.folder == entry.folder for other in ledger.listed())
            return Change(f"Mend {entry.folder[:80]}", ledger, put) if listed else None

        self._run.update(edit)
        return True

    def _still_stored(self, stored: Entry | None, proof: Proof) -> dict[str, Payload] | None:
        with contextlib.suppress(Damaged):
            if stored:
                payloads = self._run.store.manifest(stored, afresh=True).payloads
                if self._run.store.lacks(stored.folder, payloads):
                    return None
                if stored.good:
                    verdict = self._run.store.document(Verdict, stored.verdict_path)
                    for payload in payloads.values():
                        proof.accept(payload, sampled=verdict.read_back.method == "sampled")
                return dict(payloads)
        return None

    def _publish(self, candidate: Candidate, save: Save, payloads: dict[str, Payload], mending: Entry | None) -> Entry:
        run, contents = self._run, contents_of(candidate, payloads)
        identity = digest(payloads)
        if mending and mending.digest != identity:
            raise Damaged(f"The local {save.name} is not what was stored under that name; mark that one bad.")

        def edit(ledger: Ledger) -> Change | None:
            twin = find_twin(ledger, save, identity)
            if twin and not mending:
                return None
            manifest = new_manifest(run, ledger, twin or save, payloads, twin.folder if twin else None)
            return self.with_attachments(self.publication(ledger, manifest, contents, twin))

        stored = find_twin(run.update(edit), save, identity)
        if not stored:
            raise Void
        run.log.info("published", checkpoint=save.name, path=run.dest.path(stored.folder))
        return stored

    def publication(
        self, ledger: Ledger, manifest: Manifest, contents: Mapping[str, Payload | bytes], earlier: Entry | None = None
    ) -> Change:
        encoded = manifest.encode()
        entry = Entry.of(manifest, self._run.store.id_of(encoded))
        if earlier:
            entry = earlier.but(manifest_id=entry.manifest_id)
        elif (incomplete := ledger.checkpoints.get(manifest.replaces or "")) and incomplete.mark == "bad":
            entry = entry.but(mark="bad", marked_at=incomplete.marked_at)
        ledger = provenance.with_history(self._run, ledger.having(entry), manifest, self._segment)
        put = {f"{entry.folder}/{name}": content for name, content in contents.items()}
        return Change(f"Add {entry.folder[:80]}", ledger, put | {entry.manifest_path: encoded})


def ensure_unchanged(candidate: Candidate) -> None:
    if not candidate.is_unchanged():
        raise Void


def contents_of(candidate: Candidate, payloads: Mapping[str, Payload]) -> dict[str, Payload | bytes]:
    """What a commit must carry. This is the last read of the files, so it is here that they must not have changed."""
    contents = {name: carried(candidate.folder / name, p) for name, p in payloads.items()}
    ensure_unchanged(candidate)
    return contents


def find_twin(ledger: Ledger, save: Save, identity: str) -> Entry | None:
    """The listed checkpoint that this is. Equal bytes at two steps are two checkpoints."""
    return next((e for e in ledger.listed() if e.digest == identity and save.step in (e.step, None)), None)


def new_manifest(
    run: Run, ledger: Ledger, save: Save, payloads: dict[str, Payload], folder: str | None = None
) -> Manifest:
    identity = digest(payloads)
    facts = {key: getattr(save, key) for key in Save.model_fields}
    facts |= {"bytes": sum(payload.bytes for payload in payloads.values()), "files": len(payloads)}
    folder = folder or _free_folder(run, ledger, save, identity)
    return Manifest(**facts, folder=folder, digest=identity, payloads=dict(sorted(payloads.items())))


def _free_folder(run: Run, ledger: Ledger, save: Save, identity: str) -> str:
    if len(ledger.listed()) >= MAX_LISTED:
        limit = text.count(MAX_LISTED, "checkpoint")
        raise NeedsPerson(f"{run.dest} has reached the limit of {limit}; prune it, or go on under another prefix.")
    base = names.stem(save.name.rpartition("/")[2]).lstrip(".").encode()[:200].decode(errors="ignore") or "checkpoint"
    taken = {*ledger.checkpoints, "README.md", *(path.partition("/")[0] for path in ledger.attached)}
    if not run.dest.bucket and base not in taken and not run.store.list(base) and not run.store.stat([base]):
        return base
    numbered = (f"{base}-{identity[:8]}{f'-{number}' if number > 1 else ''}" for number in itertools.count(1))
    return next(folder for folder in numbered if folder not in taken)
