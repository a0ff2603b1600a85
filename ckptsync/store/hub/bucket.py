"""A run in a Storage Bucket, which has no atomic write and no precondition.

So nothing is overwritten to record a change. A writer adds a snapshot of the ledger under a new name and then deletes
the snapshots that it had read, and a reader merges whatever snapshots it finds. A long run's base is one of them, and
stays until a writer makes a new one.
"""

import contextlib
import hashlib
import json
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from datetime import datetime
from typing import Any, Self
from urllib.parse import quote

from ckptsync.config import tuning
from ckptsync.errors import QuotaFull
from ckptsync.model import ledger
from ckptsync.model.destination import Destination
from ckptsync.model.entry import MANIFESTS
from ckptsync.model.ledger import UNPACK_SCRIPT, Ledger, encode_base, split
from ckptsync.model.manifest import PACK, Payload, SafePath
from ckptsync.model.record import Damaged, Document, fingerprint
from ckptsync.store.hub.client import Client, Conflict, Missing, Transient, is_quota
from ckptsync.store.hub.movers import Movers
from ckptsync.store.hub.store import RUN_RECORD, Change, Edit, Store, Stored, chunks
from ckptsync.store.hub.transfers import Control, Transfers
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.util.log import log

_SNAPSHOTS = ".ckptsync/run"
_BASE = "-base-"
_FOLDERS_TRIED = 5


class Intent(Document):
    """Written ahead of an upload's files, so that they can be found if the ledger never comes to name them."""

    paths: dict[SafePath, int]


