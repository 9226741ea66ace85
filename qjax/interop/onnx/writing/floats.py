"""Steps on floats. QONNX's integers are floats too, so its sums are written here as well."""

from typing import Any

import jax
import numpy as np

from qjax import steps
from qjax.interop.onnx.floats import OPERATIONS, Curve
from qjax.interop.onnx.writing.builder import Builder, Held, operand, window_attributes, writes
from qjax.network import Tensor
from qjax.targets import UnsupportedError

_KINDS = {operation: kind for kind, operation in OPERATIONS.items()}
_FUNCTIONS = {jax.nn.softmax: "Softmax", jax.nn.log_softmax: "LogSoftmax"}


@writes(steps.Arithmetic)
def _arithmetic(b: Builder, step: steps.Arithmetic, out: Tensor, *inputs: Tensor) -> Held:
    kind, (names, axes) = _KINDS[step.operation], b.together(*inputs)
    operands: list[Any] = [*names]
    if step.constant is not None:
        operands.insert(not step.constant_first, operand(step.constant, axes, b.dtype(out)))
    return Held(b.op(kind, *operands), axes)


@writes(Curve)
def _curve(b: Builder, step: Curve, out: Tensor, x: Tensor) -> Held:
    name, axes = b.get(x)
    return Held(b.op(step.kind, name, *(operand(each, axes) for each in step.constants)), axes)


@writes(steps.Function)
def _function(b: Builder, step: steps.Function, out: Tensor, x: Tensor, *others: Tensor) -> Held:
    if step.function not in _FUNCTIONS:
        raise UnsupportedError(f"ONNX has no operator for the JAX function {step.name!r}")
    name, axes = b.plain(x)
    return Held(b.op(_FUNCTIONS[step.function], name, axis=-1), axes)


@writes(steps.Dequantize)
def dequantize(b: Builder, step: steps.Dequantize, out: Tensor, x: Tensor) -> Held:
    name, axes = b.get(x)
    name = name if b.dtype(x) == np.float32 else b.cast(name, np.float32)
    scale = operand(step.grid.scale, axes)
    return Held(b.op("Mul", centred(b, name, step.grid.zero_point), scale), axes)


@writes(steps.AvgPool)
def average_pool(b: Builder, step: steps.AvgPool, out: Tensor, x: Tensor) -> Held:
    (name, axes), attributes = b.first(x), window_attributes(step.window(x.shape[1:-1]))
    counts_padding = int(step.count_include_pad)
    return Held(b.op("AveragePool", name, count_include_pad=counts_padding, **attributes), axes)


@writes(steps.SumPool)
def _sum_pool(b: Builder, step: steps.SumPool, out: Tensor, x: Tensor) -> Held:
    (name, axes), window = b.first(x), step.window(x.shape[1:-1])
    if x.format:
        b.bound(out, (b.reach(x) + abs(int(np.max(step.zero_point)))) * window.taps)
    name = centred(
        b, name if b.dtype(x) == np.float32 else b.cast(name, np.float32), step.zero_point
    )
    if window.shape == x.shape[1:-1] and not window.is_padded:
        name = b.op("ReduceSum", name, np.arange(2, len(axes)), keepdims=1)
    else:
        # AveragePool would round.
        ones = np.ones((x.shape[-1], 1, *window.shape), np.float32)
        name = b.op("Conv", name, ones, group=x.shape[-1], **window_attributes(window))
    return Held(name if b.dtype(out) == np.float32 else b.cast(name, out.dtype), axes)


def centred(b: Builder, name: str, zero_point: Any) -> str:
    """Floats that hold codes, less their zero point."""
    return b.op("Sub", name, np.float32(zero_point).reshape(())) if np.any(zero_point) else name
