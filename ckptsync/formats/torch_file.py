"""What `torch.save` writes: a pickle and the storages that it names, in a zip or, before torch 1.6, end to end."""

import math
import struct
from collections.abc import Iterator
from typing import Any, NamedTuple

from ckptsync.formats import pickles, tree
from ckptsync.formats.file import ITEM_SIZES, File, Tensor, Torn, Unsupported, is_count, is_shape
from ckptsync.formats.pickles import StandIn
from ckptsync.formats.zips import Zip

LEGACY_MAGIC = (0x1950A86A20F9469CFC6C).to_bytes(10, "little")

# Any other storage is counted in bytes.
_STORAGE_DTYPES = {
    "BFloat16Storage": "bfloat16",
    "BoolStorage": "bool",
    "CharStorage": "int8",
    "ComplexDoubleStorage": "complex128",
    "ComplexFloatStorage": "complex64",
    "DoubleStorage": "float64",
    "FloatStorage": "float32",
    "HalfStorage": "float16",
    "IntStorage": "int32",
    "LongStorage": "int64",
    "QInt32Storage": "int32",
    "ShortStorage": "int16",
}
_TORCH_SCALARS = {"bool": "?", "float16": "e", "float32": "f", "float64": "d", "int32": "i", "int64": "q"}
_NUMPY_SCALARS = {"b1": "?", "f2": "e", "f4": "f", "f8": "d", "i4": "i", "i8": "q"}


class _Storage(NamedTuple):
    key: str
    dtype: str
    length: int


class TorchFile:
    """Exists only if every storage that the pickle names is there."""

    def __init__(self, file: File, root: Any, extents: dict[str, tuple[int, int]]) -> None:
        self._file, self._root, self._extents = file, root, extents

    def tensors(self) -> list[Tensor]:
        return [self._tensor(name, leaf) for name, leaf in tree.leaves(self._root) if _is_tensor(leaf)]

    def scalars(self) -> Iterator[tuple[str, Any]]:
        """All leaves, with numbers in place of NumPy's scalars and of tensors that have no dimensions."""
        for name, leaf in tree.leaves(self._root):
            if _is_tensor(leaf):
                yield name, self._number(self._tensor(name, leaf))
            else:
                yield name, _numpy_number(leaf) if isinstance(leaf, StandIn) else leaf

    def _tensor(self, name: str, call: StandIn) -> Tensor:
        match call.args:
            case (reference, offset, shape, strides, *rest) if (
                (storage := _storage(reference))
                and storage.key in self._extents
                and is_count(offset)
                and is_shape(shape)
                and is_shape(strides)
                and len(shape) == len(strides)
            ):
                dtype = storage.dtype
            case _:
                raise Unsupported
        match rest:
            case [_, _, StandIn(name=given), *_] if call.name.endswith("_v3"):
                dtype = given.removeprefix("torch.")
        start, available = self._extents[storage.key]
        # FSDP and ZeRO free a storage and keep the tensor, which then holds nothing.
        if 0 in shape or not available:
            return Tensor(name, dtype, shape, start, 0)
        size, axes = ITEM_SIZES.get(dtype, 1), list(zip(shape, strides, strict=True))
        span = 1 + sum((count - 1) * stride for count, stride in axes)
        is_row_major = all(
            count == 1 or stride == math.prod(shape[at + 1 :]) for at, (count, stride) in enumerate(axes)
        )
        if (offset + span) * size > available and not call.name.endswith("_qtensor"):
            raise Torn(f"has too short a storage for tensor {name}")
        return Tensor(name, dtype, shape, start + offset * size, span * size, None if is_row_major else strides)

    def _number(self, tensor: Tensor) -> Any:
        if tensor.shape or not tensor.length:
            return None
        data = self._file.read(tensor.start, tensor.length, "a storage")
        if tensor.dtype == "bfloat16":
            return _unpack("f", b"\0\0" + data)
        return _unpack(_TORCH_SCALARS.get(tensor.dtype), data)


def from_zip(file: File, archive: Zip) -> TorchFile | None:
    """None for a zip that torch did not write."""
    folder = next(iter(archive.members), "").partition("/")[0] + "/"
    members = {name.removeprefix(folder): member for name, member in archive.members.items()}
    if "data.pkl" not in members:
        # This is what is left when the object could not be pickled.
        if folder + "version" in archive.members and members.keys() <= {
            "version",
            "byteorder",
            ".data/serialization_id",
        }:
            raise Torn("lacks its pickle")
        return None
    if any(member.compressed for name, member in members.items() if name.startswith("data")):
        raise Unsupported
    if (order := members.get("byteorder")) and file.read(order.start, order.length, "its byte order") == b"big":
        raise Unsupported
    start, length, *_ = members["data.pkl"]
    pickle = pickles.load(file, start, start + length)
    extents = {}
    for storage in filter(None, map(_storage, pickle.references)):
        member = members.get(f"data/{storage.key}")
        if member is None or member.length < storage.length:
            raise Torn(f"lacks storage {storage.key}, which its pickle names")
        extents[storage.key] = member.start, member.length
    return TorchFile(file, pickle.value, extents)


def from_legacy(file: File) -> TorchFile:
    position = 0
    for _ in ("magic", "version", "system"):
        position = pickles.load(file, position, min(position + 4096, file.size)).end
    pickle = pickles.load(file, position, file.size)
    keys, _, position = pickles.load(file, pickle.end, file.size)
    storages = list(filter(None, map(_storage, pickle.references)))
    lengths, sizes = {s.key: s.length for s in storages}, {s.key: ITEM_SIZES[s.dtype] for s in storages}
    if not isinstance(keys, list) or keys != sorted(lengths):
        raise Torn("has a damaged list of storages")
    extents = {}
    for key in keys:
        # Each storage follows a count of its elements.
        count = int.from_bytes(file.read(position, 8, "its last storage"), "little")
        if lengths[key] not in (count, count * sizes[key]):
            raise Torn("has a storage of another size than its pickle says, as when two processes write one file")
        extents[key] = position + 8, lengths[key]
        position += 8 + lengths[key]
    file.must_reach(position, "its last storage")
    return TorchFile(file, pickle.value, extents)


def _storage(reference: Any) -> _Storage | None:
    match reference:
        case StandIn(args=(("storage", StandIn(name=kind), str(key), _, count, *_),)) if is_count(count):
            dtype = _STORAGE_DTYPES.get(kind.rpartition(".")[2], "uint8")
            return _Storage(key, dtype, count * ITEM_SIZES[dtype])
    return None


def _is_tensor(leaf: Any) -> bool:
    return isinstance(leaf, StandIn) and leaf.name.startswith(tree.TENSOR_MAKERS) and bool(leaf.args)


def _numpy_number(call: StandIn) -> Any:
    match call.args:
        # Protocol 2, which torch uses, has no opcode for bytes and spells them as a call of `encode`.
        case (StandIn(args=(str(dtype), *_)), StandIn(args=(str(text), "latin1"))):
            return _unpack(_NUMPY_SCALARS.get(dtype), text.encode("latin1", "replace"))
        case (StandIn(args=(str(dtype), *_)), bytes(data)):
            return _unpack(_NUMPY_SCALARS.get(dtype), data)
    return None


def _unpack(code: str | None, data: bytes) -> Any:
    return struct.unpack(f"<{code}", data)[0] if code and len(data) == struct.calcsize(f"<{code}") else None
