"""Max, sum and average pooling on integers, floats and `QArray`s."""

import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels
from qjax.arrays import Array, as_array, as_integers, is_integer, is_traced, require_within
from qjax.formats import INT32, Format, format_of
from qjax.kernels import then
from qjax.ops.binary import PackedBits
from qjax.ops.entry import op
from qjax.ops.pool_gradients import max_surrogate, sum_surrogate
from qjax.ops.quantize import round_float
from qjax.ops.requantize import ROUNDER, ROUNDER_BITS, check_rounding, round_shift, saturate
from qjax.qarray import Grid, QArray, with_gradient_of
from qjax.targets import UnsupportedError
from qjax.window import Padding, Sizes, Window


@op
def max_pool(
    x: Array | QArray | PackedBits,
    window_shape: Sizes,
    strides: Sizes,
    padding: Padding = "VALID",
    *,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """The maximum of each window. Its whole gradient goes to the first element that attains it.

    Args:
        x: `(batch, *spatial, channels)`: integers of any width, floats, a `QArray`, or
            `PackedBits`, whose maximum is an OR of the words.
        window_shape: An int, or one for each spatial dimension.
        strides: Likewise.
        padding: `"SAME"`, `"VALID"` or `(low, high)` pairs. Padded positions never win.
        epilogue: A `jax.numpy` function of the result, as in `conv`.

    Returns:
        `(batch, *output spatial, channels)`, of the same kind as `x`.

    Example:
        >>> ops.max_pool(jnp.int8([[[-3], [-2], [-7]]]), 2, 2, "SAME")[0, :, 0].tolist()
        [-2, -7]
    """
    if isinstance(x, PackedBits):
        words, window = _checked(x.words, window_shape, strides, padding)
        return then(epilogue, PackedBits(_any_set(window, words), x.channels))
    x, window = _checked(x, window_shape, strides, padding)
    if isinstance(x, QArray):
        codes = _reduce(window, "max", None, x.codes, np.array(x.format.min, x.codes.dtype))
        surrogate = functools.partial(max_surrogate, window)
        return then(epilogue, _with_carrier(codes, x.grid, surrogate, x, x.codes, codes))
    if is_integer(x):
        return _reduce(window, "max", epilogue, x, np.array(np.iinfo(x.dtype).min, x.dtype))
    values = lax.stop_gradient(x)
    y = _reduce(window, "max", None, values, np.array(-np.inf, x.dtype))
    return then(
        epilogue, with_gradient_of(functools.partial(max_surrogate, window), y, x, values, y)
    )


@op
def sum_pool(
    x: Array | QArray,
    window_shape: Sizes,
    strides: Sizes,
    padding: Padding = "VALID",
    *,
    zero_point: Any = 0,
    x_format: Format | None = None,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """`Σ (x - zero_point)` over each window. Padded positions add nothing.

    Integers give exact int32 sums, and a `QArray` gives a `QArray` of them. Sums that could pass
    int32 are refused; `x_format` promises that `x` keeps to fewer codes than its dtype holds. The
    other arguments are those of `max_pool`.

    Example:
        >>> ops.sum_pool(jnp.int8([[[100], [100], [7]]]), 2, 1, zero_point=1)[0, :, 0].tolist()
        [198, 105]
    """
    x, window = _checked(x, window_shape, strides, padding)
    zero_point = _zero_point(x, zero_point)
    if isinstance(x, QArray):
        sums = _centred_sums(x.codes, window, zero_point, x.format, None)
        surrogate = functools.partial(sum_surrogate, window)
        return then(epilogue, _with_carrier(sums, Grid(x.scale, 0, INT32), surrogate, x))
    if is_integer(x):
        return _centred_sums(x, window, zero_point, x_format, epilogue)
    return then(epilogue, _float_sums(x, window).astype(x.dtype))


@op
def avg_pool(
    x: Array | QArray,
    window_shape: Sizes,
    strides: Sizes,
    padding: Padding = "VALID",
    *,
    rounding: str | None,
    zero_point: Any = 0,
    count_include_pad: bool | None = None,
    epilogue: kernels.Epilogue | None = None,
) -> Any:
    """`round(Σ (x - zero_point) / count) + zero_point` over each window, exactly.

    The gradient is that of the mean. The other arguments are those of `max_pool`.

    Args:
        rounding: A single rounding of `requantize`. LiteRT's pool is `"half_away"` with
            `zero_point=0`, and finn-hlslib's is `"toward_zero"`. Floats give their plain mean, so
            for them it may be `None`.
        zero_point: The integer that stands for 0. A `QArray` brings its own.
        count_include_pad: Whether padded positions count, as in Flax, or not, as in LiteRT.
            Required if there is padding.

    Example:
        >>> ops.avg_pool(jnp.int8([[[1], [2], [3], [4]]]), 4, 4, rounding="half_away").item()
        3
    """
    x, window = _checked(x, window_shape, strides, padding)
    zero_point = _zero_point(x, zero_point)
    if window.is_padded and count_include_pad is None:
        raise ValueError(
            "count_include_pad is required where there is padding: True divides by the whole "
            "window, as Flax does, and False by the part inside x, as LiteRT does"
        )
    counts = _counts(window, x.shape[1:-1], bool(count_include_pad))
    if not isinstance(x, QArray) and not is_integer(x):
        return then(epilogue, (_float_sums(x, window) / counts).astype(x.dtype))
    check_rounding(str(rounding))
    if not isinstance(x, QArray):
        return _average(window, rounding, epilogue, as_integers("x", x), zero_point, counts)
    if x.format.step != 1:
        raise ValueError("x is BIPOLAR, which has no code for an average; use sum_pool")
    codes = _average(window, rounding, None, x.codes, zero_point, counts)
    return then(
        epilogue, _with_carrier(codes, x.grid, lambda real: sum_surrogate(window, real) / counts, x)
    )


def _checked(x: Any, shape: Sizes, strides: Sizes, padding: Padding) -> tuple[Any, Window]:
    if not isinstance(x, QArray) and (x := as_array("x", x)).dtype == bool:
        raise TypeError("x must hold integers or floats, got bool; cast it or use pack_bits")
    if x.ndim < 3:
        raise ValueError(f"x must have shape (batch, *spatial, channels), got {x.shape}")
    if isinstance(x, QArray) and any(n > 1 for n in jnp.shape(x.scale)[-x.ndim + 1 : -1]):
        raise ValueError(f"x's scale varies within a window: it has shape {jnp.shape(x.scale)}")
    return x, Window.over(x.shape[1:-1], shape, strides, padding)


def _zero_point(x: Any, zero_point: Any) -> Array:
    """The scalar int32 zero point that applies to `x`."""
    if isinstance(x, QArray) or not is_integer(x):
        if is_traced(zero_point) or np.any(zero_point):
            raise ValueError("zero_point is for integer arrays; a QArray brings its own")
        zero_point = x.zero_point if isinstance(x, QArray) else 0
    else:
        require_within("zero_point", zero_point, np.iinfo(x.dtype).min, np.iinfo(x.dtype).max)
    zero_point = as_integers("zero_point", zero_point)
    if zero_point.size != 1:
        raise ValueError(f"zero_point must be a scalar, got shape {zero_point.shape}")
    return zero_point.reshape(()).astype(np.int32)


def _with_carrier(codes: Array, grid: Grid, surrogate: Any, x: QArray, *args: Any) -> QArray:
    """Pooled codes, with the gradient of `surrogate(values of x, *args)`."""
    values = lax.stop_gradient(grid.values(codes))
    return QArray(codes, grid, with_gradient_of(surrogate, values, x.dequantize(), *args))


def _jit_unless_epilogue(function: Any) -> Any:
    """Jits a function whose third argument is an epilogue, for the calls that have none.

    Eager calls then skip tracing. An epilogue is usually a new closure, which would recompile.
    """
    jitted = jax.jit(function, static_argnums=(0, 1, 2))
    return lambda *args: (function if args[2] else jitted)(*args)


@_jit_unless_epilogue
def _reduce(window: Window, reducer: str, epilogue: Any, x: Array, fill: Array) -> Any:
    return kernels.fuse(kernels.Pool(window, reducer), (x, fill), epilogue)


@functools.partial(jax.jit, static_argnums=0)
def _any_set(window: Window, words: Array) -> jax.Array:
    geometry = (1, *window.shape, 1), (1, *window.strides, 1), ((0, 0), *window.padding, (0, 0))
    return lax.reduce_window(words, np.uint8(0), lax.bitwise_or, *geometry)


def _float_sums(x: Array, window: Window) -> jax.Array:
    x = x.astype(jnp.promote_types(x.dtype, jnp.float32))
    sums = _reduce(window, "sum", None, lax.stop_gradient(x), np.zeros((), x.dtype))
    return with_gradient_of(functools.partial(sum_surrogate, window), sums, x)


def _centred_sums(
    x: Array, window: Window, zero_point: Array, format: Format | None, epilogue: Any
) -> Any:
    x = as_integers("x", x)
    if format is not None:
        require_within(f"x, whose x_format is {format},", x, format.min, format.max)
    bounds = format or format_of(x.dtype)
    low, high = bounds.min, bounds.max
    if bounds.bits > 16 and not is_traced(x):
        low, high = int(np.min(x, initial=0)), int(np.max(x, initial=0))
    reach = (
        high - low if is_traced(zero_point) else max(high - int(zero_point), int(zero_point) - low)
    )
    if window.taps * reach > 2**31 - (window.taps > 1):
        raise UnsupportedError(
            f"a sum of {window.taps} values of {bounds} could overflow int32; give x a narrower "
            f"dtype or x_format, or pool in stages"
        )
    if not is_traced(zero_point) and zero_point == 0:
        return _reduce(window, "sum", epilogue, x, zero_point)
    return _offset_sums(window, "sum", epilogue, x, zero_point)


@_jit_unless_epilogue
def _offset_sums(window: Window, reducer: str, epilogue: Any, x: Array, zero_point: Array) -> Any:
    offset = zero_point.reshape(1) * window.taps
    return _reduce(window, reducer, lambda sums: then(epilogue, sums - offset), x, zero_point)


def _counts(window: Window, spatial: tuple[int, ...], include_padding: bool) -> np.ndarray:
    """How many positions each window averages, as int32 that broadcasts against the result."""
    if include_padding or not window.is_padded:
        return np.array([window.taps], np.int32)
    along = []
    for n, count in enumerate(window.output_shape(spatial)):
        start = np.arange(count) * window.strides[n] - window.padding[n][0]
        along.append(
            np.clip(start + window.shape[n], 0, spatial[n]) - np.clip(start, 0, spatial[n])
        )
    return np.maximum(math.prod(np.ix_(*along)), 1).astype(np.int32)[..., None]


@_jit_unless_epilogue
def _average(
    window: Window, rounding: str, epilogue: Any, x: Array, zero_point: Array, counts: Array
) -> Any:
    taps, bits, offset = window.taps, 8 * x.dtype.itemsize, zero_point.reshape(1)
    if taps << min(bits, 17) >= 2**31:
        raise UnsupportedError(
            f"a sum of {taps} values of {x.dtype} could overflow int32; pool in stages"
        )

    def finish(mean: jax.Array) -> Any:
        # A mean never saturates, but a saturating cast compiles to the CPU's pack instructions.
        return then(epilogue, saturate(mean + offset, format_of(x.dtype)))

    def in_floats(sums: jax.Array) -> Any:
        quotient = jnp.float32(sums) / counts.astype(np.float32)
        whole = round_float(quotient, rounding) + ROUNDER
        return finish(lax.bitcast_convert_type(whole, jnp.int32) - ROUNDER_BITS)

    def in_integers(sums: jax.Array, high: Any = 0) -> Any:
        whole, rest = jnp.divmod(sums, counts)
        whole += high << 16
        # Rounding needs only the quotient's sign and parity, and the remainder's guard and sticky
        # bits. `round_shift` runs on a small stand-in that has those.
        is_negative = whole + offset < offset if bits == 32 else whole < 0
        stub = (whole & 1) - 2 * jnp.int32(is_negative)
        quarters = jnp.int32(rest > 0) + jnp.int32(rest >= counts - rest) + (rest > counts - rest)
        return finish(whole - stub + round_shift(4 * stub + quarters, 2, rounding))

    if bits < 32:
        # Below 2**23, a float32 quotient is on the same side of every tie as the true one.
        divide = in_floats if taps << bits <= 2**23 else in_integers
        return _offset_sums(window, "sum", divide, x, zero_point)
    # int32 inputs are summed as two 16-bit halves, each of whose sums fits int32.
    high, rest = jnp.divmod(_offset_sums(window, "sum", None, x >> 16, zero_point >> 16), counts)
    return _offset_sums(
        window,
        "sum",
        lambda low: in_integers((rest << 16) + low, high),
        x & 0xFFFF,
        zero_point & 0xFFFF,
    )
