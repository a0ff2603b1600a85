"""Stores one checkpoint of another run in this one, as it is there, with its manifest, verdict and marks."""

import dataclasses
import posixpath
from collections.abc import Collection, Mapping

from ckptsync.errors import BadCheckpoint, Error
from ckptsync.model.entry import Entry
from ckptsync.model.ledger import Ledger
from ckptsync.model.manifest import Manifest, Payload, totals
from ckptsync.model.summary import Summary
from ckptsync.model.verdict import Verdict
from ckptsync.run import relay, screening, upload
from ckptsync.run.readback import Proof
from ckptsync.run.run import Run, Task
from ckptsync.store.backend import Stored
from ckptsync.store.journal import Change
from ckptsync.util.secrets import redacted


def copy_of(entry: Entry, ledger: Ledger) -> Entry | None:
    """The listed checkpoint of another run that has the same files and step."""
    return next((e for e in ledger.listed() if (e.digest, e.step) == (entry.digest, entry.step)), None)


class Mirroring:
    """It is listed as pending once its bytes are there, and gets its verdict once they have been read back."""

    def __init__(self, origin: Run, target: Run, task: Task, entry: Entry) -> None:
        self._origin, self._target, self._task, self._entry = origin, target, task, entry
        self._manifest, self._twin = origin.store.manifest(entry), copy_of(entry, target.ledger)
        self._folder = self._twin.folder if self._twin else entry.folder
        self._payloads = self._manifest.payloads
        """In the form that the target gets them."""
        self._objects = {path: (path, stored) for path, stored in self._manifest.objects.items()}
        """By path at the target, each one's path and payload at the origin."""
        self._there: dict[str, Payload] = {}
        self.bytes_sent = 0

    def carry_out(self) -> None:
        target, entry = self._target, self._entry
        self._search_for_secrets()
        target.backend.create(target.settings.public)
        self._find_a_place()
        proof = Proof(target, self._task, entry.name, None)
        # A base was read back with the checkpoint that brought it.
        for path, stored in self._there.items() if not self._twin else ():
            if not path.startswith(f"{self._folder}/"):
                proof.accept(stored)
        missing: Collection[str] = self._objects.keys() - self._there.keys()
        for is_a_repair in (bool(self._twin), True):
            self._send_and_list(missing, afresh=is_a_repair and bool(missing))
            if not (missing := proof.finish("", self._there)):
                target.update(self._with_its_verdict, tidy=True)
                return
        raise Error(f"{min(missing)} keeps arriving damaged in {target.dest}", "check that storage, and copy again")

    def _search_for_secrets(self) -> None:
        """An older release, or --allow-secrets, may have let one through. Without that file it is another save."""
        target, entry = self._target, self._entry
        if self._manifest.was_searched or screening.allows_secrets(target):
            return
        files = {entry.path_of(name): payload for name, payload in self._payloads.items()}
        for folder, batch in relay.on_disk(self._origin, self._task, entry, files):
            for path in batch:
                if secret := screening.forbidden_in(target, folder / path, path):
                    remedy = "give --allow-secrets and a destination that is not public"
                    raise BadCheckpoint(f"{redacted(path)} holds {secret}", remedy)
        self._manifest = self._manifest.replace(was_searched=True)

    def _find_a_place(self) -> None:
        """It keeps its folder's name, by which packs know their bases. If that is taken, it goes unpacked elsewhere."""
        target, entry, twin = self._target, self._entry, self._twin
        listed = self._take_stock()
        if twin:
            fits = (twin.folder, twin.packed_bytes) == (entry.folder, entry.packed_bytes)
        else:
            fits = entry.folder not in target.ledger.checkpoints and listed.keys() <= self._there.keys()
        if fits and entry.lies_in is None:
            return
        if not twin:
            self._folder = upload.numbered_folder(target.ledger, entry, entry.digest, but_not=[entry.folder])
        self._objects = {f"{self._folder}/{n}": (entry.path_of(n), p) for n, p in self._payloads.items()}
        self._payloads = {name: _plain(payload) for name, payload in self._payloads.items()}
        self._take_stock()

    def _take_stock(self) -> Mapping[str, Stored]:
        """Notes which objects the target has already. Returns all that it has at their paths."""
        target = self._target
        listed = target.backend.stat(self._objects)
        wanted = {path: _plain(payload) for path, (_, payload) in self._objects.items()}
        held = target.store.holding(wanted, listed) - target.backend.purged(listed)
        self._there = {path: listed[path].as_payload(wanted[path].sha256) for path in held}
        return listed

    def _send_and_list(self, paths: Collection[str], *, afresh: bool) -> None:
        target, objects = self._target, {path: self._objects[path] for path in paths}
        sizes = {path: payload.bytes for path, (_, payload) in objects.items()}
        own = {
            posixpath.relpath(path, self._folder): n for path, n in sizes.items() if path.startswith(f"{self._folder}/")
        }
        claim = target.journal.claim(self._folder, own, shared=True)
        target.log.info("sending", checkpoint=self._entry.name, bytes=sum(sizes.values()))
        sent = relay.relay(self._origin, target, self._task, self._entry, objects, afresh=afresh)
        self._there |= {path: payload for path, (payload, _) in sent.items()}
        self.bytes_sent += sum(sizes.values())
        manifest = self._manifest_there(claim.folder)

        def edit(ledger: Ledger) -> Change | None:
            other = ledger.checkpoints.get(self._folder)
            if other and (other.removed_at or other.digest != manifest.digest):
                raise Error(f"Another writer has taken {self._folder} in {target.dest}", "copy again")
            change = upload.listing(target, ledger, manifest, {}, ())
            return dataclasses.replace(
                change, put={path: content for path, (_, content) in sent.items()} | dict(change.put)
            )

        target.update(edit)

    def _manifest_there(self, folder: str) -> Manifest:
        def as_there(folder: str, name: str, payload: Payload) -> Payload:
            stored, base = self._there[f"{folder}/{payload.stored_name(name)}"], payload.base
            base = base and base.replace(file=as_there(base.folder, base.name, base.file))
            return _plain(payload).replace(pack=stored, base=base) if payload.pack else stored

        payloads = {name: as_there(folder, name, payload) for name, payload in self._payloads.items()}
        return self._manifest.replace(
            **self._entry.save_fields() | totals(payloads), folder=folder, lies_in=None, payloads=payloads
        )

    def _with_its_verdict(self, ledger: Ledger) -> Change | None:
        twin = copy_of(self._entry, ledger)
        if not twin or twin.status != "pending":
            return None
        # After a repair it must be later than the finding of damage.
        checked_at = max(self._entry.checked_at, twin.checked_at + 0.001)
        return with_news_of(
            self._origin,
            Change(f"Mark {twin.folder[:80]} {self._entry.status}", ledger),
            self._entry.replace(checked_at=checked_at),
            twin,
        )


def with_news_of(origin: Run, change: Change, entry: Entry, twin: Entry) -> Change:
    """Returns the change extended by what the origin knows of a checkpoint, where that is later than its copy's."""
    if entry.removed_at or entry.status == "pending":
        is_news = entry.bad and not twin.bad and max(entry.marked_at, entry.checked_at) > twin.marked_at
        merged = twin.replace(mark="bad", marked_at=max(entry.marked_at, entry.checked_at)) if is_news else twin
    else:
        places = {} if twin.line == entry.line else {"line": twin.line, "order": twin.order, "troubles": twin.troubles}
        merged = twin.merged(entry.stored_like(twin).replace(**places))
    put = dict(change.put)
    if merged.checked_at != twin.checked_at:
        put[twin.verdict_path] = origin.store.document(Verdict, entry.verdict_path).encode()
        if entry.weights_hash:
            put[twin.summary_path] = origin.store.document(Summary, entry.summary_path).encode()
    return change if merged == twin else dataclasses.replace(change, ledger=change.ledger.with_entries(merged), put=put)


def _plain(payload: Payload) -> Payload:
    return Payload(bytes=payload.bytes, sha256=payload.sha256)
