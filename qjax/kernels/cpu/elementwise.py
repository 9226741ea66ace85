"""A kernel with no source: its program over whole arrays."""

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from qjax.kernels.cpu.call import Call
from qjax.kernels.cpu.epilogue import Epilogue, cycles_per_element, span_axis, sum_period
from qjax.kernels.primitive import Kernel


def generate(call: Call, kernel: Kernel, operands: Sequence[Any]) -> list[jax.Array]:
    program, code = kernel.program, call.code
    shapes = program.lane_shapes([operand.shape for operand in operands])
    shape = jnp.broadcast_shapes(*shapes)
    axis = max(span_axis(shape, each) for each in shapes)
    rows, length = math.prod(shape[:axis]), math.prod(shape[axis:])
    cycles = rows * length * cycles_per_element(program, call.isa.lanes)

    # A task is some whole rows, or a piece of one that starts on a whole vector.
    wanted, workers = call.divide(cycles)
    unit = sum_period(shape[-1], call.isa.vector_bytes) if kernel.summed else 256
    piece = min(length, math.ceil(length * rows / wanted / unit) * unit)
    pieces, rows_per_task = math.ceil(length / piece), math.ceil(rows / wanted)
    tasks = pieces * math.ceil(rows / rows_per_task)

    spans = [piece] * (length // piece) + [length % piece]
    epilogue = Epilogue(call, program, operands, shape, spans, axis, kernel.summed, tasks)
    first, start = call.task // pieces * rows_per_task, call.task % pieces * piece
    for row in code.range(first, (first + rows_per_task).minimum(rows)):
        epilogue.span(start, (length - start).minimum(piece) if pieces > 1 else length, row=row)

    results = call.run(tasks, workers)
    kept = len(results) - kernel.summed
    return results[:kept] + [each.reshape(-1, shape[-1]).sum(0) for each in results[kept:]]
