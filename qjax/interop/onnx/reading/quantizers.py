"""ONNX's quantizers, and how a chain before any quantizer becomes thresholds or a table."""

from collections.abc import Callable
from typing import Any

import numpy as np

from qjax import steps
from qjax.formats import Format, Int, format_of
from qjax.interop.errors import InvalidModelError, axis_of, require
from qjax.interop.onnx.floats import evaluate, is_monotone
from qjax.interop.onnx.parse import RUNTIME_DOMAIN, Operator, dtype_of
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Coded, Value, known
from qjax.network import Tensor
from qjax.qarray import Grid
from qjax.steps import Step, host
from qjax.targets import UnsupportedError

_CODE_TYPES = {2: "uint8", 3: "int8", 4: "uint16", 5: "int16", 21: "uint4", 22: "int4"}


@reads("QuantizeLinear")
@reads("QuantizeLinear", domain=RUNTIME_DOMAIN)
def quantize_linear(g: Graph, op: Operator, x: Any, scale: Any, zero_point: Any = None) -> Any:
    kind = _CODE_TYPES.get(op.get("output_dtype", 0) or 2, "floats")
    stored = kind if zero_point is None else known(zero_point).dtype.name
    format = _code_format(stored)
    require(kind == stored or not op.get("output_dtype", 0), "its zero point is no output_dtype")
    scale = _in_float32(op, "precision", scale)
    scale, zero_point = _parameters(op, x, scale, zero_point)
    if not isinstance(x, Value):
        grid = Grid(scale, zero_point, format)
        return host.quantize("half_even", known(x), grid).astype(format.dtype)
    if scale.size > 1 or zero_point.size > 1 or x.is_codes:
        raise UnsupportedError("it must quantize floats, with one scale for the whole tensor")
    grid = Grid(scale.reshape(()), zero_point.reshape(()), format)
    return x.over(x.fused(grid) if x.fused else linear_codes(g, x, grid))


def linear_codes(g: Graph, x: Value, grid: Grid) -> Tensor:
    """QuantizeLinear on a computed tensor."""
    step = steps.Quantize.build("onnxruntime", grid)
    if is_on(x, grid):
        return x.source
    return codes_of(g, x, grid, step, lambda real: host.quantize("half_even", real, grid))


def is_on(x: Value, grid: Grid) -> bool:
    """Whether `x` is just codes of that format, scale and zero point, dequantized."""
    own = x.single_grid
    return own is not None and own.format == grid.format and host.same_grid(own, grid)


@reads("DequantizeLinear")
@reads("DequantizeLinear", domain=RUNTIME_DOMAIN)
def dequantize_linear(g: Graph, op: Operator, x: Any, scale: Any, zero_point: Any = None) -> Any:
    require(x is not None, "it lacks an input")
    scale, zero_point = _parameters(op, x, _in_float32(op, "output_dtype", scale), zero_point)
    if not isinstance(x, Value):
        format = _code_format(known(x).dtype.name)
        return Coded.of(known(x).astype(format.dtype), scale, zero_point, format)
    if not x.is_codes:
        raise InvalidModelError("its input holds no codes")
    x, scale, zero_point = g.aligned(x, scale, zero_point)
    if scale.ndim > 1 or zero_point.size > 1:
        raise UnsupportedError("its scales or zero points vary along an axis of an activation")
    grid = Grid(scale, zero_point, x.source.grid.format)
    if grid.format.bits <= 16 and not grid.format.min <= zero_point <= grid.format.max:
        raise InvalidModelError(f"its zero point {zero_point} is no {grid.format} code")
    return x.over(g.labelled(x.source, grid), steps.Dequantize.build(grid))


def _in_float32(op: Operator, attribute: str, scale: Any) -> np.ndarray:
    """A quantizer's scale. The type that it computes in is the attribute's, or else the scale's."""
    scale, code = known(scale), op.get(attribute, 0)
    dtype = dtype_of(op.outputs[0], code) if code else scale.dtype
    if dtype != np.float32:
        raise UnsupportedError(f"it computes in {dtype}, and qjax in float32")
    return scale.astype(dtype)


def _code_format(dtype: str) -> Format:
    """The format of one of ONNX's integer types."""
    if dtype not in (*_CODE_TYPES.values(), "int32"):
        raise UnsupportedError(f"its codes are {dtype}")
    return Int(4, signed=dtype == "int4") if dtype.endswith("int4") else format_of(dtype)


def codes_of(
    g: Graph,
    x: Value,
    out: Grid,
    step: Step,
    function: Callable[[np.ndarray], np.ndarray],
    channels: int = 1,
) -> Tensor:
    """Runs a quantizer, which is `step` on floats and `function` in NumPy, on `x`.

    Where `x` comes from integers, its chain and the quantizer become one integer step.
    `channels` is 1 if the quantizer treats all channels alike.
    """
    source, format = x.source, out.format

    def whole(integers: np.ndarray) -> np.ndarray:
        return function(evaluate(x.chain, integers))

    if source.format is not None and format.bits <= 16:
        is_uniform = x.is_uniform and channels == 1
        if is_uniform and source.format.bits <= 8 and format.levels > 4:
            entries = whole(host.codes_of(source.format)[:, None]).astype(format.dtype).ravel()
            return g.emit(steps.Table.of_entries(entries, source.format), source, grid=out)
        if g.target == "finn" and format.bits <= 8 and x.is_per_channel and is_monotone(x.chain):
            rows, _ = g.model.reserve((1 if is_uniform else source.shape[-1], format.levels))
            folded = steps.Threshold.of_function(whole, g.reach(source), format, rows)
            return g.emit(folded, source, grid=out)
    return g.emit(step, g.applied(x).source, grid=out)


def scales_of(scale: Any) -> np.ndarray:
    scale = known(scale)
    if not (scale.size and np.all((scale > 0) & (scale < np.inf))):
        raise InvalidModelError("its scale is not a positive number")
    # QKeras's converter writes powers of two in other types, in which they divide alike.
    if scale.dtype != np.float32 and np.any(np.frexp(scale)[0] != 0.5):
        raise UnsupportedError(f"its scale is {scale.dtype}, and qjax computes in float32")
    return scale.astype(np.float32)


def _parameters(op: Operator, x: Any, scale: Any, zero_point: Any) -> tuple[np.ndarray, np.ndarray]:
    """ONNX's scale and zero point, shaped to broadcast against `x`."""
    if op.get("block_size", 0):
        raise UnsupportedError("it has a scale for each block")
    scale = scales_of(scale)
    zero_point = np.int32(0) if zero_point is None else known(zero_point).astype(np.int32)
    if scale.size == zero_point.size == 1:
        return scale.reshape(()), zero_point.reshape(())
    axis = axis_of(op.get("axis", 1), len(x.shape))
    if axis == 0 and isinstance(x, Value):
        raise UnsupportedError("its scales vary along the batch axis")
    if {scale.size, zero_point.size} - {1, x.shape[axis]}:
        raise InvalidModelError(f"it has {scale.size} scales for axis {axis} of shape {x.shape}")
    shape = (-1, *[1] * (len(x.shape) - 1 - axis))
    return scale.reshape(shape), zero_point.reshape(shape)
