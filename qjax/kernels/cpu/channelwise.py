"""The loop nest of pools and depthwise convolution, in which channels never mix."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import jax
import numpy as np

from qjax.kernels.cpu import operations
from qjax.kernels.cpu.blocks import Axis, Block, Conversion, Staging, dot, nested, offsets
from qjax.kernels.cpu.call import Call, Schedule, cache_pressure
from qjax.kernels.cpu.epilogue import SumsEpilogue, cycles_per_element
from qjax.kernels.cpu.ir import Index, Pointer, Value, Variable
from qjax.kernels.program import Program
from qjax.kernels.sources import Pool

_TOTALS = 8  # Accumulator registers: enough to hide a step's latency.
_MOST_UNROLLED_TAPS = 7


class Reducer(Protocol):
    """Reduces the windows of a tile: some pixels along the last axis, by some channels."""

    def cycles(self, taps: int, channels: int, length: int) -> float:
        """The estimated cycles for one pixel of a row of `length` pixels."""

    def tile(self, channels: int, length: int) -> tuple[int, int]:
        """The tile's pixels and channels."""

    def staging(self, block: Block, channels: int) -> Staging: ...

    def reduce(
        self, staging: Staging, inputs: Pointer, channel: Value, pixels: int, lanes: int
    ) -> list[Value]:
        """Each pixel's results for the channels from `channel`, whose first tap is `inputs`."""


@dataclasses.dataclass(frozen=True)
class TapByTap:
    """`total = step(total, x, weight)` from `initial`, in `dtype`, with a channel in each lane."""

    call: Call
    x: Pointer
    fill: Value
    dtype: np.dtype
    initial: float
    step: Callable[[Value, Value, Any], Value]
    result: Callable[[Value, Value], Value]
    weights: Pointer | None = None

    @property
    def _lanes(self) -> int:
        return self.call.isa.vector_bytes // self.dtype.itemsize

    def cycles(self, taps: int, channels: int, length: int) -> float:
        vectors = math.ceil(channels / self._lanes)
        return 0.7 * taps * max(vectors, _TOTALS / length)

    def tile(self, channels: int, length: int) -> tuple[int, int]:
        pixels = math.ceil(length / math.ceil(length / _TOTALS))
        lanes = 1 << min(channels, self._lanes * (_TOTALS // pixels)).bit_length() - 1
        return pixels, channels if lanes < channels < self._lanes else lanes

    def staging(self, block: Block, channels: int) -> Staging:
        lanes = self.call.isa.vector_bytes // self.x.element.itemsize
        copy = Conversion(lambda x: x, self.fill.astype(self.x.element).resize(lanes), lanes)
        return Staging(self.call, block, self.x, channels, copy, in_place=True)

    def reduce(
        self, staging: Staging, inputs: Pointer, channel: Value, pixels: int, lanes: int
    ) -> list[Value]:
        code, (*outer, last) = inputs.code, (axis.taps for axis in staging.block.axes)
        unrolled = last if last <= _MOST_UNROLLED_TAPS else 1
        runs = offsets([*outer, last // unrolled], staging.tap_strides)
        # Neighbouring pixels share inputs, which are loaded and converted once.
        readers: dict[int, list[tuple[int, int]]] = {}
        for pixel, tap in np.ndindex(pixels, unrolled):
            offset = pixel * staging.pixel_strides[-1] + tap * staging.tap_strides[-1]
            readers.setdefault(offset, []).append((pixel, tap))

        totals = [Variable(code.constant(self.initial, self.dtype, lanes)) for _ in range(pixels)]
        for run in code.range(0, len(runs)) if len(runs) > 3 else range(len(runs)):
            start: Index = code.table(runs)[run] if isinstance(run, Value) else int(runs[run])
            weights = [
                self.weights
                and (self.weights + channel + (run * unrolled + tap) * staging.channels).load(lanes)
                for tap in range(unrolled)
            ]
            values = [total.value for total in totals]
            for offset, uses in sorted(readers.items()):
                value = (inputs + start + offset).load(lanes).astype(self.dtype)
                for pixel, tap in uses:
                    values[pixel] = self.step(values[pixel], value, weights[tap])
            for total, value in zip(totals, values, strict=True):
                total.value = value
        return [self.result(total.value, channel) for total in totals]


def pool(
    call: Call,
    source: Pool,
    axes: tuple[Axis, ...],
    x: Any,
    fill: Any,
    program: Program,
    others: Sequence[Any],
) -> list[jax.Array]:
    dtype, start = fill.dtype, 0.0
    if source.reducer == "max":
        start = np.iinfo(dtype).min if dtype.kind in "iu" else -np.inf
    elif x.dtype.itemsize == 1 and dtype == np.int32 and source.window.taps <= 128:
        dtype = np.dtype(np.int16)  # 128 bytes sum within int16, which doubles the lanes.
    step = operations.EMITTERS["max" if source.reducer == "max" else "add"]
    reducer = TapByTap(
        call,
        call.input(x),
        call.input(fill).load(),
        dtype,
        start,
        lambda total, x, _: step(total, x),
        lambda total, channel: total.astype(fill.dtype),
    )
    return generate(call, reducer, axes, program, others, source.result(x, fill).shape)


def generate(
    call: Call,
    reducer: Reducer,
    axes: tuple[Axis, ...],
    program: Program,
    others: Sequence[Any],
    shape: tuple[int, ...],
) -> list[jax.Array]:
    """Emits the loop nest. The call's first input must be the array that the windows slide over."""
    code, channels, taps = call.code, shape[-1], math.prod(axis.taps for axis in axes)
    finishing = channels * cycles_per_element(program, call.isa.lanes)

    def schedule(block: Block) -> Schedule:
        staged = math.prod(block.staged_shape) * channels * call.inputs[0].dtype.itemsize
        work = block.pixels * (reducer.cycles(taps, channels, block.shape[-1]) + finishing)
        work *= 1 + 0.05 * cache_pressure(16 * staged)
        return call.schedule(block.count, work + staged / 24)

    block = min(Block.choices(axes), key=schedule)
    *rows, length = block.shape
    (pixels, lanes), staging = reducer.tile(channels, length), reducer.staging(block, channels)
    batch = length if length * channels <= 4096 else pixels
    sums = call.scratch(program.instructions[0].dtype, batch, channels)
    epilogue = SumsEpilogue(call, program, others, shape, [batch], [channels])

    origin = block.origin(call.task)
    staged = staging.stage(origin)
    row_pixels = [math.prod(block.shape[n + 1 :]) for n in range(len(rows))]
    for index in nested(code, rows):
        for first in code.cover(length, batch):
            for pixel in code.cover(batch, pixels):
                inputs = staged + dot([*index, first + pixel], staging.pixel_strides)
                for channel in code.cover(channels, lanes):
                    totals = reducer.reduce(staging, inputs + channel, channel, pixels, lanes)
                    for n, total in enumerate(totals):
                        (sums + pixel * channels + channel + n * channels).store(total)
            start = block.first_pixel(origin) + dot(index, row_pixels) + first
            epilogue.rectangle(sums, channels, start, batch, 0, channels)
    return call.run(block.count, schedule(block).workers)
