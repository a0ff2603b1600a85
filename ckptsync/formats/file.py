"""Bounded reads from a file that may be damaged, or may shrink while it is open."""

import os
from pathlib import Path
from typing import Self

READ_LIMIT = 64 << 20
"""The most bytes of a header, a pickle or a JSON text that are held in memory."""

_SHRANK = "shrank while it was being read"


class Torn(Exception):
    """The file is incomplete. The message is a clause that follows the file's name."""


class Unsupported(Exception):
    """The file is in another format or past a limit, which says nothing against it."""


class File:
    """Nothing is mapped into memory: a trainer that truncates the file would end the reader with SIGBUS."""

    def __init__(self, path: Path) -> None:
        self.path = path
        # Without O_NONBLOCK, opening a named pipe would wait for a writer.
        self.descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK)
        self.size = os.fstat(self.descriptor).st_size

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, self.size), "its first bytes")

    def read(self, start: int, length: int, what: str) -> bytes:
        self.must_reach(start + length, what)
        if length > READ_LIMIT:
            raise Unsupported
        data = b""
        while len(data) < length:
            if not (more := os.pread(self.descriptor, length - len(data), start + len(data))):
                raise Torn(_SHRANK)
            data += more
        return data

    def read_into(self, buffer: memoryview, start: int) -> None:
        done = 0
        while done < len(buffer):
            if not (count := os.preadv(self.descriptor, [buffer[done:]], start + done)):
                raise Torn(_SHRANK)
            done += count

    def must_reach(self, end: int, what: str) -> None:
        if end > self.size:
            raise Torn(f"ends {in_bytes(end - self.size)} before the end of {what}")

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        os.close(self.descriptor)


def in_bytes(count: int) -> str:
    return "1 byte" if count == 1 else f"{count:,} bytes"
