"""Peephole rewrites of a `Program` that LLVM misses: saturating casts and requantization.

The new operations are `saturate`, and those of `requantizing.py`.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from qjax.kernels.cpu import requantizing
from qjax.kernels.cpu.isa import InstructionSet
from qjax.kernels.program import Instruction, Program

# A pattern is `(operation, *inputs)`. An input is a pattern, a literal, or a name for any value.
Pattern = tuple[Any, ...] | int | str

_PRODUCT = ("qjax_multiply_q31", "sums", "multiplier", "addend")
_TIES_AWAY = ("add", _PRODUCT, ("shift_right_arithmetic", _PRODUCT, 31))
_HIGH_WORD = ("add", ("shift_right_arithmetic", _PRODUCT, 1), "offset")
_SCALED = {
    ties_away: (
        "shift_right_arithmetic",
        ("add", ("shift_right_arithmetic", product, 1), "offset"),
        "shift",
    )
    for ties_away, product in [(False, _PRODUCT), (True, _TIES_AWAY)]
}


def rewrite(
    isa: InstructionSet, program: Program, operands: Sequence[Any]
) -> tuple[Program, list[Any]]:
    """The new program, and its operands: the old ones, followed by any that it derives."""
    writer = _Rewriter(isa, program.instructions, operands)
    outputs = tuple(map(writer.copy, program.outputs))
    return Program(tuple(writer.steps), outputs), writer.operands


class _Rewriter:
    """Copies instructions from the outputs backwards, which also eliminates dead code."""

    def __init__(
        self, isa: InstructionSet, old: Sequence[Instruction], operands: Sequence[Any]
    ) -> None:
        self.isa, self.old, self.operands = isa, old, list(operands)
        self.steps: list[Instruction] = []
        self.copies: dict[int, int] = {}

    def emit(self, operation: str, dtype: Any, *inputs: int, constant: Any = None) -> int:
        self.steps.append(Instruction(operation, np.dtype(dtype), inputs, constant))
        return len(self.steps) - 1

    def operand(self, array: np.ndarray) -> int:
        self.operands.append(array)
        return self.emit("operand", array.dtype, constant=len(self.operands) - 1)

    def copy(self, n: int) -> int:
        if n not in self.copies:
            step = self.old[n]
            if (new := self._saturate(n)) is None and (new := self._high_word(n)) is None:
                inputs = map(self.copy, step.inputs)
                new = self.emit(step.operation, step.dtype, *inputs, constant=step.constant)
            self.copies[n] = new
        return self.copies[n]

    def match(self, pattern: Pattern, n: int, found: dict[str, int]) -> bool:
        step = self.old[n]
        if isinstance(pattern, str):
            return found.setdefault(pattern, n) == n
        if isinstance(pattern, int):
            return step.literal == pattern
        inputs = step.inputs
        if step.operation in ("min", "max") and self.old[inputs[0]].operation == "literal":
            inputs = inputs[::-1]
        pairs = zip(pattern[1:], inputs, strict=True)
        return step.operation == pattern[0] and all(self.match(*each, found) for each in pairs)

    def known(self, n: int) -> np.ndarray | None:
        step = self.old[n]
        value = self.operands[step.constant] if step.operation == "operand" else step.literal
        return np.asarray(value, np.int64) if isinstance(value, np.ndarray | np.integer) else None

    def _saturate(self, n: int) -> int | None:
        """Rewrites a clip followed by a narrowing cast as `saturate`."""
        dtype, found = self.old[n].dtype, dict[str, int]()
        if dtype.kind not in "iu" or dtype.itemsize == 4:
            return None
        limits = np.iinfo(dtype.name)
        clipped = ("convert_element_type", ("min", ("max", "x", limits.min), limits.max))
        if not self.match(clipped, n, found) or self.old[found["x"]].dtype != np.int32:
            return None
        scaled = self._in_floats(found["x"], limits) if self.isa.rounds_down else None
        return self.emit("saturate", dtype, self.copy(found["x"]) if scaled is None else scaled)

    def _high_word(self, n: int) -> int | None:
        """Rewrites `(multiply_q31 >> 1) + offset` as the high word of a 64-bit multiply-add."""
        found: dict[str, int] = {}
        if self.isa.multiply_q31 or not self.match(_HIGH_WORD, n, found):
            return None
        sums, multiplier, addend, offset = (self.copy(found[name]) for name in found)
        odd = self.emit("odd_lanes", np.int32, multiplier)
        addends = [
            self.emit(name, np.int32, addend, offset) for name in ("even_words", "odd_words")
        ]
        return self.emit("multiply_high", np.int32, sums, multiplier, odd, *addends)

    def _in_floats(self, n: int, limits: np.iinfo) -> int | None:
        """Rewrites a requantization by constants as two float FMAs, exact within `limits`."""
        for ties_away, pattern in _SCALED.items():
            found: dict[str, int] = {}
            if not self.match(pattern, n, found):
                continue
            constants = [self.known(found[name]) for name in found if name != "sums"]
            if any(each is None for each in constants):
                return None
            line = requantizing.Line.exact(limits, ties_away, *constants)
            if line is None:
                return None
            x = self.emit("convert_element_type", np.float32, sums := self.copy(found["sums"]))
            start = self.operand(line.start)
            if ties_away:
                zero = self.emit("literal", np.int32, constant=bytes(4))
                is_negative, below = self.emit("lt", bool, sums, zero), self.operand(line.below)
                start = self.emit("select_n", np.float32, is_negative, start, below)
            for slope in (line.fine, line.coarse):
                start = self.emit("fma_down", np.float32, x, self.operand(slope), start)
            whole = self.emit("floor_to_int", np.int32, start)
            return (
                self.emit("add", np.int32, whole, self.operand(line.last))
                if line.last.any()
                else whole
            )
        return None
