"""A float convolution's weight gradient: a GEMM whose reduction runs over pixels.

Each task sums a share of the blocks into a result of its own, and XLA adds those up.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from qjax.kernels.cpu.blocks import Axis, Block, Staging, offsets
from qjax.kernels.cpu.call import Call, cache_pressure
from qjax.kernels.cpu.encoding import centred_floats
from qjax.kernels.cpu.ir import Index, Pointer, Value, Variable
from qjax.kernels.cpu.isa import FLOAT_DOT
from qjax.kernels.cpu.tiles import Reduction, Tile, first_columns
from qjax.kernels.cpu.winograd_transforms import Planes, Tiling
from qjax.kernels.lanes import divide
from qjax.kernels.sources import KernelGradient

_BLOCK_PIXELS = 256  # A panel of this many gradients stays in the L1 cache.
_MOST_TAPS = 9


def generate(
    call: Call, source: KernelGradient, axes: tuple[Axis, ...], *operands: Any
) -> list[jax.Array]:
    plans = [_Plan.direct(source, axes, *operands)]
    if source.groups < operands[0].shape[-1]:
        plans += [
            _Plan(source, operands, block, tiling)
            for tiling in Tiling.choices(axes)
            if {*tiling.pieces, *tiling.plain_taps} == {1}
            and all(axis.stride == 1 for axis in axes)
            for block in tiling.blocks(128)
        ]
    plan = min(plans, key=lambda each: each.cycles(call))
    result = plan.by_winograd(call, plan.tiling) if plan.tiling else plan.directly(call)
    return [result.reshape(source.result(*operands).shape)]


@dataclasses.dataclass(frozen=True)
class _Plan:
    source: KernelGradient
    operands: tuple[Any, ...]
    block: Block
    tiling: Tiling | None = None

    @classmethod
    def direct(cls, source: KernelGradient, axes: tuple[Axis, ...], *operands: Any) -> "_Plan":
        def cost(block: Block) -> float:
            staged = (
                block.count * math.prod(block.staged_shape) / math.prod(a.outputs for a in axes)
            )
            return abs(math.log(block.pixels / _BLOCK_PIXELS)) + staged

        return cls(source, operands, min(Block.choices(axes), key=cost))

    @property
    def sizes(self) -> tuple[int, int]:
        """A group's channels and features."""
        x, gradient, _ = self.operands
        return x.shape[-1] // self.source.groups, gradient.shape[-1] // self.source.groups

    @property
    def product(self) -> tuple[int, int, int]:
        """The rows, columns and steps of each product in a block."""
        channels, features = self.sizes
        if self.tiling:
            return channels, features, self.tiling.count(self.block)
        return self.source.window.taps * channels, features, self.block.pixels

    def tile(self, call: Call) -> Tile:
        choices = Tile.choices(call.isa, FLOAT_DOT, *self.product[:2])
        return min(choices, key=lambda tile: tile.cycles(*self.product))

    def cycles(self, call: Call) -> float:
        (rows, columns, steps), groups = self.product, self.source.groups
        if self.sizes == (1, 1):
            return self.block.count * groups * rows * steps / call.isa.lanes
        points = self.tiling.total("points") if self.tiling else 1
        work, results = self.tile(call).cycles(*self.product), points * groups * rows * columns
        if self.tiling:
            work += 3 * steps * (rows + columns) / call.isa.lanes
            footprint = 4 * (results + points * groups * steps * (rows + columns))
            work *= 1 + 0.1 * cache_pressure(2 * footprint)
        return self.block.count * (points * groups * work + results / 8) + 4 * call.cores * results

    def stage(self, call: Call, gap: int) -> tuple[Staging, Pointer]:
        """Declares the inputs, and returns the staging of `x` and the result's gradient."""
        x, gradient, zero_point = map(call.input, self.operands)
        conversion = centred_floats(call.isa, zero_point.load())
        return Staging(
            call, self.block, x, self.operands[0].shape[-1], conversion, gap=gap
        ), gradient

    def directly(self, call: Call) -> jax.Array:
        code, block, tile, (channels, columns) = call.code, self.block, self.tile(call), self.sizes
        features, taps = columns * self.source.groups, self.source.window.taps
        staging, gradients = self.stage(call, _pixel_padding(channels * self.source.groups))
        if is_depthwise := channels == columns == 1:
            height = math.ceil(taps / math.ceil(taps / _MOST_TAPS))
            sums = _Sums(call, self, features, height, min(call.isa.lanes, features))
        else:
            sums = _Sums(call, self, columns, tile.rows, tile.width)
        width, tap_starts = sums.width, offsets([a.taps for a in block.axes], staging.tap_strides)
        row_starts = np.add.outer(tap_starts, np.arange(channels)).ravel()
        rows = code.table(np.pad(row_starts, (0, sums.height), "edge"))
        pixels = offsets(block.shape, staging.pixel_strides)
        # Pixels are unrolled in bursts that never cross the end of a row.
        burst = 1 if is_depthwise else math.gcd(4, block.shape[-1], block.axes[-1].outputs)
        panel = call.scratch(np.float32, block.pixels, width)

        for origin in sums.each_block():
            inputs, count = staging.stage(origin), code.constant(1)
            for start, axis, length in zip(origin, block.axes, block.shape, strict=True):
                count *= (axis.outputs - start).minimum(length)
            reduction = Reduction(
                code.table(pixels[::burst]), count // burst, burst, staging.pixel_strides[-1], width
            )
            for number, feature in sums.each_panel():
                own = gradients + block.first_pixel(origin) * features + feature
                for pixel in code.range(0, count):
                    (panel + pixel * width).store((own + pixel * features).load(width))
                    (own + (pixel + block.pixels) * features).prefetch(width)
                group = inputs + feature // columns * channels
                for row in code.range(0, len(row_starts), sums.height):
                    addresses = [group + (rows + row)[n] for n in range(sums.height)]
                    totals = sums.at(0, number, row)
                    if is_depthwise:
                        _sum_lanes(addresses, panel, reduction, totals)
                    else:
                        _add_product(tile, addresses, panel, reduction, totals)
        return sums.run()

    def by_winograd(self, call: Call, tiling: Tiling) -> jax.Array:
        code, block, tile = call.code, self.block, self.tile(call)
        (rows, columns, tiles), points = self.product, tiling.total("points")
        channels, features = (size * self.source.groups for size in self.sizes)
        staging, gradient = self.stage(call, 0)
        # Staging puts zeros where a tile overhangs the result.
        outputs = dataclasses.replace(
            block, axes=tuple(Axis(a.outputs, a.outputs) for a in block.axes)
        )
        as_floats = centred_floats(call.isa, code.constant(0, np.float32))
        gradient_staging = Staging(call, outputs, gradient, features, as_floats)
        inputs, gradients = (
            Planes(call, np.float32, points, tiles, n, _pixel_padding(n))
            for n in (channels, features)
        )
        sums, burst = _Sums(call, self, columns, tile.rows, tile.width), math.gcd(4, tiles)
        starts = code.table(np.arange(0, tiles, burst) * inputs.row_stride)
        reduction = Reduction(
            starts, tiles // burst, burst, inputs.row_stride, gradients.row_stride
        )

        for origin in sums.each_block():
            for name, each, planes in (
                ("inputs", staging, inputs),
                ("gradient", gradient_staging, gradients),
            ):
                tiling.spread(name, each, each.stage(origin), planes)
            for point in code.range(0, points):
                for number, feature in sums.each_panel():
                    group, panel = (
                        inputs.at(point, 0) + feature // columns * rows,
                        gradients.at(point, 0) + feature,
                    )
                    for row in code.range(0, rows, tile.rows):
                        addresses, totals = (
                            [group + row + n for n in range(tile.rows)],
                            sums.at(point, number, row),
                        )
                        _add_product(tile, addresses, panel, reduction, totals)
        matrix = tiling.kernel_matrix().astype(np.float32)
        return divide(jnp.dot(matrix.T, sums.run().reshape(points, -1)), tiling.total("scale"))


