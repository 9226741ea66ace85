"""Maxima, sums and averages over windows and over whole axes."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import kernels, ops, targets
from qjax.arrays import is_traced, on_host
from qjax.formats import Format
from qjax.ops.fixed_point import split
from qjax.qarray import Grid
from qjax.steps import host
from qjax.steps.base import Step, static
from qjax.steps.rescale import FloatLine, Rescale, as_operand
from qjax.targets import Target, are_bytes
from qjax.window import Padding, Sizes, Window


class Pool(Step):
    """What the windowed steps share. The three arguments are those of `ops.max_pool`."""

    window_shape: Sizes = static()
    strides: Sizes = static()
    padding: Padding = static(default="VALID")
    takes_epilogue = True

    def window(self, spatial: Sequence[int]) -> Window:
        """The geometry, resolved for an input of that spatial shape."""
        return Window.over(spatial, self.window_shape, self.strides, self.padding)


class MaxPool(Pool):
    """The maximum of codes, sums or floats, which every target computes alike."""

    def __call__(self, x: Any, epilogue: kernels.Epilogue | None = None) -> jax.Array:
        return ops.max_pool(x, self.window_shape, self.strides, self.padding, epilogue=epilogue)


class SumPool(Pool):
    """The sum of `x - zero_point`, as int32 or float32. `x_format` bounds int32 inputs."""

    zero_point: Any = 0
    x_format: Format | None = static(default=None)

    def __call__(self, x: Any, epilogue: kernels.Epilogue | None = None) -> jax.Array:
        geometry = (self.window_shape, self.strides, self.padding)
        return ops.sum_pool(
            x, *geometry, zero_point=self.zero_point, x_format=self.x_format, epilogue=epilogue
        )


class AvgPool(Pool):
    """An average. As constructed, it is TFLite's on codes and the plain one on floats."""

    count_include_pad: bool = static(default=False)

    @classmethod
    def build(
        cls,
        target: str | Target,
        x: Grid,
        out: Grid,
        window_shape: Sizes,
        strides: Sizes,
        padding: Padding = "VALID",
        *,
        count_include_pad: bool = False,
    ) -> "AvgPool":
        """Averages codes on `x` to give codes on `out`, which for TFLite must be the same grid."""
        target = targets.get(target)
        target.require(x.format, out.format)
        if target.average is None:
            raise target.refusal("an average pool; use SumPool, then Threshold or Requantize")
        if target.average == "mlas":
            scales = tuple(on_host(host.bits_of, grid.scale) for grid in (x, out))
            constants = (scales, (as_operand(x.zero_point), as_operand(out.zero_point)), out.format)
            return _FloatAvgPool(window_shape, strides, padding, count_include_pad, *constants)
        if not is_traced(x, out) and not host.same_grid(x, out):
            raise target.refusal("an average pool that changes the scale or zero point")
        if count_include_pad and padding != "VALID":
            raise target.refusal("an average pool that counts its padding; use a Pad before it")
        return cls(window_shape, strides, padding)

    def __call__(self, x: Any, epilogue: kernels.Epilogue | None = None) -> jax.Array:
        return ops.avg_pool(
            x,
            self.window_shape,
            self.strides,
            self.padding,
            rounding="half_away",
            count_include_pad=self.count_include_pad,
            epilogue=epilogue,
        )


