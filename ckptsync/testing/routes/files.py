"""Reading a repo: listings and downloads."""

from functools import lru_cache, partial
from urllib.parse import parse_qs, quote

from ckptsync.testing.git import RepoCommit
from ckptsync.testing.routes.table import ID, REV, route
from ckptsync.testing.routes.xet import xet_file
from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, flip_bit


@route("GET", f"/api/models/{ID}/tree/{REV}(?:/(.*))?")
def tree(hub: Hub, request: WebRequest, name: str, revision: str, folder: str) -> Reply:
    commit = hub.repo(name).at(revision)
    paths = _listing(commit, folder.rstrip("/") + "/" if folder else "", request.flag("recursive"))
    if folder and not paths:
        raise Refusal(404, f"{folder} does not exist on {revision}", "EntryNotFound")
    return request.page(paths, partial(_row, hub, commit), hub.settings.page)


@route("POST", f"/api/models/{ID}/paths-info/{REV}")
def paths_info(hub: Hub, request: WebRequest, name: str, revision: str) -> object:
    commit = hub.repo(name).at(revision)
    paths = parse_qs(request.body.decode()).get("paths", [])
    if len(paths) > 1000:
        raise Refusal(413, "too many paths")
    return [_row(hub, commit, path) for path in paths if path in commit.tree or path in _listing(commit, "", True)]


@route("GET HEAD", f"/{ID}/resolve/{REV}/(.+)")
def resolve(hub: Hub, request: WebRequest, name: str, revision: str, path: str) -> Reply:
    repo = hub.repo(name)
    commit = repo.at(revision)
    if not (entry := commit.tree.get(path)):
        raise Refusal(404, "Entry not found", "EntryNotFound")
    headers = {"X-Repo-Commit": commit.sha, "ETag": f'"{entry.sha256 or entry.oid}"'}
    if not entry.sha256:
        data = flip_bit(entry.data, entry.size // 2) if entry.oid in hub.damaged_git_blobs else entry.data
        return request.ranged(entry.size, lambda first, stop: [data[first:stop]], headers)
    if entry.sha256 not in repo.lfs:
        raise Refusal(403, "Access denied")
    if entry.xet:
        token_path = f"/api/models/{name}/xet-read-token/{quote(revision, safe='')}"
        return xet_file(hub, request, entry.xet, token_path, headers)
    return request.ranged(entry.size, partial(hub.blobs.read, entry.sha256), headers | {"X-Linked-Size": entry.size})


# Each page of a listing asks again, and a commit never changes.
@lru_cache(maxsize=32)
def _listing(commit: RepoCommit, prefix: str, recursive: bool) -> dict[str, None]:
    """The files and folders under `prefix` as an ordered set, each folder ahead of what it holds."""
    found: dict[str, None] = {}
    for path in sorted(path for path in commit.tree if path.startswith(prefix)):
        slash = path.find("/", len(prefix))
        while recursive and slash >= 0:
            found[path[:slash]] = None
            slash = path.find("/", slash + 1)
        found[path if slash < 0 else path[:slash]] = None
    return found


def _row(hub: Hub, commit: RepoCommit, path: str) -> object:
    if not (entry := commit.tree.get(path)):
        return {"type": "directory", "path": path, "oid": "0" * 40, "size": 0}
    row: dict[str, object] = {"type": "file", "path": path, "oid": entry.oid, "size": entry.size}
    if entry.sha256:
        row["lfs"] = {"oid": entry.sha256, "size": entry.size, "pointerSize": 134}
    if entry.xet and hub.settings.xet:
        row["xetHash"] = entry.xet
    return row
