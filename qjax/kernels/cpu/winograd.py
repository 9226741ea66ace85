"""Convolution by Winograd's algorithm, which is exact in integers.

The result is a multiple of the sum, modulo 2**32, from which a small enough sum can be recovered.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from qjax.arrays import namespace
from qjax.formats import reach_of
from qjax.kernels.cpu.blocks import Block
from qjax.kernels.cpu.call import Call, Schedule, cache_pressure
from qjax.kernels.cpu.encoding import Encoding, largest_sum, weight_range
from qjax.kernels.cpu.epilogue import cycles_per_element
from qjax.kernels.cpu.ir import Value
from qjax.kernels.cpu.panels import Panels
from qjax.kernels.cpu.problem import Problem, refine
from qjax.kernels.cpu.winograd_transforms import Planes, Tiling

_CHUNK_FEATURES = 64


@dataclasses.dataclass(frozen=True)
class Winograd:
    """A plan: each task transforms a block's tiles, multiplies, and transforms the sums back."""

    problem: Problem
    tiling: Tiling
    panels: Panels
    block: Block
    parts: int

    @classmethod
    def choices(cls, call: Call, problem: Problem) -> Iterator["Winograd"]:
        encodings = list(Encoding.choices(call.isa, problem.conv, problem.kernel.shape[-2]))
        largest = functools.cache(lambda reach: largest_sum(problem.conv, problem.kernel, reach))
        for tiling, plain in itertools.product(Tiling.choices(problem.axes), encodings):
            if not (encoding := _exact(problem, tiling, plain, largest)):
                continue
            options, pieces = (
                problem.panels(call, encoding, 1024),
                math.prod(tiling.pieces + tiling.plain_taps),
            )
            usual = min(
                options, key=lambda each: each.cycles(840, pieces * each.steps(each.channels))
            )
            plan = functools.partial(cls, problem, tiling)
            yield from refine(call, plan, usual, options, tiling.blocks(256), any_height=True)

    @property
    def runs(self) -> tuple[int, int]:
        """How many runs of consecutive inputs a product sums over, and their length."""
        pieces, channels = math.prod(self.tiling.pieces), self.panels.channels
        taps = math.prod(self.tiling.plain_taps)
        return (taps, pieces * channels) if self.panels.groups == 1 else (taps * pieces, channels)

    def schedule(self, call: Call) -> Schedule:
        problem, panels, block, isa = self.problem, self.panels, self.block, call.isa
        tiles, points = self.tiling.count(block), self.tiling.total("points")
        features, pieces = problem.shape[-1], math.prod(self.tiling.pieces)
        steps = self.runs[0] * panels.steps(self.runs[1])
        pixel_bytes = problem.channels * np.dtype(panels.tile.dot.x).itemsize
        staged = math.prod(block.staged_shape) * pixel_bytes
        spread = math.prod(self.tiling.plane_shape(block)) * points * pieces
        spreading = 3 * spread * math.ceil(pixel_bytes / isa.vector_bytes)
        products = points * (
            panels.cycles(tiles, steps) + 2 * tiles * math.ceil(features / isa.lanes)
        )
        finishing = block.pixels * (cycles_per_element(problem.program, isa.lanes) * features)
        footprint = (
            staged + spread * pixel_bytes + 4 * tiles * points * min(features, _CHUNK_FEATURES)
        )
        work = staged / 16 + spreading + (products + finishing) * panels.share(self.parts)
        work += points * panels.bytes(steps) / self.parts / 200  # Loading weights into L1.
        work *= 1 + 0.05 * cache_pressure(8 * footprint)
        return problem.schedule(
            call, block.count, self.parts, work, points * panels.bytes(steps), footprint
        )

    def generate(self, call: Call) -> list[jax.Array]:
        problem, tiling, panels, block = self.problem, self.tiling, self.panels, self.block
        code, encoding, tile, features = call.code, panels.encoding, panels.tile, problem.shape[-1]
        staging = problem.stage(call, block, encoding)
        packed, (runs, length) = self._packed_kernel(call), self.runs
        weights, (points, panel_count, panel_size) = call.input(packed), packed.shape
        bias = call.input(encoding.bias(problem.bias, problem.zero_point, problem.kernel))
        # `vpdpbusd` takes unsigned inputs, so they gain 128 and sums start at -128 * Σ weights.
        offset = 128 * (tile.dot.x == np.uint8)
        initial = call.input(-offset * self._point_sums()) if offset else None

        tiles, chunks = tiling.count(block), panels.chunks(_CHUNK_FEATURES, self.parts)
        stride, rows = max(chunks.widths), math.ceil(tiles / tile.rows) * tile.rows
        channels = math.prod(tiling.pieces) * problem.channels
        inputs = Planes(call, tile.dot.x, points, math.prod(tiling.plane_shape(block)), channels)
        firsts, taps = (each * channels for each in tiling.plane_rows(block))
        starts = code.table(np.pad(firsts, (0, tile.rows), "edge"))
        pieces = np.arange(runs // len(taps)) * problem.channels
        reduction = panels.reduction(code, np.add.outer(taps, pieces).ravel(), length)
        products = Planes(call, bias.element, points, rows, stride)
        # Outputs that overhang the block go to one more row.
        sums = call.scratch(bias.element, block.pixels + 1, stride)
        places = code.table(tiling.pixels(block) % (block.pixels + 1) * stride)
        epilogue = problem.epilogue(call, [block.pixels], chunks.widths)

        origin, outputs = block.origin(call.task % block.count), tiling.total("outputs")
        tiling.spread("inputs", staging, staging.stage(origin), inputs, offset)
        lanes = min(*chunks.widths, call.isa.lanes)
        for chunk in chunks.each(call.task // block.count):
            for point in code.times(points):
                for panel, feature, group in chunk.each_panel():
                    own = weights + (point * panel_count + panel) * panel_size
                    target = products.at(point, 0) + (feature - chunk.first_feature)
                    start = initial and initial + point * features + feature
                    x = inputs.at(point, 0) + group
                    tile.sweep(x, starts, tiles, own, reduction, start, target, stride)
            for row in code.times(tiles):
                for column in code.cover(chunk.width, lanes):
                    source = products.at(0, row) + column
                    own = (bias + chunk.first_feature + column).load(lanes)
                    values = [
                        (source + n * products.plane_stride).load(lanes) for n in range(points)
                    ]
                    for n, value in enumerate(tiling.apply("result", values)):
                        total = self._unscale(value) + own
                        (sums + column + places[row * outputs + n]).store(total)
            first = block.first_pixel(origin)
            epilogue.rectangle(sums, stride, first, block.pixels, chunk.first_feature, chunk.width)
        return call.run(block.count * chunks.parts, self.schedule(call).workers)

    def _packed_kernel(self, call: Call) -> Any:
        """`(points, panels, size)`. It packs before transforming, while the kernel is smaller."""
        kernel = self.tiling.split(self.problem.kernel, self.problem.axes)
        taps, dtype = len(kernel), np.dtype(self.panels.tile.dot.weights)
        words = self.panels.pack(kernel.reshape(taps * self.runs[0], -1, kernel.shape[-1]), dtype)
        words = words.reshape(len(words), taps, -1)
        if isinstance(words, np.ndarray):
            values = np.ascontiguousarray(words).view(dtype)
            return np.stack(self.tiling.apply("kernel", list(values.swapaxes(0, 1))))
        return _transform_taps(Call(call.isa), self.tiling, words, dtype)

    def _point_sums(self) -> Any:
        """The sum of each feature's transformed weights, as `(points, features)`."""
        kernel = self.tiling.split(self.problem.kernel, self.problem.axes)
        sums = kernel.sum((1, 2, 3), np.int32)
        return namespace(sums).matmul(self.tiling.kernel_matrix().astype(np.int32), sums)

    def _unscale(self, value: Value) -> Value:
        """Divides exactly by the scale: a modular inverse for its odd part, then a shift."""
        scale = self.tiling.total("scale")
        if value.dtype == np.float32:
            return value / scale
        twos = scale & -scale
        return value * pow(scale // twos, -1, 2**32) >> twos.bit_length() - 1


def _transform_taps(call: Call, tiling: Tiling, words: Any, dtype: np.dtype) -> jax.Array:
    """The kernel's transform at run time. XLA would pack each tap again for every point."""
    (panels, taps, *_), points = words.shape, tiling.total("points")
    size, lanes = words[0, 0].nbytes // dtype.itemsize, call.isa.vector_bytes // dtype.itemsize
    # A spare cache line avoids conflict misses between the points.
    stride = size + 64 // dtype.itemsize
    source = call.input(words).to(dtype) + call.task * taps * size
    result = call.output((points, panels, stride), dtype) + call.task * stride
    for offset in call.code.range(0, size, lanes):
        values = [(source + offset + n * size).load(lanes) for n in range(taps)]
        for n, point in enumerate(tiling.apply("kernel", values)):
            (result + offset + n * panels * stride).store(point)
    return call.run(panels, call.schedule(panels, 2 * points * size / lanes).workers)[0]


def _exact(
    problem: Problem, tiling: Tiling, encoding: Encoding, largest_sum: Callable[[int], int]
) -> Encoding | None:
    """The encoding for transformed operands, if they fit its step and the sums can be recovered."""
    scale, dot, x = tiling.total("scale"), encoding.dot, problem.conv.x_format
    if x is None:
        # Large tiles round a few times worse than a plain sum, which only derivatives accept.
        is_close = scale <= 4 or problem.conv.precision is None
        # A piece's zero weights would turn infinities outside the window into NaN.
        return encoding if is_close and tiling.axes == problem.axes else None
    middle = (x.min + x.max + 1) // 2
    reach, weight = reach_of(x, middle), max(map(abs, weight_range(problem.conv)))
    limit = 2 ** (8 * np.dtype(dot.x).itemsize - 1)
    fits = (
        dot.total == np.int32
        and reach * tiling.total("input_growth") < limit
        and weight * tiling.total("kernel_growth") < limit
        and largest_sum(reach) * (scale & -scale) < 2**31
    )
    return Encoding(dot, middle, reach) if fits else None
