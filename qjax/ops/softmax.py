"""The integer softmax of TFLite's reference kernels."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from numpy.typing import DTypeLike

from qjax import kernels
from qjax.arrays import Array, as_array, as_integers, is_integer, on_host
from qjax.formats import INT8, Int, format_of
from qjax.ops import fixed_point
from qjax.ops.entry import op
from qjax.ops.quantize import quantize
from qjax.ops.requantize import requantize, saturate
from qjax.ops.tables import interpolated_entries, lookup, table_codes
from qjax.qarray import Grid, QArray, with_gradient_of


@op
def softmax(x: Array | QArray, in_scale: Any = None, *, beta: float = 1.0) -> Any:
    """`softmax(beta * x)` over the last axis, with the codes of LiteRT's reference kernel.

    The result's grid is `softmax_grid(dtype)`, and its gradient is that of the real softmax.

    Args:
        x: int8, uint8 or int16 codes, which give codes of the same type, or a `QArray`, which
            gives a `QArray`. Floats are quantized to int8, and give floats.
        in_scale: The scale of the codes. A `QArray` brings its own.
        beta: A positive factor.

    Example:
        >>> ops.softmax(jnp.int8([0, 0, 11]), 0.1).tolist()
        [-77, -77, 26]
    """
    if isinstance(x, QArray) == (in_scale is not None):
        raise ValueError("in_scale is required for an array, and a QArray brings its own")
    if not isinstance(x, QArray):
        if not is_integer(x := as_array("x", x)):
            return softmax(quantize(x, Grid(in_scale, 0, INT8)), beta=beta).dequantize()
        return softmax_codes(x, softmax_constants(in_scale, beta, table_codes(x).dtype))
    codes = softmax(x.codes, x.scale, beta=beta)
    grid = softmax_grid(codes.dtype)
    values = with_gradient_of(jax.nn.softmax, grid.values(codes), beta * x.dequantize())
    return QArray(codes, grid, values)


def softmax_grid(dtype: DTypeLike) -> Grid:
    """The grid of `softmax`'s result: 256 steps up from the lowest code, or 32,768 up from 0.

    Example:
        >>> ops.softmax_grid(np.int8).zero_point
        -128
    """
    format = format_of(np.dtype(dtype))
    return Grid(2.0**-8, format.min, format) if format.bits == 8 else Grid(2.0**-15, 0, format)


def softmax_constants(
    in_scale: Any, beta: float, dtype: DTypeLike, precision: Any = np.float64
) -> tuple[Array, ...]:
    """The integers that `softmax_codes` needs for codes of `dtype`, derived on the host.

    LiteRT builds the int16 tables with a `precision` of float64, and TFLite Micro with float32.
    """
    scale = Grid(in_scale, 0, INT8).checked("x").scale
    if scale.size != 1 or not beta > 0:
        raise ValueError(f"softmax needs one scale and beta > 0, got {scale.size} and {beta}")

    def derive(scale: np.ndarray) -> tuple[np.ndarray, ...]:
        step = scale.item() * float(np.float32(beta))
        if np.dtype(dtype).itemsize == 1:
            return (_exponentials(step),)
        multiplier, shift = fixed_point.split(step / (10 / 65535))
        return *np.array([[multiplier], [shift]], np.int32), *_int16_tables(precision)

    return on_host(derive, scale)


def softmax_codes(
    x: Array, constants: tuple[Array, ...], dtype: DTypeLike | None = None
) -> jax.Array:
    """The softmax of codes. For 8-bit `x`, `dtype` may ask for all 65,536 codes of int16."""
    x = as_integers("x", x)
    if x.ndim == 0 or x.shape[-1] == 0:
        raise ValueError(f"x must have a last axis that is not empty, got shape {x.shape}")
    return _softmax(format_of(np.dtype(dtype or x.dtype)), x, constants)


@functools.partial(jax.jit, static_argnums=0)
def _softmax(format: Int, x: jax.Array, constants: tuple[jax.Array, ...]) -> jax.Array:
    of_row = functools.partial(_softmax8, format) if x.dtype.itemsize == 1 else _softmax16
    return kernels.pointwise(lambda x: of_row(distances(x), *constants), x)


def distances(x: jax.Array) -> jax.Array:
    """How far each code is below the largest in its row, as int32."""
    raised = jnp.int32(x) - np.iinfo(x.dtype).min
    return jnp.int32(kernels.row_max(jnp.uint32(raised))) - raised


@functools.lru_cache(maxsize=256)
def _exponentials(step: float) -> np.ndarray:
    """`exp(-step * d)` for each distance `d` from the largest code; 0 where TFLite skips it."""
    multiplier, shift = fixed_point.split(min(step * 2**26, fixed_point.ONE))
    distance = np.arange(256)
    counts = distance <= 31 * 2.0 ** (shift - 5)
    scaled = fixed_point.times(-distance * counts << max(31 - shift, 0), multiplier)
    return fixed_point.exp_on_negatives(scaled >> max(shift - 31, 0), 5) * counts


@functools.cache
def _int16_tables(precision: Any) -> tuple[np.ndarray, ...]:
    """`exp(x)` from -10 to 0, and `1 / (1 + x)` from 0 to 1."""
    int16 = Int(16)

    def build(function: Any, span: int, zero_point: int) -> np.ndarray:
        in_grid = Grid(precision(span) / 65535, zero_point, int16)
        entries = interpolated_entries(
            function, precision, in_grid, Grid(precision(2) / 65535, 0, int16)
        )
        return np.minimum(entries, int16.max).astype(np.int16)

    return build("exp", 10, int16.max), build(lambda x: 1 / (1 + precision(x)), 1, int16.min)


def _row_sums(terms: jax.Array) -> jax.Array:
    """Sums that saturate. TFLite's would wrap, on rows whose probabilities all round to 0."""
    return jnp.int32(kernels.row_sum(jnp.uint32(terms)))


def _softmax8(format: Int, distance: jax.Array, table: jax.Array) -> jax.Array:
    exponentials = kernels.take(table, distance)
    sums = _row_sums((exponentials >> 11) + 1 >> 1)
    # Normalizes the sum to [1, 2), as gemmlowp's reciprocal needs.
    headroom = lax.clz(sums)
    reciprocal = fixed_point.one_over_one_plus(sums << headroom & fixed_point.ONE)
    shift = jnp.minimum(42 - format.bits - headroom, 31)
    halves = fixed_point.times(reciprocal, exponentials) >> shift
    return saturate(halves + (1 + 2 * format.min) >> 1, format)


def _softmax16(
    distance: jax.Array,
    multiplier: jax.Array,
    shift: jax.Array,
    exp: jax.Array,
    reciprocal: jax.Array,
) -> jax.Array:
    options: Any = {"rounding": "double", "zero_point": 32767, "format": Int(16)}
    exponentials = jnp.int32(lookup(requantize(-distance, multiplier, shift, **options), exp))
    sums = _row_sums(exponentials)
    headroom = lax.clz(sums)
    # The sum is normalized to [1, 2), and then mapped to the int16 input of the reciprocal table.
    fraction = ((sums << headroom - 1 >> 13) + 1 >> 1) - 98304
    factor = jnp.int32(lookup(saturate(fraction, Int(16)), reciprocal))
    return jnp.int16(jnp.clip((exponentials * factor >> 30 - headroom) + 1 >> 1, 0, 32767))
