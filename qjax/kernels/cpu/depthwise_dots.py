"""Depthwise convolution by dot products: a lane is a channel, and its four bytes are four taps.

Four input rows are interleaved once. Each column of the window then takes one step, for as many
output rows as those inputs cover. A window of one row interleaves four of its own taps.
"""

import dataclasses
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.blocks import Block, nested, offsets
from qjax.kernels.cpu.call import Call, Schedule, cache_pressure
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.epilogue import cycles_per_element
from qjax.kernels.cpu.interleaving import DEPTH, Interleaver, has_rows, word_taps
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.problem import Problem
from qjax.kernels.cpu.tiles import Reduction, Tile, first_columns

_TOTALS = 14  # Accumulators: enough to hide a step's latency, few enough to store without a stall.
_MOST_UNROLLED = 8
_MOST_WHOLE = 192  # More channels than this are taken in chunks.
_SEGMENT = 6144  # The 32-bit words and sums of a segment, so that they stay in the L1 cache.


class _DepthwiseTile(Tile):
    """A tile with no broadcast: its rows are pixels of an input row, its vectors output rows."""

    def _broadcast(self, x: Pointer) -> Value:
        return x.load(self.lanes).view(self.dot.x)


@dataclasses.dataclass(frozen=True)
class DepthwiseDots:
    """A plan: each task takes a block, and computes `height` of its output rows at a time."""

    problem: Problem
    encoding: Encoding
    block: Block
    height: int

    @classmethod
    def choices(cls, call: Call, problem: Problem) -> Iterator["DepthwiseDots"]:
        last, channels = problem.axes[-1], problem.channels
        if channels < call.isa.lanes and last.stride > 1:
            return
        for encoding in Encoding.choices(call.isa, problem.conv, 1):
            if encoding.is_byte_dot:
                for block in Block.choices(problem.axes):
                    rows = block.shape[-2] if has_rows(block.axes) else 1
                    yield from (cls(problem, encoding, block, n) for n in (1, 2, 4) if n <= rows)

    def schedule(self, call: Call) -> Schedule:
        block, channels, lanes = self.block, self.problem.channels, call.isa.lanes
        (words, columns, _), (*rows, length) = (
            word_taps(block.axes, self.height).shape[:3],
            block.shape,
        )
        passes = math.prod(rows[:-1]) * math.ceil(max(rows[-1:], default=1) / self.height)
        finishing = lanes * cycles_per_element(self.problem.program, lanes)
        step = max(0.5 * self.height, 0.55, 4 / length)
        vector = words * columns * step + self.height * finishing * (1 + 2 / length)
        work = passes * channels / lanes * (length * vector + words * block.staged_shape[-1] + 15)
        inputs = math.prod(block.staged_shape) * channels
        # Only a window of one row stages its inputs.
        work *= 1 if has_rows(block.axes) else 1 + 0.05 * cache_pressure(16 * inputs)
        return call.schedule(block.count, work + inputs / 48)

    def generate(self, call: Call) -> list[jax.Array]:
        problem, block, height, code = self.problem, self.block, self.height, call.code
        segment, (*rows, length) = _Segment.of(self, call.isa.lanes), block.shape
        channels, width = problem.channels, segment.width
        interleaver = Interleaver(
            call, problem, block, height, self.encoding.offset, width, segment.reach
        )
        chunks = first_columns(1, channels, width)
        weights, biases = map(
            call.input, self._pack(chunks[:, None] + segment.firsts, call.isa.lanes)
        )
        words = call.scratch(np.int32, segment.words, segment.word_stride)
        sums = call.scratch(np.int32, height, segment.plane)
        # Whole output rows follow each other, in the sums as in the result.
        merged = height if segment.plane == length * width and segment.length == length else 1
        count = merged * segment.length
        epilogue = problem.epilogue(call, [count], [width])

        def compute(place: list[Value], pixel: Value, chunk: Value) -> None:
            feature = (chunk * width).minimum(channels - width)
            for word in code.times(segment.words):
                interleaver.interleave(place, feature, word, words + word * segment.word_stride)
            first = chunk * len(segment.firsts) * height * call.isa.lanes
            own = weights + first * segment.words * segment.columns
            self._multiply(call, segment, words, own, biases + first, sums)
            for row in code.times(height, merged):
                start = pixel + row * block.axes[-1].outputs
                epilogue.rectangle(sums + row * segment.plane, width, start, count, feature, width)

        interleaver.prepare(origin := block.origin(call.task))
        for index in nested(code, rows[:-1]):
            for row in code.cover(rows[-1], height) if rows else [None]:
                for first in code.cover(length, segment.length):
                    place = [first] if row is None else [*index, row, first]
                    pixel = block.first_pixel([a + b for a, b in zip(origin, place, strict=True)])
                    for chunk in code.times(len(chunks)):
                        compute(place, pixel, chunk)
        return call.run(block.count, self.schedule(call).workers)

    def _multiply(
        self,
        call: Call,
        segment: "_Segment",
        words: Pointer,
        weights: Pointer,
        biases: Pointer,
        sums: Pointer,
    ) -> None:
        code, count, size = call.code, segment.count, segment.size
        rows = math.ceil(count / math.ceil(count / min(Tile.most_rows, _TOTALS // self.height)))
        tile = _DepthwiseTile(call.isa, self.encoding.dot, rows, self.height * call.isa.lanes)
        burst = segment.columns if segment.columns <= _MOST_UNROLLED else 1
        step, pitch = segment.spacing * segment.width, size * self.block.axes[-1].stride
        starts = offsets((segment.words, segment.columns // burst), (segment.word_stride, step))
        reduction = Reduction(code.table(starts), len(starts), burst, step, tile.width * DEPTH)
        firsts = code.table(segment.firsts, np.int64)
        vectors, pixels = map(code.argument, (len(segment.firsts), count))
        with code.subroutine():
            for n in code.times(vectors):
                own = weights + n * (len(starts) * burst * tile.width)
                for pixel in code.cover(pixels, rows):
                    inputs = words + firsts[n] + pixel * pitch
                    tile.multiply(
                        [inputs + row * pitch for row in range(rows)],
                        own.to(tile.dot.weights),
                        reduction,
                        [biases + n * tile.width] * rows,
                        sums + firsts[n] + pixel * size,
                        size,
                        pixels * size,
                    )

    def _pack(self, firsts: np.ndarray, lanes: int) -> tuple[Any, Any]:
        """The weights and the biases, for the vectors whose first channels these are."""
        problem, xp = self.problem, namespace(self.problem.kernel)
        channels = (firsts.reshape(-1, 1) + np.arange(lanes)) % problem.channels
        kernel = xp.pad(problem.kernel.reshape(-1, problem.channels), [(0, 1), (0, 0)])
        taps = xp.unstack(kernel[word_taps(problem.axes, self.height)], axis=3)
        words = self.encoding.words(taps, lanes, np.dtype(np.int8))[..., channels]
        bias = self.encoding.bias(problem.bias, problem.zero_point, problem.kernel)
        return xp.moveaxis(words, 3, 0), bias[np.tile(channels, self.height)]


@dataclasses.dataclass(frozen=True)
class _Segment:
    """`length` output pixels of a row by `width` channels, whose words and sums are held at once.

    Attributes:
        words: How many words each input pixel has for a channel.
        columns: The steps that a word takes, which are `spacing` pixels apart.
        reach: The input pixels that it reads.
        size: `width` times the adjacent pixels that are processed as one, to fill whole vectors.
        firsts: Where vectors start among those channels.
    """

    length: int
    width: int
    words: int
    columns: int
    spacing: int
    reach: int
    size: int
    firsts: np.ndarray

    @classmethod
    def of(cls, plan: DepthwiseDots, lanes: int) -> "_Segment":
        axes, channels, row = plan.block.axes, plan.problem.channels, plan.block.shape[-1]
        (words, columns, *_), stride = word_taps(axes, plan.height).shape, axes[-1].stride
        width = channels if channels <= _MOST_WHOLE else 128 if channels % 128 == 0 else 64
        size = math.lcm(width, lanes) if stride == 1 and width < 4 * lanes else width
        longest = max(8 * size // width, _SEGMENT // (width * (words * stride + plan.height)))
        length = math.ceil(row / math.ceil(row / longest))
        spacing = axes[-1].dilation * (1 if has_rows(axes) else DEPTH)
        reach = (length - 1) * stride + (columns - 1) * spacing + 1
        return cls(
            length, width, words, columns, spacing, reach, size, first_columns(1, size, lanes)
        )

    @property
    def count(self) -> int:
        """How many runs of `size` channels cover the segment."""
        return math.ceil(self.length * self.width / self.size)

    @property
    def plane(self) -> int:
        """The number of sums in one output row."""
        return self.count * self.size

    @property
    def word_stride(self) -> int:
        """The distance between a pixel's words, with room for vectors that overrun a row."""
        return self.reach * self.width + self.size + 64
