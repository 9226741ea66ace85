"""Convolution by Winograd's algorithm, which is exact in integers.

The result is a multiple of the sum, modulo 2**32, from which a small enough sum can be recovered.
"""

import dataclasses
import itertools
import math
from collections.abc import Iterator
from typing import Any

import jax
import numpy as np

from qjax.kernels.cpu.blocks import Block
from qjax.kernels.cpu.call import Call, Schedule, crowding
from qjax.kernels.cpu.direct import Problem
from qjax.kernels.cpu.encoding import Encoding, largest_sum, weight_range
from qjax.kernels.cpu.epilogue import Epilogue, cycles_per_element
from qjax.kernels.cpu.ir import Value
from qjax.kernels.cpu.isa import FLOAT_DOT
from qjax.kernels.cpu.panels import Panels
from qjax.kernels.cpu.tiling import Planes, Tiling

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
        encodings = Encoding.choices(call.isa, problem.conv, problem.kernel.shape[-2])
        for tiling, encoding in itertools.product(Tiling.choices(problem.axes), encodings):
            if _is_exact(problem, tiling, encoding):
                options = problem.panels(call, encoding, 1024)
                options.sort(key=lambda each: each.cycles(840, each.steps(each.channels)))
                for panels, block in itertools.product(options[:3], tiling.blocks(256)):
                    for parts in {1, min(call.cores, len(panels.first_features))}:
                        yield cls(problem, tiling, panels, block, parts)

    def schedule(self, call: Call) -> Schedule:
        problem, panels, block, isa = self.problem, self.panels, self.block, call.isa
        tiles, points, features = (
            self.tiling.count(block),
            self.tiling.total("points"),
            problem.shape[-1],
        )
        steps, pixel_bytes = (
            panels.steps(panels.channels),
            problem.channels * np.dtype(panels.tile.dot.x).itemsize,
        )
        staged = math.prod(block.staged_shape) * pixel_bytes
        spreading = 2.5 * tiles * points * math.ceil(pixel_bytes / isa.vector_bytes)
        products = points * (
            panels.cycles(tiles, steps) + 2 * tiles * math.ceil(features / isa.lanes)
        )
        finishing = block.pixels * (cycles_per_element(problem.program, isa.lanes) * features + 6)
        footprint = staged + tiles * points * (pixel_bytes + 4 * min(features, _CHUNK_FEATURES))
        work = staged / 16 + spreading + (products + finishing) / self.parts
        work *= 1 + 0.05 * crowding(4 * footprint)
        return problem.schedule(
            call, block.count, self.parts, work, points * panels.bytes(steps), footprint
        )

    def generate(self, call: Call) -> list[jax.Array]:
        problem, tiling, panels, block = self.problem, self.tiling, self.panels, self.block
        code, encoding, tile, features = call.code, panels.encoding, panels.tile, problem.shape[-1]
        staging = problem.stage(call, block, encoding)
        packed = self._packed_kernel(call)
        weights, (points, panel_count, panel_size) = call.input(packed), packed.shape
        bias = call.input(encoding.bias(problem.bias, problem.zero_point, problem.kernel))
        reduction = panels.reduction(code, [0], panels.channels)

        tiles, outputs = tiling.count(block), tiling.total("outputs")
        chunks = panels.chunks(_CHUNK_FEATURES, self.parts)
        stride, rows = max(chunks.widths), math.ceil(tiles / tile.rows) * tile.rows
        inputs = Planes(call, tile.dot.x, points, rows, problem.channels)
        products = Planes(call, bias.element, points, rows, stride)
        sums = call.scratch(bias.element, outputs, stride)
        epilogue = Epilogue(
            call, problem.program, [None, *problem.others], problem.shape, chunks.widths
        )

        origin = block.origin(call.task % block.count)
        lanes = call.isa.vector_bytes // np.dtype(tile.dot.x).itemsize
        tiling.spread("inputs", block, staging.stage(origin), staging.pixel_strides, inputs, lanes)
        pixels, lanes = code.table(tiling.pixels(block)), min(*chunks.widths, call.isa.lanes)
        for chunk in chunks.each(call.task // block.count):
            for point in code.range(0, points):
                for panel, feature, group in chunk.each_panel():
                    for row in code.range(0, rows, tile.rows):
                        first = inputs.at(point, row) + group
                        tile.multiply(
                            [first + n * inputs.row_stride for n in range(tile.rows)],
                            weights + (point * panel_count + panel) * panel_size,
                            reduction,
                            None,
                            products.at(point, row) + (feature - chunk.first_feature),
                            stride,
                        )
            for row in code.range(0, tiles):
                for column in code.cover(chunk.width, lanes):
                    source = products.at(0, row) + column
                    values = [
                        (source + n * products.plane_stride).load(lanes) for n in range(points)
                    ]
                    offset = (bias + chunk.first_feature + column).load(lanes)
                    for n, value in enumerate(tiling.apply("result", values)):
                        (sums + column + n * stride).store(self._unscale(value) + offset)
                for output in code.range(0, outputs):
                    pixel = pixels[row * outputs + output].astype(np.int64)
                    with code.when(pixel >= 0):
                        start = (block.first_pixel(origin) + pixel) * features + chunk.first_feature
                        epilogue.span(start, chunk.width, sums + output * stride)
        return call.run(block.count * chunks.parts, self.schedule(call).workers)

    def _packed_kernel(self, call: Call) -> Any:
        """`(points, panels, size)`. Packing comes first, while there are few taps to move."""
        kernel, dtype = self.problem.kernel, np.dtype(self.panels.tile.dot.weights)
        words = self.panels.pack(kernel.reshape(-1, *kernel.shape[-2:]), dtype)
        if isinstance(words, np.ndarray):
            values = np.ascontiguousarray(words).view(dtype).reshape(*words.shape[:2], -1)
            return np.stack(self.tiling.apply("kernel", list(values.swapaxes(0, 1))))

        return _transform_taps(Call(call.isa), self.tiling, words, dtype)

    def _unscale(self, value: Value) -> Value:
        scale = self.tiling.total("scale")
        if value.dtype == np.float32:
            return value / scale
        twos = scale & -scale
        return value * pow(scale // twos, -1, 2**32) >> twos.bit_length() - 1


def _transform_taps(call: Call, tiling: Tiling, words: Any, dtype: np.dtype) -> jax.Array:
    """The kernel's transform at run time. XLA would pack each tap again for every point."""
    (panels, taps, *_), points = words.shape, tiling.total("points")
    size, lanes = words[0, 0].nbytes // dtype.itemsize, call.isa.vector_bytes // dtype.itemsize
    # The spare line keeps the points from all falling into one set of the cache.
    stride = size + 64 // dtype.itemsize
    source = call.input(words).to(dtype) + call.task * taps * size
    result = call.output((points, panels, stride), dtype) + call.task * stride
    for offset in call.code.range(0, size, lanes):
        values = [(source + offset + n * size).load(lanes) for n in range(taps)]
        for n, point in enumerate(tiling.apply("kernel", values)):
            (result + offset + n * panels * stride).store(point)
    return call.run(panels, call.schedule(panels, 2 * points * size / lanes).workers)[0]


def _is_exact(problem: Problem, tiling: Tiling, encoding: Encoding) -> bool:
    scale = tiling.total("scale")
    if encoding.dot is FLOAT_DOT:
        # Large tiles round a few times worse than a plain sum, which only derivatives accept.
        return scale <= 4 or problem.conv.precision is None
    return (
        encoding.dot.x == np.int16
        and encoding.reach * tiling.total("input_growth") < 2**15
        and max(map(abs, weight_range(problem.conv))) * tiling.total("kernel_growth") < 2**15
        and largest_sum(problem.conv, problem.kernel, encoding.reach) * (scale & -scale) < 2**31
    )
