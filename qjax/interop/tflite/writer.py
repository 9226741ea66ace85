"""A `Network` to a .tflite file."""

import functools
from collections.abc import Callable

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax import steps
from qjax.formats import BIPOLAR
from qjax.interop.errors import Refusals
from qjax.interop.tflite import write_tables, write_windows
from qjax.interop.tflite.encode import encode
from qjax.interop.tflite.model import MIRRORS, TARGETS, FileTensor, Model
from qjax.interop.tflite.writing import Writing, described, fused, image_shape
from qjax.network import Network, Tensor, needed
from qjax.targets import UnsupportedError


def write(net: Network) -> bytes:
    """The file takes and gives codes: the quantizers at the network's ends become its metadata."""
    if net.target not in TARGETS:
        raise ValueError(
            f"a network for target {net.target!r} is saved as .onnx; a .tflite file needs one of "
            f"the targets {', '.join(map(repr, TARGETS))}"
        )
    file, refusals = Writing(net.target), Refusals()
    makers = {node.output.name: node for node in net.nodes}
    values: dict[str, FileTensor] = {}
    inputs = []
    for real, codes in zip(net.inputs, net.integer_inputs, strict=True):
        is_direct = codes is real or makers[codes.name].inputs == (real.name,)
        file.out = tensor = codes if is_direct else real
        inputs.append(values.setdefault(tensor.name, described(tensor)))
        with refusals.at(tensor.name, "input"):
            if tensor.format and _storable(tensor).dtype.itemsize < 4:
                # Clamping a narrow input lets the file take any code of its type.
                values[tensor.name] = file.limited(inputs[-1])
    ends = [(name, makers.get(name)) for name in net.outputs]
    outputs = [
        node.inputs[0] if node and isinstance(node.step, steps.Dequantize) else name
        for name, node in ends
    ]
    for node in needed(net.nodes, outputs, set(values)):
        name, step = node.output.name, node.step
        file.sources = [net.tensors[each] for each in node.inputs]
        values[name] = described(node.output)  # Stands in if the node is refused.
        with refusals.at(name, getattr(step, "name", type(step).__name__)):
            if type(step) not in WRITERS:
                raise UnsupportedError("the format has no operator that gives the same result")
            file.out, operands = _storable(node.output), [values[each] for each in node.inputs]
            operators = functools.partial(WRITERS[type(step)], file, step)
            has_one_type = isinstance(step, steps.Linear | steps.Add | steps.Mul | steps.Mean)
            values[name] = (
                file.at_one_width(operators, *operands) if has_one_type else operators(*operands)
            )
            if values[name].name.startswith(f"{name}/"):
                values[name].name = name
    refusals.check("save this network as .tflite")

    model = Model([*file.makers.values()], inputs, [values[name] for name in outputs]).pruned()
    has_batch = not file.has_fixed_batch and all(each.shape[:1] == (1,) for each in inputs)
    for each in model.tensors:
        each.dynamic = (0,) if has_batch and each.data is None else ()
    return encode(model)


def _storable(tensor: Tensor) -> Tensor:
    if tensor.format == BIPOLAR or isinstance(tensor.scale, tuple):
        raise UnsupportedError("the format has no bipolar or per-channel activations")
    return tensor


def _convert(file: Writing, step: steps.Step, x: FileTensor) -> FileTensor:
    if isinstance(step, steps.Dequantize):
        return file.emit("DEQUANTIZE", [x], schema.DequantizeOptionsT())
    return file.quantized(x)


def _binary(file: Writing, step: steps.Add | steps.Mul, a: FileTensor, b: FileTensor) -> FileTensor:
    if a.type == "int32":
        raise UnsupportedError("its operands are sums, not codes")
    kind = "MUL"
    options: object = schema.MulOptionsT(fused(step.activation))
    if isinstance(step, steps.Add):
        kind, table = ("SUB", schema.SubOptionsT) if step.subtract else ("ADD", schema.AddOptionsT)
        options = table(fused(step.activation), potScaleInt16=False)
    result = file.emit(kind, [a, b], options, version=3 * (kind == "SUB" and len(a.shape) > 4))
    return file.limited(result, step.activation)


def _prelu(file: Writing, step: steps.Prelu, x: FileTensor, slopes: FileTensor) -> FileTensor:
    return file.limited(file.emit("PRELU", [x, slopes]))


def _extreme(
    file: Writing, step: steps.Arithmetic, x: FileTensor, *other: FileTensor
) -> FileTensor:
    if file.out.format is None or step.operation not in ("maximum", "minimum"):
        raise UnsupportedError("float arithmetic is not exact on every runtime")
    return file.extreme(step.operation.upper(), x, *(other or [file.constant(step.constant, x)]))


def _mean(file: Writing, step: steps.Mean, x: FileTensor) -> FileTensor:
    if step.output is None:
        raise UnsupportedError("its result is not quantized")
    options = schema.ReducerOptionsT(step.keepdims)
    return file.limited(file.emit("MEAN", [x, file.constant(step.axes)], options))


