"""Thresholds against the `qonnx` package, and QONNX models against float ONNX Runtime."""

import dataclasses
import functools
import itertools
import tempfile
from pathlib import Path

import jax
import numpy as np
import onnx
from onnx import helper, numpy_helper

import qjax
from benchmarks.cpu.case import Case, model_path, network_macs, onnx_runtime
from benchmarks.timing import waiting

BATCH = 256
QONNX = "qonnx.custom_op.general"


def thresholds():
    """Multithreshold"""
    return {
        f"{count} a channel, {layout}": functools.partial(_multithreshold, count, layout)
        for count, layout in itertools.product((1, 3, 15, 255), ("NCHW", "NHWC"))
    }


def qonnx():
    """QONNX models, batch 256"""
    return {
        "TFC, 1 bit": lambda: _model(model_path("qonnx-zoo/TFC_1W1A.onnx"), "binary"),
        "TFC, 2 bits": lambda: _model(model_path("qonnx-zoo/TFC_2W2A.onnx"), "low-bit"),
        **{f"CNV, {bits}-bit, untrained": functools.partial(_cnv, bits) for bits in (1, 2)},
    }


def _multithreshold(count, layout):
    from qonnx.custom_op.general.multithreshold import MultiThreshold

    rng, axis = np.random.default_rng(0), layout.index("C")
    x = np.moveaxis(rng.standard_normal((1, 256, 64, 64), np.float32), 1, axis).copy()
    context = {"x": x, "t": np.sort(rng.standard_normal((256, count), np.float32))}
    node = MultiThreshold(helper.make_node("MultiThreshold", ["x", "t"], ["y"], data_layout=layout))
    peer = functools.partial(node.execute_node, context, None)
    peer()
    ours = jax.jit(lambda x: qjax.ops.multithreshold(x, context["t"], channel_axis=axis))
    return Case(waiting(ours, x), context["y"], {"qonnx": peer}, traffic=2 * x.nbytes)


def _cnv(bits):
    """FINN's CIFAR-10 network in the form that Brevitas exports, with random parameters."""
    rng, graph = np.random.default_rng(0), _Graph()

    def quantize(x, bits, scale=1):
        if bits == 1:
            return graph.emit("BipolarQuant", x, scale, domain=QONNX)
        return graph.emit("Quant", x, scale, 0, bits, domain=QONNX, signed=1, narrow=1)

    def layer(x, channels, features, window):
        shape = (features, channels, *window) if window else (channels, features)
        weights = quantize(rng.normal(size=shape), bits)
        return graph.emit("Conv" if window else "MatMul", x, weights)

    x, channels, window = quantize("x", 8, 2**-7), 3, (3, 3)
    for size in (64, 64, "pool", 128, 128, "pool", 256, 256, "flatten", 512, 512):
        if size == "pool":
            x = graph.emit("MaxPool", x, kernel_shape=[2, 2], strides=[2, 2])
        elif size == "flatten":
            x, window = graph.emit("Flatten", x), ()
        else:
            gain, offset, mean = rng.normal([[1], [0], [0]], 0.3, (3, size))
            variance = np.full(size, channels * np.prod(window) / 2)
            sums, channels = layer(x, channels, size, window), size
            x = quantize(graph.emit("BatchNormalization", sums, gain, offset, mean, variance), bits)
    model = graph.model("x", (1, 3, 32, 32), layer(x, channels, 10, ()))
    with tempfile.TemporaryDirectory() as folder:
        onnx.save(model, path := Path(folder) / "cnv.onnx")
        return _model(path, "binary" if bits == 1 else "low-bit")


def _model(path, operands):
    network = qjax.load(path)
    x = np.random.default_rng(0).random((BATCH, *network.inputs[0].shape[1:]), np.float32)
    peer, expected = onnx_runtime(_as_floats(onnx.load(path)).SerializeToString(), x)
    return Case(
        waiting(network, x),
        lambda result: np.testing.assert_allclose(result, expected, 1e-5, 1e-5),
        {"ONNX Runtime, float": peer},
        macs=network_macs(network, BATCH),
        operands=operands,
    )


def _as_floats(model):
    """The same graph in standard float operators, at the batch size `BATCH`."""
    graph = _Graph(constants=list(model.graph.initializer))
    constants = {each.name: numpy_helper.to_array(each) for each in graph.constants}
    for node in model.graph.node:
        if node.op_type not in ("Quant", "BipolarQuant"):
            graph.nodes.append(node)
            continue
        x, scale = node.input[0], constants[node.input[1]]
        if node.op_type == "BipolarQuant":
            graph.emit("Where", graph.emit("Less", x, 0), -scale, scale)
        else:
            assert not constants[node.input[2]].any(), "zero points are not converted"
            flags = {each.name: bool(each.i) for each in node.attribute}
            format = qjax.Int(int(constants[node.input[3]]), flags["signed"], flags["narrow"])
            is_scaled = np.any(scale != 1)
            steps = graph.emit("Div", x, scale) if is_scaled else x
            codes = graph.emit("Round", graph.emit("Clip", steps, format.min, format.max))
            if is_scaled:
                graph.emit("Mul", codes, scale)
        graph.nodes[-1].output[0] = node.output[0]
    (source,) = (each for each in model.graph.input if each.name not in constants)
    shape = [size.dim_value for size in source.type.tensor_type.shape.dim]
    return graph.model(source.name, (BATCH, *shape[1:]), model.graph.output[0].name)


@dataclasses.dataclass
class _Graph:
    nodes: list = dataclasses.field(default_factory=list)
    constants: list = dataclasses.field(default_factory=list)

    def emit(self, kind, *inputs, **attributes):
        """Adds a node whose inputs are names or float constants, and names its result."""
        names = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        result = f"{kind}{len(self.nodes)}_{len(self.constants)}"
        self.nodes.append(helper.make_node(kind, names, [result], **attributes))
        return result

    def constant(self, value):
        name = f"constant{len(self.constants)}"
        self.constants.append(numpy_helper.from_array(np.array(value, np.float32), name))
        return name

    def model(self, source, shape, result):
        inputs = [helper.make_tensor_value_info(source, onnx.TensorProto.FLOAT, shape)]
        outputs = [helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, None)]
        graph = helper.make_graph(self.nodes, "model", inputs, outputs, self.constants)
        opsets = [helper.make_opsetid("", 11), helper.make_opsetid(QONNX, 1)]
        return helper.make_model(graph, opset_imports=opsets, ir_version=8)
