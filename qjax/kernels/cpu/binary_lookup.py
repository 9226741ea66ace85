"""Binary convolution by byte shuffles: four signs become a table that four weights index.

An entry counts how many of them match, which takes half a byte, so two pixels share a table.
"""

import dataclasses
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from qjax.kernels.cpu.blocks import Block, Conversion, Staging
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.encoding import Encoding, is_binary
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.isa import Dot, InstructionSet, product
from qjax.kernels.cpu.tiles import Inputs, Tile, Weights
from qjax.kernels.sources import Conv

_SIGNS = 4
_TABLE = 2**_SIGNS
_STEPS_IN_A_NIBBLE = 15 // _SIGNS
_ZEROS = 256  # Stands for eight padded zeros, as a byte stands for eight signs.


def shuffle_dot(isa: InstructionSet) -> Dot:
    return Dot(np.uint8, np.uint8, np.uint8, _SIGNS, product(isa.shuffle_bytes), cycles=0.85)


class _LookupTile(Tile):
    """Each byte lane holds two pixels' counts, as nibbles. Widening separates their sums."""

    layers = 2
    totals = 2
    registers = 3
    together = _STEPS_IN_A_NIBBLE
    widening = 9

    @property
    def lanes(self) -> int:
        return self.isa.vector_bytes

    @property
    def input_stride(self) -> int:
        return _TABLE

    def _broadcast(self, x: Pointer) -> Value:
        return x.load(_TABLE).resize(self.lanes)

    def _burst(self, totals: list[Value], x: Inputs, weights: Weights, steps: int) -> list[Value]:
        for first in range(0, steps, self.together):
            counts = [totals[0].like(0)] * (len(totals) // 2)
            for n in range(first, min(first + self.together, steps)):
                counts = self._step(counts, x, weights, n)
            terms = (each for c in counts for each in (c, (c.view(np.uint16) >> 4).view(np.uint8)))
            totals = [(a + b).pinned(self.isa.register) for a, b in zip(totals, terms, strict=True)]
        return totals

    def _widen(self, totals: Sequence[Value]) -> list[list[Value]]:
        """Separates the sums of a word's four nibbles, by back-substitution from the top one."""
        plain, shifted = (total.view(np.uint16) for total in totals)
        fourth = shifted >> 8
        third = (plain >> 8) - (fourth << 4) & 255
        second = shifted - (third << 4) & 255
        first = plain - (second << 4) & 255
        # The dot product is `2 * matches - length`, and the bias holds the second term.
        return [
            [self.isa.add_pairs(words, *factors) for factors in ((2, 0), (0, 2)) for words in pixel]
            for pixel in ((first, third), (second, fourth))
        ]


@dataclasses.dataclass(frozen=True)
class Lookup(Encoding):
    """The encoding of bipolar inputs and weights whose groups fill whole bytes."""

    tile = _LookupTile
    has_zero = False

    @classmethod
    def choices(cls, isa: InstructionSet, conv: Conv, channels: int) -> Iterator["Lookup"]:
        if is_binary(conv, channels) and not isa.counts_bits:
            yield cls(shuffle_dot(isa), safe_steps=255 // _SIGNS)

    def staging(self, call: Call, block: Block, x: Pointer, channels: int, *options: Any) -> Any:
        return _PairStaging(call, block, x, channels, *options)

    def bias(self, bias: Any, zero_point: Any, kernel: Any) -> Any:
        return super().bias(bias, zero_point, kernel) - math.prod(kernel.shape[:-1])

    def words(self, steps: Sequence[Any], lanes: int, dtype: np.dtype) -> Any:
        nibbles: Any = sum((each > 0).astype(dtype) << bit for bit, each in enumerate(steps))
        # Widening takes every fourth byte, and those must be consecutive features.
        return nibbles.reshape(*nibbles.shape[:-1], -1, 4, lanes // 4).swapaxes(-1, -2)


class _PairStaging:
    """Stages two blocks as bytes of signs, and then expands both into one array of tables."""

    def __init__(
        self, call: Call, block: Block, x: Pointer, channels: int, zero_point: Value, packed: bool
    ) -> None:
        def convert(x: Value) -> Value:
            return (x if packed else (x >= 0).view(np.uint8)).astype(np.uint16) * (2 * _TABLE)

        padding = zero_point.equals(0).select(_ZEROS, (zero_point > 0).select(255, 0))
        fill = (padding * (2 * _TABLE)).astype(np.uint16).resize(16)
        conversion = Conversion(convert, fill, *((8, 1, 1) if packed else (32, 8, 8)))
        self.halves = [Staging(call, block, x, channels, conversion) for _ in range(2)]
        self.pixel_strides, self.tap_strides = (
            [2 * _TABLE * stride for stride in strides]
            for strides in (self.halves[0].pixel_strides, self.halves[0].tap_strides)
        )
        self.size = block.staged_shape[0] * self.halves[0].strides[0]
        self.buffer = call.scratch(np.uint8, self.size, 2 * _TABLE)

    def stage(self, *origins: Sequence[Value]) -> Pointer:
        code, size = self.buffer.code, 2 * _TABLE
        nibbles = np.arange(256)[:, None, None] >> np.array([[0], [_SIGNS]]) & 15
        matches = _SIGNS - np.bitwise_count(nibbles ^ np.arange(_TABLE)).reshape(256, size)
        # A zero is half a match.
        tables = code.table(np.vstack([matches, np.full(size, _SIGNS // 2)]), np.uint8)
        halves = [half.stage(origin) for half, origin in zip(self.halves, origins, strict=True)]
        for n in code.range(0, self.size):
            low, high = ((tables + half[n]).load(size).view(np.uint16) for half in halves)
            (self.buffer + n * size).store(low | high << 4)
        return self.buffer
