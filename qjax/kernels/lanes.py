"""Operations on elements and rows that `jax.lax` lacks, or that XLA would not keep exact.

Each is a jitted function with a name of its own, by which a kernel recognises it in a jaxpr.
"""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.arrays import namespace
from qjax.explicit import gather

LANE_FUNCTIONS: dict[str, Callable[..., jax.Array]] = {}


def _lane_function(function: Callable[..., jax.Array]) -> Callable[..., jax.Array]:
    function.__name__ = f"qjax_{function.__name__}"
    LANE_FUNCTIONS[function.__name__] = jax.jit(function)
    return LANE_FUNCTIONS[function.__name__]


@_lane_function
def multiply(a: jax.Array, b: jax.Array) -> jax.Array:
    """The float product, rounded before anything is added to it."""
    product = jnp.float32(a) * jnp.float32(b)
    # A select that the compiler cannot remove prevents contraction into an FMA. It only flushes
    # the smallest subnormal to zero, as the hardware mostly does anyway.
    return jnp.where(lax.bitcast_convert_type(product, jnp.int32) == 1, 0, product)


@_lane_function
def divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """The correctly rounded float32 quotient, on every platform."""
    return _divide(*jnp.broadcast_arrays(jnp.float32(a), jnp.float32(b)))


@jax.custom_jvp
def _divide(a: jax.Array, b: jax.Array) -> jax.Array:
    """XLA multiplies by the reciprocal, and GPUs divide to 2 ulp, so integers fix the last bits."""
    (a_digits, a_exponent), (b_digits, b_exponent) = decompose(a), decompose(b)
    below_one = (a_digits < b_digits).astype(jnp.int32)
    dividend = a_digits << below_one
    digits = (dividend.astype(jnp.float32) / b_digits.astype(jnp.float32) * 2**23).astype(jnp.int32)
    # Both terms wrap, but their difference is small. A quotient is never exactly halfway.
    remainder = (dividend << 23) - digits * b_digits
    digits += jnp.round(remainder / b_digits).astype(jnp.int32)
    twice = 2 * ((dividend << 23) - digits * b_digits)
    digits += (twice > b_digits).astype(jnp.int32) - (twice < -b_digits).astype(jnp.int32)
    exponent = a_exponent - b_exponent - below_one + 127
    size = lax.bitcast_convert_type(((exponent - 1) << 23) + digits, jnp.float32)
    size = jnp.where(exponent > 254, jnp.inf, jnp.where(exponent < 1, 0, size))
    is_normal = (a_exponent % 255 != 0) & (b_exponent % 255 != 0)
    return jnp.where(is_normal, jnp.where((a < 0) ^ (b < 0), -size, size), a / b)


_divide.defjvps(lambda da, _, a, b: da / b, lambda db, quotient, a, b: -db * quotient / b)


def decompose(x: jax.Array) -> tuple[jax.Array, jax.Array]:
    """A normal float32's 24-bit significand and its biased exponent."""
    bits = lax.bitcast_convert_type(x, jnp.int32)
    return bits & 0x7FFFFF | 0x800000, bits >> 23 & 0xFF


@_lane_function
def multiply_q31(a: jax.Array, b: jax.Array, addend: jax.Array) -> jax.Array:
    """`(a * b + addend) >> 31` on int32, from the 64-bit product, for `addend >= 0`.

    `a` and `b` must not both be `-2**31`.
    """
    a, b, addend = jnp.broadcast_arrays(a, b, addend)
    low = a * b
    carry = lax.shift_right_logical((low & 0x7FFFFFFF) + addend, jnp.int32(31))
    return (high_word(a, b) << 1) + lax.shift_right_logical(low, jnp.int32(31)) + carry


def high_word(a: jax.Array, b: jax.Array) -> jax.Array:
    """`lax.mulhi` from half words: JAX 0.10 cannot compile the primitive for a mesh."""
    half = 4 * a.dtype.itemsize
    mask = (1 << half) - 1
    a_high, a_low, b_high, b_low = a >> half, a & mask, b >> half, b & mask
    middle = a_high * b_low + (a_low * b_low >> half & mask)
    return a_high * b_high + (middle >> half) + ((middle & mask) + a_low * b_high >> half)


@_lane_function
def row_max(x: jax.Array) -> jax.Array:
    """The largest uint32 along the last axis, which is kept."""
    return x.max(-1, keepdims=True)


@_lane_function
def row_sum(x: jax.Array) -> jax.Array:
    """The sum of uint32 values below 2**31 along the last axis, which saturates at 2**31 - 1."""
    zero, limit = np.uint32(0), np.uint32(2**31 - 1)
    return lax.reduce(x, zero, lambda a, b: lax.min(a + b, limit), [x.ndim - 1])[..., None]


@_lane_function
def pack(bits: jax.Array) -> jax.Array:
    """Booleans as bytes along the last axis, least significant bit first."""
    return jnp.packbits(bits, -1, bitorder="little")


def signs(words: Any, count: int, axis: int = -1) -> Any:
    """The first `count` packed bits as int8 -1 and +1."""
    if 0 in words.shape:  # `jnp.unpackbits` fails on these.
        return lax.slice_in_dim(jnp.repeat(words, 8, axis), 0, count, axis=axis).astype(jnp.int8)
    ones = namespace(words).unpackbits(words, axis, count=count, bitorder="little")
    return ones.astype(jnp.int8) * 2 - 1


@_lane_function
def take(table: jax.Array, index: jax.Array) -> jax.Array:
    """`table[index]` for a 1-D table; an index outside it takes the nearest end."""
    return gather(table, jnp.clip(index.astype(jnp.int32), 0, len(table) - 1))


@_lane_function
def count_reached(thresholds: jax.Array, x: jax.Array) -> jax.Array:
    """How many of the sorted `thresholds[..., :]` each `x` is at or above, as int32.

    `x` and the thresholds are both int32 or both float32. The thresholds' leading axes broadcast
    against `x`, and any NaN among them comes last.
    """
    *leading, length = thresholds.shape
    flat = thresholds.reshape(-1)
    row: Any = jnp.arange(0, flat.size, length, dtype=jnp.int32).reshape(leading)
    x, row = jnp.broadcast_arrays(x, row)
    count = jnp.zeros_like(x, jnp.int32)
    for level in reversed(range(length.bit_length())):  # A branchless binary search.
        candidate = jnp.minimum(count + (1 << level), length)
        reached = x >= gather(flat, row + candidate - 1)
        count = jnp.where(reached, candidate, count)
    return count
