"""Dot products for few features: two lanes share each feature, and take alternate words."""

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


class _HalvesTile(Tile):
    widening = 1.7

    @property
    def lanes(self) -> int:
        return self.isa.lanes // 2

    def _broadcast(self, x: Pointer) -> Value:
        return x.to(np.int64).load().resize(self.lanes).view(self.dot.x)

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        pairs = totals[0].view(np.uint64)
        return [[(pairs + (pairs >> 32)).astype(np.int32)]]


@dataclasses.dataclass(frozen=True)
class Halves(Encoding):
    """A step of twice the depth and half the features, which wastes fewer lanes and loads."""

    tile: ClassVar[type[Tile]] = _HalvesTile

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["Halves"]:
        for each in Encoding.choices(isa, conv, channels):
            if each.is_byte_dot:
                yield cls(dataclasses.replace(each.dot, depth=8), each.offset, each.reach, 2**30)

    def words(self, steps: Sequence[Any], lanes: int, dtype: np.dtype) -> Any:
        halves = [Encoding.words(self, part, lanes, dtype) for part in (steps[:4], steps[4:])]
        return namespace(halves).stack(halves, -1)
