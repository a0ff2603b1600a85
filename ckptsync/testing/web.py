"""Requests and replies, as the routes see them."""

import json
import re
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from email.message import Message
from itertools import islice
from pathlib import Path
from typing import Any, TypeVar
from urllib.parse import urlencode

T = TypeVar("T")


@dataclass(frozen=True)
class Extent:
    """Bytes [first, stop) of a file, which the kernel can send without Python touching them."""

    path: Path
    first: int
    stop: int


Body = Iterable[bytes | Extent]


@dataclass
class Reply:
    body: Body
    length: int
    status: int = 200
    headers: Mapping[str, object] = field(default_factory=dict)


def as_json(value: object, status: int = 200, headers: Mapping[str, object] | None = None) -> Reply:
    data = json.dumps(value).encode()
    return Reply([data], len(data), status, {"Content-Type": "application/json", **(headers or {})})


def iso(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


class Refusal(Exception):
    def __init__(self, status: int, message: str, code: str = "", headers: Mapping[str, object] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.headers = {"X-Error-Message": re.sub("[^ -~]", "?", message), **(headers or {})}
        if code:
            self.headers["X-Error-Code"] = code

    def reply(self) -> Reply:
        return as_json({"error": str(self)}, self.status, self.headers)


@dataclass
class WebRequest:
    method: str
    path: str
    query: dict[str, str]
    headers: Message
    origin: str  # URLs in a reply start with this, so that a client stays on its own port's link
    arrived: float
    open_port: Callable[[float | None], str]
    body: bytes = b""
    upload: Path | None = None  # holds the body instead, on routes that take large ones
    fail_some: bool = False

    def json(self) -> Any:
        return json.loads(self.body or b"{}")

    def lines(self) -> list[Any]:
        return [json.loads(line) for line in self.body.splitlines()]

    def flag(self, name: str, default: bool = False) -> bool:
        return self.query.get(name, str(default)).lower() in ("1", "true")

    def span(self, size: int) -> tuple[int, int]:
        """The half-open byte range asked for, or the whole."""
        match = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", ""))
        if not match:
            return 0, size
        if int(match[1]) >= size:
            raise Refusal(416, "range starts past the end")
        return int(match[1]), min(size, int(match[2]) + 1) if match[2] else size

    def ranged(self, size: int, read: Callable[[int, int], Body], headers: Mapping[str, object]) -> Reply:
        first, stop = self.span(size)
        if "Range" not in self.headers:
            return Reply(read(first, stop), size, 200, headers)
        content_range = f"bytes {first}-{stop - 1}/{size}"
        return Reply(read(first, stop), stop - first, 206, {**headers, "Content-Range": content_range})

    def page(self, items: Iterable[T], row: Callable[[T], object], size: int) -> Reply:
        """The cursor is a plain offset, so a listing that changes between pages skips or repeats entries."""
        start = int(self.query.get("cursor", 0))
        found, headers = list(islice(items, start, start + size + 1)), {}
        if len(found) > size:
            query = urlencode(self.query | {"cursor": str(start + size)})
            headers["Link"] = f'<{self.origin}{self.path}?{query}>; rel="next"'
        return as_json([row(item) for item in found[:size]], 200, headers)


def flip_bit(data: bytes, at: int) -> bytes:
    return data[:at] + bytes([data[at] ^ 1]) + data[at + 1 :]
