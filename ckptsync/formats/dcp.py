"""PyTorch's distributed checkpoints: shards of torch zips laid end to end, and a pickle that says what lies where.

The writer can be asked to compress each zip, or to put a shard's tensors into one safetensors file after its zips.
"""

import contextlib
import math
import re
from collections import Counter
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Any, NamedTuple

from ckptsync.formats import pickles, safetensors, torch_file, zips
from ckptsync.formats.file import ITEM_SIZES, READ_LIMIT, File, Tensor, Torn, Unsupported, is_count, is_shape
from ckptsync.formats.pickles import StandIn
from ckptsync.util import scratch

METADATA = re.compile(r"(__\d+)?\.metadata")
SHARD_SUFFIX = ".distcp"

_ZSTANDARD = b"\x28\xb5\x2f\xfd"
_ZIP_END, _SAFETENSORS = rb"PK\x05\x06.{18}", re.compile(rb'.{4}\0{4}\{"', re.DOTALL)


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
    elements: int | None = None
    """Of this piece."""
    is_named: bool = False
    """It is among its shard's `named_tensors`. Its offset and length then say nothing about the shard's size."""


def items(metadata: File) -> list[Item]:
    match pickles.load(metadata, 0, metadata.size).value:
        case StandIn(state={"state_dict_metadata": dict(described), "storage_data": dict(places)}):
            return [_item(index, place, described) for index, place in places.items()]
    raise Unsupported


def ranks_needed(first_ranks_metadata: File) -> int:
    """How many ranks it takes to cover the largest tensor with shares like this rank's."""
    shares: Counter[tuple[int, str]] = Counter()
    for item in items(first_ranks_metadata):
        shares[math.prod(item.shape), item.name] += item.elements or 0
    whole, name = max(+shares, default=(1, ""))
    return math.ceil(whole / (shares[whole, name] or 1))


def shard_tensors(shard: File) -> Iterator[tuple[int, list[Tensor]]]:
    """Each zip's offset and tensors, the last first. They are found without the metadata, which may be elsewhere."""
    for archive in archives(shard):
        yield archive.start, _saved(shard, archive).tensors()


def named_tensors(shard: File) -> list[Tensor]:
    """Those that follow the zips as one safetensors file, if the writer was asked for that format."""
    start = _end_of_the_zips(shard)
    return safetensors.tensors(shard, start) if start < shard.size else []


def archives(shard: File) -> Iterator[zips.Zip]:
    end = _end_of_the_zips(shard)
    while end:
        yield (archive := _zip_ending_at(shard, end))
        end = archive.start


def is_compressed(shard: File) -> bool:
    return shard.head(4) == _ZSTANDARD


def decompressed(shard: File) -> Iterator[tuple[int, File]]:
    """Each item's offset in a compressed shard, and the item as a shard of its own until the next is asked for."""
    offset = 0
    while offset < shard.size:
        with _decompressed_at(shard, offset) as (item, end):
            yield offset, item
        offset = end


def decompressed_start(shard: File, length: int) -> bytes:
    import zstandard

    with contextlib.suppress(zstandard.ZstdError), shard.path.open("rb") as stream:
        return zstandard.ZstdDecompressor().stream_reader(stream, read_across_frames=True).read(length)
    return b""


@contextlib.contextmanager
def opened(folder: Path, item: Item) -> Iterator[torch_file.TorchFile]:
    """One item that is a zip, compressed or not."""
    with File(folder / PurePosixPath(item.shard).name) as shard:
        if is_compressed(shard):
            with _decompressed_at(shard, item.offset) as (plain, _):
                yield _saved(plain, zips.complete(plain))
        else:
            yield _saved(shard, _zip_ending_at(shard, item.offset + item.length))


@contextlib.contextmanager
def _decompressed_at(shard: File, offset: int) -> Iterator[tuple[File, int]]:
    """Gives one frame's content, and where the frame ends. A zip is read out of order, so that goes to a file."""
    import zstandard

    frame = zstandard.ZstdDecompressor().decompressobj()
    with scratch.small_folder() as folder:
        try:
            with (folder / "item").open("wb") as copy:
                while not frame.eof:
                    # A block of zeros grows many thousand times, so little is taken at once.
                    block = shard.read(offset, max(1, min(4096, shard.size - offset)), "its last item")
                    copy.write(frame.decompress(block))
                    offset += len(block)
        except zstandard.ZstdError:
            raise Torn("has a compressed item that is damaged") from None
        except OSError as error:
            # The trouble is with the temporary folder, and says nothing against the shard.
            raise Unsupported from error
        with File(folder / "item") as item:
            yield item, offset - len(frame.unused_data)


def _saved(shard: File, archive: zips.Zip) -> torch_file.TorchFile:
    if not (saved := torch_file.from_zip(shard, archive)):
        raise Torn("has an item that torch did not write")
    return saved


def _end_of_the_zips(shard: File) -> int:
    """Raises `Torn` unless the shard ends with a whole zip, or with the start of a safetensors file."""
    if not shard.size or _SAFETENSORS.match(shard.head(16)):
        return 0
    if shard.head(4) != zips.MAGIC:
        raise Unsupported
    try:
        return _zip_ending_at(shard, shard.size).end
    except Torn:
        if after_a_zip := re.search(_ZIP_END + b"(?=%b)" % _SAFETENSORS.pattern, shard.head(READ_LIMIT), re.DOTALL):
            return after_a_zip.end()
        raise


def _zip_ending_at(shard: File, end: int) -> zips.Zip:
    archive = zips.last_before(shard, end)
    if archive.end != end:
        raise Torn("has an incomplete item")
    return archive


def _item(index: Any, place: Any, described: dict[Any, Any]) -> Item:
    match index, place:
        case (
            StandIn(state={"fqn": str(name)}),
            StandIn(state={"relative_path": str(shard), "offset": offset, "length": length}),
        ) if is_count(offset) and is_count(length):
            item = Item(name, shard, offset, length, *_describe(described.get(name)), _corner(index.state))
            is_plain = item.dtype and not place.state.get("transform_descriptors")
            elements = _elements(index.state, described[name]) if item.dtype else None
            # A zip of the elements is longer than they are.
            is_bare = elements is not None and length == elements * ITEM_SIZES.get(item.dtype or "", 1)
            return item._replace(elements=elements, is_named=bool(is_plain) and is_bare)
    raise Unsupported


def _elements(index: dict[str, Any], description: StandIn) -> int | None:
    chunks, number = description.state.get("chunks"), index.get("index")
    match chunks[number] if isinstance(chunks, list) and is_count(number) and number < len(chunks) else None:
        case StandIn(state={"sizes": StandIn(args=(shape,))}) if is_shape(shape):
            return math.prod(shape)
    return None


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
