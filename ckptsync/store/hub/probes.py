"""Asks a Hub what its documents leave open, in a scratch repo or bucket. ckptsync is safe with either answer."""

import contextlib
import hashlib
import json
import os
import threading
import time
from collections.abc import Callable, Iterator, Mapping

from ckptsync.errors import Error
from ckptsync.model.manifest import Payload
from ckptsync.store.hub import account
from ckptsync.store.hub.backend import HubBackend
from ckptsync.store.hub.git import Git
from ckptsync.store.store import Store
from ckptsync.store.transfers import Control, Wanted
from ckptsync.util.threads import in_background

Question = tuple[str, Callable[[], str]]

_ONLY_AT_THE_LIMIT = "not tried, since only reaching that limit would show it"
_LONGEST_LAG = 20


def answers(store: Store) -> Iterator[tuple[str, str]]:
    """Each question, and what was found. A refusal is an answer too."""
    probes = _BucketProbes(store) if store.dest.kind == "bucket" else _RepoProbes(store)
    for question, probe in probes.questions():
        try:
            yield question, probe()
        except Error as error:
            yield question, f"no ({error.cause})"


class _Probes:
    """What repos and buckets are both asked."""

    def __init__(self, store: Store) -> None:
        assert isinstance(store.backend, HubBackend)
        self._store, self._backend, self._client = store, store.backend, store.backend.client
        self._control = Control(threading.Event())

    def questions(self) -> list[Question]:
        return [
            ("Which role has the token?", lambda: str(account.token_of(self._backend.whoami()).get("role"))),
            ("Can an upload be read by its Xet hash before it is committed?", self._reads_uncommitted),
            ("Does a full quota block reading the ledger?", lambda: _ONLY_AT_THE_LIMIT),
        ]

    def _upload(self, data: bytes) -> Payload:
        payloads: dict[str, Payload] = {}
        self._backend.transfers.upload({"probe": data}, payloads.__setitem__, self._control)
        return payloads["probe"]

    def _reads_uncommitted(self) -> str:
        payload, hashes = self._upload(os.urandom(100_000)), dict[str, str]()
        self._backend.download(None, {"probe": Wanted(payload)}, hashes.__setitem__, self._control)
        return _yes_if(hashes.get("probe") == payload.sha256)

    def _reads_back(self, path: str, data: bytes) -> str:
        return _yes_if(self._store.fetch(path, hashlib.sha256(data).hexdigest()) == data)


