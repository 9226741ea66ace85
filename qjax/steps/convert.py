"""Steps from floats to codes, from codes to floats, and from codes on one grid to another."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import ops, targets
from qjax.arrays import namespace, on_host
from qjax.formats import INT32, Format, Int
from qjax.qarray import Grid
from qjax.steps import host
from qjax.steps.base import Elementwise, Ruled, static
from qjax.steps.host import UNBOUNDED, Activation
from qjax.steps.rescale import Rescale, as_operand, rounded_quotient
from qjax.steps.unary import Table
from qjax.targets import Target


class Quantize(Elementwise):
    """Floats to codes on `grid`, by one of the targets' `quantize` rules.

    Example:
        >>> grid = qjax.Grid(1.0, 0, qjax.Int(8))
        >>> qjax.steps.Quantize.build("tflite-micro", grid)(np.float32([0.5, -2.5])).tolist()
        [1, -3]
    """

    grid: Grid
    rule: str = static()
    rounding: str = static()

    @classmethod
    def build(cls, target: str | Target, out: Grid, *, rounding: str | None = None) -> "Quantize":
        """`rounding` replaces the target's own, as QONNX's quantizers may."""
        target = targets.get(target)
        # A .tflite file may take uint8 or int32 codes, which it requantizes at once.
        if target.file != "tflite" or out.format not in (Int(8, signed=False), Int(32)):
            target.require(out.format)
        own = "half_away" if target.quantize == "half_away" else "half_even"
        return cls(_as_operands(out), target.quantize, rounding or own)

    def apply(self, x: Any) -> jax.Array:
        grid, scale = self.grid, jnp.asarray(self.grid.scale)
        if self.rule == "offset_first":
            x, grid = x / scale + jnp.float32(grid.zero_point), Grid(1.0, 0, grid.format)
        elif self.rule == "reciprocal":
            steps = x * (1 / scale)
            if grid.format.dtype == np.int16:
                # XNNPACK leaves these to LiteRT's kernel, which divides past its last block of 8.
                rest = rounded_quotient(x, scale, ties_away=True)
                steps = jnp.where(host.in_blocks(x.shape, 8), steps, jnp.float32(rest))
            x, grid = steps, Grid(1.0, grid.zero_point, grid.format)
        return ops.quantize_codes(x, grid, rounding=self.rounding)


class Dequantize(Elementwise):
    """Codes on `grid`, which may have a scale for each channel, to float32."""

    grid: Grid

    @classmethod
    def build(cls, x: Grid) -> "Dequantize":
        """Every target dequantizes alike."""
        return cls(_as_operands(x))

    def apply(self, x: Any) -> jax.Array:
        return self.grid.values(x)


class Requantize(Ruled):
    """The same real values as codes on another grid.

    Example:
        >>> fine, coarse = qjax.Grid(0.25, 0, qjax.Int(8)), qjax.Grid(1.0, 5, qjax.Int(8))
        >>> qjax.steps.Requantize.build("onnxruntime", fine, coarse)(np.int8([2, 6])).tolist()
        [5, 7]
    """

    @classmethod
    def build(cls, target: str | Target, x: Grid, out: Grid) -> "Requantize":
        """TFLite's QUANTIZE on codes, or ONNX's dequantizer followed by a quantizer."""
        target = targets.get(target)
        if target.file == "tflite" and max(x.format.bits, out.format.bits) > 8:
            rule = Rescale.build(
                target, "double", lambda x, y: np.float64(x) / y, (x, out), offset=x.zero_point
            )
            return cls(rule)
        return cls(Table.build(target, "identity", x, out).rule)

    @classmethod
    def by_shift(cls, shift: int, rounding: str, format: Int) -> "Requantize":
        """`clip(round(x / 2**shift))`, as QONNX's Trunc and QuantAvgPool2d compute it."""
        return cls(Rescale(as_operand(1), as_operand(shift), as_operand(0), rounding, format))


class Threshold(Elementwise):
    """`out_bias + out_scale * (how many thresholds x * signs has reached)`.

    Attributes:
        thresholds: `(channels, count)` or `(1, count)`; int32, or float32 for a float input.
        format: The result's format. By default its codes are counted from the lowest.
        signs: -1 for each channel whose codes fall as `x` rises and +1 for the rest, or `None`.

    Example:
        >>> qjax.steps.Threshold(np.int32([[0, 10]]), qjax.TERNARY)(np.int32([[-5], [10]])).tolist()
        [[-1], [1]]
    """

    thresholds: Any
    format: Format = static()
    signs: Any = None
    out_scale: int | None = static(default=None)
    out_bias: int | None = static(default=None)

    @classmethod
    def build(
        cls,
        gain: Any,
        offset: Any,
        out: Grid,
        reach: int,
        *,
        activation: Activation = UNBOUNDED,
    ) -> "Threshold":
        """Quantizes `sums * gain + offset` onto `out`, for integer sums within `±reach`.

        `gain` and `offset` are scalars or have one value for each channel.
        """

        if reach >= INT32.max:
            raise targets.UnsupportedError(f"sums of up to {reach} could overflow int32")

        def fold(gain: np.ndarray, offset: np.ndarray, out: Grid) -> tuple[Any, Any]:
            def codes(sums: np.ndarray) -> np.ndarray:
                real = np.clip(
                    sums * np.float64(np.float32(gain)) + np.float32(offset), *activation
                )
                return host.quantize("offset_first", real, host.typed(out))

            channels = max(gain.size, offset.size, out.scale.size)
            return ops.fold_thresholds(codes, -reach, reach, out.format, channels)

        return cls._signed(*on_host(fold, gain, offset, out), out.format)

    @classmethod
    def of_function(
        cls, function: Callable[..., np.ndarray], reach: int, format: Format, channels: int
    ) -> "Threshold":
        """Equals a NumPy function from sums `(n, channels)` to codes, monotone in each channel."""
        return cls._signed(*ops.fold_thresholds(function, -reach, reach, format, channels), format)

    @classmethod
    def _signed(cls, thresholds: Any, signs: Any, format: Format) -> "Threshold":
        is_rising = namespace(signs) is np and np.all(signs > 0)
        return cls(thresholds, format, None if is_rising else signs)

    def apply(self, x: Any) -> jax.Array:
        scale = self.format.step if self.out_scale is None else self.out_scale
        bias = self.format.min if self.out_bias is None else self.out_bias
        if self.signs is not None:
            x = x * self.signs.astype(jnp.promote_types(x.dtype, np.int32))
        return ops.multithreshold(x, self.thresholds, scale, bias, dtype=self.format.dtype)


def _as_operands(grid: Grid) -> Grid:
    scale = namespace(grid.scale).array(grid.scale, np.float32, ndmin=1)
    return Grid(scale, as_operand(grid.zero_point), grid.format)
