"""The operators that grow as a network's nodes are written."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax import steps, targets
from qjax.formats import Int
from qjax.interop.tflite.model import FUSED, FileTensor, Operator
from qjax.network import Tensor
from qjax.steps import host
from qjax.steps.activations import fits_xnnpack
from qjax.targets import UnsupportedError

# The first version of each operator that takes int8, and int16, with the options that qjax writes.
VERSIONS = {
    "ADD": (2, 3),
    "ARG_MAX": (2, None),
    "AVERAGE_POOL_2D": (2, 3),
    "CAST": (3, 3),
    "CONCATENATION": (2, 3),
    "CONV_2D": (3, 4),
    "DEPTH_TO_SPACE": (2, None),
    "DEPTHWISE_CONV_2D": (3, 5),
    "DEQUANTIZE": (2, 3),
    "ELU": (1, None),
    "EXP": (2, 2),
    "FULLY_CONNECTED": (4, 7),
    "GATHER": (2, 4),
    "GELU": (2, None),
    "HARD_SWISH": (1, None),
    "LEAKY_RELU": (1, 2),
    "LOGISTIC": (2, 3),
    "MAX_POOL_2D": (2, 3),
    "MAXIMUM": (2, 4),
    "MEAN": (2, 3),
    "MINIMUM": (2, 4),
    "MIRROR_PAD": (2, 3),
    "MUL": (3, 4),
    "PAD": (2, 3),
    "PADV2": (2, 3),
    "PRELU": (1, None),
    "QUANTIZE": (1, 2),
    "RELU": (2, 3),
    "RELU_0_TO_1": (1, None),
    "RELU6": (2, 3),
    "RELU_N1_TO_1": (1, None),
    "RESHAPE": (1, 1),
    "RESIZE_NEAREST_NEIGHBOR": (3, 4),
    "SLICE": (2, 4),
    "SOFTMAX": (2, 3),
    "STRIDED_SLICE": (2, 2),
    "SUB": (2, 5),
    "TANH": (2, 3),
    "TRANSPOSE": (2, 5),
    "TRANSPOSE_CONV": (4, 4),
}


class Writing:
    """Operators so far.

    Attributes:
        out: The tensor that the node being written makes.
        sources: The tensors that it reads.
        has_fixed_batch: Some operator ties the file to a batch of 1.
    """

    out: Tensor
    sources: Sequence[Tensor]

    def __init__(self, target: str) -> None:
        self.target = targets.get(target)
        self.makers: dict[FileTensor, Operator] = {}
        self.has_fixed_batch = False

    def emit(
        self,
        kind: str,
        inputs: Sequence[FileTensor | None],
        options: Any = None,
        *,
        shape: Sequence[int] | None = None,
        like: FileTensor | None = None,
        version: int = 1,
    ) -> FileTensor:
        """Adds an operator. Its result is like `out`, unless `like` or `shape` say otherwise."""
        like = like or described(self.out)
        name = f"{self.out.name}/{kind.lower()}_{len(self.makers)}"
        result = dataclasses.replace(like, name=name, shape=tuple(shape or like.shape), data=None)
        first = VERSIONS[kind][any(each and each.type == "int16" for each in (*inputs, result))]
        if first is None:
            raise UnsupportedError(f"{kind} does not take 16-bit codes")
        if len(result.shape) > 5:
            raise UnsupportedError("the runtimes take tensors of at most 5 axes")
        self.makers[result] = Operator(kind, inputs, [result], options, max(first, version))
        return result

    def at_one_width(self, write: Callable[..., FileTensor], *operands: FileTensor) -> FileTensor:
        """`write(*operands)`, for an operator whose tensors must all have one type.

        If some have 16 bits, the 8-bit ones are converted to and from int16 at their own scale,
        which rounds nothing.
        """
        out = self.out
        if {each.type for each in operands} | {out.dtype.name} != {"int8", "int16"}:
            return write(*operands)
        widened = [self.widened(each) for each in operands]
        if out.dtype == np.int16:
            return write(*widened)
        self.out = dataclasses.replace(out, format=Int(16), zero_point=0)
        result, self.out = write(*widened), out
        return self.quantized(result)

    def quantized(self, x: FileTensor) -> FileTensor:
        """Floats or codes as codes on the node's grid."""
        if self.target.elementwise == "xnnpack" and x.type == self.out.dtype == "int8":
            # XNNPACK's QUANTIZE has a multiplier of 8 fraction bits until LiteRT 2.4, and a finer
            # one since. Its LEAKY_RELU has the former in both.
            multiplier = x.grid.scale / self.out.grid.scale * 256
            if multiplier % 1 and fits_xnnpack(x.grid, self.out.grid, 1):
                return self.limited(self.emit("LEAKY_RELU", [x], schema.LeakyReluOptionsT(1.0)))
        return self.limited(self.emit("QUANTIZE", [x], schema.QuantizeOptionsT()))

    def widened(self, x: FileTensor, scale: np.ndarray | None = None) -> FileTensor:
        """The same values in int16, at their own scale unless a finer one is given."""
        if x.type == "int16":
            return x
        like = FileTensor(
            "", x.shape, "int16", x.scale if scale is None else scale, np.zeros(1, int)
        )
        return self.emit("QUANTIZE", [x], schema.QuantizeOptionsT(), like=like)

    def constant(self, value: Any, like: FileTensor | None = None) -> FileTensor:
        """A constant of codes that mean what `like`'s do, or else of plain int32."""
        like = like or FileTensor("", (), "int32")
        data = np.asarray(value, like.type)
        name = f"{self.out.name}/constant_{len(self.makers)}"
        return dataclasses.replace(like, name=name, shape=data.shape, data=data, dynamic=())

    def reshaped(self, x: FileTensor, shape: Sequence[int]) -> FileTensor:
        if (maker := self.makers.get(x)) and maker.kind == "RESHAPE":
            x = maker.operands()[0]
        if x.shape == tuple(shape):
            return x
        sizes = [-1, *shape[1:]]
        options = schema.ReshapeOptionsT(sizes)
        return self.emit("RESHAPE", [x, self.constant(sizes)], options, shape=shape, like=x)

    def as_image(self, x: FileTensor) -> FileTensor:
        """The runtimes have 2-D windows only, so a sequence becomes an image of one row."""
        if len(x.shape) not in (3, 4):
            raise UnsupportedError(f"the format has no {len(x.shape) - 2}-D form of it")
        return self.reshaped(x, image_shape(x.shape))

    def padded(self, x: FileTensor, widths: Any, value: int | None = None) -> FileTensor:
        """Pads each axis after the batch, with the code for zero unless `value` is given."""
        widths = np.array([(0, 0), *widths])
        inputs = [x, self.constant(widths)]
        if value is not None and value != x.zero_point.sum():
            inputs.append(self.constant([value], x))
        kind, shape = "PADV2" if len(inputs) == 3 else "PAD", (widths.sum(1) + x.shape).tolist()
        options = schema.PadV2OptionsT() if len(inputs) == 3 else schema.PadOptionsT()
        return self.emit(kind, inputs, options, shape=shape, like=x, version=4 * (len(shape) > 4))

    def sliced(self, x: FileTensor, slices: Sequence[slice]) -> FileTensor:
        """Slices each axis after the batch."""
        slices = [slice(None), *slices, *[slice(None)] * (len(x.shape) - 1 - len(slices))]
        spans = [range(size)[each] for size, each in zip(x.shape, slices, strict=True)]
        shape = [*map(len, spans)]
        starts, stops, strides = np.transpose(
            [(each.start, each.stop, each.step) for each in spans]
        )
        if (strides == 1).all():
            inputs = [x, self.constant(starts), self.constant([-1, *shape[1:]])]
            options, version = schema.SliceOptionsT(), 5 * (len(shape) > 4)
            return self.emit("SLICE", inputs, options, shape=shape, like=x, version=version)
        if len(shape) > 4:
            raise UnsupportedError("a slice with a stride may have at most 4 axes")
        to_end = 1 | sum(1 << axis for axis, stop in enumerate(stops) if stop < 0)
        masks = schema.StridedSliceOptionsT(beginMask=1, endMask=to_end)
        inputs = [x, *map(self.constant, (starts, stops, strides))]
        return self.emit("STRIDED_SLICE", inputs, masks, shape=shape, like=x)

    def limited(self, x: FileTensor, activation: steps.Activation = steps.UNBOUNDED) -> FileTensor:
        """Applies what `fused(activation)` and the type's own range leave of the node's limits."""
        applied = activation if activation in FUSED.values() else steps.UNBOUNDED
        reached = host.bounds(self.target.bounds, applied, x.grid)
        wanted = host.bounds(self.target.bounds, activation, self.out.grid)
        for kind, have, want in zip(("MAXIMUM", "MINIMUM"), reached, wanted, strict=True):
            if have != want:
                x = self.extreme(kind, x, self.constant(np.reshape(want, 1), x))
        return x

    def extreme(self, kind: str, x: FileTensor, other: FileTensor) -> FileTensor:
        shape = np.broadcast_shapes(x.shape, other.shape)
        options, version = schema.MaximumMinimumOptionsT(), 3 * (len(shape) > 4)
        return self.emit(kind, [x, other], options, shape=shape, like=x, version=version)


def described(tensor: Tensor) -> FileTensor:
    """The file's account of a network's tensor. Narrow formats lie in the type that holds them."""
    result = FileTensor(tensor.name, tensor.shape, tensor.dtype.name)
    if tensor.format:
        result.scale, result.zero_point = (
            np.array(tensor.scale, np.float32, ndmin=1),
            np.array([tensor.zero_point]),
        )
    return result


def fused(activation: steps.Activation) -> int:
    """The schema's code for an activation, or for none if it has no code."""
    return next((code for code, limits in FUSED.items() if limits == activation), 0)


def image_shape(shape: Sequence[int]) -> tuple[int, ...]:
    return (shape[0], *[1] * (4 - len(shape)), *shape[1:])
