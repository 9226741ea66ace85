"""Steps on codes as ONNX Runtime's QOperator kernels.

No quantizer ever follows a dequantizer, so the optimiser finds nothing that it could merge.
"""

import math
from typing import Any

import numpy as np

from qjax import steps
from qjax.interop.onnx.parse import RUNTIME_DOMAIN
from qjax.interop.onnx.writing import floats
from qjax.interop.onnx.writing.builder import Builder, Held, window_attributes, writes
from qjax.interop.onnx.writing.moves import look_up
from qjax.network import Tensor
from qjax.steps import host
from qjax.targets import UnsupportedError

_TARGET = "onnxruntime"
_SLOPES = {"identity": 1.0, "relu": 0.0}


@writes(steps.Quantize, target=_TARGET)
def _quantize(b: Builder, step: steps.Quantize, out: Tensor, x: Tensor) -> Held:
    if step.rounding != "half_even":
        raise UnsupportedError(f"QuantizeLinear cannot round {step.rounding}")
    name, axes = b.get(x)
    return Held(finished(b, b.op("QuantizeLinear", name, *grid_of(out)), out, out), axes)


@writes(steps.Dequantize, target=_TARGET)
def _dequantize(b: Builder, step: steps.Dequantize, out: Tensor, x: Tensor) -> Held:
    if out.name not in b.finals:
        return floats.dequantize(b, step, out, x)
    name, axes = b.plain(x)
    scale, zero_point = map(np.squeeze, np.broadcast_arrays(step.grid.scale, step.grid.zero_point))
    parameters = (scale, zero_point.astype(x.dtype))
    return Held(b.op("DequantizeLinear", name, *parameters, axis=len(axes) - 1), axes)


@writes(steps.Add, steps.Mul, target=_TARGET)
def _binary(b: Builder, step: Any, out: Tensor, p: Tensor, q: Tensor) -> Held:
    (first, second), axes = b.together(p, q)
    if p.shape != out.shape:
        # Left to broadcast, the first operand would trade places, which changes the rounding.
        first = b.op("Expand", first, [out.shape[axis] for axis in axes])
    inputs = (first, *grid_of(p), second, *grid_of(q), *grid_of(out))
    name = b.op(f"QLinear{type(step).__name__}", *inputs, domain=RUNTIME_DOMAIN)
    return Held(finished(b, name, out, p, step.activation), axes)


@writes(steps.Table, steps.Requantize, steps.Threshold, target=_TARGET)
def _table(b: Builder, step: Any, out: Tensor, x: Tensor) -> Held:
    (name, axes), function = b.get(x), getattr(step, "function", None)
    grid_of(x)
    if x.dtype == out.dtype and function in ("sigmoid", "leaky_relu", *_SLOPES):
        if function == "sigmoid":
            return Held(_unary(b, "QLinearSigmoid", name, out, x), axes)
        slope = _SLOPES.get(function, step.alpha)
        return Held(_unary(b, "QLinearLeakyRelu", name, out, x, alpha=float(slope)), axes)
    format = x.grid.format
    entries = np.asarray(step(host.codes_of(format).astype(x.dtype)[:, None]))
    if entries.shape[1] > 1:
        raise UnsupportedError("ONNX Runtime has no table for each channel")
    return Held(look_up(b, name, entries.ravel(), format.min), axes)


@writes(steps.AvgPool, target=_TARGET)
def _average_pool(b: Builder, step: steps.AvgPool, out: Tensor, x: Tensor) -> Held:
    if x.format is None:
        return floats.average_pool(b, step, out, x)
    (name, axes), attributes = b.first(x), window_attributes(step.window(x.shape[1:-1]))
    attributes["count_include_pad"] = int(step.count_include_pad)
    return Held(_unary(b, "QLinearAveragePool", name, out, x, **attributes), axes)


@writes(steps.Mean, target=_TARGET)
def _mean(b: Builder, step: steps.Mean, out: Tensor, x: Tensor) -> Held:
    if step.output is None:
        raise UnsupportedError("ONNX Runtime has no integer sum over axes")
    kept = [axis for axis in range(1, len(x.shape)) if axis not in step.axes]
    name, axes = b.get(x, (0, *kept, *step.axes))
    if len(kept) != 1:
        sizes = (math.prod(x.shape[axis] for axis in each) for each in (kept, step.axes))
        name = b.op("Reshape", name, [-1, *sizes])
    name = _unary(b, "QLinearGlobalAveragePool", name, out, x, channels_last=0)
    if len(kept) == 1 and step.keepdims:
        return Held(name, axes)
    return Held(b.op("Reshape", name, [-1, *out.shape[1:]]), tuple(range(len(out.shape))))


@writes(steps.Softmax, target=_TARGET)
def _softmax(b: Builder, step: steps.Softmax, out: Tensor, x: Tensor) -> Held:
    name, axes = b.plain(x)
    return Held(_unary(b, "QLinearSoftmax", name, out, x, axis=-1, opset=13), axes)


def grid_of(tensor: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """A tensor's scale and zero point, as an operator takes them."""
    if tensor.dtype.itemsize > 1 or isinstance(tensor.scale, tuple):
        raise UnsupportedError(f"{tensor.name!r} must hold 8-bit codes with one scale")
    return np.array(tensor.scale, np.float32), np.array(tensor.zero_point, tensor.dtype)


def output_grid(out: Tensor, x: Tensor) -> tuple[np.ndarray, np.ndarray]:
    """`grid_of(out)` in the type of `x`, which is the only one that an operator can return."""
    scale, zero_point = grid_of(out)
    return scale, np.array(
        int(zero_point) + np.iinfo(x.dtype).min - np.iinfo(out.dtype).min, x.dtype
    )


def finished(
    b: Builder, name: str, out: Tensor, x: Tensor, activation: steps.Activation = steps.UNBOUNDED
) -> str:
    """Takes codes on `output_grid(out, x)` to the type, format and activation of `out`."""
    storage = np.iinfo(out.dtype)
    if x.dtype != out.dtype:
        entries = np.arange(storage.min, storage.max + 1).astype(out.dtype)
        name = look_up(b, name, entries, np.iinfo(x.dtype).min)
    bounds = np.array(host.bounds("half_even", activation, host.typed(out.grid)), out.dtype)
    return name if bounds.tolist() == [storage.min, storage.max] else b.op("Clip", name, *bounds)


def _unary(b: Builder, kind: str, name: str, out: Tensor, x: Tensor, **attributes: Any) -> str:
    inputs = (name, *grid_of(x), *output_grid(out, x))
    return finished(b, b.op(kind, *inputs, domain=RUNTIME_DOMAIN, **attributes), out, x)
