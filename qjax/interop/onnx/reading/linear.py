"""Convolutions and matrix products. Quantized operands give integer sums."""

import dataclasses
import math
from typing import Any

import numpy as np

from qjax import steps
from qjax.formats import BIPOLAR, INT32, reach_of
from qjax.interop.errors import InvalidModelError, checked_shape, require
from qjax.interop.onnx.floats import holding
from qjax.interop.onnx.parse import QONNX_DOMAIN, Operator
from qjax.interop.onnx.reading.arithmetic import apply
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import (
    Coded,
    Known,
    Value,
    channels_last,
    computed,
    known,
    rearranged,
)
from qjax.interop.onnx.reading.windows import require_spatial, transposed_window_of, windowed
from qjax.network import Tensor
from qjax.qarray import Grid
from qjax.targets import UnsupportedError
from qjax.window import Window


@reads("Conv")
def _conv(g: Graph, op: Operator, x: Any, weights: Any, bias: Any = None) -> Value:
    x, groups = _convolved(g, op, x, weights)
    require(weights.shape[1] * groups == x.shape[1], f"its kernel does not fit shape {x.shape}")
    kernel = rearranged(weights, lambda w: np.moveaxis(w, (0, 1), (-1, -2)))
    x, window = windowed(g, op, x, kernel.shape[:-2])
    return _layer(g, x, kernel, bias, op.rounds_bias, **_geometry(window, groups))


def _convolved(g: Graph, op: Operator, x: Any, weights: Any) -> tuple[Value, int]:
    """A convolution's input with its channels last, and its number of groups."""
    require_spatial(computed(x))
    shape, groups = known(weights).shape, op.get("group", 1)
    require(len(shape) == len(x.shape) and all(shape), f"its kernel has the shape {shape}")
    require(groups > 0 and shape[0] % groups == 0, f"it cannot form {groups} groups")
    return g.arrange(x, channels_last(len(x.shape))), groups


@reads("ConvTranspose")
def _conv_transpose(g: Graph, op: Operator, x: Any, weights: Any, bias: Any = None) -> Value:
    x, groups = _convolved(g, op, x, weights)
    require(weights.shape[0] == x.shape[1], f"its kernel does not fit shape {x.shape}")

    def flipped(w: np.ndarray) -> np.ndarray:
        w = np.flip(w, tuple(range(2, w.ndim))).reshape(groups, -1, *w.shape[1:])
        w = np.moveaxis(w, (1, 0, 2), (-3, -2, -1))
        return w.reshape(*w.shape[:-2], -1)

    kernel = rearranged(weights, flipped)
    window = transposed_window_of(op, x.shape[2:], kernel.shape[:-2])
    g.model.reserve(window.strides)
    checked_shape("padding", [abs(side) for pair in window.padding for side in pair])
    kept = tuple((max(low, 0), max(high, 0)) for low, high in window.padding)
    geometry = _geometry(dataclasses.replace(window, padding=kept), groups)
    y = _layer(g, x, kernel, bias, op.rounds_bias, transposed=True, **geometry)
    if kept == window.padding:
        return y
    crops = [(-min(low, 0), min(high, 0) or None, 1) for low, high in window.padding]
    return g.moved(steps.Slice((*crops, (None, None, 1))), y, keeps_channels=True)


@reads("MatMul")
def _matmul(g: Graph, op: Operator, x: Any, weights: Any, bias: Any = None) -> Value:
    x, rank, source = computed(x), len(x.shape), x.source.shape
    if known(weights).ndim != 2 or rank == 1 or not all(weights.shape):
        raise UnsupportedError(f"it multiplies shapes {x.shape} and {weights.shape}, not matrices")
    channels, features = weights.shape
    if rank < 2 or x.shape[-1] != channels:
        raise InvalidModelError(f"it multiplies shapes {x.shape} and {weights.shape}")
    shape = (*x.shape[:-1], features)
    if math.prod(x.shape) == channels:
        # Reordering the weights' rows spares the activations a transpose.
        stored = np.arange(channels).reshape(source).transpose(x.order).ravel().argsort()
        weights = rearranged(weights, lambda w: w[stored])
        x = dataclasses.replace(Value.of(x.source, None, *x.chain), shape=(1, channels))
    x = x.with_batch_axis()
    # ONNX Runtime makes a Gemm of a MatMul with more axes only if it knows all their sizes.
    rounds_bias = op.rounds_bias and (rank == 2 or g.has_fixed_batch)
    y = _layer(g, g.arrange(x, range(len(x.shape))), weights, bias, rounds_bias)
    return dataclasses.replace(y, shape=shape)


