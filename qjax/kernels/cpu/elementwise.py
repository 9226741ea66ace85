"""A kernel with no source: its program over whole arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.epilogue import Epilogue, cycles_per_element, span_axis, vector_widths
from qjax.kernels.cpu.ir import Index, Value
from qjax.kernels.primitive import Kernel


def generate(call: Call, kernel: Kernel, operands: Sequence[Any]) -> list[jax.Array]:
    program, code = kernel.program, call.code
    shapes = program.lane_shapes([operand.shape for operand in operands])
    shape = jnp.broadcast_shapes(*shapes)
    axis = max(span_axis(shape, each) for each in shapes)
    # A broadcast operand computed inside a chain cannot be padded, so rows are the last axis only.
    if any(isinstance(x, jax.ShapeDtypeStruct) and x.shape != shape for x in operands):
        axis = len(shape) - 1
    rows, length = math.prod(shape[:axis]), math.prod(shape[axis:])
    cycles = rows * length * cycles_per_element(program, call.isa.lanes)

    # A task is some whole rows, or a piece of one that starts on a whole vector.
    wanted, workers = call.divide(cycles)
    unit = _sum_period(shape[-1], call.isa.vector_bytes) if kernel.summed else 256
    piece = min(length, math.ceil(length * rows / wanted / unit) * unit)
    pieces, rows_per_task = math.ceil(length / piece), math.ceil(rows / wanted)
    tasks = pieces * math.ceil(rows / rows_per_task)

    spans = [piece] * (length // piece) + [length % piece]
    epilogue = _Spans(call, kernel, operands, shape, spans, axis, tasks)
    first, start = call.task // pieces * rows_per_task, call.task % pieces * piece
    for row in code.range(first, (first + rows_per_task).minimum(rows)):
        epilogue.span(start, (length - start).minimum(piece) if pieces > 1 else length, row)

    results = call.run(tasks, workers)
    kept = len(results) - kernel.summed
    return results[:kept] + [each.reshape(-1, shape[-1]).sum(0) for each in results[kept:]]


class _Spans(Epilogue):
    """Runs the program on contiguous spans. Each task has its own row of partial sums."""

    def __init__(
        self,
        call: Call,
        kernel: Kernel,
        operands: Sequence[Any],
        shape: tuple[int, ...],
        spans: Sequence[int],
        axis: int,
        tasks: int,
    ) -> None:
        # A span's last vector overlaps the one before, unless a sum would count some terms twice.
        self.steps_back, lanes = not kernel.summed, call.isa.lanes

        def cost(width: int) -> float:
            tails = sum(self._tail(span, width) for span in spans)
            vectors = sum(math.ceil((n - self._tail(n, width)) / width) for n in spans)
            return vectors * (width / lanes + 1) + tails

        width = min((n for n in vector_widths(call.isa, kernel.program) if n >= lanes), key=cost)
        super().__init__(call, kernel.program, operands, shape, width, axis, kernel.summed)
        self.overlaps = self.steps_back and any(span % width for span in spans)
        self.has_tail = any(self._tail(span, width) for span in spans)
        self.sum_period = _sum_period(shape[-1], call.isa.vector_bytes)
        self.sums = [
            call.output((tasks, self.sum_period), dtype) + call.task * self.sum_period
            for dtype in kernel.program.output_dtypes[len(self.results) :]
        ]
        for total in self.sums:
            for n in call.code.range(0, self.sum_period, width):
                (total + n).store(call.code.constant(0, total.element, width))

    def _tail(self, length: Any, width: int) -> Any:
        """How many elements of a span are left to the scalar loop."""
        if not self.steps_back:
            return length % width
        is_short = length < width
        return is_short.select(length, 0) if isinstance(length, Value) else length * is_short

    def span(self, start: Value, length: Index, row: Value) -> None:
        """Computes `length` elements from `start` in `row`."""
        code, load, width = self.call.code, self.reader(row, start), self.width
        first, terms = start + row * self.row_length, self.program.outputs[len(self.results) :]

        def compute(offset: Value, lanes: int) -> None:
            values: dict[int, Value] = {}
            self.evaluate(values, {n: load(n, offset, lanes) for n in self.operands}, lanes)
            self.store(values, first + offset, lanes)
            for total, term in zip(self.sums, terms, strict=True):
                total += (start + offset) % self.sum_period
                total.store(total.load(lanes) + values[term])

        whole = length - self._tail(length, width) if self.has_tail else length
        for offset in code.range(0, whole, width):
            compute(offset.minimum(whole - width) if self.overlaps else offset, width)
        if self.has_tail:
            fewest = 8 if self.program.packs else 1
            for offset in code.range(whole, length, fewest):
                compute(offset, fewest)


def _sum_period(channels: int, width: int) -> int:
    """The length of a row of partial sums: whole pixels, and enough vectors to hide latency."""
    return math.lcm(channels, 2 * width)
