"""Each runtime's activation functions, in NumPy, for filling tables."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from qjax import ops
from qjax.formats import Format
from qjax.ops.fixed_point import round_away, split
from qjax.ops.functions import NAMED, RealFunction, on_numpy
from qjax.ops.softmax import softmax_grid
from qjax.qarray import Grid
from qjax.steps import host, sigmoids
from qjax.steps.host import Activation
from qjax.targets import Target, are_bytes

CLIPS: dict[str, Activation] = {
    "relu": (0, math.inf),
    "relu6": (0, 6),
    "relu_n1_to_1": (-1, 1),
    "relu_0_to_1": (0, 1),
}
_SIGMOIDS = ("sigmoid", "tanh")


def codes(
    target: Target, function: RealFunction, alpha: float, q: np.ndarray, x: Grid, out: Grid
) -> np.ndarray:
    """The target's results for the codes `q`, before they are clipped to the output's format."""
    kernels, slope = target.elementwise, np.float32(alpha if function == "leaky_relu" else 1)
    if kernels == "mlas" and function in _SIGMOIDS:
        return host.quantize(target.quantize, sigmoids.of_mlas(function, host.values(q, x)), out)
    is_exact = function in (*CLIPS, "identity", "leaky_relu", "silu")
    is_narrowing = x.format.bits > 8 >= out.format.bits
    # No TFLite kernel narrows a smooth function, so files hold that table whole.
    if target.file != "tflite" or (is_narrowing and not is_exact):
        return host.quantize(target.quantize, _real(function, slope)(host.values(q, x)), out)

    offsets, is_byte = q - x.zero_point, x.format.bits <= 8
    is_delegated = kernels == "xnnpack" and is_byte and x.format.dtype == out.format.dtype
    if function in ("identity", "leaky_relu"):
        slopes = np.where(offsets < 0, slope, np.float32(1))
        if is_delegated and fits_xnnpack(x, out, slope):
            factors = np.rint(x.scale / out.scale * slopes * 256).astype(np.int64)
            return host.shift_up(offsets * factors, 8) + out.zero_point
        return host.scale_twice(offsets, np.float64(x.scale) * slopes / out.scale) + out.zero_point
    if function == "relu6" and kernels == "micro":
        return np.clip(q, *host.bounds("half_away", CLIPS["relu6"], x))
    if function in CLIPS:
        scaled = host.scale_twice(offsets, np.float64(x.scale) / out.scale) + out.zero_point
        return np.clip(scaled, *host.bounds("half_away", CLIPS[function], out))
    if function == "silu":
        return _silu(target, q, x, out)
    if function == "hard_swish" and are_bytes(x.format, out.format):
        return _hard_swish(offsets, x, out)
    if function in _SIGMOIDS and not is_byte:
        return sigmoids.of_words(function, q, x)
    if function in _SIGMOIDS and kernels == "micro":
        return sigmoids.of_bytes(function, offsets, x)
    if function in (*_SIGMOIDS, "elu") and is_delegated:
        real = on_numpy(function, np.float64) if function == "sigmoid" else _real(function, slope)
        steps = np.float32(real(host.values(q, x))) * (1 / out.scale)
        return np.rint(steps + np.float32(out.zero_point))
    if function in ("hard_swish", "elu"):
        steps = _real(function, slope)(host.values(q, x)) * (1 / out.scale)
        return round_away(steps) + out.zero_point
    return np.take(
        ops.make_lut(function, x, out, rule=target.table), q - np.iinfo(x.format.dtype).min
    )


def interpolates(target: Target, function: RealFunction, x: Format, out: Format) -> bool:
    """Whether the target interpolates between 513 entries."""
    is_smooth = callable(function) or function in NAMED.keys() - {*_SIGMOIDS, "silu"}
    return target.file == "tflite" and min(x.bits, out.bits) > 8 and is_smooth


def unit_grid(format: Format, *, signed: bool = False) -> Grid:
    """The grid on which TFLite puts values in [0, 1), or in [-1, 1) if `signed`."""
    grid = softmax_grid(format.dtype)
    return Grid(2.0**-7, 0, grid.format) if signed and format.bits <= 8 else grid


def check(target: Target, name: str | None, alpha: float, x: Grid, out: Grid) -> None:
    """Refuses the scales at which `codes` is not what the target computes."""
    if target.file != "tflite":
        return
    is_free = name == "tanh" and x.format.bits <= 8 and target.elementwise != "micro"
    if name in _SIGMOIDS and not is_free:
        require_grid(target, name, out, unit_grid(out.format, signed=name == "tanh"))
    is_stock_word = target.elementwise == "xnnpack" and x.format.bits > 8
    if name in (*_SIGMOIDS, "silu") and is_stock_word and sigmoids.whole_factor(name, x):
        raise target.refusal(f"16-bit {name} at input scale {x.scale}")
    if name == "hard_swish" and are_bytes(x.format, out.format) and x.scale / 128 / out.scale >= 1:
        raise target.refusal("hard_swish whose input scale is 128 times its output's or more")
    if name == "identity" and target.elementwise == "xnnpack" and out.format.bits <= 8:
        # LiteRT's own kernel rounds ties one way in its vector loop and another in the remainder.
        is_delegated = x.format.dtype == out.format.dtype and fits_xnnpack(x, out, 1)
        if not is_delegated and x.scale < out.scale:
            raise target.refusal(f"requantizing from scale {x.scale} to {out.scale}")


def require_grid(target: Target, name: str, out: Grid, fixed: Grid) -> None:
    if not (np.isclose(out.scale, fixed.scale, 1e-3, 0) and out.zero_point == fixed.zero_point):
        raise target.refusal(
            f"{name} with output scale {out.scale} and zero point {out.zero_point}; "
            f"they must be {fixed.scale} and {fixed.zero_point}"
        )


def _real(function: RealFunction, slope: Any) -> Callable[[np.ndarray], np.ndarray]:
    """The function on float32 values."""
    if function in CLIPS:
        return lambda x: np.clip(x, *CLIPS[function])
    if function in ("identity", "leaky_relu"):
        return lambda x: np.where(x >= 0, x, x * slope)
    if function == "hard_swish":
        return lambda x: x * np.clip(x * np.float32(1 / 6) + 0.5, 0, 1)
    if function == "elu":
        return lambda x: np.where(x >= 0, x, np.float32(np.expm1(np.float64(np.minimum(x, 0)))))
    return on_numpy(function, np.float32)


def fits_xnnpack(x: Grid, out: Grid, slope: Any) -> bool:
    """XNNPACK's multipliers have 8 fraction bits. It leaves other ratios to LiteRT's kernels."""
    ratios = np.abs([x.scale / out.scale, x.scale / out.scale * slope])
    return bool(ratios.min() >= 2**-8 and ratios.max() <= 128)


def _silu(target: Target, q: np.ndarray, x: Grid, out: Grid) -> np.ndarray:
    """TFLite has no such operator: the converter writes a logistic function and a product."""
    unit = host.typed(unit_grid(x.format))
    gate = np.clip(codes(target, "sigmoid", 0, q, x, unit), unit.format.min, unit.format.max)
    product = (q - x.zero_point) * (gate.astype(np.int64) - unit.zero_point)
    ratio = x.scale * unit.scale / out.scale
    if target.elementwise == "xnnpack" and x.format.bits <= 8:
        return np.rint(np.float32(product) * ratio) + out.zero_point
    return host.scale_twice(product, np.float64(x.scale) * unit.scale / out.scale) + out.zero_point


def _hard_swish(offsets: np.ndarray, x: Grid, out: Grid) -> np.ndarray:
    """TFLite's, in 16-bit fixed point."""

    def saturated(value: np.ndarray) -> np.ndarray:
        return np.clip(value, -(2**15), 2**15 - 1)

    fine, fine_scale = offsets << 7, x.scale / 128
    multiplier, shift = split(fine_scale / np.float32(3 / 32768))
    left, right = max(30 - shift, 0), max(shift - 31, 0)
    gate = host.shift_up(saturated(fine << left) * host.shorten(multiplier), 15)
    gate = saturated(2 * gate) if shift < 31 else host.shift_away(gate, right)
    multiplier, shift = split(fine_scale / out.scale)
    product = (gate + 2**15 >> 1) * host.shift_up(fine * host.shorten(multiplier), 15)
    truncated = np.sign(product) * (np.abs(product) >> 15)
    return host.shift_away(truncated, max(shift - 31, 0)) + out.zero_point
