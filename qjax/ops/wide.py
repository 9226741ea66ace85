"""64-bit integers as two 32-bit words, for sums that pass int32 without JAX's 64-bit mode."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels
from qjax.arrays import Array
from qjax.formats import Int

# An integer's magnitude as uint32 limbs, least significant first.
Words = list[Any]


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True, eq=False)
class Wide:
    """The integers `high * 2**32 + low`, with `high` int32 and `low` uint32.

    Example:
        >>> (ops.Wide.of(np.int64([2**40])) + jnp.int32([-1])).to_numpy().tolist()
        [1099511627775]
    """

    high: Any
    low: Any

    @classmethod
    def of(cls, value: Any, shift: int = 0) -> "Wide":
        """`value << shift` for JAX integers or NumPy ones of up to 64 bits, and `shift < 32`."""
        if isinstance(value, Wide):
            return value
        if isinstance(value, jax.Array):
            value = value.astype(jnp.int32)
            return cls(value >> min(32 - shift, 31), (value << shift).astype(jnp.uint32))
        value = np.asarray(value, np.int64) << shift
        return cls((value >> 32).astype(np.int32), value.astype(np.uint32))

    @property
    def shape(self) -> tuple[int, ...]:
        return self.low.shape

    def __add__(self, other: Any) -> "Wide":
        other = Wide.of(other)
        low = self.low + other.low
        return Wide(self.high + other.high + (low < self.low).astype(np.int32), low)

    def to_numpy(self) -> np.ndarray:
        """The values as int64."""
        return np.asarray(self.high, np.int64) << 32 | np.asarray(self.low, np.int64)


def requantize_wide(
    acc: Array | Wide,
    multiplier: Array | Wide,
    shift: Array,
    rounding: str,
    zero_point: Array,
    format: Int,
) -> jax.Array:
    """`requantize` for products of up to 128 bits."""
    rank = min(len(acc.shape), 1)
    # Scalars would be baked into the kernel as literals, so each new value would recompile it.
    constants = jax.tree.map(
        lambda each: each.reshape(each.shape or (1,) * rank), (multiplier, shift, zero_point)
    )
    return _requantize(rounding, format, acc, *constants)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _requantize(rounding: str, format: Int, *operands: Any) -> jax.Array:
    leaves, structure = jax.tree.flatten(operands)
    return kernels.pointwise(
        lambda *values: _scale(rounding, format, *jax.tree.unflatten(structure, values)), *leaves
    )


def _scale(
    rounding: str, format: Int, acc: Any, multiplier: Any, shift: Any, zero_point: Any
) -> jax.Array:
    (a, a_sign), (b, b_sign) = _magnitude_and_sign(acc), _magnitude_and_sign(multiplier)
    sign, shift, zero_point = a_sign ^ b_sign, jnp.int32(shift), jnp.int32(zero_point)
    longest = 127 if isinstance(multiplier, Wide) else 62
    if rounding == "float32":
        (a, a_exponent), (b, b_exponent) = _to_precision(a, 24), _to_precision(b, 24)
        exponent = jnp.clip(a_exponent + b_exponent - shift, -126, 40)
        power = lax.bitcast_convert_type((exponent + 127) << 23, jnp.float32)
        size = jnp.round(jnp.float32(jnp.int32(a[0])) * jnp.float32(jnp.int32(b[0])) * power)
        return saturate_floats(jnp.where(sign < 0, -size, size), zero_point, format)
    if rounding == "float64":
        a, a_exponent = _to_precision(a, 53)
        product, exponent = _to_precision(_multiply(a, b), 53)
        # Where this would shift left, the product is zero or saturates as it is.
        shift, rounding = jnp.maximum(shift - a_exponent - exponent, 0), "half_away"
    else:
        product = _multiply(a, b)
    if rounding.startswith("double"):
        product = _round_off(product, jnp.minimum(shift, 31), 31, "half_ceil", sign)
        shift = jnp.maximum(shift - 31, 0)
        rounding = "half_away" if rounding == "double" else "half_ceil"
    return _saturate(_round_off(product, shift, longest, rounding, sign), sign, zero_point, format)


def saturate_floats(whole: jax.Array, zero_point: jax.Array, format: Int) -> jax.Array:
    """`clip(whole + zero_point)` as codes of any width, for floats that hold whole numbers."""
    size = jnp.abs(whole)
    words = [jnp.uint32(jnp.minimum(size, 2.0**32 - 256)), jnp.uint32(size >= 2.0**32)]
    return _saturate(words, -jnp.int32(whole < 0), zero_point, format)


def _magnitude_and_sign(value: Any) -> tuple[Words, jax.Array]:
    """The absolute value, and -1 where the value is negative, else 0."""
    if not isinstance(value, Wide):
        return [jnp.uint32(jnp.abs(jnp.int32(value)))], jnp.int32(value) >> 31
    sign = value.high >> 31
    return _negate_where([value.low, jnp.uint32(value.high)], sign), sign


def _negate_where(words: Words, sign: jax.Array) -> Words:
    mask = jnp.uint32(sign)
    return _add_word([word ^ mask for word in words], mask >> 31)


def _add_word(words: Words, addend: jax.Array) -> Words:
    total = []
    for word in words:
        total.append(word + addend)
        addend = jnp.uint32(total[-1] < addend)
    return total


def _multiply(a: Words, b: Words) -> Words:
    """Schoolbook multiplication of limbs."""
    product: Words = []
    for row, factor in enumerate(a):
        earlier, product, carry = product[row:], product[:row], None
        for column, word in enumerate(b):
            pair = [factor * word, lax.mulhi(*jnp.broadcast_arrays(factor, word))]
            for addend in earlier[column : column + 1] + ([] if carry is None else [carry]):
                pair = _add_word(pair, addend)
            product.append(pair[0])
            carry = pair[1]
        product.append(carry)
    return product


def _round_off(words: Words, bits: jax.Array, most: int, rounding: str, sign: Any) -> Words:
    """The magnitude of `round(value / 2**bits)`, for `bits` from 0 to `most`."""
    zero, bits = np.uint32(0), jnp.uint32(bits)
    # The first word holds the fraction, and `lost` collects the sticky bits below it.
    words = [zero, *words]
    lost: Any = zero
    for count in (1, 2)[: most.bit_length() - 5]:
        moves = bits & 32 * count != 0
        lost |= jnp.where(moves, functools.reduce(jnp.bitwise_or, words[:count]), zero)
        moved = [*words[count:], *[zero] * count]
        words = [jnp.where(moves, *pair) for pair in zip(moved, words, strict=True)]
    right, left = bits & 31, ~bits & 31
    lost |= words[0] << 1 << left
    fraction, *words = (
        low >> right | high << 1 << left
        for low, high in zip(words, [*words[1:], zero], strict=True)
    )

    rule = rounding.removeprefix("half_")
    # 1 where the rule rounds the magnitude up, away from zero.
    outward = {
        "floor": lambda: jnp.uint32(-sign),
        "ceil": lambda: jnp.uint32(1 + sign),
        "away": lambda: np.uint32(1),
        "toward_zero": lambda: zero,
        "even": lambda: words[0] & 1,
    }[rule]()
    if rounding == "half_away":
        return _add_word(words, fraction >> 31)
    fraction |= jnp.minimum(lost, 1)
    if rule == rounding:
        return _add_word(words, jnp.minimum(fraction, outward))
    return _add_word(words, jnp.uint32(fraction > np.uint32(2**31) - outward))


def _to_precision(words: Words, digits: int) -> tuple[Words, Any]:
    """Rounds to `digits` significant bits as a float would: those bits, and their exponent."""
    most = 32 * len(words) - digits
    if most <= 0:
        return words, 0
    excess: Any = 0
    for n, word in list(enumerate(words))[digits // 32 :]:
        length = 32 * (n + 1) - jnp.int32(lax.clz(word))
        excess = jnp.where(word != 0, jnp.maximum(length - digits, 0), excess)
    return _round_off(words, excess, max(most, 31), "half_even", None)[: digits // 32 + 1], excess


def _saturate(words: Words, sign: jax.Array, zero_point: jax.Array, format: Int) -> jax.Array:
    """`clip(±words + zero_point)` as codes of `format`."""
    is_huge = jnp.minimum(functools.reduce(jnp.bitwise_or, words[1:]), 1)
    low, high = _negate_where([words[0], is_huge], sign)
    total = Wide(jnp.int32(high), low) + jnp.asarray(zero_point)
    low = jnp.int32(total.low)
    result = jnp.where(total.high == low >> 31, low, total.high >> 31 ^ 2**31 - 1)
    return jnp.clip(result, format.min, format.max).astype(format.dtype)