class BucketStore(Store):
    """A run under a prefix of a bucket."""

    def __init__(self, dest: Destination, client: Client, cache: XetCache, movers: Movers) -> None:
        self._api = f"/api/buckets/{dest.id}"
        super().__init__(dest, client, Transfers(client, f"{self._api}/xet-{{}}-token", cache, movers, None))
        self._snapshots: dict[str, Ledger | None] = {}
        self._written_at: dict[str, float] = {}
        self._records_below: dict[str, Mapping[str, Any]] = {}
        self._shared_rows: dict[str, Mapping[str, Any]] = {}

    def create(self, public: bool) -> None:
        if not self.exists:
            with contextlib.suppress(Conflict):
                self.client.request("POST", self._api, json={"visibility": "public" if public else "private"})
            self.exists = True

    def delete_everything(self) -> None:
        self.client.request("DELETE", self._api)

    def is_public(self) -> bool:
        return not self.client.json("GET", self._api).get("private")

    def read(self) -> Ledger:
        return self.client.retrying(self._read, Conflict)

    def stat(self, paths: Collection[str]) -> dict[str, Stored]:
        asked = ({"paths": [self.dest.path(path) for path in some]} for some in chunks(paths, 1000))
        rows = (row for body in asked for row in self.client.json("POST", f"{self._api}/paths-info", json=body))
        return {self._relative(row): Stored.from_row(row) for row in rows}

    def list(self, folder: str) -> dict[str, Stored]:
        return {path: Stored.from_row(row) for path, row in self._rows(folder).items()}

    def url(self, path: str) -> str:
        return f"/buckets/{self.dest.id}/resolve/{quote(self.dest.path(path), safe='')}"

    def id_of(self, data: bytes) -> str | None:
        payloads: dict[str, Payload] = {}
        self.transfers.upload({"record": data}, payloads.__setitem__, Control(self.client.cancel))
        return payloads["record"].xet_hash

    def update(self, edit: Edit, seen: Callable[[Ledger], None], *, tidy: bool = False) -> None:
        seen(ledger := self.read())
        if change := edit(ledger):
            ledger = self._apply(change, seen)
        if tidy or change:
            seen(ledger := self._reclaim(ledger))
        if tidy:
            self._collect(ledger)

    def forget(self) -> bool:
        ledger = self.read()
        if ledger.listed() or ledger.parts or ledger.pending_deletes:
            return False
        for path in (path for path in self._written_at if path.endswith(".intent")):
            with contextlib.suppress(Damaged):
                self._delete(self.document(Intent, path).paths)
        self._delete([*self.stat([UNPACK_SCRIPT]), *self._written_at])
        return True

    def runs(self) -> Sequence[Destination]:
        self._records_below = {path: row for path, row in self._rows("").items() if RUN_RECORD in path}
        return self._runs_among(self._records_below)

    def share_with(self, others: Sequence[Self]) -> None:
        for other in others:
            rows = (row for row in self._records_below.values() if row["path"].startswith(other.dest.path(RUN_RECORD)))
            other._shared_rows = {other._relative(row): row for row in rows}

    def may_hold_runs(self) -> bool:
        """Looks at the start of the bucket, and of its first folders. A run's records come first in its own."""

        def has_records(rows: Iterable[Any]) -> bool:
            return any(row and ".ckptsync/" in row["path"] for row in rows)

        if has_records(start := [*self.client.pages(f"{self._api}/tree?recursive=true", 2)]) or None not in start:
            return has_records(start)
        top = self.client.pages(f"{self._api}/tree?recursive=false", 1)
        folders = [quote(row["path"], safe="") for row in top if row and row["type"] != "file"][:_FOLDERS_TRIED]
        if any(has_records(self.client.pages(f"{self._api}/tree/{name}?recursive=true", 1)) for name in folders):
            return True
        log.warning("passed over", reason=f"{self.dest} is large and begins with no run; name it to search it all")
        return False

    def _read(self) -> Ledger:
        shared, self._shared_rows = self._shared_rows, {}
        try:
            rows = shared or self._rows(_SNAPSHOTS)
        except Missing as missing:
            return self._absent(missing)
        self.exists = True
        self._written_at = {
            path: datetime.fromisoformat(row["uploadedAt"]).timestamp() if row.get("uploadedAt") else time.time()
            for path, row in rows.items()
        }
        self.was_interrupted = any(path.endswith(".intent") for path in rows)
        paths = sorted((path for path in rows if path.endswith(".json")), key=lambda path: (_BASE not in path, path))
        self._snapshots = {path: self._snapshots.get(path) or self._snapshot(path) for path in paths}
        sound = [snapshot for snapshot in self._snapshots.values() if snapshot]
        lacks_its_base = any(snapshot.has_base for snapshot in sound) and _BASE not in paths[0]
        ledger = sound[0] if sound and len(sound) == len(paths) and not lacks_its_base else self._rebuilt()
        for snapshot in sound:
            ledger = ledger.merged(snapshot)
        return ledger.with_entries()

    def _snapshot(self, path: str) -> Ledger | None:
        try:
            decode = ledger.decode_base if _BASE in path else Ledger.decode
            return decode(self.fetch(path, path.removesuffix(".json").rpartition("-")[2]), path)
        except Damaged as error:
            if isinstance(error.__cause__, Missing):
                raise Conflict(f"The record of {self.dest} keeps changing while it is read; try again.") from error
            return None

    def _apply(self, change: Change, seen: Callable[[Ledger], None]) -> Ledger:
        there = self.stat(change.remove.keys() - change.put.keys())
        unlisted = {p: s.bytes for p, s in there.items() if not (payload := change.remove[p]) or s.is_copy_of(payload)}
        ledger = change.ledger.replace(pending_deletes=change.ledger.pending_deletes | unlisted)
        try:
            self._write(ledger, change.put, seen)
        except QuotaFull:
            if not unlisted or any(isinstance(content, Payload) for content in change.put.values()):
                raise
            # There is no room even for the tombstones. The manifests stay, so a rerun can repeat this removal.
            self._delete(path for path in unlisted if not path.startswith(MANIFESTS))
            self._write(ledger, change.put, seen)
        return ledger

    def _write(
        self, ledger: Ledger, put: Mapping[str, Payload | bytes], seen: Callable[[Ledger], None] = lambda _: None
    ) -> None:
        snapshots, encoded = self._snapshots_for(ledger)
        contents = {**put, **encoded}
        sizes = {path: len(c) if isinstance(c, bytes) else c.bytes for path, c in put.items()}
        intent = []
        if any(isinstance(content, Payload) for content in put.values()):
            intent = [f"{_SNAPSHOTS}/{fingerprint(sorted(put))}.intent"]
            contents[intent[0]] = Intent(paths=sizes).encode()
        payloads = {path: content for path, content in contents.items() if isinstance(content, Payload)}
        small = {path: content for path, content in contents.items() if isinstance(content, bytes)}
        self.transfers.upload(small, payloads.__setitem__, Control(self.client.cancel))
        manifests = [path for path in put if path.startswith(MANIFESTS)]
        for stage in (intent, put.keys() - manifests, manifests, *([path] for path in encoded)):
            self._add({path: payloads[path] for path in stage})
        seen(ledger)
        # One that could not be read stays for a while, in case only the downloads were bad.
        superseded = [path for path, read in self._snapshots.items() if read or self._is_old(self._written_at[path])]
        self._snapshots = dict(snapshots)
        self._written_at |= dict.fromkeys(encoded, self.client.now())
        self._delete([*(path for path in superseded if path not in snapshots), *intent])

    def _snapshots_for(self, ledger: Ledger) -> tuple[dict[str, Ledger], dict[str, bytes]]:
        """The snapshots that hold this ledger, the base first, and the bytes of those that are new."""
        bases = {path: read for path, read in self._snapshots.items() if read and _BASE in path}
        # Of several, any may be about to be deleted by the writer of another.
        old_base = next(iter(bases.values())) if len(bases) == 1 else None
        changes, base = split(ledger, old_base)
        new = [(_BASE, encode_base(base), base)] if base and base is not old_base else []
        snapshots, encoded = ({} if new or not base else bases), {}
        for kind, data, snapshot in [*new, ("-", changes.encode(), changes)]:
            path = f"{_SNAPSHOTS}/{time.time_ns()}{kind}{hashlib.sha256(data).hexdigest()}.json"
            snapshots[path], encoded[path] = snapshot, data
        return snapshots, encoded

    def _reclaim(self, ledger: Ledger) -> Ledger:
        if not ledger.pending_deletes:
            return ledger
        if any(path.endswith(PACK) for path in ledger.pending_deletes):
            # Another writer may have listed a checkpoint that needs one as its base, since the ledger was read.
            ledger = self.read()
        free = self.not_in_use(ledger, ledger.pending_deletes)
        self._delete([path for path in free if path.startswith(MANIFESTS)])
        self._delete([path for path in free if not path.startswith(MANIFESTS)])
        self.reclaimed += sum(free.values())
        log.info("reclaimed", run=str(self.dest), bytes=sum(free.values()))
        self._write(ledger := ledger.replace(pending_deletes={}), {})
        return ledger

    def _collect(self, ledger: Ledger) -> None:
        """Deletes what writers that died left behind."""
        kinds = Counter(_BASE in path for path, read in self._snapshots.items() if read)
        if max(kinds.values(), default=0) > 1:
            self._write(ledger, {})
        for path in [path for path in self._written_at if path.endswith(".intent")]:
            with contextlib.suppress(Damaged):
                strays = self.not_in_use(ledger, self.document(Intent, path).paths)
                if not strays or self._is_old(self._written_at[path]):
                    self._delete(strays)
                    self._delete([path])
                    self.reclaimed += sum(strays.values())

    def _is_old(self, written_at: float) -> bool:
        return self.client.now() - written_at > tuning.seconds("abandon")

    def _add(self, payloads: Mapping[str, Payload]) -> None:
        now = int(time.time() * 1000)
        self._batch({"type": "addFile", "path": p, "xetHash": v.xet_hash, "mtime": now} for p, v in payloads.items())

    def _delete(self, paths: Iterable[str]) -> None:
        self._batch({"type": "deleteFile", "path": path} for path in paths)

    def _batch(self, operations: Iterable[dict[str, Any]]) -> None:
        def attempt() -> None:
            body = "".join(json.dumps(operation) + "\n" for operation in left).encode()
            headers = {"Content-Type": "application/x-ndjson"}
            reply = self.client.request_once("POST", f"{self._api}/batch", content=body, headers=headers, accept=422)
            failed = {row["path"]: str(row.get("error")) for row in self.client.parse(reply).get("failed") or ()}
            if failed or reply.status_code == 422:
                left[:] = [operation for operation in left if operation["path"] in failed] or left
                cause = next(iter(failed.values()), "no reason given")
                if is_quota(cause):
                    raise QuotaFull(f"The Hub's storage quota is full ({cause})", "free some or raise it")
                raise Transient(f"The bucket refused {left[0]['path']} ({cause})", "try again later")

        for some in chunks([op | {"path": self.dest.path(op["path"])} for op in operations], 1000):
            left = [*some]
            self.client.retrying(attempt)

    def _rows(self, folder: str) -> dict[str, Mapping[str, Any]]:
        prefix = self.dest.path(folder).rstrip("/")
        rows = self.client.pages(f"{self._api}/tree{prefix and '/' + quote(prefix, safe='')}?recursive=true")
        # A bucket's prefix is a plain string, so `run` lists `run-2` as well. The Hub's client never adds a slash.
        inside = prefix and f"{prefix}/"
        return {self._relative(row): row for row in rows if row["type"] == "file" and row["path"].startswith(inside)}

    def _relative(self, row: Mapping[str, Any]) -> str:
        return str(row["path"]).removeprefix(self.dest.path(""))
