"""Runs a `Program` over a contiguous span of the result."""

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from qjax.arrays import namespace
from qjax.kernels.cpu import idioms, operations, tables
from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.ir import Index, Pointer, Value
from qjax.kernels.program import Instruction, Program


def span_axis(shape: Sequence[int], operand: Sequence[int]) -> int:
    """The first axis from which on an operand just repeats: it is broadcast, then it is not."""
    own = (1,) * (len(shape) - len(operand)) + tuple(operand)
    axis = len(shape)
    while axis and own[axis - 1] == shape[axis - 1]:
        axis -= 1
    while axis and own[axis - 1] == 1:
        axis -= 1
    return axis


@functools.lru_cache
def cycles_per_element(program: Program, lanes: int) -> float:
    weights = {"literal": 0, "qjax_multiply_q31": 8, "qjax_take": 12, "qjax_count_reached": 100}
    return sum(weights.get(step.operation, 1) for step in program.instructions) / (3 * lanes)


@dataclasses.dataclass
class _Operand:
    """An operand within one row: `period` elements that repeat, and each outer axis's stride."""

    start: Pointer
    period: int
    strides: list[int]


class Epilogue:
    """Sees the result as rows, made of its axes from `axis` on, and computes spans of a row.

    Creating one declares the call's outputs, so it comes after the source's inputs.

    Args:
        operands: The program's operands; `None` stands for the source's sums.
        spans: The lengths that spans will have, from which the vector width is chosen.
        summed: How many of the last outputs are summed, each into one row for each of `tasks`.
    """

    def __init__(
        self,
        call: Call,
        program: Program,
        operands: Sequence[Any],
        shape: tuple[int, ...],
        spans: Sequence[int],
        axis: int = 0,
        summed: int = 0,
        tasks: int = 0,
    ) -> None:
        self.call, self.shape, self.axis = call, shape, axis
        self.program = idioms.rewrite(program)
        self.row_length = math.prod(shape[axis:])
        # A span's last vector steps back to be full, unless that would add some terms twice.
        self.steps_back = not summed
        self.width = self._choose_width(spans)
        self.is_ragged = any(span % self.width for span in spans)
        self.has_tail = any(self._tail(span, self.width) for span in spans)
        self.tables = {
            n: tables.READERS[reader](call, operands[n]) for n, reader in program.tables.items()
        }
        self.operands = {
            n: self._declare(self.tables[n].row_starts if n in self.tables else array)
            for n, array in enumerate(operands)
            if array is not None
        }
        dtypes = program.output_dtypes
        kept = len(dtypes) - summed
        self.results = list(map(call.output, program.output_shapes(shape), dtypes[:kept]))
        self.sum_period = sum_period(shape[-1], call.isa.vector_bytes)
        self.sums = [
            call.output((tasks, self.sum_period), dtype) + call.task * self.sum_period
            for dtype in dtypes[kept:]
        ]
        for total in self.sums:
            for n in call.code.range(0, self.sum_period, self.width):
                (total + n).store(call.code.constant(0, total.element, self.width))

    def _choose_width(self, spans: Sequence[int]) -> int:
        """A full vector of bytes packs best, unless it leaves long tails to the scalar loop."""
        lanes, steps = self.call.isa.lanes, self.program.instructions
        is_long = len(steps) > 100
        has_bytes = any(step.dtype.itemsize == 1 and step.dtype != bool for step in steps)
        widths = [lanes, 2 * lanes] + [4 * lanes] * (has_bytes and not is_long)
        widths = [width for width in widths if width >= 8 or not self.program.packs]

        def cost(width: int) -> float:
            tails = sum(self._tail(span, width) for span in spans)
            vectors = sum(math.ceil((n - self._tail(n, width)) / width) for n in spans)
            return vectors * (width / lanes + 1) + tails

        return min(widths, key=cost)

    def _tail(self, length: Any, width: int) -> Any:
        """How many elements of a span are left to the scalar loop."""
        if not self.steps_back:
            return length % width
        is_short = length < width
        return is_short.select(length, 0) if isinstance(length, Value) else length * is_short

    def _declare(self, array: Any) -> _Operand:
        xp = namespace(array)
        if span_axis(self.shape, array.shape) > self.axis:
            array = jnp.broadcast_to(array, self.shape)
        own = (1,) * (len(self.shape) - array.ndim) + array.shape
        period = stride = math.prod(own[self.axis :])
        if 1 < period < self.row_length and self.shape[-1] % self.width:
            # A vector that starts near the end of a period runs on into the next one.
            stride = period + self.width
            array = xp.pad(array.reshape(-1, period), [(0, 0), (0, self.width)], mode="wrap")
        strides = [
            (size > 1) * math.prod(own[n + 1 : self.axis]) * stride
            for n, size in enumerate(own[: self.axis])
        ]
        return _Operand(self.call.input(array), period, strides)

    def prefetch(self, start: Value, length: int) -> None:
        """Fetches the results' memory for a span, so that a source can work meanwhile."""
        if not self.program.packs:
            for result in self.results:
                (result + start).prefetch(length)

    def reader(self, row: Value, start: Value) -> Callable[[int, Value, int], Value]:
        """A function that loads some lanes of an operand, at an offset from `start` in `row`."""
        starts: dict[int, Any] = {}
        for number, operand in self.operands.items():
            starts[number] = operand.start
            for axis, stride in enumerate(operand.strides):
                index = row // math.prod(self.shape[axis + 1 : self.axis]) % self.shape[axis]
                starts[number] += index * stride
        scalars = {n: starts[n].load() for n, each in self.operands.items() if each.period == 1}

        def load(number: int, offset: Value, lanes: int) -> Value:
            if number in scalars:
                return scalars[number].resize(lanes)
            period, place = self.operands[number].period, start + offset
            return (starts[number] + (place % period if period < self.row_length else place)).load(
                lanes
            )

        return load

    def span(
        self, start: Value, length: Index, sums: Pointer | None = None, row: Index = 0
    ) -> None:
        """Computes `length` elements from `start` in `row`; `sums` are the source's for them."""
        code, load = self.call.code, self.reader(start.like(row), start)
        first = start + row * self.row_length

        def compute(offset: Value, lanes: int) -> None:
            values: list[Value] = []
            for step in self.program.instructions:
                if step.operation != "operand":
                    values.append(self.emit(step, [values[n] for n in step.inputs], lanes))
                elif sums is not None and step.constant == 0:
                    values.append((sums + offset).load(lanes))
                else:
                    values.append(load(step.constant, offset, lanes))
            outputs = [values[output] for output in self.program.outputs]
            for result, value in zip(self.results, outputs, strict=False):
                (result + (first + offset) // (lanes // value.lanes)).store(value)
            for total, value in zip(self.sums, outputs[len(self.results) :], strict=True):
                total += (start + offset) % self.sum_period
                total.store(total.load(lanes) + value)

        whole = length - self._tail(length, self.width) if self.has_tail else length
        overlaps = self.is_ragged and self.steps_back
        offsets = code.cover(whole, self.width) if overlaps else code.range(0, whole, self.width)
        for offset in offsets:
            compute(offset, self.width)
        if self.has_tail:
            fewest = 8 if self.program.packs else 1
            for offset in code.range(whole, length, fewest):
                compute(offset, fewest)

    def emit(self, step: Instruction, inputs: Sequence[Value], lanes: int) -> Value:
        match step.operation:
            case "literal":
                return self.call.code.constant(step.literal, step.dtype, lanes)
            case "convert_element_type":
                return operations.convert(self.call.isa, inputs[0], step.dtype)
            case "saturate":
                return self.call.isa.saturate(inputs[0], step.dtype)
            case "multiply_high":
                return operations.multiply_high(self.call.isa, *inputs)
            case "bitcast_convert_type":
                return inputs[0].view(step.dtype)
            case "qjax_take" | "qjax_count_reached":
                return self.tables[self.program.instructions[step.inputs[0]].constant](*inputs)
        return operations.EMITTERS[step.operation](*inputs)


def sum_period(channels: int, width: int) -> int:
    """Sums are kept in whole vectors and whole pixels, enough to hide the additions' latency."""
    return math.lcm(channels, 2 * width)
