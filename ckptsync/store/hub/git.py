"""The calls that a model repo answers. Paths are the repo's own, with no prefix."""

import base64
import contextlib
import json
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from typing import Any, NamedTuple
from urllib.parse import quote

from ckptsync.errors import Unreachable
from ckptsync.model.manifest import Payload
from ckptsync.store.backend import Stored, chunks
from ckptsync.store.failures import Conflict, Missing
from ckptsync.store.hub.backend import as_stored
from ckptsync.store.hub.client import Client, Unanswered

FOLDER = Stored(-1)


class InDoubt(Unreachable):
    """A call that has no precondition got no answer."""


class Commit(NamedTuple):
    """One row of a branch's history."""

    id: str
    title: str


class Git:
    """The API of one model repo."""

    def __init__(self, client: Client, repo: str) -> None:
        self._client, self._repo, self._api = client, repo, f"/api/models/{repo}"

    def create(self, public: bool) -> None:
        owner, name = self._repo.split("/")
        asked = {"organization": owner, "name": name, "visibility": "public" if public else "private"}
        with contextlib.suppress(Conflict):
            self._client.request("POST", "/api/repos/create", json=asked)

    def delete(self) -> None:
        owner, name = self._repo.split("/")
        self._client.request("DELETE", "/api/repos/delete", json={"organization": owner, "name": name})

    def is_public(self) -> bool:
        return not self._client.json("GET", f"{self._api}?expand=private").get("private")

    def url(self, revision: str, path: str) -> str:
        return f"/{self._repo}/resolve/{revision}/{quote(path)}"

    def history(self, branch: str, *, whole: bool = False) -> list[Commit]:
        """The latest commits, newest first: one page, however long the history is, unless it is wanted `whole`."""
        route = f"{self._api}/commits/{quote(branch, safe='')}"
        rows = self._client.pages(route) if whole else self._client.json("GET", route)
        return [Commit(row["id"], row["title"]) for row in rows]

    def entries(self, revision: str, paths: Collection[str]) -> dict[str, Stored]:
        """The files, and the folders as `FOLDER`."""
        route = f"{self._api}/paths-info/{revision}"
        rows = (row for some in chunks(paths, 1000) for row in self._client.json("POST", route, data={"paths": some}))
        return _entries(rows)

    def tree(self, revision: str, folder: str = "") -> dict[str, Stored]:
        inside = f"/{quote(folder, safe='')}" if folder else ""
        rows = self._client.pages(f"{self._api}/tree/{quote(revision, safe='')}{inside}?recursive=true")
        return {row["path"]: as_stored(row) for row in rows if row["type"] == "file"}

    def top(self, revision: str, folder: str = "") -> dict[str, Stored]:
        """What lies directly in a folder or at the root, with folders as `FOLDER`."""
        inside = f"/{quote(folder, safe='')}" if folder else ""
        return _entries(self._client.pages(f"{self._api}/tree/{revision}{inside}?recursive=false"))

    def heads(self) -> dict[str, str]:
        """The commits that any branch, tag or pull request points to, each with the name of one of those."""
        refs = self._client.json("GET", f"{self._api}/refs?include_prs=1")
        return {ref["targetCommit"]: ref["ref"] for kind in refs.values() for ref in kind}

    def objects(self) -> set[str]:
        return {row["fileOid"] for row in self._client.pages(f"{self._api}/lfs-files")}

    def blobs_among(self, files: Mapping[str, tuple[int, bytes]]) -> Iterator[str]:
        """Given each file's size and first bytes, names those that the Hub wants as git blobs."""
        for some in chunks(files.items(), 256):
            rows = [{"path": path, "size": size, "sample": _base64(sample)} for path, (size, sample) in some]
            reply = self._client.json("POST", f"{self._api}/preupload/main", json={"files": rows, "gitIgnore": ""})
            yield from (row["path"] for row in reply["files"] if row["uploadMode"] == "regular")

    def commit(
        self, branch: str, parent: str, title: str, put: Mapping[str, Payload | bytes], remove: Iterable[str]
    ) -> str:
        """Safe to repeat: if a first try landed unseen, the second is a `Conflict`."""
        lines: list[tuple[str, dict[str, Any]]] = [("header", {"summary": title, "parentCommit": parent})]
        lines += [
            ("deletedFolder" if path.endswith("/") else "deletedFile", {"path": path})
            for path in remove
            if path not in put
        ]
        lines += [
            ("file", {"path": path, "content": _base64(content), "encoding": "base64"})
            if isinstance(content, bytes)
            else ("lfsFile", {"path": path, "algo": "sha256", "oid": content.sha256, "size": content.bytes})
            for path, content in put.items()
        ]
        body = "".join(json.dumps({"key": key, "value": value}) + "\n" for key, value in lines).encode()
        route, headers = f"{self._api}/commit/{quote(branch, safe='')}", {"Content-Type": "application/x-ndjson"}
        return str(self._client.json("POST", route, content=body, headers=headers, slow=True)["commitOid"])

    def share_objects(self, files: Mapping[str, Payload], target: str) -> set[str]:
        """Lets another repo commit these large files without an upload. Returns the paths for which that failed."""
        failed = set()
        for some in chunks(files.items(), 100):
            rows = [{"xetHash": file.xet_hash, "sha256": file.sha256, "filename": path} for path, file in some]
            body = {"target": {"type": "model", "name": target}, "files": rows}
            reply = self._client.json("POST", f"{self._api}/lfs-files/duplicate", json=body)
            failed |= {row["sha256"] for row in reply.get("failed") or ()}
        return {path for path, file in files.items() if file.sha256 in failed}

    def create_branch(self, branch: str, start: str) -> None:
        self._client.request("POST", f"{self._api}/branch/{quote(branch, safe='')}", json={"startingPoint": start})

    def delete_branch(self, branch: str) -> None:
        with contextlib.suppress(Missing):
            self._client.request("DELETE", f"{self._api}/branch/{quote(branch, safe='')}")

    def squash(self, branch: str, title: str, guard: Callable[[], None]) -> str | None:
        """Returns the new commit, if the Hub names it."""
        reply = self._guarded(f"super-squash/{quote(branch, safe='')}", {"message": title}, guard)
        with contextlib.suppress(ValueError, KeyError, TypeError):
            return str(reply.json()["commitId"])
        return None

    def delete_objects(self, hashes: Collection[str], guard: Callable[[], None]) -> None:
        for some in chunks(hashes, 1000):
            self._guarded("lfs-files/batch", {"deletions": {"sha": some, "rewriteHistory": False}}, guard)

    def _guarded(self, route: str, body: object, guard: Callable[[], None]) -> Any:
        """For calls with no precondition. One that got no answer may yet act, so it is not repeated."""

        def attempt() -> Any:
            guard()
            try:
                return self._client.request_once("POST", f"{self._api}/{route}", json=body)
            except Unanswered as error:
                raise InDoubt(error.cause, "try again") from error

        return self._client.retrying(attempt)


def _entries(rows: Iterable[Mapping[str, Any]]) -> dict[str, Stored]:
    return {row["path"]: as_stored(row) if row["type"] == "file" else FOLDER for row in rows}


def _base64(data: bytes) -> str:
    return base64.b64encode(data).decode()
