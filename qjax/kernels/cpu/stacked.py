"""Depthwise convolution by dot products: a lane is a channel, and its four bytes are four taps.

Four input rows are interleaved once. Each column of the window then takes one step, for as many
output rows as those inputs cover. A window of one row interleaves four of its own taps.
"""

import dataclasses
import functools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.blocks import Block, dot, interleave, nested, offsets
from qjax.kernels.cpu.call import Call, Schedule, crowding
from qjax.kernels.cpu.direct import Problem
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.epilogue import cycles_per_element
from qjax.kernels.cpu.ir import Pointer, Value
from qjax.kernels.cpu.tiles import Reduction, Tile, first_columns

_DEPTH = 4
_TOTALS = 14  # Enough to hide a step's latency, and few enough to store without a stall.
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
        if problem.channels < call.isa.lanes and problem.axes[-1].stride > 1:
            return
        for encoding in Encoding.choices(call.isa, problem.conv, 1):
            if encoding.dot.depth == _DEPTH and encoding.dot.accumulates:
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
        staged = math.prod(block.staged_shape) * channels
        return call.schedule(block.count, work * (1 + 0.05 * crowding(16 * staged)) + staged / 24)

    def generate(self, call: Call) -> list[jax.Array]:
        problem, block, height, code = self.problem, self.block, self.height, call.code
        channels, lanes, last = problem.channels, call.isa.lanes, block.axes[-1]
        staging, taps = problem.stage(call, block, self.encoding), _taps(block.axes, height)
        # A word's unused bytes may be read from past the staged block.
        call.scratch(np.int8, _DEPTH - 1, staging.tap_strides[-1])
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
        sums = call.scratch(np.int32, height, count * size)
        starts = offsets((words, columns), (word_stride, spacing * width))
        reduction = Reduction(code.table(starts), len(starts), 1, 0, height * lanes * _DEPTH)
        sources = code.table(self._sources(staging.pixel_strides, staging.tap_strides), np.int64)
        # Whole output rows follow each other, in the sums as in the result.
        merged = height if count * together == segment == length else 1
        epilogue = problem.epilogue(call, [merged * segment], [width])

        def multiply(chunk: Value) -> None:
            first, offsets = chunk * len(firsts), code.table(firsts, np.int64)
            sizes = (len(firsts), len(starts), count, size, size * last.stride, count * size)
            vectors, steps, pixels, stride, pitch, plane = map(code.argument, sizes)
            own = dataclasses.replace(reduction, bursts=steps)
            with code.subroutine():
                for n in code.times(vectors):
                    x, target = interleaved + offsets[n], sums + offsets[n]
                    for pixel in code.cover(pixels, tile.rows):
                        tile.multiply(
                            [x + (pixel + row) * pitch for row in range(tile.rows)],
                            weights.to(tile.dot.weights) + (first + n) * steps * own.weight_stride,
                            own,
                            [bias + (first + n) * tile.width] * tile.rows,
                            target + pixel * stride,
                            stride,
                            plane,
                        )

        origin, row_pixels = block.origin(call.task), np.cumprod(block.shape[:0:-1])[::-1].tolist()
        staged, runs = (
            staging.stage(origin),
            (1, reach * width) if width == channels else (reach, width),
        )
        for index in nested(code, rows[:-1]):
            for row in code.cover(rows[-1], height) if rows else [0]:
                for first in code.cover(length, segment):
                    place = [*index, row, first] if rows else [first]
                    pixel = block.first_pixel(origin) + dot(place, [*row_pixels, 1])
                    for chunk in code.times(len(chunks)):
                        feature = (chunk * width).minimum(channels - width)
                        x = staged + (dot(place, staging.pixel_strides) + feature)
                        for word in code.times(words):
                            inputs = [x + sources[word * _DEPTH + n] for n in range(_DEPTH)]
                            target = interleaved + word * word_stride
                            _interleave_rows(call, inputs, target, runs[0], runs[1], channels)
                        multiply(chunk)
                        for n in code.times(height, merged):
                            own, start = sums + n * count * size, pixel + n * length
                            epilogue.rectangle(own, width, start, merged * segment, feature, width)
        return call.run(block.count, self.schedule(call).workers)

    def _sources(self, pixel_strides: list[int], tap_strides: list[int]) -> np.ndarray:
        """Where each byte of each word comes from, relative to a segment's first tap."""
        if not _has_rows(self.block):
            return np.arange(_DEPTH) * tap_strides[-1]
        axes = self.block.axes[:-1]
        strides = [stride // axis.dilation for axis, stride in zip(axes, tap_strides, strict=False)]
        return _input_rows(self.block.axes, self.height)[0] @ strides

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


def _interleave_rows(
    call: Call, rows: list[Pointer], target: Pointer, count: int, length: int, stride: int
) -> None:
    """Makes words of four rows' bytes, for `count` runs of `length` that are `stride` apart."""
    code, lanes = call.code, call.isa.vector_bytes
    runs, size, step = map(code.argument, (count, length, stride))
    # Interleaving works within 16 bytes of a vector, so the words are put in its order first.
    order = np.arange(lanes // 4).reshape(4, -1).T.ravel().tolist()
    with code.subroutine():
        for run in code.times(runs):
            for n in code.times(size, lanes):
                loaded = ((row + run * step + n).load(lanes).view(np.int32) for row in rows)
                a, b, c, d = (
                    x.shuffle(order).pinned(call.isa.register).view(np.int8) for x in loaded
                )
                pairs = zip(interleave(a, b), interleave(c, d), strict=True)
                words = [
                    w for x, y in pairs for w in interleave(x.view(np.int16), y.view(np.int16))
                ]
                for part, vector in enumerate(words):
                    (target + run * size + n + part * call.isa.lanes).store(vector)
