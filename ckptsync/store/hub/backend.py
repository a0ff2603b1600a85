"""What a model repo and a bucket on the Hub have in common."""

import posixpath
from abc import abstractmethod
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from huggingface_hub import constants

from ckptsync.errors import Error, NeedsPerson, Unreachable
from ckptsync.model.destination import Destination
from ckptsync.model.manifest import Payload
from ckptsync.store.backend import LARGEST_BLOB, Arrived, Backend, Stored
from ckptsync.store.failures import Absent, MayBeHidden, Missing
from ckptsync.store.hub import account
from ckptsync.store.hub.client import Client
from ckptsync.store.hub.login import current_token
from ckptsync.store.hub.xet import XetTransfers
from ckptsync.store.transfers import Control, Source, Wanted


class HubBackend(Backend):
    """Its objects are known by their hashes, and get their paths after they are uploaded."""

    transfers: XetTransfers

    def __init__(self, dest: Destination, client: Client, transfers: XetTransfers) -> None:
        super().__init__(dest, client, transfers)
        self.client = client
        self._identity: tuple[str | None, Any] = None, {}

    @abstractmethod
    def url(self, path: str) -> str: ...

    @abstractmethod
    def may_hold_runs(self) -> bool:
        """A few requests, to save listing a place that ckptsync has never written to."""

    def now(self) -> float:
        return self.client.now()

    def read(self, path: str, limit: int) -> bytes:
        return self.client.content(self.url(path), limit)

    def upload(
        self,
        files: Mapping[str, Source],
        folder: str,
        control: Control,
        arrived: Arrived = lambda *_: None,
        *,
        afresh: bool = False,
        largest_blob: int = LARGEST_BLOB,
    ) -> dict[str, Payload]:
        payloads = self._blobs({name: file for name, file in files.items() if isinstance(file, Path)}, largest_blob)

        def note(name: str, payload: Payload) -> None:
            payloads[name] = payload
            arrived(name, payload)

        self.transfers.upload(
            {name: file for name, file in files.items() if name not in payloads}, note, control, afresh
        )
        return payloads

    def download(
        self, folder: str | None, wanted: Mapping[str, Wanted], arrived: Callable[[str, str], None], control: Control
    ) -> None:
        def url(name: str) -> str:
            return self.url(posixpath.join(folder or "", wanted[name].payload.stored_name(name)))

        self.transfers.fetch(wanted, None if folder is None else url, arrived, control, self._is_purged)

    def check_writable(self) -> None:
        if not current_token():
            raise NeedsPerson("There is no token; run `hf auth login`, or set HF_TOKEN.")
        if self.exists and self.dest.kind == "repo":
            self.client.request("GET", f"/api/models/{self.dest.id}/auth-check/write")
        elif self.exists:
            self.transfers.has_xet("write")
        # Whether a login may create it shows only when that is tried.
        elif token := account.token_of(self.whoami()):
            self.check_visible()
            if token.get("role") == "read":
                raise NeedsPerson("The token can only read; make one with write access.")

    def check_visible(self) -> None:
        """A private repo that the token may not see looks just like a missing one."""
        if self.exists:
            return
        if not current_token():
            raise NeedsPerson(f"{self.dest} is missing or private; run `hf auth login`, or set HF_TOKEN.")
        if why := account.why_it_may_be_hidden(self.whoami(), self.dest.id):
            raise MayBeHidden(
                f"{self.dest} is missing or private, and {why}", "check DEST, or create it, or use a token for it"
            )

    def uses_xet(self) -> bool:
        """Where it does not exist yet, that goes by the settings alone."""
        if self.exists:
            return self.transfers.can_stream()
        return self.dest.kind == "bucket" or not constants.HF_HUB_DISABLE_XET

    def whoami(self) -> Any:
        """The Hub allows few of these requests."""
        if self._identity[0] != (token := current_token()):
            self._identity = token, self.client.json("GET", "/api/whoami-v2")
        return self._identity[1]

    def _blobs(self, files: Mapping[str, Path], largest: int) -> dict[str, Payload]:
        """Those of the files that are stored in git itself."""
        return {}

    def absence(self, missing: Missing) -> Error:
        """Only the Hub's own word that there is no such repo counts. Any proxy can say 404."""
        if missing.code != "RepoNotFound":
            return Unreachable(f"The answer about {self.dest} is a bare 404; check HF_ENDPOINT and try again.")
        return Absent(str(missing), missing.code)

    def _is_purged(self, payload: Payload) -> bool:
        """Whether the Hub refuses this file because its object was deleted, and not because of who asks."""
        return False


def as_stored(row: Mapping[str, Any], written_at: float | None = None) -> Stored:
    """One row of a listing."""
    large = row.get("lfs") or {}
    return Stored(
        row["size"], large.get("oid"), None if large else row.get("oid"), row.get("xetHash"), None, written_at
    )
