"""Cache blocking for sliding windows: blocks of output pixels, and staging a block's input."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Code, Index, Pointer, Value
from qjax.window import Window

# The numbers of blocks that an axis may be cut into.
_SPLITS = {*range(1, 17), *(base << power for base in (5, 6, 7, 8) for power in range(24))}


class Axis(NamedTuple):
    """The batch or a spatial dimension: `outputs` windows over `size` inputs."""

    size: int
    outputs: int
    taps: int = 1
    stride: int = 1
    low: int = 0
    dilation: int = 1

    @property
    def is_plain(self) -> bool:
        """Whether each output reads just the input at its own position."""
        return (self.outputs, self.taps, self.stride, self.low) == (self.size, 1, 1, 0)

    def reach(self, count: int) -> int:
        """The inputs that `count` consecutive windows span."""
        return (count - 1) * self.stride + (self.taps - 1) * self.dilation + 1


def axes_of(shape: Sequence[int], window: Window) -> tuple[Axis, ...]:
    """The axes of an input `(batch, *spatial, channels)`, merged where the window allows."""
    spatial, lows = shape[1:-1], [low for low, _ in window.padding]
    fields = (window.output_shape(spatial), window.shape, window.strides, lows, window.dilation)
    axes = [Axis(shape[0], shape[0])]
    for axis in map(Axis, spatial, *fields):
        if axis.is_plain and axes[-1].is_plain:
            axes[-1] = Axis(axis.size * axes[-1].size, axis.size * axes[-1].size)
        elif (axis.size, axis.outputs, axis.taps, axis.low) != (1, 1, 1, 0):
            axes.append(axis)
    return tuple(axes)


def offsets(counts: Sequence[int], strides: Sequence[int]) -> np.ndarray:
    """`index · strides` for each index of an array of shape `counts`, in order."""
    return np.tensordot(np.array(strides, int), np.indices(counts), 1).ravel()


@dataclasses.dataclass(frozen=True)
class Block:
    """The output pixels of one task, which are consecutive: `shape` is `(1, ..., n, whole, ...)`.

    Attributes:
        granules: On each axis, the block is computed in whole multiples of this many pixels.
    """

    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    granules: tuple[int, ...]

    @classmethod
    @functools.lru_cache(256)
    def choices(cls, axes: tuple[Axis, ...], granules: tuple[int, ...] = ()) -> list["Block"]:
        granules, counts = granules or (1,) * len(axes), [axis.outputs for axis in axes]
        shapes = []
        for n, (count, granule) in enumerate(zip(counts, granules, strict=True)):
            for size in sorted({math.ceil(count / each / granule) * granule for each in _SPLITS}):
                shapes.append((1,) * n + (min(size, count), *counts[n + 1 :]))
            if granule > 1:
                break
        return [cls(axes, shape, granules) for shape in dict.fromkeys(shapes)]

    @functools.cached_property
    def pixels(self) -> int:
        return math.prod(self.shape)

    @functools.cached_property
    def grid(self) -> list[int]:
        return [
            math.ceil(axis.outputs / size) for axis, size in zip(self.axes, self.shape, strict=True)
        ]

    @functools.cached_property
    def count(self) -> int:
        return math.prod(self.grid)

    @functools.cached_property
    def rounded(self) -> list[int]:
        return [
            math.ceil(size / unit) * unit
            for size, unit in zip(self.shape, self.granules, strict=True)
        ]

    @functools.cached_property
    def skips(self) -> list[int]:
        """The spacing of the staged inputs: rows that no window reads are left out."""
        return [axis.stride if axis.taps == 1 else 1 for axis in self.axes[:-1]] + [1]

    @functools.cached_property
    def staged_shape(self) -> list[int]:
        sizes = zip(self.axes, self.rounded, self.skips, strict=True)
        return [(axis.reach(size) - 1) // skip + 1 for axis, size, skip in sizes]

    def origin(self, number: Value, overlap: bool = True) -> list[Value]:
        """Where a block starts. With `overlap`, the last overlaps the one before, to be full."""
        starts = []
        for n, (axis, size) in enumerate(zip(self.axes, self.shape, strict=True)):
            start = number // math.prod(self.grid[n + 1 :]) % self.grid[n] * size
            starts.append(start.minimum(axis.outputs - size) if overlap else start)
        return starts

    def first_pixel(self, origin: Sequence[Value]) -> Value:
        return _ravel(origin, [axis.outputs for axis in self.axes])


@dataclasses.dataclass(frozen=True)
class Conversion:
    """How inputs become the operands of a multiply step.

    Attributes:
        convert: Takes a vector of `lanes` inputs, or of `fewest` near the end of a row.
        fill: A vector of converted padding.
        shrink: How many inputs make one converted element.
    """

    convert: Callable[[Value], Value]
    fill: Value
    lanes: int
    fewest: int = 1
    shrink: int = 1


class Staging:
    """A block's input, padded and converted in scratch, so inner loops need no bounds checks.

    Attributes:
        pixel_strides: How far the window moves from one output pixel to the next, on each axis.
        tap_strides: How far apart its taps are.
    """

    def __init__(
        self,
        call: Call,
        block: Block,
        x: Pointer,
        channels: int,
        conversion: Conversion,
        in_place: bool = False,
        gap: int = 0,
    ) -> None:
        """With `in_place`, nothing is converted, so an unpadded input is read where it is.

        A `gap` of that many elements follows each pixel.
        """
        self.code, self.vector_bytes, self.block, self.x = (
            call.code,
            call.isa.vector_bytes,
            block,
            x,
        )
        self.channels, self.conversion, self.gap, axes = channels, conversion, gap, block.axes
        self.in_place = in_place and all(
            0 <= -axis.low <= axis.size - axis.reach(axis.outputs) for axis in axes
        )
        shape = [axis.size for axis in axes] if self.in_place else block.staged_shape
        skips = [1] * len(axes) if self.in_place else block.skips
        self.strides = [
            math.prod(shape[n + 1 :]) * (channels // conversion.shrink + gap)
            for n in range(len(axes))
        ]
        self.pixel_strides = [
            a.stride // skip * s for a, skip, s in zip(axes, skips, self.strides, strict=True)
        ]
        self.tap_strides = [a.dilation * s for a, s in zip(axes, self.strides, strict=True)]
        if not self.in_place:
            self.buffer = call.scratch(conversion.fill.dtype, shape[0], self.strides[0])

    def stage(self, origin: Sequence[Value]) -> Pointer:
        """Emits the copy, and returns the address of the first tap of the block's first pixel."""
        axes, sizes = self.block.axes, [axis.size for axis in self.block.axes]
        corner = [start * axis.stride - axis.low for start, axis in zip(origin, axes, strict=True)]
        if self.in_place:
            return self.x + _ravel(corner, sizes) * self.channels
        *rows, length = self.block.staged_shape
        left = (-corner[-1]).maximum(0).minimum(length)
        right = (sizes[-1] - corner[-1]).maximum(left).minimum(length)
        for index in nested(self.code, rows):
            place = [
                a + b * skip for a, b, skip in zip(corner, index, self.block.skips, strict=False)
            ]
            end = right
            for position, size in zip(place, sizes, strict=False):
                end = ((position >= 0) & (position < size)).select(end, left)
            source = self.x + _ravel([*place, corner[-1] + left], sizes) * self.channels
            row = self.buffer + dot(index, self.strides)
            self._fill(row, 0, left)
            if self.gap:
                for pixel in self.code.range(left, end):
                    own = source + (pixel - left) * self.channels
                    self._copy(
                        own, row + pixel * self.strides[-1], self.code.constant(self.channels)
                    )
            else:
                self._copy(source, row + left * self.strides[-1], (end - left) * self.channels)
            self._fill(row, end, length)
        return self.buffer

    def _fill(self, row: Pointer, start: Index, stop: Index) -> None:
        """Writes padding in whole vectors. Later stores overwrite any overrun past `stop`."""
        fill, stride = self.conversion.fill, self.strides[-1]
        for offset in self.code.range(start * stride, stop * stride, fill.lanes):
            (row + offset).store(fill)

    def _copy(self, source: Pointer, target: Pointer, count: Value) -> None:
        conversion = self.conversion

        def copy(offset: Value, lanes: int) -> None:
            converted = conversion.convert((source + offset).load(lanes))
            (target + offset // conversion.shrink).store(converted)

        lanes, fewest = conversion.lanes, conversion.fewest
        for offset in self.code.range(0, count - (lanes - 1), lanes):
            copy(offset, lanes)
        if self.channels % lanes:
            with self.code.when(count >= lanes):
                copy(count - lanes, lanes)
            for offset in self.code.range(0, (count < lanes).select(count, 0), fewest):
                copy(offset, fewest)


def nested(code: Code, counts: Sequence[int]) -> Iterator[list[Value]]:
    """Emits one loop for each count, and yields their indices."""
    if not counts:
        yield []
        return
    for first in code.range(0, counts[0]):
        for rest in nested(code, counts[1:]):
            yield [first, *rest]


def dot(index: Sequence[Any], strides: Sequence[int]) -> Any:
    return sum(position * stride for position, stride in zip(index, strides, strict=False))


def _ravel(index: Sequence[Value], shape: Sequence[int]) -> Value:
    return dot(index, [math.prod(shape[n + 1 :]) for n in range(len(shape))])


def unpacked_order(lanes: int, part: int = 16) -> np.ndarray:
    """The lane order of x86's `punpck`: the low half of each 16 bytes, then the high halves."""
    return np.arange(lanes).reshape(-1, 2, part // 2).swapaxes(0, 1).ravel()


def interleave(a: Value, b: Value) -> list[Value]:
    """`punpckl` and `punpckh` of two vectors; on Arm, `zip1` and `zip2`."""
    order = unpacked_order(a.lanes, 16 // a.dtype.itemsize)[:, None] + [0, a.lanes]
    return [a.shuffle(half.tolist(), b) for half in order.reshape(2, -1)]