class _Sums:
    """Each task's partial gradient, in panels `width` wide within groups of `span` features."""

    def __init__(self, call: Call, plan: _Plan, span: int, height: int, width: int) -> None:
        self.call, self.block, self.height, self.width = call, plan.block, height, width
        self.rows, count = plan.product[0], plan.block.count
        self.workers = call.schedule(count, plan.cycles(call) / count).workers
        # More shares balance the load better, but each has its own result to clear and add.
        is_long = (
            self.workers > 1 and not plan.tiling and 64 * self.rows < count * plan.block.pixels
        )
        self.shares = min(count, self.workers * (4 if is_long else 1))
        self.firsts = first_columns(plan.operands[1].shape[-1] // span, span, width)
        points = plan.tiling.total("points") if plan.tiling else 1
        self.shape = (points, len(self.firsts), math.ceil(self.rows / height) * height, width)
        size = math.prod(self.shape)
        self.start = call.output((self.shares, *self.shape), np.float32) + call.task * size
        for offset in call.code.range(0, size, width):
            (self.start + offset).store(call.code.constant(0, np.float32, width))

    def at(self, point: Index, panel: Value, row: Value) -> Pointer:
        return self.start + ((panel + point * self.shape[1]) * self.shape[2] + row) * self.width

    def each_block(self) -> Iterator[list[Value]]:
        task, count = self.call.task, self.block.count
        for n in task.code.range(task * count // self.shares, (task + 1) * count // self.shares):
            yield self.block.origin(n, overlap=False)

    def each_panel(self) -> Iterator[tuple[Value, Value]]:
        firsts = self.call.code.table(self.firsts, np.int64)
        return ((n, firsts[n]) for n in self.call.code.range(0, len(self.firsts)))

    def run(self) -> jax.Array:
        """The total, as `(points, rows, features)`."""
        # XLA's reduction over a short leading axis is slow, and additions fuse with what follows.
        total = functools.reduce(operator.add, self.call.run(self.shares, self.workers)[0])
        columns = total[:, :, : self.rows].swapaxes(1, 2).reshape(len(total), self.rows, -1)
        kept = np.unique(self.firsts[:, None] + np.arange(self.width), return_index=True)[1]
        return columns if len(kept) == columns.shape[-1] else columns[..., kept]


def _pixel_padding(channels: int) -> int:
    """Padding after each pixel, since a power-of-two stride causes cache conflict misses."""
    return 0 if channels % 32 else 16


def _add_product(
    tile: Tile, rows: list[Pointer], gradients: Pointer, reduction: Reduction, sums: Pointer
) -> None:
    earlier = [sums + n * tile.width for n in range(tile.rows)]
    tile.multiply(rows, gradients, reduction, earlier, sums, tile.width)


def _sum_lanes(
    taps: list[Pointer], gradients: Pointer, reduction: Reduction, sums: Pointer
) -> None:
    """The depthwise form of a tile, in which each lane is a channel."""
    lanes = reduction.weight_stride
    totals = [Variable((sums + n * lanes).load(lanes)) for n in range(len(taps))]
    for pixel in sums.code.range(0, reduction.bursts):
        start, gradient = reduction.starts[pixel], (gradients + pixel * lanes).load(lanes)
        for tap, total in zip(taps, totals, strict=True):
            total.value = FLOAT_DOT.multiply(total.value, (tap + start).load(lanes), gradient)
    for n, total in enumerate(totals):
        (sums + n * lanes).store(total.value)
