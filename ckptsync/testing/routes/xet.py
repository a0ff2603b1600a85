"""The Xet protocol: tokens from the Hub, then uploads and downloads straight to the storage service."""

import math
import time
from collections.abc import Mapping
from functools import partial

from ckptsync.testing.git import large_file
from ckptsync.testing.routes.table import HASH, ID, check_writable, route
from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, as_json


@route("GET", f"/api/(models|buckets)/{ID}/xet-(read|write)-token(?:/.*)?")
def xet_token(hub: Hub, request: WebRequest, kind: str, name: str, scope: str) -> Reply:
    if not hub.settings.xet:
        raise Refusal(404, "no such route")
    (hub.repo if kind == "models" else hub.bucket)(name)
    if scope == "write":
        check_writable(hub)
    expires = math.ceil(time.time() + hub.settings.xet_token_life)
    # The token carries its own terms, because clients cache it for its whole life, across any `clear`.
    token = f"xet_{scope}_{expires}"
    headers = {"X-Xet-Cas-Url": request.origin, "X-Xet-Access-Token": token, "X-Xet-Token-Expiration": expires}
    return as_json({"casUrl": request.origin, "accessToken": token, "exp": expires}, 200, headers)


@route("POST", f"/v1/xorbs/default/{HASH}", "xet", writes=True)
def put_xorb(hub: Hub, request: WebRequest, name: str) -> object:
    assert request.upload
    hub.cas.put_xorb(name, request.upload)
    return {"was_inserted": True}


@route("POST", "(?:/v1)?/shards", "xet", writes=True)
def put_shard(hub: Hub, request: WebRequest) -> object:
    for sha256, xet in hub.cas.put_shard(request.body).items():
        hub.contents.uploaded[sha256] = large_file(sha256, hub.cas.sizes[xet], xet)
    return {"result": 1}


@route("POST", "/v2/shards", "xet", writes=True)
def put_shard_v2(hub: Hub, request: WebRequest) -> Reply:
    if not hub.settings.shards_v2:
        raise Refusal(404, "no such route")
    try:
        put_shard(hub, request)
    except Refusal:
        return as_json({"type": "error", "message": "validation failed", "retryable": False})
    return as_json({"type": "result"})


@route("GET", f"/v2/reconstructions/{HASH}", "xet")
def reconstruction(hub: Hub, request: WebRequest, name: str) -> object:
    if name not in hub.cas.sizes:
        raise Refusal(404, "no such file")
    if not (hub.settings.reads_uncommitted or name in hub.committed()):
        raise Refusal(403, "this token may not read that file")
    skip, terms = hub.cas.terms(name, *request.span(hub.cas.sizes[name]))
    fetches: dict[str, list[object]] = {}
    for term in dict.fromkeys(terms):
        chunks = hub.cas.chunks(term)
        wanted = {
            "chunks": {"start": term.start, "end": term.end},
            "bytes": {"start": chunks[0].first, "end": chunks[-1].stop - 1},
        }
        fetches.setdefault(term.xorb, []).append({"url": f"{request.origin}/blob/{term.xorb}", "ranges": [wanted]})
    rows = [{"hash": t.xorb, "unpacked_length": t.size, "range": {"start": t.start, "end": t.end}} for t in terms]
    return {"offset_into_first_range": skip, "terms": rows, "xorbs": fetches}


@route("GET", f"/blob/{HASH}", "signed")
def get_xorb(hub: Hub, request: WebRequest, name: str) -> Reply:
    if not hub.blobs.path(name).exists():
        raise Refusal(404, "no such xorb")
    return request.ranged(hub.blobs.size(name), partial(hub.blobs.read, name), {})


def xet_file(hub: Hub, request: WebRequest, xet: str, token_path: str, headers: Mapping[str, object]) -> Reply:
    """The file's bytes for a plain client, with the headers that send a Xet client to the storage service."""
    size = hub.cas.sizes[xet]
    headers = {**headers, "X-Linked-Size": size}
    if hub.settings.xet:
        headers |= {"X-Xet-Hash": xet, "Link": f'<{request.origin}{token_path}>; rel="xet-auth"'}
    return request.ranged(size, partial(hub.cas.read, xet), headers)
