"""Words of four taps for `depthwise_dots.py`: which tap each byte is, and code that makes them."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from qjax.kernels.cpu.blocks import Axis, Block, Conversion, Staging, dot, interleave
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Index, Pointer, Value
from qjax.kernels.cpu.problem import Problem

DEPTH = 4


def has_rows(axes: Sequence[Axis]) -> bool:
    """Whether the window spans more than the last axis."""
    return any(axis.taps > 1 for axis in axes[:-1])


@functools.lru_cache
def _input_rows(axes: tuple[Axis, ...], height: int) -> tuple[np.ndarray, np.ndarray]:
    """The rows that `height` output rows read, in whole words, and which one each tap reads."""
    outer = axes[:-1]
    taps = np.array(list(np.ndindex(*(axis.taps for axis in outer)))) * [a.dilation for a in outer]
    moves = np.arange(height)[:, None, None] * np.eye(len(outer), dtype=int)[-1] * outer[-1].stride
    rows, reads = np.unique((taps + moves).reshape(-1, len(outer)), return_inverse=True, axis=0)
    return np.pad(rows, [(0, -len(rows) % DEPTH), (0, 0)], "edge"), reads.reshape(height, -1)


@functools.lru_cache
def word_taps(axes: tuple[Axis, ...], height: int) -> np.ndarray:
    """The kernel's tap, or -1 for none, as `(word, column, output row, byte)`."""
    columns = axes[-1].taps
    if not has_rows(axes):
        taps = np.pad(np.arange(columns), (0, -columns % DEPTH), constant_values=-1)
        return taps.reshape(1, -1, 1, DEPTH)
    rows, reads = _input_rows(axes, height)
    taps = np.full((height, len(rows), columns), -1)
    taps[np.arange(height)[:, None], reads] = np.arange(reads.shape[1] * columns).reshape(
        -1, columns
    )
    return taps.reshape(height, -1, DEPTH, columns).transpose(1, 3, 0, 2)


class Interleaver:
    """Makes the words of a segment, `reach` pixels by `width` channels, from four rows' bytes.

    A window of several rows reads the input in place, and a row of padding for rows outside it.

    Args:
        height: How many output rows the words serve.
        offset: What to subtract from each input.
    """

    def __init__(
        self,
        call: Call,
        problem: Problem,
        block: Block,
        height: int,
        offset: int,
        width: int,
        reach: int,
    ) -> None:
        self.call, self.axes, self.channels = call, block.axes, problem.channels
        self.height, self.offset, self.width, self.reach = height, offset, width, reach
        self.x = x = call.input(problem.x)
        zero_point = call.input(problem.zero_point).load()
        self.fill = zero_point.astype(x.element).resize(call.isa.vector_bytes)
        self.staging = None
        if has_rows(block.axes):
            self.padding = call.scratch(x.element, reach, self.channels)
        else:
            copy = Conversion(lambda x: x, self.fill, self.fill.lanes)
            self.staging = Staging(call, block, x, self.channels, copy)
            # A word's unused bytes may be read from past the staged block.
            call.scratch(x.element, DEPTH - 1, self.staging.tap_strides[-1])

    def prepare(self, origin: list[Value]) -> None:
        """Starts on the block at `origin`."""
        self.origin = origin
        if self.staging:
            self.x = self.staging.stage(origin)
            return
        for n in self.call.code.times(self.reach * self.channels, self.fill.lanes):
            (self.padding + n).store(self.fill)

    def interleave(
        self, place: Sequence[Index], feature: Value, word: Value, target: Pointer
    ) -> None:
        """Writes one word of each pixel. `place` is the segment's first output in the block."""
        code, axes, channels = self.call.code, self.axes, self.channels
        if self.staging:
            first = self.x + dot(place, self.staging.pixel_strides) + feature
            rows = [first + n * self.staging.tap_strides[-1] for n in range(DEPTH)]
            return self._copy(rows, target, code.constant(self.reach))
        starts = zip(self.origin, place, axes, strict=True)
        *corner, column = ((a + b) * axis.stride - axis.low for a, b, axis in starts)
        left = (-column).maximum(0).minimum(self.reach)
        right = (axes[-1].size - column).maximum(left).minimum(self.reach)
        moves, rows = code.table(_input_rows(axes, self.height)[0], np.int64), []
        for n in range(DEPTH):
            own = moves + (word * DEPTH + n) * len(corner)
            index, inside = code.constant(0), code.constant(True, bool)
            for k, (start, axis) in enumerate(zip(corner, axes, strict=False)):
                position = start + own[k]
                index = index * axis.size + position
                inside &= position.astype(np.uint64) < axis.size
            source = self.x + (index * axes[-1].size + column + left) * channels + feature
            rows.append(inside.select(source, self.padding))
        padded = (self.fill - self.offset).view(np.int32)
        for offset in code.range(0, left * self.width, padded.lanes):
            (target + offset).store(padded)
        self._copy(rows, target + left * self.width, right - left)
        for offset in code.range(right * self.width, self.reach * self.width, padded.lanes):
            (target + offset).store(padded)

    def _copy(self, rows: list[Pointer], target: Pointer, pixels: Value) -> None:
        isa, code, offset = self.call.isa, self.call.code, self.offset
        is_whole, lanes = self.width == self.channels, isa.vector_bytes
        sizes = (1, pixels * self.width) if is_whole else (pixels, self.width)
        runs, size, step = map(code.argument, (*sizes, self.channels))
        # `punpck` works within 128-bit lanes, so a permutation beforehand makes up for that.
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
