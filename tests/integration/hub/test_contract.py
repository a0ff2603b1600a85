"""Our requests are written by hand. Each must be the one that the Hub's own client makes for the same operation."""

import contextlib
import json
import threading
from urllib.parse import parse_qs

import httpx2
import huggingface_hub
import pytest
from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ckptsync import config
from ckptsync.run import Run
from ckptsync.store.hub.git import Git
from ckptsync.store.transfers import Control

REPO, BUCKET = "me/run", "me/store"
# The Hub's defaults, which one client spells out and the other does not.
DEFAULTS = {"expand": ["false"], "recursive": ["false"], "description": "", "type": "model"}
OPTIONAL = ("mtime", "mode")


def as_data(request):
    kind = request.headers.get("Content-Type", "")
    if "json" in kind:
        body = [without_defaults(json.loads(line)) for line in request.read().splitlines()]
    else:
        body = without_defaults(parse_qs(request.read().decode()))
    path, _, query = request.url.raw_path.decode().partition("?")
    return request.method, path, without_defaults(parse_qs(query.lower())), kind, body, request.headers["Authorization"]


def without_defaults(value):
    if not isinstance(value, dict):
        return value
    return {
        key: without_defaults(item) for key, item in value.items() if item != DEFAULTS.get(key) and key not in OPTIONAL
    }


@contextlib.contextmanager
def recording():
    """Both clients end in the same transport."""
    sent, send = [], httpx2.HTTPTransport.handle_request
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(httpx2.HTTPTransport, "handle_request", lambda s, r: (sent.append(as_data(r)), send(s, r))[1])
        yield sent


def test_each_operation_makes_the_same_request(hub, tmp_path):
    api = HfApi()
    repo, bucket = (Run(config.settings(dest=d)).backend for d in (REPO, f"hf://buckets/{BUCKET}/a b"))
    git, payloads = Git(repo.client, REPO), {}

    def same(ours, theirs):
        """Ours goes second, from the same state of the Hub."""
        before = hub.snapshot()
        with recording() as expected:
            theirs()
        hub.restore(before)
        with recording() as made:
            ours()
        assert made and [request for request in made if request not in expected] == [], expected

    def commit(*operations):
        return api.create_commit(REPO, operations, commit_message="Title", parent_commit=head)

    same(lambda: git.create(public=False), lambda: api.create_repo(REPO, private=True))
    (large := tmp_path / "large").write_bytes(b"\0large")
    repo.transfers.upload({"large": large}, payloads.__setitem__, Control(threading.Event()))
    api.upload_file(path_or_fileobj=b"old", path_in_repo="old/a.txt", repo_id=REPO)
    api.upload_file(path_or_fileobj=b"old", path_in_repo="b.txt", repo_id=REPO)
    head = git.history("main")[0].id
    same(
        lambda: list(git.blobs_among({"a b/é.txt": (4, b"text")})),
        lambda: api.preupload_lfs_files(REPO, [CommitOperationAdd("a b/é.txt", b"text")], gitignore_content=""),
    )
    same(
        lambda: git.commit(
            "main", head, "Title", {"a b/é.txt": b"text", "a b/w.bin": payloads["large"]}, ["b.txt", "old/"]
        ),
        lambda: commit(
            CommitOperationDelete("b.txt"),
            CommitOperationDelete("old/"),
            CommitOperationAdd("a b/é.txt", b"text"),
            CommitOperationAdd("a b/w.bin", large),
        ),
    )
    same(lambda: git.history("main"), lambda: api.list_repo_commits(REPO, revision="main"))
    same(lambda: git.entries("main", ["a b/é.txt", "x"]), lambda: api.get_paths_info(REPO, ["a b/é.txt", "x"]))
    same(lambda: git.tree("main", "a b"), lambda: list(api.list_repo_tree(REPO, "a b", recursive=True)))
    same(lambda: git.top("main"), lambda: list(api.list_repo_tree(REPO)))
    same(git.heads, lambda: api.list_repo_refs(REPO, include_pull_requests=True))
    same(git.objects, lambda: list(api.list_lfs_files(REPO)))
    same(git.is_public, lambda: api.model_info(REPO, expand=["private"]))
    same(repo.whoami, api.whoami)
    same(lambda: git.create_branch("a/b", head), lambda: api.create_branch(REPO, branch="a/b", revision=head))
    same(
        lambda: git.squash("a/b", "Title", int),
        lambda: api.super_squash_history(REPO, branch="a/b", commit_message="Title"),
    )
    same(lambda: git.delete_branch("a/b"), lambda: api.delete_branch(REPO, branch="a/b"))
    objects = list(api.list_lfs_files(REPO))
    same(
        lambda: git.delete_objects([payloads["large"].sha256], int),
        lambda: api.permanently_delete_lfs_files(REPO, objects, rewrite_history=False),
    )
    assert hub.url + repo.url("a b/é#.txt") == huggingface_hub.hf_hub_url(REPO, "a b/é#.txt")
    same(repo.check_writable, lambda: api.auth_check(REPO, write=True))
    same(repo.destroy, lambda: api.delete_repo(REPO))

    bucket.exists = False
    same(lambda: bucket.create(public=False), lambda: api.create_bucket(BUCKET, private=True))
    same(
        lambda: bucket.write({"é": payloads["large"]}),
        lambda: api.batch_bucket_files(BUCKET, add=[(large, "a b/é")]),
    )
    same(bucket.is_public, lambda: api.bucket_info(BUCKET))
    same(lambda: bucket.list(""), lambda: list(api.list_bucket_tree(BUCKET, "a b", recursive=True)))
    same(lambda: bucket.stat(["é"]), lambda: list(api.get_bucket_paths_info(BUCKET, ["a b/é"])))
    with recording() as sent:
        api.get_bucket_file_metadata(BUCKET, "a b/é")
    assert sent[0][1] == bucket.url("é")
    same(lambda: bucket.delete(["é"]), lambda: api.batch_bucket_files(BUCKET, delete=["a b/é"]))
    same(bucket.destroy, lambda: api.delete_bucket(BUCKET))
