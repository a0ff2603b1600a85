"""The account, its model repos and their refs."""

import re

from ckptsync.testing.git import Repo, RepoCommit, TreeEntry, git_blob, no_revision
from ckptsync.testing.routes.table import ID, REV, check_writable, route
from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, as_json

USER = "me"
LARGE_SUFFIXES = ("safetensors", "bin", "pt", "pth", "ckpt", "pkl", "npy", "npz", "h5", "zst", "gz", "zip")
GITATTRIBUTES = "".join(f"*.{suffix} filter=lfs diff=lfs merge=lfs -text\n" for suffix in LARGE_SUFFIXES)


@route("GET", "/api/whoami-v2")
def whoami(hub: Hub, _: WebRequest) -> object:
    token: dict[str, object] = {"displayName": "loop", "role": "read" if hub.settings.read_only else "write"}
    if hub.settings.scopes:
        scopes = (scope.split("=") for scope in hub.settings.scopes.split(","))
        scoped = [{"entity": {"name": name}, "permissions": rights.split("+")} for name, rights in scopes]
        token |= {"role": "fineGrained", "fineGrained": {"scoped": scoped}}
    roles = (org.partition("=") for org in hub.settings.orgs.split(",") if org)
    orgs = [{"name": name, "roleInOrg": role or "write"} for name, _, role in roles]
    auth = {"type": "oauth"} if hub.settings.oauth else {"type": "access_token", "accessToken": token}
    return {"type": "user", "name": USER, "orgs": orgs, "auth": auth}


@route("POST", "/api/repos/create", writes=True)
def create_repo(hub: Hub, request: WebRequest) -> Reply:
    asked, name = request.json(), _repo_named_in(request)
    first = RepoCommit(None, "initial commit", {".gitattributes": git_blob(GITATTRIBUTES.encode())})
    repo = Repo(asked.get("visibility") == "private" or bool(asked.get("private")), {"refs/heads/main": first})
    created = hub.contents.repos.setdefault(name, repo) is repo
    return as_json({"url": f"{request.origin}/{name}"}, 200 if created else 409)


@route("DELETE", "/api/repos/delete", writes=True)
def delete_repo(hub: Hub, request: WebRequest) -> object:
    name = _repo_named_in(request)
    hub.repo(name)
    del hub.contents.repos[name]
    return {}


@route("GET", "/api/models")
def list_repos(hub: Hub, request: WebRequest) -> Reply:
    names = [name for name in hub.contents.repos if name.startswith(f"{request.query.get('author')}/")]
    return request.page(names, lambda name: {"id": name, "private": hub.repo(name).private}, hub.settings.page)


@route("GET", f"/api/models/{ID}/auth-check(/write)?")
def auth_check(hub: Hub, _: WebRequest, name: str, write: str) -> object:
    repo = hub.repo(name)
    if write:
        check_writable(hub)
    return {"private": repo.private}


@route("GET", f"/api/models/{ID}(?:/revision/{REV})?")
def repo_info(hub: Hub, _: WebRequest, name: str, revision: str) -> object:
    def sibling(path: str, entry: TreeEntry) -> object:
        lfs = {"lfs": {"sha256": entry.sha256, "size": entry.size, "pointerSize": 134}} if entry.sha256 else {}
        return {"rfilename": path, "size": entry.size, "blobId": entry.oid, **lfs}

    repo = hub.repo(name)
    commit = repo.at(revision or "main")
    siblings = [sibling(path, entry) for path, entry in commit.tree.items()]
    return {"id": name, "sha": commit.sha, "private": repo.private, "usedStorage": repo.stored(), "siblings": siblings}


@route("GET", f"/api/models/{ID}/refs")
def refs(hub: Hub, request: WebRequest, name: str) -> object:
    def rows(kind: str) -> list[object]:
        heads = hub.repo(name).named(kind)
        ids = {
            ref: head.sha if kind != "tags" or hub.settings.lists_tags_by_id else head.sha[::-1]
            for ref, head in heads.items()
        }
        return [{"name": ref, "ref": f"refs/{kind}/{ref}", "targetCommit": id} for ref, id in ids.items()]

    pull_requests = rows("pr") if request.flag("include_prs") else []
    return {"branches": rows("heads"), "tags": rows("tags"), "converts": [], "pullRequests": pull_requests}


@route("POST DELETE", f"/api/models/{ID}/(branch|tag)/{REV}", writes=True)
def change_ref(hub: Hub, request: WebRequest, name: str, kind: str, given: str) -> object:
    repo, asked = hub.repo(name), request.json()
    prefix = "refs/heads/" if kind == "branch" else "refs/tags/"
    if request.method == "DELETE":
        if (kind, given) == ("branch", "main"):
            raise Refusal(400, "Cannot delete the default branch")
        if not repo.refs.pop(prefix + given, None):
            raise no_revision(given)
        return {}
    ref, start = (given, asked.get("startingPoint", "main")) if kind == "branch" else (asked["tag"], given)
    if re.search(r"[\s~^:?*\[\\]|\.\.", ref):
        raise Refusal(400, "Invalid reference name")
    if prefix + ref in repo.refs:
        raise Refusal(409, "Reference already exists")
    repo.refs[prefix + ref] = repo.at(start)
    return {}


def _repo_named_in(request: WebRequest) -> str:
    asked = request.json()
    return f"{asked.get('organization') or USER}/{asked['name']}"
