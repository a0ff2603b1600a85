"""Xet's content-addressed storage. A xorb is a run of compressed chunks, and a shard says which make up a file."""

import contextlib
import os
import struct
from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import lz4.frame

from ckptsync.testing.blobs import Blobs
from ckptsync.testing.web import Refusal, flip_bit

EMPTY_FILE = "0" * 64
CHUNK_HEADER = 8  # version (1 byte), stored size (3), compression (1), plain size (3)
UNCOMPRESSED, LZ4, GROUPED_LZ4 = range(3)
SHARD_ROW = 48
END_OF_FILES = b"\xff" * 32
HAS_VERIFICATION_ROWS, HAS_SHA256_ROW = 1 << 31, 1 << 30


class Chunk(NamedTuple):
    first: int  # where it lies in its xorb, header included
    stop: int
    size: int  # once decoded


class Term(NamedTuple):
    """Chunks [start, end) of a xorb, which decode to `size` bytes."""

    xorb: str
    size: int
    start: int
    end: int


class Cas:
    def __init__(self, blobs: Blobs) -> None:
        self._blobs = blobs
        self._xorbs: dict[str, list[Chunk]] = {}
        self._files: dict[str, list[Term]] = {EMPTY_FILE: []}
        self.sizes = {EMPTY_FILE: 0}

    def put_xorb(self, name: str, upload: Path) -> None:
        chunks, at = [], 0
        with upload.open("rb") as file:
            # A footer may follow the chunks. It never starts with their version, 0.
            while (header := os.pread(file.fileno(), CHUNK_HEADER, at))[:1] == b"\0":
                stop = at + CHUNK_HEADER + int.from_bytes(header[1:4], "little")
                chunks.append(Chunk(at, stop, int.from_bytes(header[5:8], "little")))
                at = stop
        self._blobs.keep(name, upload)
        self._xorbs[name] = chunks

    def put_shard(self, shard: bytes) -> dict[str, str]:
        """Registers the shard's files, and returns the Xet hash for each sha256 that it claims."""
        claims, at = {}, SHARD_ROW
        while shard[at : at + 32] != END_OF_FILES:
            raw_name, flags, count = struct.unpack_from("<32sII", shard, at)
            rows = (struct.unpack_from("<32s4xIII", shard, at + SHARD_ROW * (1 + row)) for row in range(count))
            name, terms = _hex(raw_name), [Term(_hex(xorb), *numbers) for xorb, *numbers in rows]
            if any(term.xorb not in self._xorbs for term in terms):
                raise Refusal(400, "shard names a xorb that was never uploaded")
            self._files[name], self.sizes[name] = terms, sum(term.size for term in terms)
            at += SHARD_ROW * (1 + count * (2 if flags & HAS_VERIFICATION_ROWS else 1))
            if flags & HAS_SHA256_ROW:
                claims[_hex(shard[at : at + 32])] = name
                at += SHARD_ROW
        return claims

    def chunks(self, term: Term) -> list[Chunk]:
        return self._xorbs[term.xorb][term.start : term.end]

    def terms(self, name: str, first: int, stop: int) -> tuple[int, list[Term]]:
        """How far `first` lies into the fewest chunks that cover bytes [first, stop) of a file, and those chunks."""
        at, skip, terms = 0, 0, []
        for term in self._files[name]:
            low, high = at, at + term.size
            at = high
            if low >= stop or high <= first:
                continue
            chunks, start, end = self._xorbs[term.xorb], term.start, term.end
            while low + chunks[start].size <= first:
                low, start = low + chunks[start].size, start + 1
            while high - chunks[end - 1].size >= stop:
                high, end = high - chunks[end - 1].size, end - 1
            skip = max(skip, first - low)
            terms.append(Term(term.xorb, high - low, start, end))
        return skip, terms

    def read(self, name: str, first: int, stop: int) -> Iterator[bytes]:
        skip, terms = self.terms(name, first, stop)
        left = stop - first
        for term in terms:
            with self._blobs.path(term.xorb).open("rb") as file:
                for chunk in self.chunks(term):
                    plain = _decode(os.pread(file.fileno(), chunk.stop - chunk.first, chunk.first))[skip : skip + left]
                    skip, left = 0, left - len(plain)
                    yield plain

    def damage(self, name: str) -> None:
        """Picks a bit that leaves its chunk decodable, so that only a comparison of the bytes can tell."""
        middle = self.sizes[name] // 2
        _, [term] = self.terms(name, middle, middle + 1)
        [chunk] = self.chunks(term)
        if self._blobs.is_damaged(term.xorb, chunk.first, chunk.stop):
            return
        with self._blobs.path(term.xorb).open("rb") as file:
            stored = os.pread(file.fileno(), chunk.stop - chunk.first, chunk.first)
        sound = _decode(stored)
        for at in reversed(range(CHUNK_HEADER, len(stored))):
            with contextlib.suppress(RuntimeError):  # lz4's word for a broken frame
                if (plain := _decode(flip_bit(stored, at))) != sound and len(plain) == len(sound):
                    self._blobs.damage(term.xorb, chunk.first + at)
                    return
        raise Refusal(400, "no bit of this file can be flipped unnoticed")


def _hex(raw: bytes) -> str:
    return "".join(f"{word:016x}" for word in struct.unpack("<4Q", raw))


def _decode(chunk: bytes) -> bytes:
    compression, stored = chunk[4], chunk[CHUNK_HEADER:]
    data: bytes = stored if compression == UNCOMPRESSED else lz4.frame.decompress(stored)
    if compression != GROUPED_LZ4:
        return data
    # Grouping puts every fourth byte together, since the exponents of floats compress and their mantissas do not.
    plain, at = bytearray(len(data)), 0
    for lane in range(4):
        count = (len(data) - lane + 3) // 4
        plain[lane::4] = data[at : at + count]
        at += count
    return bytes(plain)
