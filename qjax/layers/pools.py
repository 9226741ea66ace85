"""Layers that pool over windows or whole axes."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

from qjax import ops, steps, targets
from qjax.arrays import on_host
from qjax.formats import INT32, Format, Int
from qjax.layers.base import Layer, Run
from qjax.layers.quantizer import Quantizer
from qjax.ops.hlslib import average_shift
from qjax.qarray import Grid, QArray, straight_through
from qjax.window import Padding, Sizes, Window, hashable


class _Pool(Layer):
    def __init__(
        self,
        window_shape: Sizes,
        strides: Sizes,
        padding: Padding = "VALID",
        target: str | None = None,
    ) -> None:
        super().__init__(target)
        self.geometry: Any = nnx.static(tuple(map(hashable, (window_shape, strides, padding))))

    def window(self, x: Any) -> Window:
        return Window.over(x.shape[1:-1], *self.geometry)


class MaxPool(_Pool):
    """`ops.max_pool` as a module. On `BIPOLAR` codes it is the OR of each window.

    Example:
        >>> x = qjax.layers.Quantize(qjax.BIPOLAR, target="finn")(jnp.array([[[-1.0], [1.0]]]))
        >>> qjax.layers.MaxPool(2, 2)(x).codes.tolist()
        [[[1]]]
    """

    def real(self, x: Any) -> Any:
        return ops.max_pool(x, *self.geometry)

    forward = real

    def exact(self, run: Run, x: QArray) -> QArray:
        return run(steps.MaxPool(*self.geometry), x.grid, x)


class AvgPool(_Pool):
    """The average of each window, on the input's grid, rounded as `target` rounds it.

    The arguments are those of `ops.avg_pool`.

    Example:
        >>> x = qjax.QArray(jnp.int8([[[1], [2]]]), qjax.Grid(1.0, 0, qjax.Int(8)))
        >>> qjax.layers.AvgPool(2, 2, target="litert")(x).codes.tolist()
        [[[2]]]
    """

    def __init__(
        self,
        window_shape: Sizes,
        strides: Sizes,
        padding: Padding = "VALID",
        *,
        target: str,
        count_include_pad: bool | None = None,
    ) -> None:
        super().__init__(window_shape, strides, padding, targets.get(target).name)
        self.count_include_pad = count_include_pad

    def real(self, x: jax.Array) -> jax.Array:
        counting = self.count_include_pad
        return ops.avg_pool(x, *self.geometry, rounding=None, count_include_pad=counting)

    def exact(self, run: Run, x: QArray) -> QArray:
        runtime, window, geometry = targets.get(self.target), self.window(x), self.geometry
        counts_padding = window.is_padded and bool(self.count_include_pad)
        if runtime.average is None:
            if window.is_padded and not counts_padding:
                raise runtime.refusal("an average pool that leaves its padding out of the count")
            total = _sum_step(geometry, x)
            return _thresholded_mean(run, total, x, window.taps, x.grid)
        if counts_padding and runtime.file == "tflite":
            x = run(steps.Pad((*window.padding, (0, 0)), x.zero_point), x.grid, x)
            geometry, counts_padding = (*geometry[:2], "VALID"), False
        step = steps.AvgPool.build(
            runtime, x.grid, x.grid, *geometry, count_include_pad=counts_padding
        )
        return run(step, x.grid, x)


class SumPool(_Pool):
    """The sum of each window, as FINN's hardware pools it: whole, or shifted right.

    Args:
        window_shape, strides, padding: As in `ops.sum_pool`.
        activations: The result's format. By default the result is the int32 sums.
        shift: How many low bits to drop, rounding down. The scale grows to match, so the real
            value is still the sum. The default drops just enough to fit `activations`, as QONNX's
            QuantAvgPool2d does.

    Example:
        >>> x = qjax.QArray(jnp.uint8([[[15], [14]]]), qjax.Grid(1.0, 0, qjax.Int(4, signed=False)))
        >>> y = qjax.layers.SumPool(2, 2, activations=x.format)(x)
        >>> y.codes.item(), y.dequantize().item()
        (14, 28.0)
    """

    def __init__(
        self,
        window_shape: Sizes,
        strides: Sizes,
        padding: Padding = "VALID",
        *,
        activations: Int = INT32,
        shift: int | None = None,
    ) -> None:
        super().__init__(window_shape, strides, padding, "finn")
        self.activations, self.shift = activations, shift

    def result_kind(self, x: QArray) -> tuple[Format, tuple[int, ...]]:
        return self.activations, jnp.shape(x.scale)

    def real(self, x: jax.Array) -> jax.Array:
        return ops.sum_pool(x, *self.geometry)

    def exact(self, run: Run, x: QArray) -> QArray:
        sums = run(_sum_step(self.geometry, x), Grid(x.scale, 0, INT32), x)
        fitting = average_shift(self.window(x).taps, x.format.bits, self.activations.bits)
        shift = fitting if self.shift is None else self.shift
        if not shift and self.activations == INT32:
            return sums
        out = Grid(x.scale * 2.0**shift, 0, self.activations)
        return run(steps.Requantize.by_shift(shift, "floor", self.activations), out, sums)


class Mean(Layer):
    """The mean over `axis`, by default all spatial axes, as codes of format `activations`.

    Example:
        >>> x = qjax.layers.Quantize(target="litert")(jnp.ones((2, 4, 4, 3)))
        >>> qjax.layers.Mean(qjax.Int(8), target="litert")(x).shape
        (2, 3)
    """

    def __init__(
        self,
        activations: Format,
        *,
        target: str,
        axis: int | Sequence[int] | None = None,
        keepdims: bool = False,
    ) -> None:
        super().__init__(target, Quantizer(activations, target))
        self.axis, self.keepdims = hashable(axis), keepdims

    def real(self, x: jax.Array) -> jax.Array:
        return x.mean(self._axes(x), keepdims=self.keepdims)

    def real_of(self, x: QArray) -> jax.Array:
        real = super().real_of(x)
        if x.format.bits > 8:
            return real
        # Summing the codes saves a float copy of the input.
        sums = steps.Mean(self._axes(x), self.keepdims)(x.codes)
        count = math.prod(x.shape[axis] for axis in self._axes(x))
        return straight_through((sums / count - x.zero_point) * x.scale, real)

    def exact(self, run: Run, x: QArray) -> QArray:
        axes, out = self._axes(x), self.out_grid()
        if targets.get(self.target).mean is None:
            count = math.prod(x.shape[axis] for axis in axes)
            return _thresholded_mean(run, steps.Mean(axes, self.keepdims), x, count, out)
        step = steps.Mean.build(self.target, x.grid, out, x.shape, axes, keepdims=self.keepdims)
        return run(step, out, x)

    def _axes(self, x: Any) -> tuple[int, ...]:
        rank = len(x.shape)
        axes = range(1, rank - 1) if self.axis is None else self.axis
        axes = np.lib.array_utils.normalize_axis_tuple(axes, rank, "axis")
        if not axes or 0 in axes:
            raise ValueError(f"axis must name axes of {x.shape} after the batch, got {self.axis}")
        return tuple(sorted(axes))


def _sum_step(geometry: tuple[Sizes, Sizes, Padding], x: QArray) -> steps.SumPool:
    return steps.SumPool(*geometry, x.zero_point, x.format)


def _thresholded_mean(run: Run, total: steps.Step, x: QArray, count: int, out: Grid) -> QArray:
    """FINN has no division, so thresholds on the sum stand in for it."""
    gain = on_host(np.multiply, x.scale, np.float32(1 / count))
    threshold = steps.Threshold.build(gain, 0.0, out, count * (x.format.max - x.format.min))
    return run(threshold, out, run(total, Grid(x.scale, 0, INT32), x))
