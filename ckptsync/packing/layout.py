"""Where a file's tensors lie, and by what keys they can be found again in a later save."""

import contextlib
import math
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from pathlib import Path, PurePosixPath
from typing import NamedTuple

from ckptsync.formats import contents, dcp
from ckptsync.formats.file import ITEM_SIZES, File, Tensor, Torn, Unsupported
from ckptsync.formats.roles import is_moment
from ckptsync.model.manifest import PACK

WORTH_A_BASE = 0.9
"""Differences must come to less than this share of the file packed alone, since they keep their base stored."""
_FEWEST_FLOAT_BYTES = 16_000
"""A file with fewer, such as a random generator's state, gains nothing worth having."""

Placed = tuple[Tensor, tuple[int, ...]]
"""A tensor, and where it lies in a larger one of which it is a piece."""


class Span(NamedTuple):
    """One tensor's values in a file, or one rank's rows of them."""

    key: str
    """Equal in two files if their values correspond: the name, the type and the shape of a row."""
    width: int
    start: int
    length: int
    before: int = 0
    """The bytes of the same tensor that come before these, in other ranks' files."""


class Layout(NamedTuple):
    """A file that can be packed."""

    name: str
    path: Path
    size: int
    spans: Sequence[Span]

    @property
    def can_be_a_base(self) -> bool:
        """Adam's moments are all new after a few steps, so differences from them gain nothing."""
        return sum(span.length for span in self.spans if not is_moment(span.key)) > (1 - WORTH_A_BASE) * self.size


def layouts(folder: Path, names: Iterable[str], beside: Collection[str]) -> dict[str, Layout]:
    """For those of the files that hold float tensors. `beside` has all the files, among them any DCP metadata."""
    items, found = _dcp_items(folder, beside), {}
    for name in names:
        with contextlib.suppress(Torn, Unsupported, OSError), File(folder / name) as file:
            is_shard = name.endswith(dcp.SHARD_SUFFIX)
            tensors = list(_of_a_shard(file, name, items) if is_shard else ((t, ()) for t in contents.tensors(file)))
            floats = sum(tensor.length for tensor, _ in tensors if "float" in tensor.dtype or "complex" in tensor.dtype)
            if floats >= _FEWEST_FLOAT_BYTES and name + PACK not in beside:
                found[name] = Layout(name, file.path, file.size, _spans(tensors, file.size))
    return found


def _spans(tensors: Iterable[Placed], size: int) -> list[Span]:
    """In the file's order. Tied weights and views share their bytes, which count once."""
    spans, end = [], 0
    for tensor, corner in sorted(tensors, key=lambda placed: (placed[0].start, -placed[0].length)):
        item_size = ITEM_SIZES.get(tensor.dtype, 1)
        width = item_size // 2 if "complex" in tensor.dtype else item_size
        skipped = -(-max(0, end - tensor.start) // width) * width
        length = (min(tensor.length, size - tensor.start) - skipped) // width * width
        if length > 0:
            key = f"{tensor.name} {tensor.dtype} {tensor.shape[1:]} {tensor.strides} {[*filter(None, corner[1:])]}"
            rows_before = corner[0] * math.prod(tensor.shape[1:]) * item_size if corner else 0
            spans.append(Span(key, width, tensor.start + skipped, length, rows_before + skipped))
            end = tensor.start + skipped + length
    return spans


def _dcp_items(folder: Path, names: Iterable[str]) -> dict[tuple[str, int], dcp.Item]:
    """By their shard's path and their offset in it."""
    items: dict[tuple[str, int], dcp.Item] = {}
    for path in (path for path in map(PurePosixPath, names) if dcp.METADATA.fullmatch(path.name)):
        with contextlib.suppress(Torn, Unsupported, OSError), File(folder / path) as metadata:
            items |= {(str(path.parent / item.shard), item.offset): item for item in dcp.items(metadata)}
    return items


def _of_a_shard(file: File, name: str, items: Mapping[tuple[str, int], dcp.Item]) -> Iterator[Placed]:
    """The metadata may be on another node. A tensor is then known by its place in the shard."""
    for number, (offset, tensors) in enumerate(reversed(list(dcp.shard_tensors(file)))):
        item = items.get((name, offset))
        for tensor in tensors:
            known_as = item.name if item else f"{name} {number}"
            yield tensor._replace(name=f"{known_as} {tensor.name}"), item.corner if item else ()
    yield from ((tensor._replace(name=f"{name} {tensor.name}"), ()) for tensor in dcp.named_tensors(file))
