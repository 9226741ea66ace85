"""Direct convolution as an implicit GEMM of staged pixels and packed weights, with no im2col."""

import dataclasses
import functools
import math
from collections.abc import Callable, Iterator, Sequence

import jax
import numpy as np

from qjax.kernels.cpu.binary_lookup import Lookup
from qjax.kernels.cpu.blocks import Axis, Block, offsets
from qjax.kernels.cpu.call import CACHE_BYTES, Call, Schedule, cache_pressure
from qjax.kernels.cpu.encoding import Encoding
from qjax.kernels.cpu.epilogue import cycles_per_element
from qjax.kernels.cpu.ir import Index, Pointer, Value
from qjax.kernels.cpu.nibbles import Nibbles
from qjax.kernels.cpu.panels import Panels
from qjax.kernels.cpu.popcount import Popcount
from qjax.kernels.cpu.problem import Problem, refine
from qjax.kernels.cpu.smmla import Pairs
from qjax.kernels.cpu.split_lanes import SplitLanes

_MOST_PIXELS = 2048
_SUMS_BYTES = 16_384  # Sums stay in the L1 cache until the epilogue reads them.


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
            for kind in (Encoding, SplitLanes, Pairs, Nibbles, Lookup, Popcount)
            for encoding in kind.choices(call.isa, problem.conv, problem.kernel.shape[-2])
            for each in problem.panels(call, encoding, pixels)
        ]
        if not options:
            return
        blocks = [block for block in Block.choices(problem.axes) if block.pixels <= _MOST_PIXELS]
        usual = min(options, key=lambda each: each.cycles(pixels, _steps(problem.axes, each)))
        yield from refine(call, functools.partial(cls, problem), usual, options, blocks)

    @property
    def stacks(self) -> int:
        """The number of stacks. A task takes one: a block for each of the tile's layers."""
        return math.ceil(self.block.count / self.panels.tile.layers)

    def schedule(self, call: Call) -> Schedule:
        problem, panels, block, tile = self.problem, self.panels, self.block, self.panels.tile
        steps, pixels = _steps(problem.axes, panels), block.pixels * tile.layers
        step_bytes = tile.input_stride * np.dtype(tile.dot.x).itemsize
        staged = math.prod(block.staged_shape) * problem.channels * step_bytes // tile.dot.depth
        finishing = cycles_per_element(problem.program, call.isa.lanes) * problem.shape[-1]
        work = (panels.cycles(pixels, steps) + pixels * finishing) * panels.share(self.parts)
        work *= 1 + 0.05 * cache_pressure(4 * staged)
        work += panels.bytes(steps) / self.parts / 128  # Each task loads its weights into L1.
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
        # With few pixels the kernel is memory-bound, so weights stay int8 and widen on load.
        narrow = (
            tile.dot.weights == np.int16
            and block.pixels <= 2 * tile.rows
            and problem.has_byte_weights
        )
        stored = np.dtype(np.int8 if narrow else tile.dot.weights)
        packed = panels.pack(problem.kernel.reshape(len(runs), -1, features), stored)
        weights, panel_bytes = call.input(packed).to(stored), packed.nbytes // len(packed)
        biases, kinds = encoding.padded_bias(
            problem.bias, problem.zero_point, problem.kernel, problem.axes
        )
        bias = call.input(biases)
        if kinds is not None:
            kind_of = call.input(np.resize(kinds, len(kinds) + block.pixels + tile.rows))

        fitting = CACHE_BYTES // 4 * tile.width // panel_bytes
        chunks = panels.chunks(max(1, min(fitting, 192)), self.parts)
        stride = max(chunks.widths)
        unit = math.lcm(tile.rows, 4)
        batch = min(max(1, _SUMS_BYTES // (4 * stride * unit * tile.layers)) * unit, block.pixels)
        layer_rows = batch + tile.rows
        sums = call.scratch(bias.element, tile.layers, layer_rows, stride)
        counts = [batch] * (block.pixels // batch) + [block.pixels % batch or batch]
        epilogue = problem.epilogue(call, counts, chunks.widths)
        # A tile that overhangs the block repeats its last pixel.
        pixels = code.table(
            np.pad(offsets(block.shape, staging.pixel_strides), (0, tile.rows), "edge")
        )

        def origin(layer: Index) -> list[Value]:
            return block.origin((call.task % self.stacks * tile.layers + layer) % block.count)

        def initial(first: Value, feature: Value) -> Pointer | Callable[[Value], Pointer]:
            """The accumulators' initial value: a bias, which may depend on a pixel's padding."""
            own = bias + feature
            if kinds is None:
                return own
            rows, size = kind_of + (firsts[0] % len(kinds) + first), code.argument(features)
            return lambda row: own + rows[row].astype(np.int64) * size

        origins = list(map(origin, range(tile.layers)))
        inputs, firsts = staging.stage(*origins), list(map(block.first_pixel, origins))
        for chunk in chunks.each(call.task // self.stacks):
            for first in code.times(block.pixels, batch):
                count = (block.pixels - first).minimum(batch)
                for panel, feature, group in chunk.each_panel():
                    tile.sweep(
                        inputs + group,
                        pixels + first,
                        count,
                        weights + panel * (panel_bytes // stored.itemsize),
                        reduction,
                        initial(first, feature),
                        sums + (feature - chunk.first_feature),
                        stride,
                        layer_rows * stride,
                        epilogue.prefetcher([each + first for each in firsts], feature, tile.width),
                    )
                for layer, pixel in enumerate(firsts):
                    own = sums + layer * layer_rows * stride
                    epilogue.rectangle(
                        own, stride, pixel + first, count, chunk.first_feature, chunk.width
                    )
        return call.run(self.stacks * chunks.parts, self.schedule(call).workers)


def _folded_taps(axes: Sequence[Axis], panels: Panels) -> int:
    """How many taps have contiguous inputs. As one run, they fill steps despite few channels."""
    return axes[-1].taps if panels.groups == axes[-1].dilation == 1 else 1


def _steps(axes: Sequence[Axis], panels: Panels) -> int:
    folded = _folded_taps(axes, panels)
    return math.prod(axis.taps for axis in axes) // folded * panels.steps(folded * panels.channels)
