"""Binary convolution by counting the bits in which inputs and weights differ."""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.blocks import Axis, Block, Conversion, Staging
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.encoding import Encoding, is_binary
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.isa import Dot, InstructionSet
from qjax.kernels.cpu.tiles import Tile
from qjax.kernels.sources import Conv

DIFFERENCES = Dot(
    np.uint8,
    np.uint32,
    np.int32,
    32,
    lambda _, x, w: (x.view(w.dtype) ^ w).intrinsic("ctpop"),
    cycles=0.76,
)


class _PopcountTile(Tile):
    @property
    def input_stride(self) -> int:
        return self.dot.depth // 8

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        return [[totals[0] * -2]]


@dataclasses.dataclass(frozen=True)
class Popcount(Encoding):
    """Bipolar inputs and weights as bits. A bit cannot be zero, so padding is staged as -1."""

    tile = _PopcountTile
    has_zero = False

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["Popcount"]:
        if is_binary(conv, channels) and isa.counts_bits:
            yield cls(DIFFERENCES, safe_steps=2**30)

    def staging(
        self, call: Call, block: Block, x: Pointer, channels: int, zero_point: Value, packed: bool
    ) -> Staging:
        fill, lanes = call.code.constant(0, np.uint8, 16), call.isa.vector_bytes
        to_bits = Conversion(lambda x: (x >= 0).view(np.uint8), fill, lanes, 8, 8)
        return Staging(
            call, block, x, channels, Conversion(lambda x: x, fill, 16) if packed else to_bits
        )

    def padded_bias(
        self, bias: Any, zero_point: Any, kernel: Any, axes: Sequence[Axis]
    ) -> tuple[Any, np.ndarray | None]:
        """Corrects the bias for padded taps, with a row for each pattern of them."""
        bias = self.bias(bias, zero_point, kernel) + math.prod(kernel.shape[:-1])
        inside, kinds = np.ones((1, 1), bool), np.zeros(1, np.int32)
        for axis in axes[1:]:
            starts = np.arange(axis.outputs)[:, None] * axis.stride - axis.low
            reads = starts + np.arange(axis.taps) * axis.dilation
            own, own_kinds = np.unique((reads >= 0) & (reads < axis.size), False, True, axis=0)
            inside = np.kron(inside, own)
            kinds = np.add.outer(kinds * len(own), own_kinds).ravel()
        if inside.all():
            return bias, None
        xp, taps = namespace(bias, kernel), kernel.reshape(-1, *kernel.shape[-2:]).sum(1, np.int32)
        padded = xp.matmul(np.int32(~inside), taps)
        return bias[None] + (zero_point + 1) * padded, kinds.astype(np.int32)

    def words(self, steps: Sequence[Any], lanes: int, dtype: np.dtype) -> Any:
        return sum((each > 0).astype(dtype) << bit for bit, each in enumerate(steps))
