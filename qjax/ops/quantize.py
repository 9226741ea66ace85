"""From real values to codes, with straight-through gradients."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax

from qjax import kernels
from qjax.arrays import Array
from qjax.formats import Format, Int
from qjax.ops.entry import op
from qjax.ops.requantize import check_rounding
from qjax.ops.wide import saturate_floats
from qjax.qarray import Grid, QArray, real_values, with_gradient_of


@op
def quantize(x: Array | QArray, grid: Grid, *, rounding: str = "half_even") -> QArray:
    """`clip(round(x / scale) + zero_point)`, from the correctly rounded float32 quotient.

    NaN counts as 0. On a `BIPOLAR` grid the code is +1 where `x >= 0`, and otherwise -1.

    The gradient passes straight to `x` wherever the clip changes nothing (for `BIPOLAR`, where
    `|x| <= scale`). The scale's is that of learned step size quantization: `code - zero_point -
    x / scale` there, and `code - zero_point` elsewhere.

    Args:
        x: Real values of any shape.
        grid: Its scale and zero point broadcast against `x`, such as one for each channel.
        rounding: `"half_even"`, `"half_away"`, `"floor"` or another single rounding of
            `requantize`.

    Example:
        >>> ops.quantize(jnp.array([0.25, 0.8, 9.0]), qjax.Grid(0.5, 1, qjax.Int(4))).codes.tolist()
        [1, 3, 7]
    """
    x, grid = _checked(x, grid, rounding)
    codes, carrier = _quantize(rounding, x, grid)
    return QArray(codes, grid, carrier)


@op
def quantize_codes(x: Array | QArray, grid: Grid, *, rounding: str = "half_even") -> jax.Array:
    """The codes of `quantize` alone. Within an epilogue, this runs inside the kernel.

    Example:
        >>> ops.quantize_codes(jnp.array([-0.0, -1.0]), qjax.Grid(1.0, 0, qjax.BIPOLAR)).tolist()
        [1, -1]
    """
    x, grid = _checked(x, grid, rounding)
    return _codes(x, grid.scale, grid.zero_point, format=grid.format, rounding=rounding)


def round_float(x: jax.Array, rounding: str) -> jax.Array:
    """Rounds floats to whole numbers by one of `requantize`'s single roundings, exactly."""
    if rounding == "half_even":
        return jnp.round(x)
    if rounding == "half_away":
        return lax.round(x)
    floor, ceil = jnp.floor(x), jnp.ceil(x)
    rule = rounding.removeprefix("half_")
    if rule in ("floor", "ceil"):
        directed = floor if rule == "floor" else ceil
    else:
        directed = jnp.where(x < 0 if rule == "away" else x > 0, floor, ceil)
    if rule == rounding:
        return directed
    return jnp.where(jnp.abs(x - jnp.round(x)) == 0.5, directed, jnp.round(x))


def _checked(x: Any, grid: Grid, rounding: str) -> tuple[Array, Grid]:
    check_rounding(rounding)
    if not isinstance(grid, Grid):
        raise TypeError(f"grid must be a qjax.Grid, got {type(grid).__name__}")
    x, grid = real_values("x", x), grid.checked()
    for name, shape in {"scale": grid.scale.shape, "zero_point": grid.zero_point.shape}.items():
        sizes = zip(shape[::-1], x.shape[::-1], strict=False)
        if len(shape) > x.ndim or any(size not in (1, own) for size, own in sizes):
            raise ValueError(
                f"grid.{name} has shape {shape}, which does not broadcast to x's {x.shape}"
            )
    return x, grid


@functools.partial(jax.jit, static_argnums=0)
def _quantize(rounding: str, x: jax.Array, grid: Grid) -> tuple[jax.Array, jax.Array]:
    codes = quantize_codes(*lax.stop_gradient((x, grid)), rounding=rounding)
    values = lax.stop_gradient(grid.values(codes))
    return codes, with_gradient_of(functools.partial(_surrogate, rounding), values, x, grid)


@kernels.elementwise
def _codes(
    x: jax.Array, scale: jax.Array, zero_point: jax.Array, *, format: Format, rounding: str
) -> jax.Array:
    if not isinstance(format, Int):
        return jnp.where(x >= 0, jnp.int8(1), jnp.int8(-1))
    whole = round_float(jnp.where(x == x, x, 0).astype(jnp.float32) / scale, rounding)
    if format.bits > 16:
        return saturate_floats(whole, zero_point, format)
    clipped = jnp.clip(whole + zero_point.astype(jnp.float32), format.min, format.max)
    return clipped.astype(jnp.int32).astype(format.dtype)


def _surrogate(rounding: str, x: jax.Array, grid: Grid) -> jax.Array:
    format = grid.format

    def slopes(x: jax.Array, scale: jax.Array, offset: jax.Array) -> tuple[jax.Array, jax.Array]:
        ratio = jnp.where(x == x, x, 0) / scale
        if isinstance(format, Int):
            whole = round_float(ratio, rounding)
            steps = jnp.clip(whole, format.min - offset, format.max - offset)
            passes = steps == whole
        else:
            steps, passes = jnp.where(x >= 0, 1.0, -1.0), jnp.abs(ratio) <= 1
        return passes, steps - jnp.where(passes, ratio, 0)

    x, offset = x.astype(jnp.float32), grid.zero_point.astype(jnp.float32)
    passes, to_scale = kernels.pointwise(slopes, *lax.stop_gradient((x, grid.scale)), offset)
    return jnp.where(passes, x, 0) + to_scale * grid.scale
