"""Turns an untrusted ONNX file into plain Python values."""

import dataclasses
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError
from onnx import helper, numpy_helper

from qjax.interop.errors import InvalidModelError, checked_shape, require

QONNX_DOMAIN = "qonnx.custom_op.general"
RUNTIME_DOMAIN = "com.microsoft"
_DOMAIN_ALIASES = {
    "ai.onnx": "",
    "onnx.brevitas": QONNX_DOMAIN,
    "finn.custom_op.general": QONNX_DOMAIN,
    "finn": QONNX_DOMAIN,
    "qonnx": QONNX_DOMAIN,
}


@dataclasses.dataclass(frozen=True)
class Operator:
    """A node of the file. An input that is left out has the name `""`.

    Attributes:
        rounds_bias: Whether ONNX Runtime's optimiser quantizes its float bias.
    """

    name: str
    kind: str
    domain: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: dict[str, Any]
    rounds_bias: bool = False

    def get(self, name: str, default: Any) -> Any:
        """An attribute with the type of `default`; a type as `default` makes it required."""
        expected = default if isinstance(default, type) else type(default)
        value = self.attributes.get(name, default)
        if expected is float and isinstance(value, int):
            return float(value)
        if not isinstance(value, expected):
            raise InvalidModelError(f"it needs an attribute {name!r} of type {expected.__name__}")
        if isinstance(value, list):
            kind = float if name in ("scales", "value_floats") else int
            is_whole = all(isinstance(each, kind) for each in value)
            require(is_whole, f"its attribute {name!r} must list {kind.__name__}s")
        return value


@dataclasses.dataclass(frozen=True)
class Declared:
    """The type that the file gives a tensor. A size that it leaves open is `None`."""

    dtype: np.dtype
    shape: tuple[int | None, ...]


class Model:
    """A file's graph.

    Attributes:
        needed: The tensors that something reads.
        annotations: The QONNX data type, such as `"INT4"`, of each tensor that has one.
    """

    def __init__(self, path: Path) -> None:
        contents = path.read_bytes()
        try:
            model = onnx.load_model_from_string(contents)
        except DecodeError as error:
            raise InvalidModelError("it is truncated, or not an ONNX file") from error
        graph = model.graph
        if not graph.output or not model.opset_import:
            raise InvalidModelError("it is truncated, or has no outputs or operator sets")
        self._folder = path.absolute().parent.resolve()
        self._data_files: set[Path] = set()
        self._allowance = 2**24 + 64 * len(contents)

        self.opset = max(
            (each.version for each in model.opset_import if not _domain(each.domain)), default=1
        )
        self.constants = {_text(each.name): self._array(each) for each in graph.initializer}
        self.operators = [self._operator(node) for node in graph.node]
        self.inputs = [_text(each.name) for each in graph.input if each.name not in self.constants]
        self.outputs = [_text(each.name) for each in graph.output]
        self.needed = {*self.outputs, *(name for op in self.operators for name in op.inputs)} - {""}
        self.declared = {
            each.name: _declared(each)
            for each in (*graph.value_info, *graph.output, *graph.input)
            if each.type.tensor_type.HasField("shape") and each.type.tensor_type.elem_type
        }
        self.annotations = {
            each.tensor_name: _text(entry.value)
            for each in graph.quantization_annotation
            for entry in each.quant_parameter_tensor_names
            if entry.key == "finn_datatype"
        }

    def reserve(self, shape: Sequence[int]) -> tuple[int, ...]:
        """Accounts for a constant before it is made: a small file must not fill the memory."""
        shape = checked_shape("constant", shape)
        self._allowance -= math.prod(shape)
        if self._allowance < 0:
            raise InvalidModelError(f"a constant of shape {shape} is too large for the file's size")
        return shape

    def _operator(self, node: onnx.NodeProto) -> Operator:
        inputs, outputs = tuple(map(_text, node.input)), tuple(map(_text, node.output))
        if not outputs:
            raise InvalidModelError(f"node {node.name!r} has no output")
        attributes = {_text(each.name): self._attribute(each) for each in node.attribute}
        name, kind = _text(node.name) or outputs[0], _text(node.op_type)
        return Operator(name, kind, _domain(node.domain), inputs, outputs, attributes)

    def _attribute(self, attribute: onnx.AttributeProto) -> Any:
        try:
            value = helper.get_attribute_value(attribute)
        except ValueError as error:
            raise InvalidModelError(f"attribute {attribute.name!r} has no value") from error
        if isinstance(value, bytes):
            return value.decode(errors="replace")
        return self._array(value) if isinstance(value, onnx.TensorProto) else value

    def _array(self, tensor: onnx.TensorProto) -> np.ndarray:
        shape = checked_shape(tensor.name, tensor.dims)
        dtype = dtype_of(tensor.name, tensor.data_type)
        if tensor.data_location == onnx.TensorProto.EXTERNAL:
            tensor.raw_data = self._external_data(tensor, dtype.itemsize)
            tensor.data_location = onnx.TensorProto.DEFAULT
        self.reserve(shape)
        try:
            array = numpy_helper.to_array(tensor)
        except (ValueError, TypeError) as error:
            raise InvalidModelError(
                f"the data of tensor {tensor.name!r} does not fit its shape {shape}"
            ) from error
        return array

    def _external_data(self, tensor: onnx.TensorProto, itemsize: int) -> bytes:
        entries = {entry.key: _text(entry.value) for entry in tensor.external_data}
        location = entries.get("location", "")
        problem = f"tensor {tensor.name!r} keeps its data in {location!r}"
        try:
            file = (self._folder / location).resolve()
            is_inside = file.is_relative_to(self._folder) and file.is_file()
        except (ValueError, OSError, RuntimeError):
            is_inside = False
        if not is_inside:
            raise InvalidModelError(f"{problem}, which is not a file in the model's folder")
        size = file.stat().st_size
        if file not in self._data_files:
            self._data_files.add(file)
            self._allowance += 64 * size
        offset, length = entries.get("offset", "0"), entries.get("length")
        if not all(each.isdecimal() and len(each) < 20 for each in (offset, length or "0")):
            raise InvalidModelError(f"{problem}, at an offset or length that is not a count")
        start = int(offset)
        count = int(length) if length else size - start
        if not 0 <= count <= min(size - start, math.prod(tensor.dims) * itemsize):
            raise InvalidModelError(f"{problem}, in a range that fits neither the file nor it")
        with file.open("rb") as stream:
            stream.seek(start)
            return stream.read(count)


def _declared(value: onnx.ValueInfoProto) -> Declared:
    tensor = value.type.tensor_type
    shape = tuple(dim.dim_value if dim.dim_value > 0 else None for dim in tensor.shape.dim)
    checked_shape(value.name, [size or 1 for size in shape])
    return Declared(dtype_of(value.name, tensor.elem_type), shape)


def dtype_of(name: str, code: int) -> np.dtype:
    try:
        return helper.tensor_dtype_to_np_dtype(code)
    except KeyError:
        raise InvalidModelError(f"tensor {name!r} has the unknown data type {code}") from None


def _domain(name: str) -> str:
    return _DOMAIN_ALIASES.get(name, name)


def _text(value: str | bytes) -> str:
    """Protobuf gives bytes for a string that is not UTF-8."""
    if isinstance(value, bytes):
        raise InvalidModelError(f"the name {value[:80]!r} is not text")
    return value
