"""The backend over a folder or S3: retries, time limits, and the mover for all that is large."""

import contextlib
import importlib.util
import posixpath
import time
from collections.abc import Callable, Collection, Mapping
from concurrent.futures import ThreadPoolExecutor, wait
from typing import Any, TypeVar

from ckptsync.config import tuning
from ckptsync.errors import Error, Unreachable, UsageError
from ckptsync.model.destination import Destination
from ckptsync.model.manifest import PACK, Payload, Placed
from ckptsync.store.backend import Arrived, Stored, WritableBackend
from ckptsync.store.direct.folder import Folder
from ckptsync.store.direct.objects import Listed, Objects
from ckptsync.store.failures import Missing, Vanished
from ckptsync.store.movers import Movers
from ckptsync.store.retries import Retries
from ckptsync.store.transfers import Control, Row, Source, ToPack, Transfers, Wanted, row_for
from ckptsync.util.threads import in_background

T = TypeVar("T")

_TIMEOUTS_FOR_A_CALL = 10
"""One may be a long listing, or a sync on a busy disk."""


class DirectBackend(WritableBackend):
    """Nothing shows whether others can read it, so it is public only if the user says so."""

    needs_paths = True

    def __init__(self, dest: Destination, retries: Retries, movers: Movers, *, is_public: bool) -> None:
        super().__init__(dest, retries, Transfers(retries, movers))
        self._objects, self._is_public = _open(dest), is_public

    def keeps_versions(self) -> bool:
        return self._objects.keeps_versions

    def create(self, public: bool) -> None:
        self._call(self._objects.create)
        self.exists = True

    def destroy(self) -> None:
        self.delete(self.list(""))
        self._call(self._objects.remove_if_empty)

    def is_public(self) -> bool:
        return self._is_public

    def check_writable(self) -> None:
        self._call(self._objects.check_writable)

    def check_visible(self) -> None:
        self._call(self._objects.check_visible)

    def list(self, folder: str) -> dict[str, Stored]:
        return _as_stored(self._call(self._objects.list, folder))

    def stat(self, paths: Collection[str]) -> dict[str, Stored]:
        return _as_stored(self._call(self._objects.stat, paths)) if paths else {}

    def read(self, path: str, limit: int) -> bytes:
        return self._call(self._objects.read, path, limit)

    def id_of(self, data: bytes) -> str | None:
        return self._objects.version_of(data)

    def write(self, *stages: Mapping[str, Payload | bytes]) -> None:
        for stage in stages:
            self._put_in_place({path: content for path, content in stage.items() if isinstance(content, Payload)})
            for path, content in stage.items():
                if isinstance(content, bytes):
                    self._call(self._objects.put, path, [content], len(content), 1)

    def delete(self, paths: Collection[str]) -> None:
        if paths:
            self._call(self._objects.delete, paths)

    def copy(self, origin: str, payload: Payload, target: str) -> Payload:
        version = self._call(self._objects.copy, origin, target, payload.bytes, may_take_long=True)
        return payload.replace(placed=Placed(target, version))

    def discard_unfinished(self, sizes: Mapping[str, int]) -> None:
        self._call(self._objects.discard_unfinished, sizes)

    def upload(
        self,
        files: Mapping[str, Source],
        folder: str,
        control: Control,
        arrived: Arrived = lambda *_: None,
        *,
        afresh: bool = False,
        largest_blob: int = 0,
    ) -> dict[str, Payload]:
        payloads: dict[str, Payload] = {}
        rows = {
            name: row_for(file) | {"object": posixpath.join(folder, name + PACK * isinstance(file, ToPack))}
            for name, file in files.items()
        }
        is_begun = False

        def discard_what_is_cut() -> None:
            with contextlib.suppress(Error):
                cut = {row["object"]: row["bytes"] for name, row in rows.items() if name not in payloads}
                self._call(self._objects.discard_unfinished, cut, once=True)

        def job() -> Row:
            nonlocal is_begun
            if is_begun:
                discard_what_is_cut()
            is_begun = True
            return {"do": "put", "access": self._objects.access()}

        def note(name: str, fields: Row) -> None:
            payloads[name] = Payload(**fields)
            arrived(name, payloads[name])

        try:
            self.transfers.move(job, rows, note, control)
        except Error:
            discard_what_is_cut()
            raise
        return payloads

    def download(
        self, folder: str | None, wanted: Mapping[str, Wanted], arrived: Callable[[str, str], None], control: Control
    ) -> None:
        def path_of(name: str, payload: Payload) -> str | None:
            if folder is None:
                return payload.stored.placed.path if payload.stored.placed else None
            return posixpath.join(folder, payload.stored_name(name))

        rows = {name: w.as_row() | {"object": path} for name, w in wanted.items() if (path := path_of(name, w.payload))}
        order = {"do": "get", "access": self._objects.access()}
        self.transfers.move(lambda: order, rows, arrived, control, patient=folder is not None)

    def _put_in_place(self, uploads: Mapping[str, Payload]) -> None:
        """Makes sure that each is still there, and copies those that were sent to another path."""
        origins = {path: payload.placed.path if payload.placed else path for path, payload in uploads.items()}
        there = self.stat({*origins, *origins.values()})

        def put(path: str) -> None:
            payload, origin = uploads[path], origins[path]
            if origin != path and origin in there:
                with contextlib.suppress(Missing):
                    self.copy(origin, payload, path)
                    return
            elif path in there and there[path].compare(payload) is not False:
                return
            raise Vanished(f"{origin} went from {self.dest} between its upload and its listing", "try again")

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(put, uploads))

    def _call(self, method: Callable[..., T], *arguments: Any, may_take_long: bool = False, once: bool = False) -> T:
        """A call to a mount whose server has gone never returns, so each gets a thread that can be left behind."""

        def attempt() -> T:
            self.retries.sleep(0)
            call, began_at = in_background(lambda: method(*arguments)), time.monotonic()
            while not wait([call], 0.1).done:
                self.retries.sleep(0)
                if time.monotonic() - began_at > _TIMEOUTS_FOR_A_CALL * tuning.seconds("timeout") and not may_take_long:
                    raise Unreachable(f"{self.dest} does not answer", "check its mount or the network, and try again")
            return call.result()

        return attempt() if once else self.retries.retrying(attempt)


def _open(dest: Destination) -> Objects:
    if dest.kind == "folder":
        return Folder(dest.prefix)
    if not all(map(importlib.util.find_spec, ("obstore", "botocore"))):
        raise UsageError(f"{dest} needs a client for S3", "install it with `pip install 'ckptsync[s3]'`")
    from ckptsync.store.direct.s3 import S3

    return S3(dest.id, dest.prefix, tuning.seconds("timeout"), tuning.seconds("patience"))


def _as_stored(listing: Mapping[str, Listed]) -> dict[str, Stored]:
    return {
        path: Stored(
            file.bytes, placed=Placed(path, file.version) if file.version else None, written_at=file.written_at
        )
        for path, file in listing.items()
    }
