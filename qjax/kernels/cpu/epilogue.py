"""Emits a `Program` as vector code, on its own or as the epilogue of a tile of sums."""

import dataclasses
import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from qjax.arrays import namespace
from qjax.kernels.cpu import idioms, operations, requantizing, tables
from qjax.kernels.cpu.call import CACHE_BYTES, Call
from qjax.kernels.cpu.ir import Index, Pointer, Value, join
from qjax.kernels.cpu.isa import InstructionSet
from qjax.kernels.program import Instruction, Program

_SETUP_PASSES = 2  # Loading a column's constants takes as long as this many of its vectors.


def span_axis(shape: Sequence[int], operand: Sequence[int]) -> int:
    """The first axis from which the operand is periodic: broadcast axes, followed by full ones."""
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
    """Flattens the result's axes from `axis` on into rows, and computes a vector at a time.

    Creating one declares the call's outputs, so it comes after the source's inputs.

    Args:
        operands: The program's operands; `None` stands for the source's sums.
        width: The lanes of a vector.
        summed: How many of the last outputs are not stored.
    """

    def __init__(
        self,
        call: Call,
        program: Program,
        operands: Sequence[Any],
        shape: tuple[int, ...],
        width: int,
        axis: int = 0,
        summed: int = 0,
    ) -> None:
        self.call, self.shape, self.width, self.axis = call, shape, width, axis
        self.program, operands = idioms.rewrite(call.isa, program, operands)
        read = {step.constant for step in self.program.instructions if step.operation == "operand"}
        self.row_length = math.prod(shape[axis:])
        self.tables = {
            n: tables.READERS[reader](call, operands[n]) for n, reader in program.tables.items()
        }
        self.operands = {
            n: self._declare(self.tables[n].row_starts if n in self.tables else array)
            for n, array in enumerate(operands)
            if array is not None and n in read
        }
        dtypes = program.output_dtypes
        kept = len(dtypes) - summed
        self.results = list(map(call.output, program.output_shapes(shape), dtypes[:kept]))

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
            return self.load(starts[number], self.operands[number].period, start + offset, lanes)

        return load

    def load(self, start: Pointer, period: int, place: Value, lanes: int) -> Value:
        return (start + (place % period if period < self.row_length else place)).load(lanes)

    def evaluate(self, values: dict[int, Value], operands: dict[int, Value], lanes: int) -> None:
        """Emits each instruction whose inputs are in `values` or `operands`, into `values`."""
        for n, step in enumerate(self.program.instructions):
            if step.operation == "operand":
                if step.constant in operands:
                    values[n] = operands[step.constant]
            elif n not in values and all(each in values for each in step.inputs):
                values[n] = self.emit(step, [values[each] for each in step.inputs], lanes)

    def store(self, values: dict[int, Value], place: Value, lanes: int) -> None:
        for result, output in zip(self.results, self.program.outputs, strict=False):
            (result + place // (lanes // values[output].lanes)).store(values[output])

    def emit(self, step: Instruction, inputs: Sequence[Value], lanes: int) -> Value:
        match step.operation:
            case "literal":
                return self.call.code.constant(step.literal, step.dtype, lanes)
            case "convert_element_type":
                return operations.convert(self.call.isa, inputs[0], step.dtype)
            case "saturate":
                return self.call.isa.saturate(inputs[0], step.dtype)
            case name if name in requantizing.PREPARATIONS:
                prepared = requantizing.PREPARATIONS[name](*inputs)
                if prepared.lanes < self.call.isa.lanes:
                    return prepared
                parts = prepared.split(self.call.isa.lanes)
                return join([part.pinned(self.call.isa.register) for part in parts])
            case name if name in requantizing.EMITTERS:
                return requantizing.EMITTERS[name](*inputs)
            case "qjax_multiply_q31" if self.call.isa.multiply_q31:
                return self.call.isa.multiply_q31(*inputs)
            case "bitcast_convert_type":
                return inputs[0].view(step.dtype)
            case "qjax_take" | "qjax_count_reached":
                return self.tables[self.program.instructions[step.inputs[0]].constant](*inputs)
        return operations.EMITTERS[step.operation](*inputs)


def vector_widths(isa: InstructionSet, program: Program) -> list[int]:
    """Candidate vector widths, ascending. Bytes pack best from four int32 registers at a time."""
    steps = program.instructions
    has_bytes = any(step.dtype.itemsize == 1 and step.dtype != bool for step in steps)
    most = isa.lanes * (4 if has_bytes and len(steps) <= 100 else 2)
    return [2**n for n in range(3 * program.packs, most.bit_length())]


class SumsEpilogue(Epilogue):
    """Runs the program on a source's sums, with each feature's constants hoisted into registers.

    Args:
        counts: The numbers of pixels that rectangles will have.
        widths: Their numbers of features.

    Attributes:
        together: How many adjacent pixels are processed as one, to fill whole vectors.
    """

    def __init__(
        self,
        call: Call,
        program: Program,
        others: Sequence[Any],
        shape: tuple[int, ...],
        counts: Sequence[int],
        widths: Sequence[int],
    ) -> None:
        def cost(choice: tuple[int, int]) -> float:
            width, together = choice
            columns = sum(math.ceil(each * together / width) for each in widths)
            passes = sum(math.ceil(each / together) + _SETUP_PASSES for each in counts)
            return columns * passes * (max(1, width / call.isa.lanes) + 1)

        most = min(*counts, 16) if {*widths} == {shape[-1]} else 1
        choices = itertools.product(vector_widths(call.isa, program), range(1, most + 1))
        width, self.together = min(((w, n) for w, n in choices if w <= n * min(widths)), key=cost)
        super().__init__(call, program, [None, *others], shape, width)

    def _declare(self, array: Any) -> _Operand:
        if array.size == 1 or array.shape[-1:] != (array.size,):
            return super()._declare(array)
        repeated = namespace(array).tile(array, self.together) if self.together > 1 else array
        return _Operand(self.call.input(repeated), array.size, [])

    def prefetcher(
        self, pixels: Sequence[Value], feature: Value, width: int
    ) -> Callable[[Value], None] | None:
        """A function that prefetches a row of the output before the epilogue writes it.

        Rows count from each of `pixels`. It is `None` for outputs that fit the cache.
        """
        features = self.shape[-1]
        if (
            self.program.packs
            or self.row_length * self.results[0].element.itemsize < CACHE_BYTES / 4
        ):
            return None
        starts = [each + (pixel * features + feature) for each in self.results for pixel in pixels]
        stride = self.call.code.argument(features)

        def prefetch(row: Value) -> None:
            for start in starts:
                (start + row * stride).prefetch(max(width, 64 // start.element.itemsize))

        return prefetch

    def rectangle(
        self, sums: Pointer, stride: int, pixel: Value, count: Index, feature: Index, width: Index
    ) -> None:
        """Computes `width` features from `feature`, of `count` pixels from `pixel`."""
        code, features, lanes = self.call.code, self.shape[-1], self.width
        start = pixel * features + feature
        row, step, first = map(code.argument, (features, stride, feature))
        size, pixels, together = map(code.argument, (width * self.together, count, self.together))
        with code.subroutine():
            for column in code.cover(size, lanes):
                constants, varying = {}, {}
                for n, operand in self.operands.items():
                    if operand.period == 1:
                        constants[n] = operand.start.load().resize(lanes)
                    elif operand.period == features:
                        constants[n] = (operand.start + first + column).load(lanes)
                    else:
                        varying[n] = operand
                values: dict[int, Value] = {}
                self.evaluate(values, constants, lanes)
                for index in code.cover(pixels, together):
                    place = start + column + index * row
                    inputs = {
                        n: self.load(each.start, each.period, place, lanes)
                        for n, each in varying.items()
                    }
                    inputs[0] = (sums + column + index * step).load(lanes)
                    self.evaluate(values, inputs, lanes)
                    self.store(values, place, lanes)
