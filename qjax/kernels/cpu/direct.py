"""Convolution as a product of staged pixels and packed weights, with no patches ever copied."""

import dataclasses
import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import numpy as np

from qjax.kernels.cpu.blocks import Axis, Block, offsets
from qjax.kernels.cpu.call import CACHE_BYTES, Call, Schedule, crowding
from qjax.kernels.cpu.encoding import Encoding, weight_range
from qjax.kernels.cpu.epilogue import Epilogue, cycles_per_element
from qjax.kernels.cpu.ir import Index, Value
from qjax.kernels.cpu.lookup import Lookup
from qjax.kernels.cpu.panels import Panels
from qjax.kernels.program import Program
from qjax.kernels.sources import Conv

_MOST_PIXELS = 2048
_SUMS_BYTES = 16_384  # Sums wait in the first-level cache for the epilogue.


@dataclasses.dataclass(frozen=True)
class Problem:
    """A convolution to generate. `kernel` is a NumPy array if it is known."""

    conv: Conv
    axes: tuple[Axis, ...]
    shape: tuple[int, ...]
    x: Any
    kernel: Any
    zero_point: Any
    bias: Any
    program: Program
    others: Sequence[Any]

    @property
    def channels(self) -> int:
        return self.kernel.shape[-2] * self.conv.groups

    @property
    def has_byte_weights(self) -> bool:
        low, high = weight_range(self.conv)
        return low >= -128 and high <= 127

    def schedule(
        self, call: Call, blocks: int, parts: int, work: float, weights: int, others: int
    ) -> Schedule:
        """Adds the weights' cost to tasks of `work` cycles that touch `others` other bytes."""
        # They come from afar on a thread's first task, or on all if they do not stay in its cache.
        stay = weights / parts + others <= CACHE_BYTES
        misses = min(1, call.cores / (blocks * parts)) if stay else 1
        cycles, workers = call.schedule(blocks * parts, work + misses * weights / parts / 24)
        # XLA packs weights that are not constants again on each call.
        return Schedule(cycles + (0 if self.conv.constant else 0.5 * weights), workers)

    def panels(self, call: Call, encoding: Encoding, rows: int) -> list[Panels]:
        choices = Panels.choices(call.isa, encoding, self.conv.groups, self.kernel, rows)
        return [each for each in choices if not (self.program.packs and each.tile.width % 8)]

    def stage(self, call: Call, block: Block, encoding: Encoding) -> Any:
        x, zero_point = call.input(self.x), call.input(self.zero_point).load()
        return encoding.staging(call, block, x, self.x.shape[-1], zero_point, self.conv.is_packed)


