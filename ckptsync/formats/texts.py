"""The parts of a file in which a trainer may have put text: all but its tensors, however large those are."""

import codecs
import contextlib
import re
import zlib
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from ckptsync.formats import contents, dcp, hdf5, pickles, safetensors, torch_file, tree, zips
from ckptsync.formats.file import File, Tensor, Torn, Unsupported

_BLOCK, _OVERLAP = 1 << 20, 2_000
_SMALL_TENSOR = 16_000
"""Bytes. One as small as this may be a config in disguise."""
_EITHER_END = 8_000_000
"""How much is read at each end of a binary file in another format. GGUF, ONNX and tar keep their text there."""
_GZIP = b"\x1f\x8b"
_WIDE_TEXT = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, b"\x93NUMPY")
"""How files begin whose letters take two or four bytes each."""
_HOLDS_TENSORS = re.compile(r".*(/data/[^/]+|\.(npy|h5|safetensors))")

Wanted = Callable[[bytes], bool]


def texts(file: File, is_wanted: Wanted) -> Iterator[bytes]:
    """Yields the file's own bytes in blocks that overlap, and then some of its pickles' strings with their names.

    Unpickling is slow, so only a pickle whose bytes `is_wanted` gets that.
    """
    try:
        yield from _of_a_known_format(file, is_wanted)
    except (Torn, Unsupported):
        head = file.head(4096)
        if head.startswith(_GZIP):
            yield _inflated(file, 0, file.size, zlib.MAX_WBITS + 16)
        is_mixed = head.startswith((hdf5.MAGIC, *contents.PICKLE_STARTS))
        if head.startswith(_WIDE_TEXT) and file.size <= 2 * _EITHER_END:
            yield from (block.replace(b"\0", b"") for block in _blocks(file, 0, file.size))
        elif is_mixed or contents.is_text(head) or file.size <= 2 * _EITHER_END:
            yield from _blocks(file, 0, file.size)
        else:
            yield from _blocks(file, 0, _EITHER_END)
            yield from _blocks(file, file.size - _EITHER_END, file.size)


def _of_a_known_format(file: File, is_wanted: Wanted) -> Iterator[bytes]:
    match contents.format_of(file):
        case "safetensors":
            yield from _around(file, safetensors.tensors(file))
        case "zip":
            yield from _of_a_zip(file, zips.complete(file), is_wanted)
        case "legacy":
            saved = torch_file.from_legacy(file)
            yield from _around(file, saved.tensors())
            yield _with_names(saved.scalars())
        case "pickle":
            yield from _of_a_pickle(file, 0, file.size, is_wanted)
        case "metadata":
            yield from _blocks(file, 0, file.size)
            yield _with_names(_dcp_objects(file, is_wanted))
        case "shard" if dcp.is_compressed(file):
            # The objects come before the tensors.
            yield dcp.decompressed_start(file, _EITHER_END)
        case "shard":
            for archive in dcp.archives(file):
                yield from _of_a_zip(file, archive, is_wanted)
        case _:
            raise Unsupported


def _of_a_zip(file: File, archive: zips.Zip, is_wanted: Wanted) -> Iterator[bytes]:
    for name, (start, length, is_compressed, _) in archive.members.items():
        if length > _SMALL_TENSOR and _HOLDS_TENSORS.fullmatch(name):
            continue
        if is_compressed:
            yield _narrowed(_inflated(file, start, length, -zlib.MAX_WBITS))
        elif name.endswith(".pkl"):
            yield from _of_a_pickle(file, start, start + length, is_wanted)
        else:
            yield from map(_narrowed, _blocks(file, start, start + length))


def _inflated(file: File, start: int, length: int, window: int) -> bytes:
    """The start of what is compressed there."""
    with contextlib.suppress(zlib.error):
        return zlib.decompressobj(window).decompress(
            file.read(start, min(length, _EITHER_END), "its text"), _EITHER_END
        )
    return b""


def _narrowed(data: bytes) -> bytes:
    return data.replace(b"\0", b"") if data.startswith(_WIDE_TEXT) else data


def _of_a_pickle(file: File, start: int, end: int, is_wanted: Wanted) -> Iterator[bytes]:
    is_worth_reading = False
    for block in _blocks(file, start, end):
        is_worth_reading = is_worth_reading or is_wanted(block)
        yield block
    with contextlib.suppress(Torn, Unsupported):
        if is_worth_reading:
            yield _with_names(tree.leaves(pickles.load(file, start, end).value))


def _dcp_objects(metadata: File, is_wanted: Wanted) -> Iterator[tuple[str, Any]]:
    """DCP keeps a setting's name in its metadata, and the value in a shard."""
    for item in dcp.items(metadata):
        if not item.dtype and is_wanted(item.name.encode(errors="replace")):
            with contextlib.suppress(Torn, Unsupported, OSError), dcp.opened(metadata.path.parent, item) as saved:
                yield from ((f"{item.name}.{name}".rstrip("."), value) for name, value in saved.scalars())


def _with_names(leaves: Iterable[tuple[str, Any]]) -> bytes:
    """Writes strings as `name: "value"`, and those of a list side by side, as on a command line."""
    lines = []
    for name, value in leaves:
        if isinstance(value, str) and len(value) < 1_000:
            # OmegaConf keeps a setting's value under `_val`.
            name = name.removesuffix("._val")
            lines.append(f" {value}" if name.rpartition(".")[2].isdigit() else f'\n{name}: "{value}"\n')
    return "".join(lines).encode(errors="replace")


def _around(file: File, tensors: Iterable[Tensor]) -> Iterator[bytes]:
    position = 0
    for tensor in sorted((t for t in tensors if t.length > _SMALL_TENSOR), key=lambda t: t.start):
        yield from _blocks(file, position, tensor.start)
        position = max(position, tensor.start + tensor.length)
    yield from _blocks(file, position, file.size)


def _blocks(file: File, start: int, end: int) -> Iterator[bytes]:
    for position in range(start, end, _BLOCK):
        yield file.read(position, min(_BLOCK + _OVERLAP, end - position), "its text")