class _FloatAvgPool(AvgPool):
    """ONNX Runtime's: it adds dequantized values in float32, tap by tap.

    The input's and the result's scales are held as their bits.
    """

    scales: Any = None
    zero_points: Any = None
    format: Any = static(default=None)

    def __call__(self, x: Any, epilogue: kernels.Epilogue | None = None) -> jax.Array:
        spatial, finish = x.shape[1:-1], functools.partial(kernels.then, epilogue)
        window, (x_zero, out_zero) = self.window(spatial), self.zero_points
        x_scale, out_scale = (jnp.asarray(bits).view(np.float32) for bits in self.scales)

        def of_whole(sums: jax.Array) -> jax.Array:
            """A window that covers the input goes to the kernel for means."""
            steps = jnp.float32(sums) * (x_scale / (out_scale * window.taps))
            return finish(ops.quantize_codes(steps, Grid(1.0, out_zero, self.format)))

        if window.shape == spatial and not window.is_padded:
            return ops.sum_pool(x, spatial, 1, zero_point=x_zero, epilogue=of_whole)

        def taps(array: Any) -> list[Any]:
            sizes = zip(window.output_shape(spatial), window.strides, strict=True)
            spans = [(size * stride - stride + 1, stride) for size, stride in sizes]
            return [
                array[:, *(slice(at, at + n, by) for at, (n, by) in zip(tap, spans, strict=True))]
                for tap in itertools.product(*map(range, window.shape))
            ]

        widths = ((0, 0), *window.padding, (0, 0))
        inside = np.pad(np.ones((1, *spatial, 1)), widths, constant_values=self.count_include_pad)
        counts = np.float32(sum(taps(inside)))

        def average(*codes: jax.Array) -> jax.Array:
            mean = sum(map(Grid(x_scale, x_zero, self.format).values, codes)) / counts
            steps = mean / out_scale + jnp.float32(out_zero)
            return finish(ops.quantize_codes(steps, Grid(1.0, 0, self.format)))

        fill = jnp.asarray(x_zero, x.dtype).reshape(())
        return kernels.pointwise(average, *taps(jnp.pad(x, widths, constant_values=fill)))


class Mean(Step):
    """The mean over `axes`, which count from the batch. Without `output` it is the plain sum.

    Example:
        >>> grid = qjax.Grid(1.0, 0, qjax.Int(8))
        >>> mean = qjax.steps.Mean.build("tflite-micro", grid, grid, (1, 4, 1), [1])
        >>> mean(np.int8([[[1], [2], [3], [6]]])).tolist()
        [[3]]
    """

    axes: tuple[int, ...] = static()
    keepdims: bool = static(default=False)
    output: Step | None = None
    takes_epilogue = True

    @classmethod
    def build(
        cls,
        target: str | Target,
        x: Grid,
        out: Grid,
        shape: Sequence[int],
        axes: Sequence[int],
        *,
        keepdims: bool = False,
    ) -> "Mean":
        """Averages codes on `x`, of shape `shape`, to give codes on `out`."""
        target, axes = targets.get(target), tuple(sorted({axis % len(shape) for axis in axes}))
        target.require(x.format, out.format)
        if target.mean is None:
            raise target.refusal("a mean; use Mean(axes) for the sum, then Threshold")
        if 0 in axes:
            raise target.refusal("a mean over the batch")
        count = math.prod(shape[axis] for axis in axes)
        if target.mean == "xnnpack" and are_bytes(x.format, out.format):
            line = functools.partial(_xnnpack_line, count)
            return cls(axes, keepdims, FloatLine.build(target, line, (x, out)))
        if target.mean == "mlas":
            rule, ratio = "float32", lambda x, y: x / (y * np.float32(count))
        else:
            rule, ratio = "double", lambda x, y: _divided(np.float64(x) / y, count)
        offset = as_operand(x.zero_point) * count
        return cls(axes, keepdims, Rescale.build(target, rule, ratio, (x, out), offset=offset))

    def __call__(self, x: Any, epilogue: kernels.Epilogue | None = None) -> jax.Array:
        kept = [axis for axis in range(1, x.ndim) if axis not in self.axes]
        count, rest = (math.prod(x.shape[axis] for axis in each) for each in (self.axes, kept))
        rows = jnp.transpose(x, (0, *self.axes, *kept)).reshape(x.shape[0], count, rest)
        result = ops.sum_pool(rows, count, 1, epilogue=self.output)
        result = result.reshape(x.shape[0], *(x.shape[axis] for axis in kept))
        result = jnp.expand_dims(result, self.axes) if self.keepdims else result
        return kernels.then(epilogue, result)


def _xnnpack_line(count: int, x: Grid, out: Grid) -> tuple[Any, Any]:
    ratio = x.scale / out.scale * (1 / np.float32(count))
    return ratio, np.float32(out.zero_point) - np.float32(count * x.zero_point) * ratio


def _divided(ratio: np.ndarray, count: int) -> tuple[np.ndarray, np.ndarray]:
    """TFLite divides the integer multiplier by the count, and rounds down."""
    multiplier, shift = split(ratio)
    extra = np.minimum(count.bit_length() - 1, 62 - shift)
    return (multiplier << extra) // count, shift + extra
