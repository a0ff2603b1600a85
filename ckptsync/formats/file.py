"""Bounded reads from a file that may be damaged or may shrink, and where a tensor's elements lie in it."""

import math
import os
from pathlib import Path
from typing import NamedTuple, Self, TypeGuard

READ_LIMIT = 64 << 20
"""The most bytes of a header, a pickle or a JSON text that are held in memory."""

_SHRANK = "shrank while it was being read"
_DTYPES_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
    2: "int16 uint16 float16 bfloat16",
    4: "int32 uint32 float32 complex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_SIZES = {dtype: size for size, dtypes in _DTYPES_BY_SIZE.items() for dtype in dtypes.split()}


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


class Tensor(NamedTuple):
    name: str
    dtype: str
    """As torch spells it."""
    shape: tuple[int, ...]
    start: int
    length: int
    """The bytes from its first element to the end of its last."""
    strides: tuple[int, ...] | None = None
    """Given only if the elements do not lie side by side in row-major order."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def has_gaps(self) -> bool:
        """Whether it is a view, and some of its bytes are not its own."""
        if self.strides is None:
            return False
        distinct = math.prod(count for count, stride in zip(self.shape, self.strides, strict=True) if stride)
        return self.length > distinct * ITEM_SIZES.get(self.dtype, 1)


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value < 1 << 63


def is_shape(value: object) -> TypeGuard[tuple[int, ...]]:
    return isinstance(value, tuple) and len(value) <= 64 and all(map(is_count, value))
