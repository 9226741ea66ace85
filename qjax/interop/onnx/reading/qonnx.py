"""QONNX's quantizers."""

import re
from typing import Any

import numpy as np

from qjax import steps
from qjax.formats import BIPOLAR, TERNARY, Format, Int
from qjax.interop.errors import InvalidModelError, broadcast_shape, require
from qjax.interop.onnx.floats import ROUNDINGS, Curve, evaluate, holding, is_monotone
from qjax.interop.onnx.parse import QONNX_DOMAIN, Operator
from qjax.interop.onnx.reading.arithmetic import apply
from qjax.interop.onnx.reading.graph import Graph
from qjax.interop.onnx.reading.quantizers import codes_of, scales_of
from qjax.interop.onnx.reading.registry import reads
from qjax.interop.onnx.reading.values import Coded, Value, computed, known, unit_grid
from qjax.qarray import Grid
from qjax.targets import UnsupportedError

_ONE = np.float32(1)
_NAMED: dict[str, Format] = {"BIPOLAR": BIPOLAR, "TERNARY": TERNARY, "BINARY": Int(1, signed=False)}


@reads("Quant", "IntQuant", domain=QONNX_DOMAIN)
def _quant(g: Graph, op: Operator, x: Any, scale: Any, zero_point: Any, bits: Any) -> Any:
    low, high = _limits(op, bits, 1)
    if low == high and not op.get("signed", 1):
        raise UnsupportedError("it has a single code")
    format = BIPOLAR if high == 0 else Int(_width(bits), low < 0, bool(op.get("narrow", 1)))
    return quantized(g, x, format, _rounding(op, "ROUND"), scale, zero_point)


@reads("BipolarQuant", domain=QONNX_DOMAIN)
def _bipolar_quant(g: Graph, op: Operator, x: Any, scale: Any) -> Any:
    signs = quantized(g, x, BIPOLAR)
    if isinstance(signs, Coded):
        return Coded.of(signs.codes, known(scale).astype(np.float32), 0, BIPOLAR)
    return apply(g, "multiply", signs, scale)


@reads("Trunc", domain=QONNX_DOMAIN)
def _trunc(g: Graph, op: Operator, x: Any, scale: Any, zero: Any, bits: Any, *rest: Any) -> Value:
    require(len(rest) in (1, 2), f"it has {4 + len(rest)} inputs")
    scale, zero, out_bits = scales_of(scale), known(zero).astype(np.float32), known(rest[-1])
    whole = apply(g, "add", apply(g, "divide", computed(x), scale), zero).then(Curve("Round"))
    if len(rest) == 2:
        out_scale, (low, high) = scales_of(rest[0]), _limits(op, out_bits, 0)
        broadcast_shape(out_scale.shape, scale.shape, zero.shape)
        divisor = 2 ** np.round(np.log2(out_scale / scale))
        zero, whole = zero / divisor, apply(g, "divide", whole, divisor)
        if high > 0:
            format = Int(_width(out_bits), low < 0, bool(op.get("narrow", 0)))
        else:
            # One signed bit holds -1 and 0 here, where Quant makes it bipolar.
            whole = apply(g, "minimum", apply(g, "maximum", whole, np.float32(low)), np.float32(0))
            format = TERNARY
    else:
        # The first version neither clips nor changes the scale.
        out_scale, format = scale, None
        whole = apply(g, "divide", whole, np.float32(2.0 ** (_width(bits) - _width(out_bits))))
    codes = quantized(g, whole, format, _rounding(op, "FLOOR"))
    return apply(
        g, "multiply", apply(g, "subtract", codes, zero) if zero.any() else codes, out_scale
    )


@reads("MultiThreshold", domain=QONNX_DOMAIN)
def _multithreshold(g: Graph, op: Operator, x: Any, thresholds: Any) -> Value:
    require(known(thresholds).ndim == 2, f"its thresholds have the shape {thresholds.shape}")
    require(all(thresholds.shape), "it has no thresholds")
    table, rank = np.sort(known(thresholds).astype(np.float32)), len(x.shape)
    channels, count = table.shape
    x = computed(x).then()
    if channels > 1:
        layout = op.get("data_layout", "") or ("NWC" if rank == 3 else "NC")
        axis = min(layout.index("C") if "C" in layout else 1, rank - 1)
        if rank < 2 or x.shape[axis] != channels:
            raise InvalidModelError(f"it has {channels} rows of thresholds for shape {x.shape}")
        x = g.arrange(x, (*(each for each in range(rank) if each != axis), axis))

    scale, bias = op.get("out_scale", 1.0), op.get("out_bias", 0.0)
    is_whole = scale == 1 and bias.is_integer() and abs(bias) + count < 2**15
    format: Format = holding(int(bias), int(bias) + count) if is_whole else holding(0, count)
    if (scale, bias, count) == (2, -1, 1):
        is_whole, format = True, BIPOLAR
    step = steps.Threshold(table, format, None, format.step, int(bias) if is_whole else 0)

    def codes(real: np.ndarray) -> np.ndarray:
        pairs = zip(table, real.reshape(-1, channels).T, strict=True)
        counts = np.stack([np.searchsorted(row, column, "right") for row, column in pairs], -1)
        return np.where(np.isnan(real), 0, counts.reshape(real.shape)) * format.step + step.out_bias

    grid = unit_grid(format)
    result = x.over(codes_of(g, x, grid, step, codes, channels), steps.Dequantize.build(grid))
    if is_whole:
        return result
    return apply(g, "add", apply(g, "multiply", result, np.float32(scale)), np.float32(bias))


