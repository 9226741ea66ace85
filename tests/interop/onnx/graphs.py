"""Builds small ONNX models, and runs files in the real runtimes."""

import warnings

import numpy as np
import onnx
import onnxruntime
from onnx import helper, numpy_helper
from qonnx.core.modelwrapper import ModelWrapper
from qonnx.core.onnx_exec import execute_onnx
from qonnx.transformation.infer_shapes import InferShapes
from qonnx.util.cleanup import cleanup_model

QONNX = "qonnx.custom_op.general"
LEVELS = list(onnxruntime.GraphOptimizationLevel.__members__.values())
_CUSTOM = ("Quant", "BipolarQuant", "Trunc", "MultiThreshold", "QuantAvgPool2d", "MaxPoolNHWC")


class Sketch:
    """`g.Conv(x, weights, pads=...)` adds a node. Inputs that are not names become constants."""

    def __init__(self, opset=13, qonnx_version=1):
        self.nodes, self.constants, self.inputs = [], [], []
        self.versions = {"": opset, QONNX: qonnx_version, "com.microsoft": 1}
        self.rng = np.random.default_rng(1)

    def input(self, *shape, dtype=np.float32):
        kind = helper.np_dtype_to_tensor_dtype(np.dtype(dtype))
        self.inputs.append(helper.make_tensor_value_info(f"x{len(self.inputs)}", kind, shape))
        return self.inputs[-1].name

    def normal(self, *shape, scale=1.0):
        return self.rng.normal(0, scale, shape).astype(np.float32)

    def __getattr__(self, kind):
        def add(*inputs, outputs=1, domain=None, **attributes):
            name = f"{kind}_{len(self.nodes)}"
            results = [f"{name}_out{n}" for n in range(outputs)]
            if domain is None:
                domain = QONNX if kind in (*_CUSTOM, "XnorPopcountMatMul") else ""
            names = [each if isinstance(each, str) else self._constant(each) for each in inputs]
            self.nodes.append(
                helper.make_node(kind, names, results, name, domain=domain, **attributes)
            )
            return results[0] if outputs == 1 else results

        return add

    def _constant(self, value):
        array = np.asarray(value)
        array = array.astype(np.float32) if array.dtype == np.float64 else array
        self.constants.append(numpy_helper.from_array(array, f"constant{len(self.constants)}"))
        return self.constants[-1].name

    def model(self, *outputs):
        is_qonnx = any(node.domain == QONNX for node in self.nodes)
        floats = helper.make_tensor_type_proto(onnx.TensorProto.FLOAT, None) if is_qonnx else None
        results = [onnx.ValueInfoProto(name=name, type=floats) for name in outputs]
        graph = helper.make_graph(self.nodes, "sketch", self.inputs, results, self.constants)
        domains = {"", *(node.domain for node in self.nodes)}
        opsets = [helper.make_opsetid(each, self.versions.get(each, 1)) for each in domains]
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=8 if self.versions[""] < 21 else 11
        )

    def save(self, folder, *outputs):
        model = self.model(*outputs)
        is_typed = model.graph.output[0].HasField("type")
        onnx.save(
            model if is_typed else onnx.shape_inference.infer_shapes(model), folder / "model.onnx"
        )
        return folder / "model.onnx"


def run_onnxruntime(path, inputs, level=LEVELS[-1], also=(), **settings):
    """The file's outputs and the tensors in `also`, by name."""
    model, options = onnx.load(path), onnxruntime.SessionOptions()
    present = {each.name for each in model.graph.output}
    model.graph.output.extend(onnx.ValueInfoProto(name=n) for n in also if n not in present)
    options.graph_optimization_level, options.intra_op_num_threads = level, 1
    for key, value in settings.items():
        options.add_session_config_entry(f"session.{key}", value)
    session = onnxruntime.InferenceSession(model.SerializeToString(), options)
    feeds = {each.name: x for each, x in zip(session.get_inputs(), inputs, strict=True)}
    names = [each.name for each in model.graph.output]
    return dict(zip(names, session.run(names, feeds), strict=True))


def cleaned(path, batch):
    """A QONNX file after `qonnx`'s cleanup, and the file's own name for each renamed tensor."""
    with warnings.catch_warnings(action="ignore"):
        model = ModelWrapper(str(path))
        for node in model.graph.node:
            node.domain, node.doc_string = node.domain and QONNX, node.output[-1]
        model = model.transform(InferShapes())
        for each in (*model.graph.input[1:], *model.graph.output):
            if model.get_initializer(each.name) is None:
                each.type.tensor_type.shape.dim[0].dim_value = batch
        model = cleanup_model(model, override_inpsize=batch if batch > 1 else None)
    return model, {node.output[-1]: node.doc_string for node in model.graph.node}


def run_qonnx(model, inputs):
    """Every tensor of the executor, by name."""
    feeds = {each.name: x for each, x in zip(model.graph.input, inputs, strict=True)}
    with warnings.catch_warnings(action="ignore"):
        return execute_onnx(model, feeds, return_full_exec_context=True)


def as_stored(array, tensor):
    """A tensor of the file in the layout that a loaded network keeps it in."""
    last = np.moveaxis(array, 1, -1) if array.ndim > 2 else array
    long = [size for size in tensor.shape[1:] if size > 1]
    is_last = [size for size in last.shape[1:] if size > 1] == long
    return (last if is_last else array).reshape(len(array), *tensor.shape[1:])


def as_tuple(results):
    return results if isinstance(results, tuple) else (results,)
