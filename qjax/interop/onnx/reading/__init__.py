"""From an ONNX or QONNX file to a `Network`."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import numpy as np

from qjax.interop.errors import InvalidModelError, Refusals, require
from qjax.interop.onnx.parse import QONNX_DOMAIN, Model, Operator

# Importing a module enters its operators in the table.
from qjax.interop.onnx.reading import constants, optimiser, qlinear, reductions, resize  # noqa: F401
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.qonnx import annotated
from qjax.interop.onnx.reading.registry import READERS, Reader
from qjax.interop.onnx.reading.values import Value, computed
from qjax.network import Network, Tensor
from qjax.targets import UnsupportedError

# Stands for a tensor of which nothing is known, because the node that makes it was refused.
_UNKNOWN = object()


def read(path: Path, target: str | None = None) -> Network:
    """Reads a file for `"finn"` if it has QONNX's operators or types, else for `"onnxruntime"`."""
    model = Model(path)
    is_qonnx = model.annotations or any(op.domain == QONNX_DOMAIN for op in model.operators)
    own = "finn" if is_qonnx else "onnxruntime"
    if target not in (None, own):
        raise ValueError(f"target must be None or {own!r} for {path.name}, got {target!r}")

    refusals, g = Refusals(), Graph(model, own)
    if not is_qonnx and not any(_is_quantized(op) for op in model.operators):
        for op in model.operators:
            with refusals.at(op.name, op.kind):
                raise UnsupportedError("it is not quantized: this is a float model")
        refusals.check(f"load {path.name}")

    if not is_qonnx:
        optimiser.rewrite(model)
    values: dict[str, Any] = {**model.constants, "": None}
    results: list[Tensor] = []
    with np.errstate(all="ignore"):
        for name in model.inputs:
            g.scope, values[name] = name, _UNKNOWN
            with refusals.at(name, "input"):
                x = g.placeholder(name, is_input=True)
                values[name] = annotated(g, x, model.annotations.get(name, ""))
        for op in model.operators:
            outputs: tuple[Any, ...] = ()
            with refusals.at(op.name, op.kind):
                outputs = _read_operator(g, op, [_find(values, name) for name in op.inputs])
            for n, name in enumerate(op.outputs):
                if name and name in values:
                    raise InvalidModelError(f"the tensor {name!r} is made twice")
                if name:
                    values[name] = outputs[n] if n < len(outputs) else _stand_in(g, name)
                    g.claim(name, values[name])
        for name in model.outputs:
            g.scope = name
            with refusals.at(name, "output"):
                if (value := _find(values, name)) is not _UNKNOWN:
                    results.append(_output(g, computed(value)))
    refusals.check(f"load {path.name}")
    return g.network(results)


def _read_operator(g: Graph, op: Operator, inputs: list[Any]) -> tuple[Any, ...]:
    if (op.domain, op.kind) not in READERS:
        raise UnsupportedError("qjax has no such operation")
    if any(each is _UNKNOWN for each in inputs):
        return ()
    g.scope, reader = op.outputs[0], READERS[op.domain, op.kind]
    _require_inputs(reader, inputs)
    outputs = reader(g, op, *inputs)
    outputs = outputs if isinstance(outputs, tuple) else (outputs,)
    if any(name in g.model.needed for name in op.outputs[len(outputs) :]):
        raise UnsupportedError(f"qjax makes only the first {len(outputs)} of its outputs")
    return outputs


def _require_inputs(reader: Reader, inputs: list[Any]) -> None:
    """A reader's parameters after the graph and the operator say which inputs a node needs."""
    _, _, *parameters = inspect.signature(reader).parameters.values()
    named = [each for each in parameters if each.kind != each.VAR_POSITIONAL]
    least = sum(each.default is each.empty for each in named)
    require(sum(each is not None for each in inputs[:least]) == least, "it lacks an input")
    require(named != parameters or len(inputs) <= len(named), f"it has {len(inputs)} inputs")
    for each in inputs:
        if isinstance(each, np.ndarray) and not _is_number(each.dtype):
            raise UnsupportedError(f"it takes a constant of type {each.dtype}")


def _is_number(dtype: np.dtype) -> bool:
    return dtype.name in ("int4", "uint4") or (dtype.kind in "biuf" and dtype.isbuiltin == 1)


def _output(g: Graph, value: Value) -> Tensor:
    value = value.with_batch_axis()
    value = g.arrange(value, range(len(value.shape)))
    if value.grid and g.target == "finn":
        value = value.over(g.labelled(value.source, value.grid), *value.chain)
    return g.applied(value).source


def _find(values: dict[str, Any], name: str) -> Any:
    if name not in values:
        raise InvalidModelError(f"nothing before it makes the tensor {name!r}")
    return values[name]


def _stand_in(g: Graph, name: str) -> Any:
    """What a refused node would have made, so that the nodes after it can be checked too."""
    with contextlib.suppress(UnsupportedError):
        return g.placeholder(name)
    return _UNKNOWN


def _is_quantized(op: Operator) -> bool:
    return op.kind.startswith(("QLinear", "QGemm")) or op.kind.endswith(("Linear", "Integer"))
