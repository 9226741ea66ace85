"""A program that reduces along the last axis: a few passes over rows, while they are in cache."""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.epilogue import Epilogue, cycles_per_element, vector_widths
from qjax.kernels.cpu.ir import Index, Value, Variable
from qjax.kernels.primitive import Kernel
from qjax.kernels.program import ROW_REDUCTIONS

# Each pass takes a group of rows with about this many elements, which hides its steps' latency.
_GROUP_SIZE = 1024
_ROW_CYCLES = 30


def generate(call: Call, kernel: Kernel, operands: Sequence[Any]) -> list[jax.Array]:
    program, shape = kernel.program, kernel.shape(*operands)
    rows, length = math.prod(shape[:-1]), shape[-1]
    row_cycles = _ROW_CYCLES + length * cycles_per_element(program, call.isa.lanes)
    tasks, workers = call.divide(rows * row_cycles)
    tasks, group = min(tasks, rows), min(math.ceil(_GROUP_SIZE / length), rows)
    widths = [each for each in vector_widths(call.isa, program) if each <= length]
    width = min(widths, key=lambda n: math.ceil(length / n) * (max(1, n / call.isa.lanes) + 1))
    passes = _Passes(Epilogue(call, program, operands, shape, width, len(shape) - 1), group)
    stop = (call.task + 1) * rows // tasks
    for first in call.code.range(call.task * rows // tasks, stop, group):
        passes.run(first, (stop - first).minimum(group))
    return call.run(tasks, workers)


class _Passes:
    """Splits the program into passes at each reduction. Values that cross passes go to scratch."""

    def __init__(self, epilogue: Epilogue, group: int) -> None:
        self.epilogue, self.length, program = epilogue, epilogue.row_length, epilogue.program
        self.steps, self.per_row = program.instructions, program.per_row
        self.results = list(zip(program.outputs, epilogue.results, strict=True))
        self.width = epilogue.width
        self.reductions = {n for n, s in enumerate(self.steps) if s.operation in ROW_REDUCTIONS}
        self.passes: list[int] = []
        for step in self.steps:
            after = (self.passes[n] + (n in self.reductions) for n in step.inputs)
            self.passes.append(max(after, default=0))
        kept = self.per_row | {
            n
            for step, own in zip(self.steps, self.passes, strict=True)
            for n in step.inputs
            if self.passes[n] < own and self.steps[n].inputs
        }
        self.kept = {
            n: epilogue.call.scratch(
                self.steps[n].dtype, group, 1 if n in self.per_row else self.length
            )
            for n in sorted(kept)
        }

    def run(self, first: Value, count: Value) -> None:
        """Computes `count` rows from `first`."""
        for number in range(max(self.passes) + 1):
            own = [
                n for n, step in enumerate(self.steps) if self.passes[n] == number and step.inputs
            ]
            once = [n for n in own if n in self.per_row - self.reductions]
            self._across_rows(once, count)
            for row in first.code.range(0, count):
                self._along_row([n for n in own if n not in once], first + row, row)
        for row in first.code.range(0, count):
            for n, result in self.results:
                if n in self.per_row:
                    (result + first + row).store(self.kept[n][row])

    def _across_rows(self, numbers: list[int], count: Value) -> None:
        """Runs per-row instructions with a row in each lane. Spare lanes compute unused garbage."""
        lanes, zero = self.epilogue.call.isa.lanes, count.like(0)
        load = self.epilogue.reader(zero, zero)
        for row in count.code.range(0, count, lanes):
            values = self._compute(
                numbers, lambda n, row=row: (self.kept[n] + row).load(lanes), load, zero, lanes
            )
            for n, value in values.items():
                (self.kept[n] + row).store(value)

    def _along_row(self, numbers: list[int], row: Value, in_group: Value) -> None:
        code, length, width = row.code, self.length, self.width
        load, zero = self.epilogue.reader(row, row.like(0)), code.constant(0, np.uint32, width)
        totals = {n: Variable(zero) for n in numbers if n in self.reductions}
        # The last vector overlaps the one before, so reductions mask out the repeated lanes.
        masks = code.table(np.repeat([0, -1], width)).to(np.uint32)
        offsets: Any = (
            range(0, length, width) if length <= 2 * width else code.range(0, length, width)
        )
        for offset in map(row.like, offsets):
            place = offset.minimum(length - width)

            def recall(n: int, place: Value = place) -> Value:
                if n in self.per_row:
                    return self.kept[n][in_group].resize(width)
                return (self.kept[n] + (in_group * length + place)).load(width)

            values = self._compute(numbers, recall, load, place, width)
            is_new = (masks + (width - offset + place)).load(width) if length % width else ~zero
            for n, value in values.items():
                if n in totals:
                    totals[n].value = self._combine(n, totals[n].value, value & is_new)
                elif n in self.kept:
                    (self.kept[n] + (in_group * length + place)).store(value)
            for n, result in self.results:
                if n in values and n not in totals:
                    (result + (row * length + place)).store(values[n])
        for n, total in totals.items():
            value = total.value
            while value.lanes > 1:
                value = self._combine(n, *value.split(value.lanes // 2))
            (self.kept[n] + in_group).store(value)

    def _compute(
        self,
        numbers: list[int],
        recall: Callable[..., Value],
        load: Callable[..., Value],
        place: Index,
        lanes: int,
    ) -> dict[int, Value]:
        """The values of some steps; for a reduction, its terms."""
        values: dict[int, Value] = {}

        def read(n: int) -> Value:
            step = self.steps[n]
            if step.operation == "operand":
                return load(step.constant, place, lanes)
            if step.operation == "literal":
                return self.epilogue.emit(step, [], lanes)
            return values[n] if n in values else recall(n)

        for n in numbers:
            inputs = list(map(read, self.steps[n].inputs))
            is_term = n in self.reductions
            values[n] = inputs[0] if is_term else self.epilogue.emit(self.steps[n], inputs, lanes)
        return values

    def _combine(self, n: int, a: Value, b: Value) -> Value:
        is_max = self.steps[n].operation == "qjax_row_max"
        return a.maximum(b) if is_max else (a + b).minimum(2**31 - 1)