class _RepoProbes(_Probes):
    """The later ones build on what the earlier ones have committed."""

    def __init__(self, store: Store) -> None:
        super().__init__(store)
        self._git, self._api = Git(self._client, store.dest.id), f"/api/models/{store.dest.id}"
        self._data = os.urandom(100_000)
        self._sha256 = hashlib.sha256(self._data).hexdigest()

    def questions(self) -> list[Question]:
        return [
            *super().questions(),
            ("Is an upload billed before it is committed?", self._bills_uncommitted),
            ("Do the list of commits and the listings show a commit at once?", self._lists_at_once),
            ("Does the Hub accept our patterns in .gitattributes, and add none?", self._keeps_attributes),
            ("Can a tree be listed at an annotated tag's target?", self._lists_at_a_tag),
            ("May this token delete objects, and how long does it take?", lambda: _timed(self._delete_object)),
            (
                "Does a squash accept pointers to deleted objects, and how long does it take?",
                lambda: _timed(self._squash),
            ),
            ("Can deleted bytes be committed again, with Xet's cache as it was?", self._takes_them_again),
            ("Does a commit survive that races a squash?", self._survives_a_squash),
            ("Do squashes and deletions count as commits?", lambda: _ONLY_AT_THE_LIMIT),
        ]

    def _commit(self, put: Mapping[str, Payload | bytes]) -> str:
        return self._git.commit("main", self._git.history("main")[0].id, "Probe", put, ())

    def _bills_uncommitted(self) -> str:
        def used() -> object:
            return self._client.json("GET", f"{self._api}?expand=usedStorage").get("usedStorage")

        before = used()
        self._upload(os.urandom(1_000_000))
        return "not at once" if (after := used()) == before else f"perhaps: usedStorage went from {before} to {after}"

    def _lists_at_once(self) -> str:
        made = self._commit({"probe.bin": self._upload(self._data)})
        lags = {
            "commits": _lag(lambda: self._git.history("main")[0].id == made),
            "files": _lag(lambda: "probe.bin" in self._git.tree("main")),
            "objects": _lag(lambda: self._sha256 in self._git.objects()),
        }
        late = [f"the {what} lagged by {seconds:.0f} s or more" for what, seconds in lags.items() if seconds]
        return f"no, {', '.join(late)}" if late else "yes"

    def _keeps_attributes(self) -> str:
        attributes = b"*.bin filter=lfs diff=lfs merge=lfs -text\npart[0-9]* filter=lfs diff=lfs merge=lfs -text\n"
        self._commit({".gitattributes": attributes, "a/part12": self._upload(os.urandom(1000))})
        return _yes_if(self._git.entries("main", [".gitattributes"])[".gitattributes"].bytes == len(attributes))

    def _lists_at_a_tag(self) -> str:
        self._client.request("POST", f"{self._api}/tag/main", json={"tag": "probe", "message": "Annotated"})
        try:
            [tag] = self._client.json("GET", f"{self._api}/refs")["tags"]
            return _yes_if(bool(self._git.tree(tag["targetCommit"])))
        finally:
            self._client.request("DELETE", f"{self._api}/tag/probe")

    def _delete_object(self) -> None:
        self._git.delete_objects([self._sha256], lambda: None)

    def _squash(self) -> None:
        self._git.squash("main", "Probe", lambda: None)

    def _takes_them_again(self) -> str:
        self._commit({"again.bin": self._upload(self._data)})
        return self._reads_back("again.bin", self._data)

    def _survives_a_squash(self) -> str:
        parent, squash = self._git.history("main")[0].id, in_background(self._squash)
        try:
            self._git.commit("main", parent, "Probe", {"race.txt": b"race"}, ())
        except Error:
            return "it was refused this time, which loses nothing"
        finally:
            with contextlib.suppress(Error):
                squash.result()
        return "it did this time" if "race.txt" in self._git.tree("main") else "no, it was lost"


class _BucketProbes(_Probes):
    def questions(self) -> list[Question]:
        return [
            *super().questions(),
            ("Can a bucket hold an empty file?", self._holds_an_empty_file),
            ("Do listings show a file at once?", self._lists_at_once),
            ("Does a listing's prefix work with a slash at its end?", self._lists_with_a_slash),
        ]

    def _add(self, path: str, data: bytes) -> None:
        operation = {"type": "addFile", "path": path, "xetHash": self._upload(data).xet_hash}
        route, headers = f"/api/buckets/{self._store.dest.id}/batch", {"Content-Type": "application/x-ndjson"}
        self._client.request("POST", route, content=f"{json.dumps(operation)}\n".encode(), headers=headers)

    def _holds_an_empty_file(self) -> str:
        self._add("probe-empty", b"")
        return self._reads_back("probe-empty", b"")

    def _lists_at_once(self) -> str:
        self._add("probe/file", b"probe")
        seconds = _lag(lambda: "probe/file" in self._backend.list("probe"))
        return f"no, they lagged by {seconds:.0f} s or more" if seconds else "yes"

    def _lists_with_a_slash(self) -> str:
        rows = self._client.pages(f"/api/buckets/{self._store.dest.id}/tree/probe%2F?recursive=true")
        return _yes_if([row["path"] for row in rows if row["type"] == "file"] == ["probe/file"])


def _yes_if(is_so: bool) -> str:
    return "yes" if is_so else "no"


def _timed(call: Callable[[], None]) -> str:
    began_at = time.monotonic()
    call()
    return f"yes, {time.monotonic() - began_at:.1f} s"


def _lag(is_there: Callable[[], bool]) -> int:
    """The seconds that were waited for it."""
    for seconds in range(_LONGEST_LAG):
        if is_there():
            return seconds
        time.sleep(1)
    return _LONGEST_LAG