@reads("Gemm")
def _gemm(g: Graph, op: Operator, x: Any, weights: Any, bias: Any = None) -> Value:
    if op.get("transA", 0):
        raise UnsupportedError("it transposes its input, and so the batch axis")
    weights = rearranged(weights, np.transpose) if op.get("transB", 0) else weights
    alpha, beta = np.float32(op.get("alpha", 1.0)), np.float32(op.get("beta", 1.0))
    is_row = bias is None or not (isinstance(bias, Value) or math.prod(bias.shape[:-1]) > 1)
    if alpha == beta == 1 and is_row:
        return _matmul(g, op, x, weights, bias)
    y = _matmul(g, op, x, weights)
    if op.rounds_bias and y.grid and y.grid.scale.size in (1, bias.size):
        bias = np.rint(bias / y.grid.scale) * y.grid.scale
    y = apply(g, "multiply", y, alpha)
    return y if bias is None else apply(g, "add", y, apply(g, "multiply", bias, beta))


@reads("XnorPopcountMatMul", domain=QONNX_DOMAIN)
def _xnor_matmul(g: Graph, op: Operator, x: Any, weights: Any) -> Value:
    # A one in the input agrees with the ones among the weights, and a zero with the zeros.
    bits = known(weights).astype(np.float32)
    require(bits.ndim == 2, f"its weights have the shape {bits.shape}")
    return _matmul(g, op, x, 2 * bits - 1, (1 - bits).sum(0))


def as_codes(g: Graph, x: Value) -> Value:
    """`x` as dequantized codes, if its chain only scales, shifts or rectifies codes.

    The runtimes round the sums that follow anyway, so a rounded product of scales loses nothing.
    """
    x = x.then()
    if x.grid or not x.chain or not isinstance(x.chain[0], steps.Dequantize):
        return x
    codes, grid = x.source, x.chain[0].grid
    scale, zero = grid.scale, grid.zero_point.astype(np.float64)
    for step in x.chain[1:]:
        if not isinstance(step, steps.Arithmetic) or step.constant.ndim > 1:
            return x
        operation, constant = step.operation, step.constant
        if operation == "multiply" or (operation == "divide" and not step.constant_first):
            scale = getattr(np, operation)(scale, constant)
        elif operation == "add" or (operation == "subtract" and not step.constant_first):
            zero = zero - (1 if operation == "add" else -1) * constant / scale
        elif operation == "maximum" and not constant.any() and _is_code(zero, scale, grid):
            codes = g.emit_like(steps.Arithmetic(operation, zero.astype(codes.dtype)), codes)
        else:
            return x
    if not _is_code(zero, scale, grid):
        return x
    return x.over(codes, steps.Dequantize.build(Grid(scale, zero.astype(np.int32), grid.format)))


def _is_code(zero: np.ndarray, scale: np.ndarray, grid: Grid) -> bool:
    is_whole = zero.size == 1 and zero == np.rint(zero)
    return bool(is_whole and grid.format.min <= zero <= grid.format.max and np.all(scale > 0))


