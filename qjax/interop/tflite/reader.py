"""A .tflite file to a `Network`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np

from qjax import steps
from qjax.interop.errors import InvalidModelError, Refusals, UnsupportedModelError
from qjax.interop.tflite import read_arithmetic, read_movement
from qjax.interop.tflite.decode import decode
from qjax.interop.tflite.model import NOT_IN_MICRO, TARGETS, FileTensor, Model, Operator
from qjax.interop.tflite.reading import Reading
from qjax.network import Network, Tensor, needed
from qjax.targets import UnsupportedError

READERS = read_arithmetic.READERS | read_movement.READERS


def read(path: Path, target: str | None) -> Network:
    """Loads the file's main subgraph, with quantizers around it where it takes or gives codes."""
    if target is None or target not in TARGETS:
        raise ValueError(
            f"the runtimes round differently, so a .tflite file needs a target, one of "
            f"{', '.join(map(repr, TARGETS))}; got {target!r}"
        )
    model = _with_tables(decode(path.read_bytes()))
    for tensor in model.inputs:
        if any(axis and tensor.shape[axis : axis + 1] == (1,) for axis in tensor.dynamic):
            raise UnsupportedModelError(
                f"input {tensor.name!r} of {path} leaves its size open; convert the model with "
                f"a fixed size for each axis after the batch"
            )
    graph, refusals = Reading(model, target), Refusals()
    inputs, outputs = [], []
    for tensor in model.inputs:
        with refusals.at(tensor.name, "input"):
            inputs.append(_enter(graph, tensor))
    for op in model.operators:
        with refusals.at(op.outputs[0].name, op.kind):
            _translate(graph, op)
        for tensor in op.outputs:
            _stand_in(graph, tensor)
    refusals.check(f"load {path} for target {target!r}")
    for tensor in model.outputs:
        with refusals.at(tensor.name, "output"):
            outputs.append(_leave(graph, tensor).name)
    refusals.check(f"load {path}")
    ends = [*outputs, *(graph.values[tensor].name for tensor in model.inputs)]
    nodes = needed(list(graph.nodes.values()), ends)
    return Network(tuple(nodes), tuple(inputs), tuple(outputs), target)


def _translate(graph: Reading, op: Operator) -> None:
    if read_movement.fold_sizes(graph, op):
        return
    if op.kind not in READERS:
        raise UnsupportedError("qjax does not support this operator")
    if op.kind in NOT_IN_MICRO and graph.target == "tflite-micro":
        raise UnsupportedError("tflite-micro has no quantized form of this operator")
    READERS[op.kind](graph, op)


def _enter(graph: Reading, tensor: FileTensor) -> Tensor:
    """The network's input for one of the file's."""
    if tensor.data is not None:
        raise InvalidModelError("it is empty or a constant")
    _stand_in(graph, tensor)
    shape = tensor.shape if tensor in graph.shared else graph.per_example(tensor.shape)
    codes = graph.values[tensor] = graph.describe(tensor, shape)
    if not (tensor.format and tensor.scale.size):
        return codes
    real = Tensor(graph.fresh(f"{tensor.name}:real"), shape)
    graph.add(steps.Quantize.build(graph.target, tensor.grid), [real], codes)
    return real


def _leave(graph: Reading, tensor: FileTensor) -> Tensor:
    """The network's output for one of the file's."""
    codes = graph.fetch(tensor, lift=graph.lifts(tensor.shape))
    if not (tensor.format and tensor.scale.size):
        return codes
    real = Tensor(graph.fresh(f"{tensor.name}:real"), codes.shape)
    return graph.add(steps.Dequantize.build(tensor.grid), [codes], real)


def _stand_in(graph: Reading, tensor: FileTensor) -> None:
    """Gives a refused node's result a value, so that the nodes after it can still be judged."""
    if tensor not in graph.values and tensor.data is None:
        graph.values[tensor] = Tensor(tensor.name, (1, *tensor.shape[1:]))


def _with_tables(model: Model) -> Model:
    """Shortens `GATHER(table, CAST(x) - lowest code)`, as the writer spells it, to read `x`."""
    makers = {tensor: op for op in model.operators for tensor in op.outputs}

    def inputs_of(kind: str, count: int, tensor: Any) -> Sequence[Any]:
        op = makers.get(tensor)
        return op.operands(count) if op and op.kind == kind else [None] * count

    for op in model.operators:
        if op.kind == "GATHER":
            table, index = op.operands(2)
            wide, offset = inputs_of("ADD", 2, index)
            (x,) = inputs_of("CAST", 1, wide)
            if x and x.type in ("int8", "int16") and np.array_equal(offset.data, [-x.format.min]):
                op.inputs = [table, x]
    return model.pruned()