def annotated(g: Graph, x: Value, annotation: str) -> Value:
    """A float input that the file marks as holding integers."""
    format = _NAMED.get(annotation)
    if (match := re.fullmatch(r"(U?)INT(\d\d?)", annotation)) and 1 < int(match[2]) <= 16:
        format = Int(int(match[2]), signed=not match[1])
    if format is None or x.is_codes:
        return x
    return quantized(g, x, format)


def quantized(
    g: Graph,
    x: Any,
    format: Format | None = None,
    mode: str = "ROUND",
    scale: Any = _ONE,
    zero: Any = 0,
) -> Any:
    """QONNX's Quant. Without a `format` it does not clip."""
    format = format or _unclipped(g, x)
    scale, zero, rounding = scales_of(scale), known(zero).astype(np.float32), ROUNDINGS[mode]
    if isinstance(x, Value):
        x, scale, zero = g.aligned(x.then(), scale, zero)

    def codes(real: np.ndarray) -> np.ndarray:
        ratio = real / scale + zero
        if format is BIPOLAR:
            return np.where(ratio >= 0, 1, -1)
        whole = np.nan_to_num(rounding.on_host(np.clip(ratio, format.min, format.max)))
        return np.clip(whole.astype(np.int64), format.min, format.max)

    if not isinstance(x, Value):
        g.model.reserve(broadcast_shape(x.shape, scale.shape, zero.shape))
        return Coded.of(codes(known(x)).astype(format.dtype), scale, zero, format)

    is_grid = scale.ndim == 1 and zero.size == 1 and zero == np.rint(zero)
    if is_grid and format.min <= zero <= format.max:
        grid = Grid(scale, zero.astype(np.int32), format)
        if x.source.format is None and np.all(scale == 1) and zero == 0:
            x, own = _scaled(x, format)
            step = steps.Quantize.build("finn", own, rounding=rounding.name)
            return x.over(g.emit(step, g.applied(x).source, grid=own), steps.Dequantize.build(grid))
        step = steps.Quantize.build("finn", grid, rounding=rounding.name)
        return x.over(codes_of(g, x, grid, step, codes, scale.size), steps.Dequantize.build(grid))
    ratio = x.then(steps.Arithmetic("divide", scale), steps.Arithmetic("add", zero))
    whole = quantized(g, ratio, format, mode)
    return whole.then(steps.Arithmetic("subtract", zero), steps.Arithmetic("multiply", scale))


def _scaled(x: Value, format: Format) -> tuple[Value, Grid]:
    """Takes a division and a whole offset off the end of a chain, as the grid that they are."""
    chain, zero = x.chain, np.zeros(1, np.float32)
    match chain:
        case (*rest, steps.Arithmetic("add", offset)) if offset.tolist() == [np.rint(offset.max())]:
            chain, zero = tuple(rest), offset
    match chain:
        case (*rest, steps.Arithmetic("divide", scale, False)) if scale.ndim == 1:
            if np.all((scale > 0) & (scale < np.inf)) and format.min <= zero <= format.max:
                return x.over(x.source, *rest), Grid(scale, zero.astype(np.int32), format)
    return x, unit_grid(format)


def _unclipped(g: Graph, x: Value) -> Format:
    """A format that holds all of `x`, however it is rounded."""
    if x.source.format is None or not (x.is_per_channel and is_monotone(x.chain)):
        return Int(32)
    reach = g.reach(x.source)
    ends = np.clip(np.nan_to_num(evaluate(x.chain, np.array([[-reach], [reach]]))), -(2**30), 2**30)
    return holding(int(np.floor(ends.min())), int(np.ceil(ends.max())))


def _width(bits: Any) -> int:
    widths = np.unique(known(bits))
    if widths.size != 1 or widths[0] not in range(1, 33):
        raise UnsupportedError(f"its bit width must be one whole number up to 32, got {widths}")
    return int(widths[0])


def _limits(op: Operator, bits: Any, narrow: int) -> tuple[int, int]:
    """The lowest and highest codes. `narrow` is that attribute's default."""
    width, is_narrow = _width(bits), bool(op.get("narrow", narrow))
    if op.get("signed", 1):
        return is_narrow - 2 ** (width - 1), 2 ** (width - 1) - 1
    if width == 32:
        raise UnsupportedError("its codes do not fit int32")
    return 0, 2**width - 1 - is_narrow


def _rounding(op: Operator, default: str) -> str:
    mode = op.get("rounding_mode", default).upper().replace("HALF_EVEN", "ROUND")
    if mode not in ROUNDINGS:
        raise UnsupportedError(f"it has the unknown rounding mode {mode!r}")
    return mode
