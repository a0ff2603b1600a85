"""Finds NaN, infinity and zeros from a tensor's bits, without converting them.

Without its sign bit, a float sorts as an integer does: zero, the finite values, infinity, then NaN. So the largest
integer in a tensor tells all three.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from ckptsync.checks.scan.floats import FLOATS, Float, Found
from ckptsync.formats.file import File
from ckptsync.formats.tensor import ITEM_SIZES, Tensor

# Small enough to stay in a core's own cache between the read and the passes over it.
_BUFFER = memoryview(bytearray(256 << 10))


def examine(file: File, tensor: Tensor) -> Found:
    if not (kind := FLOATS.get(tensor.dtype)):
        return "finite"
    peak = 0
    for words in _chunks(file, tensor, kind):
        if kind.nan_is_negative_zero and (words == kind.nan).any():
            return "nan"
        peak = max(peak, int(np.bitwise_and(words, kind.magnitude, out=words).max(initial=0)))
        if peak >= kind.nan:
            return "nan"
    if peak == kind.infinity:
        return "mask" if _is_mask(file, tensor, kind) else "inf"
    return "finite" if peak else "zero"


def _is_mask(file: File, tensor: Tensor, kind: Float) -> bool:
    """An additive attention mask, whatever its name: zeros, and minus infinity in much of it but not all."""
    assert kind.infinity is not None
    minus_infinity = kind.infinity + kind.magnitude + 1
    hidden = total = 0
    for words in _chunks(file, tensor, kind):
        count = np.count_nonzero(words == minus_infinity)
        if count != np.count_nonzero(words & kind.magnitude):
            return False
        hidden, total = hidden + int(count), total + len(words)
    return len(tensor.shape) > 1 and total / 4 <= hidden < total


def _chunks(file: File, tensor: Tensor, kind: Float) -> Iterator[NDArray[Any]]:
    for done in range(0, tensor.length, len(_BUFFER)):
        data = _BUFFER[: tensor.length - done]
        file.read_into(data, tensor.start + done)
        words = np.frombuffer(data, f"<u{kind.size}")
        yield words if tensor.strides is None else words[_in_view(tensor, done, len(data), kind)]


def _in_view(tensor: Tensor, start: int, length: int, kind: Float) -> NDArray[np.bool_]:
    """Which words belong to a view with gaps. torch saves its whole storage, and the gaps may hold anything."""
    assert tensor.strides is not None
    rest = np.arange(start, start + length, kind.size) // ITEM_SIZES[tensor.dtype]
    for stride, count in sorted(zip(tensor.strides, tensor.shape, strict=True), reverse=True):
        if stride:
            rest -= np.minimum(rest // stride, count - 1) * stride
    return np.asarray(rest == 0)
