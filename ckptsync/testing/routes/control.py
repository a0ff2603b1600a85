"""What a test can do to the Hub. `LoopbackHub` describes each; they take JSON and no token, so curl serves too."""

import re
from dataclasses import asdict, replace

from ckptsync.testing.cas import Cas
from ckptsync.testing.faults import Cut, Fault
from ckptsync.testing.routes.table import route
from ckptsync.testing.state import Counters, Hub
from ckptsync.testing.web import Refusal, WebRequest


@route("GET", "/_control/stats", "control")
def stats(hub: Hub, _: WebRequest) -> object:
    return vars(hub.counters) | {"stored": hub.stored()}


@route("POST", "/_control/set", "control")
def set_settings(hub: Hub, request: WebRequest) -> object:
    for name, value in request.json().items():
        is_text = isinstance(getattr(hub.settings, name, None), str)
        if not (isinstance(value, str) if is_text else isinstance(value, int | float) and value >= 0):
            raise Refusal(400, f"{name} cannot be {value!r}")
    hub.settings = replace(hub.settings, **request.json())
    return asdict(hub.settings)


@route("POST", "/_control/faults", "control")
def set_faults(hub: Hub, request: WebRequest) -> object:
    try:
        hub.faults = [Fault(**fields) for fields in request.json()]
    except re.error as error:
        raise Refusal(400, f"`match` is not a regular expression: {error}") from None
    return [asdict(fault) for fault in hub.faults]


@route("POST", "/_control/reset", "control")
def reset(hub: Hub, _: WebRequest) -> None:
    hub.counters = Counters()


@route("POST", "/_control/clear", "control")
def clear(hub: Hub, _: WebRequest) -> None:
    hub.clear()


@route("POST", "/_control/damage", "control")
def damage(hub: Hub, request: WebRequest) -> None:
    asked = request.json()
    name, path = asked["repo"], asked["path"]
    if name.count("/") == 2:
        file = hub.bucket(name.removeprefix("buckets/")).files.get(path)
        if file and file.size:
            return hub.cas.damage(file.xet)
    elif (entry := hub.repo(name).at(asked.get("revision", "main")).tree.get(path)) and entry.size:
        if entry.xet:
            return hub.cas.damage(entry.xet)
        if entry.sha256:
            return hub.blobs.damage(entry.sha256, entry.size // 2)
        return hub.damaged_git_blobs.add(entry.oid)
    raise Refusal(404, f"{name} has no bytes at {path}")


@route("POST", "/_control/forget-chunks", "control")
def forget_chunks(hub: Hub, _: WebRequest) -> None:
    hub.cas = Cas(hub.blobs)


@route("POST", "/_control/cut", "control")
def cut(hub: Hub, request: WebRequest) -> None:
    asked = request.json()
    hub.cut = Cut(int(asked["at"]), bool(asked.get("after")))


@route("POST", "/_control/mend", "control")
def mend(hub: Hub, _: WebRequest) -> None:
    if hub.cut:
        hub.cut.mended = True


@route("GET", "/_control/was-cut", "control")
def was_cut(hub: Hub, _: WebRequest) -> bool:
    return bool(hub.cut and hub.cut.happened)


@route("POST", "/_control/snapshot", "control")
def snapshot(hub: Hub, _: WebRequest) -> int:
    hub.snapshots.append(hub.contents.copy())
    return len(hub.snapshots) - 1


@route("POST", "/_control/restore", "control")
def restore(hub: Hub, request: WebRequest) -> None:
    try:
        hub.contents = hub.snapshots[request.json().get("snapshot", -1)].copy()
    except IndexError:
        raise Refusal(404, "there is no such snapshot") from None
    hub.epoch += 1


@route("POST", "/_control/port", "control")
def port(_: Hub, request: WebRequest) -> str:
    return request.open_port(request.json().get("rate"))
