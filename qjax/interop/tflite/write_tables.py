"""Writes lookup-table activations as TFLite operators."""

import dataclasses
import functools

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax import steps
from qjax.interop.tflite.model import NOT_IN_MICRO, TABLES, FileTensor
from qjax.interop.tflite.writing import VERSIONS, Writing, described
from qjax.network import Tensor

_KINDS = {name: kind for kind, name in TABLES.items()}
_KINDS |= {"gelu_tanh": "GELU", "silu": "LOGISTIC"}


def table(file: Writing, step: steps.Table, x: FileTensor) -> FileTensor:
    """The runtime's own operators if it has them, and else the table itself."""
    kind, is_micro = _KINDS.get(step.function or ""), file.target.name == "tflite-micro"
    if step.function == "identity":
        return file.quantized(x)
    is_mixed = x.type != file.out.dtype
    # These only rescale their input, or its gate, so their 16-bit kernels give the same codes.
    may_mix = step.function in ("relu", "relu6", "leaky_relu", *["silu"] * (x.type == "int16"))
    if (
        kind is None
        or (is_micro and kind in NOT_IN_MICRO)
        or VERSIONS[kind][x.type == "int16"] is None
        or (is_mixed and not may_mix)
    ):
        return _gather(file, step, x)
    return file.at_one_width(functools.partial(_operators, file, step, kind), x)


def _operators(file: Writing, step: steps.Table, kind: str, x: FileTensor) -> FileTensor:
    if step.function == "silu":
        like = described(Tensor.on("", x.shape, steps.Softmax.grid(x.grid.format)))
        inputs = [x, file.emit(kind, [x], like=like)]
        return file.limited(file.emit("MUL", inputs, schema.MulOptionsT()))
    options = {
        "GELU": schema.GeluOptionsT(approximate=step.function == "gelu_tanh"),
        "LEAKY_RELU": schema.LeakyReluOptionsT(step.alpha),
    }
    return file.limited(file.emit(kind, [x], options.get(kind)))


def _gather(file: Writing, step: steps.Table, x: FileTensor) -> FileTensor:
    format, whole, out = file.sources[0].grid.format, x.grid.format, described(file.out)
    entries = np.pad(step.entries(format), (format.min - whole.min, whole.max - format.max), "edge")
    types = (getattr(schema.TensorType, name.upper()) for name in (x.type, "int32"))
    like = FileTensor("", x.shape, "int32")
    index = file.emit("CAST", [x], schema.CastOptionsT(*types), like=like)
    index = file.emit("ADD", [index, file.constant([-whole.min])], schema.AddOptionsT(), like=like)

    def look_up(entries: np.ndarray, like: FileTensor) -> FileTensor:
        inputs = [file.constant(entries, like), index]
        return file.emit("GATHER", inputs, schema.GatherOptionsT(), like=like)

    if out.type != "int16" or file.target.name != "tflite-micro":
        return look_up(entries, out)
    # tflite-micro gathers only int8, so each byte of the result has a table of its own.
    high = dataclasses.replace(out, type="int8", scale=out.scale * 256)
    low = dataclasses.replace(out, type="int8", zero_point=np.array([-128]))
    parts = [look_up(entries >> 8, high), look_up((entries & 255) - 128, low)]
    widened = [file.widened(part, out.scale) for part in parts]
    return file.emit("ADD", widened, schema.AddOptionsT(potScaleInt16=False))
