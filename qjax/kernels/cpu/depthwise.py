"""Depthwise convolution: four or two taps a step on bytes where the CPU can, or else in floats."""

import math

import jax
import numpy as np

from qjax.arrays import namespace
from qjax.formats import reach_of
from qjax.kernels.cpu import channelwise
from qjax.kernels.cpu.blocks import Block, Staging, interleave, offsets, unpacked_order
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.depthwise_dots import DepthwiseDots
from qjax.kernels.cpu.encoding import Encoding, largest_sum, weight_range
from qjax.kernels.cpu.ir import Pointer, Value, Variable, join
from qjax.kernels.cpu.isa import Dot
from qjax.kernels.cpu.problem import Problem
from qjax.kernels.cpu.tiles import first_columns

# Sixteen products of a byte and a digit from -8 to 8 fit in 16 bits.
_BASE, _MOST_PAIRS = 16, 8


def generate(call: Call, problem: Problem) -> list[jax.Array]:
    if plan := min(
        DepthwiseDots.choices(call, problem), key=lambda p: p.schedule(call), default=None
    ):
        return plan.generate(call)
    byte_pairs = [dot for dot in call.isa.dots if dot.total == np.int16]
    fits = byte_pairs and problem.x.dtype.itemsize == 1 and problem.conv.x_format
    reducer: channelwise.Reducer
    if fits and problem.has_byte_weights and problem.channels >= call.isa.vector_bytes:
        reducer = _DigitPairs(call, problem, *byte_pairs)
    else:
        reducer = _tap_by_tap(call, problem)
    return channelwise.generate(
        call, reducer, problem.axes, problem.program, problem.others, problem.shape
    )


def _tap_by_tap(call: Call, problem: Problem) -> channelwise.TapByTap:
    conv, kernel, bias = problem.conv, problem.kernel, problem.bias
    x, fill = call.input(problem.x), call.input(problem.zero_point).load()
    # Float32 has a fused multiply-add, which int32 lacks, and is exact on integers up to 2**24.
    reach = conv.x_format and reach_of(conv.x_format)
    is_large = reach and largest_sum(conv, kernel, reach) >= 2**24
    dtype, weights = np.dtype("i4" if is_large else "f4"), kernel.reshape(-1, kernel.shape[-1])
    biases = call.input(bias - problem.zero_point * weights.sum(0, dtype=bias.dtype))
    return channelwise.TapByTap(
        call,
        x,
        fill,
        dtype,
        0,
        lambda total, x, w: total + x * w if is_large else x.intrinsic("fma", w, total),
        lambda total, channel: total.astype(bias.dtype) + (biases + channel).load(total.lanes),
        call.input(weights.astype(dtype)),
    )


class _DigitPairs:
    """Multiplies two taps' interleaved bytes by each 4-bit digit of their weights.

    Whole weights would saturate `vpmaddubsw`. A digit's sums fit 16 bits for a round of 8 pairs.
    """

    def __init__(self, call: Call, problem: Problem, dot: Dot) -> None:
        assert problem.conv.x_format is not None
        self.call, self.dot, self.lanes = call, dot, call.isa.vector_bytes
        self.encoding = Encoding(dot, offset=problem.conv.x_format.min)
        self.x, self.zero_point = call.input(problem.x), call.input(problem.zero_point).load()
        self.bias = call.input(self.encoding.bias(problem.bias, problem.zero_point, problem.kernel))

        xp, kernel = namespace(problem.kernel), problem.kernel.reshape(-1, problem.channels)
        self.rounds = math.ceil(len(kernel) / 2 / _MOST_PAIRS)
        self.pairs = math.ceil(len(kernel) / 2 / self.rounds)
        kernel = xp.pad(kernel, [(0, 2 * self.rounds * self.pairs - len(kernel)), (0, 0)])
        high = kernel.astype(np.int16) + _BASE // 2 >> 4
        is_small = max(map(abs, weight_range(problem.conv))) <= _BASE // 2
        digits = xp.stack([kernel] if is_small else [kernel - _BASE * high, high]).astype(np.int8)
        self.digits = len(digits)
        columns = first_columns(1, problem.channels, self.lanes)[:, None] + unpacked_order(
            self.lanes
        )
        taps = xp.take(digits, columns, -1).reshape(len(digits), -1, 2, *columns.shape)
        self.weights = call.input(taps.transpose(3, 1, 0, 4, 2))

    def cycles(self, taps: int, channels: int, length: int) -> float:
        return math.ceil(channels / self.lanes) * self.rounds * (1.5 * self.digits * self.pairs + 5)

    def tile(self, channels: int, length: int) -> tuple[int, int]:
        return min(length, 2), self.lanes

    def staging(self, block: Block, channels: int) -> Staging:
        return self.encoding.staging(self.call, block, self.x, channels, self.zero_point, False)

    def reduce(
        self, staging: Staging, inputs: Pointer, channel: Value, pixels: int, lanes: int
    ) -> list[Value]:
        code, register = inputs.code, self.call.isa.register
        taps = offsets([axis.taps for axis in staging.block.axes], staging.tap_strides)
        taps = np.pad(taps, (0, 2 * self.rounds * self.pairs - len(taps)), "edge")
        step_size, zero = 2 * self.digits * lanes, code.constant(0, np.int16, lanes // 2)
        totals = [Variable((self.bias + channel).load(lanes)) for _ in range(pixels)]
        for round in code.range(0, self.rounds):
            first = (channel + (lanes - 1)) // lanes * self.rounds + round
            starts = code.table(taps) + round * 2 * self.pairs if self.rounds > 1 else taps.tolist()
            sums = [[zero] * (2 * self.digits) for _ in range(pixels)]
            for pair in range(self.pairs):
                weights = (self.weights + (first * self.pairs + pair) * step_size).load(step_size)
                for pixel, own in enumerate(sums):
                    window = inputs + pixel * staging.pixel_strides[-1]
                    x = interleave(*((window + starts[2 * pair + n]).load(lanes) for n in (0, 1)))
                    for n, vector in enumerate(weights.split(lanes)):
                        product = self.dot.multiply(zero, x[n % 2], vector)
                        own[n] = (own[n] + product).pinned(register)
            for total, own in zip(totals, sums, strict=True):
                total.value += self._widen(own[:2], own[-2:])
        return [total.value for total in totals]

    def _widen(self, low: list[Value], high: list[Value]) -> Value:
        """Joins the digits' sums, and undoes the order that interleaving has left them in."""
        words = [each for pair in zip(low, high, strict=True) for each in interleave(*pair)]
        sums = join([self.call.isa.add_pairs(x, 1, _BASE * (self.digits - 1)) for x in words])
        order = unpacked_order(self.lanes).reshape(2, -1)[:, unpacked_order(self.lanes // 2, 8)]
        return sums.shuffle(np.argsort(order.ravel()).tolist())
