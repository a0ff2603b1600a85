"""Writing to a repo, and its history."""

import base64
import re
import time
from fnmatch import fnmatch
from itertools import accumulate
from typing import Any

from ckptsync.testing.git import PushedObject, RepoCommit, Tree, TreeEntry, git_blob, no_revision
from ckptsync.testing.routes.repos import USER
from ckptsync.testing.routes.table import ID, REV, route
from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, iso

LARGEST_GIT_BLOB = 10_000_000


@route("POST", "/api/validate-yaml")
def validate_yaml(_: Hub, __: WebRequest) -> object:
    return {"errors": [], "warnings": []}


@route("POST", f"/api/models/{ID}/preupload/{REV}", writes=True)
def preupload(hub: Hub, request: WebRequest, name: str, revision: str) -> object:
    """Says which files are large, and which a `.gitignore` makes the client drop from its commit."""
    tree, asked = hub.repo(name).at(revision).tree, request.json()
    lines = map(str.strip, asked.get("gitIgnore", _text(tree, ".gitignore")).splitlines())
    ignored = [line.strip("/") for line in lines if line and not line.startswith("#")]
    attributes = _text(tree, ".gitattributes")

    def row(path: str, size: int, sample: str) -> object:
        binary = b"\0" in base64.b64decode(sample)
        large = binary or size > LARGEST_GIT_BLOB or _is_tracked(path, attributes)
        segments = path.split("/")
        names = [*segments, *accumulate(segments, "{}/{}".format)]
        ignore = any(fnmatch(name, rule) for name in names for rule in ignored)
        oid = (tree[path].sha256 or tree[path].oid) if path in tree else None
        return {"path": path, "uploadMode": "lfs" if large else "regular", "shouldIgnore": ignore, "oid": oid}

    return {"files": [row(file["path"], file["size"], file["sample"]) for file in asked["files"]]}


@route("POST", f"/api/models/{ID}/commit/{REV}", writes=True)
def commit(hub: Hub, request: WebRequest, name: str, branch: str) -> object:
    repo, (first_line, *operations) = hub.repo(name), request.lines()
    header = first_line["value"]
    if seconds := hub.settings.commit_time:
        with hub.unlocked():
            time.sleep(seconds)
    if 0 < hub.settings.commit_files < len(operations):
        raise Refusal(504, "Gateway Timeout")
    ref = branch if branch.startswith("refs/pr/") else f"refs/heads/{branch}"
    if not (head := repo.refs.get(ref)):
        raise no_revision(branch)
    if not head.sha.startswith(header.get("parentCommit", "")):
        raise Refusal(412, "A commit has happened since. Please refresh and try again.")

    changes = _changes(hub, head.tree, operations)
    added = {path: entry for path, entry in changes.items() if entry}
    attributes = _text(added if ".gitattributes" in added else head.tree, ".gitattributes")
    if untracked := [path for path, entry in added.items() if entry.sha256 and not _is_tracked(path, attributes)]:
        lines = (f"{path.replace(' ', '[[:space:]]')} filter=lfs diff=lfs merge=lfs -text\n" for path in untracked)
        changes[".gitattributes"] = git_blob((attributes + "".join(lines)).encode())
    if hub.settings.quota:
        billed = repo.billed()
        hub.check_quota(sum({e.sha256: e.size for e in added.values() if e.sha256 and e.sha256 not in billed}.values()))
    for path, entry in added.items():
        if entry.sha256:
            repo.lfs.setdefault(entry.sha256, PushedObject(path, entry, time.time()))
        hub.damaged_git_blobs.discard(entry.oid)

    made = RepoCommit(head, header["summary"], changes, header.get("description", ""))
    reply = {"commitOid": made.sha, "commitUrl": f"{request.origin}/{name}/commit/{made.sha}"}
    if request.flag("create_pr"):
        number = len(repo.named("pr")) + 1
        ref = branch = f"refs/pr/{number}"
        reply["pullRequestUrl"] = f"{request.origin}/{name}/discussions/{number}"
    repo.refs[ref] = made
    hub.counters.commits.append(
        {"at": time.time(), "repo": name, "branch": branch, "title": made.title, "added": list(added)}
    )
    return reply


@route("GET", f"/api/models/{ID}/commits/{REV}")
def commits(hub: Hub, request: WebRequest, name: str, revision: str) -> Reply:
    def row(made: RepoCommit) -> object:
        text = {"title": made.title, "message": made.description}
        return {"id": made.sha, "authors": [{"user": USER}], "date": iso(made.date), **text}

    return request.page(hub.repo(name).at(revision).history(), row, hub.settings.page)


@route("POST", f"/api/models/{ID}/super-squash/{REV}", writes=True)
def super_squash(hub: Hub, request: WebRequest, name: str, branch: str) -> object:
    """Takes no precondition: a commit that lands within `squash_gap` is lost."""
    repo, ref = hub.repo(name), f"refs/heads/{branch}"
    if ref not in repo.refs:
        raise Refusal(400, "Cannot squash a tag") if branch in repo.named("tags") else no_revision(branch)
    tree, counters = repo.refs[ref].tree, hub.counters
    if gap := hub.settings.squash_gap:
        with hub.unlocked():
            time.sleep(gap)
    made = repo.refs[ref] = RepoCommit(None, request.json()["message"], tree)
    counters.squashes += 1
    return {"commitId": made.sha}


def _text(tree: Tree, path: str) -> str:
    return tree[path].data.decode() if path in tree else ""


def _is_tracked(path: str, attributes: str) -> bool:
    globs = (line.split()[0] for line in attributes.splitlines() if "filter=lfs" in line)
    return any(fnmatch(f"/{path}", f"*/{glob.removeprefix('**/')}") for glob in globs)


def _changes(hub: Hub, before: Tree, operations: list[Any]) -> dict[str, TreeEntry | None]:
    tree = dict(before)
    changes: dict[str, TreeEntry | None] = {}
    for operation in operations:
        kind, value = operation["key"], operation["value"]
        path = value["path"]
        if ".." in re.split(r"[/\\]", path):
            raise Refusal(422, "Invalid path")
        if kind == "file":
            tree[path] = changes[path] = _git_blob(hub, path, base64.b64decode(value["content"]))
        elif kind == "lfsFile":
            tree[path] = changes[path] = _large_file(hub, value["oid"])
        else:
            for gone in _deleted(tree, path, whole_folder=kind == "deletedFolder"):
                del tree[gone]
                changes[gone] = None
    return changes


def _git_blob(hub: Hub, path: str, data: bytes) -> TreeEntry:
    if hub.settings.token.encode() in data:
        raise Refusal(
            400, f"Your push was rejected because it contains valid Hugging Face secrets. {path} has a valid token"
        )
    return git_blob(data)


def _large_file(hub: Hub, sha256: str) -> TreeEntry:
    if sha256 not in hub.contents.uploaded:
        raise Refusal(400, "Your push was rejected because an LFS pointer pointed to a file that does not exist")
    return hub.contents.uploaded[sha256]


def _deleted(tree: Tree, path: str, whole_folder: bool) -> list[str]:
    """Deleting a folder as if it were a file succeeds, and deletes nothing."""
    if path in tree and not whole_folder:
        return [path]
    folder = path.rstrip("/") + "/"
    if not (inside := [other for other in tree if other.startswith(folder)]):
        raise Refusal(404, "A file with this name doesn't exist", "EntryNotFound")
    return inside if whole_folder else []
