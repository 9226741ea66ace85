"""Integer formats: which codes a quantized value may take."""

import dataclasses
import functools
from typing import ClassVar

import numpy as np
from numpy.typing import ArrayLike


@dataclasses.dataclass(frozen=True)
class Int:
    """Consecutive integers that fit in `bits` bits.

    Args:
        bits: The width: 1 to 16 for weights and activations, up to 32 for sums.
        signed: Whether the codes are two's complement.
        narrow: Drop one code: the lowest if signed, the highest if not.

    Example:
        >>> qjax.Int(4).min, qjax.Int(4, narrow=True).min, qjax.Int(4, signed=False).max
        (-8, -7, 15)
    """

    bits: int
    signed: bool = True
    narrow: bool = False
    step: ClassVar[int] = 1

    def __post_init__(self) -> None:
        widest = 32 if self.signed else 31
        if not isinstance(self.bits, int) or not 1 <= self.bits <= widest:
            raise ValueError(f"bits must be an int from 1 to {widest}, got {self.bits!r}")
        if self.bits == 1 and self.signed:
            raise ValueError(
                "bits=1 with signed=True would hold -1 and 0; use qjax.BIPOLAR for -1 and +1, "
                "or Int(1, signed=False) for 0 and 1"
            )
        if self.bits == 1 and self.narrow:
            raise ValueError("narrow=True with bits=1 would leave a single code")

    def __str__(self) -> str:
        return f"{'' if self.signed else 'u'}int{self.bits}{' narrow' if self.narrow else ''}"

    @property
    def min(self) -> int:
        """The lowest code."""
        return self.narrow - (1 << self.bits - 1) if self.signed else 0

    @property
    def max(self) -> int:
        """The highest code."""
        return (1 << self.bits - 1) - 1 if self.signed else (1 << self.bits) - 1 - self.narrow

    @property
    def levels(self) -> int:
        """The number of codes."""
        return self.max - self.min + 1

    @property
    def dtype(self) -> np.dtype:
        """The array type that stores the codes."""
        if self.bits > 16:
            return np.dtype(np.int32)
        return np.dtype(f"{'i' if self.signed else 'u'}{1 if self.bits <= 8 else 2}")


@dataclasses.dataclass(frozen=True)
class Bipolar:
    """The codes -1 and +1. Its attributes are those of `Int`.

    Example:
        >>> qjax.BIPOLAR.min, qjax.BIPOLAR.max, qjax.BIPOLAR.bits
        (-1, 1, 1)
    """

    bits: ClassVar[int] = 1
    signed: ClassVar[bool] = True
    narrow: ClassVar[bool] = False
    min: ClassVar[int] = -1
    max: ClassVar[int] = 1
    step: ClassVar[int] = 2
    levels: ClassVar[int] = 2
    dtype: ClassVar[np.dtype] = np.dtype(np.int8)

    def __repr__(self) -> str:
        return "BIPOLAR"

    def __str__(self) -> str:
        return "bipolar"


Format = Int | Bipolar

BIPOLAR = Bipolar()
TERNARY = Int(2, narrow=True)
INT8 = Int(8)
INT32 = Int(32)


def reach_of(format: Format, zero_point: ArrayLike = 0) -> int:
    """The maximum of `|code - zero_point|` over the format, for a concrete zero point."""
    return max(format.max - int(np.min(zero_point)), int(np.max(zero_point)) - format.min)


@functools.cache
def format_of(dtype: np.dtype) -> Int:
    """The format that spans an integer array type."""
    info = np.iinfo(np.dtype(dtype).name)
    return Int(info.bits, signed=info.min < 0)
