"""Encodings: how a convolution's operands are converted for a multiply-accumulate instruction."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from qjax.arrays import namespace
from qjax.formats import BIPOLAR, reach_of
from qjax.kernels.cpu.blocks import Axis, Block, Conversion, Staging
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.isa import FLOAT_DOT, Dot, InstructionSet
from qjax.kernels.cpu.tiles import Tile
from qjax.kernels.fusion import fuse
from qjax.kernels.sources import Conv, Pool
from qjax.window import Window


@dataclasses.dataclass(frozen=True)
class Encoding:
    """A `Dot` that is exact for the operands once `offset` is subtracted from the inputs.

    Attributes:
        reach: The largest magnitude of an input after that.
        safe_steps: How many steps narrow accumulators can take before they may overflow.
        has_zero: Whether a weight can be zero, so that what lies past a run's end adds nothing.
    """

    dot: Dot
    offset: int = 0
    reach: int = 0
    safe_steps: int | None = None
    tile: ClassVar[type[Tile]] = Tile
    has_zero: ClassVar[bool] = True

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["Encoding"]:
        """`channels` is the number in one group."""
        x = conv.x_format
        if x is None:
            yield cls(FLOAT_DOT)
            return
        low, high = weight_range(conv)
        for dot in () if conv.is_packed else isa.dots:
            inputs, weights = np.iinfo(dot.x), np.iinfo(dot.weights)
            offset = x.min if inputs.min == 0 else (x.min + x.max + 1) // 2
            lowest = weights.min + dot.is_symmetric
            if x.max - offset > inputs.max or low < lowest or high > weights.max:
                continue
            reach = reach_of(x, offset)
            if dot.total == np.int32:
                yield cls(dot, offset, reach)
            elif (safe_steps := 32767 // (2 * reach * max(-low, high, 1))) >= 4:
                yield cls(dot, offset, reach, safe_steps)

    @property
    def is_byte_dot(self) -> bool:
        """Whether one instruction adds four products of bytes to each sum."""
        return self.dot.depth == 4 and self.dot.accumulates

    @property
    def can_merge(self) -> bool:
        """Whether zero weights can keep groups apart. With floats, they would spread NaN."""
        return self.has_zero and self.dot is not FLOAT_DOT

    def staging(
        self, call: Call, block: Block, x: Pointer, channels: int, zero_point: Value, packed: bool
    ) -> Any:
        if self.dot is FLOAT_DOT:
            return Staging(call, block, x, channels, centred_floats(call.isa, zero_point))
        dtype = np.dtype(self.dot.x)
        lanes = call.isa.vector_bytes // dtype.itemsize
        fill = (zero_point - self.offset).astype(dtype).resize(lanes)
        conversion = Conversion(lambda x: x.astype(dtype) - self.offset, fill, lanes)
        return Staging(call, block, x, channels, conversion)

    def bias(self, bias: Any, zero_point: Any, kernel: Any) -> Any:
        """The bias with the zero-point correction, `(offset - zero_point) * Σ weights`, added."""
        if self.dot is FLOAT_DOT:
            return bias
        return bias + (self.offset - zero_point) * feature_sums(kernel)

    def padded_bias(
        self, bias: Any, zero_point: Any, kernel: Any, axes: Sequence[Axis]
    ) -> tuple[Any, np.ndarray | None]:
        """The bias and `None`; or, if it depends on padding, rows of it and each pixel's row."""
        return self.bias(bias, zero_point, kernel), None

    def words(self, steps: Sequence[Any], lanes: int, dtype: np.dtype) -> Any:
        """Joins the weights of a step, each `(..., columns)`, into one word for each column.

        XLA moves whole words many times faster than it interleaves their parts.
        """
        if len(steps) == 1:
            return steps[0].astype(dtype)
        word, bits = np.dtype(f"u{dtype.itemsize * len(steps)}"), 8 * dtype.itemsize
        return sum((each.astype(word) & 2**bits - 1) << bits * n for n, each in enumerate(steps))


def is_binary(conv: Conv, channels: int) -> bool:
    """Whether inputs and weights are bipolar, and a group's `channels` fill whole bytes."""
    return conv.x_format == conv.kernel_format == BIPOLAR and channels % 8 == 0


def feature_sums(kernel: Any) -> Any:
    """The sum of each feature's integer weights, as int32."""
    rows = kernel.reshape(1, -1, kernel.shape[-1])
    if namespace(kernel) is np:
        return rows.sum((0, 1), np.int32)
    length = rows.shape[1]
    return fuse(Pool(Window.over([length], length), "sum"), (rows, np.int32(0)))[0, 0]


def weight_range(conv: Conv) -> tuple[int, int]:
    if conv.constant is not None:
        return conv.constant.range
    assert conv.kernel_format is not None
    return conv.kernel_format.min, conv.kernel_format.max


def largest_sum(conv: Conv, kernel: Any, reach: int) -> int:
    """A bound on `|Σ x * weight|` for `|x| <= reach`."""
    if namespace(kernel) is np:
        sizes = np.abs(kernel.reshape(-1, kernel.shape[-1]).astype(np.int32))
        return reach * int(sizes.sum(0, dtype=np.int64).max())
    return reach * math.prod(kernel.shape[:-1]) * max(map(abs, weight_range(conv)))


def centred_floats(isa: InstructionSet, zero_point: Value) -> Conversion:
    return Conversion(
        lambda x: x.astype(np.float32) - zero_point.resize(x.lanes),
        zero_point.code.constant(0, np.float32, isa.lanes),
        isa.lanes,
    )
