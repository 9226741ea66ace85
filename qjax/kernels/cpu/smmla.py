"""Arm's `smmla`: one step multiplies two pixels by two features, over eight channels."""

import dataclasses
import math
from collections.abc import Iterator, Sequence

import numpy as np

from qjax.kernels.cpu.blocks import interleave
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.ir import Index, Pointer, Value, join
from qjax.kernels.cpu.isa import SMMLA, Dot, InstructionSet
from qjax.kernels.cpu.split_lanes import SplitLanes
from qjax.kernels.cpu.tiles import Inputs, Reduction, Tile, Weights
from qjax.kernels.sources import Conv


class _PairsTile(Tile):
    """While it sums, each register holds two features of two rows, not four of one."""

    @classmethod
    def choices(
        cls, isa: InstructionSet, dot: Dot, rows: int, columns: int, safe_steps: int | None = None
    ) -> Iterator[Tile]:
        for tile in super().choices(isa, dot, rows + rows % 2, columns):
            if tile.rows % 2 == 0 and (tile.rows // 2 + 1) * tile.vectors <= isa.registers - 2:
                yield tile

    @property
    def vectors(self) -> int:
        """The vectors of weights that a step reads."""
        return 2 * math.ceil(self.width / self.lanes)

    def cycles(self, rows: int, columns: int, steps: int) -> float:
        pairs = math.ceil(rows / 2)
        alike = Tile(self.isa, self.dot, self.rows // 2, self.vectors * self.lanes)
        # Joining two rows' inputs takes a vector unit, as does transposing each register twice.
        moves = pairs * (steps + 2 * self.vectors) * self.dot.cycles
        return math.ceil(columns / self.width) * (alike.cycles(pairs, alike.width, steps) + moves)

    def _reduce(
        self,
        rows: Sequence[Pointer],
        weights: Pointer,
        reduction: Reduction,
        starts: Sequence[Value],
        first: Index,
        count: Index,
    ) -> list[Value]:
        totals = super()._reduce(rows, weights, reduction, self._transpose(starts), first, count)
        return self._transpose(totals)

    def _transpose(self, totals: Sequence[Value]) -> list[Value]:
        """Swaps the second half of each even row's vector with the first half of the next row's."""
        results, width = [each.view(np.int64) for each in totals], self.vectors // 2
        for row, column in np.ndindex(self.rows // 2, width):
            n = 2 * row * width + column
            results[n], results[n + width] = interleave(results[n], results[n + width])
        return [each.view(np.int32) for each in results]

    def _step(self, totals: list[Value], x: Inputs, weights: Weights, step: int) -> list[Value]:
        vectors, results = weights(step), list[Value]()
        for row in range(0, self.rows, 2):
            inputs = join([x(row, step), x(row + 1, step)])
            for vector in vectors[::2] + vectors[1::2]:
                total = self.dot.multiply(totals[len(results)], inputs, vector)
                results.append(total.pinned(self.isa.register))
        return results

    def _broadcast(self, x: Pointer) -> Value:
        return x.load(self.dot.depth)


@dataclasses.dataclass(frozen=True)
class Pairs(SplitLanes):
    """Weights are laid out as for `SplitLanes`: eight channels of one feature, then of the next."""

    tile = _PairsTile

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["Pairs"]:
        for each in Encoding.choices(isa, conv, channels) if "i8mm" in isa.features else ():
            if each.is_byte_dot:
                yield cls(SMMLA, each.offset, each.reach)
