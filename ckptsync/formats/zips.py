"""A zip's directory. `zipfile` will not do: it misreads zips that are laid end to end, as those of a DCP shard are."""

import struct
from typing import NamedTuple

from ckptsync.formats.file import File, Torn

MAGIC = b"PK\x03\x04"

_END = struct.Struct("<4s8xIIH")
_END_64 = struct.Struct("<4s36xQQ4s16x")
_ENTRY = struct.Struct("<4s6xH4xIIIHHH8xI")
_HEADER = struct.Struct("<4s22xHH")
_LONGEST_COMMENT = 0xFFFF
_SEE_EXTRA = 0xFFFFFFFF
_DAMAGED = "has a damaged zip directory"


class Member(NamedTuple):
    start: int
    length: int
    compressed: bool
    crc: int


class Zip(NamedTuple):
    start: int
    end: int
    members: dict[str, Member]


def last_before(file: File, limit: int) -> Zip:
    end, directory_end, length, offset = _find_directory(file, limit)
    directory_start = directory_end - length
    start = directory_start - offset
    if start < 0:
        raise Torn(_DAMAGED)
    directory = file.read(directory_start, length, "its zip directory")
    members, position = {}, 0
    try:
        while position < length:
            magic, method, crc, stored, size, name, extra, comment, header = _ENTRY.unpack_from(directory, position)
            position += _ENTRY.size + name
            _, stored, header = _widen([size, stored, header], directory[position : position + extra])
            member = Member(_skip_header(file, start + header), stored, method != 0, crc)
            if magic != b"PK\x01\x02" or member.start + member.length > directory_start:
                raise Torn(_DAMAGED)
            members[directory[position - name : position].decode(errors="replace")] = member
            position += extra + comment
    except struct.error:
        raise Torn(_DAMAGED) from None
    return Zip(start, end, members)


def complete(file: File) -> Zip:
    found = last_before(file, file.size)
    if found.start:
        # The file was cut just after a zip that it stores.
        raise Torn("ends before its zip directory")
    return found


def _find_directory(file: File, limit: int) -> tuple[int, int, int, int]:
    """Where the zip and its directory end in the file, then the directory's length and its offset in the zip."""
    for reach in (_END.size, _END.size + _LONGEST_COMMENT):
        start = max(0, limit - reach)
        tail = file.read(start, limit - start, "its zip directory")
        if 0 <= (found := tail.rfind(b"PK\x05\x06")) <= len(tail) - _END.size:
            break
    else:
        raise Torn("ends before its zip directory")
    _, length, offset, comment = _END.unpack_from(tail, found)
    position = start + found
    end = position + _END.size + comment
    file.must_reach(end, "its zip directory")
    if position >= _END_64.size:
        record = file.read(position - _END_64.size, _END_64.size, "its zip directory")
        magic, wide_length, wide_offset, locator = _END_64.unpack(record)
        if (magic, locator) == (b"PK\x06\x06", b"PK\x06\x07"):
            return end, position - _END_64.size, wide_length, wide_offset
    return end, position, length, offset


def _widen(numbers: list[int], extra: bytes) -> list[int]:
    """Zip64 keeps the numbers that need more than 32 bits in an extra field."""
    position = 0
    while _SEE_EXTRA in numbers and position < len(extra):
        kind, length = struct.unpack_from("<HH", extra, position)
        if kind == 1:
            wide = iter(struct.unpack_from(f"<{numbers.count(_SEE_EXTRA)}Q", extra, position + 4))
            return [next(wide) if number == _SEE_EXTRA else number for number in numbers]
        position += 4 + length
    return numbers


def _skip_header(file: File, position: int) -> int:
    magic, name, extra = _HEADER.unpack(file.read(position, _HEADER.size, "one of its members"))
    if magic != MAGIC:
        raise Torn("has a zip member that is damaged or not yet written")
    return int(position + _HEADER.size + name + extra)
