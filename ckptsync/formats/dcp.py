"""PyTorch's distributed checkpoints: shards of torch zips laid end to end, and a pickle that says what lies where."""

import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptsync.formats import pickles, torch_file, zips
from ckptsync.formats.file import File, Tensor, Torn, Unsupported, is_count, is_shape
from ckptsync.formats.pickles import StandIn

METADATA = re.compile(r"(__\d+)?\.metadata")
SHARD_SUFFIX = ".distcp"


class Item(NamedTuple):
    """One rank's piece of a tensor, or one pickled object."""

    name: str
    shard: str
    offset: int
    length: int
    dtype: str | None
    """None for an object."""
    shape: tuple[int, ...]
    """Of the whole tensor."""
    corner: tuple[int, ...] = ()
    """Where this piece begins in it."""


def items(metadata: File) -> list[Item]:
    match pickles.load(metadata, 0, metadata.size).value:
        case StandIn(state={"state_dict_metadata": dict(described), "storage_data": dict(places)}):
            return [_item(index, place, described) for index, place in places.items()]
    raise Unsupported


def shard_tensors(shard: File) -> Iterator[tuple[int, list[Tensor]]]:
    """Each item's offset and tensors, found without the metadata, which may be on another node."""
    if shard.size and not is_plain(shard):
        raise Unsupported
    end = shard.size
    while end:
        archive = item_ending_at(shard, end)
        if not (saved := torch_file.from_zip(shard, archive)):
            raise Torn("has an item that torch did not write")
        yield archive.start, saved.tensors()
        end = archive.start


def item_ending_at(shard: File, end: int) -> zips.Zip:
    archive = zips.last_before(shard, end)
    if archive.end != end:
        raise Torn("has an incomplete item")
    return archive


def is_plain(shard: File) -> bool:
    """An extension of the writer may have compressed the items."""
    return shard.head(4) == zips.MAGIC


def _item(index: Any, place: Any, described: dict[Any, Any]) -> Item:
    match index, place:
        case (
            StandIn(state={"fqn": str(name)}),
            StandIn(state={"relative_path": str(shard), "offset": offset, "length": length}),
        ) if is_count(offset) and is_count(length):
            return Item(name, shard, offset, length, *_describe(described.get(name)), _corner(index.state))
    raise Unsupported


def _corner(index: dict[str, Any]) -> tuple[int, ...]:
    match index.get("offset"):
        case StandIn(args=(corner,)) if is_shape(corner):
            return corner
    return ()


def _describe(entry: Any) -> tuple[str | None, tuple[int, ...]]:
    match entry:
        case StandIn(state={"properties": StandIn(state=properties), "size": StandIn(args=(shape,))}) if is_shape(
            shape
        ):
            match properties:
                case (StandIn(name=dtype), *_) | {"dtype": StandIn(name=dtype)}:
                    return dtype.removeprefix("torch."), shape
    return None, ()
