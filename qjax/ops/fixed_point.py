"""The fixed-point functions of gemmlowp, bit for bit. Results have 31 fraction bits."""

import math
from typing import Any

import numpy as np

from qjax import kernels
from qjax.arrays import Array, is_traced, namespace

ONE = 2**31 - 1


def round_away(x: Any) -> np.ndarray:
    """C's `round`, on the host."""
    fraction, whole = np.modf(x)
    return whole + np.trunc(2 * fraction)


def split(ratio: Any) -> tuple[np.ndarray, np.ndarray]:
    """`(multiplier, shift)` with 31 significant bits, so that `ratio ≈ multiplier / 2**shift`."""
    fraction, exponent = np.frexp(np.asarray(ratio, np.float64))
    multiplier = round_away(fraction * 2**31).astype(np.int64)
    carried = np.abs(multiplier) == 2**31
    multiplier, shift = multiplier >> carried, 31 - exponent.astype(np.int64) - carried
    return np.where(shift > 62, 0, multiplier), np.clip(shift, 0, 62)


def times(a: Any, b: Any) -> Any:
    """gemmlowp's rounding doubling high multiply: `a * b / 2**31` on int32, with ties up."""
    if is_traced(a, b):
        return kernels.multiply_q31(a, b, np.int32(2**30))
    return (np.asarray(a, np.int64) * np.asarray(b) + 2**30 >> 31).astype(np.int32)


def exp_on_negatives(a: np.ndarray, integer_bits: int) -> np.ndarray:
    """`exp(a)` on the host, for int32 `a <= 0` with up to 5 integer bits."""
    a, quarter = np.asarray(a, np.int32), 29 - integer_bits
    rest = a % 2**quarter - 2**quarter
    # A Taylor series about -1/8 covers [-1/4, 0). Each higher bit of `a` multiplies by a constant.
    u = (rest << integer_bits) + 2**28
    square = times(u, u)
    higher = times((times(square, square) + 2 >> 2) + times(square, u), 715827883) + square
    result = _fixed(math.exp(-1 / 8))
    result += times(result, u + (higher + 1 >> 1))
    for bit in range(integer_bits + 2):
        factor = _fixed(math.exp(-(2.0 ** (bit - 2))))
        result = np.where(rest - a >> quarter + bit & 1, times(result, factor), result)
    return np.where(a == 0, ONE, result)


def one_over_one_plus(x: Array) -> Any:
    """`1 / (1 + x)` for `0 <= x < 1`."""
    return _double(half_reciprocal(x))


def half_reciprocal(x: Array) -> Any:
    """`1 / (1 + x)` with 30 fraction bits, by three Newton steps."""
    half = (x >> 1) + 2**30
    estimate = _fixed(48 / 17 / 4) + times(half, np.int32(_fixed(-32 / 17 / 4)))
    for _ in range(3):
        estimate += times(estimate, 2**29 - times(half, estimate)) << 2
    return estimate


def _double(x: Any) -> Any:
    return namespace(x).where(x >= 2**30, ONE, x << 1)


def _fixed(value: float) -> int:
    return round(value * 2**31)
