"""Convolutions and dense layers: QLinear operators for ONNX Runtime, sums for QONNX."""

from typing import Any

import numpy as np

from qjax import ops, steps
from qjax.interop.onnx.floats import holding
from qjax.interop.onnx.parse import RUNTIME_DOMAIN
from qjax.interop.onnx.writing.builder import Builder, Held, operand, window_attributes, writes
from qjax.interop.onnx.writing.floats import centred
from qjax.interop.onnx.writing.moves import pad
from qjax.interop.onnx.writing.qonnx import quant
from qjax.interop.onnx.writing.runtime import finished, grid_of, output_grid
from qjax.network import Tensor
from qjax.targets import UnsupportedError
from qjax.window import Window


@writes(steps.Linear)
def _linear(b: Builder, step: steps.Linear, out: Tensor, x: Tensor) -> Held:
    write = _in_integers if step.x_format and b.target == "onnxruntime" else _in_floats
    return Held(write(b, step, out, x), b.first(x).axes)


def _as_convolution(step: steps.Linear, x: Tensor) -> tuple[Window, np.ndarray, Any]:
    """The window, kernel and bias. MatMul takes no bias, so a dense layer is a pointwise window."""
    if isinstance(step.bias, ops.Wide):
        raise UnsupportedError("its sums need more than 32 bits")
    spatial, kernel = x.shape[1:-1], np.asarray(step.kernel)
    window = Window.over(spatial, 1) if step.kind == "dense" else step.window(spatial)
    bias = None if step.bias is None else np.broadcast_to(step.bias, kernel.shape[-1])
    return window, kernel.reshape(*window.shape, *kernel.shape[-2:]), bias


def _in_floats(b: Builder, step: steps.Linear, out: Tensor, x: Tensor) -> str:
    name, (window, kernel, bias) = b.first(x).name, _as_convolution(step, x)
    format = step.kernel_format
    if format:
        name, kernel = (
            centred(b, name, step.x_zero_point),
            kernel - np.int32(step.kernel_zero_point),
        )
        format = holding(kernel.min(), kernel.max()) if np.any(step.kernel_zero_point) else format
        b.bound(out, _reach(b, step, x, kernel) + (0 if bias is None else int(np.abs(bias).max())))

    def weights(array: np.ndarray) -> str:
        constant = b.constant(array.astype(np.float32))
        return quant(b, constant, array.shape, format) if format else constant

    biases = [] if bias is None else [bias.astype(np.float32)]
    if not window.shape:
        return b.op("Gemm" if biases else "MatMul", name, weights(kernel), *biases)
    if step.kind == "transposed":
        name, window = _spread(b, name, x, window, np.float32(0))
    return b.op("Conv", name, weights(_features_first(kernel)), *biases, **_geometry(step, window))


def _in_integers(b: Builder, step: steps.Linear, out: Tensor, x: Tensor) -> str:
    (name, axes), (window, kernel, bias) = b.first(x), _as_convolution(step, x)
    # Weights take the activations' type: without VNNI, ONNX Runtime's u8 × s8 kernel saturates.
    shift = np.iinfo(x.dtype).min - np.iinfo(kernel.dtype).min
    kernel = (kernel.astype(np.int32) + shift).astype(x.dtype)
    zero = (np.ravel(step.kernel_zero_point) + shift).astype(x.dtype)
    x_scale, x_zero = grid_of(x)
    geometry = {}
    if window.shape:
        if np.any(zero != zero[0]):
            raise UnsupportedError("ONNX Runtime needs one zero point for a whole kernel")
        if step.kind == "transposed":
            name, window = _spread(b, name, x, window, x_zero)
        kernel, zero, geometry = _features_first(kernel), zero[:1], _geometry(step, window)

    if step.output is None:
        kind, zero = "ConvInteger" if geometry else "MatMulInteger", np.squeeze(zero)
        name = b.op(kind, name, kernel, x_zero, zero, **geometry)
        return name if bias is None else b.op("Add", name, operand(bias, axes, np.int32))

    if step.kernel_scale is None:
        raise UnsupportedError("its kernel's scale was traced, so it is not known")
    scale, zero = map(
        np.squeeze, np.broadcast_arrays(np.array(step.kernel_scale, np.float32), zero)
    )
    inputs = (name, x_scale, x_zero, kernel, scale, zero)
    if geometry:
        biases = [] if bias is None else [bias]
        name = b.op("QLinearConv", *inputs, *output_grid(out, x), *biases, **geometry)
    elif bias is None:
        name = b.op("QLinearMatMul", *inputs, *output_grid(out, x))
    else:
        name = b.op("QGemm", *inputs, bias, *output_grid(out, x), domain=RUNTIME_DOMAIN)
    return finished(b, name, out, x, step.activation)


def _spread(b: Builder, name: str, x: Tensor, window: Window, fill: Any) -> tuple[str, Window]:
    """Turns a transposed convolution into a plain one, which every integer operator can run."""
    name = pad(b, name, [(0, 0), (0, 0), *[(0, 1)] * len(window.shape)], fill)
    for axis, (size, stride) in enumerate(zip(x.shape[1:-1], window.strides, strict=True)):
        sources = np.full((size - 1) * stride + 1, size)
        sources[::stride] = range(size)
        name = b.op("Gather", name, sources, axis=axis + 2)
    return name, Window(window.shape, (1,) * len(window.shape), window.padding, window.dilation)


def _reach(b: Builder, step: steps.Linear, x: Tensor, kernel: np.ndarray) -> int:
    """The largest size of any partial sum."""
    format, zero = x.grid.format, int(np.max(step.x_zero_point))
    ends = np.multiply.outer([format.min - zero, format.max - zero], kernel)
    taps = tuple(range(kernel.ndim - 1))
    return int(max(ends.max(0).sum(taps).max(), -ends.min(0).sum(taps).min()))


def _features_first(kernel: np.ndarray) -> np.ndarray:
    return np.moveaxis(kernel, (-1, -2), (0, 1))


def _geometry(step: steps.Linear, window: Window) -> dict[str, Any]:
    groups = step.feature_group_count
    return {"dilations": window.dilation, "group": groups, **window_attributes(window)}
