"""Storage Buckets: paths that name Xet files, with no history and no preconditions."""

import time

from ckptsync.testing.routes.table import ID, route
from ckptsync.testing.routes.xet import xet_file
from ckptsync.testing.state import Bucket, BucketFile, Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, as_json, iso


@route("POST", f"/api/buckets/{ID}", writes=True)
def create_bucket(hub: Hub, request: WebRequest, name: str) -> Reply:
    status = 409 if name in hub.contents.buckets else 200
    hub.contents.buckets.setdefault(name, Bucket(time.time(), {}))
    return as_json({"url": f"{request.origin}/buckets/{name}"}, status)


@route("DELETE", f"/api/buckets/{ID}", writes=True)
def delete_bucket(hub: Hub, _: WebRequest, name: str) -> object:
    hub.bucket(name)
    del hub.contents.buckets[name]
    return {}


@route("GET", f"/api/buckets/{ID}")
def bucket_info(hub: Hub, _: WebRequest, name: str) -> object:
    created_at, files = hub.bucket(name)
    size = sum(file.size for file in files.values())
    return {"id": name, "private": True, "createdAt": iso(created_at), "size": size, "totalFiles": len(files)}


@route("GET", "/api/buckets/([^/]+)")
def list_buckets(hub: Hub, request: WebRequest, owner: str) -> Reply:
    names = [name for name in hub.contents.buckets if name.startswith(f"{owner}/")]
    return request.page(names, lambda name: bucket_info(hub, request, name), hub.settings.page)


@route("POST", f"/api/buckets/{ID}/batch", writes=True)
def bucket_batch(hub: Hub, request: WebRequest, name: str) -> Reply:
    """Not atomic, and a batch that partly failed is still a 200."""
    files, now = hub.bucket(name).files, time.time()
    accepted, failed = [], []
    for index, operation in enumerate(request.lines()):
        if "xetHash" in operation and operation["xetHash"] not in hub.cas.sizes:
            failed.append({"path": operation["path"], "error": "unknown Xet hash"})
        elif request.fail_some and index % 2 == 0:
            failed.append({"path": operation["path"], "error": "injected fault"})
        else:
            accepted.append(operation)
    additions = [operation for operation in accepted if "xetHash" in operation]
    hub.check_quota(sum(hub.cas.sizes[operation["xetHash"]] for operation in additions))
    for operation in accepted:
        if operation["type"] == "deleteFile":
            files.pop(operation["path"], None)
        else:
            xet, mtime = operation["xetHash"], operation.get("mtime", now * 1000) / 1000
            files[operation["path"]] = BucketFile(xet, hub.cas.sizes[xet], mtime, now)
    added = [operation["path"] for operation in additions]
    hub.counters.commits.append({"at": now, "repo": f"buckets/{name}", "branch": "", "title": "", "added": added})
    return as_json({"success": not failed, "failed": failed}, 422 if failed and not accepted else 200)


@route("GET", f"/api/buckets/{ID}/tree(?:/(.*))?")
def bucket_tree(hub: Hub, request: WebRequest, name: str, prefix: str) -> Reply:
    """A bucket's prefix is a plain string: `step-1` lists `step-10/` too."""
    files = hub.bucket(name).files
    paths = sorted(path for path in files if path.startswith(prefix))
    if not request.flag("recursive", default=True):
        slashes = ((path, path.find("/", len(prefix) + 1)) for path in paths)
        paths = list(dict.fromkeys(path if slash < 0 else path[:slash] for path, slash in slashes))

    def row(path: str) -> object:
        return _row(path, files[path]) if path in files else {"type": "directory", "path": path}

    return request.page(paths, row, hub.settings.page)


@route("POST", f"/api/buckets/{ID}/paths-info")
def bucket_paths(hub: Hub, request: WebRequest, name: str) -> object:
    files = hub.bucket(name).files
    return [_row(path, files[path]) for path in request.json()["paths"] if path in files]


@route("GET HEAD", f"/buckets/{ID}/resolve/(.+)")
def bucket_resolve(hub: Hub, request: WebRequest, name: str, path: str) -> Reply:
    if not (file := hub.bucket(name).files.get(path)):
        raise Refusal(404, "Entry not found", "EntryNotFound")
    return xet_file(hub, request, file.xet, f"/api/buckets/{name}/xet-read-token", {})


def _row(path: str, file: BucketFile) -> object:
    times = {"mtime": iso(file.mtime), "uploadedAt": iso(file.uploaded_at)}
    return {"type": "file", "path": path, "size": file.size, "xetHash": file.xet, **times}
