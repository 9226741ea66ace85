"""FINN's multithreshold, and turning any monotone activation into thresholds."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from qjax import kernels
from qjax.arrays import Array, as_array, as_integers, is_integer, is_traced, namespace
from qjax.explicit import gather
from qjax.formats import INT32, Format
from qjax.ops.entry import op
from qjax.qarray import QArray, real_values, with_gradient_of

# Up to this many thresholds, comparing with each is faster than a binary search.
_UNROLLED = 32


@op
def multithreshold(
    x: Array | QArray,
    thresholds: Array,
    out_scale: Any = 1,
    out_bias: Any = 0,
    *,
    channel_axis: int = -1,
    dtype: DTypeLike | None = None,
) -> jax.Array:
    """`out_scale * (the number of thresholds that x is at or above) + out_bias`.

    Integers are compared exactly, whatever the thresholds' type and range. NaN reaches no
    threshold, and nothing reaches a NaN. The gradient, for `x` and the thresholds, is that of the
    line through the middle of each step; it ends half a mean gap past the outer thresholds.

    Args:
        x: Integers, floats or a `QArray`'s real values, of any shape.
        thresholds: `(channels, count)`, or `(1, count)` for all channels alike; in any order.
        out_scale: A scalar.
        out_bias: A scalar.
        channel_axis: The axis of `x` that holds the channels.
        dtype: The result's type. If `x`, `out_scale` and `out_bias` are all integers, the default
            is the narrowest that holds every result. Otherwise it is a float.

    Example:
        >>> ops.multithreshold(jnp.int8([[-5, 0, 127]]), np.array([[0, 1.5, 200]]), 2, -1).tolist()
        [[-1, 1, 3]]
    """
    x = real_values("x", x)
    if is_integer(x):
        x = as_integers("x", x)
    # NumPy thresholds stay 64-bit until `_comparable` has rounded them for the dtype of `x`.
    thresholds = namespace(thresholds).asarray(thresholds)
    shape = _table_shape(x.shape, thresholds.shape, channel_axis)
    scale, bias = as_array("out_scale", out_scale), as_array("out_bias", out_bias)
    if scale.ndim or bias.ndim:
        raise ValueError(
            f"out_scale and out_bias must be scalars, got shapes {scale.shape} and {bias.shape}"
        )
    result = _result_type(x, thresholds.shape[1], scale, bias, dtype)

    table, reachable = _comparable(thresholds, x.dtype)
    table = _sorted(table) if shape[-1] > _UNROLLED else table
    if reachable is not None:
        reachable = reachable.reshape(shape[:-1])
    # A concrete integer scale and bias are baked into the kernel as literals.
    is_fixed = not is_traced(scale, bias) and is_integer(scale) and is_integer(bias)
    fixed = (int(scale), int(bias)) if is_fixed else None
    operands = (x, table.reshape(shape), reachable, scale, bias)
    if not jnp.issubdtype(result, jnp.floating) or not is_traced(operands):
        return _count(result, fixed, *operands)
    y = _count(result, fixed, *lax.stop_gradient(operands))
    knots = as_array("thresholds", thresholds.astype(np.float32)).reshape(shape)
    return with_gradient_of(_interpolate, y, x, knots, scale, bias)


def fold_thresholds(
    function: Callable[[np.ndarray], Any], low: Any, high: Any, format: Format, channels: int
) -> tuple[np.ndarray, np.ndarray]:
    """Thresholds that give the codes of `function` on every integer from `low` to `high`.

    They are found on the host by bisection on `function` itself, so its rounding and its ties
    carry over. Where a channel falls, as after a negative gain, its sums must be negated:
    `function(acc)` equals `multithreshold(acc * signs, thresholds, format.step, format.min)`.

    Args:
        function: Takes int32 sums `(n, channels)` to codes of the same shape. In each channel it
            must never fall or never rise.
        low: The least sum that can occur: a scalar, or one for each channel.
        high: The greatest.
        format: The codes that `function` returns.
        channels: The number of channels.

    Returns:
        Sorted int32 thresholds `(channels, format.levels - 1)`, and signs `(channels,)` of ±1.

    Example:
        >>> gain = np.float32([0.25, -0.5])
        >>> halve = lambda acc: np.clip(np.round(acc * gain), -1, 1)
        >>> [each.tolist() for each in ops.fold_thresholds(halve, -99, 99, qjax.TERNARY, 2)]
        [[[-2, 3], [-1, 2]], [1, -1]]
    """
    ends = np.stack([np.broadcast_to(np.asarray(end, np.int64), channels) for end in (low, high)])
    if np.any(ends[0] > ends[1]) or np.abs(ends).max() >= INT32.max:
        raise ValueError(f"low and high must be in order and inside int32, got {low} and {high}")
    if format.bits > 16:
        raise ValueError(f"format must have at most 16 bits, got {format}")

    def codes(sums: np.ndarray) -> np.ndarray:
        return np.asarray(function(sums.astype(np.int32)))

    first, last = codes(ends)
    signs = np.where(last < first, -1, 1)
    lowest, highest = np.sort(ends * signs, axis=0)
    levels = np.arange(format.min + format.step, format.max + 1, format.step)[:, None]
    # Each threshold is the least sum that reaches its level; it lies in (misses, reaches].
    misses, reaches = lowest - 1 + 0 * levels, highest + 1 + 0 * levels
    while np.any(is_open := reaches - misses > 1):
        middle = np.maximum((misses + reaches) >> 1, lowest)
        is_reached = codes(middle * signs) >= levels
        reaches = np.where(is_open & is_reached, middle, reaches)
        misses = np.where(is_open & ~is_reached, middle, misses)
    return reaches.T.astype(np.int32, order="C"), signs.astype(np.int32)


def _table_shape(x: tuple[int, ...], thresholds: tuple[int, ...], axis: int) -> tuple[int, ...]:
    """The thresholds' shape with leading axes that broadcast against `x`."""
    if len(thresholds) != 2 or 0 in thresholds:
        raise ValueError(f"thresholds must have shape (channels, count), got {thresholds}")
    if x and not -len(x) <= axis < len(x):
        raise ValueError(f"channel_axis is {axis}, but x has shape {x}")
    if thresholds[0] == 1:
        return thresholds if x else thresholds[1:]
    if not x or x[axis] != thresholds[0]:
        raise ValueError(
            f"thresholds has {thresholds[0]} rows, but needs 1 or one for each channel of x, "
            f"whose shape is {x} with channel_axis={axis}"
        )
    return (thresholds[0], *[1] * (len(x) - 1 - axis % len(x)), thresholds[1])


