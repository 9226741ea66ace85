"""Operators that exporters use to work out shapes and constants."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qjax import steps
from qjax.interop.errors import broadcast_shape, require
from qjax.interop.onnx.parse import Operator, dtype_of
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.moves import file_shape, integers
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Value, known, scalar, unit_grid
from qjax.targets import UnsupportedError

_FOLDS: dict[str, Callable[..., Any]] = {
    "Pow": lambda base, exponent: np.power(base.astype(np.float64), exponent).astype(base.dtype),
    "Sqrt": np.sqrt,
    "Reciprocal": np.reciprocal,
    "Sign": np.sign,
    "Mod": np.mod,
    "Equal": np.equal,
    "Where": np.where,
}
_OPERANDS = {"Pow": 2, "Mod": 2, "Equal": 2, "Where": 3}


@reads(*_FOLDS)
def _fold(g: Graph, op: Operator, *operands: Any) -> np.ndarray:
    arrays, fold = [known(each) for each in operands], _FOLDS[op.kind]
    require(len(arrays) == _OPERANDS.get(op.kind, 1), f"it has {len(arrays)} inputs")
    require(op.kind in ("Equal", "Where") or arrays[0].dtype != bool, "it takes booleans")
    g.model.reserve(broadcast_shape(*(each.shape for each in arrays)))
    # With fmod, the remainder has the dividend's sign and not the divisor's.
    return np.asarray((np.fmod if op.kind == "Mod" and op.get("fmod", 0) else fold)(*arrays))


@reads("Constant")
def _constant(g: Graph, op: Operator) -> np.ndarray:
    require(len(op.attributes) == 1, "it must have one attribute")
    (name,) = op.attributes
    if name in ("sparse_value", "value_string", "value_strings"):
        raise UnsupportedError(f"it holds a {name}")
    if name.startswith(("value_int", "value_float")):
        kind = int if "int" in name else float
        value = op.get(name, list if name.endswith("s") else kind)
        return np.array(value, np.int64 if kind is int else np.float32)
    return op.get("value", np.ndarray)


@reads("ConstantOfShape")
def _constant_of_shape(g: Graph, op: Operator, shape: Any) -> np.ndarray:
    fill = scalar(op.get("value", np.zeros(1, np.float32)))
    return np.broadcast_to(fill, g.model.reserve(integers(shape)))


@reads("Shape")
def _shape(g: Graph, op: Operator, x: Any) -> np.ndarray:
    shape = file_shape(g, x)
    return np.array(shape[op.get("start", 0) : op.get("end", len(shape))], np.int64)


@reads("Cast")
def _cast(g: Graph, op: Operator, x: Any) -> Any:
    dtype = dtype_of(op.outputs[0], op.get("to", int))
    if dtype.kind not in "biuf" or dtype.isbuiltin != 1:
        raise UnsupportedError(f"it casts to {dtype}")
    if not isinstance(x, Value):
        g.model.reserve(x.shape)
        return known(x).astype(dtype)
    if dtype == np.float32:
        unit = [steps.Dequantize.build(unit_grid(x.source.grid.format))] if x.is_codes else x.chain
        return x.over(x.source, *unit)
    grid = x.single_grid
    is_whole = x.is_codes or (grid and grid.scale == 1 and grid.zero_point == 0)
    if not is_whole or dtype not in (x.source.dtype, np.int32, np.int64):
        raise UnsupportedError(f"it casts a computed tensor to {dtype}")
    return x.over(x.source)
