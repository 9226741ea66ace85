"""Pools, means, softmax and the operators that pick labels."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax import steps
from qjax.formats import INT32, Int
from qjax.interop.errors import axis_of, checked_window, require
from qjax.interop.onnx.floats import Curve, evaluate, is_monotone
from qjax.interop.onnx.parse import QONNX_DOMAIN, Operator
from qjax.interop.onnx.reading.arithmetic import apply
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.linear import as_codes
from qjax.interop.onnx.reading.moves import integers, listed
from qjax.interop.onnx.reading.qonnx import quantized
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Value, channels_last, computed, unit_grid
from qjax.interop.onnx.reading.windows import pads_of, require_spatial, windowed
from qjax.ops.hlslib import average_shift
from qjax.qarray import Grid
from qjax.steps import Step
from qjax.targets import UnsupportedError
from qjax.window import Window


@reads("MaxPool", "GlobalMaxPool")
@reads("MaxPoolNHWC", domain=QONNX_DOMAIN)
def _max_pool(g: Graph, op: Operator, x: Any) -> Value:
    return _window_maxima(g, *_pooled(g, op, x))


def _window_maxima(g: Graph, x: Value, window: Window) -> Value:
    pool, source = steps.MaxPool(window.shape, window.strides, window.padding), x.source
    if source.format is None or not (x.is_per_channel and is_monotone(x.chain)):
        return g.moved(pool, g.applied(x))
    lowest, highest = evaluate(x.chain, np.array([[-1], [1]]) * g.reach(source))
    if np.all(highest >= lowest):
        return g.moved(pool, x, keeps_channels=True)
    if source.dtype != np.int32:
        return g.moved(pool, g.applied(x))
    # Where the chain falls, its maximum comes from the least sum.
    negate = steps.Arithmetic("multiply", np.where(highest < lowest, -1, 1).astype(np.int32))
    for step in (negate, pool, negate):
        source = g.emit_like(step, source)
    return Value.of(source, x.axes, *x.chain)


@reads("AveragePool")
def _average_pool(g: Graph, op: Operator, x: Any) -> Value:
    x, window = _pooled(g, op, x)
    geometry = (window.shape, window.strides, window.padding)
    counts_padding = bool(op.get("count_include_pad", 0))
    pads = pads_of(op, len(window.shape))
    if counts_padding and op.get("ceil_mode", 0) and window.padding != tuple(pads):
        raise UnsupportedError("it counts its padding, and ceil_mode adds a partial window")
    g.model.reserve((*x.source.shape[1:-1], window.taps))
    if window.is_padded and not counts_padding:
        y = Value.of(g.emit(steps.AvgPool(*geometry), g.applied(x.then()).source), x.axes)
    else:
        y = apply(g, "divide", _window_sums(g, x, window), np.float32(window.taps))

    def build(grid: Grid, out: Grid) -> Step:
        return steps.AvgPool.build(g.target, grid, out, *geometry, count_include_pad=counts_padding)

    return _fusing(g, x, y, build)


@reads("QuantAvgPool2d", domain=QONNX_DOMAIN)
def _quant_average_pool(g: Graph, op: Operator, x: Any) -> Value:
    size, bits = op.get("kernel", int), min(op.get("ibits", int), 32)
    x = g.arrange(computed(x), range(4) if op.get("data_layout", "") == "NHWC" else (0, 2, 3, 1))
    window = checked_window(x.source.shape[1:-1], size, op.get("stride", int))
    require(min(bits, op.get("obits", int)) > 0, "its bit widths must be positive")
    shift = average_shift(size**2, bits, op.get("obits", int))
    sums = _window_sums(g, x, window).then(Curve("Round"))
    return quantized(g, apply(g, "divide", sums, np.float32(2.0**shift)), mode="FLOOR")


@reads("GlobalAveragePool")
def _global_average_pool(g: Graph, op: Operator, x: Any) -> Value:
    require_spatial(computed(x))
    first = 1 if op.get("channels_last", 0) else 2
    return _reduced(g, computed(x), range(first, first + len(x.shape) - 2), True, "ReduceMean")


@reads("ReduceMean", "ReduceSum", "ReduceMax")
def _reduce(g: Graph, op: Operator, x: Any, axes: Any = None) -> Value:
    rank, axes = len(computed(x).shape), listed(op, "axes", axes)
    if not axes and op.get("noop_with_empty_axes", 0):
        return x
    reduced = sorted({axis_of(axis, rank) for axis in axes or range(rank)})
    return _reduced(g, x, reduced, bool(op.get("keepdims", 1)), op.kind)


@reads("Softmax", "LogSoftmax")
def _softmax(g: Graph, op: Operator, x: Any) -> Value:
    shape, is_flat = computed(x).shape, op.get("opset", g.model.opset) < 13
    axis = axis_of(op.get("axis", 1 if is_flat else -1), len(shape))
    if is_flat and math.prod(shape[axis + 1 :]) > 1:
        flat = dataclasses.replace(x, shape=(*shape[:axis], math.prod(shape[axis:])))
        return dataclasses.replace(_softmax(g, op, flat), shape=shape)
    x = _with_last(g, x, axis)
    function = jax.nn.log_softmax if op.kind == "LogSoftmax" else jax.nn.softmax
    step = steps.Function(function, function.__name__)
    y = Value.of(g.emit(step, g.applied(x.then()).source, shape=x.source.shape), x.axes)
    if op.kind == "LogSoftmax":
        return y
    return _fusing(g, x, y, lambda grid, out: steps.Softmax.build(g.target, grid, out, shape[axis]))


@reads("ArgMax")
def _argmax(g: Graph, op: Operator, x: Any) -> Value:
    if op.get("select_last_index", 0):
        raise UnsupportedError("it gives ties to the last index")
    axis = axis_of(op.get("axis", 0), len(x.shape))
    x, keepdims = _ranked(g, x, axis), bool(op.get("keepdims", 1))
    labels = g.emit(steps.ArgMax(-1, keepdims), x.source, grid=unit_grid(INT32))
    return Value.of(labels, x.axes[: len(labels.shape)])


@reads("TopK")
def _top_k(g: Graph, op: Operator, x: Any, k: Any = None) -> tuple[Value, Value]:
    if not op.get("largest", 1):
        raise UnsupportedError("it picks the smallest values")
    x = _ranked(g, x, axis_of(op.get("axis", -1), len(x.shape)))
    counts = [op.get("k", int)] if k is None else integers(k)
    require(len(counts) == 1 and 0 < counts[0] <= x.source.shape[-1], f"it cannot pick {counts}")
    labels = g.emit(steps.TopK(*counts), x.source, grid=unit_grid(INT32))
    values = g.emit_like(steps.Function(_take_labels, "top values"), x.source, labels)
    return Value.of(values, x.axes, *x.chain), Value.of(labels, x.axes)


def _take_labels(x: jax.Array, labels: jax.Array) -> jax.Array:
    return jnp.take_along_axis(x, labels, -1)


def _ranked(g: Graph, x: Any, axis: int) -> Value:
    """`x` with `axis` last, over a source whose elements are in the same order as its own."""
    x = _with_last(g, computed(x), axis)
    return x if x.single_grid and g.reach(x.source) < 2**22 else g.applied(x)


def _with_last(g: Graph, x: Value, axis: int) -> Value:
    if axis == 0:
        raise UnsupportedError("it works along the batch axis")
    return g.arrange(x, (*(each for each in g.arrange(x).axes if each != axis), axis))


def _pooled(g: Graph, op: Operator, x: Any) -> tuple[Value, Window]:
    """A pool's input with its channels last, and the pool's window."""
    require_spatial(computed(x))
    rank, is_last = len(x.shape), op.kind.endswith("NHWC") or op.get("channels_last", 0)
    x = g.arrange(computed(x), range(rank) if is_last else channels_last(rank))
    spatial = x.source.shape[1:-1]
    shape = spatial if op.kind.startswith("Global") else op.get("kernel_shape", list)
    x, window = windowed(g, op, x, shape)
    if window.extent != window.shape:
        raise UnsupportedError("it is dilated")
    is_covered = all(max(pair) < n for pair, n in zip(window.padding, window.shape, strict=True))
    require(is_covered, f"its padding {window.padding} must be less than its window")
    return x, window


def _window_sums(g: Graph, x: Value, window: Window) -> Value:
    x, geometry = as_codes(g, x), (window.shape, window.strides, window.padding)
    if not x.grid or window.taps * g.reach(x.source) >= 2**29:
        return Value.of(g.emit(steps.SumPool(*geometry), g.applied(x).source), x.axes)
    reach, zero_point = g.reach(x.source), x.grid.zero_point.reshape(())
    format = x.grid.format if x.grid.format.bits <= 16 else Int(reach.bit_length() + 1)
    grid, reach = (
        Grid(x.grid.scale, np.int32(0), INT32),
        (reach + abs(int(zero_point))) * window.taps,
    )
    sums = g.emit(steps.SumPool(*geometry, zero_point, format), x.source, grid=grid, reach=reach)
    return Value.of(sums, x.axes, steps.Dequantize.build(grid))


def _reduced(g: Graph, x: Value, axes: Sequence[int], keepdims: bool, kind: str) -> Value:
    if 0 in axes:
        raise UnsupportedError("it works along the batch axis")
    kept = [axis for axis in range(1, len(x.shape)) if axis not in axes]
    count, rest = (math.prod(x.shape[axis] for axis in each) for each in (axes, kept))
    sizes = [1 if axis in axes else size for axis, size in enumerate(x.shape)]
    shape = tuple(sizes if keepdims else [1, *(x.shape[axis] for axis in kept)])

    # It is a pool whose window spans the reduced axes.
    x = g.arrange(x, (0, *axes, *kept))
    if len(kept) != 1 or len(axes) > 3:
        rows = Value.of(x.source, None, *x.chain)
        x = g.arrange(dataclasses.replace(rows, shape=(1, count, rest)), range(3))
    spatial = x.source.shape[1:-1]
    window = Window.over(spatial, spatial)
    y = _window_maxima(g, x, window) if kind == "ReduceMax" else _window_sums(g, x, window)
    y = dataclasses.replace(Value.of(y.source, None, *y.chain), shape=shape)
    if kind != "ReduceMean":
        return y

    def build(grid: Grid, out: Grid) -> Step:
        inner = range(1, len(spatial) + 1)
        return steps.Mean.build(g.target, grid, out, x.source.shape, inner, keepdims=True)

    return _fusing(g, x, apply(g, "divide", y, np.float32(count)), build)


def _fusing(g: Graph, x: Value, y: Value, build: Callable[[Grid, Grid], Step]) -> Value:
    """Offers ONNX Runtime's integer operator, made by `build`, as another way from `x` to `y`."""
    grid = x.single_grid
    if g.target != "onnxruntime" or grid is None or grid.format.bits > 8:
        return y
    return dataclasses.replace(
        y, fused=lambda out: g.emit(build(grid, out), x.source, grid=out, shape=y.source.shape)
    )
