"""Reads the scalars in TensorBoard's event files.

A file is a sequence of records: an 8-byte length, its checksum, a protobuf `Event`, and that one's checksum. The few
fields that are needed are read here, since protobuf's own package would clash with the version that a trainer pins.
"""

import contextlib
import re
import struct
from collections.abc import Iterator

import google_crc32c

from ckptsync.source.metrics.rows import LogRow

_HEADER, _FOOTER = 12, 4
_MAY_BE_A_LENGTH = re.compile(rb"(?s)(?=(?!\0{4})....\0{4})")
_SAYS_SO = re.compile("val|test", re.I)
_STEP, _SUMMARY = 2, 5
_TAG, _SIMPLE_VALUE, _TENSOR = 1, 2, 8
_DTYPE, _CONTENT, _FLOATS, _DOUBLES = 1, 4, 5, 6
_FORMAT_OF_DTYPE = {1: "<f", 2: "<d"}


def is_event_file(name: str) -> bool:
    return ".tfevents." in name


def records(data: bytes) -> Iterator[tuple[int, int]]:
    """Where each begins and ends. The last may end beyond the data, and damage between them is skipped."""
    at = 0
    while at + _HEADER <= len(data):
        if _has_its_checksum(data, at, at + 8):
            yield at, (at := at + _HEADER + int.from_bytes(data[at : at + 8], "little") + _FOOTER)
        else:
            at = match.start() if (match := _MAY_BE_A_LENGTH.search(data, at + 1)) else len(data)


def step_of(data: bytes, start: int) -> int:
    """A quick look, with no checksum. Every writer puts the step right after the time, and leaves out one of 0."""
    at = start + _HEADER + 9
    with contextlib.suppress(ValueError, IndexError):
        return _varint(data, at + 1)[0] if data[at] == _STEP << 3 else 0
    return 0


def rows(data: bytes, *, is_evaluation: bool) -> Iterator[LogRow]:
    """`is_evaluation` says that the file's folder, and not its tags, tells it from the training's."""
    for start, end in records(data):
        if end > len(data) or not _has_its_checksum(data, start + _HEADER, end - _FOOTER):
            continue
        with contextlib.suppress(ValueError, IndexError, TypeError, struct.error):
            event = dict(_fields(data[start + _HEADER : end - _FOOTER]))
            if not isinstance(step := event.get(_STEP, 0), int) or step >= 1 << 62:
                continue
            for tag, value in _scalars(event.get(_SUMMARY, b"")):
                values = {"val_" * (is_evaluation and not _SAYS_SO.search(tag)) + tag.removeprefix("epoch_"): value}
                # Keras counts these by epoch.
                yield LogRow(None, step, values) if tag.startswith("epoch_") else LogRow(step, None, values)


def _scalars(summary: bytes | int) -> Iterator[tuple[str, float]]:
    for _, message in _fields(summary):
        value = dict(_fields(message))
        tensor = dict(_fields(value.get(_TENSOR, b"")))
        raw = value.get(_SIMPLE_VALUE) or tensor.get(_CONTENT) or tensor.get(_FLOATS) or tensor.get(_DOUBLES)
        form = _FORMAT_OF_DTYPE.get(tensor.get(_DTYPE, 1), "")  # type: ignore[arg-type]
        if isinstance(raw, bytes) and len(raw) == struct.calcsize(form) and isinstance(tag := value.get(_TAG), bytes):
            yield tag.decode(errors="replace"), struct.unpack(form, raw)[0]


def _fields(message: bytes | int) -> Iterator[tuple[int, bytes | int]]:
    """Each field's number, with its integer or its bytes."""
    if isinstance(message, int):
        raise ValueError("a number is no message")
    at = 0
    while at < len(message):
        key, at = _varint(message, at)
        if (kind := key & 7) == 0:
            number, at = _varint(message, at)
            yield key >> 3, number
        else:
            length, at = _varint(message, at) if kind == 2 else (8 if kind == 1 else 4, at)
            yield key >> 3, message[at : (at := at + length)]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    """Its value, and where it ends."""
    value = 0
    for shift in range(0, 70, 7):
        value, at = value | (data[at] & 127) << shift, at + 1
        if data[at - 1] < 128:
            return value, at
    raise ValueError("a number is too long")


def _has_its_checksum(data: bytes, start: int, end: int) -> bool:
    crc = int(google_crc32c.value(data[start:end]))
    return data[end : end + 4] == struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF)
