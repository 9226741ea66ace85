"""ONNX Runtime's integer operators, each read as its float twin between quantizers."""

import dataclasses
from typing import Any

import numpy as np

from qjax.formats import INT32
from qjax.interop.errors import require
from qjax.interop.onnx.parse import RUNTIME_DOMAIN, Operator
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.quantizers import dequantize_linear, quantize_linear
from qjax.interop.onnx.reading.registry import READERS, reads
from qjax.interop.onnx.reading.values import Coded, Value, computed, known
from qjax.targets import UnsupportedError

_TABLES = ("QLinearSigmoid", "QLinearLeakyRelu")
_OTHERS = ("QLinearAveragePool", "QLinearGlobalAveragePool", "QLinearSoftmax")


@reads(*_TABLES, *_OTHERS, domain=RUNTIME_DOMAIN)
def _unary(g: Graph, op: Operator, *operands: Any) -> Any:
    require(len(operands) in (4, 5), f"it has {len(operands)} inputs")
    return _through_twin(g, op, _dequantized(g, op, operands[:3]), *operands[3:])


@reads("QLinearAdd", "QLinearMul", domain=RUNTIME_DOMAIN)
def _binary(g: Graph, op: Operator, *operands: Any) -> Any:
    require(len(operands) in (7, 8), f"it has {len(operands)} inputs")
    return _through_twin(g, op, _dequantized(g, op, operands[:6]), *operands[6:])


@reads("QLinearConcat", domain=RUNTIME_DOMAIN)
def _concatenate(g: Graph, op: Operator, scale: Any, zero_point: Any, *operands: Any) -> Any:
    require(operands and len(operands) % 3 == 0, f"it has {2 + len(operands)} inputs")
    return _through_twin(g, op, _dequantized(g, op, operands), scale, zero_point)


@reads("QLinearConv", "QLinearMatMul")
def _layer(g: Graph, op: Operator, *operands: Any) -> Any:
    require(8 <= len(operands) <= 8 + (op.kind == "QLinearConv"), f"it has {len(operands)} inputs")
    inputs = _layer_inputs(
        g, op, 0 if op.kind == "QLinearConv" else -1, operands[:6], *operands[8:]
    )
    return _through_twin(g, op, inputs, *operands[6:8])


@reads("QGemm", domain=RUNTIME_DOMAIN)
def _gemm(g: Graph, op: Operator, *operands: Any) -> Any:
    require(6 <= len(operands) <= 9, f"it has {len(operands)} inputs")
    if op.get("alpha", 1.0) != 1:
        raise UnsupportedError("its alpha is not 1")
    inputs = _layer_inputs(g, op, 0 if op.get("transB", 0) else 1, operands[:6], *operands[6:7])
    return _through_twin(g, op, inputs, *operands[7:])


@reads("ConvInteger", "MatMulInteger")
def _sums(g: Graph, op: Operator, x: Any, kernel: Any, x_zero: Any = None, zero: Any = None) -> Any:
    # The file scales the sums itself, so the codes keep whatever scale they have.
    require(computed(x).is_codes, "its input holds no codes")
    grid = x.source.grid
    triples = (x, grid.scale, x_zero, kernel, np.float32(1), zero)
    inputs = _dequantized(g, op, triples, 0 if op.kind == "ConvInteger" else -1)
    twin = op.kind.removesuffix("Integer")
    y = READERS["", twin](g, dataclasses.replace(op, kind=twin), *inputs)
    if y.grid is None:
        raise UnsupportedError("its sums could overflow")
    return y.over(y.source)


def _layer_inputs(g: Graph, op: Operator, axis: int, operands: Any, bias: Any = None) -> list[Any]:
    inputs = _dequantized(g, op, operands, axis)
    if bias is None:
        return inputs
    x_scale, scale = (known(operands[n]).ravel() for n in (1, 4))
    require(x_scale.size == 1, "its input must have one scale")
    return [*inputs, Coded.of(known(bias).ravel(), x_scale * scale, 0, INT32)]


def _dequantized(g: Graph, op: Operator, triples: Any, axis: int = 1) -> list[Any]:
    """Each three inputs are codes, a scale and a zero point, which may run along `axis`."""
    op = dataclasses.replace(op, attributes={"axis": axis})
    return [dequantize_linear(g, op, *triples[n : n + 3]) for n in range(0, len(triples), 3)]


def _through_twin(
    g: Graph, op: Operator, inputs: list[Any], scale: Any = None, zero_point: Any = None
) -> Any:
    twin = op.kind.removeprefix("Q").removeprefix("Linear")
    y = READERS["", twin](g, dataclasses.replace(op, kind=twin), *inputs)
    if scale is None and op.kind == "QGemm":
        return y
    is_exact = op.kind in (*_TABLES, "QLinearConcat") or (isinstance(y, Value) and y.fused)
    if not is_exact:
        raise UnsupportedError("qjax cannot match its integer arithmetic on these inputs")
    if zero_point is None:
        first = next((x for x in inputs if isinstance(x, Value)), inputs[0])
        zero_point = np.zeros((), computed(first).source.dtype)
    return quantize_linear(g, op, y, scale, zero_point)
