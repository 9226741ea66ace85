"""Rounding a kernel. Its scales follow from its values, with the same bits on every platform."""

import functools
import math
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import lax
from jax.typing import ArrayLike

from qjax import kernels, ops
from qjax.formats import BIPOLAR, Format
from qjax.layers.ranges import clip_ratio
from qjax.qarray import Grid, QArray

# An all-zero feature still needs a positive scale, and one whose products stay normal floats.
_TINY = 2.0**-40


class Budget(NamedTuple):
    """An accumulator's width and the inputs that it sums, as `ops.quantize_a2q` takes them."""

    accumulator_bits: int
    x_format: Format
    x_zero_point: int


@functools.partial(jax.jit, static_argnums=(1, 2))
def quantize_kernel(
    kernel: jax.Array, format: Format, budget: Budget | None = None, signs: ArrayLike = 1.0
) -> QArray:
    """The codes of `kernel * signs`, with one scale for each feature and no carrier."""
    kernel = lax.stop_gradient(kernel).astype(jnp.float32)
    sizes = jnp.abs(kernel).reshape(-1, kernel.shape[-1])
    top = jnp.maximum(sizes.max(0), _TINY)
    if format.bits < 8:
        top = jnp.minimum(top, _typical_top(format, sizes, top))
    half_span = format.max if format.bits >= 8 else (format.max - format.min) / 2
    grid = Grid(kernels.multiply(top, jnp.float32(1 / half_span)), 0, format)
    if budget:
        grid = _coarsened(kernel * signs, grid, budget)
    signs = lax.stop_gradient(signs)
    return QArray(kernels.pointwise(lambda x: ops.quantize_codes(x * signs, grid), kernel), grid)


def _coarsened(kernel: jax.Array, grid: Grid, budget: Budget) -> Grid:
    """The finest grid on which A2Q has nothing to shrink, so that the weights keep their size."""

    def on(bits: jax.Array) -> Grid:
        return Grid(lax.bitcast_convert_type(bits, jnp.float32), 0, grid.format)

    # Positive floats are in the order of their bits. At the upper end every code is 0.
    def bisect(step: jax.Array, bits: jax.Array) -> jax.Array:
        finer = bits - (1 << 27 >> step)
        shrunk = ops.quantize_a2q(kernel, on(finer), **budget._asdict()).codes
        fits = (shrunk == ops.quantize_codes(kernel, on(finer))).reshape(-1, len(bits)).all(0)
        return jnp.where(fits, finer, bits)

    finest = lax.bitcast_convert_type(grid.scale, jnp.int32)
    return on(lax.fori_loop(0, 12, bisect, finest + (1 << 28) - (1 << 16)))


def _typical_top(format: Format, sizes: jax.Array, top: jax.Array) -> jax.Array:
    """The largest value worth a code, given each feature's sizes and their maximum."""
    power = lax.bitcast_convert_type(top, jnp.int32) & 0x7F800000
    relative = sizes * lax.bitcast_convert_type(0x7F000000 - power, jnp.float32)
    unit = 2.0 ** (28 - math.ceil(math.log2(len(sizes))))

    def total(terms: jax.Array) -> jax.Array:
        # A sum of floats would depend on its order.
        return jnp.maximum((terms * unit).astype(jnp.int32).sum(0), 1).astype(jnp.float32)

    if format == BIPOLAR:
        typical, factor = total(relative), 1 / (unit * len(sizes))
    else:
        # Σw² / Σ|w| is π/2 times the mean size of a Gaussian. Unlike the mean, it does not
        # shrink for a pruned kernel or for one with a dominant tap.
        typical = kernels.pointwise(jnp.divide, total(relative * relative), total(relative))
        factor = clip_ratio(format) * 2 / math.pi
    return kernels.multiply(typical, jnp.float32(factor)) * lax.bitcast_convert_type(
        power, jnp.float32
    )
