"""Winograd's minimal filtering, three taps at a time.

A tile of `m` outputs on an axis takes `m + 2` multiplications, not `3 * m`. The kernel's transform
is scaled up to integers, so the result comes out as a multiple of the sum. A longer window is cut
into pieces of three taps, whose products are summed like those of channels. Along an axis with no
transform, the products are a plain convolution.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from qjax.arrays import namespace
from qjax.kernels.cpu.blocks import Axis, Block, Staging, offsets
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Index, Pointer


@dataclasses.dataclass(frozen=True)
class Transform:
    """F(outputs, taps) on one axis. `result(kernel(g) * inputs(d))` is `scale` times the outputs.

    `input_growth` and `kernel_growth` bound the factor by which a transform grows magnitudes.
    """

    outputs: int
    taps: int
    inputs: Callable[..., list[Any]]
    kernel: Callable[..., list[Any]]
    result: Callable[..., list[Any]]
    scale: int
    input_growth: int
    kernel_growth: int

    @property
    def points(self) -> int:
        return self.outputs + self.taps - 1

    def gradient(self, *values: Any) -> list[Any]:
        """The transpose of `result`."""
        columns = np.transpose(self.result(*np.eye(self.points)))
        terms = ([v * c for v, c in zip(values, column, strict=True) if c] for column in columns)
        return [sum(others, first) for first, *others in terms]


def _inputs_4(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> list[Any]:
    even, odd, far, near = e - c * 4, d - b * 4, e - c, d - b
    return [
        (a - c) * 4 + far,
        even + odd,
        even - odd,
        far + near * 2,
        far - near * 2,
        f - d - near * 4,
    ]


def _kernel_4(a: Any, b: Any, c: Any) -> list[Any]:
    return [6 * a, -4 * (a + b + c), -4 * (a - b + c), a + 2 * b + 4 * c, a - 2 * b + 4 * c, 6 * c]


def _result_4(a: Any, b: Any, c: Any, d: Any, e: Any, f: Any) -> list[Any]:
    even, odd, far_even, far_odd = b + c, b - c, d + e, (d - e) * 2
    return [a + even + far_even, odd + far_odd, even + far_even * 4, odd + (far_odd + f) * 4]


_NONE = Transform(1, 1, lambda a: [a], lambda a: [a], lambda a: [a], 1, 1, 1)
_TWO = Transform(
    outputs=2,
    taps=3,
    inputs=lambda a, b, c, d: [a - c, b + c, c - b, b - d],
    kernel=lambda a, b, c: [2 * a, a + b + c, a - b + c, 2 * c],
    result=lambda a, b, c, d: [a + b + c, b - c - d],
    scale=2,
    input_growth=2,
    kernel_growth=3,
)
_FOUR = Transform(
    4, 3, _inputs_4, _kernel_4, _result_4, scale=24, input_growth=10, kernel_growth=12
)


@dataclasses.dataclass(frozen=True)
class Tiling:
    """A transform for each axis. A tile's values are passed around as one flat list.

    Attributes:
        axes: The convolution's axes, with windows padded to whole pieces of three taps.
    """

    axes: tuple[Axis, ...]
    transforms: tuple[Transform, ...]

    @classmethod
    def choices(cls, axes: tuple[Axis, ...]) -> Iterator["Tiling"]:
        options = [
            (_NONE, _TWO, _FOUR) if axis.taps >= 3 and axis.stride == 1 else (_NONE,)
            for axis in axes
        ]
        for transforms in itertools.product(*options):
            if 1 <= sum(each is not _NONE for each in transforms) <= 2:
                pairs = zip(axes, transforms, strict=True)
                whole = (axis._replace(taps=axis.taps + -axis.taps % t.taps) for axis, t in pairs)
                yield cls(tuple(whole), transforms)

    @functools.cached_property
    def pieces(self) -> list[int]:
        """How many pieces the window has on each axis."""
        pairs = zip(self.axes, self.transforms, strict=True)
        return [1 if t is _NONE else axis.taps // t.taps for axis, t in pairs]

    @functools.cached_property
    def plain_taps(self) -> list[int]:
        """The taps on each axis that has no transform."""
        pairs = zip(self.axes, self.transforms, strict=True)
        return [axis.taps if t is _NONE else 1 for axis, t in pairs]

    def total(self, name: str) -> int:
        """The product of an attribute of the transforms."""
        return math.prod(getattr(transform, name) for transform in self.transforms)

    def blocks(self, most_tiles: int) -> Iterator[Block]:
        """The blocks of whole tiles. Under dilation, the tiles of an axis interleave."""
        pairs = zip(self.transforms, self.axes, strict=True)
        granules = tuple(t.outputs * axis.dilation if t.outputs > 1 else 1 for t, axis in pairs)
        blocks = sorted(Block.choices(self.axes, granules), key=self.count)
        return (each for each in blocks if each is blocks[0] or self.count(each) <= most_tiles)

    def count(self, block: Block) -> int:
        return math.prod(block.rounded) // self.total("outputs")

    def firsts(self, block: Block) -> list[list[int]]:
        """Where tiles start on each axis, as coordinates in the block."""
        sizes = zip(block.rounded, block.granules, self.transforms, strict=True)
        return [[n for n in range(size) if n % unit < unit // t.outputs] for size, unit, t in sizes]

    def plane_shape(self, block: Block) -> list[int]:
        """The rows of a plane on each axis: tiles or, with no transform, staged inputs."""
        sizes = zip(self.transforms, block.staged_shape, block.rounded, strict=True)
        return [staged if t is _NONE else size // t.outputs for t, staged, size in sizes]

    def plane_rows(self, block: Block) -> tuple[np.ndarray, np.ndarray]:
        """The row of a plane that each tile reads first, and those of its taps from there."""
        shape, counts = self.plane_shape(block), list(map(len, self.firsts(block)))
        strides = np.array([math.prod(shape[n + 1 :]) for n in range(len(shape))])
        steps = strides * [axis.stride for axis in self.axes] // block.skips
        return offsets(counts, steps), offsets(
            self.plain_taps, strides * [a.dilation for a in self.axes]
        )

    def pixels(self, block: Block) -> np.ndarray:
        """The numbers of each tile's output pixels in the block, or -1 for those outside it."""
        within = np.array(list(np.ndindex(*(each.outputs for each in self.transforms))))
        corners = np.array(list(itertools.product(*self.firsts(block))))
        places = corners[:, None] + within * [axis.dilation for axis in self.axes]
        numbers = np.ravel_multi_index(tuple(np.moveaxis(places, -1, 0)), block.shape, "clip")
        return np.where((places < block.shape).all(-1), numbers, -1)

    def sizes(self, name: str) -> list[int]:
        """The shape of the tile that a transform takes."""
        size = {"kernel": "taps", "gradient": "outputs"}.get(name, "points")
        return [getattr(transform, size) for transform in self.transforms]

    def apply(self, name: str, values: Any) -> list[Any]:
        """Applies one of the transforms' functions along each axis."""
        for transform, size in zip(self.transforms[::-1], self.sizes(name)[::-1], strict=True):
            function = getattr(transform, name)
            lines = [function(*values[n : n + size]) for n in range(0, len(values), size)]
            values = [value for column in zip(*lines, strict=True) for value in column]
        return values

    def kernel_matrix(self) -> np.ndarray:
        """The kernel's transform as `(points, taps)`."""
        return np.array(self.apply("kernel", np.eye(self.total("taps"))))

    def split(self, kernel: Any, axes: Sequence[Axis]) -> Any:
        """A kernel with these axes, as `(taps of a piece, plain taps, pieces, ...)`."""
        xp, rank, rest = namespace(kernel), len(axes), kernel.shape[-2:]
        spare = [(0, own.taps - axis.taps) for own, axis in zip(self.axes, axes, strict=True)]
        kernel = xp.pad(kernel.reshape(*(a.taps for a in axes), *rest), [*spare, (0, 0), (0, 0)])
        sizes = itertools.chain(
            *zip(self.plain_taps, self.pieces, self.sizes("kernel"), strict=True)
        )
        order = [3 * axis + part for part in (2, 0, 1) for axis in range(rank)]
        kernel = kernel.reshape(*sizes, *rest).transpose(*order, -2, -1)
        return kernel.reshape(self.total("taps"), math.prod(self.plain_taps), -1, *rest)

    def spread(
        self, name: str, staging: Staging, staged: Pointer, planes: "Planes", offset: int = 0
    ) -> None:
        """Transforms a staged block into the rows of every plane, and adds `offset`."""
        code, block, channels = staged.code, staging.block, staging.channels
        steps = [t.taps * n for t, n in zip(self.transforms, staging.tap_strides, strict=True)]
        along = zip(self.transforms, self.firsts(block), block.staged_shape, strict=True)
        places = itertools.product(*(range(size) if t is _NONE else own for t, own, size in along))
        starts = np.array(list(places)) @ staging.strides
        # If the last axis has no transform and is contiguous, its pixels fill vectors together.
        is_flat = self.transforms[-1] is _NONE and planes.row_stride == staging.strides[-1]
        run = block.staged_shape[-1] if is_flat else 1
        lanes = min(staging.vector_bytes // staged.element.itemsize, run * channels)
        table = code.table(starts)
        pieces = code.table(offsets(self.pieces, steps))
        spacing = [
            axis.dilation * n for axis, n in zip(self.axes, staging.pixel_strides, strict=True)
        ]
        for tile in code.times(len(starts), run):
            for piece in code.times(math.prod(self.pieces)):
                for channel in code.cover(run * channels, lanes):
                    source = staged + table[tile] + pieces[piece] + channel
                    target = planes.at(0, tile) + piece * channels + channel
                    values = [(source + n).load(lanes) for n in offsets(self.sizes(name), spacing)]
                    for point, value in enumerate(self.apply(name, values)):
                        (target + point * planes.plane_stride).store(
                            value + offset if offset else value
                        )


class Planes:
    """Scratch memory for a matrix at each point of a tile, with `gap` elements after each row."""

    def __init__(
        self, call: Call, dtype: Any, points: int, rows: int, channels: int, gap: int = 0
    ) -> None:
        self.row_stride = channels + gap
        # A stride of an odd number of cache lines avoids conflict misses between a tile's points.
        line = 64 // np.dtype(dtype).itemsize
        self.plane_stride = (math.ceil(rows * self.row_stride / line) | 1) * line
        self.start = call.scratch(dtype, points, self.plane_stride)

    def at(self, point: Index, row: Index) -> Pointer:
        return self.start + point * self.plane_stride + row * self.row_stride
