"""Binary and ternary values, and weights that cannot overflow a narrow accumulator."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels
from qjax.arrays import Array, as_array, is_integer, is_traced, require_within
from qjax.explicit import replicated
from qjax.formats import Format, Int, reach_of
from qjax.ops.entry import op
from qjax.ops.quantize import quantize
from qjax.promotion import standard_promotion
from qjax.qarray import Grid, QArray, real_values, with_gradient_of, with_slope

# A surrogate derivative for a step function, applied elementwise.
Estimator = Callable[[jax.Array], jax.Array]


def clipped(x: jax.Array) -> jax.Array:
    """The clipped straight-through estimator: 1 where `|x| <= 1`, else 0.

    Example:
        >>> ops.clipped(jnp.array([-1.0, 1.5])).tolist()
        [1.0, 0.0]
    """
    return (jnp.abs(x) <= 1).astype(x.dtype)


def approx_sign(x: jax.Array) -> jax.Array:
    """Bi-Real Net's ApproxSign estimator: `2 - 2|x|` where `|x| <= 1`, else 0.

    Example:
        >>> ops.approx_sign(jnp.array([-0.25, 1.5])).tolist()
        [1.5, 0.0]
    """
    return jnp.maximum(2 - 2 * jnp.abs(x), 0)


def swish_sign(x: jax.Array, beta: float = 5.0) -> jax.Array:
    """The SwishSign estimator: `β (2 - βx tanh(βx / 2)) / (1 + cosh(βx))`.

    Example:
        >>> ops.swish_sign(jnp.array([0.0])).tolist()
        [5.0]
    """
    u = jnp.minimum(jnp.abs(beta * x), 100)
    decay = jnp.exp(-u)
    return 2 * beta * decay * (2 - u + (2 + u) * decay) / (1 + decay) ** 3


def sign(x: Array | QArray, estimator: Estimator = clipped) -> jax.Array:
    """+1 where `x >= 0`, else -1, as floats of the same shape. Its derivative is `estimator(x)`.

    Example:
        >>> [each.item() for each in jax.value_and_grad(ops.sign)(-0.25, ops.approx_sign)]
        [-1.0, 1.5]
    """
    x = _floats(x)
    return _estimated(jnp.where(x >= 0, 1, -1).astype(x.dtype), x, estimator)


@op
def ternarize(x: Array | QArray, threshold: Any = 0.5, estimator: Estimator = clipped) -> jax.Array:
    """+1 where `x > threshold`, -1 where `x < -threshold`, else 0, as floats.

    Its derivative is `estimator(x)`. `threshold` broadcasts against `x` and takes no gradient.

    Example:
        >>> ops.ternarize(jnp.array([-0.7, 0.5, 3.0])).tolist()
        [-1.0, 0.0, 1.0]
    """
    x, threshold = _floats(x), as_array("threshold", threshold)
    if not is_traced(threshold) and not np.all(threshold >= 0):
        raise ValueError(f"threshold must not be negative, got {threshold}")
    value = (x > threshold).astype(x.dtype) - (x < -threshold).astype(x.dtype)
    return _estimated(value, jnp.broadcast_to(x, value.shape), estimator)


@standard_promotion
def quantize_a2q(
    kernel: Array, grid: Grid, *, accumulator_bits: int, x_format: Format, x_zero_point: int = 0
) -> QArray:
    """Quantizes a kernel so that no sum of its products can overflow `accumulator_bits`.

    As in A2Q, each feature's `Σ |code|` is held to `(2**(accumulator_bits - 1) - 1) / max |x|`,
    which bounds every partial sum in any order. A feature over that limit is scaled down to it and
    rounded toward zero. The gradient is that of `quantize` followed by the scaling.

    Args:
        kernel: `(..., features)`.
        grid: As in `quantize`, with a signed format and a zero point of 0.
        accumulator_bits: The width of the signed sum, without any bias.
        x_format: The codes that the kernel will multiply.
        x_zero_point: What is subtracted from them first.

    Example:
        >>> grid, x_format = qjax.Grid(0.01, 0, qjax.Int(8)), qjax.Int(8, signed=False)
        >>> kernel = jnp.array([[1.0, 0.1], [-1.0, 0.2]])
        >>> ops.quantize_a2q(kernel, grid, accumulator_bits=16, x_format=x_format).codes.tolist()
        [[64, 10], [-64, 20]]
    """
    rounded = quantize(replicated(kernel), grid)
    format, axes = grid.format, tuple(range(rounded.ndim - 1))
    if not (isinstance(format, Int) and format.signed):
        raise ValueError(f"grid.format must be a signed qjax.Int, got {format}")
    require_within("grid.zero_point", grid.zero_point, 0, 0)
    if math.prod(rounded.shape[:-1]) * -format.min >= 2**31:
        raise ValueError(f"kernel has too many taps to sum as {format}: shape {rounded.shape}")
    reach = reach_of(x_format, x_zero_point)
    if not 2 <= accumulator_bits <= 32 or (limit := Int(accumulator_bits).max // reach) < 1:
        raise ValueError(
            f"accumulator_bits must be at most 32 and hold one product with {x_format}, "
            f"got {accumulator_bits}"
        )

    def surrogate(values: jax.Array, scale: jax.Array) -> jax.Array:
        return values * limit / jnp.maximum(jnp.abs(values / scale).sum(axes), limit)

    # An integer norm is the same in any order of summation, and so are the codes.
    codes = _shrink(rounded.codes, jnp.abs(jnp.int32(rounded.codes)).sum(axes), limit=limit)
    values = lax.stop_gradient(rounded.grid.values(codes))
    carrier = with_gradient_of(surrogate, values, rounded.dequantize(), rounded.scale)
    return QArray(codes, rounded.grid, carrier)


@kernels.elementwise
def _shrink(codes: jax.Array, norm: jax.Array, *, limit: int) -> jax.Array:
    # The margin outweighs float32's rounding, so the new norm is below `limit + 1`.
    factor = jnp.where(norm > limit, (limit + 1) * (1 - 2.0**-21) / jnp.float32(norm), 1)
    return jnp.int32(jnp.float32(codes) * factor).astype(codes.dtype)


def _floats(x: Any) -> jax.Array:
    x = real_values("x", x)
    return jnp.asarray(x, np.float32 if is_integer(x) else x.dtype)


def _estimated(value: jax.Array, x: jax.Array, estimator: Estimator) -> jax.Array:
    if not callable(estimator):
        raise TypeError(f"estimator must be a function, such as ops.approx_sign; got {estimator!r}")
    return with_slope(estimator, value, x)
