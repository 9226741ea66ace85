"""From a `Network` to an ONNX or QONNX file, with the network's own inputs and outputs."""

from typing import Any

import numpy as np
import onnx
from onnx import helper

from qjax import targets
from qjax.interop.errors import Refusals

# Importing a module enters its steps in the table.
from qjax.interop.onnx.writing import layers  # noqa: F401
from qjax.interop.onnx.writing.builder import WRITERS, Builder, Held
from qjax.network import Network, Node, Tensor, needed
from qjax.targets import UnsupportedError

_OPSET, _IR_VERSION = 14, 7


def write(net: Network) -> bytes:
    """QOperator form for the target `"onnxruntime"`, and QONNX for `"finn"`."""
    if targets.get(net.target).file == "tflite":
        raise ValueError(f"path must end in .tflite for a network of target {net.target!r}")
    nodes, refusals = needed(net.nodes, net.outputs), Refusals()
    b = Builder(net.target, list(net.tensors))
    b.finals = set(net.outputs).difference(*(node.inputs for node in nodes))
    for tensor in net.inputs:
        b.scope, is_kept = tensor.name, b.dtype(tensor) == tensor.dtype
        b.held[tensor.name] = _plain(tensor.name if is_kept else b.cast(tensor.name, "f4"), tensor)
    for node in nodes:
        out = node.output
        b.scope, b.held[out.name] = out.name, _plain(out.name, out)
        with refusals.at(out.name, type(node.step).__name__):
            _write_node(b, node, [net.tensors[name] for name in node.inputs])
    refusals.check(f"save this network for {net.target!r}")

    # The qonnx executor needs fixed shapes; its cleanup can change the batch size.
    batch = 1 if net.target == "finn" else "batch"
    inputs = [_declared(tensor.name, tensor, tensor.dtype, batch) for tensor in net.inputs]
    outputs, names = [], {tensor.name: tensor.name for tensor in net.inputs}
    for tensor in map(net.tensors.__getitem__, net.outputs):
        b.scope, dtype = (
            tensor.name,
            np.dtype(np.int64) if tensor.name in b.labels else tensor.dtype,
        )
        name = b.plain(tensor).name
        if tensor.name not in b.labels and b.dtype(tensor) != dtype:
            name = b.cast(name, dtype)
        if name in names:
            name = b.op("Identity", name)
        names[name] = name if tensor.name in names.values() else tensor.name
        outputs.append(_declared(names[name], tensor, dtype, batch))
    for tensor_name, held in b.held.items():
        if tensor_name not in net.outputs and net.tensors[tensor_name] not in net.inputs:
            names.setdefault(held.name, tensor_name)
    return _model(b, inputs, outputs, names).SerializeToString()


def _write_node(b: Builder, node: Node, inputs: list[Tensor]) -> None:
    out, keys = node.output, ((b.target, kind) for kind in type(node.step).__mro__)
    writer = next((WRITERS[key] for key in keys if key in WRITERS), None)
    if writer is None:
        raise UnsupportedError("the file has no operator for it")
    if out.dtype == np.int32 and inputs and all(each.format for each in inputs):
        b.reaches[out.name] = max(map(b.reach, inputs))
    b.held[out.name] = writer(b, node.step, out, *inputs)


def _model(
    b: Builder, inputs: list[Any], outputs: list[Any], names: dict[str, str]
) -> onnx.ModelProto:
    """The finished model, in which `names` replace the builder's own."""
    for ends in (ends for node in b.nodes for ends in (node.input, node.output)):
        ends[:] = [names.get(name, name) for name in ends]
    named: list[Any] = [*b.value_infos, *b.initializers]
    for each in named:
        each.name = names.get(each.name, each.name)
    declared = {each.name for each in outputs}
    infos = [each for each in b.value_infos if each.name not in declared]
    graph = helper.make_graph(b.nodes, "qjax", inputs, outputs, b.initializers, value_info=infos)
    versions = {"": _OPSET} | {node.domain: 1 for node in b.nodes if node.domain}
    opsets = [helper.make_opsetid(*each) for each in versions.items()]
    model = helper.make_model(
        graph, opset_imports=opsets, ir_version=_IR_VERSION, producer_name="qjax"
    )
    return onnx.shape_inference.infer_shapes(model) if b.target == "finn" else model


def _plain(name: str, tensor: Tensor) -> Held:
    return Held(name, tuple(range(len(tensor.shape))))


def _declared(name: str, tensor: Tensor, dtype: np.dtype, batch: int | str) -> onnx.ValueInfoProto:
    kind = helper.np_dtype_to_tensor_dtype(dtype)
    return helper.make_tensor_value_info(name, kind, [batch, *tensor.shape[1:]])
