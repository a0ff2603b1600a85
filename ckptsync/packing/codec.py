"""A pack is a header and then records. Each record holds the next block of the file, and can be decoded by itself."""

import struct
import threading
from collections.abc import Sequence
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np
import zstandard
from numpy.typing import NDArray

MAGIC = b"ckptsync pack 1\n"
BLOCK = 1 << 19
"""The most bytes of the file in one record. A block this small stays in the core's cache while it is worked on."""

_HEAD = struct.Struct("<BBIQI")
_PLANE = struct.Struct("<I")
_WIDTHS = (1, 2, 4, 8)
_OVERHEAD = 4096
"""What the frames of one record may add to bytes that cannot be compressed."""

Numbers = NDArray[Any]


class BadPack(Exception):
    """The message is a clause that follows the pack's name."""


class BlockKind(IntEnum):
    """How a record's bytes were turned into numbers that compress well."""

    BYTES = 0
    VALUES = 1
    DIFFERENCES = 2


class Block(NamedTuple):
    """What a record says about its block."""

    kind: int
    width: int
    """The bytes of one value."""
    length: int
    base_at: int = 0
    """For differences, where the earlier values lie in the base."""


class _Zstd(threading.local):
    """Each thread has its own contexts."""

    def __init__(self) -> None:
        # Values seldom repeat, so the search for matches is turned down, and the entropy coder does the work.
        few_matches = zstandard.ZstdCompressionParameters(
            strategy=zstandard.STRATEGY_FAST, window_log=19, min_match=7, hash_log=6
        )
        self.for_planes = zstandard.ZstdCompressor(compression_params=few_matches)
        self.for_bytes = zstandard.ZstdCompressor(level=1)
        self.decompressor = zstandard.ZstdDecompressor()


_zstd = _Zstd()


def encode(block: Block, data: bytes, earlier: bytes = b"") -> bytes:
    """Returns the record. `earlier` has the base's bytes, for differences."""
    if block.kind == BlockKind.BYTES:
        frames = [_zstd.for_bytes.compress(data)]
    else:
        numbers = _differences(data, earlier, block.width) if earlier else _sign_last(data, block.width)
        planes = [(numbers >> 8 * at if at else numbers).astype(np.uint8) for at in range(block.width)]
        if earlier:
            planes[:1] = _nibbles(planes[0])
        frames = [_zstd.for_planes.compress(plane.data) for plane in planes]
    body = [piece for frame in frames for piece in (_PLANE.pack(len(frame)), frame)]
    return b"".join([_HEAD.pack(*block, sum(map(len, body))), *body])


def next_record(data: bytearray, at: int) -> tuple[Block, slice] | None:
    """The record that starts at `at` and the place of its body, or `None` if it is not all there yet."""
    if len(data) < at + _HEAD.size:
        return None
    *fields, size = _HEAD.unpack_from(data, at)
    block, start = Block(*fields), at + _HEAD.size
    widths = {BlockKind.BYTES: (1,), BlockKind.VALUES: _WIDTHS, BlockKind.DIFFERENCES: _WIDTHS}.get(fields[0], ())
    if block.width not in widths or not 0 < block.length <= BLOCK or block.length % block.width:
        raise BadPack("has a record of an unknown kind or size")
    if size > block.length + _OVERHEAD:
        raise BadPack("has a record that is larger than its block")
    return (block, slice(start, start + size)) if start + size <= len(data) else None


def decode(block: Block, body: bytes, earlier: bytes = b"") -> memoryview:
    """Returns the block. Whatever a frame claims, no more is decompressed than the block's length."""
    count = block.length // block.width
    if block.kind == BlockKind.DIFFERENCES:
        low, high, *others = _planes(body, [-(-count // 2)] * 2 + [count] * (block.width - 1))
        planes = [np.concatenate([low & 15 | high * 16, low >> 4 | high & 240])[:count], *others]
    else:
        planes = _planes(body, [count] * block.width)
    numbers = planes.pop().astype(f"<u{block.width}")
    while planes:
        numbers <<= 8
        numbers |= planes.pop()
    if block.kind != BlockKind.BYTES:
        last_bit = numbers & 1
        numbers >>= 1
        if block.kind == BlockKind.VALUES:
            numbers |= np.left_shift(last_bit, 8 * block.width - 1, out=last_bit)
        else:
            numbers ^= np.negative(last_bit, out=last_bit)
            numbers += np.frombuffer(earlier, numbers.dtype)
    return numbers.data.cast("B")


def _planes(body: bytes, sizes: Sequence[int]) -> list[Numbers]:
    planes, at = [], 0
    try:
        for size in sizes:
            start = at + _PLANE.size
            frame = memoryview(body)[start : (at := start + _PLANE.unpack_from(body, at)[0])]
            if zstandard.frame_content_size(frame) != size:
                raise BadPack("has a plane of the wrong size")
            planes.append(np.frombuffer(_zstd.decompressor.decompress(frame), np.uint8))
    except (struct.error, zstandard.ZstdError):
        raise BadPack("has a plane that cannot be decompressed") from None
    if at != len(body):
        raise BadPack("has a record whose planes do not fill it")
    return planes


def _sign_last(data: bytes, width: int) -> Numbers:
    """The sign is noise. With it at the bottom, the top byte is the exponent, which varies little."""
    values = np.frombuffer(data, f"<u{width}")
    rotated: Numbers = values << 1
    rotated |= values >> 8 * width - 1
    return rotated


def _differences(data: bytes, earlier: bytes, width: int) -> Numbers:
    """Neighbouring floats are neighbouring integers. Returns 0, 1, 2, 3 for a move by 0, -1, +1, -2, and so on."""
    moved: Numbers = np.frombuffer(data, f"<i{width}") - np.frombuffer(earlier, f"<i{width}")
    sign = moved >> 8 * width - 1
    moved <<= 1
    moved ^= sign
    return moved.view(f"<u{width}")


def _nibbles(plane: Numbers) -> list[Numbers]:
    """The low and the high four bits, two to a byte. Most moves are small, and zstd spends a bit on any byte."""
    first, second = (np.append(plane, np.uint8(0)) if len(plane) % 2 else plane).reshape(2, -1)
    return [first & 15 | second * 16, first >> 4 | second & 240]
