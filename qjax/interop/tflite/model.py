"""A .tflite graph as plain Python objects, for the reader and the writer alike."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from qjax import targets
from qjax.formats import INT32, Int, format_of
from qjax.interop.errors import InvalidModelError
from qjax.qarray import Grid
from qjax.steps import CLIPS, UNBOUNDED
from qjax.targets import UnsupportedError

IDENTIFIER = b"TFL3"
VERSION = 3
TYPES = ("float32", "int8", "uint8", "int16", "int32", "int64")
# Within these, no ratio that a kernel forms of three scales overflows float32.
MIN_SCALE, MAX_SCALE = 2**-60, 2**30
TARGETS = tuple(name for name, target in targets.TARGETS.items() if target.file == "tflite")

# The real limits of each fused activation.
FUSED = {
    schema.ActivationFunctionType.NONE: UNBOUNDED,
    schema.ActivationFunctionType.RELU: CLIPS["relu"],
    schema.ActivationFunctionType.RELU6: CLIPS["relu6"],
    schema.ActivationFunctionType.RELU_N1_TO_1: CLIPS["relu_n1_to_1"],
}
PADDINGS = {schema.Padding.SAME: "SAME", schema.Padding.VALID: "VALID"}
MIRRORS = {schema.MirrorPadMode.REFLECT: "reflect", schema.MirrorPadMode.SYMMETRIC: "symmetric"}

# The operators that are a function of one code, with the name that `steps.Table` gives it.
TABLES = {name.upper(): name for name in (*CLIPS, "leaky_relu", "hard_swish", "elu", "gelu")} | {
    "EXP": "exp",
    "LOGISTIC": "sigmoid",
    "TANH": "tanh",
}
NOT_IN_MICRO = ("EXP", "GELU", "RELU_N1_TO_1", "RELU_0_TO_1")


@dataclasses.dataclass(eq=False)
class FileTensor:
    """A tensor as the file describes it.

    Attributes:
        type: The schema's name for the element type, in lower case.
        scale: None, one, or one for each index of `axis`.
        dynamic: The axes whose size the runtime works out.
        data: The value of a constant.
        obstacle: Why qjax cannot use the tensor, if it cannot.
    """

    name: str
    shape: tuple[int, ...]
    type: str
    scale: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.float32))
    zero_point: np.ndarray = dataclasses.field(default_factory=lambda: np.zeros(0, np.int64))
    axis: int = 0
    dynamic: tuple[int, ...] = ()
    data: np.ndarray | None = None
    obstacle: str | None = None

    @property
    def format(self) -> Int | None:
        """The codes of its type, or `None` for floats. Labels in int64 are held in int32."""
        if self.obstacle:
            raise UnsupportedError(f"tensor {self.name!r} {self.obstacle}")
        if self.type == "float32":
            return None
        return INT32 if self.type == "int64" else format_of(self.type)

    @property
    def grid(self) -> Grid:
        """The one scale and zero point of an activation."""
        grid = self.channel_grid(None)
        if grid.scale < MIN_SCALE:
            raise InvalidModelError(f"tensor {self.name!r} has the impossible scale {grid.scale}")
        return grid

    def channel_grid(self, axis: int | None) -> Grid:
        """The grid of a kernel, which may have a scale for each index of `axis`."""
        format, scale, zero_point = self.format, self.scale, self.zero_point
        if format is None or not scale.size:
            raise UnsupportedError(f"tensor {self.name!r} is {self.type}, and not quantized")
        if not ((scale >= 0) & (scale <= MAX_SCALE)).all():
            raise InvalidModelError(f"tensor {self.name!r} has a scale outside [0, {MAX_SCALE}]")
        if zero_point.size not in (1, scale.size) or not format.min <= zero_point[0] <= format.max:
            raise InvalidModelError(f"tensor {self.name!r} has impossible zero points")
        if (zero_point != zero_point[0]).any() or (scale.size > 1 and self.axis != axis):
            raise UnsupportedError(f"tensor {self.name!r} is quantized along axis {self.axis}")
        if scale.size not in (1, self.shape[self.axis] if self.axis == axis else 1):
            raise InvalidModelError(f"tensor {self.name!r} {self.shape} has {scale.size} scales")
        return Grid(scale if scale.size > 1 else scale[0], np.int32(zero_point[0]), format)

    @property
    def holds_sizes(self) -> bool:
        """Whether it is a few known integers."""
        return self.type in ("int32", "int64") and self.data is not None and self.data.size <= 128

    def constant(self) -> np.ndarray:
        """Its value, which the file must hold."""
        if self.data is None:
            raise UnsupportedError(f"tensor {self.name!r} {self.obstacle or 'is not a constant'}")
        return self.data

    def integers(self, count: int | None = None) -> list[int]:
        """The value of a constant that holds sizes or axes."""
        values = self.constant().ravel()
        if not self.holds_sizes or count not in (None, values.size):
            raise InvalidModelError(f"tensor {self.name!r} must hold {count or 'a few'} integers")
        return values.tolist()


@dataclasses.dataclass(eq=False)
class Operator:
    """An operator: the schema's name for it, its tensors, and one of the schema's option tables."""

    kind: str
    inputs: Sequence[FileTensor | None]
    outputs: Sequence[FileTensor]
    options: Any = None
    version: int = 1

    @property
    def output(self) -> FileTensor:
        if len(self.outputs) != 1:
            raise InvalidModelError(f"it must have one output, not {len(self.outputs)}")
        return self.outputs[0]

    def operands(self, count: int | None = None) -> list[FileTensor]:
        """The first `count` inputs, or all of them; none may be left out."""
        found = [tensor for tensor in self.inputs[:count] if tensor]
        if not found or len(found) != (count or len(self.inputs)):
            raise InvalidModelError("it lacks an input")
        return found

    def optional(self, index: int) -> FileTensor | None:
        return self.inputs[index] if index < len(self.inputs) else None

    def options_of(self, table: str) -> Any:
        """The options, which must be in the named table; its defaults if the file has none."""
        expected = getattr(schema, f"{table}OptionsT")
        if not isinstance(self.options, expected | None):
            raise InvalidModelError(f"it holds the options of another operator, not {table}Options")
        return self.options or expected()


@dataclasses.dataclass(eq=False)
class Model:
    """The main subgraph of a file."""

    operators: Sequence[Operator]
    inputs: Sequence[FileTensor]
    outputs: Sequence[FileTensor]

    @property
    def tensors(self) -> list[FileTensor]:
        """Every tensor, once."""
        used = [each for op in self.operators for each in (*op.inputs, *op.outputs) if each]
        return list(dict.fromkeys([*self.inputs, *used, *self.outputs]))

    def pruned(self) -> "Model":
        """Without the operators that no output needs."""
        kept, wanted = [], set[FileTensor | None](self.outputs)
        for op in reversed(self.operators):
            if wanted.intersection(op.outputs):
                kept.append(op)
                wanted.update(op.inputs)
        return Model(kept[::-1], self.inputs, self.outputs)
