"""A `Model` to bytes."""

import dataclasses
from typing import Any

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax.interop.tflite.model import IDENTIFIER, VERSION, FileTensor, Model, Operator


@dataclasses.dataclass
class _AlignedBuffer:
    """The schema asks for 16-byte alignment, which its own Python classes leave out."""

    contents: bytes

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(16, len(self.contents))
        vector = builder.CreateByteVector(self.contents)
        schema.BufferStart(builder)
        schema.BufferAddData(builder, vector)
        return schema.BufferEnd(builder)


def encode(model: Model) -> bytes:
    """Serializes a model with one subgraph and one signature."""
    tensors = model.tensors
    indices = {tensor: index for index, tensor in enumerate(tensors)}
    codes = list(dict.fromkeys((op.kind, op.version) for op in model.operators))
    buffers: list[Any] = [schema.BufferT()]

    def tensor_table(tensor: FileTensor) -> schema.TensorT:
        table = schema.TensorT(
            tensor.shape, getattr(schema.TensorType, tensor.type.upper()), name=tensor.name
        )
        table.hasRank = True
        if tensor.dynamic:
            sizes = enumerate(tensor.shape)
            table.shapeSignature = [-1 if axis in tensor.dynamic else size for axis, size in sizes]
        if tensor.scale.size:
            table.quantization = schema.QuantizationParametersT(
                scale=tensor.scale.astype(np.float32),
                zeroPoint=tensor.zero_point.astype(np.int64),
                quantizedDimension=tensor.axis,
            )
        if tensor.data is not None:
            table.buffer = len(buffers)
            dtype = np.dtype(tensor.type).newbyteorder("<")
            buffers.append(_AlignedBuffer(tensor.data.astype(dtype).tobytes()))
        return table

    def operator_table(op: Operator) -> schema.OperatorT:
        options = type(op.options).__name__.removesuffix("T") if op.options else "NONE"
        return schema.OperatorT(
            codes.index((op.kind, op.version)),
            [indices[tensor] if tensor else -1 for tensor in op.inputs],
            [indices[tensor] for tensor in op.outputs],
            getattr(schema.BuiltinOptions, options),
            op.options,
        )

    inputs, outputs = ([indices[each] for each in side] for side in (model.inputs, model.outputs))
    graph = schema.SubGraphT(
        [*map(tensor_table, tensors)],
        inputs,
        outputs,
        [*map(operator_table, model.operators)],
        "main",
    )
    signature = schema.SignatureDefT(
        [schema.TensorMapT(each.name, indices[each]) for each in model.inputs],
        [schema.TensorMapT(each.name, indices[each]) for each in model.outputs],
        "serving_default",
    )
    root = schema.ModelT(
        VERSION,
        [_code(*code) for code in codes],
        [graph],
        "qjax",
        buffers,
        signatureDefs=[signature],
    )
    builder = flatbuffers.Builder()
    builder.Finish(root.Pack(builder), IDENTIFIER)
    return bytes(builder.Output())


def _code(kind: str, version: int) -> schema.OperatorCodeT:
    code = getattr(schema.BuiltinOperator, kind)
    oldest = min(code, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return schema.OperatorCodeT(deprecatedBuiltinCode=oldest, version=version, builtinCode=code)
