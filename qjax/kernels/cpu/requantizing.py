"""The CPU's ways to compute `(sums * multiplier + addend) >> shift`, whose product has 64 bits."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from qjax.kernels.cpu import operations
from qjax.kernels.cpu.ir import Value, join

_FINE_BITS = 25  # A float32 holds this many bits of a signed number.
_ROUND_DOWN = 9  # AVX-512's rounding mode towards minus infinity, with no exceptions.


class Line(NamedTuple):
    """`floor(x * coarse + (x * fine + start)) + last`, in two float32 operations that round down.

    `x * coarse` is a multiple of a power of two, and the result changes only at such multiples.
    Rounding the rest down to a finer grid therefore changes nothing.

    Attributes:
        below: Takes the place of `start` for negative `x`.
    """

    coarse: np.ndarray
    fine: np.ndarray
    start: np.ndarray
    below: np.ndarray
    last: np.ndarray

    @classmethod
    def exact(cls, limits: np.iinfo, ties_away: bool, *constants: Any) -> "Line | None":
        """The line for `(x * multiplier + addend + (offset << 32)) >> 32 + shift`, if there is one.

        It is exact wherever the result is within `limits`, and past them elsewhere. With
        `ties_away`, a negative `x` takes `2**31` off the addend.
        """
        multiplier, addend, offset, shift = np.broadcast_arrays(*constants)
        if np.any((multiplier <= 2**30) | (shift < 0) | (shift > 30) | (addend > 2**30)):
            return None
        unit, half = 2.0 ** -(32 + shift), 2 ** (_FINE_BITS - 1)
        fine = (multiplier + half) % (2 * half) - half
        whole = (addend + (offset << 32)) * unit
        farthest = (np.maximum(limits.max - whole, whole - limits.min) + 2) / (multiplier * unit)
        for last in (np.zeros_like(offset), offset >> shift):
            starts = np.stack([whole - last, whole - last - ties_away * 2**31 * unit])
            rest = np.abs(starts) + farthest * np.abs(fine) * unit
            is_exact = (np.float32(starts) == starts) & (rest < 2**24 * 2**_FINE_BITS * unit)
            if np.all(is_exact & (farthest <= 2**24)):
                floats = np.array([(multiplier - fine) * unit, fine * unit, *starts], np.float32)
                return cls._make([*floats, last.astype(np.int32)])
        return None


def _by_vectors(function: Callable[..., Value]) -> Callable[..., Value]:
    """Applies a function of 16 lanes to any number of them."""

    def apply(*values: Value) -> Value:
        parts = zip(*(x.resize(max(x.lanes, 16)).split(16) for x in values), strict=True)
        return join([function(*each) for each in parts]).resize(values[0].lanes)

    return apply


def _fma_down(*values: Value) -> Value:
    code = values[0].code
    mode = code.constant(_ROUND_DOWN, np.int32)
    return code.call("llvm.x86.avx512.vfmadd.ps.512", np.float32, 16, *values, mode)


def _floor_to_int(x: Value) -> Value:
    unused, mask = x.code.constant(0, np.int32, 16), x.code.constant(-1, np.int16)
    mode = x.code.constant(_ROUND_DOWN, np.int32)
    return x.code.call("llvm.x86.avx512.mask.cvtps2dq.512", np.int32, 16, x, unused, mask, mode)


def _words(first: int) -> Callable[[Value, Value], Value]:
    """Every other lane's low and high word, side by side."""

    def pair(low: Value, high: Value) -> Value:
        lanes = range(min(first, low.lanes - 1), low.lanes, 2)
        return low.shuffle([n + half for n in lanes for half in (0, low.lanes)], high)

    return pair


def _multiply_high(a: Value, b: Value, odd_b: Value, even: Value, odd: Value) -> Value:
    """The high words of `a * b` plus 64-bit addends."""
    pairs = (a.resize(even.lanes), b.resize(even.lanes)), (operations.odd_lanes(a), odd_b)
    addends = even.view(np.int64), odd.view(np.int64)
    return operations.multiply_pairs(pairs, addends, 32).resize(a.lanes)


# Loop-invariant shuffles of constants. They are pinned, so that LLVM keeps them out of the loop.
PREPARATIONS: dict[str, Callable[..., Value]] = {
    "odd_lanes": operations.odd_lanes,
    "even_words": _words(0),
    "odd_words": _words(1),
}
EMITTERS: dict[str, Callable[..., Value]] = {
    "multiply_high": _multiply_high,
    "fma_down": _by_vectors(_fma_down),
    "floor_to_int": _by_vectors(_floor_to_int),
}
