"""Short sequences in a `Program` that the CPU does better as one step. LLVM misses them."""

import dataclasses
from collections.abc import Sequence

import numpy as np

from qjax.kernels.program import Instruction, Program


def rewrite(program: Program) -> Program:
    """Brings in `"saturate"` and `"multiply_high"`. LLVM drops what that leaves unused."""
    steps = program.instructions
    return dataclasses.replace(program, instructions=tuple(_fuse(steps, each) for each in steps))


def _fuse(steps: Sequence[Instruction], step: Instruction) -> Instruction:
    if step.operation == "convert_element_type" and step.dtype.kind in "iu":
        limits = np.iinfo(step.dtype.name)
        raised = _other_input(steps, step.inputs[0], "min", limits.max)
        x = None if raised is None else _other_input(steps, raised, "max", limits.min)
        if x is not None and steps[x].dtype == np.int32 and step.dtype.itemsize < 4:
            return Instruction("saturate", step.dtype, (x,))
    if step.operation == "add" and steps[step.inputs[0]].operation == "shift_right_arithmetic":
        shifted, amount = (steps[n] for n in steps[step.inputs[0]].inputs)
        if shifted.operation == "qjax_multiply_q31" and amount.literal == 1:
            return Instruction("multiply_high", step.dtype, (*shifted.inputs, step.inputs[1]))
    return step


def _other_input(steps: Sequence[Instruction], n: int, operation: str, literal: int) -> int | None:
    """`x`, if step `n` is `operation` of `x` and `literal` in either order."""
    if steps[n].operation == operation:
        for x, other in (steps[n].inputs, steps[n].inputs[::-1]):
            if steps[other].literal == literal:
                return x
    return None
