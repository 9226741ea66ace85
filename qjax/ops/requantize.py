"""Scaling integer sums down to codes, with each runtime's rounding."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels
from qjax.arrays import Array, as_integers, namespace, require_within
from qjax.formats import INT8, Int
from qjax.ops.entry import op
from qjax.ops.wide import Wide, requantize_wide

SINGLE_ROUNDINGS = (
    "half_even",
    "half_ceil",
    "half_floor",
    "half_away",
    "half_toward_zero",
    "floor",
    "ceil",
    "toward_zero",
    "away",
)
ROUNDINGS = (*SINGLE_ROUNDINGS, "double", "double_ceil", "float32", "float64")
_TIES_UP = ("half_ceil", "double_ceil", "double")

# Magic-number rounding: the float32 `x + ROUNDER` has the bits `ROUNDER_BITS + round_even(x)`.
ROUNDER, ROUNDER_BITS = 1.5 * 2**23, 0x4B400000


@op
def requantize(
    acc: Array | Wide,
    multiplier: Any,
    shift: Any,
    *,
    rounding: str,
    zero_point: Any = 0,
    format: Int = INT8,
) -> jax.Array:
    """`clip(round(acc * multiplier / 2**shift) + zero_point)`, from the exact product.

    Args:
        acc: Integer sums of any shape, or a `Wide` of them.
        multiplier: int32 values that broadcast against `acc`, such as one for each channel.
            `"float64"` takes a `Wide` of up to 53 bits.
        shift: Integers from 0 to 62 (to 127 for a `Wide` multiplier) that broadcast likewise.
        rounding: `"floor"`, `"ceil"`, `"toward_zero"` or `"away"`; one of them after `"half_"`,
            or `"half_even"`, to round to nearest with that rule for ties; or a runtime's rule.
            `"double"` (gemmlowp, TFLite Micro) rounds off 31 bits with ties up and then the rest
            with ties away. `"double_ceil"` (ruy) has ties up both times. `"float32"` (XNNPACK,
            ONNX Runtime) multiplies in float32, with ties to even. `"float64"` (LiteRT's reference
            dense layer) multiplies in float64, with ties away.
        zero_point: Added after rounding.
        format: The codes to saturate to.

    Returns:
        Codes of `format.dtype`.

    Example:
        >>> ops.requantize(jnp.int32([5, 7, -5, 999]), 1, 1, rounding="half_even").tolist()
        [2, 4, -2, 127]
    """
    check_rounding(rounding, ROUNDINGS)
    if not isinstance(format, Int):
        raise TypeError(f"format must be a qjax.Int, got {format!r}")
    acc, multiplier = (
        value if isinstance(value, Wide) else as_integers(name, value)
        for name, value in (("acc", acc), ("multiplier", multiplier))
    )
    shift, zero_point = as_integers("shift", shift), as_integers("zero_point", zero_point)
    require_within("shift", shift, 0, 127 if isinstance(multiplier, Wide) else 62)
    if not isinstance(multiplier, Wide):
        require_within("multiplier", multiplier, 1 - 2**31, 2**31 - 1)
    reach = 2 ** max(format.bits, 16)
    require_within("zero_point", zero_point, -reach, reach)
    for name, value in {"multiplier": multiplier, "shift": shift, "zero_point": zero_point}.items():
        try:
            jnp.broadcast_shapes(value.shape, acc.shape)
        except ValueError:
            raise ValueError(
                f"{name} has shape {value.shape}, which does not broadcast against {acc.shape}"
            ) from None
    if (
        isinstance(acc, Wide)
        or isinstance(multiplier, Wide)
        or rounding == "float64"
        or format.bits > 16
    ):
        return requantize_wide(acc, multiplier, shift, rounding, zero_point, format)

    xp = namespace(multiplier, shift, zero_point)
    # Scalars would be baked into the kernel as literals, so each new value would recompile it.
    multiplier, shift, zero_point = (
        xp.array(value, np.int32, ndmin=min(acc.ndim, 1))
        for value in (multiplier, shift, zero_point)
    )
    if rounding == "float32":
        ratio = multiplier.astype(np.float32) * ((127 - shift) << 23).view(np.float32)
        return _scale_floats(acc, ratio, zero_point, format=format)

    # Negative sums all saturate after a ReLU, so how their ties round cannot matter.
    if rounding == "double" and xp is np and np.all(zero_point <= format.min):
        rounding = "double_ceil"
    options = {"rounding": rounding, "format": format}
    if xp is not np or np.any(shift <= 32):
        fit = _fit_shift if xp is np else _fit_traced_shift
        return _scale_by_any(acc, *fit(multiplier, shift, rounding), zero_point, **options)
    offset = (1 + 2 * zero_point.astype(np.int64)) << shift - 33
    if rounding in _TIES_UP and np.all(np.abs(offset) < 2**30):
        return _scale_high_word(acc, multiplier, offset.astype(np.int32), shift - 32, **options)
    return _scale_down(acc, multiplier, shift - 31, zero_point, **options)


def check_rounding(rounding: str, choices: tuple[str, ...] = SINGLE_ROUNDINGS) -> None:
    if rounding not in choices:
        raise ValueError(f"rounding must be one of {', '.join(choices)}; got {rounding!r}")


def round_shift(x: Array, shift: Any, rounding: str, offset: Any = 0) -> jax.Array:
    """`round(x / 2**shift) + offset` on int32, for `shift` from 1 to 31 and `x > -2**31`."""
    x = jnp.asarray(x)
    rule = rounding.removeprefix("half_")
    if rounding == rule:
        if rule == "floor":
            return (x >> shift) + offset
        up: Any = {"ceil": 1, "toward_zero": -(x >> 31), "away": 1 + (x >> 31)}[rule]
        return ((x - up) >> shift) + up + offset
    if rule != "ceil":
        x += {
            "floor": lambda: -1,
            "away": lambda: x >> 31,
            "toward_zero": lambda: ~(x >> 31),
            "even": lambda: ((x >> shift) & 1) - 1,
        }[rule]()
    # Shifting in two steps keeps the added half from overflowing.
    return ((x >> (shift - 1)) + (1 + 2 * offset)) >> 1


def saturate(x: jax.Array, format: Int) -> jax.Array:
    """Clips integers to a format. Narrowing first lets the CPU use its packing instructions."""
    storage = np.iinfo(format.dtype)
    if x.dtype != format.dtype:
        x = jnp.clip(x.astype(jnp.int32), storage.min, storage.max).astype(format.dtype)
    if (format.min, format.max) == (storage.min, storage.max):
        return x
    return jnp.clip(x, format.min, format.max)


@kernels.elementwise
def _scale_high_word(
    acc: jax.Array,
    multiplier: jax.Array,
    offset: jax.Array,
    shift: jax.Array,
    *,
    rounding: str,
    format: Int,
) -> jax.Array:
    """The fast path, for shifts above 32. `offset` holds the rounding term and the zero point."""
    acc, addend = acc.astype(jnp.int32), 0 if rounding == "half_ceil" else 2**30
    product = kernels.multiply_q31(acc, multiplier, addend)
    if rounding == "double":
        product += product >> 31
    return saturate((product >> 1) + offset >> shift, format)


@kernels.elementwise
def _scale_down(
    acc: jax.Array,
    multiplier: jax.Array,
    shift: jax.Array,
    zero_point: jax.Array,
    twice: Any = -1,
    *,
    rounding: str,
    format: Int,
) -> jax.Array:
    """Scales by `multiplier / 2**(31 + shift)`. The mask `twice` is -1 for double rounding."""
    acc, is_double = acc.astype(jnp.int32), rounding.startswith("double")
    product = kernels.multiply_q31(acc, multiplier, twice & 2**30 if is_double else 0)
    if rounding == "double":
        product += (product >> 31) & twice
    if is_double:
        rounding = "half_ceil"
    elif rounding not in ("floor", "half_ceil"):
        # One sticky bit stands for the 31 that were dropped.
        product |= ((acc * multiplier << 1) != 0).astype(jnp.int32)
    return saturate(round_shift(product, shift, rounding, zero_point), format)


def _fit_shift(multiplier: Array, shift: Array, rounding: str) -> tuple[Array, ...]:
    """Shifts the operands left until the right shift is at least 33, as `_scale_down` needs.

    Returns the sums' clip bounds and left shift, then `_scale_down`'s multiplier, shift and mask.
    """
    xp = namespace(multiplier, shift)
    size = xp.abs(multiplier)
    twice = (shift > 31) & rounding.startswith("double")
    lacking = xp.where(twice, 0, xp.maximum(33 - shift, 0))
    # The multiplier's headroom is used first, then the sums'. One that overflows saturates anyway.
    own = xp.minimum(lacking, 31 - np.frexp(size)[1] if xp is np else jax.lax.clz(size) - 1)
    multiplier, left = multiplier << own, xp.minimum(lacking - own, 27)
    is_large = (shift < 33) & (xp.abs(multiplier) >= 2**30)
    bound = xp.where(is_large, np.int32(2**30) >> left, 2**31 - 1)
    return ~bound, bound, left, multiplier, shift + lacking - 31, -twice.astype(np.int32)


_fit_traced_shift = jax.jit(_fit_shift, static_argnums=2, inline=True)


@kernels.elementwise
def _scale_by_any(acc: jax.Array, *constants: jax.Array, rounding: str, format: Int) -> jax.Array:
    """`constants` are those of `_fit_shift`, and the zero point."""
    low, high, left, multiplier, shift, twice, zero_point = constants
    acc = jnp.clip(acc.astype(jnp.int32), low, high) << left
    return _scale_down(acc, multiplier, shift, zero_point, twice, rounding=rounding, format=format)


@kernels.elementwise
def _scale_floats(
    acc: jax.Array, ratio: jax.Array, zero_point: jax.Array, *, format: Int
) -> jax.Array:
    # Positive floats order as their bits do, so large ones saturate without an upper clip.
    scaled = jnp.maximum(acc.astype(jnp.float32) * ratio, -(2.0**22)) + ROUNDER
    bits = jax.lax.bitcast_convert_type(scaled, jnp.int32)
    return saturate(bits + (zero_point - ROUNDER_BITS), format)
