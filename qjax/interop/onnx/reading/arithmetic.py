"""Elementwise operators. With a constant operand they only lengthen a value's chain."""

import dataclasses
import functools
from typing import Any

import numpy as np

from qjax import steps
from qjax.formats import INT32
from qjax.interop.errors import broadcast_shape, require
from qjax.interop.onnx.floats import CURVES, OPERATIONS, Curve, evaluate, holding
from qjax.interop.onnx.parse import Operator
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Coded, Value, computed, known
from qjax.network import Tensor
from qjax.qarray import Grid
from qjax.targets import UnsupportedError

_FUSED: dict[str, Any] = {"add": steps.Add, "multiply": steps.Mul}


@reads(*OPERATIONS)
def _binary(g: Graph, op: Operator, first: Any, *others: Any) -> Any:
    require(len(others) == 1 or op.kind in ("Max", "Min"), "it must have two inputs")
    return functools.reduce(functools.partial(apply, g, OPERATIONS[op.kind]), others, first)


@reads("Relu")
def _relu(g: Graph, op: Operator, x: Any) -> Any:
    return apply(g, "maximum", x, np.float32(0))


@reads("Clip")
def _clip(g: Graph, op: Operator, x: Any, low: Any = None, high: Any = None) -> Any:
    for operation, name, limit in (("maximum", "min", low), ("minimum", "max", high)):
        if name in op.attributes:
            limit = np.float32(op.get(name, float))
        x = x if limit is None else apply(g, operation, x, limit)
    return x


@reads("Neg")
def _negate(g: Graph, op: Operator, x: Any) -> Any:
    return apply(g, "multiply", x, np.int8(-1))


@reads("HardSigmoid")
def _hard_sigmoid(g: Graph, op: Operator, x: Any) -> Any:
    terms = (op.get("alpha", 0.2), op.get("beta", 0.5), 0, 1)
    for operation, term in zip(("multiply", "add", "maximum", "minimum"), terms, strict=True):
        x = apply(g, operation, x, np.float32(term))
    return x


@reads(*CURVES)
def _curve(g: Graph, op: Operator, x: Any, *constants: Any) -> Any:
    require(len(constants) == (op.kind == "PRelu"), f"it has {1 + len(constants)} inputs")
    if not isinstance(x, Value):
        g.model.reserve(broadcast_shape(x.shape, *(known(each).shape for each in constants)))
        require(known(x).dtype != bool, "it takes booleans")
        return evaluate([Curve(op.kind, tuple(map(known, constants)))], known(x))
    x, *arrays = g.aligned(x, *constants) if constants else (x,)
    return x.then(Curve(op.kind, tuple(each.astype(np.float32) for each in arrays)))


@reads("LeakyRelu")
def _leaky_relu(g: Graph, op: Operator, x: Any) -> Value:
    return computed(x).then(Curve("PRelu", (np.full(1, op.get("alpha", 0.01), np.float32),)))


@reads("BatchNormalization")
def _batch_norm(g: Graph, op: Operator, x: Any, *statistics: Any) -> Value:
    if op.get("training_mode", 0):
        raise UnsupportedError("it is in training mode")
    require(len(statistics) == 4, "it must have five inputs")
    require(len({known(each).size for each in statistics}) == 1, "its statistics differ in size")
    shape = (known(statistics[0]).size, *[1] * (len(x.shape) - 2))
    gamma, beta, mean, variance = (known(each).reshape(shape) for each in statistics)
    # ONNX Runtime's order of operations.
    gain = 1 / np.sqrt(variance + np.float32(op.get("epsilon", 1e-5))) * gamma
    return apply(g, "add", apply(g, "multiply", x, gain), beta - mean * gain)


def apply(g: Graph, operation: str, a: Any, b: Any) -> Any:
    """One of `steps.Arithmetic`'s operations on two operands of any kind."""
    if isinstance(a, Value) and isinstance(b, Value):
        return _of_values(g, operation, a, b)
    if isinstance(a, Value) or isinstance(b, Value):
        is_first = isinstance(b, Value)
        return _with_constant(g, operation, *((b, a) if is_first else (a, b)), is_first)
    a, b = known(a), known(b)
    require(a.dtype != bool, "it takes booleans")
    g.model.reserve(broadcast_shape(a.shape, b.shape))
    return getattr(np, operation)(a, b).astype(a.dtype)


