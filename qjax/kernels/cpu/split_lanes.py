"""Dot products for few features: two or four lanes split each feature's reduction (split-K)."""

import dataclasses
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar

import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.isa import InstructionSet
from qjax.kernels.cpu.tiles import Tile
from qjax.kernels.sources import Conv


class _SplitTile(Tile):
    widening = 2

    @property
    def lanes(self) -> int:
        return self.isa.vector_bytes // self.dot.depth

    def _broadcast(self, x: Pointer) -> Value:
        words = x.to(np.int64).load(self.dot.depth // 8)
        return words.resize(self.isa.vector_bytes // 8).view(self.dot.x)

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        (total,) = totals
        while total.lanes > self.lanes:
            pairs = total.view(np.uint64)
            total = (pairs + (pairs >> 32)).astype(np.int32)
        return [[total]]


@dataclasses.dataclass(frozen=True)
class SplitLanes(Encoding):
    """A deeper step on fewer features, which wastes fewer lanes and loads."""

    tile: ClassVar[type[Tile]] = _SplitTile

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["SplitLanes"]:
        for each in Encoding.choices(isa, conv, channels):
            for depth in (8, 16) if each.is_byte_dot else ():
                dot = dataclasses.replace(each.dot, depth=depth)
                yield cls(dot, each.offset, each.reach, safe_steps=2**30)

    def words(self, steps: Sequence[Any], lanes: int, dtype: np.dtype) -> Any:
        parts = [
            Encoding.words(self, steps[n : n + 4], lanes, dtype) for n in range(0, len(steps), 4)
        ]
        return namespace(parts).stack(parts, -1)
