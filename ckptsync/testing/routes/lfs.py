"""Large files by sha256: git-LFS's basic transfer, and the API that lists and deletes a repo's objects."""

from typing import Any

from ckptsync.testing.git import PushedObject, large_file
from ckptsync.testing.routes.table import HASH, ID, route
from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, iso


@route("POST", rf"/{ID}\.git/info/lfs/objects/batch", writes=True)
def lfs_batch(hub: Hub, request: WebRequest, name: str) -> object:
    """Serves uploads only, since the clients download through `resolve`. The quota is not checked until the commit."""
    hub.repo(name)

    def row(asked: dict[str, Any]) -> object:
        if asked["oid"] in hub.contents.uploaded:
            return asked
        upload = {"href": f"{request.origin}/lfs/{asked['oid']}"}
        verify = {"href": f"{request.origin}/{name}.git/info/lfs/objects/verify"}
        return asked | {"actions": {"upload": upload, "verify": verify}}

    return {"transfer": "basic", "objects": [row(asked) for asked in request.json()["objects"]]}


@route("PUT", f"/lfs/{HASH}", "signed", writes=True)
def put_lfs(hub: Hub, request: WebRequest, sha256: str) -> object:
    assert request.upload
    hub.blobs.keep(sha256, request.upload)
    hub.contents.uploaded[sha256] = large_file(sha256, hub.blobs.size(sha256))
    return {}


@route("POST", rf"/{ID}\.git/info/lfs/objects/verify", writes=True)
def verify_lfs(hub: Hub, request: WebRequest, name: str) -> object:
    hub.repo(name)
    asked = request.json()
    entry = hub.contents.uploaded.get(asked["oid"])
    if not entry or entry.size != asked["size"]:
        raise Refusal(404, "No object of that size was uploaded")
    return {}


@route("GET", f"/api/models/{ID}/lfs-files")
def lfs_files(hub: Hub, request: WebRequest, name: str) -> Reply:
    def row(pushed: PushedObject) -> object:
        ids = {"fileOid": pushed.entry.sha256, "oid": pushed.entry.oid}
        return ids | {"filename": pushed.path, "size": pushed.entry.size, "pushedAt": iso(pushed.at), "ref": "main"}

    return request.page(hub.repo(name).lfs.values(), row, hub.settings.page)


@route("POST", f"/api/models/{ID}/lfs-files/duplicate", writes=True)
def duplicate_lfs_files(hub: Hub, request: WebRequest, name: str) -> object:
    owned = hub.repo(name).lfs
    missing = [file["sha256"] for file in request.json()["files"] if file["sha256"] not in owned]
    return {"failed": [{"sha256": sha256, "error": "not found"} for sha256 in missing]}


@route("POST", f"/api/models/{ID}/lfs-files/batch", writes=True)
def delete_lfs_files(hub: Hub, request: WebRequest, name: str) -> object:
    """Deletes by content, so every path and revision with those bytes stops resolving."""
    repo, asked = hub.repo(name), request.json()["deletions"]
    for sha256 in asked["sha"]:
        repo.lfs.pop(sha256, None)
        if not any(sha256 in other.lfs for other in hub.contents.repos.values()):
            hub.contents.uploaded.pop(sha256, None)
    if asked.get("rewriteHistory", True):
        repo.strip(set(asked["sha"]))
    return {}