def _with_constant(g: Graph, operation: str, x: Value, operand: Any, is_first: bool) -> Value:
    x, constant = g.aligned(x, operand)
    is_clip = operation in ("maximum", "minimum")
    if x.is_codes and is_clip:
        return x.over(_clipped(g, operation, x.source, constant))
    if x.is_codes and operation == "add" and x.source.dtype == constant.dtype == np.int32:
        reach = min(g.reach(x.source) + int(np.abs(constant).max()), INT32.max - 1)
        step = steps.Arithmetic(operation, constant)
        return x.over(g.emit(step, x.source, grid=x.source.grid, reach=reach))
    constant = constant.astype(np.float32)
    result = x.then(steps.Arithmetic(operation, constant, is_first))

    if is_clip and constant.size == 1 and (fused := x.fused):

        def clipped(out: Grid) -> Tensor:
            return _clipped(
                g, operation, fused(out), steps.host.quantize("half_even", constant, out)
            )

        return dataclasses.replace(result, fused=clipped)

    if g.target == "onnxruntime" and isinstance(operand, Coded) and operation in _FUSED:
        _, codes, scale, zero_point = g.aligned(x, operand.codes, operand.scale, operand.zero_point)
        grid = Grid(scale, zero_point, operand.format)
        codes = np.array(codes, operand.format.dtype, ndmin=len(x.source.shape))
        tensor = g.emit(steps.Constant(codes), grid=grid, shape=codes.shape)
        other = Value.of(tensor, None, steps.Dequantize.build(grid))
        return _fusing(g, operation, result, *((other, x) if is_first else (x, other)))

    # Scaling whole numbers by a constant is what dequantizing them does.
    grid = x.grid
    is_scaling = operation == "multiply" and constant.ndim == 1 and np.all(constant > 0)
    if is_scaling and grid and np.all(grid.scale == 1):
        return x.over(x.source, steps.Dequantize.build(dataclasses.replace(grid, scale=constant)))
    return result


def _clipped(g: Graph, operation: str, codes: Tensor, limit: np.ndarray) -> Tensor:
    format = codes.grid.format
    if np.all(limit <= format.min if operation == "maximum" else limit >= format.max):
        return codes
    return g.emit_like(steps.Arithmetic(operation, limit.astype(codes.dtype)), codes)


def _of_values(g: Graph, operation: str, a: Value, b: Value) -> Value:
    if len(a.shape) != len(b.shape):
        raise UnsupportedError("its inputs have different ranks, so their batch axes differ")
    a, b = a.then(), b.then()
    broadcast_shape(a.shape, b.shape)
    if np.prod(a.shape) >= np.prod(b.shape):
        b = g.arrange(b, (a := g.arrange(a)).axes)
    else:
        a = g.arrange(a, (b := g.arrange(b)).axes)

    is_sum = g.target == "finn" and operation in ("add", "subtract")
    if is_sum and a.grid and _adds_exactly(g, a, b):
        reach = g.reach(a.source) + g.reach(b.source)
        format = holding(-reach, reach) if reach < 2**15 else INT32
        grid = dataclasses.replace(a.grid, format=format)
        add = steps.Add.of_integers(subtract=operation == "subtract", format=format)
        total = g.emit(add, a.source, b.source, grid=grid, reach=reach)
        return Value.of(total, a.axes, steps.Dequantize.build(grid))

    step = steps.Arithmetic(operation)
    result = Value.of(g.emit(step, g.applied(a).source, g.applied(b).source), a.axes)
    if g.target != "onnxruntime" or operation not in _FUSED:
        return result
    return _fusing(g, operation, result, a, b)


def _adds_exactly(g: Graph, a: Value, b: Value) -> bool:
    """Whether the float sum is the sum of the codes times one scale, with no rounding."""
    p, q = a.single_grid, b.single_grid
    if p is None or q is None or p.zero_point or q.zero_point or p.scale != q.scale:
        return False
    return np.frexp(p.scale)[0] == 0.5 and g.reach(a.source) + g.reach(b.source) <= 2**24


def _fusing(g: Graph, operation: str, result: Value, a: Value, b: Value) -> Value:
    """Offers QLinearAdd or QLinearMul in place of the float operation."""
    p, q = a.single_grid, b.single_grid
    if p is None or q is None or p.format != q.format or p.format.bits > 8:
        return result
    # Where the left operand is the same along the innermost loop, ONNX Runtime swaps the two.
    long = [result.order[axis] for axis, size in enumerate(result.shape) if size > 1]
    if long and len(result.order) == len(result.shape) and a.source.shape[long[-1]] == 1:
        (a, p), (b, q) = (b, q), (a, p)

    def fused(out: Grid) -> Tensor:
        return g.emit(_FUSED[operation].build(g.target, p, q, out), a.source, b.source, grid=out)

    return dataclasses.replace(result, fused=fused)