def _softmax(file: Writing, step: steps.Softmax, x: FileTensor) -> FileTensor:
    return file.limited(file.emit("SOFTMAX", [x], schema.SoftmaxOptionsT(step.beta)))


def _arg_max(file: Writing, step: steps.ArgMax | steps.TopK, x: FileTensor) -> FileTensor:
    if isinstance(step, steps.TopK) and step.k > 1:
        raise UnsupportedError("only the best label can be saved")
    axis = (step.axis if isinstance(step, steps.ArgMax) else -1) % len(x.shape)
    options = schema.ArgMaxOptionsT(schema.TensorType.INT32)
    like = FileTensor("", x.shape[:axis] + x.shape[axis + 1 :], "int32")
    labels = file.emit("ARG_MAX", [x, file.constant(axis)], options, like=like)
    return file.reshaped(labels, file.out.shape)


def _constant(file: Writing, step: steps.Constant) -> FileTensor:
    return file.constant(step.value, described(file.out))


def _reshape(file: Writing, step: steps.Reshape, x: FileTensor) -> FileTensor:
    return file.reshaped(x, file.out.shape)


def _transpose(file: Writing, step: steps.Transpose, x: FileTensor) -> FileTensor:
    inputs, version = [x, file.constant(step.axes)], 4 * (len(x.shape) > 4)
    return file.emit("TRANSPOSE", inputs, schema.TransposeOptionsT(), version=version)


def _pad(file: Writing, step: steps.Pad, x: FileTensor) -> FileTensor:
    if step.mode == "constant":
        return file.padded(x, step.widths, np.asarray(step.value).item())
    codes = {mode: code for code, mode in MIRRORS.items()}
    if step.mode not in codes:
        raise UnsupportedError(f"the format cannot pad in mode {step.mode!r}")
    inputs = [x, file.constant([(0, 0), *step.widths])]
    return file.emit("MIRROR_PAD", inputs, schema.MirrorPadOptionsT(codes[step.mode]))


def _slice(file: Writing, step: steps.Slice, x: FileTensor) -> FileTensor:
    return file.sliced(x, [slice(*each) for each in step.slices])


def _concatenate(file: Writing, step: steps.Concatenate, *inputs: FileTensor) -> FileTensor:
    file.has_fixed_batch |= any(each.data is not None for each in inputs)
    options = schema.ConcatenationOptionsT(step.axis % len(file.out.shape))
    # tflite-micro joins at most 10 tensors at a time.
    while True:
        some, shape = inputs[:10], list(file.out.shape)
        shape[options.axis] = sum(each.shape[options.axis] for each in some)
        inputs = (file.emit("CONCATENATION", some, options, shape=shape), *inputs[10:])
        if len(inputs) == 1:
            return inputs[0]


def _resize(file: Writing, step: steps.Resize, x: FileTensor) -> FileTensor:
    image, shape = file.as_image(x), image_shape(file.out.shape)
    for corners, centers in ((False, False), (False, True), (True, False), (True, True)):
        like = steps.Resize.nearest(
            x.shape[1:-1], file.out.shape[1:-1], align_corners=corners, half_pixel_centers=centers
        )
        if like.sources == step.sources:
            inputs = [image, file.constant(shape[1:3])]
            options = schema.ResizeNearestNeighborOptionsT(corners, centers)
            result = file.emit("RESIZE_NEAREST_NEIGHBOR", inputs, options, shape=shape)
            return file.reshaped(result, file.out.shape)
    raise UnsupportedError("no option of RESIZE_NEAREST_NEIGHBOR picks the same pixels")


def _depth_to_space(file: Writing, step: steps.DepthToSpace, x: FileTensor) -> FileTensor:
    if step.mode != "DCR":
        raise UnsupportedError(f"the format has no order {step.mode!r}")
    return file.emit("DEPTH_TO_SPACE", [x], schema.DepthToSpaceOptionsT(step.block))


WRITERS: dict[type[steps.Step], Callable[..., FileTensor]] = {
    steps.Add: _binary,
    steps.ArgMax: _arg_max,
    steps.Arithmetic: _extreme,
    steps.AvgPool: write_windows.pool,
    steps.Concatenate: _concatenate,
    steps.Constant: _constant,
    steps.DepthToSpace: _depth_to_space,
    steps.Dequantize: _convert,
    steps.Linear: write_windows.linear,
    steps.MaxPool: write_windows.pool,
    steps.Mean: _mean,
    steps.Mul: _binary,
    steps.Pad: _pad,
    steps.Prelu: _prelu,
    steps.Quantize: _convert,
    steps.Requantize: _convert,
    steps.Reshape: _reshape,
    steps.Resize: _resize,
    steps.Slice: _slice,
    steps.Softmax: _softmax,
    steps.Table: write_tables.table,
    steps.TopK: _arg_max,
    steps.Transpose: _transpose,
}
