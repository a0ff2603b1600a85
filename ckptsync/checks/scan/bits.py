"""Measures a tensor from its bits, in one pass and without converting more than a sample of them.

Without its sign bit, a float sorts as an integer does: zero, the finite values, infinity, then NaN. So the largest
integer in a stretch of elements tells whether it holds NaN or infinity, is all zeros, and how large it is.
"""

import base64
import functools
import zlib
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ckptsync.checks.scan.floats import FLOATS, Float, Found
from ckptsync.formats.file import ITEM_SIZES, Tensor
from ckptsync.model.summary import SAMPLE_UNIT, Values, rounded

Read = Callable[[memoryview, int], None]
"""Fills a buffer from an offset. The offsets of one tensor come in order, so it may read from a stream."""

# Small enough to stay in a core's own cache between the read and the passes over it.
_BUFFER, _SCRATCH = (memoryview(bytearray(256 << 10)) for _ in range(2))
_STRETCH = 128
_STRETCH_STARTS = np.arange(0, len(_BUFFER), _STRETCH)
_SAMPLED, _STORED, _FEWEST_STORED = 2048, 128, 16
"""How many values give the root mean square, and how many of those the summary keeps."""


class Measured(NamedTuple):
    """What was found in one tensor."""

    found: Found = "finite"
    values: Values = Values()