def _layer(
    g: Graph, x: Value, kernel: Known, bias: Any, rounds_bias: bool, **geometry: Any
) -> Value:
    """A layer on an arranged input, with a kernel of shape `(*window, in / groups, out)`."""
    features, groups = g.model.reserve(kernel.shape)[-1], geometry.get("feature_group_count", 1)
    if bias is not None and known(bias).size not in (1, features):
        raise InvalidModelError(f"it has {features} features and a bias of shape {bias.shape}")
    rounds_bias = rounds_bias and bias is not None and bias.size == features
    bias = None if bias is None else rearranged(bias, lambda b: np.resize(b, features))
    x, integers = as_codes(g, x), _integers(g, kernel)
    grid = x.grid if x.is_uniform or groups == x.source.shape[-1] > 1 else None
    reach = INT32.max
    if grid and integers and grid.format.bits <= 16:
        codes, kernel_grid = integers
        factors = (reach_of(each.format, each.zero_point) for each in (grid, kernel_grid))
        reach = math.prod([*kernel.shape[:-1], *factors])
    if grid is None or reach >= 2**30:
        real_bias = None if bias is None else known(bias)
        layer = steps.Linear.of_floats(known(kernel), real_bias, **geometry)
        return Value.of(g.emit(layer, g.applied(x).source), x.axes)

    scale = np.repeat(grid.scale, features // groups if grid.scale.size > 1 else 1)
    sums_grid = Grid(scale * kernel_grid.scale, np.int32(0), INT32)
    if rounds_bias and grid.scale.size == 1:
        bias = Coded.of(np.rint(bias / sums_grid.scale), sums_grid.scale, 0, INT32)
    units = _units(bias, sums_grid.scale)
    single = dataclasses.replace(grid, scale=grid.scale[:1])

    def layer_to(out: Grid | None) -> steps.Linear:
        return steps.Linear.build(g.target, single, codes, kernel_grid, units, out, **geometry)

    reach += 0 if units is None else int(np.abs(units).max())
    sums = g.emit(layer_to(None), x.source, grid=sums_grid, reach=reach)
    y = Value.of(sums, x.axes, steps.Dequantize.build(sums_grid))
    if bias is not None and units is None:
        return y.then(steps.Arithmetic("add", known(bias).astype(np.float32)))

    def fused(out: Grid) -> Tensor:
        return g.emit(layer_to(out), x.source, grid=out, shape=sums.shape)

    return dataclasses.replace(y, fused=fused) if g.target == "onnxruntime" and x.is_uniform else y


def _integers(g: Graph, kernel: Known) -> tuple[np.ndarray, Grid] | None:
    """A kernel's codes and grid, if it has at most one scale for each feature."""
    if not isinstance(kernel, Coded):
        # FINN keeps integer weights as floats.
        low, high = kernel.min(), kernel.max()
        if g.target != "finn" or not (max(-low, high) < 2**15 and np.all(kernel % 1 == 0)):
            return None
        format = BIPOLAR if np.all(np.abs(kernel) == 1) else holding(int(low), int(high))
        kernel = Coded.of(kernel, np.float32(1), 0, format)
    format, first = kernel.format, (0,) * (len(kernel.shape) - 1)
    scale, zero = kernel.scale[first], kernel.zero_point[first]
    is_whole = np.all((zero % 1 == 0) & (format.min <= zero) & (zero <= format.max))
    if np.any(kernel.scale != scale) or np.any(kernel.zero_point != zero) or not is_whole:
        return None
    scale, zero = (each[:1] if np.all(each == each[0]) else each for each in (scale, zero))
    format = holding(-128, 127) if g.target != "finn" and format.bits < 8 else format
    return (kernel.codes, Grid(scale, zero.astype(np.int32), format)) if format.bits <= 16 else None


def _units(bias: Known | None, scale: np.ndarray) -> np.ndarray | None:
    """A bias in units of the sums' scale, if it is a whole number of them."""
    if bias is None:
        return None
    if isinstance(bias, Coded) and np.allclose(bias.scale, scale, rtol=1e-6, atol=0):
        units = bias.codes.astype(np.float64) - bias.zero_point
    else:
        units = known(bias).astype(np.float64) / scale
    return units.astype(np.int32) if np.all((units % 1 == 0) & (np.abs(units) <= 2**30)) else None


def _geometry(window: Window, groups: int) -> dict[str, Any]:
    return {
        "strides": window.strides,
        "padding": window.padding,
        "kernel_dilation": window.dilation,
        "feature_group_count": groups,
    }
