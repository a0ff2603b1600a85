"""Moves the bodies of requests and replies, in constant memory, and tells a meter about each block."""

import os
from collections.abc import Callable, Iterator
from http.server import BaseHTTPRequestHandler
from itertools import chain
from typing import Any

from ckptsync.testing.web import Body, Extent, Reply, flip_bit
from ckptsync.util.link import Link

Meter = Callable[[int], None]
CORRUPTED_SPAN = 1 << 18


class Wire(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    own_link: Link
    """The limit of this connection by itself."""

    def log_message(self, format: str, *args: Any) -> None:
        pass

    def receive(self, write: Callable[[memoryview], object], link: Link, meter: Meter) -> None:
        buffer = memoryview(b"")
        for left in self._body_parts():
            while left:
                wanted = min(left, link.block(), self.own_link.block())
                if len(buffer) < wanted:
                    buffer = memoryview(bytearray(wanted))
                if not (count := self.rfile.readinto(buffer[:wanted])):
                    raise ConnectionError
                meter(count)
                link.carry(count)
                self.own_link.carry(count)
                write(buffer[:count])
                left -= count

    def send(self, reply: Reply, link: Link, meter: Meter) -> None:
        def blocks(first: int, stop: int) -> Iterator[tuple[int, int]]:
            while count := min(stop - first, link.block(), self.own_link.block()):
                link.carry(count)
                self.own_link.carry(count)
                meter(count)
                yield first, first + count
                first += count

        self.send_response(reply.status)
        for name, value in {**reply.headers, "Content-Length": reply.length}.items():
            self.send_header(name, str(value))
        self.end_headers()
        for piece in () if self.command == "HEAD" else reply.body:
            if isinstance(piece, Extent):
                with piece.path.open("rb") as file:
                    for first, stop in blocks(piece.first, piece.stop):
                        self.connection.sendfile(file, first, stop - first)
            else:
                for first, stop in blocks(0, len(piece)):
                    self.connection.sendall(memoryview(piece)[first:stop])

    def _body_parts(self) -> Iterator[int]:
        if self.headers.get("Transfer-Encoding") != "chunked":
            yield int(self.headers.get("Content-Length", 0))
            return
        while line := self.rfile.readline():
            yield (length := int(line, 16))
            self.rfile.readline()
            if not length:
                return
        raise ConnectionError


def corrupted(body: Body) -> Body:
    """The same body, with one bit flipped near its start."""
    pieces = iter(body)
    head = next(pieces, b"")
    if isinstance(head, Extent):
        with head.path.open("rb") as file:
            data = os.pread(file.fileno(), min(head.stop - head.first, CORRUPTED_SPAN), head.first)
        pieces = chain([Extent(head.path, head.first + len(data), head.stop)], pieces)
        head = data
    if head:
        yield flip_bit(head, min(len(head), CORRUPTED_SPAN) // 2)
    yield from pieces
