"""How each float type spells its values."""

from typing import Literal, NamedTuple

Found = Literal["nan", "inf", "mask", "zero", "finite"]

_FADED_EXPONENT = -40
"""About 1e-12, which no weight that still takes part in training is as small as."""


class Float(NamedTuple):
    size: int
    magnitude: int
    """All bits but the sign."""
    infinity: int | None
    nan: int
    """The lowest of the patterns that mean NaN."""
    mantissa: int
    bias: int

    @property
    def nan_is_negative_zero(self) -> bool:
        return self.nan > self.magnitude

    @property
    def faded(self) -> int:
        """The patterns below this are denormals, or as good as zero."""
        return max(1, self.bias + _FADED_EXPONENT) << self.mantissa


def _ieee(bits: int, exponent_bits: int) -> Float:
    mantissa = bits - 1 - exponent_bits
    infinity = ((1 << exponent_bits) - 1) << mantissa
    return Float(bits // 8, (1 << (bits - 1)) - 1, infinity, infinity + 1, mantissa, (1 << (exponent_bits - 1)) - 1)


# A complex number is two floats. The types of four and six bits have neither NaN nor infinity.
FLOATS = {
    "float64": _ieee(64, 11),
    "complex128": _ieee(64, 11),
    "float32": _ieee(32, 8),
    "complex64": _ieee(32, 8),
    "float16": _ieee(16, 5),
    "complex32": _ieee(16, 5),
    "bfloat16": _ieee(16, 8),
    "float8_e5m2": _ieee(8, 5),
    "float8_e4m3fn": Float(1, 0x7F, None, 0x7F, 3, 7),
    "float8_e4m3fnuz": Float(1, 0x7F, None, 0x80, 3, 8),
    "float8_e5m2fnuz": Float(1, 0x7F, None, 0x80, 2, 16),
    "float8_e8m0fnu": Float(1, 0xFF, None, 0xFF, 0, 127),
}
