"""A Storage Bucket on the Hub."""

import contextlib
import json
import time
from collections.abc import Collection, Iterable, Mapping
from datetime import datetime
from typing import Any
from urllib.parse import quote

from ckptsync.errors import QuotaFull
from ckptsync.model.destination import Destination
from ckptsync.model.manifest import Payload
from ckptsync.store.backend import Stored, WritableBackend, chunks
from ckptsync.store.failures import Conflict, Missing, Transient
from ckptsync.store.hub.backend import HubBackend, as_stored
from ckptsync.store.hub.client import Client, is_quota
from ckptsync.store.hub.xet import XetTransfers
from ckptsync.store.hub.xet_cache import XetCache
from ckptsync.store.movers import Movers
from ckptsync.store.transfers import Control
from ckptsync.util.log import log

_FOLDERS_TRIED = 5


class BucketBackend(HubBackend, WritableBackend):
    """A prefix of a bucket."""

    def __init__(self, dest: Destination, client: Client, cache: XetCache, movers: Movers) -> None:
        self._api = f"/api/buckets/{dest.id}"
        super().__init__(dest, client, XetTransfers(client, f"{self._api}/xet-{{}}-token", cache, movers, None))

    def create(self, public: bool) -> None:
        if not self.exists:
            with contextlib.suppress(Conflict):
                self.client.request("POST", self._api, json={"visibility": "public" if public else "private"})
            self.exists = True

    def destroy(self) -> None:
        self.client.request("DELETE", self._api)

    def is_public(self) -> bool:
        return not self.client.json("GET", self._api).get("private")

    def stat(self, paths: Collection[str]) -> dict[str, Stored]:
        asked = ({"paths": [self.dest.path(path) for path in some]} for some in chunks(paths, 1000))
        rows = (row for body in asked for row in self.client.json("POST", f"{self._api}/paths-info", json=body))
        return {self._relative(row): as_stored(row) for row in rows}

    def list(self, folder: str) -> dict[str, Stored]:
        prefix = self.dest.path(folder).rstrip("/")
        try:
            rows = [*self.client.pages(f"{self._api}/tree{prefix and '/' + quote(prefix, safe='')}?recursive=true")]
        except Missing as missing:
            raise self.absence(missing) from missing
        # A bucket's prefix is a plain string, so `run` lists `run-2` as well. The Hub's client never adds a slash.
        files = (row for row in rows if row["type"] == "file" and row["path"].startswith(prefix and f"{prefix}/"))
        return {self._relative(row): as_stored(row, _time_of(row)) for row in files}

    def url(self, path: str) -> str:
        return f"/buckets/{self.dest.id}/resolve/{quote(self.dest.path(path), safe='')}"

    def id_of(self, data: bytes) -> str | None:
        payloads: dict[str, Payload] = {}
        self.transfers.upload({"record": data}, payloads.__setitem__, Control(self.client.cancel))
        return payloads["record"].xet_hash

    def write(self, *stages: Mapping[str, Payload | bytes]) -> None:
        contents = {path: content for stage in stages for path, content in stage.items()}
        payloads = {path: content for path, content in contents.items() if isinstance(content, Payload)}
        small = {path: content for path, content in contents.items() if isinstance(content, bytes)}
        self.transfers.upload(small, payloads.__setitem__, Control(self.client.cancel))
        for stage in stages:
            now = int(time.time() * 1000)
            self._batch({"type": "addFile", "path": p, "xetHash": payloads[p].xet_hash, "mtime": now} for p in stage)

    def delete(self, paths: Collection[str]) -> None:
        self._batch({"type": "deleteFile", "path": path} for path in paths)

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

    def _relative(self, row: Mapping[str, Any]) -> str:
        return str(row["path"]).removeprefix(self.dest.path(""))


def _time_of(row: Mapping[str, Any]) -> float | None:
    return datetime.fromisoformat(row["uploadedAt"]).timestamp() if row.get("uploadedAt") else None
