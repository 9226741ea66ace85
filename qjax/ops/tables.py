"""Lookup tables, built on the host with each tool's own arithmetic."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax import kernels, targets
from qjax.arrays import Array, as_array, as_integers, is_integer, is_traced, namespace
from qjax.explicit import replicated
from qjax.formats import INT8, Int, format_of
from qjax.ops.entry import op
from qjax.ops.fixed_point import round_away
from qjax.ops.functions import RealFunction, fill_on_host, on_device, on_numpy
from qjax.ops.quantize import quantize
from qjax.promotion import standard_promotion
from qjax.qarray import Grid, QArray, with_gradient_of

RULES = ("litert", "onnxruntime", "vela-legacy")


@standard_promotion
def make_lut(function: RealFunction, in_grid: Grid, out_grid: Grid, *, rule: str) -> Array:
    """The table that takes codes on `in_grid` through `function` to codes on `out_grid`.

    It is built on the host, by callback if a scale is traced. Where `function` gives NaN, the
    table holds the lowest code.

    Args:
        function: `"exp"`, `"log"`, `"rsqrt"`, `"sigmoid"`, `"tanh"`, `"gelu"`, `"gelu_tanh"`,
            `"silu"`, or any Python function of one float.
        in_grid: A single scale, and a format of up to 16 bits.
        out_grid: Likewise. A 16-bit input needs `Int(16)` here.
        rule: Whose arithmetic to follow. `"litert"` works in float32 and multiplies by the
            reciprocal of the output scale. `"onnxruntime"` divides, with ties to even.
            `"vela-legacy"` is Vela's Python core, which evaluates in float64.

    Returns:
        256 entries for an 8-bit dtype, from its lowest code up. For int16, 513 entries to
        interpolate between, each corrected for the error at the midpoint.

    Example:
        >>> grid = qjax.Grid(1 / 16, 0, qjax.Int(8))
        >>> ops.make_lut(lambda x: x * x, grid, grid, rule="litert")[[128, 136, 255]].tolist()
        [0, 4, 127]
    """
    if rule not in RULES:
        raise ValueError(f"rule must be one of {', '.join(RULES)}; got {rule!r}")
    in_grid, out_grid = in_grid.checked("in_grid"), out_grid.checked("out_grid")
    for name, grid in {"in_grid": in_grid, "out_grid": out_grid}.items():
        if grid.scale.size > 1 or grid.zero_point.size > 1 or grid.format.bits > 16:
            raise ValueError(f"{name} must have one scale, one zero point and at most 16 bits")
    if not isinstance(out_grid.format, Int):
        raise ValueError("out_grid must not be BIPOLAR; use multithreshold")
    if in_grid.format.bits > 8 and not in_grid.format.dtype == out_grid.format.dtype == np.int16:
        raise ValueError(
            f"a table from more than 8 bits needs signed formats of 9 to 16 bits on both sides; "
            f"in_grid is {in_grid.format} and out_grid is {out_grid.format}"
        )
    if in_grid.format.bits > 8 and not is_traced(out_grid.zero_point) and out_grid.zero_point:
        raise ValueError("out_grid.zero_point must be 0, since interpolated tables never add it")
    return fill_on_host(functools.partial(_build, rule), function, in_grid, out_grid)


@op
def lookup(x: Array, table: Array) -> jax.Array:
    """Takes codes through a table from `make_lut`, interpolating for int16 as LiteRT does.

    Args:
        x: int8, uint8 or int16 codes of any shape.
        table: 256 entries for 8-bit codes, or 513 of int16.

    Example:
        >>> ops.lookup(jnp.int8([-128, 0]), np.arange(256, dtype=np.uint8)).tolist()
        [0, 128]
    """
    x, table = table_codes(x), as_integers("table", table)
    if table.shape != ((length := 256 if x.dtype.itemsize == 1 else 513),):
        raise ValueError(f"table must have shape ({length},) for {x.dtype} x, got {table.shape}")
    if length == 256:
        return _look_up(x, table)
    if table.dtype != np.int16:
        raise TypeError(f"table must be int16 for int16 x, got {table.dtype}")
    return _interpolate(x, table)


@standard_promotion
def pack_lut(table: Array, *, borrow: bool = False) -> Array:
    """The 512 uint32 words of an int16 table: the slope in the top half, the base in the bottom.

    With `borrow`, the base is added as a signed number, as in Vela's Python core. A negative base
    then takes 1 from the slope.

    Example:
        >>> hex(ops.pack_lut(np.arange(-3, 1023, 2, dtype=np.int16))[0])
        '0x2fffd'
    """
    table = replicated(as_integers("table", table))
    if table.shape != (513,):
        raise ValueError(f"table must have shape (513,), got {table.shape}")
    table = namespace(table).asarray(table, np.int32)
    base = table[:-1] if borrow else table[:-1] & 0xFFFF
    return ((table[1:] - table[:-1] << 16) + base).astype(np.uint32)


@op
def apply_lut(x: QArray, function: RealFunction, out_grid: Grid, *, rule: str) -> QArray:
    """`function` of a `QArray` by table, with the gradient of the real function.

    The arguments are those of `make_lut`; to differentiate, JAX must be able to trace `function`.
    The gradient is zero where the output saturates, and reaches `out_grid.scale` as in `quantize`.

    Example:
        >>> x = ops.quantize(jnp.array([0.0, 9.0]), qjax.Grid(0.1, 0, qjax.Int(8)))
        >>> grid = qjax.Grid(1 / 256, -128, qjax.Int(8))
        >>> ops.apply_lut(x, "sigmoid", grid, rule="litert").codes.tolist()
        [0, 127]
    """
    if not isinstance(x, QArray):
        raise TypeError(f"x must be a QArray, got {type(x).__name__}; see quantize and lookup")
    codes = lookup(x.codes, make_lut(function, x.grid, out_grid, rule=rule))
    if x.format.bits > 8:
        codes = jnp.clip(codes, out_grid.format.min, out_grid.format.max)
    out_grid = out_grid.checked("out_grid")
    values = lax.stop_gradient(out_grid.values(codes))
    surrogate = functools.partial(_surrogate, on_device(function))
    return QArray(
        codes, out_grid, with_gradient_of(surrogate, values, x.dequantize(), values, out_grid)
    )


@op
def lut_exp(
    x: Array | QArray,
    in_scale: Any,
    out_scale: Any,
    *,
    target: str | targets.Target,
    in_zero_point: Any = 0,
    out_zero_point: Any = 0,
) -> Any:
    """The exponential by table, with the codes that `target` gives.

    Args:
        x: int8, uint8 or int16 codes, which give codes of the same type. A `QArray` is brought to
            the input grid and gives a `QArray`. Floats are quantized to int8, and give floats.
        in_scale: The scale of the input codes.
        out_scale: The scale of the output codes.
        target: A target, or `"vela-legacy"` for Vela's Python core.
        in_zero_point: The input code that stands for 0.
        out_zero_point: The output code that stands for 0; it must be 0 for int16.

    Example:
        >>> ops.lut_exp(jnp.int8([0, 16]), 1 / 16, 1 / 32, target="tflite-micro").tolist()
        [32, 87]
    """
    rule = "vela-legacy" if target == "vela-legacy" else targets.get(target).table
    if isinstance(x, QArray):
        format = x.format
    elif is_integer(x := as_array("x", x)):
        format = format_of(table_codes(x).dtype)
    else:
        format = INT8
    in_grid, out_grid = (
        Grid(in_scale, in_zero_point, format),
        Grid(out_scale, out_zero_point, format),
    )
    if not isinstance(x, QArray) and is_integer(x):
        return lookup(x, make_lut("exp", in_grid, out_grid, rule=rule))
    y = apply_lut(quantize(x, in_grid), "exp", out_grid, rule=rule)
    return y if isinstance(x, QArray) else y.dequantize()


def table_codes(x: Any) -> Array:
    """Checks that `x` has a dtype that lookup tables take."""
    x = as_integers("x", x)
    if x.dtype not in (np.int8, np.uint8, np.int16):
        raise TypeError(f"x must hold int8, uint8 or int16 codes, got {x.dtype}")
    return x


@jax.jit
def _look_up(x: jax.Array, table: jax.Array) -> jax.Array:
    return kernels.pointwise(lambda x: kernels.take(table, jnp.int32(x) - np.iinfo(x.dtype).min), x)


@jax.jit
def _interpolate(x: jax.Array, table: jax.Array) -> jax.Array:
    words = pack_lut(table)

    def interpolate(x: jax.Array) -> jax.Array:
        x = jnp.int32(x)
        word = jnp.int32(kernels.take(words, (x >> 7) + 256))
        return jnp.int16(word + ((word >> 16) * (x & 127) + 64 >> 7))

    return kernels.pointwise(interpolate, x)


def _surrogate(function: Callable[..., Any], x: jax.Array, y: jax.Array, grid: Grid) -> jax.Array:
    """`function(x)` through a quantizer whose result is `y`."""
    low, high = (
        lax.stop_gradient(grid.values(np.array(code)))
        for code in (grid.format.min, grid.format.max)
    )
    real, half = lax.stop_gradient(function(x)), lax.stop_gradient(grid.scale) / 2
    passes = (real >= low - half) & (real <= high + half)
    # The double `where`: an infinite derivative in the saturated region, times zero, would be NaN.
    inside = jnp.where(passes, function(jnp.where(passes, x, lax.stop_gradient(x))), 0)
    return inside + lax.stop_gradient((y - inside) / grid.scale) * grid.scale


def _build(rule: str, function: RealFunction, *grids: Grid) -> np.ndarray:
    # Tables of named functions are cached. A user's function may have state, so its table is not.
    fill = _fill if isinstance(function, str) else _fill.__wrapped__
    return fill(function, rule, *jax.tree.map(lambda value: value.flat[0], grids)).copy()


@functools.lru_cache(maxsize=256)
def _fill(function: RealFunction, rule: str, in_grid: Grid, out_grid: Grid) -> np.ndarray:
    format = out_grid.format
    with np.errstate(all="ignore"):
        if in_grid.format.bits <= 8:
            entries = _direct_entries(function, rule, in_grid, out_grid)
        else:
            precision = np.float64 if rule == "vela-legacy" else np.float32
            entries = interpolated_entries(function, precision, in_grid, out_grid)
    return np.fmin(np.fmax(entries, format.min), format.max).astype(format.dtype)


def _direct_entries(function: RealFunction, rule: str, in_grid: Grid, out_grid: Grid) -> np.ndarray:
    codes = np.arange(256) + np.iinfo(in_grid.format.dtype).min
    precision = np.float64 if rule == "vela-legacy" else np.float32
    x = in_grid.scale * (codes - in_grid.zero_point).astype(precision)
    y = on_numpy(function, precision)(x).astype(np.float32)
    if rule == "litert":
        steps = round_away(y * (1 / out_grid.scale))
    elif rule == "onnxruntime":
        steps = np.round(y / out_grid.scale)
    else:
        steps = np.trunc(y / out_grid.scale + np.copysign(np.float32(0.5), y))
    return steps + out_grid.zero_point


def interpolated_entries(
    function: RealFunction, precision: Any, in_grid: Grid, out_grid: Grid
) -> np.ndarray:
    """The 513 entries of an int16 table before they are clipped, computed in `precision`."""
    (low, high), (bottom, top) = (
        precision(grid.scale) * precision(np.array([-32768, 32767]) - grid.zero_point)
        for grid in (in_grid, out_grid)
    )

    def evaluate(x: np.ndarray) -> np.ndarray:
        y = on_numpy(function, precision)(x)
        if function in ("log", "rsqrt"):
            return np.where(x > 0, y, bottom if function == "log" else top)
        return y

    step, gain = (high - low) / 512, 65536 / (top - bottom)
    points = low + np.arange(513, dtype=precision) * step
    values, middles = evaluate(points) * gain, evaluate(points[:-1] + step / 2) * gain
    samples = round_away(values[:-1])
    # Each entry is biased by half of the interpolation error at its segment's midpoint.
    error = round_away((values[1:] + samples) / 2) - round_away(middles)
    if precision == np.float32:
        # Where the function overflows, LiteRT's entries are the lowest code and then 0.
        corrected = np.nan_to_num(samples - round_away(error / 2))
    else:
        corrected = samples - np.where(np.isfinite(error), round_away(error / 2), 0)
    return np.append(corrected, round_away(evaluate(np.array([high])) * gain))
