"""Finds the function that serves a request, and decides whether the client may call it."""

import re
from collections.abc import Callable
from typing import Literal, NamedTuple, TypeVar
from urllib.parse import unquote

from ckptsync.testing.state import Hub
from ckptsync.testing.web import Refusal, Reply, WebRequest, as_json

ID, REV, HASH = "([^/]+/[^/]+)", "([^/]+)", "([0-9a-f]{64})"

# "hub" is the user's token and "xet" one from a token route. A "signed" URL is its own proof, as on S3.
Credential = Literal["hub", "xet", "signed", "control"]
Handler = TypeVar("Handler", bound=Callable[..., object])


class Route(NamedTuple):
    methods: list[str]
    pattern: re.Pattern[str]
    handler: Callable[..., object]
    credential: Credential
    writes: bool


_routes: list[Route] = []


def route(
    methods: str, pattern: str, credential: Credential = "hub", writes: bool = False
) -> Callable[[Handler], Handler]:
    """The handler is given the Hub, the request and the pattern's groups. It returns a `Reply`, or else JSON."""

    def register(handler: Handler) -> Handler:
        _routes.append(Route(methods.split(), re.compile(pattern), handler, credential, writes))
        return handler

    return register


def dispatch(hub: Hub, request: WebRequest) -> Reply:
    try:
        found, arguments = _find(hub, request)
        _authorize(hub, request, found)
        if found.credential != "control":
            hub.counters.count(found.handler.__name__)
        result = found.handler(hub, request, *arguments)
    except Refusal as refusal:
        return refusal.reply()
    return result if isinstance(result, Reply) else as_json(result)


def check_writable(hub: Hub) -> None:
    if hub.settings.read_only:
        raise Refusal(403, "Forbidden: you must use a write token to upload to a repository.")


def _find(hub: Hub, request: WebRequest) -> tuple[Route, list[str]]:
    for candidate in _routes:
        served = request.method in candidate.methods and (hub.settings.xet or candidate.credential != "xet")
        if served and (match := candidate.pattern.fullmatch(request.path)):
            return candidate, [unquote(group or "") for group in match.groups()]
    hub.counters.count(f"unknown {request.method} {re.sub(HASH, '', request.path)}")
    raise Refusal(404, "no such route")


def _authorize(hub: Hub, request: WebRequest, wanted: Route) -> None:
    token = request.headers.get("Authorization", "").removeprefix("Bearer ")
    if wanted.credential == "hub" and token != hub.settings.token:
        raise Refusal(401, "Invalid credentials in Authorization header")
    if wanted.credential == "xet":
        grant = re.fullmatch(r"xet_(?P<scope>read|write)_(?P<expires>\d+)", token)
        if not grant or int(grant["expires"]) <= request.arrived:
            raise Refusal(401, "The Xet access token is unknown or has expired")
        if wanted.writes and grant["scope"] != "write":
            raise Refusal(403, "This Xet access token is for reading only")
    if wanted.writes:
        check_writable(hub)