def examine(read: Read, tensor: Tensor, *, measure: bool) -> Measured:
    """Reads a tensor of floats to its end. Without `measure`, it only looks for NaN and infinity."""
    if not (kind := FLOATS.get(tensor.dtype)) or not tensor.length:
        return Measured()
    survey = _Survey(tensor, kind) if measure else None
    peak = masked = 0
    is_mask = len(tensor.shape) > 1
    for done in range(0, tensor.length, len(_BUFFER)):
        data = _BUFFER[: tensor.length - done]
        read(data, tensor.start + done)
        words = np.frombuffer(data, f"<u{kind.size}")
        if survey:
            survey.sample(words, done // kind.size)
        if tensor.has_gaps:
            words = words[_in_view(tensor, done, len(data), kind)]
        if survey:
            survey.add_up(words)
        magnitudes = np.bitwise_and(words, kind.magnitude, out=np.frombuffer(_SCRATCH, words.dtype, len(words)))
        largest = survey.largest(magnitudes) if survey else int(magnitudes.max(initial=0))
        peak = max(peak, kind.nan if kind.nan_is_negative_zero and (words == kind.nan).any() else largest)
        if largest and is_mask:
            hidden = int(np.count_nonzero(words == largest + kind.magnitude + 1)) if largest == kind.infinity else 0
            is_mask, masked = hidden > 0 and hidden == np.count_nonzero(magnitudes), masked + hidden
    if peak >= kind.nan:
        return Measured("nan")
    if peak == kind.infinity:
        # An additive attention mask, whatever its name: zeros, and minus infinity in much of it but not all.
        return Measured("mask" if is_mask and tensor.elements / 4 <= masked < tensor.elements else "inf")
    return Measured("finite" if peak else "zero", survey.values(peak) if survey else Values())


class _Survey:
    """Gathers one tensor's `Values` from its chunks."""

    def __init__(self, tensor: Tensor, kind: Float) -> None:
        self._kind, self._zeros, self._faded = kind, 0, 0
        places = _places(tensor.shape, tensor.strides) * (ITEM_SIZES[tensor.dtype] // kind.size)
        self._order = np.argsort(places, kind="stable")
        self._places = places[self._order]
        self._sampled = np.zeros(len(places), np.uint64)
        self._taken, self._checksum, self._has_negatives = 0, 0, False

    def sample(self, words: NDArray[Any], start: int) -> None:
        first, self._taken = self._taken, int(self._places.searchsorted(start + len(words)))
        self._sampled[self._order[first : self._taken]] = words[self._places[first : self._taken] - start]

    def add_up(self, words: NDArray[Any]) -> None:
        """A sum is many times quicker than a hash, and is enough to show that training has changed something."""
        data = words.view(np.uint8)
        whole = len(data) // 8 * 8
        total = np.add.reduce(data[:whole].view("<u8"))
        self._checksum = zlib.crc32(total.tobytes() + data[whole:].tobytes(), self._checksum)
        # Minus zero is the sign bit alone.
        self._has_negatives = self._has_negatives or int(words.max(initial=0)) > self._kind.magnitude + 1

    def largest(self, magnitudes: NDArray[Any]) -> int:
        """Also counts the elements in stretches that are zero or faded."""
        # Such a stretch begins with such an element, and most chunks have none there.
        if not len(magnitudes) or magnitudes[::_STRETCH].min() >= self._kind.faded:
            return int(magnitudes.max(initial=0))
        starts = _STRETCH_STARTS[: -(-len(magnitudes) // _STRETCH)]
        peaks = np.maximum.reduceat(magnitudes, starts)
        lengths = np.diff(starts, append=len(magnitudes))
        self._zeros += int(lengths[peaks == 0].sum())
        self._faded += int(lengths[(peaks > 0) & (peaks < self._kind.faded)].sum())
        return int(peaks.max())

    def values(self, peak: int) -> Values:
        decoded = _decode(np.append(self._sampled, np.uint64(peak)), self._kind)
        sampled, largest = decoded[:-1], float(decoded[-1])
        return Values(
            # Scaled down first, since the square of a ruined value overflows.
            rms=rounded(largest * float(np.sqrt(np.mean(np.square(sampled / (largest or 1)))))),
            peak=rounded(largest),
            zero_share=round(float(np.mean(sampled == 0)), 3),
            zeros=self._zeros,
            faded=self._faded,
            samples=_stored(sampled[:: -(-len(sampled) // _STORED)]),
            checksum=self._checksum or 1,
            has_negatives=self._has_negatives,
        )


@functools.lru_cache(maxsize=64)
def _places(shape: tuple[int, ...], strides: tuple[int, ...] | None) -> NDArray[np.int64]:
    """Where the sampled elements lie. They are the same ones for a shape, however it is laid out in the file."""
    elements = int(np.prod(shape))
    turns = np.arange(min(elements, _SAMPLED))
    # One from each of as many equal spans, shifted by the golden ratio so that they do not all fall in one column.
    indices = ((turns + turns * 0.6180339887 % 1) * (elements / len(turns))).astype(np.int64)
    return indices if strides is None else np.array(strides) @ np.array(np.unravel_index(indices, shape))


def _decode(words: NDArray[np.uint64], kind: Float) -> NDArray[np.float64]:
    magnitudes = (words & np.uint64(kind.magnitude)).astype(np.int64)
    exponents, fractions = magnitudes >> kind.mantissa, (magnitudes & ((1 << kind.mantissa) - 1)) / 2**kind.mantissa
    values = np.ldexp(fractions + (exponents > 0), np.maximum(exponents, 1) - kind.bias)
    return np.asarray(np.where(words > kind.magnitude, -values, values))


def _stored(sampled: NDArray[np.float64]) -> str:
    """Centred, scaled and clipped, so that neither a common offset nor one outlier decides a correlation."""
    middle = len(sampled) // 2
    deviations = sampled / 2 - np.sort(sampled)[middle] / 2
    typical = 1.5 * float(np.sort(np.abs(deviations))[middle])
    if len(sampled) < _FEWEST_STORED or not typical:
        return ""
    units = np.clip(deviations, -4 * typical, 4 * typical) / typical
    return base64.b64encode(np.rint(units * SAMPLE_UNIT).astype(np.int8).tobytes()).decode()


def _in_view(tensor: Tensor, start: int, length: int, kind: Float) -> NDArray[np.bool_]:
    """Which words belong to a view with gaps. torch saves its whole storage, and the gaps may hold anything."""
    assert tensor.strides is not None
    rest = np.arange(start, start + length, kind.size) // ITEM_SIZES[tensor.dtype]
    for stride, count in sorted(zip(tensor.strides, tensor.shape, strict=True), reverse=True):
        if stride:
            rest -= np.minimum(rest // stride, count - 1) * stride
    return np.asarray(rest == 0)
