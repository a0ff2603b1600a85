"""safetensors: a length, a JSON header, then the tensors with nothing between or after them."""

import json

from ckptsync.formats.file import ITEM_SIZES, File, Tensor, Torn, in_bytes, is_count, is_shape

_FORMAT_LIMIT = 100_000_000
_DTYPES = {
    "BOOL": "bool",
    "BF16": "bfloat16",
    "C64": "complex64",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2": "float8_e5m2",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
}


def tensors(file: File, start: int = 0) -> list[Tensor]:
    """`start` is where the format begins in the file."""
    length = int.from_bytes(file.read(start, 8, "its header"), "little")
    if length > _FORMAT_LIMIT:
        raise Torn("has a damaged header")
    try:
        header = json.loads(file.read(start + 8, length, "its header"))
    except (ValueError, RecursionError):
        header = None
    if not isinstance(header, dict):
        raise Torn("has a damaged header")
    end = start + 8 + length
    found = [_tensor(name, entry, end) for name, entry in header.items() if name != "__metadata__"]
    for tensor in sorted(found, key=lambda tensor: (tensor.start, tensor.length)):
        if tensor.start != end:
            raise Torn(f"has a gap or an overlap before tensor {tensor.name}")
        end += tensor.length
    file.must_reach(end, "its last tensor")
    if end < file.size:
        raise Torn(f"has {in_bytes(file.size - end)} after its last tensor")
    return found


def _tensor(name: str, entry: object, base: int) -> Tensor:
    match entry:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if (
            is_shape(tuple(shape)) and is_count(start) and is_count(end) and start <= end
        ):
            tensor = Tensor(name, _DTYPES.get(dtype, dtype), tuple(shape), base + start, end - start)
            if tensor.dtype not in ITEM_SIZES or tensor.length == tensor.elements * ITEM_SIZES[tensor.dtype]:
                return tensor
    raise Torn(f"has a damaged header entry for tensor {name}")