def _result_type(x: Array, count: int, scale: Array, bias: Array, dtype: Any) -> np.dtype:
    is_whole = is_integer(scale) and is_integer(bias)
    if dtype is None and not (is_whole and is_integer(x)):
        return np.result_type(np.float32 if x.dtype.itemsize <= 4 else x.dtype)
    if dtype is not None and jnp.issubdtype(dtype, jnp.floating):
        return np.dtype(dtype)
    if not is_whole:
        raise TypeError(f"dtype={np.dtype(dtype)} needs an integer out_scale and out_bias")
    if is_traced(scale, bias):
        return np.dtype(dtype or np.int32)
    ends = sorted((int(bias), int(bias) + count * int(scale)))
    for candidate in map(np.dtype, [dtype] if dtype else ["i1", "u1", "i2", "i4"]):
        if np.iinfo(candidate).min <= ends[0] and ends[1] <= np.iinfo(candidate).max:
            return candidate
    raise ValueError(f"out_scale and out_bias give results in {ends}, which {candidate} can't hold")


def _comparable(thresholds: Array, dtype: np.dtype) -> tuple[Array, Array | None]:
    """Casts thresholds so that comparing values of `dtype` with them gives the same answers.

    A threshold above int32 becomes `INT32.max`, which an input can equal. The second result then
    caps each channel's count at its number of reachable thresholds.
    """
    xp = namespace(thresholds)
    if not jnp.issubdtype(dtype, jnp.integer):
        return thresholds.astype(np.float32 if dtype.itemsize <= 4 else dtype), None
    if thresholds.dtype.kind in "iu" and np.can_cast(thresholds.dtype, np.int32):
        return thresholds.astype(np.int32), None
    whole = xp.ceil(thresholds.astype(np.float64 if xp is np else np.float32))
    is_reachable = whole < 2.0**31
    table = xp.where(is_reachable, xp.maximum(whole, -(2.0**31)), 0).astype(np.int32)
    table = xp.where(is_reachable, table, INT32.max)
    if dtype.itemsize < 4 or (xp is np and is_reachable.all()):
        return table, None
    return table, is_reachable.sum(-1, np.int32)


def _sorted(table: Array) -> Array:
    if is_traced(table):
        # XLA's sort is slow, and thresholds are nearly always in order already.
        is_sorted = jnp.all(table[..., :-1] <= table[..., 1:])
        return lax.cond(is_sorted, lambda same: same, jnp.sort, table)
    return table if np.all(table[..., :-1] <= table[..., 1:]) else np.sort(table)


@functools.partial(jax.jit, static_argnums=(0, 1))
def _count(
    dtype: np.dtype, fixed: tuple[int, int] | None, x: Any, table: Any, reachable: Any, *affine: Any
) -> jax.Array:
    def count(x: jax.Array) -> jax.Array:
        x = x.astype(table.dtype)
        if table.shape[-1] > _UNROLLED:
            total = kernels.count_reached(table, x)
        else:
            total = functools.reduce(jnp.add, (jnp.int32(x >= each) for each in columns))
        if reachable is not None:
            total = jnp.minimum(total, reachable)
        scale, bias = fixed or affine
        total = total.astype(jnp.result_type(total, scale, bias))
        return (total if fixed == (1, 0) else total * scale + bias).astype(dtype)

    columns = jnp.unstack(table, axis=-1) if table.shape[-1] <= _UNROLLED else ()
    return kernels.pointwise(count, x)


def _interpolate(x: jax.Array, thresholds: jax.Array, scale: Any, bias: Any) -> jax.Array:
    """The surrogate: `i + 1/2` at threshold `i`, and linear in between."""
    x, knots, length = x.astype(jnp.float32), _sorted(jnp.asarray(thresholds)), thresholds.shape[-1]
    search = functools.partial(kernels.count_reached, lax.stop_gradient(knots))
    count = kernels.pointwise(search, lax.stop_gradient(x))
    gaps = jnp.diff(lax.stop_gradient(knots))
    gap = jnp.mean(gaps, -1, keepdims=True, where=jnp.isfinite(gaps))
    gap = jnp.where(gap > 0, gap, 2)
    knots = jnp.concatenate([knots[..., :1] - gap, knots, knots[..., -1:] + gap], -1)
    row = jnp.arange(0, knots.size, length + 2).reshape(knots.shape[:-1])
    left, right = (gather(knots.reshape(-1), row + count + side) for side in (0, 1))
    is_inside = (left <= x) & (x <= right) & (right - left < jnp.inf) & (left < right)
    rise = jnp.where(is_inside, x - left, 0) / jnp.where(is_inside, right - left, 1)
    line = jnp.where(is_inside, count - 0.5 + rise, -1)
    line = jnp.where((line >= 0) & (line <= length), line, 0)
    return (count + line - lax.stop_gradient(line)) * scale + bias
