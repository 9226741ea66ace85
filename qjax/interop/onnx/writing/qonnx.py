"""Steps on codes as QONNX.

Between the first quantizer and the last scale every tensor holds whole numbers, as after FINN's
streamlining, so the executor's float32 arithmetic is exact.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import TensorProto, helper

from qjax import steps
from qjax.formats import BIPOLAR, Format
from qjax.interop.onnx.floats import ROUNDINGS
from qjax.interop.onnx.parse import QONNX_DOMAIN
from qjax.interop.onnx.writing.builder import Builder, Held, operand, writes
from qjax.interop.onnx.writing.floats import centred
from qjax.interop.onnx.writing.moves import look_up
from qjax.network import Tensor
from qjax.qarray import Grid
from qjax.steps import host
from qjax.steps.rescale import Rescale
from qjax.steps.tabulated import Affine
from qjax.targets import UnsupportedError

_TARGET = "finn"
_MODES = {rounding.name: mode for mode, rounding in ROUNDINGS.items()}
_LAYOUTS = ("NC", "NCW", "NCHW", "NCDHW")


@writes(steps.Quantize, target=_TARGET)
def _quantize(b: Builder, step: steps.Quantize, out: Tensor, x: Tensor) -> Held:
    if step.rule != "offset_first":
        raise UnsupportedError("it adds its zero point after rounding, and Quant does so before")
    return _codes(b, b.get(x), out, step.grid, step.rounding)


@writes(steps.Threshold, target=_TARGET)
def _threshold(b: Builder, step: steps.Threshold, out: Tensor, x: Tensor) -> Held:
    table = np.asarray(step.thresholds)
    name, axes = b.first(x) if len(table) > 1 or len(x.shape) > 2 else b.get(x)
    if step.signs is not None:
        name = b.op("Mul", name, operand(step.signs, axes))
    if x.format:
        table = np.clip(np.ceil(table.astype(np.float64)), -b.reach(x), b.reach(x) + 1)
    scale = step.format.step if step.out_scale is None else step.out_scale
    bias = step.format.min if step.out_bias is None else step.out_bias
    name = _custom(
        b,
        "MultiThreshold",
        (name, table.astype(np.float32)),
        [out.shape[axis] for axis in axes],
        out_dtype=data_type(step.format),
        out_scale=float(scale),
        out_bias=float(bias),
        data_layout=_LAYOUTS[min(len(axes), 5) - 2],
    )
    return Held(name, axes)


@writes(steps.Table, steps.Requantize, target=_TARGET)
def _table(b: Builder, step: Any, out: Tensor, x: Tensor) -> Held:
    if isinstance(step.rule, Rescale):
        divisor = Grid(np.float32(2) ** step.rule.shift, 0, out.grid.format)
        return _codes(b, b.get(x), out, divisor, step.rule.rounding)
    codes, format = host.codes_of(x.grid.format), out.grid.format
    entries = np.asarray(step(codes.astype(x.dtype)))
    changes = np.diff(entries.astype(np.int32))
    if format.bits <= 8 and (np.all(changes >= 0) or np.all(changes <= 0)):

        def table(sums: np.ndarray) -> np.ndarray:
            return entries[np.clip(sums, codes[0], codes[-1]) - codes[0]]

        return _threshold(b, steps.Threshold.of_function(table, b.reach(x), format, 1), out, x)
    name, axes = b.get(x)
    name = look_up(b, name, entries.astype(np.float32), codes[0])
    return Held(quant(b, name, [out.shape[axis] for axis in axes], format), axes)


@writes(steps.Add, steps.Mul, target=_TARGET)
def _binary(b: Builder, step: Any, out: Tensor, p: Tensor, q: Tensor) -> Held:
    names, axes = b.together(p, q)
    kind = "Sub" if getattr(step, "subtract", False) else type(step).__name__
    format, reach = out.grid.format, b.reach(p) + b.reach(q)
    if isinstance(step.rule, Affine) and not step.rule.shift:
        name = b.op(kind, *names)
        b.bound(out, reach)
        is_inside = format.min <= -reach and reach <= format.max
        return Held(
            name if is_inside else quant(b, name, [out.shape[a] for a in axes], format), axes
        )
    reals = [
        b.op("Mul", centred(b, name, x.zero_point), operand(x.scale, axes))
        for name, x in zip(names, (p, q), strict=True)
    ]
    name = b.op(kind, *reals)
    if step.activation != steps.UNBOUNDED:
        name = b.op("Clip", name, *map(np.float32, step.activation))
    return _codes(b, Held(name, axes), out, out.grid, "half_even")


@writes(steps.Mean, target=_TARGET)
def _sum(b: Builder, step: steps.Mean, out: Tensor, x: Tensor) -> Held:
    name, axes = b.get(x)
    if x.format:
        b.bound(out, b.reach(x) * int(np.prod([x.shape[axis] for axis in step.axes])))
    reduced = sorted(map(axes.index, step.axes))
    name = b.op("ReduceSum", name, reduced, keepdims=int(step.keepdims))
    kept = [axis for axis in axes if step.keepdims or axis not in step.axes]
    return Held(name, tuple(map(sorted(kept).index, kept)))


def quant(
    b: Builder, name: str, shape: Sequence[int], format: Format, rounding: str = "half_even"
) -> str:
    """Rounds and clips to a format, which also tells QONNX the tensor's type."""
    if format is BIPOLAR:
        return _custom(b, "BipolarQuant", (name, np.float32(1)), shape)
    if rounding not in _MODES:
        raise UnsupportedError(f"Quant cannot round {rounding}")
    kind = {"signed": int(format.signed), "narrow": int(format.narrow)}
    inputs = (name, *map(np.float32, (1, 0, format.bits)))
    return _custom(b, "Quant", inputs, shape, rounding_mode=_MODES[rounding], **kind)


def data_type(format: Format) -> str:
    """QONNX's name for the smallest of its types that holds a format."""
    if format.bits == 1:
        return "BIPOLAR" if format.signed else "BINARY"
    return f"{'' if format.signed else 'U'}INT{format.bits}"


def _codes(b: Builder, x: Held, out: Tensor, grid: Grid, rounding: str) -> Held:
    # A Quant with the scale itself would multiply by it again, and leave no whole numbers.
    name, axes = b.op("Div", x.name, operand(grid.scale, x.axes)), x.axes
    if np.any(grid.zero_point):
        name = b.op("Add", name, operand(grid.zero_point, axes))
    return Held(quant(b, name, [out.shape[axis] for axis in axes], grid.format, rounding), axes)


def _custom(
    b: Builder, kind: str, inputs: Sequence[Any], shape: Sequence[int], **attributes: Any
) -> str:
    name = b.op(kind, *inputs, domain=QONNX_DOMAIN, **attributes)
    b.value_infos.append(helper.make_tensor_value_info(name, TensorProto.FLOAT, shape))
    return name
