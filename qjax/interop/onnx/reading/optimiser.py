"""The rewrites by which ONNX Runtime's default optimisation level changes a QDQ file's codes."""

import collections
import dataclasses
from collections.abc import Container

import numpy as np

from qjax.interop.onnx.parse import RUNTIME_DOMAIN, Model, Operator
from qjax.steps import host

_QUANTIZE, _DEQUANTIZE = ("QuantizeLinear",), ("DequantizeLinear",)
Parameters = tuple[np.float32, np.integer]


def rewrite(model: Model) -> None:
    """Merges adjacent quantize-dequantize pairs, and marks the float biases that get rounded."""
    while _merge_pairs(model):
        pass
    _mark_biases(model)


class _Edges:
    """Which operator makes each tensor, and which read it. `None` reads the model's outputs."""

    def __init__(self, model: Model) -> None:
        self.makers = {name: op for op in model.operators for name in op.outputs}
        self.readers = collections.defaultdict[str, list[Operator | None]](list)
        self.constants = dict(model.constants)
        for name in model.outputs:
            self.readers[name].append(None)
        for op in model.operators:
            for name in op.inputs:
                self.readers[name].append(op)
            if op.kind == "Constant" and isinstance(op.attributes.get("value"), np.ndarray):
                self.constants[op.outputs[0]] = op.attributes["value"]

    def after(self, op: Operator | None, kinds: Container[str]) -> Operator | None:
        """The only reader of an operator's result, if it is of one of these kinds."""
        for _ in self.makers:  # A malformed file may hold a cycle.
            readers = self.readers[op.outputs[0]] if op else []
            op = readers[0] if len(readers) == 1 else None
            if not op or not _is_idle(op):
                break
        return op if _is(op, kinds) else None

    def parameters(self, op: Operator | None) -> Parameters | None:
        """A quantizer's scale and 8-bit zero point, if it has one of each."""
        match [self.constants.get(name) for name in op.inputs[1:]] if op else None:
            case [np.ndarray(size=1) as scale, np.ndarray(size=1) as zero]:
                is_valid = scale.dtype == np.float32 and 0 < scale.flat[0] < 2**100
                if is_valid and zero.dtype in (np.int8, np.uint8):
                    return scale.flat[0], zero.flat[0]
        return None


def _is(op: Operator | None, kinds: Container[str]) -> bool:
    return op is not None and op.kind in kinds and op.domain in ("", RUNTIME_DOMAIN)


def _is_idle(op: Operator) -> bool:
    is_to_float = op.kind == "Cast" and str(op.attributes.get("to")) == "1"
    return op.kind in ("Identity", "Dropout") or is_to_float


def _merge_pairs(model: Model) -> bool:
    """One sweep of `DQ(Q(DQ(Q(x))))` to `DQ(Q(x))`, on a grid that spans what both pairs keep."""
    edges, changes = _Edges(model), dict[int, Operator | None]()
    for first in model.operators:
        middle = edges.after(first, _DEQUANTIZE) if _is(first, _QUANTIZE) else None
        second = edges.after(middle, _QUANTIZE)
        if not second or id(first) in changes or id(second) in changes:
            continue
        lasts = edges.readers[second.outputs[0]]
        p, q = edges.parameters(first), edges.parameters(second)
        if not (p and q) or p == q or p[1].dtype != q[1].dtype or edges.parameters(middle) != p:
            continue
        if not all(_is(each, _DEQUANTIZE) and edges.parameters(each) == q for each in lasts):
            continue
        names = [f"{second.outputs[0]}/merged {part}" for part in ("scale", "zero point")]
        model.constants |= dict(zip(names, map(np.asarray, _overlap(p, q)), strict=True))
        between: Operator | None = first
        while between and between is not second:
            (between,) = edges.readers[between.outputs[0]]
            changes[id(between)] = None
        changes[id(first)] = dataclasses.replace(
            first, inputs=(first.inputs[0], *names), outputs=second.outputs
        )
        for last in filter(None, lasts):
            changes[id(last)] = dataclasses.replace(last, inputs=(last.inputs[0], *names))
    model.operators = [new for op in model.operators if (new := changes.get(id(op), op))]
    return bool(changes)


def _overlap(p: Parameters, q: Parameters) -> Parameters:
    limits = np.iinfo(p[1].dtype)
    codes = np.array([limits.min, limits.max], np.float32)
    lows, highs = np.transpose([(codes - zero) * scale for scale, zero in (p, q)])
    scale = (highs.min() - lows.max()) / np.float32(255)
    with np.errstate(all="ignore"):  # The ranges may share only zero; loading then refuses.
        return scale, host.round_away(codes[0] - lows.max() / scale).astype(p[1].dtype).flat[0]


def _mark_biases(model: Model) -> None:
    """A layer between quantizers gets an int32 bias. A `MatMul` first takes in the `Add` of one."""
    edges, changes = _Edges(model), dict[int, Operator | None]()
    for op in model.operators:
        operands = [edges.makers.get(name) for name in op.inputs[:2]]
        is_layer = _is(op, ("Conv", "ConvTranspose", "Gemm", "MatMul")) and len(operands) == 2
        if not is_layer or not all(_is(each, _DEQUANTIZE) for each in operands):
            continue
        last, biases = op, op.inputs[2:]
        if op.kind == "MatMul" and (add := edges.after(op, ("Add",))):
            last, biases = add, tuple(name for name in add.inputs if name != op.outputs[0])
        bias = edges.constants.get(biases[0]) if len(biases) == 1 else None
        if bias is None or bias.dtype != np.float32 or bias.ndim != 1:
            continue
        if edges.after(edges.after(last, ("Relu", "Clip")) or last, _QUANTIZE):
            changes[id(op)] = None
            changes[id(last)] = dataclasses.replace(
                op, inputs=(*op.inputs[:2], *biases), outputs=last.outputs, rounds_bias=True
            )
    model.operators = [new for op in model.operators if (new := changes.get(id(op), op))]
