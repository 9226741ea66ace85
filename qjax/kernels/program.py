"""An elementwise function as a hashable list of instructions, free of shapes."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from qjax.kernels import lanes

DTYPES = frozenset(map(np.dtype, ["?", "i1", "u1", "i2", "u2", "i4", "u4", "f4"]))

# These take a table first. Its last axis is its own; the others broadcast like any operand's.
TABLE_OPERATIONS = ("qjax_take", "qjax_count_reached")

# Its result has an eighth of the channels, so it can only be an output.
PACK = "qjax_pack"

# These give one value for each row, that is, for each run along the last axis.
ROW_REDUCTIONS = ("qjax_row_max", "qjax_row_sum")

# Only exactly specified operations are here: a kernel could not match XLA's `exp` bit for bit.
OPERATIONS: dict[str, Callable[..., jax.Array]] = {
    **{
        name: getattr(lax, name)
        for name in (
            *("add", "sub", "mul", "div", "neg", "abs", "min", "max", "clamp"),
            *("eq", "ne", "lt", "le", "gt", "ge", "select_n", "floor", "ceil", "clz"),
            *("shift_left", "shift_right_arithmetic", "shift_right_logical", "population_count"),
        )
    },
    **{name: getattr(lax, f"bitwise_{name}") for name in ("and", "or", "xor", "not")},
    "round_even": functools.partial(lax.round, rounding_method=lax.RoundingMethod.TO_NEAREST_EVEN),
    "mulhi": lanes.high_word,
    "round_away": lax.round,
    "convert_element_type": lax.convert_element_type,
    "bitcast_convert_type": lax.bitcast_convert_type,
    **lanes.LANE_FUNCTIONS,
}


class Instruction(NamedTuple):
    """One operation on earlier values.

    `"operand"` reads the operand numbered `constant`; `"literal"` is the bytes in `constant`.
    """

    operation: str
    dtype: np.dtype
    inputs: tuple[int, ...] = ()
    constant: Any = None

    @property
    def literal(self) -> Any:
        """A literal's value; `None` for any other operation."""
        return np.frombuffer(self.constant, self.dtype)[0] if self.operation == "literal" else None


@dataclasses.dataclass(frozen=True, repr=False)
class Program:
    """Instructions in order, and which of their values are the results."""

    instructions: tuple[Instruction, ...]
    outputs: tuple[int, ...]

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:
        return hash((self.instructions, self.outputs))

    def __repr__(self) -> str:
        return f"Program({' '.join(step.operation for step in self.instructions)})"

    @classmethod
    def identity(cls, dtype: np.dtype) -> "Program":
        return cls((Instruction("operand", dtype, constant=0),), (0,))

    @property
    def output_dtypes(self) -> list[np.dtype]:
        return [self.instructions[output].dtype for output in self.outputs]

    @property
    def packs(self) -> bool:
        return any(step.operation == PACK for step in self.instructions)

    def output_shapes(self, shape: tuple[int, ...]) -> list[tuple[int, ...]]:
        def of_output(n: int) -> tuple[int, ...]:
            if self.instructions[n].operation == PACK:
                return (*shape[:-1], shape[-1] // 8)
            return (*shape[:-1], 1) if n in self.per_row else shape

        return list(map(of_output, self.outputs))

    @functools.cached_property
    def per_row(self) -> set[int]:
        """The instructions with one value a row: row reductions, and functions of those alone."""
        found: set[int] = set()
        for n, step in enumerate(self.instructions):
            inputs = step.inputs[step.operation in TABLE_OPERATIONS :]
            varying = {each for each in inputs if self.instructions[each].operation != "literal"}
            if step.operation in ROW_REDUCTIONS or (varying and varying <= found):
                found.add(n)
        return found

    @property
    def tables(self) -> dict[int, str]:
        """The operands that are read as tables, and the operation that reads each."""
        return {
            self.instructions[step.inputs[0]].constant: step.operation
            for step in self.instructions
            if step.operation in TABLE_OPERATIONS
        }

    def lane_shapes(self, shapes: Sequence[tuple[int, ...]]) -> list[tuple[int, ...]]:
        """The operands' shapes as they broadcast, that is, without each table's last axis."""
        tables = self.tables
        return [shape[:-1] if n in tables else shape for n, shape in enumerate(shapes)]

    def __call__(self, *operands: Any) -> list[jax.Array]:
        """The portable definition. Operands broadcast as in NumPy."""
        shape = jnp.broadcast_shapes(*self.lane_shapes([jnp.shape(each) for each in operands]))
        values: list[Any] = []
        for step in self.instructions:
            if step.operation == "operand":
                values.append(operands[step.constant])
            elif step.operation == "literal":
                values.append(step.literal)
            elif step.operation == PACK:
                values.append(lanes.pack(jnp.broadcast_to(values[step.inputs[0]], shape)))
            else:
                values.append(apply(step.operation, step.dtype, [values[n] for n in step.inputs]))
        results = zip(self.outputs, self.output_shapes(shape), strict=True)
        return [jnp.broadcast_to(values[output], own) for output, own in results]


def apply(operation: str, dtype: np.dtype, inputs: Sequence[Any]) -> jax.Array:
    """Evaluates one operation. Float results are rounded one by one, as IEEE 754 has it."""
    if operation.endswith("_type"):
        return OPERATIONS[operation](inputs[0], dtype)
    if operation not in TABLE_OPERATIONS:
        inputs = jnp.broadcast_arrays(*inputs)
    if dtype == np.float32 and operation in ("mul", "div"):
        return (lanes.multiply if operation == "mul" else lanes.divide)(*inputs)
    return OPERATIONS[operation](*inputs)