@dataclasses.dataclass(frozen=True)
class Direct:
    """A plan: each task stages a block of pixels and computes one of `parts` of their features."""

    problem: Problem
    panels: Panels
    block: Block
    parts: int

    @classmethod
    def choices(cls, call: Call, problem: Problem) -> Iterator["Direct"]:
        pixels = math.prod(problem.shape[:-1])
        options = [
            each
            for kind in (Encoding, Lookup)
            for encoding in kind.choices(call.isa, problem.conv, problem.kernel.shape[-2])
            for each in problem.panels(call, encoding, pixels)
        ]
        options.sort(key=lambda each: each.cycles(pixels, _steps(problem.axes, each)))
        blocks = [block for block in Block.choices(problem.axes) if block.pixels <= _MOST_PIXELS]
        for panels, block in itertools.product(options[:3], blocks):
            most = len(panels.first_features)
            for parts in {1, *(min(n * call.cores, most) for n in (1, 2, 4))}:
                yield cls(problem, panels, block, parts)

    @property
    def stacks(self) -> int:
        """A task takes a stack of blocks, one for each of the tile's layers."""
        return math.ceil(self.block.count / self.panels.tile.layers)

    def schedule(self, call: Call) -> Schedule:
        problem, panels, block, tile = self.problem, self.panels, self.block, self.panels.tile
        steps, pixels = _steps(problem.axes, panels), block.pixels * tile.layers
        step_bytes = tile.input_stride * np.dtype(tile.dot.x).itemsize
        staged = math.prod(block.staged_shape) * problem.channels * step_bytes // tile.dot.depth
        finishing = cycles_per_element(problem.program, call.isa.lanes) * problem.shape[-1]
        work = (panels.cycles(pixels, steps) + pixels * finishing) / self.parts
        work *= 1 + 0.05 * crowding(4 * staged)
        work += panels.bytes(steps) / self.parts / 128  # Each task reads them into the first cache.
        return problem.schedule(
            call, self.stacks, self.parts, work + staged / 16, panels.bytes(steps), CACHE_BYTES // 2
        )

    def generate(self, call: Call) -> list[jax.Array]:
        problem, panels, block, code = self.problem, self.panels, self.block, call.code
        encoding, tile, features = panels.encoding, panels.tile, problem.shape[-1]
        staging = problem.stage(call, block, encoding)

        taps = _folded_taps(problem.axes, panels)
        window = [axis.taps for axis in problem.axes]
        runs = offsets([*window[:-1], window[-1] // taps], staging.tap_strides)
        reduction = panels.reduction(code, runs, taps * panels.channels)
        # With few pixels the weights' bytes set the pace, so they stay narrow until loaded.
        narrow = (
            tile.dot.weights == np.int16
            and block.pixels <= 2 * tile.rows
            and problem.has_byte_weights
        )
        stored = np.dtype(np.int8 if narrow else tile.dot.weights)
        packed = panels.pack(problem.kernel.reshape(len(runs), -1, features), stored)
        weights, panel_bytes = call.input(packed).to(stored), packed.nbytes // len(packed)
        bias = call.input(encoding.bias(problem.bias, problem.zero_point, problem.kernel))

        fitting = CACHE_BYTES // 4 * tile.width // panel_bytes
        chunks = panels.chunks(max(1, min(fitting, 192)), self.parts)
        stride, is_whole = max(chunks.widths), len(chunks.widths) == 1
        unit = math.lcm(tile.rows, 4)
        batch = min(max(1, _SUMS_BYTES // (4 * stride * unit * tile.layers)) * unit, block.pixels)
        layer_rows = batch + tile.rows
        sums = call.scratch(bias.element, tile.layers, layer_rows, stride)
        spans = [batch * features, block.pixels % batch * features] if is_whole else chunks.widths
        epilogue = Epilogue(call, problem.program, [None, *problem.others], problem.shape, spans)
        # A tile that overhangs the block repeats its last pixel.
        pixels = code.table(
            np.pad(offsets(block.shape, staging.pixel_strides), (0, tile.rows), "edge")
        )

        def origin(layer: Index) -> list[Value]:
            return block.origin((call.task % self.stacks * tile.layers + layer) % block.count)

        inputs = staging.stage(*map(origin, range(tile.layers)))
        for chunk in chunks.each(call.task // self.stacks):
            for first in code.range(0, block.pixels, batch):
                count = (block.pixels - first).minimum(batch)
                for panel, feature, group in chunk.each_panel():
                    for row in code.range(0, count, tile.rows):
                        for layer, n in np.ndindex(tile.layers, tile.rows):
                            pixel = block.first_pixel(origin(layer)) + first + row + n
                            epilogue.prefetch(pixel * features + feature, tile.width)
                        tile.multiply(
                            [inputs + group + (pixels + first + row)[n] for n in range(tile.rows)],
                            weights + panel * (panel_bytes // stored.itemsize),
                            reduction,
                            bias + feature,
                            sums + (row * stride + feature - chunk.first_feature),
                            stride,
                            layer_rows,
                        )
                for layer in code.range(0, tile.layers):
                    start = (block.first_pixel(origin(layer)) + first) * features
                    own = sums + layer * layer_rows * stride
                    if is_whole:
                        epilogue.span(start, count * features, own)
                        continue
                    for row in code.range(0, count):
                        place = start + row * features + chunk.first_feature
                        epilogue.span(place, chunk.width, own + row * stride)
        return call.run(self.stacks * chunks.parts, self.schedule(call).workers)


def _folded_taps(axes: Sequence[Axis], panels: Panels) -> int:
    """Taps whose inputs lie side by side are one run, so few channels waste no steps."""
    return axes[-1].taps if panels.groups == axes[-1].dilation == 1 else 1


def _steps(axes: Sequence[Axis], panels: Panels) -> int:
    folded = _folded_taps(axes, panels)
    return math.prod(axis.taps for axis in axes) // folded * panels.steps(folded * panels.channels)
