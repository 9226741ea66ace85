"""Depthwise convolution by dot products: a lane is a channel, and its four bytes are four taps.

Four input rows are interleaved once. Each column of the window then takes one step, for as many
output rows as those inputs cover. A window of one row interleaves four of its own taps.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.blocks import Block, Conversion, Staging, dot, interleave, nested, offsets
from qjax.kernels.cpu.call import Call, Schedule
from qjax.kernels.cpu.direct import Problem
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.epilogue import cycles_per_element
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.tiles import Reduction, Tile, first_columns

_DEPTH = 4
_TOTALS = 14  # Enough to hide a step's latency, and few enough to store without a stall.
_MOST_UNROLLED = 8
_MOST_WHOLE = 192  # More channels than this are taken in chunks.
_SEGMENT = 6144  # The words and sums of a segment stay in the first-level cache.


class _LaneTile(Tile):
    """Its rows are pixels along an input row, and its vectors are output rows."""

    def _broadcast(self, x: Pointer) -> Value:
        return x.load(self.lanes).view(self.dot.x)


@dataclasses.dataclass(frozen=True)
class Stacked:
    """A plan: each task stages a block, and computes `height` of its output rows at a time."""

    problem: Problem
    encoding: Encoding
    block: Block
    height: int

    @classmethod
    def choices(cls, call: Call, problem: Problem) -> Iterator["Stacked"]:
        last, channels = problem.axes[-1], problem.channels
        if channels < call.isa.lanes and last.stride > 1:
            return
        for encoding in Encoding.choices(call.isa, problem.conv, 1):
            if encoding.is_byte_dot:
                for block in Block.choices(problem.axes):
                    rows = block.shape[-2] if _has_rows(block) else 1
                    yield from (cls(problem, encoding, block, n) for n in (1, 2, 4) if n <= rows)

    def schedule(self, call: Call) -> Schedule:
        block, channels, lanes = self.block, self.problem.channels, call.isa.lanes
        (words, columns, _), (*rows, length) = _taps(block.axes, self.height).shape[:3], block.shape
        passes = math.prod(rows[:-1]) * math.ceil(max(rows[-1:], default=1) / self.height)
        finishing = lanes * cycles_per_element(self.problem.program, lanes)
        step = max(0.5 * self.height, 0.55, 4 / length)
        vector = words * columns * step + self.height * finishing * (1 + 2 / length)
        work = passes * channels / lanes * (length * vector + words * block.staged_shape[-1] + 15)
        return call.schedule(block.count, work + math.prod(block.staged_shape) * channels / 48)

    def generate(self, call: Call) -> list[jax.Array]:
        problem, block, height, code = self.problem, self.block, self.height, call.code
        channels, lanes, last = problem.channels, call.isa.lanes, block.axes[-1]
        x, zero_point = call.input(problem.x), call.input(problem.zero_point).load()
        taps = _taps(block.axes, height)
        (words, columns), (*rows, length) = taps.shape[:2], block.shape

        width = channels if channels <= _MOST_WHOLE else 128 if channels % 128 == 0 else 64
        # Neighbouring pixels count as one where that fills the lanes.
        is_flat = last.stride == 1 and (width < lanes or (width % lanes and width < 4 * lanes))
        together = lanes // math.gcd(width, lanes) if is_flat else 1
        longest = max(8 * together, _SEGMENT // (width * (words * last.stride + height)))
        segment = math.ceil(length / math.ceil(length / longest))
        count, size = math.ceil(segment / together), together * width
        tile_rows = math.ceil(count / math.ceil(count / min(8, _TOTALS // height)))
        tile = _LaneTile(call.isa, self.encoding.dot, tile_rows, height * lanes)

        firsts = first_columns(1, size, lanes)
        chunks = first_columns(1, channels, width)
        weights, bias = map(call.input, self._pack(chunks[:, None] + firsts, lanes))
        spacing = last.dilation * (1 if _has_rows(block) else _DEPTH)
        reach = (segment - 1) * last.stride + (columns - 1) * spacing + 1
        word_stride = (reach + together) * width + call.isa.vector_bytes
        interleaved = call.scratch(np.int32, words, word_stride)
        rows_of = _Rows(call, self, x, zero_point, width, reach)
        sums = call.scratch(np.int32, height, count * size)
        burst = columns if columns <= _MOST_UNROLLED else 1
        starts = offsets((words, columns // burst), (word_stride, spacing * width))
        reduction = Reduction(
            code.table(starts), len(starts), burst, spacing * width, tile.width * _DEPTH
        )
        # Whole output rows follow each other, in the sums as in the result.
        merged = height if count * together == segment == length else 1
        epilogue = problem.epilogue(call, [merged * segment], [width])

        def multiply(chunk: Value) -> None:
            own = weights.to(tile.dot.weights) + chunk * len(firsts) * panel_size
            initial, places = bias + chunk * len(firsts) * tile.width, code.table(firsts, np.int64)
            vectors, pixels = map(code.argument, (len(firsts), count))
            with code.subroutine():
                for n in code.times(vectors):
                    for pixel in code.cover(pixels, tile.rows):
                        inputs = interleaved + places[n] + pixel * size * last.stride
                        tile.multiply(
                            [inputs + row * size * last.stride for row in range(tile.rows)],
                            own + n * panel_size,
                            reduction,
                            [initial + n * tile.width] * tile.rows,
                            sums + places[n] + pixel * size,
                            size,
                            pixels * size,
                        )

        origin, panel_size = block.origin(call.task), words * columns * reduction.weight_stride
        rows_of.prepare(origin)
        for index in nested(code, rows[:-1]):
            for row in code.cover(rows[-1], height) if rows else [0]:
                for first in code.cover(length, segment):
                    place = [*index, row, first] if rows else [first]
                    pixel = block.first_pixel([a + b for a, b in zip(origin, place, strict=True)])
                    for chunk in code.times(len(chunks)):
                        feature = (chunk * width).minimum(channels - width)
                        for word in code.times(words):
                            rows_of.interleave(
                                place, feature, word, interleaved + word * word_stride
                            )
                        multiply(chunk)
                        pitch = last.outputs
                        for n in code.times(height, merged):
                            own, start = sums + n * count * size, pixel + n * pitch
                            epilogue.rectangle(own, width, start, merged * segment, feature, width)
        return call.run(block.count, self.schedule(call).workers)

    def _pack(self, firsts: np.ndarray, lanes: int) -> tuple[Any, Any]:
        """The weights and the biases, for the vectors whose first channels these are."""
        problem, xp = self.problem, namespace(self.problem.kernel)
        channels = (firsts.reshape(-1, 1) + np.arange(lanes)) % problem.channels
        kernel = xp.pad(problem.kernel.reshape(-1, problem.channels), [(0, 1), (0, 0)])
        taps = xp.unstack(kernel[_taps(problem.axes, self.height)], axis=3)
        words = self.encoding.words(taps, lanes, np.dtype(np.int8))[..., channels]
        bias = self.encoding.bias(problem.bias, problem.zero_point, problem.kernel)
        return xp.moveaxis(words, 3, 0), bias[np.tile(channels, self.height)]


def _has_rows(block: Block) -> bool:
    return any(axis.taps > 1 for axis in block.axes[:-1])


@functools.lru_cache
def _input_rows(axes: tuple[Any, ...], height: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `height` output rows read, in whole words, and which one each tap reads."""
    outer = axes[:-1]
    taps = np.array(list(np.ndindex(*(axis.taps for axis in outer)))) * [a.dilation for a in outer]
    moves = np.arange(height)[:, None, None] * np.eye(len(outer), dtype=int)[-1] * outer[-1].stride
    rows, reads = np.unique((taps + moves).reshape(-1, len(outer)), return_inverse=True, axis=0)
    return np.pad(rows, [(0, -len(rows) % _DEPTH), (0, 0)], "edge"), reads.reshape(height, -1)


