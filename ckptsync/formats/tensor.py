"""Where a tensor's elements lie in a file, whatever the format."""

import math
from typing import NamedTuple, TypeGuard

_DTYPES_BY_SIZE = {
    1: "bool int8 uint8 float8_e4m3fn float8_e4m3fnuz float8_e5m2 float8_e5m2fnuz float8_e8m0fnu",
    2: "int16 uint16 float16 bfloat16",
    4: "int32 uint32 float32 complex32",
    8: "int64 uint64 float64 complex64",
    16: "complex128",
}
ITEM_SIZES = {dtype: size for size, dtypes in _DTYPES_BY_SIZE.items() for dtype in dtypes.split()}


class Tensor(NamedTuple):
    name: str
    dtype: str
    """As torch spells it."""
    shape: tuple[int, ...]
    start: int
    length: int
    """The bytes from its first element to the end of its last."""
    strides: tuple[int, ...] | None = None
    """Given only if the elements do not lie side by side in row-major order."""

    @property
    def elements(self) -> int:
        return math.prod(self.shape)

    @property
    def has_gaps(self) -> bool:
        """Whether it is a view, and some of its bytes are not its own."""
        if self.strides is None:
            return False
        distinct = math.prod(count for count, stride in zip(self.shape, self.strides, strict=True) if stride)
        return self.length > distinct * ITEM_SIZES.get(self.dtype, 1)


def is_count(value: object) -> TypeGuard[int]:
    return isinstance(value, int) and 0 <= value < 1 << 63


def is_shape(value: object) -> TypeGuard[tuple[int, ...]]:
    return isinstance(value, tuple) and len(value) <= 64 and all(map(is_count, value))
