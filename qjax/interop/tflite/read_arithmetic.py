"""The steps for operators that compute. Their arithmetic is in `qjax.steps`."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax import steps, targets
from qjax.interop.errors import InvalidModelError, axis_of, checked_shape, checked_window
from qjax.interop.tflite.model import FUSED, PADDINGS, TABLES, FileTensor, Operator
from qjax.interop.tflite.reading import Reading, Shape, require_alike
from qjax.network import Tensor
from qjax.steps import host
from qjax.targets import UnsupportedError
from qjax.window import Window

_BIAS_TYPES = {schema.TensorType.INT32: "int32", schema.TensorType.INT64: "int64"}


def conv(graph: Reading, op: Operator) -> None:
    x, kernel = op.operands(2)
    is_depthwise = op.kind == "DEPTHWISE_CONV_2D"
    options = op.options_of("DepthwiseConv2D" if is_depthwise else "Conv2D")
    codes = _kernel(kernel, 4).transpose((1, 2, 0, 3) if is_depthwise else (1, 2, 3, 0))
    source, *_, channels, features = _image(graph, x), *codes.shape
    groups = x.shape[3] // channels
    if x.shape[3] % channels or features % groups or (is_depthwise and channels > 1):
        raise InvalidModelError(f"a kernel of shape {kernel.shape} does not fit input {x.shape}")
    dilation = (options.dilationHFactor, options.dilationWFactor)
    window = _window(x.name, x.shape, codes.shape[:2], options, dilation)
    shape = (x.shape[0], *window.output_shape(x.shape[1:3]), features)
    source, padding = _without_pad(graph, source, np.array(window.padding))
    step = _linear(
        graph,
        op,
        (x, kernel, op.optional(2)),
        codes,
        options,
        strides=window.strides,
        padding=padding.tolist(),
        kernel_dilation=dilation,
        feature_group_count=groups,
    )
    graph.emit(step, [source], op.output, shape)


def conv_transpose(graph: Reading, op: Operator) -> None:
    size, kernel, x = op.operands(3)
    options, source = op.options_of("TransposeConv"), _image(graph, x)
    codes = _kernel(kernel, 4).transpose(1, 2, 3, 0)[::-1, ::-1]
    # Where the size is an input of the model, tflite-micro too takes the output's stated shape.
    stated = op.output.shape if size in graph.shared else size.integers(4)
    shape = checked_shape(op.output.name, (x.shape[0], *stated[1:3], codes.shape[3]))
    # The operator is the gradient of the convolution that takes its output's shape to its input's.
    window = _window(op.output.name, shape, codes.shape[:2], options)
    if (*window.output_shape(shape[1:3]), codes.shape[2]) != x.shape[1:]:
        raise UnsupportedError(f"its options do not take shape {x.shape} to {shape}")
    if options.padding == schema.Padding.SAME and np.greater(window.strides, window.shape).any():
        _refuse_for_xnnpack(graph, x, 'strides longer than the kernel, with padding "SAME"')
    padding = [
        (taps - 1 - low, new + low - 1 - (old - 1) * stride)
        for old, new, taps, stride, (low, _) in zip(
            x.shape[1:3], shape[1:3], window.shape, window.strides, window.padding, strict=True
        )
    ]
    tensors = (x, kernel, op.optional(3))
    step = _linear(
        graph, op, tensors, codes, options, transposed=True, strides=window.strides, padding=padding
    )
    graph.emit(step, [source], op.output, shape)


def dense(graph: Reading, op: Operator) -> None:
    x, kernel = op.operands(2)
    options, codes = op.options_of("FullyConnected"), _kernel(kernel, 2).T
    if options.weightsFormat or options.quantSpec is not None:
        raise UnsupportedError("its weights are in a special format")
    (channels, features), size = codes.shape, math.prod(x.shape)
    rows = x.shape[:-1] if options.keepNumDims else (size // channels,)
    if math.prod(rows) * channels != size:
        raise InvalidModelError(f"a kernel of shape {kernel.shape} does not fit input {x.shape}")
    step = _linear(graph, op, (x, kernel, op.optional(2)), codes, options)
    lift = graph.lifts((*rows, channels), [len(rows)])
    graph.emit(step, [graph.fetch(x, (*rows, channels), lift)], op.output, (*rows, features), lift)


def pool(graph: Reading, op: Operator) -> None:
    (x,), options, out = op.operands(1), op.options_of("Pool2D"), op.output
    source, grid = _image(graph, x), x.grid
    require_alike(x, out)
    window = _window(x.name, x.shape, (options.filterHeight, options.filterWidth), options)
    geometry = (window.shape, window.strides, PADDINGS[options.padding])
    step: steps.Step = steps.MaxPool(*geometry)
    if op.kind == "AVERAGE_POOL_2D":
        step = steps.AvgPool.build(graph.target, grid, grid, *geometry)
    shape = (x.shape[0], *window.output_shape(x.shape[1:3]), x.shape[3])
    if (activation := _activation(options)) != steps.UNBOUNDED:
        # XNNPACK leaves average pools to LiteRT's own kernel.
        rule = targets.get(graph.target).bounds if op.kind == "MAX_POOL_2D" else "half_away"
        bounds = host.bounds(rule, activation, grid)
        for operation, bound in zip(("maximum", "minimum"), bounds, strict=True):
            result = Tensor.on(graph.fresh(out.name), graph.per_example(shape), grid)
            source = graph.add(step, [source], result)
            step = steps.Arithmetic(operation, np.array([bound], result.dtype))
    graph.emit(step, [source], out, shape)


def reduction(graph: Reading, op: Operator) -> None:
    x, which = op.operands(2)
    axes = {axis_of(axis, len(x.shape)) for axis in which.integers()}
    lift, grid = graph.lifts(x.shape, axes), x.grid
    source, kept = (
        graph.fetch(x, lift=lift),
        tuple(1 if i in axes else n for i, n in enumerate(x.shape)),
    )
    keepdims = op.kind != "ARG_MAX" and op.options_of("Reducer").keepDims
    shape = kept if keepdims else tuple(n for i, n in enumerate(x.shape) if i not in axes)
    inner = [axis + lift for axis in axes]
    step: steps.Step
    if op.kind == "ARG_MAX":
        step = steps.ArgMax(axis_of(which.integers(1)[0], len(x.shape)) + lift)
        if op.output.type not in ("int32", "int64"):
            raise InvalidModelError(f"its labels cannot be {op.output.type}")
    elif op.kind == "MEAN":
        out = op.output.grid
        step = steps.Mean.build(graph.target, grid, out, source.shape, inner, keepdims=keepdims)
    else:
        require_alike(x, op.output)
        if not 3 <= len(source.shape) <= 5 or len(x.shape) - 1 in axes:
            raise UnsupportedError("only a maximum over spatial axes is supported")
        window = tuple(n if i in inner else 1 for i, n in enumerate(source.shape))[1:-1]
        graph.emit(steps.MaxPool(window, 1), [source], op.output, kept, lift, shape)
        return
    graph.emit(step, [source], op.output, shape, lift)


def binary(graph: Reading, op: Operator) -> None:
    a, b = op.operands(2)
    grids, step = (a.grid, b.grid, op.output.grid), steps.Step()
    if op.kind in ("MAXIMUM", "MINIMUM"):
        require_alike(a, b, op.output)
        step = steps.Arithmetic(op.kind.lower())
    elif op.kind == "MUL":
        step = steps.Mul.build(graph.target, *grids, activation=_activation(op.options_of("Mul")))
    elif op.kind == "PRELU":
        step = steps.Prelu.build(graph.target, *grids)
    else:
        options, powers = op.options_of(op.kind.title()), np.log2([grid.scale for grid in grids])
        may_shift = a.type == "int16" and options.potScaleInt16 and graph.target != "tflite-micro"
        if may_shift and np.allclose(powers, np.rint(powers), 0, 1e-3):
            raise UnsupportedError("it uses LiteRT's old kernel for power-of-two scales")
        subtract, activation = op.kind == "SUB", _activation(options)
        step = steps.Add.build(graph.target, *grids, subtract=subtract, activation=activation)
    operands, shape = graph.broadcast([a, b])
    graph.emit(step, operands, op.output, shape)


def unary(graph: Reading, op: Operator) -> None:
    (x,), out, target = op.operands(1), op.output, graph.target
    step: steps.Step
    if op.kind == "DEQUANTIZE":
        step = steps.Dequantize.build(x.grid)
        if out.format:
            raise InvalidModelError(f"its result cannot be {out.type}")
    elif op.kind == "QUANTIZE" and x.format is None:
        step = steps.Quantize.build(target, out.grid)
    elif op.kind == "QUANTIZE":
        step = steps.Requantize.build(target, x.grid, out.grid)
    elif op.kind == "LEAKY_RELU":
        alpha = _finite("alpha", op.options_of("LeakyRelu").alpha)
        step = steps.Table.build(target, "leaky_relu", x.grid, out.grid, alpha=alpha)
    else:
        is_approximate = op.kind == "GELU" and op.options_of("Gelu").approximate
        function = "gelu_tanh" if is_approximate else TABLES[op.kind]
        step = steps.Table.build(target, function, x.grid, out.grid)
    graph.emit(step, graph.broadcast([x])[0], out, x.shape)


def softmax(graph: Reading, op: Operator) -> None:
    (x,), beta = op.operands(1), _finite("beta", op.options_of("Softmax").beta)
    if beta <= 0:
        raise UnsupportedError(f"its beta is {beta}")
    lift = graph.lifts(x.shape, [axis_of(-1, len(x.shape))])
    step = steps.Softmax.build(graph.target, x.grid, op.output.grid, x.shape[-1], beta=beta)
    graph.emit(step, [graph.fetch(x, lift=lift)], op.output, x.shape, lift)


def gather(graph: Reading, op: Operator) -> None:
    """A table, as the writer spells it; the reader has taken out the casting of the index."""
    table, x = op.operands(2)
    format = x.format
    if not format or format.bits > 16 or not x.scale.size or table.shape != (format.levels,):
        raise UnsupportedError("only a table of every code, read at CAST(x) + offset, is supported")
    require_alike(table, op.output)
    step = steps.Table.of_entries(table.constant(), format)
    graph.emit(step, graph.broadcast([x])[0], op.output, x.shape)


def _linear(
    graph: Reading, op: Operator, tensors: Any, codes: np.ndarray, options: Any, **geometry: Any
) -> steps.Linear:
    x, kernel, bias = tensors
    if kernel.zero_point.any():
        _refuse_for_xnnpack(graph, x, "a kernel with a zero point")
    if kernel.zero_point.any() and (op.kind != "FULLY_CONNECTED" or kernel.scale.size > 1):
        # Only a dense layer with one scale reads its kernel's zero point.
        kernel = dataclasses.replace(kernel, zero_point=np.zeros_like(kernel.zero_point))
    x_grid, kernel_grid = x.grid, kernel.channel_grid(3 if op.kind == "DEPTHWISE_CONV_2D" else 0)
    types = ("int32", "int64") if x.type == "int16" else ("int32",)
    if bias and (bias.type not in types or bias.constant().size != codes.shape[-1]):
        raise InvalidModelError(f"its bias must be {codes.shape[-1]} of {' or '.join(types)}")
    if op.output.type != x.type:
        raise UnsupportedError(f"it takes {x.type} and gives {op.output.type}")
    if not np.all(kernel_grid.scale) or (op.kind == "DEPTHWISE_CONV_2D" and not bias):
        _refuse_for_xnnpack(graph, x, "a kernel scale of 0, or a depthwise kernel with no bias")
    if kernel.type != "int8":
        raise UnsupportedError(f"its kernel is {kernel.type}, not int8")
    return steps.Linear.build(
        graph.target,
        x_grid,
        np.ascontiguousarray(codes),
        kernel_grid,
        _bias(graph, op, tensors, options, codes.shape[-1]),
        op.output.grid,
        activation=_activation(options),
        **geometry,
    )


def _bias(
    graph: Reading, op: Operator, tensors: Any, options: Any, features: int
) -> np.ndarray | None:
    """The bias, in the type that selects the kernel that the runtime runs."""
    (x, kernel, bias), is_micro = tensors, graph.target == "tflite-micro"
    values = bias and bias.constant().ravel()
    if x.type != "int16":
        return values
    stated = _BIAS_TYPES.get(getattr(options, "quantizedBiasType", 0))
    if bias and stated not in (None, bias.type) and not is_micro:
        raise InvalidModelError(f"its quantized_bias_type is {stated}, and its bias is {bias.type}")
    # LiteRT's optimized dense kernel leaves these cases to the one for 64-bit sums.
    is_left = stated == "int64" or (kernel.scale.size == 1 and kernel.zero_point.any())
    if op.kind == "FULLY_CONNECTED" and graph.target == "litert" and is_left:
        return np.zeros(features, np.int64) if values is None else values.astype(np.int64)
    if not bias and stated == "int32" and not (is_micro and op.kind == "TRANSPOSE_CONV"):
        return np.zeros(features, np.int32)
    return values


def _refuse_for_xnnpack(graph: Reading, x: FileTensor, what: str) -> None:
    if graph.target == "litert" and x.type == "int8":
        raise UnsupportedError(f"XNNPACK leaves {what} to a kernel that qjax does not match")


def _kernel(kernel: FileTensor, rank: int) -> np.ndarray:
    if len(kernel.shape) != rank or 0 in kernel.shape:
        raise InvalidModelError(f"its kernel must have {rank} axes, none empty, not {kernel.shape}")
    return kernel.constant()


def _image(graph: Reading, x: FileTensor) -> Tensor:
    if len(x.shape) != 4:
        raise InvalidModelError(f"its input must have 4 axes, not the shape {x.shape}")
    if graph.lifts(x.shape):
        raise UnsupportedError(f"the first axis of its input {x.shape} is not the batch")
    return graph.fetch(x)


def _window(name: str, shape: Shape, taps: Shape, options: Any, dilation: Any = 1) -> Window:
    strides = (options.strideH, options.strideW)
    window = checked_window(shape[1:3], taps, strides, PADDINGS.get(options.padding, ""), dilation)
    checked_shape(f"{name}, padded", (*(np.sum(window.padding, 1) + shape[1:3]), shape[3]))
    return window


def _without_pad(graph: Reading, x: Tensor, padding: np.ndarray) -> tuple[Tensor, np.ndarray]:
    """A convolution pads for free, so it takes over a `Pad` with zeros that comes before it."""
    node = graph.nodes.get(x.name)
    if not node or not isinstance(pad := node.step, steps.Pad) or node.inputs[0] not in graph.nodes:
        return x, padding
    if pad.mode != "constant" or pad.value != x.zero_point or any(pad.widths[2]):
        return x, padding
    return graph.nodes[node.inputs[0]].output, padding + pad.widths[:2]


def _activation(options: Any) -> steps.Activation:
    if options.fusedActivationFunction not in FUSED:
        raise UnsupportedError(f"it has fused activation {options.fusedActivationFunction}")
    return FUSED[options.fusedActivationFunction]


def _finite(name: str, value: float) -> float:
    if not math.isfinite(value):
        raise InvalidModelError(f"its {name} is {value}")
    return value


READERS: dict[str, Callable[[Reading, Operator], None]] = {
    "CONV_2D": conv,
    "DEPTHWISE_CONV_2D": conv,
    "TRANSPOSE_CONV": conv_transpose,
    "FULLY_CONNECTED": dense,
    "SOFTMAX": softmax,
    "GATHER": gather,
    **dict.fromkeys(("AVERAGE_POOL_2D", "MAX_POOL_2D"), pool),
    **dict.fromkeys(("MEAN", "REDUCE_MAX", "ARG_MAX"), reduction),
    **dict.fromkeys(("ADD", "SUB", "MUL", "PRELU", "MAXIMUM", "MINIMUM"), binary),
    **dict.fromkeys(("QUANTIZE", "DEQUANTIZE", *TABLES), unary),
}