@functools.lru_cache
def _taps(axes: tuple[Any, ...], height: int) -> np.ndarray:
    """The kernel's tap, or -1 for none, as `(word, column, output row, byte)`."""
    columns = axes[-1].taps
    if math.prod(axis.taps for axis in axes) == columns:
        taps = np.pad(np.arange(columns), (0, -columns % _DEPTH), constant_values=-1)
        return taps.reshape(1, -1, 1, _DEPTH)
    rows, reads = _input_rows(axes, height)
    taps = np.full((height, len(rows), columns), -1)
    taps[np.arange(height)[:, None], reads] = np.arange(reads.shape[1] * columns).reshape(
        -1, columns
    )
    return taps.reshape(height, -1, _DEPTH, columns).transpose(1, 3, 0, 2)


class _Rows:
    """Makes the words of a segment, `reach` pixels by `width` channels, from four rows' bytes.

    A window of several rows reads them where they lie, and a row of padding for those outside.
    """

    def __init__(
        self, call: Call, plan: Stacked, x: Pointer, zero_point: Value, width: int, reach: int
    ) -> None:
        self.call, self.plan, self.x, self.width, self.reach = call, plan, x, width, reach
        self.channels, self.last = plan.problem.channels, plan.block.axes[-1]
        self.fill = zero_point.astype(x.element).resize(call.isa.vector_bytes)
        self.staging = None
        if _has_rows(plan.block):
            self.padding = call.scratch(x.element, reach, self.channels)
        else:
            copy = Conversion(lambda x: x, self.fill, self.fill.lanes)
            self.staging = Staging(call, plan.block, x, self.channels, copy)
            # A word's unused bytes may be read from past the staged block.
            call.scratch(x.element, _DEPTH - 1, self.staging.tap_strides[-1])

    def prepare(self, origin: list[Value]) -> None:
        self.origin = origin
        if self.staging:
            self.x = self.staging.stage(origin)
            return
        for n in self.call.code.times(self.reach * self.channels, self.fill.lanes):
            (self.padding + n).store(self.fill)

    def interleave(self, place: list[Any], feature: Value, word: Value, target: Pointer) -> None:
        """`place` is that of the segment's first output in the block."""
        code, axes, channels = self.call.code, self.plan.block.axes, self.channels
        if self.staging:
            first = self.x + dot(place, self.staging.pixel_strides) + feature
            rows = [first + n * self.staging.tap_strides[-1] for n in range(_DEPTH)]
            return self._copy(rows, target, code.constant(self.reach))
        starts = zip(self.origin, place, axes, strict=True)
        *corner, column = ((a + b) * axis.stride - axis.low for a, b, axis in starts)
        left = (-column).maximum(0).minimum(self.reach)
        right = (self.last.size - column).maximum(left).minimum(self.reach)
        moves, rows = code.table(_input_rows(axes, self.plan.height)[0], np.int64), []
        for n in range(_DEPTH):
            own = moves + (word * _DEPTH + n) * len(corner)
            index, inside = code.constant(0), code.constant(True, bool)
            for k, (start, axis) in enumerate(zip(corner, axes, strict=False)):
                position = start + own[k] if axis.taps > 1 or k == len(corner) - 1 else start
                index = index * axis.size + position
                inside &= position.astype(np.uint64) < axis.size
            source = self.x + (index * self.last.size + column + left) * channels + feature
            rows.append(inside.select(source, self.padding))
        padded = (self.fill - self.plan.encoding.offset).view(np.int32)
        for offset in code.range(0, left * self.width, padded.lanes):
            (target + offset).store(padded)
        self._copy(rows, target + left * self.width, right - left)
        for offset in code.range(right * self.width, self.reach * self.width, padded.lanes):
            (target + offset).store(padded)

    def _copy(self, rows: list[Pointer], target: Pointer, pixels: Value) -> None:
        isa, code, offset = self.call.isa, self.call.code, self.plan.encoding.offset
        is_whole, lanes = self.width == self.channels, isa.vector_bytes
        sizes = (1, pixels * self.width) if is_whole else (pixels, self.width)
        runs, size, step = map(code.argument, (*sizes, self.channels))
        # Interleaving works within 16 bytes of a vector, so the words are put in its order first.
        order = np.arange(lanes // 4).reshape(4, -1).T.ravel().tolist()
        with code.subroutine():
            for run in code.range(0, runs):
                sources, words = [row + run * step for row in rows], target + run * size
                with code.when(size >= lanes):
                    for n in code.cover(size, lanes):
                        loaded = (
                            (x + n).load(lanes).view(np.int32).shuffle(order) for x in sources
                        )
                        a, b, c, d = (x.pinned(isa.register).view(np.int8) - offset for x in loaded)
                        halves = zip(interleave(a, b), interleave(c, d), strict=True)
                        parts = (interleave(x.view(np.int16), y.view(np.int16)) for x, y in halves)
                        for k, part in enumerate(itertools.chain(*parts)):
                            (words + n + k * isa.lanes).store(part)
                for n in code.range(0, (size < lanes).select(size, 0)):
                    for k, source in enumerate(sources):
                        ((words + n).to(np.int8) + k).store(source[n] - offset)
