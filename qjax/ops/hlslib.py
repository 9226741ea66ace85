"""Layers from FINN's hlslib: pooling by a shift, global sum pooling, and a ReLU with an offset."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.arrays import Array, as_array, as_integers, is_integer, require_within
from qjax.formats import Format, Int
from qjax.ops.entry import op
from qjax.ops.pool import sum_pool
from qjax.ops.requantize import saturate
from qjax.qarray import QArray, straight_through
from qjax.window import Padding, Sizes, Window


def shift_pool(
    x: Array | QArray,
    window_shape: Sizes,
    strides: Sizes,
    padding: Padding = "VALID",
    *,
    shift: int,
    x_format: Format | None = None,
) -> Any:
    """`sum_pool(...) >> shift`: an average that rounds down, with a power of two as its divisor.

    Integers give int32, and floats give whole floats. A `QArray` keeps its scale. The gradient is
    that of the sum over `2**shift`.

    Example:
        >>> ops.shift_pool(jnp.int8([[[-1], [-2], [-3], [-4]]]), 4, 4, shift=2).item()
        -3
    """
    if not isinstance(shift, int | np.integer) or not 0 <= shift <= 31:
        raise ValueError(f"shift must be an int from 0 to 31, got {shift!r}")

    def divide(sums: Any) -> Any:
        if isinstance(sums, QArray):
            surrogate = sums.dequantize() * 2.0**-shift
            return QArray.with_gradient(sums.codes >> shift, sums.grid, surrogate)
        if is_integer(sums):
            return sums >> shift
        return straight_through(jnp.floor(sums * 2.0**-shift), sums * 2.0**-shift)

    return sum_pool(x, window_shape, strides, padding, x_format=x_format, epilogue=divide)


def quant_avg_pool(
    x: Array | QArray, window_shape: Sizes, strides: Sizes, *, in_bits: int, out_bits: int
) -> Any:
    """QONNX's QuantAvgPool2d: `shift_pool`, shifted so that the largest sum fits `out_bits`.

    Example:
        >>> x = jnp.full((1, 2, 2, 1), 15, jnp.int8)
        >>> ops.quant_avg_pool(x, 2, 2, in_bits=4, out_bits=3).item()
        7
    """
    if not 1 <= in_bits <= 31 or out_bits < 1:
        raise ValueError(f"in_bits and out_bits must be from 1 to 31, got {in_bits} and {out_bits}")
    taps = Window.over(_shape(x)[1:-1], window_shape, strides).taps
    shift = average_shift(taps, in_bits, out_bits)
    return shift_pool(x, window_shape, strides, shift=shift, x_format=Int(in_bits + 1))


def average_shift(taps: int, in_bits: int, out_bits: int) -> int:
    """How many low bits a sum of `taps` unsigned values must drop to fit `out_bits`."""
    return max(((2**in_bits - 1) * taps).bit_length() - out_bits, 0)


@op
def global_sum_pool(
    x: Array | QArray, *, zero_point: Any = 0, x_format: Format | None = None
) -> Any:
    """`sum_pool` over whole images: `(batch, *spatial, channels)` to `(batch, channels)`.

    Example:
        >>> ops.global_sum_pool(jnp.full((1, 7, 7, 2), 100, jnp.int8)).tolist()
        [[4900, 4900]]
    """
    spatial = _shape(x)[1:-1]
    sums = sum_pool(x, spatial, 1, zero_point=zero_point, x_format=x_format)
    corner = (slice(None), *[0] * len(spatial))
    if isinstance(sums, QArray):
        return QArray(sums.codes[corner], sums.grid, sums.carrier[corner])
    return sums[corner]


@op
def relu(x: Array | QArray, offset: Any = 0) -> Any:
    """`max(x - offset, 0)`. Integers keep their type, and saturate if `offset` is negative.

    For a `QArray`, `offset` counts codes from the zero point, and the grid stays.

    Example:
        >>> ops.relu(jnp.int8([-128, 5, 127]), 3).tolist()
        [0, 2, 124]
    """
    if isinstance(x, QArray):
        if not isinstance(x.format, Int):
            raise ValueError("x is BIPOLAR, which has no code for 0")
        steps = relu(jnp.int32(x.codes) - x.zero_point, offset)
        surrogate = jnp.where(steps > 0, x.dequantize() - offset * x.scale, 0)
        return QArray.with_gradient(saturate(steps + x.zero_point, x.format), x.grid, surrogate)
    if not is_integer(x := as_array("x", x)):
        return jax.nn.relu(x - offset)
    x, offset = as_integers("x", x), as_integers("offset", offset)
    top = np.iinfo(x.dtype).max
    require_within("offset", offset, -top if np.iinfo(x.dtype).min == 0 else -top - 1, top)
    offset = jnp.int32(offset)
    return (jnp.clip(jnp.int32(x), offset, top + jnp.minimum(offset, 0)) - offset).astype(x.dtype)


def _shape(x: Any) -> tuple[int, ...]:
    return x.shape if isinstance(x, QArray) else as_array("x", x).shape
