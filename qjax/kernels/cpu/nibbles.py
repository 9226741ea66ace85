"""4-bit weights packed two to a byte, for memory-bound products."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qjax.kernels.cpu.encoding import Encoding, weight_range
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.isa import InstructionSet
from qjax.kernels.cpu.tiles import Inputs, Tile, Weights
from qjax.kernels.sources import Conv


class _NibbleTile(Tile):
    """Each nibble is moved to the top of its byte, which keeps its sign and scales it by 16."""

    registers = 2
    most_rows = 2  # With more, unpacking costs more than the smaller weights save.

    def _broadcast(self, x: Pointer) -> Value:
        words = x.to(np.int32)
        return (
            words[0].resize(self.lanes).shuffle(range(2 * self.lanes), words[1].resize(self.lanes))
        )

    def _step(self, totals: list[Value], x: Inputs, weights: Weights, step: int) -> list[Value]:
        rows = [x(row, step).view(self.dot.x).split(4 * self.lanes) for row in range(self.rows)]
        totals, register = totals.copy(), self.isa.register
        for n, both in enumerate(weights(step)):
            for half, top in enumerate([both, (both.view(np.int16) << 4).view(np.int8)]):
                for row, inputs in enumerate(rows):
                    own = row * self.vectors + n
                    totals[own] = self.dot.multiply(totals[own], inputs[half], top & -16).pinned(
                        register
                    )
        return totals

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        return [[totals[0] >> 4]]


@dataclasses.dataclass(frozen=True)
class Nibbles(Encoding):
    """A step takes two words of inputs, and one of weights."""

    tile = _NibbleTile

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["Nibbles"]:
        for each in (e for e in Encoding.choices(isa, conv, channels) if e.is_byte_dot):
            low, high = weight_range(conv)
            if low >= -8 + each.dot.is_symmetric and high <= 7:
                dot = dataclasses.replace(each.dot, depth=8, cycles=3 * each.dot.cycles)
                yield cls(dot, each.offset, each.reach, 2**31 // (8 * 256 * 128))

    def words(self, steps: Sequence[Any], lanes: int, dtype: np.dtype) -> Any:
        pairs = zip(steps[:4], steps[4:], strict=True)
        return super().words([(high << 4) | (low & 15) for high, low in pairs], lanes, dtype)
