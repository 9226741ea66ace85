"""The operators for dense layers, convolutions and pools."""

from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from jax import lax

from qjax import ops, steps
from qjax.interop.tflite.model import PADDINGS, FileTensor
from qjax.interop.tflite.writing import Writing, fused, image_shape
from qjax.targets import UnsupportedError
from qjax.window import Window


def linear(file: Writing, step: steps.Linear, x: FileTensor) -> FileTensor:
    if step.output is None or step.kernel_scale is None:
        raise UnsupportedError("its result is not quantized")
    if np.any(step.kernel_zero_point):
        raise UnsupportedError("its kernel has a zero point")
    write = {"dense": _dense, "conv": _conv, "transposed": _conv_transpose}[step.kind]
    result = file.limited(write(file, step, x), step.activation)
    return file.reshaped(result, file.out.shape)


def pool(file: Writing, step: steps.MaxPool | steps.AvgPool, x: FileTensor) -> FileTensor:
    if file.out.format is None:
        raise UnsupportedError("its result is not quantized")
    image, window = file.as_image(x), _two_dimensional(step.window(x.shape[1:-1]))
    is_max, padding = isinstance(step, steps.MaxPool), _padding(window, image)
    lowest = file.out.grid.format.min
    if padding is None and is_max:
        image = file.padded(image, [*window.padding, (0, 0)], lowest)
    elif padding is None:
        raise UnsupportedError('an average can be padded only as "SAME" does it')
    options = schema.Pool2DOptionsT(**_sliding(window, padding))
    options.filterHeight, options.filterWidth = window.shape
    kind, shape = "MAX_POOL_2D" if is_max else "AVERAGE_POOL_2D", image_shape(file.out.shape)
    return file.reshaped(file.emit(kind, [image], options, shape=shape), file.out.shape)


def _dense(file: Writing, step: steps.Linear, x: FileTensor) -> FileTensor:
    keeps = len(x.shape) > 2
    options = schema.FullyConnectedOptionsT(fused(step.activation), keepNumDims=keeps)
    kernel, bias = _parameters(file, step, x, np.transpose(step.kernel), options)
    # On 16-bit inputs, a bias of zeros would select another kernel than no bias does.
    inputs = [x, kernel, None if step.bias is None and x.type == "int16" else bias]
    version = 11 if options.quantizedBiasType else 5 * keeps
    return file.emit("FULLY_CONNECTED", inputs, options, version=version)


def _conv(file: Writing, step: steps.Linear, x: FileTensor) -> FileTensor:
    image, window = file.as_image(x), _two_dimensional(step.window(x.shape[1:-1]))
    if (padding := _padding(window, image)) is None:
        image = file.padded(image, [*window.padding, (0, 0)])
    kernel = np.reshape(step.kernel, window.shape + step.kernel.shape[-2:])
    groups, shape = step.feature_group_count, image_shape(file.out.shape)
    fields = _sliding(window, padding) | {"fusedActivationFunction": fused(step.activation)}
    fields["dilationHFactor"], fields["dilationWFactor"] = window.dilation
    options: Any
    if groups > 1 and kernel.shape[2] == 1:
        options = schema.DepthwiseConv2DOptionsT(depthMultiplier=shape[3] // groups, **fields)
        parameters = _parameters(file, step, x, kernel.transpose(2, 0, 1, 3), options, axis=3)
        return file.emit("DEPTHWISE_CONV_2D", [image, *parameters], options, shape=shape)
    options = schema.Conv2DOptionsT(**fields)
    parameters = _parameters(file, step, x, kernel.transpose(3, 0, 1, 2), options)
    version = 8 if options.quantizedBiasType else 6 * (groups > 1)
    return file.emit("CONV_2D", [image, *parameters], options, shape=shape, version=version)


def _conv_transpose(file: Writing, step: steps.Linear, x: FileTensor) -> FileTensor:
    """The operator has no groups, dilation or explicit padding: zeros and a slice stand in."""
    image, window = file.as_image(x), _two_dimensional(step.window(x.shape[1:-1]))
    batch, *size, features = image_shape(file.out.shape)
    groups, (down, across) = step.feature_group_count, window.dilation
    kernel = np.zeros((*window.extent, x.shape[-1], features), step.kernel.dtype)
    rows = np.split(kernel[::down, ::across], groups, 2)
    for group, block in enumerate(np.split(np.asarray(step.kernel), groups, -1)):
        np.split(rows[group], groups, 3)[group][...] = block

    # How much the result lacks, on each side, of the one that "VALID" gives.
    crops = np.subtract(window.extent, 1)[:, None] - window.padding
    same = lax.padtype_to_pads(size, window.extent, window.strides, "SAME")
    is_same = np.array_equal(crops, same) and np.all(np.less_equal(window.strides, window.extent))
    kernel = np.pad(kernel, [*np.maximum(-crops, 0)[:, ::-1], (0, 0), (0, 0)])
    crops = np.maximum(crops, 0) * (not is_same)
    shape = (batch, *(crops.sum(1) + size).tolist(), features)

    fields = _sliding(window, schema.Padding.SAME if is_same else None)
    options = schema.TransposeConvOptionsT(fusedActivationFunction=fused(step.activation), **fields)
    weights, bias = _parameters(file, step, x, kernel[::-1, ::-1].transpose(3, 0, 1, 2), options)
    inputs = [file.constant(shape), weights, image, bias]
    result = file.emit("TRANSPOSE_CONV", inputs, options, shape=shape)
    file.has_fixed_batch = True
    if not crops.any():
        return result
    return file.sliced(result, [slice(low, -high or None) for low, high in crops.tolist()])


def _parameters(
    file: Writing, step: steps.Linear, x: FileTensor, kernel: Any, options: Any, axis: int = 0
) -> tuple[FileTensor, FileTensor]:
    """The kernel's tensor and the bias's. A 32-bit bias on 16-bit inputs is noted in `options`."""
    scale, bias = np.array(step.kernel_scale, np.float32), step.bias
    if bias is None:
        bias = np.zeros(1, np.int64 if x.type == "int16" else np.int32)
    elif isinstance(bias, ops.Wide):
        bias = bias.to_numpy()
    elif x.type == "int16":
        options.quantizedBiasType = schema.TensorType.INT32

    def tensor(name: str, data: np.ndarray, scale: np.ndarray, axis: int) -> FileTensor:
        name, zeros = f"{file.out.name}/{name}", np.zeros(scale.shape, np.int64)
        return FileTensor(name, data.shape, data.dtype.name, scale, zeros, axis, data=data)

    bias = np.broadcast_to(bias, kernel.shape[axis])
    return tensor("kernel", kernel, scale, axis), tensor("bias", bias, scale * x.scale, 0)


def _two_dimensional(window: Window) -> Window:
    if len(window.shape) == 2:
        return window
    return Window(
        (1, *window.shape), (1, *window.strides), ((0, 0), *window.padding), (1, *window.dilation)
    )


def _padding(window: Window, x: FileTensor) -> int | None:
    """The schema's code for the window's padding, if it has one."""
    for code in sorted(PADDINGS, reverse=True):
        extent, spatial = window.extent, x.shape[1:3]
        if lax.padtype_to_pads(spatial, extent, window.strides, PADDINGS[code]) == [
            *window.padding
        ]:
            return code
    return None


def _sliding(window: Window, padding: int | None) -> dict[str, int]:
    code = schema.Padding.VALID if padding is None else padding
    return {"padding": code, "strideH": window.strides[0], "strideW": window.strides[1]}
